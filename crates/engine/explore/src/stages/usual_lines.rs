//! Finds the lines that a workload prints only when a fault is injected.
//!
//! All of the workload's stdout counts as acknowledgements. If a program prints an error there,
//! such as `write failed`, a check that counts lines believes that something was promised.

use std::collections::HashSet;

use brownout_base::printable;
use bytes::Bytes;

use crate::acks::{line_pattern, lines};

/// The patterns of the lines that the workload prints with no fault. `None` if they vary between
/// runs.
pub(super) struct UsualLines(Option<HashSet<Vec<u8>>>);

impl UsualLines {
    /// Learns from the output of `runs` with no fault. If the runs differ, no line counts as
    /// unusual.
    pub(super) fn new<'a>(runs: impl IntoIterator<Item = &'a Bytes>) -> Self {
        let mut patterns = runs.into_iter().map(|acks| lines(acks).map(line_pattern).collect());
        let first: HashSet<Vec<u8>> = patterns.next().unwrap_or_default();
        Self(patterns.all(|other| other == first).then_some(first))
    }

    /// Whether the runs printed different words.
    pub(super) fn vary(&self) -> bool {
        self.0.is_none()
    }

    fn is_unusual(&self, line: &[u8]) -> bool {
        // A crash can cut a usual line short, so an unfinished line need only match a prefix.
        let (pattern, is_complete) = (line_pattern(line), line.ends_with(b"\n"));
        self.0.as_ref().is_some_and(|usual| match is_complete {
            true => !usual.contains(&pattern),
            false => !usual.iter().any(|known| known.starts_with(&pattern)),
        })
    }

    /// The lines of `acks` that no run without a fault printed, each in quotes.
    pub(super) fn unusual(&self, acks: &[u8]) -> Vec<String> {
        let unusual = lines(acks).filter(|line| self.is_unusual(line));
        unusual.map(|line| format!("\"{}\"", printable(line.trim_ascii()))).collect()
    }

    /// `acks` without the lines that are printed only under a fault.
    pub(super) fn without_unusual(&self, acks: &[u8]) -> Bytes {
        lines(acks).filter(|line| !self.is_unusual(line)).flatten().copied().collect()
    }
}
