//! Resolves paths in the simulated filesystem, as Linux does.

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, is_separator};

use brownout_model::{Dentry, FileName, FileTree, Inode, InodeBody, InodeState, TreePath};

use super::errors::{EINVAL, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, SimErrno, fail_if};

const MAX_SYMLINKS: u32 = 40;
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;

/// When a symbolic link at the end of a path is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FollowSymlink {
    Always,
    /// Only if the path has a trailing slash, as for `lstat`.
    IfSlash,
    /// Unless the path has a trailing slash, as for creating a file.
    UnlessSlash,
    Never,
}

/// The result of resolving a path: its parent directories, its last component and its inode.
pub(super) struct PathLookup<'a> {
    /// The parent directories below the root, outermost first, each with its name.
    parents: Vec<(Inode, Cow<'a, [u8]>)>,
    /// The last component as it was written. It may be `.` or `..`, and is empty for the root.
    pub(super) last: Cow<'a, [u8]>,
    pub(super) inode: Option<Inode>,
    /// Whether the path has a trailing slash.
    pub(super) has_slash: bool,
}

pub(super) fn bytes_of(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}

#[cfg(unix)]
pub(crate) fn os_string(bytes: &[u8]) -> OsString {
    std::os::unix::ffi::OsStringExt::from_vec(bytes.to_vec())
}

#[cfg(not(unix))]
pub(crate) fn os_string(bytes: &[u8]) -> OsString {
    String::from_utf8_lossy(bytes).into_owned().into()
}

fn is_slash(byte: &u8) -> bool {
    is_separator(char::from(*byte))
}

/// Rejects a path that the kernel would not try to resolve: one that is empty, too long or has a
/// NUL.
pub(super) fn validate_path(path: &[u8]) -> Result<(), SimErrno> {
    fail_if(path.contains(&0), EINVAL)?;
    fail_if(path.is_empty(), ENOENT)?;
    fail_if(path.len() > MAX_PATH_BYTES, ENAMETOOLONG)
}

pub(super) fn resolve<'a>(
    tree: &FileTree,
    path: &'a [u8],
    follow: FollowSymlink,
) -> Result<PathLookup<'a>, SimErrno> {
    validate_path(path)?;
    let (parents, last) = (Vec::new(), Cow::default());
    let mut resolved = PathLookup { parents, last, inode: Some(Inode::ROOT), has_slash: false };
    let (mut rest, mut at, mut links) = (Cow::Borrowed(path), 0, 0);
    loop {
        let Some(start) = (at..rest.len()).find(|&index| !is_slash(&rest[index])) else {
            return Ok(resolved);
        };
        resolved.descend(tree)?;
        at = (start..rest.len()).find(|&index| is_slash(&rest[index])).unwrap_or(rest.len());
        resolved.last = match &rest {
            Cow::Borrowed(rest) => Cow::Borrowed(&rest[start..at]),
            Cow::Owned(rest) => Cow::Owned(rest[start..at].to_vec()),
        };
        fail_if(resolved.last.len() > MAX_NAME_BYTES, ENAMETOOLONG)?;
        if *resolved.last == *b".." {
            resolved.parents.pop();
        }
        resolved.inode = if resolved.is_name() {
            tree.child_named(resolved.dir(), &resolved.last)
        } else {
            Some(resolved.dir())
        };
        resolved.has_slash = at < rest.len();
        let follows = match follow {
            FollowSymlink::Always => true,
            FollowSymlink::IfSlash => resolved.has_slash,
            FollowSymlink::UnlessSlash => !resolved.has_slash,
            FollowSymlink::Never => false,
        };
        if let Some(InodeState { body: InodeBody::Symlink(target), .. }) =
            resolved.inode.and_then(|inode| tree.node(inode))
            && (follows || !rest[at..].iter().all(is_slash))
        {
            links += 1;
            fail_if(links > MAX_SYMLINKS, ELOOP)?;
            if target.first().is_some_and(is_slash) {
                resolved.parents.clear();
            }
            (resolved.last, resolved.inode) = (Cow::default(), Some(resolved.dir()));
            (rest, at) = (Cow::Owned([target, &rest[at..]].concat()), 0);
        }
    }
}

/// The inode that `path` leads to. Fails if there is none.
pub(super) fn lookup(
    tree: &FileTree,
    path: &[u8],
    follow: FollowSymlink,
) -> Result<Inode, SimErrno> {
    resolve(tree, path, follow)?.existing_inode(tree)
}

/// `path` relative to the root, with symbolic links and dots resolved. If it cannot be resolved, it
/// is returned as it is.
pub(super) fn canonical_path(tree: &FileTree, path: &[u8]) -> TreePath {
    resolve(tree, path, FollowSymlink::Never)
        .map_or_else(|_| TreePath::new(path), |resolved| TreePath::new(&resolved.path()))
}

impl PathLookup<'_> {
    fn descend(&mut self, tree: &FileTree) -> Result<(), SimErrno> {
        let inode = self.inode.ok_or(ENOENT)?;
        if self.is_name() {
            fail_if(!tree.is_dir(inode), ENOTDIR)?;
            self.parents.push((inode, std::mem::take(&mut self.last)));
        }
        Ok(())
    }

    fn dir(&self) -> Inode {
        self.parents.last().map_or(Inode::ROOT, |(inode, _)| *inode)
    }

    pub(super) fn is_name(&self) -> bool {
        !matches!(&*self.last, b"" | b"." | b"..")
    }

    /// The directory entry that the path names. `None` for the root, `.` and `..`.
    pub(super) fn dentry(&self) -> Option<Dentry> {
        Some(Dentry { dir: self.dir(), name: FileName::new(&self.last)? })
    }

    pub(super) fn is_inside(&self, dir: Inode) -> bool {
        self.parents.iter().any(|(inode, _)| *inode == dir)
    }

    /// The inode at this path, which must exist, and must be a directory if there is a trailing
    /// slash.
    pub(super) fn existing_inode(&self, tree: &FileTree) -> Result<Inode, SimErrno> {
        let inode = self.inode.ok_or(ENOENT)?;
        fail_if(self.has_slash && !tree.is_dir(inode), ENOTDIR).map(|()| inode)
    }

    /// The resolved path from the root, with a slash after each name.
    pub(super) fn path(&self) -> Vec<u8> {
        let names =
            self.parents.iter().map(|(_, name)| name).chain(self.is_name().then_some(&self.last));
        let mut path = Vec::with_capacity(names.clone().map(|name| name.len() + 1).sum());
        for name in names {
            path.extend_from_slice(name);
            path.push(b'/');
        }
        path
    }
}
