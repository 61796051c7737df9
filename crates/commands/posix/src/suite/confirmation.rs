//! Uses a defect's replay on a reference filesystem to decide its status, and whether its
//! reproducer is valid.

use brownout_base::{Check, Status};

use super::plan::PlannedCase;
use super::reference::ReferenceResult;
use super::{SuiteRunner, messages};
use crate::Error;
use crate::defect::CaseDefect;
use crate::identity::Credentials;
use crate::protocol::TestItem;

/// The fields whose values appear in the short description of a call's result.
const DESCRIBED_FIELDS: [&str; 10] = [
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

impl SuiteRunner<'_> {
    /// Verifies the reproducer in `check`, which reports `defect`. The check's status does not
    /// change.
    pub(super) fn verify_reproducer(
        &mut self,
        entry: &PlannedCase,
        defect: &CaseDefect,
        check: Check,
    ) -> Result<Check, Error> {
        if check.detail.program.is_none() {
            return Ok(check);
        }
        let reference = self.replay_on_reference(entry, defect)?;
        Ok(with_reference(check, defect, reference.as_ref()))
    }

    /// Replays `defect` on the first reference that can run it.
    pub(super) fn replay_on_reference(
        &mut self,
        entry: &PlannedCase,
        defect: &CaseDefect,
    ) -> Result<Option<ReferenceResult>, Error> {
        // Rerun the whole case if its own code found the defect, because the steps alone would not.
        let item = if defect.is_from_model {
            TestItem::Replay(defect.steps.clone())
        } else {
            entry.item.clone()
        };
        self.references.replay(&item, defect, &self.fs.env)
    }
}

/// The check for `defect`. It is could-not-run if the reference has the same defect.
pub(super) fn failure_check(
    entry: &PlannedCase,
    defect: &CaseDefect,
    invoker: &Credentials,
    reference: Option<&ReferenceResult>,
) -> Check {
    let mut check =
        with_reference(messages::defect_check(entry, defect, invoker), defect, reference);
    if let Some(ReferenceResult { name, .. }) =
        reference.filter(|reference| reference.shares_defect())
    {
        check.status = Status::CouldNotRun;
        check.message = format!(
            "{name} fails the same way, so the fault is in the test or this environment: {}",
            check.message
        );
    }
    check
}

/// Whether the defect at `index` is only a consequence of an earlier wrong mode or owner in
/// `defects`. Its call then has the same result on the reference.
pub(super) fn is_side_effect(
    defects: &[CaseDefect],
    index: usize,
    reference: &ReferenceResult,
) -> bool {
    let is_permission =
        |defect: &CaseDefect| matches!(defect.mismatch.field.as_str(), "mode" | "owner" | "group");
    let (defect, last_result) = (&defects[index], reference.result.last_result.as_ref());
    !reference.shares_defect()
        && last_result.is_some_and(|last_result| last_result.has_result_of(defect))
        && defects[..index].iter().any(is_permission)
}

/// Adds the reference's result to `check`, and removes a reproducer that fails on the reference
/// too.
fn with_reference(
    mut check: Check,
    defect: &CaseDefect,
    reference: Option<&ReferenceResult>,
) -> Check {
    let Some(reference @ ReferenceResult { name, result }) = reference else {
        return check.note(
            "reference",
            "no reference filesystem could replay the calls, so the reproducer is unverified. \
             Choose a known-good filesystem with --reference",
        );
    };
    if reference.shares_defect() {
        check.detail.program = None;
        return check;
    }
    let last_result = result.last_result.as_ref().filter(|_| defect.is_from_model);
    if last_result.is_some_and(|last_result| !last_result.is_expected_by(defect)) {
        check.detail.program = None;
        return check.note(
            "no reproducer",
            format!(
                "these calls do not return the expected result on {name} either. The expectation \
                 is based on a mode or owner that this filesystem reported, which differs from what \
                 was set. Look for an ignored chmod, chown or creation mode"
            ),
        );
    }
    let described =
        last_result.filter(|_| DESCRIBED_FIELDS.contains(&defect.mismatch.field.as_str()));
    let summary =
        described.map_or("the expected result", |last_result| last_result.summary.as_str());
    check.note("reference", format!("{name} returns {summary}"))
}
