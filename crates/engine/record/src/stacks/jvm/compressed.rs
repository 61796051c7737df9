//! Decodes HotSpot's compressed streams: its variable-length integers, and its line tables.

/// A class file allows a method no more bytecodes, and so no more lines, than this.
const MAX_LINE_ENTRIES: usize = 65_536;

/// The two variants of the UNSIGNED5 encoding (`unsigned5.hpp`).
#[derive(Clone, Copy)]
pub(super) enum IntEncoding {
    AllBytes,
    /// Each byte is stored plus one.
    WithoutZeroBytes,
}

impl IntEncoding {
    /// Takes one integer from `bytes`. It has up to five bytes, each worth 64 times the one before,
    /// and a byte below 192 ends it.
    pub(super) fn unsigned(self, bytes: &mut impl Iterator<Item = u8>) -> Option<u32> {
        let mut sum: u32 = 0;
        for position in 0..5 {
            let byte = bytes.next()?;
            let value = match self {
                Self::AllBytes => byte,
                Self::WithoutZeroBytes => byte.checked_sub(1)?,
            };
            sum = sum.wrapping_add(u32::from(value) << (6 * position));
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    /// Takes one integer whose lowest bit is its sign.
    fn signed(self, bytes: &mut impl Iterator<Item = u8>) -> Option<i64> {
        let value = i64::from(self.unsigned(bytes)?);
        Some((value >> 1) ^ -(value & 1))
    }

    /// The line of the bytecode at index `bci`, by the line table in `bytes`. An entry is a step in
    /// both, in one byte if they are small. The entries need not be in order.
    pub(super) fn line_at(self, bytes: &mut impl Iterator<Item = u8>, bci: u64) -> Option<u32> {
        let (mut start, mut line, mut nearest) = (0, 0, None);
        let bci = i64::try_from(bci).ok()?;
        for _ in 0..=MAX_LINE_ENTRIES {
            let (bci_step, line_step) = match bytes.next()? {
                0 => return u32::try_from(nearest.map(|(_, line)| line)?).ok(),
                0xff => (self.signed(bytes)?, self.signed(bytes)?),
                both => (i64::from(both >> 3), i64::from(both & 7)),
            };
            (start, line) = (start + bci_step, line + line_step);
            if start == bci {
                return u32::try_from(line).ok();
            } else if start < bci && nearest.is_none_or(|(best, _)| start >= best) {
                nearest = Some((start, line));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::IntEncoding::{AllBytes, WithoutZeroBytes};

    #[test]
    fn each_encoding_has_its_own_last_single_byte() {
        assert_eq!(AllBytes.unsigned(&mut [191].into_iter()), Some(191));
        assert_eq!(AllBytes.unsigned(&mut [192, 1].into_iter()), Some(256));
        assert_eq!(WithoutZeroBytes.unsigned(&mut [191].into_iter()), Some(190));
        assert_eq!(WithoutZeroBytes.unsigned(&mut [192, 1].into_iter()), Some(191));
        assert_eq!(WithoutZeroBytes.unsigned(&mut [0].into_iter()), None);
        assert_eq!(AllBytes.unsigned(&mut [200].into_iter()), None);
    }

    #[test]
    fn a_bytecode_has_the_line_of_the_nearest_entry_before_it() {
        // Line 20 from bytecode 0, line 22 from 5, and line 19 from 45.
        let table = [0xff, 0, 40, 5 << 3 | 2, 0xff, 80, 5, 0];
        let line = |bci| AllBytes.line_at(&mut table.into_iter(), bci);
        assert_eq!([0, 4, 5, 44, 45, 99].map(line), [20, 20, 22, 22, 19, 19].map(Some));
        assert_eq!(AllBytes.line_at(&mut table[..4].iter().copied(), 99), None);
        assert_eq!(AllBytes.line_at(&mut std::iter::repeat(1), 99), None);
    }
}
