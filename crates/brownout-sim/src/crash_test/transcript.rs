//! Hears an examination, and makes the report of it.

use std::cell::RefCell;

use brownout_base::{indented, layout};
use brownout_explore::{Listener, Remark, Status, Witness};

use super::report::Wreck;
use super::{Finding, IllegalNamespace, Report, Verdict};
use crate::Model;
use crate::sim::{Settings, os_string};

const WINDOWS_FIX: &str = "there is no directory sync on Windows. Sync a file once it has its name, and let recovery expect what was removed to come back";

pub(super) struct Transcript {
    report: RefCell<Report>,
    settings: Settings,
    replay: String,
    /// Whether a kind of fault that strikes nothing is worth a line.
    chose_faults: bool,
}

impl Transcript {
    pub(super) fn new(settings: Settings, replay: &str, chose_faults: bool) -> Self {
        let report = Report {
            verdict: Verdict::Pass,
            seed: settings.seed,
            text: format!("brownout-sim, seed {}\n", settings.seed),
            findings: Vec::new(),
            counts: Vec::new(),
        };
        Self { report: RefCell::new(report), settings, replay: replay.to_owned(), chose_faults }
    }

    /// Adds `remark` to the report, and returns its text.
    fn add(&self, remark: &Remark, is_finding: bool) -> String {
        let (label, verdict) = match remark.status {
            Status::Pass => ("PASS", Verdict::Pass),
            Status::Skipped => ("SKIPPED", Verdict::Pass),
            Status::Warn(_) => ("WARN", Verdict::Warn),
            Status::CouldNotRun => ("COULD-NOT-RUN", Verdict::CouldNotRun),
            Status::Fail => ("FAIL", Verdict::Fail),
        };
        let id = format!("crash/{}", remark.id);
        let notes =
            remark.notes.iter().map(|(label, text)| match (self.settings.model, label.as_str()) {
                (Model::Windows, "possible on") => ("possible on", "windows"),
                (Model::Windows, "fix") if text.starts_with("fsync the directory") => {
                    ("fix", WINDOWS_FIX)
                }
                (_, label) => (label, text.as_str()),
            });
        let more = [("id", id.as_str()), ("reproduce", self.replay.as_str())]
            .into_iter()
            .filter(|_| is_finding);
        let body = layout(&remark.excerpt, &notes.chain(more).collect::<Vec<(&str, &str)>>());
        let text = format!("{label}  {}\n{body}", indented(&remark.message, label.len() + 2));
        let mut report = self.report.borrow_mut();
        report.text += &if body.is_empty() { text.clone() } else { format!("\n{text}\n") };
        report.verdict = std::cmp::max_by_key(report.verdict, verdict, |verdict| *verdict as u8);
        text
    }

    pub(super) fn add_finding(&self, remark: Remark, witness: &Witness) {
        let text = self.add(&remark, true);
        let (crash, exhibit) = match witness {
            Witness::Crash(wreck) | Witness::Recovery(wreck, _) => {
                (Some(&wreck.crash), Some(wreck.exhibit.clone()))
            }
            Witness::Bereft(wreck) => (Some(&wreck.crash), Some(wreck.without_caches().0)),
            Witness::Hang(_) => (None, None),
        };
        let operation = crash
            .and_then(|crash| crash.lost.first().map(|loss| loss.op).or(crash.point.last_op()));
        let illegal = remark.rejection.and_then(|rejection| {
            // A check's own error has been put into words already.
            let said = rejection
                .said
                .split_once("illegal namespace at ")
                .and_then(|(_, rest)| rest.split_once(": "));
            Some(IllegalNamespace::new(
                os_string(rejection.path?.as_bytes()),
                said.map_or(&*rejection.said, |(_, why)| why),
            ))
        });
        self.report.borrow_mut().findings.push(Finding {
            id: format!("crash/{}", remark.id),
            is_warning: matches!(remark.status, Status::Warn(_)),
            text,
            operation: operation.map(|op| u64::from(op.0) + 1),
            illegal,
            settings: self.settings,
            wreck: exhibit.map(|exhibit| Wreck { tree: exhibit.tree, acks: exhibit.acks }),
        });
    }

    /// The report of a run that ended early because of `obstacle`, if there was one.
    pub(super) fn finish(self, obstacle: Option<String>, deny_warnings: bool) -> Report {
        obstacle.inspect(|obstacle| self.remark(Remark::new("run", Status::CouldNotRun, obstacle)));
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

impl Listener for Transcript {
    fn remark(&self, remark: Remark) {
        if self.chose_faults || remark.id != "inject/kinds" || remark.status != Status::Skipped {
            self.add(&remark, false);
        }
    }

    fn note(&self, label: &str, text: String) {
        let text = if self.settings.model == Model::Windows {
            text.replace("under btrfs", "under windows")
        } else {
            text
        };
        self.report.borrow_mut().text +=
            &format!("      {label}: {}\n", indented(&text, label.len() + 8));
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
