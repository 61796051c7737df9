//! `fs crash`: deals workloads out to workers, each of which records them and checks their crash images.

mod controls;
mod errors;
mod finding;
mod floor;
mod generate;
mod judge;
mod logged;
mod rig;
mod step;
mod totals;
mod transient;
mod trial;
mod trigger;
mod workload;

use std::collections::HashSet;
use std::iter::Zip;
use std::ops::RangeFrom;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use brownout_base::{Check, Random};
use brownout_model::Model;

pub(crate) use self::errors::errors;
pub(crate) use self::finding::{SCHEMA, stored_plan};
pub use self::floor::Limits;
pub(crate) use self::floor::{Coverage, FLOOR_CHECK};
use self::generate::{Vocabulary, small_files};
pub(crate) use self::logged::{log_passes, logged};
use self::rig::Rig;
use self::totals::End;
pub(crate) use self::totals::{Cost, Totals};
use self::trial::{Budget, Effort, Failure, try_workload, with_fewest_losses};
pub use self::workload::Steps;
use crate::engine::{
    Engine, check, count, doing, has_found_enough, in_parallel, is_out_of_time, is_stopping, note,
    send, stop_after,
};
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

/// One workload to try.
struct Unit {
    number: u64,
    steps: Steps,
    /// Whether it belongs to the coverage floor.
    is_floor: bool,
    /// How many cuts are sampled, beyond those of the floor.
    cuts: usize,
}

/// What the workers of `fs crash` or `fs errors` share.
struct Campaign<'a> {
    engine: &'a Engine,
    task: &'a CrashTask,
    model: Model,
    budget: Budget,
    workloads: Mutex<Zip<RangeFrom<u64>, Workloads<'a>>>,
    /// How many of the first workloads make up the coverage floor.
    floor_workloads: u64,
    /// Workers hold this for reading while they try a workload of the floor.
    floor_running: RwLock<()>,
    is_exhausted: AtomicBool,
    is_abandoned: AtomicBool,
    tried: AtomicU64,
    /// The id and the message of each finding so far. An expectation can match either.
    found: Mutex<HashSet<(String, String)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The workloads that follow those of the floor.
fn sampled_workloads<'a>(
    engine: &Engine,
    task: &CrashTask,
    vocabulary: &'a Vocabulary,
    model: Model,
    states: u64,
) -> Workloads<'a> {
    let mut random = engine.random("workloads");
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
            None => Some((vocabulary.long(model, &mut random), LONG_CUTS)),
        });
    Box::new([small].into_iter().chain(mixture))
}

/// Reports how much of the floor was tried in the time `spent`. For a shard, `merge` does that.
fn report_coverage(engine: &Engine, coverage: Coverage, limits: Limits, spent: Duration) {
    let share = &engine.plan.share;
    send(&Message::Result(Line::Floor(share.shard().index(), coverage)));
    if share.shard.is_none() && !has_found_enough() {
        check(coverage.check(limits, is_out_of_time().then_some(spent)));
    }
}

