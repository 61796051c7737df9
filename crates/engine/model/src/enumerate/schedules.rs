//! Compares the schedules of one workload, and gives each later schedule its coverage floor.
//!
//! A later schedule makes mostly the same calls as the first, whose floor has already torn and lost
//! each kind of change. What is new is the order. So its floor has only:
//!
//! - Everything lost, after some of its acknowledgements and at its end.
//! - A few simple losses at the first point with each new *order*: a pair of call sites that are
//!   adjacent, or of which one acts while the other has a change pending.
//! - The first change of each new kind, torn, and the state just after it if it is a store. Other
//!   timing can take the program down other paths.

use rustc_hash::{FxHashMap, FxHashSet};

use super::CoverageFloor;
use super::kinds::{change_kind, follows_ack, spread_order, store_group};
use super::simple::TearPosition::{End, Head, Middle, Tail};
use super::simple::{AlsoLost, LossRule};
use crate::durability::DurabilityPoints;
use crate::scope::CrashScope;
use crate::similarity::SimilarityHash;
use crate::timeline::Timeline;
use crate::trace::{Change, OpOrigin};
use crate::units::{CrashPoint, OpId, SECTOR_BYTES};

/// How many acknowledgements of a later schedule are in its floor.
const FLOOR_ACKS: usize = 8;

/// How a call site's operation is related to another call site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum CallSiteOrder {
    Precedes(SimilarityHash),
    WhilePending(SimilarityHash),
}

/// The orders of call sites, and the kinds of change, that the floors of earlier schedules cover.
#[derive(Debug, Default)]
pub struct CoveredOrders {
    orders: FxHashSet<(SimilarityHash, CallSiteOrder)>,
    change_kinds: FxHashSet<SimilarityHash>,
}

impl CoveredOrders {
    /// What the floor of the first schedule covers.
    pub fn new(first: &DurabilityPoints<'_>, scope: &CrashScope) -> Self {
        let mut covered = Self::default();
        covered.add_orders(first, scope);
        covered.add_changes(first.timeline(), scope);
        covered
    }

    /// Adds the kinds of change in `scope`, and returns the first change of each new kind.
    fn add_changes(&mut self, timeline: &Timeline, scope: &CrashScope) -> Vec<OpId> {
        let in_scope = timeline.ops().filter(|op| scope.has_point(op.after()));
        in_scope.filter(|&op| self.change_kinds.insert(change_kind(timeline, op))).collect()
    }

    /// Adds the orders at the points of `scope`, and returns the points that had a new order.
    fn add_orders(
        &mut self,
        durability: &DurabilityPoints<'_>,
        scope: &CrashScope,
    ) -> Vec<CrashPoint> {
        let timeline = durability.timeline();
        // For each call site, the point from which all its changes so far are durable.
        let mut pending: FxHashMap<SimilarityHash, CrashPoint> = FxHashMap::default();
        let mut points = Vec::new();
        let site_of = |op: OpId| store_group(timeline, op).unwrap_or(timeline.info(op).stack_key);
        for op in timeline.ops() {
            let (site, point) = (site_of(op), op.after());
            pending.retain(|_, durable| *durable > point);
            if scope.has_point(point) {
                let known = self.orders.len();
                self.orders.extend(
                    pending.keys().map(|&other| (site, CallSiteOrder::WhilePending(other))),
                );
                if point < timeline.end() {
                    self.orders.insert((site, CallSiteOrder::Precedes(site_of(OpId(point.0)))));
                }
                if self.orders.len() > known {
                    points.push(point);
                }
            }
            let durable = pending.entry(site).or_insert(point);
            *durable = durability.durable_from(op).max(*durable);
        }
        points
    }
}

impl CoverageFloor {
    /// Builds the floor of a later schedule, and adds its orders to `covered`.
    pub fn of_later_schedule(
        durability: &DurabilityPoints<'_>,
        scope: &CrashScope,
        covered: &mut CoveredOrders,
    ) -> Self {
        let timeline = durability.timeline();
        let acks: Vec<CrashPoint> =
            scope.points(timeline).filter(|&point| follows_ack(timeline, point)).collect();
        let chosen = spread_order(acks.len()).take(FLOOR_ACKS);
        let mut crashes: Vec<_> = chosen.map(|index| (acks[index], LossRule::Everything)).collect();
        for point in covered.add_orders(durability, scope) {
            let losses = [LossRule::Nothing, LossRule::Everything, LossRule::Data];
            crashes.extend(losses.map(|loss| (point, loss)));
            let newest = point.last_op().filter(|&op| durability.durable_from(op) > point);
            crashes.extend(newest.map(|op| (point, LossRule::AllBut(op))));
        }
        for op in covered.add_changes(timeline, scope) {
            if timeline.is_store(op) {
                crashes.push((op.after(), LossRule::Nothing));
            }
            for tear in [Tail, Middle, Head, End] {
                if tear.loss(timeline, op).is_some() {
                    crashes.push((op.after(), LossRule::Torn(op, tear, AlsoLost::None)));
                }
            }
        }
        Self { crashes }
    }
}

impl Timeline {
    /// A hash that is equal for recordings whose threads make the same calls in the same order, on
    /// the same ranges of the same files.
    ///
    /// The hash leaves out the written bytes, which often contain times. For an acknowledgement it
    /// includes only the rank among all of them, which shows whether two have changed places.
    pub fn schedule_hash(&self) -> u64 {
        let text =
            |op: OpId| &self.trace().acks[self.acked_at(op.before())..self.acked_at(op.after())];
        let mut acks: Vec<&[u8]> = self.ops().filter(|&op| self.is_ack(op)).map(text).collect();
        acks.sort_unstable();
        let mut hash = SimilarityHash::default();
        for (id, op) in self.ops().zip(&self.trace().ops) {
            let (offset, len) = match &op.change {
                // A store covers only the bytes that it changed.
                Change::Write { offset, .. } if self.is_store(id) => (offset / SECTOR_BYTES, 0),
                Change::Write { offset, data, .. } => (*offset, data.len() as u64),
                Change::Ack { .. } => (acks.partition_point(|ack| *ack < text(id)) as u64, 0),
                _ => (0, 0),
            };
            let inode = self.subject(id).map_or(0, |inode| inode.0);
            let OpOrigin { process_number, thread_number, .. } = *self.origin(id);
            let numbers = [inode, process_number, thread_number, op.began.0, op.ended.0];
            for part in numbers.map(u64::from).into_iter().chain([offset, len]) {
                hash = hash.combine(SimilarityHash(part));
            }
            hash = hash.combine(self.info(id).stack_key);
        }
        hash.0
    }
}
