//! Builds the trace during a recording, and keeps the tree that the trace implies up to date.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use brownout_dirtree::{DirSnapshot, FileIdentity, store_bytes};
use brownout_model::{
    Change, CrashPoint, FileTree, Inode, InodeBody, InodeSyncFlags, Op, OpId, OpOriginId,
    SyncScope, Trace,
};
use brownout_sys::ByteSpool;

use crate::error::Result;
use crate::{OpPositionSampler, RecordError};

const MAX_OPS: usize = 1_000_000;
const MAX_WRITTEN_BYTES: u64 = 16 << 30;

/// A system call's name in reports, and the process and stack that made it.
#[derive(Clone, Copy)]
pub(crate) struct CallOrigin {
    pub(crate) call: &'static str,
    pub(crate) id: OpOriginId,
}

/// The operations recorded so far, the tree that they give, and the inode of each real file.
pub(crate) struct OpLog {
    pub(crate) trace: Trace,
    pub(crate) tree: FileTree,
    /// A copy of the tree from before every asynchronous write that may still turn out short.
    checkpoint: (CrashPoint, FileTree),
    inodes: HashMap<FileIdentity, Inode>,
    /// How many names each inode has in the data directory.
    link_counts: Vec<u32>,
    /// The inodes that have changed since their last sync, in case one is moved out and back in.
    unsynced: HashSet<Inode>,
    /// The syncs that have begun since the last operation, each with the inode that it syncs. They
    /// are noted only while asynchronous operations are in flight.
    started_syncs: Vec<(Option<Inode>, CallOrigin)>,
    written_bytes: u64,
    clock: Option<OpPositionSampler>,
    pub(crate) clock_values: Vec<u64>,
    pub(crate) spool: ByteSpool,
}

impl OpLog {
    pub(crate) fn new(
        start: DirSnapshot,
        spool: ByteSpool,
        clock: Option<OpPositionSampler>,
    ) -> Self {
        let DirSnapshot { tree: start, inodes } = start;
        let mut link_counts = vec![0; start.next_inode().index()];
        link_counts[0] = 1;
        for (_, _, inode) in start.paths() {
            link_counts[inode.index()] += 1;
        }
        Self {
            tree: start.clone(),
            checkpoint: (CrashPoint(0), start.clone()),
            trace: Trace::new(start),
            inodes,
            link_counts,
            unsynced: HashSet::new(),
            started_syncs: Vec::new(),
            written_bytes: 0,
            clock,
            clock_values: Vec::new(),
            spool,
        }
    }

    pub(crate) fn size(&self, inode: Inode) -> u64 {
        self.tree.content(inode).map_or(0, |content| content.size())
    }

    pub(crate) fn now(&self) -> CrashPoint {
        self.trace.end()
    }

    pub(crate) fn ops_since(&self, point: CrashPoint) -> &[Op] {
        &self.trace.ops[point.index()..]
    }

    pub(crate) fn sync_flags(&self, inode: Inode) -> InodeSyncFlags {
        self.tree.node(inode).map(|node| node.attrs.sync_flags).unwrap_or_default()
    }

    /// Whether `inode` has a name in the data directory.
    pub(crate) fn has_name(&self, inode: Inode) -> bool {
        self.link_counts[inode.index()] > 0
    }

    /// The trace's inode for a real file, if the file belongs to the data directory.
    ///
    /// A known file that has links, but none in the data directory, was either moved out or is an
    /// unrelated file that reuses the inode number.
    pub(crate) fn inode(&self, metadata: &Metadata) -> Option<Inode> {
        let inode = *self.inodes.get(&metadata.into())?;
        let is_same_type = metadata.is_file() == self.tree.content(inode).is_some()
            && metadata.is_dir() == self.tree.is_dir(inode);
        (is_same_type && (self.has_name(inode) || metadata.nlink() == 0)).then_some(inode)
    }

    /// Assigns the next new inode to a real file, and returns that inode.
    pub(crate) fn assign_inode(&mut self, metadata: &Metadata) -> Inode {
        self.inodes.insert(metadata.into(), self.tree.next_inode());
        self.tree.next_inode()
    }

    /// Forgets the inode that a real file's number was assigned to, so that its history is dropped.
    pub(crate) fn forget_file(&mut self, metadata: &Metadata) {
        self.inodes.remove(&metadata.into());
    }

    /// Whether a real file was moved out of the data directory with unsynced changes.
    pub(crate) fn moved_out_unsynced(&self, metadata: &Metadata) -> bool {
        self.inodes.get(&metadata.into()).is_some_and(|inode| self.unsynced.contains(inode))
    }

    fn update_unsynced(&mut self, change: &Change) {
        match change {
            Change::Write { inode, .. }
            | Change::Zero { inode, .. }
            | Change::Shift { inode, .. }
            | Change::Resize { inode, .. } => self.unsynced.extend([inode]),
            Change::Sync { inode, scope: SyncScope::InodeFlag } if !self.tree.is_dir(*inode) => {}
            Change::Sync { inode, scope } if !matches!(scope, SyncScope::Range(_)) => {
                self.unsynced.remove(inode);
            }
            Change::SyncAll => self.unsynced.clear(),
            _ => self.unsynced.extend(change.changed_dirs()),
        }
    }

