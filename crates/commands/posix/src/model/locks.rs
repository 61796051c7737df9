//! Locks, by `flock(2)` and `fcntl(2)`.

use libc::{EACCES, EAGAIN, EBADF};

use super::Model;
use super::judge::Judge;
use super::node::Id;
use super::resolve::Follow;
use crate::answer::Reply;
use crate::call::{Fd, Hold, Locker};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Flock(Fd),
    Ofd(Fd),
    Process,
    Child,
}

#[derive(Clone)]
pub(super) struct Lock {
    node: Id,
    owner: Owner,
    is_exclusive: bool,
    start: u64,
    end: u64,
}

impl Lock {
    fn is_flock(&self) -> bool {
        matches!(self.owner, Owner::Flock(_))
    }

    fn meets(&self, other: &Self) -> bool {
        self.node == other.node && self.start < other.end && other.start < self.end
    }

    fn excludes(&self, other: &Self) -> bool {
        self.meets(other) && self.owner != other.owner && (self.is_exclusive || other.is_exclusive)
    }
}

impl Model {
    fn wanted(&self, fd: Fd, by: Locker, hold: Hold, (at, len): (u64, u64)) -> Option<Lock> {
        let (owner, start, end) = match by {
            Locker::Flock => (Owner::Flock(fd), 0, 0),
            Locker::Ofd => (Owner::Ofd(fd), at, len),
            Locker::Process => (Owner::Process, at, len),
            Locker::Child => (Owner::Child, at, len),
        };
        let end = if end == 0 { u64::MAX } else { start + end };
        Some(Lock {
            node: self.file(fd)?.node,
            owner,
            is_exclusive: hold == Hold::Exclusive,
            start,
            end,
        })
    }

    pub(super) fn lock(
        &mut self,
        judge: &mut Judge<'_>,
        fd: Fd,
        by: Locker,
        hold: Hold,
        range: (u64, u64),
    ) -> Option<()> {
        let (wanted, file) = (self.wanted(fd, by, hold, range)?, self.file(fd)?);
        let is_unfit =
            (hold == Hold::Shared && !file.reads()) || (hold == Hold::Exclusive && !file.writes());
        judge.must(by != Locker::Flock && is_unfit, &[EBADF]);
        let rivals =
            || self.locks.iter().filter(|held| hold != Hold::Release && held.excludes(&wanted));
        judge.must(rivals().any(|held| held.is_flock() == wanted.is_flock()), &[EAGAIN, EACCES]);
        // Over a network the two families are one, and then need the same access.
        judge.may(rivals().next().is_some(), &[EAGAIN, EACCES]);
        judge.may(is_unfit, &[EBADF]);
        let is_granted = judge.settle().is_some();
        // `flock` gives up the old lock before it tries for the new.
        if is_granted || by == Locker::Flock {
            let cut = |held: Lock| match held.owner == wanted.owner && held.meets(&wanted) {
                true => vec![
                    Lock { end: wanted.start, ..held.clone() },
                    Lock { start: wanted.end, ..held },
                ],
                false => vec![held],
            };
            self.locks = std::mem::take(&mut self.locks)
                .into_iter()
                .flat_map(cut)
                .filter(|held| held.start < held.end)
                .collect();
        }
        self.locks
            .extend((is_granted && hold != Hold::Release && by != Locker::Child).then_some(wanted));
        Some(())
    }

    pub(super) fn test_lock(
        &mut self,
        judge: &mut Judge<'_>,
        fd: Fd,
        range: (u64, u64),
    ) -> Option<()> {
        let wanted = self.wanted(fd, Locker::Ofd, Hold::Exclusive, range)?;
        let rival = self.locks.iter().find(|held| !held.is_flock() && held.excludes(&wanted));
        match (rival, judge.settle()?) {
            (Some(rival), Reply::Blocker(None)) => {
                judge.fatal("lock in the way", format_args!("the one at {}", rival.start), "none")
            }
            (None, Reply::Blocker(Some((at, _)))) => {
                judge.fatal("lock in the way", "none", format_args!("one at {at}"))
            }
            _ => Some(()),
        }
    }

    pub(super) fn close(&mut self, fd: Fd) {
        let Some(file) = self.files[fd.0].take() else { return };
        let is_lost = |held: &Lock| match held.owner {
            Owner::Flock(owner) | Owner::Ofd(owner) => owner == fd,
            // Closing any descriptor of a file ends all of the process's locks on it.
            _ => held.node == file.node,
        };
        self.locks.retain(|held| !is_lost(held));
    }

    /// Whether opening and closing `path` would end a lock.
    pub(super) fn has_process_lock(&self, path: &str) -> bool {
        self.locks.iter().any(|held| {
            held.owner == Owner::Process && self.lookup(path, Follow::Always) == Ok(held.node)
        })
    }
}
