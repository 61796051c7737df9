//! Collects the complete versions that each file had during the workload. A recovered file that has
//! a role is compared with them.

use std::collections::{HashMap, HashSet};

use brownout_model::{Change, FileTree, Inode, SyncScope, Timeline, TreePath};

use super::walk::FileWalk;

/// The content digests of every complete version of each file that exists at the start or the end
/// of the workload.
#[derive(Default)]
pub(super) struct CompleteVersions(HashMap<TreePath, HashSet<u128>>);

fn regular_files(tree: &FileTree) -> impl Iterator<Item = (TreePath, Inode)> {
    tree.files().map(|(path, inode, _)| (path, inode))
}

impl CompleteVersions {
    /// A version is complete if the file had it at the start, at the end or at an acknowledgement,
    /// or when the file was synced, renamed, linked, removed or truncated to zero.
    pub(super) fn new(timeline: &Timeline) -> Self {
        let mut walk = FileWalk::new(timeline);
        let mut names: HashSet<(TreePath, Inode)> =
            regular_files(&walk.tree).chain(regular_files(&timeline.final_tree())).collect();
        let mut files: HashMap<TreePath, HashSet<u128>> =
            names.iter().map(|(path, _)| (path.clone(), HashSet::new())).collect();
        let mut versions: HashMap<Inode, HashSet<u128>> = HashMap::new();
        let mut snapshot = |walk: &mut FileWalk<'_>, inodes: Vec<Inode>| {
            for inode in inodes {
                if let Some(content) = walk.snapshot(inode) {
                    versions.entry(inode).or_default().insert(content.digest());
                }
            }
        };
        let start = walk.dirty_inodes();
        snapshot(&mut walk, start);
        for op in timeline.ops() {
            let change = timeline.change(op);
            let completed = match change {
                Change::Ack { .. }
                | Change::SyncAll
                | Change::Sync { scope: SyncScope::Filesystem, .. } => walk.dirty_inodes(),
                Change::Sync { inode, scope: SyncScope::Full | SyncScope::Data }
                | Change::Resize { inode, size: 0 }
                | Change::Link { inode, .. } => vec![*inode],
                _ => Vec::new(),
            };
            snapshot(&mut walk, completed);
            let displaced = walk.apply(op).into_iter().flatten().collect();
            snapshot(&mut walk, displaced);
            let is_move = match change {
                Change::Create { .. } => false,
                Change::Link { .. } | Change::Rename { .. } | Change::Exchange { .. } => true,
                _ => continue,
            };
            let tree = &walk.tree;
            for path in timeline.paths(op) {
                match tree.lookup(path.as_bytes()) {
                    // Moving a directory gives a new name to every file in it.
                    Some(dir) if is_move && tree.is_dir(dir) => names.extend(regular_files(tree)),
                    Some(inode) => drop(names.insert((path.clone(), inode))),
                    None => {}
                }
            }
        }
        let rest = walk.dirty_inodes();
        snapshot(&mut walk, rest);
        for (path, inode) in names {
            if let (Some(file), Some(digests)) = (files.get_mut(&path), versions.get(&inode)) {
                file.extend(digests);
            }
        }
        Self(files)
    }

    /// Whether `digest` matches a complete version of `path`.
    pub(super) fn contains(&self, path: &TreePath, digest: u128) -> bool {
        self.0.get(path).is_some_and(|versions| versions.contains(&digest))
    }
}
