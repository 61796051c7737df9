//! A finding in words, in the user's own paths.

mod table;

pub use self::table::{aftermath, listing, mention, row, who};
use crate::crash::{Loss, Part};
use crate::diagnose::{Cause, Finding, Proof};
use crate::durability::Model;
use crate::name::TreePath;
use crate::shift::Shift;
use crate::timeline::Timeline;
use crate::trace::{AttrChange, Change};
use crate::tree::Kind;
use crate::units::{Inode, OpId};

/// The parts of a finding's report that do not depend on who judged the states.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    /// One line that says what is wrong.
    pub headline: String,
    /// The operations that matter, as the lines of a table.
    pub excerpt: Vec<String>,
    /// The named functions that led to the call site of the operation at fault, innermost first.
    pub callers: Vec<String>,
    /// What to do about it, and whether that was shown to work.
    pub fix: String,
    /// The models that allow it.
    pub possible_on: String,
}

/// Explains `finding`, which is one of `findings`.
pub fn explain<R>(
    timeline: &Timeline,
    finding: &Finding<R>,
    findings: &[Finding<R>],
) -> Explanation {
    let noun = |op: OpId| noun(timeline, op);
    let (headline, culprit) = match finding.cause {
        Cause::Start => (
            "the starting state is rejected: a crash before the first operation fails".to_owned(),
            None,
        ),
        Cause::Unexplained => {
            ("more states fail, for causes that were not told apart".to_owned(), None)
        }
        Cause::Unshrunk => {
            let when = finding
                .crash
                .point
                .last_op()
                .map_or("at the start".to_owned(), |op| format!("after {}", noun(op)));
            let headline = format!(
                "a crash {when} leaves a bad state. The run stopped before it found the cause"
            );
            (headline, None)
        }
        Cause::NotDurable { loss, trigger } if timeline.is_ack(trigger) => {
            let what = lost_noun(timeline, loss) + &alias(timeline, loss.op);
            (format!("acknowledged data lost: {what} is not durable"), Some(loss.op))
        }
        Cause::NotDurable { loss, trigger } => {
            let same_file = timeline.step(loss.op).subject == timeline.step(trigger).subject;
            let what = lost_noun(timeline, loss)
                + &if same_file { String::new() } else { alias(timeline, loss.op) };
            let later = noun(trigger);
            let [later, what] =
                if later == what && matches!(timeline.change(trigger), Change::Write { .. }) {
                    [trigger, loss.op].map(|op| format!("write {op} to {}", timeline.path(op)))
                } else {
                    [later, what]
                };
            (format!("out of order: {later} can reach the disk before {what}"), Some(loss.op))
        }
        Cause::NotAtomic { first, last: Some(last) }
            if timeline.is_ack(first) && timeline.is_ack(last) =>
        {
            ("the check rejects half an acknowledgement".to_owned(), Some(first))
        }
        Cause::NotAtomic { first, last } if timeline.is_ack(first) => {
            let work = last.map_or("the work".to_owned(), noun);
            (
                format!("acknowledged too early: the acknowledgement comes before {work}"),
                Some(first),
            )
        }
        Cause::NotAtomic { first, last: Some(last) } => (
            format!(
                "not atomic: a crash between {} and {} leaves a bad state",
                noun(first),
                noun(last)
            ),
            Some(first),
        ),
        Cause::NotAtomic { first, last: None } => {
            (format!("every state after {} is rejected", noun(first)), Some(first))
        }
        Cause::Torn(op) => {
            (format!("torn: only part of {} may reach the disk", noun(op)), Some(op))
        }
    };
    let callers = culprit.map_or_else(Vec::new, |op| callers(timeline, op));
    let models: Vec<&str> = finding.possible_on.iter().map(|model| model.name()).collect();
    let narrow = if is_narrow_on_ext4(timeline, finding) {
        " (on ext4 the window is narrow: it starts this write early)"
    } else {
        ""
    };
    Explanation {
        headline,
        excerpt: table::excerpt(timeline, finding),
        callers,
        fix: fix(timeline, finding, findings),
        possible_on: models.join(", ") + narrow,
    }
}

/// The named functions that led to the call site of `op`, innermost first.
pub fn callers(timeline: &Timeline, op: OpId) -> Vec<String> {
    let outer = timeline.origin(op).stack.iter().skip(1);
    outer.filter(|frame| frame.function.is_some()).map(table::frame).collect()
}

/// `op` as the subject of a sentence.
fn noun(timeline: &Timeline, op: OpId) -> String {
    let step = timeline.step(op);
    let (path, new_path) = (&step.path, step.new_path.clone().unwrap_or_default());
    match timeline.change(op) {
        Change::Create { kind: Kind::Dir, .. } => format!("the creation of the directory {path}"),
        Change::Create { .. } => format!("the creation of {path}"),
        Change::Link { .. } => format!("the new link {path}"),
        Change::Unlink { .. } => format!("the removal of {path}"),
        Change::Rename { .. } => format!("the rename of {path} to {new_path}"),
        Change::Exchange { .. } => format!("the exchange of {path} and {new_path}"),
        Change::Write { .. } => format!("the write to {path}"),
        Change::Zero { .. } => format!("the hole punched in {path}"),
        Change::Resize { .. }
            if timeline.data(op).is_some_and(|data| data.new_size < data.old_size) =>
        {
            format!("the truncation of {path}")
        }
        Change::Resize { .. } => format!("the new size of {path}"),
        Change::Shift { shift: Shift::Collapse(_), .. } => format!("the range removed from {path}"),
        Change::Shift { shift: Shift::Insert(_), .. } => format!("the range inserted in {path}"),
        Change::Attr { change: AttrChange::SyncFlags(_), .. } => {
            format!("the inode flags of {path}")
        }
        Change::Attr { change: AttrChange::Access { .. }, .. } => {
            format!("the mode or owner of {path}")
        }
        Change::Attr { change: AttrChange::Modified(_), .. } => {
            format!("the modification time of {path}")
        }
        Change::Attr { change: AttrChange::Extended { .. }, .. } => {
            format!("an extended attribute of {path}")
        }
        Change::Sync { .. } | Change::SyncAll | Change::FailedSync { .. } | Change::Hint { .. } => {
            format!("the sync of {path}")
        }
        Change::Ack { .. } => "the acknowledgement".to_owned(),
        Change::Fault { .. } => "the fault".to_owned(),
    }
}

