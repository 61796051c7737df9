//! The requests that have run, and that the program cannot yet know to be complete.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use brownout_model::{ByteSpan, Change, CrashPoint, Inode, OpId};
use brownout_sys::ptrace::Tid;

use super::UringState;
use super::completions::CompletionHold;
use crate::error::Result;
use crate::recorder::aio::InFlightAio;
use crate::recorder::data::PendingData;
use crate::recorder::syncs::PendingSync;
use crate::recorder::{CallExit, PendingChange, SyscallRecorder};

/// The completions of this many requests of each kind are always held, up to this many kinds.
const FIRST_REQUESTS: u32 = 2;
const MAX_KINDS: usize = 128;

/// A ring's id, and the number of requests that the recorder ran for that ring before this one.
pub(super) type RequestId = (u64, u64);
/// Consecutive requests of one ring.
pub(super) type RequestRange = RangeInclusive<RequestId>;

/// The sync that a request logs when it ends.
enum DeferredSync {
    Call(CallExit, Box<PendingSync>),
    /// The sync of a write with `O_DSYNC` or the like, and the write's result.
    Write(InFlightAio, i64),
}

/// A request that has changed or synced a file, and has not ended.
pub(super) struct InFlightRequest {
    /// The leader of the process that submitted the request.
    process: Tid,
    /// The operations that the request logged.
    ops: Range<u32>,
    sync: Option<DeferredSync>,
    /// Whether the request is among the first of its kind on its file.
    is_new_kind: bool,
    /// A hash of the request's call site, if it is a sync that the schedule may hold.
    pub(super) hold_site: Option<u64>,
}

impl UringState {
    /// The call site of the first sync among `requests` that the schedule may hold.
    pub(super) fn hold_site(&self, requests: RequestRange) -> Option<u64> {
        self.in_flight.range(requests).find_map(|(_, request)| request.hold_site)
    }

    /// Like [`Self::hold_site`], but none of `requests` will be held again.
    pub(super) fn take_hold_site(&mut self, requests: RequestRange) -> Option<u64> {
        let mut site = None;
        for (_, request) in self.in_flight.range_mut(requests) {
            site = site.or(request.hold_site.take());
        }
        site
    }

    /// Counts a request of this `kind`, and returns whether it is among the first.
    fn count_request(&mut self, kind: (Option<Inode>, bool, bool)) -> bool {
        if self.request_counts.len() == MAX_KINDS {
            return false;
        }
        let count = self.request_counts.entry(kind).or_default();
        *count = count.saturating_add(1);
        *count <= FIRST_REQUESTS
    }
}

/// How much it is worth to hold the completion that ends `requests`.
pub(super) fn hold_of(
    in_flight: &BTreeMap<RequestId, InFlightRequest>,
    requests: &RequestRange,
) -> CompletionHold {
    match in_flight.range(requests.clone()).next_back() {
        None => CompletionHold::Never,
        Some((_, request)) if request.is_new_kind => CompletionHold::Always,
        Some(_) => CompletionHold::WhileCheap,
    }
}

impl SyscallRecorder {
    /// Logs what the request `id` did, as operations that have not ended. A sync covers what had
    /// ended at `began`.
    pub(super) fn log_request(
        &mut self,
        id: RequestId,
        exit: CallExit,
        mut change: PendingChange,
        began: Option<CrashPoint>,
    ) -> Result<()> {
        let first = self.log.now();
        let mut sync = None;
        if let PendingChange::Data(PendingData::Write { to, .. } | PendingData::Copy { to, .. }) =
            &mut change
            && std::mem::take(&mut to.synced)
            && exit.registers.result > 0
        {
            let (op, inode, span) =
                (OpId(first.0), to.inode, ByteSpan::at(to.offset, exit.value()));
            let origin = self.origin_without_stack(exit.named("O_SYNC"))?;
            let write = InFlightAio::Write { op, inode, span, synced: true, origin };
            sync = Some(DeferredSync::Write(write, exit.registers.result));
        }
        match change {
            PendingChange::Sync(mut pending) => {
                pending.began = began.unwrap_or(pending.began);
                self.start_sync(exit.tracee, &pending)?;
                sync = Some(DeferredSync::Call(exit, Box::new(pending)));
            }
            change @ PendingChange::Data(PendingData::Acknowledge { .. }) => {
                return self.log_change(exit, change);
            }
            change => self.log_change(exit, change)?,
        }
        // A file that is moved in, or a directory with `chattr +D`, comes with a sync of its own,
        // which must cover what precedes it.
        let logged = self.log.ops_since(first);
        let synced = logged.iter().rposition(|op| matches!(op.change, Change::Sync { .. }));
        let ops = first.0 + synced.map_or(0, |last| last as u32 + 1)..self.log.now().0;
        for op in ops.clone() {
            self.log.set_ended(OpId(op), CrashPoint::NEVER);
        }
        if sync.is_some() || !ops.is_empty() {
            let process = self.origins.leader(exit.tracee)?;
            let inode = match &sync {
                Some(DeferredSync::Call(_, pending)) => pending.inode(),
                _ => self.log.trace.ops.last().and_then(|op| op.change.written_inode()),
            };
            let is_new_kind = self.uring.count_request((inode, sync.is_some(), self.acked > 0));
            let request = InFlightRequest { process, ops, sync, is_new_kind, hold_site: None };
            self.uring.in_flight.insert(id, request);
        }
        Ok(())
    }

    /// Ends those of `requests` that are in flight, and logs their syncs.
    pub(super) fn end_requests(&mut self, requests: RequestRange) -> Result<()> {
        while let Some((&id, _)) = self.uring.in_flight.range(requests.clone()).next()
            && let Some(request) = self.uring.in_flight.remove(&id)
        {
            for op in request.ops {
                self.log.end_now(OpId(op))?;
            }
            match request.sync {
                Some(DeferredSync::Call(exit, pending)) => {
                    self.exit_sync(exit, *pending, Self::origin_without_stack)?
                }
                Some(DeferredSync::Write(write, result)) => self.log_collected(write, result)?,
                None => {}
            }
        }
        Ok(())
    }

    /// Ends the changes that the process of `leader` left in flight. Its syncs are ignored, because
    /// it never learned that they were complete, and its exit may cancel them.
    pub(super) fn abandon_requests(&mut self, leader: Tid) {
        let (now, log) = (self.log.now(), &mut self.log);
        self.uring.in_flight.retain(|_, request| {
            if request.process == leader {
                for op in request.ops.clone() {
                    log.set_ended(OpId(op), now);
                }
            }
            request.process != leader
        });
    }
}
