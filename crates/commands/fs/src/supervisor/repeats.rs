//! Combines the runs of `--repeat` into one report: each check once, with its worst status, and the
//! failure rate.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use brownout_base::{Check, FLOOR_CHECK, Status};
use brownout_report::Run;

use crate::Result;

/// Collects the checks of repeated runs. Without `--repeat`, it passes each check straight on.
#[derive(Default)]
pub(crate) struct RepeatCheckCollector {
    is_repeated: bool,
    /// When the controls of the first run passed, which starts `--max-time`.
    started: Option<Instant>,
    /// The checks that have not failed so far, in order. They are reported after the last run.
    deferred: Vec<Check>,
    /// The number of runs in which each check failed, by its id.
    failures: BTreeMap<String, u32>,
    /// The id of each failure that has been reported, and whether it was expected.
    shown: HashSet<(String, bool)>,
    /// The result of the current run so far, if it has failed or could not run.
    current: Option<Status>,
    /// The result of each earlier run.
    results: Vec<Status>,
    first_failing_seed: Option<u64>,
}

impl RepeatCheckCollector {
    pub(super) fn new(is_repeated: bool) -> Self {
        Self { is_repeated, ..Self::default() }
    }

    /// Starts the clock of `--max-time`, unless an earlier run has started it.
    pub(super) fn start_clock(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    pub(super) fn time_spent(&self) -> Duration {
        self.started.map(|started| started.elapsed()).unwrap_or_default()
    }

    /// The number of runs of `--repeat` that have ended.
    pub(super) fn runs(&self) -> u64 {
        self.results.len() as u64
    }

    pub(super) fn has_shown_unexpected(&self, id: &str) -> bool {
        self.shown.contains(&(id.to_owned(), false))
    }

    pub(crate) fn check(&mut self, run: &Run, mut check: Check) {
        if check.status == Status::Skipped {
            run.mark_prefix_not_run(&check.id);
        }
        if !self.is_repeated {
            return run.check(check);
        }
        if check.status == Status::Fail {
            let is_expected = run.excuses(&check);
            if !is_expected {
                self.current = Some(Status::Fail);
            }
            self.deferred.retain(|old| old.id != check.id || old.status == Status::CouldNotRun);
            *self.failures.entry(check.id.clone()).or_default() += 1;
            // An expected failure must not hide a later one with the same id that is not.
            if self.shown.insert((check.id.clone(), is_expected)) {
                run.check(check);
            }
            return;
        }
        let could_not_run = check.status == Status::CouldNotRun;
        if could_not_run {
            self.current.get_or_insert(Status::CouldNotRun);
        }
        if could_not_run && check.id == FLOOR_CHECK {
            let text = "the suggested budget is for one run. Multiply a time by the --repeat count";
            check = check.note("next", text);
        }
        match self.deferred.iter_mut().find(|old| old.id == check.id) {
            Some(_) if check.status == Status::Skipped => {}
            Some(old) if check.status.severity() > old.status.severity() => *old = check,
            None if could_not_run || !self.failures.contains_key(&check.id) => {
                self.deferred.push(check);
            }
            _ => {}
        }
    }

    /// Records the `result` of one run. With `--repeat`, an error becomes a could-not-run check so
    /// that the next run can start.
    pub(super) fn end_run(&mut self, run: &Run, seed: u64, result: Result<()>) -> Result<()> {
        if !self.is_repeated {
            return result;
        }
        if let Err(error) = result {
            self.check(run, Check::new("run/error", Status::CouldNotRun, error));
        }
        let status = self.current.take().unwrap_or(Status::Pass);
        self.results.push(status);
        if status == Status::Fail {
            self.first_failing_seed.get_or_insert(seed);
        }
        run.print_status(&format!("run {}, with seed {seed}: {}", self.runs(), status.label()));
        Ok(())
    }

    /// Reports that `--max-time` ran out before the last `count` runs began.
    pub(super) fn skip_runs(&mut self, run: &Run, count: u32) {
        self.results.extend((0..count).map(|_| Status::CouldNotRun));
        let runs = self.runs();
        let message = format!(
            "--max-time ran out with {count} of {runs} runs not tried. Raise it, or lower --repeat"
        );
        self.check(run, Check::new("run/repeats", Status::CouldNotRun, message));
    }

    pub(super) fn report(&mut self, run: &Run) {
        if !self.is_repeated {
            return;
        }
        for check in self.deferred.drain(..) {
            run.check(check);
        }
        let runs = self.runs();
        let [passed, failed, could_not_run] = [Status::Pass, Status::Fail, Status::CouldNotRun]
            .map(|status| self.results.iter().filter(|result| **result == status).count() as u64);
        let percent = (failed * 100).div_ceil(runs.max(1));
        let mut lines = vec![format!(
            "{failed} of {runs} runs failed ({percent}%), {passed} passed and {could_not_run} could not run"
        )];
        if let Some(seed) = self.first_failing_seed {
            lines.push(format!("the first failing run used --seed {seed}"));
        }
        lines.extend(self.failures.iter().map(|(id, count)| format!("{id}: {count} of {runs}")));
        run.note("rate", lines.join("\n"));
        run.count("runs_count", runs);
        run.count("runs_passed_count", passed);
        run.count("runs_failed_count", failed);
        run.count("runs_unjudged_count", could_not_run);
    }
}
