//! Models the calls that create, open, rename and remove directory entries.

use libc::*;

use super::ModelOpenFile;
use super::node::{ExpectedTime, NodeId, READ, SEARCH, WRITE};
use super::resolve::{FollowLink, ResolvedPath};
use super::verifier::Verifier;
use crate::call::{FdSlot, FileKind, FileRef, PATH_MAX};
use crate::call_result::is_dot_entry;

/// The longest target that POSIX requires every filesystem to accept for a symbolic link.
const POSIX_SYMLINK_MAX: usize = 255;

impl Verifier<'_> {
    fn add_entry(&mut self, &ResolvedPath { dir, ref name, .. }: &ResolvedPath, id: NodeId) {
        self[dir].entries.insert(name.clone(), id);
        self[dir].expect_new_mtime();
        let node = &mut self[id];
        (node.links, node.parent, node.is_linkable) = (node.links + 1, dir, false);
    }

    /// Creates a file with the name `entry`.
    fn add_file(&mut self, entry: &ResolvedPath, kind: FileKind, mode: u32) -> NodeId {
        let id = self.new_inode(entry.dir, kind, mode);
        self.add_entry(entry, id);
        id
    }

    pub(super) fn remove_entry(&mut self, dir: NodeId, name: &str) {
        let Some(id) = self[dir].entries.remove(name) else { return };
        self[dir].expect_new_mtime();
        let node = &mut self[id];
        node.links -= 1;
        if node.links > 0 { node.expect_new_ctime() } else { node.allow_new_times() }
    }

    /// Adds the errors for creating a name at `entry`. `exists_errno` is the error if the name is
    /// in use.
    fn require_unused(&self, entry: &ResolvedPath, is_dir: bool, exists_errno: i32) {
        self.must_fail(entry.node.is_some(), &[exists_errno]);
        self.must_fail(entry.slash && !is_dir, &[ENOENT, ENOTDIR]);
        self.require_permission(entry.dir, WRITE);
    }

    pub(super) fn create_at(
        &mut self,
        path: &str,
        kind: FileKind,
        mode: u32,
        exists_errno: i32,
    ) -> Option<NodeId> {
        self.must_fail(kind.is_device() && !self.credentials.is_privileged, &[EPERM]);
        let entry = self.ok_or_failed(self.resolve(path, FollowLink::Never))?;
        self.require_unused(&entry, kind == FileKind::Dir, exists_errno);
        self.succeeded()?;
        Some(self.add_file(&entry, kind, mode))
    }

    pub(super) fn bulk(
        &mut self,
        paths: impl Iterator<Item = String>,
        removes: bool,
    ) -> Option<()> {
        self.succeeded()?;
        for path in paths {
            let entry = self.resolve(&path, FollowLink::Never).ok()?;
            if removes {
                self.remove_entry(entry.dir, &entry.name);
            } else {
                self.add_file(&entry, FileKind::File, 0o644);
            }
        }
        Some(())
    }

    pub(super) fn symlink(&mut self, target: &str, path: &str) -> Option<()> {
        self.must_fail(target.is_empty(), &[ENOENT]);
        self.must_fail(target.len() >= PATH_MAX, &[ENAMETOOLONG]);
        self.may_fail(target.len() > POSIX_SYMLINK_MAX, &[ENAMETOOLONG]);
        let id = self.create_at(path, FileKind::Symlink, 0o777, EEXIST)?;
        target.clone_into(&mut self[id].target);
        Some(())
    }

    pub(super) fn read_link(&self, path: &str) -> Option<()> {
        let id = self.ok_or_failed(self.lookup(path, FollowLink::IfSlash))?;
        self.must_fail(self[id].kind != FileKind::Symlink, &[EINVAL]);
        self.returned_bytes("target", self[id].target.as_bytes(), 0)
    }

    pub(super) fn open(&mut self, fd: FdSlot, path: &str, flags: i32, mode: u32) -> Option<()> {
        let has = |flag: i32| flags & flag == flag;
        let (reads, writes) = (flags & O_ACCMODE != O_WRONLY, flags & O_ACCMODE != O_RDONLY);
        let follow = match (has(O_CREAT), has(O_NOFOLLOW)) {
            (true, no_follow) if no_follow || has(O_EXCL) => FollowLink::Never,
            (true, _) => FollowLink::UnlessSlash,
            (false, true) => FollowLink::IfSlash,
            (false, false) => FollowLink::Always,
        };
        self.must_fail(has(O_TMPFILE) && !writes, &[EINVAL]);
        // Linux rejects O_CREAT with a trailing slash before it looks up the name.
        self.must_fail(has(O_CREAT) && path.ends_with('/'), &[EISDIR, ENOENT, ENOTDIR]);
        let entry = self.ok_or_failed(self.resolve(path, follow))?;
        self.must_fail(has(O_CREAT) && entry.slash, &[EISDIR, ENOENT, ENOTDIR]);
        self.must_fail(has(O_CREAT | O_EXCL) && entry.node.is_some(), &[EEXIST]);
        let node = if has(O_CREAT) && entry.node.is_none() {
            self.require_permission(entry.dir, WRITE);
            self.succeeded()?;
            self.add_file(&entry, FileKind::File, mode)
        } else if has(O_TMPFILE) {
            let dir = self.ok_or_failed(self.existing(&entry))?;
            self.must_fail(!self[dir].is_dir(), &[ENOTDIR]);
            self.require_permission(dir, WRITE | SEARCH);
            self.succeeded()?;
            let id = self.new_inode(dir, FileKind::File, mode);
            self[id].is_linkable = !has(O_EXCL);
            id
        } else {
            let id = self.ok_or_failed(self.existing(&entry))?;
            let (kind, changes) = (self[id].kind, writes || has(O_TRUNC));
            self.must_fail(has(O_DIRECTORY) && kind != FileKind::Dir, &[ENOTDIR]);
            self.must_fail(kind == FileKind::Symlink, &[ELOOP]);
            self.must_fail(kind == FileKind::Dir && (changes || has(O_CREAT)), &[EISDIR]);
            let wanted = if reads { READ } else { 0 } | if changes { WRITE } else { 0 };
            self.require_permission(id, wanted);
            self.must_fail(has(O_NOATIME) && !self.owns(id), &[EPERM]);
            self.must_fail(kind == FileKind::Socket, &[ENXIO, EOPNOTSUPP]);
            let has_reader =
                self.files.iter().flatten().any(|file| file.node == id && file.is_readable());
            self.must_fail(kind == FileKind::Fifo && !reads && !has_reader, &[ENXIO]);
            // The sysctls `protected_regular` and `protected_fifos` may deny this. See `proc(5)`.
            self.may_fail(has(O_CREAT) && self[entry.dir].mode & S_ISVTX != 0, &[EACCES]);
            self.succeeded()?;
            if has(O_TRUNC) && kind == FileKind::File {
                self[id].content.resize(0);
                self.record_write(id);
            }
            id
        };
        self.files[fd.0] =
            Some(ModelOpenFile { node, flags, offset: 0, listing: self.start_listing(node) });
        Some(())
    }

    pub(super) fn link(&mut self, from: &FileRef, to: &str) -> Option<()> {
        let (source, entry) = (self.find(from), self.resolve(to, FollowLink::Never));
        if let Ok(id) = source {
            self.must_fail(self[id].is_dir(), &[EPERM]);
            self.must_fail(self[id].links == 0 && !self[id].is_linkable, &[ENOENT]);
            // The sysctl `protected_hardlinks` may deny this. See `proc(5)`.
            self.may_fail(!self.owns(id), &[EPERM]);
        }
        match &entry {
            Ok(entry) => self.require_unused(entry, false, EEXIST),
            Err(errno) => self.must_fail(true, &[*errno]),
        }
        let (id, _, entry) = (self.ok_or_failed(source)?, self.succeeded()?, entry.ok()?);
        self.add_entry(&entry, id);
        self[id].expect_new_ctime();
        Some(())
    }

    /// Adds the errors for removing `entry`, which is a name of the file `id`.
    fn require_removable(&self, entry: &ResolvedPath, id: NodeId) {
        self.require_permission(entry.dir, WRITE);
        let is_sticky = self[entry.dir].mode & S_ISVTX != 0;
        self.must_fail(is_sticky && !self.owns(entry.dir) && !self.owns(id), &[EPERM, EACCES]);
    }

    pub(super) fn remove(&mut self, path: &str, as_dir: bool) -> Option<()> {
        let entry = self.ok_or_failed(self.resolve(path, FollowLink::Never))?;
        self.may_fail(!self.permits(entry.dir, WRITE), &[EACCES]);
        let id = self.ok_or_failed(self.existing(&entry))?;
        self.require_removable(&entry, id);
        self.must_fail(!as_dir && self[id].is_dir(), &[EISDIR, EPERM]);
        self.must_fail(as_dir && !self[id].is_dir(), &[ENOTDIR]);
        let has_entries = !self[id].entries.is_empty() || entry.name == "..";
        self.must_fail(as_dir && has_entries, &[ENOTEMPTY, EEXIST]);
        self.must_fail(as_dir && is_dot_entry(&entry.name), &[EINVAL]);
        self.succeeded().map(|_| self.remove_entry(entry.dir, &entry.name))
    }

    pub(super) fn rename(&mut self, from: &str, to: &str, flags: u32) -> Option<()> {
        let swaps = flags == RENAME_EXCHANGE;
        let entries = [from, to].map(|path| self.resolve(path, FollowLink::Never));
        self.must_fail(flags & RENAME_EXCHANGE != 0 && !swaps, &[EINVAL]);
        self.may_fail(flags == RENAME_WHITEOUT && !self.credentials.is_privileged, &[EPERM]);
        for (entry, is_needed) in entries.iter().zip([true, swaps]) {
            match entry {
                Err(errno) => self.must_fail(true, &[*errno]),
                Ok(entry) => {
                    self.must_fail(is_dot_entry(&entry.name), &[EINVAL, EBUSY]);
                    self.must_fail(is_needed && entry.node.is_none(), &[ENOENT]);
                }
            }
        }
        let [Ok(source @ ResolvedPath { node: Some(moved), .. }), Ok(target)] = &entries else {
            return self.succeeded().map(drop);
        };
        let (moved, is_dir) = (*moved, self[*moved].is_dir());
        self.must_fail(flags == RENAME_NOREPLACE && target.node.is_some(), &[EEXIST]);
        self.must_fail(!is_dir && (source.slash || (target.slash && !swaps)), &[ENOTDIR]);
        self.must_fail(
            target.slash && target.node.is_some_and(|id| !self[id].is_dir()),
            &[ENOTDIR],
        );
        self.must_fail(is_dir && self.is_within(target.dir, moved), &[EINVAL]);
        if target.node == Some(moved) {
            return self.succeeded().map(drop);
        }
        self.require_removable(source, moved);
        self.require_permission(target.dir, WRITE);
        // Moving a directory rewrites its `..` entry, so a system may require write permission on
        // it.
        let is_denied = |id: NodeId| self[id].is_dir() && !self.permits(id, WRITE);
        self.may_fail(is_denied(moved) || target.node.is_some_and(is_denied), &[EACCES]);
        if let Some(other) = target.node {
            self.require_removable(target, other);
            let errno = if swaps { EINVAL } else { ENOTEMPTY };
            self.must_fail(self.is_within(source.dir, other), &[errno]);
            self.must_fail(!swaps && is_dir && !self[other].is_dir(), &[ENOTDIR]);
            self.must_fail(!swaps && !is_dir && self[other].is_dir(), &[EISDIR]);
            self.must_fail(!swaps && !self[other].entries.is_empty(), &[ENOTEMPTY, EEXIST]);
        }
        self.succeeded()?;
        self.remove_entry(source.dir, &source.name);
        self.remove_entry(target.dir, &target.name);
        let whiteout = (flags == RENAME_WHITEOUT).then(|| {
            let id = self.new_inode(source.dir, FileKind::Char, 0);
            self[id].device = (0, 0);
            id
        });
        let at_source = target.node.filter(|_| swaps).or(whiteout);
        for (entry, id) in [(target, Some(moved)), (source, at_source)] {
            let Some(id) = id else { continue };
            self.add_entry(entry, id);
            // POSIX does not specify whether a rename updates the file's timestamps.
            self[id].next_times[2] = ExpectedTime::Any;
            self[id].allow_new_times();
        }
        Some(())
    }
}
