//! Classifies each test file's result, finds stale manifest entries, and writes the summary.

use std::fmt::Display;

use brownout_base::{Check, Status, WarningKind, abbreviated_lines, printable};
use brownout_report::Run;

use super::manifest::{BUCKETS, FailureManifests, KnownFailure};
use super::sharding::StoredFileResult;
use super::tap::TestFileResult;
use crate::NOTHING_TESTED;

const MAX_LINES: usize = 6;
const MAX_LINE_WIDTH: usize = 240;

/// The results of the test files that one manifest entry matches.
#[derive(Clone, Default)]
struct KnownFailureCounts {
    passed: u64,
    /// The files that failed, or that have no result and so might have failed.
    others: u64,
}

/// The totals of a pjdfstest run. It reports each test file as a check when the result is added.
pub(super) struct PjdfstestSummary<'a> {
    pub(super) manifests: &'a FailureManifests,
    pub(super) run: &'a Run,
    /// Whether the run knows every file of the suite, and so every file that a glob can match.
    pub(super) is_whole_suite: bool,
    heading: Vec<String>,
    entry_counts: Vec<KnownFailureCounts>,
    /// The files that failed: one list for each manifest, and then the unexpected failures.
    buckets: [Vec<String>; 4],
    excused: u64,
    passed: u64,
    skipped: u64,
    unjudged: u64,
    tests: u64,
}

impl<'a> PjdfstestSummary<'a> {
    pub(super) fn new(manifests: &'a FailureManifests, run: &'a Run) -> Self {
        Self {
            manifests,
            run,
            is_whole_suite: true,
            heading: Vec::new(),
            entry_counts: vec![KnownFailureCounts::default(); manifests.entries.len()],
            buckets: Default::default(),
            excused: 0,
            passed: 0,
            skipped: 0,
            unjudged: 0,
            tests: 0,
        }
    }

    /// Adds a line to the top of the summary.
    pub(super) fn add_heading(&mut self, label: &str, text: impl Display) {
        self.heading.push(format!("{:15} {text}", format!("{label}:")));
    }

    pub(super) fn is_in_a_manifest(&self, id: &str) -> bool {
        self.manifests.first_match(id).is_some()
    }

    /// Records that the test file `id` did not run.
    pub(super) fn leave_out(&mut self, id: &str) {
        self.run.mark_id_not_run(id);
        self.mark_unknown(id);
    }

    /// Records that `id` failed or has no result, so that no entry that matches it is stale.
    pub(super) fn mark_unknown(&mut self, id: &str) {
        self.manifests.matching(id).for_each(|at| self.entry_counts[at].others += 1);
    }

    pub(super) fn add_stored(&mut self, stored: StoredFileResult) {
        let StoredFileResult { id, outcome: mut result, passed_alone, is_grave } = stored;
        if passed_alone {
            let (lines, tests, why) = match result {
                TestFileResult::Failed { why, lines, tests } => (lines, tests, why),
                // Release 0.1 stored the outcome of the second run.
                _ => (Vec::new(), 0, "the file failed".to_owned()),
            };
            let why = format!(
                "{why}. The file passed when it ran alone, so the failure is intermittent or \
                 needs concurrent callers"
            );
            result = TestFileResult::Failed { why, lines, tests };
        }
        if let TestFileResult::Failed { why, .. } = &result
            && is_grave
            && self.is_in_a_manifest(&id)
        {
            let message = format!(
                "{id} is a known failure, but a manifest cannot excuse a hang or a broken \
                    filesystem: {why}"
            );
            self.run.check(Check::new(format!("manifest/grave/{id}"), Status::Fail, message));
        }
        self.add_result(&id, result);
    }

    pub(super) fn add_blocked(&mut self, id: &str, reason: &str) {
        self.leave_out(id);
        self.unjudged += 1;
        self.run.check(Check::new(id, Status::Skipped, format!("blocked: {reason}")).into_quiet());
    }

    pub(super) fn add_result(&mut self, id: &str, result: TestFileResult) {
        let check = match result {
            TestFileResult::Passed(tests) => {
                self.passed += 1;
                self.tests += tests.unwrap_or(0);
                self.manifests.matching(id).for_each(|at| self.entry_counts[at].passed += 1);
                let tests = tests.map_or("its".to_owned(), |tests| tests.to_string());
                Check::new(id, Status::Pass, format!("all {tests} tests passed")).into_quiet()
            }
            TestFileResult::Skipped(reason) => {
                self.skipped += 1;
                Check::new(id, Status::Skipped, reason).into_quiet()
            }
            TestFileResult::Unjudged(reason) => {
                self.unjudged += 1;
                self.leave_out(id);
                Check::new(id, Status::CouldNotRun, format!("{id}: {reason}"))
            }
            TestFileResult::Failed { why, lines, tests } => {
                self.tests += tests;
                self.mark_unknown(id);
                let mut check = Check::new(id, Status::Fail, format!("{id}: {why}"));
                check.detail.excerpt = excerpt(&lines);
                self.classify_failure(check)
            }
        };
        self.run.check_or_skip(check);
    }

