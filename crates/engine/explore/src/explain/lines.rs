//! Says where in the user's program an operation was made, and where a fix belongs.

use brownout_base::printable;
use brownout_model::{OpId, StackFrame, Timeline};

use super::table::describe_frame;

/// The named frames of `op` other than its call site, one to a line, innermost first.
pub(crate) fn callers(timeline: &Timeline, op: OpId) -> String {
    let stack = &timeline.origin(op).stack;
    let site = StackFrame::site_index(stack);
    let mut lines = Vec::new();
    for (position, frame) in stack.iter().enumerate().filter(|(_, frame)| frame.function.is_some())
    {
        if position < site
            && let Some(caller) = stack.get(site)
        {
            let caller = source_line(caller).unwrap_or_else(|| describe_frame(caller));
            lines.push(format!("{} (library code that {caller} calls)", describe_frame(frame)));
        } else if position > site {
            lines.push(describe_frame(frame));
        }
    }
    lines.join("\n")
}

/// The file and line of `frame`. A runtime can know a frame's file but not its line.
fn source_line(frame: &StackFrame) -> Option<String> {
    let source = frame.source.as_ref()?;
    let (_, line) = source.rsplit_once(':')?;
    line.parse::<u32>().is_ok().then(|| printable(source.as_bytes()))
}

/// Whether the call site of `op` has a source line.
pub(super) fn has_line(timeline: &Timeline, op: OpId) -> bool {
    timeline.origin(op).site().and_then(source_line).is_some()
}

/// The source lines of `op` and of `later`, between which a fix belongs.
///
/// One call can make both operations, and a fix after that call would come too late. The lines are
/// then those of the outermost frames that differ inside the call. If those have no source, or no
/// frames differ, there is no such line.
pub(super) fn lines_around(
    timeline: &Timeline,
    op: OpId,
    later: OpId,
) -> Option<(String, Option<String>)> {
    let [first, second] = [op, later].map(|op| {
        let stack = &timeline.origin(op).stack;
        stack.iter().take(StackFrame::site_index(stack) + 1).rev()
    });
    let mut second = second.map(source_line);
    for frame in first {
        let (own, other) = (source_line(frame)?, second.next().flatten());
        if other.as_ref() != Some(&own) {
            return Some((own, other));
        }
    }
    None
}

/// Where the sync belongs that must follow `op` and precede `later`, such as "after app.py:11".
/// Without a line that says so, this gives the operation's number.
pub(super) fn sync_position(timeline: &Timeline, op: OpId, later: OpId) -> String {
    match lines_around(timeline, op, later) {
        // A buffered write is made by a later flush or close, so its line alone can mislead.
        Some((line, Some(next))) if timeline.data(op).is_some() && !timeline.is_ack(later) => {
            format!("after {line} and before {next}")
        }
        Some((line, _)) => format!("after {line}"),
        None => format!("after operation {op}"),
    }
}
