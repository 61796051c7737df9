//! Interprets a command's exit status, and what it wrote to `$BROWNOUT_OUTCOME`.

use brownout_explore::{CrashTestStep, FailureKind, RecoveryOutcome, Rejection};
use brownout_sys::ProcessExit;

use crate::{Error, Result};

/// Builds the rejection for a failed `step`, classifying its exit by the shell's conventions.
pub(crate) fn rejection(step: CrashTestStep, exit: ProcessExit, output: String) -> Rejection {
    let failure_kind = match exit {
        ProcessExit::Exited(1..126) => FailureKind::Rejected,
        // No signal gives these, and git and others report errors with them.
        ProcessExit::Exited(128 | 193..) if step == CrashTestStep::Read => FailureKind::Rejected,
        ProcessExit::Exited(..128) => FailureKind::OtherExit,
        ProcessExit::Exited(_) | ProcessExit::Signalled(_) => FailureKind::Aborted,
        ProcessExit::TimedOut(_) => FailureKind::Hung,
    };
    Rejection::from_failure(step, failure_kind, exit, output)
}

/// Parses the last non-empty line of `text` as a recovery outcome.
pub(super) fn parse_outcome(text: &str) -> Result<Option<RecoveryOutcome>> {
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let Some(line) = lines.rfind(|line| !line.is_empty()) else { return Ok(None) };
    let (word, kind) =
        line.split_once([' ', '\t', ':']).map_or((line, ""), |(word, rest)| (word, rest.trim()));
    match line.to_ascii_lowercase().replace([' ', '_'], "-").as_str() {
        "committed" => Ok(Some(RecoveryOutcome::Committed)),
        "rolled-back" => Ok(Some(RecoveryOutcome::RolledBack)),
        _ if word.eq_ignore_ascii_case("refused") && !kind.is_empty() => {
            Ok(Some(RecoveryOutcome::Refused(kind.to_owned())))
        }
        _ => Err(Error::InvalidOutcome(line.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_may_vary_in_case_spacing_and_line_ends() {
        let parse = |text| parse_outcome(text).ok();
        assert_eq!(parse(" \n"), Some(None));
        assert_eq!(parse("\u{feff}Committed\r\n\r\n"), Some(Some(RecoveryOutcome::Committed)));
        assert_eq!(parse("committed\nrolled back"), Some(Some(RecoveryOutcome::RolledBack)));
        assert_eq!(
            parse("REFUSED: Bad Marker\n"),
            Some(Some(RecoveryOutcome::Refused("Bad Marker".into())))
        );
        assert_eq!((parse("refused"), parse("done")), (None, None));
    }

    #[test]
    fn a_malformed_outcome_never_panics() {
        brownout_testkit::fuzz("rolled back\nrefused: Bad 1\n", |text| parse_outcome(text).is_ok());
    }
}