    fn classify_failure(&mut self, check: Check) -> Check {
        let Some(KnownFailure { bucket, reason, position, .. }) =
            self.manifests.first_match(&check.id)
        else {
            if self.run.excuses(&check) {
                self.excused += 1
            } else {
                self.buckets[3].push(check.id.clone())
            }
            return check;
        };
        self.buckets[*bucket].push(check.id.clone());
        self.run.mark_id_not_run(&check.id);
        Check { status: Status::Expected, ..check }
            .note("bucket", BUCKETS[*bucket])
            .note("because", reason)
            .note("entry", position)
            .into_quiet()
    }

    /// Reports the stale entries, the counts and the summary. Returns the summary's text.
    pub(super) fn finish(self) -> String {
        // A saved log has only the files that its run selected, so a wildcard may match other files
        // that would fail.
        let is_known = |entry: &KnownFailure| {
            self.is_whole_suite || globset::escape(&entry.text) == entry.text
        };
        let mut stale = Vec::new();
        for (entry, counts) in self.manifests.entries.iter().zip(&self.entry_counts) {
            if counts.passed > 0 && counts.others == 0 && is_known(entry) {
                let KnownFailure { text, position, .. } = entry;
                let id = format!("expectations/stale/{text}");
                let message = format!("stale entry at {position}: {text:?} passed. Remove it");
                self.run.check(Check::warning(id, WarningKind::StaleEntry, message));
                stale.push(format!("  ? {text} ({position})"));
            }
        }
        let failed = self.buckets.iter().map(Vec::len).sum::<usize>() as u64 + self.excused;
        // Other checks must not make a run that tested nothing pass. For a shard, the merge
        // decides.
        if self.passed + failed + self.unjudged == 0 && self.run.shard().is_none() {
            let message =
                "none of the selected files tested anything on this system. Select other files";
            self.run.check(Check::new(NOTHING_TESTED, Status::CouldNotRun, message));
        }
        let mut lines = self.heading;
        lines.push(format!(
            "{:15} {} passed, {failed} failed, {} tested nothing, {} not judged",
            "files:", self.passed, self.skipped, self.unjudged
        ));
        if self.is_whole_suite {
            lines.push(format!("{:15} {}", "tests:", self.tests));
            self.run.count("tests_count", self.tests);
        }
        for (index, files) in self.buckets.iter().enumerate() {
            let (name, mark) =
                BUCKETS.get(index).map_or(("unexpected fails", '!'), |name| (name, '-'));
            lines.push(format!("{name}: {}", files.len()));
            lines.extend(files.iter().map(|file| format!("  {mark} {file}")));
        }
        lines.push(format!("stale entries: {}", stale.len()));
        lines.extend_from_slice(&stale);
        lines.push(match self.buckets[3].len() {
            0 if self.run.has_failed() || self.run.has_earlier_failure() => {
                "verdict: UNEXPECTED_FAILURES (in other checks of the report)".to_owned()
            }
            0 if self.unjudged > 0 || self.run.has_could_not_run() || self.passed + failed == 0 => {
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
        for (name, count) in counts {
            self.run.count(&format!("{name}_count"), count);
        }
        let text =
            lines.iter().map(|line| printable(line.as_bytes())).collect::<Vec<String>>().join("\n");
        self.run.note("summary", &text);
        text
    }
}

/// The first few of `lines`. A long line loses its middle, because its end says what was expected.
fn excerpt(lines: &[String]) -> Vec<String> {
    let shorten = |line: &String| match line.chars().collect::<Vec<char>>() {
        chars if chars.len() > MAX_LINE_WIDTH => format!(
            "    {}...{}",
            String::from_iter(&chars[..80]),
            String::from_iter(&chars[chars.len() - 80..])
        ),
        _ => format!("    {line}"),
    };
    let mut shown = abbreviated_lines(lines.iter().map(shorten), MAX_LINES);
    if let Some(more) = shown.get_mut(MAX_LINES) {
        more.insert_str(0, "    ... ");
    }
    shown
}
