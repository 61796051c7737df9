//! Replay data for `fs matrix` and `fs boot`, whose findings are replayed by repeating the test.

use brownout_base::{Check, Status};
use brownout_block::FsSpec;
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use crate::context::FsContext;
use crate::{FsMatrixOptions, FsPlan, FsTask, WriterInterruptionKind};

pub(crate) const SCHEMA: &str = "brownout.fs-rerun/1";

/// The test to repeat in order to replay a finding.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum RerunTask {
    Boot,
    Matrix { cell: WriterInterruptionKind, peer: Option<Box<FsSpec>>, repeat: u32 },
}

/// The replay data of a finding of `fs matrix` or `fs boot`.
#[derive(Serialize, Deserialize)]
struct StoredRerun {
    schema: String,
    filesystem: FsSpec,
    guest: Option<GuestOptions>,
    seed: u64,
    task: RerunTask,
}

/// Reports `check`. An unexpected failure also gets replay data that repeats `task`.
pub(crate) fn report(context: &FsContext<'_>, check: Check, task: RerunTask) {
    let (plan, run) = (context.plan, context.run);
    if check.status != Status::Fail || run.excuses(&check) {
        return run.check(check);
    }
    let stored = StoredRerun {
        schema: SCHEMA.to_owned(),
        filesystem: plan.filesystem.clone(),
        guest: plan.guest.clone(),
        seed: plan.seed,
        task,
    };
    run.check(match run.evidence_dir() {
        Ok(_) => Check { replay: serde_json::to_value(stored).ok(), ..check },
        Err(error) => check.note("not kept", error),
    });
}

/// Parses a finding's replay data into a plan and a number of repeats.
pub(crate) fn replay_plan(json: serde_json::Value) -> serde_json::Result<(FsPlan, u32)> {
    let StoredRerun { filesystem, guest, seed, task, .. } = serde_json::from_value(json)?;
    let (task, repeat) = match task {
        RerunTask::Boot => (FsTask::Boot, 1),
        RerunTask::Matrix { cell, peer, repeat } => (
            FsTask::Matrix(FsMatrixOptions { cells: vec![cell], peer: peer.map(|peer| *peer) }),
            repeat,
        ),
    };
    Ok((FsPlan::for_replay(filesystem, task, seed, guest), repeat))
}
