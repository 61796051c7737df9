//! `fs crash`: records workloads on a disk that logs its writes, and verifies every image that it
//! builds from a simulated power cut.
//!
//! This module schedules workloads on worker threads, for both `fs crash` and `fs errors`.

mod controls;
mod errors;
mod finding;
mod floor;
mod generate;
mod harness;
mod op;
mod summary;
mod tester;
mod transient;
mod trigger;
mod verifier;
mod workload;
mod write_log;

use std::collections::HashSet;
use std::iter::Zip;
use std::ops::RangeFrom;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use brownout_base::{Check, Rng};
use brownout_model::PersistenceModel;

pub(crate) use self::errors::errors;
pub(crate) use self::finding::{SCHEMA, replay_plan};
pub use self::floor::BudgetOptions;
pub(crate) use self::floor::{FLOOR_CHECK, FloorCounts};
use self::generate::{WorkloadGenerator, small_files};
use self::harness::CrashHarness;
use self::summary::WorkloadStopReason;
pub(crate) use self::summary::{FsStateCounts, WorkloadSummary};
use self::tester::{CrashTestConfig, FailedState, SharedBudget, test_workload, with_fewest_losses};
pub use self::workload::FsWorkload;
pub(crate) use self::write_log::{crash_log, log_pass_check};
use crate::engine::{
    FsEngine, begin_phase, count, has_found_enough, in_parallel, is_out_of_time, is_stopping, note,
    send, send_check, stop_after,
};
use crate::message::FsMessage;
use crate::sharding::StoredUnitResult;
use crate::{CrashTask, Error};

const DEFAULT_MAX_STATES: u64 = 2000;
/// The number of crashes sampled from each short and each long generated workload.
const SHORT_CRASHES: usize = 12;
const LONG_CRASHES: usize = 40;
/// The number of crashes sampled from each workload with `--length`, and while shrinking.
const THOROUGH_CRASHES: usize = 60;
/// The percentages of states that also get a crash during recovery, and a test that deletes every
/// file.
const RECOVERY_PERCENT: u64 = 5;
const REMOVAL_PERCENT: u64 = 5;

/// A stream of workloads, each with the number of crashes to sample from it.
type WorkloadStream<'a> = Box<dyn Iterator<Item = (FsWorkload, usize)> + Send + 'a>;

/// A workload that has been assigned to a worker.
struct QueuedWorkload {
    number: u64,
    workload: FsWorkload,
    /// Whether the workload belongs to the coverage floor.
    is_floor: bool,
    /// The number of crashes to sample, in addition to the crashes of the coverage floor.
    crashes: usize,
}

/// Hands out the workloads of `fs crash` or `fs errors` to the workers, and holds their shared
/// budget and findings.
struct WorkloadScheduler<'a> {
    engine: &'a FsEngine,
    task: &'a CrashTask,
    model: PersistenceModel,
    budget: SharedBudget,
    workloads: Mutex<Zip<RangeFrom<u64>, WorkloadStream<'a>>>,
    /// The number of workloads, at the front of the queue, that make up the coverage floor.
    floor_workloads: u64,
    /// Each worker holds a read lock on this while it tests a workload of the coverage floor.
    floor_running: RwLock<()>,
    is_exhausted: AtomicBool,
    has_error: AtomicBool,
    tried: AtomicU64,
    /// The id and the message of each finding so far. An expectation can match either.
    findings: Mutex<HashSet<(String, String)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The generated workloads that run after the coverage floor.
fn sampled_workloads<'a>(
    engine: &FsEngine,
    task: &CrashTask,
    generator: &'a WorkloadGenerator,
    model: PersistenceModel,
    states: u64,
) -> WorkloadStream<'a> {
    let mut random = engine.random("workloads");
    let mut short: Vec<_> = (1..=task.length.unwrap_or(3))
        .map(|length| generator.short_workloads(length, &mut random))
        .collect();
    if task.length.is_some() {
        return Box::new(short.into_iter().flatten().map(|workload| (workload, THOROUGH_CRASHES)));
    }
    let small =
        (small_files(generator.sync_all, &mut random), (states / 20).clamp(2, 200) as usize);
    let mixture =
        [1, 2, 3, 2, 1, 2, 3, 0].into_iter().cycle().filter_map(move |length: usize| match length
            .checked_sub(1)
        {
            Some(index) => Some((short[index].next()?, SHORT_CRASHES)),
            None => Some((generator.long_workload(model, &mut random), LONG_CRASHES)),
        });
    Box::new([small].into_iter().chain(mixture))
}

/// Records how much of the coverage floor was tried, and reports it unless this run is a shard.
/// `merge` reports the coverage of shards.
fn report_coverage(
    engine: &FsEngine,
    coverage: FloorCounts,
    limits: BudgetOptions,
    spent: Duration,
) {
    let assignment = &engine.plan.assignment;
    send(&FsMessage::Result(StoredUnitResult::Floor(assignment.shard().index(), coverage)));
    if assignment.shard.is_none() && !has_found_enough() {
        send_check(coverage.check(limits, is_out_of_time().then_some(spent)));
    }
}

