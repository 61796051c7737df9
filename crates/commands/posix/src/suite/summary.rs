//! Counts the results of cases, and writes the summary at the end of a run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brownout_base::{Check, Status, pluralize};

use super::plan::PlannedCase;
use super::reporting::CaseReporter;
use crate::NOTHING_TESTED;
use crate::feature::Feature;
use crate::protocol::{TestSandboxConfig, WorkerTestUnit};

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
        if let (WorkerTestUnit::Sequence(sequence), Status::Pass) = (&entry.item, check.status) {
            self.operations += sequence.operations;
        }
        let cause = check.detail.notes.iter().find(|(label, _)| label == Check::CAUSE_LABEL);
        let Some((_, cause)) = cause else { return false };
        if check.status != Status::Fail || is_expected {
            return self.shown.insert((cause.clone(), is_expected));
        }
        let (count, _) = self.causes.entry(cause.clone()).or_insert((0, entry.id.clone()));
        *count += 1;
        *count == 1
    }
}

pub(super) fn describe_filesystem(env: &TestSandboxConfig) -> String {
    let TestSandboxConfig { fs_type, params, invoker, .. } = env;
    let step = Duration::from_nanos(params.time_step_ns.cast_unsigned());
    let user = if invoker.is_privileged { "root" } else { "an ordinary user" };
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
        let mut skipped = String::new();
        for (feature, count) in &totals.blocked_by {
            let reason = absent.get(feature).or(totals.refusals.get(feature));
            skipped += &format!("\n{count:4}  {feature}: {}", reason.map_or("", String::as_str));
        }
        if !skipped.is_empty() {
            run.note("skipped", format!("because a feature is missing{skipped}"));
        }
        if is_random {
            // The random operations never use the features from `Dedup` on.
            let left_out: Vec<&str> =
                absent.range(..Feature::Dedup).map(|(key, _)| key.name()).collect();
            let names = left_out.join(", ");
            run.note("left out", if names.is_empty() { "no feature" } else { &names });
        }
        let mut failed = String::new();
        for (cause, (count, first)) in &totals.causes {
            failed += &format!("\n{count:4}  {first}: {cause}");
            let calls = self.causes.calls.get(cause).into_iter().flatten().map(String::as_str);
            let others: Vec<&str> = calls.filter(|call| !cause.contains(call)).collect();
            if !others.is_empty() {
                failed += &format!("; also in {}", others.join(", "));
            }
        }
        if !failed.is_empty() {
            let causes = pluralize(totals.causes.len(), "cause");
            run.note("failed", format!("for {causes}, each shown once above{failed}"));
        }
        let remounts = match absent.get(&Feature::Persistence) {
            Some(reason) => format!("none, because {reason}"),
            None => {
                format!("{} verified again after a remount", pluralize(totals.rechecked, "case"))
            }
        };
        run.note("remounts", remounts);
        let counts = [
            ("passed", totals.passed),
            ("failed", totals.failed),
            ("expected", totals.expected),
            ("skipped", totals.skipped + totals.unreached),
            ("unjudged", totals.unjudged),
        ];
        let all = totals.cases();
        let mut parts = Vec::new();
        for (name, count) in counts {
            run.count(&format!("cases_{name}_count"), count);
            if count > 0 || name == "failed" {
                parts.push(format!("{count} {name}"));
            }
        }
        let (calls, parts) = (totals.calls, parts.join(", "));
        let label = if is_random { "sequences" } else { "cases" };
        run.note(label, format!("{all} in {elapsed:.1?}, with {calls} calls: {parts}"));
        run.count("cases_count", all);
        run.count("cases_rechecked_count", totals.rechecked);
        run.count("causes_count", totals.causes.len() as u64);
        run.count("calls_count", calls);
        run.count("operations_count", totals.operations);
        run.count(ELAPSED, elapsed.as_nanos() as u64);
    }
}
