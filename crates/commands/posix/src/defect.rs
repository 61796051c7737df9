//! Describes a defect: a wrong result, the calls that led to it, and its symptom.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::c_source::{expression, function_name};
use crate::call::FsCall;
use crate::call_page::MonotonicTime;
use crate::feature::Feature;
use crate::identity::Credentials;
use crate::mismatch::{Mismatch, ResultField};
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
pub(crate) fn call_group(call: &FsCall) -> String {
    match (call, call.required_feature()) {
        (FsCall::Fallocate { .. } | FsCall::Rename { .. }, Some(feature)) => feature.to_string(),
        (FsCall::Store { .. }, _) => "a store to a mapping".to_owned(),
        (FsCall::Load { .. } | FsCall::ProbePage { .. }, _) => "a load from a mapping".to_owned(),
        (FsCall::SetUser(_), _) => "setuid".to_owned(),
        _ => {
            let text = expression(call, &Credentials::default());
            let name = function_name(&text);
            let group = CALL_GROUPS.iter().find(|(_, members)| members.contains(&name));
            group.map_or(name, |(group, _)| group).to_owned()
        }
    }
}

/// Whether `call` could have corrupted the filesystem's state, rather than only revealed it.
fn could_be_at_fault(call: &FsCall) -> bool {
    use FsCall::{Close, Evict, Fdatasync, Mmap, Msync, Munmap, Remount};
    !call.is_read_only()
        && !matches!(
            call,
            Evict(_) | Fdatasync(_) | Close(_) | Msync | Munmap | Mmap { .. } | Remount
        )
}

impl CaseDefect {
    pub(crate) fn last_step(&self) -> Option<&CaseStep> {
        self.steps.last()
    }

    /// The steps without the observations, except an observation that is the wrong call.
    pub(crate) fn unobserved_steps(&self) -> Vec<CaseStep> {
        let Some((last, earlier)) = self.steps.split_last() else { return Vec::new() };
        earlier.iter().filter(|step| !step.is_observation).chain([last]).cloned().collect()
    }

    /// The step to blame. If the filesystem's state is wrong, that is the last that changed it.
    pub(crate) fn culprit_index(&self) -> Option<usize> {
        let (last, earlier) = self.steps.split_last()?;
        let is_about_state = last.is_observation
            || matches!(self.mismatch.field, ResultField::Data | ResultField::XattrValue);
        let changed = earlier.iter().rposition(|step| could_be_at_fault(&step.call));
        Some(changed.filter(|_| is_about_state).unwrap_or(earlier.len()))
    }

    pub(crate) fn culprit(&self) -> Option<&FsCall> {
        Some(&self.steps[self.culprit_index()?].call)
    }

    pub(crate) fn is_after_remount(&self) -> bool {
        self.steps.iter().any(|step| step.call == FsCall::Remount)
    }

    pub(crate) fn features(&self) -> BTreeSet<Feature> {
        let own = self.steps.iter().filter(|step| !step.is_observation);
        own.filter_map(|step| step.call.required_feature()).collect()
    }

    /// The name of the wrong call, and a phrase that names the call to blame.
    fn call_names(&self) -> (String, String) {
        let observed = self.last_step().map(|step| call_group(&step.call)).unwrap_or_default();
        let blamed = self.culprit().map(call_group).unwrap_or_default();
        let remount = if self.is_after_remount() { " and a remount" } else { "" };
        (observed, format!("after {blamed}{remount}"))
    }

    /// Describes the defect without any detail of its case, so that equal defects get equal text.
    pub(crate) fn symptom(&self) -> String {
        let Mismatch { field, expected, got, .. } = &self.mismatch;
        let Some(culprit) = self.culprit_index() else { return format!("wrong {field}") };
        let (observed, after) = self.call_names();
        match (*field == ResultField::Errno && self.is_from_model, culprit + 1 == self.steps.len())
        {
            (true, true) => format!("{observed} returns {got} instead of {expected}"),
            (true, false) => format!("{observed} returns {got} instead of {expected} {after}"),
            (false, true) => format!("wrong {field} from {observed}"),
            (false, false) => format!("wrong {field} {after}"),
        }
    }

    /// The message of the check that reports this defect.
    pub(crate) fn message(&self) -> String {
        let Mismatch { field, expected, got, .. } = &self.mismatch;
        let (observed, after) = self.call_names();
        let is_own_fault = self.culprit().is_none_or(|culprit| call_group(culprit) == observed);
        let subject = match (field, is_own_fault) {
            (ResultField::Errno, true) => observed,
            (ResultField::Errno, false) => format!("{observed} {after}"),
            (_, true) => format!("{field} from {observed}"),
            (_, false) => format!("{field} {after}"),
        };
        format!("{subject}: expected {expected}, got {got}")
    }

    /// Whether `other` is the same mismatch in the same kind of call, whatever steps led to it.
    pub(crate) fn is_similar(&self, other: &Self) -> bool {
        let observed =
            |defect: &Self| defect.last_step().map(|step| (call_group(&step.call), step.errno));
        let (ours, theirs) = (&self.mismatch, &other.mismatch);
        ours.field == theirs.field
            && observed(self) == observed(other)
            && (ours.field != ResultField::Errno || ours.expected == theirs.expected)
    }
}
