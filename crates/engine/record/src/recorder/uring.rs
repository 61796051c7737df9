//! Records io_uring.
//!
//! The kernel runs a ring's requests in any order, on threads that ptrace cannot see, and a program
//! reads their completions with no system call. Watching would show neither what a request did nor
//! when the program knew of it. So the recorder takes the file requests out of each submission:
//!
//! 1. At `io_uring_enter` it runs them one at a time, as the equivalent system calls, and logs them
//!    with the code that logs those calls. See [`submission`] and [`requests`].
//! 2. The kernel gets a no-op in place of each, and gets every other request as it is.
//! 3. The recorder posts the completions itself, as late as the program allows. See
//!    [`completions`].
//!
//! A change *ends*, so that a later sync covers it, and a sync is logged, only when its completion
//! is posted, or when a link or a drain makes another request wait for it. See [`in_flight`].

mod completions;
mod file_io;
mod fixed;
mod in_flight;
mod requests;
mod submission;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use brownout_model::Inode;
use brownout_sys::UringSupport;
use brownout_sys::ptrace::{Syscall, Tid};

use self::completions::CompletionQueue;
use self::fixed::FixedResources;
use self::in_flight::{InFlightRequest, RequestId};
use self::requests::RunningRequest;
use self::submission::{Submission, UntouchedCall};
use super::{CallExit, PendingChange, RunningCall, SyscallRecorder};
use crate::error::Result;
use crate::session::HeldSync;
use crate::syscalls::Call;
use crate::tracee::{DescriptorTable, Tracee, if_exists};
use crate::uring::{FollowedRing, RegisterCall, RingTable, SetupCall, UringLimit};

/// How often to look for rings that the tracees have closed.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

type RecordedRing = Rc<FollowedRing<RingState>>;

/// What the recorder remembers about one ring.
#[derive(Default)]
pub(crate) struct RingState {
    fixed: FixedResources,
    /// Whether the program has restricted the requests that the ring accepts.
    is_restricted: bool,
    /// How many requests the recorder has run.
    run_count: u64,
    /// The tail of the completion queue once every request so far has completed.
    final_tail: u32,
    /// How many completions we had sent, and the completion queue's tail, when all of those were
    /// last known to be in the queue.
    delivered: (u32, u32),
    /// If a drain is in effect, the tail that the completion queue must reach first.
    drain_tail: Option<u32>,
    /// Whether the program has used `IOSQE_CQE_SKIP_SUCCESS`. The kernel then refuses drains.
    skips_completions: bool,
    /// The last call that reached the kernel untouched, and so is not seen to return.
    untouched_call: Option<UntouchedCall>,
}

/// The recorder's state for all rings. It costs nothing until a tracee creates one.
#[derive(Default)]
pub(super) struct UringState {
    rings: RingTable<RingState>,
    /// The `io_uring_enter` that each thread is part of the way through.
    submissions: HashMap<Tid, Submission>,
    in_flight: BTreeMap<RequestId, InFlightRequest>,
    /// How many requests each file has had, by whether they synced it and by whether the program had
    /// acknowledged anything.
    request_counts: HashMap<(Option<Inode>, bool, bool), u32>,
    completions: CompletionQueue,
    /// The held syncs that the scheduler has not been told of.
    new_held_syncs: Vec<HeldSync>,
    descriptors: HashMap<Tid, DescriptorTable>,
    /// How many descriptors of locked files we have left open in each process, by leader.
    kept_descriptors: HashMap<Tid, u32>,
    support: Option<UringSupport>,
    swept_at: Option<Instant>,
}

impl UringState {
    /// Whether any request is in flight.
    pub(super) fn has_requests(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn take_held_sync(&mut self) -> Option<HeldSync> {
        self.new_held_syncs.pop()
    }

    pub(super) fn release_sync(&self, id: u64) {
        self.completions.release_sync(id);
    }

    fn descriptors(&mut self, tracee: Tracee) -> io::Result<&DescriptorTable> {
        use std::collections::hash_map::Entry;
        Ok(match self.descriptors.entry(tracee.0) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(tracee.descriptors()?),
        })
    }

    fn support(&mut self) -> Result<UringSupport> {
        match self.support {
            Some(support) => Ok(support),
            None => {
                Ok(*self.support.insert(UringSupport::probe().map_err(UringLimit::Inaccessible)?))
            }
        }
    }
}

/// A running system call of io_uring, or one that a thread makes in its place.
pub(crate) enum PendingUring {
    Setup(SetupCall),
    Register(RecordedRing, RegisterCall),
    /// A step of the thread's [`Submission`] that runs this request.
    Request(Box<RunningRequest>),
    /// A step of the thread's [`Submission`] that gives entries to the kernel.
    Submit,
    /// A step of the thread's [`Submission`] in which it may be held, because its next request
    /// waits for the sync from `site`.
    Hold {
        site: u64,
    },
    /// Any other step of the thread's [`Submission`].
    Step,
    /// What is left of `call`, with other arguments. It returns `submitted` unless that is 0.
    Last {
        call: Syscall,
        submitted: u32,
    },
    /// A pause while another thread submits to the same ring. This call then starts again.
    Yield(Syscall),
}

