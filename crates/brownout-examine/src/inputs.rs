//! Refuses a run whose check depends on something that a crash state does not hold.
//!
//! This comes before any state is explored. Otherwise a false finding would outrank it.

use std::sync::Arc;

use brownout_model::{Point, Timeline};

use crate::checking::Checker;
use crate::{Error, Exhibit, Inputs, Standard, Status, Voice, some_of};

/// Watches what the recovery and the check read. Says whether their verdicts can be trusted.
pub(crate) fn check_inputs(
    timeline: &Timeline,
    standard: &Arc<Standard>,
    checker: &mut Checker<'_>,
    voice: Voice<'_>,
) -> Result<bool, Error> {
    let (terms, trace) = (checker.terms, timeline.trace());
    let lacks_acks = trace.acks.is_empty() && terms.has_check && !terms.integrity_only;
    let has_late_acks = terms.acks_are_buffered && terms.has_check;
    if !(lacks_acks
        || has_late_acks
        || (terms.writes_outside && (terms.has_check || terms.recovers)))
    {
        return Ok(true);
    }
    // A check often looks further only if the data is still the old, or needs recovery.
    let middle = timeline.tree_at(Point(timeline.end().0 / 2));
    let mut inputs = Inputs::default();
    for tree in [timeline.tree_at(timeline.end()), trace.start.clone(), middle] {
        let (acks, epoch) = (trace.acks.clone(), timeline.epoch_at(timeline.end()));
        let exhibit = Exhibit { tree, acks, epoch, standard: Arc::clone(standard) };
        let limit = checker.limit;
        let seen = checker.worker()?.watch_inputs(&exhibit, limit.saturating_mul(2))?;
        inputs.reads_acks |= seen.reads_acks;
        inputs.outside_files.extend(seen.outside_files);
    }
    let (id, message) = if !inputs.outside_files.is_empty() {
        let message = format!(
            "the workload writes {} outside the data directory, and the recovery or the check reads \
             it. No crash is simulated there, so no verdict would be true. Keep it in the data directory",
            some_of(&inputs.outside_files)
        );
        ("control/outside-data", message)
    } else if inputs.reads_acks && lacks_acks {
        ("control/acknowledgements", terms.wording.for_missing_acks().to_owned())
    } else if inputs.reads_acks && has_late_acks {
        let message = "the check reads the acknowledgements, and they were held in a buffer until \
                       the work was over, so no loss could be seen. Have the workload print \
                       directly, and flush after each commit";
        ("control/acknowledgements", message.to_owned())
    } else {
        return Ok(true);
    };
    voice.say(id, Status::CouldNotRun, message);
    Ok(false)
}
