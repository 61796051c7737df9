//! Works through the entries of one `io_uring_enter`, in the order of their links and drains.
//!
//! Some steps need the thread to make a system call: a request such as a rename, handing entries to
//! the kernel, or waiting for one of the kernel's requests. For each, the thread's `io_uring_enter`
//! is replaced by that call, and is started again when the call returns. A submission with no file
//! I/O needs no step, and reaches the kernel untouched.

mod steps;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_model::CrashPoint;
use brownout_sys::ptrace::Syscall;

use super::completions::{Completion, Recipient};
use super::fixed::SharedFile;
use super::in_flight::{RequestId, hold_of};
use super::requests::{Executor, RequestResult};
use super::{PendingUring, RecordedRing, file_io};
use crate::error::Result;
use crate::recorder::{CallExit, SyscallRecorder};
use crate::syscalls::{self, Call};
use crate::tracee::{Tracee, if_exists};
use crate::uring::{EnterCall, FileRequest, Request, Sqe, UringLimit, read_fds};

/// How long file I/O may wait for a request that the kernel runs.
const MAX_WAIT: Duration = Duration::from_secs(5);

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
    /// Has the kernel make the descriptor `fd` the fixed file that the open `entry` asked for.
    Install { entry: QueuedSqe, fd: i32 },
    /// Follows the change to the fixed files that the kernel made for `sqe`, by running `update`.
    /// A failure was posted at or after position `first` of the completions.
    FollowUpdate { sqe: Sqe, update: Sqe, files: Vec<(i32, Option<SharedFile>)>, first: u32 },
    /// Closes a descriptor that the program does not know of.
    Close(i32),
}

/// What the next entry is linked to.
#[derive(Clone, Copy)]
enum LinkState {
    /// Nothing: the entry starts a chain.
    None,
    /// Requests that have completed.
    Completed,
    /// The request `sqe`, which the kernel has not seen yet. The entry `last` holds the link, and is
    /// either that request or its timeout.
    Kernel { sqe: Sqe, last: QueuedSqe },
    /// A request that failed, so the entry is cancelled. It has a completion unless `is_silent`.
    Broken { is_silent: bool },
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
    /// Whether a handled entry that the kernel has not taken does something.
    has_kernel_work: bool,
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
enum NextAction {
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

    /// Records how the request `sqe` ended. `is_posted` means that the kernel posted its completion.
    fn complete(&mut self, sqe: Sqe, outcome: RequestResult, is_posted: bool) {
        let RequestResult { result, has_failed } = outcome;
        let ends = (self.ring.id, self.chain_start)..=self.next_id();
        let is_silent = match self.link {
            LinkState::Broken { is_silent } => is_silent,
            _ => sqe.skips_success() && !has_failed,
        };
        if !is_silent && !is_posted {
            let user_data = sqe.user_data();
            self.completions.push(Completion { user_data, result, ends, hold_site: None });
        }
        let mut state = self.ring.state.borrow_mut();
        state.run_count += 1;
        state.final_tail = state.final_tail.wrapping_add(u32::from(!is_silent));
        drop(state);
        self.follow(sqe, has_failed);
    }

    /// Sets the link for the entry after `sqe`, which has completed.
    fn follow(&mut self, sqe: Sqe, has_failed: bool) {
        match self.link {
            _ if !sqe.links() => self.end_chain(),
            LinkState::Broken { .. } => {}
            _ if has_failed && !sqe.hard_links() => {
                self.link = LinkState::Broken { is_silent: sqe.skips_success() }
            }
            _ => self.link = LinkState::Completed,
        }
    }

    fn end_chain(&mut self) {
        self.link = LinkState::None;
        // A drained chain also completes before any later request starts.
        if std::mem::take(&mut self.chain_drains) {
            self.start_drain();
        }
    }

    fn start_drain(&self) {
        let mut state = self.ring.state.borrow_mut();
        state.drain_tail = Some(state.final_tail);
    }

