//! `fs crash`: records workloads on a disk that logs its writes, and verifies the images that
//! simulated power cuts leave.
//!
//! The scheduler gives each workload to a worker. The worker's harness records the workload, the
//! tester chooses its crashes, and the verifier compares each recovered tree with the model.

mod budget;
mod controls;
mod errors;
mod finding;
mod floor;
mod generate;
mod harness;
mod op;
mod scheduler;
mod summary;
mod tester;
mod transient;
mod trigger;
mod verifier;
mod workload;
mod write_log;

use self::budget::SharedStateBudget;
pub(crate) use self::errors::errors;
use self::finding::FailedState;
pub use self::floor::BudgetOptions;
pub(crate) use self::floor::CoverageFloorCounts;
use self::generate::THOROUGH_CRASHES;
use self::harness::{CrashHarness, REMOVAL_FAILED};
use self::scheduler::{QueuedWorkload, WorkloadScheduler, run_workloads};
pub(crate) use self::summary::{FsStateCounts, WorkloadSummary};
use self::tester::{CrashTestConfig, shrink_lost_writes, test_workload};
pub use self::workload::FsWorkload;
pub(crate) use self::write_log::{crash_log, log_pass_check};
use crate::engine::FsEngine;
use crate::protocol::FsResponse;
use crate::sharding::StoredUnitResult;
use crate::{FsCrashOptions, Result};

const DEFAULT_MAX_STATES: u64 = 2000;
/// The percentage of generated states whose recovery is crashed too. As many have every file
/// deleted.
const EXTRA_TEST_PERCENT: u64 = 5;

pub(crate) fn crash(engine: &FsEngine, task: &FsCrashOptions) -> Result<()> {
    run_workloads(engine, task, DEFAULT_MAX_STATES, &test_and_shrink).map(drop)
}

/// Tests the crash states of `unit`, and shrinks its first failure.
fn test_and_shrink(
    scheduler: &WorkloadScheduler<'_>,
    harness: &mut CrashHarness<'_>,
    mut unit: QueuedWorkload,
) -> Result<Option<FailedState>> {
    let WorkloadScheduler { engine, task, budget, .. } = scheduler;
    let percent = if task.workload.is_some() { 100 } else { EXTRA_TEST_PERCENT };
    let config = CrashTestConfig {
        is_floor: unit.is_floor,
        crashes: unit.crashes,
        depth: task.depth,
        recovery_percent: percent,
        removal_percent: percent,
        budget,
    };
    let Some(failure) = test_workload(harness, &unit.workload, config, &mut unit.random)? else {
        return Ok(None);
    };
    let depth = failure.crashes.len();
    let max_states = (THOROUGH_CRASHES * depth) as u64;
    let removal_percent = if failure.violation.kind == REMOVAL_FAILED { 100 } else { 0 };
    let mut failure = scheduler.shrink(unit.number, failure, |fewer| {
        let config = CrashTestConfig {
            is_floor: false,
            crashes: THOROUGH_CRASHES,
            depth: depth as u32,
            recovery_percent: 100,
            removal_percent,
            budget: &SharedStateBudget::for_shrinking(engine, max_states),
        };
        test_workload(harness, fewer, config, &mut unit.random)
    })?;
    shrink_lost_writes(harness, &mut failure)?;
    Ok(Some(failure))
}

/// Has the supervisor save `result`, for `merge` and `--resume`.
fn save_result(engine: &FsEngine, result: StoredUnitResult) {
    engine.supervisor.send(&FsResponse::SaveResult(result));
}
