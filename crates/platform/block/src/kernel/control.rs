//! The negative control for the log classifier: a fake bug report for each pattern.

use super::patterns::{PATTERNS, ReportPattern};
use super::{BugKind, KernelReport};

/// Every planted line contains this text, which distinguishes it from real kernel output.
pub const PLANTED_MARK: &str = "brownout_control";

/// A fake kernel bug report that the classifier must recognise.
pub struct PlantedReport {
    kind: BugKind,
    /// The report's first line.
    pub headline: String,
}

impl PlantedReport {
    /// Returns one planted report for each pattern.
    pub fn all() -> Vec<Self> {
        let plant = |(index, pattern): (usize, &ReportPattern)| Self {
            kind: pattern.kind.clone(),
            headline: format!("{} {PLANTED_MARK}_{index}+0x0/0x1", pattern.example),
        };
        PATTERNS.iter().enumerate().map(plant).collect()
    }

    /// The lines to log. The first separates this report from the previous one.
    pub fn lines(&self) -> [String; 2] {
        [format!("[ cut here ] {PLANTED_MARK}"), self.headline.clone()]
    }

    /// Whether `reports` contains this planted report, classified as the right kind.
    pub fn is_among(&self, reports: &[KernelReport]) -> bool {
        reports.iter().any(|report| report.kind == self.kind && report.headline == self.headline)
    }
}
