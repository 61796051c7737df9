//! Generates and verifies the file contents for the built-in storage benchmarks. Every block is
//! incompressible and unique, to defeat compression and deduplication.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use brownout_base::{Rng, Seed};
use xxhash_rust::xxh3::Xxh3;

pub(super) const BLOCK: usize = 4096;
pub(super) const CHUNK: usize = 1 << 20;

/// One chunk of random bytes from which file contents are derived. Each file block copies a block
/// of the chunk, and replaces its first 16 bytes with the file offset and a key.
pub(super) struct BlockPattern(Vec<u8>);

/// The offsets of `count` distinct random blocks in a file of `size` bytes, or of all its blocks if
/// it has fewer. The same `purpose` gives the same offsets.
pub(super) fn random_offsets(purpose: &str, size: u64, count: usize) -> Vec<u64> {
    let mut random = Rng::new(Seed(1), purpose);
    let blocks = size / BLOCK as u64;
    let mut seen = HashSet::new();
    let offsets = std::iter::repeat_with(|| random.below(blocks) * BLOCK as u64)
        .filter(|&offset| seen.insert(offset));
    offsets.take(count.min(blocks as usize)).collect()
}

fn stamp(bytes: &mut [u8], offset: u64, key: impl Fn(u64) -> u64) {
    for (block, block_offset) in bytes.chunks_exact_mut(BLOCK).zip((offset..).step_by(BLOCK)) {
        block[..8].copy_from_slice(&block_offset.to_le_bytes());
        block[8..16].copy_from_slice(&key(block_offset).to_le_bytes());
    }
}

impl BlockPattern {
    pub(super) fn new() -> Self {
        Self(Rng::new(Seed(1), "data").bytes(CHUNK))
    }

    pub(super) fn block(&self, offset: u64, key: u64) -> Vec<u8> {
        let mut block = self.0[offset as usize % CHUNK..][..BLOCK].to_vec();
        stamp(&mut block, offset, |_| key);
        block
    }

    fn stream(
        &self,
        size: u64,
        key: impl Fn(u64) -> u64,
        mut consume: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut chunk = self.0.clone();
        (0..size).step_by(CHUNK).try_for_each(|offset| {
            stamp(&mut chunk, offset, &key);
            consume(&chunk[..CHUNK.min((size - offset) as usize)])
        })
    }

    pub(super) fn write(&self, mut file: &File, key: u64, size: u64) -> io::Result<()> {
        self.stream(size, |_| key, |chunk| file.write_all(chunk))
    }

    /// Evicts the file at `path`, reads it back, and compares its hash with that of the expected
    /// contents. `key` gives the expected key of the block at each offset.
    pub(super) fn verify(
        &self,
        path: &Path,
        size: u64,
        key: impl Fn(u64) -> u64,
    ) -> io::Result<()> {
        let (mut file, mut expected, mut found, mut chunk) =
            (File::open(path)?, Xxh3::new(), Xxh3::new(), vec![0; CHUNK]);
        crate::tree::evict(&file)?;
        self.stream(size, key, |chunk| {
            expected.update(chunk);
            Ok(())
        })?;
        while let len @ 1.. = file.read(&mut chunk)? {
            found.update(&chunk[..len]);
        }
        let [expected, found] = [expected, found].map(|hash| hash.digest128());
        if found != expected {
            return Err(io::Error::other(format!(
                "{path:?} has the hash {found:032x}, but the data that was written has the hash {expected:032x}"
            )));
        }
        Ok(())
    }
}
