//! Takes a thread through the system calls that its [`Submission`] needs.

use std::io;
use std::time::{Duration, Instant};

use super::order::LinkState;
use super::{MAX_WAIT, Submission, SubmissionStep, SubmitterAction, UntouchedCall};
use crate::error::Result;
use crate::recorder::uring::{PendingUring, file_io};
use crate::recorder::{CallExit, SyscallRecorder};
use crate::tracee::Tracee;
use crate::uring::UringLimit;

/// How long one wait for the kernel lasts. Another thread may take the completion that would end it.
const WAIT_SLICE: Duration = Duration::from_millis(10);
/// How long a submission waits for other I/O before it passes on its completions so far.
const UNAIDED_WAIT: Duration = Duration::from_millis(200);
/// The results of a system call that was interrupted, or never ran because its thread was killed.
const UNFINISHED: [i32; 6] = [-libc::EINTR, -libc::ENOSYS, -512, -513, -514, -516];

/// Where a thread is stopped. A system call can be replaced only at its entry, and only there is it
/// certain that no other thread is changing the data directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SyscallStop {
    Entry,
    Exit,
}

/// The address of 64 unused bytes on the stack of a stopped thread, below x86-64's red zone.
pub(super) fn scratch(stop: CallExit) -> u64 {
    stop.registers.stack.wrapping_sub(128 + 64) & !15
}

/// Whether the `position` in a queue is at or after `target`.
pub(super) fn has_reached(position: u32, target: u32) -> bool {
    position.wrapping_sub(target) as i32 >= 0
}

impl Submission {
    /// The result of the program's call. One on a polled ring returns its own argument.
    fn result(&self) -> u32 {
        let is_polled = self.ring.ring.has_polled_submissions();
        if is_polled { self.enter_call().submit_count() } else { self.count }
    }

    /// Whether the program's call waits. The kernel returns at once if it submitted too few.
    fn wait_count(&self) -> Option<u32> {
        let call = self.enter_call();
        call.wait_count().filter(|_| self.result() == call.submit_count())
    }

    /// Puts back what the program had in the entries that the kernel has taken. It may rely on that
    /// when it uses them again.
    fn restore_entries(&mut self, tracee: Tracee) -> io::Result<()> {
        for (entry, replacement) in self.replaced.drain(..).rev() {
            if self.ring.ring.entry(tracee, entry.index)? == replacement {
                self.ring.ring.set_entry(tracee, entry.index, entry.sqe)?;
            }
        }
        Ok(())
    }

    /// A call that waits briefly for one more completion.
    fn brief_wait(&self, stop: CallExit, deadline: Instant) -> Result<SubmitterAction> {
        if Instant::now() > deadline {
            return UringLimit::Stalled.fail();
        }
        // A `struct io_uring_getevents_arg`, and then the `struct timespec` that it points to.
        let address = scratch(stop);
        let words = [0, 0, address + 24, 0, WAIT_SLICE.as_nanos() as u64];
        stop.tracee.0.write_memory(address, words.map(u64::to_ne_bytes).as_flattened())?;
        let count = self.ring.ring.ready_completions(stop.tracee)?.saturating_add(1);
        let arguments = self.enter_call().timed_wait(count, address);
        Ok(SubmitterAction::Call(libc::SYS_io_uring_enter, arguments, PendingUring::Step))
    }
}

