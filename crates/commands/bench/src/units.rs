//! Derives a metric's unit from its name, and parses and formats values in that unit.

use brownout_report::{parse_size, parse_time};

const TIMES: [(&str, f64); 4] = [("ns", 1.0), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)];
const BINARY: [(&str, u64); 4] =
    [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("TiB", 1 << 40)];
const DECIMAL: [(&str, u64); 4] =
    [("kB", 1000), ("MB", 1_000_000), ("GB", 1_000_000_000), ("TB", 1_000_000_000_000)];

/// The unit of a metric, which the suffix of its name gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MetricUnit {
    Time,
    Bytes,
    Count,
    ByteRate,
    Rate,
}

impl MetricUnit {
    pub(crate) fn of(metric: &str) -> Option<Self> {
        let suffixes = [
            ("_ns", Self::Time),
            ("_bytes", Self::Bytes),
            ("_count", Self::Count),
            ("_bytes_per_second", Self::ByteRate),
            ("_per_second", Self::Rate),
        ];
        suffixes.into_iter().find(|(suffix, _)| metric.ends_with(suffix)).map(|(_, unit)| unit)
    }

    /// Whether this is a rate. Higher is better for a rate, and lower is better for every other
    /// unit.
    pub(crate) fn is_rate(self) -> bool {
        matches!(self, Self::ByteRate | Self::Rate)
    }

    /// Parses a quantity such as "3ms", "64MiB" or "200MB/s" into nanoseconds, bytes or bytes per
    /// second.
    pub(crate) fn parse(self, text: &str) -> Result<f64, String> {
        match self {
            Self::Time if text.trim().parse::<u64>().is_ok_and(|number| number > 0) => Err(
                format!("{text:?} could be seconds or nanoseconds. Give its unit, as in \"3ms\""),
            ),
            Self::Time => parse_time(text).map(|time| time.as_nanos() as f64),
            Self::Bytes => parse_size(text).map(|bytes| bytes as f64),
            Self::ByteRate => Self::Bytes.parse(text.trim_end_matches("/s")),
            Self::Count | Self::Rate => Err(format!(
                "{text:?} is a string, but this metric needs a number. Remove the quotes"
            )),
        }
    }

    pub(crate) fn format(self, value: f64) -> String {
        let scaled = |base_unit: &str, units: &[(&str, f64)]| {
            let (name, scale) = units
                .iter()
                .rfind(|(_, scale)| value.abs() >= *scale)
                .copied()
                .unwrap_or((base_unit, 1.0));
            format!("{} {name}", format_number(value / scale))
        };
        match self {
            Self::Time => scaled("ns", &TIMES),
            Self::Bytes => scaled("B", &BINARY.map(|(name, scale)| (name, scale as f64))),
            Self::ByteRate => Self::Bytes.format(value) + "/s",
            Self::Count => format_number(value),
            Self::Rate => format_number(value) + "/s",
        }
    }

    /// Formats `value` in the unit called `name`, such as "ms". Returns `None` if that unit does
    /// not suit the metric.
    pub(crate) fn format_in(self, value: f64, name: &str) -> Option<String> {
        let bytes = |name: &str| {
            BINARY.iter().chain(&DECIMAL).find(|unit| unit.0 == name).map(|unit| unit.1 as f64)
        };
        let scale = match self {
            Self::Time => TIMES.iter().find(|unit| unit.0 == name)?.1,
            Self::Bytes => bytes(name)?,
            Self::ByteRate => bytes(name.strip_suffix("/s")?)?,
            Self::Count | Self::Rate => return None,
        };
        Some(format!("{} {name}", format_number(value / scale)))
    }
}

/// Formats `value` with three significant digits, or as an integer with commas if it is larger.
pub(crate) fn format_number(value: f64) -> String {
    if value.abs() < 999.5 && value.fract() != 0.0 {
        let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) as usize;
        return format!("{value:.decimals$}");
    }
    let mut text = format!("{value:.0}");
    let sign = usize::from(text.starts_with('-'));
    (sign + 1..text.len().saturating_sub(2)).rev().step_by(3).for_each(|at| text.insert(at, ','));
    text
}

pub(crate) fn format_ratio(value: f64) -> String {
    if value.is_infinite() {
        return "∞".to_owned();
    }
    if (0.1..10.0).contains(&value) { format!("{value:.2}") } else { format_number(value) }
}

/// Formats `bytes` exactly, in the largest unit that divides it.
pub(crate) fn exact_size(bytes: u64) -> String {
    let whole = BINARY
        .iter()
        .chain(&DECIMAL)
        .filter(|(_, scale)| bytes > 0 && bytes.is_multiple_of(*scale));
    let (name, scale) = whole.max_by_key(|(_, scale)| *scale).unwrap_or(&("B", 1));
    format!("{}{name}", bytes / scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_and_binary_units_stay_apart() {
        let sizes = ["1MB", "1 MiB", "1m", "512B"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [1_000_000, 1 << 20, 1 << 20, 512]);
        assert_eq!(sizes.map(exact_size), ["1MB", "1MiB", "1MiB", "512B"]);
        assert_eq!(MetricUnit::ByteRate.format(2e9), "1.86 GiB/s");
        assert_eq!(MetricUnit::ByteRate.format_in(2e9, "MB/s").unwrap(), "2,000 MB/s");
        assert_eq!(MetricUnit::Time.format_in(1.0, "MB"), None);
    }

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 0.012345, 12.345, 999.7, -123_456.7, 1_234_567.0].map(format_number);
        assert_eq!(shown, ["0", "0.0123", "12.3", "1,000", "-123,457", "1,234,567"]);
    }
}
