//! Collects the bug reports in the host's kernel log during a run, and turns them into checks.

use brownout_base::{Check, Status, pluralize};

use super::attribution::{KernelBugCause, attribute};
use super::kmsg::{KmsgRecord, WARNING};
use super::{KernelReport, LogClassifier, PlantedReport};

/// The id of the checks that report on a kernel's log as a whole.
pub const KERNEL_LOG_CHECK_ID: &str = "kernel/log";
/// The start of the id of every check on the kernel's log and its bug detectors.
pub const KERNEL_ID_PREFIX: &str = "kernel/";
/// Many reports have no end marker, so a report is closed this many microseconds after it starts.
const MAX_REPORT_US: u64 = 5_000_000;
const MAX_REPORTS: usize = 64;
const MAX_QUOTED_LINES: usize = 60;
pub(super) const REBOOT_REMEDY: &str = "reboot, or use --kernel to run in a guest";

/// What has been found so far in the host's kernel log.
#[derive(Clone, Default)]
pub(super) struct LogAnalysis {
    classifier: LogClassifier,
    /// The timestamp of the first line of the report that is being read.
    report_began_us: u64,
    /// The first report for each distinct signature and attribution.
    reports: Vec<(KernelReport, KernelBugCause)>,
    /// The number of messages at level "warning" or worse.
    pub(super) warnings: u64,
    /// The first reason why a report may have been missed, and its remedy.
    blind_spot: Option<(String, &'static str)>,
}

impl LogAnalysis {
    /// Starts an empty analysis, after verifying that a planted report of each kind is recognised.
    ///
    /// The planted records go through the same parser as real records. They are not written to the
    /// kernel's log, where they would trigger the machine's monitoring.
    pub(super) fn new() -> Self {
        let (planted, mut control) = (PlantedReport::all(), Self::default());
        for line in planted.iter().flat_map(PlantedReport::lines) {
            control.push_records(&format!("4,0,0,-;{line}\n"));
        }
        control.end_report();
        let seen: Vec<KernelReport> =
            control.reports.into_iter().map(|(report, _)| report).collect();
        let mut this = Self::default();
        if let Some(missed) = planted.iter().find(|report| !report.is_among(&seen)) {
            let cause = format!("the planted line {:?} was not recognised", missed.headline);
            this.note_blind_spot(cause, "report this as a bug in brownout");
        }
        this
    }

    /// Processes the `/dev/kmsg` records in `text`.
    pub(super) fn push_records(&mut self, text: &str) {
        for record in text.lines().filter_map(KmsgRecord::parse) {
            if record.time_us.saturating_sub(self.report_began_us) > MAX_REPORT_US {
                self.end_report();
            }
            // The kernel logs a warning when it rate-limits routine messages. Ignore that warning.
            if record.lines().any(|line| line.ends_with(" callbacks suppressed")) {
                continue;
            }
            self.warnings += u64::from(record.level <= WARNING);
            for line in record.lines() {
                let was_in_report = self.classifier.is_in_report();
                self.classifier.push_line(line);
                if self.attribute_reports() || !was_in_report {
                    self.report_began_us = record.time_us;
                }
            }
        }
    }

    /// Attributes and stores the completed reports. Returns whether there were any.
    fn attribute_reports(&mut self) -> bool {
        let ended = self.classifier.take_reports();
        for report in &ended {
            let attribution = attribute(report);
            let similar = self.reports.iter().filter(|(_, known)| *known == attribution);
            let signatures: Vec<String> = similar.map(|(known, _)| known.signature()).collect();
            if signatures.len() < MAX_REPORTS && !signatures.contains(&report.signature()) {
                self.reports.push((report.clone(), attribution));
            }
        }
        !ended.is_empty()
    }

    fn end_report(&mut self) {
        self.classifier.end_report();
        self.attribute_reports();
    }

