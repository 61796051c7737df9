//! What the host's kernel log has shown since a run began, and the checks that follow from it.

use brownout_base::{Check, Status, counted};

use super::attribution::{Attribution, attribute};
use super::kmsg::{Record, WARNING};
use super::{Classifier, PlantedReport, Report};

pub(super) const CHECK_ID: &str = "kernel/log";
/// Many reports have no last line. Records that come this long after the first are no part of one.
const LONGEST_REPORT_US: u64 = 5_000_000;
const MOST_REPORTS: usize = 64;
const MOST_QUOTED_LINES: usize = 60;

/// The state of a watch on the host's log.
#[derive(Clone, Default)]
pub(super) struct Findings {
    classifier: Classifier,
    /// When the report that is being read began.
    report_began_us: u64,
    /// The first report with each signature and attribution.
    reports: Vec<(Report, Attribution)>,
    /// The number of messages of the level "warning" or worse.
    pub(super) warnings: u64,
    /// The first reason why a report may have been missed, and its remedy.
    blind_spot: Option<(String, &'static str)>,
}

impl Findings {
    /// Starts with no findings, after verifying that each pattern is recognised.
    ///
    /// The planted records take the same path as real ones, but are not written to the log, where
    /// the machine's monitoring would take them for real.
    pub(super) fn new() -> Self {
        let (planted, mut control) = (PlantedReport::all(), Self::default());
        for line in planted.iter().flat_map(PlantedReport::lines) {
            control.take(&format!("4,0,0,-;{line}\n"));
        }
        control.close();
        let seen: Vec<Report> = control.reports.into_iter().map(|(report, _)| report).collect();
        let mut this = Self::default();
        if let Some(missed) = planted.iter().find(|report| !report.is_among(&seen)) {
            let cause = format!("the planted line {:?} was not recognised", missed.headline);
            this.note_blind_spot(cause, "report this as a bug in brownout");
        }
        this
    }

    /// Reads the records in `text`.
    pub(super) fn take(&mut self, text: &str) {
        for record in text.lines().filter_map(Record::parse) {
            if record.time_us.saturating_sub(self.report_began_us) > LONGEST_REPORT_US {
                self.close();
            }
            // The kernel limits the rate of routine messages, and says so as a warning.
            if record.lines().any(|line| line.ends_with(" callbacks suppressed")) {
                continue;
            }
            self.warnings += u64::from(record.level <= WARNING);
            for line in record.lines() {
                let was_in_report = self.classifier.is_in_report();
                self.classifier.take(line);
                if self.collect() || !was_in_report {
                    self.report_began_us = record.time_us;
                }
            }
        }
    }

    /// Attributes the reports that have ended. Returns whether there were any.
    fn collect(&mut self) -> bool {
        let ended = self.classifier.reports();
        for report in &ended {
            let attribution = attribute(report);
            let alike = self.reports.iter().filter(|(_, known)| *known == attribution);
            let signatures: Vec<String> = alike.map(|(known, _)| known.signature()).collect();
            if signatures.len() < MOST_REPORTS && !signatures.contains(&report.signature()) {
                self.reports.push((report.clone(), attribution));
            }
        }
        !ended.is_empty()
    }

    fn close(&mut self) {
        self.classifier.close();
        self.collect();
    }

    pub(super) fn note_lockdep_stopped(&mut self) {
        self.classifier.note_lockdep_stopped();
        self.collect();
    }

    pub(super) fn note_blind_spot(&mut self, cause: String, remedy: &'static str) {
        self.blind_spot.get_or_insert((cause, remedy));
    }

