//! [`Shard`], which decides how a job's units of work are divided among separate runs.

use std::fmt;
use std::str::FromStr;

/// One part of a job that is split across runs: shard `index` of `count`, numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(try_from = "String", into = "String"))]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// The maximum number of shards in a job.
    pub const MAX_COUNT: u32 = 100_000;
    /// The single shard of a job that is not split.
    pub const WHOLE: Self = Self { index: 1, count: 1 };

    /// All the shards of a job that is split `count` ways, in order.
    pub fn all(count: u32) -> impl Iterator<Item = Self> {
        (1..=count).map(move |index| Self { index, count })
    }

    /// This shard's number, counting from 1.
    pub fn index(self) -> u32 {
        self.index
    }

    /// The number of shards in the job.
    pub fn count(self) -> u32 {
        self.count
    }

    /// Whether this shard runs the unit of work numbered `unit`.
    pub fn owns(self, unit: u64) -> bool {
        let count = u64::from(self.count);
        // Each shard gets one unit out of every `count`. The starting shard varies pseudo-randomly,
        // because plans are periodic, and plain round-robin could give one shard every slow unit.
        let start = (unit / count).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let start = (start ^ start >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32;
        (unit % count + start) % count + 1 == u64::from(self.index)
    }

    /// Whether this shard owns none of the units of a job that has `units` in all.
    pub fn is_idle(self, units: u64) -> bool {
        !(0..units).any(|unit| self.owns(unit))
    }

    /// This shard's portion of the budget `total`. The portions of all shards add up to `total`.
    pub fn share_of(self, total: u64) -> u64 {
        let count = u64::from(self.count);
        total / count + u64::from(u64::from(self.index) <= total % count)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.split_once('/').map(|(index, count)| (index.parse(), count.parse()));
        match numbers {
            Some((Ok(_), Ok(count))) if count > Self::MAX_COUNT => {
                Err(format!("a job can have at most {} shards", Self::MAX_COUNT))
            }
            Some((Ok(index), Ok(count))) if (1..=count).contains(&index) => {
                Ok(Self { index, count })
            }
            _ => Err("expected I/N with I from 1 to N, such as 3/8".to_owned()),
        }
    }
}

impl TryFrom<String> for Shard {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        shard.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unit_has_one_owner_and_the_shares_differ_by_one_at_most() {
        for (count, units) in [(1, 5), (3, 1000), (8, 1003), (50, 7)] {
            let owners = |unit| Shard::all(count).filter(|shard| shard.owns(unit)).count();
            assert!((0..units).chain([u64::MAX]).all(|unit| owners(unit) == 1));
            for shard in Shard::all(count) {
                let share = (0..units).filter(|&unit| shard.owns(unit)).count() as u64;
                assert!(share.abs_diff(units / u64::from(count)) <= 1);
                assert!(shard.share_of(units).abs_diff(units / u64::from(count)) <= 1);
            }
            assert_eq!(Shard::all(count).map(|shard| shard.share_of(units)).sum::<u64>(), units);
        }
    }

    #[test]
    fn periodic_slow_units_are_spread_over_all_shards() {
        for shard in Shard::all(8) {
            let slow = (0..8000).step_by(8).filter(|&unit| shard.owns(unit)).count();
            assert!((95..155).contains(&slow), "{shard} has {slow}");
        }
    }

    #[test]
    fn a_shard_index_must_be_between_one_and_the_count() {
        let shard: Shard = "3/8".parse().unwrap();
        assert_eq!((shard.index(), shard.count(), String::from(shard).as_str()), (3, 8, "3/8"));
        assert!("100000/100000".parse::<Shard>().is_ok());
        for text in ["0/8", "9/8", "0/0", "3", "3/", "a/b", "-1/2", "1/2/3", "1/100001"] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