    pub(super) fn note_lockdep_stopped(&mut self) {
        self.classifier.note_lockdep_stopped();
        self.attribute_reports();
    }

    pub(super) fn note_blind_spot(&mut self, cause: String, remedy: &'static str) {
        self.blind_spot.get_or_insert((cause, remedy));
    }

    /// Returns the checks for the log so far, most severe first. There is always at least one.
    pub(super) fn into_checks(mut self) -> Vec<Check> {
        self.end_report();
        if let Some(line) = self.classifier.gap.take() {
            self.note_blind_spot(format!("the kernel logged: {line}"), REBOOT_REMEDY);
        }
        let (mut checks, mut unrelated) = (Vec::new(), Vec::new());
        for (report, attribution) in &self.reports {
            let headline = &report.headline;
            let check = match attribution {
                KernelBugCause::Unrelated => {
                    unrelated.push(headline.as_str());
                    continue;
                }
                KernelBugCause::Test => {
                    let message = format!("the kernel reported a bug during the run: {headline}");
                    Check::new(KERNEL_LOG_CHECK_ID, Status::Fail, message).note(
                        "beware",
                        "the whole machine shares the kernel log. If something else may be the cause, \
                         run the test again with --kernel",
                    )
                }
                KernelBugCause::OtherProcess(name) => {
                    let message = format!(
                        "the kernel reported a bug in the process {name}, which brownout did not \
                         start, so the test may or may not be the cause: {headline}"
                    );
                    Check::new(KERNEL_LOG_CHECK_ID, Status::CouldNotRun, message)
                        .note("next", "run the test again, or use --kernel to run in a guest")
                }
            };
            let mut check = check.note("report", report.signature());
            check.detail.excerpt = report.trace.iter().take(MAX_QUOTED_LINES).cloned().collect();
            checks.push(check);
        }
        checks.sort_by_key(|check| check.status != Status::Fail);
        if let Some((cause, remedy)) = &self.blind_spot {
            let message = format!("a kernel bug may have been missed: {cause}");
            let check = Check::new(KERNEL_LOG_CHECK_ID, Status::CouldNotRun, message);
            checks.push(check.note("next", remedy));
        }
        if checks.is_empty() {
            let warnings = pluralize(self.warnings, "warning or error message");
            let message = format!("the kernel reported no bug, and logged {warnings}");
            let check = Check::new(KERNEL_LOG_CHECK_ID, Status::Pass, message);
            checks.push(check.note("unrelated to storage", unrelated.join("\n")));
        }
        checks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statuses(records: &[&str]) -> Vec<Status> {
        let mut analysis = LogAnalysis::new();
        for record in records {
            analysis.push_records(record);
        }
        analysis.into_checks().iter().map(|check| check.status).collect()
    }

    #[test]
    fn io_errors_userspace_messages_and_unrelated_warnings_pass() {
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
    fn a_much_later_stack_trace_is_not_attached_to_a_notice() {
        let notice = "4,1,1,-;WARNING: this option is deprecated\n";
        assert_eq!(statuses(&[notice, "4,2,9000000,-; xfs_create+0x1/0x2\n"]), [Status::Pass]);
    }

    #[test]
    fn a_blind_spot_is_could_not_run_and_a_stopped_lockdep_fails() {
        let mut analysis = LogAnalysis::new();
        analysis.note_blind_spot("the log overflowed".to_owned(), "");
        assert_eq!(analysis.clone().into_checks()[0].status, Status::CouldNotRun);
        analysis.note_lockdep_stopped();
        assert_eq!(analysis.into_checks()[0].status, Status::Fail);
    }

    #[test]
    fn parsing_a_damaged_record_never_panics() {
        brownout_testkit::fuzz(
            "4,12,103,-;WARNING: CPU: 1 PID: 0 at fs/buffer.c:1 f+0x1/0x2\n",
            |text| statuses(&[text]) == [Status::Fail],
        );
    }
}
