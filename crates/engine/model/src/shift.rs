//! The two modes of `fallocate` that move a file's blocks to other offsets without rewriting them.

use crate::units::{ByteSpan, MAX_FILE_BYTES};

/// An `fallocate` that removes or inserts a range, which moves the rest of the file's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtentShift {
    /// `FALLOC_FL_COLLAPSE_RANGE`: the range is removed, and what follows it moves down.
    Collapse(ByteSpan),
    /// `FALLOC_FL_INSERT_RANGE`: the range becomes a hole, and what was there moves up.
    Insert(ByteSpan),
}

impl ExtentShift {
    /// The range that is removed or inserted.
    pub fn span(self) -> ByteSpan {
        let (Self::Collapse(span) | Self::Insert(span)) = self;
        span
    }

    /// Every offset whose contents this shift changes.
    pub(crate) fn affected(self) -> ByteSpan {
        ByteSpan { start: self.span().start, end: MAX_FILE_BYTES }
    }

    /// The shift that moves the blocks back.
    pub(crate) fn inverse(self) -> Self {
        match self {
            Self::Collapse(span) => Self::Insert(span),
            Self::Insert(span) => Self::Collapse(span),
        }
    }

    /// The size that a file of `size` bytes has afterwards.
    pub(crate) fn new_size(self, size: u64) -> u64 {
        match self {
            _ if size <= self.span().start => size,
            Self::Collapse(span) => size.saturating_sub(span.len()).max(span.start),
            Self::Insert(span) => size.saturating_add(span.len()).min(MAX_FILE_BYTES),
        }
    }

    /// The range that moves, and the offset at which it starts afterwards.
    pub(crate) fn movement(self) -> (ByteSpan, u64) {
        match self {
            Self::Collapse(span) => (ByteSpan { start: span.end, end: MAX_FILE_BYTES }, span.start),
            Self::Insert(span) => {
                let end = MAX_FILE_BYTES.saturating_sub(span.len());
                (ByteSpan { start: span.start, end }, span.end)
            }
        }
    }

    /// Where the bytes of `span` are after the shift. Bytes that a collapse removes are omitted.
    pub(crate) fn relocate(self, span: ByteSpan) -> impl Iterator<Item = ByteSpan> {
        let (moving, target) = self.movement();
        let stays = span.overlap(ByteSpan::at(0, self.span().start));
        let moved = |part: ByteSpan| ByteSpan::at(target + (part.start - moving.start), part.len());
        stays.into_iter().chain(span.overlap(moving).map(moved))
    }
}
