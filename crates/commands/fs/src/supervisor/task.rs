//! Supervises an engine that runs a whole task: reports its results, detects hangs, and verifies
//! that no process or loop device is left behind.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Event, Progress, ProgressUpdate, Status};
use brownout_block::KernelLogWatch;
use brownout_process::{ChildStopReason, LocalProcess, Received, ScratchDir};
use brownout_sys::{FAST_POLL, LoopDeviceId, wait_until};
use brownout_vm::{GUEST_SCRATCH, HostOrGuest, Vm};

use super::evidence::{blocked_stacks, save_files};
use crate::context::{FsContext, FsEngineProcess, receive};
use crate::protocol::{EngineStartupConfig, FsRequest, FsResponse};
use crate::replay::replayable_if_unexpected;
use crate::{Error, FsPlan, FsTask, Result};

/// The run stops after this many findings. A broken filesystem fails most workloads, and each
/// finding saves an image.
const MAX_FINDINGS: u32 = 3;
const DETACH_TIMEOUT: Duration = Duration::from_secs(30);

/// Supervises one run of a task. `--repeat` makes several.
struct TaskSupervisor<'a> {
    context: &'a FsContext<'a>,
    engine: FsEngineProcess<'a>,
    scratch: &'a Path,
    loop_devices: Vec<LoopDeviceId>,
    /// The engine's current phase.
    activity: String,
    progress: Option<Progress>,
    controls_passed: bool,
    unexpected_findings: u32,
    /// The failures that the engine is still shrinking, by the number of their work unit.
    unshrunk: BTreeMap<u64, Check>,
}

/// Runs `plan` in a new engine. `kernel_log` is the host's, unless the engine runs in a guest.
pub(super) fn supervise(
    context: &FsContext<'_>,
    plan: &FsPlan,
    scratch: ScratchDir,
    kernel_log: Option<&mut KernelLogWatch>,
) -> Result<()> {
    let dir = context.guest.map_or(scratch.path(), |_| GUEST_SCRATCH.as_ref());
    let job = EngineStartupConfig::Task { plan: Box::new(plan.clone()), scratch: dir.to_owned() };
    let mut task = TaskSupervisor {
        context,
        engine: context.spawn_engine(None, &job)?,
        scratch: scratch.path(),
        loop_devices: Vec::new(),
        activity: "starting".to_owned(),
        progress: None,
        controls_passed: false,
        unexpected_findings: 0,
        unshrunk: BTreeMap::new(),
    };
    let result = task.receive_all(kernel_log);
    task.progress = None;
    // Report the failures that the engine was still shrinking.
    for check in task.unshrunk.into_values() {
        if context.is_new_finding(&check) {
            let check = replayable_if_unexpected(check, context.run);
            context.report(check.note("not shrunk", "the run ended first"));
        }
    }
    match (task.engine.transport, &result) {
        (HostOrGuest::Host(process), _) => stop_engine(context, process, &task.loop_devices),
        (_, Err(Error::Guest(_))) => {}
        (HostOrGuest::Guest(vm), _) => return result.and(shut_down(context, *vm, &task.activity)),
    }
    result
}

