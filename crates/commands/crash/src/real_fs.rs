//! `crash --on`: runs the workload on a real filesystem, and takes the crash states from its crash
//! images.
//!
//! Each image is mounted, so that the filesystem recovers, and its files are read. The resulting
//! tree is then matched to a modelled crash of the trace that leaves the same files, so that a
//! failure can be explained in terms of the workload's operations.

mod floor;
mod watchdog;

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_base::{Rng, Status};
use brownout_block::{
    BlockCrash, BlockTrace, DEFAULT_LATENCY, FsSpec, ImageDisk, MountSandbox, RecordingVolume,
    Volume, write_image,
};
use brownout_dirtree::{DirOwner, snapshot};
use brownout_explore::{RealCrashState, floor_points};
use brownout_model::{
    Change, CrashPoint, CrashRules, Durability, FileContent, FileTree, OpId, PersistenceModel,
    Reachability, Timeline,
};
use brownout_process::ReaperError;
use brownout_record::OpClock;
use brownout_report::Run;
use brownout_sys::interrupt;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

pub(crate) use self::watchdog::Watchdog;
use crate::workspace::CrashWorkspace;
use crate::{CrashOptions, Error, RealFsOptions};

const DEFAULT_SIZE: u64 = 1 << 30;
/// The default number of crash images. It is lower than the default number of modelled states,
/// because most images differ only in ways that no file shows.
const DEFAULT_IMAGES: usize = 500;
/// A store to a mapping or another thread's call can reach the disk up to this many operations
/// before it appears in the trace.
const LOOK_AHEAD: u32 = 16;
const DATA_DIR: &str = "data";

/// A real filesystem whose block writes are logged. It backs the data directory while `--on`
/// records the workload.
pub(crate) struct WorkloadVolume {
    sandbox: MountSandbox,
    filesystem: FsSpec,
    recording: RecordingVolume,
    bind_mount: BindMountGuard,
    start: FileContent,
}

/// Unmounts whatever is bind-mounted at the data directory's path when dropped.
struct BindMountGuard(PathBuf);

