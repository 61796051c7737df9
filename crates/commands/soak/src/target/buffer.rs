//! Memory for one request, at a chosen alignment and between guard bytes.

use std::ops::Range;

const PAGE_BYTES: usize = 4096;
const GUARD: [u8; 64] = [0xcc; 64];

#[derive(Debug, Default)]
pub(crate) struct Buffer {
    memory: Vec<u8>,
    part: Range<usize>,
}

impl Buffer {
    /// Makes it `len` bytes that start `shift` bytes past a page's start. It allocates only to grow.
    pub(crate) fn shape(&mut self, len: usize, shift: usize) {
        let room = len + 2 * (PAGE_BYTES + GUARD.len());
        if self.memory.len() < room {
            self.memory = vec![0; room];
        }
        let address = self.memory.as_ptr().addr();
        let start =
            (address + GUARD.len()).next_multiple_of(PAGE_BYTES) - address + shift % PAGE_BYTES;
        self.part = start..start + len;
        self.memory[start - GUARD.len()..start].copy_from_slice(&GUARD);
        self.memory[self.part.end..][..GUARD.len()].copy_from_slice(&GUARD);
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.memory[self.part.clone()]
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.part.clone()]
    }

    /// How many guard bytes have changed before it and after it, if any have.
    pub(crate) fn trespass(&self) -> Option<[usize; 2]> {
        let before = self.memory.get(self.part.start.checked_sub(GUARD.len())?..self.part.start)?;
        let after = self.memory.get(self.part.end..self.part.end + GUARD.len())?;
        let changed = |guard: &[u8]| guard.iter().filter(|&&byte| byte != GUARD[0]).count();
        (before != GUARD || after != GUARD).then(|| [changed(before), changed(after)])
    }

    /// Gives up the memory, to be filled in while nobody here can touch it.
    pub(super) fn lend(&mut self) -> (Vec<u8>, Range<usize>) {
        (std::mem::take(&mut self.memory), std::mem::take(&mut self.part))
    }

    pub(super) fn take_back(&mut self, memory: Vec<u8>, part: Range<usize>) {
        *self = Self { memory, part };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_where_it_was_told_and_notices_a_byte_on_either_side() {
        let mut buffer = Buffer::default();
        for shift in [0, 1, 512, 4095] {
            buffer.shape(1024, shift);
            assert_eq!(buffer.bytes().as_ptr().addr() % PAGE_BYTES, shift);
            buffer.bytes_mut().fill(0);
            assert_eq!(buffer.trespass(), None);
            buffer.memory[buffer.part.end] = 0;
            assert_eq!(buffer.trespass(), Some([0, 1]));
            buffer.memory[buffer.part.start - 1] = 0;
            assert_eq!(buffer.trespass(), Some([1, 1]));
        }
    }
}
