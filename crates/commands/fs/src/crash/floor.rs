//! The coverage floor: the minimum that `fs crash` and `fs errors` must test before they may pass.
//!
//! The floor is a list of workloads and the essential crash states of each. The workloads come from
//! [`workloads`], unless the user gave one. For `fs crash`, the workload's `BlockTrace` chooses the
//! states. They are known only after recording, so the size of the part that a run did not reach is
//! an estimate.

use std::time::Duration;

use brownout_base::{Check, FloorResult, FloorTally, pluralize};
use brownout_block::{FsCapability, FsDescription};
use serde::{Deserialize, Serialize};

use super::op::FsOpKind;
use super::save_result;
use super::workload::FsWorkload;
use crate::engine::FsEngine;
use crate::sharding::StoredUnitResult;

/// The estimated number of floor states in a workload, used until one has been recorded.
const TYPICAL_STATES: u64 = 8;
/// A suggested budget is this many times the estimate. Workloads differ in their number of states,
/// and so do two recordings of one workload.
const BUDGET_MARGIN: u64 = 2;
/// The floor's workloads. Together they use every kind of operation and every kind of sync.
const WORKLOADS: [&str; 17] = [
    "create g;write g 0 5000;fsync g",
    "write f 10000 9000;fdatasync f",
    "rename a/f f;fsync .",
    "write f 4000 5000;sync",
    "rename a/f b/g;fsync b",
    "unlink f;fsync .",
    "truncate f 2500;fsync f",
    "dwrite f 10000 5000",
    "mwrite f 4000 5000",
    "direct a/f 16384 4096;fdatasync a/f",
    "link f b/g;fsync b",
    "mkdir c;rmdir b;fsync .",
    "symlink b/g;fsync b",
    "fallocate f 8192 16384;fsync f",
    "punch a/f 4096 8192;fsync a/f",
    "setxattr f 20;fsync f;removexattr f;fsync f",
    "chmod f;fsync f;create g;remount",
];

/// The floor's workloads, except any that needs a capability which `description` lacks.
pub(super) fn workloads(description: &FsDescription) -> Vec<FsWorkload> {
    let mut workloads = WORKLOADS.map(FsWorkload::built_in).to_vec();
    if !description.has(FsCapability::Syncfs) {
        for workload in &mut workloads {
            workload.replace_kind(FsOpKind::Sync, FsOpKind::Remount);
        }
    }
    workloads.retain(|workload| workload.kinds().all(|kind| kind.is_supported(description)));
    workloads
}

/// The user's `--max-time` and `--min-coverage`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BudgetOptions {
    /// How long the run may take after its controls have passed.
    pub max_time: Option<Duration>,
    /// The percentage of the coverage floor that must be tested for a pass.
    pub min_coverage: u8,
}

impl Default for BudgetOptions {
    fn default() -> Self {
        Self { max_time: None, min_coverage: 100 }
    }
}

/// How much of the coverage floor has been tested. The counts of several shards add up.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CoverageFloorCounts {
    /// The floor's states that were checked.
    pub(super) tried: u64,
    /// The floor's states that were in a recorded workload, but were not reached within the budget.
    pub(super) missed: u64,
    /// The floor's workloads that were recorded.
    pub(super) recorded: u64,
    /// The floor's workloads that were not reached within the budget.
    pub(super) unrecorded: u64,
}

