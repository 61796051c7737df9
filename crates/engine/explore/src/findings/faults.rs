//! An injected fault in words.

use brownout_base::printable;
use brownout_model::{Change, Fault, FaultKind, PathMatch, Timeline, shape};

/// Equal for faults that one mend is likely to cure: every error of one call on like paths.
pub(crate) fn fault_id(fault: &Fault, in_recovery: bool, lied_to: bool) -> String {
    let how = match fault.kind {
        FaultKind::ShortRead | FaultKind::ShortWrite => "short",
        FaultKind::CorruptRead => "corrupt",
        FaultKind::LyingFileSync | FaultKind::LyingDirSync => "lying",
        _ => "failed",
    };
    let object = match &fault.address.path {
        PathMatch::Exact(path) => shape(path),
        PathMatch::Shaped(shape) => shape.clone(),
        PathMatch::Memory => "memory".to_owned(),
        PathMatch::Unlike(_) => "temporary".to_owned(),
    };
    let id = format!("{how}-{}/{object}", fault.address.call);
    if in_recovery { super::later_id(&id, lied_to) } else { format!("inject/{id}") }
}

/// The call that `fault` is for, by its address.
pub(crate) fn fault_call(fault: &Fault) -> String {
    let address = &fault.address;
    format!(
        "{} {} of {} by {}",
        address.call,
        address.occurrence,
        address.path,
        printable(address.process.as_bytes())
    )
}

/// What `fault` does. The `timeline` in which it fired knows the real path.
pub fn clause(fault: &Fault, timeline: Option<&Timeline>) -> String {
    let struck = timeline.and_then(|timeline| match timeline.change(timeline.fault()?) {
        Change::Fault { path, .. } => path.as_ref().map(ToString::to_string),
        _ => None,
    });
    let call = match fault.address.path {
        PathMatch::Memory => "an allocation".to_owned(),
        _ => format!(
            "the {} of {}",
            fault.address.call,
            struck.unwrap_or(fault.address.path.to_string())
        ),
    };
    format!("{call} {}{}", fault.kind.effect(), if fault.lasting { " from then on" } else { "" })
}

/// That, with what picks the call out.
pub(super) fn sentence(fault: &Fault, timeline: Option<&Timeline>) -> String {
    let (address, op) = (&fault.address, timeline.and_then(Timeline::fault));
    let place = op.map_or(String::new(), |op| format!("operation {op}, "));
    format!(
        "{} ({place}call {} of its kind by {})",
        clause(fault, timeline),
        address.occurrence,
        printable(address.process.as_bytes())
    )
}

pub(super) fn remedy(fault: &Fault) -> &'static str {
    match (fault.kind, fault.address.call.as_str()) {
        (FaultKind::LyingFileSync | FaultKind::LyingDirSync, _) => {
            "to survive a disk that lies, keep the old copy longer and verify a checksum. A program that makes no such promise may rely on a sync"
        }
        (FaultKind::ShortWrite, _) => "go on writing until every byte has been taken",
        (FaultKind::ShortRead, _) => {
            "go on reading until a read returns 0: a short one is not the end of the file"
        }
        (FaultKind::CorruptRead, _) => {
            "verify a checksum before acting on what was read, and keep the data if that fails"
        }
        (FaultKind::Eintr, _) => "make the call again, or report the error",
        (_, "allocate") => {
            "report a lack of memory as an error, and take nothing from it about the data"
        }
        (_, "fsync" | "fdatasync" | "msync" | "syncfs") => {
            "acknowledge nothing after a failed sync. Another sync cannot make up for it, as the kernel has dropped the pages: write them again, or stop"
        }
        (_, "read" | "readdir") => {
            "a failed read is not the end of the data, or damage to repair: report it and change nothing"
        }
        (_, "stat" | "access" | "open" | "readlink") => {
            "take only ENOENT to mean absent. On any other error, report it and change nothing"
        }
        _ => {
            "check the result of the call. If it has failed, acknowledge nothing and keep the old data"
        }
    }
}
