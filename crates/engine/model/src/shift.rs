//! The two modes of `fallocate` that move a file's blocks to other offsets without rewriting them.

use crate::units::{MAX_FILE_BYTES, Span};

/// A change to which offsets a file's blocks have. It changes the size by the length of its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shift {
    /// `FALLOC_FL_COLLAPSE_RANGE`: the range is removed, and what follows it moves down.
    Collapse(Span),
    /// `FALLOC_FL_INSERT_RANGE`: the range becomes a hole, and what was there moves up.
    Insert(Span),
}

impl Shift {
    /// The range that is removed or inserted.
    pub fn span(self) -> Span {
        let (Self::Collapse(span) | Self::Insert(span)) = self;
        span
    }

    /// Every offset whose contents this shift changes.
    pub(crate) fn affected(self) -> Span {
        Span { start: self.span().start, end: MAX_FILE_BYTES }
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

    /// The offsets that move, and the offset to which the first of them moves.
    pub(crate) fn movement(self) -> (Span, u64) {
        match self {
            Self::Collapse(span) => (Span { start: span.end, end: MAX_FILE_BYTES }, span.start),
            Self::Insert(span) => {
                let end = MAX_FILE_BYTES.saturating_sub(span.len());
                (Span { start: span.start, end }, span.end)
            }
        }
    }

    /// Where the bytes of `span` are afterwards. Those that a collapse removes are left out.
    pub(crate) fn relocate(self, span: Span) -> impl Iterator<Item = Span> {
        let (moving, target) = self.movement();
        let stays = span.overlap(Span::at(0, self.span().start));
        let moves = span
            .overlap(moving)
            .map(|part| Span::at(target + (part.start - moving.start), part.len()));
        stays.into_iter().chain(moves)
    }
}
