//! Frees brownout from a FUSE driver that has hung, by ending it.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use brownout_process::Keeper;
use brownout_sys::interrupt;

use crate::Error;

const TICK: Duration = Duration::from_millis(100);
/// A command that is out of time, or is interrupted, has this long to be ended in the usual way.
const GRACE: Duration = Duration::from_secs(3);

pub(crate) struct Watchdog {
    beats: Sender<()>,
    /// It returns whether the limit has passed.
    thread: JoinHandle<bool>,
    limit: Duration,
}

impl Watchdog {
    /// One that allows `limit` between beats.
    pub(crate) fn start(limit: Duration) -> io::Result<Self> {
        let (beats, heard) = channel();
        let thread = std::thread::Builder::new().spawn(move || {
            let mut last = Instant::now();
            loop {
                match heard.recv_timeout(TICK) {
                    Ok(()) => last = Instant::now(),
                    Err(RecvTimeoutError::Disconnected) => return false,
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if last.elapsed()
                    > GRACE + if interrupt::requested() { Duration::ZERO } else { limit }
                {
                    Keeper::dismiss_all();
                    return !interrupt::requested();
                }
            }
        })?;
        Ok(Self { beats, thread, limit })
    }

    pub(crate) fn beat(&self) {
        // If nobody hears it, `stop` says why.
        let _ = self.beats.send(());
    }

    /// Fails if it had to act, which is then the cause of any other error.
    pub(crate) fn stop(self) -> Result<(), Error> {
        drop(self.beats);
        if self.thread.join().unwrap_or(false) { Err(Error::Hung(self.limit)) } else { Ok(()) }
    }
}
