//! Has the kernel run the requests that change a ring's fixed files, and follows those changes.

use std::io;

use super::{QueuedSqe, Submission, SubmissionStep};
use crate::error::Result;
use crate::recorder::SyscallRecorder;
use crate::recorder::uring::fixed::SharedFile;
use crate::recorder::uring::requests::RequestResult;
use crate::tracee::{Tracee, if_exists};
use crate::uring::{FILES_SKIP, Sqe, SqeOperation, read_fds};

impl Submission {
    /// Updates our fixed files as the kernel has updated its own, and completes the request `sqe`.
    pub(super) fn follow_update(
        &mut self,
        tracee: Tracee,
        [sqe, update]: [Sqe; 2],
        files: Vec<(i32, Option<SharedFile>)>,
        first_completion: u32,
    ) -> io::Result<()> {
        let SqeOperation::UpdateFiles { first, fds, count } = update.operation() else {
            return Ok(());
        };
        let posted = self.ring.ring.result_since(tracee, first_completion, sqe.user_data())?;
        if let Some(error) = posted.filter(|&result| result < 0) {
            self.complete(sqe, RequestResult::of(error), true);
            return Ok(());
        }
        let slots: Vec<u32> = match first {
            Some(first) => (0..files.len() as u32).map(|nth| first.wrapping_add(nth)).collect(),
            None => read_fds(tracee, fds, count)?.into_iter().map(|slot| slot as u32).collect(),
        };
        let result = match (sqe.opens_fixed_file(), first) {
            (true, None) => slots.first().copied().unwrap_or(0),
            (true, Some(_)) => 0,
            (false, _) => count,
        };
        for (slot, (fd, file)) in slots.into_iter().zip(files) {
            if fd != FILES_SKIP {
                self.ring.state.borrow_mut().fixed.set_file(slot, file);
            }
        }
        self.complete(sqe, RequestResult::of(result as i32), false);
        Ok(())
    }
}

impl SyscallRecorder {
    /// Has the kernel run `update`, which changes the fixed files, in place of `entry`.
    pub(super) fn change_fixed_files(
        &mut self,
        tracee: Tracee,
        submission: &mut Submission,
        entry: QueuedSqe,
        update: Sqe,
    ) -> Result<()> {
        submission.replace(tracee, entry, update.silent())?;
        submission.pop_entry();
        submission.has_kernel_work = true;
        match update.operation() {
            SqeOperation::UpdateFiles { fds, count, .. } => {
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
                if let SqeOperation::CloseFixed(slot) = request {
                    submission.ring.state.borrow_mut().fixed.set_file(slot, None);
                }
                submission.complete(entry.sqe, RequestResult::of(0), false);
            }
        }
        Ok(())
    }
}
