//! Sorts each file into its bucket, audits the manifests, and writes the summary.

use std::fmt::Display;

use brownout_base::{Check, Detail, Status, WarningKind, printable};
use brownout_report::Run;

use super::manifest::{BUCKETS, Entry, Manifests};
use super::sharing::Line;
use super::tap::Outcome;
use crate::NOTHING_TESTED;

const MOST_LINES: usize = 6;
const WIDEST_LINE: usize = 240;

/// What has become of the files that an entry of a manifest names.
#[derive(Clone, Default)]
struct Fate {
    passed: u64,
    /// Those that failed, or might have if they had been judged.
    others: u64,
}

pub(super) struct Summary<'a> {
    pub(super) manifests: &'a Manifests,
    run: &'a Run,
    /// Whether every file of the suite is known, so that a glob is known to name no others.
    pub(super) is_whole_suite: bool,
    heading: Vec<String>,
    fates: Vec<Fate>,
    /// The files that failed: those of each manifest, and then the unexpected.
    buckets: [Vec<String>; 4],
    excused: u64,
    passed: u64,
    skipped: u64,
    unjudged: u64,
    tests: u64,
}

impl<'a> Summary<'a> {
    pub(super) fn new(manifests: &'a Manifests, run: &'a Run) -> Self {
        let (fates, (heading, buckets)) =
            (vec![Fate::default(); manifests.entries.len()], Default::default());
        Self {
            manifests,
            run,
            is_whole_suite: true,
            heading,
            fates,
            buckets,
            excused: 0,
            passed: 0,
            skipped: 0,
            unjudged: 0,
            tests: 0,
        }
    }

    /// Adds a line to the head of the summary.
    pub(super) fn head(&mut self, label: &str, text: impl Display) {
        self.heading.push(format!("{:15} {text}", format!("{label}:")));
    }

    pub(super) fn is_in_a_manifest(&self, id: &str) -> bool {
        self.manifests.claim(id).is_some()
    }

    /// Takes in that `id` did not run.
    pub(super) fn leave_out(&mut self, id: &str) {
        self.run.leave_out_id(id);
        self.leave_to_others(id);
    }

    /// Takes in that nothing is known here of how `id` fares.
    pub(super) fn leave_to_others(&mut self, id: &str) {
        self.manifests.naming(id).for_each(|at| self.fates[at].others += 1);
    }

    pub(super) fn take_line(&mut self, Line { id, mut outcome, is_disturbed, is_grave }: Line) {
        if is_disturbed {
            let (lines, tests, why) = match outcome {
                Outcome::Failed { why, lines, tests } => (lines, tests, why),
                // Release 0.1 stored the outcome of the second run.
                _ => (Vec::new(), 0, "it failed".to_owned()),
            };
            let why = format!(
                "{why}. It passed alone, so the failure is intermittent or needs concurrent callers"
            );
            outcome = Outcome::Failed { why, lines, tests };
        }
        if let Outcome::Failed { why, .. } = &outcome
            && is_grave
            && self.is_in_a_manifest(&id)
        {
            let message =
                format!("a manifest names {id}, but no missing feature explains this: {why}");
            self.run.check(Check::new(format!("manifest/grave/{id}"), Status::Fail, message));
        }
        self.take(&id, outcome);
    }

    pub(super) fn block(&mut self, id: &str, reason: &str) {
        self.leave_out(id);
        self.unjudged += 1;
        self.run.check(Check::new(id, Status::Skipped, format!("blocked: {reason}")).quietly());
    }

    pub(super) fn take(&mut self, id: &str, outcome: Outcome) {
        let check = match outcome {
            Outcome::Passed(tests) => {
                (self.passed, self.tests) = (self.passed + 1, self.tests + tests.unwrap_or(0));
                self.manifests.naming(id).for_each(|at| self.fates[at].passed += 1);
                Check::new(
                    id,
                    Status::Pass,
                    tests.map_or_else(
                        || "it passed".to_owned(),
                        |tests| format!("all {tests} tests passed"),
                    ),
                )
                .quietly()
            }
            Outcome::Skipped(reason) => {
                self.skipped += 1;
                self.run.leave_out_id(id);
                Check::new(id, Status::Skipped, reason).quietly()
            }
            Outcome::Unjudged(reason) => {
                self.unjudged += 1;
                self.leave_out(id);
                Check::new(id, Status::CouldNotRun, format!("{id}: {reason}"))
            }
            Outcome::Failed { why, lines, tests } => {
                self.tests += tests;
                self.manifests.naming(id).for_each(|at| self.fates[at].others += 1);
                self.failure(Check {
                    detail: Detail { excerpt: excerpt(&lines), ..Detail::default() },
                    ..Check::new(id, Status::Fail, format!("{id}: {why}"))
                })
            }
        };
        self.run.check(check);
    }

