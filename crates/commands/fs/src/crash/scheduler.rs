//! Hands out the workloads of `fs crash` and `fs errors` to worker threads, and sums their results.

use std::collections::HashSet;
use std::iter::Zip;
use std::ops::RangeFrom;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use brownout_base::{Rng, ThreadPool};
use brownout_model::PersistenceModel;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::budget::SharedStateBudget;
use super::finding::FailedState;
use super::floor::{self, CoverageFloorCounts};
use super::generate::{WorkloadGenerator, WorkloadStream};
use super::harness::CrashHarness;
use super::summary::{FsStateCounts, WorkloadStopReason, WorkloadSummary};
use super::workload::FsWorkload;
use super::{controls, save_result};
use crate::engine::FsEngine;
use crate::protocol::FsResponse;
use crate::sharding::StoredUnitResult;
use crate::{Error, FsCrashOptions, Result};

/// A workload that has been assigned to a worker.
pub(super) struct QueuedWorkload {
    pub(super) number: u64,
    pub(super) workload: FsWorkload,
    /// Whether the workload belongs to the coverage floor.
    pub(super) is_floor: bool,
    /// The number of crashes to sample, in addition to the crashes of the coverage floor.
    pub(super) crashes: usize,
    pub(super) random: Rng,
}

/// The queue of workloads, and the budget and findings that all workers share.
pub(super) struct WorkloadScheduler<'a> {
    pub(super) engine: &'a FsEngine,
    pub(super) task: &'a FsCrashOptions,
    pub(super) budget: SharedStateBudget<'a>,
    workloads: Mutex<Zip<RangeFrom<u64>, WorkloadStream<'a>>>,
    /// The number of workloads, at the front of the queue, that make up the coverage floor.
    floor_workloads: u64,
    /// Each worker holds a read lock on this while it tests a workload of the coverage floor.
    floor_running: RwLock<()>,
    is_exhausted: AtomicBool,
    has_error: AtomicBool,
    tried: AtomicU64,
    /// The sum of the workers' counts, which includes the states of shrinking.
    counts: Mutex<FsStateCounts>,
    /// The id of each finding so far.
    pub(super) findings: Mutex<HashSet<String>>,
}

/// Tests one workload, and returns its first failure, shrunk.
type WorkloadTest<'a> = dyn Fn(&WorkloadScheduler, &mut CrashHarness, QueuedWorkload) -> Result<Option<FailedState>>
    + Sync
    + 'a;

/// Runs the controls, then calls `test` for each workload until the budget is spent. Returns the
/// number of findings.
pub(super) fn run_workloads(
    engine: &FsEngine,
    task: &FsCrashOptions,
    default_states: u64,
    test: &WorkloadTest,
) -> Result<u64> {
    let FsEngine { description, plan, .. } = engine;
    let mut kinds = task.workload.iter().flat_map(FsWorkload::kinds);
    if let Some(kind) = kinds.find(|kind| !kind.is_supported(description)) {
        let (name, op) = (&description.name, kind.name());
        return Err(Error::NothingToTest(format!(
            "{name} does not support the operation `{op}`. Remove it from the workload"
        )));
    }
    let is_chosen = |model: &PersistenceModel| task.model.as_deref() == Some(model.name());
    let model = PersistenceModel::ALL.into_iter().find(is_chosen).unwrap_or(description.model);
    engine.begin_controls();
    let mut first = CrashHarness::new(engine, model, task.latency)?;
    controls::run(&mut first)?;
    engine.finish_controls();

    let started = Instant::now();
    let is_open_ended =
        task.length.is_some() || (task.limits.max_time.is_some() && task.workload.is_none());
    let limit = task.max_states.or((!is_open_ended).then_some(default_states));
    let states = limit.unwrap_or(u64::MAX);
    let earlier = plan.assignment.passed.values().copied();
    let earlier = earlier.fold(FsStateCounts::default(), FsStateCounts::plus);
    let remaining = plan.assignment.shard().share_of(states).saturating_sub(earlier.states);
    let generator = WorkloadGenerator::new(description);
    let (floor_workloads, workloads): (u64, WorkloadStream<'_>) = match task.workload.clone() {
        Some(workload) => (1, Box::new(std::iter::once((workload, states as usize)))),
        None => {
            let floor = floor::workloads(description).into_iter().map(|workload| (workload, 0));
            let sampled = generator.stream(task.length, model, states, engine.random("workloads"));
            (floor.len() as u64, Box::new(floor.chain(sampled)))
        }
    };
    let scheduler = WorkloadScheduler {
        engine,
        task,
        budget: SharedStateBudget::for_run(engine, remaining, task.max_states.is_none()),
        workloads: (0..).zip(workloads).into(),
        floor_workloads,
        floor_running: RwLock::default(),
        is_exhausted: false.into(),
        has_error: false.into(),
        tried: 0.into(),
        counts: std::mem::take(&mut first.counts).into(),
        findings: Mutex::default(),
    };
    engine.begin_phase("checking states", limit.map(|_| remaining));
    let max_jobs = if task.workload.is_some() { 1 } else { (remaining / 8).max(1) as usize };
    // One worker reuses the harness of the controls. Each of the others creates its own.
    let mut harnesses = vec![Some(first)];
    harnesses.resize_with(plan.jobs.min(max_jobs), || None);
    let result = ThreadPool::new(&mut harnesses).run_each(|harness| {
        let new_harness = || CrashHarness::new(engine, model, task.latency);
        let result = match harness.take().map_or_else(new_harness, Ok) {
            Ok(harness) => scheduler.run_worker(harness, test),
            Err(error) => Err(Error::SecondVolume(error.to_string())),
        };
        scheduler.has_error.fetch_or(result.is_err(), Ordering::Relaxed);
        result
    });
    engine.count("states_checked_count", earlier.states + scheduler.budget.spent().states);
    engine.count("checking_ns", started.elapsed().as_nanos() as u64);
    result?;
    scheduler.report_summary(earlier, model, started.elapsed())
}

