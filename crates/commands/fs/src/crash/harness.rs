//! One worker's two volumes: one records workloads, and the other mounts crash images.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use brownout_block::{BlockCrash, BlockTrace, FsStep, RecordingVolume, Volume};
use brownout_dirtree::{DirOwner, SnapshotError, snapshot};
use brownout_model::{Attrs, FileContent, FileTree, PersistenceModel};
use brownout_process::heartbeat;
use brownout_sys::ByteSpool;

use super::finding::FailedState;
use super::op::{DefaultAttrs, FsOpKind};
use super::summary::FsStateCounts;
use super::verifier::{FsViolation, TreeResult, TreeVerifier, ViolationKind};
use super::workload::{FsWorkload, WorkloadTrace, WorkloadTree, initial_ops};
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::pattern::pattern_bytes;
use crate::volumes::WORK_DIR;
use crate::{Error, Result};

/// The violation of a state in which not every file could be deleted.
pub(super) const REMOVAL_FAILED: ViolationKind = ViolationKind::StepFailed(FsStep::Removal);

/// A worker's pair of volumes, for recording workloads and for testing their crash images.
pub(super) struct CrashHarness<'a> {
    pub(super) engine: &'a FsEngine,
    pub(super) model: PersistenceModel,
    pub(super) recording: RecordingVolume,
    pub(super) test_volume: Volume,
    /// The disk image that every workload starts from.
    pub(super) base_image: FileContent,
    /// The file tree in `base_image`.
    pub(super) initial: WorkloadTree,
    /// The states checked since the scheduler last collected these counts.
    pub(super) counts: FsStateCounts,
}

/// The block writes of one run of a workload, and where each operation ended among them.
pub(super) struct WorkloadRecording {
    pub(super) trace: BlockTrace,
    /// The number of log entries before the first operation.
    pub(super) first_entry: usize,
    /// For each operation, the number of log entries when it completed.
    pub(super) op_ends: Vec<usize>,
    /// The error of the operation that stopped the workload, if one failed.
    error: Option<String>,
}

/// The result of recording a workload.
#[allow(clippy::large_enum_variant, reason = "it is matched as soon as it is returned")]
pub(super) enum RecordResult {
    Recorded(WorkloadTrace, WorkloadRecording),
    /// There is nothing to crash: the workload is invalid, the run is stopping, or the filesystem
    /// had this failure without a power cut.
    NoCrashes(Option<FailedState>),
}

impl WorkloadRecording {
    /// The index of the operation that issued log entry `index`. It is the number of operations if
    /// the entry came after the last one.
    pub(super) fn op_at(&self, index: usize) -> usize {
        self.op_ends.partition_point(|&end| end <= index)
    }
}

/// The range of how many operations may have completed when the power failed at `crash`.
pub(super) fn completed_ops(crash: &BlockCrash, op_ends: &[usize]) -> RangeInclusive<usize> {
    let points = crash.crash_points(op_ends);
    points.start().index()..=points.end().index()
}

pub(super) fn read_tree(engine: &FsEngine, dir: &Path) -> Result<FileTree> {
    match snapshot(dir, DirOwner::Brownout, &mut ByteSpool::new(engine.sandbox.dir())) {
        Ok(snapshot) => Ok(snapshot.tree),
        Err(SnapshotError::Spool { cause, .. }) => Err(engine.scratch_error(cause)),
        Err(SnapshotError::Read { path, cause }) => {
            let relative = path.strip_prefix(dir).unwrap_or(&path).display();
            Err(Error::step(FsStep::Read, format!("./{relative}: {cause}")))
        }
        Err(other) => Err(Error::step(FsStep::Read, other)),
    }
}

/// Creates the file `name` in `dir`, writes to it and calls `fsync` on it.
pub(super) fn write_and_sync(dir: &Path, name: &str) -> std::io::Result<()> {
    let mut file = File::create(dir.join(name))?;
    file.write_all(&pattern_bytes(u64::MAX, 0, 5000))?;
    file.sync_all()
}

/// Mounts `image` and calls `inspect` on it. If that finds nothing, the volume must also accept a
/// write, unmount, and pass the filesystem checker.
pub(super) fn test_mounted(
    volume: &mut Volume,
    image: &FileContent,
    inspect: impl FnOnce(&mut Volume) -> Result<Option<FsViolation>>,
) -> Result<Option<FsViolation>> {
    let test = || -> Result<_> {
        let (inspected, unmounted) = volume.inspect_image(image, |volume| -> Result<_> {
            let violation = inspect(volume)?;
            if violation.is_none() {
                write_and_sync(&volume.dir, "brownout-probe").during(FsStep::Write)?;
            }
            Ok(violation)
        })?;
        let violation = inspected?;
        if violation.is_none() {
            unmounted?;
            volume.run_checker()?;
        }
        Ok(violation)
    };
    let result = test();
    heartbeat();
    result.or_else(|error| FsViolation::from_error(error).map(Some))
}

