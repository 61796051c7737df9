//! The test data. Each sector has a header that says where and when it was written, and the rest of
//! the sector can be computed from that header.
//!
//! A sector consists of little-endian 64-bit words: eight for the [`SectorHeader`], then the
//! payload. The last word is the run's id XOR the write's serial number, which shows whether the
//! start and the end of the sector came from the same write.

use brownout_base::{Rng, Seed};

use crate::LbaRange;

/// The first bytes of every sector. The last of them is the version of the sector format.
pub(crate) const MAGIC: [u8; 8] = *b"BROWNSK1";
pub(crate) const HEADER_BYTES: usize = 64;
const FIELD_BITS: u32 = 24;

/// Identifies the write request that a sector's data came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WriteOrigin {
    /// The request's number in the run. A later write to a sector has a higher number.
    pub(crate) serial: u64,
    pub(crate) queue: u16,
    pub(crate) sectors: LbaRange,
}

impl WriteOrigin {
    /// A placeholder origin for `sector`, for when the real write does not matter.
    pub(crate) fn unknown(sector: u64) -> Self {
        Self { serial: 0, queue: 0, sectors: LbaRange::one(sector) }
    }
}

/// The first 64 bytes of a written sector, which say where and when the sector was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SectorHeader {
    /// A random id, which tells this run's data from that of an earlier run with the same seed.
    pub(crate) run_id: u64,
    pub(crate) seed: u64,
    pub(crate) sector: u64,
    /// How many times the sector has been written.
    pub(crate) generation: u64,
    pub(crate) origin: WriteOrigin,
}

/// A number that differs from run to run, whatever the seed.
pub(crate) fn random_id() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}

/// A one-to-one hash in which each input bit affects all output bits.
fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let word = (word ^ word >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    word ^ word >> 32
}

/// A checksum that is certain to change if any single word changes.
#[inline(always)]
fn checksum(words: &[u64]) -> u64 {
    let factors = (1..).map(|index: u64| index.wrapping_mul(0x9e37_79b9_7f4a_7c16) | 1);
    let terms =
        words.iter().zip(factors).map(|(&word, factor)| (word ^ word >> 29).wrapping_mul(factor));
    mix(terms.fold(0, u64::wrapping_add))
}

fn word(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[index])
}

/// 64 bytes of a sector as eight words, which is the unit of generating and comparing data.
type SectorDataChunk = [u64; 8];

#[inline(always)]
fn load(bytes: &[u8; 64]) -> SectorDataChunk {
    std::array::from_fn(|index| word(bytes, index))
}

#[inline(always)]
fn store(block: SectorDataChunk, bytes: &mut [u8; 64]) {
    for (slot, word) in bytes.as_chunks_mut().0.iter_mut().zip(block) {
        *slot = word.to_le_bytes();
    }
}

#[inline(always)]
fn add_key(noise: &SectorDataChunk, key: [u64; 2]) -> SectorDataChunk {
    std::array::from_fn(|index| noise[index].wrapping_add(key[index % 2]))
}

impl SectorHeader {
    /// Parses the header at the start of `sector`, if its magic and checksum are correct.
    #[inline(always)]
    pub(crate) fn parse(sector: &[u8]) -> Option<Self> {
        let words = load(sector.first_chunk()?);
        let [magic, run_id, seed, sector, generation, serial, packed, sum] = words;
        let [count, index] = [packed, packed >> FIELD_BITS].map(|field| field % (1 << FIELD_BITS));
        let first = sector.checked_sub(index).filter(|first| first.checked_add(count).is_some())?;
        let sectors = LbaRange::new(first, count);
        let origin = WriteOrigin { serial, queue: (packed >> (2 * FIELD_BITS)) as u16, sectors };
        let is_valid = magic == u64::from_le_bytes(MAGIC) && sum == checksum(&words[..7]);
        is_valid.then_some(Self { run_id, seed, sector, generation, origin })
    }

    #[inline(always)]
    fn words(&self) -> SectorDataChunk {
        let WriteOrigin { serial, queue, sectors } = self.origin;
        let packed = (u64::from(queue) << FIELD_BITS | (self.sector - sectors.first)) << FIELD_BITS
            | sectors.count;
        let Self { run_id, seed, sector, generation, .. } = *self;
        let magic = u64::from_le_bytes(MAGIC);
        let mut words = [magic, run_id, seed, sector, generation, serial, packed, 0];
        words[7] = checksum(&words[..7]);
        words
    }
}

/// Generates and verifies the sector contents of one run.
pub(crate) struct SectorPattern {
    pub(crate) run_id: u64,
    seed: u64,
    /// Random words. A payload is these words plus a key, which compiles to vector additions.
    noise: Vec<SectorDataChunk>,
}

impl SectorPattern {
    pub(crate) fn new(run_id: u64, seed: u64, sector_bytes: u32) -> Self {
        let bytes =
            Rng::new(Seed(seed), "soak payload").bytes(sector_bytes as usize - HEADER_BYTES);
        Self { run_id, seed, noise: bytes.as_chunks().0.iter().map(load).collect() }
    }

    /// The payload key. It is a Feistel network, so each pair of sector and generation has its own.
    fn key(&self, sector: u64, generation: u64) -> [u64; 2] {
        let right = generation ^ mix(sector ^ self.seed);
        [sector ^ mix(right), right ^ mix(sector ^ mix(right))]
    }

