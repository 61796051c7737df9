//! What a tree has in common with the one that it was made from.
//!
//! All the states of a run descend from one starting tree, most of which never changes. A tree
//! remembers which of that base's names lead to anything that has, so hashing it, or comparing it
//! with a relative, costs what changed and not what is there.

use std::collections::BTreeSet;
use std::sync::Arc;

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

use super::Tree;
use crate::name::Name;
use crate::trace::Place;
use crate::units::Inode;

#[derive(Debug)]
pub(super) struct Base {
    pub(super) tree: Tree,
    /// By inode.
    pub(super) inodes: Vec<Sealed>,
}

/// One inode as it was in the base.
#[derive(Clone, Debug, Default)]
pub(super) struct Sealed {
    pub(super) digest: u128,
    /// For a directory that a name led to, the sum of its entries' hashes.
    pub(super) entries: Option<u128>,
    places: Vec<Place>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Changes {
    base: Option<Arc<Base>>,
    /// By directory of the base. Under any other of its names, all is as it was and has no second name.
    stirred: RedBlackTreeMapSync<Inode, RedBlackTreeSetSync<Name>>,
}

impl Changes {
    /// The base, if `dir` is one of its directories.
    pub(super) fn base_of(&self, dir: Inode) -> Option<&Base> {
        self.base.as_deref().filter(|base| {
            base.inodes.get(dir.index()).is_some_and(|sealed| sealed.entries.is_some())
        })
    }

    pub(super) fn stirred(&self, dir: Inode) -> impl Iterator<Item = &Name> {
        self.stirred.get(&dir).into_iter().flatten()
    }

    fn is_stirred(&self, place: &Place) -> bool {
        self.stirred.get(&place.dir).is_some_and(|names| names.contains(&place.name))
    }

    fn set_stirred(&mut self, place: &Place, stirred: bool) {
        if self.is_stirred(place) != stirred {
            let (names, name) =
                (self.stirred.get(&place.dir).cloned().unwrap_or_default(), &place.name);
            let names = if stirred { names.insert(name.clone()) } else { names.remove(name) };
            self.stirred.insert_mut(place.dir, names);
        }
    }

    /// Notes that `inode` is about to change.
    pub(super) fn note_inode(&mut self, inode: Inode) {
        let Some(base) = self.base.clone() else { return };
        for place in base.inodes.get(inode.index()).into_iter().flat_map(|sealed| &sealed.places) {
            let mut next = Some(place);
            while let Some(place) = next.filter(|place| !self.is_stirred(place)) {
                self.set_stirred(place, true);
                next = base.inodes[place.dir.index()].places.first();
            }
        }
    }

    /// Notes that `place` is about to lead to `inode`.
    pub(super) fn note_entry(&mut self, place: &Place, inode: Option<Inode>) {
        inode.inspect(|&inode| self.note_inode(inode));
        if let Some(base) = self.base_of(place.dir) {
            // A temporary name that has come and gone is forgotten, or they would pile up.
            self.set_stirred(place, inode.is_some() || base.tree.entry(place).is_some());
        }
    }
}

impl Tree {
    /// Makes this tree the base of all that are made from it. No result depends on that, only speed.
    pub fn seal(&mut self) {
        self.changes = Changes::default();
        let mut inodes = vec![Sealed::default(); self.nodes.len()];
        for visit in self.hashed_walk() {
            let sealed = &mut inodes[visit.inode.index()];
            sealed.digest = visit.digest;
            sealed.entries = self.is_dir(visit.inode).then_some(visit.entries);
            sealed.places.extend(visit.place.map(|(dir, name)| Place { dir, name: name.clone() }));
        }
        let linked: Vec<Inode> = (0..inodes.len() as u32)
            .map(Inode)
            .filter(|inode| inodes[inode.index()].places.len() > 1)
            .collect();
        self.changes.base = Some(Arc::new(Base { tree: self.clone(), inodes }));
        linked.into_iter().for_each(|inode| self.changes.note_inode(inode));
    }

    /// The names under which `dir` may differ from the directory `theirs` of `other`.
    pub fn names_to_compare<'a>(
        &'a self,
        dir: Inode,
        other: &'a Self,
        theirs: Inode,
    ) -> BTreeSet<&'a Name> {
        match (self.changes.base_of(dir), other.changes.base_of(theirs)) {
            (Some(base), Some(their_base)) if dir == theirs && std::ptr::eq(base, their_base) => {
                self.changes.stirred(dir).chain(other.changes.stirred(dir)).collect()
            }
            _ => self.names(dir).chain(other.names(theirs)).collect(),
        }
    }

    /// The names in `dir`.
    pub fn names(&self, dir: Inode) -> impl Iterator<Item = &Name> {
        self.entries(dir).into_iter().flat_map(RedBlackTreeMapSync::keys)
    }
}
