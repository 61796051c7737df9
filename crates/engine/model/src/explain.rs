//! Writes the report text for a finding, using the user's own paths.

mod table;

pub use self::table::{describe_op, describe_origin, fault_excerpt, op_row, trace_listing};
use crate::crash::{Loss, LostPart};
use crate::diagnose::{Finding, FixResult, RootCause};
use crate::durability::PersistenceModel;
use crate::name::TreePath;
use crate::shift::ExtentShift;
use crate::timeline::Timeline;
use crate::trace::{AttrChange, Change};
use crate::tree::InodeKind;
use crate::units::{Inode, OpId};

/// The report text for one finding, apart from the oracle's own message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FindingText {
    /// One line that says what is wrong.
    pub headline: String,
    /// The relevant operations, as the lines of a table.
    pub excerpt: Vec<String>,
    /// The functions that called the faulty operation's call site, innermost first.
    pub callers: Vec<String>,
    /// The proposed fix, and whether it was shown to work.
    pub fix_text: String,
    /// The models that allow the crash, separated by commas.
    pub possible_on: String,
}

/// Writes the report text for `finding`, which is one of `findings`.
pub fn explain<R>(
    timeline: &Timeline,
    finding: &Finding<R>,
    findings: &[Finding<R>],
) -> FindingText {
    let noun = |op: OpId| noun_phrase(timeline, op);
    let (headline, faulty_op) = match finding.cause {
        RootCause::BadStart => (
            "the starting state fails the check, before the workload has changed anything"
                .to_owned(),
            None,
        ),
        RootCause::TooManyCauses => (
            "more states fail, with too many different causes to analyse them all".to_owned(),
            None,
        ),
        RootCause::StoppedEarly => {
            let when = finding
                .crash
                .point
                .last_op()
                .map_or("at the start".to_owned(), |op| format!("after {}", noun(op)));
            let headline = format!(
                "a crash {when} leaves a bad state. The run stopped before the cause was found"
            );
            (headline, None)
        }
        RootCause::NotDurable { loss, trigger } if timeline.is_ack(trigger) => {
            let lost_change = loss_phrase(timeline, loss) + &final_name_suffix(timeline, loss.op);
            (format!("acknowledged data lost: {lost_change} is not durable"), Some(loss.op))
        }
        RootCause::NotDurable { loss, trigger } => {
            let same_file = timeline.info(loss.op).subject == timeline.info(trigger).subject;
            let lost_change = loss_phrase(timeline, loss)
                + &if same_file { String::new() } else { final_name_suffix(timeline, loss.op) };
            let later = noun(trigger);
            let [later, lost_change] = if later == lost_change
                && matches!(timeline.change(trigger), Change::Write { .. })
            {
                [trigger, loss.op].map(|op| format!("write {op} to {}", timeline.path(op)))
            } else {
                [later, lost_change]
            };
            (
                format!("out of order: {later} can reach the disk before {lost_change}"),
                Some(loss.op),
            )
        }
        RootCause::NotAtomic { first, last: Some(last) }
            if timeline.is_ack(first) && timeline.is_ack(last) =>
        {
            ("the check fails on a partly printed acknowledgement".to_owned(), Some(first))
        }
        RootCause::NotAtomic { first, last } if timeline.is_ack(first) => {
            let work = last.map_or("the work".to_owned(), noun);
            (
                format!("acknowledged too early: the acknowledgement comes before {work}"),
                Some(first),
            )
        }
        RootCause::NotAtomic { first, last: Some(last) } => (
            format!(
                "not atomic: a crash between {} and {} leaves a bad state",
                noun(first),
                noun(last)
            ),
            Some(first),
        ),
        RootCause::NotAtomic { first, last: None } => {
            (format!("every state after {} fails the check", noun(first)), Some(first))
        }
        RootCause::Torn(op) => {
            (format!("torn: only part of {} may reach the disk", noun(op)), Some(op))
        }
    };
    let callers = faulty_op.map_or_else(Vec::new, |op| callers(timeline, op));
    let models: Vec<&str> = finding.possible_on.iter().map(|model| model.name()).collect();
    let narrow = if is_narrow_on_ext4(timeline, finding) {
        " (on ext4 the window is narrow: writeback starts early here)"
    } else {
        ""
    };
    FindingText {
        headline,
        excerpt: table::excerpt(timeline, finding),
        callers,
        fix_text: fix_text(timeline, finding, findings),
        possible_on: models.join(", ") + narrow,
    }
}

/// The named functions that called the call site of `op`, innermost first.
pub fn callers(timeline: &Timeline, op: OpId) -> Vec<String> {
    let outer = timeline.origin(op).stack.iter().skip(1);
    outer.filter(|frame| frame.function.is_some()).map(table::describe_frame).collect()
}

/// Describes `op` as a noun phrase, such as "the rename of draft to state".
fn noun_phrase(timeline: &Timeline, op: OpId) -> String {
    let info = timeline.info(op);
    let (path, new_path) = (&info.path, info.new_path.clone().unwrap_or_default());
    match timeline.change(op) {
        Change::Create { kind: InodeKind::Dir, .. } => {
            format!("the creation of the directory {path}")
        }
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
        Change::Shift { shift: ExtentShift::Collapse(_), .. } => {
            format!("the range removed from {path}")
        }
        Change::Shift { shift: ExtentShift::Insert(_), .. } => {
            format!("the range inserted in {path}")
        }
        Change::Attr { change: AttrChange::SyncFlags(_), .. } => {
            format!("the inode flags of {path}")
        }
        Change::Attr { change: AttrChange::Access { .. }, .. } => {
            format!("the mode or owner of {path}")
        }
        Change::Attr { change: AttrChange::Mtime(_), .. } => {
            format!("the modification time of {path}")
        }
        Change::Attr { change: AttrChange::Xattr { .. }, .. } => {
            format!("an extended attribute of {path}")
        }
        Change::Sync { .. }
        | Change::SyncAll
        | Change::FailedSync { .. }
        | Change::SyncHint { .. } => {
            format!("the sync of {path}")
        }
        Change::Ack { .. } => "the acknowledgement".to_owned(),
        Change::Fault { .. } => "the fault".to_owned(),
    }
}

