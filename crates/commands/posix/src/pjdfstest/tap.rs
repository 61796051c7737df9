//! The Test Anything Protocol, as `prove` reads it.

use serde::{Deserialize, Serialize};

/// pjdfstest's words for a checkout that is not ready.
const UNBUILT: [&str; 2] = ["could not find pjdfstest app", "could not source configuration file"];

/// How one file went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Outcome {
    /// With how many tests it had, if that is known.
    Passed(Option<u64>),
    /// It tested nothing, for this reason.
    Skipped(String),
    Failed {
        why: String,
        lines: Vec<String>,
        tests: u64,
    },
    /// It could not be judged, for this reason.
    Unjudged(String),
}

/// One file's output.
#[derive(Default)]
pub(super) struct Tap {
    plan: Option<u64>,
    /// The reason after a plan of nothing.
    excuse: String,
    pub(super) tests: u64,
    skipped: u64,
    /// Whether the last test had no more than its number.
    is_bare: bool,
    pub(super) failures: Vec<String>,
    errors: Vec<String>,
}

impl Tap {
    pub(super) fn read(text: &str) -> Self {
        let mut tap = Self::default();
        text.lines().for_each(|line| tap.take(line));
        tap
    }

    pub(super) fn has_begun(&self) -> bool {
        self.plan.is_some() || self.tests > 0
    }

    pub(super) fn take(&mut self, line: &str) {
        let line = line.trim_end();
        let word = |word: &str| {
            line.strip_prefix(word).filter(|rest| {
                !rest.starts_with(|letter: char| letter.is_alphanumeric() || letter == '_')
            })
        };
        let (head, comment) = line.split_once('#').unwrap_or((line, ""));
        if let Some(count) =
            head.trim_end().strip_prefix("1..").and_then(|count| count.parse().ok())
        {
            self.errors
                .extend(self.plan.replace(count).map(|_| "it has more than one plan".to_owned()));
            comment.trim().clone_into(&mut self.excuse);
        } else if let Some(reason) = line.trim_start().strip_prefix("Bail out!") {
            self.errors.push(format!("it bailed out: {}", reason.trim()));
        } else if let Some(rest) = word("ok").or(word("not ok")) {
            self.tests += 1;
            let number = rest
                .trim_start()
                .split(|letter: char| !letter.is_ascii_digit())
                .next()
                .and_then(|digits| digits.parse::<u64>().ok());
            if number.is_some_and(|number| number != self.tests) && self.errors.is_empty() {
                self.errors.push(format!(
                    "test {} is numbered {}",
                    self.tests,
                    number.unwrap_or_default()
                ));
            }
            let directive = comment
                .trim_start()
                .split(|letter: char| !letter.is_alphanumeric())
                .next()
                .unwrap_or_default()
                .to_uppercase();
            self.skipped += u64::from(directive == "SKIP");
            self.is_bare = rest.trim() == "1";
            self.failures
                .extend((line.starts_with("not") && directive != "TODO").then(|| line.to_owned()));
        }
    }

    /// `trouble` is how the file ended, if not well.
    pub(super) fn outcome(self, trouble: Option<String>) -> Outcome {
        if let Some(cause) = UNBUILT.iter().find(|cause| {
            self.plan.is_none() && self.failures.iter().any(|line| line.contains(*cause))
        }) {
            return Outcome::Unjudged(format!(
                "it {cause}. Build the checkout: `autoreconf -ifs && ./configure && make pjdfstest`"
            ));
        }
        let count = match self.plan {
            None => Some("it has no plan".to_owned()),
            Some(plan) => (plan != self.tests)
                .then(|| format!("it planned {plan} tests and ran {}", self.tests)),
        };
        let failed = (!self.failures.is_empty())
            .then(|| format!("{} of {} tests failed", self.failures.len(), self.tests));
        let wrongs: Vec<String> = failed
            .into_iter()
            .chain(self.errors)
            .chain(count)
            .chain(trouble.map(|trouble| format!("it {trouble}")))
            .collect();
        match self.tests {
            tests if !wrongs.is_empty() => {
                Outcome::Failed { why: wrongs.join("; "), lines: self.failures, tests }
            }
            0 if !self.excuse.is_empty() => Outcome::Skipped(self.excuse),
            tests if tests == self.skipped => Outcome::Skipped("it skipped every test".to_owned()),
            // This is all that pjdfstest prints for a file that does not apply to the system.
            1 if self.is_bare => Outcome::Skipped("it tested nothing on this system".to_owned()),
            tests => Outcome::Passed(Some(tests)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(text: &str) -> String {
        match Tap::read(text).outcome(None) {
            Outcome::Passed(_) => "pass".to_owned(),
            Outcome::Skipped(_) => "skip".to_owned(),
            Outcome::Unjudged(_) => "unjudged".to_owned(),
            Outcome::Failed { why, .. } => why,
        }
    }

    #[test]
    fn each_way_to_end_is_told_apart() {
        let ends = [
            ("1..2\nok 1\nnoise\nokay\nok 2\n", "pass"),
            ("ok\r\nnot ok 2 # todo later\r\n1..2\r\n", "pass"),
            ("1..1\nok 1 - it works\n", "pass"),
            ("1..1\nok 1\n", "skip"),
            ("1..0 # SKIP no flags\n", "skip"),
            ("1..2\nok 1 # skip\nok 2 # SKIP\n", "skip"),
            ("1..2\nok 1\nnot ok 2 # SKIP\n", "1 of 2 tests failed"),
            ("1..2\nok 1\nnot ok 2 - got '#' TODO\n", "1 of 2 tests failed"),
            ("1..3\nok 1\nok 2\n", "it planned 3 tests and ran 2"),
            ("1..2\nok 1\nok 3\n", "test 2 is numbered 3"),
            ("1..1\nok 1\nBail out! no disk\n", "it bailed out: no disk"),
            ("", "it has no plan"),
            ("not ok - could not find pjdfstest app\n", "unjudged"),
        ];
        ends.into_iter().for_each(|(text, end)| assert_eq!(kind(text), end, "{text}"));
        assert!(matches!(
            Tap::read("1..2\nok 1\nok 2\n").outcome(Some("exited".into())),
            Outcome::Failed { .. }
        ));
    }
}
