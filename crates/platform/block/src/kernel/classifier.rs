//! Splits a kernel log into bug reports. It is used for the host's log and for a guest's console.

use super::report::MAX_TRACE_LINES;
use super::{BugKind, KernelReport, patterns};

const MAX_REPORTS: usize = 64;
/// The line that precedes a `WARN`. The warning's own message comes between it and the headline.
const CUT_HERE: &str = "[ cut here ]";
const END_TRACE: &str = "---[ end ";
const MAX_PREFACE_LINES: usize = 8;
/// The kinds of report after which lockdep keeps running.
const LOCKDEP_SURVIVES: [BugKind; 5] =
    [BugKind::Warning, BugKind::Ubsan, BugKind::Kmemleak, BugKind::Lockup, BugKind::HungTask];
/// Messages that mean that the kernel may have failed to report a bug.
const GAP_MESSAGES: [&str; 2] =
    [" printk messages dropped", "Kernel memory leak detector disabled"];
/// Prefixes that normally start a report, but inside an oops only continue that oops.
const OOPS_CONTINUATIONS: [&str; 3] = ["Oops: ", "invalid opcode: ", "Internal error: "];

/// Turns the lines of a kernel's log into [`KernelReport`]s.
#[derive(Clone, Debug, Default)]
pub struct LogClassifier {
    /// The lines since the last "cut here", which belong to the next report if that starts soon.
    preface: Option<Vec<String>>,
    /// The report whose last line has not been read yet.
    partial: Option<KernelReport>,
    reports: Vec<KernelReport>,
    /// The id of the test case that is running. Each new report is labelled with it.
    pub case: Option<String>,
    /// The first log line that says that the kernel may have failed to report a bug.
    pub gap: Option<String>,
    /// Whether the log has shown a panic.
    pub has_panicked: bool,
    /// Whether the log has shown a report that turns lockdep off.
    explains_lockdep: bool,
}

impl LogClassifier {
    /// Processes the next log line, whose timestamp must have been removed.
    pub fn push_line(&mut self, line: &str) {
        self.has_panicked |= line.starts_with("Kernel panic - ");
        if GAP_MESSAGES.iter().any(|words| line.contains(words)) {
            self.gap.get_or_insert_with(|| line.to_owned());
        }
        if line.contains(CUT_HERE) {
            self.end_report();
            self.preface = Some(Vec::new());
            return;
        }
        let is_in_oops = (self.partial.as_ref()).is_some_and(|partial| {
            partial.kind == BugKind::Oops || partial.headline.starts_with("kernel BUG at")
        });
        let continues_oops = is_in_oops
            && (OOPS_CONTINUATIONS.iter().any(|start| line.starts_with(start))
                || line.contains("not syncing: Fatal exception"));
        if !continues_oops && let Some(pattern) = patterns::find(line) {
            self.end_report();
            let trace = self.preface.take().unwrap_or_default();
            self.partial = Some(KernelReport::new(pattern.kind.clone(), line, trace, "unknown"));
        }
        if let Some(partial) = &mut self.partial
            && partial.trace.len() < MAX_TRACE_LINES
        {
            partial.trace.push(line.to_owned());
        }
        if let Some(preface) = &mut self.preface {
            preface.push(line.to_owned());
            if preface.len() >= MAX_PREFACE_LINES || line.starts_with(END_TRACE) {
                self.preface = None;
            }
        }
        // An oops stays open past its "end trace" line, so that it includes the panic that follows.
        if line.starts_with(END_TRACE) && !is_in_oops {
            self.end_report();
        }
    }

    /// Whether the last line belonged to a report whose end has not been read.
    pub(super) fn is_in_report(&self) -> bool {
        self.partial.is_some()
    }

    /// Finishes the report that is being read, if any.
    pub fn end_report(&mut self) {
        if let Some(KernelReport { kind, headline, trace, .. }) = self.partial.take() {
            // The location is found again, now that the trace is complete.
            self.add(KernelReport::new(kind, &headline, trace, "unknown"));
        }
    }

    /// Queues `report`, unless a report with the same signature is already queued.
    pub fn add(&mut self, mut report: KernelReport) {
        report.case.clone_from(&self.case);
        self.explains_lockdep |= !LOCKDEP_SURVIVES.contains(&report.kind);
        let is_new = self.reports.iter().all(|known| known.signature() != report.signature());
        if is_new && self.reports.len() < MAX_REPORTS {
            self.reports.push(report);
        }
    }

    /// Records that lockdep has turned itself off. This becomes a report of its own, unless an
    /// earlier report explains it.
    pub fn note_lockdep_stopped(&mut self) {
        self.end_report();
        if !self.explains_lockdep {
            let headline = "lockdep turned itself off, so locking was not checked after that";
            self.add(KernelReport::new(BugKind::Lockdep, headline, Vec::new(), "debug_locks"));
        }
    }

    /// Removes and returns the reports that have been completed since the last call.
    pub fn take_reports(&mut self) -> Vec<KernelReport> {
        std::mem::take(&mut self.reports)
    }
}

#[cfg(test)]
mod tests;
