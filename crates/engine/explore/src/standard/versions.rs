//! The whole versions that each file has had, which the roles compare a recovered file with.

use std::collections::{HashMap, HashSet};

use brownout_model::{Change, Inode, SyncScope, Timeline, Tree, TreePath};

/// The digests of the whole versions of each file that exists at the start or at the end.
pub(super) struct Versions(HashMap<TreePath, HashSet<u128>>);

fn files_of(tree: &Tree) -> impl Iterator<Item = (TreePath, Inode)> {
    tree.paths()
        .into_iter()
        .filter(|(_, _, inode)| tree.content(*inode).is_some())
        .map(|(path, _, inode)| (path, inode))
}

impl Versions {
    /// A version is whole if the file had it at the start, at the end, at an acknowledgement, or
    /// when it was synced, renamed, linked, removed or emptied.
    pub(super) fn new(timeline: &Timeline) -> Self {
        let (mut tree, last) = (timeline.trace().start.clone(), timeline.tree_at(timeline.end()));
        let mut holders: HashSet<(TreePath, Inode)> =
            files_of(&tree).chain(files_of(&last)).collect();
        let mut files: HashMap<TreePath, HashSet<u128>> =
            holders.iter().map(|(path, _)| (path.clone(), HashSet::new())).collect();
        let mut versions: HashMap<Inode, HashSet<u128>> = HashMap::new();
        let mut keep = |tree: &Tree, inodes: &mut dyn Iterator<Item = Inode>| {
            inodes.for_each(|inode| {
                versions
                    .entry(inode)
                    .or_default()
                    .extend(tree.content(inode).map(|content| content.digest()))
            });
        };
        keep(&tree, &mut files_of(&tree).map(|(_, inode)| inode));
        let mut written: HashSet<Inode> = HashSet::new();
        for op in timeline.ops() {
            let change = timeline.change(op);
            match change {
                Change::Ack { .. } | Change::SyncAll => keep(&tree, &mut written.drain()),
                Change::Sync { inode, scope: SyncScope::Full | SyncScope::Data }
                | Change::Resize { inode, size: 0 }
                | Change::Link { inode, .. } => {
                    keep(&tree, &mut [*inode].into_iter());
                }
                Change::Unlink { place } => keep(&tree, &mut tree.entry(place).into_iter()),
                Change::Rename { from, to } | Change::Exchange { from, to } => {
                    keep(&tree, &mut tree.entry(from).into_iter().chain(tree.entry(to)))
                }
                _ => {}
            }
            if tree.apply(change).is_err() {
                break;
            }
            match change {
                Change::Create { inode, .. }
                | Change::Write { inode, .. }
                | Change::Zero { inode, .. }
                | Change::Shift { inode, .. }
                | Change::Resize { inode, .. } => {
                    written.insert(*inode);
                }
                _ => {}
            }
            if matches!(
                change,
                Change::Create { .. }
                    | Change::Link { .. }
                    | Change::Rename { .. }
                    | Change::Exchange { .. }
            ) {
                for path in [timeline.path(op)].into_iter().chain(timeline.new_path(op)) {
                    match tree.lookup(path.as_bytes()) {
                        Some(dir)
                            if tree.is_dir(dir) && !matches!(change, Change::Create { .. }) =>
                        {
                            holders.extend(files_of(&tree))
                        }
                        inode => holders.extend(inode.map(|inode| (path.clone(), inode))),
                    }
                }
            }
        }
        keep(&tree, &mut written.drain());
        for (path, inode) in holders {
            files
                .entry(path)
                .and_modify(|file| file.extend(versions.get(&inode).into_iter().flatten()));
        }
        Self(files)
    }

    /// Whether `digest` is that of a whole version of `path`.
    pub(super) fn knows(&self, path: &TreePath, digest: u128) -> bool {
        self.0.get(path).is_some_and(|versions| versions.contains(&digest))
    }
}
