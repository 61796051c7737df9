//! `fs errors`: makes the disk fail every write from some point on. Syncs must then report the
//! error, and data that was synced earlier must survive.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_base::{Rng, Status, abbreviated_lines};
use brownout_block::{AfterWriteError, FsCapability, WriteLogEntry};
use brownout_model::{ByteSpan, FileContent};
use rustix::fs::StatVfsMountFlags;

use super::harness::{CrashHarness, WorkloadRecording, into_violation, write_and_sync};
use super::op::FsOpKind;
use super::tester::{FailedState, SharedBudget, record};
use super::verifier::{FsViolation, TreeVerifier};
use super::workload::{FsWorkload, WorkloadTrace};
use super::{QueuedWorkload, WorkloadScheduler, finding, lock};
use crate::engine::{FsEngine, count, is_out_of_time, note, report_status, sync_volume};
use crate::{CrashTask, Error};

const DEFAULT_MAX_STATES: u64 = 200;
/// The maximum number of faults that are sampled from one generated workload.
const MAX_FAULTS: usize = 12;
const MAX_LISTED: usize = 8;

/// Counts how the filesystem reacted to the injected write errors, over the whole run.
#[derive(Default)]
struct WriteFaultCounts {
    /// Faults that failed at least one of the workload's own requests.
    fired: AtomicU64,
    /// Faults after which the volume refused a change.
    stopped: AtomicU64,
    /// Faults after which the disk was made to work again.
    transient: AtomicU64,
    /// Faults after which the filesystem wrote to the disk once it worked again.
    changed: AtomicU64,
    /// The blocks that were written after the latest fault counted in `changed`.
    example: std::sync::Mutex<String>,
}

/// Formats the blocks in which two images differ, as ranges of block numbers.
fn changed_blocks(before: &FileContent, after: &FileContent, unit: u64) -> String {
    let name = |span: &ByteSpan| match (span.start / unit, (span.end - 1) / unit) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    abbreviated_lines(before.differences(after).iter().map(name), MAX_LISTED).join(", ")
}

/// Reruns one workload with the disk failing from different points.
struct WriteFaultTester<'a, 'b> {
    harness: &'a mut CrashHarness<'b>,
    workload: &'a FsWorkload,
    op_trace: &'a WorkloadTrace,
    verifier: &'a TreeVerifier<'a>,
    counts: &'a WriteFaultCounts,
}

/// A failed state, if there was one, and the blocks that changed once the disk worked again.
type WriteFaultResult = Option<(FailedState, String)>;

