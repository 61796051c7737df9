//! Findings that are replayed by doing again all that led to them: a cell of the matrix, or a boot.

use brownout_base::{Check, Status};
use brownout_block::Filesystem;
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use crate::site::Stage;
use crate::{Cell, MatrixTask, Plan, Share, Task};

pub(crate) const SCHEMA: &str = "brownout.fs-rerun/1";

/// What is done again.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Rerun {
    Boot,
    Matrix { cell: Cell, peer: Option<Box<Filesystem>>, repeat: u32 },
}

/// What a finding keeps in order to be replayed.
#[derive(Serialize, Deserialize)]
struct Stored {
    schema: String,
    filesystem: Filesystem,
    guest: Option<GuestOptions>,
    seed: u64,
    task: Rerun,
}

/// Reports `check`. If it is a failure that was not expected, `replay` will do `task`.
pub(crate) fn report(stage: &Stage<'_>, check: Check, task: Rerun) {
    let (plan, run) = (stage.plan, stage.run);
    if check.status != Status::Fail || run.excuses(&check) {
        return run.check(check);
    }
    let stored = Stored {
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

/// The plan that replays the finding `json`, and its number of repeats.
pub(crate) fn stored_plan(json: serde_json::Value) -> serde_json::Result<(Plan, u32)> {
    let Stored { filesystem, guest, seed, task, .. } = serde_json::from_value(json)?;
    let (task, repeat) = match task {
        Rerun::Boot => (Task::Boot, 1),
        Rerun::Matrix { cell, peer, repeat } => {
            (Task::Matrix(MatrixTask { cells: vec![cell], peer: peer.map(|peer| *peer) }), repeat)
        }
    };
    Ok((Plan { filesystem, task, seed, jobs: 1, guest, share: Share::default() }, repeat))
}