impl PendingUring {
    pub(super) fn is_exclusive(&self) -> bool {
        matches!(self, Self::Request(request) if request.is_exclusive())
    }
}

impl SyscallRecorder {
    /// Handles the entry of `syscall`, which is one of io_uring's and decodes to `call`.
    pub(super) fn enter_uring(
        &mut self,
        tracee: Tracee,
        syscall: Syscall,
        name: &'static str,
        call: Call,
    ) -> Result<Option<RunningCall>> {
        self.poll_uring()?;
        let pending = match call {
            Call::IoUringSetup { params } => {
                self.uring.rings.sweep(&self.tasks);
                let Some(call) = SetupCall::enter(tracee, params)? else { return Ok(None) };
                Ok(Some(PendingUring::Setup(call.without_polling_thread(tracee)?)))
            }
            Call::IoUringRegister(call) => self.enter_register(tracee, syscall, call),
            Call::IoUringEnter(call) => self.enter_submission(tracee, syscall, call),
            _ => Ok(None),
        };
        let Some(pending) = unless_killed(tracee, pending)?.flatten() else { return Ok(None) };
        if_exists(tracee.0.resume_until_return())?;
        let change = Some(PendingChange::Uring(pending));
        Ok(Some(RunningCall { call: name, decoded: call, change, exit_action: None }))
    }

    fn enter_register(
        &mut self,
        tracee: Tracee,
        syscall: Syscall,
        call: RegisterCall,
    ) -> Result<Option<PendingUring>> {
        let Some(ring) = self.uring.rings.find(tracee, call.ring)? else { return Ok(None) };
        if call.cancels() {
            self.uring.completions.post_all(ring.id);
        } else if call.registers_async_eventfd() {
            // The program must also be woken for the completions that we post.
            tracee.0.set_argument(1, call.eventfd_opcode())?;
            return Ok(Some(PendingUring::Last { call: syscall, submitted: 0 }));
        }
        Ok(Some(PendingUring::Register(ring, call)))
    }

    /// Handles the return of a call for which [`Self::enter_uring`] returned `pending`.
    pub(super) fn exit_uring(&mut self, exit: CallExit, pending: PendingUring) -> Result<()> {
        let (tracee, result) = (exit.tracee, exit.registers.result);
        let handled = match pending {
            PendingUring::Setup(call) => self.uring.rings.add(tracee, call, result).map(drop),
            PendingUring::Register(ring, call) => {
                let registration = self.uring.rings.register(tracee, &ring.ring, call, result)?;
                self.apply_registration(tracee, &ring, registration)
            }
            PendingUring::Last { call, submitted } => {
                let result = if submitted == 0 { result } else { submitted.into() };
                Ok(if_exists(tracee.0.finish_call(&call, result)).map(drop)?)
            }
            PendingUring::Yield(call) => Ok(if_exists(tracee.0.restart_call(&call)).map(drop)?),
            step => self.exit_submission_step(exit, step),
        };
        unless_killed(tracee, handled).map(drop)
    }

    /// Logs the requests whose completions were posted since the last poll.
    pub(super) fn poll_uring(&mut self) -> Result<()> {
        if self.uring.rings.is_empty() && self.uring.in_flight.is_empty() {
            return Ok(());
        }
        for requests in self.uring.completions.take_posted()? {
            self.end_requests(requests)?;
        }
        if self.uring.swept_at.is_none_or(|at| at.elapsed() > SWEEP_INTERVAL) {
            self.uring.rings.sweep(&self.tasks);
            self.uring.swept_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Forgets a task that has exited or has executed another program.
    pub(super) fn forget_uring_task(&mut self, tid: Tid) {
        self.uring.submissions.remove(&tid);
        self.uring.descriptors.remove(&tid);
        if !self.tasks.contains(&tid) {
            self.uring.kept_descriptors.remove(&tid);
        }
        self.uring.rings.forget_task(tid);
        self.abandon_requests(tid);
        self.uring.completions.discard(tid);
        // The next process may need a lock or a port that a ring of this one holds.
        self.uring.rings.sweep(&self.tasks);
    }
}

/// Turns a failure to inspect `tracee` into `None`, if the reason is that it has been killed.
fn unless_killed<T>(tracee: Tracee, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(crate::RecordError::Tracing(error)) if error.raw_os_error() == Some(libc::ESRCH) => {
            tracing::debug!(tid = %tracee.0, "a task was killed in a call of io_uring");
            Ok(None)
        }
        result => result.map(Some),
    }
}
