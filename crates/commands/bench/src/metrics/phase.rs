//! Measures memory use during the phase that a benchmark's harness marks.
//!
//! The harness marks the start and the end of the phase by reading two FIFOs to end of file. Each
//! read blocks until brownout has observed that boundary. So both boundaries are always covered,
//! and no clocks of different processes need to be compared.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use brownout_base::{MetricUnit, join};
use brownout_sys::AtPath;
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat, open};
use rustix::io::Errno;

use super::LIFETIME_RSS;
use super::cgroup::{
    self, CounterLocation, DOMAINS, MemoryCgroup, OOM_KILLS, PEAK, PeakCounter, SWAP, USAGE,
};
use super::rss::{DescendantTracker, RssTotals};
use crate::Error;
use crate::family::MemorySamplingOptions;
use crate::records::SampleFailureKind::{Exhausted, Unproved};
use crate::records::{SampleFailure, SampleRow};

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
pub(crate) struct MemoryWatcher<'a> {
    options: &'a MemorySamplingOptions,
    started: Instant,
    processes: DescendantTracker,
    cgroup: Option<&'a MemoryCgroup>,
    phase: Option<PhaseUsage>,
    /// The peak RSS of the largest process before the phase. It is saved here because resetting the
    /// peak also erases it from the kernel's `rusage`.
    earlier_peak: u64,
    swapped: u64,
    /// The highest swap use of the cgroup so far.
    cgroup_swapped: CounterValue,
    swap_before: CounterValue,
    oom_kills_before: CounterValue,
}

fn max_of(one: CounterValue, other: CounterValue) -> CounterValue {
    Ok(one?.max(other?))
}

fn difference(high: CounterValue, low: CounterValue) -> CounterValue {
    Ok(high?.saturating_sub(low?))
}

