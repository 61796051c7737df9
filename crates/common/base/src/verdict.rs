//! The verdict rule, which every command follows.
//!
//! CI reads only the exit status, so the exit status must be accurate without the report:
//!
//! | Verdict | Exit | Meaning |
//! |---|---|---|
//! | PASS | 0 | Everything that was requested was tested, and passed |
//! | WARN | 0 | As PASS, with a warning that does not affect the result |
//! | FAIL | 1 | Harm was observed, even once. This outranks could-not-run |
//! | COULD-NOT-RUN | 2 | Something requested was not tested, or its result cannot be trusted |
//!
//! Three functions implement the rule. [`Status::not_run`] decides whether a test that did not run
//! is skipped or could-not-run. [`Status::effective`] turns a warning into could-not-run unless it
//! has a [`WarningKind`]. [`Verdict::from_statuses`] combines the statuses of all checks. Only an
//! entry in the user's `--expect` file excuses a failure, and nothing excuses could-not-run.

/// The reason why a warning does not affect the verdict. A problem that fits none of these reasons
/// must be reported as a failure or as could-not-run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum WarningKind {
    /// One of the user's expectations, exceptions or selections no longer matches anything.
    StaleEntry,
    /// The user explicitly accepted this result or limit, with an option or in a file.
    AcceptedByUser,
    /// The system under test did something unusual that its specification allows.
    AllowedBehaviour,
    /// The warning is about brownout's own set-up or clean-up, and every requested test still ran.
    Housekeeping,
    /// The warning comes from a command that only describes or compares results.
    Information,
}

/// The result of one check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum Status {
    /// The check passed.
    Pass,
    /// The check found something that the user should know about, but no failure.
    Warn,
    /// The check failed.
    Fail,
    /// The check produced no reliable result. This counts as neither a pass nor a failure.
    CouldNotRun,
    /// The check failed or warned, and an entry in the user's `--expect` file excuses that.
    Expected,
    /// The check does not apply to the system under test.
    Skipped,
}

impl Status {
    /// The status of a test that did not run: could-not-run if the user requested the test or the
    /// verdict depends on it (`is_requested`), and otherwise skipped.
    pub fn not_run(is_requested: bool) -> Self {
        if is_requested { Self::CouldNotRun } else { Self::Skipped }
    }

    /// The status that a run records for a check. A warning with no [`WarningKind`] might hide a
    /// failure, so it becomes could-not-run.
    pub fn effective(self, kind: Option<WarningKind>) -> Self {
        match (self, kind) {
            (Self::Warn, None) => Self::CouldNotRun,
            _ => self,
        }
    }

    /// The status as reports print it, such as `PASS`.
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

    /// A rank for sorting checks by importance. Failures rank highest, and passes lowest.
    pub fn severity(self) -> u8 {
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

/// The result of a whole run. A later variant takes precedence over an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum Verdict {
    /// Every check passed, was skipped or failed as expected.
    Pass,
    /// No check failed, and some warned.
    Warn,
    /// No check failed, but some check could not run, or nothing was checked at all.
    CouldNotRun,
    /// A check failed.
    Fail,
}

impl Verdict {
    /// Combines the statuses of a run's checks. With `deny_warnings`, a warning is a failure.
    pub fn from_statuses(statuses: impl Iterator<Item = Status>, deny_warnings: bool) -> Self {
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

    fn verdict(statuses: &[Status]) -> Verdict {
        Verdict::from_statuses(statuses.iter().copied(), false)
    }

    #[test]
    fn a_failure_outranks_could_not_run_which_outranks_a_warning() {
        assert_eq!(verdict(&[Pass, CouldNotRun, Fail, Warn]), Verdict::Fail);
        assert_eq!(verdict(&[Pass, CouldNotRun, Warn]), Verdict::CouldNotRun);
        assert_eq!(verdict(&[Pass, Warn, Expected]), Verdict::Warn);
        assert_eq!(verdict(&[Expected, Skipped]), Verdict::Pass);
    }

    #[test]
    fn a_run_that_checked_nothing_does_not_pass() {
        assert_eq!(verdict(&[]), Verdict::CouldNotRun);
        assert_eq!(verdict(&[Skipped]), Verdict::CouldNotRun);
    }

    #[test]
    fn a_requested_test_that_did_not_run_prevents_a_pass() {
        assert_eq!(verdict(&[Pass, Status::not_run(true)]), Verdict::CouldNotRun);
        assert_eq!(verdict(&[Pass, Status::not_run(false)]), Verdict::Pass);
    }

    #[test]
    fn a_warning_without_a_kind_becomes_could_not_run() {
        assert_eq!(verdict(&[Pass, Warn.effective(None)]), Verdict::CouldNotRun);
        assert_eq!(verdict(&[Pass, Warn.effective(Some(WarningKind::StaleEntry))]), Verdict::Warn);
        assert_eq!(verdict(&[Pass.effective(None), Fail.effective(None)]), Verdict::Fail);
    }

    #[test]
    fn denied_warnings_fail() {
        assert_eq!(Verdict::from_statuses([Pass, Warn].into_iter(), true), Verdict::Fail);
    }

    #[test]
    fn each_verdict_has_its_label_and_exit_status() {
        let verdicts = [Verdict::Pass, Verdict::Warn, Verdict::CouldNotRun, Verdict::Fail];
        assert_eq!(
            verdicts.map(|verdict| (verdict.status().label(), verdict.exit_code())),
            [("PASS", 0), ("WARN", 0), ("COULD-NOT-RUN", 2), ("FAIL", 1)]
        );
        let severities = [Pass, Skipped, Expected, Warn, CouldNotRun, Fail].map(Status::severity);
        assert!(severities.is_sorted_by(|lower, higher| lower < higher));
    }
}
