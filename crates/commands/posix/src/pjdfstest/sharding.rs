//! Implements `--shard`, `--resume` and `merge` for `pjdfstest`. The unit of work is a test file.

use std::collections::BTreeMap;

use brownout_base::Check;
use brownout_report::{JobResults, RecomputedOnMerge, Run, Shard, ShardSet};
use serde::{Deserialize, Serialize};

use super::checkout::{PjdfstestCheckout, TestFile};
use super::manifest::{FailureManifests, StoredManifest};
use super::select;
use super::summary::PjdfstestSummary;
use super::tap::TestFileResult;
use crate::protocol::TestSandboxConfig;
use crate::{Error, IdSelection, KnownFailureSkipMode, PjdfstestOptions};

/// The settings that all shards of a pjdfstest run must have in common.
#[derive(Serialize, Deserialize)]
struct StoredPjdfstestConfig {
    filesystem: String,
    /// The id and SHA-256 hash of each test file.
    test_files: Vec<(String, String)>,
    selection: IdSelection,
    profile: KnownFailureSkipMode,
    manifests: Vec<StoredManifest>,
}

/// The result of one test file, as a line of `results.jsonl`.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredFileResult {
    pub(super) id: String,
    pub(super) outcome: TestFileResult,
    /// Whether the file failed alongside others, but passed when it ran again alone.
    #[serde(rename = "is_disturbed")]
    pub(super) passed_alone: bool,
    /// Whether the file hung or broke the filesystem, which no manifest can excuse.
    pub(super) is_grave: bool,
}

/// The saved result of each test file, by its id.
#[derive(Default)]
struct FileResults(BTreeMap<String, StoredFileResult>);

impl JobResults for FileResults {
    type Config = StoredPjdfstestConfig;
    type Line = StoredFileResult;
    const TESTS_KERNEL: bool = true;

    fn add(&mut self, _shard: usize, line: StoredFileResult) {
        self.0.insert(line.id.clone(), line);
    }

    fn keep_reusable(&mut self) {
        use TestFileResult::{Passed, Skipped};
        self.0.retain(|_, line| matches!(line.outcome, Passed(_) | Skipped(_)));
    }
}

/// Opens the results file, and reports the results that an interrupted run stored. Returns the
/// `files` that this shard must still run.
pub(super) fn begin<'a>(
    mut files: Vec<&'a TestFile>,
    checkout: &PjdfstestCheckout,
    env: &TestSandboxConfig,
    options: &PjdfstestOptions,
    summary: &mut PjdfstestSummary<'_>,
    run: &Run,
) -> Result<Vec<&'a TestFile>, Error> {
    let test_files = checkout.files.iter().map(|file| (file.id.clone(), file.sha256.clone()));
    let config = StoredPjdfstestConfig {
        filesystem: env.fs_type.clone(),
        test_files: test_files.collect(),
        selection: options.selection.clone(),
        profile: options.profile,
        manifests: summary.manifests.sources.clone(),
    };
    let FileResults(mut earlier) = run.open_results(&config)?;
    // Sort by expected duration, so that round-robin assignment balances the shards.
    files.sort_by_key(|file| (file.must_run_alone, std::cmp::Reverse(file.sleep_count)));
    let shard = run.shard().unwrap_or(Shard::WHOLE);
    if shard.is_idle(files.len() as u64) {
        run.report_idle_shard();
    }
    let mut remaining = Vec::new();
    for (file, index) in files.into_iter().zip(0..) {
        match earlier.remove(&file.id) {
            _ if !shard.owns(index) => summary.mark_unknown(&file.id),
            Some(line) => summary.add_stored(line),
            None => remaining.push(file),
        }
    }
    Ok(remaining)
}

/// Merges the shards of a pjdfstest run, and reports what an unsharded run would have reported.
pub fn merge_pjdfstest(shards: &ShardSet, run: &Run) -> Result<(), Error> {
    let (config, FileResults(mut lines)) = shards.load(run)?;
    let ids: Vec<&str> = config.test_files.iter().map(|(id, _)| id.as_str()).collect();
    let prefixes = ["manifest/", "expectations/stale/", "selection/"];
    let check = &|check: &Check| {
        ids.contains(&check.id.as_str()) || prefixes.iter().any(|start| check.id.starts_with(start))
    };
    let count =
        &|name: &str| ["files_", "stale_", "tests_"].iter().any(|start| name.starts_with(start));
    shards.forward_events(RecomputedOnMerge { check, notes: &["summary"], count }, run)?;
    let manifests = FailureManifests::parse(config.manifests)?;
    let mut summary = PjdfstestSummary::new(&manifests, run);
    let mut selected = ids.clone();
    select(&mut selected, |id| id, config.profile, &config.selection, &mut summary)?;
    let mut unreached = 0;
    for id in selected {
        match lines.remove(id) {
            Some(line) => summary.add_stored(line),
            None => {
                unreached += 1;
                summary.add_blocked(id, "the shard for this file stopped early");
            }
        }
    }
    if unreached > 0 {
        let message =
            format!("{unreached} test files were not run, because their shards stopped early");
        ShardSet::report_cut_short(run, message);
    }
    summary.finish();
    Ok(())
}
