//! `crash --on`: runs the workload on a real filesystem, and takes the crash states from its crash
//! images.
//!
//! Each image is mounted, so that the filesystem recovers, and its files are read. The resulting
//! tree is then matched to a modelled crash of the trace that leaves the same files, so that a
//! failure can be explained in terms of the workload's operations.

mod floor;
mod supervisor;

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use brownout_base::{Reporter, Rng, Status};
use brownout_block::{
    BlockCrash, BlockTrace, CrashImagePool, DEFAULT_LATENCY, FsSpec, MountSandbox, RecordingVolume,
    Volume, write_image,
};
use brownout_explore::{MountedCrashImageStates, RealFsCrashState, floor_points};
use brownout_model::{
    Change, CrashPoint, CrashReachability, CrashRules, DurabilityPoints, FileContent, FileTree,
    OpId, PersistenceModel, Timeline,
};
use brownout_process::{SubprocessError, heartbeat};
use brownout_record::OpPositionSampler;
use brownout_report::Run;
use brownout_sys::interrupt;
use parking_lot::Mutex;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

pub(crate) use self::supervisor::run_in_child;
use crate::prepare::PreparedTest;
use crate::workspace::CrashWorkspace;
use crate::{CrashOptions, Error, RealFsOptions, Result};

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
    name: String,
    pub(crate) model: PersistenceModel,
    size: u64,
    block_trace: BlockTrace,
    /// For each traced operation, the number of entries in the block log when it finished.
    log_positions: Vec<usize>,
}

/// The distinct states that mounting a workload's crash images revealed.
pub(crate) struct RealFsCrashStates {
    filesystem: String,
    states: Vec<RealFsCrashState>,
    /// For each state, one block-level crash that produces it.
    crashes: Vec<BlockCrash>,
    /// The number of images in the coverage floor, and how many of those were mounted.
    floor_images: (u64, u64),
}

impl RealFsCrashStates {
    pub(crate) fn as_real_crashes(&self) -> MountedCrashImageStates<'_> {
        let Self { filesystem, states, floor_images, .. } = self;
        MountedCrashImageStates { filesystem, states, floor_images: *floor_images }
    }
}

impl WorkloadVolume {
    /// Creates and mounts a new volume. [`Self::bind`] then attaches it to the data directory.
    pub(crate) fn new(workspace: &CrashWorkspace, options: &RealFsOptions) -> Result<Self> {
        let (size, mount_options) = (options.size, options.mount_options.clone());
        let filesystem =
            FsSpec { options: mount_options, size, ..FsSpec::find(&options.filesystem)? };
        filesystem.validate_size()?;
        let size = filesystem.size_for(&filesystem.description()?, DEFAULT_SIZE);
        let sandbox = MountSandbox::enter(workspace.root(), |_| {})?;
        let recording = RecordingVolume::create(&sandbox, &filesystem, size, DEFAULT_LATENCY)?;
        fs::create_dir(recording.volume.dir.join(DATA_DIR))
            .map_err(|cause| workspace.scratch_error(cause))?;
        let bind_mount = BindMountGuard(workspace.data_dir().to_owned());
        Ok(Self { sandbox, filesystem, recording, bind_mount, start: FileContent::default() })
    }

    /// The directory on the volume that holds the data.
    pub(crate) fn data_dir(&self) -> PathBuf {
        self.recording.volume.dir.join(DATA_DIR)
    }

    /// Bind-mounts the volume's data over the data directory.
    pub(crate) fn bind(&self) -> Result<()> {
        Ok(mount_bind(self.data_dir(), &self.bind_mount.0)
            .map_err(|cause| self.sandbox.scratch_error(cause.into()))?)
    }

    fn close(&mut self) -> Result<FileContent> {
        drop(BindMountGuard(self.bind_mount.0.clone()));
        Ok(self.recording.unmount()?)
    }

