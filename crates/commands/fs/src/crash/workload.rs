//! A workload of `fs crash`: its operations, the tree that it starts from, and its model trace.

use std::fmt;

use brownout_model::{Change, CrashPoint, FileTree, OpOrigin, OriginId, Timeline, Trace};
use serde::{Deserialize, Serialize};

use super::op::{DefaultAttrs, FsOp, FsOpKind};
use crate::Error;

const MAX_OPS: usize = 10_000;
/// The operations that build the initial tree of every workload.
const INITIAL_OPS: &str =
    "create f\nwrite f 0 10000\nmkdir a\ncreate a/f\nwrite a/f 0 16384\nmkdir b";
/// The first data key of the initial tree, chosen so that its data differs from any workload's.
pub(super) const INITIAL_KEY: u64 = 1 << 32;

/// A list of filesystem operations for `fs crash`. Its text form has one operation per line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct FsWorkload(pub(super) Vec<FsOp>);

impl fmt::Display for FsWorkload {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|op| writeln!(out, "{op}"))
    }
}

impl From<FsWorkload> for String {
    fn from(ops: FsWorkload) -> Self {
        ops.to_string()
    }
}

impl TryFrom<String> for FsWorkload {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default()).zip(1..);
        let (mut ops, mut tree) = (Vec::new(), InitialTree::generic().tree);
        for (text, line) in lines.filter(|(text, _)| !text.trim().is_empty()) {
            let invalid = |cause: String| Error::Workload { line, cause };
            let op = FsOp::parse(text).map_err(invalid)?;
            if ops.len() == MAX_OPS {
                return Err(invalid(format!("a workload may have at most {MAX_OPS} operations")));
            }
            apply(&op, &mut tree, &DefaultAttrs::default(), 0).ok_or_else(|| {
                invalid(format!(
                    "`{op}` would fail or do nothing, given the files that exist at that point"
                ))
            })?;
            ops.push(op);
        }
        if ops.is_empty() {
            Err(Error::NothingToTest("the workload has no operations".to_owned()))
        } else {
            Ok(Self(ops))
        }
    }
}

impl FsWorkload {
    pub(super) fn initial() -> Self {
        Self(INITIAL_OPS.lines().flat_map(FsOp::parse).collect())
    }

    /// The names of the first few operations, which become part of a finding's id.
    pub(super) fn signature(&self) -> String {
        let mut names: Vec<&str> = self.0.iter().map(|op| op.kind.name()).collect();
        names.dedup();
        names.truncate(6);
        names.join("-")
    }

    pub(super) fn kinds(&self) -> impl Iterator<Item = FsOpKind> {
        self.0.iter().map(|op| op.kind)
    }
}

/// Applies `op` to the model's `tree` and returns its changes, or `None` if it would fail.
pub(super) fn apply(
    op: &FsOp,
    tree: &mut FileTree,
    defaults: &DefaultAttrs,
    key: u64,
) -> Option<Vec<Change>> {
    let changes = op.changes(tree, defaults, key)?;
    changes.iter().all(|change| tree.apply(change).is_ok()).then_some(changes)
}

/// The file tree that every workload starts from, and the attributes that new files get.
#[derive(Clone)]
pub(super) struct InitialTree {
    pub(super) tree: FileTree,
    pub(super) defaults: DefaultAttrs,
}

/// A workload as a trace for the persistence model.
pub(super) struct WorkloadTrace {
    pub(super) timeline: Timeline,
    /// For each operation, the crash point just after it.
    pub(super) ends: Vec<CrashPoint>,
}

impl InitialTree {
    /// The initial tree with placeholder attributes, for use without a real filesystem.
    pub(super) fn generic() -> Self {
        Self::new(DefaultAttrs::default())
    }

    pub(super) fn new(defaults: DefaultAttrs) -> Self {
        let mut tree = FileTree::new(defaults.dir.clone());
        FsWorkload::initial()
            .0
            .iter()
            .zip(INITIAL_KEY..)
            .for_each(|(op, key)| drop(apply(op, &mut tree, &defaults, key)));
        Self { tree, defaults }
    }

    /// Builds the trace of `ops`, or returns `None` if one would fail. If `syncs` is false, each
    /// sync is replaced by a no-op.
    pub(super) fn trace(&self, ops: &[FsOp], syncs: bool) -> Option<WorkloadTrace> {
        let (mut tree, mut trace, mut ends) =
            (self.tree.clone(), Trace::new(self.tree.clone()), Vec::new());
        trace.origins.push(OpOrigin::default());
        for (op, key) in ops.iter().zip(0..) {
            for change in apply(op, &mut tree, &self.defaults, key)? {
                let is_ignored_sync =
                    !syncs && matches!(change, Change::Sync { .. } | Change::SyncAll);
                trace.push(
                    if is_ignored_sync { Change::Ack { upto: 0 } } else { change },
                    OriginId(0),
                );
            }
            ends.push(trace.end());
        }
        Some(WorkloadTrace { timeline: Timeline::new(trace).ok()?, ends })
    }
}

impl WorkloadTrace {
    /// The crash point after the first `count` operations.
    pub(super) fn point_after(&self, count: usize) -> CrashPoint {
        count
            .checked_sub(1)
            .and_then(|last| self.ends.get(last).or(self.ends.last()))
            .copied()
            .unwrap_or(CrashPoint(0))
    }

    /// Whether operation `index` ends with a sync.
    pub(super) fn is_sync(&self, index: usize) -> bool {
        self.ends[index].last_op().is_some_and(|op| {
            matches!(self.timeline.change(op), Change::Sync { .. } | Change::SyncAll)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_workload_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("workload.txt"), |text| {
            FsWorkload::try_from(text.to_owned()).is_ok_and(|ops| {
                !ops.signature().is_empty() && InitialTree::generic().trace(&ops.0, true).is_some()
            })
        });
    }
}
