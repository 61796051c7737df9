//! The coverage floor: the crashes that must be tried before a run may pass.
//!
//! The floor depends on the trace, the model and the focus, and not on a seed or a budget.
//!
//! - At the first and the last of each [kind](super::kinds) of crash point: nothing lost, everything
//!   lost, all data lost, all bytes lost, all names lost, each recent kind of change lost alone, and
//!   everything lost but the newest change.
//! - If the newest change can be torn: that change torn, alone and together with the unsynced data of other
//!   files.
//! - Where the most is at risk (before a sync, after an acknowledgement and at the end): each kind
//!   of change lost alone, kept alone and torn, and every write torn at once.
//!
//! `docs/coverage.md` states the same for users.

use rustc_hash::FxHashSet;

use super::kinds::{change_kind, classify, is_promise, point_kinds, spread, surroundings};
use super::simple::{OtherFiles, SimpleLoss, Tear};
use crate::crash::{Loss, StateKey};
use crate::durability::Durability;
use crate::focus::Focus;
use crate::signature::Signature;
use crate::timeline::Timeline;
use crate::trace::Change;
use crate::units::{Inode, OpId, Point};

/// At any crash point, so many of the newest kinds of change are each lost alone.
const RECENT_KINDS: usize = 6;
/// A write is torn with the data of each of so many other files lost, and with that of all.
const RECENT_FILES: usize = 2;
/// [`classify`] puts the first and the last of a kind in front. Those two stand for the kind.
const REPRESENTATIVES: usize = 2;

/// The groups of crashes, in the order of their yield. A budget below the floor gets the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    AtPromise,
    Newest,
    Extremes,
    OneLostAtPromise,
    ByKind,
    Torn,
    OneLost,
    TornWithOthers,
    OneKept,
}

/// The crashes that must be tried before a pass, the likeliest to fail first.
#[derive(Clone, Debug, Default)]
pub struct Floor {
    pub(super) crashes: Vec<(Point, SimpleLoss)>,
}

/// What earlier floors have covered. Recoveries from different states mostly repeat one another,
/// so each one's floor has only what is new.
#[derive(Debug, Default)]
pub struct Covered(FxHashSet<Signature>);

/// The distinct states that a floor's crashes leave.
#[derive(Clone, Debug, Default)]
pub struct FloorStates {
    /// The states, in the order of the floor.
    pub keys: Vec<StateKey>,
    /// How many crashes were not built, because the caller asked to stop.
    pub unlisted: u64,
}

impl Floor {
    /// The floor of a run, less the kinds of crash that are `covered` already. It adds its own.
    pub fn new(durability: &Durability<'_>, focus: &Focus, covered: &mut Covered) -> Self {
        let timeline = durability.timeline();
        let mut plan = Planner { timeline, covered, crashes: Vec::new() };
        for (kind, points) in Self::points(durability, focus) {
            if !plan.covered.0.insert(kind) {
                continue;
            }
            for (nth, point) in points.into_iter().enumerate() {
                let pending = focus.pending(durability, point);
                let is_peak = is_promise(timeline, point)
                    || matches!(
                        timeline.change(OpId(point.0)),
                        Change::Sync { .. } | Change::SyncAll
                    )
                    || !focus.has_point(OpId(point.0).after());
                plan.whole_point(point, &pending);
                plan.single_changes(point, &pending, is_peak, nth);
            }
        }
        plan.crashes.sort_by_key(|(priority, ..)| *priority);
        Self { crashes: plan.crashes.into_iter().map(|(_, point, loss)| (point, loss)).collect() }
    }

    /// The floor of a run with an injected fault: nothing, everything and all data lost, at the
    /// first acknowledgement after the fault and at the end.
    pub fn after_fault(timeline: &Timeline, focus: &Focus) -> Self {
        let after_fault = timeline.fault().map_or(0, |fault| fault.after().0)..timeline.end().0;
        let first_promise = after_fault
            .map(Point)
            .find(|&point| is_promise(timeline, point) && focus.has_point(point));
        let points = [timeline.end()].into_iter().chain(first_promise);
        let losses = [SimpleLoss::Nothing, SimpleLoss::Everything, SimpleLoss::Data];
        Self { crashes: points.flat_map(|point| losses.map(|loss| (point, loss))).collect() }
    }

    /// The crash points that stand for each kind in `focus`.
    pub fn crash_points(durability: &Durability<'_>, focus: &Focus) -> Vec<Point> {
        Self::points(durability, focus).into_iter().flat_map(|(_, points)| points).collect()
    }

    fn points(durability: &Durability<'_>, focus: &Focus) -> Vec<(Signature, Vec<Point>)> {
        let kinds = point_kinds(durability);
        let points = focus.points(durability.timeline());
        let groups = classify(points.map(|point| (kinds[point.index()], point)));
        let first_and_last = |group: &Vec<Point>| {
            (kinds[group[0].index()], group.iter().copied().take(REPRESENTATIVES).collect())
        };
        spread(groups.len()).map(|index| first_and_last(&groups[index])).collect()
    }

