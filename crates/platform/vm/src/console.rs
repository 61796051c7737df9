//! Parses a guest's serial console: keeps the log, and finds marks and kernel bug reports in it.
//!
//! A *mark* is a numbered line that the guest writes to its kernel log on request. When the mark
//! appears on the console, the host knows that it has read everything logged earlier.

pub(crate) mod symbolize;

use std::collections::VecDeque;
use std::ops::Range;

use brownout_block::kernel::{CASE_LOG_PREFIX, LogClassifier, MAX_TRACE_LINES, PLANTED_MARK};

use crate::protocol::{LOCKDEP_STOPPED, MARK_PREFIX};

const MAX_LOG_LINES: usize = 10_000;
const MAX_QUOTED_LINES: usize = 8;

/// The output that has been read so far from a guest's serial console.
#[derive(Debug, Default)]
pub(crate) struct GuestConsole {
    pub(crate) log: VecDeque<String>,
    pub(crate) classifier: LogClassifier,
    /// The number of lines since the last mark, and the number between the last two marks.
    lines_since_marks: (usize, usize),
    /// Whether lockdep was running when the test began, so that it must keep running.
    requires_lockdep: bool,
    /// Whether the test has begun, so that the kernel's bug reports count.
    pub(crate) is_watched: bool,
}

/// Removes the timestamp and caller id that the kernel may put at the start of `line`.
fn strip_timestamp(line: &str) -> &str {
    let mut rest = line;
    while let Some((stamp, after)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']'))
        && stamp.chars().all(|letter| " .0123456789TC".contains(letter))
    {
        rest = after;
    }
    if rest.len() == line.len() { line } else { rest.strip_prefix(' ').unwrap_or(rest) }
}

impl GuestConsole {
    /// Processes the next console line. If the line is a mark, returns the mark's number.
    pub(crate) fn push_line(&mut self, line: &str) -> Option<u64> {
        let line = line.trim_end();
        let text = strip_timestamp(line);
        if let Some(mark) = text.strip_prefix(MARK_PREFIX) {
            self.classifier.end_report();
            self.lines_since_marks = (0, self.lines_since_marks.0);
            let number = mark.strip_suffix(LOCKDEP_STOPPED);
            if number.is_some() && self.requires_lockdep {
                self.classifier.note_lockdep_stopped();
            }
            return number.unwrap_or(mark).parse().ok();
        }
        if let Some(id) = text.strip_prefix(CASE_LOG_PREFIX.trim_end()) {
            self.classifier.end_report();
            self.classifier.case = Some(id.trim().to_owned()).filter(|id| !id.is_empty());
        }
        self.classifier.push_line(text);
        // Keep planted lines out of the log, where they would look like real reports.
        if text.contains(PLANTED_MARK) {
            return None;
        }
        self.lines_since_marks.0 += 1;
        if self.log.len() == MAX_LOG_LINES {
            self.log.pop_front();
        }
        self.log.push_back(line.to_owned());
        None
    }

    /// Discards the reports from the boot and the planted reports, which are not part of the test.
    pub(crate) fn begin_test(&mut self, is_lockdep_running: bool) {
        self.classifier = LogClassifier::default();
        self.requires_lockdep = is_lockdep_running;
        self.is_watched = true;
    }

    /// Returns the log's lines in `range`, without their timestamps.
    fn lines(&self, range: Range<usize>) -> Vec<String> {
        self.log.range(range).map(|line| strip_timestamp(line).to_owned()).collect()
    }

    /// Returns the lines after the last line that contains `text`.
    pub(crate) fn lines_after(&self, text: &str) -> Vec<String> {
        let Some(at) = self.log.iter().rposition(|line| line.contains(text)) else {
            return Vec::new();
        };
        self.lines(at + 1..self.log.len().min(at + 1 + MAX_TRACE_LINES))
    }

    /// Returns up to eight of the last lines between the last two marks.
    pub(crate) fn lines_between_marks(&self) -> Vec<String> {
        let end = self.log.len().saturating_sub(self.lines_since_marks.0);
        self.lines(end.saturating_sub(self.lines_since_marks.1.min(MAX_QUOTED_LINES))..end)
    }

    /// Returns the last eight lines of the console, or the eight that end at the first panic.
    pub(crate) fn tail(&self) -> String {
        let panic = self.log.iter().position(|line| line.contains("Kernel panic"));
        let end = panic.map_or(self.log.len(), |at| at + 1);
        let text = self.lines(end.saturating_sub(MAX_QUOTED_LINES)..end).join("\n");
        if text.is_empty() { "none".to_owned() } else { text }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_with_a_caller_id_is_found_after_a_flood_of_lines() {
        let mut console = GuestConsole::default();
        (0..2 * MAX_LOG_LINES).for_each(|_| assert_eq!(console.push_line("noise"), None));
        console.push_line("[    1.000000][  T123] UBSAN: array-index-out-of-bounds in a.c:1:2\r");
        assert_eq!(console.push_line("[    1.100000][    T1] brownout: mark 7"), Some(7));
        assert_eq!(
            (console.classifier.take_reports().len(), console.log.len()),
            (1, MAX_LOG_LINES)
        );
        assert_eq!(console.classifier.gap, None);
        console.push_line("** 12 printk messages dropped **");
        assert!(console.classifier.gap.is_some());
    }

    #[test]
    fn a_mark_reports_once_that_lockdep_has_stopped_if_it_was_running() {
        for (was_running, reports) in [(true, [1, 0]), (false, [0, 0])] {
            let mut console = GuestConsole::default();
            console.begin_test(was_running);
            let counts = [1, 2].map(|mark| {
                assert_eq!(
                    console.push_line(&format!("{MARK_PREFIX}{mark}{LOCKDEP_STOPPED}")),
                    Some(mark)
                );
                console.classifier.take_reports().len()
            });
            assert_eq!(counts, reports);
        }
    }

    #[test]
    fn parsing_a_damaged_console_never_panics() {
        let log =
            "[ 1.0][ T1] brownout: case a\n[ 1.1] BUG: b\n f+0x1/0x2\n[ 1.2] brownout: mark 1\n";
        brownout_testkit::fuzz(log, |text| {
            let mut console = GuestConsole::default();
            for line in text.lines() {
                console.push_line(line);
            }
            !console.classifier.take_reports().is_empty()
        });
    }
}
