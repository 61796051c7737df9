//! Keeps reading a pipe or a log in the background, so that it neither fills up nor overflows.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How long the thread waits for data before it checks whether it is still needed.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// What is kept of the data that is read from a [`DrainedFile`].
pub(crate) trait Drain: Send + 'static {
    /// How long the thread pauses after reading, so that it reads a flood of data in batches.
    const PAUSE: Duration;

    /// Reads the data that is waiting in the non-blocking `file`.
    fn read_from(&mut self, file: &File);
}

/// A non-blocking file that a thread reads into a `T`, until this is dropped.
pub(crate) struct DrainedFile<T> {
    file: File,
    kept: Mutex<T>,
}

impl<T: Drain> DrainedFile<T> {
    pub(crate) fn start(file: File, kept: T) -> io::Result<Arc<Self>> {
        let this = Arc::new(Self { file, kept: Mutex::new(kept) });
        let weak = Arc::downgrade(&this);
        std::thread::Builder::new().spawn(move || {
            while let Some(this) = weak.upgrade() {
                // If `poll` fails, the read that follows still happens.
                let _ = poll(&mut [PollFd::new(&this.file, PollFlags::IN)], Some(&POLL_TIMEOUT));
                drop(this.catch_up());
                std::thread::sleep(T::PAUSE);
            }
        })?;
        Ok(this)
    }

    /// Reads the data that is waiting, and returns everything that is kept.
    pub(crate) fn catch_up(&self) -> MutexGuard<'_, T> {
        let mut kept = self.kept.lock();
        kept.read_from(&self.file);
        kept
    }
}
