//! The replay data that is stored with the findings of `fs`, and `brownout replay` for them.

use std::path::{Path, PathBuf};

use brownout_base::{Check, Status};
use brownout_block::FsSpec;
use brownout_report::{Evidence, Run};
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use crate::fuzz::SEED_IMAGE;
use crate::{
    ByteMutation, Error, FsCrashOptions, FsFuzzOptions, FsMatrixOptions, FsOptions, FsPlan, FsTask,
    MatrixCell, Result, WorkAssignment,
};

/// The `schema` of each variant of [`StoredTest`].
const SCHEMAS: [&str; 3] = ["brownout.fs-finding/1", "brownout.fs-fuzz/1", "brownout.fs-rerun/1"];

/// The replay data of a finding.
#[derive(Serialize, Deserialize)]
struct StoredFsFinding {
    filesystem: FsSpec,
    guest: Option<GuestOptions>,
    seed: u64,
    #[serde(flatten)]
    test: StoredTest,
}

/// The test that reproduces a finding.
#[derive(Serialize, Deserialize)]
#[serde(tag = "schema")]
pub(crate) enum StoredTest {
    /// One workload of `fs crash`, or of `fs errors` if it `fails_writes`.
    #[serde(rename = "brownout.fs-finding/1")]
    Workload { fails_writes: bool, task: FsCrashOptions },
    /// One image of `fs fuzz`.
    #[serde(rename = "brownout.fs-fuzz/1")]
    Fuzz { writes: bool, checker: bool, changes: Vec<ByteMutation>, index: u64 },
    #[serde(rename = "brownout.fs-rerun/1")]
    Rerun { task: RerunTask },
}

/// A test whose findings are replayed by repeating it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum RerunTask {
    Boot,
    Matrix { cell: MatrixCell, peer: Option<Box<FsSpec>>, repeat: u32 },
}

impl StoredTest {
    /// Gives `check` the replay data for this test, with the settings of `plan`.
    pub(crate) fn attach(self, check: Check, plan: &FsPlan) -> Check {
        let (filesystem, guest) = (plan.filesystem.clone(), plan.guest.clone());
        let stored = StoredFsFinding { filesystem, guest, seed: plan.seed, test: self };
        Check { replay: serde_json::to_value(stored).ok(), ..check }
    }

    /// The task to run, and its number of repeats. `evidence` is the directory with the seed image.
    fn into_task(self, evidence: &Path) -> (FsTask, u32) {
        match self {
            Self::Workload { fails_writes: false, task } => (FsTask::Crash(task), 1),
            Self::Workload { fails_writes: true, task } => (FsTask::Errors(task), 1),
            Self::Fuzz { writes, checker, changes, index } => {
                let (index, changes) = (Some(index), Some(changes));
                let from = Some(evidence.join(SEED_IMAGE));
                let task = FsFuzzOptions { images: 1, index, writes, checker, from, changes };
                (FsTask::Fuzz(task), 1)
            }
            Self::Rerun { task: RerunTask::Boot } => (FsTask::Boot, 1),
            Self::Rerun { task: RerunTask::Matrix { cell, peer, repeat } } => {
                let task = FsMatrixOptions { cells: vec![cell], peer: peer.map(|peer| *peer) };
                (FsTask::Matrix(task), repeat)
            }
        }
    }
}

impl RerunTask {
    /// Reports `check`. An unexpected failure also gets replay data that repeats this task.
    pub(crate) fn report(self, check: Check, plan: &FsPlan, run: &Run) {
        let check = StoredTest::Rerun { task: self }.attach(check, plan);
        run.check(replayable_if_unexpected(check, run));
    }
}

/// Keeps the replay data of `check` only if it is an unexpected failure, and the run's evidence can
/// be saved.
pub(crate) fn replayable_if_unexpected(check: Check, run: &Run) -> Check {
    if check.status != Status::Fail || run.excuses(&check) {
        return Check { replay: None, ..check };
    }
    match run.evidence_dir() {
        Ok(_) => check,
        Err(error) => Check { replay: None, ..check }.note("not kept", error),
    }
}

/// Replays the finding `number`, or every finding, against the current driver. `guest` overrides
/// the guest that was stored with the finding.
///
/// # Errors
/// If the evidence cannot be read, or the replay stops before it has a verdict.
pub fn replay(
    evidence: &Evidence,
    number: Option<u32>,
    scratch: Option<PathBuf>,
    guest: Option<GuestOptions>,
    run: &Run,
) -> Result<()> {
    evidence.with_findings(number, |evidence, chosen| {
        for check in chosen {
            let json = check.replay.clone().unwrap_or_default();
            let text = json.to_string();
            for schema in SCHEMAS {
                brownout_report::require_version(text.as_bytes(), schema, evidence.dir())?;
            }
            let corrupt = |cause| Error::Replay(format!("the stored finding is corrupt: {cause}"));
            let StoredFsFinding { filesystem, guest: stored_guest, seed, test } =
                serde_json::from_value(json).map_err(corrupt)?;
            run.note("replaying", format!("{} on {}", check.id, filesystem.given));
            let (task, repeat) = test.into_task(evidence.dir());
            let (guest, assignment) = (guest.clone().or(stored_guest), WorkAssignment::default());
            let plan = FsPlan { filesystem, task, seed, jobs: 1, guest, assignment };
            crate::run_fs(&FsOptions { plan, repeat, scratch: scratch.clone() }, run)?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_findings_are_read_and_keep_their_schema() {
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../formats/0.1");
        for (sample, schema) in ["fs-crash", "fs-fuzz", "fs-matrix"].into_iter().zip(SCHEMAS) {
            let events =
                std::fs::read_to_string(samples.join(sample).join("events.jsonl")).unwrap();
            let (_, replay) = events.split_once("\"replay\":").unwrap();
            let mut parser = serde_json::Deserializer::from_str(replay);
            let stored = StoredFsFinding::deserialize(&mut parser).unwrap();
            assert_eq!(serde_json::to_value(stored).unwrap()["schema"], schema);
        }
    }
}
