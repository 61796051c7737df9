//! Judges states on all cores, and remembers every verdict.

mod oracle;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_model::Stage;
use rustc_hash::FxHashMap;

pub(crate) use self::oracle::Case;
use crate::episode::{Exhibit, ExhibitKey};
use crate::outcome::{Class, Judgement, Rejection};
use crate::worker::{Procedure, Worker};
use crate::{Crew, Error, Memory, Progress, Terms, Voice};

/// How long a step may take on the uncrashed state, unless the user says.
const FIRST_LIMIT: Duration = Duration::from_secs(120);
/// After that it may take this many times as long as it did there, and at least this long.
const LIMIT_FACTOR: u32 = 20;
const LEAST_LIMIT: Duration = Duration::from_secs(5);
/// How often a finding is checked again with nothing else running, and how often if the check has
/// been seen to change its mind.
const CONFIRMATIONS: [u32; 2] = [1, 10];

/// When a run that took `usual` has hung.
pub fn hang_limit(usual: Duration) -> Duration {
    usual.saturating_mul(LIMIT_FACTOR).max(LEAST_LIMIT)
}

/// Whether there is a `deadline`, and it has passed.
pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// What came of work that was shared out.
pub(crate) struct Finished<R> {
    /// The results, each with the index of its item, in order.
    pub(crate) results: Vec<(usize, R)>,
    /// The error that ended the work early.
    pub(crate) error: Option<Error>,
}

impl<R> Finished<R> {
    /// The results of the first items, up to the first that has none. Running out of time is no error.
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

/// Judges states with a crew, and remembers every verdict.
pub struct Checker<'a> {
    pub(crate) terms: Terms<'a>,
    workers: Crew<'a>,
    /// How long a recovery or a check may take.
    pub limit: Duration,
    /// When to stop looking for failures.
    pub(crate) deadline: Option<Instant>,
    /// When to pause the current exploration, so that there is time to explain its failures.
    pub(crate) pause: Option<Instant>,
    /// When the user's time ends. No step starts after it.
    pub(crate) end: Option<Instant>,
    pub(crate) memory: Option<&'a dyn Memory>,
    voice: Voice<'a>,
    /// A bar with no stage stays until it is taken down.
    progress: Option<(Option<Stage>, Box<dyn Progress>)>,
    /// How many states may follow the next batch.
    to_come: u64,
    /// None stands for a plain pass, of which there may be millions.
    known: FxHashMap<ExhibitKey, Option<Box<Judgement>>>,
    hangs: usize,
    pub(crate) tally: Tally,
}

#[derive(Default)]
pub(crate) struct Tally {
    /// The time spent judging states.
    pub(crate) busy: Duration,
    /// What the check said of states that it accepted on another try.
    pub(crate) flakes: Vec<Rejection>,
    /// How many states have been judged, and how many of them in looking for failures.
    pub(crate) judged: u64,
    pub(crate) explored: u64,
    /// How many of the latter were rejected, and were of each class.
    pub(crate) rejected: u64,
    pub(crate) classes: BTreeMap<Class, u64>,
    /// How many were refused, as is allowed, though something had been acknowledged.
    pub(crate) refused_late: u64,
    /// The first doubt of the built-in rule.
    pub(crate) doubt: Option<String>,
    /// How many of all that were judged had their ruling from another run.
    pub(crate) recalled: u64,
    /// How many states were for other shards.
    pub(crate) left_to_others: u64,
}

impl Tally {
    pub(crate) fn add_explored(&mut self, judgement: &Judgement) {
        self.explored += 1;
        self.doubt = self.doubt.take().or_else(|| judgement.doubt.clone());
        self.rejected += u64::from(judgement.rejection.is_some());
        judgement
            .class
            .iter()
            .for_each(|class| *self.classes.entry(class.clone()).or_default() += 1);
    }
}

impl<'a> Checker<'a> {
    /// One for `workers`, of which there is at least one.
    pub fn new(workers: Crew<'a>, terms: Terms<'a>, voice: Voice<'a>) -> Self {
        Self {
            terms,
            workers,
            limit: terms.timeout.unwrap_or(FIRST_LIMIT),
            deadline: None,
            pause: None,
            end: None,
            memory: None,
            voice,
            progress: None,
            to_come: 0,
            known: FxHashMap::default(),
            hangs: 0,
            tally: Tally::default(),
        }
    }

    /// A worker, for something to be done with nothing else running.
    pub fn worker(&mut self) -> Result<&mut dyn Worker, Error> {
        if self.has_ended() { Err(Error::OutOfTime) } else { Ok(&mut *self.workers[0]) }
    }