impl WorkloadScheduler<'_> {
    fn run_worker(&self, mut harness: CrashHarness, test: &WorkloadTest) -> Result<()> {
        while let Some((unit, _floor_guard)) = self.next_workload() {
            let number = unit.number;
            tracing::debug!(number, ops = unit.workload.signature(), "testing a workload");
            let failure = test(self, &mut harness, unit)?;
            let counts = std::mem::take(&mut harness.counts);
            if let Some(failure) = failure {
                self.report(&failure)?;
                self.engine.supervisor.send(&FsResponse::ShrinkDone(number));
            } else if !self.engine.is_stopping() {
                save_result(self.engine, StoredUnitResult::Passed(number, counts));
            }
            let mut total = self.counts.lock();
            *total = total.plus(counts);
        }
        Ok(())
    }

    /// The next workload to test. A workload of the coverage floor comes with a guard, which the
    /// worker holds until it is done. Other workloads wait for those guards, so that they do not
    /// use up the budget that the floor needs.
    fn next_workload(&self) -> Option<(QueuedWorkload, Option<RwLockReadGuard<'_, ()>>)> {
        let mut workloads = self.workloads.lock();
        let next = workloads.find(|(number, _)| self.engine.plan.assignment.is_pending(*number));
        self.is_exhausted.fetch_or(next.is_none(), Ordering::Relaxed);
        let (number, (workload, crashes)) = next?;
        let is_floor = number < self.floor_workloads;
        if !is_floor {
            drop(self.floor_running.write());
        }
        if !self.budget.allows(is_floor) || self.has_error.load(Ordering::Relaxed) {
            return None;
        }
        self.tried.fetch_add(1, Ordering::Relaxed);
        let random = self.engine.random(&format!("cuts {number}"));
        let guard = is_floor.then(|| self.floor_running.read());
        Some((QueuedWorkload { number, workload, is_floor, crashes, random }, guard))
    }

    /// Reports the totals and the coverage, and returns the number of findings. `earlier` counts
    /// the states that were checked before a resume.
    fn report_summary(
        &self,
        earlier: FsStateCounts,
        model: PersistenceModel,
        spent: Duration,
    ) -> Result<u64> {
        let engine = self.engine;
        let assignment = &engine.plan.assignment;
        let FsStateCounts { states, in_recovery, .. } = self.budget.spent();
        let summary = WorkloadSummary {
            cost: earlier.plus(FsStateCounts { states, in_recovery, ..*self.counts.lock() }),
            workloads: self.tried.load(Ordering::Relaxed) + assignment.passed.len() as u64,
            findings: self.findings.lock().len() as u64,
            end: if engine.has_found_enough() {
                WorkloadStopReason::EnoughFound
            } else if engine.is_out_of_time() {
                WorkloadStopReason::OutOfTime
            } else if self.is_exhausted.load(Ordering::Relaxed) && self.budget.allows(false) {
                WorkloadStopReason::Exhausted
            } else {
                WorkloadStopReason::OutOfStates
            },
            model: model.to_string(),
        };
        engine.count("states_in_recovery_count", summary.cost.in_recovery);
        engine.count("states_undecided_count", summary.cost.undecided);
        engine.count("workloads_count", summary.workloads);
        summary.report(engine, engine.plan.task.name(), self.task);
        let floor = summary.cost.floor;
        let unrecorded =
            assignment.owned_below(self.floor_workloads).saturating_sub(floor.recorded);
        CoverageFloorCounts { unrecorded, ..floor }.report(engine, self.task.limits, spent);
        save_result(engine, StoredUnitResult::Totals(assignment.shard().index(), summary.clone()));
        match assignment.shard {
            Some(_) if summary.is_empty() => engine.supervisor.send(&FsResponse::IdleShard),
            _ => summary.require_states()?,
        }
        Ok(summary.findings)
    }
}
