//! `fs errors`: makes the disk fail every write from some point on. Syncs must then report the
//! error, and data that was synced earlier must survive.

use std::collections::{BTreeSet, HashSet};

use brownout_base::{Rng, abbreviated_lines};
use brownout_block::{AfterWriteError, FsCapability, WriteLogEntry};
use brownout_model::{ByteSpan, FileContent};
use parking_lot::Mutex;
use rustix::fs::StatVfsMountFlags;

use super::budget::SharedStateBudget;
use super::finding::FailedState;
use super::harness::{CrashHarness, RecordResult, WorkloadRecording, write_and_sync};
use super::op::FsOpKind;
use super::scheduler::{QueuedWorkload, WorkloadScheduler, run_workloads};
use super::verifier::{FsViolation, TreeVerifier, ViolationKind};
use super::workload::{FsWorkload, WorkloadTrace};
use crate::engine::FsEngine;
use crate::volumes::sync_volume;
use crate::{Error, FsCrashOptions, Result};

const DEFAULT_MAX_STATES: u64 = 200;
/// The maximum number of faults that are sampled from one generated workload.
const MAX_FAULTS: usize = 12;
const MAX_LISTED: usize = 8;

/// Counts how the filesystem reacted to the injected write errors, over the whole run.
#[derive(Default)]
struct WriteFaultCounts {
    /// Faults that failed at least one of the workload's own requests.
    fired: u64,
    /// Faults after which the volume refused a change.
    stopped: u64,
    /// Faults after which the disk was made to work again.
    transient: u64,
    /// Faults after which the filesystem wrote to the disk once it worked again.
    changed: u64,
    /// The blocks that were written after the latest fault counted in `changed`.
    example: String,
}

/// The log entry from which the disk fails, and whether the disk works again once the filesystem
/// has reported the error.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct WriteFault {
    entry: usize,
    is_transient: bool,
}

/// Reruns one workload with the disk failing from different points.
struct WriteFaultTester<'a> {
    /// Whether the faults of the coverage floor are tried first.
    is_floor: bool,
    /// The number of random faults to try after the coverage floor's.
    sampled: usize,
    budget: &'a SharedStateBudget<'a>,
    counts: &'a Mutex<WriteFaultCounts>,
}

/// Formats the blocks in which two images differ, as ranges of block numbers.
fn changed_blocks(before: &FileContent, after: &FileContent, unit: u64) -> String {
    let name = |span: &ByteSpan| match (span.start / unit, (span.end - 1) / unit) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    abbreviated_lines(before.differences(after).iter().map(name), MAX_LISTED).join(", ")
}

/// The faults of the coverage floor: a permanent and a transient fault at the first disk request of
/// each kind of operation.
fn floor_faults(workload: &FsWorkload, recording: &WorkloadRecording) -> Vec<WriteFault> {
    let mut kinds = HashSet::new();
    (recording.first_entry..recording.trace.log.entries.len())
        .filter(|&entry| kinds.insert(workload.0.get(recording.op_at(entry)).map(|op| op.kind)))
        .flat_map(|entry| [false, true].map(|is_transient| WriteFault { entry, is_transient }))
        .collect()
}

