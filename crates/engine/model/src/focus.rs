//! The part of a trace in which crashes are tried.

use crate::crash::Loss;
use crate::durability::Durability;
use crate::name::TreePath;
use crate::timeline::Timeline;
use crate::trace::Change;
use crate::units::{OpId, Point};

/// Which points are crashed, and which operations a crash may lose. By default, all.
#[derive(Clone, Debug, Default)]
pub struct Focus {
    /// By point. Those past its end are not left out.
    points_left_out: Vec<bool>,
    /// By operation, likewise.
    ops_spared: Vec<bool>,
}

impl Focus {
    /// Whether the power may fail at `point`.
    pub fn has_point(&self, point: Point) -> bool {
        self.points_left_out.get(point.index()) != Some(&true)
    }

    pub(crate) fn may_lose(&self, op: OpId) -> bool {
        self.ops_spared.get(op.index()) != Some(&true)
    }

    /// What a crash at `point` may lose within the focus. At a point outside it, that is nothing.
    pub(crate) fn pending(&self, durability: &Durability<'_>, point: Point) -> Vec<Loss> {
        let mut pending = durability.pending(point);
        pending.retain(|loss| self.has_point(point) && self.may_lose(loss.op));
        pending
    }

    /// Its points in `timeline`, in order.
    pub fn points(&self, timeline: &Timeline) -> impl Iterator<Item = Point> {
        (0..=timeline.end().0).map(Point).filter(|&point| self.has_point(point))
    }

    /// Narrows it to the points, from 0 on, for which `wanted` is true.
    fn keep(&mut self, wanted: impl Iterator<Item = bool>) {
        let left_out =
            wanted.zip(0..).map(|(wanted, point)| !wanted || !self.has_point(Point(point)));
        self.points_left_out = left_out.collect();
    }

    /// A focus on the end of `timeline` alone. If this one leaves that out, nothing is lost there.
    #[must_use]
    pub fn at_end(&self, timeline: &Timeline) -> Self {
        let end = timeline.end();
        let ops_spared =
            if self.has_point(end) { self.ops_spared.clone() } else { vec![true; end.index()] };
        Self { points_left_out: vec![true; end.index()], ops_spared }
    }

    /// Narrows it to `first` and the points after it.
    pub fn keep_from(&mut self, first: Point) {
        self.points_left_out.resize(self.points_left_out.len().max(first.index()), false);
        self.points_left_out[..first.index()].fill(true);
    }

    /// Narrows it to the phases that acknowledged lines mark. One begins when a line is printed that
    /// `starts` it, or at once if `open`, and takes in the printing of a line that `ends` it.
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

    /// Narrows it to the paths that are `wanted`. Only changes to them are lost, and the power fails
    /// while one is at risk, right after any operation on them, and at the next acknowledgement.
    pub fn keep_paths(&mut self, durability: &Durability<'_>, wanted: impl Fn(&TreePath) -> bool) {
        let timeline = durability.timeline();
        let concerns = |op: OpId| match (timeline.change(op), timeline.step(op).subject) {
            (Change::Fault { path, .. }, _) => path.as_ref().is_some_and(&wanted),
            (_, None) => false,
            // A temporary file counts under the name that it gets in the end.
            (_, Some(inode)) => [timeline.path(op), timeline.last_path(inode)]
                .into_iter()
                .chain(timeline.new_path(op))
                .any(&wanted),
        };
        let spared: Vec<bool> = timeline.ops().map(|op| !concerns(op)).collect();
        let (mut at_risk_until, mut unacknowledged) = (Point(0), false);
        let after_ops = timeline.ops().zip(&spared).map(|(op, &spared)| {
            if !spared {
                (at_risk_until, unacknowledged) =
                    (at_risk_until.max(durability.durable_from(op)), true);
            }
            let promises = timeline.is_ack(op) && std::mem::take(&mut unacknowledged);
            !spared || promises || op.after() < at_risk_until
        });
        self.keep([false].into_iter().chain(after_ops));
        self.ops_spared = spared;
    }
}