impl<'a> WorkloadScheduler<'a> {
    /// Runs the controls, then calls `test` for each workload until the budget is spent. `test`
    /// returns whether the workload passed. Returns the number of findings.
    fn run(
        engine: &FsEngine,
        task: &CrashTask,
        default_states: u64,
        test: impl Fn(
            &WorkloadScheduler<'_>,
            &mut CrashHarness<'_>,
            QueuedWorkload,
            &mut Rng,
        ) -> Result<bool, Error>
        + Sync,
    ) -> Result<u64, Error> {
        let description = &engine.description;
        let unsupported = task
            .workload
            .iter()
            .flat_map(FsWorkload::kinds)
            .find(|kind| kind.capability().is_some_and(|needed| !description.has(needed)));
        if let Some(kind) = unsupported {
            return Err(Error::NothingToTest(format!(
                "{} does not support the operation `{}`. Remove it from the workload",
                description.name,
                kind.name()
            )));
        }
        let model = PersistenceModel::ALL
            .into_iter()
            .find(|model| task.model.as_deref() == Some(model.name()))
            .unwrap_or(description.model);
        begin_phase("running the controls", None);
        let mut first = CrashHarness::new(engine, task.latency)?;
        controls::run(&mut first, model)?;
        engine.finish_controls();
        stop_after(task.limits.max_time);

        let is_open_ended =
            task.length.is_some() || (task.limits.max_time.is_some() && task.workload.is_none());
        let limit = task.max_states.or((!is_open_ended).then_some(default_states));
        let (states, generator, started) =
            (limit.unwrap_or(u64::MAX), WorkloadGenerator::new(description), Instant::now());
        let assignment = &engine.plan.assignment;
        let earlier = assignment
            .passed
            .iter()
            .fold(FsStateCounts::default(), |sum, (_, counts)| sum.plus(*counts));
        let left = assignment.shard().share_of(states).saturating_sub(earlier.states);
        let (floor_workloads, workloads): (u64, WorkloadStream<'_>) = match task.workload.clone() {
            Some(workload) => (1, Box::new(std::iter::once((workload, states as usize)))),
            None => {
                let floor = floor::workloads(description);
                let sampled = sampled_workloads(engine, task, &generator, model, states);
                (
                    floor.len() as u64,
                    Box::new(floor.into_iter().map(|workload| (workload, 0)).chain(sampled)),
                )
            }
        };
        let scheduler = WorkloadScheduler {
            engine,
            task,
            model,
            budget: SharedBudget::for_run(left, task.max_states.is_none()),
            workloads: (0..).zip(workloads).into(),
            floor_workloads,
            floor_running: RwLock::default(),
            is_exhausted: false.into(),
            has_error: false.into(),
            tried: 0.into(),
            findings: Mutex::default(),
        };
        begin_phase("checking states", limit.map(|_| left));
        let (first, jobs) = (
            Mutex::new(Some(first)),
            if task.workload.is_some() {
                1
            } else {
                engine.plan.jobs.min((left / 8).max(1) as usize)
            },
        );
        let new_harness = || {
            CrashHarness::new(engine, task.latency)
                .map_err(|error| Error::SecondVolume(error.to_string()))
        };
        let worker_counts = in_parallel(jobs, |_| {
            let spare = lock(&first).take();
            let result = spare.map_or_else(new_harness, Ok).and_then(|mut harness| {
                let mut total = std::mem::take(&mut harness.counts);
                while let Some((unit, _floor_guard)) = scheduler.next_workload() {
                    let number = unit.number;
                    let mut random = engine.random(&format!("cuts {number}"));
                    let has_passed = test(&scheduler, &mut harness, unit, &mut random)?;
                    let counts = std::mem::take(&mut harness.counts);
                    total = total.plus(counts);
                    if !has_passed {
                        send(&FsMessage::ShrinkDone(number));
                    } else if !is_stopping() {
                        send(&FsMessage::Result(StoredUnitResult::Passed(number, counts)));
                    }
                }
                Ok(total)
            });
            result.inspect_err(|_| scheduler.has_error.store(true, Ordering::Relaxed))
        });
        count(
            "states_checked_count",
            earlier.states + scheduler.budget.spent.load(Ordering::Relaxed),
        );
        count("checking_ns", started.elapsed().as_nanos() as u64);
        let counts = worker_counts?.into_iter().fold(FsStateCounts::default(), FsStateCounts::plus);
        scheduler.report_summary(earlier, counts, started.elapsed())
    }

    /// The next workload to test. A workload of the coverage floor comes with a guard, which the
    /// worker holds until it is done. Other workloads wait for those guards, so that they do not
    /// use up the budget that the floor needs.
    fn next_workload(&self) -> Option<(QueuedWorkload, Option<RwLockReadGuard<'_, ()>>)> {
        let mut workloads = lock(&self.workloads);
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
        let guard =
            is_floor.then(|| self.floor_running.read().unwrap_or_else(PoisonError::into_inner));
        Some((QueuedWorkload { number, workload, is_floor, crashes }, guard))
    }