    /// The files that have changed since their last sync, in inode order.
    pub(crate) fn unsynced_files(&self) -> Vec<Inode> {
        let mut files: Vec<Inode> =
            self.unsynced.iter().copied().filter(|&inode| !self.tree.is_dir(inode)).collect();
        files.sort_unstable();
        files
    }

    /// Appends a write of `data`.
    pub(crate) fn write(
        &mut self,
        inode: Inode,
        offset: u64,
        data: &[u8],
        origin: CallOrigin,
    ) -> Result<&mut Op> {
        self.written_bytes += data.len() as u64;
        if self.written_bytes > MAX_WRITTEN_BYTES {
            return Err(RecordError::Limit("16 GiB written"));
        }
        let data = store_bytes(&mut self.spool, data)?;
        self.push(Change::Write { inode, offset, data }, origin)
    }

    /// Truncates some asynchronous writes to their actual `lengths`, and rebuilds the tree. No
    /// write before `oldest` may be shortened, either now or later.
    pub(crate) fn shorten_writes(&mut self, lengths: &[(OpId, u64)], oldest: OpId) -> Result<()> {
        for &(op, len) in lengths {
            if let Change::Write { data, .. } = &mut self.trace.ops[op.index()].change {
                data.truncate(len as usize);
            }
        }
        let replay = |tree: &mut FileTree, ops: &[Op]| {
            ops.iter().try_for_each(|op| apply(tree, &op.change, "io_submit"))
        };
        let (point, tree) = &mut self.checkpoint;
        replay(tree, &self.trace.ops[point.index()..oldest.index()])?;
        *point = oldest.before();
        self.tree = tree.clone();
        replay(&mut self.tree, &self.trace.ops[oldest.index()..])
    }

    /// Appends `change`, and returns the operation so that the caller can adjust its timing.
    pub(crate) fn push(&mut self, change: Change, origin: CallOrigin) -> Result<&mut Op> {
        if self.trace.ops.len() == MAX_OPS {
            return Err(RecordError::Limit("1,000,000 operations"));
        }
        let unlinked = match &change {
            Change::Unlink { dentry } | Change::Rename { to: dentry, .. } => {
                self.tree.entry(dentry)
            }
            _ => None,
        };
        apply(&mut self.tree, &change, origin.call)?;
        match &change {
            Change::Create { dentry, .. } => self.link_counts.push(u32::from(dentry.is_some())),
            Change::Link { inode, .. } => self.link_counts[inode.index()] += 1,
            _ => {}
        }
        self.update_unsynced(&change);
        // When a directory is moved out, every name under it leaves the data directory too.
        let mut unlinked: Vec<Inode> = unlinked.into_iter().collect();
        while let Some(inode) = unlinked.pop() {
            self.link_counts[inode.index()] = self.link_counts[inode.index()].saturating_sub(1);
            if let Some(InodeBody::Dir(entries)) = self.tree.node(inode).map(|node| &node.body) {
                unlinked.extend(entries.values());
            }
        }
        self.started_syncs.clear();
        let index = self.trace.ops.len();
        self.trace.push(change, origin.id);
        if let Some(clock) = &self.clock {
            self.clock_values.push(clock());
        }
        Ok(&mut self.trace.ops[index])
    }

    /// Notes that the sync `change` begins now, and will be logged later.
    pub(crate) fn start_sync(&mut self, change: &Change, origin: CallOrigin) {
        match change {
            Change::Sync { scope: SyncScope::Filesystem, .. } | Change::SyncAll => {
                self.started_syncs.push((None, origin))
            }
            Change::Sync { inode, .. } => self.started_syncs.push((Some(*inode), origin)),
            _ => {}
        }
    }

    /// Records that the program can know from now on that the asynchronous `op` is complete.
    ///
    /// Time is counted in operations. If a sync began since the last one, it would seem to cover
    /// `op`, so the start of that sync is first logged as an operation with no effect.
    pub(crate) fn end_now(&mut self, op: OpId) -> Result<()> {
        let change = &self.trace.ops[op.index()].change;
        for inode in change.inode().into_iter().chain(change.changed_dirs()) {
            let mut syncs = self.started_syncs.iter();
            if let Some(&(_, origin)) =
                syncs.find(|(synced, _)| synced.is_none_or(|it| it == inode))
            {
                self.push(Change::SyncHint { inode }, origin)?;
            }
        }
        self.set_ended(op, self.now());
        Ok(())
    }

    /// Records that the program could know at `point` that `op` was complete.
    pub(crate) fn set_ended(&mut self, op: OpId, point: CrashPoint) {
        self.trace.ops[op.index()].ended = point;
    }
}

fn apply(tree: &mut FileTree, change: &Change, call: &'static str) -> Result<()> {
    tree.apply(change).map_err(|cause| RecordError::Diverged { call, cause: cause.to_string() })
}
