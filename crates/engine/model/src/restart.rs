//! Joins the trace of a killed program to the trace of the recovery that follows it.
//!
//! A kill loses nothing and makes nothing durable. The recovery reads every write from the page
//! cache, including those that a failed sync marked clean, and a power loss can still undo them. So
//! both runs form one trace, with a [`Change::Restart`] between them, and the usual persistence
//! rules decide what is pending. The changes that are pending at the restart are *inherited*.

use crate::durability::DurabilityPoints;
use crate::eviction::DroppedPages;
use crate::timeline::{Timeline, TraceError};
use crate::trace::{Change, OpOrigin, OpOriginId, SyncScope, Trace};
use crate::units::{ByteSpan, CrashPoint, Inode, OpId};

/// Where and how a run stops, before it is restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessKill {
    /// The program is killed here.
    pub point: CrashPoint,
    /// Whether the sync that follows `point` fails first. This needs no run with a fault, because
    /// the program does nothing more.
    pub sync_fails: bool,
}

impl ProcessKill {
    /// A kill at `point`, with no failed sync.
    pub fn at(point: CrashPoint) -> Self {
        Self { point, sync_fails: false }
    }
}

impl DurabilityPoints<'_> {
    /// Whether a sync follows `point` that would drop pages if it failed.
    pub fn can_fail_sync_at(&self, point: CrashPoint) -> bool {
        self.timeline().failure_of_sync_at(point).is_some()
            && self.redundant_syncs.binary_search(&OpId(point.0)).is_err()
    }
}

impl Timeline {
    /// If a sync of a regular file follows `point`, what it would do if it failed, and its origin.
    fn failure_of_sync_at(&self, point: CrashPoint) -> Option<(Change, OpOriginId)> {
        let op = self.trace().ops.get(point.index())?;
        let Change::Sync { inode, scope } = op.change else { return None };
        let span = match scope {
            _ if self.is_dir(inode) => return None,
            SyncScope::Full | SyncScope::Data => ByteSpan::ALL,
            SyncScope::Range(span) => span,
            SyncScope::AlreadyDurable | SyncScope::InodeFlag | SyncScope::Filesystem => {
                return None;
            }
        };
        Some((Change::FailedSync { inode, span }, op.origin))
    }

    /// The failed sync that `kill` adds to this timeline, if any, and its origin.
    pub(crate) fn failed_sync_of(&self, kill: ProcessKill) -> Option<(Change, OpOriginId)> {
        self.failure_of_sync_at(kill.point).filter(|_| kill.sync_fails)
    }

    /// Whether any sync has failed by the time of `kill`.
    pub fn may_have_dropped_pages(&self, kill: ProcessKill) -> bool {
        kill.sync_fails || self.failed_syncs().any(|op| op.after() <= kill.point)
    }

    /// This timeline's operations up to `kill`, the eviction of the pages `evicted`, a restart, and
    /// then the operations of `recovery`.
    ///
    /// `recovery` must start from the tree that this leaves, with the same inode numbers.
    pub fn restarted(
        &self,
        kill: ProcessKill,
        evicted: &[DroppedPages],
        recovery: Trace,
    ) -> Result<Self, TraceError> {
        let failed_sync = self.failed_sync_of(kill);
        let (killed, kill) = (self.trace(), kill.point.min(self.end()));
        let mut trace = Trace::new(killed.start.clone());
        trace.ops = killed.ops[..kill.index()].to_vec();
        // A call that was in flight has ended by the time that its process is gone.
        for op in &mut trace.ops {
            op.ended = op.ended.min(kill);
        }
        if let Some((change, origin)) = failed_sync {
            trace.push(change, origin);
        }
        trace.has_unordered_stores = killed.has_unordered_stores || recovery.has_unordered_stores;
        trace.origins.clone_from(&killed.origins);
        let [evict, restart] = ["evict", "restart"].map(|call| {
            trace.origins.push(OpOrigin { call: call.to_owned(), ..OpOrigin::default() });
            OpOriginId(trace.origins.len() as u32 - 1)
        });
        for file in evicted {
            for change in file.spans.iter().flat_map(|span| file.evictions(*span)) {
                trace.push(change, evict);
            }
        }
        trace.push(Change::Restart, restart);

        let (first_origin, first_op) = (trace.origins.len() as u32, trace.end().0);
        let processes = killed.origins.iter().map(|origin| origin.process_number.saturating_add(1));
        let first_process = processes.max().unwrap_or(0);
        for mut origin in recovery.origins {
            origin.process_number = origin.process_number.saturating_add(first_process);
            trace.origins.push(origin);
        }
        let acked = self.acked_at(kill);
        trace.acks = match recovery.acks.is_empty() {
            true => killed.acks.slice(..acked),
            false => [&killed.acks[..acked], &recovery.acks[..]].concat().into(),
        };
        for mut op in recovery.ops {
            if let Change::Ack { upto } = &mut op.change {
                *upto += acked;
            }
            op.origin.0 += first_origin;
            op.began.0 += first_op;
            op.ended.0 = op.ended.0.saturating_add(first_op);
            trace.ops.push(op);
        }
        Self::new(trace)
    }

    /// The last restart after `op` and before `point`, if the program was killed between them.
    pub fn restart_between(&self, op: OpId, point: CrashPoint) -> Option<OpId> {
        let mut between = (op.0..point.min(self.end()).0).map(OpId);
        between.rfind(|&op| self.is_restart(op))
    }

    /// The last restart of the trace.
    pub fn last_restart(&self) -> Option<OpId> {
        self.restart_between(OpId(0), self.end())
    }

    /// Whether `op` is the restart of a killed program.
    pub fn is_restart(&self, op: OpId) -> bool {
        matches!(self.change(op), Change::Restart)
    }

    /// Every sync that failed.
    pub fn failed_syncs(&self) -> impl Iterator<Item = OpId> {
        self.ops().filter(|&op| matches!(self.change(op), Change::FailedSync { .. }))
    }

    /// Whether a sync of the regular file `inode` failed before the operation `before`.
    pub fn has_dropped_pages(&self, inode: Inode, before: OpId) -> bool {
        !self.is_dir(inode)
            && self.failed_syncs().any(|op| op < before && self.subject(op) == Some(inode))
    }
}
