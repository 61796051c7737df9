//! A page of shared memory in which a worker records its progress and its current call. The main
//! process reads the page to detect a hang, and to name the call that hung.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use brownout_sys::FileMapping;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const PAGE_BYTES: usize = 512;
const TIME_BYTES: usize = 8;

/// A reading of `CLOCK_MONOTONIC` in nanoseconds, which is comparable across processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct MonotonicTime(u64);

impl MonotonicTime {
    pub(crate) fn now() -> Self {
        let now = clock_gettime(ClockId::Monotonic);
        Self((now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned())
    }
}

/// A worker's writable mapping of its heartbeat page.
pub(crate) struct HeartbeatPage(Mutex<FileMapping>);

impl HeartbeatPage {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        fs::write(path, [0; PAGE_BYTES])?;
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self(Mutex::new(FileMapping::new(file.as_fd(), 0, PAGE_BYTES, true, true)?)))
    }

    fn store(&self, at: usize, bytes: &[u8]) {
        // Every store is inside the page, so none can fail.
        let _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).store(at, bytes);
    }

    /// Records that the current call is making progress.
    pub(crate) fn beat(&self) {
        self.store(0, &MonotonicTime::now().0.to_le_bytes());
    }

    /// Records that `call` is about to start, and returns the time.
    pub(crate) fn begin_call(&self, call: &str) -> MonotonicTime {
        let (now, text) =
            (MonotonicTime::now(), &call.as_bytes()[..call.len().min(PAGE_BYTES - TIME_BYTES - 1)]);
        self.store(0, &[&now.0.to_le_bytes(), text, &[0]].concat());
        now
    }
}

/// The time of the last heartbeat in the page at `path`, and the last call.
pub(crate) fn read(path: &Path) -> (MonotonicTime, String) {
    // brownout: allow(error-as-fact) a missing page means no progress yet
    let page = fs::read(path).unwrap_or_default();
    let (time, text) = page.split_first_chunk::<TIME_BYTES>().unwrap_or((&[0; TIME_BYTES], &[]));
    let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
    (MonotonicTime(u64::from_le_bytes(*time)), String::from_utf8_lossy(text).into_owned())
}
