//! The loop over crash images: mounts each image on a scratch volume and passes it to the caller.

use std::io;

use brownout_base::ThreadPool;
use brownout_model::FileContent;

use crate::{Error, FsSpec, ImageDisk, MountSandbox, Volume};

impl Volume {
    /// Creates an unformatted volume on a disk of `size` bytes in memory, for mounting images.
    pub fn in_memory(sandbox: &MountSandbox, spec: &FsSpec, size: u64) -> Result<Self, Error> {
        Self::new(sandbox, spec, vec![ImageDisk::in_memory(sandbox, size)?])
    }

    /// Mounts `image`, which makes the filesystem recover, calls `inspect`, and unmounts the image.
    /// Returns the result of `inspect` and the result of the unmount, so that a failed unmount does
    /// not hide what `inspect` found.
    pub fn inspect_image<R>(
        &mut self,
        image: &FileContent,
        inspect: impl FnOnce(&mut Self) -> R,
    ) -> Result<(R, Result<(), Error>), Error> {
        self.mount_image(image)?;
        Ok((inspect(self), self.unmount()))
    }
}

/// Tests many crash images in parallel, with one in-memory volume for each thread.
pub struct CrashImagePool<'a> {
    /// The sandbox in which the volumes are mounted.
    pub sandbox: &'a MountSandbox,
    /// The filesystem that the images hold.
    pub filesystem: &'a FsSpec,
    /// The size of each image in bytes.
    pub image_bytes: u64,
    /// The most threads to use. A filesystem that cannot mount two copies of a volume gets one.
    pub max_threads: usize,
}

impl CrashImagePool<'_> {
    /// Calls `test` with a free volume for each of `crashes`, starting them in order, and returns
    /// the results. No further crash is started once `test` has returned an error or `None`.
    pub fn run<T: Sync, R: Send, E: Send + From<Error>>(
        &self,
        crashes: &[T],
        test: impl Fn(&mut Volume, &T) -> Result<Option<R>, E> + Sync,
    ) -> Result<Vec<R>, E> {
        let threads =
            if self.filesystem.description()?.mounts_clones { self.max_threads } else { 1 };
        // Each thread creates its own volume, because that is slow.
        let mut volumes: Vec<Option<Volume>> = (0..threads.max(1)).map(|_| None).collect();
        let work = |slot: &mut Option<Volume>, crash: &T| match slot {
            Some(volume) => test(volume, crash),
            None => {
                let volume = Volume::in_memory(self.sandbox, self.filesystem, self.image_bytes)?;
                test(slot.insert(volume), crash)
            }
        };
        let results = ThreadPool::new(&mut volumes)
            .map_until(crashes, work, |result| !matches!(result, Ok(Some(_))))
            .map_err(|cause: io::Error| self.sandbox.scratch_error(cause))?;
        results.into_iter().filter_map(Result::transpose).collect()
    }
}
