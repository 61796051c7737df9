//! A guest's serial console: its log, the marks in it, and the kernel's reports of bugs.

pub(crate) mod lines;

use std::collections::VecDeque;

use brownout_block::kernel::{Classifier, MOST_TRACE_LINES, PLANTED_MARK};
use brownout_report::CASE_MARK;

use crate::protocol::{LOCKDEP_STOPPED, MARK};

const MOST_LOG_LINES: usize = 10_000;
const MOST_QUOTED_LINES: usize = 8;

/// A console, as far as it has been read.
#[derive(Debug, Default)]
pub(crate) struct Console {
    pub(crate) log: VecDeque<String>,
    pub(crate) classifier: Classifier,
    /// How many lines have come since the last mark, and how many between that and the one before.
    spells: (usize, usize),
    /// Whether lockdep was running when the test began, so that it must keep running.
    requires_lockdep: bool,
}

/// `line` without the time and the caller that the kernel may put before it.
fn bare(line: &str) -> &str {
    let is_stamp = |stamp: &str| stamp.chars().all(|letter| " .0123456789TC".contains(letter));
    let mut rest = line;
    while let Some((_, after)) = rest
        .strip_prefix('[')
        .and_then(|rest| rest.split_once(']'))
        .filter(|(stamp, _)| is_stamp(stamp))
    {
        rest = after;
    }
    if rest.len() == line.len() { line } else { rest.strip_prefix(' ').unwrap_or(rest) }
}

impl Console {
    /// Takes the next line. Returns its number if it is a mark.
    pub(crate) fn take(&mut self, line: &str) -> Option<u64> {
        let line = line.trim_end();
        let text = bare(line);
        if let Some(mark) = text.strip_prefix(MARK) {
            self.classifier.close();
            self.spells = (0, self.spells.0);
            let number = mark.strip_suffix(LOCKDEP_STOPPED);
            if number.is_some() && self.requires_lockdep {
                self.classifier.note_lockdep_stopped();
            }
            return number.unwrap_or(mark).parse().ok();
        }
        if let Some(id) = text.strip_prefix(CASE_MARK.trim_end()) {
            self.classifier.close();
            self.classifier.case = Some(id.trim().to_owned()).filter(|id| !id.is_empty());
        }
        self.classifier.take(text);
        // A planted line in the evidence would look like a real report.
        if text.contains(PLANTED_MARK) {
            return None;
        }
        self.spells.0 += 1;
        if self.log.len() == MOST_LOG_LINES {
            self.log.pop_front();
        }
        self.log.push_back(line.to_owned());
        None
    }

    /// Forgets what the boot and the planted reports have shown, as they are no part of the test.
    pub(crate) fn begin_test(&mut self, is_lockdep_running: bool) {
        self.classifier = Classifier::default();
        self.requires_lockdep = is_lockdep_running;
    }

    /// The lines after the last that holds `words`.
    pub(crate) fn after(&self, words: &str) -> Vec<String> {
        let from = self
            .log
            .iter()
            .rposition(|line| line.contains(words))
            .map_or(self.log.len(), |at| at + 1);
        self.log.range(from..).take(MOST_TRACE_LINES).map(|line| bare(line).to_owned()).collect()
    }

    /// The last few of the lines between its last two marks.
    pub(crate) fn last_spell(&self) -> Vec<String> {
        let end = self.log.len().saturating_sub(self.spells.0);
        let lines = self.log.range(end.saturating_sub(self.spells.1.min(MOST_QUOTED_LINES))..end);
        lines.map(|line| bare(line).to_owned()).collect()
    }

    /// Its last lines, or those that lead up to a panic.
    pub(crate) fn last_words(&self) -> String {
        let panic = self.log.iter().position(|line| line.contains("Kernel panic"));
        let end = panic.map_or(self.log.len(), |at| at + 1);
        let lines = self.log.range(end.saturating_sub(8)..end).map(|line| bare(line));
        Some(lines.collect::<Vec<&str>>().join("\n"))
            .filter(|text| !text.is_empty())
            .unwrap_or("none".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_heard_after_a_flood_and_with_a_callers_id() {
        let mut console = Console::default();
        (0..2 * MOST_LOG_LINES).for_each(|_| assert_eq!(console.take("noise"), None));
        console.take("[    1.000000][  T123] UBSAN: array-index-out-of-bounds in a.c:1:2\r");
        assert_eq!(console.take("[    1.100000][    T1] brownout: mark 7"), Some(7));
        assert_eq!((console.classifier.reports().len(), console.log.len()), (1, MOST_LOG_LINES));
        assert_eq!(console.classifier.gap, None);
        console.take("** 12 printk messages dropped **");
        assert!(console.classifier.gap.is_some());
    }

    #[test]
    fn a_mark_reports_once_that_lockdep_has_stopped_if_it_was_running() {
        for (was_running, reports) in [(true, [1, 0]), (false, [0, 0])] {
            let mut console = Console::default();
            console.begin_test(was_running);
            let counts = [1, 2].map(|mark| {
                assert_eq!(console.take(&format!("{MARK}{mark}{LOCKDEP_STOPPED}")), Some(mark));
                console.classifier.reports().len()
            });
            assert_eq!(counts, reports);
        }
    }

    #[test]
    fn no_damaged_console_panics() {
        let log =
            "[ 1.0][ T1] brownout: case a\n[ 1.1] BUG: b\n f+0x1/0x2\n[ 1.2] brownout: mark 1\n";
        brownout_testkit::fuzz(log, |text| {
            let mut console = Console::default();
            for line in text.lines() {
                console.take(line);
            }
            !console.classifier.reports().is_empty()
        });
    }
}