    /// Sends `failure` to the supervisor before shrinking it, in case the run ends first.
    fn send_unshrunk(&self, unit: &QueuedWorkload, failure: &FailedState) {
        let check = finding::to_check(self.engine, self.task, &unit.workload, failure);
        send(&FsMessage::Unshrunk(unit.number, check));
    }

    /// Reports `failure` as `check`, unless an earlier finding had the same id and message.
    fn report(
        &self,
        workload: &FsWorkload,
        failure: &FailedState,
        check: Check,
    ) -> Result<(), Error> {
        let is_new = lock(&self.findings).insert((check.id.clone(), check.message.clone()));
        if is_new { finding::report(self.engine, workload, failure, check) } else { Ok(()) }
    }

    /// Reports the totals and the coverage, and returns the number of findings. `earlier` counts
    /// the states that were checked before a resume.
    fn report_summary(
        &self,
        earlier: FsStateCounts,
        counts: FsStateCounts,
        spent: Duration,
    ) -> Result<u64, Error> {
        let [states, in_recovery, tried] =
            [&self.budget.spent, &self.budget.in_recovery, &self.tried]
                .map(|number| number.load(Ordering::Relaxed));
        let (findings, assignment) = (lock(&self.findings), &self.engine.plan.assignment);
        let summary = WorkloadSummary {
            cost: earlier.plus(FsStateCounts { states, in_recovery, ..counts }),
            workloads: tried + assignment.passed.len() as u64,
            findings: findings.len() as u64,
            end: match self.is_exhausted.load(Ordering::Relaxed) && self.budget.allows(false) {
                _ if has_found_enough() => WorkloadStopReason::EnoughFound,
                _ if is_out_of_time() => WorkloadStopReason::OutOfTime,
                true => WorkloadStopReason::Exhausted,
                false => WorkloadStopReason::OutOfStates,
            },
            model: self.model.to_string(),
        };
        count("states_in_recovery_count", summary.cost.in_recovery);
        count("states_undecided_count", summary.cost.undecided);
        count("workloads_count", summary.workloads);
        note("explored", summary.explored(self.task));
        summary.checks(self.engine.plan.task.name()).into_iter().for_each(send_check);
        let own_floor = (0..self.floor_workloads).filter(|&number| assignment.shard().owns(number));
        let unrecorded = (own_floor.count() as u64).saturating_sub(summary.cost.floor.recorded);
        let coverage = FloorCounts { unrecorded, ..summary.cost.floor };
        report_coverage(self.engine, coverage, self.task.limits, spent);
        send(&FsMessage::Result(StoredUnitResult::Totals(
            assignment.shard().index(),
            summary.clone(),
        )));
        match assignment.shard {
            Some(_) if summary.is_empty() => send(&FsMessage::IdleShard),
            _ => summary.require_states()?,
        }
        Ok(summary.findings)
    }
}

pub(crate) fn crash(engine: &FsEngine, task: &CrashTask) -> Result<(), Error> {
    let test = |scheduler: &WorkloadScheduler<'_>,
                harness: &mut CrashHarness<'_>,
                unit: QueuedWorkload,
                random: &mut Rng| {
        let percent =
            |default_percent: u64| if task.workload.is_some() { 100 } else { default_percent };
        let config = CrashTestConfig {
            model: scheduler.model,
            is_floor: unit.is_floor,
            crashes: unit.crashes,
            depth: task.depth,
            recovery_percent: percent(RECOVERY_PERCENT),
            removal_percent: percent(REMOVAL_PERCENT),
            budget: &scheduler.budget,
        };
        let Some(failure) = test_workload(harness, &unit.workload, config, random)? else {
            return Ok(true);
        };
        scheduler.send_unshrunk(&unit, &failure);
        let (depth, removal_percent) = (
            failure.crashes.len() as u32,
            if failure.violation.kind == "removal" { 100 } else { 0 },
        );
        let (workload, failure) = finding::shrink(unit.workload, failure, |fewer| {
            let budget = SharedBudget::for_shrinking(THOROUGH_CRASHES as u64 * u64::from(depth));
            test_workload(
                harness,
                fewer,
                CrashTestConfig {
                    is_floor: false,
                    crashes: THOROUGH_CRASHES,
                    depth,
                    recovery_percent: 100,
                    removal_percent,
                    budget: &budget,
                    ..config
                },
                random,
            )
        })?;
        let failure = with_fewest_losses(harness, &workload, scheduler.model, failure)?;
        scheduler.report(
            &workload,
            &failure,
            finding::to_check(engine, task, &workload, &failure),
        )?;
        Ok(false)
    };
    WorkloadScheduler::run(engine, task, DEFAULT_MAX_STATES, test).map(drop)
}
