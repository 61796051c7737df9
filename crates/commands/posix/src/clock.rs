//! Reads and waits for the coarse clock that the kernel uses for file timestamps.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// One second, in nanoseconds.
pub(crate) const SECOND: i128 = 1_000_000_000;
/// The largest difference from this machine's clock at which a filesystem's clock counts as
/// correct.
pub(crate) const MAX_CLOCK_SKEW_NS: i128 = 5 * SECOND;
/// Limits a wait for the clock, because the clock may be set back.
const MAX_WAIT: Duration = Duration::from_secs(5);

pub(crate) fn nanoseconds(seconds: i64, nanos: u64) -> i128 {
    i128::from(seconds) * SECOND + i128::from(nanos)
}

pub(crate) fn clock_ns() -> i128 {
    let Timespec { tv_sec, tv_nsec } = clock_gettime(ClockId::RealtimeCoarse);
    nanoseconds(tv_sec, tv_nsec.cast_unsigned())
}

pub(crate) fn wait_until_after(time: i128) {
    let started = Instant::now();
    while clock_ns() <= time && started.elapsed() < MAX_WAIT {
        let nanos = (time - clock_ns()).clamp(100_000, 10_000_000);
        std::thread::sleep(Duration::from_nanos(nanos as u64));
    }
}
