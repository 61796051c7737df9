//! Where each inode is named while a trace runs, and the order that changes to names must keep.

use std::collections::HashMap;

use super::{Atom, Cell};
use crate::name::TreePath;
use crate::trace::Place;
use crate::tree::{InvalidChange, Tree};
use crate::units::Inode;

#[derive(Clone, Default)]
struct Naming {
    /// Each present name, with the atom that made it unless the starting tree had it.
    places: Vec<(Place, Option<Atom>)>,
    /// The path, as of the last time that this inode gained or lost a name.
    remembered: Option<TreePath>,
    /// For a directory, the last time that it moved.
    moved: Option<Atom>,
    /// For a directory, the changes to its entries.
    changes: Vec<Atom>,
}

pub(super) struct Names {
    inodes: Vec<Naming>,
    last_change: HashMap<Place, Atom>,
}

impl Names {
    pub(super) fn new(start: &Tree) -> Self {
        let mut inodes = vec![Naming::default(); start.next_inode().index()];
        for (_, place, inode) in start.paths() {
            inodes[inode.index()].places.push((place, None));
        }
        Self { inodes, last_change: HashMap::new() }
    }

    pub(super) fn add_inode(&mut self) {
        self.inodes.push(Naming::default());
    }

    pub(super) fn is_unlinked(&self, inode: Inode) -> bool {
        inode != Inode::ROOT && self.inodes[inode.index()].places.is_empty()
    }

    /// `inode`, then the directories above it. A directory that is inside itself ends the chain.
    fn lineage(&self, inode: Inode) -> impl Iterator<Item = Inode> {
        let parent =
            |inode: &Inode| self.inodes[inode.index()].places.last().map(|(place, _)| place.dir);
        std::iter::successors(Some(inode), parent).take(self.inodes.len())
    }

    /// The newest path of `inode`, or the last that it had.
    pub(super) fn path(&self, inode: Inode) -> TreePath {
        let lineage: Vec<Inode> = self.lineage(inode).collect();
        lineage.iter().rev().fold(TreePath::default(), |above, &inode| {
            let naming = &self.inodes[inode.index()];
            match naming.places.last() {
                Some((place, _)) => above.join(&place.name),
                None if inode == Inode::ROOT => above,
                None => naming.remembered.clone().unwrap_or_else(TreePath::nameless),
            }
        })
    }

    pub(super) fn path_of(&self, place: &Place) -> TreePath {
        self.path(place.dir).join(&place.name)
    }

    /// The atoms that made the names of `inode` and those of the directories above them that have not moved.
    pub(super) fn leading_to(&self, inode: Inode) -> Box<[Atom]> {
        let mut atoms = Vec::new();
        for (place, atom) in &self.inodes[inode.index()].places {
            atoms.extend(atom);
            let above = self.lineage(place.dir).map(|dir| &self.inodes[dir.index()]);
            let made = above.filter(|dir| dir.moved.is_none()).flat_map(|dir| &dir.places);
            atoms.extend(made.filter_map(|(_, atom)| *atom));
        }
        atoms.into()
    }

    /// Takes in one operation's `cells`, and adds the `(earlier, later)` pairs that they imply.
    pub(super) fn change(
        &mut self,
        cells: &[Cell],
        tree: &Tree,
        order: &mut Vec<(Atom, Atom)>,
    ) -> Result<(), InvalidChange> {
        for cell in cells {
            let mut earlier: Vec<Atom> =
                self.last_change.insert(cell.place.clone(), cell.atom).into_iter().collect();
            if cell.atom.is_old_name() {
                earlier.push(Atom::main(cell.atom.op()));
            }
            if let Some(old) = cell.before {
                let path = self.path_of(&cell.place);
                let naming = &mut self.inodes[old.index()];
                naming.places.retain(|(place, _)| *place != cell.place);
                naming.remembered = Some(path);
                // A directory is emptied before it is removed.
                if cells.iter().all(|other| other.after != Some(old)) {
                    earlier.append(&mut naming.changes);
                }
            }
            // Without this, losing an earlier move could leave a directory inside itself.
            if cell.after.is_some_and(|new| tree.is_dir(new)) && cells.len() > 1 {
                earlier.extend(
                    self.lineage(cell.place.dir).filter_map(|dir| self.inodes[dir.index()].moved),
                );
            }
            order.extend(
                earlier.into_iter().filter(|&atom| atom != cell.atom).map(|atom| (atom, cell.atom)),
            );
            self.inodes[cell.place.dir.index()].changes.push(cell.atom);
        }
        for cell in cells {
            let Some(new) = cell.after else { continue };
            if tree.is_dir(new) {
                if !self.is_unlinked(new) || self.lineage(cell.place.dir).any(|dir| dir == new) {
                    return Err(InvalidChange(
                        "a directory would have two names or be inside itself",
                    ));
                }
                let naming = &mut self.inodes[new.index()];
                if naming.remembered.is_some() {
                    order.extend(
                        naming.moved.replace(cell.atom).map(|earlier| (earlier, cell.atom)),
                    );
                }
            }
            self.inodes[new.index()].places.push((cell.place.clone(), Some(cell.atom)));
        }
        Ok(())
    }
}
