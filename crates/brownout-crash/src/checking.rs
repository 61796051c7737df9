//! Judges states with the user's recovery and check, on all cores.

mod worker;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_core::{Progress, Run};
use brownout_model::{Oracle, Stage, State, Timeline};
use brownout_sys::{Ending, KeeperError};

use self::worker::{Bench, Worker};
pub(crate) use self::worker::{Procedure, Rejection};
use crate::Error;
use crate::command::Steps;
use crate::rule::Rule;
use crate::site::Site;

/// How long a step may take on the uncrashed state, unless the user says.
const FIRST_LIMIT: Duration = Duration::from_secs(120);
/// After that it may take this many times as long as it did there, and at least this long.
const LIMIT_FACTOR: u32 = 20;
const LEAST_LIMIT: Duration = Duration::from_secs(5);
/// Each hang costs its whole time limit, so an exploration ends at this many.
const MOST_HANGS: usize = 2;
/// How often a finding is checked again with nothing else running, and how often if the check has
/// been seen to change its mind.
const CONFIRMATIONS: [u32; 2] = [1, 10];

pub(crate) struct Checker<'a> {
    bench: Bench<'a>,
    workers: Vec<Worker>,
    limit_is_fixed: bool,
    run: &'a Run,
    progress: Option<(Stage, Progress)>,
    /// How many states may follow the next batch.
    to_come: u64,
    /// The time spent judging states.
    pub(crate) busy: Duration,
    /// What the check said of states that it accepted on another try.
    pub(crate) flakes: Vec<Rejection>,
    /// How many states have been judged.
    pub(crate) judged: u64,
    hangs: usize,
}

enum Verdict {
    Accepted,
    Rejected(Rejection),
    Flaky(Rejection),
}

impl<'a> Checker<'a> {
    pub(crate) fn new(
        site: &'a Site,
        timeline: &'a Timeline,
        steps: &'a Steps,
        jobs: NonZeroUsize,
        limit: Option<Duration>,
        run: &'a Run,
    ) -> Result<Self, Error> {
        let rule = steps.check.is_none().then(|| Rule::new(timeline));
        let bench = Bench {
            site,
            acks: &timeline.trace().acks,
            steps,
            rule,
            limit: limit.unwrap_or(FIRST_LIMIT),
            now: crate::layout::now(),
        };
        let runs_commands = steps.check.is_some() || steps.recover.is_some();
        let workers = match (0..if runs_commands { jobs.get() } else { 0 })
            .map(|number| Worker::isolated(site, number))
            .collect()
        {
            Ok(workers) if runs_commands => workers,
            Ok(_) => vec![Worker::in_place(site)?],
            Err(Error::Keeper(KeeperError::Refused(cause))) => {
                if jobs.get() > 1 {
                    run.note("serial", format!("mount namespaces are refused here ({cause}), so states are checked one at a time"));
                }
                vec![Worker::in_place(site)?]
            }
            Err(error) => return Err(error),
        };
        Ok(Self {
            bench,
            workers,
            limit_is_fixed: limit.is_some(),
            run,
            progress: None,
            to_come: 0,
            busy: Duration::ZERO,
            flakes: Vec::new(),
            judged: 0,
            hangs: 0,
        })
    }

