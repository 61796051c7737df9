//! Operations as the rows of a table.

use std::collections::BTreeSet;

use brownout_base::printable;

use crate::crash::{Loss, Part};
use crate::diagnose::{Cause, Finding};
use crate::shift::Shift;
use crate::timeline::Timeline;
use crate::trace::{AttrChange, Change, Frame, SyncScope};
use crate::tree::Kind;
use crate::units::{OpId, Point, Span};

/// The most lost operations that an excerpt shows.
const MOST_LOST_ROWS: usize = 6;
/// The most bytes of an acknowledgement that a row shows.
const MOST_ACK_BYTES: usize = 60;

/// One line for each operation of the trace.
pub fn listing(timeline: &Timeline) -> impl Iterator<Item = String> {
    timeline.ops().map(|op| {
        format!(
            "{op:>6}  {:<10}  {}  {}",
            call(timeline, op),
            object(timeline, op),
            who(timeline, op)
        )
    })
}

/// The call of `op`, its object, and its fate in a crash that takes the parts `lost` of it.
pub fn row(timeline: &Timeline, op: OpId, lost: &[Loss]) -> [String; 3] {
    let fate = if lost.is_empty() { String::new() } else { fate(timeline, lost) };
    [call(timeline, op), object(timeline, op), fate]
}

/// `op` in a few words, for a sentence.
pub fn mention(timeline: &Timeline, op: OpId) -> String {
    let what = match timeline.change(op) {
        Change::Fault { .. } => "the fault".to_owned(),
        Change::FailedSync { .. } => {
            format!("the failed {} of {}", call(timeline, op), timeline.path(op))
        }
        _ => format!("{} {}", call(timeline, op), object(timeline, op)),
    };
    format!("operation {op} ({what})")
}

/// The injected fault, the operations that came next, and the first that then destroyed something, as the lines of a table.
pub fn aftermath(timeline: &Timeline) -> Vec<String> {
    let Some(fault) = timeline.fault() else { return Vec::new() };
    let later = || (fault.0.saturating_sub(1)..timeline.end().0).map(OpId);
    let destroys = |op: &OpId| {
        *op > fault
            && matches!(
                timeline.change(*op),
                Change::Unlink { .. } | Change::Rename { .. } | Change::Resize { .. }
            )
    };
    let shown = later().take(MOST_LOST_ROWS).chain(later().filter(destroys).take(MOST_LOST_ROWS));
    table(timeline, shown.collect(), &[], None)
}

/// The lost operations, those around them, and where the power failed.
pub(super) fn excerpt<R>(timeline: &Timeline, finding: &Finding<R>) -> Vec<String> {
    let crash = &finding.crash;
    let lost: Vec<&[Loss]> = crash.lost.chunk_by(|a, b| a.op == b.op).collect();
    let mut shown: BTreeSet<OpId> =
        lost.iter().take(MOST_LOST_ROWS).map(|parts| parts[0].op).collect();
    shown.extend(finding.syncs.first().map(|(after, _)| *after));
    shown.extend(crash.point.last_op());
    shown.extend(shown.first().and_then(|first| first.before().last_op()));
    if let Cause::NotAtomic { last, .. } = finding.cause {
        shown.extend(last);
    }
    shown.extend(timeline.fault().filter(|fault| fault.after() <= crash.point));
    // A row says more than a line that says that one or two are left out.
    let ends: Vec<OpId> = shown.iter().copied().collect();
    shown.extend(
        ends.windows(2)
            .filter(|pair| pair[1].0 - pair[0].0 <= 3)
            .flat_map(|pair| pair[0].0..pair[1].0)
            .map(OpId),
    );

    table(timeline, shown, &lost, Some(crash.point))
}

fn table(
    timeline: &Timeline,
    shown: BTreeSet<OpId>,
    lost: &[&[Loss]],
    crash: Option<Point>,
) -> Vec<String> {
    let rows: Vec<(OpId, [String; 4])> = (shown.into_iter())
        .map(|op| {
            let parts = lost.iter().find(|parts| parts[0].op == op);
            let [call, object, fate] = row(timeline, op, parts.copied().unwrap_or_default());
            let who = if parts.is_some()
                || Some(op.after()) >= crash
                || matches!(timeline.change(op), Change::Fault { .. })
            {
                who(timeline, op)
            } else {
                String::new()
            };
            (op, [call, object, fate, who])
        })
        .collect();
    let [calls, objects, fates] = [0, 1, 2]
        .map(|column| rows.iter().map(|(_, row)| row[column].chars().count()).max().unwrap_or(0));
    let power = || format!("{:5}  ---- power fails here ----", "");
    let mut lines: Vec<String> = (crash == Some(Point(0))).then(power).into_iter().collect();
    let mut next = None;
    for (op, [call, object, fate, who]) in rows {
        if let Some(skipped) = next.filter(|&next| next < op.0).map(|next| next..op.0) {
            let hidden = lost.iter().filter(|parts| skipped.contains(&parts[0].op.0)).count();
            let also = if hidden > 0 { format!(", {hidden} of them lost") } else { String::new() };
            lines.push(format!("{:5}  ... {} operations{also}", "", skipped.len()));
        }
        next = Some(op.0 + 1);
        let gap = if fates > 0 { "  " } else { "" };
        lines.push(
            format!("{op:>5}  {call:calls$}  {object:objects$}{gap}{fate:fates$}  {who}")
                .trim_end()
                .to_owned(),
        );
        lines.extend((Some(op.after()) == crash).then(power));
    }
    lines
}