impl WriteFaultTester<'_> {
    /// Returns the first failure of `workload` under a write fault.
    fn test_workload(
        &self,
        harness: &mut CrashHarness<'_>,
        workload: &FsWorkload,
        random: &mut Rng,
    ) -> Result<Option<FailedState>> {
        let (op_trace, recording) = match harness.record_workload(workload, self.is_floor)? {
            RecordResult::Recorded(op_trace, recording) => (op_trace, recording),
            RecordResult::NoCrashes(failure) => return Ok(failure),
        };
        let floor = if self.is_floor { floor_faults(workload, &recording) } else { Vec::new() };
        let log = &recording.trace.log;
        let entries = log.entries.len() - recording.first_entry;
        let mut sampled = BTreeSet::new();
        while sampled.len() < self.sampled.min(2 * entries) {
            let entry = recording.first_entry + random.below(entries as u64) as usize;
            sampled.insert(WriteFault { entry, is_transient: random.chance(50) });
        }
        sampled.retain(|fault| !floor.contains(fault));
        for (index, fault) in floor.iter().chain(&sampled).enumerate() {
            let is_floor = index < floor.len();
            if !self.budget.spend(is_floor, false) {
                harness.counts.floor.missed += floor.len().saturating_sub(index) as u64;
                break;
            }
            harness.counts.floor.tried += u64::from(is_floor);
            let position = log.position_of(fault.entry);
            if let Some(failure) = self.fail_at(harness, &op_trace, position, fault.is_transient)? {
                return Ok(Some(failure));
            }
        }
        Ok(None)
    }

    /// Runs the workload with the disk failing from `position` on, and verifies the result.
    fn fail_at(
        &self,
        harness: &mut CrashHarness<'_>,
        op_trace: &WorkloadTrace,
        position: u64,
        is_transient: bool,
    ) -> Result<Option<FailedState>> {
        let description = &harness.engine.description;
        let recording = harness.run_ops(op_trace, Some(position))?;
        let is_failed = |entry: &WriteLogEntry| matches!(entry, WriteLogEntry::Failed(_));
        let first_failed = recording.trace.log.entries.iter().position(is_failed);
        let (recorder, volume) = (&harness.recording.recorder, &mut harness.recording.volume);
        // Fail all writes from now on, even if this run never reached `position`.
        recorder.fail_from(Some(0))?;
        let error_was_hidden = write_and_sync(&volume.dir, "after-the-fault").is_ok();
        // Once an error has been reported, Linux need not report it again.
        let _ = sync_volume(&volume.dir);
        let has_stopped = std::fs::create_dir(volume.dir.join("after-the-report")).is_err();
        let is_read_only = rustix::fs::statvfs(&volume.dir)
            .is_ok_and(|stats| stats.f_flag.contains(StatVfsMountFlags::RDONLY));
        let at_fault = volume.disks[0].content()?;
        recorder.fail_from((!is_transient).then_some(0))?;
        let unmounted = volume.unmount();
        // Drain the loop device's cache while writes still fail, so none reaches the image later.
        let _ = volume.disks[0].flush_cache();
        recorder.fail_from(None)?;
        let changed =
            changed_blocks(&at_fault, &volume.disks[0].content()?, description.atomic_unit);
        let trace = harness.recording.trace(&harness.base_image, [])?;

        let mut counts = self.counts.lock();
        counts.fired += u64::from(first_failed.is_some());
        counts.stopped += u64::from(has_stopped);
        counts.transient += u64::from(is_transient);
        if !changed.is_empty() {
            counts.changed += 1;
            counts.example.clone_from(&changed);
        }
        drop(counts);

        let broken_promise = description.after_write_error.iter().find_map(|&promise| {
            let detail = match promise {
                AfterWriteError::RefusesChanges if !has_stopped => "mkdir succeeded",
                AfterWriteError::ReadOnly if !is_read_only => "statfs does not report ST_RDONLY",
                AfterWriteError::StopsWriting if !changed.is_empty() => {
                    &format!("blocks {changed} changed")
                }
                _ => return None,
            };
            let detail =
                format!("{detail}, which contradicts the description's `after-write-error`");
            Some(FsViolation::new(ViolationKind::BrokenPromise(promise), detail))
        });
        // A disk that never works again also loses its write cache.
        let end = trace.log.entries.len();
        let crash = if is_transient { trace.lossless_crash() } else { trace.minimal_crash(end) };
        let completed = recording.op_ends.len();
        let violation = if error_was_hidden {
            let detail = "fsync of a new file returned 0 while the disk was failing every write";
            Some(FsViolation::new(ViolationKind::Unreported, detail.to_owned()))
        } else if let Err(error) = unmounted {
            Some(FsViolation::from_error(error.into())?)
        } else {
            // Every sync that returned 0 is held to its promise, even if the disk failed its
            // writes.
            let verifier = TreeVerifier::new(op_trace, harness.model);
            let image = trace.image(&crash);
            harness.test_image(&image, &verifier, completed..=completed, false)?.or(broken_promise)
        };
        Ok(violation.map(|violation| FailedState {
            workload: FsWorkload(op_trace.ops.clone()),
            violation,
            crashes: vec![(trace, crash)],
            completed: first_failed.map_or(completed, |entry| recording.op_at(entry)),
            op_ends: recording.op_ends,
            changed_blocks: changed,
        }))
    }
}

/// Tests `unit` under write faults, and shrinks its first failure.
fn test_and_shrink(
    scheduler: &WorkloadScheduler<'_>,
    harness: &mut CrashHarness<'_>,
    mut unit: QueuedWorkload,
    counts: &Mutex<WriteFaultCounts>,
) -> Result<Option<FailedState>> {
    let WorkloadScheduler { engine, task, budget, .. } = scheduler;
    // An unmount cannot report an error, so replace each remount with a sync, or drop it.
    unit.workload.0.retain(|op| op.kind != FsOpKind::Remount || engine.has(FsCapability::Syncfs));
    unit.workload.replace_kind(FsOpKind::Remount, FsOpKind::Sync);
    let sampled = match task.workload {
        Some(_) => unit.crashes,
        None => unit.crashes.div_ceil(3).min(MAX_FAULTS),
    };
    let tester = WriteFaultTester { is_floor: unit.is_floor, sampled, budget, counts };
    let Some(failure) = tester.test_workload(harness, &unit.workload, &mut unit.random)? else {
        return Ok(None);
    };
    let tester = WriteFaultTester {
        is_floor: false,
        sampled: 2 * MAX_FAULTS,
        budget: &SharedStateBudget::for_shrinking(engine, u64::MAX),
        counts: &Mutex::default(),
    };
    let retest = |fewer: &FsWorkload| tester.test_workload(harness, fewer, &mut unit.random);
    scheduler.shrink(unit.number, failure, retest).map(Some)
}

pub(crate) fn errors(engine: &FsEngine, task: &FsCrashOptions) -> Result<()> {
    let counts = Mutex::default();
    let findings = run_workloads(engine, task, DEFAULT_MAX_STATES, &|scheduler, harness, unit| {
        test_and_shrink(scheduler, harness, unit, &counts)
    })?;
    let WriteFaultCounts { fired, stopped, transient, changed, example } = counts.into_inner();
    engine.count("faults_fired_count", fired);
    engine.count("faults_then_written_count", changed);
    let mut text = format!(
        "the volume refused changes after {stopped} faults. The disk worked again after {transient} faults, and the filesystem wrote to it after {changed} of those"
    );
    if changed > 0 {
        let unit = engine.description.atomic_unit;
        text += &format!(" (for example blocks {example}, of {unit} bytes each)");
    }
    engine.note("afterwards", text);
    if findings == 0 && fired == 0 {
        let budget = if engine.is_out_of_time() { "--max-time" } else { "--max-states" };
        let cause = format!("no injected fault hit a write of a workload. Raise {budget}");
        return Err(Error::NothingToTest(cause));
    }
    if findings == 0 {
        let message =
            format!("fsync reported an error after each of the {fired} faults that hit a workload");
        engine.pass("errors/reported", message);
    }
    Ok(())
}
