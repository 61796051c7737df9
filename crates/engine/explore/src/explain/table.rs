//! Formats a trace's operations as the rows of a table.

use std::collections::BTreeSet;

use brownout_base::printable;
use brownout_model::ExtentShift::{Collapse, Insert};
use brownout_model::{
    AttrChange, ByteSpan, Change, Crash, CrashPoint, Finding, InodeKind, Loss, LostPart, OpId,
    RootCause, StackFrame, SyncScope, Timeline, losses_by_op,
};
use xxhash_rust::xxh3::xxh3_64;

use super::acks;
use super::lines::has_line;

/// The maximum number of lost operations that an excerpt shows.
const MAX_LOST_ROWS: usize = 6;
const WHOLLY_LOST: &str = "lost in the crash";
const RUNNING: &str = "running at the crash";
const CRASH_MARKER: &str = "       ---- power fails here ----";

/// Formats the whole trace, one line for each operation.
pub fn trace_listing(timeline: &Timeline) -> impl Iterator<Item = String> {
    timeline.ops().map(|op| {
        let [call, target, _] = op_row(timeline, op, &[]);
        format!("{op:>6}  {call:<10}  {target}  {}", describe_origin(timeline, op))
    })
}

/// Like [`trace_listing`], for the operations before `crash`. It says what happens to each.
pub fn crash_listing(timeline: &Timeline, crash: &Crash) -> impl Iterator<Item = String> {
    let mut lost = losses_by_op(&crash.lost).peekable();
    timeline.ops().take(crash.point.index()).map(move |op| {
        let parts = lost.next_if(|parts| parts[0].op == op).unwrap_or_default();
        let [call, target, loss] = op_row(timeline, op, parts);
        let fate = match loss.as_str() {
            _ if timeline.is_running_sync(op, crash.point) => format!("  <- {RUNNING}"),
            "" => String::new(),
            loss => format!("  <- {loss}"),
        };
        format!("{op:>6}  {call:<10}  {target}  {}{fate}", describe_origin(timeline, op))
    })
}

/// The table cells for `op`: its call, its target, and what a crash that loses `lost` does to it.
pub fn op_row(timeline: &Timeline, op: OpId, lost: &[Loss]) -> [String; 3] {
    let loss = if lost.is_empty() { String::new() } else { describe_loss(timeline, lost) };
    [call_name(timeline, op), describe_target(timeline, op), loss]
}

/// Describes `op` briefly for use in a sentence, such as "operation 3 (fsync draft)".
pub(crate) fn describe_op(timeline: &Timeline, op: OpId) -> String {
    let what = match timeline.change(op) {
        Change::Fault { .. } => "the fault".to_owned(),
        Change::Restart => "the restart".to_owned(),
        Change::FailedSync { .. } => {
            format!("the failed {} of {}", call_name(timeline, op), timeline.path(op))
        }
        _ => format!("{} {}", call_name(timeline, op), describe_target(timeline, op)),
    };
    format!("operation {op} ({what})")
}

/// A table of the operations around the injected fault, and of the first unlinks, renames and
/// resizes after it.
pub(crate) fn fault_excerpt(timeline: &Timeline) -> Vec<String> {
    let Some(fault) = timeline.first_fault() else { return Vec::new() };
    let later = || (fault.0.saturating_sub(1)..timeline.end().0).map(OpId);
    let destroys = |&op: &OpId| {
        matches!(
            timeline.change(op),
            Change::Unlink { .. } | Change::Rename { .. } | Change::Resize { .. }
        )
    };
    let destructive = later().filter(|op| *op > fault && destroys(op));
    let shown = later().take(MAX_LOST_ROWS).chain(destructive.take(MAX_LOST_ROWS));
    format_table(timeline, shown.collect(), &[], None)
}

/// A table of `ops`, each with the thread that made it. Writes to one range may differ only in their
/// bytes, which can be secret, so each has a short hash of those.
pub(crate) fn order_excerpt(timeline: &Timeline, ops: &[OpId]) -> Vec<String> {
    let row = |&op: &OpId| {
        let [call, target, _] = op_row(timeline, op, &[]);
        let data = match timeline.change(op) {
            Change::Write { data, .. } => format!("data hash {:04x}", xxh3_64(data) as u16),
            _ => String::new(),
        };
        (op, [call, target, data, describe_origin(timeline, op)])
    };
    align_rows(ops.iter().map(row).collect(), &[], None)
}

/// The operations that the explanation of `finding` names, apart from those that are lost.
pub(crate) fn key_ops<R>(finding: &Finding<R>) -> BTreeSet<OpId> {
    let mut ops = BTreeSet::from_iter(finding.crash.point.last_op());
    ops.extend(finding.missing_syncs.first().map(|(after, _)| *after));
    ops.extend(finding.running_sync);
    ops.extend(finding.broken_ack);
    match finding.cause {
        RootCause::NotAtomic { last, .. } => ops.extend(last),
        RootCause::NotDurable { trigger, .. } => ops.extend([trigger]),
        _ => {}
    }
    ops
}