impl Drop for BindMountGuard {
    fn drop(&mut self) {
        // Ignore the error: nothing may be mounted there.
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// The block writes of a workload that ran on a real filesystem, from which crash images are built.
pub(crate) struct WorkloadBlockLog {
    sandbox: MountSandbox,
    filesystem: FsSpec,
    pub(crate) name: String,
    pub(crate) model: PersistenceModel,
    mounts_clones: bool,
    size: u64,
    block_trace: BlockTrace,
    /// For each traced operation, the number of entries in the block log when it finished.
    log_positions: Vec<usize>,
    /// For each distinct crash state, one block-level crash that produces it.
    crashes: Vec<BlockCrash>,
    /// The number of images in the coverage floor, and how many of those were mounted.
    pub(crate) floor_images: (u64, u64),
}

impl WorkloadVolume {
    /// Creates and mounts a new volume. [`Self::bind`] then attaches it to the data directory.
    pub(crate) fn new(workspace: &CrashWorkspace, options: &RealFsOptions) -> Result<Self, Error> {
        let filesystem = FsSpec {
            options: options.mount_options.clone(),
            size: options.size,
            ..FsSpec::find(&options.filesystem)?
        };
        filesystem.validate_size()?;
        let size = filesystem.size_for(&filesystem.description()?, DEFAULT_SIZE);
        let sandbox = MountSandbox::enter(workspace.root(), |_| {})?;
        let recording = RecordingVolume::create(&sandbox, &filesystem, size, DEFAULT_LATENCY)?;
        fs::create_dir(recording.volume.dir.join(DATA_DIR))
            .map_err(|cause| workspace.scratch_error(cause))?;
        Ok(Self {
            sandbox,
            filesystem,
            recording,
            bind_mount: BindMountGuard(workspace.data_dir().to_owned()),
            start: FileContent::default(),
        })
    }

    /// The directory on the volume that holds the data.
    pub(crate) fn data_dir(&self) -> PathBuf {
        self.recording.volume.dir.join(DATA_DIR)
    }

    /// Bind-mounts the volume's data over the data directory.
    pub(crate) fn bind(&self) -> Result<(), Error> {
        Ok(mount_bind(self.data_dir(), &self.bind_mount.0)
            .map_err(|cause| self.sandbox.scratch_error(cause.into()))?)
    }

    fn close(&mut self) -> Result<FileContent, Error> {
        drop(BindMountGuard(self.bind_mount.0.clone()));
        Ok(self.recording.unmount()?)
    }

    /// Makes the current contents durable and starts logging. Returns a clock that reads the
    /// position in the block log.
    pub(crate) fn start_recording(&mut self) -> Result<OpClock, Error> {
        self.start = self.close()?;
        self.recording.mount_image(&self.start)?;
        self.bind()?;
        let recorder = self.recording.recorder.clone();
        Ok(Arc::new(move || recorder.position()))
    }

    /// Unmounts the volume and returns its block log. `clock_values` gives the log position at each
    /// traced operation.
    pub(crate) fn finish(
        mut self,
        timeline: &Timeline,
        clock_values: &[u64],
    ) -> Result<WorkloadBlockLog, Error> {
        let stamp = |point: CrashPoint| point.last_op().map_or(0, |op| clock_values[op.index()]);
        let is_sync =
            |&op: &OpId| matches!(timeline.change(op), Change::Sync { .. } | Change::SyncAll);
        // A synchronous write's sync has the same clock value as the write.
        let syncs = timeline
            .ops()
            .filter(is_sync)
            .map(|op| (stamp(timeline.trace().ops[op.index()].began), stamp(op.after())));
        // Also cover power failures after the workload: when another program's sync has committed
        // the journal, and during the remaining writeback.
        File::create_new(self.recording.volume.dir.join("bystander"))
            .and_then(|file| file.sync_all())
            .map_err(|cause| self.sandbox.scratch_error(cause))?;
        let last = self.close()?;
        let block_trace = self.recording.trace(&self.start, syncs)?;
        if block_trace.image(&block_trace.lossless_crash()).digest() != last.digest()
            || last.digest() == self.start.digest()
        {
            return Err(Error::WritesNotRecorded);
        }
        let (clock_values, description) = (
            clock_values.iter().map(|&stamp| block_trace.log.count_at(stamp)).collect(),
            &self.recording.volume.description,
        );
        Ok(WorkloadBlockLog {
            name: description.name.clone(),
            model: description.model,
            mounts_clones: description.mounts_clones,
            size: last.size(),
            sandbox: self.sandbox,
            filesystem: self.filesystem,
            block_trace,
            log_positions: clock_values,
            crashes: Vec::new(),
            floor_images: (0, 0),
        })
    }
}

/// Matches a recovered `tree` to a modelled crash at `point` or shortly after, if there is one.
fn match_to_model(
    durability: &Durability<'_>,
    point: CrashPoint,
    tree: &FileTree,
    is_in_floor: bool,
) -> RealCrashState {
    let timeline = durability.timeline();
    let later = (point.0..=timeline.end().0.min(point.0 + LOOK_AHEAD))
        .map(CrashPoint)
        .take_while(|&later| timeline.acked_at(later) == timeline.acked_at(point));
    let model_crash = later.into_iter().find_map(|point| {
        if let Reachability::Allowed(model_crash) = durability.reachability(point, tree) {
            Some(model_crash)
        } else {
            None
        }
    });
    RealCrashState { point, model_crash: model_crash.ok_or_else(|| tree.clone()), is_in_floor }
}

impl WorkloadBlockLog {
    /// Mounts the image that `crash` leaves, and reads the data directory from it.
    fn mount_and_read(
        &self,
        workspace: &CrashWorkspace,
        volume: &mut Volume,
        crash: &BlockCrash,
    ) -> Result<FileTree, Error> {
        let classify = |error: brownout_block::Error| match error {
            brownout_block::Error::StepFailed { .. } => Error::FsRecoveryFailed(error.to_string()),
            other => other.into(),
        };
        volume.mount_image(&self.block_trace.image(crash)).map_err(classify)?;
        let read = snapshot(&volume.dir.join(DATA_DIR), DirOwner::Brownout, &mut workspace.spool());
        volume.unmount().map_err(classify)?;
        Ok(read.map_err(|error| Error::FsRecoveryFailed(error.to_string()))?.tree)
    }

    /// Chooses the crash images to mount, starting with the coverage floor. Also returns the size
    /// of the whole floor.
    fn choose_crashes(
        &self,
        timeline: &Timeline,
        rules: CrashRules,
        options: &CrashOptions,
    ) -> Result<(Vec<BlockCrash>, usize), Error> {
        let explore = &options.explore;
        let points = floor_points(timeline, rules, explore)?;
        let mut crashes = floor::crashes(&self.block_trace, &self.log_positions, &points);
        let floor_size = crashes.len();
        let required =
            (floor_size * usize::from(explore.min_coverage.unwrap_or(100))).div_ceil(100);
        let max_images = explore
            .max_states
            .map_or(DEFAULT_IMAGES.max(required), |max_images| max_images as usize);
        let in_floor: HashSet<BlockCrash> = crashes.iter().cloned().collect();
        let sample =
            self.block_trace.sample_crashes(0, max_images, &mut Rng::new(options.seed, "images"));
        crashes.extend(sample.into_iter().filter(|crash| !in_floor.contains(crash)));
        crashes.truncate(max_images);
        Ok((crashes, floor_size))
    }

    /// Mounts the crash images and returns their distinct states. `--max-time` counts from
    /// `started`.
    pub(crate) fn collect_states(
        &mut self,
        workspace: &CrashWorkspace,
        timeline: &Timeline,
        rules: CrashRules,
        (options, started): (&CrashOptions, Instant),
        (reporter, heartbeat): (&brownout_base::Reporter, &(dyn Fn() + Sync)),
    ) -> Result<Vec<RealCrashState>, Error> {
        let (explore, jobs) = (&options.explore, options.jobs);
        let (crashes, floor_size) = self.choose_crashes(timeline, rules, options)?;
        // Images beyond the coverage floor may use only half the time, leaving the rest for checks.
        let has_time = |index: usize| {
            let limit = |time: Duration| if index < floor_size { time } else { time / 2 };
            explore.max_time.is_none_or(|time| started.elapsed() < limit(time))
        };
        let mounted = AtomicUsize::new(0);
        let (durability, next, seen) = (
            Durability::new(timeline, rules),
            AtomicUsize::new(0),
            std::sync::Mutex::new(HashSet::new()),
        );
        let progress = reporter.progress("mounting crash images", Some(crashes.len() as u64));
        let work = || -> Result<Vec<(usize, RealCrashState)>, Error> {
            let (mut volume, mut states) = (
                Volume::new(
                    &self.sandbox,
                    &self.filesystem,
                    vec![ImageDisk::in_memory(&self.sandbox, self.size)?],
                )?,
                Vec::new(),
            );
            while has_time(next.load(Ordering::Relaxed))
                && let index = next.fetch_add(1, Ordering::Relaxed)
                && let Some(crash) = crashes.get(index)
            {
                if interrupt::is_requested() {
                    return Err(ReaperError::Interrupted.into());
                }
                let (tree, points) = (
                    self.mount_and_read(workspace, &mut volume, crash)?,
                    crash.crash_points(&self.log_positions),
                );
                let is_new = |point: &CrashPoint| {
                    seen.lock().is_ok_and(|mut seen| {
                        seen.insert((
                            tree.digest(),
                            timeline.acked_at(*point),
                            timeline.epoch_at(*point),
                        ))
                    })
                };
                states.extend([*points.end(), *points.start()].into_iter().filter(is_new).map(
                    |point| (index, match_to_model(&durability, point, &tree, index < floor_size)),
                ));
                mounted.fetch_add(1, Ordering::Relaxed);
                progress.advance();
                heartbeat();
            }
            Ok(states)
        };
        let threads_wanted =
            if self.mounts_clones { (jobs.get() * 4).min(crashes.len()).min(64) } else { 1 };
        let shares: Result<Vec<_>, Error> = std::thread::scope(|scope| {
            let work = || work().inspect_err(|_| next.store(crashes.len(), Ordering::Relaxed));
            let threads: Vec<_> = (0..threads_wanted).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        });
        drop(progress);
        let mut found: Vec<(usize, RealCrashState)> = shares?.into_iter().flatten().collect();
        found.sort_by_key(|(index, state)| (!state.is_in_floor, state.point, *index));
        let images = mounted.into_inner();
        self.floor_images = (floor_size as u64, images.min(floor_size) as u64);
        reporter.count("images_mounted_count", images as u64);
        let order = if self.block_trace.may_reorder {
            ""
        } else {
            ". A sync did not flush the disk, so writes are not reordered"
        };
        let message = format!(
            "replaying {}'s {} block writes and flushes reproduces the disk image, and {images} crash images were mounted{order}",
            self.name,
            self.block_trace.log.entries.len()
        );
        reporter.simple_check("recording/blocks", Status::Pass, message);
        self.crashes = found.iter().map(|(index, _)| crashes[*index].clone()).collect();
        Ok(found.into_iter().map(|(_, state)| state).collect())
    }

    /// Saves the disk image of `state` in the evidence. Returns a note with its path and lost
    /// writes.
    pub(crate) fn save_image(&self, state: usize, run: &Run) -> String {
        let crash = &self.crashes[state];
        let write = |dir: &Path| {
            let path = dir.join(format!("{}-state-{}.img", self.name.replace('/', "-"), state + 1));
            let written = File::create(&path)
                .and_then(|file| write_image(&self.block_trace.image(crash), &file));
            written.map_or_else(
                |cause| format!("the image cannot be saved: {cause}"),
                |()| format!("{} (mount it, and look in \"{DATA_DIR}\")", path.display()),
            )
        };
        let saved = run
            .evidence_dir()
            .map_or_else(|error| format!("the image cannot be saved: {error}"), |dir| write(&dir));
        format!("{saved}\nlost writes: {}", self.block_trace.describe_losses(crash).join("\n"))
    }
}
