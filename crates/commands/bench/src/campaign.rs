//! Runs one benchmark campaign: decides which samples to take and in which order, then reports.

mod page_cache;
mod plan;
mod runner;
mod workspace;

use std::time::{Duration, Instant};

use brownout_block::kernel::begin_case;
use brownout_report::Run;

use self::plan::CampaignPlan;
use self::runner::SampleRunner;
use self::workspace::BenchWorkspace;
use crate::charts::report_charts;
use crate::comparison::{CaseSamples, MetricStats, pair_fault};
use crate::evaluate::evaluate;
use crate::family::{ArmSide, BenchFamily, RegressionTolerance};
use crate::records::{BenchCampaign, CampaignHeader, FamilyOrigin, SampleLog, SampleStep};
use crate::{BenchOptions, CaseSelection, Error, storage};

/// The quick form stops doubling its number of pairs after this much time.
const QUICK_DOUBLING_TIMEOUT: Duration = Duration::from_secs(90);

/// Runs the benchmark cases that `options` select, and reports the results to `run`.
pub fn bench(options: &BenchOptions, run: &Run) -> Result<(), Error> {
    let plan = CampaignPlan::new(options)?;
    if options.selection == CaseSelection::SelfCheck {
        return plan.self_check(run);
    }
    begin_case("volume/before");
    let mut workspace = BenchWorkspace::open(&plan)?;
    begin_case("");
    let has_evidence = plan.form != FamilyOrigin::Quick || run.has_evidence();
    let evidence = if has_evidence { Some(run.evidence_dir()?) } else { None };
    options.exports.require_outside(evidence.as_deref())?;
    let header = plan.header(&mut workspace, evidence.as_deref())?;
    let mut log = match &evidence {
        Some(dir) => SampleLog::create(dir, &header, &plan.redactor.redact_family(&plan.text))?,
        None => SampleLog::default(),
    };
    let mut extra_checks = Vec::new();
    if plan.form == FamilyOrigin::BuiltIn {
        extra_checks.push(storage::tmpfs_control()?);
    }
    let mut measure_all = || {
        for case in plan.cases() {
            let mut runner = SampleRunner::new(&plan, &case, &mut workspace, &mut log);
            measure_case(&mut runner, &header, run)?;
        }
        log.add(plan.custody_row(&header, &mut workspace.step_reaper)?)
    };
    let finished = measure_all();
    begin_case("volume/afterwards");
    if finished.is_ok() {
        extra_checks.extend(workspace.close());
    }
    let wants_admission = plan.form == FamilyOrigin::File && options.overrides().is_empty();
    let campaign = BenchCampaign { header, family: plan.family, rows: log.rows };
    let admission = evaluate(&campaign, extra_checks, wants_admission, run);
    report_charts(&campaign, run);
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

/// How an attempt to take a pair of samples ended.
#[derive(PartialEq)]
enum PairResult {
    Valid,
    /// The pair does not count, but may be run again.
    Invalid,
    /// A fault ends the whole case.
    Fatal,
}

/// Runs each arm once. `attempt` differs from `pair` in that it also counts invalid pairs.
fn run_pair(
    runner: &mut SampleRunner<'_>,
    step: SampleStep,
    pair: u32,
    attempt: u32,
) -> Result<PairResult, Error> {
    let family = &runner.plan.family;
    let seeds = &family.sampling().seeds;
    let mut rows = Vec::new();
    for side in arm_order(family, pair) {
        match runner.take_sample(step, side, seeds[pair as usize % seeds.len()], attempt)? {
            Some(row) if row.fault.iter().all(|fault| fault.class.allows_rerun()) => rows.push(row),
            _ => return Ok(PairResult::Fatal),
        }
    }
    let is_valid = pair_fault(family, &Vec::from_iter(&rows)).is_none();
    Ok(if is_valid { PairResult::Valid } else { PairResult::Invalid })
}

/// Whether `test` holds for any regression gate of `case`, given the samples taken so far. Gates on
/// work counts are left out.
fn any_regression_gate(
    runner: &SampleRunner<'_>,
    test: fn(&MetricStats, RegressionTolerance) -> bool,
) -> bool {
    let (family, case) = (&runner.plan.family, runner.case);
    let rows = runner.log.rows.iter().filter(|row| row.case == case.id).collect();
    let samples = CaseSamples::new(family, rows, case.clone());
    family.gates_of(case.scenario).any(|gate| {
        let Some(tolerance) = gate.statistical_tolerance() else { return false };
        samples.stats(&gate.metric).is_ok_and(|stats| test(&stats, tolerance))
    })
}

/// Takes all the samples of one case: the verifier's control, the warm-up pairs, the measured pairs
/// and, if needed, the untimed runs that count work.
fn measure_case(
    runner: &mut SampleRunner<'_>,
    header: &CampaignHeader,
    run: &Run,
) -> Result<(), Error> {
    let started = Instant::now();
    let plan = runner.plan;
    let sampling = plan.family.sampling();
    let progress = run.progress(&runner.case.id, Some(u64::from(plan.warmup + plan.pairs)));
    if !runner.acquire_fixture(header.source.as_ref().map(|source| source.commit.as_str()))? {
        return Ok(());
    }
    if plan.family.steps().verify.is_some() {
        let seed = sampling.seeds[0];
        if runner.take_sample(SampleStep::Control, ArmSide::Candidate, seed, 0)?.is_none() {
            return Ok(());
        }
    }
    for pair in 0..plan.warmup {
        if run_pair(runner, SampleStep::Warmup, pair, pair)? == PairResult::Fatal {
            return Ok(());
        }
        progress.advance();
    }
    let (mut wanted, mut valid, mut attempts) = (plan.pairs, 0, 0);
    while valid < wanted {
        match run_pair(runner, SampleStep::Measure, valid, attempts)? {
            PairResult::Valid => valid += 1,
            PairResult::Invalid if attempts - valid < sampling.reruns => {}
            _ => return Ok(()),
        }
        attempts += 1;
        progress.advance();
        let has_time =
            plan.form != FamilyOrigin::Quick || started.elapsed() < QUICK_DOUBLING_TIMEOUT;
        if valid == wanted && has_time && any_regression_gate(runner, MetricStats::needs_more_pairs)
        {
            wanted = plan.max_pairs.min(2 * wanted);
        }
        progress.set_remaining((wanted - valid).into());
    }
    if plan.counts_work || any_regression_gate(runner, MetricStats::is_worse) {
        for pair in 0..sampling.seeds.len() as u32 {
            run_pair(runner, SampleStep::Work, pair, pair)?;
        }
    }
    Ok(())
}
