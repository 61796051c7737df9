//! Says which step has blocked for good, since a thread cannot be stopped.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(60);

/// What one rig is doing.
#[derive(Default)]
pub(super) struct Pulse {
    /// Odd while a run is under way.
    beats: AtomicU64,
    /// Which run that is, if it has a fault.
    faulted: Mutex<Option<String>>,
}

impl Pulse {
    /// Does `run`, which is described as `faulted` if it is.
    pub(super) fn during<R>(&self, faulted: Option<String>, run: impl FnOnce() -> R) -> R {
        let describe = |words: Option<String>| {
            *self.faulted.lock().unwrap_or_else(PoisonError::into_inner) = words
        };
        let (has_fault, beats) = (faulted.is_some(), self.beats.load(Ordering::Relaxed));
        if has_fault {
            describe(faulted);
        }
        self.beats.store(beats + 1, Ordering::Relaxed);
        let output = run();
        self.beats.store(beats + 2, Ordering::Relaxed);
        if has_fault {
            describe(None);
        }
        output
    }
}

/// Watches `pulses` until the sender of `over` has gone. `replay` is the command that repeats the test.
pub(super) fn watch(pulses: &[Pulse], over: &Receiver<()>, replay: &str) {
    let mut last = vec![0; pulses.len()];
    while over.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
        for (pulse, last) in pulses.iter().zip(&mut last) {
            let beats = pulse.beats.load(Ordering::Relaxed);
            if std::mem::replace(last, beats) == beats && beats % 2 == 1 {
                let run = pulse.faulted.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let run = run.unwrap_or("a step with no fault".to_owned());
                // If nobody can read it, there is nobody to tell.
                let _ = writeln!(
                    std::io::stderr(),
                    "brownout: {run} has not returned for over a minute. Reproduce it with {replay}"
                );
            }
        }
    }
}
