//! Shrinks a failure to its shortest workload, and reports it with its files.

use std::fs::{self, File};
use std::path::PathBuf;

use brownout_base::Check;
use brownout_block::{Cut, Filesystem, Tape, write_image};
use brownout_model::Content;
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use super::trial::Failure;
use super::trigger::triggers;
use super::workload::Steps;
use crate::engine::{Engine, failure, is_out_of_time, is_stopping, note, send};
use crate::message::Message;
use crate::{CrashTask, Error, Limits, Plan, Share, Task};

pub(crate) const SCHEMA: &str = "brownout.fs-finding/1";
const MOST_TRIES: u32 = 60;
const MOST_SHOWN: usize = 30;
const REPLAYED_STATES: u64 = 500;

/// What a finding keeps in order to be replayed.
#[derive(Serialize, Deserialize)]
struct Stored {
    schema: String,
    fails_writes: bool,
    filesystem: Filesystem,
    task: CrashTask,
    seed: u64,
    guest: Option<GuestOptions>,
}

/// Takes steps out for as long as `fails` finds the same kind of flaw.
pub(super) fn shrink(
    mut steps: Steps,
    mut found: Failure,
    mut fails: impl FnMut(&Steps) -> Result<Option<Failure>, Error>,
) -> Result<(Steps, Failure), Error> {
    let (len, mut tries) = (steps.0.len(), 0);
    if len > MOST_SHOWN {
        note("shrinking", format!("in a workload of {len} operations, {}", found.flaw.headline()));
    }
    let mut attempt = |steps: &mut Steps, gone: std::ops::Range<usize>| -> Result<bool, Error> {
        if gone.is_empty() || gone.len() == steps.0.len() || tries == MOST_TRIES || is_stopping() {
            return Ok(false);
        }
        let mut fewer = steps.clone();
        fewer.0.drain(gone);
        if super::workload::Ground::imagined().script(&fewer.0, false).is_none() {
            return Ok(false);
        }
        tries += 1;
        let Some(again) = fails(&fewer)?.filter(|again| again.flaw.kind == found.flaw.kind) else {
            return Ok(false);
        };
        (*steps, found) = (fewer, again);
        Ok(true)
    };
    let mut width = len.div_ceil(2);
    loop {
        let (mut end, mut has_shrunk) = (steps.0.len(), false);
        while end > 0 {
            let start = end.saturating_sub(width);
            has_shrunk |= attempt(&mut steps, start..end)?;
            end = start;
        }
        if width == 1 && !has_shrunk {
            return Ok((steps, found));
        }
        width = width.min(steps.0.len()).div_ceil(2);
    }
}

/// A new directory with the start and the log of `tape`, and the image that `failed`.
pub(super) fn exhibits(
    engine: &Engine,
    tape: Option<&Tape>,
    failed: Option<Content>,
) -> Result<PathBuf, Error> {
    let dir = engine.dock.make_dir("finding")?;
    let start = tape.map(|tape| tape.image(&Cut { flushed: 0, end: 0, kept: Vec::new() }));
    [("start.img", start), ("crash.img", failed)]
        .into_iter()
        .try_for_each(|(name, image)| {
            image.map_or(Ok(()), |image| write_image(&image, &File::create_new(dir.join(name))?))
        })
        .and_then(|()| {
            tape.map_or(Ok(()), |tape| fs::write(dir.join("writes.log"), tape.log.encode()))
        })
        .map_err(|cause| engine.dock.unusable(cause))?;
    Ok(dir)
}

/// The steps, with a line for the `event` that came once `ended` of them had ended.
fn listing(steps: &Steps, ended: usize, event: &str) -> Vec<String> {
    let line = |(index, step): (usize, &super::step::Step)| format!("{:>4}  {step}", index + 1);
    let mut lines: Vec<String> = steps.0.iter().enumerate().take(ended + 1).map(line).collect();
    let during = if ended < steps.0.len() {
        format!("before step {} has ended", ended + 1)
    } else {
        "here".to_owned()
    };
    lines.extend((!event.is_empty()).then(|| format!("      ---- {event} {during} ----")));
    lines.split_off(lines.len().saturating_sub(MOST_SHOWN))
}

fn id(engine: &Engine, steps: &Steps, found: &Failure) -> String {
    format!(
        "{}/{}/{}",
        engine.plan.task.name(),
        found.flaw.kind.replace(' ', "-"),
        steps.signature()
    )
}

/// The check for `found`, with what `replay` needs.
pub(super) fn describe(engine: &Engine, task: &CrashTask, steps: &Steps, found: &Failure) -> Check {
    let fails_writes = matches!(engine.plan.task, Task::Errors(_));
    let (when, event) = match (found.cuts.len(), fails_writes) {
        (0, false) => ("with no power cut", ""),
        (_, true) => ("after write errors", "the disk begins to fail"),
        (1, _) => ("after a power cut", "power fails"),
        _ => ("after a power cut, and another in recovery", "power fails"),
    };
    let mut check = failure(
        id(engine, steps, found),
        &format!("{when}, {}", found.flaw.headline()),
        &found.flaw.said,
    );
    let said = std::mem::replace(&mut check.detail.excerpt, listing(steps, found.ended, event));
    check = check.note("it said", said.join("\n"));
    for ((tape, cut), level) in found.cuts.iter().zip(0..).filter(|_| !fails_writes) {
        check = check.note(
            if level == 0 { "lost writes" } else { "in recovery" },
            tape.losses(cut).join("\n"),
        );
    }
    check = check.note("trigger", triggers(steps, found).join("\n"));
    let stored = Stored {
        schema: SCHEMA.to_owned(),
        fails_writes,
        filesystem: engine.plan.filesystem.clone(),
        task: CrashTask {
            workload: Some(steps.clone()),
            length: None,
            max_states: Some(REPLAYED_STATES),
            limits: Limits::default(),
            ..task.clone()
        },
        seed: engine.plan.seed,
        guest: engine.plan.guest.clone(),
    };
    Check { replay: serde_json::to_value(stored).ok(), ..check }
}

/// Reports `found`, which has been shrunk to `steps`, as `check`.
pub(super) fn report(
    engine: &Engine,
    steps: &Steps,
    found: &Failure,
    mut check: Check,
) -> Result<(), Error> {
    if is_out_of_time() {
        check = check.note(
            "not shrunk",
            "--max-time ended first, so the id may differ from that of the shortest workload",
        );
    }
    let files = exhibits(
        engine,
        found.cuts.first().map(|(tape, _)| tape),
        found.cuts.last().map(|(tape, cut)| tape.image(cut)),
    )?;
    fs::write(files.join("workload.txt"), steps.to_string())
        .map_err(|cause| engine.dock.unusable(cause))?;
    send(&Message::Finding(check, files));
    Ok(())
}

/// The plan that replays the finding `json`.
pub(crate) fn stored_plan(json: serde_json::Value) -> serde_json::Result<Plan> {
    let Stored { fails_writes, filesystem, task, seed, guest, .. } = serde_json::from_value(json)?;
    let task = if fails_writes { Task::Errors(task) } else { Task::Crash(task) };
    Ok(Plan { filesystem, task, seed, jobs: 1, guest, share: Share::default() })
}
