//! Models file locks, as `flock(2)` and `fcntl(2)` specify them.

use libc::{EACCES, EAGAIN, EBADF};

use super::PosixModel;
use super::node::NodeId;
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FdSlot, LockKind, LockMode};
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

impl PosixModel {
    fn requested_lock(
        &self,
        fd: FdSlot,
        kind: LockKind,
        mode: LockMode,
        (at, len): (u64, u64),
    ) -> Option<RangeLock> {
        let (owner, start, end) = match kind {
            LockKind::Flock => (LockOwner::Flock(fd), 0, 0),
            LockKind::Ofd => (LockOwner::Ofd(fd), at, len),
            LockKind::Process => (LockOwner::Process, at, len),
            LockKind::Child => (LockOwner::Child, at, len),
        };
        let end = if end == 0 { u64::MAX } else { start + end };
        Some(RangeLock {
            node: self.file(fd)?.node,
            owner,
            is_exclusive: mode == LockMode::Exclusive,
            start,
            end,
        })
    }

    pub(super) fn lock(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        kind: LockKind,
        mode: LockMode,
        range: (u64, u64),
    ) -> Option<()> {
        let (wanted, file) = (self.requested_lock(fd, kind, mode, range)?, self.file(fd)?);
        let lacks_access = (mode == LockMode::Shared && !file.is_readable())
            || (mode == LockMode::Exclusive && !file.is_writable());
        verify.must_fail(kind != LockKind::Flock && lacks_access, &[EBADF]);
        let conflicts = || {
            self.locks
                .iter()
                .filter(|held| mode != LockMode::Unlock && held.conflicts_with(&wanted))
        };
        verify.must_fail(
            conflicts().any(|held| held.is_flock() == wanted.is_flock()),
            &[EAGAIN, EACCES],
        );
        // Network filesystems emulate `flock` with record locks. The two kinds then conflict, and
        // need the same access mode.
        verify.may_fail(conflicts().next().is_some(), &[EAGAIN, EACCES]);
        verify.may_fail(lacks_access, &[EBADF]);
        let is_granted = verify.succeeded().is_some();
        // `flock` releases the old lock before it tries to take the new lock.
        if is_granted || kind == LockKind::Flock {
            let split = |held: RangeLock| match held.owner == wanted.owner && held.overlaps(&wanted)
            {
                true => vec![
                    RangeLock { end: wanted.start, ..held.clone() },
                    RangeLock { start: wanted.end, ..held },
                ],
                false => vec![held],
            };
            self.locks = std::mem::take(&mut self.locks)
                .into_iter()
                .flat_map(split)
                .filter(|held| held.start < held.end)
                .collect();
        }
        self.locks.extend(
            (is_granted && mode != LockMode::Unlock && kind != LockKind::Child).then_some(wanted),
        );
        Some(())
    }

    pub(super) fn test_lock(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        range: (u64, u64),
    ) -> Option<()> {
        let wanted = self.requested_lock(fd, LockKind::Ofd, LockMode::Exclusive, range)?;
        let conflict =
            self.locks.iter().find(|held| !held.is_flock() && held.conflicts_with(&wanted));
        match (conflict, verify.succeeded()?) {
            (Some(conflict), CallOutput::ConflictingLock(None)) => verify.fatal(
                "conflicting lock",
                format_args!("the lock at offset {}", conflict.start),
                "none",
            ),
            (None, CallOutput::ConflictingLock(Some((at, _)))) => {
                verify.fatal("conflicting lock", "none", format_args!("a lock at offset {at}"))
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

    /// Whether this process has a POSIX lock on `path`, which opening and closing the file would
    /// release.
    pub(super) fn has_process_lock(&self, path: &str) -> bool {
        self.locks.iter().any(|held| {
            held.owner == LockOwner::Process
                && self.lookup(path, FollowLink::Always) == Ok(held.node)
        })
    }
}
