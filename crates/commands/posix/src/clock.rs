//! The clock that the kernel stamps files with.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// A filesystem's clock that is within this of the machine's is taken to be right.
pub(crate) const CLOCK_SLACK_NS: i128 = 5_000_000_000;
/// The clock may be set back, so it is not waited for any longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub(crate) fn nanoseconds(seconds: i64, rest: u64) -> i128 {
    i128::from(seconds) * 1_000_000_000 + i128::from(rest)
}

pub(crate) fn clock_ns() -> i128 {
    let Timespec { tv_sec, tv_nsec } = clock_gettime(ClockId::RealtimeCoarse);
    nanoseconds(tv_sec, tv_nsec.cast_unsigned())
}

pub(crate) fn wait_until_after(time: i128) {
    let started = Instant::now();
    while clock_ns() <= time && started.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_nanos(
            (time - clock_ns()).clamp(100_000, 10_000_000) as u64
        ));
    }
}
