//! Runs an entry whose turn has come, and gives the kernel a no-op in its place.

use std::time::Instant;

use brownout_model::CrashPoint;

use super::order::LinkState;
use super::{MAX_WAIT, QueuedSqe, Submission, SubmissionStep, SubmitterAction, steps};
use crate::error::Result;
use crate::recorder::uring::requests::{RequestExecutor, RequestResult};
use crate::recorder::uring::{PendingUring, file_io};
use crate::recorder::{CallExit, SyscallRecorder};
use crate::syscalls::{self, Call};
use crate::tracee::Tracee;
use crate::uring::UringLimit;

impl SyscallRecorder {
    /// Runs `entry`, which waits for no other request any more.
    pub(super) fn run_entry(
        &mut self,
        stop: CallExit,
        submission: &mut Submission,
        entry: QueuedSqe,
        executor: RequestExecutor,
    ) -> Result<SubmitterAction> {
        let (tracee, sqe, ring) = (stop.tracee, entry.sqe, submission.ring.clone());
        // An earlier request may use the descriptor that this one closes, or fill its pipe.
        let needs_kernel = matches!(
            executor,
            RequestExecutor::Tracee(_) | RequestExecutor::Tracer { input: Some(_), .. }
        );
        if needs_kernel && !submission.kernel_work.is_empty() {
            submission.steps.push_back(SubmissionStep::Submit);
            return Ok(SubmitterAction::Continue);
        }
        match executor {
            RequestExecutor::Kernel => submission.pass(tracee, entry)?,
            RequestExecutor::Nobody(result) => {
                submission.replace(tracee, entry, sqe.silent_nop())?;
                submission.pop_entry();
                submission.complete(sqe, RequestResult { result, has_failed: false }, false);
            }
            RequestExecutor::FixedFiles => {
                self.change_fixed_files(tracee, submission, entry, sqe)?
            }
            RequestExecutor::Tracer { request, file, input } => {
                if let Some(input) = &input
                    && file_io::splice_blocks(input, &file, sqe)?
                {
                    // The tracer must not wait, because it may have to resume the pipe's other user.
                    let (from, deadline) = (input.clone(), Instant::now() + MAX_WAIT);
                    let wait = SubmissionStep::AwaitPipe { sqe, from, to: file, deadline };
                    submission.steps.push_back(wait);
                    return Ok(SubmitterAction::Continue);
                }
                let io = (request, &file, input.as_ref());
                let Some(call) = Self::file_call(tracee, sqe, io, steps::scratch(stop))? else {
                    return UringLimit::Opcode(sqe.opcode()).fail();
                };
                let began = self.order_request(submission, call.1)?;
                let mut running = self.begin_request(tracee, submission.next_id(), call, began)?;
                let result = self.run_file_request(stop, (&ring, sqe), io, &mut running)?;
                let outcome = self.finish_request(stop.with_result(result.into()), sqe, running)?;
                self.finish_entry(tracee, submission, entry, outcome)?;
            }
            RequestExecutor::Tracee(syscall) => {
                let (Some(number), Some(call)) = (syscall.number, syscalls::decode(&syscall))
                else {
                    return UringLimit::Opcode(sqe.opcode()).fail();
                };
                let began = self.order_request(submission, call.1)?;
                let running = self.begin_request(tracee, submission.next_id(), call, began)?;
                let Some(result) = running.injected_result() else {
                    let pending = PendingUring::Request(Box::new(running));
                    return Ok(SubmitterAction::Call(number, syscall.arguments, pending));
                };
                let outcome = self.finish_request(stop.with_result(result.into()), sqe, running)?;
                self.finish_entry(tracee, submission, entry, outcome)?;
            }
        }
        Ok(SubmitterAction::Continue)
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
    pub(super) fn finish_entry(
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
}
