//! Tracks which completed writes have not been flushed yet.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rangemap::RangeSet;

use crate::ledger::CompletedWrite;

/// The writes that are not yet known to be durable. A flush covers only the writes that completed
/// before it was sent.
#[derive(Default)]
pub(super) struct FlushTracker {
    /// Counts the losses of connection. A link belongs to the epoch in which it was opened.
    epoch: AtomicU64,
    state: Mutex<UnflushedWrites>,
}

#[derive(Default)]
struct UnflushedWrites {
    /// The unflushed writes, in order of completion.
    writes: VecDeque<CompletedWrite>,
    /// How many writes have been removed from the front of `writes`.
    removed: u64,
    /// Sectors whose last write may be lost, because it was unflushed when a connection was lost.
    maybe_lost: RangeSet<u64>,
}

impl FlushTracker {
    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// Records a write that completed on a link of `epoch`, while its stripes are still locked.
    pub(super) fn completed(&self, epoch: u64, write: CompletedWrite, is_durable: bool) {
        let mut state = self.state.lock();
        if !is_durable && epoch != self.epoch() {
            return state.maybe_lost.insert(write.sectors.numbers());
        }
        state.maybe_lost.remove(write.sectors.numbers());
        if !is_durable {
            state.writes.push_back(write);
        }
    }

    /// The current position in the sequence of writes, up to which a flush sent now will cover.
    pub(super) fn position(&self) -> u64 {
        let state = self.state.lock();
        state.removed + state.writes.len() as u64
    }

    /// The writes that no flush has covered.
    pub(super) fn pending(&self) -> Vec<CompletedWrite> {
        self.state.lock().writes.iter().copied().collect()
    }

    /// Removes and returns the writes covered by a successful flush that was sent at `position`.
    pub(super) fn flushed(&self, position: u64) -> Vec<CompletedWrite> {
        let mut state = self.state.lock();
        let covered = position.saturating_sub(state.removed);
        state.removed += covered;
        state.writes.drain(..covered as usize).collect()
    }

    /// Records the loss of a link of `epoch`. Returns false if that epoch had already ended.
    pub(super) fn disconnected(&self, epoch: u64) -> bool {
        let UnflushedWrites { writes, removed, maybe_lost } = &mut *self.state.lock();
        let is_first = epoch == self.epoch();
        if is_first {
            self.epoch.store(epoch + 1, Ordering::Release);
            *removed += writes.len() as u64;
            maybe_lost.extend(writes.drain(..).map(|write| write.sectors.numbers()));
        }
        is_first
    }

    /// Whether the last write to `sector` was unflushed when a connection was lost.
    pub(super) fn may_be_lost(&self, sector: u64) -> bool {
        self.state.lock().maybe_lost.contains(&sector)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LbaRange;

    fn write(serial: u64) -> CompletedWrite {
        CompletedWrite { serial, sectors: LbaRange::new(serial * 10, 1) }
    }

    #[test]
    fn a_flush_promises_nothing_that_completed_after_it_was_sent() {
        let tracker = FlushTracker::default();
        tracker.completed(0, write(1), false);
        let early = tracker.position();
        tracker.completed(0, write(2), false);
        let late = tracker.position();
        tracker.completed(0, write(3), false);
        assert_eq!(tracker.flushed(late), [write(1), write(2)]);
        assert_eq!(tracker.flushed(early), []);
    }

    #[test]
    fn a_flush_promises_nothing_that_was_written_on_a_lost_connection() {
        let tracker = FlushTracker::default();
        tracker.completed(0, write(1), false);
        assert!(tracker.disconnected(0) && !tracker.disconnected(0));
        tracker.completed(0, write(2), false);
        assert_eq!(tracker.flushed(tracker.position()), []);
        tracker.completed(1, write(1), false);
        assert_eq!([10, 20].map(|sector| tracker.may_be_lost(sector)), [false, true]);
    }
}
