//! Runs of sectors, and how users write them.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Sectors that follow one another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sectors {
    pub(crate) first: u64,
    pub(crate) count: u64,
}

impl Sectors {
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

    /// Those of them that are in `bounds`.
    pub(crate) fn within(self, bounds: Range<u64>) -> Self {
        let first = self.first.max(bounds.start);
        Self::new(first, self.end().min(bounds.end).saturating_sub(first))
    }

    /// In runs of at most `most`.
    pub(crate) fn chunks(self, most: u64) -> impl Iterator<Item = Self> {
        self.numbers()
            .step_by(most as usize)
            .map(move |first| Self::new(first, most.min(self.end() - first)))
    }
}

impl fmt::Display for Sectors {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            0 | 1 => write!(out, "sector {}", self.first),
            _ => write!(out, "sectors {} to {}", self.first, self.end() - 1),
        }
    }
}

/// `START,LEN`.
impl FromStr for Sectors {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, count) = text.split_once(',').ok_or("write it as START,LEN, such as 0,64K")?;
        match (parse_count(first)?, parse_count(count)?) {
            (_, 0) => Err("it holds no sector".to_owned()),
            (first, count) if first.checked_add(count).is_some() => Ok(Self { first, count }),
            _ => Err("it ends past the largest sector number".to_owned()),
        }
    }
}

/// A decimal or `0x` number, times 1024 for a `K` after it, and so on for `M`, `G` and `T`.
///
/// # Errors
/// What is wrong with it.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let scaled = ['k', 'm', 'g', 't']
        .into_iter()
        .zip(1..)
        .find_map(|(suffix, power)| Some((lower.strip_suffix(suffix)?, power)));
    let (digits, power) = scaled.unwrap_or((&lower, 0));
    let number = digits
        .strip_prefix("0x")
        .map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16));
    let number = number.ok().and_then(|number| number.checked_mul(1 << (10 * power)));
    number.ok_or_else(|| format!("{text:?} is no number below 2^64, such as 4096, 0x1000 or 4K"))
}

/// Such as `1.5 GiB`.
pub(crate) fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10) as usize;
    let scaled = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!(
        "{} {}",
        scaled.trim_end_matches(".0"),
        ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_counts_in_powers_of_1024() {
        assert_eq!("0x200, 2k".parse(), Ok(Sectors::new(512, 2048)));
        assert_eq!("1G,0x10M".parse(), Ok(Sectors::new(1 << 30, 16 << 20)));
        for bad in
            ["5", "1,0", "-1,4", "1,", "1,2,3", "1.5K,1", "0xffffffffffffffff,1", "1,99999999999G"]
        {
            assert!(bad.parse::<Sectors>().is_err(), "{bad}");
        }
    }
}
