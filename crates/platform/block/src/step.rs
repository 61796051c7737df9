//! [`FsStep`], which says what a filesystem was asked to do when it failed.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A step in which a filesystem or one of its tools can fail.
///
/// A step is displayed by its serde name, as in "the first write failed". That name is also part of
/// released check ids, so it must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names document the variants")]
pub enum FsStep {
    // Making, mounting and checking any volume.
    Pack,
    Mkfs,
    Mount,
    Unmount,
    Check,
    #[serde(rename = "first write")]
    FirstWrite,
    // Several tests.
    Read,
    Write,
    Sync,
    Statfs,
    Comparison,
    Refusal,
    Removal,
    Creation,
    Copy,
    // `fs crash` and `fs errors`.
    Workload,
    #[serde(rename = "user's check")]
    UserCheck,
    // `fs full`.
    Mapping,
    Reclaim,
    Freeze,
    Thaw,
    #[serde(rename = "frozen image")]
    FrozenImage,
    // `fs roundtrip`.
    #[serde(rename = "--peer-read")]
    PeerRead,
    #[serde(rename = "--peer-write")]
    PeerWrite,
    #[serde(rename = "peer's reading")]
    PeerListing,
    Separation,
    // `fs tree`.
    Churn,
    Snapshot,
    Count,
    #[serde(rename = "spot check")]
    SpotCheck,
    Deletion,
    // `fs matrix`.
    Writer,
    #[serde(rename = "check before recovery")]
    CheckBeforeRecovery,
    #[serde(rename = "further write")]
    FurtherWrite,
    #[serde(rename = "second comparison")]
    SecondComparison,
    // `fs boot`.
    Move,
    #[serde(rename = "exec of /sbin/init")]
    ExecInit,
    Stat,
    #[serde(rename = "write through a mapping")]
    MappedWrite,
    Remount,
}

impl FsStep {
    /// The step's part of a check id.
    pub fn id(self) -> String {
        self.to_string().replace("'s", "").replace(' ', "-")
    }
}

impl fmt::Display for FsStep {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

#[cfg(test)]
mod tests {
    use super::FsStep::{FirstWrite, Mount, UserCheck};

    #[test]
    fn a_step_has_a_name_for_messages_and_a_name_for_ids() {
        let steps = [Mount, FirstWrite, UserCheck];
        assert_eq!(steps.map(|step| step.to_string()), ["mount", "first write", "user's check"]);
        assert_eq!(steps.map(|step| step.id()), ["mount", "first-write", "user-check"]);
    }
}
