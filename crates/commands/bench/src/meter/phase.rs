//! Memory during the phase that a harness marks.
//!
//! The marks are two FIFOs, which the harness reads to their end. It waits there while the boundary
//! is observed, so both boundaries are always covered and no two clocks are compared.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat};

use super::LIFETIME_RSS;
use super::cgroup::{self, Cgroup, DOMAINS, OOM_KILLS, PEAK, Peak, SWAP, TOTALS, USAGE};
use super::rss::{Descendants, Resident};
use crate::Error;
use crate::family::Memory;
use crate::records::{Class, Fault, Row};
use crate::units::Unit;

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

type Read = Result<u64, String>;

pub(crate) struct Marks {
    pub(crate) begin: PathBuf,
    pub(crate) end: PathBuf,
}

/// Times are from the start of the watch.
struct Phase {
    first: Duration,
    last: Duration,
    most_gap: Duration,
    observations: u64,
    has_ended: bool,
    baseline: u64,
    peak: u64,
    now: u64,
    cgroup: Option<CgroupPhase>,
}

struct CgroupPhase {
    baseline: Read,
    /// The peak before it was reset.
    earlier: Read,
    counter: Result<Peak, String>,
    peak: Read,
    domains: [Read; 8],
}

struct Watch<'a> {
    started: Instant,
    processes: Descendants,
    cgroup: Option<&'a Cgroup>,
    phase: Option<Phase>,
    /// The largest process's peak before the phase. Resetting that takes it from the kernel's own account too.
    forgotten: u64,
    swapped: u64,
    cgroup_swapped: Read,
}

fn larger(one: Read, other: Read) -> Read {
    Ok(one?.max(other?))
}

fn above(high: Read, low: Read) -> Read {
    Ok(high?.saturating_sub(low?))
}

