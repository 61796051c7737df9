//! Captures the output of the mount command and its daemon, up to a size limit.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, mkfifoat};

/// Only the end of the output is kept. A daemon that traces every call prints far more than this,
/// and the end shows why it died.
const MAX_BYTES: usize = 16 << 20;
const EXCERPT_BYTES: usize = 1500;

/// The output of the mount command and its daemon, which a thread reads from a FIFO.
pub(crate) struct DaemonLog {
    fifo: PathBuf,
    reader: Arc<FifoReader>,
}

struct FifoReader {
    pipe: File,
    tail: Mutex<VecDeque<u8>>,
}

impl FifoReader {
    /// Reads any pending output, and returns all the output that is retained.
    fn drain(&self) -> MutexGuard<'_, VecDeque<u8>> {
        let (mut tail, mut buffer) =
            (self.tail.lock().unwrap_or_else(PoisonError::into_inner), [0; 1 << 16]);
        // One read empties the pipe, and an error means that it was already empty.
        let len = (&self.pipe).read(&mut buffer).unwrap_or(0);
        let excess = (tail.len() + len).saturating_sub(MAX_BYTES);
        tail.drain(..excess);
        tail.extend(&buffer[..len]);
        tail
    }
}

impl DaemonLog {
    pub(super) fn start(scratch: &Path) -> io::Result<Self> {
        let fifo = scratch.join("mount.pipe");
        mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR)?;
        // Also open the FIFO for writing, so that it does not reach end-of-file between daemons.
        let pipe =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo)?;
        let reader = Arc::new(FifoReader { pipe, tail: Mutex::default() });
        let weak = Arc::downgrade(&reader);
        std::thread::spawn(move || {
            while let Some(reader) = weak.upgrade() {
                let _ = poll(
                    &mut [PollFd::new(&reader.pipe, PollFlags::IN)],
                    Some(&Timespec { tv_sec: 1, tv_nsec: 0 }),
                );
                drop(reader.drain());
            }
        });
        Ok(Self { fifo, reader })
    }

    /// The FIFO that a command must write its output to.
    pub(super) fn fifo(&self) -> &Path {
        &self.fifo
    }

    pub(crate) fn excerpt(&self) -> String {
        let tail = self.reader.drain();
        let bytes: Vec<u8> =
            tail.range(tail.len().saturating_sub(EXCERPT_BYTES)..).copied().collect();
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }

    pub(super) fn save(&self, path: &Path) -> io::Result<()> {
        fs::write(path, self.reader.drain().make_contiguous())
    }
}
