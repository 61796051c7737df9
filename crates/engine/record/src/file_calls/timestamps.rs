//! Makes sure that a write after a sync changes the file's modification time.
//!
//! Before Linux 6.13, and on some filesystems since, that time comes from a clock that advances only
//! every few milliseconds. So a thread is held in its sync until that clock has advanced.

use std::time::{Duration, Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// Longer than a tick of the kernel's coarse clock, which is at most 10 ms.
const MAX_TICK: Duration = Duration::from_millis(12);
const POLL_INTERVAL: Duration = Duration::from_micros(250);
/// The syncs of single files are held for at most this long, plus one part in
/// [`RUN_TIME_PER_WAIT`] of the session's time.
const FIRST_ALLOWANCE: Duration = Duration::from_millis(20);
const RUN_TIME_PER_WAIT: u32 = 50;

/// Waits until a write would give its file a modification time after `time`.
pub(super) fn wait_past(time: SystemTime) {
    let started = Instant::now();
    loop {
        let now = Duration::try_from(clock_gettime(ClockId::RealtimeCoarse)).unwrap_or_default();
        match time.duration_since(SystemTime::UNIX_EPOCH + now) {
            Ok(ahead) if ahead < MAX_TICK && started.elapsed() < MAX_TICK => {
                std::thread::sleep(POLL_INTERVAL)
            }
            _ => return,
        }
    }
}

/// Limits the time for which syncs of single files are held.
pub(super) struct TickBudget {
    started: Instant,
    spent: Duration,
}

impl TickBudget {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), spent: Duration::ZERO }
    }

    /// Like [`wait_past`], unless the budget is used up.
    pub(super) fn wait_past(&mut self, time: SystemTime) {
        if self.spent < FIRST_ALLOWANCE + self.started.elapsed() / RUN_TIME_PER_WAIT {
            let began = Instant::now();
            wait_past(time);
            self.spent += began.elapsed();
        }
    }
}
