//! What is written. Each sector says whose it is, and the rest of it follows from that.
//!
//! A sector is little-endian 64-bit words: a [`Header`] of eight, the payload, and last the run's id
//! XOR the write's serial, which ties the sector's end to its start.

use brownout_base::{Random, Seed};

use crate::Sectors;

/// Its last byte is the format's version.
pub(crate) const MAGIC: [u8; 8] = *b"BROWNSK1";
pub(crate) const HEADER_BYTES: usize = 64;
const FIELD_BITS: u32 = 24;

/// The write that a sector was part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    /// Its number among the run's requests. Of two writes to one sector, the later has the greater.
    pub(crate) serial: u64,
    pub(crate) lane: u16,
    pub(crate) sectors: Sectors,
}

/// What a sector says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// Drawn anew for each run, so that a run with the same seed cannot pass on its data.
    pub(crate) run: u64,
    pub(crate) seed: u64,
    pub(crate) sector: u64,
    /// How many times the sector has been written.
    pub(crate) generation: u64,
    pub(crate) origin: Origin,
}

/// A bijection that spreads each bit over all.
fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let word = (word ^ word >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    word ^ word >> 32
}

/// Changing any one word changes it.
#[inline(always)]
fn checksum(words: &[u64]) -> u64 {
    let factors = (1..).map(|index: u64| index.wrapping_mul(0x9e37_79b9_7f4a_7c16) | 1);
    mix(words
        .iter()
        .zip(factors)
        .fold(0, |sum, (&word, factor)| sum.wrapping_add((word ^ word >> 29).wrapping_mul(factor))))
}

fn word(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[index])
}

/// As many words as a header has.
type Line = [u64; 8];

#[inline(always)]
fn load(bytes: &[u8; 64]) -> Line {
    std::array::from_fn(|index| word(bytes, index))
}

#[inline(always)]
fn store(line: Line, bytes: &mut [u8; 64]) {
    for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(line) {
        *place = word.to_le_bytes();
    }
}

#[inline(always)]
fn keyed(noise: &Line, key: [u64; 2]) -> Line {
    std::array::from_fn(|index| noise[index].wrapping_add(key[index % 2]))
}

impl Header {
    /// None if `sector` does not start with a whole header, of any run.
    #[inline(always)]
    pub(crate) fn read(sector: &[u8]) -> Option<Self> {
        let words = load(sector.first_chunk()?);
        let [magic, run, seed, sector, generation, serial, place, sum] = words;
        let [count, index] = [place, place >> FIELD_BITS].map(|field| field % (1 << FIELD_BITS));
        let sectors = Sectors::new(
            sector.checked_sub(index).filter(|first| first.checked_add(count).is_some())?,
            count,
        );
        let origin = Origin { serial, lane: (place >> (2 * FIELD_BITS)) as u16, sectors };
        (magic == u64::from_le_bytes(MAGIC) && sum == checksum(&words[..7])).then_some(Self {
            run,
            seed,
            sector,
            generation,
            origin,
        })
    }

    #[inline(always)]
    fn words(&self) -> Line {
        let Origin { serial, lane, sectors } = self.origin;
        let place = (u64::from(lane) << FIELD_BITS | (self.sector - sectors.first)) << FIELD_BITS
            | sectors.count;
        let mut words = [
            u64::from_le_bytes(MAGIC),
            self.run,
            self.seed,
            self.sector,
            self.generation,
            serial,
            place,
            0,
        ];
        words[7] = checksum(&words[..7]);
        words
    }
}

/// One run's sectors.
pub(crate) struct Pattern {
    pub(crate) run: u64,
    seed: u64,
    /// Random words. A payload is these plus a key, a line at a time, which compiles to vector instructions.
    noise: Vec<Line>,
}

impl Pattern {
    pub(crate) fn new(run: u64, seed: u64, sector_bytes: u32) -> Self {
        let bytes =
            Random::new(Seed(seed), "soak payload").bytes(sector_bytes as usize - HEADER_BYTES);
        Self { run, seed, noise: bytes.as_chunks().0.iter().map(load).collect() }
    }

    /// A Feistel network, so no two pairs of a sector and a generation have one key, or one payload.
    fn key(&self, sector: u64, generation: u64) -> [u64; 2] {
        let right = generation ^ mix(sector ^ self.seed);
        [sector ^ mix(right), right ^ mix(sector ^ mix(right))]
    }

