//! Collects the complete versions that each file had during the workload. A recovered file that has
//! a role is compared with them.

use std::collections::{HashMap, HashSet};

use brownout_model::{Change, FileTree, Inode, SyncScope, Timeline, TreePath};

/// The content digests of every complete version of each file that exists at the start or the end
/// of the workload.
pub(super) struct CompleteVersions(HashMap<TreePath, HashSet<u128>>);

fn regular_files(tree: &FileTree) -> impl Iterator<Item = (TreePath, Inode)> {
    let files = tree.paths().into_iter().filter(|(_, _, inode)| tree.content(*inode).is_some());
    files.map(|(path, _, inode)| (path, inode))
}

impl CompleteVersions {
    /// A version is complete if the file had it at the start, at the end or at an acknowledgement,
    /// or when the file was synced, renamed, linked, removed or truncated to zero.
    pub(super) fn new(timeline: &Timeline) -> Self {
        let mut tree = timeline.trace().start.clone();
        let mut names: HashSet<(TreePath, Inode)> =
            regular_files(&tree).chain(regular_files(&timeline.final_tree())).collect();
        let mut files: HashMap<TreePath, HashSet<u128>> =
            names.iter().map(|(path, _)| (path.clone(), HashSet::new())).collect();
        let mut versions: HashMap<Inode, HashSet<u128>> = HashMap::new();
        let mut snapshot = |tree: &FileTree, inodes: Vec<Inode>| {
            for inode in inodes {
                if let Some(content) = tree.content(inode) {
                    versions.entry(inode).or_default().insert(content.digest());
                }
            }
        };
        snapshot(&tree, regular_files(&tree).map(|(_, inode)| inode).collect());
        let mut written: HashSet<Inode> = HashSet::new();
        for op in timeline.ops() {
            let change = timeline.change(op);
            let completed = match change {
                Change::Ack { .. } | Change::SyncAll => written.drain().collect(),
                Change::Sync { inode, scope: SyncScope::Full | SyncScope::Data }
                | Change::Resize { inode, size: 0 }
                | Change::Link { inode, .. } => vec![*inode],
                Change::Unlink { dentry } => Vec::from_iter(tree.entry(dentry)),
                Change::Rename { from, to } | Change::Exchange { from, to } => {
                    [from, to].into_iter().filter_map(|dentry| tree.entry(dentry)).collect()
                }
                _ => Vec::new(),
            };
            snapshot(&tree, completed);
            if tree.apply(change).is_err() {
                break;
            }
            if let Change::Create { inode, .. }
            | Change::Write { inode, .. }
            | Change::Zero { inode, .. }
            | Change::Shift { inode, .. }
            | Change::Resize { inode, .. } = change
            {
                written.insert(*inode);
            }
            let is_move = match change {
                Change::Create { .. } => false,
                Change::Link { .. } | Change::Rename { .. } | Change::Exchange { .. } => true,
                _ => continue,
            };
            for path in [timeline.path(op)].into_iter().chain(timeline.new_path(op)) {
                match tree.lookup(path.as_bytes()) {
                    // Moving a directory gives a new name to every file in it.
                    Some(dir) if is_move && tree.is_dir(dir) => names.extend(regular_files(&tree)),
                    Some(inode) => drop(names.insert((path.clone(), inode))),
                    None => {}
                }
            }
        }
        snapshot(&tree, written.drain().collect());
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
