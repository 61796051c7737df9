//! Judges states on all cores, and remembers every verdict.

mod oracle;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_model::Stage;

use rustc_hash::FxHashMap;

pub(crate) use self::oracle::Case;
pub use self::oracle::MOST_HANGS;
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

/// Judges states with a crew, and remembers every verdict.
pub struct Checker<'a> {
    pub(crate) terms: Terms<'a>,
    workers: Crew<'a>,
    /// How long a recovery or a check may take.
    pub limit: Duration,
    /// When to stop looking for failures.
    pub(crate) deadline: Option<Instant>,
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
    /// How many of all that were judged had their ruling from another run.
    pub(crate) recalled: u64,
    /// How many states were for other shards.
    pub(crate) left_to_others: u64,
}

impl Tally {
    pub(crate) fn add_explored(&mut self, judgement: &Judgement) {
        self.explored += 1;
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
    pub fn worker(&mut self) -> &mut dyn Worker {
        &mut *self.workers[0]
    }

    /// Judges `exhibit` once, with nothing else running.
    pub fn once(&mut self, exhibit: &Exhibit, procedure: Procedure) -> Result<Judgement, Error> {
        match procedure {
            Procedure::Full => self.workers[0].examine_plainly(exhibit, self.limit),
            _ => self.workers[0].examine(exhibit, procedure, self.limit),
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

    pub(crate) fn is_out_of_time(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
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

    /// Does `work` for `items` on all cores, until it is time to `halt`. Returns what came of
    /// the first one or more, in order.
    pub(crate) fn share_out<T: Sync, R: Send>(
        &mut self,
        items: &[T],
        halt: impl Fn() -> bool + Sync,
        work: impl Fn(&mut dyn Worker, &T) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let (started, next, progress) =
            (Instant::now(), AtomicUsize::new(0), self.progress.as_ref());
        let shift = |worker: &mut dyn Worker| -> Result<Vec<(usize, R)>, Error> {
            let mut done = Vec::new();
            while next.load(Ordering::Relaxed) == 0 || !halt() {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(item) = items.get(index) else { break };
                done.push((
                    index,
                    work(worker, item)
                        .inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?,
                ));
                progress.inspect(|(_, progress)| progress.advance());
            }
            Ok(done)
        };
        let shares: Result<Vec<Vec<(usize, R)>>, Error> = match &mut self.workers[..] {
            [only] => shift(&mut **only).map(|done| vec![done]),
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
        let mut done: Vec<(usize, R)> = shares?.into_iter().flatten().collect();
        done.sort_unstable_by_key(|(index, _)| *index);
        self.tally.busy += started.elapsed();
        Ok(done.into_iter().map(|(_, result)| result).collect())
    }

    /// As [`Self::share_out`], until the deadline.
    pub(crate) fn in_time<T: Sync, R: Send>(
        &mut self,
        items: &[T],
        work: impl Fn(&mut dyn Worker, &T) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let deadline = self.deadline;
        self.share_out(items, || deadline.is_some_and(|deadline| Instant::now() >= deadline), work)
    }
}
