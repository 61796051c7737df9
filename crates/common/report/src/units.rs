//! Parses and formats times, sizes and named values, so that every option and file uses one syntax.

use std::time::Duration;

use brownout_base::ensure;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// Every size that a user gives is below 1 PiB, which is the largest file that the model holds.
const MAX_SIZE_BYTES: u64 = 1 << 50;

/// Parses a time such as `90s` or `2m`, which may be zero. A bare number is seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    const MAX_TIME: Duration = Duration::from_secs(366 * 86_400);
    let text = text.trim();
    match text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)) {
        Ok(time) if time <= MAX_TIME => Ok(time),
        _ => Err(format!(
            "{text:?} is not a valid time of at most a year. Use a value such as 500ms, 90s, 2m or 8h"
        )),
    }
}

/// Like [`parse_time`], but rejects zero.
pub fn parse_nonzero_time(text: &str) -> Result<Duration, String> {
    let time = parse_time(text)?;
    ensure!(!time.is_zero(), "the time must be greater than zero");
    Ok(time)
}

/// Parses a size in bytes. K, M, G, T, KiB and so on are powers of 1024. kB, MB, GB and TB are
/// powers of 1000.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (digits, unit) =
        lower.split_at(lower.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(lower.len()));
    let scale = |(letter, power): (&str, u32)| match unit.trim_start().strip_prefix(letter)? {
        "" => Some(1024_u64.pow(power)),
        "ib" if power > 0 => Some(1024_u64.pow(power)),
        "b" => Some(1000_u64.pow(power)),
        _ => None,
    };
    let scale = ["", "k", "m", "g", "t"].into_iter().zip(0..).find_map(scale);
    let bytes =
        digits.parse::<u64>().ok().zip(scale).and_then(|(number, scale)| number.checked_mul(scale));
    bytes.filter(|&bytes| bytes < MAX_SIZE_BYTES).ok_or_else(|| {
        format!(
            "{text:?} is not a valid size below 1024T. Use a value such as 4096, 64K, 300M or 2G"
        )
    })
}

/// A time in a TOML file: a number of seconds, or a string that [`parse_nonzero_time`] accepts.
#[derive(Clone, Copy, Debug)]
pub struct PositiveDuration(pub Duration);

impl<'de> Deserialize<'de> for PositiveDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_nonzero_time(&value_text(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

/// A size in a TOML file: an integer, or a string that [`parse_size`] accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteSize(pub u64);

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_size(&value_text(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

/// Reads a TOML string, or any other TOML value as it is written.
fn value_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    })
}

/// Returns the element of `all` whose `name` is `given`, ignoring ASCII case.
pub fn parse_choice<T: Copy>(
    all: &[T],
    name: fn(T) -> &'static str,
    given: &str,
) -> Result<T, String> {
    let found = all.iter().copied().find(|&value| name(value).eq_ignore_ascii_case(given.trim()));
    found.ok_or_else(|| {
        let names: Vec<&str> = all.iter().map(|&value| name(value)).collect();
        format!("{given:?} is not one of {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_and_binary_sizes_are_distinguished() {
        assert_eq!(
            ["512", "512B", "64k", "3 MiB", "2G", "1MB", "1tb"]
                .map(|text| parse_size(text).unwrap()),
            [512, 512, 64 << 10, 3 << 20, 2 << 30, 1_000_000, 1_000_000_000_000]
        );
        assert!(
            ["", "1.5G", "-1", "1ib", "M", "1024T"].iter().all(|text| parse_size(text).is_err())
        );
    }

    #[test]
    fn a_bare_time_is_seconds_and_a_duration_cannot_be_zero() {
        assert_eq!(parse_nonzero_time("90"), parse_nonzero_time("1m 30s"));
        assert_eq!(parse_time("0"), Ok(Duration::ZERO));
        assert!(["0", "367days", "soon"].iter().all(|text| parse_nonzero_time(text).is_err()));
        assert!(parse_nonzero_time("366days").is_ok());
    }

    #[test]
    fn a_malformed_number_never_panics() {
        brownout_testkit::fuzz("12 KiB", |text| parse_size(text).is_ok());
        brownout_testkit::fuzz("1h 30min 5ms", |text| parse_time(text).is_ok());
    }
}
