//! Describes an injected fault: its finding id, its effect, and how a program should handle it.

use brownout_base::printable;
use brownout_model::{
    CallSelector, Change, Fault, FaultForm, FaultKind, PathMatch, Timeline, path_shape,
};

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
        PathMatch::Exact(path) => path_shape(path),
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

pub(super) fn fault_remedy(fault: &Fault) -> &'static str {
    match (fault.kind, fault.selector.call.as_str()) {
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
        (_, "stat" | "access" | "open" | "readlink") => {
            "take only ENOENT to mean absent. On any other error, report it and change nothing"
        }
        _ => {
            "check the result of the call. If it has failed, acknowledge nothing and keep the old data"
        }
    }
}
