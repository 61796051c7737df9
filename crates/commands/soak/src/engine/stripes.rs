//! Locks on stripes of the range. Reads of one sector may overlap, and a write of it is alone, so what it holds is always known.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::Sectors;

/// Below it is the number of readers.
const WRITER: u32 = 1 << 31;
pub(super) const NAP: Duration = Duration::from_micros(20);

/// A lock is held while a request is in flight, and its thread does other things, so there is no guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hold {
    /// The sectors are safe for another reason.
    None,
    Shared,
    Alone,
}

pub(super) struct Stripes {
    first: u64,
    /// How many sectors the first stripe lacks. Edges are at odd sectors, so that two writes can be in
    /// flight in one of the target's larger blocks, where a read-modify-write may race.
    skew: u64,
    sectors_each: u64,
    locks: Vec<AtomicU32>,
}

fn release(locks: &[AtomicU32], hold: Hold) {
    for lock in locks {
        lock.fetch_sub(if hold == Hold::Alone { WRITER } else { 1 }, Release);
    }
}

impl Stripes {
    pub(super) fn new(range: Sectors, sectors_each: u64) -> Self {
        let skew = u64::from(range.first.is_multiple_of(2));
        let locks =
            (0..(range.count + skew).div_ceil(sectors_each)).map(|_| AtomicU32::new(0)).collect();
        Self { first: range.first, skew, sectors_each, locks }
    }

    fn over(&self, sectors: Sectors, hold: Hold) -> &[AtomicU32] {
        if hold == Hold::None || sectors.count == 0 {
            return &[];
        }
        let index = |sector: u64| ((sector - self.first + self.skew) / self.sectors_each) as usize;
        &self.locks[index(sectors.first)..=index(sectors.end() - 1)]
    }

    /// Takes all the locks or none.
    pub(super) fn try_take(&self, sectors: Sectors, hold: Hold) -> bool {
        let taken = |state: u32| {
            if hold == Hold::Alone {
                (state == 0).then_some(WRITER)
            } else {
                (state < WRITER).then_some(state + 1)
            }
        };
        let locks = self.over(sectors, hold);
        let refused =
            locks.iter().position(|lock| lock.fetch_update(Acquire, Relaxed, taken).is_err());
        refused.inspect(|&count| release(&locks[..count], hold)).is_none()
    }

    /// Waits to hold `sectors` alone. Only one thread may, and it must have nothing in flight.
    pub(super) fn take_alone(&self, sectors: Sectors) {
        for lock in self.over(sectors, Hold::Alone) {
            while lock.fetch_or(WRITER, Acquire) >= WRITER {
                std::thread::sleep(NAP);
            }
            while lock.load(Acquire) != WRITER {
                std::thread::sleep(NAP);
            }
        }
    }

    pub(super) fn release(&self, sectors: Sectors, hold: Hold) {
        release(self.over(sectors, hold), hold);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_share_and_a_refused_writer_keeps_nothing() {
        let (stripes, [all, end]) =
            (Stripes::new(Sectors::new(5, 30), 10), [Sectors::new(5, 30), Sectors::new(34, 1)]);
        assert!(stripes.try_take(end, Hold::Shared) && stripes.try_take(end, Hold::Shared));
        assert!(!stripes.try_take(all, Hold::Alone));
        assert!(stripes.try_take(Sectors::new(5, 20), Hold::Alone));
        assert!(!stripes.try_take(Sectors::new(24, 1), Hold::Shared));
    }
}
