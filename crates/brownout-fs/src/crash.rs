//! `fs crash`: deals workloads out to workers, each of which records them and checks their crash images.

mod controls;
mod errors;
mod finding;
mod generate;
mod judge;
mod logged;
mod rig;
mod step;
mod trial;
mod workload;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use brownout_core::Status;
use brownout_model::{Model, Random, counted};

pub(crate) use self::errors::errors;
pub(crate) use self::finding::{SCHEMA, stored_plan};
use self::generate::{Vocabulary, small_files};
pub(crate) use self::logged::logged;
use self::rig::Rig;
use self::trial::{Budget, Effort, Failure, try_workload};
pub use self::workload::Steps;
use crate::engine::{Engine, count, doing, in_parallel, is_stopping, note, say};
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
    workloads: Mutex<Workloads<'a>>,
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
    fn wage(
        engine: &Engine,
        task: &CrashTask,
        usual: u64,
        attend: impl Fn(&Campaign<'_>, &mut Rig<'_>, Steps, usize, &mut Random) -> Result<(), Error>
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
        let this = Campaign {
            engine,
            task,
            model,
            budget: Budget::new(states, true),
            workloads: workloads(engine, task, &vocabulary, states).into(),
            is_exhausted: false.into(),
            is_abandoned: false.into(),
            tried: 0.into(),
            found: Mutex::default(),
        };
        doing("checking states", limit);
        let (first, jobs) = (
            Mutex::new(Some(first)),
            if task.workload.is_some() {
                1
            } else {
                engine.plan.jobs.min((states / 8).max(1) as usize)
            },
        );
        let another =
            || Rig::new(engine, task.latency).map_err(|error| Error::Crowded(error.to_string()));
        let undecided = in_parallel(jobs, |_| {
            let spare = lock(&first).take();
            let worked = spare.map_or_else(another, Ok).and_then(|mut rig| {
                while let Some((steps, cuts, mut random)) = this.deal() {
                    attend(&this, &mut rig, steps, cuts, &mut random)?;
                }
                Ok(rig.undecided)
            });
            worked.inspect_err(|_| this.is_abandoned.store(true, Ordering::Relaxed))
        });
        count("states_checked_count", this.budget.spent.load(Ordering::Relaxed));
        count("checking_ns", started.elapsed().as_nanos() as u64);
        this.sum_up(undecided?.into_iter().sum())
    }

    fn deal(&self) -> Option<(Steps, usize, Random)> {
        if self.budget.is_spent() || self.is_abandoned.load(Ordering::Relaxed) {
            return None;
        }
        let mut workloads = lock(&self.workloads);
        let next = workloads.next();
        self.is_exhausted.fetch_or(next.is_none(), Ordering::Relaxed);
        next.map(|(steps, cuts)| {
            (
                steps,
                cuts,
                self.engine.random(&format!("cuts {}", self.tried.fetch_add(1, Ordering::Relaxed))),
            )
        })
    }

    /// Whether no finding has had this one's id.
    fn is_new(&self, steps: &Steps, found: &Failure) -> bool {
        lock(&self.found).insert((
            finding::id(self.engine, steps, found),
            finding::is_known(self.engine, steps, found),
        ))
    }

    /// Says what was covered, and returns the number of findings.
    fn sum_up(&self, undecided: u64) -> Result<u64, Error> {
        let [states, in_recovery, tried] =
            [&self.budget.spent, &self.budget.in_recovery, &self.tried]
                .map(|number| number.load(Ordering::Relaxed));
        let known = lock(&self.found).iter().filter(|(_, is_known)| *is_known).count();
        let (found, name) =
            ((lock(&self.found).len() - known) as u64, self.engine.plan.task.name());
        let but = if known > 0 { "but for what is expected above, " } else { "" };
        [
            ("states_in_recovery_count", in_recovery),
            ("states_undecided_count", undecided),
            ("workloads_count", tried),
        ]
        .into_iter()
        .for_each(|(name, value)| count(name, value));
        let which = match (
            self.task.length,
            self.is_exhausted.load(Ordering::Relaxed) && !self.budget.is_spent(),
        ) {
            _ if is_stopping() => ", until enough had been found".to_owned(),
            (Some(length), true) => {
                format!(": every sequence of up to {}", counted(length.into(), "operation"))
            }
            (_, true) => String::new(),
            _ => ". Raise --max-states for more".to_owned(),
        };
        let later = if in_recovery > 0 {
            format!(", {in_recovery} of them with the recovery cut too,")
        } else {
            String::new()
        };
        note(
            "explored",
            format!("{}{later} of {}{which}", counted(states, "state"), counted(tried, "workload")),
        );
        if undecided > 0 {
            let message = format!(
                "in {} too much was unsynced to say whether the files are right. All else was checked",
                counted(undecided, "state")
            );
            say(format!("{name}/undecided"), Status::Warn, message);
        }
        match (found, states) {
            (0, 0) => {
                return Err(Error::Empty(
                    "the workload wrote nothing to the disk. End it with a sync".to_owned(),
                ));
            }
            (0, _) => say(
                format!("{name}/states"),
                Status::Pass,
                format!(
                    "{but}all {states} states mount, keep the promises of the {} model, take a write and unmount clean",
                    self.model
                ),
            ),
            _ => {}
        }
        Ok(found)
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
        let Some(found) = try_workload(rig, &steps, effort, random)? else { return Ok(()) };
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
            finding::report(engine, task, &steps, &found, &[])
        } else {
            Ok(())
        }
    };
    Campaign::wage(engine, task, USUAL_STATES, attend).map(drop)
}
