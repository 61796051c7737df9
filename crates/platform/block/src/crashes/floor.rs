//! Selects the coverage floor of a block trace: the crashes that must be checked before a run can
//! pass. The selection is deterministic.

use std::collections::BTreeMap;

use brownout_model::ByteSpan;

use super::{BlockCrash, BlockTrace};

/// If a log has more flushes than this, only an evenly spaced sample of them is in the floor.
const MAX_FLUSHES: usize = 200;

impl BlockTrace {
    /// Returns the coverage floor's crashes that end at entry `first` or later. `kind_of`
    /// classifies a crash, for example by the operation that was running.
    ///
    /// The first crash is at the end of the log, where every sync has returned. Next come the
    /// crashes at each flush, which lose every write in flight. Last, for each kind and where the
    /// log allows, come one crash that loses only some writes and two that tear a write: one in
    /// which the other writes in flight persist, and one in which they are lost.
    pub fn floor_crashes<K: Ord>(
        &self,
        first: usize,
        kind_of: impl Fn(&BlockCrash) -> K,
    ) -> Vec<BlockCrash> {
        let mut flushes = self.flush_crashes(first);
        flushes.rotate_right(1);
        let stride = flushes.len().div_ceil(MAX_FLUSHES);
        let in_flight = |crash: &BlockCrash| self.unflushed(crash).len() - crash.persisted.len();
        let (mut crashes, mut by_kind) = (Vec::new(), BTreeMap::<K, Vec<&BlockCrash>>::new());
        for (index, crash) in flushes.iter().enumerate() {
            let same_kind = by_kind.entry(kind_of(crash)).or_default();
            if same_kind.is_empty() || index.is_multiple_of(stride) {
                crashes.push(crash.clone());
            }
            same_kind.push(crash);
        }
        for mut same_kind in by_kind.into_values() {
            same_kind.sort_by_cached_key(|crash| std::cmp::Reverse(in_flight(crash)));
            crashes.extend(same_kind.iter().find_map(|crash| self.partial_crash(crash)));
            crashes.extend(same_kind.iter().find_map(|crash| self.torn_crash(crash)));
            crashes.extend(same_kind.iter().find_map(|crash| self.torn_crash_with_losses(crash)));
        }
        crashes
    }

    /// Returns the `minimal` crash plus some, but not all, of its writes in flight. With reordering
    /// the last writes persist, like a commit record ahead of its data. Otherwise the first do.
    fn partial_crash(&self, minimal: &BlockCrash) -> Option<BlockCrash> {
        let writes = self.unflushed(minimal);
        (1..writes.len()).rev().find_map(|split| {
            let arrived = if self.may_reorder { &writes[split..] } else { &writes[..split] };
            let mut persisted = [&minimal.persisted[..], arrived].concat();
            persisted.sort_unstable();
            persisted.dedup();
            let is_partial =
                persisted.len() > minimal.persisted.len() && persisted.len() < writes.len();
            Some(BlockCrash { persisted, ..*minimal })
                .filter(|crash| is_partial && self.is_possible(crash))
        })
    }

    /// Returns the crash in which every write in flight persists, except the first half of one
    /// write.
    fn torn_crash(&self, minimal: &BlockCrash) -> Option<BlockCrash> {
        let writes = self.unflushed(minimal);
        writes.iter().enumerate().find_map(|(position, &(index, span))| {
            let mut persisted = writes.clone();
            persisted[position].1.start = self.tear_point(index, span)?;
            Some(BlockCrash { persisted, ..*minimal }).filter(|crash| self.is_possible(crash))
        })
    }

    /// Returns the `minimal` crash plus the first half of one write in flight.
    fn torn_crash_with_losses(&self, minimal: &BlockCrash) -> Option<BlockCrash> {
        self.unflushed(minimal).into_iter().find_map(|(index, span)| {
            let mut persisted = minimal.persisted.clone();
            persisted.push((index, ByteSpan { end: self.tear_point(index, span)?, ..span }));
            persisted.sort_unstable();
            Some(BlockCrash { persisted, ..*minimal }).filter(|crash| self.is_possible(crash))
        })
    }

    /// Returns an offset near the middle of write `index` at which the write can be torn, if any.
    fn tear_point(&self, index: usize, span: ByteSpan) -> Option<u64> {
        let middle = (span.start + span.len() / 2).next_multiple_of(self.atomic_unit);
        let is_inside = span.start < middle && middle < span.end;
        (self.may_reorder && !self.is_fua(index) && is_inside).then_some(middle)
    }
}

#[cfg(test)]
mod tests {
    use brownout_model::FileContent;

    use super::*;
    use crate::{WriteLog, WriteLogEntry};

    fn write(block: u64, blocks: usize, byte: u8) -> WriteLogEntry {
        WriteLogEntry::Write {
            offset: block * 4096,
            data: vec![byte; blocks * 4096].into(),
            is_fua: false,
        }
    }

    fn block_trace(entries: Vec<WriteLogEntry>, may_reorder: bool) -> BlockTrace {
        let (mut log, mut start) = (WriteLog::default(), FileContent::default());
        log.entries = entries;
        start.set_size(3 * 4096);
        BlockTrace::new(start, log, 4096, may_reorder)
    }

    #[test]
    fn the_floor_has_each_flush_a_partial_loss_and_a_tear_with_and_without_the_other_writes() {
        let images = |may_reorder| -> Vec<[u8; 3]> {
            let trace = block_trace(
                vec![write(0, 2, 1), write(2, 1, 2), WriteLogEntry::Flush],
                may_reorder,
            );
            let first_bytes = |crash: &BlockCrash| {
                [0, 1, 2].map(|block| trace.image(crash).read(ByteSpan::at(block * 4096, 1))[0])
            };
            trace.floor_crashes(0, |_| ()).iter().map(first_bytes).collect()
        };
        assert_eq!(images(true), [[1, 1, 2], [0, 0, 0], [0, 0, 2], [0, 1, 2], [1, 0, 0]]);
        assert_eq!(images(false), [[1, 1, 2], [0, 0, 0], [1, 1, 0]]);
    }

    #[test]
    fn a_long_log_is_sampled_and_a_rare_kind_of_crash_point_is_kept() {
        let trace = block_trace(
            (0..1000).flat_map(|_| [write(0, 1, 1), WriteLogEntry::Flush]).collect(),
            true,
        );
        let crashes = trace.floor_crashes(0, |crash| crash.end == 3);
        assert!((MAX_FLUSHES / 2..=MAX_FLUSHES + 1).contains(&crashes.len()));
        assert!(crashes[0].end == 2000 && crashes.iter().any(|crash| crash.end == 3));
    }
}