impl WriteFaultTester<'_, '_> {
    /// Runs the workload with the disk failing from `position` on, and verifies the result. If
    /// `is_transient`, the disk works again once the filesystem has reported the error.
    fn fail_at(&mut self, position: u64, is_transient: bool) -> Result<WriteFaultResult, Error> {
        let recording = self.harness.run_ops(&self.workload.0, self.op_trace, Some(position))?;
        let (recording_volume, counts) = (&mut self.harness.recording_volume, self.counts);
        let refused = recording
            .trace
            .log
            .entries
            .iter()
            .position(|entry| matches!(entry, WriteLogEntry::Failed(_)));
        // Fail all writes from now on, even if this run never reached `position`.
        recording_volume.recorder.fail_from(Some(0))?;
        let dir = recording_volume.volume.dir.clone();
        let error_was_hidden = write_and_sync(&dir, "after-the-fault").is_ok();
        // Once an error has been reported, Linux need not report it again.
        let _ = sync_volume(&dir);
        let has_stopped = std::fs::create_dir(dir.join("after-the-report")).is_err();
        let is_read_only = rustix::fs::statvfs(&dir)
            .is_ok_and(|stats| stats.f_flag.contains(StatVfsMountFlags::RDONLY));
        let at_fault = recording_volume.volume.disks[0].content()?;
        recording_volume.recorder.fail_from((!is_transient).then_some(0))?;
        let unmounted = recording_volume.volume.unmount();
        // Drain the loop device's cache while writes still fail, so none reaches the image later.
        let _ = recording_volume.volume.disks[0].flush_cache();
        recording_volume.recorder.fail_from(None)?;
        let (trace, image) = (
            recording_volume.trace(&self.harness.base_image, [])?,
            recording_volume.volume.disks[0].content()?,
        );
        let changed =
            changed_blocks(&at_fault, &image, recording_volume.volume.description.atomic_unit);
        for (counter, happened) in [
            (&counts.fired, refused.is_some()),
            (&counts.stopped, has_stopped),
            (&counts.transient, is_transient),
            (&counts.changed, !changed.is_empty()),
        ] {
            counter.fetch_add(happened.into(), Ordering::Relaxed);
        }
        if !changed.is_empty() {
            lock(&counts.example).clone_from(&changed);
        }
        // A disk that never works again also loses its write cache.
        let crash = if is_transient {
            trace.lossless_crash()
        } else {
            trace.minimal_crash(trace.log.entries.len())
        };
        let (completed, image) = (recording.op_ends.len(), trace.image(&crash));
        let broken_promise =
            recording_volume.volume.description.after_write_error.iter().find_map(|promise| {
                let (kind, detail) = match promise {
                    AfterWriteError::RefusesChanges if !has_stopped => {
                        ("accepts-changes", "mkdir succeeded".to_owned())
                    }
                    AfterWriteError::ReadOnly if !is_read_only => {
                        ("stays-writable", "statfs does not report ST_RDONLY".to_owned())
                    }
                    AfterWriteError::StopsWriting if !changed.is_empty() => {
                        ("keeps-writing", format!("blocks {changed} changed"))
                    }
                    _ => return None,
                };
                let detail =
                    format!("{detail}, which contradicts the description's `after-write-error`");
                Some(FsViolation { kind, detail, completed: None })
            });
        let violation = match unmounted {
            _ if error_was_hidden => Some(FsViolation {
                kind: "unreported",
                detail: "fsync of a new file returned 0 while the disk was failing every write"
                    .to_owned(),
                completed: None,
            }),
            Err(error) => Some(into_violation(error.into())?),
            // Every sync that returned 0 is held to its promise, even if the disk failed its
            // writes.
            Ok(()) => self
                .harness
                .test_image(&image, self.verifier, completed..=completed, false)?
                .or(broken_promise),
        };
        let completed = refused.map_or(completed, |refused| recording.op_at(refused));
        let (crashes, op_ends) = (vec![(trace, crash)], recording.op_ends);
        Ok(violation
            .map(|violation| (FailedState { violation, crashes, completed, op_ends }, changed)))
    }
}

/// The log entry from which the disk fails, and whether the disk works again later.
type WriteFault = (usize, bool);

/// The faults of the coverage floor: a permanent and a transient fault at the first disk request of
/// each kind of operation.
fn floor_faults(workload: &FsWorkload, recording: &WorkloadRecording) -> Vec<WriteFault> {
    let mut kinds = HashSet::new();
    (recording.first_entry..recording.trace.log.entries.len())
        .filter(|&entry| {
            kinds.insert(workload.0.get(recording.op_at(entry)).map(|op| op.kind.name()))
        })
        .flat_map(|entry| [(entry, false), (entry, true)])
        .collect()
}

/// Which write faults to inject into one workload.
struct WriteFaultConfig<'a> {
    /// Whether the faults of the coverage floor are tried first.
    is_floor: bool,
    /// The number of random faults to try after the coverage floor's.
    sampled: usize,
    budget: &'a SharedBudget,
}

