//! Collects the complete versions that each file had during the workload. A recovered file that has
//! a role is compared with them.

use std::collections::{HashMap, HashSet};

use brownout_model::{Change, FileTree, Inode, SyncScope, Timeline, TreePath};

/// The content digests of every complete version of each file that exists at the start or the end
/// of the workload.
pub(super) struct CompleteVersions(HashMap<TreePath, HashSet<u128>>);

fn regular_files(tree: &FileTree) -> impl Iterator<Item = (TreePath, Inode)> {
    tree.paths()
        .into_iter()
        .filter(|(_, _, inode)| tree.content(*inode).is_some())
        .map(|(path, _, inode)| (path, inode))
}

impl CompleteVersions {
    /// A version is complete if the file had it at the start, at the end or at an acknowledgement,
    /// or when the file was synced, renamed, linked, removed or truncated to zero.
    pub(super) fn new(timeline: &Timeline) -> Self {
        let (mut tree, last) = (timeline.trace().start.clone(), timeline.tree_at(timeline.end()));
        let mut names: HashSet<(TreePath, Inode)> =
            regular_files(&tree).chain(regular_files(&last)).collect();
        let mut files: HashMap<TreePath, HashSet<u128>> =
            names.iter().map(|(path, _)| (path.clone(), HashSet::new())).collect();
        let mut versions: HashMap<Inode, HashSet<u128>> = HashMap::new();
        let mut snapshot = |tree: &FileTree, inodes: &mut dyn Iterator<Item = Inode>| {
            inodes.for_each(|inode| {
                versions
                    .entry(inode)
                    .or_default()
                    .extend(tree.content(inode).map(|content| content.digest()))
            });
        };
        snapshot(&tree, &mut regular_files(&tree).map(|(_, inode)| inode));
        let mut written: HashSet<Inode> = HashSet::new();
        for op in timeline.ops() {
            let change = timeline.change(op);
            match change {
                Change::Ack { .. } | Change::SyncAll => snapshot(&tree, &mut written.drain()),
                Change::Sync { inode, scope: SyncScope::Full | SyncScope::Data }
                | Change::Resize { inode, size: 0 }
                | Change::Link { inode, .. } => {
                    snapshot(&tree, &mut [*inode].into_iter());
                }
                Change::Unlink { dentry: place } => {
                    snapshot(&tree, &mut tree.entry(place).into_iter())
                }
                Change::Rename { from, to } | Change::Exchange { from, to } => {
                    snapshot(&tree, &mut tree.entry(from).into_iter().chain(tree.entry(to)))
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
                            names.extend(regular_files(&tree))
                        }
                        inode => names.extend(inode.map(|inode| (path.clone(), inode))),
                    }
                }
            }
        }
        snapshot(&tree, &mut written.drain());
        for (path, inode) in names {
            files
                .entry(path)
                .and_modify(|file| file.extend(versions.get(&inode).into_iter().flatten()));
        }
        Self(files)
    }

    /// Whether `digest` matches a complete version of `path`.
    pub(super) fn contains(&self, path: &TreePath, digest: u128) -> bool {
        self.0.get(path).is_some_and(|versions| versions.contains(&digest))
    }
}
