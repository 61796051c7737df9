//! The table of a simulated filesystem's open files, and their locks.

use brownout_model::Inode;

#[derive(Clone, Copy, Debug)]
pub(super) struct HandleId(usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SimLock {
    Shared,
    Exclusive,
}

struct OpenHandle {
    inode: Inode,
    /// The file's path, with a slash after each name. It follows renames, so that faults match the
    /// file by its current name.
    path: Vec<u8>,
    lock: Option<SimLock>,
}

#[derive(Default)]
pub(super) struct HandleTable {
    slots: Vec<Option<OpenHandle>>,
    /// The indexes of the empty slots, which are reused first.
    free: Vec<usize>,
}

impl HandleTable {
    pub(super) fn open(&mut self, inode: Inode, path: Vec<u8>) -> HandleId {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(OpenHandle { inode, path, lock: None });
        HandleId(slot)
    }

    /// Closes the handle `id`, and returns whether it held a lock.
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

    pub(super) fn is_open(&self, inode: Inode) -> bool {
        self.slots.iter().flatten().any(|handle| handle.inode == inode)
    }

    pub(super) fn rename(&mut self, from: &[u8], to: &[u8]) {
        for handle in self.slots.iter_mut().flatten() {
            if let Some(rest) = handle.path.strip_prefix(from) {
                handle.path = [to, rest].concat();
            }
        }
    }

    /// Gives the handle `id` the `wanted` lock, and returns whether that was possible. As with
    /// `flock`, the handle loses its previous lock either way.
    pub(super) fn set_lock(&mut self, id: HandleId, wanted: Option<SimLock>) -> bool {
        let Some(mut handle) = self.slots[id.0].take() else { return false };
        let conflicts = |other: &OpenHandle| match (other.lock, wanted) {
            (None, _) | (_, None) | (Some(SimLock::Shared), Some(SimLock::Shared)) => false,
            _ => other.inode == handle.inode,
        };
        let is_free = !self.slots.iter().flatten().any(conflicts);
        handle.lock = wanted.filter(|_| is_free);
        self.slots[id.0] = Some(handle);
        is_free
    }
}
