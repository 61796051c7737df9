//! Tracks each inode's names through a trace, and derives the order in which name changes persist.

use std::collections::HashMap;

use super::{DentryUpdate, MetadataAtom};
use crate::name::TreePath;
use crate::trace::Dentry;
use crate::tree::{FileTree, InvalidChange, require};
use crate::units::Inode;

/// The current names of one inode.
#[derive(Clone, Default)]
struct InodeNames {
    /// Each name, with the atom that created it, or `None` if the starting tree had it.
    dentries: Vec<(Dentry, Option<MetadataAtom>)>,
    /// The path that the inode most recently lost.
    last_removed_path: Option<TreePath>,
    /// For a directory, its most recent move.
    moved: Option<MetadataAtom>,
    /// For a directory, the changes to its entries.
    changes: Vec<MetadataAtom>,
}

/// The names of every inode, and the latest change to each directory entry.
pub(super) struct NameTracker {
    inodes: Vec<InodeNames>,
    last_change: HashMap<Dentry, MetadataAtom>,
}

impl NameTracker {
    pub(super) fn new(start: &FileTree) -> Self {
        let mut inodes = vec![InodeNames::default(); start.next_inode().index()];
        for (_, dentry, inode) in start.paths() {
            inodes[inode.index()].dentries.push((dentry, None));
        }
        Self { inodes, last_change: HashMap::new() }
    }

    pub(super) fn add_inode(&mut self) {
        self.inodes.push(InodeNames::default());
    }

    pub(super) fn is_unlinked(&self, inode: Inode) -> bool {
        inode != Inode::ROOT && self.inodes[inode.index()].dentries.is_empty()
    }

    /// Yields `inode` and then its ancestors. The length is bounded in case of a directory cycle.
    fn ancestors(&self, inode: Inode) -> impl Iterator<Item = Inode> {
        let parent = |inode: &Inode| {
            self.inodes[inode.index()].dentries.last().map(|(dentry, _)| dentry.dir)
        };
        std::iter::successors(Some(inode), parent).take(self.inodes.len())
    }

    /// The newest path of `inode`, or its last path if it is unlinked.
    pub(super) fn path(&self, inode: Inode) -> TreePath {
        let ancestors: Vec<Inode> = self.ancestors(inode).collect();
        ancestors.iter().rev().fold(TreePath::default(), |above, &inode| {
            let names = &self.inodes[inode.index()];
            match names.dentries.last() {
                Some((dentry, _)) => above.join(&dentry.name),
                None if inode == Inode::ROOT => above,
                None => names.last_removed_path.clone().unwrap_or_else(TreePath::nameless),
            }
        })
    }

    pub(super) fn path_of(&self, dentry: &Dentry) -> TreePath {
        self.path(dentry.dir).join(&dentry.name)
    }

    /// The atoms that created the names of `inode` and of its ancestors, except ancestors that
    /// moved.
    pub(super) fn path_atoms(&self, inode: Inode) -> Box<[MetadataAtom]> {
        let mut atoms = Vec::new();
        for (dentry, atom) in &self.inodes[inode.index()].dentries {
            atoms.extend(atom);
            let above = self.ancestors(dentry.dir).map(|dir| &self.inodes[dir.index()]);
            let made = above.filter(|dir| dir.moved.is_none()).flat_map(|dir| &dir.dentries);
            atoms.extend(made.filter_map(|(_, atom)| *atom));
        }
        atoms.into()
    }

    /// Applies one operation's `updates`, and adds the `(earlier, later)` pairs they imply to
    /// `order`.
    pub(super) fn apply(
        &mut self,
        updates: &[DentryUpdate],
        tree: &FileTree,
        order: &mut Vec<(MetadataAtom, MetadataAtom)>,
    ) -> Result<(), InvalidChange> {
        for update in updates {
            let mut earlier: Vec<MetadataAtom> =
                self.last_change.insert(update.dentry.clone(), update.atom).into_iter().collect();
            if update.atom.is_old_name() {
                earlier.push(MetadataAtom::main(update.atom.op()));
            }
            if let Some(old) = update.before {
                let path = self.path_of(&update.dentry);
                let names = &mut self.inodes[old.index()];
                names.dentries.retain(|(dentry, _)| *dentry != update.dentry);
                names.last_removed_path = Some(path);
                // A directory is emptied before it is removed.
                if updates.iter().all(|other| other.after != Some(old)) {
                    earlier.append(&mut names.changes);
                }
            }
            // Without this, losing an earlier move could leave a directory inside itself.
            if update.after.is_some_and(|new| tree.is_dir(new)) && updates.len() > 1 {
                let above = self.ancestors(update.dentry.dir);
                earlier.extend(above.filter_map(|dir| self.inodes[dir.index()].moved));
            }
            earlier.retain(|&atom| atom != update.atom);
            order.extend(earlier.into_iter().map(|atom| (atom, update.atom)));
            self.inodes[update.dentry.dir.index()].changes.push(update.atom);
        }
        for update in updates {
            let Some(new) = update.after else { continue };
            if tree.is_dir(new) {
                let is_in_itself = self.ancestors(update.dentry.dir).any(|dir| dir == new);
                let problem = "a directory would have two names or be inside itself";
                require(self.is_unlinked(new) && !is_in_itself, problem)?;
                let names = &mut self.inodes[new.index()];
                if names.last_removed_path.is_some()
                    && let Some(earlier) = names.moved.replace(update.atom)
                {
                    order.push((earlier, update.atom));
                }
            }
            self.inodes[new.index()].dentries.push((update.dentry.clone(), Some(update.atom)));
        }
        Ok(())
    }
}
