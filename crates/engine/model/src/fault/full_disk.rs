//! Decides where a disk that fills cuts a write short.
//!
//! A filesystem allocates whole blocks, so it accepts a write up to a block boundary and returns a
//! short count. Only the next write fails. A write within one block is never cut.

use crate::units::{ByteSpan, PAGE_BYTES, SECTOR_BYTES};

/// How many bytes of `write` fit on a disk that fills during it, in a file of `size` bytes. Returns
/// `None` if the write can only succeed or fail as a whole. `is_direct` is set for `O_DIRECT`.
pub fn len_that_fits(write: ByteSpan, size: u64, is_direct: bool) -> Option<u64> {
    // The blocks that the file already has need no space, except on a copy-on-write filesystem.
    let past_size = ByteSpan { start: write.start.max(size.saturating_sub(1)), end: write.end };
    let mut cut = middle_boundary(past_size, PAGE_BYTES).or(middle_boundary(write, PAGE_BYTES));
    // Some filesystems have blocks as small as a sector, but direct I/O may need whole pages.
    if cut.is_none() && !is_direct {
        cut = middle_boundary(past_size, SECTOR_BYTES);
    }
    Some(cut? - write.start)
}

/// The middle one of the multiples of `unit` that lie strictly inside `span`.
fn middle_boundary(span: ByteSpan, unit: u64) -> Option<u64> {
    let (first, last) = (span.start / unit + 1, span.end.checked_sub(1)? / unit);
    (first <= last).then(|| first.midpoint(last) * unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_cut_only_at_a_block_boundary() {
        let fits = |start, len, size| len_that_fits(ByteSpan::at(start, len), size, false);
        assert_eq!(fits(0, 16_384, 0), Some(8192));
        assert_eq!(fits(4090, 10, 4090), Some(6));
        assert_eq!(fits(0, 20_000, 16_384), Some(16_384), "only new blocks need space");
        assert_eq!(fits(0, 8192, 1 << 20), Some(4096));
        assert_eq!(fits(500, 100, 500), Some(12));
        assert_eq!((fits(0, 512, 0), fits(4096, 4096, 1 << 20), fits(0, 0, 0)), (None, None, None));
        assert_eq!(len_that_fits(ByteSpan::at(0, 4096), 0, true), None);
    }
}
