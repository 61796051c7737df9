//! Explains a loss that the program tried to prevent with a sync that ran too early.

use brownout_model::{Change, Finding, OpId, RootCause, Timeline};

/// Whether other operations were logged before the program could know that `op` was complete.
fn is_asynchronous(timeline: &Timeline, op: OpId) -> bool {
    timeline.trace().ops[op.index()].ended > op.after()
}

/// Whether the sync that is proposed after `op` must first wait for it.
pub(super) fn must_wait<R>(timeline: &Timeline, finding: &Finding<R>, op: OpId) -> bool {
    is_asynchronous(timeline, op) || describe(timeline, finding).is_some()
}

/// Names the sync that would have prevented `finding`, had it waited for an asynchronous change.
pub(super) fn describe<R>(timeline: &Timeline, finding: &Finding<R>) -> Option<String> {
    let RootCause::NotDurable { loss, .. } = finding.cause else { return None };
    let (_, inode) = *finding.missing_syncs.first()?;
    let ops = &timeline.trace().ops;
    let ended = ops[loss.op.index()].ended;
    let thread = |op: OpId| (timeline.origin(op).process_number, timeline.origin(op).thread_number);
    let is_too_early = |&op: &OpId| {
        matches!(timeline.change(op), Change::Sync { inode: synced, .. } if *synced == inode)
            && ops[op.index()].began < ended
            && timeline.origin(op).call != "O_SYNC"
            // Another thread's sync can overlap any call.
            && (is_asynchronous(timeline, loss.op) || thread(op) == thread(loss.op))
    };
    let sync = (loss.op.0 + 1..timeline.end().0).map(OpId).find(is_too_early)?;
    let [change, call] = [loss.op, sync].map(|op| &timeline.origin(op).call);
    Some(format!(
        "the {call} (operation {sync}) was requested before the {change} (operation {}) was known \
         to be complete, so it may run first. Wait for the {change}, or in io_uring link the two \
         with IOSQE_IO_LINK",
        loss.op
    ))
}
