//! `--shard`, `--resume` and `merge`. The unit of work is a file.

use std::collections::BTreeMap;

use brownout_base::{Check, Status};
use brownout_report::{Derived, Run, Shard, Shards};
use serde::{Deserialize, Serialize};

use super::checkout::{Checkout, TestFile};
use super::manifest::{Manifests, Source};
use super::select;
use super::summary::Summary;
use super::tap::Outcome;
use crate::protocol::Ground;
use crate::{Error, PjdfstestOptions, Profile, Selection};

/// All that decides the files, and what their outcomes mean.
#[derive(Serialize, Deserialize)]
struct Terms {
    filesystem: String,
    /// The id and the hash of each.
    test_files: Vec<(String, String)>,
    selection: Selection,
    profile: Profile,
    manifests: Vec<Source>,
}

/// A line of `results.jsonl`.
#[derive(Serialize, Deserialize)]
pub(super) struct Line {
    pub(super) id: String,
    pub(super) outcome: Outcome,
    /// Whether it failed in company, and not alone.
    pub(super) is_disturbed: bool,
    /// Whether it hung, or left the filesystem not working.
    pub(super) is_grave: bool,
}

/// Begins the results, reports those that an interrupted run left, and returns the `files` that remain to be run here.
pub(super) fn begin<'a>(
    mut files: Vec<&'a TestFile>,
    checkout: &Checkout,
    ground: &Ground,
    options: &PjdfstestOptions,
    summary: &mut Summary<'_>,
    run: &Run,
) -> Result<Vec<&'a TestFile>, Error> {
    let terms = Terms {
        filesystem: ground.kind.clone(),
        test_files: checkout
            .files
            .iter()
            .map(|file| (file.id.clone(), file.sha256.clone()))
            .collect(),
        selection: options.selection.clone(),
        profile: options.profile,
        manifests: summary.manifests.sources.clone(),
    };
    let mut earlier = BTreeMap::new();
    run.begin_results(&terms, |line: Line| drop(earlier.insert(line.id.clone(), line)))?;
    // Files that take about as long stand side by side, so each shard gets one of them.
    files.sort_by_key(|file| (file.must_run_alone, std::cmp::Reverse(file.sleeps)));
    let (shard, mut remaining, mut is_idle) =
        (run.shard().unwrap_or(Shard::WHOLE), Vec::new(), true);
    for (file, place) in files.into_iter().zip(0..) {
        is_idle &= !shard.owns(place);
        match earlier.remove(&file.id) {
            _ if !shard.owns(place) => summary.leave_to_others(&file.id),
            Some(line @ Line { outcome: Outcome::Passed(_) | Outcome::Skipped(_), .. }) => {
                summary.take_line(line)
            }
            _ => remaining.push(file),
        }
    }
    if is_idle {
        run.report_idle_shard();
    }
    Ok(remaining)
}

/// Reports what the run that `shards` stand for would have.
pub fn merge_pjdfstest(shards: &Shards, run: &Run) -> Result<(), Error> {
    let (terms, mut lines) = (shards.terms::<Terms>()?, BTreeMap::new());
    shards.results(|_, line: Line| drop(lines.insert(line.id.clone(), line)))?;
    shards.require_one_kernel(run);
    let ids: Vec<&str> = terms.test_files.iter().map(|(id, _)| id.as_str()).collect();
    let check = &|check: &Check| {
        ids.contains(&check.id.as_str())
            || ["run/disturbed", "manifest/", "expectations/stale/", "selection/"]
                .iter()
                .any(|start| check.id.starts_with(start))
    };
    let count =
        &|name: &str| ["files_", "stale_", "tests_"].iter().any(|start| name.starts_with(start));
    shards.pass_on(Derived { check, notes: &["summary"], count }, run)?;
    let manifests = Manifests::parse(terms.manifests)?;
    let mut summary = Summary::new(&manifests, run);
    let selected = select(&ids, terms.profile, &terms.selection, &mut summary, run)?;
    let mut unreached = 0;
    for (id, _) in ids.iter().zip(selected).filter(|(_, is_selected)| *is_selected) {
        match lines.remove(*id) {
            Some(line) => summary.take_line(line),
            None => {
                unreached += 1;
                summary.block(id, "its shard was cut short");
            }
        }
    }
    if unreached > 0 && !run.has_unjudged() {
        let message = format!("{unreached} files were not run, as no shard reached them");
        run.check(Check::new("run/cut-short", Status::CouldNotRun, message));
    }
    summary.finish();
    Ok(())
}
