//! Reports on stderr a step that has blocked for over a minute, since its thread cannot be stopped.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::sim::lock;

const WATCHDOG_INTERVAL: Duration = Duration::from_secs(60);

/// Shows the watchdog whether one runner is making progress.
#[derive(Default)]
pub(super) struct RunnerHeartbeat {
    /// Incremented when a run starts and when it ends, so it is odd during a run.
    beats: AtomicU64,
    /// A description of the current run, if it has an injected fault.
    description: Mutex<Option<String>>,
}

impl RunnerHeartbeat {
    /// Calls `run` with the watchdog watching. `description` is given for a run with a fault.
    pub(super) fn during<R>(&self, description: Option<String>, run: impl FnOnce() -> R) -> R {
        let (has_fault, beats) = (description.is_some(), self.beats.load(Ordering::Relaxed));
        if has_fault {
            *lock(&self.description) = description;
        }
        self.beats.store(beats + 1, Ordering::Relaxed);
        let output = run();
        self.beats.store(beats + 2, Ordering::Relaxed);
        if has_fault {
            *lock(&self.description) = None;
        }
        output
    }
}

/// Watches `heartbeats` until the sender of `done` is dropped. `replay` is the command that repeats
/// the test.
pub(super) fn watch(heartbeats: &[RunnerHeartbeat], done: &Receiver<()>, replay: &str) {
    let mut last = vec![0; heartbeats.len()];
    while done.recv_timeout(WATCHDOG_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        for (heartbeat, last) in heartbeats.iter().zip(&mut last) {
            let beats = heartbeat.beats.load(Ordering::Relaxed);
            if std::mem::replace(last, beats) == beats && beats % 2 == 1 {
                let run = lock(&heartbeat.description).clone();
                let run = run.unwrap_or("a step with no fault".to_owned());
                // If stderr cannot be written, there is nowhere else to report that.
                let _ = writeln!(
                    std::io::stderr(),
                    "brownout: {run} has not returned for over a minute. Reproduce it with {replay}"
                );
            }
        }
    }
}