/// A table of a finding's lost operations and their neighbours, with the crash point marked.
pub(super) fn excerpt<R>(timeline: &Timeline, finding: &Finding<R>) -> Vec<String> {
    excerpt_with(timeline, &finding.crash, key_ops(finding))
}

/// A table of the operations that `crash` loses and their neighbours, with the crash point marked.
pub fn crash_excerpt(timeline: &Timeline, crash: &Crash) -> Vec<String> {
    excerpt_with(timeline, crash, BTreeSet::from_iter(crash.point.last_op()))
}

/// The table for `crash`, which also has the operations in `shown`.
fn excerpt_with(timeline: &Timeline, crash: &Crash, mut shown: BTreeSet<OpId>) -> Vec<String> {
    let lost: Vec<&[Loss]> = losses_by_op(&crash.lost).collect();
    shown.extend(lost.iter().take(MAX_LOST_ROWS).map(|parts| parts[0].op));
    let first = shown.first().filter(|first| first.after() <= crash.point);
    shown.extend(first.and_then(|first| first.before().last_op()));
    shown.extend(timeline.first_fault().filter(|fault| fault.after() <= crash.point));
    if let Some(restart) = timeline.restart_between(OpId(0), crash.point) {
        shown.extend([restart].into_iter().chain(restart.before().last_op()));
    }
    // A gap of one or two operations is shown in full, which takes no more room than eliding it.
    let ends: Vec<OpId> = shown.iter().copied().collect();
    for pair in ends.windows(2).filter(|pair| pair[1].0 - pair[0].0 <= 3) {
        shown.extend((pair[0].0..pair[1].0).map(OpId));
    }
    format_table(timeline, shown, &lost, Some(crash.point))
}

/// Formats the `shown` operations in aligned columns. `lost` has the losses of each operation.
fn format_table(
    timeline: &Timeline,
    shown: BTreeSet<OpId>,
    lost: &[&[Loss]],
    crash: Option<CrashPoint>,
) -> Vec<String> {
    let mut rows = Vec::new();
    for op in shown {
        let parts = lost.iter().find(|parts| parts[0].op == op).copied().unwrap_or_default();
        let [call, target, mut loss] = op_row(timeline, op, parts);
        if crash.is_some_and(|point| timeline.is_running_sync(op, point)) {
            loss = RUNNING.to_owned();
        }
        let is_fault = matches!(timeline.change(op), Change::Fault { .. });
        let shows_origin =
            !parts.is_empty() || Some(op.after()) >= crash || is_fault || has_line(timeline, op);
        let origin = if shows_origin { describe_origin(timeline, op) } else { String::new() };
        rows.push((op, [call, target, loss, origin]));
    }
    align_rows(rows, lost, crash)
}

/// Formats `rows` in aligned columns, and marks the gaps between them and the `crash`.
fn align_rows(
    rows: Vec<(OpId, [String; 4])>,
    lost: &[&[Loss]],
    crash: Option<CrashPoint>,
) -> Vec<String> {
    let [call_width, target_width, loss_width] = [0, 1, 2]
        .map(|column| rows.iter().map(|(_, row)| row[column].chars().count()).max().unwrap_or(0));
    let mut lines = Vec::new();
    if crash == Some(CrashPoint(0)) {
        lines.push(CRASH_MARKER.to_owned());
    }
    let mut next = None;
    for (op, [call, target, loss, origin]) in rows {
        if let Some(skipped) = next.filter(|&next| next < op.0).map(|next| next..op.0) {
            let hidden = lost.iter().filter(|parts| skipped.contains(&parts[0].op.0)).count();
            let also = if hidden > 0 { format!(", {hidden} of them lost") } else { String::new() };
            lines.push(format!("{:5}  ... {} operations{also}", "", skipped.len()));
        }
        next = Some(op.0 + 1);
        let gap = if loss_width > 0 { "  " } else { "" };
        let cells = format!("{call:call_width$}  {target:target_width$}{gap}{loss:loss_width$}");
        lines.push(format!("{op:>5}  {cells}  {origin}").trim_end().to_owned());
        if crash == Some(op.after()) {
            lines.push(CRASH_MARKER.to_owned());
        }
    }
    lines
}

