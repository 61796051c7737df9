//! Runs one benchmark campaign: decides which samples to take and in which order, then reports.

mod plan;
mod runner;
mod workspace;

use std::time::{Duration, Instant};

use brownout_block::kernel::begin_case;
use brownout_report::Run;

use self::plan::CampaignPlan;
use self::runner::SampleRunner;
use self::workspace::BenchWorkspace;
use crate::comparison::{CaseSamples, ComparisonResult, MetricStats, pair_fault};
use crate::family::{ArmSide, BenchCase, BenchFamily, GateBound};
use crate::fixtures::CachedFixture;
use crate::records::{BenchCampaign, FamilyOrigin, SampleLog, SampleRow, SampleStep};
use crate::{BenchOptions, CaseSelection, Error, metrics, storage};

/// The quick form stops doubling its number of pairs after this much time.
const QUICK_DOUBLING_TIMEOUT: Duration = Duration::from_secs(90);

/// Runs the benchmark cases that `options` select, and reports the results to `run`.
pub fn bench(options: &BenchOptions, run: &Run) -> Result<(), Error> {
    let plan = CampaignPlan::new(options)?;
    if options.selection == CaseSelection::SelfCheck {
        return plan.self_check(run);
    }
    begin_case("volume/before");
    let mut workspace = BenchWorkspace::open(options, &plan)?;
    begin_case("");
    let evidence = (plan.form != FamilyOrigin::Quick || run.has_evidence())
        .then(|| run.evidence_dir())
        .transpose()?;
    options.exports.require_outside(evidence.as_deref())?;
    let header = plan.header(&mut workspace, evidence.as_deref())?;
    let log = match &evidence {
        Some(dir) => SampleLog::create(dir, &header, &plan.redactor.redact_family(&plan.text))?,
        None => SampleLog::default(),
    };
    let mut extra_checks = Vec::from_iter(
        (plan.form == FamilyOrigin::BuiltIn).then(storage::tmpfs_control).transpose()?,
    );
    let mut runner = SampleRunner::new(options, &plan, &header, &mut workspace, log);
    let finished = plan
        .cases()
        .try_for_each(|case| measure_case(&mut runner, &case, run))
        .and_then(|()| runner.record_custody());
    let rows = runner.log.rows;
    begin_case("volume/afterwards");
    extra_checks.extend(finished.is_ok().then(|| workspace.close()).into_iter().flatten());
    let campaign = BenchCampaign { header, family: plan.family, rows };
    let admission = crate::evaluate::evaluate(&campaign, extra_checks, run);
    crate::charts::report_charts(&campaign, run);
    finished.and(options.exports.write(&campaign, admission.as_ref()))
}

/// The order in which the arms run in pair number `pair`. It alternates from pair to pair, and also
/// between successive pairs that use the same seed.
fn arm_order(family: &BenchFamily, pair: u32) -> Vec<ArmSide> {
    let (mut sides, seeds) = (family.sides().to_vec(), family.sampling().seeds.len() as u32);
    if (pair + if seeds.is_multiple_of(2) { pair / seeds } else { 0 }) % 2 == 1 {
        sides.reverse();
    }
    sides
}

/// Runs each arm once. Returns whether the pair is valid, or `None` if a fault ends the case.
fn run_pair(
    runner: &mut SampleRunner<'_>,
    (case, fixture): (&BenchCase<'_>, Option<&CachedFixture>),
    scope: SampleStep,
    [pair, attempt]: [u32; 2],
) -> Result<Option<bool>, Error> {
    let (family, mut rows) = (&runner.plan.family, Vec::new());
    let seeds = &family.sampling().seeds;
    for side in arm_order(family, pair) {
        let template = SampleRow {
            arm: Some(side),
            attempt,
            seed: seeds[pair as usize % seeds.len()],
            ..SampleRow::new(&case.id, scope)
        };
        match runner.take_sample(case, fixture, template)? {
            Some(row) if row.fault.as_ref().is_none_or(|fault| fault.class.allows_rerun()) => {
                rows.push(row)
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(pair_fault(family, &rows.iter().collect::<Vec<&SampleRow>>()).is_none()))
}

/// Whether `test` holds for any regression gate of `case`, given the samples taken so far. Gates on
/// work counts are left out.
fn any_regression_gate(
    runner: &SampleRunner<'_>,
    case: &BenchCase<'_>,
    test: impl Fn(&MetricStats, crate::family::RegressionTolerance) -> bool,
) -> bool {
    let family = &runner.plan.family;
    let samples = CaseSamples::new(
        family,
        runner.log.rows.iter().filter(|row| row.case == case.id).collect(),
        case.clone(),
    );
    family.gates_of(case.scenario).filter(|gate| !metrics::is_work(&gate.metric)).any(|gate| {
        match gate.bound {
            GateBound::Regression(tolerance) => {
                samples.stats(&gate.metric).is_ok_and(|figure| test(&figure, tolerance))
            }
            _ => false,
        }
    })
}

/// Takes all the samples of one case: the verifier's control, the warm-up pairs, the measured pairs
/// and, if needed, the untimed runs that count work.
fn measure_case(
    runner: &mut SampleRunner<'_>,
    case: &BenchCase<'_>,
    run: &Run,
) -> Result<(), Error> {
    let (plan, started) = (runner.plan, Instant::now());
    let (family, progress) =
        (&plan.family, run.progress(&case.id, Some(u64::from(plan.warmup + plan.pairs))));
    let fixture = match &case.scenario.fixture {
        None => None,
        Some(name) => match runner.acquire_fixture(case, &family.fixtures[name])? {
            None => return Ok(()),
            fixture => fixture,
        },
    };
    let subject = (case, fixture.as_ref());
    if family.steps().verify.is_some() {
        let template = SampleRow {
            arm: Some(ArmSide::Candidate),
            seed: family.sampling().seeds[0],
            ..SampleRow::new(&case.id, SampleStep::Control)
        };
        if runner.take_sample(case, subject.1, template)?.is_none() {
            return Ok(());
        }
    }
    for pair in 0..plan.warmup {
        if run_pair(runner, subject, SampleStep::Warmup, [pair, pair])?.is_none() {
            return Ok(());
        }
        progress.advance();
    }
    let (mut wanted, mut valid, mut attempts) = (plan.pairs, 0, 0);
    while valid < wanted {
        match run_pair(runner, subject, SampleStep::Measure, [valid, attempts])? {
            Some(true) => valid += 1,
            Some(false) if attempts - valid < family.sampling().reruns => {}
            _ => return Ok(()),
        }
        attempts += 1;
        progress.advance();
        let has_time =
            plan.form != FamilyOrigin::Quick || started.elapsed() < QUICK_DOUBLING_TIMEOUT;
        if valid == wanted
            && has_time
            && any_regression_gate(runner, case, |figure, tolerance| {
                !figure.is_decided(tolerance) || figure.is_too_noisy(tolerance)
            })
        {
            wanted = plan.max_pairs.min(2 * wanted);
        }
        progress.set_remaining((wanted - valid).into());
    }
    let is_slower = |figure: &MetricStats, tolerance| {
        matches!(
            figure.compare(tolerance),
            Some(ComparisonResult::Regression | ComparisonResult::Tolerated)
        )
    };
    if plan.counts_work || any_regression_gate(runner, case, is_slower) {
        for pair in 0..family.sampling().seeds.len() as u32 {
            run_pair(runner, subject, SampleStep::Work, [pair, pair])?;
        }
    }
    Ok(())
}
