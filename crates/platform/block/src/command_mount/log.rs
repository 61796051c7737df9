//! Captures the output of a mount command and its daemon, up to a size limit.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};

use crate::drained_file::{Drain, DrainedFile};

/// Only the end of the output is kept. A daemon that traces every call prints far more than this,
/// and the end shows why it died.
const MAX_BYTES: usize = 16 << 20;
const EXCERPT_BYTES: usize = 1500;

/// The output of a mount command and its daemon, which a thread reads from a FIFO.
pub struct DaemonLog {
    pub(super) fifo: PathBuf,
    reader: Arc<DrainedFile<VecDeque<u8>>>,
}

impl Drain for VecDeque<u8> {
    const PAUSE: Duration = Duration::ZERO;

    fn read_from(&mut self, mut pipe: &File) {
        let mut buffer = [0; 1 << 16];
        // One read empties the pipe, and an error means that it was already empty.
        let len = pipe.read(&mut buffer).unwrap_or(0);
        self.drain(..(self.len() + len).saturating_sub(MAX_BYTES));
        self.extend(&buffer[..len]);
    }
}

impl DaemonLog {
    pub(super) fn start(fifo: PathBuf) -> io::Result<Self> {
        mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR)?;
        // Also open the FIFO for writing, so that it does not reach end-of-file between daemons.
        let pipe = open(&fifo, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { fifo, reader: DrainedFile::start(pipe.into(), VecDeque::new())? })
    }

    /// The last few lines of the output.
    pub fn excerpt(&self) -> String {
        let mut tail = self.reader.catch_up();
        let start = tail.len().saturating_sub(EXCERPT_BYTES);
        String::from_utf8_lossy(&tail.make_contiguous()[start..]).trim().to_owned()
    }

    /// Returns the output so far, and empties the log.
    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut *self.reader.catch_up()).into()
    }
}