fn lost_noun(timeline: &Timeline, loss: Loss) -> String {
    match loss.part {
        Part::OldName => format!("the removal of the old name {}", timeline.path(loss.op)),
        _ => noun(timeline, loss.op),
    }
}

/// For a write to a temporary file, a remark that gives the name by which the user knows it.
fn alias(timeline: &Timeline, op: OpId) -> String {
    let last = timeline
        .data(op)
        .map(|data| timeline.last_path(data.inode))
        .filter(|last| *last != timeline.path(op));
    last.map_or(String::new(), |last| format!(" (later {last})"))
}

/// The path that `inode` had right after `op`, which changed it or one of its entries.
fn path_after(timeline: &Timeline, op: OpId, inode: Inode) -> TreePath {
    let step = timeline.step(op);
    match timeline.cells(op) {
        [] => step.path.clone(),
        [first, ..] if first.place.dir == inode => {
            step.new_path.as_ref().unwrap_or(&step.path).parent()
        }
        _ => step.path.parent(),
    }
}

fn fix<R>(timeline: &Timeline, finding: &Finding<R>, findings: &[Finding<R>]) -> String {
    let Some(&(after, inode)) = finding.syncs.first() else {
        return advice(timeline, finding.cause).to_owned();
    };
    let kind = if timeline.is_dir(inode) { "directory" } else { "file" };
    let repeats = match finding.syncs.len() - 1 {
        0 => String::new(),
        1 => " and at 1 like place".to_owned(),
        more => format!(" and at {more} like places"),
    };
    let sync = format!(
        "fsync the {kind} \"{}\" after operation {after}{repeats}",
        path_after(timeline, after, inode)
    );
    let alone = findings.iter().filter(|other| !other.syncs.is_empty()).count() == 1;
    let with = if alone { "with it" } else { "with it and the other syncs proposed here" };
    match finding.proof {
        Proof::AllPass(coverage) => {
            let caveat = if coverage.is_exhaustive() { "" } else { "; they are a sample" };
            format!("{sync} ({with}, all {} states pass{caveat})", coverage.states)
        }
        Proof::OthersRemain(states) => format!(
            "{sync} ({with}, no state of {states} fails in this way; other findings remain)"
        ),
        Proof::None => format!("not tried: {sync}"),
        Proof::Unproven => format!("none proven: states still fail if you {sync}"),
    }
}

/// No sync cures these, so there is nothing to try: this is the usual remedy.
fn advice(timeline: &Timeline, cause: Cause) -> &'static str {
    match cause {
        Cause::Start => {
            "if nothing was promised yet, let the check accept the starting state when there are no acknowledgements"
        }
        Cause::NotAtomic { first, last: Some(last) }
            if timeline.is_ack(first) && timeline.is_ack(last) =>
        {
            "print each acknowledgement in one write, or have the check ignore a line with no end"
        }
        Cause::NotAtomic { first, .. } if timeline.is_ack(first) => {
            "acknowledge only once the work is done and synced"
        }
        Cause::NotAtomic { .. } => {
            "no sync can help: make the change in a new file, fsync it and rename it into place, or let recovery finish or undo it"
        }
        Cause::Torn(op) if timeline.data(op).is_none() => {
            "no sync can help: let recovery expect a file under both of its names"
        }
        Cause::Torn(op) if timeline.data(op).is_some_and(|data| data.resizes()) => {
            "no sync can help: a file can grow before its new bytes arrive. Detect the damage with a checksum, or write a new file and rename it"
        }
        Cause::Torn(_) => {
            "no sync can help: only one 512-byte sector is atomic. Detect the damage with a checksum, or write a new file and rename it"
        }
        Cause::Unshrunk => "run again with more time, to get the cause and a tested fix",
        Cause::NotDurable { .. } | Cause::Unexplained => "mend the other findings, then run again",
    }
}

/// Whether all that is lost is data which ext4 starts to write early: that of a file which replaces
/// another by rename, or was truncated to nothing first.
fn is_narrow_on_ext4<R>(timeline: &Timeline, finding: &Finding<R>) -> bool {
    let Cause::NotDurable { loss, trigger } = finding.cause else { return false };
    let Some(inode) =
        timeline.data(loss.op).filter(|data| data.written.is_some()).map(|data| data.inode)
    else {
        return false;
    };
    let replaces = |op: OpId| {
        matches!(timeline.change(op), Change::Rename { .. })
            && timeline.cells(op)[0].after == Some(inode)
            && timeline.cells(op)[0].before.is_some()
    };
    let emptied =
        |op: &OpId| *op < loss.op && timeline.data(*op).is_some_and(|data| data.new_size == 0);
    finding.possible_on.contains(&Model::Ext4)
        && finding
            .crash
            .lost
            .iter()
            .all(|loss| timeline.data(loss.op).is_some_and(|data| data.inode == inode))
        && ((loss.op.0..=trigger.0).map(OpId).any(replaces)
            || timeline.data_ops(inode).iter().any(emptied))
}
