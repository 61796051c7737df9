//! Decides whether the persistence model allows the file tree that a filesystem recovered.

use std::ops::RangeInclusive;

use brownout_model::{CrashPoint, Durability, FileTree, PersistenceModel, Reachability};

use super::op::FsOp;
use super::transient::with_unique_transient_names;
use super::workload::{InitialTree, WorkloadTrace};

/// What is wrong with one crash state of the filesystem under test.
#[derive(Clone, Debug)]
pub(super) struct FsViolation {
    /// Part of the check id: `lost`, `garbled`, `model`, or the name of the step that failed.
    pub(super) kind: &'static str,
    pub(super) detail: String,
    /// The number of operations that had completed, if the violation depends on that.
    pub(super) completed: Option<usize>,
}

impl FsViolation {
    pub(super) fn headline(&self) -> String {
        match self.kind {
            "lost" => "synced data is lost".to_owned(),
            "garbled" => {
                "the volume holds data that was never written, or part of an operation".to_owned()
            }
            "model" => {
                "the volume satisfies POSIX but not the description's persistence model".to_owned()
            }
            "unreported" => "a sync does not report the error".to_owned(),
            "accepts-changes" => "the volume still accepts changes".to_owned(),
            "stays-writable" => "the volume does not become read-only".to_owned(),
            "keeps-writing" => "the volume still writes to the disk".to_owned(),
            step => format!("the {step} failed"),
        }
    }
}

/// Compares recovered file trees with what the persistence model allows for one workload.
pub(super) struct TreeVerifier<'a> {
    initial: &'a InitialTree,
    ops: &'a [FsOp],
    op_trace: &'a WorkloadTrace,
    model: PersistenceModel,
    durability: Durability<'a>,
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
    durability: &Durability<'_>,
    points: RangeInclusive<u32>,
    tree: &FileTree,
) -> Reachability {
    let mut best = None;
    for point in points {
        match durability.reachability(CrashPoint(point), tree) {
            allowed @ Reachability::Allowed(_) => return allowed,
            Reachability::Undecided => best = Some(Reachability::Undecided),
            forbidden => {
                best = best.filter(|best| *best == Reachability::Undecided).or(Some(forbidden))
            }
        }
    }
    best.unwrap_or(Reachability::Undecided)
}

impl<'a> TreeVerifier<'a> {
    pub(super) fn new(
        initial: &'a InitialTree,
        ops: &'a [FsOp],
        op_trace: &'a WorkloadTrace,
        model: PersistenceModel,
    ) -> Self {
        Self {
            initial,
            ops,
            op_trace,
            model,
            durability: Durability::new(&op_trace.timeline, model.into()),
        }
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
            let strict = best_reachability(&self.durability, points.clone(), tree);
            match self.retry_with_unique_names(strict, self.model, true, points.clone(), tree) {
                Reachability::Allowed(_) => {}
                Reachability::Undecided => result = TreeResult::Undecided,
                Reachability::Forbidden(detail) => {
                    return TreeResult::Forbidden(FsViolation {
                        kind: self.classify(points, tree),
                        detail,
                        completed: Some(completed),
                    });
                }
            }
        }
        result
    }

    /// Retries a tree that `strict` does not allow, with each short-lived name made unique so that
    /// it imposes no ordering. If `syncs` is false, the workload's syncs are ignored.
    fn retry_with_unique_names(
        &self,
        strict: Reachability,
        model: PersistenceModel,
        syncs: bool,
        points: RangeInclusive<u32>,
        tree: &FileTree,
    ) -> Reachability {
        if matches!(strict, Reachability::Allowed(_)) {
            return strict;
        }
        let ops = with_unique_transient_names(self.ops);
        let Some(op_trace) = ops.and_then(|ops| self.initial.trace(&ops, syncs)) else {
            return strict;
        };
        match best_reachability(&Durability::new(&op_trace.timeline, model.into()), points, tree) {
            Reachability::Forbidden(_) => strict,
            better => better,
        }
    }

    /// Classifies a forbidden tree: `model` if POSIX allows it, `garbled` if it is forbidden even
    /// without the workload's syncs, and otherwise `lost`.
    fn classify(&self, points: RangeInclusive<u32>, tree: &FileTree) -> &'static str {
        let under_posix = |op_trace: &WorkloadTrace, syncs: bool| {
            let durability = Durability::new(&op_trace.timeline, PersistenceModel::Posix.into());
            let strict = best_reachability(&durability, points.clone(), tree);
            self.retry_with_unique_names(
                strict,
                PersistenceModel::Posix,
                syncs,
                points.clone(),
                tree,
            )
        };
        if matches!(under_posix(self.op_trace, true), Reachability::Allowed(_)) {
            return "model";
        }
        match self.initial.trace(self.ops, false).map(|op_trace| under_posix(&op_trace, false)) {
            Some(Reachability::Forbidden(_)) => "garbled",
            _ => "lost",
        }
    }
}
