//! Models the calls that create, open, rename and remove directory entries.

use libc::*;

use super::node::{ExpectedTime, NodeId, READ, WRITE};
use super::resolve::{FollowLink, PATH_MAX, ResolvedPath};
use super::verifier::Verifier;
use super::{ModelOpenFile, PosixModel};
use crate::call::{FdSlot, FileKind, FileRef};
use crate::call_result::CallOutput;

/// The longest target that POSIX requires every filesystem to accept for a symbolic link.
const POSIX_SYMLINK_MAX: usize = 255;

impl PosixModel {
    fn add_entry(&mut self, dir: NodeId, name: &str, id: NodeId) {
        self[dir].entries.insert(name.to_owned(), id);
        self[dir].expect_new_mtime();
        let node = &mut self[id];
        (node.links, node.parent, node.is_linkable) = (node.links + 1, dir, false);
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
    fn require_unused(
        &self,
        verify: &mut Verifier<'_>,
        entry: &ResolvedPath,
        is_dir: bool,
        exists_errno: i32,
    ) {
        verify.must_fail(entry.node.is_some(), &[exists_errno]);
        verify.must_fail(entry.slash && !is_dir, &[ENOENT, ENOTDIR]);
        verify.must_fail(!self.permits(entry.dir, WRITE), &[EACCES]);
    }

    pub(super) fn create_at(
        &mut self,
        verify: &mut Verifier<'_>,
        path: &str,
        kind: FileKind,
        mode: u32,
        exists_errno: i32,
    ) -> Option<NodeId> {
        verify.must_fail(kind.is_device() && !self.credentials.is_privileged, &[EPERM]);
        let entry = verify.ok_or_failed(self.resolve(path, FollowLink::Never))?;
        self.require_unused(verify, &entry, kind == FileKind::Dir, exists_errno);
        verify.succeeded()?;
        let id = self.new_inode(entry.dir, kind, mode);
        self.add_entry(entry.dir, &entry.name, id);
        Some(id)
    }

    pub(super) fn bulk(
        &mut self,
        verify: &mut Verifier<'_>,
        paths: impl Iterator<Item = String>,
        removes: bool,
    ) -> Option<()> {
        verify.succeeded()?;
        for path in paths {
            let entry = self.resolve(&path, FollowLink::Never).ok()?;
            if removes {
                self.remove_entry(entry.dir, &entry.name);
            } else {
                let id = self.new_inode(entry.dir, FileKind::File, 0o644);
                self.add_entry(entry.dir, &entry.name, id);
            }
        }
        Some(())
    }

    pub(super) fn symlink(
        &mut self,
        verify: &mut Verifier<'_>,
        target: &str,
        path: &str,
    ) -> Option<()> {
        verify.must_fail(target.is_empty(), &[ENOENT]);
        verify.must_fail(target.len() >= PATH_MAX, &[ENAMETOOLONG]);
        verify.may_fail(target.len() > POSIX_SYMLINK_MAX, &[ENAMETOOLONG]);
        let id = self.create_at(verify, path, FileKind::Symlink, 0o777, EEXIST)?;
        target.clone_into(&mut self[id].target);
        Some(())
    }

    pub(super) fn read_link(&mut self, verify: &mut Verifier<'_>, path: &str) -> Option<()> {
        let id = verify.ok_or_failed(self.lookup(path, FollowLink::IfSlash))?;
        verify.must_fail(self[id].kind != FileKind::Symlink, &[EINVAL]);
        let CallOutput::Bytes(target) = verify.succeeded()? else { return None };
        verify.bytes("target", target, self[id].target.as_bytes(), 0)
    }

    pub(super) fn open(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        path: &str,
        flags: i32,
        mode: u32,
    ) -> Option<()> {
        let has = |flag: i32| flags & flag == flag;
        let (reads, writes) = (flags & O_ACCMODE != O_WRONLY, flags & O_ACCMODE != O_RDONLY);
        let follow = match (has(O_CREAT), has(O_NOFOLLOW)) {
            (true, no_follow) if no_follow || has(O_EXCL) => FollowLink::Never,
            (true, _) => FollowLink::UnlessSlash,
            (false, true) => FollowLink::IfSlash,
            (false, false) => FollowLink::Always,
        };
        verify.must_fail(has(O_TMPFILE) && !writes, &[EINVAL]);
        // Linux rejects O_CREAT with a trailing slash before it looks up the name.
        verify.must_fail(has(O_CREAT) && path.ends_with('/'), &[EISDIR, ENOENT, ENOTDIR]);
        let entry = verify.ok_or_failed(self.resolve(path, follow))?;
        verify.must_fail(has(O_CREAT) && entry.slash, &[EISDIR, ENOENT, ENOTDIR]);
        verify.must_fail(has(O_CREAT | O_EXCL) && entry.node.is_some(), &[EEXIST]);
        let node = if has(O_CREAT) && entry.node.is_none() {
            verify.must_fail(!self.permits(entry.dir, WRITE), &[EACCES]);
            verify.succeeded()?;
            let id = self.new_inode(entry.dir, FileKind::File, mode);
            self.add_entry(entry.dir, &entry.name, id);
            id
        } else if has(O_TMPFILE) {
            let dir = verify.ok_or_failed(self.existing(&entry))?;
            verify.must_fail(!self[dir].is_dir(), &[ENOTDIR]);
            verify.must_fail(!self.permits(dir, WRITE | super::node::SEARCH), &[EACCES]);
            verify.succeeded()?;
            let id = self.new_inode(dir, FileKind::File, mode);
            self[id].is_linkable = !has(O_EXCL);
            id
        } else {
            let id = verify.ok_or_failed(self.existing(&entry))?;
            let (kind, changes) = (self[id].kind, writes || has(O_TRUNC));
            verify.must_fail(has(O_DIRECTORY) && kind != FileKind::Dir, &[ENOTDIR]);
            verify.must_fail(kind == FileKind::Symlink, &[ELOOP]);
            verify.must_fail(kind == FileKind::Dir && (changes || has(O_CREAT)), &[EISDIR]);
            verify.must_fail(
                !self.permits(id, if reads { READ } else { 0 } | if changes { WRITE } else { 0 }),
                &[EACCES],
            );
            verify.must_fail(has(O_NOATIME) && !self.owns(id), &[EPERM]);
            verify.must_fail(kind == FileKind::Socket, &[ENXIO, EOPNOTSUPP]);
            let has_reader =
                self.files.iter().flatten().any(|file| file.node == id && file.is_readable());
            verify.must_fail(kind == FileKind::Fifo && !reads && !has_reader, &[ENXIO]);
            // The sysctls `protected_regular` and `protected_fifos` may deny this. See `proc(5)`.
            verify.may_fail(has(O_CREAT) && self[entry.dir].mode & S_ISVTX != 0, &[EACCES]);
            verify.succeeded()?;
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

    pub(super) fn link(
        &mut self,
        verify: &mut Verifier<'_>,
        from: &FileRef,
        to: &str,
    ) -> Option<()> {
        let (source, entry) = (self.find(from), self.resolve(to, FollowLink::Never));
        if let Ok(id) = source {
            verify.must_fail(self[id].is_dir(), &[EPERM]);
            verify.must_fail(self[id].links == 0 && !self[id].is_linkable, &[ENOENT]);
            // The sysctl `protected_hardlinks` may deny this. See `proc(5)`.
            verify.may_fail(!self.owns(id), &[EPERM]);
        }
        match &entry {
            Ok(entry) => self.require_unused(verify, entry, false, EEXIST),
            Err(errno) => verify.must_fail(true, &[*errno]),
        }
        let (id, _, entry) = (verify.ok_or_failed(source)?, verify.succeeded()?, entry.ok()?);
        self.add_entry(entry.dir, &entry.name, id);
        self[id].expect_new_ctime();
        Some(())
    }

    /// Adds the errors for removing `entry`, which is a name of the file `id`.
    fn require_removable(&self, verify: &mut Verifier<'_>, entry: &ResolvedPath, id: NodeId) {
        verify.must_fail(!self.permits(entry.dir, WRITE), &[EACCES]);
        verify.must_fail(self.is_sticky_protected(entry.dir, id), &[EPERM, EACCES]);
    }

    pub(super) fn remove(
        &mut self,
        verify: &mut Verifier<'_>,
        path: &str,
        as_dir: bool,
    ) -> Option<()> {
        let entry = verify.ok_or_failed(self.resolve(path, FollowLink::Never))?;
        verify.may_fail(!self.permits(entry.dir, WRITE), &[EACCES]);
        let id = verify.ok_or_failed(self.existing(&entry))?;
        self.require_removable(verify, &entry, id);
        verify.must_fail(!as_dir && self[id].is_dir(), &[EISDIR, EPERM]);
        verify.must_fail(as_dir && !self[id].is_dir(), &[ENOTDIR]);
        verify.must_fail(
            as_dir && (!self[id].entries.is_empty() || entry.name == ".."),
            &[ENOTEMPTY, EEXIST],
        );
        verify.must_fail(as_dir && entry.is_dot_entry(), &[EINVAL]);
        verify.succeeded().map(|_| self.remove_entry(entry.dir, &entry.name))
    }

    pub(super) fn rename(
        &mut self,
        verify: &mut Verifier<'_>,
        from: &str,
        to: &str,
        flags: u32,
    ) -> Option<()> {
        let (swaps, entries) = (
            flags == RENAME_EXCHANGE,
            [from, to].map(|path| self.resolve(path, FollowLink::Never)),
        );
        verify.must_fail(flags & RENAME_EXCHANGE != 0 && !swaps, &[EINVAL]);
        verify.may_fail(flags == RENAME_WHITEOUT && !self.credentials.is_privileged, &[EPERM]);
        for (entry, is_needed) in entries.iter().zip([true, swaps]) {
            match entry {
                Err(errno) => verify.must_fail(true, &[*errno]),
                Ok(entry) => {
                    verify.must_fail(entry.is_dot_entry(), &[EINVAL, EBUSY]);
                    verify.must_fail(is_needed && entry.node.is_none(), &[ENOENT]);
                }
            }
        }
        let [Ok(source @ ResolvedPath { node: Some(moved), .. }), Ok(target)] = &entries else {
            return verify.succeeded().map(drop);
        };
        let (moved, is_dir) = (*moved, self[*moved].is_dir());
        verify.must_fail(flags == RENAME_NOREPLACE && target.node.is_some(), &[EEXIST]);
        verify.must_fail(!is_dir && (source.slash || (target.slash && !swaps)), &[ENOTDIR]);
        verify.must_fail(
            target.slash && target.node.is_some_and(|id| !self[id].is_dir()),
            &[ENOTDIR],
        );
        verify.must_fail(is_dir && self.is_within(target.dir, moved), &[EINVAL]);
        if target.node == Some(moved) {
            return verify.succeeded().map(drop);
        }
        self.require_removable(verify, source, moved);
        verify.must_fail(!self.permits(target.dir, WRITE), &[EACCES]);
        // Moving a directory rewrites its `..` entry, so a system may require write permission on
        // it.
        let rewritten =
            [Some(moved), target.node].into_iter().flatten().filter(|&id| self[id].is_dir());
        verify.may_fail(rewritten.into_iter().any(|id| !self.permits(id, WRITE)), &[EACCES]);
        if let Some(other) = target.node {
            self.require_removable(verify, target, other);
            verify.must_fail(
                self.is_within(source.dir, other),
                &[if swaps { EINVAL } else { ENOTEMPTY }],
            );
            verify.must_fail(!swaps && is_dir && !self[other].is_dir(), &[ENOTDIR]);
            verify.must_fail(!swaps && !is_dir && self[other].is_dir(), &[EISDIR]);
            verify.must_fail(!swaps && !self[other].entries.is_empty(), &[ENOTEMPTY, EEXIST]);
        }
        verify.succeeded()?;
        self.remove_entry(source.dir, &source.name);
        self.remove_entry(target.dir, &target.name);
        let whiteout = (flags == RENAME_WHITEOUT).then(|| {
            let id = self.new_inode(source.dir, FileKind::Char, 0);
            self[id].device = (0, 0);
            id
        });
        for (entry, id) in
            [(target, Some(moved)), (source, target.node.filter(|_| swaps).or(whiteout))]
        {
            let Some(id) = id else { continue };
            self.add_entry(entry.dir, &entry.name, id);
            // POSIX does not specify whether a rename updates the file's timestamps.
            self[id].next_times[2] = ExpectedTime::Any;
            self[id].allow_new_times();
        }
        Some(())
    }
}
