//! Decides whether the persistence model allows the file tree that a filesystem recovered.

use std::fmt;
use std::ops::RangeInclusive;

use brownout_block::AfterWriteError::{self, ReadOnly, RefusesChanges, StopsWriting};
use brownout_block::FsStep;
use brownout_model::{CrashPoint, CrashReachability, DurabilityPoints, FileTree, PersistenceModel};

use super::transient::with_unique_transient_names;
use super::workload::WorkloadTrace;
use crate::{Error, Result};

/// The way in which a crash state is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ViolationKind {
    /// Something that POSIX makes durable is gone.
    Lost,
    /// The tree is forbidden even if the workload's syncs are ignored.
    Garbled,
    /// POSIX allows the tree, but the description's model does not.
    Model,
    /// A sync returned 0 on a failing disk.
    Unreported,
    BrokenPromise(AfterWriteError),
    /// This step, such as the mount, failed.
    StepFailed(FsStep),
}

/// What is wrong with one crash state of the filesystem under test.
#[derive(Clone, Debug)]
pub(super) struct FsViolation {
    pub(super) kind: ViolationKind,
    pub(super) detail: String,
    /// The number of operations that had completed, if the violation depends on that.
    pub(super) completed: Option<usize>,
}

impl FsViolation {
    pub(super) fn new(kind: ViolationKind, detail: String) -> Self {
        Self { kind, detail, completed: None }
    }

    /// Converts a failure of the filesystem. Other errors are returned as `Err`.
    pub(super) fn from_error(error: Error) -> Result<Self> {
        let (step, detail) = error.into_step()?;
        Ok(Self::new(ViolationKind::StepFailed(step), detail))
    }

    /// The violation's part of a check id.
    pub(super) fn id(&self) -> String {
        self.id_and_headline().0
    }

    pub(super) fn headline(&self) -> String {
        self.id_and_headline().1
    }

    fn id_and_headline(&self) -> (String, String) {
        use ViolationKind::*;
        let (id, headline) = match self.kind {
            Lost => ("lost", "synced data is lost"),
            Garbled => ("garbled", "the volume holds what no crash of the workload explains"),
            Model => ("model", "the volume satisfies POSIX but not the description's model"),
            Unreported => ("unreported", "a sync does not report the error"),
            BrokenPromise(RefusesChanges) => {
                ("accepts-changes", "the volume still accepts changes")
            }
            BrokenPromise(ReadOnly) => ("stays-writable", "the volume does not become read-only"),
            BrokenPromise(StopsWriting) => ("keeps-writing", "the volume still writes to the disk"),
            StepFailed(step) => return (step.id(), format!("the {step} failed")),
        };
        (id.to_owned(), headline.to_owned())
    }
}

impl fmt::Display for FsViolation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.headline(), self.detail)
    }
}

/// Compares recovered file trees with what the persistence model allows for one workload.
pub(super) struct TreeVerifier<'a> {
    op_trace: &'a WorkloadTrace,
    model: PersistenceModel,
    durability: DurabilityPoints<'a>,
}

/// Whether the persistence model allows a recovered file tree.
pub(super) enum TreeResult {
    Allowed,
    /// There were too many unsynced changes to try every combination of losses.
    Undecided,
    Forbidden(FsViolation),
}

/// Whether a crash at any of `points` can leave `tree`. Allowed beats undecided, which beats
/// forbidden.
fn best_reachability(
    durability: &DurabilityPoints<'_>,
    points: RangeInclusive<u32>,
    tree: &FileTree,
) -> CrashReachability {
    let mut best = None;
    for point in points {
        match durability.reachability(CrashPoint(point), tree) {
            allowed @ CrashReachability::Allowed(_) => return allowed,
            _ if best == Some(CrashReachability::Undecided) => {}
            other => best = Some(other),
        }
    }
    best.unwrap_or(CrashReachability::Undecided)
}

impl<'a> TreeVerifier<'a> {
    pub(super) fn new(op_trace: &'a WorkloadTrace, model: PersistenceModel) -> Self {
        let durability = DurabilityPoints::new(&op_trace.timeline, model.into());
        Self { op_trace, model, durability }
    }

