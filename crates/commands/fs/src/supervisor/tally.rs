//! Makes one report of repeated runs: each check once, at its worst, and the rate of failure.

use std::collections::{BTreeMap, HashSet};

use brownout_base::{Check, Status};
use brownout_report::Run;

use crate::Error;

pub(super) struct Tally<'a> {
    run: &'a Run,
    is_repeated: bool,
    /// The checks that have not failed yet, in order.
    held: Vec<Check>,
    /// By id, the number of runs in which it failed.
    failures: BTreeMap<String, u32>,
    /// The id of each failure that has been reported, and whether it was expected.
    shown: HashSet<(String, bool)>,
    /// The worst of this run so far: whether a check failed, and whether one could not run.
    this: (bool, bool),
    passed: u64,
    /// The seeds of the runs that failed.
    failed: Vec<u64>,
    unjudged: u64,
}

impl<'a> Tally<'a> {
    pub(super) fn new(run: &'a Run, repeat: u32) -> Self {
        Self {
            run,
            is_repeated: repeat > 1,
            held: Vec::new(),
            failures: BTreeMap::new(),
            shown: HashSet::new(),
            this: (false, false),
            passed: 0,
            failed: Vec::new(),
            unjudged: 0,
        }
    }

    pub(super) fn has_shown_unexpected(&self, id: &str) -> bool {
        self.shown.contains(&(id.to_owned(), false))
    }

    pub(super) fn check(&mut self, mut check: Check) {
        if check.status == Status::Skipped {
            self.run.leave_out(&check.id);
        }
        if !self.is_repeated {
            return self.run.check(check);
        }
        if check.status == Status::CouldNotRun && check.message.contains("Raise --max-time to") {
            check = check.note("next", "that is for one run. Multiply it by --repeat");
        }
        self.this.0 |= check.status == Status::Fail && !self.run.excuses(&check);
        self.this.1 |= check.status == Status::CouldNotRun;
        let held = self.held.iter().position(|held| held.id == check.id);
        match (check.status, held) {
            (Status::Fail, _) => {
                self.held.retain(|held| held.id != check.id || held.status == Status::CouldNotRun);
                *self.failures.entry(check.id.clone()).or_default() += 1;
                // An expected failure must not hide a later one with the same id that is not.
                if self.shown.insert((check.id.clone(), self.run.excuses(&check))) {
                    self.run.check(check);
                }
            }
            (Status::CouldNotRun, Some(index)) => self.held[index] = check,
            (Status::Warn, Some(index)) if self.held[index].status != Status::CouldNotRun => {
                self.held[index] = check
            }
            (status, None)
                if status == Status::CouldNotRun || !self.failures.contains_key(&check.id) =>
            {
                self.held.push(check)
            }
            _ => {}
        }
    }

    /// Only the first run's notes are shown.
    pub(super) fn note(&self, label: &str, text: &str) {
        if self.runs() == 0 {
            self.run.note(label, text);
        }
    }

    fn runs(&self) -> u64 {
        self.passed + self.failed.len() as u64 + self.unjudged
    }

    /// Returns what `ended` a run, unless others are to follow it.
    pub(super) fn end_round(&mut self, seed: u64, ended: Result<(), Error>) -> Result<(), Error> {
        if !self.is_repeated {
            return ended;
        }
        ended.unwrap_or_else(|error| {
            self.check(Check::new("run/error", Status::CouldNotRun, error))
        });
        let outcome = match std::mem::take(&mut self.this) {
            (true, _) => {
                self.failed.push(seed);
                "failed"
            }
            (_, true) => {
                self.unjudged += 1;
                "could not run"
            }
            _ => {
                self.passed += 1;
                "passed"
            }
        };
        self.run.status(&format!("run {}, with seed {seed}, {outcome}", self.runs()));
        Ok(())
    }

    /// Reports that `--max-time` ended before the last `rounds` runs began.
    pub(super) fn skip_rounds(&mut self, rounds: u32) {
        self.unjudged += u64::from(rounds);
        let message = format!(
            "--max-time ended with {rounds} of {} runs not tried. Raise it, or lower --repeat",
            self.runs()
        );
        self.check(Check::new("run/repeats", Status::CouldNotRun, message));
    }

    pub(super) fn sum_up(mut self) {
        if !self.is_repeated {
            return;
        }
        std::mem::take(&mut self.held).into_iter().for_each(|check| self.run.check(check));
        let (runs, failed) = (self.runs(), self.failed.len() as u64);
        let mut lines = vec![format!(
            "{failed} of {runs} runs failed ({}%), {} passed and {} could not run",
            (failed * 100).div_ceil(runs.max(1)),
            self.passed,
            self.unjudged
        )];
        lines
            .extend(self.failed.first().map(|seed| format!("the first to fail had --seed {seed}")));
        lines.extend(self.failures.iter().map(|(id, count)| format!("{id}: {count} of {runs}")));
        self.run.note("rate", lines.join("\n"));
        for (name, value) in [
            ("runs_count", runs),
            ("runs_passed_count", self.passed),
            ("runs_failed_count", failed),
            ("runs_unjudged_count", self.unjudged),
        ] {
            self.run.count(name, value);
        }
    }
}
