//! Describes an injected fault: its finding id, its effect, and how a program should handle it.

use brownout_base::printable;
use brownout_model::{
    CallSelector, Change, Fault, FaultForm, FaultKind, Inode, OpId, PathMatch, Timeline, path_in_id,
};

use crate::Rejection;

/// The finding id for `fault`. All errors from one system call on similar paths share an id,
/// because one fix is likely to cure them all.
pub(crate) fn fault_id(fault: &Fault, in_recovery: bool, after_lying_sync: bool) -> String {
    let how = match fault.kind {
        FaultKind::ShortRead | FaultKind::ShortWrite => "short",
        FaultKind::CorruptRead => "corrupt",
        FaultKind::LyingFileSync | FaultKind::LyingDirSync => "lying",
        _ => "failed",
    };
    let object = match &fault.selector.path {
        PathMatch::Exact(path) => path_in_id(path),
        PathMatch::Shape(shape) => shape.clone(),
        PathMatch::Memory => "memory".to_owned(),
        PathMatch::OtherShape(_) => "temporary".to_owned(),
    };
    let id = format!("{how}-{}/{object}", fault.selector.call);
    if in_recovery { super::recovery_id(&id, after_lying_sync) } else { format!("inject/{id}") }
}

/// Names the call that `fault` targets, such as "write 2 of log by app".
pub(crate) fn describe_target(fault: &Fault) -> String {
    let CallSelector { process, call, path, occurrence } = &fault.selector;
    format!("{call} {occurrence} of {path} by {}", printable(process.as_bytes()))
}

/// Describes `fault` as a clause, such as "the fsync of log fails with EIO". If given, the
/// `timeline` in which the fault fired supplies the real path instead of a pattern.
pub fn fault_clause(fault: &Fault, timeline: Option<&Timeline>) -> String {
    let real_path = timeline.and_then(|timeline| match timeline.change(timeline.first_fault()?) {
        Change::Fault { path, .. } => path.as_ref().map(ToString::to_string),
        _ => None,
    });
    let CallSelector { call, path, .. } = &fault.selector;
    let call = match path {
        PathMatch::Memory => "an allocation".to_owned(),
        _ => format!("the {call} of {}", real_path.unwrap_or(path.to_string())),
    };
    format!("{call} {}{}", fault.effect(), if fault.persistent { " from then on" } else { "" })
}

/// Like [`fault_clause`], followed by the operation number, occurrence and process of the call.
pub(super) fn describe_fault(fault: &Fault, timeline: Option<&Timeline>) -> String {
    let CallSelector { process, occurrence, .. } = &fault.selector;
    let op = timeline.and_then(Timeline::first_fault);
    let place = op.map_or(String::new(), |op| format!("operation {op}, "));
    let (clause, process) = (fault_clause(fault, timeline), printable(process.as_bytes()));
    format!("{clause} ({place}call {occurrence} of its kind by {process})")
}

/// What a program wanted from the path that it failed to open or to look up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LookupPurpose {
    /// To sync the path. The sync was skipped, and the crash loses what it would have covered.
    Sync,
    /// To create a file, or something else for which absence would be the right conclusion.
    Create,
    /// To use an existing file, or to learn whether there is one.
    Find,
}

impl LookupPurpose {
    /// Infers the purpose of the call that got the fault in `timeline`. `missing_syncs` are those
    /// that would prevent the failure.
    pub(super) fn of(timeline: &Timeline, missing_syncs: &[(OpId, Inode)]) -> Self {
        let Some(op) = timeline.first_fault() else { return Self::Find };
        let Change::Fault { path: Some(path), .. } = timeline.change(op) else { return Self::Find };
        match (timeline.tree_at(op.before()).lookup(path.as_bytes()), missing_syncs.first()) {
            (None, _) => Self::Create,
            (Some(inode), Some(&(after, unsynced))) if inode == unsynced && after < op => {
                Self::Sync
            }
            (Some(_), _) => Self::Find,
        }
    }
}

/// How a program should handle `fault`, after which the state had this `rejection`.
pub(super) fn fault_remedy(
    fault: &Fault,
    purpose: LookupPurpose,
    rejection: &Rejection,
) -> &'static str {
    match (fault.kind, fault.selector.call.as_str()) {
        (FaultKind::LyingFileSync | FaultKind::LyingDirSync, _) if rejection.blames_checksum() => {
            "to survive a disk that ignores syncs, keep the old copy longer and fall back to it. A \
             program that makes no such promise may rely on a sync"
        }
        (FaultKind::LyingFileSync | FaultKind::LyingDirSync, _) => {
            "to survive a disk that ignores syncs, keep the old copy longer and verify a checksum. \
             A program that makes no such promise may rely on a sync"
        }
        _ if fault.form == FaultForm::MidWrite => {
            "compare the count that each write returns with its length. If the rest cannot be \
             written, acknowledge nothing, keep the old data, and remove the part that was written"
        }
        (FaultKind::ShortWrite, _) => "keep writing until every byte has been written",
        (FaultKind::ShortRead, _) => {
            "keep reading until a read returns 0: a short read is not the end of the file"
        }
        (FaultKind::CorruptRead, _) if rejection.blames_checksum() => {
            "the damage is detected too late: verify what was read before acting on it or copying \
             it, and keep the data if that fails"
        }
        (FaultKind::CorruptRead, _) => {
            "verify a checksum before acting on what was read, and keep the data if that fails"
        }
        (FaultKind::Eintr, _) => "retry the call, or report the error",
        (_, "allocate") => {
            "report a failed allocation as an error, and conclude nothing about the data from it"
        }
        (_, "fsync" | "fdatasync" | "msync" | "syncfs") => {
            "acknowledge nothing after a failed sync. Retrying the sync does not help, because the \
             kernel has dropped the dirty pages: write the data again, or stop"
        }
        (_, "read" | "readdir") => {
            "do not treat a failed read as end of file or as damage: report it and change nothing"
        }
        (_, "stat" | "access" | "open") if purpose == LookupPurpose::Sync => {
            "the program skips the sync of this path when it cannot open it. Treat that as a failed \
             sync: report the error, and acknowledge nothing"
        }
        (_, "stat" | "access" | "open" | "readlink") if purpose == LookupPurpose::Find => {
            "take only ENOENT to mean absent. On any other error, report it and change nothing"
        }
        _ => {
            "check the result of the call. If it has failed, acknowledge nothing and keep the old data"
        }
    }
}
