//! The calls that make, move and remove names.

use libc::*;

use super::judge::Judge;
use super::node::{Due, Id, READ, WRITE};
use super::resolve::{Follow, PATH_MAX, Spot};
use super::{Description, Model};
use crate::answer::Reply;
use crate::call::{Fd, Kind, Target};

/// The longest target that POSIX requires a symbolic link to hold.
const LEAST_SYMLINK_MAX: usize = 255;

impl Model {
    fn attach(&mut self, dir: Id, name: &str, id: Id) {
        self[dir].entries.insert(name.to_owned(), id);
        self[dir].modified();
        let node = &mut self[id];
        (node.links, node.parent, node.is_linkable) = (node.links + 1, dir, false);
    }

    pub(super) fn detach(&mut self, dir: Id, name: &str) {
        let Some(id) = self[dir].entries.remove(name) else { return };
        self[dir].modified();
        let node = &mut self[id];
        node.links -= 1;
        if node.links > 0 { node.changed() } else { node.perhaps_modified() }
    }

    /// The errors of giving a new name at `spot`. `taken` is that for one which is in use.
    fn require_vacancy(&self, judge: &mut Judge<'_>, spot: &Spot, is_dir: bool, taken: i32) {
        judge.must(spot.node.is_some(), &[taken]);
        judge.must(spot.slash && !is_dir, &[ENOENT, ENOTDIR]);
        judge.must(!self.may(spot.dir, WRITE), &[EACCES]);
    }

    pub(super) fn make(
        &mut self,
        judge: &mut Judge<'_>,
        path: &str,
        kind: Kind,
        mode: u32,
        taken: i32,
    ) -> Option<Id> {
        judge.must(kind.is_device() && !self.caller.is_privileged, &[EPERM]);
        let spot = judge.given(self.resolve(path, Follow::Never))?;
        self.require_vacancy(judge, &spot, kind == Kind::Dir, taken);
        judge.settle()?;
        let id = self.create(spot.dir, kind, mode);
        self.attach(spot.dir, &spot.name, id);
        Some(id)
    }

    pub(super) fn many(
        &mut self,
        judge: &mut Judge<'_>,
        paths: impl Iterator<Item = String>,
        removes: bool,
    ) -> Option<()> {
        judge.settle()?;
        for path in paths {
            let spot = self.resolve(&path, Follow::Never).ok()?;
            if removes {
                self.detach(spot.dir, &spot.name);
            } else {
                let id = self.create(spot.dir, Kind::File, 0o644);
                self.attach(spot.dir, &spot.name, id);
            }
        }
        Some(())
    }

    pub(super) fn symlink(
        &mut self,
        judge: &mut Judge<'_>,
        target: &str,
        path: &str,
    ) -> Option<()> {
        judge.must(target.is_empty(), &[ENOENT]);
        judge.must(target.len() >= PATH_MAX, &[ENAMETOOLONG]);
        judge.may(target.len() > LEAST_SYMLINK_MAX, &[ENAMETOOLONG]);
        let id = self.make(judge, path, Kind::Symlink, 0o777, EEXIST)?;
        target.clone_into(&mut self[id].target);
        Some(())
    }

    pub(super) fn read_link(&mut self, judge: &mut Judge<'_>, path: &str) -> Option<()> {
        let id = judge.given(self.lookup(path, Follow::IfSlash))?;
        judge.must(self[id].kind != Kind::Symlink, &[EINVAL]);
        let Reply::Bytes(target) = judge.settle()? else { return None };
        judge.bytes("target", target, self[id].target.as_bytes(), 0)
    }

