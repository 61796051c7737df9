//! Findings as checks.

use brownout_core::{Check, Status};
use brownout_model::{Diagnosis, Timeline, explain};

use crate::checking::Rejection;
use crate::stored::StoredCrash;

pub(crate) fn describe(timeline: &Timeline, diagnosis: &Diagnosis<Rejection>) -> Vec<Check> {
    let numbered = diagnosis.findings.iter().zip(1..);
    numbered
        .map(|(finding, number)| {
            let explanation = explain(timeline, finding, &diagnosis.findings);
            let mut check = finding.rejection.annotate(Check::new(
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
