//! Shrinks a failure to its shortest workload, and reports it with the files that reproduce it.

use std::fs::{self, File};
use std::path::PathBuf;

use brownout_base::Check;
use brownout_block::{BlockCrash, BlockTrace, FsSpec, write_image};
use brownout_model::FileContent;
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use super::tester::FailedState;
use super::trigger::triggers;
use super::workload::FsWorkload;
use crate::engine::{FsEngine, failed_check, is_out_of_time, is_stopping, note, send};
use crate::message::FsMessage;
use crate::{BudgetOptions, CrashTask, Error, FsPlan, FsTask, WorkAssignment};

pub(crate) const SCHEMA: &str = "brownout.fs-finding/1";
const MAX_SHRINK_TRIES: u32 = 60;
const MAX_SHOWN: usize = 30;
const REPLAYED_STATES: u64 = 500;

/// The replay data of a finding of `fs crash` or `fs errors`.
#[derive(Serialize, Deserialize)]
struct StoredCrashFinding {
    schema: String,
    fails_writes: bool,
    filesystem: FsSpec,
    task: CrashTask,
    seed: u64,
    guest: Option<GuestOptions>,
}

/// Removes operations from `workload` as long as `fails` still finds the same kind of violation.
pub(super) fn shrink(
    mut workload: FsWorkload,
    mut failure: FailedState,
    mut fails: impl FnMut(&FsWorkload) -> Result<Option<FailedState>, Error>,
) -> Result<(FsWorkload, FailedState), Error> {
    let (len, mut tries) = (workload.0.len(), 0);
    if len > MAX_SHOWN {
        note(
            "shrinking",
            format!("in a workload of {len} operations, {}", failure.violation.headline()),
        );
    }
    let mut attempt =
        |workload: &mut FsWorkload, removed: std::ops::Range<usize>| -> Result<bool, Error> {
            if removed.is_empty()
                || removed.len() == workload.0.len()
                || tries == MAX_SHRINK_TRIES
                || is_stopping()
            {
                return Ok(false);
            }
            let mut fewer = workload.clone();
            fewer.0.drain(removed);
            if super::workload::InitialTree::generic().trace(&fewer.0, false).is_none() {
                return Ok(false);
            }
            tries += 1;
            let Some(again) =
                fails(&fewer)?.filter(|again| again.violation.kind == failure.violation.kind)
            else {
                return Ok(false);
            };
            (*workload, failure) = (fewer, again);
            Ok(true)
        };
    let mut width = len.div_ceil(2);
    loop {
        let (mut end, mut has_shrunk) = (workload.0.len(), false);
        while end > 0 {
            let start = end.saturating_sub(width);
            has_shrunk |= attempt(&mut workload, start..end)?;
            end = start;
        }
        if width == 1 && !has_shrunk {
            return Ok((workload, failure));
        }
        width = width.min(workload.0.len()).div_ceil(2);
    }
}

/// Creates a directory that holds the starting image and write log of `trace`, and the `failed`
/// image.
pub(super) fn save_images(
    engine: &FsEngine,
    trace: Option<&BlockTrace>,
    failed: Option<FileContent>,
) -> Result<PathBuf, Error> {
    let dir = engine.sandbox.make_dir("finding")?;
    let start =
        trace.map(|trace| trace.image(&BlockCrash { flushed: 0, end: 0, persisted: Vec::new() }));
    [("start.img", start), ("crash.img", failed)]
        .into_iter()
        .try_for_each(|(name, image)| {
            image.map_or(Ok(()), |image| write_image(&image, &File::create_new(dir.join(name))?))
        })
        .and_then(|()| {
            trace.map_or(Ok(()), |trace| fs::write(dir.join("writes.log"), trace.log.encode()))
        })
        .map_err(|cause| engine.sandbox.scratch_error(cause))?;
    Ok(dir)
}

