//! Counts the results of cases, and writes the summary at the end of a run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brownout_base::{Check, Status};

use super::plan::PlannedCase;
use super::reporting::CaseReporter;
use crate::NOTHING_TESTED;
use crate::feature::Feature;
use crate::protocol::{TestEnv, TestItem};

/// The labels of the summary's notes.
pub(super) const LABELS: [&str; 6] =
    ["skipped", "left out", "failed", "remounts", "sequences", "cases"];
/// The name of the count that holds the time that the cases took.
pub(super) const ELAPSED: &str = "checking_ns";

/// The running totals of a `posix` run.
#[derive(Default)]
pub(super) struct CaseCounts {
    passed: u64,
    failed: u64,
    expected: u64,
    skipped: u64,
    unjudged: u64,
    pub(super) unreached: u64,
    pub(super) rechecked: u64,
    pub(super) calls: u64,
    /// The operations in the random sequences that passed.
    operations: u64,
    pub(super) blocked_by: BTreeMap<Feature, u64>,
    /// For each unsupported feature, how the filesystem first rejected it.
    pub(super) refusals: BTreeMap<Feature, String>,
    /// For each cause of unexpected failures, the number of cases and the id of the first.
    causes: BTreeMap<String, (u64, String)>,
    /// The causes of the other checks that have been shown, each with whether it was expected.
    shown: BTreeSet<(String, bool)>,
}

impl CaseCounts {
    pub(super) fn cases(&self) -> u64 {
        self.passed + self.failed + self.expected + self.skipped + self.unreached + self.unjudged
    }

    /// Counts `check`. Returns whether it is the first with its cause, and so appears on the
    /// terminal.
    pub(super) fn count(&mut self, entry: &PlannedCase, check: &Check, is_expected: bool) -> bool {
        *match check.status {
            _ if is_expected => &mut self.expected,
            Status::Pass => &mut self.passed,
            Status::Fail => &mut self.failed,
            Status::CouldNotRun => &mut self.unjudged,
            _ => &mut self.skipped,
        } += 1;
        if let (TestItem::Sequence(sequence), Status::Pass) = (&entry.item, check.status) {
            self.operations += sequence.operations;
        }
        let Some((_, cause)) =
            check.detail.notes.iter().find(|(label, _)| label == Check::CAUSE_LABEL)
        else {
            return false;
        };
        if check.status != Status::Fail || is_expected {
            return self.shown.insert((cause.clone(), is_expected));
        }
        let (count, _) = self.causes.entry(cause.clone()).or_insert((0, entry.id.clone()));
        *count += 1;
        *count == 1
    }
}

pub(super) fn describe_filesystem(TestEnv { fs_type, params, invoker, .. }: &TestEnv) -> String {
    let (step, user) = (
        Duration::from_nanos(params.time_step_ns.cast_unsigned()),
        if invoker.is_privileged { "root" } else { "an ordinary user" },
    );
    format!(
        "{fs_type} (blocks of {} bytes, names of up to {} bytes, timestamps in steps of {step:?}), \
         tested as {user}",
        params.block_bytes, params.name_max
    )
}

impl CaseReporter<'_> {
    pub(super) fn summarise(
        self,
        absent: &BTreeMap<Feature, String>,
        is_random: bool,
        elapsed: Duration,
    ) {
        drop(self.progress);
        let (totals, run) = (&self.counts, self.run);
        // Checks of the kernel or the volume must not make a run that tested nothing pass. For a
        // shard, the merge decides.
        if totals.skipped > 0 && totals.skipped == totals.cases() && run.shard().is_none() {
            let message =
                "every selected case was skipped, so nothing was tested. Select other cases";
            run.check(Check::new(NOTHING_TESTED, Status::CouldNotRun, message));
        }
        let reason = |feature: &Feature| {
            absent.get(feature).or(totals.refusals.get(feature)).cloned().unwrap_or_default()
        };
        let lacking: Vec<String> = totals
            .blocked_by
            .iter()
            .map(|(feature, count)| format!("{count:4}  {}: {}", feature.name(), reason(feature)))
            .collect();
        if !lacking.is_empty() {
            run.note("skipped", format!("because a feature is missing\n{}", lacking.join("\n")));
        }
        if is_random {
            let left_out: Vec<&str> = absent
                .keys()
                .filter(|feature| **feature < Feature::Dedup)
                .map(|feature| feature.name())
                .collect();
            run.note(
                "left out",
                if left_out.is_empty() { "no feature".to_owned() } else { left_out.join(", ") },
            );
        }
        if !totals.causes.is_empty() {
            let line = |(cause, (count, first)): (&String, &(u64, String))| {
                let calls = self.causes.calls.get(cause).into_iter().flatten().map(String::as_str);
                let others: Vec<&str> = calls.filter(|call| !cause.contains(call)).collect();
                let others = if others.is_empty() {
                    String::new()
                } else {
                    format!("; also in {}", others.join(", "))
                };
                format!("{count:4}  {first}: {cause}{others}")
            };
            let causes: Vec<String> = totals.causes.iter().map(line).collect();
            run.note(
                "failed",
                format!(
                    "for {}, each shown once above\n{}",
                    brownout_base::pluralize(causes.len() as u64, "cause"),
                    causes.join("\n")
                ),
            );
        }
        run.note(
            "remounts",
            absent.get(&Feature::Persistence).map_or_else(
                || {
                    format!(
                        "the files of {} cases were verified again after a remount",
                        totals.rechecked
                    )
                },
                |reason| format!("none, because {reason}"),
            ),
        );
        let counts = [
            ("passed", totals.passed),
            ("failed", totals.failed),
            ("expected", totals.expected),
            ("skipped", totals.skipped + totals.unreached),
            ("unjudged", totals.unjudged),
        ];
        let all = totals.cases();
        let parts: Vec<String> = counts
            .iter()
            .filter(|(name, count)| *count > 0 || *name == "failed")
            .map(|(name, count)| format!("{count} {name}"))
            .collect();
        let label = if is_random { "sequences" } else { "cases" };
        run.note(
            label,
            format!("{all} in {elapsed:.1?}, with {} calls: {}", totals.calls, parts.join(", ")),
        );
        counts
            .into_iter()
            .for_each(|(name, count)| run.count(&format!("cases_{name}_count"), count));
        let more = [
            ("cases_count", all),
            ("cases_rechecked_count", totals.rechecked),
            ("causes_count", totals.causes.len() as u64),
            ("calls_count", totals.calls),
            ("operations_count", totals.operations),
            (ELAPSED, elapsed.as_nanos() as u64),
        ];
        more.into_iter().for_each(|(name, count)| run.count(name, count));
    }
}
