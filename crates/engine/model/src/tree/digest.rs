//! A hash of a tree. A directory's is made from the sum of its entries', so the entries that are as
//! they were in the tree's base need not be visited.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128, xxh3_128_with_seed};

use super::{Attrs, Body, Node, Tree};
use crate::name::{Name, TreePath};
use crate::units::Inode;

/// A walk is no longer than this as a rule, since it leaves out what has not changed.
const SMALL_WALK: usize = 12;

/// One name that a walk met.
pub(super) struct Visit<'a> {
    pub(super) inode: Inode,
    pub(super) place: Option<(Inode, &'a Name)>,
    /// The position of its directory in the walk.
    parent: usize,
    /// A hash of its path.
    path: u64,
    /// The sum of its entries' hashes.
    pub(super) entries: u128,
    pub(super) digest: u128,
}

impl Tree {
    /// A hash of all that can be reached by name, hard links included. Inode numbers do not count.
    pub fn digest(&self) -> u128 {
        let walk = self.hashed_walk();
        let links = linked(&walk).into_iter().map(|names| {
            let paths = names.iter().map(|&position| u128::from(walk[position].path));
            xxh3_128(&paths.sum::<u128>().to_le_bytes())
        });
        links.fold(walk[0].digest, u128::wrapping_add)
    }

    /// The paths of each inode that has more than one, in order.
    pub fn hard_links(&self) -> BTreeMap<Inode, Vec<TreePath>> {
        let walk = self.walk();
        let path = |position: usize| {
            let lineage = std::iter::successors(walk.get(position), |visit| walk.get(visit.parent));
            let names: Vec<&Name> = lineage.map_while(|visit| Some(visit.place?.1)).collect();
            names.iter().rev().fold(TreePath::default(), |path, name| path.join(name))
        };
        let entry = |names: Vec<usize>| {
            let mut paths: Vec<TreePath> = names.iter().map(|&position| path(position)).collect();
            paths.sort_unstable();
            (walk[names[0]].inode, paths)
        };
        linked(&walk).into_iter().map(entry).collect()
    }

    /// The data directory and every name that may lead to a change, each after its directory.
    fn walk(&self) -> Vec<Visit<'_>> {
        let root =
            Visit { inode: Inode::ROOT, place: None, parent: 0, path: 0, entries: 0, digest: 0 };
        let (mut walk, mut entered) = (Vec::with_capacity(SMALL_WALK), FxHashSet::default());
        walk.push(root);
        for parent in 0.. {
            let Some(&Visit { inode: dir, path, .. }) = walk.get(parent) else { break };
            let is_new = |_: &&_| parent == 0 || (dir != Inode::ROOT && entered.insert(dir));
            let Some(entries) = self.entries(dir).filter(is_new) else { continue };
            let visit = |(name, &inode)| {
                let path = xxh3_64_with_seed(Name::as_bytes(name), path);
                Visit { inode, place: Some((dir, name)), parent, path, entries: 0, digest: 0 }
            };
            match self.changes.base_of(dir) {
                None => walk.extend(entries.iter().map(visit)),
                Some(_) => {
                    let stirred = self.changes.stirred(dir);
                    walk.extend(stirred.filter_map(|name| entries.get_key_value(name)).map(visit));
                }
            }
        }
        walk
    }

    pub(super) fn hashed_walk(&self) -> Vec<Visit<'_>> {
        let mut walk = self.walk();
        for position in (0..walk.len()).rev() {
            let Visit { inode, place, parent, entries, .. } = walk[position];
            let entries = entries.wrapping_add(self.unchanged_entries(inode));
            let digest = self.node(inode).map_or(0, |node| hash_node(node, entries));
            (walk[position].entries, walk[position].digest) = (entries, digest);
            if let Some((_, name)) = place {
                let sum = &mut walk[parent].entries;
                *sum = sum.wrapping_add(hash_entry(name, digest));
            }
        }
        walk
    }

    /// The sum of the hashes of those entries of `dir` that a walk leaves out.
    fn unchanged_entries(&self, dir: Inode) -> u128 {
        let Some(base) = self.changes.base_of(dir) else { return 0 };
        let stirred = self.changes.stirred(dir).filter_map(|name| {
            Some(hash_entry(name, base.inodes[base.tree.child(dir, name)?.index()].digest))
        });
        stirred.fold(base.inodes[dir.index()].entries.unwrap_or(0), u128::wrapping_sub)
    }
}

/// For each inode that `walk` met more than once, where it did.
fn linked(walk: &[Visit<'_>]) -> Vec<Vec<usize>> {
    let is_repeat = |(position, visit): (usize, &Visit<'_>)| {
        walk[..position].iter().any(|other| other.inode == visit.inode)
    };
    if walk.len() <= SMALL_WALK && !walk.iter().enumerate().any(is_repeat) {
        return Vec::new();
    }
    let mut met: Vec<(Inode, usize)> = walk.iter().map(|visit| visit.inode).zip(0..).collect();
    met.sort_unstable();
    let groups = met.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1);
    groups.map(|group| group.iter().map(|&(_, position)| position).collect()).collect()
}

/// A hash of `digest` in the context of `seed`. Equal digests in other contexts are unrelated.
fn seeded(digest: u128, seed: u64) -> u128 {
    xxh3_128_with_seed(&digest.to_le_bytes(), seed)
}

fn hash_entry(name: &Name, digest: u128) -> u128 {
    seeded(digest.wrapping_add(xxh3_128(name.as_bytes())), 0)
}

fn hash_node(node: &Node, entries: u128) -> u128 {
    let Attrs { mode, uid, gid, modified, extended, sync_flags } = &*node.attrs;
    let (kind, body): (u64, u128) = match &node.body {
        Body::File(content) => (1, content.digest()),
        Body::Dir(_) => (2, entries),
        Body::Symlink(target) => (3, xxh3_128(target)),
        Body::Fifo => (4, 0),
        Body::Socket => (5, 0),
    };
    let owner = u128::from(*uid) << 96
        | u128::from(*gid) << 64
        | u128::from(modified.unwrap_or(i64::MIN).cast_unsigned());
    let fields = extended.iter().flat_map(|(name, value)| [name, value]);
    let flags = u64::from(sync_flags.sync) | u64::from(sync_flags.dirsync) << 1;
    let attrs = fields.fold(seeded(owner, u64::from(*mode) << 8 | flags << 40), |hash, field| {
        seeded(hash.wrapping_add(xxh3_128(field)), 6)
    });
    seeded(body.wrapping_add(attrs), kind)
}