/// Describes which `parts` of one operation are lost.
fn describe_loss(timeline: &Timeline, parts: &[Loss]) -> String {
    let data = timeline.data(parts[0].op);
    let (old_size, written) = data.map_or((0, None), |data| (data.old_size, data.written));
    let is_alone = parts.len() == 1;
    let mut phrases: Vec<String> = Vec::new();
    for loss in parts {
        phrases.push(match loss.part {
            LostPart::SizeAfterZeroing(_) => "end of block zeroed, new size lost".to_owned(),
            LostPart::OldName if is_alone => "old name is kept too".to_owned(),
            _ if data.is_none() => return WHOLLY_LOST.to_owned(),
            LostPart::Size(size) if size != old_size => format!("file ends at byte {size}"),
            LostPart::Size(_) if written.is_some_and(|span| span.start < old_size) => {
                "new size lost".to_owned()
            }
            LostPart::Bytes(span) if written.is_none() => {
                if parts.last().is_some_and(|last| !matches!(last.part, LostPart::Bytes(_))) {
                    continue;
                }
                format!("old bytes {:?} are not zeroed", span.range())
            }
            LostPart::Bytes(span) if written != Some(span) => {
                format!("bytes {:?} lost", span.range())
            }
            LostPart::Bytes(span) if is_alone && span.start >= old_size => {
                "size kept, bytes lost".to_owned()
            }
            _ => return WHOLLY_LOST.to_owned(),
        });
    }
    if phrases.len() > 3 {
        return format!("{}, and {} more parts", phrases[0], phrases.len() - 1);
    }
    phrases.join(", ")
}

pub(super) fn call_name(timeline: &Timeline, op: OpId) -> String {
    printable(timeline.origin(op).call.as_bytes())
}

/// What `op` acted on: its path, and any range, size or new name.
fn describe_target(timeline: &Timeline, op: OpId) -> String {
    let path = timeline.path(op);
    let new_path = timeline.new_path(op).unwrap_or(path);
    let range = |span: &ByteSpan| format!("[{:?}]", span.range());
    let detail = match timeline.change(op) {
        Change::Create { kind: InodeKind::Symlink(to), .. } => format!("-> {}", printable(to)),
        Change::Rename { .. } => format!("-> {new_path}"),
        Change::Exchange { .. } => format!("<-> {new_path}"),
        Change::Write { offset, data, .. } => range(&ByteSpan::at(*offset, data.len() as u64)),
        Change::Evict { offset, data, .. } => {
            range(&ByteSpan::at(*offset, data.len() as u64)) + " (now reads as on the disk)"
        }
        Change::Zero { span, .. } | Change::Sync { scope: SyncScope::Range(span), .. } => {
            range(span)
        }
        Change::Resize { size, .. } => format!("to {size} bytes"),
        Change::Shift { shift: Collapse(span), .. } => format!("collapse {}", range(span)),
        Change::Shift { shift: Insert(span), .. } => format!("insert {}", range(span)),
        Change::Attr { change: AttrChange::SyncFlags(flags), .. } => {
            let sign = |is_set: bool| if is_set { '+' } else { '-' };
            format!("{}S {}D", sign(flags.sync), sign(flags.dirsync))
        }
        Change::Attr { change: AttrChange::Access { mode, .. }, .. } => format!("{mode:04o}"),
        Change::Attr { change: AttrChange::Xattr { name, .. }, .. } => printable(name),
        Change::FailedSync { .. } => "(failed: unwritten pages are dropped)".to_owned(),
        Change::Fault { path, effect } => {
            let target = path.as_ref().map_or("memory".to_owned(), ToString::to_string);
            return format!("{target} (injected: {})", printable(effect.as_bytes()));
        }
        Change::SyncHint { .. } => "(makes nothing durable)".to_owned(),
        Change::Sync { scope: SyncScope::Filesystem, .. } => "(its filesystem only)".to_owned(),
        Change::Restart => return "(unsynced changes are still readable)".to_owned(),
        Change::SyncAll => return "(everything)".to_owned(),
        Change::Ack { upto } => {
            return acks::describe(&timeline.trace().acks, timeline.acked_at(op.before())..*upto);
        }
        _ => return path.to_string(),
    };
    format!("{path} {detail}")
}

/// The process and thread that made `op`, and its call site.
pub fn describe_origin(timeline: &Timeline, op: OpId) -> String {
    let origin = timeline.origin(op);
    let mut text = printable(origin.process.as_bytes());
    if origin.thread_number > 0 {
        text += &format!(" thread {}", u64::from(origin.thread_number) + 1);
    }
    if let Some(site) = origin.site() {
        text += &format!(" ({})", describe_frame(site));
    }
    text
}

pub(super) fn describe_frame(frame: &StackFrame) -> String {
    let name = frame.function.as_ref().unwrap_or(&frame.address);
    match &frame.source {
        Some(source) => printable(format!("{name} at {source}").as_bytes()),
        None => printable(name.as_bytes()),
    }
}
