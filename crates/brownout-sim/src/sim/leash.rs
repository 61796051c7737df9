//! Ends a step of a test that goes on too long, by unwinding out of its next call.

use std::io;
use std::time::{Duration, Instant};

const MOST_CALLS: u64 = 2_000_000;
const MOST_CHANGES: u64 = 1_000_000;
const MOST_WRITTEN_BYTES: u64 = 1 << 30;
const MOST_FAULTS: u64 = 100_000;
/// The clock is read at every fault, and once in this many calls.
const CALLS_PER_LOOK: u64 = 16;

pub(super) struct Leash {
    started: Instant,
    limit: Duration,
    calls: u64,
    changes: u64,
    written_bytes: u64,
    faults: u64,
    /// What the step did, once that is too much, as the rest of a sentence about it.
    pub(super) excess: Option<String>,
}

impl Leash {
    pub(super) fn new(started: Instant, limit: Duration) -> Self {
        Self { started, limit, calls: 0, changes: 0, written_bytes: 0, faults: 0, excess: None }
    }

    pub(super) fn allows_call(&mut self) -> bool {
        self.calls += 1;
        self.require(self.calls <= MOST_CALLS, "2,000,000 calls");
        if self.calls.is_multiple_of(CALLS_PER_LOOK) {
            self.look_at_clock();
        }
        self.excess.is_none()
    }

    pub(super) fn note_change(&mut self, written_bytes: u64) {
        (self.changes, self.written_bytes) = (self.changes + 1, self.written_bytes + written_bytes);
        self.require(self.changes <= MOST_CHANGES, "1,000,000 operations");
        self.require(self.written_bytes <= MOST_WRITTEN_BYTES, "1 GiB of writes");
    }

    pub(super) fn note_fault(&mut self) {
        self.faults += 1;
        self.require(self.faults <= MOST_FAULTS, "100,000 failed calls");
        self.look_at_clock();
    }

    pub(super) fn look_at_clock(&mut self) {
        if self.excess.is_none() && self.started.elapsed() > self.limit {
            self.excess = Some(format!("hung: it was still running after {:.1?}", self.limit));
        }
    }

    fn require(&mut self, holds: bool, limit: &str) {
        if !holds && self.excess.is_none() {
            self.excess = Some(format!("went on past the limit of {limit}"));
        }
    }
}

/// Unwinds. If this thread is doing so already, another panic would abort, so it returns an error.
pub(super) fn snap() -> io::Error {
    const WHY: &str = "this step of the crash test has gone on too long";
    if std::thread::panicking() {
        io::Error::other(WHY)
    } else {
        std::panic::resume_unwind(Box::new(WHY))
    }
}
