//! Connects the [`Checker`] to the model's diagnosis, which asks for crash states to be evaluated.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_model::{DiagnosePhase, MAX_HANGS, Oracle, State, StateKey};
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::{BatchResult, Checker, has_passed};
use crate::check_result::Rejection;
use crate::execution::{CheckInput, CheckInputKey, Execution};
use crate::runner::{CheckMode, Runner};
use crate::{ConfirmedResult, Error, VerdictStore};

/// Evaluates the crash states of one execution for the model's diagnosis, using the [`Checker`].
pub(crate) struct ExecutionOracle<'a, 'b> {
    pub(crate) checker: &'a mut Checker<'b>,
    pub(crate) execution: &'a Execution,
}

impl Oracle for ExecutionOracle<'_, '_> {
    type Rejection = Rejection;
    type Error = Error;

    fn evaluate(
        &mut self,
        states: &[&(StateKey, State)],
        phase: DiagnosePhase,
    ) -> Result<Vec<Option<Rejection>>, Error> {
        let keys: Vec<CheckInputKey> =
            states.iter().map(|(key, _)| self.execution.key_of(*key)).collect();
        // A lying sync voids the acknowledgements, so states that differ only in them share a key.
        let mut queued = FxHashSet::with_capacity_and_hasher(states.len(), FxBuildHasher);
        let unchecked: Vec<(CheckInputKey, &State)> = (keys.iter().zip(states))
            .filter(|(key, _)| !self.checker.cache.contains_key(key) && queued.insert(**key))
            .map(|(key, (_, state))| (*key, state))
            .collect();
        if !unchecked.is_empty() {
            self.checker.check_batch(self.execution, &unchecked, phase)?;
        }
        let confirmed =
            |key: &CheckInputKey| {
                Some(
                    self.checker.cache.get(key)?.as_ref().and_then(|cached| {
                        cached.rejection_against(self.execution.expected_outcome())
                    }),
                )
            };
        Ok(keys.iter().map_while(confirmed).collect())
    }

    fn expect_more(&mut self, states: u64) {
        let shards = self.checker.store.and_then(VerdictStore::shard_count).unwrap_or(1);
        self.checker.states_to_come = states / u64::from(shards);
    }

    fn selects(&self, position: u64) -> bool {
        self.checker.store.is_none_or(|store| store.owns(position))
    }

    fn is_cached(&self, state: StateKey) -> bool {
        self.checker.is_checked(self.execution.key_of(state))
    }

    fn cached_rejection(&self, state: StateKey) -> Option<Rejection> {
        let cached = self.checker.cache.get(&self.execution.key_of(state))?;
        cached.as_ref()?.rejection_against(self.execution.expected_outcome())
    }

    fn is_hang(&self, rejection: &Rejection) -> bool {
        rejection.is_hang()
    }

    fn is_out_of_time(&self) -> bool {
        self.checker.is_stage_expired() || has_passed(self.checker.pause_at)
    }
}

