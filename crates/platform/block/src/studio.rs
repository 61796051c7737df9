//! A volume whose writes are recorded, and what is known of how it flushes.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use brownout_model::Content;

use crate::{Dock, Entry, Error, Filesystem, Recorder, Tape, Volume};

/// How long each write takes, unless the user says.
pub const USUAL_LATENCY: Duration = Duration::from_micros(500);

/// It records one run after another, each from an image of the caller's.
pub struct Studio {
    /// On the recorded disk.
    pub volume: Volume,
    /// Beneath it.
    pub recorder: Recorder,
    /// Whether an `fsync` was seen to flush the disk.
    pub flushes: bool,
}

impl Studio {
    /// One with an empty filesystem of `size` bytes, which is mounted.
    pub fn open(
        dock: &Dock,
        filesystem: &Filesystem,
        size: u64,
        latency: Duration,
    ) -> Result<Self, Error> {
        let (recorder, disk) = Recorder::start(dock, size, latency)?;
        let mut volume = Volume::new(dock, filesystem, vec![disk])?;
        volume.format()?;
        recorder.rewind()?;
        volume.mount()?;
        let (probe, before) = (volume.dir.join("probe"), recorder.position());
        File::create_new(&probe)
            .and_then(|mut file| file.write_all(b"probe").and_then(|()| file.sync_all()))
            .and_then(|()| fs::remove_file(&probe))
            .map_err(|cause| Error::Step { step: "first write", said: cause.to_string() })?;
        let log = recorder.log()?;
        let flushes = log.entries[log.count_at(before)..].contains(&Entry::Flush);
        Ok(Self { volume, recorder, flushes })
    }

    /// Unmounts it, and returns its image.
    pub fn close(&mut self) -> Result<Content, Error> {
        self.volume.unmount()?;
        self.volume.disks[0].settle()?;
        self.volume.disks[0].content()
    }

    /// Mounts `image`, with an empty log. It must not be mounted.
    pub fn begin(&mut self, image: &Content) -> Result<(), Error> {
        self.volume.disks[0].load(image)?;
        self.recorder.rewind()?;
        self.volume.mount()
    }

    /// What has been written since `start` was mounted. `syncs` has the recorder's positions before and after each sync.
    ///
    /// Where a sync wrote and did not flush, writes out of order would damage the image, and a kernel may not mount that.
    pub fn tape(
        &self,
        start: &Content,
        syncs: impl IntoIterator<Item = (u64, u64)>,
    ) -> Result<Tape, Error> {
        let mut log = self.recorder.log()?;
        let is_honest = |(before, after): (u64, u64)| {
            let entries = &log.entries[log.count_at(before)..log.count_at(after)];
            entries.is_empty() || entries.contains(&Entry::Flush)
        };
        let description = &self.volume.description;
        let reorders =
            description.takes_damage() || (self.flushes && syncs.into_iter().all(is_honest));
        if description.drops_flushes {
            let flushes = log.entries.iter_mut().filter(|entry| **entry == Entry::Flush);
            flushes.for_each(|flush| *flush = Entry::Mark("a flush that was dropped".into()));
        }
        Ok(Tape::new(start.clone(), log, description.atomic_unit, reorders))
    }
}