    /// Fills `bytes` with the contents of `sector` at `generation`.
    #[inline(always)]
    pub(crate) fn fill(&self, bytes: &mut [u8], sector: u64, generation: u64, origin: WriteOrigin) {
        let header =
            SectorHeader { run_id: self.run_id, seed: self.seed, sector, generation, origin };
        let key = self.key(sector, generation);
        let Some((head, payload)) = bytes.as_chunks_mut().0.split_first_mut() else { return };
        store(header.words(), head);
        for (slot, noise) in payload.iter_mut().zip(&self.noise) {
            store(add_key(noise, key), slot);
        }
        if let Some(last) = bytes.last_chunk_mut() {
            *last = (self.run_id ^ origin.serial).to_le_bytes();
        }
    }

    /// The write serial number in a sector's last word. It is noise unless this run wrote the word.
    pub(crate) fn serial_at_end(&self, bytes: &[u8]) -> u64 {
        word(bytes, bytes.len() / 8 - 1) ^ self.run_id
    }

    /// The generation of each 512-byte piece of a sector, or `None` if the payload of any piece is
    /// damaged. The header and the last word are not checked.
    pub(crate) fn piece_generations(&self, bytes: &[u8], sector: u64) -> Option<Vec<u64>> {
        let mut expected = vec![0; bytes.len()];
        let pieces = (0..bytes.len()).step_by(512).map(|start| {
            let (from, to) = (start.max(HEADER_BYTES), (start + 512).min(bytes.len() - 8));
            let noise = self.noise[(from - HEADER_BYTES) / 64];
            let key = [0, 1].map(|half| word(bytes, from / 8 + half).wrapping_sub(noise[half]));
            let generation = key[1] ^ mix(key[0]) ^ mix(sector ^ self.seed);
            self.fill(&mut expected, sector, generation, WriteOrigin::unknown(sector));
            (expected[from..to] == bytes[from..to]).then_some(generation)
        });
        pieces.collect()
    }

    /// Returns the header of `bytes` if they are undamaged data that this run wrote to `sector`.
    #[inline(always)]
    pub(crate) fn verify(&self, bytes: &[u8], sector: u64) -> Option<SectorHeader> {
        let header = SectorHeader::parse(bytes)
            .filter(|header| (header.run_id, header.sector) == (self.run_id, sector))?;
        let key = self.key(sector, header.generation);
        let ([_, blocks @ .., last], [noise @ .., last_noise]) =
            (bytes.as_chunks().0, &self.noise[..])
        else {
            return None;
        };
        let (mut expected, found) = (add_key(last_noise, key), load(last));
        expected[7] = self.run_id ^ header.origin.serial;
        let mut diff: SectorDataChunk = std::array::from_fn(|index| expected[index] ^ found[index]);
        for (block, noise) in blocks.iter().zip(noise) {
            let (expected, found) = (add_key(noise, key), load(block));
            diff = std::array::from_fn(|index| diff[index] | (expected[index] ^ found[index]));
        }
        (diff.into_iter().fold(0, |all, one| all | one) == 0).then_some(header)
    }
}

#[inline]
pub(crate) fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.iter().fold(0, |diff, &byte| diff | (byte ^ value)) == 0
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn sector_data(pattern: &SectorPattern, sector: u64, generation: u64) -> Vec<u8> {
        let (mut bytes, sectors) = (vec![0; 512], LbaRange::new(sector / 2 * 2, 9));
        pattern.fill(&mut bytes, sector, generation, WriteOrigin { serial: 77, queue: 3, sectors });
        bytes
    }

    #[test]
    fn flipping_any_bit_of_a_sector_is_detected() {
        let pattern = SectorPattern::new(5, 6, 512);
        let mut bytes = sector_data(&pattern, 1 << 40 | 1, 1 << 33);
        let header = pattern.verify(&bytes, 1 << 40 | 1).unwrap();
        assert_eq!(
            (header.generation, header.origin.sectors),
            (1 << 33, LbaRange::new(1 << 40, 9))
        );
        for bit in 0..4096 {
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(pattern.verify(&bytes, 1 << 40 | 1), None, "bit {bit}");
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
        assert_eq!(SectorPattern::new(4, 6, 512).verify(&bytes, 1 << 40 | 1), None);
    }

    #[test]
    fn payload_words_are_unique_across_sectors_and_generations() {
        let (pattern, mut seen) = (SectorPattern::new(5, 6, 512), HashSet::new());
        for sector in (0..20).chain((20..60).map(|power| 1 << power)) {
            for generation in [1, 2, 3, 1 << 16 | 1, 1 << 32 | 1] {
                let bytes = sector_data(&pattern, sector, generation);
                assert!((8..63).all(|index| seen.insert(word(&bytes, index))));
            }
        }
    }

    /// A newer release must be able to verify a ledger against sectors that an older release wrote.
    #[test]
    fn the_sector_format_is_stable() {
        let bytes = sector_data(&SectorPattern::new(5, 6, 512), 7, 8);
        assert_eq!(
            checksum(&(0..64).map(|index| word(&bytes, index)).collect::<Vec<u64>>()),
            178_576_036_367_101_885
        );
    }
}
