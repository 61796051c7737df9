//! A mismatch with the calls that led to it, and the words for its symptom.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::call::Call;
use crate::feature::Feature;
use crate::identity::Credentials;
use crate::model::Mismatch;
use crate::pulse::Moment;
use crate::session::Step;
use crate::source::{expression, verb};

/// Calls that differ only in how they name the file or pass the bytes.
const FAMILIES: [(&str, &[&str]); 18] = [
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Defect {
    pub(crate) mismatch: Mismatch,
    /// The last is the one that was answered wrongly.
    pub(crate) steps: Vec<Step>,
    pub(crate) is_in_setup: bool,
    /// Whether the model found it, so that its steps alone find it again.
    pub(crate) is_by_model: bool,
    /// When the last step began.
    pub(crate) began: Moment,
}

/// The name that `call` shares with those like it.
pub(crate) fn family(call: &Call, me: &Credentials) -> String {
    let text = expression(call, me);
    let name = verb(&text);
    let name = FAMILIES
        .iter()
        .find(|(_, members)| members.contains(&name))
        .map_or(name, |(family, _)| family);
    match (call, call.needs()) {
        (Call::Allocate { .. } | Call::Rename { .. }, Some(feature)) => feature.name().to_owned(),
        (Call::Store { .. }, _) => "a store to a mapping".to_owned(),
        (Call::Load { .. } | Call::Touch { .. }, _) => "a load from a mapping".to_owned(),
        _ => name.to_owned(),
    }
}

/// Whether `call` could be what made the state wrong, and not only what let that show.
fn could_be_at_fault(call: &Call) -> bool {
    !call.only_looks()
        && !matches!(
            call,
            Call::Evict(_)
                | Call::SyncData(_)
                | Call::Close(_)
                | Call::Msync
                | Call::Unmap
                | Call::Map { .. }
                | Call::Remount
        )
}

impl Defect {
    pub(crate) fn last(&self) -> Option<&Step> {
        self.steps.last()
    }

    /// The call that went wrong. For a wrong state, that is the last one that changed any.
    pub(crate) fn culprit(&self) -> Option<&Call> {
        let last = self.last()?;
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
        self.steps.iter().any(|step| step.call == Call::Remount)
    }

    pub(crate) fn features(&self) -> BTreeSet<Feature> {
        self.steps
            .iter()
            .filter(|step| !step.is_observation)
            .filter_map(|step| step.call.needs())
            .collect()
    }

    /// What is wrong, with nothing that is particular to one case.
    pub(crate) fn symptom(&self, me: &Credentials) -> String {
        let Mismatch { field, expected, got, .. } = &self.mismatch;
        let (Some(last), Some(culprit)) = (self.last(), self.culprit()) else {
            return format!("wrong {field}");
        };
        let (asked, blamed) = (family(&last.call, me), family(culprit, me));
        let circumstance = if self.is_after_remount() { " and a remount" } else { "" };
        match (field == "result" && self.is_by_model, std::ptr::eq(culprit, &last.call)) {
            (true, true) => format!("{asked} gives {got} for {expected}"),
            (true, false) => {
                format!("{asked} gives {got} for {expected} after {blamed}{circumstance}")
            }
            (false, true) => format!("wrong {field} from {asked}"),
            (false, false) => format!("wrong {field} after {blamed}{circumstance}"),
        }
    }

    /// Whether `other` is the same thing going wrong, whatever led to it.
    pub(crate) fn is_like(&self, other: &Self, me: &Credentials) -> bool {
        let asked = |defect: &Self| defect.last().map(|step| (family(&step.call, me), step.errno));
        let (ours, theirs) = (&self.mismatch, &other.mismatch);
        ours.field == theirs.field
            && asked(self) == asked(other)
            && (ours.field != "result" || ours.expected == theirs.expected)
    }
}
