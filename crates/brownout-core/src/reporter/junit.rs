//! `--junit`. A failure is a `failure`, could-not-run is an `error`, and an expected failure is
//! `skipped`, so that a CI page agrees with the exit status.

use std::io::{self, Write};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::terminal::body;
use crate::Status;
use crate::report::Report;
use brownout_model::indented;

pub(super) fn render(report: &Report<'_>, out: &mut dyn Write) -> io::Result<()> {
    let name = format!("brownout {}", report.start.command);
    let mut suite = TestSuite::new(&name);
    suite.add_properties(report.start.seed.map(|seed| ("seed".to_owned(), seed.to_string())));
    suite.add_properties(
        report.log.counts.iter().map(|(name, value)| (name.to_string(), value.to_string())),
    );
    report.each_check(|check| {
        let mut status = match check.status {
            Status::Warn if !report.start.deny_warnings => TestCaseStatus::success(),
            Status::Pass => TestCaseStatus::success(),
            Status::Fail | Status::Warn => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Status::CouldNotRun => TestCaseStatus::non_success(NonSuccessKind::Error),
            Status::Expected | Status::Skipped => TestCaseStatus::skipped(),
        };
        let (message, body) = (indented(&check.message, 0), body(&check, report.evidence));
        status.set_message(&message).set_description(&body);
        let passed = matches!(status, TestCaseStatus::Success { .. });
        let mut case = TestCase::new(indented(&check.id, 0), status);
        case.set_classname(format!("brownout.{}", report.start.command));
        if passed {
            case.set_system_out(format!("{}  {message}\n{body}", check.status.label()));
        }
        suite.add_test_case(case);
        Ok(())
    })?;
    let mut document = quick_junit::Report::new(name);
    document.add_test_suite(suite);
    document.serialize(out).map_err(io::Error::other)
}
