//! Combines the runs of `--repeat` into one report: each check once, with its worst status, and the
//! failure rate.

use std::collections::{BTreeMap, HashSet};

use brownout_base::{Check, Status};
use brownout_report::Run;

use crate::Error;

/// Collects the checks of repeated runs. Without `--repeat`, it passes each check straight on.
pub(super) struct RepeatSummary<'a> {
    run: &'a Run,
    is_repeated: bool,
    /// The checks that have not failed so far, in order. They are reported after the last run.
    deferred: Vec<Check>,
    /// The number of runs in which each check failed, by its id.
    failures: BTreeMap<String, u32>,
    /// The id of each failure that has been reported, and whether it was expected.
    shown: HashSet<(String, bool)>,
    /// Whether a check of the current run has failed, and whether one could not run.
    current: (bool, bool),
    passed: u64,
    /// The seeds of the runs that failed.
    failed_seeds: Vec<u64>,
    could_not_run: u64,
}

impl<'a> RepeatSummary<'a> {
    pub(super) fn new(run: &'a Run, repeat: u32) -> Self {
        Self {
            run,
            is_repeated: repeat > 1,
            deferred: Vec::new(),
            failures: BTreeMap::new(),
            shown: HashSet::new(),
            current: (false, false),
            passed: 0,
            failed_seeds: Vec::new(),
            could_not_run: 0,
        }
    }

    pub(super) fn has_shown_unexpected(&self, id: &str) -> bool {
        self.shown.contains(&(id.to_owned(), false))
    }

    pub(super) fn check(&mut self, mut check: Check) {
        if check.status == Status::Skipped {
            self.run.mark_prefix_not_run(&check.id);
        }
        if !self.is_repeated {
            return self.run.check(check);
        }
        if check.status == Status::CouldNotRun && check.message.contains("Raise --max-time to") {
            check = check.note(
                "next",
                "the suggested time is for one run. Multiply it by the --repeat count",
            );
        }
        self.current.0 |= check.status == Status::Fail && !self.run.excuses(&check);
        self.current.1 |= check.status == Status::CouldNotRun;
        let deferred = self.deferred.iter().position(|deferred| deferred.id == check.id);
        match (check.status, deferred) {
            (Status::Fail, _) => {
                self.deferred.retain(|deferred| {
                    deferred.id != check.id || deferred.status == Status::CouldNotRun
                });
                *self.failures.entry(check.id.clone()).or_default() += 1;
                // An expected failure must not hide a later one with the same id that is not.
                if self.shown.insert((check.id.clone(), self.run.excuses(&check))) {
                    self.run.check(check);
                }
            }
            (Status::CouldNotRun, Some(index)) => self.deferred[index] = check,
            (Status::Warn, Some(index)) if self.deferred[index].status != Status::CouldNotRun => {
                self.deferred[index] = check
            }
            (status, None)
                if status == Status::CouldNotRun || !self.failures.contains_key(&check.id) =>
            {
                self.deferred.push(check)
            }
            _ => {}
        }
    }

    /// Reports a note, but only from the first run.
    pub(super) fn note(&self, label: &str, text: &str) {
        if self.runs() == 0 {
            self.run.note(label, text);
        }
    }

    fn runs(&self) -> u64 {
        self.passed + self.failed_seeds.len() as u64 + self.could_not_run
    }

    /// Records the `result` of one run. With `--repeat`, an error becomes a could-not-run check so
    /// that the next run can start.
    pub(super) fn end_run(&mut self, seed: u64, result: Result<(), Error>) -> Result<(), Error> {
        if !self.is_repeated {
            return result;
        }
        result.unwrap_or_else(|error| {
            self.check(Check::new("run/error", Status::CouldNotRun, error))
        });
        let label = match std::mem::take(&mut self.current) {
            (true, _) => {
                self.failed_seeds.push(seed);
                "failed"
            }
            (_, true) => {
                self.could_not_run += 1;
                "could not run"
            }
            _ => {
                self.passed += 1;
                "passed"
            }
        };
        self.run.print_status(&format!("run {}, with seed {seed}, {label}", self.runs()));
        Ok(())
    }

    /// Reports that `--max-time` ran out before the last `rounds` runs began.
    pub(super) fn skip_runs(&mut self, rounds: u32) {
        self.could_not_run += u64::from(rounds);
        let message = format!(
            "--max-time ran out with {rounds} of {} runs not tried. Raise it, or lower --repeat",
            self.runs()
        );
        self.check(Check::new("run/repeats", Status::CouldNotRun, message));
    }

    pub(super) fn report(mut self) {
        if !self.is_repeated {
            return;
        }
        std::mem::take(&mut self.deferred).into_iter().for_each(|check| self.run.check(check));
        let (runs, failed) = (self.runs(), self.failed_seeds.len() as u64);
        let mut lines = vec![format!(
            "{failed} of {runs} runs failed ({}%), {} passed and {} could not run",
            (failed * 100).div_ceil(runs.max(1)),
            self.passed,
            self.could_not_run
        )];
        lines.extend(
            self.failed_seeds
                .first()
                .map(|seed| format!("the first failing run used --seed {seed}")),
        );
        lines.extend(self.failures.iter().map(|(id, count)| format!("{id}: {count} of {runs}")));
        self.run.note("rate", lines.join("\n"));
        for (name, value) in [
            ("runs_count", runs),
            ("runs_passed_count", self.passed),
            ("runs_failed_count", failed),
            ("runs_unjudged_count", self.could_not_run),
        ] {
            self.run.count(name, value);
        }
    }
}
