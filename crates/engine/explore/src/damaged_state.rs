//! A crash state with damage at rest, and the rules for what a program may do with it.
//!
//! A program cannot always repair damage, so it may report the damage instead. It must not crash,
//! hang, or report success on wrong or missing data.

use std::sync::Arc;
use std::time::Duration;

use brownout_model::Damage;

use crate::{
    CheckConfig, CheckInput, CheckKind, CheckResult, CheckStepsMode, CrashState, CrashTestStep,
    FailureKind, RecoveryOutcome, Rejection, Result, Runner,
};

/// A crash state in which one stored file is damaged before the recovery.
#[derive(Clone)]
pub struct DamagedState {
    /// The state before the damage.
    pub intact: Arc<CrashState>,
    /// The damage.
    pub damage: Damage,
    /// The damaged files, and the acknowledgements that the check is given.
    pub input: CheckInput,
    /// If the damage is in the last commit, how many bytes were acknowledged before that commit.
    /// A finding keeps this only if nothing but that commit was lost.
    pub acked_before_commit: Option<usize>,
}

/// What a program did with a [`DamagedState`].
pub(crate) enum DamageResult {
    /// The check passed: the damage was repaired, or did not matter.
    Harmless,
    /// The program failed in an orderly way, or refused the data.
    Reported,
    Harm(Harm, Rejection),
}

/// A result of damage that belongs in the report.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Harm {
    /// The recovery reported success, and the result was rejected.
    BadData,
    /// A step was killed by a signal.
    Crash,
    /// A step exceeded its time limit.
    Hang,
    /// The recovery reported success, and only the damaged last commit is missing.
    LastCommit,
    /// A step failed, and it is unknown whether that was a report of the damage.
    Undecided,
}

impl DamagedState {
    /// Applies `damage` to `intact`. Returns `None` if the state lacks the damaged file or bytes.
    pub fn new(intact: &Arc<CrashState>, damage: Damage) -> Option<Self> {
        let input = CheckInput { tree: damage.apply(&intact.input.tree)?, ..intact.input.clone() };
        Some(Self { intact: Arc::clone(intact), damage, input, acked_before_commit: None })
    }

    /// This state with at most the first `acked` bytes of its acknowledgements.
    #[must_use]
    pub fn with_acked(mut self, acked: usize) -> Self {
        self.input.acks.truncate(acked);
        self.acked_before_commit = None;
        self
    }

    /// Recovers and checks this state. Also returns the state that gave the result, which lacks the
    /// last commit's acknowledgements if more than that commit is lost.
    pub(crate) fn check(
        mut self,
        runner: &mut dyn Runner,
        config: &CheckConfig<'_>,
        timeout: Duration,
    ) -> Result<(Self, DamageResult)> {
        let result = self.check_once(runner, config, timeout)?;
        if let DamageResult::Harm(Harm::BadData | Harm::Undecided, rejection) = &result
            && let Some(acked) = self.acked_before_commit
        {
            // Require only what a power failure during that commit would have to leave.
            let as_torn = self.clone().with_acked(acked);
            match as_torn.check_once(runner, config, timeout)? {
                DamageResult::Harmless => {
                    return Ok((self, DamageResult::Harm(Harm::LastCommit, rejection.clone())));
                }
                harm @ DamageResult::Harm(..) => return Ok((as_torn, harm)),
                DamageResult::Reported => {}
            }
        }
        self.acked_before_commit = None;
        Ok((self, result))
    }

    fn check_once(
        &self,
        runner: &mut dyn Runner,
        config: &CheckConfig<'_>,
        timeout: Duration,
    ) -> Result<DamageResult> {
        let result = runner.check(&self.input, CheckStepsMode::Full, timeout)?;
        Ok(classify(result, config.kind, config.has_recovery))
    }
}

fn classify(result: CheckResult, kind: CheckKind, has_recovery: bool) -> DamageResult {
    use CrashTestStep::{Check, Read, Recovery, Server};
    if result.outcome.as_ref().is_some_and(RecoveryOutcome::is_refusal) {
        return DamageResult::Reported;
    }
    let Some(rejection) = result.rejection else { return DamageResult::Harmless };
    // A closure aborts by panicking, which in a command would be the orderly exit status 101.
    let has_signals = kind != CheckKind::OfRecoveredValue;
    let harm = match (rejection.step, rejection.failure_kind()) {
        (_, Some(FailureKind::Hung)) => Harm::Hang,
        (_, Some(FailureKind::Aborted)) if has_signals => Harm::Crash,
        (Recovery | Server | Read, Some(_)) => return DamageResult::Reported,
        // A server that has daemonized has no exit status.
        (Server, None) => Harm::Undecided,
        // With no recovery, the check both opens the data and verifies it.
        (Check, _) if !has_recovery => Harm::Undecided,
        _ => Harm::BadData,
    };
    DamageResult::Harm(harm, rejection)
}

impl Harm {
    /// The harm's name in finding ids.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::BadData => "bad-data",
            Self::Crash => "crash",
            Self::Hang => "hang",
            Self::LastCommit => "last-commit",
            Self::Undecided => "undecided",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::CrashTestStep::{Check, Recovery, Server};
    use super::FailureKind::{Aborted, Hung, OtherExit, Rejected};
    use super::*;

    #[test]
    fn only_an_orderly_failure_of_the_program_counts_as_a_report() {
        let name = |step, failure, kind, has_recovery| {
            let rejection = Rejection::from_failure(step, failure, "", String::new());
            match classify(rejection.into(), kind, has_recovery) {
                DamageResult::Harm(harm, _) => harm.name(),
                DamageResult::Reported => "reported",
                DamageResult::Harmless => "harmless",
            }
        };
        let command = CheckKind::Command { can_run_alone: true };
        for step in [Recovery, Server] {
            let names =
                [Rejected, OtherExit, Aborted, Hung].map(|how| name(step, how, command, true));
            assert_eq!(names, ["reported", "reported", "crash", "hang"]);
        }
        assert_eq!(name(Check, Rejected, command, true), "bad-data");
        assert_eq!(name(Check, Rejected, command, false), "undecided");
        assert_eq!(name(Check, Aborted, command, false), "crash");
        assert_eq!(name(Recovery, Aborted, CheckKind::OfRecoveredValue, true), "reported");
        assert_eq!(name(Check, Aborted, CheckKind::OfRecoveredValue, true), "bad-data");
    }
}
