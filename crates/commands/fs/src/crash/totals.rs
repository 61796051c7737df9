//! What the workloads of a run, or of several shards, add up to.

use brownout_base::{Check, Status, counted};
use serde::{Deserialize, Serialize};

use super::floor::Coverage;
use crate::{CrashTask, Error};

pub(super) const NOTHING_WRITTEN: &str =
    "the workload wrote nothing to the disk. End it with a sync";

/// How many states something took.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cost {
    pub(super) states: u64,
    /// Those of them whose recovery was cut too, and that could not be judged.
    pub(super) in_recovery: u64,
    pub(super) undecided: u64,
    #[serde(default)]
    pub(super) floor: Coverage,
}

impl Cost {
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            states: self.states.saturating_add(other.states),
            in_recovery: self.in_recovery.saturating_add(other.in_recovery),
            undecided: self.undecided.saturating_add(other.undecided),
            floor: self.floor.and(other.floor),
        }
    }
}

/// Why no more workloads were tried. Of two shards, the later variant speaks for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum End {
    Exhausted,
    OutOfStates,
    OutOfTime,
    EnoughFound,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(super) cost: Cost,
    pub(super) workloads: u64,
    pub(super) findings: u64,
    pub(super) end: End,
    pub(super) model: String,
}

impl Totals {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            cost: self.cost.and(other.cost),
            workloads: self.workloads.saturating_add(other.workloads),
            findings: self.findings.saturating_add(other.findings),
            end: self.end.max(other.end),
            model: self.model,
        }
    }

    /// Whether findings ended it early.
    pub(crate) fn has_stopped(&self) -> bool {
        self.end == End::EnoughFound
    }

    /// Whether it found nothing, in no state.
    pub(crate) fn is_empty(&self) -> bool {
        self.findings == 0 && self.cost.states == 0
    }

    pub(crate) fn require_states(&self) -> Result<(), Error> {
        let cause = match self.end {
            End::OutOfTime => "no state was checked. Raise --max-time",
            _ => NOTHING_WRITTEN,
        };
        if self.is_empty() { Err(Error::Empty(cause.to_owned())) } else { Ok(()) }
    }

    /// What was covered of `task`.
    pub(crate) fn explored(&self, task: &CrashTask) -> String {
        let which = match (self.end, task.length) {
            (End::EnoughFound, _) => ", until enough had been found".to_owned(),
            (End::Exhausted, Some(length)) => {
                format!(": every sequence of up to {}", counted(length.into(), "operation"))
            }
            (End::Exhausted, None) => String::new(),
            (End::OutOfStates, _) => ". Raise --max-states for more".to_owned(),
            (End::OutOfTime, _) => ". Raise --max-time for more".to_owned(),
        };
        let later = match self.cost.in_recovery {
            0 => String::new(),
            count => format!(", {count} of them with the recovery cut too,"),
        };
        let [states, workloads] =
            [counted(self.cost.states, "state"), counted(self.workloads, "workload")];
        format!("{states}{later} of {workloads}{which}")
    }

    /// What is said of all states together, under ids that start with `name`.
    pub(crate) fn checks(&self, name: &str) -> Vec<Check> {
        let (Cost { states, undecided, .. }, mut checks) = (self.cost, Vec::new());
        if undecided > 0 {
            let message = format!(
                "in {} too much was unsynced to say whether the files are right. Add a sync to the workload",
                counted(undecided, "state")
            );
            checks.push(Check::new(format!("{name}/undecided"), Status::CouldNotRun, message));
        } else if self.findings == 0 && states > 0 {
            let message = format!(
                "all {states} states mount, keep the promises of the {} model, take a write and unmount clean",
                self.model
            );
            checks.push(Check::new(format!("{name}/states"), Status::Pass, message));
        }
        checks
    }
}