    /// Builds the states of the floor, until `should_stop`.
    pub fn states(
        &self,
        durability: &Durability<'_>,
        focus: &Focus,
        should_stop: impl Fn() -> bool,
    ) -> FloorStates {
        let (mut states, mut seen) = (FloorStates::default(), FxHashSet::default());
        for (index, &(point, loss)) in self.crashes.iter().enumerate() {
            if should_stop() {
                states.unlisted = (self.crashes.len() - index) as u64;
                break;
            }
            let losses = loss.losses(durability, point, &focus.pending(durability, point));
            let key = durability.state(&durability.crash(point, &losses)).key();
            if seen.insert(key) {
                states.keys.push(key);
            }
        }
        states
    }
}

struct Planner<'a> {
    timeline: &'a Timeline,
    covered: &'a mut Covered,
    crashes: Vec<(Priority, Point, SimpleLoss)>,
}

impl Planner<'_> {
    /// Adds the crashes that treat all of `pending` alike, and those about the newest change.
    fn whole_point(&mut self, point: Point, pending: &[Loss]) {
        let (extremes, by_kind) = match is_promise(self.timeline, point) {
            true => (Priority::AtPromise, Priority::AtPromise),
            false => (Priority::Extremes, Priority::ByKind),
        };
        let mut add = |priority: Priority, loss: SimpleLoss| {
            self.crashes.push((priority, point, loss));
        };
        add(extremes, SimpleLoss::Nothing);
        let Some(newest) = pending.last().map(|loss| loss.op) else { return };
        add(extremes, SimpleLoss::Everything);
        for loss in [SimpleLoss::Data, SimpleLoss::Bytes, SimpleLoss::Names] {
            add(by_kind, loss);
        }
        if Some(newest) != point.last_op() {
            return;
        }
        add(Priority::Newest, SimpleLoss::AllBut(newest));
        let file = self.timeline.data(newest).map(|data| data.inode);
        if file.is_some() {
            add(Priority::Newest, SimpleLoss::AllDataBut(newest));
        }
        let mut others: Vec<Inode> = Vec::new();
        for data in pending.iter().rev().filter_map(|loss| self.timeline.data(loss.op)) {
            if Some(data.inode) != file
                && others.len() < RECENT_FILES
                && !others.contains(&data.inode)
            {
                others.push(data.inode);
            }
        }
        for tear in [Tear::Tail, Tear::Middle, Tear::Head, Tear::End] {
            if tear.loss(self.timeline, newest).is_none() {
                continue;
            }
            add(Priority::Torn, SimpleLoss::Torn(newest, tear, OtherFiles::None));
            add(Priority::TornWithOthers, SimpleLoss::Torn(newest, tear, OtherFiles::All));
            for &other in others.iter().filter(|_| tear == Tear::Tail) {
                let loss = SimpleLoss::Torn(newest, tear, OtherFiles::One(other));
                add(Priority::TornWithOthers, loss);
            }
        }
    }

    /// Adds the crashes that single out one change of each kind in `pending`.
    fn single_changes(&mut self, point: Point, pending: &[Loss], is_peak: bool, nth: usize) {
        let timeline = self.timeline;
        let context = surroundings(timeline, point).and(Signature(nth as u64));
        let newest_first = pending.chunk_by(|a, b| a.op == b.op).rev().map(|parts| parts[0].op);
        let kinds = classify(newest_first.map(|op| (change_kind(timeline, op), op)));
        let one_lost = match is_promise(timeline, point) {
            true => Priority::OneLostAtPromise,
            false => Priority::OneLost,
        };
        let mut add = |priority: Priority, loss: SimpleLoss| {
            self.crashes.push((priority, point, loss));
        };
        let count = if is_peak { kinds.len() } else { RECENT_KINDS };
        for changes in kinds.iter().take(count) {
            if !self.covered.0.insert(context.and(change_kind(timeline, changes[0]))) {
                continue;
            }
            // The newest of the kind, and at a peak the oldest too.
            for &op in changes.iter().take(if is_peak { REPRESENTATIVES } else { 1 }) {
                add(one_lost, SimpleLoss::Only(op));
                if !is_peak {
                    continue;
                }
                add(Priority::OneKept, SimpleLoss::AllBut(op));
                if Tear::Tail.loss(timeline, op).is_some() {
                    add(Priority::Torn, SimpleLoss::Torn(op, Tear::Tail, OtherFiles::None));
                    let with_others = SimpleLoss::Torn(op, Tear::Tail, OtherFiles::All);
                    add(Priority::TornWithOthers, with_others);
                }
                // A record with a sound header and footer is often trusted.
                if Tear::Middle.loss(timeline, op).is_some() {
                    add(Priority::Torn, SimpleLoss::Torn(op, Tear::Middle, OtherFiles::None));
                }
            }
        }
        if is_peak && !pending.is_empty() {
            for tear in [Tear::Tail, Tear::Middle, Tear::Head] {
                add(Priority::Torn, SimpleLoss::AllTorn(tear));
            }
        }
    }
}
