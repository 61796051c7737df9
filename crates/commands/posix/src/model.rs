//! An in-memory filesystem that knows which results POSIX and the Linux manual pages allow.
//!
//! The model follows a case call by call. For each call it collects two sets of errors: those whose
//! conditions *require* the call to fail, of which the filesystem may return any, and those that it
//! *may* return. If the call succeeds, the model verifies the output and updates its own state.
//!
//! Where the standards leave a value unspecified, the model accepts the first value that the
//! filesystem shows, and requires that value from then on.
//!
//! A [`Verifier`] applies one call. Its methods for individual calls return `None` as soon as the
//! call has failed or has a fatal mismatch.

mod attrs;
mod content;
mod data;
mod extents;
mod listing;
mod locks;
mod mapping;
mod names;
mod node;
mod observe;
mod resolve;
mod stat;
mod verifier;
mod xattrs;

use libc::{EADDRINUSE, EEXIST};
use serde::{Deserialize, Serialize};

use self::node::{ModelInode, NodeId};
use self::resolve::FollowLink;
use self::verifier::Verifier;
use crate::call::{FD_SLOTS, FdSlot, FileKind, FileRef, FsCall, bulk_names};
use crate::call_result::{CallResult, FileStat};
use crate::identity::{Credentials, TestUser};
use crate::mismatch::Mismatch;

const ROOT: NodeId = NodeId(0);

/// The parameters that vary between filesystems, as measured at the start of a run.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct MeasuredFsParams {
    /// The block size, but at least one page.
    pub(crate) block_bytes: u64,
    pub(crate) name_max: usize,
    /// The granularity of the mtime and ctime.
    pub(crate) time_step_ns: i64,
    /// The granularity of the atime, which can be coarser.
    pub(crate) atime_step_ns: i64,
    /// A lower bound on how far the filesystem's clock is ahead of this machine's. It is 0 if the
    /// two clocks are close.
    pub(crate) clock_skew_ns: i64,
    /// Whether new files always inherit their directory's group, as with the mount option `grpid`.
    pub(crate) has_bsd_groups: bool,
}

/// The model of an open file description.
#[derive(Clone)]
struct ModelOpenFile {
    node: NodeId,
    flags: i32,
    offset: u64,
    listing: listing::ListingState,
}

impl ModelOpenFile {
    fn is_readable(&self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_WRONLY
    }

    fn is_writable(&self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_RDONLY
    }
}

/// The expected state of one case's directory, descriptors, mapping and locks.
#[derive(Clone, Default)]
pub(crate) struct PosixModel {
    pub(crate) params: MeasuredFsParams,
    /// Whether timestamps are verified. That requires waiting for the clock, so few cases enable
    /// it.
    pub(crate) checks_times: bool,
    invoker: Credentials,
    caller: TestUser,
    credentials: Credentials,
    umask: u32,
    nodes: Vec<ModelInode>,
    files: [Option<ModelOpenFile>; FD_SLOTS],
    mapping: Option<mapping::ModelMapping>,
    locks: Vec<locks::RangeLock>,
    /// The number of times that the case has waited for the clock to advance.
    epoch: u32,
}

impl PosixModel {
    /// A model of an empty directory that has the mode and owner in `root`.
    pub(crate) fn new(params: MeasuredFsParams, invoker: &Credentials, root: &FileStat) -> Self {
        let root = ModelInode::new(FileKind::Dir, root.mode & 0o7777, root.uid, root.gid);
        let (nodes, credentials) = (vec![ModelInode { links: 1, ..root }], invoker.clone());
        Self { params, invoker: invoker.clone(), credentials, nodes, ..Self::default() }
    }

    fn file(&self, fd: FdSlot) -> Option<&ModelOpenFile> {
        self.files[fd.0].as_ref()
    }

    pub(crate) fn is_open(&self, fd: FdSlot) -> bool {
        self.file(fd).is_some()
    }

    pub(crate) fn size_of(&self, fd: FdSlot) -> u64 {
        self.file(fd).map_or(0, |file| self[file.node].content.size)
    }

