//! The `--junit` report. A failed check becomes a JUnit `failure`, could-not-run an `error`, and an
//! expected failure `skipped`, so that a CI page agrees with the exit status.

use std::io::{self, Write};

use brownout_base::{Status, escape_and_indent};
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::terminal::body;
use crate::event_log::RunReport;

/// Escapes each character that XML 1.0 forbids (its `Char` production), such as U+FFFF.
fn escape_forbidden(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'.. => escaped.push(character),
            _ => escaped.extend(character.escape_unicode()),
        }
    }
    escaped
}

pub(super) fn render(report: &RunReport<'_>, out: &mut dyn Write) -> io::Result<()> {
    let command = escape_forbidden(&report.header.command);
    let name = format!("brownout {command}");
    let mut suite = TestSuite::new(&name);
    suite.add_properties(report.header.seed.map(|seed| ("seed".to_owned(), seed.to_string())));
    suite.add_properties(
        report.log.counts.iter().map(|(name, value)| (escape_forbidden(name), value.to_string())),
    );
    report.for_each_check(|check| {
        let mut status = match check.status {
            Status::Warn if !report.header.deny_warnings => TestCaseStatus::success(),
            Status::Pass => TestCaseStatus::success(),
            Status::Fail | Status::Warn => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Status::CouldNotRun => TestCaseStatus::non_success(NonSuccessKind::Error),
            Status::Expected | Status::Skipped => TestCaseStatus::skipped(),
        };
        let message = escape_forbidden(&escape_and_indent(&check.message, 0));
        let body = escape_forbidden(&body(&check, report.evidence));
        status.set_message(&message).set_description(&body);
        let passed = matches!(status, TestCaseStatus::Success { .. });
        let mut case = TestCase::new(escape_forbidden(&escape_and_indent(&check.id, 0)), status);
        case.set_classname(format!("brownout.{command}"));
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

#[cfg(test)]
mod tests {
    use brownout_base::Check;

    use super::*;
    use crate::event::StoredEvent;
    use crate::event_log::EventLog;

    #[test]
    fn no_field_contains_a_character_that_xml_forbids() {
        let is_forbidden = |character: char| {
            matches!(character, '\u{fffe}' | '\u{ffff}')
                || character < ' ' && !"\t\n\r".contains(character)
        };
        let text: String = ('\0'..='\u{ffff}').filter(|&one| is_forbidden(one)).collect();
        let mut log = EventLog::default();
        log.push(&StoredEvent::Count { name: text.clone(), value: 1 });
        for status in [Status::Pass, Status::Fail, Status::CouldNotRun, Status::Skipped] {
            let mut check = Check::new(&text, status, &text).note(&text, &text);
            check.detail.excerpt.push(text.clone());
            log.push(&StoredEvent::Check(check));
        }
        let start = crate::RunHeader::for_command(&text);
        let mut out = Vec::new();
        render(&RunReport { header: &start, log: &log, evidence: None }, &mut out).unwrap();
        let out = String::from_utf8(out).unwrap();
        assert!(!out.contains(is_forbidden) && out.contains(r"\u{ffff}"), "{out}");
    }
}
