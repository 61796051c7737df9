//! `fs crash`: deals workloads out to workers, each of which records them and checks their crash images.

mod controls;
mod errors;
mod finding;
mod generate;
mod judge;
mod logged;
mod rig;
mod step;
mod totals;
mod trial;
mod workload;

use std::collections::HashSet;
use std::iter::Zip;
use std::ops::RangeFrom;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use brownout_model::{Model, Random};

pub(crate) use self::errors::errors;
pub(crate) use self::finding::{SCHEMA, stored_plan};
use self::generate::{Vocabulary, small_files};
pub(crate) use self::logged::{log_passes, logged};
use self::rig::Rig;
use self::totals::End;
pub(crate) use self::totals::{Cost, Totals};
use self::trial::{Budget, Effort, Failure, try_workload};
pub use self::workload::Steps;
use crate::engine::{Engine, check, count, doing, in_parallel, is_stopping, note, send};
use crate::message::Message;
use crate::sharing::Line;
use crate::{CrashTask, Error};

const USUAL_STATES: u64 = 2000;
/// How many cuts a workload gets in a mixture, by its kind.
const SHORT_CUTS: usize = 12;
const LONG_CUTS: usize = 40;
/// How many one gets when it is tried in depth.
const THOROUGH_CUTS: usize = 60;
/// In how many of a hundred states the recovery is cut, and all is removed.
const RECOVERIES: u64 = 5;
const REMOVALS: u64 = 5;

/// Workloads, each with how many cuts it gets.
type Workloads<'a> = Box<dyn Iterator<Item = (Steps, usize)> + Send + 'a>;

/// What the workers of `fs crash` or `fs errors` share.
struct Campaign<'a> {
    engine: &'a Engine,
    task: &'a CrashTask,
    model: Model,
    budget: Budget,
    workloads: Mutex<Zip<RangeFrom<u64>, Workloads<'a>>>,
    is_exhausted: AtomicBool,
    is_abandoned: AtomicBool,
    tried: AtomicU64,
    /// The ids of the findings so far, each with whether the description owns to it.
    found: Mutex<HashSet<(String, bool)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn workloads<'a>(
    engine: &Engine,
    task: &CrashTask,
    vocabulary: &'a Vocabulary,
    states: u64,
) -> Workloads<'a> {
    let mut random = engine.random("workloads");
    if let Some(steps) = task.workload.clone() {
        return Box::new(std::iter::once((steps, states as usize)));
    }
    let mut short: Vec<_> = (1..=task.length.unwrap_or(3))
        .map(|length| vocabulary.sequences(length, &mut random))
        .collect();
    if task.length.is_some() {
        return Box::new(short.into_iter().flatten().map(|steps| (steps, THOROUGH_CUTS)));
    }
    let small =
        (small_files(vocabulary.sync_all, &mut random), (states / 20).clamp(2, 200) as usize);
    let mixture =
        [1, 2, 3, 2, 1, 2, 3, 0].into_iter().cycle().filter_map(move |length: usize| match length
            .checked_sub(1)
        {
            Some(index) => Some((short[index].next()?, SHORT_CUTS)),
            None => Some((vocabulary.long(&mut random), LONG_CUTS)),
        });
    Box::new([small].into_iter().chain(mixture))
}

impl<'a> Campaign<'a> {
    /// Holds the controls, and then has each worker `attend` to one workload after another, until there have been `usual` states.
    /// That says whether it passed.
    fn wage(
        engine: &Engine,
        task: &CrashTask,
        usual: u64,
        attend: impl Fn(&Campaign<'_>, &mut Rig<'_>, Steps, usize, &mut Random) -> Result<bool, Error>
        + Sync,
    ) -> Result<u64, Error> {
        let description = &engine.description;
        let lacked = task
            .workload
            .iter()
            .flat_map(Steps::verbs)
            .find(|verb| verb.needs().is_some_and(|needed| !description.has(needed)));
        if let Some(verb) = lacked {
            return Err(Error::Empty(format!(
                "{} lacks what `{}` needs. Take that out of the workload",
                description.name,
                verb.name()
            )));
        }
        let model = Model::ALL
            .into_iter()
            .find(|model| task.model.as_deref() == Some(model.name()))
            .unwrap_or(description.model);
        doing("trying the controls", None);
        let mut first = Rig::new(engine, task.latency)?;
        controls::hold(&mut first, model)?;
        engine.trust();

        let limit = task.max_states.or(task.length.is_none().then_some(usual));
        let (states, vocabulary, started) =
            (limit.unwrap_or(u64::MAX), Vocabulary::of(description), Instant::now());
        let share = &engine.plan.share;
        let earlier = share.passed.iter().fold(Cost::default(), |sum, (_, cost)| sum.and(*cost));
        let left = share.shard().part_of(states).saturating_sub(earlier.states);
        let this = Campaign {
            engine,
            task,
            model,
            budget: Budget::new(left, true),
            workloads: (0..).zip(workloads(engine, task, &vocabulary, states)).into(),
            is_exhausted: false.into(),
            is_abandoned: false.into(),
            tried: 0.into(),
            found: Mutex::default(),
        };
        doing("checking states", limit.map(|_| left));
        let (first, jobs) = (
            Mutex::new(Some(first)),
            if task.workload.is_some() {
                1
            } else {
                engine.plan.jobs.min((left / 8).max(1) as usize)
            },
        );
        let another =
            || Rig::new(engine, task.latency).map_err(|error| Error::Crowded(error.to_string()));
        let undecided = in_parallel(jobs, |_| {
            let spare = lock(&first).take();
            let worked = spare.map_or_else(another, Ok).and_then(|mut rig| {
                let mut undecided = std::mem::take(&mut rig.cost).undecided;
                while let Some((number, (steps, cuts))) = this.deal() {
                    let mut random = engine.random(&format!("cuts {number}"));
                    let has_passed = attend(&this, &mut rig, steps, cuts, &mut random)?;
                    let cost = std::mem::take(&mut rig.cost);
                    undecided += cost.undecided;
                    if has_passed && !is_stopping() {
                        send(&Message::Result(Line::Passed(number, cost)));
                    }
                }
                Ok(undecided)
            });
            worked.inspect_err(|_| this.is_abandoned.store(true, Ordering::Relaxed))
        });
        count("states_checked_count", earlier.states + this.budget.spent.load(Ordering::Relaxed));
        count("checking_ns", started.elapsed().as_nanos() as u64);
        this.sum_up(earlier, undecided?.into_iter().sum())
    }

