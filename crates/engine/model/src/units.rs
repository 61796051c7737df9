//! The identifiers, offsets and size constants that traces are made of.

use std::fmt;
use std::ops::Range;

/// The size of a sector, the unit that a disk writes atomically.
pub const SECTOR_BYTES: u64 = 512;

/// The size of a page, the unit in which the kernel caches a file and tracks dirty data.
pub const PAGE_BYTES: u64 = 4096;

/// The maximum size of a file in a tree: 1 PiB. Holes take no memory.
pub const MAX_FILE_BYTES: u64 = 1 << 50;

/// The number of an inode within a trace. Unlike a real inode number, it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Inode(pub u32);

impl Inode {
    /// The data directory.
    pub const ROOT: Self = Self(0);

    /// The number as an index into a table of inodes.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// An operation's position in its trace. It counts from 0, but is displayed counting from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub u32);

impl OpId {
    /// The position as an index into [`Trace::ops`](crate::Trace::ops).
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The point just before this operation.
    pub fn before(self) -> CrashPoint {
        CrashPoint(self.0)
    }

    /// The point just after this operation.
    pub fn after(self) -> CrashPoint {
        CrashPoint(self.0 + 1)
    }
}

impl fmt::Display for OpId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (u64::from(self.0) + 1).fmt(out)
    }
}

/// A moment between two operations at which the power can fail, as the number of operations so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CrashPoint(pub u32);

impl CrashPoint {
    /// Later than every point of every trace.
    pub const NEVER: Self = Self(u32::MAX);

    /// The number of operations before this point.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Bisects between `self` and `end` for a point that `is_past` accepts, right after one that it
    /// does not. It is assumed to accept `end` and not `self`.
    pub(crate) fn bisect<E>(
        mut self,
        mut end: Self,
        mut is_past: impl FnMut(Self) -> Result<bool, E>,
    ) -> Result<Self, E> {
        while self.0 + 1 < end.0 {
            let middle = Self(self.0.midpoint(end.0));
            if is_past(middle)? { end = middle } else { self = middle }
        }
        Ok(end)
    }

    /// The operation that ends at this point.
    pub fn last_op(self) -> Option<OpId> {
        self.0.checked_sub(1).map(OpId)
    }
}

/// A half-open range of byte offsets in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSpan {
    /// The first offset.
    pub start: u64,
    /// The first offset past the range.
    pub end: u64,
}

impl ByteSpan {
    /// Every offset that a file can have.
    pub const ALL: Self = Self { start: 0, end: MAX_FILE_BYTES };

    /// The `len` bytes at `start`.
    pub fn at(start: u64, len: u64) -> Self {
        Self { start, end: start.saturating_add(len) }
    }

    /// The range's length in bytes.
    pub fn len(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    /// Whether the range is empty.
    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    /// Whether `offset` is in the range.
    pub fn contains(self, offset: u64) -> bool {
        self.range().contains(&offset)
    }

    /// The intersection of the two ranges, unless it is empty.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let both = Self { start: self.start.max(other.start), end: self.end.min(other.end) };
        (!both.is_empty()).then_some(both)
    }

    /// Splits the range into chunks of at most `len` bytes.
    pub fn chunks(self, len: u64) -> impl Iterator<Item = Self> {
        let starts = self.range().step_by(len as usize);
        starts.map(move |start| Self { start, end: self.end.min(start + len) })
    }

    /// The parts of the range that lie before and after `other`.
    pub(crate) fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let below = Self { start: self.start, end: self.end.min(other.start) };
        let above = Self { start: self.start.max(other.end), end: self.end };
        [below, above].into_iter().filter(|side| !side.is_empty())
    }

    /// The range, rounded outwards to multiples of `unit`.
    pub fn widened(self, unit: u64) -> Self {
        let end = self.end.min(MAX_FILE_BYTES).next_multiple_of(unit);
        Self { start: self.start - self.start % unit, end }
    }

    /// The sectors that the range touches.
    pub(crate) fn sectors(self) -> SectorRun {
        let wide = self.widened(SECTOR_BYTES);
        SectorRun { first: Sector(wide.start / SECTOR_BYTES), count: wide.len() / SECTOR_BYTES }
    }

    /// The range as indexes into a buffer that begins at the file offset `base`.
    pub(crate) fn indexes_from(self, base: u64) -> Range<usize> {
        (self.start - base) as usize..(self.end - base) as usize
    }

    /// The same offsets as a standard range.
    pub fn range(self) -> Range<u64> {
        self.start..self.end
    }
}

impl From<Range<u64>> for ByteSpan {
    fn from(range: Range<u64>) -> Self {
        Self { start: range.start, end: range.end }
    }
}

/// A sector's position in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sector(u64);

impl Sector {
    pub(crate) fn span(self) -> ByteSpan {
        ByteSpan::at(self.0 * SECTOR_BYTES, SECTOR_BYTES)
    }
}

/// A range of consecutive sectors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SectorRun {
    first: Sector,
    pub(crate) count: u64,
}

impl SectorRun {
    pub(crate) fn nth(self, n: u64) -> Sector {
        Sector(self.first.0 + n)
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Sector> {
        (0..self.count).map(move |n| self.nth(n))
    }
}
