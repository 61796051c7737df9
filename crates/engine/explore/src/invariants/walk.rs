//! The walk through a trace on which the roles, the generations and the built-in rule all take
//! their snapshots of files. Each of them decides at which operations to take one.

use std::collections::BTreeSet;

use brownout_model::{Change, FileContent, FileTree, Inode, OpId, Timeline};

/// Replays a trace one operation at a time, and tracks which files have new contents.
pub(super) struct FileWalk<'a> {
    timeline: &'a Timeline,
    /// The tree after the operations so far.
    pub(super) tree: FileTree,
    /// The inodes that have had no snapshot since they were created or last written.
    pub(super) dirty: BTreeSet<Inode>,
}

impl<'a> FileWalk<'a> {
    pub(super) fn new(timeline: &'a Timeline) -> Self {
        let tree = timeline.trace().start.clone();
        Self { timeline, dirty: (0..tree.next_inode().0).map(Inode).collect(), tree }
    }

    /// Applies `op`. If it removes or moves a name, returns the inodes that were at its source and
    /// at its destination.
    pub(super) fn apply(&mut self, op: OpId) -> [Option<Inode>; 2] {
        let change = self.timeline.change(op);
        let dentries = change.dentries();
        let displaced = [0, 1].map(|nth| self.tree.entry(dentries.get(nth)?));
        let applied = self.tree.apply(change);
        debug_assert!(applied.is_ok(), "building the timeline applied every operation");
        match change {
            Change::Create { inode, .. } => self.dirty.extend([inode]),
            _ => self.dirty.extend(change.written_inode()),
        }
        displaced
    }

    pub(super) fn dirty_inodes(&self) -> Vec<Inode> {
        self.dirty.iter().copied().collect()
    }

    /// The contents of `inode`, if it is a regular file that has changed since its last snapshot.
    pub(super) fn snapshot(&mut self, inode: Inode) -> Option<&FileContent> {
        self.tree.content(self.dirty.take(&inode)?)
    }
}