    /// Makes `bytes` that generation of that sector.
    #[inline(always)]
    pub(crate) fn write(&self, bytes: &mut [u8], sector: u64, generation: u64, origin: Origin) {
        let header = Header { run: self.run, seed: self.seed, sector, generation, origin };
        let key = self.key(sector, generation);
        let Some((head, payload)) = bytes.as_chunks_mut().0.split_first_mut() else { return };
        store(header.words(), head);
        for (place, noise) in payload.iter_mut().zip(&self.noise) {
            store(keyed(noise, key), place);
        }
        if let Some(last) = bytes.last_chunk_mut() {
            *last = (self.run ^ origin.serial).to_le_bytes();
        }
    }

    /// The serial that the end of a sector names, if it is this run's.
    pub(crate) fn serial_at_end(&self, bytes: &[u8]) -> u64 {
        word(bytes, bytes.len() / 8 - 1) ^ self.run
    }

    /// The generation of each 512 bytes of a sector, if each is whole but for a header and a last word.
    pub(crate) fn generations(&self, bytes: &[u8], sector: u64) -> Option<Vec<u64>> {
        let (mut ideal, sectors) = (vec![0; bytes.len()], Sectors::new(sector, 1));
        let pieces = (0..bytes.len()).step_by(512).map(|start| {
            let (from, to) = (start.max(HEADER_BYTES), (start + 512).min(bytes.len() - 8));
            let noise = self.noise[(from - HEADER_BYTES) / 64];
            let key = [0, 1].map(|half| word(bytes, from / 8 + half).wrapping_sub(noise[half]));
            let generation = key[1] ^ mix(key[0]) ^ mix(sector ^ self.seed);
            self.write(&mut ideal, sector, generation, Origin { serial: 0, lane: 0, sectors });
            (ideal[from..to] == bytes[from..to]).then_some(generation)
        });
        pieces.collect()
    }

    /// The header of `bytes`, if they are a whole sector that this run wrote for that place.
    #[inline(always)]
    pub(crate) fn intact(&self, bytes: &[u8], sector: u64) -> Option<Header> {
        let header = Header::read(bytes)
            .filter(|header| (header.run, header.sector) == (self.run, sector))?;
        let key = self.key(sector, header.generation);
        let ([_, lines @ .., last], [noise @ .., last_noise]) =
            (bytes.as_chunks().0, &self.noise[..])
        else {
            return None;
        };
        let (mut due, found) = (keyed(last_noise, key), load(last));
        due[7] = self.run ^ header.origin.serial;
        let mut wrong: Line = std::array::from_fn(|index| due[index] ^ found[index]);
        for (line, noise) in lines.iter().zip(noise) {
            let (due, found) = (keyed(noise, key), load(line));
            wrong = std::array::from_fn(|index| wrong[index] | (due[index] ^ found[index]));
        }
        (wrong.into_iter().fold(0, |all, one| all | one) == 0).then_some(header)
    }
}

#[inline]
pub(crate) fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.iter().fold(0, |wrong, &byte| wrong | (byte ^ value)) == 0
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn written(pattern: &Pattern, sector: u64, generation: u64) -> Vec<u8> {
        let (mut bytes, sectors) = (vec![0; 512], Sectors::new(sector / 2 * 2, 9));
        pattern.write(&mut bytes, sector, generation, Origin { serial: 77, lane: 3, sectors });
        bytes
    }

    #[test]
    fn every_bit_of_a_sector_counts() {
        let pattern = Pattern::new(5, 6, 512);
        let mut bytes = written(&pattern, 1 << 40 | 1, 1 << 33);
        let header = pattern.intact(&bytes, 1 << 40 | 1).unwrap();
        assert_eq!((header.generation, header.origin.sectors), (1 << 33, Sectors::new(1 << 40, 9)));
        for bit in 0..4096 {
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(pattern.intact(&bytes, 1 << 40 | 1), None, "bit {bit}");
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
        assert_eq!(Pattern::new(4, 6, 512).intact(&bytes, 1 << 40 | 1), None);
    }

    #[test]
    fn no_word_of_a_payload_is_that_of_another() {
        let (pattern, mut seen) = (Pattern::new(5, 6, 512), HashSet::new());
        for sector in (0..20).chain((20..60).map(|power| 1 << power)) {
            for generation in [1, 2, 3, 1 << 16 | 1, 1 << 32 | 1] {
                let bytes = written(&pattern, sector, generation);
                assert!((8..63).all(|index| seen.insert(word(&bytes, index))));
            }
        }
    }

    /// A ledger outlives a release, and is checked against sectors that an older one wrote.
    #[test]
    fn the_format_stays_the_same() {
        let bytes = written(&Pattern::new(5, 6, 512), 7, 8);
        assert_eq!(
            checksum(&(0..64).map(|index| word(&bytes, index)).collect::<Vec<u64>>()),
            178_576_036_367_101_885
        );
    }
}
