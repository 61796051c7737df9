//! Makes a crash cost what has changed, and not what is stored.
//!
//! The model indexes every inode of a trace. So it is given a trace on a small tree, which has only
//! the inodes that recent operations touch and the directories above them. What it makes of those
//! is then copied back into the whole tree.

use std::collections::{BTreeSet, HashMap};

use brownout_model::{Attrs, Change, Inode, Origin, OriginId, Place, Timeline, Trace, Tree};
use rpds::RedBlackTreeMapSync;

use super::history::History;

/// A tree that knows where each inode is named.
#[derive(Clone)]
pub(super) struct Placed {
    pub(super) tree: Tree,
    /// Worked out when it is first needed, and then kept up.
    homes: Option<RedBlackTreeMapSync<Inode, Vec<Place>>>,
}

/// The inode and the places that `change` names.
fn parts(change: &mut Change) -> (Option<&mut Inode>, Vec<&mut Place>) {
    match change {
        Change::Create { inode, place, .. } => (Some(inode), place.iter_mut().collect()),
        Change::Link { inode, place } => (Some(inode), vec![place]),
        Change::Unlink { place } => (None, vec![place]),
        Change::Rename { from, to } | Change::Exchange { from, to } => (None, vec![from, to]),
        Change::Write { inode, .. }
        | Change::Zero { inode, .. }
        | Change::Resize { inode, .. }
        | Change::Shift { inode, .. }
        | Change::Attr { inode, .. }
        | Change::Sync { inode, .. }
        | Change::FailedSync { inode, .. }
        | Change::Hint { inode } => (Some(inode), Vec::new()),
        Change::SyncAll | Change::Fault { .. } | Change::Ack { .. } => (None, Vec::new()),
    }
}

impl Placed {
    pub(super) fn new(tree: Tree) -> Self {
        Self { tree, homes: None }
    }

    pub(super) fn find_homes(&mut self) {
        if self.homes.is_none() {
            self.homes = Some(RedBlackTreeMapSync::new_sync());
            self.tree
                .paths()
                .into_iter()
                .for_each(|(_, place, inode)| self.rehome(&place, None, Some(inode)));
        }
    }

    fn homes(&self, inode: Inode) -> &[Place] {
        self.homes.as_ref().and_then(|homes| homes.get(&inode)).map_or(&[], Vec::as_slice)
    }

    fn rehome(&mut self, place: &Place, before: Option<Inode>, after: Option<Inode>) {
        for inode in before.into_iter().chain(after) {
            let others = self.homes(inode).iter().filter(|home| *home != place);
            let now: Vec<Place> =
                others.chain((after == Some(inode)).then_some(place)).cloned().collect();
            let Some(homes) = &mut self.homes else { return };
            if now.is_empty() {
                homes.remove_mut(&inode);
            } else {
                homes.insert_mut(inode, now);
            }
        }
    }

    /// Does `change`, which has been done to this tree before. Returns what that leaves with no name.
    pub(super) fn redo(&mut self, change: &Change) -> Option<Inode> {
        let before: Vec<(Place, Option<Inode>)> = parts(&mut change.clone())
            .1
            .into_iter()
            .map(|place| (place.clone(), self.tree.entry(place)))
            .collect();
        self.tree.apply(change).ok()?;
        before.iter().for_each(|(place, inode)| self.rehome(place, *inode, self.tree.entry(place)));
        before
            .into_iter()
            .filter_map(|(_, inode)| inode)
            .find(|&inode| self.homes(inode).is_empty())
    }
}

pub(super) struct Projection {
    /// Of the small tree. It has one operation for each of the history.
    pub(super) timeline: Timeline,
    /// For each inode of the small tree, that of the whole.
    inodes: Vec<Inode>,
    /// Each place that was touched, in the small tree.
    places: BTreeSet<Place>,
    /// The whole tree as the program sees it.
    live: Placed,
}

impl Projection {
    /// The start of `history` must have found its homes.
    #[allow(
        clippy::expect_used,
        reason = "each change was applied to the whole tree, and all that it needs is here"
    )]
    pub(super) fn new(history: &History) -> Self {
        let start = &history.start;
        let mut changes: Vec<Change> =
            history.entries().into_iter().map(|entry| entry.change.clone()).collect();
        let (mut live, mut wanted) = (start.clone(), vec![Inode::ROOT]);
        for change in &mut changes {
            live.redo(change);
            let (inode, places) = parts(change);
            wanted.extend(inode.copied());
            wanted.extend(
                places
                    .into_iter()
                    .flat_map(|place| [place.dir].into_iter().chain(start.tree.entry(place))),
            );
        }
        let mut touched = BTreeSet::new();
        while let Some(inode) = wanted.pop() {
            if touched.insert(inode) {
                wanted.extend(start.homes(inode).iter().map(|home| home.dir));
            }
        }
        let inodes: Vec<Inode> = touched.into_iter().collect();
        let small: HashMap<Inode, Inode> = inodes.iter().copied().zip((0..).map(Inode)).collect();
        let tree = excerpt(start, &inodes, &small).expect("the names are those of a tree");
        let (mut trace, mut touched_places) =
            (Trace { origins: vec![Origin::default()], ..Trace::new(tree) }, BTreeSet::new());
        for mut change in changes {
            let (inode, places) = parts(&mut change);
            inode.into_iter().for_each(|inode| *inode = small[inode]);
            for place in places {
                place.dir = small[&place.dir];
                touched_places.insert(place.clone());
            }
            trace.push(
                if matches!(change, Change::Ack { .. }) { Change::Ack { upto: 0 } } else { change },
                OriginId(0),
            );
        }
        Self {
            timeline: Timeline::new(trace).expect("the history is consistent"),
            inodes,
            places: touched_places,
            live,
        }
    }

    /// The whole tree in which the small one is `crashed`.
    pub(super) fn restore(&self, crashed: &Tree) -> Placed {
        let (mut whole, large) = (self.live.clone(), |inode: Inode| self.inodes[inode.0 as usize]);
        for small in &self.places {
            let (place, after) = (
                Place { dir: large(small.dir), name: small.name.clone() },
                crashed.entry(small).map(large),
            );
            whole.rehome(&place, whole.tree.entry(&place), after);
            whole.tree.set_entry(&place, after);
        }
        for (&inode, small) in self.inodes.iter().zip(0..) {
            crashed
                .content(Inode(small))
                .inspect(|content| whole.tree.set_content(inode, (*content).clone()));
        }
        whole
    }
}

/// The tree of just those of `inodes` that `start` has, under their `small` numbers.
fn excerpt(start: &Placed, inodes: &[Inode], small: &HashMap<Inode, Inode>) -> Option<Tree> {
    let mut tree = Tree::new(Attrs::default());
    let old = || inodes.iter().skip(1).filter_map(|&inode| Some((inode, start.tree.node(inode)?)));
    for (inode, node) in old() {
        // Two directories may differ only in what is left out here, and must not be taken for equal.
        let attrs =
            Attrs { mode: if start.tree.is_dir(inode) { inode.0 } else { 0 }, ..Attrs::default() };
        tree.apply(&Change::Create { inode: small[&inode], place: None, kind: node.kind(), attrs })
            .ok()?;
        start
            .tree
            .content(inode)
            .inspect(|content| tree.set_content(small[&inode], (*content).clone()));
    }
    for (inode, _) in old() {
        for Place { dir, name } in start.homes(inode) {
            tree.set_entry(&Place { dir: small[dir], name: name.clone() }, Some(small[&inode]));
        }
    }
    Some(tree)
}
