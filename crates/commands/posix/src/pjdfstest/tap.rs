//! Parses the Test Anything Protocol (TAP) by the same rules as `prove`.

use serde::{Deserialize, Serialize};

/// The messages that pjdfstest prints when its checkout is not built.
const NOT_BUILT_MESSAGES: [&str; 2] =
    ["could not find pjdfstest app", "could not source configuration file"];

/// The result of one pjdfstest test file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum TestFileResult {
    /// The file passed. The value is its number of tests, if that is known.
    Passed(Option<u64>),
    /// The file tested nothing, for this reason.
    Skipped(String),
    /// The file failed. `lines` are its `not ok` lines.
    Failed { why: String, lines: Vec<String>, tests: u64 },
    /// The file has no usable result, for this reason.
    Unjudged(String),
}

/// Accumulates the TAP output of one test file, line by line.
#[derive(Default)]
pub(super) struct TapParser {
    plan: Option<u64>,
    /// The comment on the plan line, which gives the reason for an empty plan.
    skip_reason: String,
    pub(super) tests: u64,
    skipped: u64,
    /// Whether the last test line had the number 1 and no description.
    is_bare: bool,
    pub(super) failures: Vec<String>,
    errors: Vec<String>,
}

impl TapParser {
    pub(super) fn read(text: &str) -> Self {
        let mut tap = Self::default();
        text.lines().for_each(|line| tap.add_line(line));
        tap
    }

    pub(super) fn has_begun(&self) -> bool {
        self.plan.is_some() || self.tests > 0
    }

    pub(super) fn add_line(&mut self, line: &str) {
        let line = line.trim_end();
        let word = |word: &str| {
            line.strip_prefix(word)
                .filter(|rest| !rest.starts_with(|ch: char| ch.is_alphanumeric() || ch == '_'))
        };
        let (head, comment) = line.split_once('#').unwrap_or((line, ""));
        if let Some(count) =
            head.trim_end().strip_prefix("1..").and_then(|count| count.parse().ok())
        {
            if self.plan.replace(count).is_some() {
                self.errors.push("the file printed more than one TAP plan".to_owned());
            }
            comment.trim().clone_into(&mut self.skip_reason);
        } else if let Some(reason) = line.trim_start().strip_prefix("Bail out!") {
            self.errors.push(format!("the file bailed out: {}", reason.trim()));
        } else if let Some(rest) = word("ok").or(word("not ok")) {
            self.tests += 1;
            let digits = rest.trim_start().split(|ch: char| !ch.is_ascii_digit()).next();
            if let Ok(number) = digits.unwrap_or_default().parse::<u64>()
                && number != self.tests
                && self.errors.is_empty()
            {
                self.errors.push(format!("test {} is numbered {number}", self.tests));
            }
            let directive = comment.trim_start().split(|ch: char| !ch.is_alphanumeric()).next();
            let directive = directive.unwrap_or_default().to_uppercase();
            self.skipped += u64::from(directive == "SKIP");
            self.is_bare = rest.trim() == "1";
            if line.starts_with("not") && directive != "TODO" {
                self.failures.push(line.to_owned());
            }
        }
    }

    /// The file's result. `bad_exit` says how the file ended, if it did not exit with status 0.
    pub(super) fn result(self, bad_exit: Option<String>) -> TestFileResult {
        let is_printed = |cause: &&str| self.failures.iter().any(|line| line.contains(cause));
        if let (None, Some(cause)) = (self.plan, NOT_BUILT_MESSAGES.into_iter().find(is_printed)) {
            let advice = "Build the checkout as pjdfstest's README describes";
            return TestFileResult::Unjudged(format!("the file {cause}. {advice}"));
        }
        let tests = self.tests;
        let mut problems = self.errors;
        if !self.failures.is_empty() {
            problems.insert(0, format!("{} of {tests} tests failed", self.failures.len()));
        }
        match self.plan {
            Some(plan) if plan == tests => {}
            Some(plan) => problems.push(format!("the file planned {plan} tests but ran {tests}")),
            None => problems.push("the file printed no TAP plan".to_owned()),
        }
        if let Some(bad_exit) = bad_exit {
            problems.push(format!("the file {bad_exit}"));
        }
        if !problems.is_empty() {
            return TestFileResult::Failed {
                why: problems.join("; "),
                lines: self.failures,
                tests,
            };
        }
        TestFileResult::Skipped(match tests {
            0 if !self.skip_reason.is_empty() => self.skip_reason,
            _ if tests == self.skipped => "the file skipped every test".to_owned(),
            // pjdfstest prints only `1..1` and `ok 1` for a file that does not apply here.
            1 if self.is_bare => "the file tested nothing on this system".to_owned(),
            _ => return TestFileResult::Passed(Some(tests)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(text: &str) -> String {
        match TapParser::read(text).result(None) {
            TestFileResult::Passed(_) => "pass".to_owned(),
            TestFileResult::Skipped(_) => "skip".to_owned(),
            TestFileResult::Unjudged(_) => "unjudged".to_owned(),
            TestFileResult::Failed { why, .. } => why,
        }
    }

    #[test]
    fn each_kind_of_tap_output_gets_the_right_result() {
        let ends = [
            ("1..2\nok 1\nnoise\nokay\nok 2\n", "pass"),
            ("ok\r\nnot ok 2 # todo later\r\n1..2\r\n", "pass"),
            ("1..1\nok 1 - it works\n", "pass"),
            ("1..1\nok 1\n", "skip"),
            ("1..0 # SKIP no flags\n", "skip"),
            ("1..2\nok 1 # skip\nok 2 # SKIP\n", "skip"),
            ("1..2\nok 1\nnot ok 2 # SKIP\n", "1 of 2 tests failed"),
            ("1..2\nok 1\nnot ok 2 - got '#' TODO\n", "1 of 2 tests failed"),
            ("1..3\nok 1\nok 2\n", "the file planned 3 tests but ran 2"),
            ("1..2\nok 1\nok 3\n", "test 2 is numbered 3"),
            ("1..1\nok 1\nBail out! no disk\n", "the file bailed out: no disk"),
            ("", "the file printed no TAP plan"),
            ("not ok - could not find pjdfstest app\n", "unjudged"),
        ];
        for (text, end) in ends {
            assert_eq!(classify(text), end, "{text}");
        }
        assert!(matches!(
            TapParser::read("1..2\nok 1\nok 2\n").result(Some("exited".into())),
            TestFileResult::Failed { .. }
        ));
    }
}
