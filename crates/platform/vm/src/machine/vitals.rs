//! Tells a guest that has hung from one that is slow, and both from a host that is too busy to run it.

use std::fs;
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// If a guest has not been given its time to work by this many times that, the host is starved.
const STARVED_FACTOR: u32 = 2;

/// How long a guest may be silent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) idle: Duration,
    pub(super) busy: Duration,
}

impl Limits {
    /// KASAN makes all that a kernel does at least ten times as slow.
    pub(super) fn new(idle: Duration, has_kasan: bool) -> Self {
        Self { idle, busy: idle.saturating_mul(if has_kasan { 30 } else { 3 }) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stall {
    /// It has used neither its processor nor its disk.
    Idle,
    /// It has worked for long, and finished nothing.
    Busy,
    Starved,
}

/// What QEMU has done so far.
#[derive(Clone, Copy, Debug, Default)]
struct Sample {
    ran: Duration,
    /// For a processor.
    waited: Duration,
    is_stopped: bool,
    requests: u64,
}

impl Sample {
    /// A thread that cannot be read has ended.
    fn of(process: u32, requests: u64) -> Self {
        let mut sample = Self { requests, ..Self::default() };
        // brownout: allow(dropped-entries) QEMU's threads come and go
        for thread in fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten()
        {
            // brownout: allow(error-as-fact) QEMU's threads come and go
            let read =
                |name: &str| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
            let (schedstat, status) = (read("schedstat"), read("status"));
            let mut times =
                schedstat.split(' ').map(|ns| Duration::from_nanos(ns.parse().unwrap_or(0)));
            sample.ran += times.next().unwrap_or_default();
            sample.waited += times.next().unwrap_or_default();
            sample.is_stopped |= status.contains("State:\tT");
        }
        sample
    }
}

/// A silence of the guest's.
#[derive(Debug)]
pub(super) struct Vitals {
    looked: Instant,
    last: Option<Sample>,
    /// How long it has lasted; for how much of that the guest could run; for how long it has not wanted to.
    whole: Duration,
    given: Duration,
    idle: Duration,
}

impl Vitals {
    pub(super) fn new() -> Self {
        let (whole, given, idle) = Default::default();
        Self { looked: Instant::now(), last: None, whole, given, idle }
    }

    /// Notes that it is alive, and may work for as long as it likes.
    pub(super) fn excuse_work(&mut self) {
        (self.whole, self.given) = Default::default();
    }

    /// What has become of the QEMU `process`, whose disk has served so many `requests`, if the silence is too long.
    pub(super) fn judge(&mut self, process: u32, requests: u64, limits: Limits) -> Option<Stall> {
        // Time in which we did not run either is nobody's.
        let passed =
            Some(self.looked.elapsed()).filter(|&passed| passed >= LOOK_EVERY)?.min(4 * LOOK_EVERY);
        self.looked = Instant::now();
        self.add(Sample::of(process, requests), passed, limits)
    }

    fn add(&mut self, now: Sample, passed: Duration, limits: Limits) -> Option<Stall> {
        let last = self.last.replace(now)?;
        let (ran, waited) =
            (now.ran.saturating_sub(last.ran), now.waited.saturating_sub(last.waited));
        // A kernel that keeps no such times shows none at all.
        let is_resting = ran + waited < passed / 5 && !now.ran.is_zero();
        let is_idle = is_resting && now.requests == last.requests && !now.is_stopped;
        self.whole += passed;
        self.idle = if is_idle { self.idle + passed } else { Duration::ZERO };
        self.given += match (is_idle, now.is_stopped) {
            (true, _) => passed,
            (_, true) => Duration::ZERO,
            _ => passed.saturating_sub(waited).max(ran.min(passed)),
        };
        let stalls = [
            (self.idle, limits.idle, Stall::Idle),
            (self.given, limits.busy, Stall::Busy),
            (self.whole, limits.busy.saturating_mul(STARVED_FACTOR), Stall::Starved),
        ];
        stalls.into_iter().find(|(time, limit, _)| time >= limit).map(|(.., stall)| stall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on a guest that does this in each second, with a limit of ten, and when it came.
    fn verdict(ran_ms: u64, waited_ms: u64, requests: u64, is_stopped: bool) -> (u64, Stall) {
        let (mut vitals, ms) = (Vitals::new(), Duration::from_millis);
        let second = |nth: u64| {
            let now = Sample {
                ran: ms(ran_ms * nth),
                waited: ms(waited_ms * nth),
                requests: requests * nth,
                is_stopped,
            };
            Some((nth, vitals.add(now, ms(1000), Limits::new(ms(10_000), false))?))
        };
        (0..100).find_map(second).unwrap()
    }

    #[test]
    fn a_guest_that_works_has_longer_and_one_that_is_not_let_work_is_not_blamed() {
        assert_eq!(verdict(20, 0, 0, false), (10, Stall::Idle));
        assert_eq!(verdict(990, 0, 0, false), (30, Stall::Busy));
        assert_eq!(verdict(20, 0, 5, false), (30, Stall::Busy));
        assert_eq!(verdict(100, 900, 0, false), (60, Stall::Starved));
        assert_eq!(verdict(0, 0, 0, true), (60, Stall::Starved));
    }
}
