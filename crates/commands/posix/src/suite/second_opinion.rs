//! Replays each failure on a reference before it is reported.

use brownout_base::{Check, Status};

use super::plan::Entry;
use super::reference::Opinion;
use super::{Suite, wording};
use crate::Error;
use crate::defect::Defect;
use crate::identity::Credentials;
use crate::protocol::Item;

/// The fields that the few words on an answer show.
const DESCRIBED: [&str; 10] = [
    "result",
    "type",
    "mode",
    "owner",
    "group",
    "link count",
    "size",
    "count",
    "offset",
    "entries",
];

impl Suite<'_> {
    /// Verifies the reproducer of `check`, which shows `defect`, and leaves its status as it is.
    pub(super) fn verify_reproducer(
        &mut self,
        entry: &Entry,
        defect: &Defect,
        check: Check,
    ) -> Result<Check, Error> {
        if check.detail.program.is_none() {
            return Ok(check);
        }
        let opinion = self.ask_reference(entry, defect)?;
        Ok(with_opinion(check, defect, opinion.as_ref()))
    }

    /// Replays `defect` on the first reference that can judge it.
    pub(super) fn ask_reference(
        &mut self,
        entry: &Entry,
        defect: &Defect,
    ) -> Result<Option<Opinion>, Error> {
        // A case may know rules that its steps alone do not.
        let item =
            if defect.is_by_model { Item::Steps(defect.steps.clone()) } else { entry.item.clone() };
        self.references.ask(&item, defect, &self.site.ground)
    }
}

/// The check for `defect`. It is could-not-run if the reference has the same defect.
pub(super) fn failure(
    entry: &Entry,
    defect: &Defect,
    me: &Credentials,
    opinion: Option<&Opinion>,
) -> Check {
    let mut check = with_opinion(wording::failure(entry, defect, me), defect, opinion);
    if let Some(Opinion { name, .. }) = opinion.filter(|opinion| opinion.shares_defect()) {
        check.status = Status::CouldNotRun;
        check.message = format!(
            "{name} fails the same way, so the test or this environment is at fault: {}",
            check.message
        );
    }
    check
}

/// Whether the defect at `index` is a call that ended as it does on the reference, and was only
/// unexpected because an earlier one of `defects` left a wrong mode or owner.
pub(super) fn is_side_effect(defects: &[Defect], index: usize, opinion: &Opinion) -> bool {
    let is_permission =
        |defect: &Defect| matches!(defect.mismatch.field.as_str(), "mode" | "owner" | "group");
    let (defect, answer) = (&defects[index], opinion.trial.last_answer.as_ref());
    !opinion.shares_defect()
        && answer.is_some_and(|answer| answer.has_result_of(defect))
        && defects[..index].iter().any(is_permission)
}

/// Adds the reference's answer to `check`, and removes a reproducer that fails there too.
fn with_opinion(mut check: Check, defect: &Defect, opinion: Option<&Opinion>) -> Check {
    let Some(opinion @ Opinion { name, trial }) = opinion else {
        return check.note(
            "reference",
            "no other filesystem here could try it, so the reproducer is unverified. \
             Name a good one with --reference",
        );
    };
    if opinion.shares_defect() {
        check.detail.program = None;
        return check;
    }
    let answer = trial.last_answer.as_ref().filter(|_| defect.is_by_model);
    if answer.is_some_and(|answer| !answer.is_expected_by(defect)) {
        check.detail.program = None;
        return check.note(
            "no reproducer",
            format!(
                "these calls do not give the expected answer on {name} either. The expectation \
                 follows from a mode or owner that this filesystem showed, which is not the one \
                 that was set. Look for an ignored chmod, chown or creation mode"
            ),
        );
    }
    let described = answer.filter(|_| DESCRIBED.contains(&defect.mismatch.field.as_str()));
    let summary = described.map_or("what is expected", |answer| answer.summary.as_str());
    check.note("reference", format!("{name} gives {summary}"))
}