fn loss_phrase(timeline: &Timeline, loss: Loss) -> String {
    match loss.part {
        LostPart::OldName => format!("the removal of the old name {}", timeline.path(loss.op)),
        _ => noun_phrase(timeline, loss.op),
    }
}

/// For a write to a file that is later renamed, a suffix that gives the file's final name.
fn final_name_suffix(timeline: &Timeline, op: OpId) -> String {
    let last = timeline
        .data(op)
        .map(|data| timeline.last_path(data.inode))
        .filter(|last| *last != timeline.path(op));
    last.map_or(String::new(), |last| format!(" (later named {last})"))
}

/// The path of `inode` right after `op`, which changed the inode or one of its entries.
fn path_after(timeline: &Timeline, op: OpId, inode: Inode) -> TreePath {
    let info = timeline.info(op);
    match timeline.dentry_updates(op) {
        [] => info.path.clone(),
        [first, ..] if first.dentry.dir == inode => {
            info.new_path.as_ref().unwrap_or(&info.path).parent()
        }
        _ => info.path.parent(),
    }
}

fn fix_text<R>(timeline: &Timeline, finding: &Finding<R>, findings: &[Finding<R>]) -> String {
    let Some(&(after, inode)) = finding.missing_syncs.first() else {
        return advice(timeline, finding.cause).to_owned();
    };
    let kind = if timeline.is_dir(inode) { "directory" } else { "file" };
    let repeats = match finding.missing_syncs.len() - 1 {
        0 => String::new(),
        1 => ", and at 1 similar call".to_owned(),
        more => format!(", and at {more} similar calls"),
    };
    let sync = format!(
        "fsync the {kind} \"{}\" after operation {after}{repeats}",
        path_after(timeline, after, inode)
    );
    let is_only_fix = findings.iter().filter(|other| !other.missing_syncs.is_empty()).count() == 1;
    let with = if is_only_fix { "with it" } else { "with it and the other syncs proposed here" };
    match finding.fix_result {
        FixResult::AllPass(coverage) => {
            let caveat = if coverage.is_exhaustive() { "" } else { "; these are a sample" };
            format!("{sync} ({with}, all {} states pass{caveat})", coverage.states)
        }
        FixResult::OthersRemain(states) => format!(
            "{sync} ({with}, none of the {states} states fails this way, but other findings remain)"
        ),
        FixResult::NotTried => format!("{sync} (this fix was not tested)"),
        FixResult::Unproven => format!("no fix was confirmed: states still fail if you {sync}"),
    }
}

/// The usual remedy for a cause that has no sync to propose.
fn advice(timeline: &Timeline, cause: RootCause) -> &'static str {
    match cause {
        RootCause::BadStart => {
            "make the check accept the starting state when nothing has been acknowledged"
        }
        RootCause::NotAtomic { first, last: Some(last) }
            if timeline.is_ack(first) && timeline.is_ack(last) =>
        {
            "print each acknowledgement in one write, or make the check ignore an unterminated last line"
        }
        RootCause::NotAtomic { first, .. } if timeline.is_ack(first) => {
            "print the acknowledgement only after the work is done and synced"
        }
        RootCause::NotAtomic { .. } => {
            "no sync can help: write a new file, fsync it and rename it into place, or make recovery finish or undo the change"
        }
        RootCause::Torn(op) if timeline.data(op).is_none() => {
            "no sync can help: make recovery handle a file that has both its old and its new name"
        }
        RootCause::Torn(op) if timeline.data(op).is_some_and(|data| data.resizes()) => {
            "no sync can help: a file can grow before its new bytes reach the disk. Detect the damage with a checksum, or write a new file and rename it"
        }
        RootCause::Torn(_) => {
            "no sync can help: a write is atomic only within one 512-byte sector. Detect the damage with a checksum, or write a new file and rename it"
        }
        RootCause::StoppedEarly => "run again with more time to find the cause and a tested fix",
        RootCause::NotDurable { .. } | RootCause::TooManyCauses => {
            "fix the other findings, then run again"
        }
    }
}

/// Whether the crash loses only data whose writeback ext4 starts early (`auto_da_alloc`): data in a
/// file that replaces another by rename, or that was first truncated to zero.
fn is_narrow_on_ext4<R>(timeline: &Timeline, finding: &Finding<R>) -> bool {
    let RootCause::NotDurable { loss, trigger } = finding.cause else { return false };
    let Some(inode) =
        timeline.data(loss.op).filter(|data| data.written.is_some()).map(|data| data.inode)
    else {
        return false;
    };
    let replaces = |op: OpId| {
        matches!(timeline.change(op), Change::Rename { .. })
            && timeline.dentry_updates(op)[0].after == Some(inode)
            && timeline.dentry_updates(op)[0].before.is_some()
    };
    let emptied =
        |op: &OpId| *op < loss.op && timeline.data(*op).is_some_and(|data| data.new_size == 0);
    finding.possible_on.contains(&PersistenceModel::Ext4)
        && finding
            .crash
            .lost
            .iter()
            .all(|loss| timeline.data(loss.op).is_some_and(|data| data.inode == inode))
        && ((loss.op.0..=trigger.0).map(OpId).any(replaces)
            || timeline.data_ops(inode).iter().any(emptied))
}
