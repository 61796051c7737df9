//! Has the kernel run the requests that change a ring's fixed files, and follows those changes.
//!
//! A direct open becomes an ordinary open, an update that registers its descriptor, and a close.

use std::io;

use rustix::io::Errno;
use rustix::process::{FlockType, fcntl_getlk};

use super::{QueuedSqe, Submission, SubmissionStep};
use crate::error::Result;
use crate::recorder::SyscallRecorder;
use crate::recorder::uring::fixed::SharedFile;
use crate::recorder::uring::requests::RequestResult;
use crate::tracee::{Tracee, if_exists};
use crate::uring::{FILES_SKIP, Sqe, SqeOperation, UringLimit, read_fds};

/// How many descriptors we may leave open in one process. Most programs can have 1,024 in all.
const MAX_KEPT_DESCRIPTORS: u32 = 256;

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
        // The kernel stops at a descriptor that is not open, after it has emptied that one's slot.
        let done = files.len() as u32;
        if let Some(first) = first
            && done < count
            && posted.is_none_or(|result| result >= 0 || result == -libc::EBADF)
        {
            self.ring.state.borrow_mut().fixed.set_file(first.wrapping_add(done), None);
        }
        if let Some(error) = posted.filter(|&result| result < 0) {
            self.complete(sqe, RequestResult::of(error), true);
            return Ok(());
        }
        let slots: Vec<u32> = match first {
            Some(first) => (0..done).map(|nth| first.wrapping_add(nth)).collect(),
            None => read_fds(tracee, fds, count)?.into_iter().map(|slot| slot as u32).collect(),
        };
        let result = match (sqe.opens_fixed_file(), first) {
            (true, None) => slots.first().copied().unwrap_or(0),
            (true, Some(_)) => 0,
            (false, _) => done,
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
    /// Whether the descriptor `fd` of a direct open must stay open. Closing it would release the
    /// process's `fcntl` locks on its file, and the kernel has no way to close it that does not.
    pub(super) fn must_keep_descriptor(&mut self, tracee: Tracee, fd: i32) -> Result<bool> {
        if tracee.stat_fd(fd)?.is_none() {
            return Ok(false);
        }
        let file = self.uring.descriptors(tracee)?.duplicate(fd)?;
        // The answer names only one lock, so any lock may be one of several that the process has.
        match fcntl_getlk(&file, &FlockType::WriteLock.into()) {
            Ok(None) | Err(Errno::NOLCK | Errno::INVAL | Errno::OPNOTSUPP) => return Ok(false),
            Ok(Some(_)) => {}
            Err(error) => return Err(io::Error::from(error).into()),
        }
        let leader = self.origins.leader(tracee)?;
        let kept = self.uring.kept_descriptors.entry(leader).or_default();
        *kept += 1;
        if *kept > MAX_KEPT_DESCRIPTORS {
            return UringLimit::LockedOpens(MAX_KEPT_DESCRIPTORS).fail();
        }
        Ok(true)
    }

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
        submission.kernel_work.push(update.user_data());
        match update.operation() {
            SqeOperation::UpdateFiles { fds, count, .. } => {
                let mut files = Vec::new();
                for fd in if_exists(read_fds(tracee, fds, count))?.unwrap_or_default() {
                    let is_special = fd == FILES_SKIP || fd == -1;
                    if !is_special && (fd < 0 || tracee.fd_target(fd)?.is_none()) {
                        break;
                    }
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
