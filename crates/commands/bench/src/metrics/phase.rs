//! Measures memory use during the phase that a benchmark's harness marks.
//!
//! The harness marks the start and the end of the phase by reading two FIFOs to end of file. Each
//! read blocks until brownout has observed that boundary. So both boundaries are always covered,
//! and no clocks of different processes need to be compared.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat};

use super::LIFETIME_RSS;
use super::cgroup::{
    self, DOMAINS, MemoryCgroup, OOM_KILLS, PEAK, PeakCounter, SWAP, TOTAL_METRICS, USAGE,
};
use super::rss::{DescendantTracker, RssTotals};
use crate::Error;
use crate::family::MemoryOptions;
use crate::records::{SampleFault, SampleFaultClass, SampleRow};
use crate::units::MetricUnit;

pub(super) const METRICS: [&str; 10] = [
    "rss_baseline_bytes",
    "rss_phase_peak_bytes",
    "rss_incremental_peak_bytes",
    "rss_final_bytes",
    "rss_swap_bytes",
    "sampling_interval_ns",
    "sampling_observations_count",
    "sampling_first_ns",
    "sampling_last_ns",
    "sampling_most_gap_ns",
];

/// A counter's value, or the reason why it is unavailable.
type CounterValue = Result<u64, String>;

/// The two FIFOs, `$BROWNOUT_BEGIN` and `$BROWNOUT_END`, that mark a harness's measured phase.
pub(crate) struct PhaseMarkers {
    pub(crate) begin: PathBuf,
    pub(crate) end: PathBuf,
}

/// Resident memory as observed during the marked phase. Times count from the start of the watch.
struct PhaseUsage {
    first: Duration,
    last: Duration,
    max_gap: Duration,
    observations: u64,
    has_ended: bool,
    baseline: u64,
    peak: u64,
    current: u64,
    cgroup: Option<CgroupPhaseUsage>,
}

/// The cgroup's counters as observed during the marked phase.
struct CgroupPhaseUsage {
    baseline: CounterValue,
    /// The cgroup's peak just before it was reset at the start of the phase.
    earlier_peak: CounterValue,
    counter: Result<PeakCounter, String>,
    peak: CounterValue,
    domains: [CounterValue; 8],
}

/// Samples the memory of a command's processes at a fixed interval.
struct MemoryWatcher<'a> {
    started: Instant,
    processes: DescendantTracker,
    cgroup: Option<&'a MemoryCgroup>,
    phase: Option<PhaseUsage>,
    /// The peak RSS of the largest process before the phase. It is saved here because resetting the
    /// peak also erases it from the kernel's `rusage`.
    earlier_peak: u64,
    swapped: u64,
    cgroup_swapped: CounterValue,
}

fn max_of(one: CounterValue, other: CounterValue) -> CounterValue {
    Ok(one?.max(other?))
}

fn difference(high: CounterValue, low: CounterValue) -> CounterValue {
    Ok(high?.saturating_sub(low?))
}

