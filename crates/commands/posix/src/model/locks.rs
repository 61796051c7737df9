//! Models file locks, as `flock(2)` and `fcntl(2)` specify them.

use libc::{EACCES, EAGAIN, EBADF};

use super::PosixModel;
use super::node::NodeId;
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FdSlot, FileLockApi, LockArgs, LockMode};
use crate::call_result::CallOutput;

/// What holds a lock. Locks with the same owner never conflict.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LockOwner {
    Flock(FdSlot),
    Ofd(FdSlot),
    Process,
    Child,
}

/// A lock on a byte range of a file in the model.
#[derive(Clone)]
pub(super) struct RangeLock {
    node: NodeId,
    owner: LockOwner,
    is_exclusive: bool,
    start: u64,
    end: u64,
}

impl RangeLock {
    fn is_flock(&self) -> bool {
        matches!(self.owner, LockOwner::Flock(_))
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.node == other.node && self.start < other.end && other.start < self.end
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        self.overlaps(other)
            && self.owner != other.owner
            && (self.is_exclusive || other.is_exclusive)
    }
}

impl Verifier<'_> {
    fn requested_lock(&self, fd: FdSlot, args: LockArgs) -> Option<RangeLock> {
        let LockArgs { kind, mode, at, len } = args;
        let owner = match kind {
            FileLockApi::Flock => LockOwner::Flock(fd),
            FileLockApi::Ofd => LockOwner::Ofd(fd),
            FileLockApi::Process => LockOwner::Process,
            FileLockApi::Child => LockOwner::Child,
        };
        let (start, len) = if kind == FileLockApi::Flock { (0, 0) } else { (at, len) };
        let end = if len == 0 { u64::MAX } else { start + len };
        let is_exclusive = mode == LockMode::Exclusive;
        Some(RangeLock { node: self.file(fd)?.node, owner, is_exclusive, start, end })
    }

    pub(super) fn lock(&mut self, fd: FdSlot, args: LockArgs) -> Option<()> {
        let LockArgs { kind, mode, .. } = args;
        let wanted = self.requested_lock(fd, args)?;
        let file = self.file(fd)?;
        let lacks_access = (mode == LockMode::Shared && !file.is_readable())
            || (mode == LockMode::Exclusive && !file.is_writable());
        self.must_fail(kind != FileLockApi::Flock && lacks_access, &[EBADF]);
        let conflicts = |held: &RangeLock| mode != LockMode::Unlock && held.conflicts_with(&wanted);
        let mut same_kind = self.locks.iter().filter(|held| held.is_flock() == wanted.is_flock());
        self.must_fail(same_kind.any(conflicts), &[EAGAIN, EACCES]);
        // Network filesystems emulate `flock` with record locks. The two kinds then conflict, and
        // need the same access mode.
        self.may_fail(self.locks.iter().any(conflicts), &[EAGAIN, EACCES]);
        self.may_fail(lacks_access, &[EBADF]);
        let is_granted = self.succeeded().is_some();
        // `flock` releases the old lock before it tries to take the new lock.
        if is_granted || kind == FileLockApi::Flock {
            for held in std::mem::take(&mut self.locks) {
                if held.owner == wanted.owner && held.overlaps(&wanted) {
                    self.locks.push(RangeLock { end: wanted.start, ..held });
                    self.locks.push(RangeLock { start: wanted.end, ..held });
                } else {
                    self.locks.push(held);
                }
            }
            self.locks.retain(|held| held.start < held.end);
        }
        if is_granted && mode != LockMode::Unlock && kind != FileLockApi::Child {
            self.locks.push(wanted);
        }
        Some(())
    }

    pub(super) fn test_lock(&self, fd: FdSlot, at: u64, len: u64) -> Option<()> {
        let args = LockArgs { kind: FileLockApi::Ofd, mode: LockMode::Exclusive, at, len };
        let wanted = self.requested_lock(fd, args)?;
        let conflict =
            self.locks.iter().find(|held| !held.is_flock() && held.conflicts_with(&wanted));
        match (conflict, self.succeeded()?) {
            (Some(RangeLock { start, .. }), CallOutput::ConflictingLock(None)) => {
                self.fatal("conflicting lock", format!("the lock at offset {start}"), "none")
            }
            (None, CallOutput::ConflictingLock(Some((at, _)))) => {
                self.fatal("conflicting lock", "none", format_args!("a lock at offset {at}"))
            }
            _ => Some(()),
        }
    }

    pub(super) fn close(&mut self, fd: FdSlot) {
        let Some(file) = self.files[fd.0].take() else { return };
        let is_released = |held: &RangeLock| match held.owner {
            LockOwner::Flock(owner) | LockOwner::Ofd(owner) => owner == fd,
            // Closing any descriptor of a file ends all of the process's locks on it.
            _ => held.node == file.node,
        };
        self.locks.retain(|held| !is_released(held));
    }
}

impl PosixModel {
    /// Whether this process has a POSIX lock on `path`, which opening and closing the file would
    /// release.
    pub(super) fn has_process_lock(&self, path: &str) -> bool {
        self.locks.iter().any(|held| {
            held.owner == LockOwner::Process
                && self.lookup(path, FollowLink::Always) == Ok(held.node)
        })
    }
}
