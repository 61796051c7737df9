//! Reads a tracee's memory in blocks, because one stack takes many small reads that lie together.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::tracee::Tracee;

/// The size of one read. It divides every page size, so a block is either mapped or not.
const BLOCK_BYTES: u64 = 1024;
const MAX_STRING_BYTES: usize = 1 << 16;

/// A view of a tracee's memory, for the time of one call. A read that fails gives `None`.
pub(super) struct TraceeMemory {
    tracee: Tracee,
    blocks: FxHashMap<u64, Box<[u8]>>,
}

impl TraceeMemory {
    pub(super) fn new(tracee: Tracee) -> Self {
        Self { tracee, blocks: FxHashMap::default() }
    }

    /// The bytes from `address` to the end of its block.
    fn rest_of_block(&mut self, address: u64) -> Option<&[u8]> {
        let start = address - address % BLOCK_BYTES;
        let block = match self.blocks.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let mut block = vec![0; BLOCK_BYTES as usize];
                self.tracee.read(start, &mut block).ok()?;
                slot.insert(block.into())
            }
        };
        block.get((address - start) as usize..)
    }

    fn fill(&mut self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        while !buffer.is_empty() {
            let block = self.rest_of_block(address)?;
            let (part, rest) = buffer.split_at_mut(block.len().min(buffer.len()));
            part.copy_from_slice(&block[..part.len()]);
            (address, buffer) = (address.checked_add(part.len() as u64)?, rest);
        }
        Some(())
    }

    fn array<const N: usize>(&mut self, base: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(base.wrapping_add(offset), &mut bytes).map(|()| bytes)
    }

    pub(super) fn bytes(&mut self, base: u64, offset: u64, len: u16) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len.into()];
        self.fill(base.wrapping_add(offset), &mut bytes).map(|()| bytes)
    }

    pub(super) fn byte(&mut self, base: u64, offset: u64) -> Option<u8> {
        self.array(base, offset).map(u8::from_ne_bytes)
    }

    pub(super) fn short(&mut self, base: u64, offset: u64) -> Option<u16> {
        self.array(base, offset).map(u16::from_ne_bytes)
    }

    /// A C `int`, which must not be negative.
    pub(super) fn int(&mut self, base: u64, offset: u64) -> Option<u64> {
        u64::try_from(self.signed_int(base, offset)?).ok()
    }

    pub(super) fn signed_int(&mut self, base: u64, offset: u64) -> Option<i32> {
        self.array(base, offset).map(i32::from_ne_bytes)
    }

    pub(super) fn word(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.array(base, offset).map(u64::from_ne_bytes)
    }

    /// The element `index` of the array of words at `base`.
    pub(super) fn slot(&mut self, base: u64, index: i64) -> Option<u64> {
        self.word(base, index.wrapping_mul(8).cast_unsigned())
    }

    /// The start of the C string that the word at `base + offset` points to.
    pub(super) fn string(&mut self, base: u64, offset: u64) -> Option<String> {
        let (address, mut text) = (self.word(base, offset)?, Vec::new());
        while text.len() < MAX_STRING_BYTES {
            let block = self.rest_of_block(address.checked_add(text.len() as u64)?)?;
            let end = block.iter().position(|&byte| byte == 0);
            text.extend_from_slice(&block[..end.unwrap_or(block.len())]);
            if end.is_some() {
                break;
            }
        }
        Some(String::from_utf8_lossy(&text).into_owned())
    }
}
