//! Shrinks a failure to its shortest workload, and reports it with the files that reproduce it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use brownout_base::{Check, RemovalOrder, RetestResult, ddmin};
use brownout_block::{BlockCrash, BlockTrace, write_image};
use brownout_model::FileContent;

use super::scheduler::WorkloadScheduler;
use super::trigger::triggers;
use super::verifier::FsViolation;
use super::workload::{FsWorkload, WorkloadTree};
use crate::checks::failed_check;
use crate::engine::FsEngine;
use crate::protocol::FsResponse;
use crate::replay::StoredTest;
use crate::{BudgetOptions, FsCrashOptions, FsTask, Result};

const MAX_SHRINK_TRIES: u32 = 60;
const MAX_SHOWN: usize = 30;
const REPLAYED_STATES: u64 = 500;

/// A crash state that failed its tests, with the workload and the power cuts that led to it.
pub(super) struct FailedState {
    pub(super) workload: FsWorkload,
    pub(super) violation: FsViolation,
    /// The block trace and the crash of the workload, then of each recovery. It is empty if the
    /// workload failed without a power cut.
    pub(super) crashes: Vec<(BlockTrace, BlockCrash)>,
    /// The number of operations that had completed.
    pub(super) completed: usize,
    /// For each operation, the number of log entries when it completed.
    pub(super) op_ends: Vec<usize>,
    /// For `fs errors`: the blocks that changed once the disk worked again.
    pub(super) changed_blocks: String,
}

impl WorkloadScheduler<'_> {
    /// Removes operations from the workload with this `number`, as long as `retest` finds the same
    /// kind of violation. The supervisor gets `failure` first, in case the run ends meanwhile.
    pub(super) fn shrink(
        &self,
        number: u64,
        mut failure: FailedState,
        mut retest: impl FnMut(&FsWorkload) -> Result<Option<FailedState>>,
    ) -> Result<FailedState> {
        let engine = self.engine;
        engine.supervisor.send(&FsResponse::Unshrunk(number, failure.to_check(engine, self.task)));
        let ops = failure.workload.0.clone();
        if ops.len() > MAX_SHOWN {
            let headline = failure.violation.headline();
            let text = format!("in a workload of {} operations, {headline}", ops.len());
            engine.note("shrinking", text);
        }
        let mut tries = 0;
        ddmin(ops, RemovalOrder::LastToFirst, |fewer| -> Result<_> {
            if tries == MAX_SHRINK_TRIES || engine.is_stopping() {
                return Ok(RetestResult::Stop);
            }
            if fewer.is_empty() || WorkloadTree::generic().trace(&fewer, false).is_none() {
                return Ok(RetestResult::NotReproduced);
            }
            tries += 1;
            match retest(&FsWorkload(fewer))? {
                Some(again) if again.violation.kind == failure.violation.kind => failure = again,
                _ => return Ok(RetestResult::NotReproduced),
            }
            Ok(RetestResult::StillFails(failure.workload.0.clone()))
        })?;
        Ok(failure)
    }

    /// Sends `failure` to the supervisor with its images, write log and workload. Only the
    /// supervisor can drop a repeat, because an expectation may excuse one of two similar findings.
    pub(super) fn report(&self, failure: &FailedState) -> Result<()> {
        let mut check = failure.to_check(self.engine, self.task);
        self.findings.lock().insert(check.id.clone());
        check = check.note("blocks changed afterwards", &failure.changed_blocks);
        if self.engine.is_out_of_time() {
            let text =
                "--max-time ran out first, so the fully shrunk finding may have a different id";
            check = check.note("not shrunk", text);
        }
        send(self.engine, check, |dir| {
            if let Some((trace, _)) = failure.crashes.first() {
                let start = BlockCrash { flushed: 0, end: 0, persisted: Vec::new() };
                save_image(dir, "start.img", &trace.image(&start))?;
                fs::write(dir.join("writes.log"), trace.log.encode())?;
            }
            if let Some((trace, crash)) = failure.crashes.last() {
                save_image(dir, "crash.img", &trace.image(crash))?;
            }
            fs::write(dir.join("workload.txt"), failure.workload.to_string())
        })
    }
}

impl FailedState {
    /// Lists the operations up to the failure, with a marker line for the `event` that caused it.
    fn list_ops(&self, event: Option<&str>) -> Vec<String> {
        let running = self.completed + 1;
        let ops = self.workload.0.iter().zip(1..=running);
        let mut lines: Vec<String> = ops.map(|(op, number)| format!("{number:>4}  {op}")).collect();
        match event {
            Some(event) if running <= self.workload.0.len() => {
                lines.push(format!("      ---- {event} before operation {running} completes ----"));
            }
            Some(event) => lines.push(format!("      ---- {event} here ----")),
            None => {}
        }
        lines.split_off(lines.len().saturating_sub(MAX_SHOWN))
    }

    /// Builds the failed check for this state, including its replay data.
    fn to_check(&self, engine: &FsEngine, task: &FsCrashOptions) -> Check {
        let (plan, violation) = (&engine.plan, &self.violation);
        let fails_writes = matches!(plan.task, FsTask::Errors(_));
        let (when, event) = match (self.crashes.len(), fails_writes) {
            (0, false) => ("with no power cut", None),
            (_, true) => ("after write errors", Some("the disk begins to fail")),
            (1, _) => ("after a power cut", Some("power fails")),
            _ => ("after a power cut and another during recovery", Some("power fails")),
        };
        let id = format!("{}/{}/{}", plan.task.name(), violation.id(), self.workload.signature());
        let headline = format!("{when}, {}", violation.headline());
        let mut check = failed_check(id, &headline, &violation.detail);
        let details = std::mem::replace(&mut check.detail.excerpt, self.list_ops(event));
        check = check.note("it said", details.join("\n"));
        if !fails_writes {
            for (level, (trace, crash)) in self.crashes.iter().enumerate() {
                let label = if level == 0 { "lost writes" } else { "in recovery" };
                check = check.note(label, trace.describe_losses(crash).join("\n"));
            }
        }
        let task = FsCrashOptions {
            workload: Some(self.workload.clone()),
            length: None,
            max_states: Some(REPLAYED_STATES),
            limits: BudgetOptions::default(),
            ..task.clone()
        };
        check = check.note("trigger", triggers(self).join("\n"));
        StoredTest::Workload { fails_writes, task }.attach(check, plan)
    }
}

/// Writes `image` to the new file `name` in `dir`.
pub(super) fn save_image(dir: &Path, name: &str, image: &FileContent) -> io::Result<()> {
    write_image(image, &File::create_new(dir.join(name))?)
}

/// Sends `check` to the supervisor, with the files that `save` writes to a new directory.
pub(super) fn send(
    engine: &FsEngine,
    check: Check,
    save: impl FnOnce(&Path) -> io::Result<()>,
) -> Result<()> {
    let dir = engine.sandbox.make_dir("finding")?;
    save(&dir).map_err(|cause| engine.scratch_error(cause))?;
    engine.supervisor.send(&FsResponse::Finding(check, dir));
    Ok(())
}