    /// The next workload that is this run's to try, with its number and how many cuts it gets.
    fn deal(&self) -> Option<(u64, (Steps, usize))> {
        if self.budget.is_spent() || self.is_abandoned.load(Ordering::Relaxed) {
            return None;
        }
        let next = lock(&self.workloads).find(|(number, _)| self.engine.plan.share.wants(*number));
        self.is_exhausted.fetch_or(next.is_none(), Ordering::Relaxed);
        self.tried.fetch_add(next.is_some().into(), Ordering::Relaxed);
        next
    }

    /// Whether no finding has had this one's id.
    fn is_new(&self, steps: &Steps, found: &Failure) -> bool {
        lock(&self.found).insert((
            finding::id(self.engine, steps, found),
            finding::is_known(self.engine, steps, found),
        ))
    }

    /// Says what was covered, and returns the number of findings. `earlier` is what an interrupted run did.
    fn sum_up(&self, earlier: Cost, undecided: u64) -> Result<u64, Error> {
        let [states, in_recovery, tried] =
            [&self.budget.spent, &self.budget.in_recovery, &self.tried]
                .map(|number| number.load(Ordering::Relaxed));
        let (found, share) = (lock(&self.found), &self.engine.plan.share);
        let totals = Totals {
            cost: earlier.and(Cost { states, in_recovery, undecided }),
            workloads: tried + share.passed.len() as u64,
            findings: found.iter().filter(|(_, is_known)| !is_known).count() as u64,
            has_known: found.iter().any(|(_, is_known)| *is_known),
            end: match self.is_exhausted.load(Ordering::Relaxed) && !self.budget.is_spent() {
                _ if is_stopping() => End::EnoughFound,
                true => End::Exhausted,
                false => End::OutOfStates,
            },
            model: self.model.to_string(),
        };
        count("states_in_recovery_count", totals.cost.in_recovery);
        count("states_undecided_count", totals.cost.undecided);
        count("workloads_count", totals.workloads);
        note("explored", totals.explored(self.task));
        totals.checks(self.engine.plan.task.name()).into_iter().for_each(check);
        send(&Message::Result(Line::Totals(share.shard().index(), totals.clone())));
        match share.shard {
            Some(_) if totals.is_empty() => send(&Message::Idle),
            _ => totals.require_states()?,
        }
        Ok(totals.findings)
    }
}

pub(crate) fn crash(engine: &Engine, task: &CrashTask) -> Result<(), Error> {
    let attend = |campaign: &Campaign<'_>,
                  rig: &mut Rig<'_>,
                  steps: Steps,
                  cuts: usize,
                  random: &mut Random| {
        let share = |usual: u64| if task.workload.is_some() { 100 } else { usual };
        let effort = Effort {
            model: campaign.model,
            cuts,
            depth: task.depth,
            recoveries: share(RECOVERIES),
            removals: share(REMOVALS),
            budget: &campaign.budget,
        };
        let Some(found) = try_workload(rig, &steps, effort, random)? else { return Ok(true) };
        let (depth, removals) =
            (found.cuts.len() as u32, if found.flaw.kind == "removal" { 100 } else { 0 });
        let (steps, found) = finding::shrink(steps, found, |fewer| {
            let budget = Budget::new(THOROUGH_CUTS as u64 * u64::from(depth), false);
            try_workload(
                rig,
                fewer,
                Effort {
                    cuts: THOROUGH_CUTS,
                    depth,
                    recoveries: 100,
                    removals,
                    budget: &budget,
                    ..effort
                },
                random,
            )
        })?;
        if campaign.is_new(&steps, &found) {
            finding::report(engine, task, &steps, &found, &[])?;
        }
        Ok(false)
    };
    Campaign::wage(engine, task, USUAL_STATES, attend).map(drop)
}
