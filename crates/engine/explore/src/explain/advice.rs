//! The usual remedy for each cause that has no sync to propose.

use brownout_model::{DataEffect, Finding, RootCause, Timeline};

use crate::{CrashTestStep, FailureKind, Rejection};

/// Whether the program already notices that its data is damaged. If so, a checksum is no remedy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DamageDetection {
    /// A checksum failed, or the program refused the data.
    Detected,
    /// Nothing shows that the program noticed.
    Undetected,
}

impl DamageDetection {
    /// Whether any harm of `finding` shows that the program noticed.
    pub(crate) fn of(finding: &Finding<Rejection>) -> Self {
        let is_detected = |rejection: &Rejection| match rejection.step {
            _ if rejection.blames_checksum() => true,
            CrashTestStep::Recovery | CrashTestStep::Server | CrashTestStep::Read => {
                rejection.failure_kind() == Some(FailureKind::Rejected)
            }
            CrashTestStep::Outcome => rejection.reason.starts_with("refused"),
            _ => false,
        };
        let mut others = finding.other_harms.iter().map(|harm| &harm.rejection);
        if is_detected(&finding.rejection) || others.any(is_detected) {
            Self::Detected
        } else {
            Self::Undetected
        }
    }
}

/// The usual remedy for `cause`.
pub(super) fn advice(timeline: &Timeline, cause: RootCause, detection: DamageDetection) -> String {
    let text = match cause {
        RootCause::BadStart => {
            "make the check accept the starting state when nothing has been acknowledged"
        }
        RootCause::NotAtomic { first, last: Some(last) }
            if timeline.is_ack(first) && timeline.is_ack(last) =>
        {
            "print each acknowledgement in one write, or make the check ignore an unterminated last line"
        }
        RootCause::NotAtomic { first, .. } if timeline.is_ack(first) => {
            "print the acknowledgement only after the work is done and synced"
        }
        RootCause::NotAtomic { first, last: Some(_) } if timeline.is_store(first) => {
            let alternative = match detection {
                DamageDetection::Detected => "make recovery fall back to the previous version",
                DamageDetection::Undetected => "detect the damage with a checksum",
            };
            return format!(
                "no sync can help: a page can be written back between any two stores. Write the \
                 new data to unused space and publish it last with one aligned store, or \
                 {alternative}"
            );
        }
        RootCause::NotAtomic { .. } => {
            "no sync can help: write a new file, fsync it and rename it into place, or make recovery finish or undo the change"
        }
        RootCause::Torn(op) if timeline.data(op).is_none() => {
            "no sync can help: make recovery handle a file that has both its old and its new name"
        }
        RootCause::Torn(op) => {
            return torn_write_advice(
                timeline.data(op).is_some_and(DataEffect::resizes),
                detection,
            );
        }
        RootCause::StoppedEarly => "run again with more time to find the cause and a tested fix",
        RootCause::NotDurable { .. } | RootCause::TooManyCauses => {
            "fix the other findings, then run again"
        }
    };
    text.to_owned()
}

fn torn_write_advice(resizes: bool, detection: DamageDetection) -> String {
    let reason = match resizes {
        true => "a file can grow before its new bytes reach the disk",
        false => "a write is atomic only within one 512-byte sector",
    };
    let remedy = match (detection, resizes) {
        (DamageDetection::Undetected, _) => "Detect the damage with a checksum",
        (DamageDetection::Detected, true) => {
            "The damage is already detected, so make recovery discard the unfinished end of the file"
        }
        (DamageDetection::Detected, false) => {
            "The damage is already detected, so keep the previous version for recovery to fall back to"
        }
    };
    format!("no sync can help: {reason}. {remedy}, or write a new file and rename it")
}