/// Lists the operations up to the failure, with a marker line for the `event` that happened after
/// `completed` operations.
fn list_ops(workload: &FsWorkload, completed: usize, event: &str) -> Vec<String> {
    let line = |(index, op): (usize, &super::op::FsOp)| format!("{:>4}  {op}", index + 1);
    let mut lines: Vec<String> =
        workload.0.iter().enumerate().take(completed + 1).map(line).collect();
    let during = if completed < workload.0.len() {
        format!("before operation {} completes", completed + 1)
    } else {
        "here".to_owned()
    };
    lines.extend((!event.is_empty()).then(|| format!("      ---- {event} {during} ----")));
    lines.split_off(lines.len().saturating_sub(MAX_SHOWN))
}

fn check_id(engine: &FsEngine, workload: &FsWorkload, failure: &FailedState) -> String {
    format!(
        "{}/{}/{}",
        engine.plan.task.name(),
        failure.violation.kind.replace(' ', "-"),
        workload.signature()
    )
}

/// Builds the failed check for `failure`, including its replay data.
pub(super) fn to_check(
    engine: &FsEngine,
    task: &CrashTask,
    workload: &FsWorkload,
    failure: &FailedState,
) -> Check {
    let fails_writes = matches!(engine.plan.task, FsTask::Errors(_));
    let (when, event) = match (failure.crashes.len(), fails_writes) {
        (0, false) => ("with no power cut", ""),
        (_, true) => ("after write errors", "the disk begins to fail"),
        (1, _) => ("after a power cut", "power fails"),
        _ => ("after a power cut and another during recovery", "power fails"),
    };
    let mut check = failed_check(
        check_id(engine, workload, failure),
        &format!("{when}, {}", failure.violation.headline()),
        &failure.violation.detail,
    );
    let details =
        std::mem::replace(&mut check.detail.excerpt, list_ops(workload, failure.completed, event));
    check = check.note("it said", details.join("\n"));
    for ((trace, crash), level) in failure.crashes.iter().zip(0..).filter(|_| !fails_writes) {
        check = check.note(
            if level == 0 { "lost writes" } else { "in recovery" },
            trace.describe_losses(crash).join("\n"),
        );
    }
    check = check.note("trigger", triggers(workload, failure).join("\n"));
    let stored = StoredCrashFinding {
        schema: SCHEMA.to_owned(),
        fails_writes,
        filesystem: engine.plan.filesystem.clone(),
        task: CrashTask {
            workload: Some(workload.clone()),
            length: None,
            max_states: Some(REPLAYED_STATES),
            limits: BudgetOptions::default(),
            ..task.clone()
        },
        seed: engine.plan.seed,
        guest: engine.plan.guest.clone(),
    };
    Check { replay: serde_json::to_value(stored).ok(), ..check }
}

/// Sends `check` to the supervisor, with the images, write log and shrunk workload of `failure`.
pub(super) fn report(
    engine: &FsEngine,
    workload: &FsWorkload,
    failure: &FailedState,
    mut check: Check,
) -> Result<(), Error> {
    if is_out_of_time() {
        check = check.note(
            "not shrunk",
            "--max-time ran out first, so the fully shrunk finding may have a different id",
        );
    }
    let files = save_images(
        engine,
        failure.crashes.first().map(|(trace, _)| trace),
        failure.crashes.last().map(|(trace, crash)| trace.image(crash)),
    )?;
    fs::write(files.join("workload.txt"), workload.to_string())
        .map_err(|cause| engine.sandbox.scratch_error(cause))?;
    send(&FsMessage::Finding(check, files));
    Ok(())
}

/// Parses a finding's replay data into a plan.
pub(crate) fn replay_plan(json: serde_json::Value) -> serde_json::Result<FsPlan> {
    let StoredCrashFinding { fails_writes, filesystem, task, seed, guest, .. } =
        serde_json::from_value(json)?;
    let task = if fails_writes { FsTask::Errors(task) } else { FsTask::Crash(task) };
    Ok(FsPlan { filesystem, task, seed, jobs: 1, guest, assignment: WorkAssignment::default() })
}
