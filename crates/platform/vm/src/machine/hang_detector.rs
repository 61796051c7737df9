//! Distinguishes a hung guest from a slow guest, and from a host that is too busy to run it.

use std::time::{Duration, Instant};

use procfs::process::Process;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// The host counts as overloaded if a guest has not received its `busy` limit of run time within
/// this multiple of that limit.
const OVERLOAD_FACTOR: u32 = 2;

/// How long a guest may be silent while idle, and while busy, before it counts as hung.
#[derive(Clone, Copy, Debug)]
pub(super) struct HangLimits {
    pub(super) idle: Duration,
    pub(super) busy: Duration,
}

impl HangLimits {
    /// Derives the busy limit from `idle`. KASAN makes a kernel at least ten times slower.
    pub(super) fn new(idle: Duration, has_kasan: bool) -> Self {
        Self { idle, busy: idle.saturating_mul(if has_kasan { 30 } else { 3 }) }
    }
}

/// Why a guest has been silent for too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HangKind {
    /// The guest has used neither its CPU nor its disk.
    Idle,
    /// The guest has been running for a long time without making progress.
    Busy,
    HostOverloaded,
}

/// QEMU's cumulative scheduler times and disk requests at one moment.
#[derive(Clone, Copy, Debug, Default)]
struct QemuSample {
    cpu_time: Duration,
    /// The time that QEMU's threads have spent runnable, waiting for a CPU.
    run_queue_time: Duration,
    is_stopped: bool,
    requests: u64,
}

impl QemuSample {
    /// Sums the scheduler statistics of QEMU's threads. A thread that cannot be read has exited.
    fn read(pid: u32, requests: u64) -> Self {
        let mut sample = Self { requests, ..Self::default() };
        let threads = Process::new(pid.cast_signed()).and_then(|process| process.tasks());

        for thread in threads.into_iter().flatten().flatten() {
            if let Ok(times) = thread.schedstat() {
                sample.cpu_time += Duration::from_nanos(times.sum_exec_runtime);
                sample.run_queue_time += Duration::from_nanos(times.run_delay);
            }
            sample.is_stopped |= thread.stat().is_ok_and(|stat| stat.state == 'T');
        }
        sample
    }
}

/// Samples QEMU's activity while a guest is silent, to decide whether the guest has hung.
#[derive(Debug, Default)]
pub(super) struct HangDetector {
    sampled_at: Option<Instant>,
    last: Option<QemuSample>,
    /// How long the guest has been silent.
    silent_time: Duration,
    /// The part of the silence in which the host let the guest run.
    available_time: Duration,
    /// How long the guest has been continuously idle.
    idle_time: Duration,
}

impl HangDetector {
    /// Restarts the busy timeout, because the guest is making progress. The idle timeout continues.
    pub(super) fn note_progress(&mut self) {
        self.silent_time = Duration::ZERO;
        self.available_time = Duration::ZERO;
    }

    /// Samples the QEMU process `pid`, whose disk has served `requests` requests. Returns the kind
    /// of hang once a limit is exceeded.
    pub(super) fn poll(&mut self, pid: u32, requests: u64, limits: HangLimits) -> Option<HangKind> {
        let elapsed = self.sampled_at.get_or_insert_with(Instant::now).elapsed();
        if elapsed < SAMPLE_INTERVAL {
            return None;
        }
        self.sampled_at = Some(Instant::now());
        // Cap the interval, so that time in which brownout itself was stopped does not count.
        let elapsed = elapsed.min(4 * SAMPLE_INTERVAL);
        self.add_sample(QemuSample::read(pid, requests), elapsed, limits)
    }

    fn add_sample(
        &mut self,
        now: QemuSample,
        elapsed: Duration,
        limits: HangLimits,
    ) -> Option<HangKind> {
        let last = self.last.replace(now)?;
        let ran = now.cpu_time.saturating_sub(last.cpu_time);
        let waited = now.run_queue_time.saturating_sub(last.run_queue_time);
        // A host kernel without schedstats always reports zero, which must not look like idleness.
        let is_resting = ran + waited < elapsed / 5 && !now.cpu_time.is_zero();
        let is_idle = is_resting && now.requests == last.requests && !now.is_stopped;
        self.silent_time += elapsed;
        self.idle_time = if is_idle { self.idle_time + elapsed } else { Duration::ZERO };
        self.available_time += match (is_idle, now.is_stopped) {
            (true, _) => elapsed,
            (_, true) => Duration::ZERO,
            _ => elapsed.saturating_sub(waited).max(ran.min(elapsed)),
        };
        if self.idle_time >= limits.idle {
            Some(HangKind::Idle)
        } else if self.available_time >= limits.busy {
            Some(HangKind::Busy)
        } else if self.silent_time >= limits.busy.saturating_mul(OVERLOAD_FACTOR) {
            Some(HangKind::HostOverloaded)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a guest with this activity each second and a 10-second limit. Returns the second
    /// at which a hang is detected, and its kind.
    fn first_hang(ran_ms: u64, waited_ms: u64, requests: u64, is_stopped: bool) -> (u64, HangKind) {
        let (mut detector, ms) = (HangDetector::default(), Duration::from_millis);
        let second = |nth: u64| {
            let now = QemuSample {
                cpu_time: ms(ran_ms * nth),
                run_queue_time: ms(waited_ms * nth),
                requests: requests * nth,
                is_stopped,
            };
            Some((nth, detector.add_sample(now, ms(1000), HangLimits::new(ms(10_000), false))?))
        };
        (0..100).find_map(second).unwrap()
    }

    #[test]
    fn a_busy_guest_gets_longer_and_an_overloaded_host_is_not_a_hang() {
        assert_eq!(first_hang(20, 0, 0, false), (10, HangKind::Idle));
        assert_eq!(first_hang(990, 0, 0, false), (30, HangKind::Busy));
        assert_eq!(first_hang(20, 0, 5, false), (30, HangKind::Busy));
        assert_eq!(first_hang(100, 900, 0, false), (60, HangKind::HostOverloaded));
        assert_eq!(first_hang(0, 0, 0, true), (60, HangKind::HostOverloaded));
    }
}
