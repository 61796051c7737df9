//! Groups crash points, and changes, that are repeats of one another.
//!
//! Two changes are of one kind if the same call site made them, to paths of the same shape, and
//! they treat the file alike. Two crash points are of one kind if the operations on either side of
//! them are, and the same kinds of change are at risk.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::durability::Durability;
use crate::signature::Signature;
use crate::timeline::Timeline;
use crate::units::{OpId, Point};
use crate::{Inode, Span};

/// The kind of the change `op`.
///
/// One call site often both appends and overwrites, or writes both a small header and large blocks.
/// It may alternate between two slots, and now and then rewrite the slot that it has just written.
/// Those fail in different ways, so they are different kinds.
pub(super) fn change_kind(timeline: &Timeline, op: OpId) -> Signature {
    let site = timeline.step(op).site;
    let Some((data, written)) = timeline.data(op).and_then(|data| Some((data, data.written?)))
    else {
        return site;
    };
    let overwrites = !data.before.is_empty();
    let traits = [
        overwrites,
        overwrites && written.start == 0,
        written.sectors().count > 1,
        overwrites && previous_write(timeline, data.inode, op) == Some(written),
    ];
    site.and(Signature(traits.into_iter().fold(0, |bits, has| bits << 1 | u64::from(has))))
}

/// The bytes that the last change to `inode` before `op` wrote.
fn previous_write(timeline: &Timeline, inode: Inode, op: OpId) -> Option<Span> {
    let changes = timeline.data_ops(inode);
    let previous = changes[..changes.partition_point(|&other| other < op)].last()?;
    timeline.data(*previous)?.written
}

/// The kinds of the operations on either side of `point`.
pub(super) fn surroundings(timeline: &Timeline, point: Point) -> Signature {
    let kind = |op: Option<OpId>| {
        op.filter(|op| op.before() < timeline.end())
            .map_or(Signature(0), |op| change_kind(timeline, op))
    };
    kind(point.last_op()).and(kind(Some(OpId(point.0))))
}

/// The kind of each crash point, from the first to the last.
pub(crate) fn point_kinds(durability: &Durability<'_>) -> Vec<Signature> {
    let timeline = durability.timeline();
    let mut expiring: FxHashMap<Point, Vec<Signature>> = FxHashMap::default();
    let mut at_risk: FxHashMap<Signature, u32> = FxHashMap::default();
    // The XOR of the sites that have a change at risk.
    let mut mix = 0;
    let kinds = (0..=timeline.end().0).map(Point).map(|point| {
        if let Some(op) = point.last_op().filter(|&op| durability.durable_from(op) > point) {
            let site = timeline.step(op).site;
            let count = at_risk.entry(site).or_default();
            mix ^= if *count == 0 { site.0 } else { 0 };
            *count += 1;
            expiring.entry(durability.durable_from(op)).or_default().push(site);
        }
        for site in expiring.remove(&point).unwrap_or_default() {
            let count = at_risk.entry(site).or_default();
            *count -= 1;
            mix ^= if *count == 0 { site.0 } else { 0 };
        }
        surroundings(timeline, point).and(Signature(mix))
    });
    kinds.collect()
}

/// Whether the program has just made a promise at `point`: an acknowledgement, or its exit.
pub(super) fn is_promise(timeline: &Timeline, point: Point) -> bool {
    point == timeline.end() || point.last_op().is_some_and(|op| timeline.is_ack(op))
}

/// Groups `items` by signature, in order of first appearance. Each group is [`spread`].
pub(super) fn classify<T: Copy>(items: impl Iterator<Item = (Signature, T)>) -> Vec<Vec<T>> {
    let mut numbers: BTreeMap<Signature, usize> = BTreeMap::new();
    let mut groups: Vec<Vec<T>> = Vec::new();
    for (signature, item) in items {
        let number = *numbers.entry(signature).or_insert(groups.len());
        groups.resize_with(groups.len().max(number + 1), Vec::new);
        groups[number].push(item);
    }
    groups.iter().map(|group| spread(group.len()).map(|index| group[index]).collect()).collect()
}

/// The numbers below `count`: the first, the last, then ever more finely between, so that any
/// prefix of them is spread evenly.
pub fn spread(count: usize) -> impl Iterator<Item = usize> {
    let last = count.saturating_sub(1);
    let bits = last.next_power_of_two().trailing_zeros();
    let between = (1..1_usize << bits).map(move |n| n.reverse_bits() >> (usize::BITS - bits));
    [0, last].into_iter().take(count).chain(between.filter(move |&index| index < last))
}
