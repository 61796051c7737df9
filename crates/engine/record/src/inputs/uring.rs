//! Finds the watched files that programs use through io_uring. The kernel runs every request.

use std::collections::HashSet;
use std::rc::Rc;

use brownout_sys::ptrace::Tid;

use super::WatchedPathTracker;
use crate::error::Result;
use crate::syscalls::{self, Call};
use crate::tracee::{Tracee, if_exists};
use crate::uring::{
    FileOperation, FollowedRing, RegisterCall, RingRegistration, RingTable, SetupCall, Sqe,
    SqeOperation, read_fds,
};

/// The rings of the traced programs.
#[derive(Default)]
pub(super) struct WatchedRings {
    table: RingTable<()>,
    tasks: HashSet<Tid>,
    /// The `SQPOLL` rings, whose kernel threads take requests with no system call, and who created
    /// each.
    polled: Vec<(Rc<FollowedRing<()>>, Tracee)>,
}

impl WatchedRings {
    pub(super) fn add_task(&mut self, tid: Tid) {
        self.tasks.insert(tid);
    }

    pub(super) fn forget_task(&mut self, tid: Tid, exited: bool) {
        if exited {
            self.tasks.remove(&tid);
        }
        self.table.forget_task(tid);
        self.table.sweep(&self.tasks);
    }

    /// Whether a kernel thread may have taken a request, which could have read any file.
    pub(super) fn has_unseen_requests(&self) -> bool {
        self.polled
            .iter()
            .any(|(ring, creator)| !matches!(ring.ring.submission_head(*creator), Ok(0)))
    }
}

/// A running call whose result changes how later requests are decoded.
pub(super) enum PendingUring {
    Setup(SetupCall),
    Register(Rc<FollowedRing<()>>, RegisterCall),
}

impl WatchedPathTracker {
    /// Handles the entry of `call`, if it is one of io_uring's.
    pub(super) fn enter_uring(
        &mut self,
        tracee: Tracee,
        call: Call,
    ) -> Result<Option<PendingUring>> {
        let table = &self.rings.table;
        let pending = match call {
            Call::IoUringSetup { params } => {
                SetupCall::enter(tracee, params)?.map(PendingUring::Setup)
            }
            Call::IoUringRegister(call) => {
                table.find(tracee, call.ring)?.map(|ring| PendingUring::Register(ring, call))
            }
            Call::IoUringEnter(call) => {
                let Some(ring) = table.find(tracee, call.ring())? else { return Ok(None) };
                let entries = if_exists(ring.ring.queued_entries(tracee, call.submit_count()))?;
                for (_, sqe) in entries.unwrap_or_default() {
                    self.record_request(tracee, sqe)?;
                }
                None
            }
            _ => None,
        };
        if pending.is_some() {
            if_exists(tracee.0.resume_until_return())?;
        }
        Ok(pending)
    }

    pub(super) fn exit_uring(
        &mut self,
        tracee: Tracee,
        pending: PendingUring,
        result: i64,
    ) -> Result<()> {
        match pending {
            PendingUring::Setup(call) => {
                if let Some(ring) = self.rings.table.add(tracee, call, result)?
                    && ring.ring.has_polled_submissions()
                {
                    self.rings.polled.push((ring, tracee));
                }
            }
            PendingUring::Register(ring, call) => {
                if let RingRegistration::Files(files) =
                    self.rings.table.register(tracee, &ring.ring, call, result)?
                {
                    for (_, fd) in files {
                        self.record_fixed_file(tracee, fd)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Fixed files are not followed, so one that can be read counts as read.
    fn record_fixed_file(&mut self, tracee: Tracee, fd: i32) -> Result<()> {
        if fd >= 0
            && tracee
                .fd_info(fd)?
                .is_some_and(|open| open.flags & libc::O_ACCMODE != libc::O_WRONLY)
        {
            self.read.extend(self.watched_fd(tracee, fd)?);
        }
        Ok(())
    }

    fn record_request(&mut self, tracee: Tracee, sqe: Sqe) -> Result<()> {
        match sqe.operation() {
            SqeOperation::File(FileOperation::Read) if !sqe.has_fixed_file() => {
                self.read.extend(self.watched_fd(tracee, sqe.fd())?)
            }
            SqeOperation::File(FileOperation::Splice) => {
                if let (fd, false) = sqe.splice_input() {
                    self.read.extend(self.watched_fd(tracee, fd)?);
                }
            }
            SqeOperation::UpdateFiles { fds, count, .. } => {
                for fd in if_exists(read_fds(tracee, fds, count))?.unwrap_or_default() {
                    self.record_fixed_file(tracee, fd)?;
                }
            }
            SqeOperation::Syscall(syscall) => {
                let Some((_, call)) = syscalls::decode(&syscall) else { return Ok(()) };
                self.record_use(tracee, call)?;
                match call {
                    Call::Open { flags, .. } if flags & libc::O_ACCMODE == libc::O_WRONLY => {}
                    Call::Open { at, .. } | Call::Openat2 { at, .. } if sqe.opens_fixed_file() => {
                        self.read.extend(self.watched_path(tracee, at)?)
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(())
    }
}
