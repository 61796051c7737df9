//! Works through the entries of one `io_uring_enter`, in the order of their links and drains.
//!
//! Some steps need the thread to make a system call: a request such as a rename, handing entries to
//! the kernel, or waiting for one of the kernel's requests. For each, the thread's `io_uring_enter`
//! is replaced by that call, and is started again when the call returns. A submission with no file
//! I/O needs no step, and reaches the kernel untouched.
//!
//! | Module | Job |
//! |---|---|
//! | [`order`] | Decides when an entry may start |
//! | [`running`] | Runs it |
//! | [`fixed_files`] | Has the kernel change the fixed files, and follows that change |
//! | [`posting`] | Passes on the completions |
//! | [`steps`] | Takes the thread through its system calls |

mod fixed_files;
mod order;
mod posting;
mod running;
mod steps;

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use brownout_model::CrashPoint;
use brownout_sys::ptrace::{Syscall, Tid};

use self::order::LinkState;
use super::completions::Completion;
use super::fixed::SharedFile;
use super::in_flight::RequestId;
use super::{PendingUring, RecordedRing};
use crate::error::Result;
use crate::recorder::{CallExit, SyscallRecorder};
use crate::tracee::Tracee;
use crate::uring::{EnterCall, FileOperation, Sqe, SqeOperation, UringLimit};

/// How long file I/O may wait for a request that the kernel runs.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// After this time, an [`UntouchedCall`] is assumed to have returned without taking its entries.
const MAX_UNTOUCHED_TIME: Duration = Duration::from_secs(1);

/// An `io_uring_enter` with no file I/O, which may not have taken its entries yet. Until it has,
/// another thread's call would take entries further on than those that we inspect for it.
#[derive(Clone, Copy)]
pub(super) struct UntouchedCall {
    thread: Tid,
    /// The position in the submission queue after the call's last entry.
    end: u32,
    since: Instant,
}

/// An entry of the submission queue: its index there, and what the program put in it.
#[derive(Clone, Copy)]
struct QueuedSqe {
    index: u32,
    sqe: Sqe,
}

/// Work that comes before the next entry.
enum SubmissionStep {
    /// The kernel takes the entries that have been handled.
    Submit,
    /// Waits for the kernel to complete `sqe`, at or after position `first` of the completions.
    AwaitRequest { sqe: Sqe, first: u32, deadline: Instant },
    /// Waits until the completion queue's tail reaches `tail`.
    AwaitTail { tail: u32, deadline: Instant },
    /// Waits until the splice `sqe` would not block on its pipe.
    AwaitPipe { sqe: Sqe, from: SharedFile, to: SharedFile, deadline: Instant },
    /// Has the kernel make the descriptor `fd` the fixed file that the open `entry` asked for.
    Install { entry: QueuedSqe, fd: i32 },
    /// Follows the change to the fixed files that the kernel made for `sqe`, by running `update`.
    /// A failure was posted at or after position `first` of the completions.
    FollowUpdate { sqe: Sqe, update: Sqe, files: Vec<(i32, Option<SharedFile>)>, first: u32 },
    /// Closes a descriptor that the program does not know of, unless that would release locks.
    Close(i32),
}

/// An `io_uring_enter` that a thread is part of the way through.
pub(super) struct Submission {
    ring: RecordedRing,
    call: Syscall,
    /// The entries that have not been handled.
    entries: VecDeque<QueuedSqe>,
    count: u32,
    /// The position in the submission queue after the last entry that was handled.
    handled: u32,
    /// The `user_data` of each handled entry that does something, until the kernel takes it.
    kernel_work: Vec<u64>,
    /// Whether the call can no longer reach the kernel as the program made it.
    is_altered: bool,
    /// Whether the thread's running system call is exactly the one that the program made.
    runs_own_call: bool,
    steps: VecDeque<SubmissionStep>,
    link: LinkState,
    /// The number of the first request of the current chain.
    chain_start: u64,
    /// Whether a request of the current chain has `IOSQE_IO_DRAIN`.
    chain_drains: bool,
    /// When the requests that are linked to nothing began.
    began: CrashPoint,
    /// The entries that we have changed, each with what it holds now.
    replaced: Vec<(QueuedSqe, Sqe)>,
    /// The completions that have not been passed on to be posted.
    completions: Vec<Completion>,
}

