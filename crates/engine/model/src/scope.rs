//! Restricts an exploration to part of a trace.

use crate::crash::Loss;
use crate::durability::DurabilityPoints;
use crate::name::TreePath;
use crate::timeline::Timeline;
use crate::trace::Change;
use crate::units::{CrashPoint, OpId};

/// The crash points to try, and the operations that a crash may lose. The default is all of both.
#[derive(Clone, Debug, Default)]
pub struct CrashScope {
    /// Whether each point is excluded. Points past the end of the vector are included.
    excluded_points: Vec<bool>,
    /// Whether each operation is exempt from loss. Operations past the end are not.
    exempt_ops: Vec<bool>,
}

impl CrashScope {
    /// Whether the power may fail at `point`.
    pub fn has_point(&self, point: CrashPoint) -> bool {
        self.excluded_points.get(point.index()) != Some(&true)
    }

    pub(crate) fn may_lose(&self, op: OpId) -> bool {
        self.exempt_ops.get(op.index()) != Some(&true)
    }

    /// The changes in the scope that a crash at `point` may lose. Empty if `point` is excluded.
    pub(crate) fn pending(
        &self,
        durability: &DurabilityPoints<'_>,
        point: CrashPoint,
    ) -> Vec<Loss> {
        let mut pending = durability.pending(point);
        pending.retain(|loss| self.has_point(point) && self.may_lose(loss.op));
        pending
    }

    /// The crash points of `timeline` that are in the scope, in order.
    pub fn points(&self, timeline: &Timeline) -> impl Iterator<Item = CrashPoint> {
        (0..=timeline.end().0).map(CrashPoint).filter(|&point| self.has_point(point))
    }

    /// Narrows the scope to the points, counting from 0, for which `wanted` yields true.
    fn keep(&mut self, wanted: impl Iterator<Item = bool>) {
        let excluded =
            wanted.zip(0..).map(|(wanted, point)| !wanted || !self.has_point(CrashPoint(point)));
        self.excluded_points = excluded.collect();
    }

    /// A scope with only the end of `timeline`. If `self` excludes the end, nothing is lost there.
    #[must_use]
    pub fn at_end(&self, timeline: &Timeline) -> Self {
        let end = timeline.end();
        let exempt_ops =
            if self.has_point(end) { self.exempt_ops.clone() } else { vec![true; end.index()] };
        Self { excluded_points: vec![true; end.index()], exempt_ops }
    }

    /// Narrows the scope to `first` and the points after it.
    pub fn keep_from(&mut self, first: CrashPoint) {
        self.excluded_points.resize(self.excluded_points.len().max(first.index()), false);
        self.excluded_points[..first.index()].fill(true);
    }

    /// Narrows the scope to phases that are marked by printed lines. A phase begins at a line that
    /// `starts` matches, or at the start if `open` is set. It lasts through a line that `ends`
    /// matches.
    pub fn keep_phases(
        &mut self,
        timeline: &Timeline,
        mut open: bool,
        starts: impl Fn(&[u8]) -> bool,
        ends: impl Fn(&[u8]) -> bool,
    ) {
        let (acks, mut line_start, at_first) = (&timeline.trace().acks, 0, open);
        let after_ops = timeline.ops().map(|op| {
            let mut inside = open;
            for at in timeline.acked_at(op.before())..timeline.acked_at(op.after()) {
                if acks[at] == b'\n' || at + 1 == acks.len() {
                    let line = acks[std::mem::replace(&mut line_start, at + 1)..=at].trim_ascii();
                    open = starts(line) || (open && !ends(line));
                    inside |= open;
                }
            }
            inside
        });
        self.keep([at_first].into_iter().chain(after_ops));
    }

    /// Narrows the scope to the `wanted` paths. Only changes to those paths are lost. The power
    /// fails while such a change is pending, right after any operation on those paths, and at the
    /// next acknowledgement.
    pub fn keep_paths(
        &mut self,
        durability: &DurabilityPoints<'_>,
        wanted: impl Fn(&TreePath) -> bool,
    ) {
        let timeline = durability.timeline();
        let is_wanted = |op: OpId| match (timeline.change(op), timeline.info(op).subject) {
            (Change::Fault { path, .. }, _) => path.as_ref().is_some_and(&wanted),
            (_, None) => false,
            // A temporary file also matches under its final name.
            (_, Some(inode)) => {
                timeline.paths(op).any(&wanted) || wanted(timeline.last_path(inode))
            }
        };
        let exempt: Vec<bool> = timeline.ops().map(|op| !is_wanted(op)).collect();
        let (mut at_risk_until, mut unacknowledged) = (CrashPoint(0), false);
        let after_ops = timeline.ops().zip(&exempt).map(|(op, &exempt)| {
            if !exempt {
                (at_risk_until, unacknowledged) =
                    (at_risk_until.max(durability.durable_from(op)), true);
            }
            // An eviction loses a write for good, so any later change may wrongly rely on it.
            if !exempt && timeline.is_eviction(op) {
                at_risk_until = CrashPoint::NEVER;
            }
            let is_next_ack = timeline.is_ack(op) && std::mem::take(&mut unacknowledged);
            !exempt || is_next_ack || op.after() < at_risk_until
        });
        self.keep([false].into_iter().chain(after_ops));
        self.exempt_ops = exempt;
    }
}
