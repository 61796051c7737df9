//! What POSIX and the Linux manual pages allow a filesystem to answer.
//!
//! The model follows a case call by call. For each it gathers the errors that *must* fail it, of
//! which any may be reported, and those that *may*. Where the standards leave a value open, it
//! learns that from the filesystem and holds it to that from then on.

mod attrs;
mod content;
mod data;
mod judge;
mod listing;
mod locks;
mod mapping;
mod names;
mod node;
mod observe;
mod resolve;
mod space;
mod stat;
mod xattrs;

use serde::{Deserialize, Serialize};

use self::judge::Judge;
pub(crate) use self::judge::Mismatch;
use self::node::{Id, Node};
use self::resolve::Follow;
use crate::answer::{Answer, Stat};
use crate::call::{Call, Fd, Kind, SLOTS, Target};
use crate::identity::{Credentials, Who};

const ROOT: Id = Id(0);

/// What a filesystem may choose for itself, as it was measured.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Facts {
    /// Its block, and at least a page.
    pub(crate) block_bytes: u64,
    pub(crate) name_max: usize,
    /// The step of its timestamps.
    pub(crate) tick_ns: i64,
    /// That of the time of access, which can be coarser.
    pub(crate) access_tick_ns: i64,
    /// How far its clock is ahead of this machine's, at least. It is 0 if the two are close.
    pub(crate) lead_ns: i64,
    /// Whether every directory hands down its group, as under the mount option `grpid`.
    pub(crate) has_bsd_groups: bool,
}

/// An open file.
#[derive(Clone)]
struct Description {
    node: Id,
    flags: i32,
    offset: u64,
    reading: listing::Reading,
}

impl Description {
    fn reads(&self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_WRONLY
    }

    fn writes(&self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_RDONLY
    }
}

#[derive(Clone)]
pub(crate) struct Model {
    pub(crate) facts: Facts,
    /// Whether times are held to the rules. That takes waiting, so few cases ask for it.
    pub(crate) checks_times: bool,
    me: Credentials,
    who: Who,
    caller: Credentials,
    umask: u32,
    nodes: Vec<Node>,
    files: [Option<Description>; SLOTS],
    mapping: Option<mapping::Mapping>,
    locks: Vec<locks::Lock>,
    /// How many ticks there have been.
    epoch: u32,
}

impl Model {
    /// One of an empty directory, which is as `root` says.
    pub(crate) fn new(facts: Facts, me: &Credentials, root: &Stat) -> Self {
        Self {
            facts,
            checks_times: false,
            me: me.clone(),
            who: Who::Me,
            caller: me.clone(),
            umask: 0,
            nodes: vec![Node {
                links: 1,
                ..Node::new(Kind::Dir, root.mode & 0o7777, root.uid, root.gid)
            }],
            files: Default::default(),
            mapping: None,
            locks: Vec::new(),
            epoch: 0,
        }
    }

    fn file(&self, fd: Fd) -> Option<&Description> {
        self.files[fd.0].as_ref()
    }

    pub(crate) fn is_open(&self, fd: Fd) -> bool {
        self.file(fd).is_some()
    }

    pub(crate) fn size_of(&self, fd: Fd) -> u64 {
        self.file(fd).map_or(0, |file| self[file.node].content.size)
    }

