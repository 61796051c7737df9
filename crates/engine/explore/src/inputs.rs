//! Refuses a run whose check depends on something that a crash state does not hold.
//!
//! This comes before any state is explored. Otherwise a false finding would outrank it.

use std::sync::Arc;

use brownout_model::{Change, Point, Timeline};

use crate::checking::Checker;
use crate::damage::{emptied, garbled};
use crate::{Error, Exhibit, Inputs, Standard, Status, Voice, some_of};

/// Watches what the recovery and the check read. Says whether their verdicts can be trusted.
pub(crate) fn check_inputs(
    timeline: &Timeline,
    standard: &Arc<Standard>,
    checker: &mut Checker<'_>,
    voice: Voice<'_>,
) -> Result<bool, Error> {
    let (terms, trace) = (checker.terms, timeline.trace());
    // A banner that is printed before the first change acknowledges nothing.
    let mut after_change = timeline.ops().skip_while(|&op| !timeline.changes_tree(op));
    let has_acks = after_change.any(|op| matches!(timeline.change(op), Change::Ack { .. }));
    let lacks_acks = !has_acks && terms.has_check && !terms.integrity_only;
    let has_late_acks = terms.acks_are_buffered && terms.has_check;
    let may_read_outside = terms.changes_outside && (terms.has_check || terms.recovers);
    if !(lacks_acks || has_late_acks || may_read_outside) {
        return Ok(true);
    }
    // A check often looks further only if the data is still the old, or needs recovery.
    let (last, middle) = (timeline.tree_at(timeline.end()), Point(timeline.end().0 / 2));
    let damaged = if may_read_outside { vec![garbled(&last), emptied(&last)] } else { Vec::new() };
    let sound = [last, trace.start.clone(), timeline.tree_at(middle)].map(|tree| (tree, false));
    let mut inputs = Inputs::default();
    for (tree, is_damaged) in sound.into_iter().chain(damaged.into_iter().map(|tree| (tree, true)))
    {
        let (acks, epoch) = (trace.acks.clone(), timeline.epoch_at(timeline.end()));
        let exhibit = Exhibit { tree, acks, epoch, standard: Arc::clone(standard) };
        let limit = checker.limit;
        let seen = checker.worker()?.watch_inputs(&exhibit, limit.saturating_mul(2))?;
        // A check that fails may well print the workload's log.
        if is_damaged && !seen.accepts {
            continue;
        }
        inputs.reads_acks |= seen.reads_acks;
        inputs.outside_files.extend(seen.outside_files);
    }
    let (id, message) = if !inputs.outside_files.is_empty() {
        let message = format!(
            "the workload changes {} outside the data directory, and the recovery or the check reads \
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
