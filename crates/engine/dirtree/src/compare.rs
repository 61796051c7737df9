//! Compares a real directory with a tree. Files are hashed, not loaded into memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use brownout_model::{
    Attrs, ByteSpan, ContentHasher, FileContent, FileTree, Inode, InodeState, TreePath,
};

use crate::walk::{Result, read_pages};
use crate::{FileIdentity, TreeLocation, WalkEntry};

/// The mode bits to compare. A write can clear the set-id bits without any call that we record.
const COMPARED_MODE: u32 = 0o1777;

/// A difference between a real directory and the tree that a trace gives.
#[derive(Debug)]
pub struct TreeDifference {
    /// The path that differs.
    pub path: TreePath,
    /// How it differs, as a phrase that follows the path.
    pub description: String,
}

fn file_digest(path: &Path, metadata: &Metadata) -> Result<u128> {
    let mut digest = ContentHasher::default();
    read_pages(path, metadata.len(), |offset, bytes| {
        digest.add(offset, bytes);
        Ok(())
    })?;
    Ok(digest.finish(metadata.len()))
}

/// The [`FileContent::digest`] of each `wanted` regular file in the scratch space `location`.
pub fn file_digests(
    location: &TreeLocation,
    wanted: impl Fn(&TreePath) -> bool,
) -> Result<BTreeMap<TreePath, u128>> {
    let mut digests = BTreeMap::new();
    location.walk(false, &mut |path, metadata| {
        if let Some(inside) = location.tree_path(path).filter(&wanted) {
            digests.insert(inside, file_digest(path, metadata)?);
        }
        Ok(())
    })?;
    Ok(digests)
}

/// The first difference between the scratch space `location` and `recorded`, if any.
///
/// Timestamps are not compared. Nor are the bytes of files whose ctime is older than `since`, a
/// time from [`now_nanos`](crate::now_nanos).
pub fn first_difference(
    location: &TreeLocation,
    recorded: &FileTree,
    since: i64,
) -> Result<Option<TreeDifference>> {
    let real = location.walk(false, &mut |path, metadata| {
        // The kernel's clock for file timestamps is coarse and lags, so allow one second.
        let is_recent = metadata.ctime() >= since / 1_000_000_000 - 1;
        Ok(if is_recent { Some(file_digest(path, metadata)?) } else { None })
    })?;
    let fail = |path: TreePath, description: &str| {
        Ok(Some(TreeDifference { path, description: description.to_owned() }))
    };
    let mut visited: Vec<(TreePath, Inode)> = Vec::new();
    let (mut forward, mut backward) = (HashMap::new(), HashMap::new());
    for entry in &real {
        let (path, inode) = match &entry.parent {
            Some((dir, name)) => {
                (visited[*dir].0.join(name), recorded.child(visited[*dir].1, name))
            }
            None => (TreePath::default(), Some(Inode::ROOT)),
        };
        let Some((inode, node)) = inode.and_then(|inode| Some((inode, recorded.node(inode)?)))
        else {
            return fail(path, "exists, but no recorded call created it");
        };
        let identity = FileIdentity::from(&entry.metadata);
        if *forward.entry(inode).or_insert(identity) != identity
            || *backward.entry(identity).or_insert(inode) != inode
        {
            return fail(path, "does not have the hard links that were recorded");
        }
        let real_path = || location.real_path(&path);
        let in_content = || content_difference(recorded.content(inode)?, entry, &real_path());
        if let Some(description) = metadata_difference(node, entry).or_else(in_content) {
            return fail(path, &description);
        }
        visited.push((path, inode));
    }
    let visited: HashMap<TreePath, Inode> = visited.into_iter().collect();
    match recorded.paths().into_iter().find(|(path, ..)| !visited.contains_key(path)) {
        Some((path, ..)) => fail(path, "is missing, but no recorded call removed it"),
        None => Ok(None),
    }
}

fn metadata_difference<T>(recorded: &InodeState, real: &WalkEntry<T>) -> Option<String> {
    let access = |attrs: &Attrs| {
        format!("mode {:04o} and owner {}:{}", attrs.mode & COMPARED_MODE, attrs.uid, attrs.gid)
    };
    let (expected, found) = (access(&recorded.attrs), access(&real.attrs));
    if recorded.kind() != real.kind {
        Some(format!("has type {:?}, but the trace gives {:?}", real.kind, recorded.kind()))
    } else if expected != found {
        Some(format!("has {found}, but the trace gives {expected}"))
    } else {
        (recorded.attrs.xattrs != real.attrs.xattrs)
            .then(|| "does not have the extended attributes that were recorded".to_owned())
    }
}

fn content_difference(
    recorded: &FileContent,
    real: &WalkEntry<Option<u128>>,
    path: &Path,
) -> Option<String> {
    let size = real.metadata.len();
    if recorded.size() != size {
        return Some(format!("has {size} bytes, but the trace gives {}", recorded.size()));
    }
    real.content.filter(|&digest| digest != recorded.digest())?;
    let mut first = None;
    // A read error only loses the offset. The difference is reported either way.
    let _ = read_pages(path, size, |offset, bytes| {
        if first.is_none() {
            let expected = recorded.read(ByteSpan::at(offset, bytes.len() as u64));
            let index = expected.iter().zip(bytes).position(|(a, b)| a != b);
            first = index.map(|index| offset + index as u64);
        }
        Ok(())
    });
    let location = first.map_or(String::new(), |at| format!(" at byte {at}"));
    Some(format!("differs from the trace{location}"))
}