    /// Whether `call` is safe to make, and has a meaning that the model knows.
    pub(crate) fn admits(&self, call: &Call) -> bool {
        let kind = |fd: &Fd| self.file(*fd).map(|file| self[file.node].kind);
        let is_plain = |fd: &Fd| matches!(kind(fd), Some(Kind::File | Kind::Dir));
        let leads_to = |path: &str| self.lookup(path, Follow::Always).ok().map(|id| self[id].kind);
        match call {
            Call::Open { fd, path, flags, .. } => {
                let is_safe = |kind: Kind| {
                    !kind.is_device() && (kind != Kind::Fifo || flags & libc::O_NONBLOCK != 0)
                };
                !self.is_open(*fd) && leads_to(path).is_none_or(is_safe)
            }
            Call::Contents { path, .. } => {
                leads_to(path) == Some(Kind::File) && !self.has_process_lock(path)
            }
            Call::Bind(path) => (1..100).contains(&path.len()),
            Call::Close(fd) | Call::Allocate { fd, .. } => self.is_open(*fd),
            Call::Write { fd, .. }
            | Call::Read { fd, .. }
            | Call::Evict(fd)
            | Call::SyncData(fd)
            | Call::Lock { fd, .. }
            | Call::TestLock { fd, .. } => is_plain(fd),
            Call::Fiemap(fd) | Call::Ioctl(fd) => is_plain(fd),
            Call::Seek { fd, offset, whence } => {
                kind(fd) == Some(Kind::File)
                    || (is_plain(fd) && (*offset, *whence) == (0, libc::SEEK_SET))
            }
            Call::List { fd, .. } => kind(fd) == Some(Kind::Dir),
            Call::Copy { from, to, .. } | Call::Reflink { from, to } => {
                is_plain(from) && is_plain(to)
            }
            Call::Map { fd, .. } => kind(fd) == Some(Kind::File) && self.mapping.is_none(),
            Call::Store { .. }
            | Call::Load { .. }
            | Call::Touch { .. }
            | Call::Msync
            | Call::Unmap => self.admits_access(call),
            Call::Many { prefix, .. } => self.resolve(prefix, Follow::Never).is_ok(),
            Call::Link { from: target, .. }
            | Call::Chmod { target, .. }
            | Call::Chown { target, .. }
            | Call::Utimes { target, .. }
            | Call::Stat(target)
            | Call::Truncate { target, .. }
            | Call::SetXattr { target, .. }
            | Call::GetXattr { target, .. }
            | Call::ListXattr { target, .. }
            | Call::RemoveXattr { target, .. } => {
                !matches!(target, Target::Fd(fd) if !self.is_open(*fd))
            }
            _ => true,
        }
    }

    /// Whether a filesystem that has the feature of `call` may still lack this use of it.
    pub(crate) fn is_optional(&self, call: &Call) -> bool {
        let kind = |target: &Target| self.find(target).map(|id| self[id].kind);
        match call {
            Call::Allocate { mode, .. } => {
                *mode == libc::FALLOC_FL_ZERO_RANGE | libc::FALLOC_FL_KEEP_SIZE
            }
            Call::Chown { target, .. } => kind(target) == Ok(Kind::Symlink),
            Call::SetXattr { target, .. }
            | Call::GetXattr { target, .. }
            | Call::RemoveXattr { target, .. } => {
                kind(target).is_ok_and(|kind| !matches!(kind, Kind::File | Kind::Dir))
            }
            _ => false,
        }
    }

    /// Takes in that `call` was answered with `answer`, and says where that is not allowed.
    pub(crate) fn take(&mut self, call: &Call, answer: &Answer) -> Vec<Mismatch> {
        let mut judge = Judge::new(answer);
        self.follow(call, &mut judge);
        judge.into_mismatches()
    }

