//! One worker's two volumes: one records workloads, and the other mounts crash images.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use brownout_block::{BlockCrash, BlockTrace, ImageDisk, RecordingVolume, Volume};
use brownout_dirtree::{DirOwner, SnapshotError, snapshot};
use brownout_model::{Attrs, FileContent, FileTree};
use brownout_sys::ByteSpool;

use super::op::{DefaultAttrs, FsOp, FsOpKind};
use super::summary::FsStateCounts;
use super::verifier::{FsViolation, TreeResult, TreeVerifier};
use super::workload::{FsWorkload, INITIAL_KEY, InitialTree, WorkloadTrace};
use crate::Error;
use crate::engine::{FsEngine, heartbeat, is_stopping};
use crate::error::StepContext;
use crate::pattern::pattern_bytes;

/// The directory that workloads run in. The root may have entries such as `lost+found`.
const WORK_DIR: &str = "work";

/// A worker's pair of volumes, for recording workloads and for testing their crash images.
pub(super) struct CrashHarness<'a> {
    pub(super) engine: &'a FsEngine,
    pub(super) recording_volume: RecordingVolume,
    pub(super) test_volume: Volume,
    /// The disk image that every workload starts from.
    pub(super) base_image: FileContent,
    /// The file tree in `base_image`.
    pub(super) initial: InitialTree,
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
    pub(super) error: Option<String>,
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

/// Converts a failure of the filesystem into a violation. Other errors are returned as `Err`.
pub(super) fn into_violation(error: Error) -> Result<FsViolation, Error> {
    error.into_step().map(|(kind, detail)| FsViolation { kind, detail, completed: None })
}

