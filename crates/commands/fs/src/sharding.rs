//! `--shard`, `--resume` and `merge`. A work unit is a workload, one crash of a write log, or one
//! fuzzed image.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use brownout_base::{FLOOR_CHECK, Status};
use brownout_block::FsSpec;
use brownout_report::{JobResults, RecomputedOnMerge, Run, Shard, ShardSet};
use brownout_sys::AtPath;
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use crate::crash::{CoverageFloorCounts, FsStateCounts, WorkloadSummary, log_pass_check};
use crate::fuzz::{FuzzResult, FuzzSummary};
use crate::{FsOptions, FsTask, Result};

/// The settings that determine a run's work units and their results. Shards can be merged, and a
/// run resumed, only if these match.
#[derive(Serialize, Deserialize)]
struct StoredFsConfig {
    filesystem: FsSpec,
    guest: Option<serde_json::Value>,
    /// The hashes of the images and the log that the task reads.
    inputs: Vec<String>,
    task: FsTask,
}

/// One line of `results.jsonl`: the result of a work unit, or a shard's totals.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum StoredUnitResult {
    /// The workload, or the crash of a write log, with this number passed.
    Passed(u64, FsStateCounts),
    /// The shard with this index has finished its workloads.
    Totals(u32, WorkloadSummary),
    /// A shard of `fs crash --log` has finished: its index, its number of findings, and whether the
    /// finding limit stopped it early.
    Cuts(u32, u64, bool),
    /// How much of its part of the coverage floor the shard with this index has tried.
    Floor(u32, CoverageFloorCounts),
    /// A fuzzed image: its index, its result, and the signatures of its findings.
    Image(u64, FuzzResult, Vec<String>),
}

/// The saved results of all shards, or of an interrupted run.
#[derive(Default)]
struct UnitResults {
    /// By unit number.
    passed: BTreeMap<u64, FsStateCounts>,
    images: BTreeMap<u64, (FuzzResult, Vec<String>)>,
    /// By shard index.
    totals: BTreeMap<u32, WorkloadSummary>,
    log_shards: BTreeMap<u32, (u64, bool)>,
    floors: BTreeMap<u32, CoverageFloorCounts>,
}

impl JobResults for UnitResults {
    type Config = StoredFsConfig;
    type Line = StoredUnitResult;
    const TESTS_KERNEL: bool = true;

    fn add(&mut self, _shard: usize, line: StoredUnitResult) {
        match line {
            StoredUnitResult::Passed(unit, counts) => drop(self.passed.insert(unit, counts)),
            StoredUnitResult::Floor(shard, counts) => drop(self.floors.insert(shard, counts)),
            StoredUnitResult::Totals(shard, totals) => drop(self.totals.insert(shard, totals)),
            StoredUnitResult::Cuts(shard, findings, has_stopped) => {
                self.log_shards.insert(shard, (findings, has_stopped));
            }
            StoredUnitResult::Image(index, result, signatures) => {
                self.images.insert(index, (result, signatures));
            }
        }
    }

    fn keep_reusable(&mut self) {
        self.images.retain(|_, (result, _)| *result != FuzzResult::Finding);
    }
}

/// The work units that one run must do: its shard's units, minus any finished before a resume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkAssignment {
    pub(crate) shard: Option<Shard>,
    /// The work units that passed before the run was interrupted, by number.
    pub(crate) passed: BTreeMap<u64, FsStateCounts>,
    /// The fuzzed images that were tried before the run was interrupted, by index.
    pub(crate) images: BTreeMap<u64, FuzzResult>,
}

impl WorkAssignment {
    pub(crate) fn shard(&self) -> Shard {
        self.shard.unwrap_or(Shard::WHOLE)
    }

    /// Whether this run still has to try the work unit with this number.
    pub(crate) fn is_pending(&self, unit: u64) -> bool {
        self.shard().owns(unit)
            && !self.passed.contains_key(&unit)
            && !self.images.contains_key(&unit)
    }

    /// How many of the first `count` work units belong to this run's shard.
    pub(crate) fn owned_below(&self, count: u64) -> u64 {
        (0..count).filter(|&unit| self.shard().owns(unit)).count() as u64
    }

