//! How a worker shows that it is getting on, and what it was doing if it stops: a page that it shares with the suite.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use brownout_sys::Mapping;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const BYTES: usize = 512;
const TIME_BYTES: usize = 8;

/// A time that all processes agree on, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Moment(u64);

impl Moment {
    pub(crate) fn now() -> Self {
        let now = clock_gettime(ClockId::Monotonic);
        Self((now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned())
    }
}

pub(crate) struct Pulse(Mutex<Mapping>);

impl Pulse {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        fs::write(path, [0; BYTES])?;
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self(Mutex::new(Mapping::new(file.as_fd(), 0, BYTES, true, true)?)))
    }

    fn store(&self, at: usize, bytes: &[u8]) {
        // Every store is inside the page, so none can fail.
        let _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).store(at, bytes);
    }

    /// Says that the call in hand is getting on.
    pub(crate) fn beat(&self) {
        self.store(0, &Moment::now().0.to_le_bytes());
    }

    /// Says that `call` is about to be made.
    pub(crate) fn announce(&self, call: &str) -> Moment {
        let (now, text) =
            (Moment::now(), &call.as_bytes()[..call.len().min(BYTES - TIME_BYTES - 1)]);
        self.store(0, &[&now.0.to_le_bytes(), text, &[0]].concat());
        now
    }
}

/// The last beat at `path`, and the last call.
pub(crate) fn read(path: &Path) -> (Moment, String) {
    // brownout: allow(error-as-fact) a worker that has not made it yet has not moved either
    let page = fs::read(path).unwrap_or_default();
    let (time, text) = page.split_first_chunk::<TIME_BYTES>().unwrap_or((&[0; TIME_BYTES], &[]));
    let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
    (Moment(u64::from_le_bytes(*time)), String::from_utf8_lossy(text).into_owned())
}
