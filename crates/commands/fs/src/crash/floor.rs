//! The coverage floor: the least that `fs crash` and `fs errors` must try before they may pass.
//!
//! The floor is a list of workloads, and the essential states of each. The workloads are
//! [`workloads`], or the one that the user gave. `Tape::floor_cuts` chooses the states of
//! `fs crash`. They are known only once a workload has been recorded, so the size of the part that
//! a run did not reach is an estimate.

use std::time::Duration;

use brownout_base::{Check, Status, WarningKind, counted};
use brownout_block::{Capability, Description};
use serde::{Deserialize, Serialize};

use super::step::{Step, Verb};
use super::workload::Steps;

pub(crate) const FLOOR_CHECK: &str = "coverage/floor";
/// The estimate for a workload when none has been recorded.
const TYPICAL_STATES: u64 = 8;
/// A suggested budget is this many times the estimate. Workloads differ in their number of states,
/// and so do two recordings of one workload.
const BUDGET_MARGIN: u64 = 2;
/// Each kind of operation and each kind of sync is in at least one of these.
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

/// The floor's workloads, without those that need something that `description` lacks.
pub(super) fn workloads(description: &Description) -> Vec<Steps> {
    let parse = |text: &&str| {
        let mut steps: Vec<Step> = text.split(';').flat_map(Step::parse).collect();
        for step in &mut steps {
            if step.verb == Verb::Sync && !description.has(Capability::Syncfs) {
                step.verb = Verb::Remount;
            }
        }
        Steps(steps)
    };
    let is_supported =
        |steps: &Steps| steps.verbs().filter_map(Verb::needs).all(|needed| description.has(needed));
    WORKLOADS.iter().map(parse).filter(is_supported).collect()
}

/// The user's limits on a run, apart from the number of states.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// How long the run may take once its controls have held.
    pub max_time: Option<Duration>,
    /// The percentage of the floor that must be tried for a pass.
    pub min_coverage: u8,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_time: None, min_coverage: 100 }
    }
}

/// How much of the floor has been tried. The coverage of several shards is the sum of theirs.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Coverage {
    /// The floor's states that were checked.
    pub(super) tried: u64,
    /// The floor's states, of recorded workloads, that the budget did not reach.
    pub(super) missed: u64,
    /// The floor's workloads that were recorded.
    pub(super) recorded: u64,
    /// The floor's workloads that the budget did not reach.
    pub(super) unrecorded: u64,
}

impl Coverage {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            tried: self.tried.saturating_add(other.tried),
            missed: self.missed.saturating_add(other.missed),
            recorded: self.recorded.saturating_add(other.recorded),
            unrecorded: self.unrecorded.saturating_add(other.unrecorded),
        }
    }

    /// About how many of the floor's states were not tried. It is 0 only if all were.
    fn shortfall(self) -> u64 {
        let per_workload = match self.recorded {
            0 => TYPICAL_STATES,
            recorded => self.tried.saturating_add(self.missed).div_ceil(recorded).max(1),
        };
        self.missed.saturating_add(self.unrecorded.saturating_mul(per_workload))
    }

    /// A number of states in which another run will reach the share of the floor that it needs.
    fn enough(self, limits: Limits) -> u64 {
        let unrecorded = self.unrecorded.saturating_mul(TYPICAL_STATES);
        let shortfall = self.shortfall().max(self.missed.saturating_add(unrecorded));
        // A log has no workloads, and the size of its floor is exact.
        let margin = if self.recorded == 0 && self.unrecorded == 0 { 1 } else { BUDGET_MARGIN };
        let total = self.tried.saturating_add(shortfall).saturating_mul(margin);
        total.saturating_mul(limits.min_coverage.into()).div_ceil(100)
    }

    /// Whether enough was tried. `spent` is the time taken, if `--max-time` ended the run.
    pub(crate) fn check(self, limits: Limits, spent: Option<Duration>) -> Check {
        let (tried, shortfall) = (self.tried, self.shortfall());
        if shortfall == 0 {
            let message = format!("the coverage floor was reached in {}", counted(tried, "state"));
            return Check::new(FLOOR_CHECK, Status::Pass, message);
        }
        let total = tried.saturating_add(shortfall);
        let percent = tried.saturating_mul(100) / total;
        let reached = format!(
            "the budget ended at {percent}% of the coverage floor, after {tried} of about {total} states"
        );
        let required = total.saturating_mul(limits.min_coverage.into()).div_ceil(100);
        if tried >= required {
            let message = format!("{reached}. --min-coverage {} accepts that", limits.min_coverage);
            return Check::warning(FLOOR_CHECK, WarningKind::AcceptedByUser, message);
        }
        let remedy = match spent {
            Some(spent) if tried > 0 => {
                let seconds = spent.as_secs_f64() * self.enough(limits) as f64 / tried as f64;
                format!("Raise --max-time to {}s", seconds.ceil())
            }
            Some(_) => "Raise --max-time".to_owned(),
            None => format!("Raise --max-states to {}", self.enough(limits)),
        };
        let message = format!(
            "{reached}. A pass needs about {} more. {remedy}, or accept less with --min-coverage",
            required - tried
        );
        Check::new(FLOOR_CHECK, Status::CouldNotRun, message)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_floor_has_every_operation_and_each_workload_can_run() {
        let all = workloads(&Description::default());
        let verbs: BTreeSet<&str> = all.iter().flat_map(Steps::verbs).map(Verb::name).collect();
        assert_eq!(verbs.len(), Verb::Remount as usize + 1);
        for (steps, text) in all.iter().zip(WORKLOADS) {
            assert_eq!(steps.to_string().trim_end().replace('\n', ";"), text);
            Steps::try_from(steps.to_string()).unwrap();
        }
    }

    #[test]
    fn only_the_whole_floor_passes_unless_the_user_accepts_less() {
        let status = |coverage: Coverage, min_coverage| {
            coverage.check(Limits { max_time: None, min_coverage }, None).status
        };
        let whole = Coverage { tried: 999, missed: 0, recorded: 9, unrecorded: 0 };
        assert_eq!(status(whole, 100), Status::Pass);
        assert_eq!(status(Coverage { missed: 1, ..whole }, 100), Status::CouldNotRun);
        let half = Coverage { unrecorded: 9, ..whole };
        assert_eq!([50, 51].map(|least| status(half, least)), [Status::Warn, Status::CouldNotRun]);
    }
}
