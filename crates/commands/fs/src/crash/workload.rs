//! A workload of `fs crash`: its operations, the tree that it starts from, and its model trace.

use std::fmt;

use brownout_model::{Change, CrashPoint, FileTree, OpOrigin, OpOriginId, Timeline, Trace};
use serde::{Deserialize, Serialize};

use super::op::{DefaultAttrs, FsOp, FsOpKind};
use crate::{Error, Result};

const MAX_OPS: usize = 10_000;
/// The operations that build the initial tree of every workload.
const INITIAL_OPS: &str = "create f;write f 0 10000;mkdir a;create a/f;write a/f 0 16384;mkdir b";
/// The first data key of the initial tree, chosen so that its data differs from any workload's.
const INITIAL_KEY: u64 = 1 << 32;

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

    fn try_from(text: String) -> Result<Self> {
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default()).zip(1..);
        let (mut ops, mut tree) = (Vec::new(), WorkloadTree::generic());
        for (text, line) in lines.filter(|(text, _)| !text.trim().is_empty()) {
            let invalid = |cause: String| Error::Workload { line, cause };
            let op = FsOp::parse(text).map_err(invalid)?;
            if ops.len() == MAX_OPS {
                return Err(invalid(format!("a workload may have at most {MAX_OPS} operations")));
            }
            if op.apply(&mut tree, 0).is_none() {
                let cause =
                    format!("`{op}` would fail or do nothing at that point of the workload");
                return Err(invalid(cause));
            }
            ops.push(op);
        }
        if ops.is_empty() {
            return Err(Error::nothing_to_test("the workload has no operations"));
        }
        Ok(Self(ops))
    }
}

impl FsWorkload {
    /// Parses one of brownout's own workloads, whose operations are separated by `;`.
    pub(super) fn built_in(text: &str) -> Self {
        Self(text.split(';').flat_map(FsOp::parse).collect())
    }

    pub(super) fn replace_kind(&mut self, old: FsOpKind, new: FsOpKind) {
        for op in self.0.iter_mut().filter(|op| op.kind == old) {
            op.kind = new;
        }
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

/// The operations that build the initial tree, each with the key of its data.
pub(super) fn initial_ops() -> impl Iterator<Item = (FsOp, u64)> {
    FsWorkload::built_in(INITIAL_OPS).0.into_iter().zip(INITIAL_KEY..)
}

/// The model's file tree of a workload, and the attributes that new files get. A new one holds the
/// initial tree, which every workload starts from.
#[derive(Clone)]
pub(super) struct WorkloadTree {
    pub(super) tree: FileTree,
    pub(super) defaults: DefaultAttrs,
}

/// A workload as a trace for the persistence model.
pub(super) struct WorkloadTrace {
    pub(super) initial: WorkloadTree,
    pub(super) ops: Vec<FsOp>,
    /// False if each sync has been replaced by a no-op.
    pub(super) has_syncs: bool,
    pub(super) timeline: Timeline,
    /// For each operation, the crash point just after it.
    pub(super) ends: Vec<CrashPoint>,
}

impl WorkloadTree {
    /// The initial tree with placeholder attributes, for use without a real filesystem.
    pub(super) fn generic() -> Self {
        Self::new(DefaultAttrs::default())
    }

    pub(super) fn new(defaults: DefaultAttrs) -> Self {
        let mut initial = Self { tree: FileTree::new(defaults.dir.clone()), defaults };
        for (op, key) in initial_ops() {
            op.apply(&mut initial, key);
        }
        initial
    }

    /// Builds the trace of `ops`, or returns `None` if one would fail.
    pub(super) fn trace(&self, ops: &[FsOp], has_syncs: bool) -> Option<WorkloadTrace> {
        let mut tree = self.clone();
        let mut trace = Trace::new(self.tree.clone());
        let mut ends = Vec::new();
        trace.origins.push(OpOrigin::default());
        for (op, key) in ops.iter().zip(0..) {
            for change in op.apply(&mut tree, key)? {
                let is_ignored = !has_syncs && is_sync(&change);
                trace
                    .push(if is_ignored { Change::Ack { upto: 0 } } else { change }, OpOriginId(0));
            }
            ends.push(trace.end());
        }
        let timeline = Timeline::new(trace).ok()?;
        Some(WorkloadTrace { initial: self.clone(), ops: ops.to_vec(), has_syncs, timeline, ends })
    }
}

fn is_sync(change: &Change) -> bool {
    matches!(change, Change::Sync { .. } | Change::SyncAll)
}

impl WorkloadTrace {
    /// The crash point after the first `count` operations.
    pub(super) fn point_after(&self, count: usize) -> CrashPoint {
        self.ends[..count.min(self.ends.len())].last().copied().unwrap_or(CrashPoint(0))
    }

    /// Whether operation `index` ends with a sync.
    pub(super) fn is_sync(&self, index: usize) -> bool {
        self.ends[index].last_op().is_some_and(|op| is_sync(self.timeline.change(op)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_workload_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("workload.txt"), |text| {
            FsWorkload::try_from(text.to_owned()).is_ok_and(|ops| {
                !ops.signature().is_empty() && WorkloadTree::generic().trace(&ops.0, true).is_some()
            })
        });
    }
}
