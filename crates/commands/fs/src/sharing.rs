//! `--shard`, `--resume` and `merge`. The unit of work is a workload, a cut of a log, or a damaged image.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_block::Filesystem;
use brownout_report::{Derived, Run, Shard, Shards};
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use crate::crash::{Cost, Coverage, FLOOR_CHECK, Totals, log_passes};
use crate::fuzz::{Fate, Fates};
use crate::{CrashTask, Error, FsOptions, LogTask, Task};

/// All that decides the units and their results.
#[derive(Serialize, Deserialize)]
struct Terms {
    filesystem: Filesystem,
    guest: Option<serde_json::Value>,
    /// The hashes of the images and the log that the task reads.
    inputs: Vec<String>,
    task: Task,
}

/// A line of `results.jsonl`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Line {
    /// The workload or the cut of this number has passed.
    Passed(u64, Cost),
    /// The shard of this number has no more workloads to try.
    Totals(u32, Totals),
    /// Or no more cuts: with so many findings, and whether those stopped it early.
    Cuts(u32, u64, bool),
    /// How much of its part of the coverage floor the shard of this number has tried.
    Floor(u32, Coverage),
    /// An image by its number, and the signatures of its findings.
    Image(u64, Fate, Vec<String>),
}

/// The part of a job that is for one run to do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Share {
    pub(crate) shard: Option<Shard>,
    /// The units that an interrupted run has passed.
    pub(crate) passed: Vec<(u64, Cost)>,
    pub(crate) images: Vec<(u64, Fate)>,
}

impl Share {
    pub(crate) fn shard(&self) -> Shard {
        self.shard.unwrap_or(Shard::WHOLE)
    }

    /// Whether the unit numbered `unit` has yet to be tried here.
    pub(crate) fn wants(&self, unit: u64) -> bool {
        self.shard().owns(unit)
            && self.passed.binary_search_by_key(&unit, |(unit, _)| *unit).is_err()
            && self.images.binary_search_by_key(&unit, |(unit, _)| *unit).is_err()
    }

    /// Begins the results of the run that `options` ask for, if it is of a kind that has any.
    pub(crate) fn begin(options: &FsOptions, run: &Run) -> Result<Self, Error> {
        let plan = &options.plan;
        let inputs: Vec<&Path> = match &plan.task {
            _ if options.repeat > 1 || !run.keeps_results() => return Ok(Self::default()),
            Task::Crash(_) => Vec::new(),
            Task::Log(task) => task.image.iter().chain([&task.log]).map(AsRef::as_ref).collect(),
            Task::Fuzz(task) => task.from.iter().map(AsRef::as_ref).collect(),
            _ => return Ok(Self::default()),
        };
        let hash = |path: &Path| brownout_report::sha256_of(path).map_err(Error::file(path));
        let mut task = plan.task.clone();
        // A run that ran out of time can be resumed with more.
        match &mut task {
            Task::Crash(task) => task.limits.max_time = None,
            Task::Log(task) => task.limits.max_time = None,
            _ => {}
        }
        let terms = Terms {
            filesystem: plan.filesystem.clone(),
            guest: plan.guest.as_ref().map(GuestOptions::identity).transpose()?,
            inputs: inputs.into_iter().map(hash).collect::<Result<_, _>>()?,
            task,
        };
        let (mut passed, mut images) = (BTreeMap::new(), BTreeMap::new());
        run.begin_results(&terms, |line| match line {
            Line::Passed(unit, cost) => drop(passed.insert(unit, cost)),
            Line::Image(index, fate, _) => drop(images.insert(index, fate)),
            Line::Totals(..) | Line::Cuts(..) | Line::Floor(..) => {}
        })?;
        images.retain(|_, fate| *fate != Fate::Finding);
        Ok(Self {
            shard: run.shard(),
            passed: passed.into_iter().collect(),
            images: images.into_iter().collect(),
        })
    }
}

/// Reports what the run that `shards` stand for would have.
///
/// # Errors
/// If their results cannot be read, or they tested nothing between them.
pub fn merge(shards: &Shards, run: &Run) -> Result<(), Error> {
    let (terms, count) = (shards.terms::<Terms>()?, shards.all().count());
    let (mut totals, mut cuts, mut images) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let mut floors = BTreeMap::new();
    shards.results(|_, line| match line {
        Line::Floor(shard, own) => drop(floors.insert(shard, own)),
        Line::Totals(shard, own) => drop(totals.insert(shard, own)),
        Line::Cuts(shard, findings, has_stopped) => {
            cuts.insert(shard, (findings, has_stopped));
        }
        Line::Image(index, fate, signatures) => drop(images.insert(index, (fate, signatures))),
        Line::Passed(..) => {}
    })?;
    shards.require_one_kernel(run);
    let derived = Derived {
        check: &|check| {
            ["crash/states", "crash/undecided", FLOOR_CHECK, "fuzz/images"]
                .contains(&check.id.as_str())
        },
        notes: &["explored", "images"],
        count: &|name| name.starts_with("images_") || name == "fuzz_ns",
    };
    shards.pass_on(derived, run)?;
    // The failures that stopped a shard may be excused here.
    let has_stopped = totals.values().any(Totals::has_stopped)
        || cuts.values().any(|(_, has_stopped)| *has_stopped);
    let is_whole = match &terms.task {
        Task::Crash(task) => {
            let is_whole = totals.len() == count;
            if let Some(totals) = totals.into_values().reduce(Totals::and).filter(|_| is_whole) {
                run.note("explored", totals.explored(task));
                totals.require_states()?;
                totals.checks("crash").into_iter().for_each(|check| run.check(check));
            }
            is_whole
        }
        Task::Log(task) => {
            let is_whole = cuts.len() == count;
            if is_whole && cuts.values().all(|(findings, _)| *findings == 0) {
                run.check(log_passes(task, shards.count("states_checked_count")));
            }
            is_whole
        }
        Task::Fuzz(task) => {
            let (mut fates, is_whole) = (Fates::default(), images.len() as u64 == task.images);
            images.into_iter().for_each(|(index, (fate, found))| fates.add(index, fate, &found));
            fates.sum_up(task, Duration::from_nanos(shards.count("fuzz_ns")), is_whole, run);
            is_whole
        }
        _ => false,
    };
    if let Task::Crash(CrashTask { limits, .. }) | Task::Log(LogTask { limits, .. }) = &terms.task
        && is_whole
        && !has_stopped
        && let Some(coverage) = floors.into_values().reduce(Coverage::and)
    {
        let mut check = coverage.check(*limits, None);
        if check.status == Status::CouldNotRun && matches!(terms.task, Task::Crash(_)) {
            check = check.note("shards", "each has an equal part of the budget, and its part of the floor may be larger than another's");
        }
        run.check(check);
    }
    if (!is_whole || (has_stopped && !run.has_failed())) && !run.has_unjudged() {
        let message = "a shard stopped before its end, so part of the job was not tried. Run it again, with --expect for what is known";
        run.check(Check::new("run/cut-short", Status::CouldNotRun, message));
    }
    Ok(())
}
