//! Reads a real directory into a tree.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use brownout_model::{Change, Content, Inode, Kind, Place, Tree};
use brownout_sys::Spool;
use rustix::io::Errno;

use crate::walk::{read_pages, walk, walk_with_flags};
use crate::{Found, Identity, Ownership, SnapshotError};

/// A tree that is on the disk.
#[derive(Debug)]
pub struct Snapshot {
    /// The tree.
    pub tree: Tree,
    /// Which of its inodes each real file is.
    pub inodes: HashMap<Identity, Inode>,
}

/// `path` and all under it, each directory before its entries, with the bytes kept in `spool`.
pub fn read_all(
    path: &Path,
    ownership: Ownership,
    spool: &mut Spool,
) -> Result<Vec<Found<Content>>, SnapshotError> {
    walk_with_flags(path, ownership, &mut |path, metadata| {
        let mut content = Content::default();
        read_pages(path, metadata.len(), |offset, bytes| {
            let kept = spool
                .keep(bytes)
                .map_err(|cause| SnapshotError::Spool { path: spool.dir().to_owned(), cause })?;
            content.write(offset, &kept);
            Ok(())
        })?;
        content.set_size(metadata.len());
        Ok(content)
    })
}

/// The tree under `dir`, sealed.
pub fn snapshot(
    dir: &Path,
    ownership: Ownership,
    spool: &mut Spool,
) -> Result<Snapshot, SnapshotError> {
    let invalid = |cause: io::Error| SnapshotError::Read { path: dir.to_owned(), cause };
    // The user may name their directory through a link. Ours is never one.
    let mut all = read_all(
        &if ownership == Ownership::Theirs { dir.join(".") } else { dir.to_owned() },
        ownership,
        spool,
    )?
    .into_iter();
    let root = all
        .next()
        .filter(|root| root.kind == Kind::Dir)
        .ok_or_else(|| invalid(Errno::NOTDIR.into()))?;
    let mut known = HashMap::from([(Identity::from(&root.metadata), Inode::ROOT)]);
    let (mut tree, mut inodes) = (Tree::new(root.attrs), vec![Inode::ROOT]);
    for Found { parent, metadata, kind, attrs, content } in all {
        let Some(place) = parent.map(|(dir, name)| Place { dir: inodes[dir], name }) else {
            continue;
        };
        let next = tree.next_inode();
        // A directory is met twice only through a bind mount, and is then a copy.
        let inode =
            if kind == Kind::Dir { None } else { known.get(&Identity::from(&metadata)).copied() }
                .unwrap_or(next);
        known.insert(Identity::from(&metadata), inode);
        let change = if inode == next {
            Change::Create { inode, place: Some(place), kind, attrs }
        } else {
            Change::Link { inode, place }
        };
        tree.apply(&change).map_err(|cause| invalid(io::Error::other(cause)))?;
        tree.set_content(inode, content);
        inodes.push(inode);
    }
    tree.seal();
    Ok(Snapshot { tree, inodes: known })
}

/// The snapshot of `dir`, which is scratch space that is known to hold `tree`. No file is read.
pub fn identify(dir: &Path, tree: Tree) -> Result<Snapshot, SnapshotError> {
    let (mut inodes, mut met) = (HashMap::new(), Vec::<Option<Inode>>::new());
    for Found { parent, metadata, .. } in walk(dir, Ownership::Ours, &mut |_, _| Ok(()))? {
        let inode = parent.map_or(Some(Inode::ROOT), |(dir, name)| tree.child(met[dir]?, &name));
        inodes.extend(inode.map(|inode| (Identity::from(&metadata), inode)));
        met.push(inode);
    }
    Ok(Snapshot { tree, inodes })
}
