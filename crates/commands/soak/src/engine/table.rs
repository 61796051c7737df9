//! Tracks what each sector of the test range should hold.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;

use crate::LbaRange;

const CONTENT_BITS: u32 = 2;
const LOW_BITS: u32 = u32::BITS - CONTENT_BITS;

/// The kind of data that a sector should hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SectorContent {
    /// Anything is valid: the sector is not yet written, was discarded, or its write failed.
    Unknown,
    /// The test pattern, written over zeros or unknown data.
    Written,
    /// The test pattern, written over the previous generation of the pattern.
    Rewritten,
    Zero,
}

/// Each kind of content, indexed by its two bits in a cell.
const CONTENTS: [SectorContent; 4] =
    [SectorContent::Unknown, SectorContent::Written, SectorContent::Rewritten, SectorContent::Zero];

impl SectorContent {
    pub(super) fn is_pattern(self) -> bool {
        matches!(self, Self::Written | Self::Rewritten)
    }
}

/// What a read of one sector should return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ExpectedSector {
    pub(super) content: SectorContent,
    /// How many times the sector has been written.
    pub(super) generation: u64,
}

/// The expected contents of every sector in the test range, in four bytes per sector.
///
/// The stripe locks order all accesses, so relaxed atomics are enough.
#[derive(Default)]
pub(super) struct SectorTable {
    first: u64,
    /// For each sector, the low 30 bits of its generation, above two bits of [`SectorContent`].
    cells: Vec<AtomicU32>,
    /// The generation's high bits, for each sector that has been written 2^30 times or more.
    high_bits: Mutex<BTreeMap<u64, u64>>,
    has_high_bits: AtomicBool,
}

impl SectorTable {
    pub(super) const BYTES_PER_SECTOR: u64 = size_of::<AtomicU32>() as u64;

    pub(super) fn new(range: LbaRange) -> Self {
        let cells = (0..range.count).map(|_| AtomicU32::new(0)).collect();
        Self { first: range.first, cells, ..Self::default() }
    }

    fn cell(&self, sector: u64) -> &AtomicU32 {
        &self.cells[(sector - self.first) as usize]
    }

    #[cold]
    fn high_bits_of(&self, sector: u64) -> u64 {
        self.high_bits.lock().get(&sector).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub(super) fn expected(&self, sector: u64) -> ExpectedSector {
        let cell = self.cell(sector).load(Relaxed);
        let high = if self.has_high_bits.load(Relaxed) { self.high_bits_of(sector) } else { 0 };
        let content = CONTENTS[cell as usize % 4];
        ExpectedSector { content, generation: high << LOW_BITS | u64::from(cell >> CONTENT_BITS) }
    }

    /// Records a write of `sector`, and returns the sector's new generation.
    #[inline(always)]
    pub(super) fn next_generation(&self, sector: u64) -> u64 {
        let before = self.expected(sector);
        let generation = before.generation + 1;
        let has_pattern = before.content.is_pattern();
        let content = if has_pattern { SectorContent::Rewritten } else { SectorContent::Written };
        self.cell(sector).store((generation as u32) << CONTENT_BITS | content as u32, Relaxed);
        if generation.is_multiple_of(1 << LOW_BITS) {
            self.high_bits.lock().insert(sector, generation >> LOW_BITS);
            self.has_high_bits.store(true, Relaxed);
        }
        generation
    }

    /// Sets the expected content of `sectors`. Their generations are kept, so that none is reused.
    pub(super) fn set_content(&self, sectors: LbaRange, content: SectorContent) {
        for cell in sectors.numbers().map(|sector| self.cell(sector)) {
            let generation = cell.load(Relaxed) >> CONTENT_BITS;
            cell.store(generation << CONTENT_BITS | content as u32, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_keeps_counting_past_30_bits() {
        let table = SectorTable::new(LbaRange::new(10, 2));
        table.cell(11).store(u32::MAX - 4, Relaxed);
        let generations = [(); 3].map(|()| table.next_generation(11));
        assert_eq!(generations, [(1 << 30) - 1, 1 << 30, (1 << 30) + 1]);
        table.set_content(LbaRange::one(11), SectorContent::Zero);
        assert_eq!(
            table.expected(11),
            ExpectedSector { content: SectorContent::Zero, generation: (1 << 30) + 1 }
        );
        assert_eq!(table.next_generation(10), 1);
    }
}
