//! Reads a real directory into a tree.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use brownout_model::{Change, Dentry, FileContent, FileTree, Inode, InodeKind};
use brownout_sys::ByteSpool;
use rustix::io::Errno;

use crate::walk::{read_pages, walk, walk_with_flags};
use crate::{DirOwner, FileIdentity, SnapshotError, WalkEntry};

/// The tree that a real directory holds, and the tree's inode for each real file.
#[derive(Debug)]
pub struct DirSnapshot {
    /// The directory's contents.
    pub tree: FileTree,
    /// The inode in `tree` of each real file.
    pub inodes: HashMap<FileIdentity, Inode>,
}

/// Reads `path` and everything under it, parents first. File contents are stored in `spool`.
pub fn read_all(
    path: &Path,
    owner: DirOwner,
    spool: &mut ByteSpool,
) -> Result<Vec<WalkEntry<FileContent>>, SnapshotError> {
    walk_with_flags(path, owner, &mut |path, metadata| {
        let mut content = FileContent::default();
        read_pages(path, metadata.len(), |offset, bytes| {
            let stored = spool
                .store(bytes)
                .map_err(|cause| SnapshotError::Spool { path: spool.dir().to_owned(), cause })?;
            content.write(offset, &stored);
            Ok(())
        })?;
        content.set_size(metadata.len());
        Ok(content)
    })
}

/// Reads `dir` into a tree, which is marked as the base for the trees derived from it.
pub fn snapshot(
    dir: &Path,
    owner: DirOwner,
    spool: &mut ByteSpool,
) -> Result<DirSnapshot, SnapshotError> {
    let invalid = |cause: io::Error| SnapshotError::Read { path: dir.to_owned(), cause };
    // The user may name their directory through a symlink. A scratch directory is never one.
    let mut entries = read_all(
        &if owner == DirOwner::User { dir.join(".") } else { dir.to_owned() },
        owner,
        spool,
    )?
    .into_iter();
    let root = entries
        .next()
        .filter(|root| root.kind == InodeKind::Dir)
        .ok_or_else(|| invalid(Errno::NOTDIR.into()))?;
    let mut known = HashMap::from([(FileIdentity::from(&root.metadata), Inode::ROOT)]);
    let (mut tree, mut inodes) = (FileTree::new(root.attrs), vec![Inode::ROOT]);
    for WalkEntry { parent, metadata, kind, attrs, content } in entries {
        let Some(dentry) = parent.map(|(dir, name)| Dentry { dir: inodes[dir], name }) else {
            continue;
        };
        let next = tree.next_inode();
        // A directory appears twice only through a bind mount, and is then treated as a copy.
        let inode = if kind == InodeKind::Dir {
            None
        } else {
            known.get(&FileIdentity::from(&metadata)).copied()
        }
        .unwrap_or(next);
        known.insert(FileIdentity::from(&metadata), inode);
        let change = if inode == next {
            Change::Create { inode, dentry: Some(dentry), kind, attrs }
        } else {
            Change::Link { inode, dentry }
        };
        tree.apply(&change).map_err(|cause| invalid(io::Error::other(cause)))?;
        tree.set_content(inode, content);
        inodes.push(inode);
    }
    tree.mark_as_base();
    Ok(DirSnapshot { tree, inodes: known })
}

/// The snapshot of the scratch directory `dir`, which is known to hold `tree`. No file is read.
pub fn snapshot_known_tree(dir: &Path, tree: FileTree) -> Result<DirSnapshot, SnapshotError> {
    let (mut inodes, mut visited) = (HashMap::new(), Vec::<Option<Inode>>::new());
    for WalkEntry { parent, metadata, .. } in walk(dir, DirOwner::Brownout, &mut |_, _| Ok(()))? {
        let inode =
            parent.map_or(Some(Inode::ROOT), |(dir, name)| tree.child(visited[dir]?, &name));
        inodes.extend(inode.map(|inode| (FileIdentity::from(&metadata), inode)));
        visited.push(inode);
    }
    Ok(DirSnapshot { tree, inodes })
}
