//! Describes a defect: a wrong result, the calls that led to it, and its symptom.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::c_source::{expression, function_name};
use crate::call::FsCall;
use crate::feature::Feature;
use crate::heartbeat::MonotonicTime;
use crate::identity::Credentials;
use crate::model::Mismatch;
use crate::session::CaseStep;

/// Groups of calls that reports treat as one call, because they differ only in how they name the
/// file or pass the data.
const CALL_GROUPS: [(&str, &[&str]); 18] = [
    ("write", &["pwrite", "writev", "pwritev"]),
    ("read", &["pread", "readv", "preadv", "read_file"]),
    ("truncate", &["ftruncate"]),
    ("stat", &["lstat", "fstat", "show_statx"]),
    ("chmod", &["fchmod"]),
    ("chown", &["lchown", "fchown"]),
    ("utimensat", &["futimens"]),
    ("setxattr", &["lsetxattr", "fsetxattr"]),
    ("getxattr", &["lgetxattr", "fgetxattr"]),
    ("listxattr", &["llistxattr", "flistxattr"]),
    ("removexattr", &["lremovexattr", "fremovexattr"]),
    ("listing", &["list", "list_dir"]),
    ("lock", &["lock_in_child"]),
    ("link", &["linkat", "link_open_file"]),
    ("bind", &["bind_socket"]),
    ("fsync", &["sync_and_evict"]),
    ("statfs", &["show_statvfs"]),
    ("a race", &["race_to_append", "race_to_replace", "race_to_win"]),
];

/// A result that the filesystem got wrong, with the steps that reproduce it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CaseDefect {
    pub(crate) mismatch: Mismatch,
    /// The calls made so far. The last call is the one with the wrong result.
    pub(crate) steps: Vec<CaseStep>,
    pub(crate) is_in_setup: bool,
    /// Whether the model found the mismatch, so that replaying the steps finds it again. Otherwise
    /// the case's own code found it.
    pub(crate) is_from_model: bool,
    /// When the last step began.
    pub(crate) started: MonotonicTime,
}

/// The name that reports use for `call` and its variants, such as `write` for `pwritev`.
pub(crate) fn call_group(call: &FsCall, invoker: &Credentials) -> String {
    let text = expression(call, invoker);
    let name = function_name(&text);
    let name = CALL_GROUPS
        .iter()
        .find(|(_, members)| members.contains(&name))
        .map_or(name, |(group, _)| group);
    match (call, call.required_feature()) {
        (FsCall::Fallocate { .. } | FsCall::Rename { .. }, Some(feature)) => {
            feature.name().to_owned()
        }
        (FsCall::Store { .. }, _) => "a store to a mapping".to_owned(),
        (FsCall::Load { .. } | FsCall::ProbePage { .. }, _) => "a load from a mapping".to_owned(),
        _ => name.to_owned(),
    }
}

/// Whether `call` could have corrupted the filesystem's state, rather than only revealed it.
fn could_be_at_fault(call: &FsCall) -> bool {
    !call.is_read_only()
        && !matches!(
            call,
            FsCall::Evict(_)
                | FsCall::Fdatasync(_)
                | FsCall::Close(_)
                | FsCall::Msync
                | FsCall::Munmap
                | FsCall::Mmap { .. }
                | FsCall::Remount
        )
}

impl CaseDefect {
    pub(crate) fn last_step(&self) -> Option<&CaseStep> {
        self.steps.last()
    }

    /// The call to blame. If the filesystem's state is wrong, that is the last call that changed
    /// it.
    pub(crate) fn culprit(&self) -> Option<&FsCall> {
        let last = self.last_step()?;
        let is_about_state =
            last.is_observation || matches!(self.mismatch.field.as_str(), "data" | "value");
        let earlier = self
            .steps
            .iter()
            .rev()
            .skip(1)
            .map(|step| &step.call)
            .find(|call| could_be_at_fault(call));
        Some(earlier.filter(|_| is_about_state).unwrap_or(&last.call))
    }

    pub(crate) fn is_after_remount(&self) -> bool {
        self.steps.iter().any(|step| step.call == FsCall::Remount)
    }

    pub(crate) fn features(&self) -> BTreeSet<Feature> {
        self.steps
            .iter()
            .filter(|step| !step.is_observation)
            .filter_map(|step| step.call.required_feature())
            .collect()
    }

    /// Describes the defect without any detail of its case, so that equal defects get equal text.
    pub(crate) fn symptom(&self, invoker: &Credentials) -> String {
        let Mismatch { field, expected, got, .. } = &self.mismatch;
        let (Some(last), Some(culprit)) = (self.last_step(), self.culprit()) else {
            return format!("wrong {field}");
        };
        let (observed, blamed) = (call_group(&last.call, invoker), call_group(culprit, invoker));
        let remount = if self.is_after_remount() { " and a remount" } else { "" };
        match (field == "result" && self.is_from_model, std::ptr::eq(culprit, &last.call)) {
            (true, true) => format!("{observed} returns {got} instead of {expected}"),
            (true, false) => {
                format!("{observed} returns {got} instead of {expected} after {blamed}{remount}")
            }
            (false, true) => format!("wrong {field} from {observed}"),
            (false, false) => format!("wrong {field} after {blamed}{remount}"),
        }
    }

    /// Whether `other` is the same mismatch in the same kind of call, whatever steps led to it.
    pub(crate) fn is_similar(&self, other: &Self, invoker: &Credentials) -> bool {
        let observed = |defect: &Self| {
            defect.last_step().map(|step| (call_group(&step.call, invoker), step.errno))
        };
        let (ours, theirs) = (&self.mismatch, &other.mismatch);
        ours.field == theirs.field
            && observed(self) == observed(other)
            && (ours.field != "result" || ours.expected == theirs.expected)
    }
}
