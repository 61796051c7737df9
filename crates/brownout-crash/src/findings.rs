//! Findings as checks.

use brownout_core::{Check, Status};
use brownout_model::{Diagnosis, Timeline, explain};

use crate::checking::Rejection;
use crate::stored::StoredCrash;

pub(crate) fn describe(
    timeline: &Timeline,
    diagnosis: &Diagnosis<Rejection, crate::Error>,
) -> Vec<Check> {
    let numbered = diagnosis.findings.iter().zip(1..);
    numbered
        .map(|(finding, number)| {
            let explanation = explain(timeline, finding, &diagnosis.findings);
            let mut check = abridged(&finding.rejection).annotate(Check::new(
                &finding.id,
                Status::Fail,
                explanation.headline,
            ));
            check.detail.excerpt = explanation.excerpt;
            check.finding = Some(number);
            check.replay = Some(StoredCrash::value(&finding.crash));
            check
                .note("called from", explanation.callers.join("\n"))
                .note("fix", explanation.fix)
                .note("possible on", explanation.possible_on)
                .note(
                    "seen in",
                    format!(
                        "{} of {} states",
                        finding.states.min(diagnosis.coverage.states),
                        diagnosis.coverage.states
                    ),
                )
        })
        .collect()
}

/// A stack trace should not push the explanation off the screen. `replay` shows more of it.
fn abridged(rejection: &Rejection) -> Rejection {
    const END_LINES: usize = 6;
    let lines: Vec<&str> = rejection.said.lines().collect();
    let Some(left_out @ 2..) = lines.len().checked_sub(2 * END_LINES) else {
        return rejection.clone();
    };
    let (head, tail) = (lines[..END_LINES].join("\n"), lines[END_LINES + left_out..].join("\n"));
    Rejection { said: format!("{head}\n[{left_out} lines left out]\n{tail}"), ..rejection.clone() }
}