    /// Judges `exhibit` once, with nothing else running.
    pub fn once(&mut self, exhibit: &Exhibit, procedure: Procedure) -> Result<Judgement, Error> {
        let limit = self.limit;
        match procedure {
            Procedure::Full => self.worker()?.examine_plainly(exhibit, limit),
            _ => self.worker()?.examine(exhibit, procedure, limit),
        }
    }

    /// Sets the time limit from how long the last state took, unless the user has set it.
    pub(crate) fn calibrate(&mut self) {
        if self.terms.timeout.is_none() {
            self.limit = hang_limit(self.workers[0].slowest_step());
        }
    }

    /// Whether `exhibit`, which was rejected, is so every time that it is checked alone. It should
    /// have the `class`, if there is one.
    pub(crate) fn confirms(
        &mut self,
        exhibit: &Exhibit,
        class: Option<&Class>,
        rejection: &Rejection,
    ) -> Result<bool, Error> {
        for _ in
            0..CONFIRMATIONS[usize::from(!self.tally.flakes.is_empty() && !rejection.is_hang())]
        {
            if self.once(exhibit, Procedure::Full)?.against(class).is_none() {
                self.tally.flakes.push(rejection.clone());
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn rejects(&self, key: ExhibitKey) -> bool {
        self.known
            .get(&key)
            .and_then(Option::as_ref)
            .is_some_and(|judgement| judgement.rejection.is_some())
    }

    pub(crate) fn class_of(&self, key: ExhibitKey) -> Option<Class> {
        self.known.get(&key)?.as_ref()?.class.clone()
    }

    pub(crate) fn has_judged(&self, key: ExhibitKey) -> bool {
        self.known.contains_key(&key)
    }

    /// Whether the current stage has used its time.
    pub(crate) fn is_out_of_time(&self) -> bool {
        has_passed(self.deadline)
    }

    /// Whether the whole run has used its time.
    pub(crate) fn has_ended(&self) -> bool {
        has_passed(self.end)
    }

    /// Shows a bar that counts what [`Self::share_out`] does, until [`Self::rest`].
    pub(crate) fn announce(&mut self, what: &str) {
        self.progress = None;
        self.progress = self.voice.0.progress(what, None).map(|progress| (None, progress));
    }

    /// Hides the progress bar while `print` runs.
    pub(crate) fn aside(&self, print: impl FnOnce()) {
        match &self.progress {
            Some((_, progress)) => progress.aside(Box::new(print)),
            None => print(),
        }
    }

    /// Takes the progress bar down, so that reports can be printed.
    pub(crate) fn rest(&mut self) {
        self.progress = None;
    }

    /// Does `work` for `items` in order on all cores. It stops at an error, at the end of the
    /// user's time, or after the first item once it is time to `halt`.
    pub(crate) fn share_out<T: Sync, R: Send>(
        &mut self,
        items: &[T],
        halt: impl Fn() -> bool + Sync,
        work: impl Fn(&mut dyn Worker, &T) -> Result<R, Error> + Sync,
    ) -> Finished<R> {
        let (started, next) = (Instant::now(), AtomicUsize::new(0));
        let (progress, end) = (self.progress.as_ref(), self.end);
        let shift = |worker: &mut dyn Worker| -> Finished<R> {
            let mut done = Finished { results: Vec::new(), error: None };
            while next.load(Ordering::Relaxed) == 0 || !halt() {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(item) = items.get(index) else { break };
                match if has_passed(end) { Err(Error::OutOfTime) } else { work(worker, item) } {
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
        let shares: Vec<Finished<R>> = match &mut self.workers[..] {
            [only] => vec![shift(&mut **only)],
            workers => std::thread::scope(|scope| {
                let threads: Vec<_> = workers
                    .iter_mut()
                    .take(items.len())
                    .map(|worker| scope.spawn(|| shift(&mut **worker)))
                    .collect();
                threads
                    .into_iter()
                    .map(|thread| {
                        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    })
                    .collect()
            }),
        };
        let mut all = Finished { results: Vec::new(), error: None };
        for share in shares {
            all.results.extend(share.results);
            // Running out of time must not hide a real error.
            if matches!(all.error, None | Some(Error::OutOfTime)) {
                all.error = share.error.or(all.error);
            }
        }
        all.results.sort_unstable_by_key(|(index, _)| *index);
        self.tally.busy += started.elapsed();
        all
    }

    /// As [`Self::share_out`], until the stage's deadline. Returns the results of the first items.
    pub(crate) fn in_time<T: Sync, R: Send>(
        &mut self,
        items: &[T],
        work: impl Fn(&mut dyn Worker, &T) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let deadline = self.deadline;
        self.share_out(items, || has_passed(deadline), work).into_prefix()
    }
}
