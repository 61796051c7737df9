//! Which writes have completed and not been flushed. A flush covers only those that completed before it was sent.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use rangemap::RangeSet;

use crate::ledger::Promise;
use crate::{Sectors, locked};

#[derive(Default)]
pub(super) struct Unflushed {
    /// How many times the connections have been lost.
    epoch: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// In the order in which they completed.
    writes: VecDeque<Promise>,
    /// How many have left the front.
    gone: u64,
    /// Sectors whose last change was not flushed when a connection was lost, so that it may be lost too.
    doubted: RangeSet<u64>,
}

impl Unflushed {
    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// Notes a change that completed on a link of `epoch`. The caller still holds its stripes.
    pub(super) fn completed(&self, epoch: u64, write: Promise, is_durable: bool) {
        let mut state = locked(&self.state);
        if !is_durable && epoch != self.epoch() {
            return state.doubted.insert(write.sectors.numbers());
        }
        state.doubted.remove(write.sectors.numbers());
        state.writes.extend((!is_durable).then_some(write));
    }

    /// What a flush that is about to be sent will cover.
    pub(super) fn mark(&self) -> u64 {
        let state = locked(&self.state);
        state.gone + state.writes.len() as u64
    }

    /// The writes that no flush has covered.
    pub(super) fn pending(&self) -> Vec<Promise> {
        locked(&self.state).writes.iter().copied().collect()
    }

    /// The promises of a flush that was sent at `mark`, and has succeeded.
    pub(super) fn flushed(&self, mark: u64) -> Vec<Promise> {
        let mut state = locked(&self.state);
        let covered = mark.saturating_sub(state.gone);
        state.gone += covered;
        state.writes.drain(..covered as usize).collect()
    }

    /// Notes the loss of a link of `epoch`, and says whether that is news.
    pub(super) fn disconnected(&self, epoch: u64) -> bool {
        let State { writes, gone, doubted } = &mut *locked(&self.state);
        let is_news = epoch == self.epoch();
        if is_news {
            self.epoch.store(epoch + 1, Ordering::Release);
            *gone += writes.len() as u64;
            doubted.extend(writes.drain(..).map(|write| write.sectors.numbers()));
        }
        is_news
    }

    /// The run of doubted sectors that `sector` is in.
    pub(super) fn doubted(&self, sector: u64) -> Option<Sectors> {
        locked(&self.state)
            .doubted
            .get(&sector)
            .map(|run| Sectors::new(run.start, run.end - run.start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(serial: u64) -> Promise {
        Promise { serial, sectors: Sectors::new(serial * 10, 1) }
    }

    #[test]
    fn a_flush_promises_nothing_that_completed_after_it_was_sent() {
        let unflushed = Unflushed::default();
        unflushed.completed(0, write(1), false);
        let early = unflushed.mark();
        unflushed.completed(0, write(2), false);
        let late = unflushed.mark();
        unflushed.completed(0, write(3), false);
        assert_eq!(unflushed.flushed(late), [write(1), write(2)]);
        assert_eq!(unflushed.flushed(early), []);
    }

    #[test]
    fn nor_what_was_written_on_a_connection_that_has_been_lost() {
        let unflushed = Unflushed::default();
        unflushed.completed(0, write(1), false);
        assert!(unflushed.disconnected(0) && !unflushed.disconnected(0));
        unflushed.completed(0, write(2), false);
        assert_eq!(unflushed.flushed(unflushed.mark()), []);
        unflushed.completed(1, write(1), false);
        assert_eq!([10, 20].map(|sector| unflushed.doubted(sector).is_some()), [false, true]);
    }
}
