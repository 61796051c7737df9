//! Recognises an `io_submit` that a schedule may hold before it starts.
//!
//! The submitted syncs count as begun from the start of the hold. They cover no later write, and
//! the trace shows them running during the other tasks' operations.

use brownout_model::{Change, CrashPoint};
use brownout_sys::ptrace::{Syscall, Tid};

use super::{AioRequest, DecodedIocb};
use crate::error::Result;
use crate::recorder::SyscallRecorder;
use crate::session::SyncSubmission;
use crate::syscalls::{self, Call};
use crate::tracee::Tracee;

/// The syncs of an `io_submit` that is held before it starts, and when that hold began.
pub(in crate::recorder) struct BegunSyncs {
    syncs: Vec<Change>,
    began: CrashPoint,
}

impl BegunSyncs {
    /// When `sync` began, if it is one of these. The program may change its requests during a hold.
    pub(super) fn start_of(&self, sync: &Change) -> Option<CrashPoint> {
        self.syncs.iter().any(|held| held.inode() == sync.inode()).then_some(self.began)
    }
}

impl SyscallRecorder {
    /// Describes `syscall`, if it is an `io_submit` that makes something in the data directory
    /// durable, and may be held.
    pub(in crate::recorder) fn decode_sync_submission(
        &mut self,
        tid: Tid,
        syscall: &Syscall,
    ) -> Result<Option<SyncSubmission>> {
        let Some((_, call @ Call::IoSubmit { context, count, list })) = syscalls::decode(syscall)
        else {
            return Ok(None);
        };
        if !self.may_hold_syncs() {
            return Ok(None);
        }
        // The syncs cover the writes whose completions the program has already collected.
        self.poll_aio()?;
        self.poll_uring()?;
        let mut requests = self.decode_iocbs(Tracee(tid), count, list)?;
        requests.retain(DecodedIocb::is_sync);
        if requests.is_empty() {
            return Ok(None);
        }
        let Some(site) = self.pause_site(tid, call)? else { return Ok(None) };
        let (mut syncs, mut eventfds) = (Vec::new(), Vec::new());
        for DecodedIocb { eventfd, request, .. } in requests {
            eventfds.extend(eventfd);
            if let Some(AioRequest::Sync { change, .. }) = request {
                syncs.push(change);
            }
        }
        Ok(Some(SyncSubmission { site, syncs, context, eventfds }))
    }

    /// Notes that the syncs of `submission` begin now, although the kernel has not seen them yet.
    pub(in crate::recorder) fn begin_submission(
        &mut self,
        tid: Tid,
        submission: &SyncSubmission,
    ) -> Result<()> {
        let origin = self.sync_start_origin(Tracee(tid))?;
        for change in &submission.syncs {
            self.log.start_sync(change, origin);
        }
        let begun = BegunSyncs { syncs: submission.syncs.clone(), began: self.log.now() };
        self.begun_syncs.insert(tid, begun);
        Ok(())
    }
}