impl SyscallRecorder {
    /// Continues `submission`, whose thread is at the entry of its `io_uring_enter`.
    pub(super) fn continue_at_entry(
        &mut self,
        stop: CallExit,
        mut submission: Submission,
    ) -> Result<Option<PendingUring>> {
        let (tracee, call) = (stop.tracee, submission.enter_call());
        if let SubmitterAction::Call(number, arguments, pending) =
            self.advance(stop, SyscallStop::Entry, &mut submission)?
        {
            submission.is_altered = true;
            submission.runs_own_call =
                (Some(number), arguments) == (submission.call.number, call.0);
            if !submission.runs_own_call {
                tracee.0.replace_call(number, arguments)?;
            }
            self.uring.submissions.insert(tracee.0, submission);
            return Ok(Some(pending));
        }
        self.hand_over(tracee, &mut submission)?;
        if submission.wait_count().is_some() {
            self.post_wanted(tracee, &submission.ring, call, submission.count == 0)?;
        }
        if !submission.is_altered {
            let (thread, end, since) = (tracee.0, submission.handled, Instant::now());
            submission.ring.state.borrow_mut().untouched_call =
                Some(UntouchedCall { thread, end, since });
            return Ok(None);
        }
        let arguments = call.with_counts(0, submission.wait_count().unwrap_or(0));
        tracee.0.replace_call(libc::SYS_io_uring_enter, arguments)?;
        Ok(Some(PendingUring::Last { call: submission.call, submitted: submission.result() }))
    }

    /// Continues the submission of a thread that has made the call for the step `pending`.
    pub(in crate::recorder::uring) fn exit_submission_step(
        &mut self,
        exit: CallExit,
        pending: PendingUring,
    ) -> Result<()> {
        let (tracee, result) = (exit.tracee, exit.registers.result as i32);
        let Some(mut submission) = self.uring.submissions.remove(&tracee.0) else { return Ok(()) };
        match (pending, submission.entries.front().copied()) {
            _ if UNFINISHED.contains(&result) => {}
            (PendingUring::Request(request), Some(entry)) => {
                let outcome = self.finish_request(exit, entry.sqe, *request)?;
                self.finish_entry(tracee, &mut submission, entry, outcome)?;
            }
            // The recorder has done nothing yet, so the program can have the kernel's refusal.
            (PendingUring::Submit, None)
                if result < 0
                    && submission.replaced.is_empty()
                    && submission.completions.is_empty() =>
            {
                return Ok(tracee.0.finish_call(&submission.call, result.into())?);
            }
            (PendingUring::Submit, _) if result <= 0 => {
                return UringLimit::Refused(io::Error::from_raw_os_error(-result)).fail();
            }
            _ => {}
        }
        if matches!(self.advance(exit, SyscallStop::Exit, &mut submission)?, SubmitterAction::Done)
        {
            self.hand_over(tracee, &mut submission)?;
            let (ring, call) = (&submission.ring, submission.enter_call());
            if submission.wait_count().is_none() || self.post_wanted(tracee, ring, call, false)? {
                if !submission.runs_own_call || result as u32 != submission.result() {
                    tracee.0.finish_call(&submission.call, submission.result().into())?;
                }
                return Ok(());
            }
        }
        tracee.0.restart_call(&submission.call)?;
        self.uring.submissions.insert(tracee.0, submission);
        Ok(())
    }

    /// Does the work of `submission` until it needs its thread to act, or is done.
    fn advance(
        &mut self,
        stop: CallExit,
        at: SyscallStop,
        submission: &mut Submission,
    ) -> Result<SubmitterAction> {
        loop {
            let progress = if let Some(step) = submission.steps.pop_front() {
                self.take_step(stop, at, submission, step)?
            } else if let Some(&entry) = submission.entries.front() {
                match at {
                    SyscallStop::Entry => self.handle_entry(stop, submission, entry)?,
                    SyscallStop::Exit => SubmitterAction::Restart,
                }
            } else {
                // The kernel ends a chain with the submission.
                submission.end_chain();
                let head = submission.ring.ring.submission_head(stop.tracee)?;
                if !submission.is_altered || has_reached(head, submission.handled) {
                    return Ok(SubmitterAction::Done);
                }
                submission.steps.push_back(SubmissionStep::Submit);
                SubmitterAction::Continue
            };
            if !matches!(progress, SubmitterAction::Continue) {
                return Ok(progress);
            }
        }
    }

    /// The call in which the thread of `submission` waits for I/O that may need the program's help.
    fn wait_for_kernel(
        &mut self,
        stop: CallExit,
        submission: &mut Submission,
        deadline: Instant,
    ) -> Result<SubmitterAction> {
        // Another thread may help only once it sees a completion that we have not passed on.
        if Instant::now() + MAX_WAIT > deadline + UNAIDED_WAIT {
            self.hand_over(stop.tracee, submission)?;
        }
        submission.brief_wait(stop, deadline)
    }

