//! Implements `--shard`, `--resume` and `merge` for `posix`. The unit of work is a case or a random
//! sequence.

use std::collections::BTreeMap;
use std::time::Duration;

use brownout_base::{Check, Seed, Status};
use brownout_block::FsSpec;
use brownout_report::{JobResults, RecomputedOnMerge, Run, ShardSet};
use serde::{Deserialize, Serialize};

use super::plan::CasePlan;
use super::reporting::{CUT_SHORT, CaseReporter};
use super::stored::{StoredCaseLine, StoredCaseResult};
use super::summary::{ELAPSED, LABELS};
use crate::feature::Feature;
use crate::protocol::TestSandboxConfig;
use crate::{Error, IdSelection, PosixOptions, RandomMix};

/// The settings that all shards of a `posix` run must have in common. The directory is not among
/// them, because it may differ between machines.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredPosixConfig {
    filesystem: String,
    /// The text of the filesystem description that `--on` names.
    description: Option<String>,
    is_mounted_by_us: bool,
    is_privileged: bool,
    selection: IdSelection,
    random: Option<(u64, RandomMix)>,
    promised: Vec<Feature>,
    declared_absent: Vec<Feature>,
}

/// The case results read from the `results.jsonl` of shards or of an interrupted run.
#[derive(Default)]
pub(super) struct LoadedResults {
    /// Results by their index in the plan.
    cases: BTreeMap<u64, StoredCaseResult>,
    /// For each shard, its hangs and filesystem failures in probes that other shards own.
    breakdowns: BTreeMap<usize, Vec<(u64, StoredCaseResult)>>,
    /// For each shard, the features that it found to be absent.
    absent: BTreeMap<usize, BTreeMap<Feature, String>>,
    stop_reason: Option<String>,
}

impl LoadedResults {
    /// Opens the results file. When resuming, returns the stored results that can be reused.
    pub(super) fn begin(
        options: &PosixOptions,
        env: &TestSandboxConfig,
        run: &Run,
    ) -> Result<Self, Error> {
        let description = options.on.as_deref().map(FsSpec::find).transpose()?;
        let config = StoredPosixConfig {
            filesystem: env.fs_type.clone(),
            description: description.map(|found| found.text),
            is_mounted_by_us: options.location.mount.is_some(),
            is_privileged: env.invoker.is_privileged,
            selection: options.selection.clone(),
            random: options.random,
            promised: env.features.promised.iter().copied().collect(),
            declared_absent: env.features.declared_absent.iter().copied().collect(),
        };
        let results = run.open_results(&config)?;
        if run.resumed_dir().is_some() {
            run.save_result(&<StoredCaseLine>::Resumed);
        }
        Ok(results)
    }

    pub(super) fn take(&mut self, index: u64) -> Option<StoredCaseResult> {
        self.cases.remove(&index)
    }
}

impl JobResults for LoadedResults {
    type Config = StoredPosixConfig;
    type Line = StoredCaseLine;
    const TESTS_KERNEL: bool = true;

    fn add(&mut self, shard: usize, line: StoredCaseLine) {
        match line {
            StoredCaseLine::Case(index, stored) => drop(self.cases.insert(index, stored)),
            StoredCaseLine::Breakdown(index, stored) => {
                self.breakdowns.entry(shard).or_default().push((index, stored))
            }
            StoredCaseLine::Resumed => drop(self.breakdowns.remove(&shard)),
            StoredCaseLine::End(absent, stop_reason) => {
                self.absent.insert(shard, absent);
                self.stop_reason = stop_reason.or(self.stop_reason.take());
            }
        }
    }

    fn keep_reusable(&mut self) {
        self.cases.retain(|_, stored| stored.is_reusable());
    }
}

/// Merges the shards of a `posix` run, and reports what an unsharded run would have reported.
pub fn merge_posix(shards: &ShardSet, run: &Run) -> Result<(), Error> {
    let (config, mut results) = shards.load::<LoadedResults>(run)?;
    let mut breakdowns: Vec<(u64, StoredCaseResult)> =
        std::mem::take(&mut results.breakdowns).into_values().flatten().collect();
    // The map keeps the last result for each index, so sort results with a defect last.
    breakdowns.sort_by_key(|(_, breakdown)| breakdown.has_defect());
    let mut breakdowns = BTreeMap::from_iter(breakdowns);

    // The checks of cases are rebuilt below, and have a `rule` note. The control's check also has
    // that note, but is copied unchanged.
    let is_of_a_case = |check: &Check| {
        check.detail.notes.iter().any(|(label, _)| label == "rule")
            && !check.id.starts_with("control/")
    };
    let prefixes = ["cases_", "causes_", "calls_", "operations_", ELAPSED];
    let count = &|name: &str| {
        prefixes.iter().any(|start| name.starts_with(start)) && name != "cases_felled_count"
    };
    let check = &|check: &Check| {
        check.id == CUT_SHORT || check.id.starts_with("selection/") || is_of_a_case(check)
    };
    shards.forward_events(RecomputedOnMerge { check, notes: &LABELS, count }, run)?;
    let plan =
        CasePlan::new(&config.selection, config.random, shards.seed().unwrap_or(Seed(0)), run)?;
    let (mut reporter, mut unreached) = (CaseReporter::new(run, None), Vec::new());
    for entry in plan.entries {
        let breakdown = breakdowns.remove(&entry.index);
        // A breakdown in another shard replaces a pass, and is reported in addition to a failure.
        let own = results.take(entry.index).filter(|own| breakdown.is_none() || own.has_defect());
        if own.is_none() && breakdown.is_none() {
            unreached.push(entry);
            continue;
        }
        for stored in [own, breakdown].into_iter().flatten() {
            reporter.add_result(&entry, stored)?;
        }
    }
    let reason = results.stop_reason.as_deref().unwrap_or("no shard reached them");
    reporter.report_unrun(unreached.into_iter(), reason);
    let absent: BTreeMap<Feature, String> =
        results.absent.values().flatten().map(|(feature, why)| (*feature, why.clone())).collect();
    let is_disputed =
        |feature: &&Feature| results.absent.values().any(|own| !own.contains_key(feature));
    let disputed: Vec<&str> =
        absent.keys().filter(is_disputed).map(|feature| feature.name()).collect();
    if !disputed.is_empty() {
        let message = format!(
            "only some shards found that the filesystem supports {}, so they did not test the \
             same thing. Give every shard an identically configured filesystem",
            disputed.join(", ")
        );
        run.check(Check::new("shard/features", Status::CouldNotRun, message));
    }
    let elapsed = Duration::from_nanos(shards.count(ELAPSED));
    reporter.summarise(&absent, config.random.is_some(), elapsed);
    Ok(())
}