/// Opens the FIFO `marker` for writing if the harness is blocked reading it. The harness continues
/// when the returned file is dropped.
fn open_if_awaited(marker: &Path) -> io::Result<Option<File>> {
    match File::options()
        .write(true)
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
        .open(marker)
    {
        Err(cause) if cause.raw_os_error() == Some(rustix::io::Errno::NXIO.raw_os_error()) => {
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

impl PhaseMarkers {
    pub(crate) fn create(dir: &Path) -> Result<Self, Error> {
        let [begin, end] = ["begin", "end"].map(|name| dir.join(name));
        for path in [&begin, &end] {
            mknodat(CWD, path, FileType::Fifo, Mode::from(0o644), 0).map_err(Error::at(path))?;
        }
        Ok(Self { begin, end })
    }

    /// Runs `work` while sampling the memory of all descendants of the process `reaper_pid`.
    pub(crate) fn watch<'a, T>(
        &self,
        memory: &'a MemoryOptions,
        reaper_pid: u32,
        cgroup: Option<&'a MemoryCgroup>,
        work: impl FnOnce() -> T,
    ) -> Result<(T, MemoryReport<'a>), Error> {
        let read = |counter| cgroup.map_or(Err(String::new()), |cgroup| cgroup.read(counter));
        let (swap_before, kills_before, is_over) =
            (read(SWAP), read(OOM_KILLS), AtomicBool::new(false));
        let (started, processes) = (Instant::now(), DescendantTracker::of(reaper_pid));
        let mut watcher = MemoryWatcher {
            started,
            processes,
            cgroup,
            phase: None,
            earlier_peak: 0,
            swapped: 0,
            cgroup_swapped: swap_before.clone(),
        };
        let (result, watched) = thread::scope(|scope| {
            let sampling_thread = scope.spawn(|| -> io::Result<()> {
                let mut failure = None;
                while !is_over.load(Ordering::Acquire) {
                    // Keep polling after an error, or the harness would block on a FIFO forever.
                    failure = failure.or(watcher.observe(self).err());
                    thread::park_timeout(memory.interval.0);
                }
                failure.map_or(Ok(()), Err)
            });
            let result = work();
            is_over.store(true, Ordering::Release);
            sampling_thread.thread().unpark();
            (
                result,
                sampling_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            )
        });
        watched.map_err(Error::at("/proc".as_ref()))?;
        let cgroup_swapped =
            difference(max_of(watcher.cgroup_swapped.clone(), read(SWAP)), swap_before);
        let (oom_kills, lifetime_peak) = (difference(read(OOM_KILLS), kills_before), read(PEAK));
        Ok((
            result,
            MemoryReport {
                memory,
                watcher: MemoryWatcher { cgroup_swapped, ..watcher },
                oom_kills,
                lifetime_peak,
            },
        ))
    }
}

impl MemoryWatcher<'_> {
    fn observe(&mut self, markers: &PhaseMarkers) -> io::Result<()> {
        let (at_begin, at_end) = (open_if_awaited(&markers.begin)?, open_if_awaited(&markers.end)?);
        let begins = at_begin.is_some() && self.phase.is_none();
        if begins {
            self.earlier_peak = self.processes.read()?.largest;
            self.processes.reset_peaks()?;
        }
        let (RssTotals { current, peak, swapped, .. }, time) =
            (self.processes.read()?, self.started.elapsed());
        self.swapped = self.swapped.max(swapped);
        if begins {
            let cgroup = self.cgroup.map(|cgroup| CgroupPhaseUsage {
                baseline: cgroup.read(USAGE),
                earlier_peak: cgroup.read(PEAK),
                counter: cgroup.reset_peak(),
                peak: Ok(0),
                domains: DOMAINS.map(|_| Ok(0)),
            });
            let (first, last, max_gap) = (time, time, Duration::ZERO);
            self.phase = Some(PhaseUsage {
                first,
                last,
                max_gap,
                observations: 0,
                has_ended: false,
                baseline: current,
                peak,
                current,
                cgroup,
            });
        }
        if let Some(cgroup) = self.cgroup {
            self.cgroup_swapped = max_of(self.cgroup_swapped.clone(), cgroup.read(SWAP));
        }
        let Some(phase) = self.phase.as_mut().filter(|phase| !phase.has_ended) else {
            return Ok(());
        };
        phase.max_gap = phase.max_gap.max(time - phase.last);
        (phase.last, phase.current, phase.peak, phase.has_ended) =
            (time, current, phase.peak.max(peak), at_end.is_some());
        phase.observations += 1;
        if let Some((cgroup, usage)) = self.cgroup.zip(phase.cgroup.as_mut()) {
            usage.peak = usage.counter.as_ref().map_err(String::clone).and_then(PeakCounter::read);
            for (peak, (_, counter)) in usage.domains.iter_mut().zip(DOMAINS) {
                *peak = max_of(peak.clone(), cgroup.read(counter));
            }
        }
        Ok(())
    }
}

/// Everything that a `MemoryWatcher` observed while one command ran.
pub(crate) struct MemoryReport<'a> {
    memory: &'a MemoryOptions,
    watcher: MemoryWatcher<'a>,
    oom_kills: CounterValue,
    lifetime_peak: CounterValue,
}