impl Checker<'_> {
    /// Checks `states` of `execution` and caches the results, until time runs out or too many have
    /// hung.
    fn check_batch(
        &mut self,
        execution: &Execution,
        states: &[(CheckInputKey, &State)],
        phase: DiagnosePhase,
    ) -> Result<(), Error> {
        self.show_progress(phase, states.len());
        // Once hangs are known to be real, a state that hangs is not retried with a longer timeout.
        let retries_hangs =
            self.hangs < if phase == DiagnosePhase::Explaining { 1 } else { MAX_HANGS };
        let (timeout, run_deadline, hangs) =
            (self.step_timeout, self.run_deadline, AtomicUsize::new(0));
        let pause: OnceLock<Instant> = self.pause_at.map_or_else(OnceLock::new, OnceLock::from);
        let deadline = self.stage_deadline;
        let is_late = || has_passed(deadline) || has_passed(pause.get().copied());
        if phase == DiagnosePhase::Exploring && is_late() {
            return Ok(());
        }
        let should_stop = || {
            hangs.load(Ordering::Relaxed) >= MAX_HANGS
                || (phase == DiagnosePhase::Exploring && is_late())
        };
        let store = self.store;
        // A merge counts every result that a shard stores as an explored state, so a shard must not
        // store the states that it checks while shrinking.
        let writable_store = store
            .filter(|store| phase == DiagnosePhase::Exploring || store.shard_count().is_none());
        let BatchResult { results, error } =
            self.run_parallel(states, should_stop, |runner, (key, state)| {
                let stored = store.and_then(|store| store.get(*key));
                let is_reused = stored.is_some();
                let confirmed = match stored {
                    Some(result) => result,
                    None => check_and_confirm(
                        runner,
                        &execution.check_input(state),
                        timeout,
                        retries_hangs,
                        run_deadline,
                    )
                    .inspect(|result| {
                        writable_store
                            .iter()
                            .for_each(|writable_store| writable_store.insert(*key, result))
                    })?,
                };
                hangs.fetch_add(usize::from(confirmed.is_hang()), Ordering::Relaxed);
                // After the first failure, explore for only half of the remaining time. The rest is for
                // explaining the failure.
                if let Some(run_deadline) =
                    run_deadline.filter(|_| confirmed.result.rejection.is_some())
                {
                    let now = Instant::now();
                    pause.get_or_init(|| now + run_deadline.saturating_duration_since(now) / 2);
                }
                Ok((confirmed, is_reused))
            });
        self.pause_at = pause.into_inner();
        // The results are in order, so stopping at the same hang gives the same answer on any
        // number of cores.
        let before = self.hangs;
        for (index, (confirmed, is_reused)) in results {
            let (key, state) = &states[index];
            if self.hangs - before == MAX_HANGS {
                break;
            }
            self.hangs += usize::from(confirmed.is_hang());
            self.counts.checked += 1;
            self.counts.reused += u64::from(is_reused);
            self.counts.flakes.extend(confirmed.flaky_rejection);
            if phase == DiagnosePhase::Exploring {
                self.counts.add_explored(&confirmed.result);
                let is_refused = confirmed.result.is_rejected_or_refused()
                    && confirmed.result.rejection.is_none();
                self.counts.refused_after_ack +=
                    u64::from(is_refused && !execution.acks(state.acked).is_empty());
            }
            let is_plain =
                confirmed.result.outcome.is_none() && confirmed.result.rejection.is_none();
            self.cache.insert(*key, (!is_plain).then(|| Box::new(confirmed.result)));
        }
        match error {
            Some(Error::OutOfTime) if phase == DiagnosePhase::Exploring => Ok(()),
            error => error.map_or(Ok(()), Err),
        }
    }

    fn show_progress(&mut self, phase: DiagnosePhase, batch: usize) {
        if matches!(self.progress, Some((None, _))) {
            return;
        }
        let remaining =
            Some(batch as u64 + self.states_to_come).filter(|_| self.stage_deadline.is_none());
        let (label, remaining) = match phase {
            DiagnosePhase::Exploring => ("checking states", remaining),
            DiagnosePhase::Explaining => ("shrinking failures", None),
            DiagnosePhase::VerifyingFix => ("verifying the fix", remaining),
        };
        self.progress.take_if(|(current, _)| *current != Some(phase));
        if self.progress.is_none() {
            self.progress =
                self.reporter.0.progress(label, remaining).map(|progress| (Some(phase), progress));
        }
        self.progress
            .as_ref()
            .zip(remaining)
            .inspect(|((_, progress), remaining)| progress.set_remaining(*remaining));
    }
}

/// Checks `input`, and checks it again if it is rejected. The second result stands, unless the time
/// limit expires before the second check.
fn check_and_confirm(
    runner: &mut dyn Runner,
    input: &CheckInput,
    timeout: Duration,
    retries_hangs: bool,
    run_deadline: Option<Instant>,
) -> Result<ConfirmedResult, Error> {
    let first = runner.check(input, CheckMode::Full, timeout)?;

    let Some(rejection) =
        first.rejection.clone().filter(|rejection| retries_hangs || !rejection.is_hang())
    else {
        return Ok(ConfirmedResult { result: first, flaky_rejection: None });
    };
    if has_passed(run_deadline) {
        // A hang may be mere slowness, and a check may fail only under the tracer. Neither can be
        // trusted without a second try.
        return match rejection.is_hang() || runner.stop_monitoring() {
            true => Err(Error::OutOfTime),
            false => Ok(ConfirmedResult { result: first, flaky_rejection: None }),
        };
    }
    let second = runner.check_unmonitored(input, timeout.saturating_mul(2))?;
    // The check is not flaky if the tracer made it fail, or if it only needed more time.
    let flaky = second.rejection.is_none() && !runner.stop_monitoring() && !rejection.is_hang();
    Ok(ConfirmedResult { result: second, flaky_rejection: flaky.then_some(rejection) })
}
