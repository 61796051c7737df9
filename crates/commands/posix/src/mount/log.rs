//! All that the mount command and its daemon print, within a bound.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, mkfifoat};

/// A daemon that traces every call prints far more, and the end is what shows why it died.
const MOST_BYTES: usize = 16 << 20;
const LAST_WORDS_BYTES: usize = 1500;

pub(crate) struct Log {
    inlet: PathBuf,
    tap: Arc<Tap>,
}

struct Tap {
    pipe: File,
    tail: Mutex<VecDeque<u8>>,
}

impl Tap {
    /// Takes in what has been printed, and gives all that is kept.
    fn drain(&self) -> MutexGuard<'_, VecDeque<u8>> {
        let (mut tail, mut buffer) =
            (self.tail.lock().unwrap_or_else(PoisonError::into_inner), [0; 1 << 16]);
        // One read empties a pipe, and an error says that it was empty.
        let len = (&self.pipe).read(&mut buffer).unwrap_or(0);
        let excess = (tail.len() + len).saturating_sub(MOST_BYTES);
        tail.drain(..excess);
        tail.extend(&buffer[..len]);
        tail
    }
}

impl Log {
    pub(super) fn start(scratch: &Path) -> io::Result<Self> {
        let inlet = scratch.join("mount.pipe");
        mkfifoat(CWD, &inlet, Mode::RUSR | Mode::WUSR)?;
        // Open for writing too, so that it does not end between one daemon and the next.
        let pipe =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&inlet)?;
        let tap = Arc::new(Tap { pipe, tail: Mutex::default() });
        let weak = Arc::downgrade(&tap);
        std::thread::spawn(move || {
            while let Some(tap) = weak.upgrade() {
                let _ = poll(
                    &mut [PollFd::new(&tap.pipe, PollFlags::IN)],
                    Some(&Timespec { tv_sec: 1, tv_nsec: 0 }),
                );
                drop(tap.drain());
            }
        });
        Ok(Self { inlet, tap })
    }

    /// Where a command is to print.
    pub(super) fn inlet(&self) -> &Path {
        &self.inlet
    }

    pub(crate) fn last_words(&self) -> String {
        let tail = self.tap.drain();
        let bytes: Vec<u8> =
            tail.range(tail.len().saturating_sub(LAST_WORDS_BYTES)..).copied().collect();
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }

    pub(super) fn save(&self, path: &Path) -> io::Result<()> {
        fs::write(path, self.tap.drain().make_contiguous())
    }
}