impl MemoryReport<'_> {
    /// Why the observations do not cover the phase well enough, if they do not.
    fn gap_in_coverage(&self, phase: &PhaseUsage) -> Option<String> {
        if !phase.has_ended {
            Some("the command read $BROWNOUT_BEGIN but not $BROWNOUT_END".to_owned())
        } else if phase.observations < 3 {
            Some(
                "memory was never sampled inside the phase. Shorten memory.interval, or lengthen the phase"
                    .to_owned(),
            )
        } else {
            let gap = MetricUnit::Time.format(phase.max_gap.as_nanos() as f64);
            (phase.max_gap > self.memory.most_gap.0)
                .then(|| format!("memory was not sampled for {gap}, which exceeds memory.most-gap"))
        }
    }

    /// Adds the memory metrics to `row`, which must already hold the command's usage. Returns a
    /// fault for an OOM kill, swapping or a gap in the observations.
    pub(crate) fn record(self, row: &mut SampleRow) -> Option<SampleFault> {
        if let Ok(peak) = row.metric(LIFETIME_RSS) {
            row.set_metric(LIFETIME_RSS, peak.max(self.watcher.earlier_peak));
        }
        let marked = self
            .watcher
            .phase
            .as_ref()
            .ok_or("the command did not read $BROWNOUT_BEGIN".to_owned());
        let gap = self.watcher.phase.as_ref().and_then(|phase| self.gap_in_coverage(phase));
        let covered = gap.clone().map_or(marked.clone(), Err);
        let of = |phase: &Result<&PhaseUsage, String>, value: &dyn Fn(&PhaseUsage) -> u64| {
            phase.clone().map(value)
        };
        let ns = |time: Duration| time.as_nanos() as u64;
        let values: [CounterValue; 10] = [
            of(&marked, &|phase| phase.baseline),
            of(&covered, &|phase| phase.peak),
            of(&covered, &|phase| phase.peak.saturating_sub(phase.baseline)),
            of(&covered, &|phase| phase.current),
            Ok(self.watcher.swapped),
            Ok(ns(self.memory.interval.0)),
            of(&marked, &|phase| phase.observations),
            of(&marked, &|phase| ns(phase.first)),
            of(&marked, &|phase| ns(phase.last)),
            of(&marked, &|phase| ns(phase.max_gap)),
        ];
        row.metrics.extend(METRICS.into_iter().map(str::to_owned).zip(values.map(Into::into)));
        if self.watcher.cgroup.is_some() {
            let inside = covered.and_then(|phase| phase.cgroup.as_ref().ok_or_else(String::new));
            let of =
                |value: &dyn Fn(&CgroupPhaseUsage) -> CounterValue| inside.clone().and_then(value);
            let earlier = marked
                .ok()
                .and_then(|phase| phase.cgroup.as_ref())
                .map_or(Ok(0), |usage| usage.earlier_peak.clone());
            let totals: [CounterValue; 6] = [
                of(&|usage| usage.baseline.clone()),
                of(&|usage| usage.peak.clone()),
                of(&|usage| difference(usage.peak.clone(), usage.baseline.clone())),
                max_of(earlier, self.lifetime_peak.clone()),
                self.watcher.cgroup_swapped.clone(),
                self.oom_kills.clone(),
            ];
            row.metrics
                .extend(TOTAL_METRICS.into_iter().map(str::to_owned).zip(totals.map(Into::into)));
            for (index, (domain, _)) in DOMAINS.into_iter().enumerate() {
                row.metrics.insert(
                    cgroup::domain_metric(domain),
                    of(&|usage| usage.domains[index].clone()).into(),
                );
            }
        }
        match (self.oom_kills, self.watcher.swapped.max(self.watcher.cgroup_swapped.unwrap_or(0))) {
            (Ok(1..), _) => Some(SampleFaultClass::Exhausted.fault(
                "the kernel killed a process in the command's cgroup for lack of memory (OOM)",
            )),
            (_, swapped @ 1..) => Some(SampleFaultClass::Exhausted.fault(format!(
                "{} of memory was swapped out",
                MetricUnit::Bytes.format(swapped as f64)
            ))),
            (Err(reason), _) if self.watcher.cgroup.is_some() => Some(
                SampleFaultClass::Unproved.fault(format!("OOM kills cannot be counted: {reason}")),
            ),
            _ => gap.map(|gap| SampleFaultClass::Unproved.fault(gap)),
        }
    }
}