    /// Makes the current contents durable and starts logging. Returns a clock that reads the
    /// position in the block log.
    pub(crate) fn start_recording(&mut self) -> Result<OpPositionSampler> {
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
    ) -> Result<WorkloadBlockLog> {
        let stamp = |point: CrashPoint| point.last_op().map_or(0, |op| clock_values[op.index()]);
        let is_sync =
            |&op: &OpId| matches!(timeline.change(op), Change::Sync { .. } | Change::SyncAll);
        // A synchronous write's sync has the same clock value as the write.
        let began = |op: OpId| timeline.trace().ops[op.index()].began;
        let syncs = timeline.ops().filter(is_sync).map(|op| (stamp(began(op)), stamp(op.after())));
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
        heartbeat();
        let log_positions = clock_values.iter().map(|&at| block_trace.log.count_at(at)).collect();
        let description = &self.recording.volume.description;
        Ok(WorkloadBlockLog {
            name: description.name.clone(),
            model: description.model,
            size: last.size(),
            sandbox: self.sandbox,
            filesystem: self.filesystem,
            block_trace,
            log_positions,
        })
    }
}

/// Matches a recovered `tree` to a modelled crash at `point` or shortly after, if there is one.
fn match_to_model(
    durability: &DurabilityPoints<'_>,
    point: CrashPoint,
    tree: &FileTree,
    is_in_floor: bool,
) -> RealFsCrashState {
    let timeline = durability.timeline();
    let mut later = (point.0..=timeline.end().0.min(point.0 + LOOK_AHEAD))
        .map(CrashPoint)
        .take_while(|&later| timeline.acked_at(later) == timeline.acked_at(point));
    let model_crash = later.find_map(|point| match durability.reachability(point, tree) {
        CrashReachability::Allowed(crash) => Some(crash),
        _ => None,
    });
    RealFsCrashState { point, model_crash: model_crash.ok_or_else(|| tree.clone()), is_in_floor }
}

impl WorkloadBlockLog {
    /// Mounts the image that `crash` leaves, and reads the data directory from it.
    fn mount_and_read(
        &self,
        workspace: &CrashWorkspace,
        volume: &mut Volume,
        crash: &BlockCrash,
    ) -> Result<FileTree> {
        let classify = |error: brownout_block::Error| match error {
            brownout_block::Error::StepFailed { .. } => Error::FsRecoveryFailed(error.to_string()),
            other => other.into(),
        };
        let read_tree = |volume: &mut Volume| workspace.snapshot(&volume.dir.join(DATA_DIR));
        let image = self.block_trace.image(crash);
        let (read, unmounted) = volume.inspect_image(&image, read_tree).map_err(classify)?;
        unmounted.map_err(classify)?;
        Ok(read.map_err(|error| Error::FsRecoveryFailed(error.to_string()))?.tree)
    }

    /// Chooses the crash images to mount, starting with the coverage floor. Also returns the size
    /// of the whole floor.
    fn choose_crashes(
        &self,
        timeline: &Timeline,
        rules: CrashRules,
        options: &CrashOptions,
    ) -> Result<(Vec<BlockCrash>, usize)> {
        let explore = &options.explore;
        let points = floor_points(timeline, rules, explore)?;
        let mut crashes = floor::crashes(&self.block_trace, &self.log_positions, &points);
        let floor_size = crashes.len();
        let required =
            (floor_size * usize::from(explore.min_coverage.unwrap_or(100))).div_ceil(100);
        let max_images =
            explore.max_states.map_or(DEFAULT_IMAGES.max(required), |max| max as usize);
        let in_floor: HashSet<BlockCrash> = crashes.iter().cloned().collect();
        let sample =
            self.block_trace.sample_crashes(0, max_images, &mut Rng::new(options.seed, "images"));
        crashes.extend(sample.into_iter().filter(|crash| !in_floor.contains(crash)));
        crashes.truncate(max_images);
        Ok((crashes, floor_size))
    }

