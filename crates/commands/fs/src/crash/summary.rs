//! The totals of `fs crash` and `fs errors`, for one run or for several shards.

use brownout_base::{Reporter, Status, pluralize};
use serde::{Deserialize, Serialize};

use super::floor::CoverageFloorCounts;
use crate::{Error, FsCrashOptions, Result};

pub(super) const NOTHING_WRITTEN: &str =
    "the workload wrote nothing to the disk. End it with a sync";

/// Counts the crash states that were checked.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FsStateCounts {
    pub(super) states: u64,
    /// The states that came from a power cut during recovery.
    pub(super) in_recovery: u64,
    /// The states for which the model could not decide whether they are allowed.
    pub(super) undecided: u64,
    #[serde(default)]
    pub(super) floor: CoverageFloorCounts,
}

impl FsStateCounts {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            states: self.states.saturating_add(other.states),
            in_recovery: self.in_recovery.saturating_add(other.in_recovery),
            undecided: self.undecided.saturating_add(other.undecided),
            floor: self.floor.plus(other.floor),
        }
    }
}

/// Why a run stopped testing workloads. When shards are merged, the later variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum WorkloadStopReason {
    Exhausted,
    OutOfStates,
    OutOfTime,
    EnoughFound,
}

/// The totals of a run of `fs crash` or `fs errors`, or of one shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkloadSummary {
    pub(super) cost: FsStateCounts,
    pub(super) workloads: u64,
    pub(super) findings: u64,
    pub(super) end: WorkloadStopReason,
    pub(super) model: String,
}

impl WorkloadSummary {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            cost: self.cost.plus(other.cost),
            workloads: self.workloads.saturating_add(other.workloads),
            findings: self.findings.saturating_add(other.findings),
            end: self.end.max(other.end),
            model: self.model,
        }
    }

    /// Whether the run stopped early because it reached the limit of findings.
    pub(crate) fn hit_finding_limit(&self) -> bool {
        self.end == WorkloadStopReason::EnoughFound
    }

    /// Whether the run checked no state and had no finding.
    pub(crate) fn is_empty(&self) -> bool {
        self.findings == 0 && self.cost.states == 0
    }

    pub(crate) fn require_states(&self) -> Result<()> {
        let cause = match self.end {
            WorkloadStopReason::OutOfTime => "no state was checked. Raise --max-time",
            _ => NOTHING_WRITTEN,
        };
        if self.is_empty() { Err(Error::nothing_to_test(cause)) } else { Ok(()) }
    }

    /// The text of the `explored` note, which says how much of `task` was covered.
    fn explored(&self, task: &FsCrashOptions) -> String {
        let reason = match (self.end, task.length) {
            (WorkloadStopReason::EnoughFound, _) => ", until the limit of findings was reached",
            (WorkloadStopReason::Exhausted, Some(length)) => {
                &format!(": every sequence of up to {}", pluralize(length, "operation"))
            }
            (WorkloadStopReason::Exhausted, None) => "",
            (WorkloadStopReason::OutOfStates, _) => ". Raise --max-states for more",
            (WorkloadStopReason::OutOfTime, _) => ". Raise --max-time for more",
        };
        let in_recovery = match self.cost.in_recovery {
            0 => String::new(),
            count => format!(" ({count} with another power cut during recovery)"),
        };
        let [states, workloads] =
            [pluralize(self.cost.states, "state"), pluralize(self.workloads, "workload")];
        format!("{states}{in_recovery} from {workloads}{reason}")
    }

    /// Reports what was explored, and the checks of all states together under the id prefix `name`.
    pub(crate) fn report(&self, reporter: &Reporter, name: &str, task: &FsCrashOptions) {
        reporter.note("explored", self.explored(task));
        let FsStateCounts { states, undecided, .. } = self.cost;
        if undecided > 0 {
            let message = format!(
                "{} had too many unsynced changes to decide whether the files are correct. Add a sync to the workload",
                pluralize(undecided, "state")
            );
            reporter.simple_check(format!("{name}/undecided"), Status::CouldNotRun, message);
        } else if self.findings == 0 && states > 0 {
            let message = format!(
                "all {states} states mount, satisfy the {} persistence model, accept a write and unmount cleanly",
                self.model
            );
            reporter.simple_check(format!("{name}/states"), Status::Pass, message);
        }
    }
}