    /// Whether `call` is safe to make in the current state, and the model can predict its result.
    pub(crate) fn can_verify(&self, call: &FsCall) -> bool {
        let kind = |fd: &FdSlot| self.file(*fd).map(|file| self[file.node].kind);
        let is_plain = |fd: &FdSlot| matches!(kind(fd), Some(FileKind::File | FileKind::Dir));
        let leads_to =
            |path: &str| self.lookup(path, FollowLink::Always).ok().map(|id| self[id].kind);
        match call {
            FsCall::Open { fd, path, flags, .. } => {
                let is_safe = |kind: FileKind| {
                    !kind.is_device() && (kind != FileKind::Fifo || flags & libc::O_NONBLOCK != 0)
                };
                !self.is_open(*fd) && leads_to(path).is_none_or(is_safe)
            }
            FsCall::ReadFile { path, .. } => {
                leads_to(path) == Some(FileKind::File) && !self.has_process_lock(path)
            }
            FsCall::Bind(path) => (1..100).contains(&path.len()),
            FsCall::Close(fd) | FsCall::Fallocate { fd, .. } => self.is_open(*fd),
            FsCall::Write { fd, .. }
            | FsCall::Read { fd, .. }
            | FsCall::Evict(fd)
            | FsCall::Fdatasync(fd)
            | FsCall::Lock(fd, _)
            | FsCall::TestLock { fd, .. }
            | FsCall::Fiemap(fd)
            | FsCall::Ioctl(fd) => is_plain(fd),
            FsCall::Seek { fd, offset, whence } => {
                kind(fd) == Some(FileKind::File)
                    || (is_plain(fd) && (*offset, *whence) == (0, libc::SEEK_SET))
            }
            FsCall::List { fd, .. } => kind(fd) == Some(FileKind::Dir),
            FsCall::Copy { from, to, .. } | FsCall::Reflink { from, to } => {
                is_plain(from) && is_plain(to)
            }
            FsCall::Mmap { fd, .. } => kind(fd) == Some(FileKind::File) && self.mapping.is_none(),
            FsCall::Store { .. }
            | FsCall::Load { .. }
            | FsCall::ProbePage { .. }
            | FsCall::Msync
            | FsCall::Munmap => self.is_safe_access(call),
            FsCall::Bulk { prefix, .. } => self.resolve(prefix, FollowLink::Never).is_ok(),
            FsCall::Link { from: target, .. }
            | FsCall::Chmod { target, .. }
            | FsCall::Chown { target, .. }
            | FsCall::Utimes { target, .. }
            | FsCall::Stat(target)
            | FsCall::Truncate { target, .. }
            | FsCall::SetXattr { target, .. }
            | FsCall::GetXattr { target, .. }
            | FsCall::ListXattr { target, .. }
            | FsCall::RemoveXattr { target, .. } => {
                !matches!(target, FileRef::Fd(fd) if !self.is_open(*fd))
            }
            _ => true,
        }
    }

    /// Whether a filesystem that supports the feature of `call` may still reject this use of it.
    pub(crate) fn is_optional(&self, call: &FsCall) -> bool {
        let kind = |target: &FileRef| self.find(target).map(|id| self[id].kind);
        match call {
            FsCall::Fallocate { mode, .. } => {
                *mode == libc::FALLOC_FL_ZERO_RANGE | libc::FALLOC_FL_KEEP_SIZE
            }
            FsCall::Chown { target, .. } => kind(target) == Ok(FileKind::Symlink),
            FsCall::SetXattr { target, .. }
            | FsCall::GetXattr { target, .. }
            | FsCall::RemoveXattr { target, .. } => {
                kind(target).is_ok_and(|kind| !matches!(kind, FileKind::File | FileKind::Dir))
            }
            _ => false,
        }
    }

    /// Applies `call` to the model, and returns each way in which `result` is not allowed.
    pub(crate) fn apply(&mut self, call: &FsCall, result: &CallResult) -> Vec<Mismatch> {
        let mut verifier = Verifier::new(self, result);
        verifier.dispatch(call);
        verifier.into_mismatches()
    }
}