/// The writing end of `mark`, if the harness waits at it. It goes on when that is dropped.
fn arrival(mark: &Path) -> io::Result<Option<File>> {
    match File::options().write(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(mark)
    {
        Err(cause) if cause.raw_os_error() == Some(rustix::io::Errno::NXIO.raw_os_error()) => {
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

impl Marks {
    pub(crate) fn make(dir: &Path) -> Result<Self, Error> {
        let [begin, end] = ["begin", "end"].map(|name| dir.join(name));
        for path in [&begin, &end] {
            mknodat(CWD, path, FileType::Fifo, Mode::from(0o644), 0).map_err(Error::at(path))?;
        }
        Ok(Self { begin, end })
    }

    /// Watches what descends from `keeper` while `work` runs. The second result is for [`Seen::take`].
    pub(crate) fn watch<'a, T>(
        &self,
        memory: &'a Memory,
        keeper: u32,
        cgroup: Option<&'a Cgroup>,
        work: impl FnOnce() -> T,
    ) -> Result<(T, Seen<'a>), Error> {
        let read = |place| cgroup.map_or(Err(String::new()), |cgroup| cgroup.read(place));
        let (swap_before, kills_before, is_over) =
            (read(SWAP), read(OOM_KILLS), AtomicBool::new(false));
        let (started, processes) = (Instant::now(), Descendants::of(keeper));
        let mut watch = Watch {
            started,
            processes,
            cgroup,
            phase: None,
            forgotten: 0,
            swapped: 0,
            cgroup_swapped: swap_before.clone(),
        };
        let (result, watched) = thread::scope(|scope| {
            let watcher = scope.spawn(|| -> io::Result<()> {
                let mut failure = None;
                while !is_over.load(Ordering::Acquire) {
                    // It goes on after a failure, or the harness would wait at a mark for ever.
                    failure = failure.or(watch.tick(self).err());
                    thread::park_timeout(memory.interval.0);
                }
                failure.map_or(Ok(()), Err)
            });
            let result = work();
            is_over.store(true, Ordering::Release);
            watcher.thread().unpark();
            (result, watcher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        watched.map_err(Error::at("/proc".as_ref()))?;
        let cgroup_swapped = above(larger(watch.cgroup_swapped.clone(), read(SWAP)), swap_before);
        let (kills, lifetime) = (above(read(OOM_KILLS), kills_before), read(PEAK));
        Ok((result, Seen { memory, watch: Watch { cgroup_swapped, ..watch }, kills, lifetime }))
    }
}

impl Watch<'_> {
    fn tick(&mut self, marks: &Marks) -> io::Result<()> {
        let (at_begin, at_end) = (arrival(&marks.begin)?, arrival(&marks.end)?);
        let begins = at_begin.is_some() && self.phase.is_none();
        if begins {
            self.forgotten = self.processes.read()?.largest;
            self.processes.reset_peaks()?;
        }
        let (Resident { now, peak, swapped, .. }, time) =
            (self.processes.read()?, self.started.elapsed());
        self.swapped = self.swapped.max(swapped);
        if begins {
            let cgroup = self.cgroup.map(|cgroup| CgroupPhase {
                baseline: cgroup.read(USAGE),
                earlier: cgroup.read(PEAK),
                counter: cgroup.reset_peak(),
                peak: Ok(0),
                domains: DOMAINS.map(|_| Ok(0)),
            });
            let (first, last, most_gap) = (time, time, Duration::ZERO);
            self.phase = Some(Phase {
                first,
                last,
                most_gap,
                observations: 0,
                has_ended: false,
                baseline: now,
                peak,
                now,
                cgroup,
            });
        }
        if let Some(cgroup) = self.cgroup {
            self.cgroup_swapped = larger(self.cgroup_swapped.clone(), cgroup.read(SWAP));
        }
        let Some(phase) = self.phase.as_mut().filter(|phase| !phase.has_ended) else {
            return Ok(());
        };
        phase.most_gap = phase.most_gap.max(time - phase.last);
        (phase.last, phase.now, phase.peak, phase.has_ended) =
            (time, now, phase.peak.max(peak), at_end.is_some());
        phase.observations += 1;
        if let Some((cgroup, seen)) = self.cgroup.zip(phase.cgroup.as_mut()) {
            seen.peak = seen.counter.as_ref().map_err(String::clone).and_then(Peak::read);
            for (most, (_, place)) in seen.domains.iter_mut().zip(DOMAINS) {
                *most = larger(most.clone(), cgroup.read(place));
            }
        }
        Ok(())
    }
}

/// What a watch saw.
pub(crate) struct Seen<'a> {
    memory: &'a Memory,
    watch: Watch<'a>,
    kills: Read,
    lifetime: Read,
}

impl Seen<'_> {
    fn gap_in_coverage(&self, phase: &Phase) -> Option<String> {
        if !phase.has_ended {
            Some("the command read $BROWNOUT_BEGIN and not $BROWNOUT_END".to_owned())
        } else if phase.observations < 3 {
            Some(
                "no observation fell inside the phase. Shorten the interval, or lengthen the phase"
                    .to_owned(),
            )
        } else {
            let gap = Unit::Time.show(phase.most_gap.as_nanos() as f64);
            (phase.most_gap > self.memory.most_gap.0)
                .then(|| format!("memory went unobserved for {gap}, which is more than most-gap"))
        }
    }

    /// Adds it to `row`, which has the outcome, and says what it shows to be wrong with the sample.
    pub(crate) fn take(self, row: &mut Row) -> Option<Fault> {
        if let Ok(peak) = row.get(LIFETIME_RSS) {
            row.put(LIFETIME_RSS, peak.max(self.watch.forgotten));
        }
        let marked =
            self.watch.phase.as_ref().ok_or("the command did not read $BROWNOUT_BEGIN".to_owned());
        let gap = self.watch.phase.as_ref().and_then(|phase| self.gap_in_coverage(phase));
        let covered = gap.clone().map_or(marked.clone(), Err);
        let of = |phase: &Result<&Phase, String>, value: &dyn Fn(&Phase) -> u64| {
            phase.clone().map(value)
        };
        let ns = |time: Duration| time.as_nanos() as u64;
        let values: [Read; 10] = [
            of(&marked, &|phase| phase.baseline),
            of(&covered, &|phase| phase.peak),
            of(&covered, &|phase| phase.peak.saturating_sub(phase.baseline)),
            of(&covered, &|phase| phase.now),
            Ok(self.watch.swapped),
            Ok(ns(self.memory.interval.0)),
            of(&marked, &|phase| phase.observations),
            of(&marked, &|phase| ns(phase.first)),
            of(&marked, &|phase| ns(phase.last)),
            of(&marked, &|phase| ns(phase.most_gap)),
        ];
        row.metrics.extend(METRICS.into_iter().map(str::to_owned).zip(values.map(Into::into)));
        if self.watch.cgroup.is_some() {
            let inside = covered.and_then(|phase| phase.cgroup.as_ref().ok_or_else(String::new));
            let of = |value: &dyn Fn(&CgroupPhase) -> Read| inside.clone().and_then(value);
            let earlier = marked
                .ok()
                .and_then(|phase| phase.cgroup.as_ref())
                .map_or(Ok(0), |seen| seen.earlier.clone());
            let totals: [Read; 6] = [
                of(&|seen| seen.baseline.clone()),
                of(&|seen| seen.peak.clone()),
                of(&|seen| above(seen.peak.clone(), seen.baseline.clone())),
                larger(earlier, self.lifetime.clone()),
                self.watch.cgroup_swapped.clone(),
                self.kills.clone(),
            ];
            row.metrics.extend(TOTALS.into_iter().map(str::to_owned).zip(totals.map(Into::into)));
            for (index, (domain, _)) in DOMAINS.into_iter().enumerate() {
                row.metrics.insert(
                    cgroup::domain_metric(domain),
                    of(&|seen| seen.domains[index].clone()).into(),
                );
            }
        }
        match (self.kills, self.watch.swapped.max(self.watch.cgroup_swapped.unwrap_or(0))) {
            (Ok(1..), _) => Some(
                Class::Exhausted
                    .because("the kernel killed a process of its cgroup for lack of memory (OOM)"),
            ),
            (_, swapped @ 1..) => Some(
                Class::Exhausted
                    .because(format!("{} went to swap", Unit::Bytes.show(swapped as f64))),
            ),
            (Err(reason), _) if self.watch.cgroup.is_some() => {
                Some(Class::Unproved.because(format!("OOM kills cannot be counted: {reason}")))
            }
            _ => gap.map(|gap| Class::Unproved.because(gap)),
        }
    }
}