/// What a thread does next in its `io_uring_enter`.
enum SubmitterAction {
    /// Nothing was needed from the thread, and the work goes on.
    Continue,
    /// The thread makes the system call with this number and these arguments.
    Call(i64, [u64; 6], PendingUring),
    /// The work can go on only at the entry of a system call.
    Restart,
    /// The kernel has taken every entry.
    Done,
}

impl Submission {
    fn enter_call(&self) -> EnterCall {
        EnterCall(self.call.arguments)
    }

    /// Gives the kernel `sqe` in place of `entry`.
    fn replace(&mut self, tracee: Tracee, entry: QueuedSqe, sqe: Sqe) -> io::Result<()> {
        self.is_altered = true;
        self.replaced.push((entry, sqe));
        self.ring.ring.set_entry(tracee, entry.index, sqe)
    }

    /// Marks the first entry as handled.
    fn pop_entry(&mut self) {
        self.entries.pop_front();
        self.handled = self.handled.wrapping_add(1);
    }

    fn next_id(&self) -> RequestId {
        (self.ring.id, self.ring.state.borrow().run_count)
    }
}

impl SyscallRecorder {
    /// Handles the entry of an `io_uring_enter`, for the first time or after a step.
    pub(super) fn enter_submission(
        &mut self,
        tracee: Tracee,
        syscall: Syscall,
        call: EnterCall,
    ) -> Result<Option<PendingUring>> {
        let submission = match self.uring.submissions.remove(&tracee.0) {
            Some(submission) if submission.enter_call() == call => submission,
            Some(_) => return UringLimit::Feature("io_uring_enter in a signal handler").fail(),
            None => {
                let Some(ring) = self.uring.rings.find(tracee, call.ring())? else {
                    return Ok(None);
                };
                let is_polled = ring.ring.has_polled_submissions();
                let limit = if is_polled { u32::MAX } else { call.submit_count() };
                let must_yield = self.has_other_submitter(tracee, &ring)?;
                let entries = ring.ring.queued_entries(tracee, limit)?;
                let stays_empty = call.submit_count() == 0 || (!is_polled && self.tasks.len() == 1);
                if entries.is_empty() && stays_empty {
                    self.post_wanted(tracee, &ring, call, true)?;
                    return Ok(None);
                }
                if must_yield {
                    tracee.0.replace_call(libc::SYS_sched_yield, [0; 6])?;
                    return Ok(Some(PendingUring::Yield(syscall)));
                }
                self.new_submission(tracee, ring, syscall, entries)?
            }
        };
        let entry = CallExit { tracee, call: "io_uring_enter", registers: tracee.0.registers()? };
        self.continue_at_entry(entry, submission)
    }

    /// Whether a thread other than `tracee` is submitting entries to `ring`.
    fn has_other_submitter(&self, tracee: Tracee, ring: &RecordedRing) -> io::Result<bool> {
        let untouched_call = ring.state.borrow().untouched_call;
        if let Some(UntouchedCall { thread, end, since }) = untouched_call
            && thread != tracee.0
            && since.elapsed() < MAX_UNTOUCHED_TIME
            && !steps::has_reached(ring.ring.submission_head(tracee)?, end)
        {
            return Ok(true);
        }
        Ok(self.uring.submissions.values().any(|other| other.ring.id == ring.id))
    }

    fn new_submission(
        &mut self,
        tracee: Tracee,
        ring: RecordedRing,
        call: Syscall,
        entries: Vec<(u32, Sqe)>,
    ) -> Result<Submission> {
        // A sync covers the stores that were made before it was submitted.
        if entries
            .iter()
            .any(|(_, sqe)| matches!(sqe.operation(), SqeOperation::File(FileOperation::Sync)))
            && !self.is_stopped()
        {
            self.log_stores(None)?;
        }
        // Given the program's own count, the kernel would also take any entries that another task
        // queues after we have looked.
        let may_overrun = self.tasks.len() > 1
            && (entries.len() as u32) < EnterCall(call.arguments).submit_count();
        Ok(Submission {
            call,
            count: entries.len() as u32,
            entries: entries.into_iter().map(|(index, sqe)| QueuedSqe { index, sqe }).collect(),
            handled: ring.ring.submission_head(tracee)?,
            kernel_work: Vec::new(),
            is_altered: may_overrun || ring.ring.has_polled_submissions(),
            runs_own_call: false,
            steps: VecDeque::new(),
            link: LinkState::None,
            chain_start: 0,
            chain_drains: false,
            began: self.log.now(),
            replaced: Vec::new(),
            completions: Vec::new(),
            ring,
        })
    }
}