impl Verifier<'_> {
    /// Passes `call` to the method that models it.
    fn dispatch(&mut self, call: &FsCall) -> Option<()> {
        match call {
            FsCall::SetUser(caller) => {
                self.succeeded()?;
                self.caller = *caller;
                self.credentials = caller.credentials(&self.invoker);
                Some(())
            }
            FsCall::Umask(mask) => self.succeeded().map(|_| self.umask = *mask),
            FsCall::WaitForClock { .. } => self.succeeded().map(|_| self.epoch += 1),
            FsCall::Remount => {
                (self.files, self.mapping, self.locks) = Default::default();
                // Inode numbers are not guaranteed to survive a remount.
                for node in &mut self.nodes {
                    node.ino = None;
                }
                Some(())
            }
            FsCall::Open { fd, path, flags, mode } => self.open(*fd, path, *flags, *mode),
            FsCall::Close(fd) => self.succeeded().map(|_| self.close(*fd)),
            FsCall::Mkdir { path, mode } => {
                self.create_at(path, FileKind::Dir, *mode, EEXIST).map(drop)
            }
            FsCall::Mknod { path, kind, mode } => {
                self.create_at(path, *kind, *mode, EEXIST).map(drop)
            }
            FsCall::Bind(path) => {
                self.create_at(path, FileKind::Socket, 0o777, EADDRINUSE).map(drop)
            }
            FsCall::Symlink { target, path } => self.symlink(target, path),
            FsCall::Link { from, to } => self.link(from, to),
            FsCall::Unlink(path) => self.remove(path, false),
            FsCall::Rmdir(path) => self.remove(path, true),
            FsCall::Rename { from, to, flags } => self.rename(from, to, *flags),
            FsCall::Bulk { prefix, count, width, stride, removes } => {
                self.bulk(bulk_names(prefix, *count, *width, *stride), *removes)
            }
            FsCall::Chmod { target, mode } => self.chmod(target, *mode),
            FsCall::Chown { target, uid, gid } => self.chown(target, *uid, *gid),
            FsCall::Utimes { target, times } => self.utimes(target, *times),
            FsCall::Access { path, mode } => self.access(path, *mode),
            FsCall::Stat(target) => self.stat(target),
            FsCall::Statx(path) => self.stat(&FileRef::NoFollow(path.clone())),
            FsCall::ReadLink(path) => self.read_link(path),
            FsCall::Truncate { target, size } => self.truncate(target, *size),
            FsCall::Write { fd, at, data, .. } => self.write(*fd, *at, *data),
            FsCall::Read { fd, at, len, .. } => self.read(*fd, *at, *len),
            FsCall::ReadFile { path, at, len } => self.read_file(path, *at, *len),
            FsCall::Seek { fd, offset, whence } => self.seek(*fd, *offset, *whence),
            FsCall::Fallocate { fd, mode, at, len } => self.allocate(*fd, *mode, *at, *len),
            FsCall::Copy { from, from_at, to, to_at, len } => {
                self.copy((*from, *from_at), (*to, *to_at), *len)
            }
            FsCall::Reflink { from, to } => self.reflink(*from, *to),
            FsCall::Mmap { .. }
            | FsCall::Store { .. }
            | FsCall::Load { .. }
            | FsCall::ProbePage { .. }
            | FsCall::Msync
            | FsCall::Munmap => self.apply_mapping(call),
            FsCall::SetXattr { target, name, value, flags } => {
                self.set_xattr(target, name, Some(*value), *flags)
            }
            FsCall::RemoveXattr { target, name } => {
                self.set_xattr(target, name, None, libc::XATTR_REPLACE.cast_unsigned())
            }
            FsCall::GetXattr { target, name, buf_len } => self.get_xattr(target, name, *buf_len),
            FsCall::ListXattr { target, buf_len } => self.list_xattrs(target, *buf_len),
            FsCall::Lock(fd, args) => self.lock(*fd, *args),
            FsCall::TestLock { fd, at, len } => self.test_lock(*fd, *at, *len),
            FsCall::List { fd, mode, .. } => self.list(*fd, *mode),
            FsCall::ListDir(path) => self.list_dir(path),
            FsCall::Ioctl(_) => self.failed_with(libc::ENOTTY),
            FsCall::NameRoundTrip(name) => {
                self.returned_bytes("name", name, 0).map(|()| self[ROOT].expect_new_mtime())
            }
            FsCall::Evict(_)
            | FsCall::Fdatasync(_)
            | FsCall::Statfs
            | FsCall::Fiemap(_)
            | FsCall::GetHandle(_)
            | FsCall::InstallProgram(_)
            | FsCall::Race(_) => self.succeeded().map(drop),
            // The case verifies these results itself.
            FsCall::OpenHandle { .. } | FsCall::Exec(_) => Some(()),
        }
    }
}