    pub(super) fn open(
        &mut self,
        judge: &mut Judge<'_>,
        fd: Fd,
        path: &str,
        flags: i32,
        mode: u32,
    ) -> Option<()> {
        let has = |flag: i32| flags & flag == flag;
        let (reads, writes) = (flags & O_ACCMODE != O_WRONLY, flags & O_ACCMODE != O_RDONLY);
        let follow = match (has(O_CREAT), has(O_NOFOLLOW)) {
            (true, no_follow) if no_follow || has(O_EXCL) => Follow::Never,
            (true, _) => Follow::UnlessSlash,
            (false, true) => Follow::IfSlash,
            (false, false) => Follow::Always,
        };
        judge.must(has(O_TMPFILE) && !writes, &[EINVAL]);
        // Linux refuses to create at a slash before it looks at the name.
        judge.must(has(O_CREAT) && path.ends_with('/'), &[EISDIR, ENOENT, ENOTDIR]);
        let spot = judge.given(self.resolve(path, follow))?;
        judge.must(has(O_CREAT) && spot.slash, &[EISDIR, ENOENT, ENOTDIR]);
        judge.must(has(O_CREAT | O_EXCL) && spot.node.is_some(), &[EEXIST]);
        let node = if has(O_CREAT) && spot.node.is_none() {
            judge.must(!self.may(spot.dir, WRITE), &[EACCES]);
            judge.settle()?;
            let id = self.create(spot.dir, Kind::File, mode);
            self.attach(spot.dir, &spot.name, id);
            id
        } else if has(O_TMPFILE) {
            let dir = judge.given(self.found(&spot))?;
            judge.must(!self[dir].is_dir(), &[ENOTDIR]);
            judge.must(!self.may(dir, WRITE | super::node::SEARCH), &[EACCES]);
            judge.settle()?;
            let id = self.create(dir, Kind::File, mode);
            self[id].is_linkable = !has(O_EXCL);
            id
        } else {
            let id = judge.given(self.found(&spot))?;
            let (kind, changes) = (self[id].kind, writes || has(O_TRUNC));
            judge.must(has(O_DIRECTORY) && kind != Kind::Dir, &[ENOTDIR]);
            judge.must(kind == Kind::Symlink, &[ELOOP]);
            judge.must(kind == Kind::Dir && (changes || has(O_CREAT)), &[EISDIR]);
            judge.must(
                !self.may(id, if reads { READ } else { 0 } | if changes { WRITE } else { 0 }),
                &[EACCES],
            );
            judge.must(has(O_NOATIME) && !self.owns(id), &[EPERM]);
            judge.must(kind == Kind::Socket, &[ENXIO, EOPNOTSUPP]);
            let has_reader =
                self.files.iter().flatten().any(|file| file.node == id && file.reads());
            judge.must(kind == Kind::Fifo && !reads && !has_reader, &[ENXIO]);
            // `protected_regular` and `protected_fifos`, in `proc(5)`.
            judge.may(has(O_CREAT) && self[spot.dir].mode & S_ISVTX != 0, &[EACCES]);
            judge.settle()?;
            if has(O_TRUNC) && kind == Kind::File {
                self[id].content.resize(0);
                self.wrote(id);
            }
            id
        };
        self.files[fd.0] =
            Some(Description { node, flags, offset: 0, reading: self.start_reading(node) });
        Some(())
    }

    pub(super) fn link(&mut self, judge: &mut Judge<'_>, from: &Target, to: &str) -> Option<()> {
        let (source, spot) = (self.find(from), self.resolve(to, Follow::Never));
        if let Ok(id) = source {
            judge.must(self[id].is_dir(), &[EPERM]);
            judge.must(self[id].links == 0 && !self[id].is_linkable, &[ENOENT]);
            // `protected_hardlinks`, in `proc(5)`.
            judge.may(!self.owns(id), &[EPERM]);
        }
        match &spot {
            Ok(spot) => self.require_vacancy(judge, spot, false, EEXIST),
            Err(errno) => judge.must(true, &[*errno]),
        }
        let (id, _, spot) = (judge.given(source)?, judge.settle()?, spot.ok()?);
        self.attach(spot.dir, &spot.name, id);
        self[id].changed();
        Some(())
    }

    /// The errors of taking the name at `spot` away from `id`.
    fn require_removable(&self, judge: &mut Judge<'_>, spot: &Spot, id: Id) {
        judge.must(!self.may(spot.dir, WRITE), &[EACCES]);
        judge.must(self.is_stuck(spot.dir, id), &[EPERM, EACCES]);
    }

