//! The trace as it grows, the tree that it implies, and which real file each inode is.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use brownout_dirtree::{Identity, Snapshot, SnapshotError};
use brownout_model::{
    Body, Change, Inode, Op, OpId, OriginId, Point, SyncFlags, SyncScope, Trace, Tree,
};
use brownout_sys::Spool;
use bytes::Bytes;

use crate::{Clock, RecordError};

const MOST_OPS: usize = 1_000_000;
const MOST_WRITTEN_BYTES: u64 = 16 << 30;

/// A call by its name in reports, and where it came from.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) call: &'static str,
    pub(crate) origin: OriginId,
}

pub(crate) struct Log {
    trace: Trace,
    tree: Tree,
    /// The tree at a point before every write that may yet be shortened.
    checkpoint: (Point, Tree),
    known: HashMap<Identity, Inode>,
    /// By inode, how many names it has in the data directory.
    names: Vec<u32>,
    /// The inodes that have changed since they were last synced, in case one leaves and comes back.
    unsynced: HashSet<Inode>,
    written: u64,
    clock: Option<Clock>,
    pub(crate) stamps: Vec<u64>,
    pub(crate) spool: Spool,
}

impl Log {
    pub(crate) fn new(
        Snapshot { tree: start, inodes: known }: Snapshot,
        spool: Spool,
        clock: Option<Clock>,
    ) -> Self {
        let mut names = vec![0; start.next_inode().0 as usize];
        names[0] = 1;
        start.paths().iter().for_each(|(_, _, inode)| names[inode.0 as usize] += 1);
        Self {
            tree: start.clone(),
            checkpoint: (Point(0), start.clone()),
            trace: Trace::new(start),
            known,
            names,
            unsynced: HashSet::new(),
            written: 0,
            clock,
            stamps: Vec::new(),
            spool,
        }
    }

    pub(crate) fn tree(&self) -> &Tree {
        &self.tree
    }

    pub(crate) fn size(&self, inode: Inode) -> u64 {
        self.tree.content(inode).map_or(0, |content| content.size())
    }

    pub(crate) fn now(&self) -> Point {
        self.trace.end()
    }

    pub(crate) fn ops_since(&self, point: Point) -> &[Op] {
        &self.trace.ops[point.index()..]
    }

    pub(crate) fn sync_flags(&self, inode: Inode) -> SyncFlags {
        self.tree.node(inode).map(|node| node.attrs.sync_flags).unwrap_or_default()
    }

    /// Whether `inode` has a name in the data directory.
    pub(crate) fn has_name(&self, inode: Inode) -> bool {
        self.names[inode.0 as usize] > 0
    }

    /// The inode that a real file is, if it belongs to the data directory.
    ///
    /// One that has no name here and has one elsewhere was moved out, or is a stranger with a
    /// reused number.
    pub(crate) fn inode(&self, metadata: &Metadata) -> Option<Inode> {
        let inode = *self.known.get(&metadata.into())?;
        let alike = metadata.is_file() == self.tree.content(inode).is_some()
            && metadata.is_dir() == self.tree.is_dir(inode);
        (alike && (self.has_name(inode) || metadata.nlink() == 0)).then_some(inode)
    }

    /// Says that a real file is the next new inode, and returns that.
    pub(crate) fn adopt(&mut self, metadata: &Metadata) -> Inode {
        self.known.insert(metadata.into(), self.tree.next_inode());
        self.tree.next_inode()
    }

    /// Says that a real file outside owes nothing to whatever had its number here before.
    pub(crate) fn disown(&mut self, metadata: &Metadata) {
        self.known.remove(&metadata.into());
    }

    /// Whether a real file was once in the data directory, and left it with changes not synced.
    pub(crate) fn left_unsynced(&self, metadata: &Metadata) -> bool {
        self.known.get(&metadata.into()).is_some_and(|inode| self.unsynced.contains(inode))
    }

