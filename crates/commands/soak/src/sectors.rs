//! Ranges of sectors, and the parsing and formatting of counts and sizes.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A range of consecutive sectors, given by its first sector and its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LbaRange {
    pub(crate) first: u64,
    pub(crate) count: u64,
}

impl LbaRange {
    pub(crate) const EMPTY: Self = Self { first: 0, count: 0 };

    pub(crate) fn one(sector: u64) -> Self {
        Self::new(sector, 1)
    }

    pub(crate) fn new(first: u64, count: u64) -> Self {
        Self { first, count }
    }

    pub(crate) fn end(self) -> u64 {
        self.first + self.count
    }

    pub(crate) fn numbers(self) -> Range<u64> {
        self.first..self.end()
    }

    pub(crate) fn contains(self, sector: u64) -> bool {
        self.numbers().contains(&sector)
    }

    /// The part of this range that lies inside `bounds`.
    pub(crate) fn clip(self, bounds: Range<u64>) -> Self {
        let first = self.first.max(bounds.start);
        Self::new(first, self.end().min(bounds.end).saturating_sub(first))
    }

    /// Splits this range into pieces of at most `max` sectors.
    pub(crate) fn chunks(self, max: u64) -> impl Iterator<Item = Self> {
        let starts = self.numbers().step_by(max as usize);
        starts.map(move |first| Self::new(first, max.min(self.end() - first)))
    }
}

impl fmt::Display for LbaRange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            0 | 1 => write!(out, "sector {}", self.first),
            _ => write!(out, "sectors {} to {}", self.first, self.end() - 1),
        }
    }
}

/// Parses `START,LEN`.
impl FromStr for LbaRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, count) = text.split_once(',').ok_or("write it as START,LEN, such as 0,64K")?;
        match (parse_count(first)?, parse_count(count)?) {
            (_, 0) => Err("the range is empty: LEN must be at least 1".to_owned()),
            (first, count) if first.checked_add(count).is_some() => Ok(Self { first, count }),
            _ => Err("the range ends past the largest sector number".to_owned()),
        }
    }
}

/// Parses a decimal or `0x` number. A suffix `K`, `M`, `G` or `T` multiplies by a power of 1024.
///
/// # Errors
/// Returns a message for the user if `text` is not such a number, or does not fit in 64 bits.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (digits, power) = match lower.chars().last().and_then(|last| "kmgt".find(last)) {
        Some(index) => (&lower[..lower.len() - 1], index + 1),
        None => (lower.as_str(), 0),
    };
    let number = match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse(),
    };
    let number = number.ok().and_then(|number| number.checked_mul(1 << (10 * power)));
    number.ok_or_else(|| {
        format!("{text:?} is not a 64-bit number. Write one like 4096, 0x1000 or 4K")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_suffixes_are_powers_of_1024_and_bad_ranges_are_refused() {
        assert_eq!("0x200, 2k".parse(), Ok(LbaRange::new(512, 2048)));
        assert_eq!("1G,0x10M".parse(), Ok(LbaRange::new(1 << 30, 16 << 20)));
        for bad in
            ["5", "1,0", "-1,4", "1,", "1,2,3", "1.5K,1", "0xffffffffffffffff,1", "1,99999999999G"]
        {
            assert!(bad.parse::<LbaRange>().is_err(), "{bad}");
        }
    }
}