impl TaskSupervisor<'_> {
    fn receive_all(&mut self, mut kernel_log: Option<&mut KernelLogWatch>) -> Result<()> {
        loop {
            let received = receive(&mut self.engine);
            // Save any kernel bug first, so a resume cannot skip the workload that caused it.
            if let Some(check) = kernel_log.as_mut().and_then(|log| log.poll_alert()) {
                self.context.run.save_pending(check);
            }
            if let Some(vm) = self.engine.transport.vm() {
                self.context.report_kernel(&vm.take_reports(), &self.activity);
            }
            match received? {
                Received::Response(FsResponse::TaskDone) => return Ok(()),
                Received::Response(response) => self.on_response(response)?,
                Received::Event(event) => self.on_event(event),
                Received::Output(_) | Received::Idle => {}
                Received::Stopped(stop) => return self.on_stop(stop),
            }
        }
    }

    fn on_event(&mut self, event: Event) {
        let run = self.context.run;
        match event {
            Event::Check(check) => self.context.report(*check),
            // Only the first run of `--repeat` reports its notes.
            Event::Note { .. } if self.context.repeats.lock().runs() > 0 => {}
            // The supervisor owns the bar, so that the bar ends even if the engine hangs.
            Event::Progress(_, ProgressUpdate::Started { activity, total }) => {
                tracing::debug!(activity, total, "the engine began a phase");
                self.progress = Some(run.progress(&activity, total));
                self.activity = activity;
            }
            Event::Progress(_, update) => {
                if let (ProgressUpdate::Advanced(units), Some(bar)) = (update, &self.progress) {
                    bar.advance_by(units);
                }
            }
            event => run.report(event),
        }
    }

    fn on_response(&mut self, response: FsResponse) -> Result<()> {
        match response {
            FsResponse::ControlsPassed => {
                self.controls_passed = true;
                self.context.repeats.lock().start_clock();
            }
            FsResponse::LoopAttached(id) => self.loop_devices.push(id),
            FsResponse::Unshrunk(unit, check) => drop(self.unshrunk.insert(unit, check)),
            FsResponse::Finding(check, files) if self.unexpected_findings < MAX_FINDINGS => {
                self.on_finding(check, files)?;
            }
            FsResponse::ShrinkDone(unit) => drop(self.unshrunk.remove(&unit)),
            FsResponse::SaveResult(line) => self.context.run.save_result(&line),
            FsResponse::IdleShard => self.context.run.report_idle_shard(),
            _ => {}
        }
        Ok(())
    }

    /// Reports the finding `check`, and saves the engine's directory `files` with it.
    fn on_finding(&mut self, check: Check, mut files: PathBuf) -> Result<()> {
        let (context, run) = (self.context, self.context.run);
        if let Some(vm) = self.engine.transport.vm() {
            let guest_dir = std::mem::replace(&mut files, self.scratch.join("finding"));
            vm.fetch(&guest_dir, &files, |_| true)?;
        }
        if context.is_new_finding(&check) {
            let is_expected = run.excuses(&check);
            if is_expected || context.repeats.lock().has_shown_unexpected(&check.id) {
                context.report(Check { replay: None, ..check });
            } else {
                context.report(save_files(check, &files, run));
            }
            self.unexpected_findings += u32::from(!is_expected);
            if self.unexpected_findings == MAX_FINDINGS {
                run.mark_prefix_not_run("");
                self.engine.send(&FsRequest::StopTask)?;
            }
        }
        // Anything that is not removed here is deleted with the scratch directory.
        let _ = std::fs::remove_dir_all(files);
        Ok(())
    }

    /// Reports that the engine stopped before its task was done.
    fn on_stop(&mut self, stop: ChildStopReason) -> Result<()> {
        let FsContext { plan, run, .. } = self.context;
        let limit = plan.filesystem.limit;
        run.mark_prefix_not_run("");
        match stop {
            ChildStopReason::Exited(exit) => {
                let reports = self.engine.transport.wait_for_reports()?;
                self.context.report_kernel(&reports, &self.activity);
                Err(brownout_vm::Error::Unfinished(exit, self.engine.output()).into())
            }
            ChildStopReason::GuestDown if run.has_failed() => Ok(()),
            ChildStopReason::GuestDown => Err(brownout_vm::Error::KernelDied.into()),
            ChildStopReason::Hung { .. } if !self.controls_passed => Err(Error::SetupHung(limit)),
            ChildStopReason::Hung { pid } => {
                let message = format!("no progress for {limit:?} while {}", self.activity);
                let mut check =
                    Check::new(format!("{}/hang", plan.task.name()), Status::Fail, message)
                        .note("if it is only slow", "raise --timeout");
                check.detail.excerpt = blocked_stacks(pid);
                let is_expected = run.excuses(&check);
                self.context.report(check);
                if is_expected {
                    let message = "the hang is an expected failure, but it ended the run, so the \
                                   remaining tests did not run";
                    self.context.report(Check::new("run/cut-short", Status::CouldNotRun, message));
                }
                Ok(())
            }
        }
    }
}

/// Stops the engine on the host, and waits for its loop devices to detach.
fn stop_engine(context: &FsContext<'_>, mut engine: LocalProcess, loop_devices: &[LoopDeviceId]) {
    let has_exited = engine.shut_down().is_some();
    let are_detached = || Ok(!loop_devices.iter().any(LoopDeviceId::is_attached));
    if !has_exited || wait_until::<Infallible>(DETACH_TIMEOUT, FAST_POLL, are_detached) != Ok(true)
    {
        let pid = engine.id();
        let message = format!(
            "the driver is stuck, so its loop devices and process {pid} remain until it recovers"
        );
        context.report(Check::new("run/leftovers", Status::CouldNotRun, message));
    }
}

/// Fetches the task's output files from `vm`, and shuts it down.
fn shut_down(context: &FsContext<'_>, mut vm: Vm<'_>, activity: &str) -> Result<()> {
    context.report_kernel(&vm.wait_for_reports()?, activity);
    if let FsTask::Fixtures(task) = &context.plan.task {
        for path in task.output_paths().into_iter().flatten() {
            if !vm.fetch(&path, &path, |relative| relative == Path::new(""))? {
                return Err(brownout_vm::Error::KernelDied.into());
            }
        }
    }
    context.shut_down(vm)
}
