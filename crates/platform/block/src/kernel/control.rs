//! The negative control of the classifier: a planted report for each pattern.

use super::Report;
use super::patterns::PATTERNS;

/// Every planted line contains this text, so that it can be told from the kernel's own.
pub const PLANTED_MARK: &str = "brownout_control";

/// A made-up report that the classifier must recognise.
pub struct PlantedReport {
    kind: &'static str,
    /// Its first line.
    pub headline: String,
}

impl PlantedReport {
    /// One report for each pattern.
    pub fn all() -> Vec<Self> {
        let numbered = PATTERNS.iter().enumerate();
        numbered
            .map(|(index, pattern)| Self {
                kind: pattern.kind,
                headline: format!("{} {PLANTED_MARK}_{index}+0x0/0x1", pattern.example),
            })
            .collect()
    }

    /// The lines to log. The first separates this report from the previous one.
    pub fn lines(&self) -> [String; 2] {
        [format!("[ cut here ] {PLANTED_MARK}"), self.headline.clone()]
    }

    /// Whether `reports` has this one, with the right kind.
    pub fn is_among(&self, reports: &[Report]) -> bool {
        reports.iter().any(|report| report.kind == self.kind && report.headline == self.headline)
    }
}
