//! Parses a saved log of `prove`, Perl's test runner, with or without `-v`.

use std::collections::HashMap;

use super::tap::TestFileResult::{Failed, Passed, Skipped, Unjudged};
use super::tap::{TapParser, TestFileResult};

/// The starts of the line that prove prints after a file that failed.
const CLOSING_WORDS: [&str; 4] = ["Failed ", "Dubious, ", "No subtests run", "All "];

/// The contents of a log of `prove`.
pub(super) struct ProveLog {
    /// The result of each test file, with the file's path relative to `tests`.
    pub(super) files: Vec<(String, TestFileResult)>,
    /// The `Files=` and `Result:` lines.
    pub(super) totals: Vec<String>,
    pub(super) is_verbose: bool,
    pub(super) has_bailed_out: bool,
}

/// Everything that the log says about one test file.
#[derive(Default)]
struct TestFileLogSummary {
    path: String,
    tap: TapParser,
    /// The line with which prove accepted the file: `ok` or `skipped: ...`.
    ok_line: Option<String>,
    /// Whether prove has printed its closing line for the file. Later lines are not the file's TAP.
    is_over: bool,
    /// The number of tests, from the summary at the end of the log.
    tests: u64,
    problems: Vec<String>,
}

/// Splits a line such as `[12:00:00] tests/chmod/00.t ... ok` into the path and the text after the
/// dots.
fn heading(line: &str) -> Option<(&str, &str)> {
    let after_time = line.strip_prefix('[').and_then(|rest| rest.split_once("] "));
    let line = after_time.map_or(line, |(_, rest)| rest);
    let end = line.find(".t ..")? + 2;
    Some((&line[..end], line[end..].trim_start_matches([' ', '.']).trim_end()))
        .filter(|_| !line.starts_with("not ok ") && !line.starts_with("ok "))
}

/// The number after `label` in `text`.
fn number(text: &str, label: &str) -> Option<u64> {
    text.split_once(label)?.1.split(|ch: char| !ch.is_ascii_digit()).next()?.parse().ok()
}

impl TestFileLogSummary {
    fn add_line(&mut self, line: &str) {
        // With --timer, a time follows the `ok`.
        let is_ok = line
            .strip_prefix("ok")
            .is_some_and(|rest| rest.is_empty() || (rest.starts_with(' ') && rest.contains(" ms")));
        if is_ok || line.starts_with("skipped: ") {
            self.ok_line = Some(line.to_owned());
        } else if CLOSING_WORDS.iter().any(|start| line.starts_with(start)) {
            self.is_over = true;
        } else if !self.is_over {
            self.tap.add_line(line);
        }
    }

    /// The file's result. `has_one_test` says that the log's totals allow only one test per file.
    fn result(self, has_one_test: bool) -> TestFileResult {
        let from_tap = self.tap.has_begun().then(|| self.tap.result(None));
        match (from_tap, self.ok_line) {
            (Some(unjudged @ Unjudged(_)), _) => unjudged,
            (from_tap, _) if !self.problems.is_empty() => {
                let lines =
                    if let Some(Failed { lines, .. }) = from_tap { lines } else { Vec::new() };
                Failed { why: self.problems.join("; "), lines, tests: self.tests }
            }
            (Some(result @ (Passed(_) | Skipped(_))), Some(_)) => result,
            (_, Some(line)) if line.starts_with("skipped") => Skipped(line),
            (_, Some(_)) if has_one_test => {
                Skipped("the file tested nothing on this system".to_owned())
            }
            (_, Some(_)) => Passed(None),
            (_, None) => Unjudged(
                "the log has no result for this file. Save the entire output of prove".to_owned(),
            ),
        }
    }
}

pub(super) fn read(text: &str) -> Result<ProveLog, String> {
    let (mut records, mut indices) = (Vec::<TestFileLogSummary>::new(), HashMap::new());
    let (mut current, mut is_in_summary, mut totals) = (None, false, Vec::new());
    for line in text.split(['\n', '\r']).map(str::trim_end) {
        let summarised = line.split_once("(Wstat: ").filter(|_| is_in_summary);
        let summarised = summarised.map(|(path, rest)| (path.trim_end(), rest));
        if let Some((path, _)) = summarised.or(heading(line)) {
            current = Some(*indices.entry(path).or_insert_with(|| {
                records.push(TestFileLogSummary { path: path.to_owned(), ..Default::default() });
                records.len() - 1
            }));
        }
        let record = current.and_then(|index| records.get_mut(index));
        match (record, summarised, line.trim_start()) {
            _ if line.starts_with("Files=") || line.starts_with("Result: ") => {
                totals.push(line.to_owned())
            }
            _ if line == "Test Summary Report" => (is_in_summary, current) = (true, None),
            (Some(record), Some((_, counts)), _) => {
                record.tests = number(counts, "Tests: ").unwrap_or(0);
                if let Some(failed @ 1..) = number(counts, "Failed: ") {
                    record.problems.push(format!("{failed} of {} tests failed", record.tests));
                }
            }
            (Some(record), None, detail) if is_in_summary => {
                if detail.starts_with("Non-zero ") || detail.starts_with("Parse errors: ") {
                    record.problems.push(detail.to_owned());
                }
            }
            (Some(record), None, _) => {
                record.add_line(heading(line).map_or(line, |(_, rest)| rest))
            }
            (None, ..) => {}
        }
    }
    let (counts, result) = match &totals[..] {
        [counts, result] => (counts, result),
        [] | [_] => return Err("it does not end with the lines `Files=` and `Result:`".to_owned()),
        _ => return Err("it contains more than one run".to_owned()),
    };
    let (files, tests) = (number(counts, "Files="), number(counts, "Tests="));
    if records.is_empty() || files != Some(records.len() as u64) {
        return Err(format!("it lists {} files, but its totals say {counts:?}", records.len()));
    }
    if (result == "Result: FAIL") == records.iter().all(|record| record.problems.is_empty()) {
        return Err(format!("its summary of failures contradicts {result:?}"));
    }
    let is_verbose = records.iter().any(|record| record.tap.has_begun());
    let file = |record: TestFileLogSummary| {
        let path = format!("/{}", record.path);
        let under_tests = path.rsplit_once("/tests/").map(|(_, id)| id);
        let id = under_tests.unwrap_or(record.path.trim_start_matches("./")).to_owned();
        (id, record.result(files == tests))
    };
    let files = records.into_iter().map(file).collect();
    let has_bailed_out = text.contains("Further testing stopped");
    Ok(ProveLog { files, totals, is_verbose, has_bailed_out })
}
