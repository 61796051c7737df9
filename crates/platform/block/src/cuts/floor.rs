//! Chooses the cuts that must be tried before a log may pass. The choice uses no randomness.

use std::collections::BTreeMap;

use brownout_model::Span;

use super::{Cut, Tape};

/// Of a log with more flushes than this, an evenly spaced sample is taken.
const MAX_FLUSHES: usize = 200;

impl Tape {
    /// The cuts of the coverage floor that end at entry `first` or later. `kind_of` says what kind
    /// of crash point a cut is at, such as the operation that was running.
    ///
    /// The first cut is at the end of the log, where every sync has returned. Cuts at the flushes
    /// follow, each of which loses all writes in flight. Last come, for each kind of crash point,
    /// a cut that loses only some writes and two cuts that tear one, if the log allows them. The
    /// other writes in flight arrive in one of those two, and are lost in the other.
    pub fn floor_cuts<K: Ord>(&self, first: usize, kind_of: impl Fn(&Cut) -> K) -> Vec<Cut> {
        let mut flushes = self.flush_cuts(first);
        flushes.rotate_right(1);
        let stride = flushes.len().div_ceil(MAX_FLUSHES);
        let in_flight = |cut: &Cut| self.writes(cut.flushed, cut.end).len() - cut.kept.len();
        let (mut cuts, mut by_kind) = (Vec::new(), BTreeMap::<K, Vec<&Cut>>::new());
        for (index, cut) in flushes.iter().enumerate() {
            let same_kind = by_kind.entry(kind_of(cut)).or_default();
            if same_kind.is_empty() || index.is_multiple_of(stride) {
                cuts.push(cut.clone());
            }
            same_kind.push(cut);
        }
        for mut same_kind in by_kind.into_values() {
            same_kind.sort_by_cached_key(|cut| std::cmp::Reverse(in_flight(cut)));
            cuts.extend(same_kind.iter().find_map(|cut| self.partial_cut(cut)));
            cuts.extend(same_kind.iter().find_map(|cut| self.torn_cut(cut)));
            cuts.extend(same_kind.iter().find_map(|cut| self.torn_cut_with_losses(cut)));
        }
        cuts
    }

    /// `bare` with some of its writes in flight, and not all. If writes may be reordered the last
    /// ones arrive, as a commit record would ahead of its data. Otherwise the first ones do.
    fn partial_cut(&self, bare: &Cut) -> Option<Cut> {
        let writes = self.writes(bare.flushed, bare.end);
        (1..writes.len()).rev().find_map(|split| {
            let arrived = if self.reorders { &writes[split..] } else { &writes[..split] };
            let mut kept = [&bare.kept[..], arrived].concat();
            kept.sort_unstable();
            kept.dedup();
            let is_partial = kept.len() > bare.kept.len() && kept.len() < writes.len();
            Some(Cut { kept, ..*bare }).filter(|cut| is_partial && self.is_possible(cut))
        })
    }

    /// `bare` with all of its writes in flight, except for the first half of one that can be torn.
    fn torn_cut(&self, bare: &Cut) -> Option<Cut> {
        let writes = self.writes(bare.flushed, bare.end);
        writes.iter().enumerate().find_map(|(position, &(index, span))| {
            let mut kept = writes.clone();
            kept[position].1 = Span { start: self.tear_point(index, span)?, end: span.end };
            Some(Cut { kept, ..*bare }).filter(|cut| self.is_possible(cut))
        })
    }

    /// `bare` with the first half of a write that can be torn, and no other write that it loses.
    fn torn_cut_with_losses(&self, bare: &Cut) -> Option<Cut> {
        self.writes(bare.flushed, bare.end).into_iter().find_map(|(index, span)| {
            let mut kept = bare.kept.clone();
            kept.push((index, Span { start: span.start, end: self.tear_point(index, span)? }));
            kept.sort_unstable();
            Some(Cut { kept, ..*bare }).filter(|cut| self.is_possible(cut))
        })
    }

    /// An offset near the middle of the write `index` at which it can be torn, if there is one.
    fn tear_point(&self, index: usize, span: Span) -> Option<u64> {
        let middle = (span.start + span.len() / 2).next_multiple_of(self.unit);
        let is_inside = span.start < middle && middle < span.end;
        (self.reorders && !self.is_fua(index) && is_inside).then_some(middle)
    }
}

#[cfg(test)]
mod tests {
    use brownout_model::Content;

    use super::*;
    use crate::{Entry, WriteLog};

    fn write(block: u64, blocks: usize, byte: u8) -> Entry {
        Entry::Write { offset: block * 4096, data: vec![byte; blocks * 4096].into(), is_fua: false }
    }

    fn tape(entries: Vec<Entry>, reorders: bool) -> Tape {
        let (mut log, mut start) = (WriteLog::default(), Content::default());
        log.entries = entries;
        start.set_size(3 * 4096);
        Tape::new(start, log, 4096, reorders)
    }

    #[test]
    fn the_floor_has_each_flush_a_partial_loss_and_a_tear_with_and_without_the_other_writes() {
        let images = |reorders| -> Vec<[u8; 3]> {
            let tape = tape(vec![write(0, 2, 1), write(2, 1, 2), Entry::Flush], reorders);
            let first_bytes = |cut: &Cut| {
                [0, 1, 2].map(|block| tape.image(cut).read(Span::at(block * 4096, 1))[0])
            };
            tape.floor_cuts(0, |_| ()).iter().map(first_bytes).collect()
        };
        assert_eq!(images(true), [[1, 1, 2], [0, 0, 0], [0, 0, 2], [0, 1, 2], [1, 0, 0]]);
        assert_eq!(images(false), [[1, 1, 2], [0, 0, 0], [1, 1, 0]]);
    }

    #[test]
    fn a_long_log_is_sampled_and_a_rare_kind_of_crash_point_is_kept() {
        let tape = tape((0..1000).flat_map(|_| [write(0, 1, 1), Entry::Flush]).collect(), true);
        let cuts = tape.floor_cuts(0, |cut| cut.end == 3);
        assert!((MAX_FLUSHES / 2..=MAX_FLUSHES + 1).contains(&cuts.len()));
        assert!(cuts[0].end == 2000 && cuts.iter().any(|cut| cut.end == 3));
    }
}