    fn begin_chain(&mut self) {
        self.chain_start = self.next_id().1;
        let len = self.entries.iter().take_while(|entry| entry.sqe.links()).count() + 1;
        if !self.chain_drains && self.entries.iter().take(len).any(|entry| entry.sqe.drains()) {
            self.chain_drains = true;
            self.start_drain();
        }
    }

    /// Leaves `entry` to the kernel.
    fn pass(&mut self, tracee: Tracee, entry: QueuedSqe) -> io::Result<()> {
        let sqe = entry.sqe;
        let mut state = self.ring.state.borrow_mut();
        state.final_tail = state.final_tail.wrapping_add(u32::from(!sqe.skips_success()));
        if let Some(slot) = sqe.opened_slot() {
            state.fixed.set_file(slot, None);
        }
        // Our no-ops skip their completions, after which the kernel refuses to drain.
        let drains_itself = state.run_count > 0 && !state.skips_completions;
        drop(state);
        if sqe.drains() && drains_itself {
            self.replace(tracee, entry, sqe.without_drain())?;
        }
        match (self.link, sqe.request()) {
            _ if !sqe.links() => self.end_chain(),
            (LinkState::Kernel { sqe, .. }, Request::LinkTimeout) => {
                self.link = LinkState::Kernel { sqe, last: entry }
            }
            _ => self.link = LinkState::Kernel { sqe, last: entry },
        }
        self.has_kernel_work = true;
        self.pop_entry();
        Ok(())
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
                let entries = ring.ring.queued_entries(tracee, limit)?;
                if entries.is_empty() && (!is_polled || call.submit_count() == 0) {
                    self.post_wanted(tracee, &ring, call, true)?;
                    return Ok(None);
                }
                if self.uring.submissions.values().any(|other| other.ring.id == ring.id) {
                    tracee.0.replace_call(libc::SYS_sched_yield, [0; 6])?;
                    return Ok(Some(PendingUring::Yield(syscall)));
                }
                self.new_submission(tracee, ring, syscall, entries)?
            }
        };
        let entry = CallExit { tracee, call: "io_uring_enter", registers: tracee.0.registers()? };
        self.continue_at_entry(entry, submission)
    }

    fn new_submission(
        &mut self,
        tracee: Tracee,
        ring: RecordedRing,
        call: Syscall,
        entries: Vec<(u32, Sqe)>,
    ) -> Result<Submission> {
        // A sync covers the stores that were made before it was submitted.
        if entries.iter().any(|(_, sqe)| matches!(sqe.request(), Request::File(FileRequest::Sync)))
            && !self.is_stopped()
        {
            self.log_stores(None)?;
        }
        Ok(Submission {
            call,
            count: entries.len() as u32,
            entries: entries.into_iter().map(|(index, sqe)| QueuedSqe { index, sqe }).collect(),
            handled: ring.ring.submission_head(tracee)?,
            has_kernel_work: false,
            is_altered: ring.ring.has_polled_submissions(),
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

    /// Handles the first entry that is left, unless it must wait for steps, which are then added.
    fn handle_entry(
        &mut self,
        stop: CallExit,
        submission: &mut Submission,
        entry: QueuedSqe,
    ) -> Result<NextAction> {
        let (tracee, sqe, ring) = (stop.tracee, entry.sqe, submission.ring.clone());
        if matches!(submission.link, LinkState::None) {
            submission.begin_chain();
        }
        ring.state.borrow_mut().skips_completions |= sqe.skips_success();
        let has_run_requests = ring.state.borrow().run_count > 0;
        let executor = match (submission.link, sqe.request()) {
            (LinkState::Broken { .. }, _) | (LinkState::Completed, Request::LinkTimeout) => {
                Executor::Nobody(-libc::ECANCELED)
            }
            _ if sqe.drains() && ring.state.borrow().skips_completions => Executor::Kernel,
            (LinkState::Completed, Request::Nop) => Executor::Nobody(0),
            (LinkState::None, Request::Nop) if has_run_requests && sqe.links() => {
                Executor::Nobody(0)
            }
            _ => self.executor(tracee, &ring, sqe)?,
        };
        let is_kernel = matches!(executor, Executor::Kernel);
        let starts_chain = !matches!(submission.link, LinkState::Kernel { .. });
        let obeys_drain = !is_kernel || (has_run_requests && starts_chain);
        let first_awaited = match (submission.link, &executor) {
            _ if obeys_drain && ring.state.borrow().drain_tail.is_some() => Some(0),
            (_, Executor::Nobody(_)) => None,
            (LinkState::Completed, _) => Some(submission.chain_start),
            _ => None,
        };
        // A request that waits for a sync ends that sync by starting, so its thread is held first.
        if let Some(first) = first_awaited
            && let Some(site) = self.uring.take_hold_site((ring.id, first)..=submission.next_id())
        {
            return Ok(NextAction::Call(
                libc::SYS_sched_yield,
                [0; 6],
                PendingUring::Hold { site },
            ));
        }
        if obeys_drain && self.drain(tracee, submission)? {
            return Ok(NextAction::Continue);
        }
        if is_kernel {
            if matches!(submission.link, LinkState::Completed)
                || matches!(sqe.request(), Request::Cancel)
            {
                self.post_everything(tracee, submission)?;
            }
            submission.pass(tracee, entry)?;
        } else if let LinkState::Kernel { sqe, last } = submission.link {
            self.await_predecessor(tracee, submission, sqe, last)?;
        } else {
            return self.run_entry(stop, submission, entry, executor);
        }
        Ok(NextAction::Continue)
    }

    /// Completes every earlier request, if a drain is in effect. Returns whether that added steps.
    fn drain(&mut self, tracee: Tracee, submission: &mut Submission) -> Result<bool> {
        let ring = submission.ring.clone();
        if matches!(submission.link, LinkState::Kernel { .. }) {
            return Ok(false);
        }
        let Some(tail) = ring.state.borrow_mut().drain_tail.take() else { return Ok(false) };
        self.post_everything(tracee, submission)?;
        self.end_requests((ring.id, 0)..=(ring.id, u64::MAX))?;
        submission.began = self.log.now();
        if steps::has_reached(ring.ring.completion_tail(tracee)?, tail) {
            return Ok(false);
        }
        let deadline = Instant::now() + MAX_WAIT;
        submission
            .steps
            .extend([SubmissionStep::Submit, SubmissionStep::AwaitTail { tail, deadline }]);
        Ok(true)
    }

    /// Has the kernel run its part of a chain, which ends with the request `sqe` and the entry
    /// `last`, before the next entry.
    fn await_predecessor(
        &mut self,
        tracee: Tracee,
        submission: &mut Submission,
        sqe: Sqe,
        last: QueuedSqe,
    ) -> Result<()> {
        if sqe.skips_success() {
            return UringLimit::Feature("a link from other I/O that skips its completion").fail();
        }
        let unlinked = submission.ring.ring.entry(tracee, last.index)?.without_link();
        submission.replace(tracee, last, unlinked)?;
        // Our own completions could be mistaken for the awaited one.
        self.post_everything(tracee, submission)?;
        let first = submission.ring.ring.completion_tail(tracee)?;
        let deadline = Instant::now() + MAX_WAIT;
        submission.steps.extend([
            SubmissionStep::Submit,
            SubmissionStep::AwaitRequest { sqe, first, deadline },
        ]);
        Ok(())
    }

    /// Runs `entry`, which waits for no other request any more.
    fn run_entry(
        &mut self,
        stop: CallExit,
        submission: &mut Submission,
        entry: QueuedSqe,
        executor: Executor,
    ) -> Result<NextAction> {
        let (tracee, sqe, ring) = (stop.tracee, entry.sqe, submission.ring.clone());
        // An earlier request may use the descriptor that this one closes, or fill its pipe.
        let needs_kernel =
            matches!(executor, Executor::Tracee(_) | Executor::Tracer { input: Some(_), .. });
        if needs_kernel && submission.has_kernel_work {
            submission.steps.push_back(SubmissionStep::Submit);
            return Ok(NextAction::Continue);
        }
        match executor {
            Executor::Kernel => submission.pass(tracee, entry)?,
            Executor::Nobody(result) => {
                submission.replace(tracee, entry, sqe.silent_nop())?;
                submission.pop_entry();
                submission.complete(sqe, RequestResult { result, has_failed: false }, false);
            }
            Executor::FixedFiles => self.change_fixed_files(tracee, submission, entry, sqe)?,
            Executor::Tracer { request, file, input } => {
                let io = (request, &file, input.as_ref());
                if let Some(input) = &input
                    && !file_io::can_splice(input, &file, MAX_WAIT)?
                {
                    return UringLimit::Stalled.fail();
                }
                let Some(call) = Self::file_call(tracee, sqe, io, steps::scratch(stop))? else {
                    return UringLimit::Opcode(sqe.opcode()).fail();
                };
                let began = self.order_request(submission, call.1)?;
                let mut running = self.begin_request(tracee, submission.next_id(), call, began)?;
                let result = self.run_file_request(stop, (&ring, sqe), io, &mut running)?;
                let outcome = self.finish_request(stop.with_result(result.into()), sqe, running)?;
                self.finish_entry(tracee, submission, entry, outcome)?;
            }
            Executor::Tracee(syscall) => {
                let (Some(number), Some(call)) = (syscall.number, syscalls::decode(&syscall))
                else {
                    return UringLimit::Opcode(sqe.opcode()).fail();
                };
                let began = self.order_request(submission, call.1)?;
                let running = self.begin_request(tracee, submission.next_id(), call, began)?;
                let Some(result) = running.injected_result() else {
                    let pending = PendingUring::Request(Box::new(running));
                    return Ok(NextAction::Call(number, syscall.arguments, pending));
                };
                let outcome = self.finish_request(stop.with_result(result.into()), sqe, running)?;
                self.finish_entry(tracee, submission, entry, outcome)?;
            }
        }
        Ok(NextAction::Continue)
    }

    /// Ends the requests that `call` is linked to, if their order can matter. Returns when the call
    /// began, if that was before now.
    fn order_request(&mut self, submission: &Submission, call: Call) -> Result<Option<CrashPoint>> {
        if matches!(submission.link, LinkState::None) {
            return Ok(Some(submission.began));
        }
        if !matches!(call, Call::Read { .. } | Call::Inspect(_) | Call::Close(_)) {
            let id = submission.next_id();
            self.end_requests((id.0, submission.chain_start)..=id)?;
        }
        Ok(None)
    }

    /// Records the `outcome` of `entry`, which the recorder has run.
    fn finish_entry(
        &mut self,
        tracee: Tracee,
        submission: &mut Submission,
        entry: QueuedSqe,
        outcome: RequestResult,
    ) -> Result<()> {
        if entry.sqe.opens_fixed_file() && outcome.result >= 0 {
            let fd = outcome.result;
            submission
                .steps
                .extend([SubmissionStep::Install { entry, fd }, SubmissionStep::Close(fd)]);
            return Ok(());
        }
        submission.replace(tracee, entry, entry.sqe.silent_nop())?;
        submission.pop_entry();
        submission.complete(entry.sqe, outcome, false);
        Ok(())
    }

    /// Has the kernel run `update`, which changes the fixed files, in place of `entry`.
    fn change_fixed_files(
        &mut self,
        tracee: Tracee,
        submission: &mut Submission,
        entry: QueuedSqe,
        update: Sqe,
    ) -> Result<()> {
        submission.replace(tracee, entry, update.silent())?;
        submission.pop_entry();
        submission.has_kernel_work = true;
        match update.request() {
            Request::UpdateFiles { fds, count, .. } => {
                let mut files = Vec::new();
                for fd in if_exists(read_fds(tracee, fds, count))?.unwrap_or_default() {
                    files.push((fd, self.share_file(tracee, fd, true)?));
                }
                let first = submission.ring.ring.completion_tail(tracee)?;
                let follow = SubmissionStep::FollowUpdate { sqe: entry.sqe, update, files, first };
                submission.steps.push_front(follow);
                submission.steps.push_front(SubmissionStep::Submit);
            }
            request => {
                if let Request::CloseFixed(slot) = request {
                    submission.ring.state.borrow_mut().fixed.set_file(slot, None);
                }
                submission.complete(entry.sqe, RequestResult::of(0), false);
            }
        }
        Ok(())
    }

    /// Passes on the completions of `submission`, to be posted when the program waits for them.
    fn hand_over(&mut self, tracee: Tracee, submission: &mut Submission) -> Result<()> {
        let (ring, mut completions) =
            (&submission.ring, std::mem::take(&mut submission.completions));
        let Some(file) = ring.ring.file.as_ref().filter(|_| !completions.is_empty()) else {
            return Ok(());
        };
        self.completions_in_transit(tracee, ring)?;
        let (thread, process) = (tracee.0, self.origins.leader(tracee)?);
        let to = Recipient { ring: ring.id, file: Arc::clone(file), thread, process };
        // A wait on an `IOPOLL` ring does not block for a completion that we post.
        if !ring.ring.has_polled_completions() {
            for completion in &mut completions {
                completion.hold_site = self.uring.hold_site(completion.ends.clone());
            }
        }
        let in_flight = &self.uring.in_flight;
        let hold = |completion: &Completion| hold_of(in_flight, &completion.ends);
        let held_sync = self.uring.completions.add(to, completions, hold)?;
        self.uring.new_held_syncs.extend(held_sync);
        Ok(())
    }

    /// A lower bound on the completions that we have posted and that are not in the queue yet. With
    /// `IORING_SETUP_DEFER_TASKRUN` they arrive only when the program next waits.
    fn completions_in_transit(&self, tracee: Tracee, ring: &RecordedRing) -> io::Result<u32> {
        let sent = self.uring.completions.sent_count(ring.id);
        let tail = ring.ring.completion_tail(tracee)?;
        let delivered = &mut ring.state.borrow_mut().delivered;
        let count = sent.wrapping_sub(delivered.0).saturating_sub(tail.wrapping_sub(delivered.1));
        if count == 0 {
            *delivered = (sent, tail);
        }
        Ok(count)
    }

    /// Posts the completion of every request that the recorder has run for the ring, and ends the
    /// current chain's requests, because a request of the kernel's is about to reveal them.
    fn post_everything(&mut self, tracee: Tracee, submission: &mut Submission) -> Result<()> {
        self.hand_over(tracee, submission)?;
        self.uring.completions.post_all(submission.ring.id);
        self.poll_uring()?;
        let id = submission.next_id();
        self.end_requests((id.0, submission.chain_start)..=id)
    }

    /// Posts the completions that `call` waits for. If it `only_polls`, it gets one even if it waits
    /// for none. Returns whether the call would now return without waiting.
    fn post_wanted(
        &mut self,
        tracee: Tracee,
        ring: &RecordedRing,
        call: EnterCall,
        only_polls: bool,
    ) -> io::Result<bool> {
        let Some(wanted) = call.wait_count() else { return Ok(true) };
        let ready = ring.ring.ready_completions(tracee)?;
        let coming = ready.saturating_add(self.completions_in_transit(tracee, ring)?);
        let missing = wanted.max(only_polls.into()).saturating_sub(coming);
        self.uring.completions.post(ring.id, tracee.0, missing);
        Ok(ring.ring.ready_completions(tracee)? >= wanted)
    }
}
