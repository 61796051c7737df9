//! [`Counted`], a wrapper that counts the calls made on any filesystem.

use std::fs::TryLockError;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::allocator::{self, CountingPause};
use super::receipt::FILE_WORK_KINDS;
use super::{Receipt, Work};
use crate::{Contract, DirEntry, File, Fs, Metadata, OpenOptions};

#[derive(Debug, Default)]
struct WorkCounters([AtomicU64; FILE_WORK_KINDS]);

impl WorkCounters {
    /// Counts a call that is about to be made. While the returned guard lives, the backend's
    /// allocations are not counted.
    fn call(&self, work: Work) -> CountingPause {
        self.0[work as usize].fetch_add(1, Ordering::Relaxed);
        CountingPause::new()
    }

    fn bytes(&self, work: Work, moved: io::Result<usize>) -> io::Result<usize> {
        self.0[work as usize].fetch_add(*moved.as_ref().unwrap_or(&0) as u64, Ordering::Relaxed);
        moved
    }
}

/// Wraps a filesystem and counts its [`Work`]. Clones and open files share the same counts.
#[derive(Clone, Debug)]
pub struct Counted<F> {
    fs: F,
    counters: Arc<WorkCounters>,
}

/// An open file of a [`Counted`] filesystem.
#[derive(Debug)]
pub struct CountedFile<T> {
    file: T,
    counters: Arc<WorkCounters>,
}

impl<F> Counted<F> {
    /// Wraps `fs`.
    pub fn new(fs: F) -> Self {
        Self { fs, counters: Arc::default() }
    }

    /// The counts of all filesystem work so far.
    pub fn receipt(&self) -> Receipt {
        let file_counts = self.counters.0.each_ref().map(|count| count.load(Ordering::Relaxed));
        Receipt { file_counts, allocated: None }
    }

    /// Runs `work`, and returns its output with a receipt for what was done while it ran.
    ///
    /// Filesystem calls are counted on every thread. Allocations are counted only on this thread,
    /// and not inside the backend.
    pub fn measure<T>(&self, work: impl FnOnce() -> T) -> (T, Receipt) {
        let before = self.receipt().file_counts;
        let ((output, allocated), after) = (allocator::measure(work), self.receipt().file_counts);
        let file_counts = std::array::from_fn(|index| after[index] - before[index]);
        (output, Receipt { file_counts, allocated })
    }
}

macro_rules! count {
    ($($work:ident: $method:ident($($path:ident),+) -> $output:ty),+) => {$(
        fn $method(&self, $($path: impl AsRef<Path>),+) -> io::Result<$output> {
            let _pause = self.counters.call(Work::$work);
            self.fs.$method($($path),+)
        }
    )+};
}

impl<F: Fs> Fs for Counted<F> {
    type File = CountedFile<F::File>;

    fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<Self::File> {
        let _pause = self.counters.call(Work::Opens);
        let file = self.fs.open_with(path, options)?;
        Ok(CountedFile { file, counters: Arc::clone(&self.counters) })
    }

    fn contract(&self) -> Contract {
        self.fs.contract()
    }

    count!(
        Probes: metadata(path) -> Metadata,
        Probes: symlink_metadata(path) -> Metadata,
        Probes: read_link(path) -> PathBuf,
        Listings: read_dir(path) -> Vec<DirEntry>,
        Links: create_dir(path) -> (),
        Links: hard_link(original, link) -> (),
        Links: symlink(target, link) -> (),
        Renames: rename(from, to) -> (),
        Removes: remove_file(path) -> (),
        Removes: remove_dir(path) -> (),
        DirectorySyncs: sync_dir(path) -> ()
    );
}

impl<T: File> File for CountedFile<T> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let _pause = self.counters.call(Work::Reads);
        self.counters.bytes(Work::ReadBytes, self.file.read_at(buffer, offset))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let _pause = self.counters.call(Work::Writes);
        self.counters.bytes(Work::WrittenBytes, self.file.write_at(bytes, offset))
    }

    fn size(&self) -> io::Result<u64> {
        let _pause = self.counters.call(Work::Probes);
        self.file.size()
    }

    fn set_len(&self, size: u64) -> io::Result<()> {
        let _pause = self.counters.call(Work::Writes);
        self.file.set_len(size)
    }

    fn sync_all(&self) -> io::Result<()> {
        let _pause = self.counters.call(Work::FileSyncs);
        self.file.sync_all()
    }

    fn sync_data(&self) -> io::Result<()> {
        let _pause = self.counters.call(Work::FileSyncs);
        self.file.sync_data()
    }

    fn lock(&self) -> io::Result<()> {
        self.file.lock()
    }

    fn lock_shared(&self) -> io::Result<()> {
        self.file.lock_shared()
    }

    fn try_lock(&self) -> Result<(), TryLockError> {
        self.file.try_lock()
    }

    fn try_lock_shared(&self) -> Result<(), TryLockError> {
        self.file.try_lock_shared()
    }

    fn unlock(&self) -> io::Result<()> {
        self.file.unlock()
    }
}

impl<T: Read> Read for CountedFile<T> {
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let _pause = self.counters.call(Work::Reads);
        self.counters.bytes(Work::ReadBytes, self.file.read(buffer))
    }

    #[track_caller]
    fn read_to_end(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let _pause = self.counters.call(Work::Reads);
        self.counters.bytes(Work::ReadBytes, self.file.read_to_end(bytes))
    }
}

impl<T: Write> Write for CountedFile<T> {
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _pause = self.counters.call(Work::Writes);
        self.counters.bytes(Work::WrittenBytes, self.file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl<T: Seek> Seek for CountedFile<T> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