fn fate(timeline: &Timeline, parts: &[Loss]) -> String {
    let data = timeline.data(parts[0].op);
    let mut phrases: Vec<String> = Vec::new();
    for loss in parts {
        phrases.push(match (loss.part, data) {
            (Part::Size(size), Some(data)) if size != data.old_size => {
                format!("file ends at byte {size}")
            }
            (Part::Size(_), Some(data))
                if data.written.is_some_and(|span| span.start < data.old_size) =>
            {
                "new size lost".to_owned()
            }
            (Part::Bytes(span), Some(data)) if data.written.is_none() => {
                if parts.last().is_some_and(|last| last.atom().is_some()) {
                    continue;
                }
                format!("bytes {} are not cleared", range(span))
            }
            (Part::Bytes(span), Some(data)) if data.written != Some(span) => {
                format!("bytes {} lost", range(span))
            }
            (Part::Bytes(span), Some(data)) if parts.len() == 1 && span.start >= data.old_size => {
                "size arrives, bytes do not".to_owned()
            }
            (Part::SizeAlone(_), _) => "block cleared, new size lost".to_owned(),
            (Part::OldName, _) if parts.len() == 1 => "old name stays too".to_owned(),
            _ => return "lost in the crash".to_owned(),
        });
    }
    if phrases.len() > 3 {
        return format!("{}, and {} more parts", phrases[0], phrases.len() - 1);
    }
    phrases.join(", ")
}

fn range(span: Span) -> String {
    format!("{}..{}", span.start, span.end)
}

fn call(timeline: &Timeline, op: OpId) -> String {
    printable(timeline.origin(op).call.as_bytes())
}

fn object(timeline: &Timeline, op: OpId) -> String {
    let step = timeline.step(op);
    let (path, new_path) = (&step.path, step.new_path.clone().unwrap_or_default());
    match timeline.change(op) {
        Change::Create { kind: Kind::Symlink(target), .. } => {
            format!("{path} -> {}", printable(target))
        }
        Change::Rename { .. } => format!("{path} -> {new_path}"),
        Change::Exchange { .. } => format!("{path} <-> {new_path}"),
        Change::Write { offset, data, .. } => {
            format!("{path} [{}]", range(Span::at(*offset, data.len() as u64)))
        }
        Change::Zero { span, .. } | Change::Sync { scope: SyncScope::Range(span), .. } => {
            format!("{path} [{}]", range(*span))
        }
        Change::Resize { size, .. } => format!("{path} to {size} bytes"),
        Change::Shift { shift: Shift::Collapse(span), .. } => {
            format!("{path} collapse [{}]", range(*span))
        }
        Change::Shift { shift: Shift::Insert(span), .. } => {
            format!("{path} insert [{}]", range(*span))
        }
        Change::Attr { change: AttrChange::SyncFlags(flags), .. } => {
            let sign = |is_set: bool| if is_set { '+' } else { '-' };
            format!("{path} {}S {}D", sign(flags.sync), sign(flags.dirsync))
        }
        Change::Attr { change: AttrChange::Access { mode, .. }, .. } => {
            format!("{path} {mode:04o}")
        }
        Change::Attr { change: AttrChange::Extended { name, .. }, .. } => {
            format!("{path} {}", printable(name))
        }
        Change::FailedSync { .. } => format!("{path} (failed: unwritten pages are dropped)"),
        Change::Fault { path, effect } => {
            let object = path.as_ref().map_or("memory".to_owned(), ToString::to_string);
            format!("{object} (injected: {})", printable(effect.as_bytes()))
        }
        Change::Hint { .. } => format!("{path} (promises nothing)"),
        Change::SyncAll => "(everything)".to_owned(),
        Change::Ack { upto } => {
            let text =
                timeline.trace().acks[timeline.acked_at(op.before())..*upto].trim_ascii_end();
            let more = if text.len() > MOST_ACK_BYTES { "..." } else { "" };
            format!("\"{}\"{more}", printable(&text[..text.len().min(MOST_ACK_BYTES)]))
        }
        _ => path.to_string(),
    }
}

/// The process, and where in it `op` came from.
pub fn who(timeline: &Timeline, op: OpId) -> String {
    let origin = timeline.origin(op);
    let thread = if origin.thread_number > 0 {
        format!(" thread {}", u64::from(origin.thread_number) + 1)
    } else {
        String::new()
    };
    let process = printable(origin.process.as_bytes()) + &thread;
    origin.stack.first().map_or(process.clone(), |site| format!("{process} ({})", frame(site)))
}

pub(super) fn frame(frame: &Frame) -> String {
    let name = frame.function.as_ref().unwrap_or(&frame.address);
    printable(
        frame
            .source
            .as_ref()
            .map_or(name.clone(), |source| format!("{name} at {source}"))
            .as_bytes(),
    )
}
