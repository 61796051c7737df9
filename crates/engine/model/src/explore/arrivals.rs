//! Recognises most crashes that repeat a state, for far less than it costs to build one.
//!
//! A state depends on what reached the disk, and not on when the power failed. So each change that
//! arrives has a hash, and a crash has their sum: that of all before its point, less what it lost.
//! Equal sums mean equal trees. Unequal ones may still give equal trees.

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::crash::{Crash, Part};
use crate::timeline::{Atom, Timeline};
use crate::units::{Inode, OpId, Point, SECTOR_BYTES, Span};

/// Past this many it starts afresh, which only costs time.
const MOST_KEPT: usize = 1 << 20;

pub(super) struct Arrivals<'a> {
    timeline: &'a Timeline,
    /// By point, the sum if nothing is lost.
    sums: Vec<u128>,
    /// Each with how much had been acknowledged, and its epoch.
    seen: FxHashSet<(u128, usize, Point)>,
    /// For the crash in hand, each file whose size is lost and where its last sector ends.
    ends: Vec<(Inode, u64)>,
}

fn of_atom(atom: Atom, size: u64) -> u128 {
    xxh3_128_with_seed(&size.to_le_bytes(), 2 * atom.index() as u64)
}

/// Those of adjacent spans add up to that of their union.
fn of_bytes(op: OpId, span: Span) -> u128 {
    let [start, end] = [span.start, span.end]
        .map(|at| xxh3_128_with_seed(&at.to_le_bytes(), 2 * u64::from(op.0) + 1));
    end.wrapping_sub(start)
}

impl<'a> Arrivals<'a> {
    pub(super) fn new(timeline: &'a Timeline) -> Self {
        let sums = timeline.ops().scan(0_u128, |sum, op| {
            let data = timeline.data(op);
            let atoms =
                timeline.atoms(op).map(|atom| of_atom(atom, data.map_or(0, |data| data.new_size)));
            *sum = atoms
                .chain(data.and_then(|data| Some(of_bytes(op, data.written?))))
                .fold(*sum, u128::wrapping_add);
            Some(*sum)
        });
        Self {
            timeline,
            sums: [0].into_iter().chain(sums).collect(),
            seen: FxHashSet::default(),
            ends: Vec::new(),
        }
    }

    /// Whether `crash` is seen to leave what an earlier one did.
    pub(super) fn repeats(&mut self, crash: &Crash) -> bool {
        if self.seen.len() == MOST_KEPT {
            self.seen.clear();
        }
        let sum = self.sums[crash.point.index()].wrapping_sub(self.lost(crash));
        !self.seen.insert((
            sum,
            self.timeline.acked_at(crash.point),
            self.timeline.epoch_at(crash.point),
        ))
    }

    fn lost(&mut self, crash: &Crash) -> u128 {
        const MOST_ENDS: usize = 8;
        let (timeline, mut sum) = (self.timeline, 0_u128);
        let mut add = |hash: u128| sum = sum.wrapping_add(hash);
        self.ends.clear();
        for parts in crash.lost.chunk_by(|a, b| a.op == b.op) {
            let op = parts[0].op;
            let Some(data) = timeline.data(op) else {
                parts.iter().filter_map(|loss| loss.atom()).for_each(|atom| add(of_atom(atom, 0)));
                continue;
            };
            let mut end =
                self.ends.iter().find(|(inode, _)| *inode == data.inode).map(|(_, end)| *end);
            // A loss of size sorts last, and a file's first decides how long it is.
            let last = parts[parts.len() - 1];
            if let Some(size) = timeline.size_without(last) {
                let is_whole = last.part == Part::Size(data.old_size);
                let kept = if is_whole { 0 } else { of_atom(Atom::main(op), size) };
                add(of_atom(Atom::main(op), data.new_size).wrapping_sub(kept));
                if end.is_none() && self.ends.len() < MOST_ENDS && !timeline.is_shifted(data.inode)
                {
                    end = Some(size.next_multiple_of(SECTOR_BYTES));
                    self.ends.extend(end.map(|end| (data.inode, end)));
                }
            }
            // What lies past the last sector cannot show, so it counts as lost whether or not it is.
            let shown = Span::at(0, end.unwrap_or(u64::MAX));
            let runs = parts.iter().filter_map(|loss| {
                if let Part::Bytes(span) = loss.part { span.overlap(shown) } else { None }
            });
            let hidden = data
                .written
                .and_then(|written| written.overlap(Span { start: shown.end, end: u64::MAX }));
            runs.chain(hidden).for_each(|run| add(of_bytes(op, run)));
        }
        sum
    }
}
