//! Builds a [`Report`] from what the explorer reports.

use std::cell::RefCell;

use brownout_base::{escape_and_indent, format_detail};
use brownout_explore::{Remark, Reporter, Reproducer, Status};

use super::report::CrashedFiles;
use super::{Finding, IllegalNamespace, Report, Verdict};
use crate::Model;
use crate::sim::{SimConfig, os_string};

const WINDOWS_FIX: &str = "there is no directory sync on Windows. Sync a file once it has its \
                           final name, and let the recovery expect removed files to reappear";

/// Collects the explorer's checks, notes and findings into a [`Report`].
pub(super) struct ReportBuilder {
    report: RefCell<Report>,
    settings: SimConfig,
    replay: String,
    /// Whether the user chose the kinds of fault. Only then is a kind that never applied reported.
    has_explicit_faults: bool,
}

impl ReportBuilder {
    pub(super) fn new(settings: SimConfig, replay: &str, has_explicit_faults: bool) -> Self {
        let report = Report {
            verdict: Verdict::Pass,
            seed: settings.seed,
            text: format!("brownout-sim, seed {}\n", settings.seed),
            findings: Vec::new(),
            counts: Vec::new(),
        };
        Self {
            report: RefCell::new(report),
            settings,
            replay: replay.to_owned(),
            has_explicit_faults,
        }
    }

    /// Adds `check` to the report, and returns its text.
    fn add(&self, check: &Remark, is_finding: bool) -> String {
        let (label, verdict) = match check.status {
            Status::Pass => ("PASS", Verdict::Pass),
            Status::Skipped => ("SKIPPED", Verdict::Pass),
            Status::Warn(_) => ("WARN", Verdict::Warn),
            Status::CouldNotRun => ("COULD-NOT-RUN", Verdict::CouldNotRun),
            Status::Fail => ("FAIL", Verdict::Fail),
        };
        let id = format!("crash/{}", check.id);
        let notes =
            check.notes.iter().map(|(label, text)| match (self.settings.model, label.as_str()) {
                (Model::Windows, "possible on") => ("possible on", "windows"),
                (Model::Windows, "fix") if text.starts_with("fsync the directory") => {
                    ("fix", WINDOWS_FIX)
                }
                (_, label) => (label, text.as_str()),
            });
        let more = [("id", id.as_str()), ("reproduce", self.replay.as_str())]
            .into_iter()
            .filter(|_| is_finding);
        let body = format_detail(&check.excerpt, &notes.chain(more).collect::<Vec<(&str, &str)>>());
        let text =
            format!("{label}  {}\n{body}", escape_and_indent(&check.message, label.len() + 2));
        let mut report = self.report.borrow_mut();
        report.text += &if body.is_empty() { text.clone() } else { format!("\n{text}\n") };
        report.verdict = std::cmp::max_by_key(report.verdict, verdict, |verdict| *verdict as u8);
        text
    }

    pub(super) fn add_finding(&self, check: Remark, reproducer: &Reproducer) {
        let text = self.add(&check, true);
        let (crash, input) = match reproducer {
            Reproducer::Crash(state) | Reproducer::RecoveryFault(state, _) => {
                (Some(&state.crash), Some(state.input.clone()))
            }
            Reproducer::CachesRemoved(state) => {
                (Some(&state.crash), Some(state.without_caches().0))
            }
            Reproducer::WorkloadHang(_) => (None, None),
        };
        let operation = crash
            .and_then(|crash| crash.lost.first().map(|loss| loss.op).or(crash.point.last_op()));
        let illegal = check.rejection.and_then(|rejection| {
            // A check's own `IllegalNamespace` arrives as formatted text, so take the explanation
            // from that.
            let parts = rejection
                .reason
                .split_once("illegal namespace at ")
                .and_then(|(_, rest)| rest.split_once(": "));
            Some(IllegalNamespace::new(
                os_string(rejection.path?.as_bytes()),
                parts.map_or(&*rejection.reason, |(_, why)| why),
            ))
        });
        self.report.borrow_mut().findings.push(Finding {
            id: format!("crash/{}", check.id),
            is_warning: matches!(check.status, Status::Warn(_)),
            text,
            operation: operation.map(|op| u64::from(op.0) + 1),
            illegal,
            settings: self.settings,
            crashed: input.map(|input| CrashedFiles { tree: input.tree, acks: input.acks }),
        });
    }

    /// Completes the report. `error` is what ended the test early, if anything did.
    pub(super) fn finish(self, error: Option<String>, deny_warnings: bool) -> Report {
        error.inspect(|error| self.check(Remark::new("run", Status::CouldNotRun, error)));
        let mut report = self.report.into_inner();
        if deny_warnings && report.verdict == Verdict::Warn {
            report.verdict = Verdict::Fail;
        }
        let label = match report.verdict {
            Verdict::Pass => "PASS",
            Verdict::Warn => "WARN",
            Verdict::CouldNotRun => "COULD-NOT-RUN",
            Verdict::Fail => "FAIL",
        };
        report.text += &format!("brownout: RESULT {label}\n");
        report
    }
}

impl Reporter for ReportBuilder {
    fn check(&self, check: Remark) {
        if self.has_explicit_faults || check.id != "inject/kinds" || check.status != Status::Skipped
        {
            self.add(&check, false);
        }
    }

    fn note(&self, label: &str, text: String) {
        let text = if self.settings.model == Model::Windows {
            text.replace("under btrfs", "under windows")
        } else {
            text
        };
        self.report.borrow_mut().text +=
            &format!("      {label}: {}\n", escape_and_indent(&text, label.len() + 8));
    }

    fn count(&self, name: &str, value: u64) {
        self.report.borrow_mut().counts.push((name.to_owned(), value));
    }

    fn has_failed(&self) -> bool {
        self.report.borrow().verdict == Verdict::Fail
    }

    fn has_expectations(&self) -> bool {
        false
    }
}
