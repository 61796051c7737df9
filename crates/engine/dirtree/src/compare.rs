//! Compares a real directory with a tree, without keeping its bytes.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use brownout_model::{Attrs, Content, ContentDigest, Inode, Node, Span, Tree, TreePath};

use crate::walk::{read_pages, walk};
use crate::{Found, Identity, Ownership, SnapshotError};

/// The kernel clears the set-id bits when a file is written, with no call to show for it.
const COMPARED_MODE: u32 = 0o1777;

/// Where a directory is not the tree that a trace gives.
#[derive(Debug)]
pub struct Difference {
    /// The first such path.
    pub path: TreePath,
    /// The rest of a sentence about it.
    pub what: String,
}

fn digest(path: &Path, metadata: &Metadata) -> Result<u128, SnapshotError> {
    let mut digest = ContentDigest::default();
    read_pages(path, metadata.len(), |offset, bytes| {
        digest.add(offset, bytes);
        Ok(())
    })?;
    Ok(digest.finish(metadata.len()))
}

/// The [`Content::digest`] of each `wanted` regular file in the scratch directory `dir`.
pub fn digests(
    dir: &Path,
    wanted: impl Fn(&TreePath) -> bool,
) -> Result<BTreeMap<TreePath, u128>, SnapshotError> {
    let mut digests = BTreeMap::new();
    walk(dir, Ownership::Ours, &mut |path, metadata| {
        let inside = TreePath::new(path.strip_prefix(dir).unwrap_or(path).as_os_str().as_bytes());
        if wanted(&inside) {
            digests.insert(inside, digest(path, metadata)?);
        }
        Ok(())
    })?;
    Ok(digests)
}

/// How the scratch directory `dir` differs from `recorded`, if it does. Times are not compared, nor
/// the bytes of files that have not changed `since` a time that [`now`](crate::now) gave.
pub fn difference(
    dir: &Path,
    recorded: &Tree,
    since: i64,
) -> Result<Option<Difference>, SnapshotError> {
    let real = walk(dir, Ownership::Ours, &mut |path, metadata| {
        // The clock that stamps files is coarse, and lags.
        (metadata.ctime() >= since / 1_000_000_000 - 1).then(|| digest(path, metadata)).transpose()
    })?;
    let fail = |path: TreePath, what: &str| Ok(Some(Difference { path, what: what.to_owned() }));
    let mut met: Vec<(TreePath, Inode)> = Vec::new();
    let (mut forward, mut backward) = (HashMap::new(), HashMap::new());
    for found in &real {
        let (path, inode) = found
            .parent
            .as_ref()
            .map_or((TreePath::default(), Some(Inode::ROOT)), |(dir, name)| {
                (met[*dir].0.join(name), recorded.child(met[*dir].1, name))
            });
        let Some((inode, node)) = inode.and_then(|inode| Some((inode, recorded.node(inode)?)))
        else {
            return fail(path, "exists, and no recorded call made it");
        };
        let twin = Identity::from(&found.metadata);
        if *forward.entry(inode).or_insert(twin) != twin
            || *backward.entry(twin).or_insert(inode) != inode
        {
            return fail(path, "does not have the hard links that were recorded");
        }
        let in_bytes = || {
            differ_in_bytes(
                recorded.content(inode)?,
                found,
                &dir.join(OsStr::from_bytes(path.as_bytes())),
            )
        };
        if let Some(what) = differ(node, found).or_else(in_bytes) {
            return fail(path, &what);
        }
        met.push((path, inode));
    }
    let met: HashMap<TreePath, Inode> = met.into_iter().collect();
    let gone = recorded.paths().into_iter().find(|(path, ..)| !met.contains_key(path));
    gone.map_or(Ok(None), |(path, ..)| fail(path, "has gone, and no recorded call removed it"))
}

fn differ<T>(recorded: &Node, real: &Found<T>) -> Option<String> {
    let access = |attrs: &Attrs| {
        format!("mode {:04o} and owner {}:{}", attrs.mode & COMPARED_MODE, attrs.uid, attrs.gid)
    };
    if recorded.kind() != real.kind {
        Some(format!("is {:?}, where the trace has {:?}", real.kind, recorded.kind()))
    } else if access(&recorded.attrs) != access(&real.attrs) {
        Some(format!(
            "has {}, where the trace has {}",
            access(&real.attrs),
            access(&recorded.attrs)
        ))
    } else {
        (recorded.attrs.extended != real.attrs.extended)
            .then(|| "does not have the extended attributes that were recorded".to_owned())
    }
}

fn differ_in_bytes(recorded: &Content, real: &Found<Option<u128>>, path: &Path) -> Option<String> {
    let size = real.metadata.len();
    if recorded.size() != size {
        return Some(format!("has {size} bytes, where the trace has {}", recorded.size()));
    }
    real.content.filter(|&digest| digest != recorded.digest())?;
    let mut first = None;
    // The difference stands whether or not its place can be found.
    let _ = read_pages(path, size, |offset, bytes| {
        let differs = || {
            recorded
                .read(Span::at(offset, bytes.len() as u64))
                .iter()
                .zip(bytes)
                .position(|(a, b)| a != b)
        };
        first = first.or_else(|| Some(offset + differs()? as u64));
        Ok(())
    });
    Some(first.map_or("differs from the trace".to_owned(), |at| {
        format!("differs from the trace at byte {at}")
    }))
}