    pub(crate) fn steps(&self) -> &'a Steps {
        self.bench.steps
    }

    /// Judges `state` once, with nothing else running.
    pub(crate) fn once(
        &mut self,
        state: &State,
        procedure: Procedure,
    ) -> Result<Option<Rejection>, Error> {
        self.workers[0].examine(&self.bench, state, procedure, self.bench.limit)
    }

    /// Sets the time limit from how long the last state took, unless the user has set it.
    pub(crate) fn calibrate(&mut self) {
        if !self.limit_is_fixed {
            self.bench.limit = (self.workers[0].slowest_step * LIMIT_FACTOR).max(LEAST_LIMIT);
        }
    }

    /// Whether `state`, which was rejected, is rejected every time that it is checked alone.
    pub(crate) fn confirms(&mut self, state: &State, rejection: &Rejection) -> Result<bool, Error> {
        for _ in 0..CONFIRMATIONS[usize::from(!self.flakes.is_empty() && !rejection.is_hang())] {
            if self.once(state, Procedure::Full)?.is_none() {
                self.flakes.push(rejection.clone());
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes the progress bar down, so that reports can be printed.
    pub(crate) fn rest(&mut self) {
        self.progress = None;
    }

    fn show_progress(&mut self, stage: Stage, batch: usize) {
        let (what, left) = match stage {
            Stage::Exploring => ("checking states", Some(batch as u64 + self.to_come)),
            Stage::Explaining => ("shrinking failures", None),
            Stage::Proving => ("trying the fix", Some(batch as u64 + self.to_come)),
        };
        self.progress.take_if(|(current, _)| *current != stage);
        let (_, progress) =
            self.progress.get_or_insert_with(|| (stage, self.run.progress(what, left)));
        left.inspect(|&left| progress.set_left(left));
    }
}

impl Oracle for Checker<'_> {
    type Rejection = Rejection;
    type Error = Error;

    fn judge(&mut self, states: &[State], stage: Stage) -> Result<Vec<Option<Rejection>>, Error> {
        self.show_progress(stage, states.len());
        let started = Instant::now();
        let (bench, progress) = (&self.bench, self.progress.as_ref());
        // Once a hang is known to be real, the states that shrink it are not given a second wait.
        let patient = stage != Stage::Explaining || self.hangs == 0;
        let (next, hangs) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = |worker: &mut Worker| -> Result<Vec<(usize, Verdict)>, Error> {
            let mut verdicts = Vec::new();
            while hangs.load(Ordering::Relaxed) < MOST_HANGS {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(state) = states.get(index) else { break };
                let verdict = verdict(worker, bench, state, patient)
                    .inspect_err(|_| next.store(states.len(), Ordering::Relaxed))?;
                hangs.fetch_add(
                    usize::from(matches!(&verdict, Verdict::Rejected(why) if why.is_hang())),
                    Ordering::Relaxed,
                );
                verdicts.push((index, verdict));
                progress.inspect(|(_, progress)| progress.advance());
            }
            Ok(verdicts)
        };
        let shares: Result<Vec<_>, Error> = std::thread::scope(|scope| {
            let threads: Vec<_> = self
                .workers
                .iter_mut()
                .take(states.len())
                .map(|worker| scope.spawn(|| work(worker)))
                .collect();
            threads
                .into_iter()
                .map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        });
        let mut verdicts: Vec<(usize, Verdict)> = shares?.into_iter().flatten().collect();
        verdicts.sort_unstable_by_key(|(index, _)| *index);
        // States are taken in order, so cutting at the same hang gives the same answer on any number of cores.
        let (mut answers, before) = (Vec::new(), self.hangs);
        for (_, verdict) in verdicts {
            if self.hangs - before == MOST_HANGS {
                break;
            }
            answers.push(match verdict {
                Verdict::Accepted => None,
                Verdict::Flaky(why) => {
                    self.flakes.push(why);
                    None
                }
                Verdict::Rejected(why) => {
                    self.hangs += usize::from(why.is_hang());
                    Some(why)
                }
            });
        }
        self.judged += answers.len() as u64;
        self.busy += started.elapsed();
        Ok(answers)
    }

    fn expect_more(&mut self, states: u64) {
        self.to_come = states;
    }
}

/// A state is rejected only if it is rejected twice.
fn verdict(
    worker: &mut Worker,
    bench: &Bench<'_>,
    state: &State,
    patient: bool,
) -> Result<Verdict, Error> {
    let Some(first) = worker.examine(bench, state, Procedure::Full, bench.limit)? else {
        return Ok(Verdict::Accepted);
    };
    if matches!(first.ending, Some(Ending::TimedOut(_))) && !patient {
        return Ok(Verdict::Rejected(first));
    }
    Ok(match worker.examine(bench, state, Procedure::Full, bench.limit.saturating_mul(2))? {
        Some(second) => Verdict::Rejected(second),
        // It was slow, which is not a change of mind.
        None if first.is_hang() => Verdict::Accepted,
        None => Verdict::Flaky(first),
    })
}
