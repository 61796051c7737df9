//! What a crash would have been if the causes found so far had been mended.

use std::collections::{BTreeMap, HashMap};

use super::Cause;
use crate::crash::{Crash, Loss};
use crate::durability::{AddedSync, Durability};
use crate::timeline::{Effect, Timeline};
use crate::trace::Change;
use crate::units::{Inode, OpId};

pub(super) struct Mends<'a> {
    base: &'a Durability<'a>,
    syncs: Vec<AddedSync>,
    synced: Option<Durability<'a>>,
    /// Runs of operations that are imagined to be atomic: the last of each, by the first.
    atomic: BTreeMap<OpId, OpId>,
    /// The operations from here on are left out: the rejected stretch never ends.
    hopeless: Option<OpId>,
    start_rejected: bool,
}

impl<'a> Mends<'a> {
    pub(super) fn new(base: &'a Durability<'a>) -> Self {
        Self {
            base,
            syncs: Vec::new(),
            synced: None,
            atomic: BTreeMap::new(),
            hopeless: None,
            start_rejected: false,
        }
    }

    /// The trace with every proposed sync, if there is any.
    pub(super) fn with_syncs(&self) -> Option<&Durability<'a>> {
        self.synced.as_ref()
    }

    /// Mends `cause` and its repeats. Returns the syncs that this adds, the one for `cause` first.
    pub(super) fn add(&mut self, cause: Cause) -> Vec<AddedSync> {
        let timeline = self.base.timeline();
        match cause {
            Cause::NotDurable { loss, trigger } => {
                let syncs = missing_syncs(self.with_syncs().unwrap_or(self.base), loss, trigger);
                self.syncs.extend(&syncs);
                self.synced =
                    Some(Durability::with_syncs(timeline, self.base.rules(), self.syncs.clone()));
                return syncs;
            }
            Cause::NotAtomic { first, last: Some(last) } => self.make_atomic(first, last),
            Cause::NotAtomic { first, last: None } => self.hopeless = Some(first),
            Cause::Torn(op) => self.make_atomic(op, op),
            Cause::Start => self.start_rejected = true,
            Cause::Unexplained | Cause::Unshrunk => {}
        }
        Vec::new()
    }

    fn make_atomic(&mut self, first: OpId, last: OpId) {
        let timeline = self.base.timeline();
        let like =
            |op: OpId, model: OpId| timeline.step(op).pattern == timeline.step(model).pattern;
        let mut runs = vec![(first, last)];
        let mut ops = timeline.ops().peekable();
        while let Some(start) = ops.find(|&op| like(op, first)) {
            let mut end = if first == last { Some(start) } else { ops.find(|&op| like(op, last)) };
            while let Some(next) = ops.next_if(|&op| first != last && like(op, last)) {
                end = Some(next);
            }
            runs.extend(end.map(|end| (start, end)));
        }
        for (start, end) in runs {
            self.atomic.entry(start).and_modify(|known| *known = end.max(*known)).or_insert(end);
        }
    }

    /// `crash` as it would have been.
    pub(super) fn apply(&self, crash: &Crash) -> Crash {
        let timeline = self.base.timeline();
        let durability = self.with_syncs().unwrap_or(self.base);
        let mut point = self.hopeless.map_or(crash.point, |first| crash.point.min(first.before()));
        for (first, last) in &self.atomic {
            if first.after() <= point {
                point = point.max(last.after());
            }
        }
        let mut mended = durability.crash(point, &crash.lost);
        // A run that was kept may be lost again, along with an earlier loss that it depends on.
        for keep in [true, false] {
            mended = self.all_or_nothing(durability, mended, keep);
        }
        if self.start_rejected
            && durability.state(&mended).tree.digest() == timeline.trace().start.digest()
        {
            return Crash { point: timeline.end(), lost: Vec::new() };
        }
        mended
    }

    /// Makes each atomic run that `crash` loses part of arrive whole if `keep`, or else not at all.
    fn all_or_nothing(&self, durability: &Durability<'_>, crash: Crash, keep: bool) -> Crash {
        let timeline = durability.timeline();
        let Crash { mut point, lost } = crash;
        let (mut wanted, mut copied) = (Vec::new(), 0);
        for (&first, &last) in self.atomic.range(..OpId(point.0)) {
            let own = lost.partition_point(|loss| loss.op < first)
                ..lost.partition_point(|loss| loss.op <= last);
            if own.is_empty() {
                continue;
            }
            let mut all = Vec::new();
            (first.0..=last.0)
                .for_each(|op| durability.pending_of(OpId(op), crash.point, &mut all));
            let can_be_lost = all.first().is_some_and(|loss| loss.op == first);
            wanted.extend_from_slice(&lost[copied.min(own.start)..own.start]);
            copied = copied.max(own.end);
            // Keeping a run that has been acknowledged would hide that it was not durable.
            let acknowledged = timeline.acked_at(crash.point) > timeline.acked_at(last.after());
            if acknowledged || !keep || (can_be_lost && lost[own] == all) {
                wanted.append(&mut all);
                if !acknowledged && !can_be_lost {
                    point = point.min(first.before());
                }
            }
        }
        wanted.extend_from_slice(&lost[copied..]);
        durability.crash(point, &wanted)
    }
}