pub(super) fn read_tree(engine: &FsEngine, dir: &Path) -> Result<FileTree, Error> {
    match snapshot(dir, DirOwner::Brownout, &mut ByteSpool::new(engine.sandbox.dir())) {
        Ok(snapshot) => Ok(snapshot.tree),
        Err(SnapshotError::Spool { cause, .. }) => Err(engine.sandbox.scratch_error(cause).into()),
        Err(SnapshotError::Read { path, cause }) => Err(Error::step(
            "read",
            format!("./{}: {cause}", path.strip_prefix(dir).unwrap_or(&path).display()),
        )),
        Err(other) => Err(Error::step("read", other)),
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
    inspect: impl FnOnce(&mut Volume) -> Result<Option<FsViolation>, Error>,
) -> Result<Option<FsViolation>, Error> {
    let result = volume.mount_image(image).map_err(Error::from).and_then(|()| {
        let inspected = inspect(volume).and_then(|violation| match violation {
            None => write_and_sync(&volume.dir, "brownout-probe").during("write").map(|()| None),
            violation => Ok(violation),
        });
        let unmounted = volume.unmount();
        match inspected? {
            None => Ok(unmounted.and_then(|()| volume.run_checker()).map(|()| None)?),
            violation => Ok(violation),
        }
    });
    heartbeat(0);
    result.or_else(|error| into_violation(error).map(Some))
}

impl<'a> CrashHarness<'a> {
    pub(super) fn new(engine: &'a FsEngine, latency: Duration) -> Result<Self, Error> {
        let (sandbox, filesystem, size) =
            (&engine.sandbox, &engine.plan.filesystem, engine.volume_size(0));
        let mut recording_volume = RecordingVolume::create(sandbox, filesystem, size, latency)?;
        let work = recording_volume.volume.dir.join(WORK_DIR);
        fs::create_dir(&work).during("first write")?;
        FsWorkload::initial()
            .0
            .iter()
            .zip(INITIAL_KEY..)
            .try_for_each(|(op, key)| op.execute(&work, key))
            .during("first write")?;
        let tree = read_tree(engine, &work)?;
        let attrs = |path: &[u8]| {
            tree.lookup(path)
                .and_then(|inode| tree.node(inode))
                .map(|node| Attrs { mtime: None, ..(*node.attrs).clone() })
        };
        let initial = InitialTree::new(DefaultAttrs {
            file: attrs(b"f").unwrap_or_default(),
            dir: attrs(b"a").unwrap_or_default(),
        });
        let base = recording_volume.unmount()?;
        let volume = Volume::new(sandbox, filesystem, vec![ImageDisk::in_memory(sandbox, size)?])?;
        heartbeat(0);
        Ok(Self {
            engine,
            recording_volume,
            test_volume: volume,
            base_image: base,
            initial,
            counts: FsStateCounts::default(),
        })
    }

    /// Runs `ops` on the base image until one fails, and leaves the volume mounted. If `fault` is
    /// set, the disk fails from that log position on.
    pub(super) fn run_ops(
        &mut self,
        ops: &[FsOp],
        op_trace: &WorkloadTrace,
        fault: Option<u64>,
    ) -> Result<WorkloadRecording, Error> {
        self.recording_volume.mount_image(&self.base_image)?;
        let (recorder, work) = (
            self.recording_volume.recorder.clone(),
            self.recording_volume.volume.dir.join(WORK_DIR),
        );
        let (mut positions, mut failure) = (vec![recorder.position()], None);
        recorder.fail_from(fault)?;
        for (op, key) in ops.iter().zip(0..) {
            if fault.is_none() && is_stopping() {
                self.recording_volume.volume.unmount()?;
                return Err(Error::Stopped);
            }
            let done = op.execute(&work, key);
            if fault.is_none()
                && done.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::StorageFull)
            {
                return Err(Error::VolumeTooSmall(format!("`{op}` failed with ENOSPC")));
            }
            let done = done.during("workload").and_then(|()| match op.kind {
                FsOpKind::Remount => Ok(self.recording_volume.volume.remount()?),
                _ => Ok(()),
            });
            if let Err(error) = done {
                failure = Some(format!("`{op}` failed: {}", error.into_step()?.1));
                break;
            }
            positions.push(recorder.position());
            heartbeat(0);
        }
        let syncs = positions
            .windows(2)
            .zip(0..)
            .filter(|(_, index)| op_trace.is_sync(*index))
            .map(|(pair, _)| (pair[0], pair[1]));
        let trace = self.recording_volume.trace(&self.base_image, syncs)?;
        let mut counts = positions.iter().map(|&position| trace.log.count_at(position));
        Ok(WorkloadRecording {
            first_entry: counts.next().unwrap_or(0),
            op_ends: counts.collect(),
            trace,
            error: failure,
        })
    }

    /// Records `ops` and unmounts the volume. An operation that fails is an error.
    pub(super) fn record(
        &mut self,
        ops: &[FsOp],
        op_trace: &WorkloadTrace,
    ) -> Result<WorkloadRecording, Error> {
        let recording = self.run_ops(ops, op_trace, None)?;
        let unmounted = self.recording_volume.volume.unmount();
        recording.error.as_ref().map_or(Ok(()), |failure| Err(Error::step("workload", failure)))?;
        Ok(unmounted.map(|()| recording)?)
    }

    /// Records the writes made by mounting `image`, which recovers it, and unmounting it.
    pub(super) fn record_recovery(
        &mut self,
        image: &FileContent,
        reorders: bool,
    ) -> Result<BlockTrace, Error> {
        self.recording_volume.mount_image(image)?;
        self.recording_volume.volume.unmount()?;
        let mut trace = self.recording_volume.trace(image, [])?;
        trace.may_reorder &= reorders;
        Ok(trace)
    }

    /// Runs every test of a crash state on `image`. If `deletes_all`, also tests that every file
    /// can be deleted.
    pub(super) fn test_image(
        &mut self,
        image: &FileContent,
        verifier: &TreeVerifier<'_>,
        completed: RangeInclusive<usize>,
        deletes_all: bool,
    ) -> Result<Option<FsViolation>, Error> {
        let (engine, undecided) = (self.engine, &mut self.counts.undecided);
        let violation = test_mounted(&mut self.test_volume, image, |volume| {
            Ok(match verifier.verify(completed, &read_tree(engine, &volume.dir.join(WORK_DIR))?) {
                TreeResult::Forbidden(violation) => Some(violation),
                result => {
                    *undecided += u64::from(matches!(result, TreeResult::Undecided));
                    None
                }
            })
        })?;
        if violation.is_some() || !deletes_all {
            return Ok(violation);
        }
        // Delete on a fresh copy of the image, since deleting could hide damage from the checker.
        test_mounted(&mut self.test_volume, image, |volume| {
            fs::remove_dir_all(volume.dir.join(WORK_DIR)).during("removal").map(|()| None)
        })
    }
}
