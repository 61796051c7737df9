//! Stops the threads that would collect the completion of a sync that another thread submits with
//! `io_submit`.
//!
//! The kernel posts that completion at once on a fast disk. Such a thread would then end the sync
//! before the submitter could do anything else. It sleeps in a call that the tracer does not
//! intercept, so it is interrupted, and makes the same call again when it is resumed.

use std::io;

use brownout_model::Change;
use brownout_sys::ptrace::Tid;

use super::activity::{SleepingCall, share_a_process};
use crate::numbers::*;
use crate::tracee::{Tracee, if_exists};

/// An `io_submit` that requests a sync or a synchronous write, and has not started yet.
pub(crate) struct SyncSubmission {
    /// A hash of the call site.
    pub(crate) site: u64,
    /// The syncs that the call requests. A synchronous write is not among them.
    pub(crate) syncs: Vec<Change>,
    /// The AIO context.
    pub(crate) context: u64,
    /// The eventfds that the completions will signal.
    pub(crate) eventfds: Vec<i32>,
}

impl SyncSubmission {
    /// Whether a completion of this submission may end `call`.
    #[allow(non_upper_case_globals, reason = "these are the C library's names")]
    fn may_end(&self, call: &SleepingCall) -> bool {
        match call.number {
            SYS_io_getevents | SYS_IO_PGETEVENTS => call.arguments[0] == self.context,
            SYS_read => self.eventfds.contains(&(call.arguments[0] as i32)),
            number => !self.eventfds.is_empty() && POLLING_CALLS.contains(&number),
        }
    }
}

/// The calls that can wait for an eventfd among other descriptors.
const POLLING_CALLS: [i64; 7] = [
    SYS_poll,
    SYS_ppoll,
    SYS_select,
    SYS_pselect6,
    SYS_epoll_wait,
    SYS_epoll_pwait,
    SYS_epoll_pwait2,
];

/// A thread that was interrupted in its wait for a completion, and has not stopped yet.
pub(super) struct InterruptedCollector {
    pub(super) tid: Tid,
    /// The thread whose `io_submit` starts once this one has stopped.
    pub(super) submitter: Tid,
    call: SleepingCall,
}

impl InterruptedCollector {
    /// Interrupts `tid` if it is a thread of the same process as `submitter`, and may be waiting for
    /// a completion of `submission`.
    pub(super) fn interrupt(
        tid: Tid,
        submitter: Tid,
        submission: &SyncSubmission,
    ) -> io::Result<Option<Self>> {
        if let Some(call) = Tracee(tid).sleeping_call()?
            && submission.may_end(&call)
            && !Tracee(tid).status()?.is_busy
            && share_a_process(tid, submitter)?
            && if_exists(tid.interrupt())?.is_some()
        {
            return Ok(Some(Self { tid, submitter, call }));
        }
        Ok(None)
    }

    /// Hides the interruption from the program, once the thread has stopped for it. The kernel
    /// restarts most calls by itself, but `io_getevents` and `epoll_wait` fail with `EINTR`.
    pub(super) fn restart_call(&self) -> io::Result<()> {
        if let Some(registers) = if_exists(self.tid.registers())?
            && registers.instruction == self.call.instruction
            && registers.result == -i64::from(EINTR)
        {
            if_exists(self.tid.restart_interrupted_call(self.call.arguments[0]))?;
        }
        Ok(())
    }
}