fn test_workload(
    scheduler: &WorkloadScheduler<'_>,
    harness: &mut CrashHarness<'_>,
    workload: &FsWorkload,
    config: &WriteFaultConfig<'_>,
    counts: &WriteFaultCounts,
    random: &mut Rng,
) -> Result<WriteFaultResult, Error> {
    let initial = harness.initial.clone();
    let Some(op_trace) = initial.trace(&workload.0, true) else { return Ok(None) };
    let recording = match record(harness, workload, &op_trace, config.is_floor)? {
        Ok(recording) => recording,
        Err(result) => return Ok(result.map(|failure| (failure, String::new()))),
    };
    let floor = if config.is_floor { floor_faults(workload, &recording) } else { Vec::new() };
    let (log, mut sampled) = (&recording.trace.log, BTreeSet::<WriteFault>::new());
    let entries = log.entries.len() - recording.first_entry;
    while sampled.len() < config.sampled.min(2 * entries) {
        sampled.insert((
            recording.first_entry + random.below(entries as u64) as usize,
            random.chance(50),
        ));
    }
    sampled.retain(|fault| !floor.contains(fault));
    let verifier = TreeVerifier::new(&initial, &workload.0, &op_trace, scheduler.model);
    let mut tester =
        WriteFaultTester { harness, workload, op_trace: &op_trace, verifier: &verifier, counts };
    for (index, &(entry, is_transient)) in floor.iter().chain(&sampled).enumerate() {
        let is_floor = index < floor.len();
        if !config.budget.spend(is_floor) {
            tester.harness.counts.floor.missed += floor.len().saturating_sub(index) as u64;
            break;
        }
        tester.harness.counts.floor.tried += u64::from(is_floor);
        if let Some(found) = tester.fail_at(log.position_of(entry), is_transient)? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

pub(crate) fn errors(engine: &FsEngine, task: &CrashTask) -> Result<(), Error> {
    let counts = WriteFaultCounts::default();
    let test = |scheduler: &WorkloadScheduler<'_>,
                harness: &mut CrashHarness<'_>,
                mut unit: QueuedWorkload,
                random: &mut Rng| {
        let workload = &mut unit.workload;
        // An unmount cannot report an error, so replace each remount with a sync, or drop it.
        workload.0.retain(|op| {
            op.kind != FsOpKind::Remount || engine.description.has(FsCapability::Syncfs)
        });
        workload
            .0
            .iter_mut()
            .filter(|op| op.kind == FsOpKind::Remount)
            .for_each(|op| op.kind = FsOpKind::Sync);
        let sampled = match task.workload {
            Some(_) => unit.crashes,
            None => unit.crashes.div_ceil(3).min(MAX_FAULTS),
        };
        let config =
            WriteFaultConfig { is_floor: unit.is_floor, sampled, budget: &scheduler.budget };
        let Some((found, mut changed)) =
            test_workload(scheduler, harness, &unit.workload, &config, &counts, random)?
        else {
            return Ok(true);
        };
        scheduler.send_unshrunk(&unit, &found);
        let (kind, budget) = (found.violation.kind, &SharedBudget::for_shrinking(u64::MAX));
        let (workload, found) = finding::shrink(unit.workload, found, |fewer| {
            let again = test_workload(
                scheduler,
                harness,
                fewer,
                &WriteFaultConfig { is_floor: false, sampled: 2 * MAX_FAULTS, budget },
                &WriteFaultCounts::default(),
                random,
            )?;
            Ok(again.filter(|(again, _)| again.violation.kind == kind).map(|(again, blocks)| {
                changed = blocks;
                again
            }))
        })?;
        let check = finding::to_check(engine, task, &workload, &found);
        scheduler.report(&workload, &found, check.note("blocks changed afterwards", changed))?;
        Ok(false)
    };
    let found = WorkloadScheduler::run(engine, task, DEFAULT_MAX_STATES, test)?;
    let [fired, stopped, transient, changed] =
        [counts.fired, counts.stopped, counts.transient, counts.changed].map(AtomicU64::into_inner);
    count("faults_fired_count", fired);
    count("faults_then_written_count", changed);
    let example = Some(lock(&counts.example).clone()).filter(|_| changed > 0);
    let example = example.map_or(String::new(), |blocks| {
        format!(" (for example blocks {blocks}, of {} bytes each)", engine.description.atomic_unit)
    });
    note(
        "afterwards",
        format!(
            "the volume refused changes after {stopped} faults. The disk worked again after {transient} faults, and the filesystem wrote to it after {changed} of those{example}"
        ),
    );
    match (found, fired) {
        (0, 0) => {
            let budget = if is_out_of_time() { "--max-time" } else { "--max-states" };
            return Err(Error::NothingToTest(format!(
                "no injected fault hit a write of a workload. Raise {budget}"
            )));
        }
        (0, _) => report_status(
            "errors/reported",
            Status::Pass,
            format!("fsync reported an error after each of the {fired} faults that hit a workload"),
        ),
        _ => {}
    }
    Ok(())
}
