//! Chooses where to kill a program, and the coverage floor of the power loss after its restart.
//!
//! A kill is tried at the first and the last point of each [kind](super::kinds). What a restart adds
//! to a plain crash is the loss of an [inherited](crate::restart) change while the recovery's own
//! changes persist, so its floor has:
//!
//! - After each kind of operation of the recovery: each recent kind of inherited change lost alone,
//!   and all of them lost. A pair of kinds that an earlier restart had is not repeated.
//! - At the end, and just before an inherited change becomes durable: the same for every kind of
//!   inherited change, which is also torn. All inherited changes, all inherited data, and the
//!   newest inherited change are lost there in every restart.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::floor::{CoverageFloor, CoveredCrashKinds, RECENT_KINDS, REPRESENTATIVES};
use super::kinds::{change_kind, group_by_kind, neighbour_kinds, point_kinds, spread_order};
use super::simple::{AlsoLost, LossRule, TearPosition};
use crate::crash::{Loss, losses_by_op};
use crate::durability::DurabilityPoints;
use crate::scope::CrashScope;
use crate::similarity::SimilarityHash;
use crate::timeline::Timeline;
use crate::trace::{Change, SyncScope};
use crate::units::{CrashPoint, OpId};

/// The points at which to kill a program, each list starting with those that have most at risk.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct KillPoints {
    /// The first and the last point of each kind.
    pub representatives: Vec<CrashPoint>,
    /// The other points of those kinds, which take turns.
    pub repeats: Vec<CrashPoint>,
}

impl KillPoints {
    /// The points of `scope` at which a process can be killed. Omits the kinds of point in
    /// `covered`, and adds its own to them.
    pub fn new(
        durability: &DurabilityPoints<'_>,
        scope: &CrashScope,
        covered: &mut CoveredCrashKinds,
    ) -> Self {
        let timeline = durability.timeline();
        let (kinds, impossible) = (point_kinds(durability), impossible_kills(timeline));
        let points =
            scope.points(timeline).filter(|point| point.0 > 0 && !impossible[point.index()]);
        let mut groups = group_by_kind(points.map(|point| (kinds[point.index()], point)));
        groups.retain(|group| covered.0.insert(kinds[group[0].index()]));
        let mut ranked = Vec::new();
        for index in spread_order(groups.len()) {
            for (rank, &point) in groups[index].iter().enumerate() {
                ranked.push((rank, !durability.is_peak(point), point));
            }
        }
        ranked.sort_by_key(|&(rank, is_not_peak, _)| (rank, is_not_peak));
        let mut chosen = Self::default();
        for (rank, _, point) in ranked {
            if rank < REPRESENTATIVES {
                chosen.representatives.push(point);
            } else {
                chosen.repeats.push(point);
            }
        }
        chosen
    }

    /// The points at which a run with an injected fault is restarted: where it ends, and right
    /// after its first failed sync, before the program can handle the error.
    pub fn after_fault(durability: &DurabilityPoints<'_>, scope: &CrashScope) -> Vec<CrashPoint> {
        let timeline = durability.timeline();
        let mut points = vec![timeline.end()];
        if let Some(first) = timeline.failed_syncs().next() {
            // One call can fail the sync of several files.
            let mut point = first.after();
            while point < timeline.end()
                && matches!(timeline.change(OpId(point.0)), Change::FailedSync { .. })
            {
                point.0 += 1;
            }
            points.push(point);
        }
        points.dedup();
        points.retain(|&point| !scope.pending(durability, point).is_empty());
        points
    }
}

/// For each crash point, whether only a power cut can leave the state there.
///
/// - A killed process still completes a synchronous change, such as a write with `O_SYNC`.
/// - Stores that were found by comparing a mapping are listed by offset, not in the program's order.
fn impossible_kills(timeline: &Timeline) -> Vec<bool> {
    let mut is_impossible = vec![false; timeline.end().index() + 1];
    let is_compared_store =
        |op: OpId| timeline.origin(op).call == "store" && !timeline.is_store(op);
    for op in timeline.ops() {
        if is_compared_store(op) && op.before().last_op().is_some_and(is_compared_store) {
            is_impossible[op.index()] = true;
        }
        let Change::Sync { inode, scope } = timeline.change(op) else { continue };
        let call = &timeline.origin(op).call;
        let first = match scope {
            SyncScope::InodeFlag | SyncScope::AlreadyDurable => Some(op.before()),
            SyncScope::Range(span) if call != "msync" => {
                let is_its_write = |write: &&OpId| {
                    let written = timeline.data(**write).and_then(|data| data.written);
                    (call == "O_SYNC" || timeline.origin(**write).call == *call)
                        && written.is_some_and(|written| written.overlap(*span).is_some())
                };
                let writes = timeline.data_ops_before(*inode, op.before());
                writes.iter().rfind(is_its_write).map(|write| write.after())
            }
            SyncScope::Range(_) | SyncScope::Full | SyncScope::Data | SyncScope::Filesystem => None,
        };
        if let Some(first) = first {
            is_impossible[first.index()..=op.index()].fill(true);
        }
    }
    is_impossible
}

