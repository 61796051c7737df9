//! The [`Checker`], which checks crash states in parallel and caches every result.

mod oracle;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_model::DiagnosePhase;
use rustc_hash::FxHashMap;

pub(crate) use self::oracle::ExecutionOracle;
use crate::check_result::{CheckResult, RecoveryOutcome, Rejection};
use crate::execution::{CheckInput, CheckInputKey};
use crate::runner::{CheckMode, Runner};
use crate::{CheckConfig, Error, ProgressBar, ReporterRef, VerdictStore, WorkerPool};

/// The default time limit for a step on the uncrashed state, before its usual time is known.
const INITIAL_STEP_TIMEOUT: Duration = Duration::from_secs(120);
/// A step has hung once it takes this many times its usual time, and at least `MIN_HANG_TIMEOUT`.
const HANG_FACTOR: u32 = 20;
const MIN_HANG_TIMEOUT: Duration = Duration::from_secs(5);
/// How many times a finding is checked again with nothing else running: normally, and once the
/// check has been seen to be flaky.
const RECHECK_COUNTS: [u32; 2] = [1, 10];

/// The time after which a step that usually takes `usual` counts as hung.
pub fn hang_timeout(usual: Duration) -> Duration {
    usual.saturating_mul(HANG_FACTOR).max(MIN_HANG_TIMEOUT)
}

/// Whether there is a `deadline`, and it has passed.
pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// The results of running a function on many items in parallel.
pub(crate) struct BatchResult<R> {
    /// Each result with the index of its item, sorted by index.
    pub(crate) results: Vec<(usize, R)>,
    /// The error that stopped the work early, if any.
    pub(crate) error: Option<Error>,
}

impl<R> BatchResult<R> {
    /// The results in order, up to the first item that has no result. Running out of time is not an
    /// error here.
    pub(crate) fn into_prefix(self) -> Result<Vec<R>, Error> {
        match self.error {
            None | Some(Error::OutOfTime) => Ok((0..)
                .zip(self.results)
                .map_while(|(wanted, (index, result))| (index == wanted).then_some(result))
                .collect()),
            Some(error) => Err(error),
        }
    }
}

/// Checks crash states on a pool of runners, and caches every result.
pub struct Checker<'a> {
    pub(crate) config: CheckConfig<'a>,
    runners: WorkerPool<'a>,
    /// The time limit for one recovery or one check.
    pub step_timeout: Duration,
    /// When the current stage must stop looking for failures.
    pub(crate) stage_deadline: Option<Instant>,
    /// When to pause the current exploration, so that time remains to explain its failures.
    pub(crate) pause_at: Option<Instant>,
    /// When `--max-time` expires. No step starts after this.
    pub(crate) run_deadline: Option<Instant>,
    pub(crate) store: Option<&'a dyn VerdictStore>,
    reporter: ReporterRef<'a>,
    /// The progress bar and the phase that it shows. A bar with no phase stays until it is cleared.
    progress: Option<(Option<DiagnosePhase>, Box<dyn ProgressBar>)>,
    /// The number of states that may follow the next batch, for the progress bar.
    states_to_come: u64,
    /// The result of each checked state. A pass with no outcome is stored as `None` to save memory,
    /// since there may be millions.
    cache: FxHashMap<CheckInputKey, Option<Box<CheckResult>>>,
    hangs: usize,
    pub(crate) counts: StateCounts,
}

/// Running totals for the crash states that have been checked.
#[derive(Default)]
pub(crate) struct StateCounts {
    /// The time spent running the user's steps.
    pub(crate) busy: Duration,
    /// The rejections of states that were then accepted on another try.
    pub(crate) flakes: Vec<Rejection>,
    /// The number of states checked, including those for shrinking failures and verifying fixes.
    pub(crate) checked: u64,
    /// The number of states checked while searching for failures.
    pub(crate) explored: u64,
    /// The number of explored states that were rejected.
    pub(crate) rejected: u64,
    /// The number of explored states with each recovery outcome.
    pub(crate) outcomes: BTreeMap<RecoveryOutcome, u64>,
    /// The number of states that ended in an allowed refusal although they had acknowledgements.
    pub(crate) refused_after_ack: u64,
    /// The reason for the first state that the built-in rule could not decide.
    pub(crate) undecidable: Option<String>,
    /// The number of checked states whose result came from another run's [`VerdictStore`].
    pub(crate) reused: u64,
    /// The number of states that were skipped because they belong to other shards.
    pub(crate) in_other_shards: u64,
}

impl StateCounts {
    pub(crate) fn add_explored(&mut self, result: &CheckResult) {
        self.explored += 1;
        self.undecidable = self.undecidable.take().or_else(|| result.undecidable.clone());
        self.rejected += u64::from(result.rejection.is_some());
        result
            .outcome
            .iter()
            .for_each(|outcome| *self.outcomes.entry(outcome.clone()).or_default() += 1);
    }
}

impl<'a> Checker<'a> {
    /// Creates a checker. `runners` must not be empty.
    pub fn new(
        runners: WorkerPool<'a>,
        config: CheckConfig<'a>,
        reporter: ReporterRef<'a>,
    ) -> Self {
        Self {
            config,
            runners,
            step_timeout: config.timeout.unwrap_or(INITIAL_STEP_TIMEOUT),
            stage_deadline: None,
            pause_at: None,
            run_deadline: None,
            store: None,
            reporter,
            progress: None,
            states_to_come: 0,
            cache: FxHashMap::default(),
            hangs: 0,
            counts: StateCounts::default(),
        }
    }

