//! Collects the messages of a test's many short runs, to compare them with one snapshot.

use std::cell::RefCell;

use regex::Regex;

use crate::snapshot::assert_snapshot;
use crate::support::RunOutput;

/// The input of each run so far, followed by the status, id and message of its checks.
#[derive(Default)]
pub(crate) struct Transcript(RefCell<String>);

impl Transcript {
    /// Adds `run`. Passing and skipped checks are left out unless their id starts with one of
    /// `prefixes`. Notes are left out too, because they quote outside programs.
    pub(crate) fn record(&self, input: &str, run: RunOutput, prefixes: &[&str]) -> RunOutput {
        let mut text = format!("> {}\n", input.trim().replace('\n', " ; "));
        for check in run.json["checks"].as_array().unwrap() {
            let [status, id, message] =
                ["status", "id", "message"].map(|key| check[key].as_str().unwrap());
            if !["pass", "skipped"].contains(&status)
                || prefixes.iter().any(|it| id.starts_with(it))
            {
                text += &format!("{status} {id}: {}\n", message.replace('\n', "\n  "));
            }
        }
        *self.0.borrow_mut() += &(text + "\n");
        run
    }

    /// Compares the transcript with the test's snapshot, apart from commit hashes and digests.
    #[track_caller]
    pub(crate) fn snapshot(&self) {
        let hash = Regex::new(r"\b[0-9a-fA-F]{12,}\b|\([0-9a-f]{7}\)").unwrap();
        assert_snapshot(&hash.replace_all(&self.0.take(), "[hash]"));
    }
}