impl DurabilityPoints<'_> {
    /// A hash of what a recovery inherits from a kill at `point`. Two kills that leave the same
    /// files are equivalent only if this is equal too.
    pub fn inherited_hash(&self, point: CrashPoint) -> u64 {
        let failed = self.timeline().failed_syncs().filter(|op| op.after() <= point);
        FxBuildHasher.hash_one((self.pending(point), failed.collect::<Vec<OpId>>()))
    }
}

impl CoverageFloor {
    /// Builds the floor of the recovery that follows the operation `restart`. Omits the pairs of
    /// kinds in `covered`, and adds its own to them.
    pub fn after_restart(
        durability: &DurabilityPoints<'_>,
        scope: &CrashScope,
        restart: OpId,
        covered: &mut CoveredCrashKinds,
    ) -> Self {
        let timeline = durability.timeline();
        let inherited = InheritedChanges::new(durability, scope, restart);
        let expiry: FxHashSet<CrashPoint> = inherited
            .kinds
            .iter()
            .flat_map(|(_, ops)| ops)
            .map(|&op| durability.durable_from(op))
            .collect();
        let (mut at_peaks, mut elsewhere) = (Vec::new(), Vec::new());
        let mut has_changed = false;
        for op in (restart.after().0..timeline.end().0).map(OpId) {
            let point = op.after();
            // Until the recovery changes or acknowledges something, a power loss is one of the killed
            // run.
            has_changed |= timeline.changes_tree(op) || timeline.is_ack(op);
            if !has_changed || !scope.has_point(point) {
                continue;
            }
            let is_peak = point == timeline.end() || expiry.contains(&CrashPoint(point.0 + 1));
            let place = neighbour_kinds(timeline, point).combine(SimilarityHash(is_peak.into()));
            let mut rules = Vec::new();
            if covered.0.insert(place) {
                rules.extend([LossRule::Nothing, LossRule::Everything]);
            }
            let single = inherited.single_losses(point, place, is_peak, covered);
            if is_peak || !single.is_empty() {
                rules.push(LossRule::Before(restart));
            }
            if is_peak {
                rules.push(LossRule::DataBefore(restart));
                rules.extend(inherited.kinds.first().map(|(_, ops)| LossRule::Only(ops[0])));
            }
            rules.extend(single);
            let crashes = if is_peak { &mut at_peaks } else { &mut elsewhere };
            crashes.extend(rules.into_iter().map(|rule| (point, rule)));
        }
        at_peaks.append(&mut elsewhere);
        Self { crashes: at_peaks }
    }
}

/// The changes that are pending at a restart.
struct InheritedChanges<'a> {
    durability: &'a DurabilityPoints<'a>,
    /// Each kind, with its newest and its oldest change. The kind of the newest change is first.
    kinds: Vec<(SimilarityHash, Vec<OpId>)>,
}

impl<'a> InheritedChanges<'a> {
    fn new(durability: &'a DurabilityPoints<'a>, scope: &CrashScope, restart: OpId) -> Self {
        let timeline = durability.timeline();
        let mut pending: Vec<Loss> = durability.pending(restart.after());
        pending.retain(|loss| scope.may_lose(loss.op));
        let newest_first = losses_by_op(&pending).rev().map(|parts| parts[0].op);
        let mut kinds = Vec::new();
        for mut ops in group_by_kind(newest_first.map(|op| (change_kind(timeline, op), op))) {
            ops.truncate(REPRESENTATIVES);
            // A recovery treats the interrupted change differently from older ones, and its syncs
            // do nothing for dropped pages. So each of those is a kind of its own.
            let is_dropped = (timeline.data(ops[0]))
                .is_some_and(|data| timeline.has_dropped_pages(data.inode, restart));
            let traits = u64::from(kinds.is_empty()) << 1 | u64::from(is_dropped);
            kinds.push((change_kind(timeline, ops[0]).combine(SimilarityHash(traits)), ops));
        }
        Self { durability, kinds }
    }

    /// The rules that lose or tear one inherited change at `point`, for the kinds of change that
    /// `covered` does not yet pair with `place`, the kind of that point.
    fn single_losses(
        &self,
        point: CrashPoint,
        place: SimilarityHash,
        is_peak: bool,
        covered: &mut CoveredCrashKinds,
    ) -> Vec<LossRule> {
        let is_pending = |op: OpId| self.durability.durable_from(op) > point;
        let at_risk = self.kinds.iter().filter(|(_, ops)| ops.iter().copied().any(is_pending));
        let mut rules = Vec::new();
        for (kind, ops) in at_risk.take(if is_peak { usize::MAX } else { RECENT_KINDS }) {
            if !covered.0.insert(place.combine(*kind)) {
                continue;
            }
            let pending = ops.iter().copied().filter(|&op| is_pending(op));
            for op in pending.take(if is_peak { REPRESENTATIVES } else { 1 }) {
                rules.push(LossRule::Only(op));
                if is_peak && TearPosition::Tail.loss(self.durability.timeline(), op).is_some() {
                    rules.push(LossRule::Torn(op, TearPosition::Tail, AlsoLost::None));
                }
            }
        }
        rules
    }
}
