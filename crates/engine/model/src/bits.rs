//! Chooses which bits of a record to flip, for a corrupt read and for damage at rest.
//!
//! The format of the data is unknown. But a record usually starts with its type, length and
//! checksum, and a program must use those fields before it can verify anything.

use std::collections::HashSet;
use std::fmt;

use crate::enumerate::spread_order;

/// The number of bytes at the start of a record that are taken for its header.
const HEADER_BYTES: usize = 16;
/// The number of bytes at the start of a record that are all tried, as they may be a long header.
const LONG_HEADER_BYTES: usize = 128;
/// How many of a record's non-zero bytes are sampled.
const SAMPLED_BYTES: usize = 48;

/// One bit of a file or of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BitPosition {
    /// The offset of the byte.
    pub offset: u64,
    /// The bit in that byte, from 0 for the least significant to 7.
    pub bit: u8,
}

impl BitPosition {
    /// The value that flips the bit when it is combined with its byte by exclusive or.
    pub fn mask(self) -> u8 {
        1 << (self.bit % 8)
    }
}

impl fmt::Display for BitPosition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "bit {} of byte {}", self.bit, self.offset)
    }
}

/// The lowest bit of the middle non-zero byte of `bytes`. Most of a page is usually unused zeros,
/// where a flipped bit would go unnoticed.
pub(crate) fn middle_bit(bytes: &[u8]) -> BitPosition {
    let mut used = (0..).zip(bytes).filter(|(_, byte)| **byte != 0);
    BitPosition { offset: used.nth(used.clone().count() / 2).map_or(0, |(at, _)| at), bit: 0 }
}

/// The distinct bits to flip in `record`, with those most likely to expose a bug first.
pub fn aimed_bits(record: &[u8]) -> Vec<BitPosition> {
    let used: Vec<usize> = (0..record.len()).filter(|&at| record[at] != 0).collect();
    let header = |bit: usize| (0..HEADER_BYTES).map(move |at| (at, bit));
    let mut bits = vec![(0, 0)];
    bits.extend([used.get(used.len() / 2), used.last()].into_iter().flatten().map(|&at| (at, 0)));
    // A low bit leaves a number plausible, and a high bit makes a length point past the end.
    bits.extend(header(0).chain(header(6)));
    let sampled = spread_order(used.len()).take(SAMPLED_BYTES).enumerate();
    bits.extend(sampled.map(|(turn, nth)| (used[nth], turn % 8)));
    bits.extend(header(7).chain(header(3)));
    bits.extend((HEADER_BYTES..LONG_HEADER_BYTES).map(|at| (at, at % 7)));
    let mut seen = HashSet::new();
    bits.retain(|&(at, bit)| at < record.len() && seen.insert((at, bit)));
    bits.into_iter().map(|(at, bit)| BitPosition { offset: at as u64, bit: bit as u8 }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_comes_first_and_unused_zeros_are_left_alone() {
        let mut page = vec![0; 4096];
        page[4000..4010].fill(b'x');
        let offsets: Vec<u64> = aimed_bits(&page).iter().map(|bit| bit.offset).collect();
        assert_eq!(offsets[..6], [0, 4005, 4009, 1, 2, 3]);
        assert!(offsets.iter().all(|&at| at < 128 || page[at as usize] != 0));
        assert_eq!((aimed_bits(b"").len(), aimed_bits(b"x").len()), (0, 4));
    }
}
