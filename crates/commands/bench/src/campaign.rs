//! One run of `bench`: its family, its custody, and the order of its samples.

mod plan;
mod runner;
mod site;

use std::time::{Duration, Instant};

use brownout_report::Run;

use self::plan::Plan;
use self::runner::Runner;
use self::site::Site;
use crate::family::{Bound, Case, Family, Side};
use crate::figures::{Change, Figure, Samples, pair_fault};
use crate::fixtures::Master;
use crate::records::{Campaign, Form, Journal, Row, Scope};
use crate::{BenchOptions, Error, Selection, meter, storage};

/// The quick form doubles its pairs no more once it has run for this long.
const PATIENCE: Duration = Duration::from_secs(90);

/// Runs what `options` select, and reports it.
pub fn bench(options: &BenchOptions, run: &Run) -> Result<(), Error> {
    let plan = Plan::new(options)?;
    if options.selection == Selection::SelfCheck {
        return plan.self_check(run);
    }
    run.begin_case("volume/before");
    let mut site = Site::open(options, &plan)?;
    run.begin_case("");
    let evidence =
        (plan.form != Form::Quick || run.has_evidence()).then(|| run.evidence_dir()).transpose()?;
    options.exports.require_outside(evidence.as_deref())?;
    let header = plan.header(&mut site, evidence.as_deref())?;
    let journal = match &evidence {
        Some(dir) => Journal::create(dir, &header, &plan.redactor.family(&plan.text))?,
        None => Journal::default(),
    };
    let mut extra =
        Vec::from_iter((plan.form == Form::BuiltIn).then(storage::control).transpose()?);
    let mut runner = Runner::new(options, &plan, &header, &mut site, journal);
    let finished = plan
        .cases()
        .try_for_each(|case| measure(&mut runner, &case, run))
        .and_then(|()| runner.close());
    let rows = runner.journal.rows;
    run.begin_case("volume/afterwards");
    extra.extend(finished.is_ok().then(|| site.close()).into_iter().flatten());
    let campaign = Campaign { header, family: plan.family, rows };
    let admission = crate::judge::judge(&campaign, extra, run);
    crate::drawings::draw(&campaign, run);
    finished.and(options.exports.write(&campaign, admission.as_ref()))
}

/// What goes first changes from pair to pair, and for each seed too.
fn order(family: &Family, pair: u32) -> Vec<Side> {
    let (mut sides, seeds) = (family.sides().to_vec(), family.sampling().seeds.len() as u32);
    if (pair + if seeds.is_multiple_of(2) { pair / seeds } else { 0 }) % 2 == 1 {
        sides.reverse();
    }
    sides
}

/// Runs each arm once. Says whether that made a valid pair, unless a fault ends the case.
fn run_pair(
    runner: &mut Runner<'_>,
    (case, master): (&Case<'_>, Option<&Master>),
    scope: Scope,
    [pair, attempt]: [u32; 2],
) -> Result<Option<bool>, Error> {
    let (family, mut rows) = (&runner.plan.family, Vec::new());
    let seeds = &family.sampling().seeds;
    for side in order(family, pair) {
        let blank = Row {
            arm: Some(side),
            attempt,
            seed: seeds[pair as usize % seeds.len()],
            ..Row::new(&case.id, scope)
        };
        match runner.sample(case, master, blank)? {
            Some(row) if row.fault.as_ref().is_none_or(|fault| fault.class.is_rerun()) => {
                rows.push(row)
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(pair_fault(family, &rows.iter().collect::<Vec<&Row>>()).is_none()))
}

/// Whether `test` holds for one of the case's timed gates on regression, by the samples so far.
fn any_gate(
    runner: &Runner<'_>,
    case: &Case<'_>,
    test: impl Fn(&Figure, crate::family::Tolerance) -> bool,
) -> bool {
    let family = &runner.plan.family;
    let samples = Samples::new(
        family,
        runner.journal.rows.iter().filter(|row| row.case == case.id).collect(),
        case.clone(),
    );
    family.gates_of(case.scenario).filter(|gate| !meter::is_work(&gate.metric)).any(|gate| {
        match gate.bound {
            Bound::Regression(tolerance) => {
                samples.figure(&gate.metric).is_ok_and(|figure| test(&figure, tolerance))
            }
            _ => false,
        }
    })
}

fn measure(runner: &mut Runner<'_>, case: &Case<'_>, run: &Run) -> Result<(), Error> {
    let (plan, started) = (runner.plan, Instant::now());
    let (family, progress) =
        (&plan.family, run.progress(&case.id, Some(u64::from(plan.warmup + plan.pairs))));
    let master = match &case.scenario.fixture {
        None => None,
        Some(name) => match runner.fixture(case, &family.fixtures[name])? {
            None => return Ok(()),
            master => master,
        },
    };
    let subject = (case, master.as_ref());
    if family.steps().verify.is_some() {
        let blank = Row {
            arm: Some(Side::Candidate),
            seed: family.sampling().seeds[0],
            ..Row::new(&case.id, Scope::Control)
        };
        if runner.sample(case, subject.1, blank)?.is_none() {
            return Ok(());
        }
    }
    for pair in 0..plan.warmup {
        if run_pair(runner, subject, Scope::Warmup, [pair, pair])?.is_none() {
            return Ok(());
        }
        progress.advance();
    }
    let (mut wanted, mut valid, mut attempts) = (plan.pairs, 0, 0);
    while valid < wanted {
        match run_pair(runner, subject, Scope::Measure, [valid, attempts])? {
            Some(true) => valid += 1,
            Some(false) if attempts - valid < family.sampling().reruns => {}
            _ => return Ok(()),
        }
        attempts += 1;
        progress.advance();
        let has_time = plan.form != Form::Quick || started.elapsed() < PATIENCE;
        if valid == wanted
            && has_time
            && any_gate(runner, case, |figure, tolerance| {
                !figure.is_decided(tolerance) || figure.is_blind(tolerance)
            })
        {
            wanted = plan.most_pairs.min(2 * wanted);
        }
        progress.set_left((wanted - valid).into());
    }
    let is_slower = |figure: &Figure, tolerance| {
        matches!(figure.change(tolerance), Some(Change::Regression | Change::Tolerated))
    };
    if plan.counts_work || any_gate(runner, case, is_slower) {
        for pair in 0..family.sampling().seeds.len() as u32 {
            run_pair(runner, subject, Scope::Work, [pair, pair])?;
        }
    }
    Ok(())
}