    /// The checks so far, the most severe first. There is at least one.
    pub(super) fn into_checks(mut self) -> Vec<Check> {
        self.close();
        if let Some(line) = self.classifier.gap.take() {
            self.note_blind_spot(format!("the kernel said: {line}"), "reboot, or give --kernel");
        }
        let (mut checks, mut unrelated) = (Vec::new(), Vec::new());
        for (report, attribution) in &self.reports {
            let headline = &report.headline;
            let check = match attribution {
                Attribution::Unrelated => {
                    unrelated.push(headline.as_str());
                    continue;
                }
                Attribution::Test => {
                    let message = format!("the kernel reported a bug during the run: {headline}");
                    Check::new(CHECK_ID, Status::Fail, message).note(
                        "beware",
                        "the log is the whole machine's. If something else may be the cause, \
                         run the test again with --kernel",
                    )
                }
                Attribution::OtherProcess(name) => {
                    let message = format!(
                        "the kernel reported a bug in the process {name}, which brownout did not \
                         start, so the test may or may not be the cause: {headline}"
                    );
                    Check::new(CHECK_ID, Status::CouldNotRun, message)
                        .note("next", "run the test again, or give --kernel")
                }
            };
            let mut check = check.note("report", report.signature());
            check.detail.excerpt = report.trace.iter().take(MOST_QUOTED_LINES).cloned().collect();
            checks.push(check);
        }
        checks.sort_by_key(|check| check.status != Status::Fail);
        if let Some((cause, remedy)) = &self.blind_spot {
            let message = format!("a bug in the kernel may have gone unseen: {cause}");
            checks.push(Check::new(CHECK_ID, Status::CouldNotRun, message).note("next", remedy));
        }
        if checks.is_empty() {
            let warnings = counted(self.warnings, "warning or error message");
            let message = format!("the kernel reported no bug, and logged {warnings}");
            let check = Check::new(CHECK_ID, Status::Pass, message);
            checks.push(check.note("unrelated to storage", unrelated.join("\n")));
        }
        checks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statuses(records: &[&str]) -> Vec<Status> {
        let mut findings = Findings::new();
        for record in records {
            findings.take(record);
        }
        findings.into_checks().iter().map(|check| check.status).collect()
    }

    #[test]
    fn complaints_a_program_s_lines_and_unrelated_warnings_pass() {
        let records = [
            "6,9,100,-;EXT4-fs (loop0): recovery complete\n",
            "3,10,101,-;Buffer I/O error on dev loop0\n SUBSYSTEM=block\n",
            "12,11,102,-;BUG: from a program\n",
            "4,12,103,-;WARNING: CPU: 1 PID: 0 at drivers/gpu/drm/a.c:1 f+0x1/0x2\n",
        ];
        assert_eq!(statuses(&records), [Status::Pass]);
    }

    #[test]
    fn each_distinct_report_fails_once() {
        let warning = "4,1,1,-;WARNING: CPU: 1 PID: 0 at fs/buffer.c:1 f+0x1/0x2\n";
        let lockup = "0,2,2,-;watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [mount:94]\n";
        assert_eq!(statuses(&[warning, lockup, warning]), [Status::Fail; 2]);
        assert_eq!(statuses(&["4,1,1,-;\\x0a=====\\x0aBUG: in a later line\n"]), [Status::Fail]);
    }

    #[test]
    fn a_later_stack_is_no_part_of_a_notice() {
        let notice = "4,1,1,-;WARNING: this option is deprecated\n";
        assert_eq!(statuses(&[notice, "4,2,9000000,-; xfs_create+0x1/0x2\n"]), [Status::Pass]);
    }

    #[test]
    fn a_blind_spot_is_no_pass_and_a_stopped_lockdep_fails() {
        let mut findings = Findings::new();
        findings.note_blind_spot("the log overflowed".to_owned(), "");
        assert_eq!(findings.clone().into_checks()[0].status, Status::CouldNotRun);
        findings.note_lockdep_stopped();
        assert_eq!(findings.into_checks()[0].status, Status::Fail);
    }

    #[test]
    fn no_damaged_record_panics() {
        brownout_testkit::fuzz(
            "4,12,103,-;WARNING: CPU: 1 PID: 0 at fs/buffer.c:1 f+0x1/0x2\n",
            |text| statuses(&[text]) == [Status::Fail],
        );
    }
}
