//! Derives a metric's unit from its name, and formats values in that unit.

use crate::MetricUnit;

const TIMES: [(&str, u64); 4] = [("ns", 1), ("µs", 1000), ("ms", 1_000_000), ("s", 1_000_000_000)];
const BINARY: [(&str, u64); 4] =
    [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("TiB", 1 << 40)];
const DECIMAL: [(&str, u64); 4] =
    [("kB", 1000), ("MB", 1_000_000), ("GB", 1_000_000_000), ("TB", 1_000_000_000_000)];

impl MetricUnit {
    /// The unit that the suffix of a metric's name gives, such as `_ns`.
    pub fn of_metric(metric: &str) -> Option<Self> {
        let suffixes = [
            ("_ns", Self::Nanoseconds),
            ("_bytes", Self::Bytes),
            ("_count", Self::Count),
            ("_bytes_per_second", Self::BytesPerSecond),
            ("_per_second", Self::PerSecond),
        ];
        suffixes.into_iter().find(|(suffix, _)| metric.ends_with(suffix)).map(|(_, unit)| unit)
    }

    /// Whether this is a rate. Higher is better for a rate, and lower is better for every other
    /// unit.
    pub fn is_rate(self) -> bool {
        matches!(self, Self::BytesPerSecond | Self::PerSecond)
    }

    /// Formats `value` with three significant digits, in a unit that suits its size.
    pub fn format(self, value: f64) -> String {
        let scaled = |base_unit, units| {
            let (number, name) = in_largest_unit(value, base_unit, units);
            format!("{} {name}", format_number(number))
        };
        match self {
            Self::Nanoseconds => scaled("ns", &TIMES),
            Self::Bytes => scaled("B", &BINARY),
            Self::BytesPerSecond => Self::Bytes.format(value) + "/s",
            Self::Count => format_number(value),
            Self::PerSecond => format_number(value) + "/s",
        }
    }

    /// Formats `value` in the unit called `name`, such as "ms". Returns `None` if that unit does
    /// not suit the metric.
    pub fn format_in(self, value: f64, name: &str) -> Option<String> {
        let bytes = |name: &str| {
            BINARY.iter().chain(&DECIMAL).find(|unit| unit.0 == name).map(|unit| unit.1)
        };
        let scale = match self {
            Self::Nanoseconds => TIMES.iter().find(|unit| unit.0 == name)?.1,
            Self::Bytes => bytes(name)?,
            Self::BytesPerSecond => bytes(name.strip_suffix("/s")?)?,
            Self::Count | Self::PerSecond => return None,
        };
        Some(format!("{} {name}", format_number(value / scale as f64)))
    }
}

/// Expresses `value` in the last of `units` that it reaches, or else in `base_unit`.
fn in_largest_unit<'a>(value: f64, base_unit: &'a str, units: &[(&'a str, u64)]) -> (f64, &'a str) {
    match units.iter().rfind(|(_, scale)| value.abs() >= *scale as f64) {
        Some(&(name, scale)) => (value / scale as f64, name),
        None => (value, base_unit),
    }
}

/// Formats the size of a device or a transfer with at most one decimal, such as `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    let units = [&BINARY[..], &[("PiB", 1 << 50), ("EiB", 1 << 60)]].concat();
    let (number, name) = in_largest_unit(bytes as f64, "bytes", &units);
    format!("{} {name}", format!("{number:.1}").trim_end_matches(".0"))
}

/// Formats `value` with three significant digits, or as an integer with commas if it is larger.
pub fn format_number(value: f64) -> String {
    if value.abs() < 999.5 && value.fract() != 0.0 {
        let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) as usize;
        return format!("{value:.decimals$}");
    }
    let mut text = format!("{value:.0}");
    let sign = usize::from(text.starts_with('-'));
    for at in (sign + 1..text.len().saturating_sub(2)).rev().step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// Formats a ratio, with two decimals if it is near 1.
pub fn format_ratio(value: f64) -> String {
    if value.is_infinite() {
        return "∞".to_owned();
    }
    if (0.1..10.0).contains(&value) { format!("{value:.2}") } else { format_number(value) }
}

/// Formats `bytes` exactly, in the largest unit that divides it.
pub fn exact_size(bytes: u64) -> String {
    let divides = |(_, scale): &&(&str, u64)| bytes > 0 && bytes.is_multiple_of(*scale);
    let whole = BINARY.iter().chain(&DECIMAL).filter(divides);
    let (name, scale) = whole.max_by_key(|(_, scale)| *scale).unwrap_or(&("B", 1));
    format!("{}{name}", bytes / scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_and_binary_units_stay_apart() {
        let sizes = [1_000_000, 1 << 20, 512];
        assert_eq!(sizes.map(exact_size), ["1MB", "1MiB", "512B"]);
        assert_eq!([0, 1536, 1 << 50].map(format_size), ["0 bytes", "1.5 KiB", "1 PiB"]);
        assert_eq!(MetricUnit::BytesPerSecond.format(2e9), "1.86 GiB/s");
        assert_eq!(MetricUnit::BytesPerSecond.format_in(2e9, "MB/s").unwrap(), "2,000 MB/s");
        assert_eq!(MetricUnit::Nanoseconds.format_in(1.0, "MB"), None);
    }

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 0.012345, 12.345, 999.7, -123_456.7, 1_234_567.0].map(format_number);
        assert_eq!(shown, ["0", "0.0123", "12.3", "1,000", "-123,457", "1,234,567"]);
    }
}
