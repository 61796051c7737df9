//! Joins the trace of a killed program to the trace of the recovery that follows it.
//!
//! A kill loses nothing and makes nothing durable. The recovery reads every write from the page
//! cache, including those that a failed sync marked clean, and a power loss can still undo them. So
//! both runs form one trace, with a [`Change::Restart`] between them, and the usual persistence
//! rules decide what is pending. The changes that are pending at the restart are *inherited*.

use crate::durability::DurabilityPoints;
use crate::timeline::{Timeline, TraceError};
use crate::trace::{Change, OpOrigin, OpOriginId, SyncScope, Trace};
use crate::units::{ByteSpan, CrashPoint, Inode, OpId};

/// Where and how a run stops, before it is restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kill {
    /// The program is killed here.
    pub point: CrashPoint,
    /// Whether the sync that follows `point` fails first. This needs no run with a fault, because
    /// the program does nothing more.
    pub sync_fails: bool,
}

impl Kill {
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

    /// This timeline's operations up to `kill`, a restart, and then the operations of `recovery`.
    ///
    /// `recovery` must start from [`Self::tree_at`] that point, so that its inode numbers agree.
    pub fn restarted(&self, kill: Kill, recovery: Trace) -> Result<Self, TraceError> {
        let failed_sync = self.failure_of_sync_at(kill.point).filter(|_| kill.sync_fails);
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
        trace.origins.push(OpOrigin { call: "restart".to_owned(), ..OpOrigin::default() });
        trace.push(Change::Restart, OpOriginId(killed.origins.len() as u32));

        let (first_origin, first_op) = (trace.origins.len() as u32, trace.end().0);
        let processes = killed.origins.iter().map(|origin| origin.process_number.saturating_add(1));
        let first_process = processes.max().unwrap_or(0);
        for mut origin in recovery.origins {
            origin.process_number = origin.process_number.saturating_add(first_process);
            trace.origins.push(origin);
        }
        // Only the workload acknowledges.
        trace.acks = killed.acks.slice(..self.acked_at(kill));
        for mut op in recovery.ops {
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
