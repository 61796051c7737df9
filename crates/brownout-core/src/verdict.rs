//! How a check ends, how a run ends, and how the one follows from the other.

use serde::{Deserialize, Serialize};

/// How one check ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// It held.
    Pass,
    /// It found something that the user should know, and that is not a failure.
    Warn,
    /// It did not hold.
    Fail,
    /// It could not be judged. This is never a pass and never a failure.
    CouldNotRun,
    /// It failed or warned, and the user's expectations give a reason.
    Expected,
    /// It does not apply here.
    Skipped,
}

impl Status {
    /// As the terminal shows it.
    pub fn label(self) -> &'static str {
        match self {
            Self::Pass => "PASS",
            Self::Warn => "WARN",
            Self::Fail => "FAIL",
            Self::CouldNotRun => "COULD-NOT-RUN",
            Self::Expected => "EXPECTED",
            Self::Skipped => "SKIPPED",
        }
    }

    /// The higher this is, the more a reader must hear of it.
    pub(crate) fn gravity(self) -> u8 {
        match self {
            Self::Pass => 0,
            Self::Skipped => 1,
            Self::Expected => 2,
            Self::Warn => 3,
            Self::CouldNotRun => 4,
            Self::Fail => 5,
        }
    }
}

/// How a run ended. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Every check held.
    Pass,
    /// No check failed, and some warned.
    Warn,
    /// No check failed, and some could not be judged, or there were none.
    CouldNotRun,
    /// A check failed.
    Fail,
}

impl Verdict {
    /// The verdict of a run whose checks ended as `statuses`.
    pub(crate) fn of(statuses: impl Iterator<Item = Status>, deny_warnings: bool) -> Self {
        let verdicts = statuses.filter_map(|status| match status {
            Status::Pass | Status::Expected => Some(Self::Pass),
            Status::Warn if !deny_warnings => Some(Self::Warn),
            Status::Warn | Status::Fail => Some(Self::Fail),
            Status::CouldNotRun => Some(Self::CouldNotRun),
            Status::Skipped => None,
        });
        verdicts.max().unwrap_or(Self::CouldNotRun)
    }

    /// The process's exit status.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Pass | Self::Warn => 0,
            Self::Fail => 1,
            Self::CouldNotRun => 2,
        }
    }

    pub(crate) fn status(self) -> Status {
        match self {
            Self::Pass => Status::Pass,
            Self::Warn => Status::Warn,
            Self::Fail => Status::Fail,
            Self::CouldNotRun => Status::CouldNotRun,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Status::*;
    use super::*;

    fn of(statuses: &[Status]) -> Verdict {
        Verdict::of(statuses.iter().copied(), false)
    }

    #[test]
    fn a_failure_outranks_could_not_run_which_outranks_a_warning() {
        assert_eq!(of(&[Pass, CouldNotRun, Fail, Warn]), Verdict::Fail);
        assert_eq!(of(&[Pass, CouldNotRun, Warn]), Verdict::CouldNotRun);
        assert_eq!(of(&[Pass, Warn, Expected]), Verdict::Warn);
        assert_eq!(of(&[Expected, Skipped]), Verdict::Pass);
    }

    #[test]
    fn a_run_that_judged_nothing_is_no_pass() {
        assert_eq!(of(&[]), Verdict::CouldNotRun);
        assert_eq!(of(&[Skipped]), Verdict::CouldNotRun);
    }

    #[test]
    fn denied_warnings_fail() {
        assert_eq!(Verdict::of([Pass, Warn].into_iter(), true), Verdict::Fail);
    }

    #[test]
    fn each_verdict_has_its_word_and_its_exit_status() {
        let verdicts = [Verdict::Pass, Verdict::Warn, Verdict::CouldNotRun, Verdict::Fail];
        assert_eq!(
            verdicts.map(|verdict| (verdict.status().label(), verdict.exit_code())),
            [("PASS", 0), ("WARN", 0), ("COULD-NOT-RUN", 2), ("FAIL", 1)]
        );
        let gravities = [Pass, Skipped, Expected, Warn, CouldNotRun, Fail].map(Status::gravity);
        assert!(gravities.is_sorted_by(|lighter, graver| lighter < graver));
    }
}