    /// Opens the run's results file and loads any earlier results. A task that cannot be sharded or
    /// resumed gets all of its work.
    pub(crate) fn load(options: &FsOptions, run: &Run) -> Result<Self> {
        let plan = &options.plan;
        let inputs: Vec<&Path> = match &plan.task {
            _ if options.repeat > 1 || !run.saves_results() => return Ok(Self::default()),
            FsTask::Crash(_) => Vec::new(),
            FsTask::Log(task) => task.image.iter().chain([&task.log]).map(AsRef::as_ref).collect(),
            FsTask::Fuzz(task) => task.from.iter().map(AsRef::as_ref).collect(),
            _ => return Ok(Self::default()),
        };
        let hash = |path: &Path| brownout_report::sha256_of(path).at(path);
        let mut task = plan.task.clone();
        // A run that ran out of time can be resumed with more.
        task.set_max_time(None);
        let config = StoredFsConfig {
            filesystem: plan.filesystem.clone(),
            guest: plan.guest.as_ref().map(GuestOptions::identity).transpose()?,
            inputs: inputs.into_iter().map(hash).collect::<Result<_, _>>()?,
            task,
        };
        let UnitResults { passed, images, .. } = run.open_results(&config)?;
        let images = images.into_iter().map(|(index, (result, _))| (index, result)).collect();
        Ok(Self { shard: run.shard(), passed, images })
    }
}

/// Combines the results of `shards` into the report that an unsharded run would have given.
///
/// # Errors
/// If the shards' results cannot be read, or no shard tested anything.
pub fn merge(shards: &ShardSet, run: &Run) -> Result<()> {
    let (config, UnitResults { totals, log_shards, images, floors, .. }) = shards.load(run)?;
    let count = shards.shard_count();
    let derived = RecomputedOnMerge {
        check: &|check| {
            ["crash/states", "crash/undecided", FLOOR_CHECK, "fuzz/images"]
                .contains(&check.id.as_str())
        },
        notes: &["explored", "images"],
        count: &|name| name.starts_with("images_") || name == "fuzz_ns",
    };
    shards.forward_events(derived, run)?;
    // The failures that stopped a shard early may be expected failures in this merge.
    let has_stopped = totals.values().any(WorkloadSummary::hit_finding_limit)
        || log_shards.values().any(|(_, has_stopped)| *has_stopped);
    let is_complete = match &config.task {
        FsTask::Crash(task) => {
            let is_complete = totals.len() == count;
            if is_complete && let Some(totals) = totals.into_values().reduce(WorkloadSummary::plus)
            {
                totals.report(run, "crash", task);
                totals.require_states()?;
            }
            is_complete
        }
        FsTask::Log(task) => {
            let is_complete = log_shards.len() == count;
            if is_complete && log_shards.values().all(|(findings, _)| *findings == 0) {
                run.check(log_pass_check(task, shards.count("states_checked_count")));
            }
            is_complete
        }
        FsTask::Fuzz(task) => {
            let is_complete = images.len() as u64 == task.images;
            let mut summary = FuzzSummary::default();
            for (index, (result, signatures)) in images {
                summary.add(index, result, &signatures);
            }
            summary.report(task, Duration::from_nanos(shards.count("fuzz_ns")), is_complete, run);
            is_complete
        }
        _ => false,
    };
    if let Some(limits) = config.task.limits()
        && is_complete
        && !has_stopped
        && let Some(coverage) = floors.into_values().reduce(CoverageFloorCounts::plus)
    {
        let mut check = coverage.check(limits, None);
        if check.status == Status::CouldNotRun && matches!(config.task, FsTask::Crash(_)) {
            check = check.note("shards", "each shard gets an equal part of the budget, but some get a larger part of the coverage floor");
        }
        run.check(check);
    }
    if !is_complete || (has_stopped && !run.has_failed()) {
        let message = "a shard stopped early, so part of the work was not tried. Run that shard again, with --expect for the known failures";
        ShardSet::report_cut_short(run, message);
    }
    Ok(())
}