impl<'a> CrashHarness<'a> {
    pub(super) fn new(
        engine: &'a FsEngine,
        model: PersistenceModel,
        latency: Duration,
    ) -> Result<Self> {
        let FsEngine { sandbox, plan, .. } = engine;
        let size = engine.volume_size(0);
        let mut recording = RecordingVolume::create(sandbox, &plan.filesystem, size, latency)?;
        let work = recording.volume.dir.join(WORK_DIR);
        fs::create_dir(&work).during(FsStep::FirstWrite)?;
        for (op, key) in initial_ops() {
            op.execute(&work, key).during(FsStep::FirstWrite)?;
        }
        let tree = read_tree(engine, &work)?;
        let attrs = |path: &[u8]| match tree.lookup(path).and_then(|inode| tree.node(inode)) {
            Some(node) => Attrs { mtime: None, ..(*node.attrs).clone() },
            None => Attrs::default(),
        };
        let initial = WorkloadTree::new(DefaultAttrs { file: attrs(b"f"), dir: attrs(b"a") });
        let base_image = recording.unmount()?;
        let test_volume = Volume::in_memory(sandbox, &plan.filesystem, size)?;
        heartbeat();
        let counts = FsStateCounts::default();
        Ok(Self { engine, model, recording, test_volume, base_image, initial, counts })
    }

    /// Runs the operations of `op_trace` on the base image until one fails, and leaves the volume
    /// mounted. If `fault` is set, the disk fails from that log position on.
    pub(super) fn run_ops(
        &mut self,
        op_trace: &WorkloadTrace,
        fault: Option<u64>,
    ) -> Result<WorkloadRecording> {
        self.recording.mount_image(&self.base_image)?;
        let (recorder, volume) = (&self.recording.recorder, &mut self.recording.volume);
        let work = volume.dir.join(WORK_DIR);
        let mut positions = vec![recorder.position()];
        let mut error = None;
        recorder.fail_from(fault)?;
        for (op, key) in op_trace.ops.iter().zip(0..) {
            if fault.is_none() && self.engine.is_stopping() {
                volume.unmount()?;
                return Err(Error::Stopped);
            }
            let result = match op.execute(&work, key) {
                Err(cause) if fault.is_none() && cause.kind() == ErrorKind::StorageFull => {
                    return Err(Error::VolumeTooSmall(format!("`{op}` failed with ENOSPC")));
                }
                Ok(()) if op.kind == FsOpKind::Remount => volume.remount().map_err(Error::from),
                result => result.during(FsStep::Workload),
            };
            if let Err(cause) = result {
                error = Some(format!("`{op}` failed: {}", cause.into_step()?.1));
                break;
            }
            positions.push(recorder.position());
            heartbeat();
        }
        let syncs = (0..positions.len() - 1).filter(|&index| op_trace.is_sync(index));
        let syncs = syncs.map(|index| (positions[index], positions[index + 1]));
        let trace = self.recording.trace(&self.base_image, syncs)?;
        let first_entry = trace.log.count_at(positions[0]);
        let op_ends = positions[1..].iter().map(|&end| trace.log.count_at(end)).collect();
        Ok(WorkloadRecording { trace, first_entry, op_ends, error })
    }

    /// Records the operations of `op_trace` and unmounts the volume. None of them may fail.
    pub(super) fn record(&mut self, op_trace: &WorkloadTrace) -> Result<WorkloadRecording> {
        let recording = self.run_ops(op_trace, None)?;
        let unmounted = self.recording.volume.unmount();
        if let Some(error) = recording.error {
            return Err(Error::step(FsStep::Workload, error));
        }
        unmounted?;
        Ok(recording)
    }

    /// Records `workload`, and counts it towards the coverage floor if `is_floor` is set.
    pub(super) fn record_workload(
        &mut self,
        workload: &FsWorkload,
        is_floor: bool,
    ) -> Result<RecordResult> {
        let Some(op_trace) = self.initial.trace(&workload.0, true) else {
            return Ok(RecordResult::NoCrashes(None));
        };
        let result = match self.record(&op_trace) {
            Ok(recording) => RecordResult::Recorded(op_trace, recording),
            Err(Error::Stopped) => return Ok(RecordResult::NoCrashes(None)),
            Err(error) => RecordResult::NoCrashes(Some(FailedState {
                workload: workload.clone(),
                violation: FsViolation::from_error(error)?,
                crashes: Vec::new(),
                completed: workload.0.len(),
                op_ends: Vec::new(),
                changed_blocks: String::new(),
            })),
        };
        self.counts.floor.recorded += u64::from(is_floor);
        Ok(result)
    }

    /// Records the writes made by mounting `image`, which recovers it, and unmounting it.
    pub(super) fn record_recovery(&mut self, image: &FileContent) -> Result<BlockTrace> {
        self.recording.mount_image(image)?;
        self.recording.volume.unmount()?;
        Ok(self.recording.trace(image, [])?)
    }

    /// Runs every test of a crash state on `image`. If `deletes_all`, also tests that every file
    /// can be deleted.
    pub(super) fn test_image(
        &mut self,
        image: &FileContent,
        verifier: &TreeVerifier<'_>,
        completed: RangeInclusive<usize>,
        deletes_all: bool,
    ) -> Result<Option<FsViolation>> {
        let violation = test_mounted(&mut self.test_volume, image, |volume| {
            match verifier.verify(completed, &read_tree(self.engine, &volume.dir.join(WORK_DIR))?) {
                TreeResult::Forbidden(violation) => return Ok(Some(violation)),
                TreeResult::Undecided => self.counts.undecided += 1,
                TreeResult::Allowed => {}
            }
            Ok(None)
        })?;
        if violation.is_some() || !deletes_all {
            return Ok(violation);
        }
        // Delete on a fresh copy of the image, since deleting could hide damage from the checker.
        test_mounted(&mut self.test_volume, image, |volume| {
            fs::remove_dir_all(volume.dir.join(WORK_DIR)).during(FsStep::Removal).map(|()| None)
        })
    }
}