    /// It returns early wherever the call has failed.
    fn follow(&mut self, call: &Call, judge: &mut Judge<'_>) -> Option<()> {
        match call {
            Call::As(who) => {
                judge.settle().map(|_| (self.who, self.caller) = (*who, who.credentials(&self.me)))
            }
            Call::Umask(mask) => judge.settle().map(|_| self.umask = *mask),
            Call::Tick { .. } => judge.settle().map(|_| self.epoch += 1),
            Call::Remount => {
                (self.files, self.mapping, self.locks) = Default::default();
                // Nothing promises that a file's number outlives its mount.
                self.nodes.iter_mut().for_each(|node| node.ino = None);
                Some(())
            }
            Call::Open { fd, path, flags, mode } => self.open(judge, *fd, path, *flags, *mode),
            Call::Close(fd) => judge.settle().map(|_| self.close(*fd)),
            Call::Mkdir { path, mode } => {
                self.make(judge, path, Kind::Dir, *mode, libc::EEXIST).map(drop)
            }
            Call::Mknod { path, kind, mode } => {
                self.make(judge, path, *kind, *mode, libc::EEXIST).map(drop)
            }
            Call::Bind(path) => {
                self.make(judge, path, Kind::Socket, 0o777, libc::EADDRINUSE).map(drop)
            }
            Call::Symlink { target, path } => self.symlink(judge, target, path),
            Call::Link { from, to } => self.link(judge, from, to),
            Call::Unlink(path) => self.remove(judge, path, false),
            Call::Rmdir(path) => self.remove(judge, path, true),
            Call::Rename { from, to, flags } => self.rename(judge, from, to, *flags),
            Call::Many { prefix, count, width, stride, removes } => {
                self.many(judge, crate::call::many(prefix, *count, *width, *stride), *removes)
            }
            Call::Chmod { target, mode } => self.chmod(judge, target, *mode),
            Call::Chown { target, uid, gid } => self.chown(judge, target, *uid, *gid),
            Call::Utimes { target, times } => self.utimes(judge, target, *times),
            Call::Access { path, mode } => self.access(judge, path, *mode),
            Call::Stat(target) => self.stat(judge, target),
            Call::Statx(path) => self.stat(judge, &Target::Link(path.clone())),
            Call::ReadLink(path) => self.read_link(judge, path),
            Call::Truncate { target, size } => self.truncate(judge, target, *size),
            Call::Write { fd, at, data, .. } => self.write(judge, *fd, *at, *data),
            Call::Read { fd, at, len, .. } => self.read(judge, *fd, *at, *len),
            Call::Contents { path, at, len } => self.contents(judge, path, *at, *len),
            Call::Seek { fd, offset, whence } => self.seek(judge, *fd, *offset, *whence),
            Call::Allocate { fd, mode, at, len } => self.allocate(judge, *fd, *mode, *at, *len),
            Call::Copy { from, from_at, to, to_at, len } => {
                self.copy(judge, (*from, *from_at), (*to, *to_at), *len)
            }
            Call::Reflink { from, to } => self.reflink(judge, *from, *to),
            Call::Map { .. }
            | Call::Store { .. }
            | Call::Load { .. }
            | Call::Touch { .. }
            | Call::Msync
            | Call::Unmap => self.on_mapping(judge, call),
            Call::SetXattr { target, name, value, flags } => {
                self.set_xattr(judge, target, name, Some(*value), *flags)
            }
            Call::RemoveXattr { target, name } => {
                self.set_xattr(judge, target, name, None, libc::XATTR_REPLACE.cast_unsigned())
            }
            Call::GetXattr { target, name, room } => self.get_xattr(judge, target, name, *room),
            Call::ListXattr { target, room } => self.list_xattrs(judge, target, *room),
            Call::Lock { fd, by, hold, at, len } => self.lock(judge, *fd, *by, *hold, (*at, *len)),
            Call::TestLock { fd, at, len } => self.test_lock(judge, *fd, (*at, *len)),
            Call::List { fd, how, .. } => self.list(judge, *fd, *how),
            Call::Names(path) => self.names(judge, path),
            Call::Ioctl(_) => judge.fail(libc::ENOTTY),
            Call::Spell(name) => {
                let crate::answer::Reply::Bytes(listed) = judge.settle()? else { return None };
                self[ROOT].modified();
                judge.bytes("name", listed, name, 0)
            }
            Call::Evict(_)
            | Call::SyncData(_)
            | Call::Statfs
            | Call::Fiemap(_)
            | Call::Handle(_)
            | Call::Install(_)
            | Call::Race(_) => judge.settle().map(drop),
            // The case itself knows what these should give.
            Call::OpenHandle { .. } | Call::Run(_) => Some(()),
        }
    }
}
