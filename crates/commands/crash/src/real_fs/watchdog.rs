//! Kills a FUSE driver that has hung, so that brownout is not blocked on it for ever.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use brownout_process::Reaper;
use brownout_sys::interrupt;

use crate::Error;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Extra time for a timed-out or interrupted command to be killed normally, before the watchdog
/// acts.
const GRACE: Duration = Duration::from_secs(3);

/// A thread that kills all child processes if the main thread stops sending heartbeats.
pub(crate) struct Watchdog {
    beats: Sender<()>,
    /// The watchdog thread, which returns whether the timeout expired.
    thread: JoinHandle<bool>,
    timeout: Duration,
}

impl Watchdog {
    /// Starts a watchdog that allows at most `timeout` between heartbeats.
    pub(crate) fn start(timeout: Duration) -> io::Result<Self> {
        let (beats, receiver) = channel();
        let thread = std::thread::Builder::new().spawn(move || {
            let mut last = Instant::now();
            loop {
                match receiver.recv_timeout(POLL_INTERVAL) {
                    Ok(()) => last = Instant::now(),
                    Err(RecvTimeoutError::Disconnected) => return false,
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if last.elapsed()
                    > GRACE + if interrupt::is_requested() { Duration::ZERO } else { timeout }
                {
                    Reaper::shut_down_all();
                    return !interrupt::is_requested();
                }
            }
        })?;
        Ok(Self { beats, thread, timeout })
    }

    pub(crate) fn heartbeat(&self) {
        // Sending fails only if the watchdog has already fired, which `stop` reports.
        let _ = self.beats.send(());
    }

    /// Stops the watchdog. Fails if it fired, in which case the hang is the cause of any other
    /// error.
    pub(crate) fn stop(self) -> Result<(), Error> {
        drop(self.beats);
        if self.thread.join().unwrap_or(false) { Err(Error::FsHung(self.timeout)) } else { Ok(()) }
    }
}
