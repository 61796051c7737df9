//! Writes the notes for a finding's other harms: states with its cause that fail in another way.

use brownout_base::{Check, pluralize};
use brownout_model::{Crash, Finding, Timeline};

use super::history::describe_crash;
use crate::Rejection;

/// The number of a finding's first other harm. The finding's own crash is harm 1.
pub const FIRST_OTHER_HARM: usize = 2;

/// Adds a note to `check` for the harm `number`, which `crash` of `timeline` does. Expectations
/// parse this note: a line for the crash, and then `label: text` with further lines indented.
pub fn note_harm(
    check: Check,
    number: usize,
    timeline: &Timeline,
    crash: &Crash,
    rejection: &Rejection,
) -> Check {
    let mut lines = vec![format!("when {}", describe_crash(timeline, crash))];
    let said = rejection.truncated().annotate(Check::new("", check.status, ""));
    for (label, text) in said.detail.notes {
        lines.push(format!("{label}: {}", text.replace('\n', "\n  ")));
    }
    check.note(&Check::harm_label(number), lines.join("\n"))
}

/// Adds a note to `check` for each other harm of `finding`.
pub(crate) fn note_other_harms(
    mut check: Check,
    timeline: &Timeline,
    finding: &Finding<Rejection>,
) -> Check {
    for (number, harm) in (FIRST_OTHER_HARM..).zip(&finding.other_harms) {
        check = note_harm(check, number, timeline, &harm.crash, &harm.rejection);
    }
    match finding.omitted_harms {
        0 => check,
        more => {
            check.note(Check::OMITTED_HARMS_LABEL, pluralize(more, "further kind") + " of output")
        }
    }
}
