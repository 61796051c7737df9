//! Finds the reports of bugs in a kernel's log. The host's log and a guest's console both use it.

use super::report::MOST_TRACE_LINES;
use super::{Report, patterns};

const MOST_REPORTS: usize = 64;
/// The message of a `WARN` comes between these words and the report's first line.
const CUT: &str = "[ cut here ]";
const END: &str = "---[ end ";
const MOST_PREFACE_LINES: usize = 8;
/// The kinds of report after which lockdep keeps running.
const SPARING_LOCKDEP: [&str; 5] = ["warning", "ubsan", "kmemleak", "lockup", "hung-task"];
/// Words with which a kernel says that a bug may go unreported.
const GAPS: [&str; 2] = [" printk messages dropped", "Kernel memory leak detector disabled"];
/// How the later lines of an oops start, of those that could also start a report.
const OOPS_SEQUELS: [&str; 3] = ["Oops: ", "invalid opcode: ", "Internal error: "];

/// A report whose end has not been read yet.
#[derive(Clone, Debug)]
struct OpenReport {
    kind: &'static str,
    headline: String,
    trace: Vec<String>,
}

/// Turns the lines of a kernel's log into [`Report`]s.
#[derive(Clone, Debug, Default)]
pub struct Classifier {
    /// The lines since the last "cut here", while there are few enough to be a report's preface.
    preface: Option<Vec<String>>,
    open: Option<OpenReport>,
    reports: Vec<Report>,
    /// The test case that is running. Each report is labelled with it.
    pub case: Option<String>,
    /// The first line to say that a bug may go unreported.
    pub gap: Option<String>,
    /// Whether the log has shown a panic.
    pub has_panicked: bool,
    /// Whether the log has shown a report that turns lockdep off.
    explains_lockdep: bool,
}

impl Classifier {
    /// Reads the next line, which has no timestamp.
    pub fn take(&mut self, line: &str) {
        self.has_panicked |= line.starts_with("Kernel panic - ");
        if GAPS.iter().any(|words| line.contains(words)) {
            self.gap.get_or_insert_with(|| line.to_owned());
        }
        if line.contains(CUT) {
            self.close();
            self.preface = Some(Vec::new());
            return;
        }
        let is_in_oops = (self.open.as_ref())
            .is_some_and(|open| open.kind == "oops" || open.headline.starts_with("kernel BUG at"));
        let is_sequel = is_in_oops
            && (OOPS_SEQUELS.iter().any(|start| line.starts_with(start))
                || line.contains("not syncing: Fatal exception"));
        if let Some(pattern) = patterns::find(line).filter(|_| !is_sequel) {
            self.close();
            let trace = self.preface.take().unwrap_or_default();
            self.open = Some(OpenReport { kind: pattern.kind, headline: line.to_owned(), trace });
        }
        if let Some(open) = self.open.as_mut().filter(|open| open.trace.len() < MOST_TRACE_LINES) {
            open.trace.push(line.to_owned());
        }
        if let Some(preface) = &mut self.preface {
            preface.push(line.to_owned());
            if preface.len() >= MOST_PREFACE_LINES || line.starts_with(END) {
                self.preface = None;
            }
        }
        // The panic that an oops causes comes after its end, and belongs to it.
        if line.starts_with(END) && !is_in_oops {
            self.close();
        }
    }

    /// Whether the last line belonged to a report whose end has not been read.
    pub(super) fn is_in_report(&self) -> bool {
        self.open.is_some()
    }

    /// Ends the report that is being read.
    pub fn close(&mut self) {
        if let Some(OpenReport { kind, headline, trace }) = self.open.take() {
            self.add(Report::new(kind, headline, trace, "unknown"));
        }
    }

    /// Adds `report`, unless one with the same signature is waiting to be taken.
    pub fn add(&mut self, mut report: Report) {
        report.case.clone_from(&self.case);
        self.explains_lockdep |= !SPARING_LOCKDEP.contains(&&*report.kind);
        let is_new = self.reports.iter().all(|known| known.signature() != report.signature());
        if is_new && self.reports.len() < MOST_REPORTS {
            self.reports.push(report);
        }
    }

    /// Records that lockdep has turned itself off. That is a report of its own, unless an earlier
    /// report is the cause.
    pub fn note_lockdep_stopped(&mut self) {
        self.close();
        if !self.explains_lockdep {
            let headline = "lockdep turned itself off, so locks went unchecked from then on";
            self.add(Report::new("lockdep", headline.to_owned(), Vec::new(), "debug_locks"));
        }
    }

    /// Takes the reports that have ended since the last call.
    pub fn reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }
}

#[cfg(test)]
mod tests;
