//! The verdict rule, which every command follows.
//!
//! CI reads only the exit status, so the status must be true by itself:
//!
//! | Verdict | Exit | Meaning |
//! |---|---|---|
//! | PASS | 0 | Everything that was requested was tried, and it held |
//! | WARN | 0 | The same, with a remark that does not bear on the result |
//! | FAIL | 1 | Harm was observed, even once. This outranks could-not-run |
//! | COULD-NOT-RUN | 2 | Something requested was not tried, or its result cannot be trusted |
//!
//! Three functions apply it. [`Status::untried`] decides whether a test that did not run is
//! skipped or could-not-run. [`Status::enforced`] lets a warning stand only if it names its
//! [`WarningKind`]. [`Verdict::of`] combines the statuses of all checks. Only the user's
//! expectations excuse a failure, and nothing excuses could-not-run.

/// Why a warning does not bear on the result. Anything else that is worth a warning is a failure
/// or could-not-run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum WarningKind {
    /// An expectation, exception or selection of the user's no longer matches anything.
    StaleEntry,
    /// The user explicitly accepted this outcome or this limit, with an option or in a file.
    AcceptedByUser,
    /// The subject did something unusual that its contract allows.
    AllowedBehaviour,
    /// It concerns brownout's own clean-up or set-up, and every requested test still ran.
    Housekeeping,
    /// It describes or compares results, in a command that gives no verdict on the subject.
    Information,
}

/// How one check ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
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
    /// The status of a test that did not run. `is_requested` says whether the user asked for the
    /// test, or the verdict depends on it. Any other test does not apply to this subject.
    pub fn untried(is_requested: bool) -> Self {
        if is_requested { Self::CouldNotRun } else { Self::Skipped }
    }

    /// The status that a run records. A warning with no [`WarningKind`] limits what a pass would
    /// show, so it becomes could-not-run.
    pub fn enforced(self, kind: Option<WarningKind>) -> Self {
        match (self, kind) {
            (Self::Warn, None) => Self::CouldNotRun,
            _ => self,
        }
    }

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
    pub fn gravity(self) -> u8 {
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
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
    pub fn of(statuses: impl Iterator<Item = Status>, deny_warnings: bool) -> Self {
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

    /// The status that is shown for this verdict.
    pub fn status(self) -> Status {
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
    fn a_requested_test_that_did_not_run_is_no_pass() {
        assert_eq!(of(&[Pass, Status::untried(true)]), Verdict::CouldNotRun);
        assert_eq!(of(&[Pass, Status::untried(false)]), Verdict::Pass);
    }

    #[test]
    fn only_a_remark_may_warn() {
        assert_eq!(of(&[Pass, Warn.enforced(None)]), Verdict::CouldNotRun);
        assert_eq!(of(&[Pass, Warn.enforced(Some(WarningKind::StaleEntry))]), Verdict::Warn);
        assert_eq!(of(&[Pass.enforced(None), Fail.enforced(None)]), Verdict::Fail);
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
