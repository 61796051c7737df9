//! Combines a volume with a recorder, to turn each workload into a block trace.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use brownout_model::FileContent;

use crate::{
    BlockRecorder, BlockTrace, Error, FsSpec, FsStep, MountSandbox, Volume, WriteLogEntry,
};

/// The default latency of each write to a recorded disk.
pub const DEFAULT_LATENCY: Duration = Duration::from_micros(500);

/// A volume whose block writes are recorded. It is reused for many workloads, each of which starts
/// from an image that the caller provides.
pub struct RecordingVolume {
    /// The filesystem on the recorded disk.
    pub volume: Volume,
    /// The recorder of the volume's disk.
    pub recorder: BlockRecorder,
    /// Whether a trial `fsync` on this filesystem sent a flush to the disk.
    pub fsync_flushes: bool,
}

impl RecordingVolume {
    /// Formats and mounts an empty filesystem of `size` bytes, and tests whether `fsync` flushes.
    pub fn create(
        sandbox: &MountSandbox,
        filesystem: &FsSpec,
        size: u64,
        latency: Duration,
    ) -> Result<Self, Error> {
        let (recorder, disk) = BlockRecorder::start(sandbox, size, latency)?;
        let mut volume = Volume::new(sandbox, filesystem, vec![disk])?;
        volume.format()?;
        recorder.clear_log()?;
        volume.mount()?;
        let (probe, before) = (volume.dir.join("probe"), recorder.position());
        File::create_new(&probe)
            .and_then(|mut file| file.write_all(b"probe").and_then(|()| file.sync_all()))
            .and_then(|()| fs::remove_file(&probe))
            .map_err(|cause| Error::step_failed(FsStep::FirstWrite, cause))?;
        let log = recorder.log()?;
        let fsync_flushes = log.entries[log.count_at(before)..].contains(&WriteLogEntry::Flush);
        Ok(Self { volume, recorder, fsync_flushes })
    }

    /// Unmounts the volume, and returns its image.
    pub fn unmount(&mut self) -> Result<FileContent, Error> {
        self.volume.unmount()?;
        self.volume.disks[0].flush_cache()?;
        self.volume.disks[0].content()
    }

    /// Loads `image`, clears the log, and mounts the volume, which must be unmounted.
    pub fn mount_image(&mut self, image: &FileContent) -> Result<(), Error> {
        self.volume.disks[0].load(image)?;
        self.recorder.clear_log()?;
        self.volume.mount()
    }

    /// Returns the trace of the writes since the image `start` was mounted. `syncs` has the
    /// recorder's positions before and after each sync.
    ///
    /// If any sync wrote without flushing, reordered writes could corrupt the image. The trace then
    /// forbids reordering, unless it is safe to mount damaged images here.
    pub fn trace(
        &self,
        start: &FileContent,
        syncs: impl IntoIterator<Item = (u64, u64)>,
    ) -> Result<BlockTrace, Error> {
        let mut log = self.recorder.log()?;
        let is_flushed = |(before, after): (u64, u64)| {
            let entries = &log.entries[log.count_at(before)..log.count_at(after)];
            entries.is_empty() || entries.contains(&WriteLogEntry::Flush)
        };
        let description = &self.volume.description;
        let may_reorder = description.may_mount_damaged()
            || (self.fsync_flushes && syncs.into_iter().all(is_flushed));
        if description.drops_flushes {
            for flush in log.entries.iter_mut().filter(|entry| **entry == WriteLogEntry::Flush) {
                *flush = WriteLogEntry::Mark("a flush that was dropped".into());
            }
        }
        Ok(BlockTrace::new(start.clone(), log, description.atomic_unit, may_reorder))
    }
}
