//! Captures the output of a mount command and its daemon, up to a size limit.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};

/// Only the end of the output is kept. A daemon that traces every call prints far more than this,
/// and the end shows why it died.
const MAX_BYTES: usize = 16 << 20;
const EXCERPT_BYTES: usize = 1500;

/// The output of a mount command and its daemon, which a thread reads from a FIFO.
pub struct DaemonLog {
    pub(super) fifo: PathBuf,
    reader: Arc<FifoReader>,
}

struct FifoReader {
    pipe: File,
    tail: Mutex<VecDeque<u8>>,
}

impl FifoReader {
    /// Reads any pending output, and returns all the output that is retained.
    fn drain(&self) -> MutexGuard<'_, VecDeque<u8>> {
        let mut tail = self.tail.lock();
        let mut buffer = [0; 1 << 16];
        // One read empties the pipe, and an error means that it was already empty.
        let len = (&self.pipe).read(&mut buffer).unwrap_or(0);
        let excess = (tail.len() + len).saturating_sub(MAX_BYTES);
        tail.drain(..excess);
        tail.extend(&buffer[..len]);
        tail
    }
}

impl DaemonLog {
    pub(super) fn start(fifo: PathBuf) -> io::Result<Self> {
        mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR)?;
        // Also open the FIFO for writing, so that it does not reach end-of-file between daemons.
        let pipe = open(&fifo, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        let reader = Arc::new(FifoReader { pipe: pipe.into(), tail: Mutex::default() });
        let weak = Arc::downgrade(&reader);
        std::thread::Builder::new().spawn(move || {
            while let Some(reader) = weak.upgrade() {
                let timeout = Timespec { tv_sec: 1, tv_nsec: 0 };
                let _ = poll(&mut [PollFd::new(&reader.pipe, PollFlags::IN)], Some(&timeout));
                drop(reader.drain());
            }
        })?;
        Ok(Self { fifo, reader })
    }

    /// The last few lines of the output.
    pub fn excerpt(&self) -> String {
        let mut tail = self.reader.drain();
        let start = tail.len().saturating_sub(EXCERPT_BYTES);
        String::from_utf8_lossy(&tail.make_contiguous()[start..]).trim().to_owned()
    }

    /// Returns the output so far, and empties the log.
    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut *self.reader.drain()).into()
    }
}
