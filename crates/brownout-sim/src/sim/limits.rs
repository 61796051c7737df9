//! Stops a crash test's step that exceeds its limits, by unwinding from its next filesystem call.

use std::io;
use std::time::{Duration, Instant};

use brownout_model::Change;

const MAX_CALLS: u64 = 2_000_000;
const MAX_CHANGES: u64 = 1_000_000;
const MAX_WRITTEN_BYTES: u64 = 1 << 30;
const MAX_FAULTS: u64 = 100_000;
/// The clock is checked at every fault, and once in this many calls.
const CALLS_PER_CLOCK_CHECK: u64 = 16;

/// Counts the calls, changes, bytes and faults of one step, to detect that it is in an endless
/// loop.
pub(super) struct EndlessLoopDetector {
    started: Instant,
    timeout: Duration,
    calls: u64,
    changes: u64,
    written_bytes: u64,
    faults: u64,
    /// Set once a limit is exceeded, as text to follow the step's name in a sentence.
    pub(super) exceeded: Option<String>,
}

impl EndlessLoopDetector {
    pub(super) fn new(started: Instant, timeout: Duration) -> Self {
        Self { started, timeout, calls: 0, changes: 0, written_bytes: 0, faults: 0, exceeded: None }
    }

    pub(super) fn allows_call(&mut self) -> bool {
        self.calls += 1;
        self.require(self.calls <= MAX_CALLS, "2,000,000 calls");
        if self.calls.is_multiple_of(CALLS_PER_CLOCK_CHECK) {
            self.check_timeout();
        }
        self.exceeded.is_none()
    }

    pub(super) fn count_change(&mut self, change: &Change) {
        self.changes += 1;
        if let Change::Write { data, .. } = change {
            self.written_bytes += data.len() as u64;
        }
        self.require(self.changes <= MAX_CHANGES, "1,000,000 operations");
        self.require(self.written_bytes <= MAX_WRITTEN_BYTES, "1 GiB of writes");
    }

    pub(super) fn count_fault(&mut self) {
        self.faults += 1;
        self.require(self.faults <= MAX_FAULTS, "100,000 failed calls");
        self.check_timeout();
    }

    pub(super) fn check_timeout(&mut self) {
        if self.exceeded.is_none() && self.started.elapsed() > self.timeout {
            self.exceeded = Some(format!("hung: it was still running after {:.1?}", self.timeout));
        }
    }

    fn require(&mut self, holds: bool, limit: &str) {
        if !holds && self.exceeded.is_none() {
            self.exceeded = Some(format!("exceeded the limit of {limit}"));
        }
    }
}

/// Unwinds the current step. If this thread is already unwinding, a second panic would abort the
/// process, so this returns an error instead.
pub(super) fn unwind_step() -> io::Error {
    const MESSAGE: &str = "this step of the crash test has exceeded its limits";
    if std::thread::panicking() {
        io::Error::other(MESSAGE)
    } else {
        std::panic::resume_unwind(Box::new(MESSAGE))
    }
}
