//! Reader-writer locks on the test range, one for each *stripe* of consecutive sectors.
//!
//! Reads of a sector may be in flight together, but a write excludes all other requests. So the
//! expected contents of a sector are always known.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::LbaRange;

/// The bit of a lock word that marks a writer. The bits below it count the readers.
const WRITER: u32 = 1 << 31;
pub(super) const LOCK_RETRY_INTERVAL: Duration = Duration::from_micros(20);

/// How a request locks its stripes. There is no lock guard, because a lock is held for as long as
/// the request is in flight, while its thread does other work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StripeLockMode {
    /// Take no lock, because the caller already excludes other requests.
    None,
    Shared,
    Exclusive,
}

/// The locks of all stripes of the test range.
pub(super) struct StripeLocks {
    first: u64,
    /// How many sectors shorter the first stripe is. This puts stripe edges at odd sectors (if the
    /// stripe size is even), so that two writes can race within one of the target's larger blocks.
    skew: u64,
    stripe_sectors: u64,
    locks: Vec<AtomicU32>,
}

fn unlock(locks: &[AtomicU32], mode: StripeLockMode) {
    for lock in locks {
        lock.fetch_sub(if mode == StripeLockMode::Exclusive { WRITER } else { 1 }, Release);
    }
}

impl StripeLocks {
    pub(super) fn new(range: LbaRange, stripe_sectors: u64) -> Self {
        let skew = u64::from(range.first.is_multiple_of(2));
        let locks =
            (0..(range.count + skew).div_ceil(stripe_sectors)).map(|_| AtomicU32::new(0)).collect();
        Self { first: range.first, skew, stripe_sectors, locks }
    }

    fn locks_for(&self, sectors: LbaRange, mode: StripeLockMode) -> &[AtomicU32] {
        if mode == StripeLockMode::None || sectors.count == 0 {
            return &[];
        }
        let index =
            |sector: u64| ((sector - self.first + self.skew) / self.stripe_sectors) as usize;
        &self.locks[index(sectors.first)..=index(sectors.end() - 1)]
    }

    /// Takes the locks of all of `sectors` without waiting, or takes none and returns false.
    pub(super) fn try_lock(&self, sectors: LbaRange, mode: StripeLockMode) -> bool {
        let take = |state: u32| match mode {
            StripeLockMode::Exclusive => (state == 0).then_some(WRITER),
            _ => (state < WRITER).then_some(state + 1),
        };
        let locks = self.locks_for(sectors, mode);
        for (taken, lock) in locks.iter().enumerate() {
            if lock.fetch_update(Acquire, Relaxed, take).is_err() {
                unlock(&locks[..taken], mode);
                return false;
            }
        }
        true
    }

    /// Waits for an exclusive lock on `sectors`. To avoid deadlock, only one thread may call this,
    /// and it must have no request in flight.
    pub(super) fn lock_exclusive(&self, sectors: LbaRange) {
        for lock in self.locks_for(sectors, StripeLockMode::Exclusive) {
            while lock.fetch_or(WRITER, Acquire) >= WRITER {
                std::thread::sleep(LOCK_RETRY_INTERVAL);
            }
            while lock.load(Acquire) != WRITER {
                std::thread::sleep(LOCK_RETRY_INTERVAL);
            }
        }
    }

    pub(super) fn unlock(&self, sectors: LbaRange, mode: StripeLockMode) {
        unlock(self.locks_for(sectors, mode), mode);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_share_a_stripe_and_a_refused_writer_holds_no_lock() {
        use StripeLockMode::{Exclusive, Shared};
        let (all, end) = (LbaRange::new(5, 30), LbaRange::one(34));
        let stripes = StripeLocks::new(all, 10);
        assert!(stripes.try_lock(end, Shared) && stripes.try_lock(end, Shared));
        assert!(!stripes.try_lock(all, Exclusive));
        assert!(stripes.try_lock(LbaRange::new(5, 20), Exclusive));
        assert!(!stripes.try_lock(LbaRange::one(24), Shared));
    }
}
