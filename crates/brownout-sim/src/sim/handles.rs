//! The open files of a filesystem, and their locks.

use brownout_model::Inode;

#[derive(Clone, Copy, Debug)]
pub(super) struct HandleId(usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lock {
    Shared,
    Exclusive,
}

struct Handle {
    inode: Inode,
    /// With a slash after each name. It follows renames, so that faults find the file by its present name.
    path: Vec<u8>,
    lock: Option<Lock>,
}

#[derive(Default)]
pub(super) struct Handles {
    slots: Vec<Option<Handle>>,
    /// The empty slots, but for any at the end.
    free: Vec<usize>,
}

impl Handles {
    pub(super) fn open(&mut self, inode: Inode, path: Vec<u8>) -> HandleId {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(Handle { inode, path, lock: None });
        HandleId(slot)
    }

    /// Says whether it had a lock.
    pub(super) fn close(&mut self, id: HandleId) -> bool {
        let was_locked = self.slots[id.0].take().is_some_and(|handle| handle.lock.is_some());
        if id.0 + 1 == self.slots.len() {
            drop(self.slots.pop())
        } else {
            self.free.push(id.0)
        }
        was_locked
    }

    pub(super) fn path(&self, id: HandleId) -> &[u8] {
        self.slots[id.0].as_ref().map_or(&[], |handle| &handle.path)
    }

    pub(super) fn has(&self, inode: Inode) -> bool {
        self.slots.iter().flatten().any(|handle| handle.inode == inode)
    }

    pub(super) fn rename(&mut self, from: &[u8], to: &[u8]) {
        for handle in self.slots.iter_mut().flatten().filter(|handle| handle.path.starts_with(from))
        {
            handle.path = [to, &handle.path[from.len()..]].concat();
        }
    }

    /// Gives `id` the lock that is `wanted`, if it can. As with `flock`, it loses the one it had either way.
    pub(super) fn relock(&mut self, id: HandleId, wanted: Option<Lock>) -> bool {
        let Some(mut handle) = self.slots[id.0].take() else { return false };
        let conflicts = |other: &Handle| {
            other.inode == handle.inode
                && other.lock.zip(wanted).is_some_and(|locks| locks != (Lock::Shared, Lock::Shared))
        };
        let is_free = !self.slots.iter().flatten().any(conflicts);
        handle.lock = wanted.filter(|_| is_free);
        self.slots[id.0] = Some(handle);
        is_free
    }
}
