//! A saved log of `prove`, plain or verbose.

use std::collections::HashMap;

use super::tap::{Outcome, Tap};

pub(super) struct Log {
    /// Each with its path under `tests`.
    pub(super) files: Vec<(String, Outcome)>,
    /// The `Files=` and `Result:` lines.
    pub(super) totals: Vec<String>,
    pub(super) is_verbose: bool,
    pub(super) has_bailed_out: bool,
}

/// What the log says of one file.
#[derive(Default)]
struct Account {
    path: String,
    tap: Tap,
    /// prove's own word for it, if that is `ok` or `skipped: ...`.
    approval: Option<String>,
    /// Whether prove has said how it ended, after which nothing is its TAP.
    is_over: bool,
    /// From the summary at the end.
    tests: u64,
    wrongs: Vec<String>,
}

/// The path, and what follows the dots, in such as `[12:00:00] tests/chmod/00.t ... ok`.
fn heading(line: &str) -> Option<(&str, &str)> {
    let line = line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "))
        .map_or(line, |(_, rest)| rest);
    let end = line.find(".t ..")? + 2;
    Some((&line[..end], line[end..].trim_start_matches([' ', '.']).trim_end()))
        .filter(|_| !line.starts_with("not ok ") && !line.starts_with("ok "))
}

/// The number after `label` in `text`.
fn number(text: &str, label: &str) -> Option<u64> {
    text.split_once(label)?.1.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

impl Account {
    fn take(&mut self, line: &str) {
        // With --timer, a time follows the `ok`.
        let is_ok = line
            .strip_prefix("ok")
            .is_some_and(|rest| rest.is_empty() || (rest.starts_with(' ') && rest.contains(" ms")));
        if is_ok || line.starts_with("skipped: ") {
            self.approval = Some(line.to_owned());
        } else if ["Failed ", "Dubious, ", "No subtests run", "All "]
            .iter()
            .any(|start| line.starts_with(start))
        {
            self.is_over = true;
        } else if !self.is_over {
            self.tap.take(line);
        }
    }

    /// `has_one_test` if the totals leave it no more.
    fn outcome(self, has_one_test: bool) -> Outcome {
        let from_tap = self.tap.has_begun().then(|| self.tap.outcome(None));
        match (from_tap, self.approval) {
            (Some(unjudged @ Outcome::Unjudged(_)), _) => unjudged,
            (from_tap, _) if !self.wrongs.is_empty() => {
                let lines = if let Some(Outcome::Failed { lines, .. }) = from_tap {
                    lines
                } else {
                    Vec::new()
                };
                Outcome::Failed { why: self.wrongs.join("; "), lines, tests: self.tests }
            }
            (Some(outcome @ (Outcome::Passed(_) | Outcome::Skipped(_))), Some(_)) => outcome,
            (_, Some(word)) if word.starts_with("skipped") => Outcome::Skipped(word),
            (_, Some(_)) if has_one_test => {
                Outcome::Skipped("it tested nothing on this system".to_owned())
            }
            (_, Some(_)) => Outcome::Passed(None),
            (_, None) => Outcome::Unjudged(
                "the log does not say how it ended. Save all that prove prints".to_owned(),
            ),
        }
    }
}

pub(super) fn read(text: &str) -> Result<Log, String> {
    let (mut accounts, mut places) = (Vec::<Account>::new(), HashMap::new());
    let (mut current, mut is_in_summary, mut totals) = (None, false, Vec::new());
    for line in text.split(['\n', '\r']).map(str::trim_end) {
        let summarised = line
            .split_once("(Wstat: ")
            .filter(|_| is_in_summary)
            .map(|(path, rest)| (path.trim_end(), rest));
        if let Some((path, _)) = summarised.or(heading(line)) {
            current = Some(*places.entry(path).or_insert_with(|| {
                (
                    accounts.len(),
                    accounts.push(Account { path: path.to_owned(), ..Account::default() }),
                )
                    .0
            }));
        }
        let account = current.and_then(|index| accounts.get_mut(index));
        match (account, summarised, line.trim_start()) {
            _ if line.starts_with("Files=") || line.starts_with("Result: ") => {
                totals.push(line.to_owned())
            }
            _ if line == "Test Summary Report" => (is_in_summary, current) = (true, None),
            (Some(account), Some((_, counts)), _) => {
                account.tests = number(counts, "Tests: ").unwrap_or(0);
                let failed = number(counts, "Failed: ").filter(|failed| *failed > 0);
                account.wrongs.extend(
                    failed.map(|failed| format!("{failed} of {} tests failed", account.tests)),
                );
            }
            (Some(account), None, detail) if is_in_summary => {
                account.wrongs.extend(
                    ["Non-zero ", "Parse errors: "]
                        .iter()
                        .any(|start| detail.starts_with(start))
                        .then(|| detail.to_owned()),
                );
            }
            (Some(account), None, _) => account.take(heading(line).map_or(line, |(_, rest)| rest)),
            (None, ..) => {}
        }
    }
    let [counts, result] = &totals[..] else {
        return Err(if totals.len() > 2 {
            "it holds more than one run"
        } else {
            "it does not end with the lines `Files=` and `Result:`"
        }
        .to_owned());
    };
    let (files, tests) = (number(counts, "Files="), number(counts, "Tests="));
    if accounts.is_empty() || files != Some(accounts.len() as u64) {
        return Err(format!("it names {} files, and says {counts:?}", accounts.len()));
    }
    if (result == "Result: FAIL") == accounts.iter().all(|account| account.wrongs.is_empty()) {
        return Err(format!("its summary of failures does not bear out {result:?}"));
    }
    let is_verbose = accounts.iter().any(|account| account.tap.has_begun());
    let file = |account: Account| {
        let id = format!("/{}", account.path).rsplit_once("/tests/").map_or_else(
            || account.path.trim_start_matches("./").to_owned(),
            |(_, id)| id.to_owned(),
        );
        (id, account.outcome(files == tests))
    };
    Ok(Log {
        files: accounts.into_iter().map(file).collect(),
        totals,
        is_verbose,
        has_bailed_out: text.contains("Further testing stopped"),
    })
}