    /// Takes `step`. If it is not finished, it is put back as the first of the steps.
    fn take_step(
        &mut self,
        stop: CallExit,
        at: SyscallStop,
        submission: &mut Submission,
        step: SubmissionStep,
    ) -> Result<SubmitterAction> {
        let (tracee, ring) = (stop.tracee, submission.ring.clone());
        let progress = match step {
            SubmissionStep::Submit => {
                let head = ring.ring.submission_head(tracee)?;
                if has_reached(head, submission.handled) {
                    submission.kernel_work.clear();
                    submission.restore_entries(tracee)?;
                    return Ok(SubmitterAction::Continue);
                }
                let count = submission.handled.wrapping_sub(head);
                let call = submission.enter_call();
                let is_whole_call = at == SyscallStop::Entry
                    && submission.entries.is_empty()
                    && submission.steps.is_empty()
                    && count == call.submit_count();
                // The program's own call does the job if it will not block, which saves changing
                // its registers.
                let mut arguments = call.with_counts(count, 0);
                if is_whole_call && call.wait_count().is_some_and(|wanted| wanted > 0) {
                    self.hand_over(tracee, submission)?;
                    if self.post_wanted(tracee, &ring, call, false)? {
                        arguments = call.0;
                    }
                }
                SubmitterAction::Call(libc::SYS_io_uring_enter, arguments, PendingUring::Submit)
            }
            SubmissionStep::AwaitRequest { sqe, first, deadline } => {
                if let Some(result) = ring.ring.result_since(tracee, first, sqe.user_data())? {
                    let is_cancelled = result == -libc::ECANCELED;
                    // Every opcode fails if its file cannot be found.
                    let breaks_links =
                        self.uring.support()?.every_error_breaks_links || result == -libc::EBADF;
                    let has_failed = sqe.has_failed(tracee, result, breaks_links)?;
                    submission.link = if is_cancelled || (has_failed && !sqe.hard_links()) {
                        LinkState::Broken { is_silent: false }
                    } else {
                        LinkState::Completed
                    };
                    return Ok(SubmitterAction::Continue);
                }
                self.wait_for_kernel(stop, submission, deadline)?
            }
            SubmissionStep::AwaitTail { tail, deadline } => {
                if has_reached(ring.ring.completion_tail(tracee)?, tail) {
                    return Ok(SubmitterAction::Continue);
                }
                submission.brief_wait(stop, deadline)?
            }
            SubmissionStep::AwaitPipe { sqe, ref from, ref to, deadline } => {
                if !file_io::splice_blocks(from, to, sqe)? {
                    return Ok(SubmitterAction::Continue);
                }
                self.wait_for_kernel(stop, submission, deadline)?
            }
            SubmissionStep::FollowUpdate { sqe, update, files, first } => {
                submission.follow_update(tracee, [sqe, update], files, first)?;
                return Ok(SubmitterAction::Continue);
            }
            SubmissionStep::Install { .. } | SubmissionStep::Close(_)
                if at == SyscallStop::Exit =>
            {
                SubmitterAction::Restart
            }
            SubmissionStep::Install { entry, fd } => {
                let address = scratch(stop);
                tracee.0.write_memory(address, &fd.to_ne_bytes())?;
                self.change_fixed_files(tracee, submission, entry, entry.sqe.installing(address))?;
                return Ok(SubmitterAction::Continue);
            }
            SubmissionStep::Close(fd) => {
                if self.must_keep_descriptor(tracee, fd)? {
                    return Ok(SubmitterAction::Continue);
                }
                let arguments = [fd as u64, 0, 0, 0, 0, 0];
                return Ok(SubmitterAction::Call(libc::SYS_close, arguments, PendingUring::Step));
            }
        };
        submission.steps.push_front(step);
        Ok(if at == SyscallStop::Entry { progress } else { SubmitterAction::Restart })
    }
}