    fn note_syncing(&mut self, change: &Change) {
        match change {
            Change::Write { inode, .. }
            | Change::Zero { inode, .. }
            | Change::Shift { inode, .. }
            | Change::Resize { inode, .. } => self.unsynced.extend([inode]),
            Change::Create { place: Some(place), .. }
            | Change::Link { place, .. }
            | Change::Unlink { place } => self.unsynced.extend([place.dir]),
            Change::Rename { from, to } | Change::Exchange { from, to } => {
                self.unsynced.extend([from.dir, to.dir])
            }
            Change::Sync { inode, scope: SyncScope::Flagged } if !self.tree.is_dir(*inode) => {}
            Change::Sync { inode, scope } if !matches!(scope, SyncScope::Range(_)) => {
                self.unsynced.remove(inode);
            }
            Change::SyncAll => self.unsynced.clear(),
            _ => {}
        }
    }

    /// The files that have changed since they were last synced, in order.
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
        caller: Caller,
    ) -> Result<&mut Op, RecordError> {
        self.written += data.len() as u64;
        if self.written > MOST_WRITTEN_BYTES {
            return Err(RecordError::Limit("16 GiB written"));
        }
        let data = self.keep(data)?;
        self.push(Change::Write { inode, offset, data }, caller)
    }

    /// Copies `data` to the spool.
    pub(crate) fn keep(&mut self, data: &[u8]) -> Result<Bytes, SnapshotError> {
        (self.spool.keep(data))
            .map_err(|cause| SnapshotError::Spool { path: self.spool.dir().to_owned(), cause })
    }

    /// Cuts each of some asynchronous writes to the length that it turned out to have, and corrects
    /// the tree. No write before `oldest` is among them, or will be shortened later.
    pub(crate) fn shorten_writes(
        &mut self,
        lengths: &[(OpId, u64)],
        oldest: OpId,
    ) -> Result<(), RecordError> {
        for &(op, len) in lengths {
            if let Change::Write { data, .. } = &mut self.trace.ops[op.index()].change {
                data.truncate(len as usize);
            }
        }
        let replay = |tree: &mut Tree, ops: &[Op]| {
            let applied = ops.iter().try_for_each(|op| tree.apply(&op.change));
            applied.map_err(|cause| RecordError::Diverged {
                call: "io_submit",
                cause: cause.to_string(),
            })
        };
        let (point, tree) = &mut self.checkpoint;
        replay(tree, &self.trace.ops[point.index()..oldest.index()])?;
        *point = oldest.before();
        self.tree = tree.clone();
        replay(&mut self.tree, &self.trace.ops[oldest.index()..])
    }

    /// Appends `change`, and returns the operation so that its timing can be corrected.
    pub(crate) fn push(&mut self, change: Change, caller: Caller) -> Result<&mut Op, RecordError> {
        if self.trace.ops.len() == MOST_OPS {
            return Err(RecordError::Limit("1,000,000 operations"));
        }
        let unnamed = match &change {
            Change::Unlink { place } | Change::Rename { to: place, .. } => self.tree.entry(place),
            _ => None,
        };
        self.tree.apply(&change).map_err(|cause| RecordError::Diverged {
            call: caller.call,
            cause: cause.to_string(),
        })?;
        match &change {
            Change::Create { place, .. } => self.names.push(u32::from(place.is_some())),
            Change::Link { inode, .. } => self.names[inode.0 as usize] += 1,
            _ => {}
        }
        self.note_syncing(&change);
        // A directory that is moved out takes the names in it along.
        let mut unnamed: Vec<Inode> = unnamed.into_iter().collect();
        while let Some(inode) = unnamed.pop() {
            self.names[inode.0 as usize] = self.names[inode.0 as usize].saturating_sub(1);
            if let Some(Body::Dir(entries)) = self.tree.node(inode).map(|node| &node.body) {
                unnamed.extend(entries.values());
            }
        }
        let index = self.trace.ops.len();
        self.trace.push(change, caller.origin);
        self.stamps.extend(self.clock.as_ref().map(|clock| clock()));
        Ok(&mut self.trace.ops[index])
    }

    /// Says that the program could know at `point` that `op` was done.
    pub(crate) fn end(&mut self, op: OpId, point: Point) {
        self.trace.ops[op.index()].ended = point;
    }

    pub(crate) fn into_parts(self) -> (Trace, Tree) {
        (self.trace, self.tree)
    }
}