    pub(super) fn remove(&mut self, judge: &mut Judge<'_>, path: &str, as_dir: bool) -> Option<()> {
        let spot = judge.given(self.resolve(path, Follow::Never))?;
        judge.may(!self.may(spot.dir, WRITE), &[EACCES]);
        let id = judge.given(self.found(&spot))?;
        self.require_removable(judge, &spot, id);
        judge.must(!as_dir && self[id].is_dir(), &[EISDIR, EPERM]);
        judge.must(as_dir && !self[id].is_dir(), &[ENOTDIR]);
        judge.must(
            as_dir && (!self[id].entries.is_empty() || spot.name == ".."),
            &[ENOTEMPTY, EEXIST],
        );
        judge.must(as_dir && spot.is_dots(), &[EINVAL]);
        judge.settle().map(|_| self.detach(spot.dir, &spot.name))
    }

    pub(super) fn rename(
        &mut self,
        judge: &mut Judge<'_>,
        from: &str,
        to: &str,
        flags: u32,
    ) -> Option<()> {
        let (swaps, spots) =
            (flags == RENAME_EXCHANGE, [from, to].map(|path| self.resolve(path, Follow::Never)));
        judge.must(flags & RENAME_EXCHANGE != 0 && !swaps, &[EINVAL]);
        judge.may(flags == RENAME_WHITEOUT && !self.caller.is_privileged, &[EPERM]);
        for (spot, is_needed) in spots.iter().zip([true, swaps]) {
            match spot {
                Err(errno) => judge.must(true, &[*errno]),
                Ok(spot) => {
                    judge.must(spot.is_dots(), &[EINVAL, EBUSY]);
                    judge.must(is_needed && spot.node.is_none(), &[ENOENT]);
                }
            }
        }
        let [Ok(source @ Spot { node: Some(moved), .. }), Ok(target)] = &spots else {
            return judge.settle().map(drop);
        };
        let (moved, is_dir) = (*moved, self[*moved].is_dir());
        judge.must(flags == RENAME_NOREPLACE && target.node.is_some(), &[EEXIST]);
        judge.must(!is_dir && (source.slash || (target.slash && !swaps)), &[ENOTDIR]);
        judge.must(target.slash && target.node.is_some_and(|id| !self[id].is_dir()), &[ENOTDIR]);
        judge.must(is_dir && self.is_within(target.dir, moved), &[EINVAL]);
        if target.node == Some(moved) {
            return judge.settle().map(drop);
        }
        self.require_removable(judge, source, moved);
        judge.must(!self.may(target.dir, WRITE), &[EACCES]);
        // A directory that changes its parent has its `..` rewritten, and a system may ask for leave to do that.
        let rewritten =
            [Some(moved), target.node].into_iter().flatten().filter(|&id| self[id].is_dir());
        judge.may(rewritten.into_iter().any(|id| !self.may(id, WRITE)), &[EACCES]);
        if let Some(other) = target.node {
            self.require_removable(judge, target, other);
            judge
                .must(self.is_within(source.dir, other), &[if swaps { EINVAL } else { ENOTEMPTY }]);
            judge.must(!swaps && is_dir && !self[other].is_dir(), &[ENOTDIR]);
            judge.must(!swaps && !is_dir && self[other].is_dir(), &[EISDIR]);
            judge.must(!swaps && !self[other].entries.is_empty(), &[ENOTEMPTY, EEXIST]);
        }
        judge.settle()?;
        self.detach(source.dir, &source.name);
        self.detach(target.dir, &target.name);
        let whiteout = (flags == RENAME_WHITEOUT).then(|| {
            let id = self.create(source.dir, Kind::Char, 0);
            self[id].device = (0, 0);
            id
        });
        for (spot, id) in
            [(target, Some(moved)), (source, target.node.filter(|_| swaps).or(whiteout))]
        {
            let Some(id) = id else { continue };
            self.attach(spot.dir, &spot.name, id);
            // POSIX leaves it open whether a file that moves is thereby changed.
            self[id].due[2] = Due::Any;
            self[id].perhaps_modified();
        }
        Some(())
    }
}