    fn failure(&mut self, check: Check) -> Check {
        let Some(Entry { bucket, citation, place, .. }) = self.manifests.claim(&check.id) else {
            if self.run.excuses(&check) {
                self.excused += 1
            } else {
                self.buckets[3].push(check.id.clone())
            }
            return check;
        };
        self.buckets[*bucket].push(check.id.clone());
        self.run.leave_out_id(&check.id);
        Check { status: Status::Expected, ..check }
            .note("bucket", BUCKETS[*bucket])
            .note("because", citation)
            .note("entry", place)
            .quietly()
    }

    /// Reports the entries that are stale and the summary, and gives the summary.
    pub(super) fn finish(self) -> String {
        // A log holds only the files that its run chose, so a wildcard may name others that would fail.
        let is_known =
            |entry: &Entry| self.is_whole_suite || globset::escape(&entry.text) == entry.text;
        let stale: Vec<&Entry> = self
            .manifests
            .entries
            .iter()
            .zip(&self.fates)
            .filter(|(entry, fate)| fate.passed > 0 && fate.others == 0 && is_known(entry))
            .map(|(entry, _)| entry)
            .collect();
        for Entry { text, place, .. } in &stale {
            self.run.check(Check::warning(
                format!("expectations/stale/{text}"),
                WarningKind::StaleEntry,
                format!("stale entry at {place}: what {text:?} names ran and passed. Remove it"),
            ));
        }
        let failed = self.buckets.iter().map(Vec::len).sum::<usize>() as u64 + self.excused;
        // No other check may make such a run pass. For a shard, the merge decides.
        if self.passed + failed + self.unjudged == 0 && self.run.shard().is_none() {
            let message = "no selected file tested anything on this system. Select others";
            self.run.check(Check::new(NOTHING_TESTED, Status::CouldNotRun, message));
        }
        let mut lines = self.heading;
        lines.push(format!(
            "{:15} {} passed, {failed} failed, {} tested nothing, {} not judged",
            "files:", self.passed, self.skipped, self.unjudged
        ));
        lines.extend(self.is_whole_suite.then(|| format!("{:15} {}", "tests:", self.tests)));
        for (name, (files, mark)) in BUCKETS
            .iter()
            .chain(&["unexpected fails"])
            .zip(self.buckets.iter().zip(['-', '-', '-', '!']))
        {
            lines.push(format!("{name}: {}", files.len()));
            lines.extend(files.iter().map(|file| format!("  {mark} {file}")));
        }
        lines.push(format!("stale entries: {}", stale.len()));
        lines.extend(stale.iter().map(|entry| format!("  ? {} ({})", entry.text, entry.place)));
        lines.push(match self.buckets[3].len() {
            0 if self.run.has_failed() || self.run.has_earlier_failure() => {
                "verdict: UNEXPECTED_FAILURES (in other checks of the report)".to_owned()
            }
            0 if self.unjudged > 0 || self.run.has_unjudged() || self.passed + failed == 0 => {
                "verdict: INCOMPLETE".to_owned()
            }
            0 => "verdict: OK".to_owned(),
            count => format!("verdict: UNEXPECTED_FAILURES ({count} files)"),
        });
        let [unsupported, blocked, identity, unexpected] =
            self.buckets.each_ref().map(|files| files.len() as u64);
        let counts = [
            ("files_passed", self.passed),
            ("files_skipped", self.skipped),
            ("files_unjudged", self.unjudged),
            ("files_expected", unsupported + self.excused),
            ("files_blocked", blocked),
            ("files_caller_identity", identity),
            ("files_failed", unexpected),
            ("stale_entries", stale.len() as u64),
        ];
        counts
            .into_iter()
            .chain(self.is_whole_suite.then_some(("tests", self.tests)))
            .for_each(|(name, count)| self.run.count(&format!("{name}_count"), count));
        let text =
            lines.iter().map(|line| printable(line.as_bytes())).collect::<Vec<String>>().join("\n");
        self.run.note("summary", &text);
        text
    }
}

/// The first of `lines`. A long one keeps its end, which says what was expected.
fn excerpt(lines: &[String]) -> Vec<String> {
    let shorten = |line: &String| match line.chars().collect::<Vec<char>>() {
        letters if letters.len() > WIDEST_LINE => format!(
            "    {}...{}",
            String::from_iter(&letters[..80]),
            String::from_iter(&letters[letters.len() - 80..])
        ),
        _ => format!("    {line}"),
    };
    let more = lines
        .len()
        .checked_sub(MOST_LINES + 1)
        .map(|more| format!("    ... and {} more", more + 1));
    lines.iter().take(MOST_LINES).map(shorten).chain(more).collect()
}
