//! Decodes the table in a code object that gives the source line of each instruction.

/// The encoding of a line table. Each gives changes to the line, starting from `co_firstlineno`.
#[derive(Clone, Copy, Debug)]
pub(super) enum LineFormat {
    /// 3.9: pairs of the distance to the next change of line, and that change.
    Increments,
    /// 3.10: pairs of the length of a range of bytecode, and the change that gives its line.
    Ranges,
    /// 3.11 and later: entries of varying length, which also hold columns.
    Locations,
}

/// In [`LineFormat::Ranges`], the change that marks a range with no line.
const NO_LINE: i8 = -128;

impl LineFormat {
    /// The line of the instruction that is `offset` bytes into the bytecode, if it has one.
    pub(super) fn line_at(self, table: &[u8], first_line: i32, offset: u64) -> Option<u32> {
        let (mut line, mut end) = (i64::from(first_line), 0);
        match self {
            Self::Increments => {
                for &[distance, change] in table.as_chunks().0 {
                    end += u64::from(distance);
                    if end > offset {
                        break;
                    }
                    line += i64::from(change.cast_signed());
                }
                return u32::try_from(line).ok();
            }
            Self::Ranges => {
                for &[len, change] in table.as_chunks().0 {
                    let change = Some(change.cast_signed()).filter(|&change| change != NO_LINE);
                    line += i64::from(change.unwrap_or(0));
                    end += u64::from(len);
                    if end > offset {
                        return change.and(u32::try_from(line).ok());
                    }
                }
            }
            Self::Locations => {
                // Only the first byte of an entry has its top bit set.
                for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                    let (first, rest) = entry.split_first()?;
                    let change = match (first >> 3) & 15 {
                        0..=9 => Some(0),
                        form @ 10..=12 => Some(i64::from(form - 10)),
                        13 | 14 => Some(signed_varint(rest)?),
                        _ => None,
                    };
                    line += change.unwrap_or(0);
                    end += 2 * (u64::from(first & 7) + 1);
                    if end > offset {
                        return change.and(u32::try_from(line).ok());
                    }
                }
            }
        }
        None
    }
}

/// Decodes groups of six bits, lowest first. The lowest bit of the result is its sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let mut value = 0;
    for (position, byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 63) << (6 * position);
        if byte & 64 == 0 {
            return Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::LineFormat::{self, Increments, Locations, Ranges};

    fn lines(format: LineFormat, table: &[u8]) -> Vec<u32> {
        (0..5).map(|unit| format.line_at(table, 10, 2 * unit).unwrap_or(0)).collect()
    }

    #[test]
    fn each_format_gives_long_jumps_backward_jumps_and_instructions_without_a_line() {
        assert_eq!(lines(Increments, &[2, 127, 0, 73, 4, 255]), [10, 210, 210, 209, 209]);
        assert_eq!(lines(Ranges, &[2, 0, 0, 127, 2, 73, 2, 128, 2, 255]), [10, 210, 0, 209, 0]);
        let table = [0x80, 0, 0xe8, 64 | 16, 6, 0xf8, 0xf0, 3, 0, 1, 1, 0xd8, 4, 9];
        assert_eq!(lines(Locations, &table), [10, 210, 0, 209, 210]);
        assert_eq!(lines(Locations, &[0xe8, 127, 127, 127, 127, 127, 127, 127]), [0; 5]);
    }
}
