//! What a run adds up to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brownout_base::{Check, Status};

use super::book::Book;
use super::plan::Entry;
use crate::NOTHING_TESTED;
use crate::feature::Feature;
use crate::protocol::{Ground, Item};

/// Those of the summary's notes.
pub(super) const LABELS: [&str; 6] =
    ["skipped", "left out", "failed", "remounts", "sequences", "cases"];
/// The count of the time that the cases took.
pub(super) const ELAPSED: &str = "checking_ns";

#[derive(Default)]
pub(super) struct Tally {
    passed: u64,
    failed: u64,
    expected: u64,
    skipped: u64,
    unjudged: u64,
    pub(super) unreached: u64,
    pub(super) rechecked: u64,
    pub(super) calls: u64,
    /// Of the random sequences that ran to their end.
    operations: u64,
    pub(super) blocked_by: BTreeMap<Feature, u64>,
    /// How each feature was first refused.
    pub(super) refusals: BTreeMap<Feature, String>,
    /// For each cause of an unexpected failure, how many cases have it and the first of them.
    causes: BTreeMap<String, (u64, String)>,
    /// The causes of other checks that have been shown, and whether they were expected.
    shown: BTreeSet<(String, bool)>,
}

impl Tally {
    pub(super) fn cases(&self) -> u64 {
        self.passed + self.failed + self.expected + self.skipped + self.unreached + self.unjudged
    }

    /// Says whether `check` is the first of its kind, which the terminal shows.
    pub(super) fn count(&mut self, entry: &Entry, check: &Check, is_expected: bool) -> bool {
        *match check.status {
            _ if is_expected => &mut self.expected,
            Status::Pass => &mut self.passed,
            Status::Fail => &mut self.failed,
            Status::CouldNotRun => &mut self.unjudged,
            _ => &mut self.skipped,
        } += 1;
        if let (Item::Sequence(sequence), Status::Pass) = (&entry.item, check.status) {
            self.operations += sequence.operations;
        }
        let Some((_, cause)) = check.detail.notes.iter().find(|(label, _)| label == Check::CAUSE)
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

pub(super) fn introduction(Ground { kind, facts, me, .. }: &Ground) -> String {
    let (step, who) = (
        Duration::from_nanos(facts.tick_ns.cast_unsigned()),
        if me.is_privileged { "root" } else { "an ordinary user" },
    );
    format!(
        "{kind}, with blocks of {} bytes, names of {} and times in steps of {step:?}, as {who}",
        facts.block_bytes, facts.name_max
    )
}

impl Book<'_> {
    pub(super) fn summarise(
        self,
        absent: &BTreeMap<Feature, String>,
        is_random: bool,
        elapsed: Duration,
    ) {
        drop(self.progress);
        let (tally, run) = (&self.tally, self.run);
        // Checks of the kernel or the volume must not make such a run pass. For a shard, the merge
        // decides.
        if tally.skipped > 0 && tally.skipped == tally.cases() && run.shard().is_none() {
            let message = "every selected case was skipped, so nothing was tested. Select others";
            run.check(Check::new(NOTHING_TESTED, Status::CouldNotRun, message));
        }
        let reason = |feature: &Feature| {
            absent.get(feature).or(tally.refusals.get(feature)).cloned().unwrap_or_default()
        };
        let lacking: Vec<String> = tally
            .blocked_by
            .iter()
            .map(|(feature, count)| format!("{count:4}  {}: {}", feature.name(), reason(feature)))
            .collect();
        if !lacking.is_empty() {
            run.note("skipped", format!("for want of a feature\n{}", lacking.join("\n")));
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
        if !tally.causes.is_empty() {
            let line = |(cause, (count, first)): (&String, &(u64, String))| {
                let calls = self.causes.calls.get(cause).into_iter().flatten().map(String::as_str);
                let others: Vec<&str> = calls.filter(|call| !cause.contains(call)).collect();
                let others = if others.is_empty() {
                    String::new()
                } else {
                    format!("; likewise {}", others.join(", "))
                };
                format!("{count:4}  {first}: {cause}{others}")
            };
            let causes: Vec<String> = tally.causes.iter().map(line).collect();
            run.note(
                "failed",
                format!(
                    "for {}, each shown once above\n{}",
                    brownout_base::counted(causes.len() as u64, "cause"),
                    causes.join("\n")
                ),
            );
        }
        run.note(
            "remounts",
            absent.get(&Feature::Persistence).map_or_else(
                || format!("{} were checked again after one", tally.rechecked),
                |reason| format!("none, since {reason}"),
            ),
        );
        let counts = [
            ("passed", tally.passed),
            ("failed", tally.failed),
            ("expected", tally.expected),
            ("skipped", tally.skipped + tally.unreached),
            ("unjudged", tally.unjudged),
        ];
        let all = tally.cases();
        let parts: Vec<String> = counts
            .iter()
            .filter(|(name, count)| *count > 0 || *name == "failed")
            .map(|(name, count)| format!("{count} {name}"))
            .collect();
        let label = if is_random { "sequences" } else { "cases" };
        run.note(
            label,
            format!("{all} in {elapsed:.1?}, with {} calls: {}", tally.calls, parts.join(", ")),
        );
        counts
            .into_iter()
            .for_each(|(name, count)| run.count(&format!("cases_{name}_count"), count));
        let more = [
            ("cases_count", all),
            ("cases_rechecked_count", tally.rechecked),
            ("causes_count", tally.causes.len() as u64),
            ("calls_count", tally.calls),
            ("operations_count", tally.operations),
            (ELAPSED, elapsed.as_nanos() as u64),
        ];
        more.into_iter().for_each(|(name, count)| run.count(name, count));
    }
}
