//! What each sector of the range should hold, in four bytes a sector.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::{Sectors, locked};

const CONTENT_BITS: u32 = 2;
const LAP_BITS: u32 = u32::BITS - CONTENT_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    /// Anything: it has not been written yet, was discarded, or its write failed.
    Unknown,
    /// Its generation, written over zeros or something unknown.
    Written,
    /// Its generation, written over the one before.
    Rewritten,
    Zero,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Expected {
    pub(super) content: Content,
    /// How many times it has been written.
    pub(super) generation: u64,
}

/// The stripe locks order all access, so the cells need no ordering of their own.
pub(super) struct Table {
    first: u64,
    /// The low bits of a generation, above a [`Content`].
    cells: Vec<AtomicU32>,
    /// The high bits, for those sectors that have any. Each entry takes a billion writes.
    laps: Mutex<BTreeMap<u64, u64>>,
    has_laps: AtomicBool,
}

impl Table {
    pub(super) const SECTOR_BYTES: u64 = size_of::<AtomicU32>() as u64;

    pub(super) fn new(range: Sectors) -> Self {
        let cells = (0..range.count).map(|_| AtomicU32::new(0)).collect();
        Self { first: range.first, cells, laps: Mutex::default(), has_laps: AtomicBool::new(false) }
    }

    fn cell(&self, sector: u64) -> &AtomicU32 {
        &self.cells[(sector - self.first) as usize]
    }

    #[cold]
    fn lap(&self, sector: u64) -> u64 {
        locked(&self.laps).get(&sector).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub(super) fn expected(&self, sector: u64) -> Expected {
        let cell = self.cell(sector).load(Relaxed);
        let lap = if self.has_laps.load(Relaxed) { self.lap(sector) } else { 0 };
        let content = [Content::Unknown, Content::Written, Content::Rewritten, Content::Zero]
            [cell as usize % 4];
        Expected { content, generation: lap << LAP_BITS | u64::from(cell >> CONTENT_BITS) }
    }

    /// Notes a write of `sector`, and returns its generation.
    #[inline(always)]
    pub(super) fn advance(&self, sector: u64) -> u64 {
        let before = self.expected(sector);
        let generation = before.generation + 1;
        let is_ours = matches!(before.content, Content::Written | Content::Rewritten);
        let content = if is_ours { Content::Rewritten } else { Content::Written };
        self.cell(sector).store((generation as u32) << CONTENT_BITS | content as u32, Relaxed);
        if generation.is_multiple_of(1 << LAP_BITS) {
            locked(&self.laps).insert(sector, generation >> LAP_BITS);
            self.has_laps.store(true, Relaxed);
        }
        generation
    }

    /// Their generations stay, so that none is used twice.
    pub(super) fn mark(&self, sectors: Sectors, content: Content) {
        for cell in sectors.numbers().map(|sector| self.cell(sector)) {
            cell.store(
                cell.load(Relaxed) >> CONTENT_BITS << CONTENT_BITS | content as u32,
                Relaxed,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_goes_on_past_the_bits_of_its_cell() {
        let table = Table::new(Sectors::new(10, 2));
        table.cell(11).store(u32::MAX - 4, Relaxed);
        assert_eq!([(); 3].map(|()| table.advance(11)), [(1 << 30) - 1, 1 << 30, (1 << 30) + 1]);
        table.mark(Sectors::new(11, 1), Content::Zero);
        assert_eq!(
            table.expected(11),
            Expected { content: Content::Zero, generation: (1 << 30) + 1 }
        );
        assert_eq!(table.advance(10), 1);
    }
}
