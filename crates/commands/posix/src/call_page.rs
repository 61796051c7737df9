//! A page of shared memory in which a worker records its current call, so that the main process can
//! name the call if the worker hangs or dies.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use brownout_sys::FileMapping;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const PAGE_BYTES: usize = 512;
const TIME_BYTES: usize = 8;

/// A reading of `CLOCK_MONOTONIC` in nanoseconds, which is comparable across processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct MonotonicTime(u64);

/// A worker's writable mapping of the page that names its current call.
pub(crate) struct CurrentCallSharedPage(RefCell<FileMapping>);

impl CurrentCallSharedPage {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        fs::write(path, [0; PAGE_BYTES])?;
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self(FileMapping::new(file.as_fd(), 0, PAGE_BYTES, true, true)?.into()))
    }

    /// Records that `call` is about to start, which counts as progress. Returns the time.
    pub(crate) fn begin_call(&self, call: &str) -> MonotonicTime {
        brownout_process::heartbeat();
        let now = clock_gettime(ClockId::Monotonic);
        let now = (now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned();
        let text = &call.as_bytes()[..call.len().min(PAGE_BYTES - TIME_BYTES - 1)];
        // The store is inside the page, so it cannot fail.
        let _ = self.0.borrow_mut().store(0, &[&now.to_le_bytes(), text, &[0]].concat());
        MonotonicTime(now)
    }
}

/// The start time and text of the last call in the page at `path`.
pub(crate) fn read(path: &Path) -> (MonotonicTime, String) {
    // brownout: allow(error-as-fact) a missing page means that the worker has made no call
    let page = fs::read(path).unwrap_or_default();
    let (time, text) = page.split_first_chunk::<TIME_BYTES>().unwrap_or((&[0; TIME_BYTES], &[]));
    let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
    (MonotonicTime(u64::from_le_bytes(*time)), String::from_utf8_lossy(text).into_owned())
}
