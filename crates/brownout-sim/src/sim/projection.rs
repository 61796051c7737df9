//! Makes the cost of a simulated crash depend on what has changed, rather than on how much is
//! stored.
//!
//! The model indexes every inode of a trace. It is therefore given a trace on a reduced tree, which
//! has only the inodes that recent operations touch and their parent directories. The crashed
//! versions of those inodes are then copied back into the whole tree.

use std::collections::{BTreeSet, HashMap};

use brownout_model::{
    Attrs, Change, Dentry, FileTree, Inode, OpOrigin, OpOriginId, Timeline, Trace,
};
use rpds::RedBlackTreeMapSync;

use super::history::OpHistory;

/// A file tree with an index from each inode to its directory entries.
#[derive(Clone)]
pub(super) struct DentryIndexedTree {
    pub(super) tree: FileTree,
    /// The index, which is built on first use and then kept up to date.
    dentries: Option<RedBlackTreeMapSync<Inode, Vec<Dentry>>>,
}

impl DentryIndexedTree {
    pub(super) fn new(tree: FileTree) -> Self {
        Self { tree, dentries: None }
    }

    pub(super) fn build_index(&mut self) {
        if self.dentries.is_none() {
            self.dentries = Some(RedBlackTreeMapSync::new_sync());
            for (_, place, inode) in self.tree.paths() {
                self.update_index(&place, None, Some(inode));
            }
        }
    }

    fn dentries(&self, inode: Inode) -> &[Dentry] {
        self.dentries.as_ref().and_then(|index| index.get(&inode)).map_or(&[], Vec::as_slice)
    }

    fn update_index(&mut self, place: &Dentry, before: Option<Inode>, after: Option<Inode>) {
        for inode in before.into_iter().chain(after) {
            let others = self.dentries(inode).iter().filter(|dentry| *dentry != place);
            let now: Vec<Dentry> =
                others.chain((after == Some(inode)).then_some(place)).cloned().collect();
            let Some(index) = &mut self.dentries else { return };
            if now.is_empty() {
                index.remove_mut(&inode);
            } else {
                index.insert_mut(inode, now);
            }
        }
    }

    /// Replays `change` on this tree. Returns the inode that it leaves with no name, if any.
    pub(super) fn replay(&mut self, change: &Change) -> Option<Inode> {
        let with_inode = |place: &Dentry| (place.clone(), self.tree.entry(place));
        let before: Vec<_> = change.dentries().into_iter().map(with_inode).collect();
        self.tree.apply(change).ok()?;
        for (place, inode) in &before {
            self.update_index(place, *inode, self.tree.entry(place));
        }
        before.iter().find_map(|(_, inode)| inode.filter(|&inode| self.dentries(inode).is_empty()))
    }
}

/// A simulated filesystem's history, reduced to the inodes that it touches, for the model to crash.
pub(super) struct TouchedInodesTrace {
    /// The history's operations, renumbered for the reduced tree.
    pub(super) timeline: Timeline,
    /// For each inode of the reduced tree, its number in the whole tree.
    inodes: Vec<Inode>,
    /// The directory entries that the history touches, numbered for the reduced tree.
    dentries: BTreeSet<Dentry>,
    /// The whole tree as the program sees it.
    live: DentryIndexedTree,
}

impl TouchedInodesTrace {
    /// Reduces `history`, whose starting tree must already have its index built.
    #[allow(
        clippy::expect_used,
        reason = "each change was applied to the whole tree, and all that it needs is here"
    )]
    pub(super) fn new(history: &OpHistory) -> Self {
        let start = &history.start;
        let changes: Vec<Change> =
            history.entries().into_iter().map(|entry| entry.change.clone()).collect();
        let mut live = start.clone();
        let mut wanted = vec![Inode::ROOT];
        for change in &changes {
            live.replay(change);
            wanted.extend(change.inode());
            for place in change.dentries() {
                wanted.push(place.dir);
                wanted.extend(start.tree.entry(place));
            }
        }
        let mut touched = BTreeSet::new();
        while let Some(inode) = wanted.pop() {
            if touched.insert(inode) {
                wanted.extend(start.dentries(inode).iter().map(|dentry| dentry.dir));
            }
        }
        let inodes: Vec<Inode> = touched.into_iter().collect();
        let small: HashMap<Inode, Inode> = inodes.iter().copied().zip((0..).map(Inode)).collect();
        let tree = reduced_tree(start, &inodes, &small).expect("the names are those of a tree");
        let mut trace = Trace { origins: vec![OpOrigin::default()], ..Trace::new(tree) };
        let mut dentries = BTreeSet::new();
        for mut change in changes {
            change.renumber(|inode| small[&inode]);
            dentries.extend(change.dentries().into_iter().cloned());
            if let Change::Ack { upto } = &mut change {
                *upto = 0;
            }
            trace.push(change, OpOriginId(0));
        }
        let timeline = Timeline::new(trace).expect("the history is consistent");
        Self { timeline, inodes, dentries, live }
    }

    /// The whole tree after a crash, given the `crashed` state of the reduced tree.
    pub(super) fn restore(&self, crashed: &FileTree) -> DentryIndexedTree {
        let mut whole = self.live.clone();
        let large = |inode: Inode| self.inodes[inode.0 as usize];
        for small in &self.dentries {
            let place = Dentry { dir: large(small.dir), name: small.name.clone() };
            let after = crashed.entry(small).map(large);
            whole.update_index(&place, whole.tree.entry(&place), after);
            whole.tree.set_entry(&place, after);
        }
        for (&inode, small) in self.inodes.iter().zip(0..) {
            if let Some(content) = crashed.content(Inode(small)) {
                whole.tree.set_content(inode, content.clone());
            }
        }
        whole
    }
}

/// The reduced starting tree: those of `inodes` that exist in `start`, renumbered by `small`.
fn reduced_tree(
    start: &DentryIndexedTree,
    inodes: &[Inode],
    small: &HashMap<Inode, Inode>,
) -> Option<FileTree> {
    let mut tree = FileTree::new(Attrs::default());
    let old = || inodes.iter().skip(1).filter_map(|&inode| Some((inode, start.tree.node(inode)?)));
    for (inode, node) in old() {
        // Give each directory a unique mode. Otherwise two that differ only in omitted entries
        // would compare equal.
        let mode = if start.tree.is_dir(inode) { inode.0 } else { 0 };
        let (attrs, kind) = (Attrs { mode, ..Attrs::default() }, node.kind());
        tree.apply(&Change::Create { inode: small[&inode], dentry: None, kind, attrs }).ok()?;
        if let Some(content) = start.tree.content(inode) {
            tree.set_content(small[&inode], content.clone());
        }
    }
    for (inode, _) in old() {
        for Dentry { dir, name } in start.dentries(inode) {
            tree.set_entry(&Dentry { dir: small[dir], name: name.clone() }, Some(small[&inode]));
        }
    }
    Some(tree)
}