    /// Borrows one runner, to run a step with nothing else running.
    pub fn runner(&mut self) -> Result<&mut dyn Runner, Error> {
        if self.is_run_expired() { Err(Error::OutOfTime) } else { Ok(&mut *self.runners[0]) }
    }

    /// Checks `input` once, with nothing else running and without using the cache.
    pub fn check_once(
        &mut self,
        input: &CheckInput,
        mode: CheckMode,
    ) -> Result<CheckResult, Error> {
        let timeout = self.step_timeout;
        match mode {
            CheckMode::Full => self.runner()?.check_unmonitored(input, timeout),
            _ => self.runner()?.check(input, mode, timeout),
        }
    }

    /// Derives the step timeout from how long the last state took, unless the user has set one.
    pub(crate) fn calibrate_timeout(&mut self) {
        if self.config.timeout.is_none() {
            self.step_timeout = hang_timeout(self.runners[0].slowest_step());
        }
    }

    /// Checks the rejected `input` again with nothing else running, and returns whether it is
    /// rejected every time. An outcome other than `outcome` counts as a rejection.
    pub(crate) fn confirm_rejection(
        &mut self,
        input: &CheckInput,
        outcome: Option<&RecoveryOutcome>,
        rejection: &Rejection,
    ) -> Result<bool, Error> {
        for _ in
            0..RECHECK_COUNTS[usize::from(!self.counts.flakes.is_empty() && !rejection.is_hang())]
        {
            if self.check_once(input, CheckMode::Full)?.rejection_against(outcome).is_none() {
                self.counts.flakes.push(rejection.clone());
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn is_rejected(&self, key: CheckInputKey) -> bool {
        self.cache
            .get(&key)
            .and_then(Option::as_ref)
            .is_some_and(|result| result.rejection.is_some())
    }

    pub(crate) fn outcome_of(&self, key: CheckInputKey) -> Option<RecoveryOutcome> {
        self.cache.get(&key)?.as_ref()?.outcome.clone()
    }

    pub(crate) fn is_checked(&self, key: CheckInputKey) -> bool {
        self.cache.contains_key(&key)
    }

    /// Whether the current stage has used up its share of the time.
    pub(crate) fn is_stage_expired(&self) -> bool {
        has_passed(self.stage_deadline)
    }

    /// Whether `--max-time` has expired for the whole run.
    pub(crate) fn is_run_expired(&self) -> bool {
        has_passed(self.run_deadline)
    }

    /// Shows a progress bar that counts the items of [`Self::run_parallel`], until
    /// [`Self::clear_progress`].
    pub(crate) fn start_progress(&mut self, label: &str) {
        self.progress = None;
        self.progress = self.reporter.0.progress(label, None).map(|progress| (None, progress));
    }

    /// Hides the progress bar while `print` runs.
    pub(crate) fn suspend_progress(&self, print: impl FnOnce()) {
        match &self.progress {
            Some((_, progress)) => progress.suspend(Box::new(print)),
            None => print(),
        }
    }

    /// Removes the progress bar, so that reports can be printed.
    pub(crate) fn clear_progress(&mut self) {
        self.progress = None;
    }

    /// Runs `work` on each of `items`, in order, on all runners. Stops at an error, when
    /// `--max-time` expires, or when `should_stop` returns true. `should_stop` never prevents the
    /// first item.
    pub(crate) fn run_parallel<T: Sync, R: Send>(
        &mut self,
        items: &[T],
        should_stop: impl Fn() -> bool + Sync,
        work: impl Fn(&mut dyn Runner, &T) -> Result<R, Error> + Sync,
    ) -> BatchResult<R> {
        let (started, next) = (Instant::now(), AtomicUsize::new(0));
        let (progress, deadline) = (self.progress.as_ref(), self.run_deadline);
        let run_items = |runner: &mut dyn Runner| -> BatchResult<R> {
            let mut done = BatchResult { results: Vec::new(), error: None };
            while next.load(Ordering::Relaxed) == 0 || !should_stop() {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(item) = items.get(index) else { break };
                match if has_passed(deadline) { Err(Error::OutOfTime) } else { work(runner, item) }
                {
                    Ok(result) => done.results.push((index, result)),
                    Err(error) => {
                        next.store(items.len(), Ordering::Relaxed);
                        done.error = Some(error);
                        break;
                    }
                }
                if let Some((_, progress)) = progress {
                    progress.advance();
                }
            }
            done
        };
        let parts: Vec<BatchResult<R>> = match &mut self.runners[..] {
            [only] => vec![run_items(&mut **only)],
            runners => std::thread::scope(|scope| {
                let threads: Vec<_> = runners
                    .iter_mut()
                    .take(items.len())
                    .map(|runner| scope.spawn(|| run_items(&mut **runner)))
                    .collect();
                threads
                    .into_iter()
                    .map(|thread| {
                        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    })
                    .collect()
            }),
        };
        let mut all = BatchResult { results: Vec::new(), error: None };
        for part in parts {
            all.results.extend(part.results);
            // Running out of time must not hide a real error.
            if matches!(all.error, None | Some(Error::OutOfTime)) {
                all.error = part.error.or(all.error);
            }
        }
        all.results.sort_unstable_by_key(|(index, _)| *index);
        self.counts.busy += started.elapsed();
        all
    }

    /// Like [`Self::run_parallel`], but stops at the stage's deadline. Returns the results of the
    /// leading items that finished.
    pub(crate) fn run_until_deadline<T: Sync, R: Send>(
        &mut self,
        items: &[T],
        work: impl Fn(&mut dyn Runner, &T) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let deadline = self.stage_deadline;
        self.run_parallel(items, || has_passed(deadline), work).into_prefix()
    }
}