/// Opens the FIFO `marker` for writing if the harness is blocked reading it. The harness continues
/// when the returned file is dropped.
fn open_if_awaited(marker: &Path) -> io::Result<Option<OwnedFd>> {
    match open(marker, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NXIO) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

impl PhaseMarkers {
    pub(crate) fn create(dir: &Path) -> Result<Self, Error> {
        let [begin, end] = ["begin", "end"].map(|name| dir.join(name));
        for path in [&begin, &end] {
            mknodat(CWD, path, FileType::Fifo, Mode::from(0o644), 0).at(path)?;
        }
        Ok(Self { begin, end })
    }
}

fn read_counter(cgroup: Option<&MemoryCgroup>, counter: CounterLocation) -> CounterValue {
    cgroup.ok_or_else(String::new)?.read(counter)
}

impl<'a> MemoryWatcher<'a> {
    /// Prepares to watch all descendants of the process `reaper_pid`.
    pub(crate) fn new(
        options: &'a MemorySamplingOptions,
        reaper_pid: u32,
        cgroup: Option<&'a MemoryCgroup>,
    ) -> Self {
        Self {
            options,
            started: Instant::now(),
            processes: DescendantTracker::of(reaper_pid),
            cgroup,
            phase: None,
            earlier_peak: 0,
            swapped: 0,
            cgroup_swapped: Ok(0),
            swap_before: read_counter(cgroup, SWAP),
            oom_kills_before: read_counter(cgroup, OOM_KILLS),
        }
    }

    /// Runs `work` while another thread samples the memory.
    pub(crate) fn watch<T>(
        &mut self,
        markers: &PhaseMarkers,
        work: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let sampler = scope.spawn(|| {
                let mut observed = Ok(());
                while !is_over.load(Ordering::Acquire) {
                    // Keep polling after an error, or the harness would block on a FIFO forever.
                    observed = observed.and(self.observe(markers));
                    thread::park_timeout(self.options.interval.0);
                }
                observed
            });
            let result = work();
            is_over.store(true, Ordering::Release);
            sampler.thread().unpark();
            join(sampler).at("/proc".as_ref())?;
            Ok(result)
        })
    }

    fn observe(&mut self, markers: &PhaseMarkers) -> io::Result<()> {
        let (at_begin, at_end) = (open_if_awaited(&markers.begin)?, open_if_awaited(&markers.end)?);
        let begins = at_begin.is_some() && self.phase.is_none();
        if begins {
            self.earlier_peak = self.processes.read()?.largest;
            self.processes.reset_peaks()?;
        }
        let RssTotals { current, peak, swapped, .. } = self.processes.read()?;
        let time = self.started.elapsed();
        self.swapped = self.swapped.max(swapped);
        if begins {
            let cgroup = self.cgroup.map(|cgroup| CgroupPhaseUsage {
                baseline: cgroup.read(USAGE),
                earlier_peak: cgroup.read(PEAK),
                counter: cgroup.reset_peak(),
                peak: Ok(0),
                domains: DOMAINS.map(|_| Ok(0)),
            });
            self.phase = Some(PhaseUsage {
                first: time,
                last: time,
                max_gap: Duration::ZERO,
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
        phase.last = time;
        phase.current = current;
        phase.peak = phase.peak.max(peak);
        phase.has_ended = at_end.is_some();
        phase.observations += 1;
        if let Some((cgroup, usage)) = self.cgroup.zip(phase.cgroup.as_mut()) {
            usage.peak = usage.counter.as_ref().map_err(String::clone).and_then(PeakCounter::read);
            for (peak, (_, counter)) in usage.domains.iter_mut().zip(DOMAINS) {
                *peak = max_of(peak.clone(), cgroup.read(counter));
            }
        }
        Ok(())
    }

    /// Why the observations do not cover the phase well enough, if they do not.
    fn gap_in_coverage(&self, phase: &PhaseUsage) -> Option<String> {
        if !phase.has_ended {
            Some("the command read $BROWNOUT_BEGIN but not $BROWNOUT_END".to_owned())
        } else if phase.observations < 3 {
            let remedy = "Shorten memory.interval, or lengthen the phase";
            Some(format!("memory was never sampled inside the phase. {remedy}"))
        } else {
            let gap = MetricUnit::Nanoseconds.format(phase.max_gap.as_nanos() as f64);
            (phase.max_gap > self.options.most_gap.0)
                .then(|| format!("memory was not sampled for {gap}, which exceeds memory.most-gap"))
        }
    }

    /// Adds the memory metrics to `row`, which must already hold the command's usage. Returns a
    /// fault for an OOM kill, swapping or a gap in the observations.
    pub(crate) fn record(self, row: &mut SampleRow) -> Option<SampleFailure> {
        if let Ok(peak) = row.metric(LIFETIME_RSS) {
            row.set_metric(LIFETIME_RSS, peak.max(self.earlier_peak));
        }
        let swap_peak = max_of(self.cgroup_swapped.clone(), read_counter(self.cgroup, SWAP));
        let cgroup_swapped = difference(swap_peak, self.swap_before.clone());
        let oom_kills =
            difference(read_counter(self.cgroup, OOM_KILLS), self.oom_kills_before.clone());
        let gap = self.phase.as_ref().and_then(|phase| self.gap_in_coverage(phase));
        let marked = self.phase.as_ref().ok_or("the command did not read $BROWNOUT_BEGIN");
        let covered = gap.as_deref().map_or(marked, Err);
        let ns = |time: Duration| time.as_nanos() as u64;
        let values = [
            marked.map(|phase| phase.baseline),
            covered.map(|phase| phase.peak),
            covered.map(|phase| phase.peak.saturating_sub(phase.baseline)),
            covered.map(|phase| phase.current),
            Ok(self.swapped),
            Ok(ns(self.options.interval.0)),
            marked.map(|phase| phase.observations),
            marked.map(|phase| ns(phase.first)),
            marked.map(|phase| ns(phase.last)),
            marked.map(|phase| ns(phase.max_gap)),
        ];
        for (name, value) in METRICS.into_iter().zip(values) {
            row.metrics.insert(name.to_owned(), value.map_err(str::to_owned).into());
        }
        if let Some(cgroup) = self.cgroup {
            let usage = self.phase.as_ref().and_then(|phase| phase.cgroup.as_ref());
            let of = |value: &dyn Fn(&CgroupPhaseUsage) -> CounterValue| {
                value(covered.and(usage.ok_or(""))?)
            };
            let totals = [
                of(&|usage| usage.baseline.clone()),
                of(&|usage| usage.peak.clone()),
                of(&|usage| difference(usage.peak.clone(), usage.baseline.clone())),
                max_of(usage.map_or(Ok(0), |usage| usage.earlier_peak.clone()), cgroup.read(PEAK)),
                cgroup_swapped.clone(),
                oom_kills.clone(),
            ];
            let domains = (0..DOMAINS.len()).map(|index| of(&|usage| usage.domains[index].clone()));
            row.metrics.extend(
                cgroup::metric_names().zip(totals.into_iter().chain(domains).map(Into::into)),
            );
        }
        let swapped = self.swapped.max(cgroup_swapped.unwrap_or(0));
        Some(match oom_kills {
            Ok(1..) => Exhausted.fault(
                "the kernel killed a process in the command's cgroup for lack of memory (OOM)",
            ),
            _ if swapped > 0 => Exhausted
                .fault(MetricUnit::Bytes.format(swapped as f64) + " of memory was swapped out"),
            Err(reason) if self.cgroup.is_some() => {
                Unproved.fault(format!("OOM kills cannot be counted: {reason}"))
            }
            _ => Unproved.fault(gap?),
        })
    }
}