    /// Mounts the crash images of `test`, and returns their distinct states.
    pub(crate) fn mount_images(
        &self,
        test: &PreparedTest,
        options: &CrashOptions,
        reporter: &Reporter,
    ) -> Result<RealFsCrashStates> {
        let PreparedTest { workspace, timeline, scenario, ready_at, .. } = test;
        let (crashes, floor_size) = self.choose_crashes(timeline, scenario.rules, options)?;
        let durability = DurabilityPoints::new(timeline, scenario.rules);
        let seen = Mutex::new(HashSet::new());
        let progress = reporter.progress("mounting crash images", Some(crashes.len() as u64));
        let new_states = |volume: &mut Volume, &(index, crash): &(usize, &BlockCrash)| {
            if interrupt::is_requested() {
                return Err(Error::from(SubprocessError::Interrupted));
            }
            // Images beyond the floor may use only half the time, leaving the rest for checks.
            let is_in_floor = index < floor_size;
            let spent = ready_at.elapsed() * if is_in_floor { 1 } else { 2 };
            if options.explore.max_time.is_some_and(|max_time| spent >= max_time) {
                return Ok(None);
            }
            let tree = self.mount_and_read(workspace, volume, crash)?;
            let points = crash.crash_points(&self.log_positions);
            let mut states = Vec::new();
            for point in [*points.end(), *points.start()] {
                let key = (tree.digest(), timeline.acked_at(point), timeline.epoch_at(point));
                if seen.lock().insert(key) {
                    states.push((index, match_to_model(&durability, point, &tree, is_in_floor)));
                }
            }
            progress.advance();
            Ok(Some(states))
        };
        let image_loop = CrashImagePool {
            sandbox: &self.sandbox,
            filesystem: &self.filesystem,
            image_bytes: self.size,
            max_threads: (options.jobs.get() * 4).min(64),
        };
        let per_image = image_loop.run(&Vec::from_iter(crashes.iter().enumerate()), new_states)?;
        drop(progress);
        let images = per_image.len();
        reporter.count("images_mounted_count", images as u64);
        let mut message = format!(
            "replaying {}'s {} block writes and flushes reproduces the disk image, and {images} \
             crash images were mounted",
            self.name,
            self.block_trace.log.entries.len()
        );
        if !self.block_trace.may_reorder {
            message += ". A sync did not flush the disk, so writes are not reordered";
        }
        reporter.simple_check("recording/blocks", Status::Pass, message);
        let mut found: Vec<(usize, RealFsCrashState)> = per_image.into_iter().flatten().collect();
        found.sort_by_key(|(index, state)| (!state.is_in_floor, state.point, *index));
        Ok(RealFsCrashStates {
            filesystem: self.name.clone(),
            crashes: found.iter().map(|(index, _)| crashes[*index].clone()).collect(),
            states: found.into_iter().map(|(_, state)| state).collect(),
            floor_images: (floor_size as u64, images.min(floor_size) as u64),
        })
    }

    /// Saves the disk image of `state` in the evidence. Returns a note with its path and lost
    /// writes.
    pub(crate) fn save_image(&self, images: &RealFsCrashStates, state: usize, run: &Run) -> String {
        let crash = &images.crashes[state];
        let save = || -> Result<PathBuf, Box<dyn std::error::Error>> {
            let name = format!("{}-state-{}.img", self.name.replace('/', "-"), state + 1);
            let path = run.evidence_dir()?.join(name);
            write_image(&self.block_trace.image(crash), &File::create(&path)?)?;
            Ok(path)
        };
        let saved = match save() {
            Ok(path) => format!("{} (mount it, and look in \"{DATA_DIR}\")", path.display()),
            Err(error) => format!("the image cannot be saved: {error}"),
        };
        format!("{saved}\nlost writes: {}", self.block_trace.describe_losses(crash).join("\n"))
    }
}