    /// Verifies `tree`, which a power cut could leave at any time while the number of completed
    /// operations was in `completed`.
    ///
    /// The tree must honour every sync that completed in that range. Only the operation that was
    /// running at the start of the range can have partly reached the disk.
    pub(super) fn verify(&self, completed: RangeInclusive<usize>, tree: &FileTree) -> TreeResult {
        let (first, last) = completed.into_inner();
        let moments = (first + 1..last)
            .filter(|&completed| self.op_trace.is_sync(completed - 1))
            .chain([last]);
        let mut result = TreeResult::Allowed;
        for completed in moments {
            let points = self.op_trace.point_after(completed).0
                ..=self.op_trace.point_after(completed + usize::from(completed == first)).0;
            match self.reachability(&points, tree) {
                CrashReachability::Allowed(_) => {}
                CrashReachability::Undecided => result = TreeResult::Undecided,
                CrashReachability::Forbidden(detail) => {
                    let kind = self.classify(&points, tree);
                    let violation = FsViolation { kind, detail, completed: Some(completed) };
                    return TreeResult::Forbidden(violation);
                }
            }
        }
        result
    }

    /// Whether a crash at any of `points` can leave `tree`. A tree that is not allowed gets a
    /// second chance with each short-lived name made unique, so that the name imposes no ordering.
    fn reachability(&self, points: &RangeInclusive<u32>, tree: &FileTree) -> CrashReachability {
        let strict = best_reachability(&self.durability, points.clone(), tree);
        if matches!(strict, CrashReachability::Allowed(_)) {
            return strict;
        }
        let WorkloadTrace { initial, ops, has_syncs, .. } = self.op_trace;
        let relaxed = with_unique_transient_names(ops);
        let Some(relaxed) = relaxed.and_then(|ops| initial.trace(&ops, *has_syncs)) else {
            return strict;
        };
        let durability = DurabilityPoints::new(&relaxed.timeline, self.model.into());
        match best_reachability(&durability, points.clone(), tree) {
            CrashReachability::Forbidden(_) => strict,
            better => better,
        }
    }

    /// Classifies a forbidden tree.
    fn classify(&self, points: &RangeInclusive<u32>, tree: &FileTree) -> ViolationKind {
        let under_posix = |op_trace: &WorkloadTrace| {
            TreeVerifier::new(op_trace, PersistenceModel::Posix).reachability(points, tree)
        };
        if matches!(under_posix(self.op_trace), CrashReachability::Allowed(_)) {
            return ViolationKind::Model;
        }
        let without_syncs = self.op_trace.initial.trace(&self.op_trace.ops, false);
        match without_syncs.as_ref().map(under_posix) {
            Some(CrashReachability::Forbidden(_)) => ViolationKind::Garbled,
            _ => ViolationKind::Lost,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::workload::WorkloadTree;
    use super::*;
    use crate::FsWorkload;

    /// The kind of violation if, after all of `workload`, a volume holds what `recovered` makes.
    fn violation(workload: &str, recovered: &str) -> Option<ViolationKind> {
        let trace =
            |text| WorkloadTree::generic().trace(&FsWorkload::built_in(text).0, true).unwrap();
        let mut model = WorkloadTree::generic();
        for (op, key) in trace(recovered).ops.iter().zip(0..) {
            op.apply(&mut model, key).unwrap();
        }
        let op_trace = trace(workload);
        let all = op_trace.ops.len();
        match TreeVerifier::new(&op_trace, PersistenceModel::Posix).verify(all..=all, &model.tree) {
            TreeResult::Forbidden(violation) => Some(violation.kind),
            TreeResult::Allowed => None,
            TreeResult::Undecided => panic!("undecided"),
        }
    }

    #[test]
    fn a_missing_synced_file_is_lost_and_a_stray_file_is_garbled() {
        assert_eq!(violation("create g;fsync .", "create g"), None);
        assert_eq!(violation("create g", ""), None);
        assert_eq!(violation("create g;fsync .", ""), Some(ViolationKind::Lost));
        assert_eq!(violation("create g", "create h"), Some(ViolationKind::Garbled));
    }
}