impl CoverageFloorCounts {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            tried: self.tried.saturating_add(other.tried),
            missed: self.missed.saturating_add(other.missed),
            recorded: self.recorded.saturating_add(other.recorded),
            unrecorded: self.unrecorded.saturating_add(other.unrecorded),
        }
    }

    /// An estimate of the floor's untested states. It is 0 only if every state was tested.
    fn shortfall(self) -> u64 {
        let per_workload = match self.recorded {
            0 => TYPICAL_STATES,
            recorded => self.tried.saturating_add(self.missed).div_ceil(recorded).max(1),
        };
        self.missed.saturating_add(self.unrecorded.saturating_mul(per_workload))
    }

    /// The `--max-states` to suggest so that another run reaches `--min-coverage`.
    fn suggested_budget(self, limits: BudgetOptions) -> u64 {
        let unrecorded = self.unrecorded.saturating_mul(TYPICAL_STATES);
        let shortfall = self.shortfall().max(self.missed.saturating_add(unrecorded));
        // A run with `--log` has no workloads and knows its floor exactly, so it needs no margin.
        let margin = if self.recorded == 0 && self.unrecorded == 0 { 1 } else { BUDGET_MARGIN };
        let total = self.tried.saturating_add(shortfall).saturating_mul(margin);
        total.saturating_mul(limits.min_coverage.into()).div_ceil(100)
    }

    /// Saves these counts, and reports them unless this run is a shard, for which `merge` does so.
    pub(super) fn report(self, engine: &FsEngine, limits: BudgetOptions, spent: Duration) {
        let assignment = &engine.plan.assignment;
        save_result(engine, StoredUnitResult::Floor(assignment.shard().index(), self));
        if assignment.shard.is_none() && !engine.has_found_enough() {
            engine.check(self.check(limits, engine.is_out_of_time().then_some(spent)));
        }
    }

    /// The `coverage/floor` check. `spent` is the time taken, if `--max-time` ended the run.
    pub(crate) fn check(self, limits: BudgetOptions, spent: Option<Duration>) -> Check {
        let (tried, total) = (self.tried, self.tried.saturating_add(self.shortfall()));
        let tally = FloorTally { required: total, tried };
        let result = FloorResult::new(&[tally], limits.min_coverage);
        if result == FloorResult::Reached {
            let states = pluralize(tried, "state");
            return result.check(format!("the coverage floor was reached in {states}"));
        }
        let percent = tried.saturating_mul(100) / total;
        let reached = format!(
            "the budget ran out at {percent}% of the coverage floor, after {tried} of about {total} states"
        );
        if result == FloorResult::Accepted {
            let accepted = limits.min_coverage;
            return result.check(format!("{reached}. --min-coverage {accepted} accepts this"));
        }
        let remedy = match spent {
            Some(spent) if tried > 0 => {
                let seconds =
                    spent.as_secs_f64() * self.suggested_budget(limits) as f64 / tried as f64;
                format!("Raise --max-time to {}s", seconds.ceil())
            }
            Some(_) => "Raise --max-time".to_owned(),
            None => format!("Raise --max-states to {}", self.suggested_budget(limits)),
        };
        let message = format!(
            "{reached}. A pass needs about {} more. {remedy}, or accept less with --min-coverage",
            tally.shortfall(limits.min_coverage)
        );
        result.check(message)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use brownout_base::Status;

    use super::*;

    #[test]
    fn the_floor_uses_every_operation_and_its_workloads_are_valid() {
        let all = workloads(&FsDescription::default());
        let kinds: BTreeSet<&str> =
            all.iter().flat_map(FsWorkload::kinds).map(FsOpKind::name).collect();
        assert_eq!(kinds.len(), FsOpKind::Remount as usize + 1);
        for (ops, text) in all.iter().zip(WORKLOADS) {
            assert_eq!(ops.to_string().trim_end().replace('\n', ";"), text);
            FsWorkload::try_from(ops.to_string()).unwrap();
        }
    }

    #[test]
    fn only_the_whole_floor_passes_unless_the_user_accepts_less() {
        let status = |coverage: CoverageFloorCounts, min_coverage| {
            coverage.check(BudgetOptions { max_time: None, min_coverage }, None).status
        };
        let whole = CoverageFloorCounts { tried: 999, missed: 0, recorded: 9, unrecorded: 0 };
        assert_eq!(status(whole, 100), Status::Pass);
        assert_eq!(status(CoverageFloorCounts { missed: 1, ..whole }, 100), Status::CouldNotRun);
        let half = CoverageFloorCounts { unrecorded: 9, ..whole };
        assert_eq!(
            [50, 51].map(|percent| status(half, percent)),
            [Status::Warn, Status::CouldNotRun]
        );
    }
}
