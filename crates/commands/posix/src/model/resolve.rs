//! Resolves paths in the model, as `path_resolution(7)` specifies.

use libc::{EACCES, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR};

use super::node::{NodeId, SEARCH};
use super::{PosixModel, ROOT};
use crate::call::{FileKind, FileRef, PATH_MAX};

const MAX_SYMLINKS: u32 = 40;

/// When to follow a symbolic link that is the last component of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FollowLink {
    Always,
    IfSlash,
    UnlessSlash,
    Never,
}

/// The last component of a resolved path: its directory, its name, and its inode if it exists.
pub(super) struct ResolvedPath {
    pub(super) dir: NodeId,
    pub(super) name: String,
    pub(super) node: Option<NodeId>,
    /// Whether the path has a trailing slash.
    pub(super) slash: bool,
}

impl PosixModel {
    pub(super) fn resolve(&self, path: &str, follow: FollowLink) -> Result<ResolvedPath, i32> {
        if path.len() >= PATH_MAX {
            return Err(ENAMETOOLONG);
        }
        self.walk(ROOT, path, follow, &mut 0)
    }

    fn walk(
        &self,
        mut dir: NodeId,
        path: &str,
        follow: FollowLink,
        links: &mut u32,
    ) -> Result<ResolvedPath, i32> {
        let mut names = path.split('/').filter(|name| !name.is_empty()).peekable();
        while let Some(name) = names.next() {
            let is_last = names.peek().is_none();
            if !self[dir].is_dir() {
                return Err(ENOTDIR);
            } else if !self.permits(dir, SEARCH) {
                return Err(EACCES);
            } else if name.len() > self.params.name_max {
                return Err(ENAMETOOLONG);
            }
            let node = match name {
                "." => Some(dir),
                ".." => Some(self[dir].parent),
                _ => self[dir].entries.get(name).copied(),
            };
            let slash = is_last && path.ends_with('/');
            let mut entry = ResolvedPath { dir, name: name.to_owned(), node, slash };
            let follows = match follow {
                FollowLink::IfSlash if is_last => entry.slash,
                FollowLink::UnlessSlash if is_last => !entry.slash,
                _ => !is_last || follow == FollowLink::Always,
            };
            if follows && let Some(link) = node.filter(|&id| self[id].kind == FileKind::Symlink) {
                *links += 1;
                if *links > MAX_SYMLINKS {
                    return Err(ELOOP);
                }
                let keeps_rule = is_last && follow == FollowLink::UnlessSlash;
                let onward = if keeps_rule { follow } else { FollowLink::Always };
                let end = self.walk(dir, &self[link].target, onward, links)?;
                entry = ResolvedPath { slash: end.slash || entry.slash, ..end };
            }
            if is_last {
                return Ok(entry);
            }
            dir = entry.node.ok_or(ENOENT)?;
        }
        Err(ENOENT)
    }

    /// The inode that `entry` names. With a trailing slash, it must be a directory.
    pub(super) fn existing(&self, entry: &ResolvedPath) -> Result<NodeId, i32> {
        let id = entry.node.ok_or(ENOENT)?;
        if entry.slash && !self[id].is_dir() { Err(ENOTDIR) } else { Ok(id) }
    }

    pub(super) fn lookup(&self, path: &str, follow: FollowLink) -> Result<NodeId, i32> {
        self.existing(&self.resolve(path, follow)?)
    }

    pub(super) fn find(&self, target: &FileRef) -> Result<NodeId, i32> {
        match target {
            FileRef::Path(path) => self.lookup(path, FollowLink::Always),
            FileRef::NoFollow(path) => self.lookup(path, FollowLink::IfSlash),
            FileRef::Fd(fd) => self.file(*fd).map(|file| file.node).ok_or(libc::EBADF),
        }
    }

    /// Whether `id` is `dir` or is below it.
    pub(super) fn is_within(&self, id: NodeId, dir: NodeId) -> bool {
        std::iter::successors(Some(id), |&id| (id != ROOT).then(|| self[id].parent))
            .any(|above| above == dir)
    }
}
