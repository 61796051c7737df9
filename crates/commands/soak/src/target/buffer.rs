//! Data buffers for requests.

use std::ops::Range;

const PAGE_BYTES: usize = 4096;
const GUARD: [u8; 64] = [0xcc; 64];

/// A request's data buffer, at a chosen alignment, between guard bytes that detect overruns.
#[derive(Debug, Default)]
pub(crate) struct GuardedBuffer {
    memory: Vec<u8>,
    data: Range<usize>,
}

impl GuardedBuffer {
    /// Resizes the buffer to `len` bytes that start `page_offset` bytes into a page, and rewrites
    /// the guard bytes. It allocates only when it must grow.
    pub(crate) fn resize(&mut self, len: usize, page_offset: usize) {
        let capacity = len + 2 * (PAGE_BYTES + GUARD.len());
        if self.memory.len() < capacity {
            self.memory = vec![0; capacity];
        }
        let address = self.memory.as_ptr().addr();
        let start = (address + GUARD.len()).next_multiple_of(PAGE_BYTES) - address
            + page_offset % PAGE_BYTES;
        self.data = start..start + len;
        self.memory[start - GUARD.len()..start].copy_from_slice(&GUARD);
        self.memory[self.data.end..][..GUARD.len()].copy_from_slice(&GUARD);
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.memory[self.data.clone()]
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.data.clone()]
    }

    /// How many guard bytes have changed before and after the data, or `None` if all are intact.
    pub(crate) fn overrun(&self) -> Option<[usize; 2]> {
        let before = self.memory.get(self.data.start.checked_sub(GUARD.len())?..self.data.start)?;
        let after = self.memory.get(self.data.end..self.data.end + GUARD.len())?;
        let changed = |guard: &[u8]| guard.iter().filter(|&&byte| byte != GUARD[0]).count();
        (before != GUARD || after != GUARD).then(|| [changed(before), changed(after)])
    }

    /// Hands over the memory, so that nothing else can touch it while io_uring is using it.
    pub(super) fn lend(&mut self) -> (Vec<u8>, Range<usize>) {
        (std::mem::take(&mut self.memory), std::mem::take(&mut self.data))
    }

    pub(super) fn take_back(&mut self, memory: Vec<u8>, data: Range<usize>) {
        *self = Self { memory, data };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_has_the_requested_alignment_and_detects_overruns_on_both_sides() {
        let mut buffer = GuardedBuffer::default();
        for page_offset in [0, 1, 512, 4095] {
            buffer.resize(1024, page_offset);
            assert_eq!(buffer.bytes().as_ptr().addr() % PAGE_BYTES, page_offset);
            buffer.bytes_mut().fill(0);
            assert_eq!(buffer.overrun(), None);
            buffer.memory[buffer.data.end] = 0;
            assert_eq!(buffer.overrun(), Some([0, 1]));
            buffer.memory[buffer.data.start - 1] = 0;
            assert_eq!(buffer.overrun(), Some([1, 1]));
        }
    }
}