/// The inodes whose `fsync` makes `op` durable: the one for its main change, then the one for an
/// old name.
fn targets(timeline: &Timeline, op: OpId) -> [Option<Inode>; 2] {
    match &timeline.step(op).effect {
        Effect::Names(cells) => [0, 1].map(|index| cells.get(index).map(|cell| cell.place.dir)),
        Effect::Attrs { inode, .. } => [Some(*inode), None],
        Effect::Data(data) => [Some(data.inode), None],
        // A sync goes after one that failed, where it is shown not to help, and not before it.
        Effect::None if matches!(timeline.change(op), Change::FailedSync { .. }) => {
            [timeline.step(op).subject, None]
        }
        Effect::None | Effect::LedToBy(_) => [None, None],
    }
}

/// The sync that makes `loss` impossible once `trigger` happens, then its like elsewhere.
///
/// It goes as late as it can, after the last change to the same file or directory, so that one
/// sync covers a run of writes.
fn missing_syncs(durability: &Durability<'_>, loss: Loss, trigger: OpId) -> Vec<AddedSync> {
    let timeline = durability.timeline();
    let side = usize::from(loss.atom().is_some_and(|atom| atom.is_old_name()));
    let Some(inode) = targets(timeline, loss.op)[side] else { return Vec::new() };
    let mut between = (loss.op.0..trigger.0).rev().map(OpId);
    // What another thread does to a directory meanwhile is chance, and is no part of this cause.
    let same_flow = |op: OpId| {
        !timeline.is_dir(inode)
            || timeline.origin(op).thread_number == timeline.origin(loss.op).thread_number
    };
    let anchor = between
        .find(|&op| targets(timeline, op).contains(&Some(inode)) && same_flow(op))
        .unwrap_or(loss.op);
    let side = usize::from(targets(timeline, anchor)[0] != Some(inode));
    let pattern = |op: OpId| timeline.step(op).pattern;
    let mut syncs = Vec::new();
    // By inode, the latest operation like the anchor that has no sync yet.
    let mut waiting: HashMap<Inode, OpId> = HashMap::new();
    for op in timeline.ops() {
        if pattern(op) == pattern(trigger) {
            let at_risk =
                waiting.drain().filter(|(_, after)| durability.durable_from(*after) > op.after());
            syncs.extend(at_risk.map(|(inode, after)| AddedSync { after, inode }));
        }
        if let Some(inode) = targets(timeline, op)[side].filter(|_| pattern(op) == pattern(anchor))
        {
            waiting.insert(inode, op);
        }
    }
    let own = AddedSync { after: anchor, inode };
    syncs.retain(|sync| *sync != own);
    syncs.sort_unstable();
    syncs.insert(0, own);
    syncs
}
