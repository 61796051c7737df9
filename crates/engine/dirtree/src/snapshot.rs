//! Reads a real directory into a tree.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::path::Path;

use brownout_model::{Change, Dentry, FileContent, FileTree, Inode, InodeKind};
use brownout_sys::ByteSpool;
use bytes::Bytes;
use rustix::io::Errno;

use crate::walk::{Result, read_pages, walk};
use crate::{DirOwner, FileIdentity, SnapshotError, TreeLocation, WalkEntry};

/// The tree that a real directory holds, and the tree's inode for each real file.
#[derive(Debug)]
pub struct DirSnapshot {
    /// The directory's contents.
    pub tree: FileTree,
    /// The inode in `tree` of each real file.
    pub inodes: HashMap<FileIdentity, Inode>,
}

/// Copies `bytes` to `spool`.
pub fn store_bytes(spool: &mut ByteSpool, bytes: &[u8]) -> Result<Bytes> {
    spool.store(bytes).map_err(|cause| SnapshotError::Spool { path: spool.dir().to_owned(), cause })
}

/// Reads `path` and everything under it, parents first. File contents are stored in `spool`.
pub fn read_all(
    path: &Path,
    owner: DirOwner,
    spool: &mut ByteSpool,
) -> Result<Vec<WalkEntry<FileContent>>> {
    walk(path, owner, true, &mut |path, metadata| read_content(path, metadata, spool))
}

fn read_content(path: &Path, metadata: &Metadata, spool: &mut ByteSpool) -> Result<FileContent> {
    let mut content = FileContent::default();
    read_pages(path, metadata.len(), |offset, bytes| {
        content.write(offset, &store_bytes(spool, bytes)?);
        Ok(())
    })?;
    content.set_size(metadata.len());
    Ok(content)
}

/// Reads `dir` into a tree, which is marked as the base for the trees derived from it.
pub fn snapshot(dir: &Path, owner: DirOwner, spool: &mut ByteSpool) -> Result<DirSnapshot> {
    // The user may name their directory through a symlink. A scratch directory is never one.
    let path = if owner == DirOwner::User { dir.join(".") } else { dir.to_owned() };
    build_snapshot(dir, read_all(&path, owner, spool)?)
}

/// Like [`snapshot`], for the scratch directories of `location`.
pub fn snapshot_location(location: &TreeLocation, spool: &mut ByteSpool) -> Result<DirSnapshot> {
    let entries = location.walk(true, &mut |path, metadata| read_content(path, metadata, spool))?;
    build_snapshot(&location.root, entries)
}

fn build_snapshot(dir: &Path, entries: Vec<WalkEntry<FileContent>>) -> Result<DirSnapshot> {
    let invalid = SnapshotError::unreadable(dir);
    let mut entries = entries.into_iter();
    let root = entries.next().filter(|root| root.kind == InodeKind::Dir);
    let root = root.ok_or_else(|| invalid(Errno::NOTDIR.into()))?;
    let mut known = HashMap::from([(FileIdentity::from(&root.metadata), Inode::ROOT)]);
    let (mut tree, mut inodes) = (FileTree::new(root.attrs), vec![Inode::ROOT]);
    for WalkEntry { parent, metadata, kind, attrs, content } in entries {
        let Some(dentry) = parent.map(|(dir, name)| Dentry { dir: inodes[dir], name }) else {
            continue;
        };
        let identity = FileIdentity::from(&metadata);
        let (inode, change) = match known.get(&identity) {
            // A directory appears twice only through a bind mount, and is then treated as a copy.
            Some(&inode) if kind != InodeKind::Dir => (inode, Change::Link { inode, dentry }),
            _ => {
                let inode = tree.next_inode();
                (inode, Change::Create { inode, dentry: Some(dentry), kind, attrs })
            }
        };
        known.insert(identity, inode);
        tree.apply(&change).map_err(|cause| invalid(io::Error::other(cause)))?;
        tree.set_content(inode, content);
        inodes.push(inode);
    }
    tree.mark_as_base();
    Ok(DirSnapshot { tree, inodes: known })
}

/// The snapshot of the scratch space `location`, which is known to hold `tree`. No file is read.
pub fn snapshot_known_tree(location: &TreeLocation, tree: FileTree) -> Result<DirSnapshot> {
    let (mut inodes, mut visited) = (HashMap::new(), Vec::<Option<Inode>>::new());
    let entries = location.walk(false, &mut |_, _| Ok(()))?;
    for WalkEntry { parent, metadata, .. } in entries {
        let inode =
            parent.map_or(Some(Inode::ROOT), |(dir, name)| tree.child(visited[dir]?, &name));
        if let Some(inode) = inode {
            inodes.insert(FileIdentity::from(&metadata), inode);
        }
        visited.push(inode);
    }
    Ok(DirSnapshot { tree, inodes })
}