impl<'a> Campaign<'a> {
    /// Holds the controls, and then has each worker `attend` to one workload after another, until there have been `usual` states.
    /// That says whether it passed.
    fn wage(
        engine: &Engine,
        task: &CrashTask,
        usual: u64,
        attend: impl Fn(&Campaign<'_>, &mut Rig<'_>, Unit, &mut Random) -> Result<bool, Error> + Sync,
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
        stop_after(task.limits.max_time);

        let is_open_ended =
            task.length.is_some() || (task.limits.max_time.is_some() && task.workload.is_none());
        let limit = task.max_states.or((!is_open_ended).then_some(usual));
        let (states, vocabulary, started) =
            (limit.unwrap_or(u64::MAX), Vocabulary::of(description), Instant::now());
        let share = &engine.plan.share;
        let earlier = share.passed.iter().fold(Cost::default(), |sum, (_, cost)| sum.and(*cost));
        let left = share.shard().part_of(states).saturating_sub(earlier.states);
        let (floor_workloads, workloads): (u64, Workloads<'_>) = match task.workload.clone() {
            Some(steps) => (1, Box::new(std::iter::once((steps, states as usize)))),
            None => {
                let floor = floor::workloads(description);
                let sampled = sampled_workloads(engine, task, &vocabulary, model, states);
                (
                    floor.len() as u64,
                    Box::new(floor.into_iter().map(|steps| (steps, 0)).chain(sampled)),
                )
            }
        };
        let this = Campaign {
            engine,
            task,
            model,
            budget: Budget::for_run(left, task.max_states.is_none()),
            workloads: (0..).zip(workloads).into(),
            floor_workloads,
            floor_running: RwLock::default(),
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
        let costs = in_parallel(jobs, |_| {
            let spare = lock(&first).take();
            let worked = spare.map_or_else(another, Ok).and_then(|mut rig| {
                let mut total = std::mem::take(&mut rig.cost);
                while let Some((unit, _floor_guard)) = this.deal() {
                    let number = unit.number;
                    let mut random = engine.random(&format!("cuts {number}"));
                    let has_passed = attend(&this, &mut rig, unit, &mut random)?;
                    let cost = std::mem::take(&mut rig.cost);
                    total = total.and(cost);
                    if !has_passed {
                        send(&Message::Settled(number));
                    } else if !is_stopping() {
                        send(&Message::Result(Line::Passed(number, cost)));
                    }
                }
                Ok(total)
            });
            worked.inspect_err(|_| this.is_abandoned.store(true, Ordering::Relaxed))
        });
        count("states_checked_count", earlier.states + this.budget.spent.load(Ordering::Relaxed));
        count("checking_ns", started.elapsed().as_nanos() as u64);
        let cost = costs?.into_iter().fold(Cost::default(), Cost::and);
        this.sum_up(earlier, cost, started.elapsed())
    }

    /// The next workload that is this run's to try. One of the floor comes with a guard, to be held
    /// until it has been tried. Other workloads wait for that, so that they do not use up the
    /// budget that the floor needs.
    fn deal(&self) -> Option<(Unit, Option<RwLockReadGuard<'_, ()>>)> {
        let mut workloads = lock(&self.workloads);
        let next = workloads.find(|(number, _)| self.engine.plan.share.wants(*number));
        self.is_exhausted.fetch_or(next.is_none(), Ordering::Relaxed);
        let (number, (steps, cuts)) = next?;
        let is_floor = number < self.floor_workloads;
        if !is_floor {
            drop(self.floor_running.write());
        }
        if !self.budget.allows(is_floor) || self.is_abandoned.load(Ordering::Relaxed) {
            return None;
        }
        self.tried.fetch_add(1, Ordering::Relaxed);
        let guard =
            is_floor.then(|| self.floor_running.read().unwrap_or_else(PoisonError::into_inner));
        Some((Unit { number, steps, is_floor, cuts }, guard))
    }

    /// Tells the supervisor of a failure in `unit` before it is shrunk, in case the run ends first.
    fn announce(&self, unit: &Unit, found: &Failure) {
        let check = finding::describe(self.engine, self.task, &unit.steps, found);
        send(&Message::Seen(unit.number, check));
    }

    /// Reports `found` as `check`, unless an earlier finding had the same id and message.
    fn report(&self, steps: &Steps, found: &Failure, check: Check) -> Result<(), Error> {
        let is_new = lock(&self.found).insert((check.id.clone(), check.message.clone()));
        if is_new { finding::report(self.engine, steps, found, check) } else { Ok(()) }
    }

    /// Says what was covered, and returns the number of findings. `earlier` is what an interrupted run did.
    fn sum_up(&self, earlier: Cost, cost: Cost, spent: Duration) -> Result<u64, Error> {
        let [states, in_recovery, tried] =
            [&self.budget.spent, &self.budget.in_recovery, &self.tried]
                .map(|number| number.load(Ordering::Relaxed));
        let (found, share) = (lock(&self.found), &self.engine.plan.share);
        let totals = Totals {
            cost: earlier.and(Cost { states, in_recovery, ..cost }),
            workloads: tried + share.passed.len() as u64,
            findings: found.len() as u64,
            end: match self.is_exhausted.load(Ordering::Relaxed) && self.budget.allows(false) {
                _ if has_found_enough() => End::EnoughFound,
                _ if is_out_of_time() => End::OutOfTime,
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
        let own_floor = (0..self.floor_workloads).filter(|&number| share.shard().owns(number));
        let unrecorded = (own_floor.count() as u64).saturating_sub(totals.cost.floor.recorded);
        let coverage = Coverage { unrecorded, ..totals.cost.floor };
        report_coverage(self.engine, coverage, self.task.limits, spent);
        send(&Message::Result(Line::Totals(share.shard().index(), totals.clone())));
        match share.shard {
            Some(_) if totals.is_empty() => send(&Message::Idle),
            _ => totals.require_states()?,
        }
        Ok(totals.findings)
    }
}

pub(crate) fn crash(engine: &Engine, task: &CrashTask) -> Result<(), Error> {
    let attend = |campaign: &Campaign<'_>, rig: &mut Rig<'_>, unit: Unit, random: &mut Random| {
        let share = |usual: u64| if task.workload.is_some() { 100 } else { usual };
        let effort = Effort {
            model: campaign.model,
            is_floor: unit.is_floor,
            cuts: unit.cuts,
            depth: task.depth,
            recoveries: share(RECOVERIES),
            removals: share(REMOVALS),
            budget: &campaign.budget,
        };
        let Some(found) = try_workload(rig, &unit.steps, effort, random)? else { return Ok(true) };
        campaign.announce(&unit, &found);
        let (depth, removals) =
            (found.cuts.len() as u32, if found.flaw.kind == "removal" { 100 } else { 0 });
        let (steps, found) = finding::shrink(unit.steps, found, |fewer| {
            let budget = Budget::for_shrinking(THOROUGH_CUTS as u64 * u64::from(depth));
            try_workload(
                rig,
                fewer,
                Effort {
                    is_floor: false,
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
        let found = with_fewest_losses(rig, &steps, campaign.model, found)?;
        campaign.report(&steps, &found, finding::describe(engine, task, &steps, &found))?;
        Ok(false)
    };
    Campaign::wage(engine, task, USUAL_STATES, attend).map(drop)
}
