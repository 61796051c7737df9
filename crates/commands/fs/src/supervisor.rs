//! The supervisor: starts the engine, reports its results, detects hangs, and verifies that no
//! process or loop device is left behind.

mod evidence;
mod repeats;
mod time_limit;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

use brownout_base::{Check, Progress, Status, WarningKind};
use brownout_block::KernelLogWatch;
use brownout_process::OldSubprocess;
use brownout_report::Run;
use brownout_sys::LoopDeviceId;
use brownout_vm::{GUEST_SCRATCH, KernelReport, PreparedGuest, Vm};

pub(crate) use self::evidence::blocked_stacks;
use self::repeats::RepeatSummary;
use self::time_limit::RepeatTimeLimit;
use crate::agent_session::FsContext;
use crate::message::{FsMessage, STOP};
use crate::needs::guest_needs;
use crate::remote::{RemoteEvent, RemoteProcess};
use crate::{ENGINE_COMMAND, Error, FsOptions, FsPlan, FsTask, WorkAssignment, boot, fuzz, matrix};

/// The run stops after this many findings. A broken filesystem fails most workloads, and each
/// finding saves an image.
const MAX_FINDINGS: u32 = 3;
const DETACH_TIMEOUT: Duration = Duration::from_secs(30);

/// Supervises one run of the engine process. `--repeat` makes several.
struct EngineSupervisor<'a, 'b> {
    run: &'a Run,
    plan: &'a FsPlan,
    summary: &'a mut RepeatSummary<'b>,
    time_limit: &'a mut RepeatTimeLimit,
    guest: Option<&'a PreparedGuest>,
    scratch: &'a Path,
    /// The host's kernel log, unless the engine runs in a guest.
    kernel_log: &'a mut Option<KernelLogWatch>,
    /// The signature of each guest kernel report so far, and whether it was expected.
    kernel_reported: Vec<(String, bool)>,
    loop_devices: Vec<LoopDeviceId>,
    activity: String,
    progress: Option<Progress>,
    controls_passed: bool,
    findings: u32,
    /// The id of each finding that has been reported, and whether it was expected.
    reported: HashSet<(String, bool)>,
    /// The failures that the engine is still shrinking, by the number of their work unit.
    unshrunk: BTreeMap<u64, Check>,
}

/// Runs the `fs` subcommand that `options` describe, and reports to `run`.
///
/// # Errors
/// If the run stops before it has a verdict.
pub fn run_fs(options: &FsOptions, run: &Run) -> Result<(), Error> {
    if matches!(options.plan.task, FsTask::Crash(_) | FsTask::Log(_) | FsTask::Errors(_)) {
        run.count("states_checked_count", 0);
    }
    let description = options.plan.filesystem.description()?;
    if !matches!(options.plan.task, FsTask::Log(_)) {
        options.plan.filesystem.validate_size()?;
    }
    if description.untried {
        run.note(
            "untried",
            format!("the description of {} has never been tested, so suspect it first if something fails", description.name),
        );
    }
    for entry in description.obsolete_capabilities() {
        let message = format!(
            "`{entry}` in the description's `lacks` no longer excuses anything. Remove it, and list known failures with --expect"
        );
        run.check(Check::warning(format!("description/{entry}"), WarningKind::StaleEntry, message));
    }
    let plan = &options.plan;
    if let FsTask::Crash(task) | FsTask::Errors(task) = &plan.task
        && task.workload.is_none()
        && task.length.is_none()
    {
        // A random sample can miss a known failure, so no expectation is reported as stale.
        run.mark_prefix_not_run("crash/");
        run.mark_prefix_not_run("errors/");
    }
    let parent = options.scratch.clone().unwrap_or_else(std::env::temp_dir);
    match plan.task {
        FsTask::Fuzz(_) | FsTask::Boot if options.repeat > 1 => {
            return Err(Error::RepeatUnsupported(plan.task.name()));
        }
        FsTask::Matrix(_) | FsTask::Boot if plan.guest.is_none() => {
            return Err(Error::NeedsKernel("this command"));
        }
        _ if plan.guest.is_none() && !brownout_sys::is_root() => {
            return Err(brownout_block::Error::NotRoot.into());
        }
        _ => {}
    }
    let plan = &FsPlan { assignment: WorkAssignment::load(options, run)?, ..plan.clone() };
    let guest = plan
        .guest
        .as_ref()
        .map(|wanted| {
            Ok::<PreparedGuest, Error>(PreparedGuest::prepare(wanted, guest_needs(plan)?)?)
        })
        .transpose()?;
    let context =
        FsContext { plan, description, guest: guest.as_ref(), scratch_parent: &parent, run };
    let result = match &plan.task {
        FsTask::Fuzz(task) => fuzz::fuzz(&context, task),
        FsTask::Matrix(task) => matrix::matrix(&context, task, options.repeat),
        FsTask::Boot => boot::boot(&context),
        _ => run_repeats(&context, options.repeat),
    };
    if matches!(plan.task, FsTask::Crash(_) | FsTask::Errors(_))
        && run.has_failed()
        && context.description.known_defects().is_some()
    {
        let name = &context.description.name;
        let text =
            format!("`brownout fs describe {name} --known-defects` prints a file for --expect");
        run.note("known defects", text);
    }
    let reported = guest.as_ref().map_or(Ok(()), |guest| guest.report_summary(run));
    result.and(reported.map_err(Error::from))
}

/// Runs the engine `repeat` times. With a guest, each run gets a new boot.
fn run_repeats(context: &FsContext<'_>, repeat: u32) -> Result<(), Error> {
    let (run, mut result) = (context.run, Ok(()));
    let (mut summary, mut kernel) =
        (RepeatSummary::new(run, repeat), context.guest.is_none().then(KernelLogWatch::follow));
    let mut time_limit = RepeatTimeLimit::new(context.plan);
    for round in 0..repeat {
        let mut plan =
            FsPlan { seed: context.plan.seed.wrapping_add(round.into()), ..context.plan.clone() };
        if round > 0 && time_limit.has_expired() {
            summary.skip_runs(repeat - round);
            break;
        }
        time_limit.allot(&mut plan, repeat - round);
        let scratch = brownout_block::create_scratch(context.scratch_parent)?;
        result = EngineSupervisor {
            run,
            plan: &plan,
            guest: context.guest,
            scratch: scratch.path(),
            summary: &mut summary,
            time_limit: &mut time_limit,
            kernel_log: &mut kernel,
            kernel_reported: Vec::new(),
            loop_devices: Vec::new(),
            activity: "starting".to_owned(),
            progress: None,
            controls_passed: false,
            findings: 0,
            reported: HashSet::new(),
            unshrunk: BTreeMap::new(),
        }
        .supervise();
        if matches!(result, Err(Error::Interrupted)) {
            break;
        }
        result = summary.end_run(plan.seed, result);
    }
    summary.report();
    kernel.into_iter().for_each(|log| log.report(run));
    result
}

impl EngineSupervisor<'_, '_> {
    fn supervise(mut self) -> Result<(), Error> {
        let mut machine = self.guest.map(|guest| guest.boot(None)).transpose()?;
        self.report_kernel(
            &machine.as_mut().map_or(Ok(Vec::new()), Vm::wait_for_reports)?,
            "loading the modules",
        );
        let scratch = if machine.is_some() { GUEST_SCRATCH.as_ref() } else { self.scratch };
        let mut engine = RemoteProcess::start(
            machine,
            ENGINE_COMMAND,
            &(self.plan, scratch),
            self.plan.filesystem.limit,
        )?;
        let result = self.receive_all(&mut engine);
        self.progress = None;
        self.report_unshrunk();
        match engine {
            RemoteProcess::Host { process, .. } => {
                self.stop_engine(process);
                result
            }
            RemoteProcess::Guest { .. }
                if matches!(result, Err(Error::Interrupted | Error::Guest(_))) =>
            {
                result
            }
            RemoteProcess::Guest { machine, .. } => result.and(self.shut_down(*machine)),
        }
    }

    /// Reports the failures that the engine was still shrinking when the run ended.
    fn report_unshrunk(&mut self) {
        for mut check in std::mem::take(&mut self.unshrunk).into_values() {
            let is_expected = self.run.excuses(&check);
            if !self.reported.insert((check.id.clone(), is_expected)) {
                continue;
            }
            if is_expected {
                check.replay = None;
            } else if let Err(error) = self.run.evidence_dir() {
                check = Check { replay: None, ..check }.note("not kept", error);
            }
            self.summary.check(check.note("not shrunk", "the run ended first"));
        }
    }

    /// Stops the engine on the host, and waits for its loop devices to detach.
    fn stop_engine(&mut self, mut engine: OldSubprocess<FsMessage>) {
        let has_exited = engine.shut_down().is_some();
        let started = Instant::now();
        while has_exited
            && started.elapsed() < DETACH_TIMEOUT
            && self.loop_devices.iter().any(LoopDeviceId::is_attached)
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        if !has_exited || self.loop_devices.iter().any(LoopDeviceId::is_attached) {
            let message = format!(
                "the driver is stuck, so its loop devices and process {} remain until it recovers",
                engine.id()
            );
            self.summary.check(Check::new("run/leftovers", Status::CouldNotRun, message));
        }
    }

    fn shut_down(&mut self, mut machine: Vm<'_>) -> Result<(), Error> {
        self.report_kernel(&machine.wait_for_reports()?, &self.activity.clone());
        if let FsTask::Fixtures(task) = &self.plan.task {
            for path in task.output_paths().into_iter().flatten() {
                if !machine.fetch(&path, &path, |relative| relative == Path::new(""))? {
                    return Err(brownout_vm::Error::KernelDied.into());
                }
            }
        }
        self.report_kernel(&machine.shut_down()?, "removing the modules");
        Ok(())
    }

    /// Reports the guest kernel's `reports`, which appeared during `activity`.
    fn report_kernel(&mut self, reports: &[KernelReport], activity: &str) {
        for (guest, report) in self
            .guest
            .into_iter()
            .flat_map(|guest| reports.iter().map(move |report| (guest, report)))
        {
            // Deduplicate within this run only, so that `RepeatSummary` counts every affected run.
            let key = (report.signature(), self.run.excuses(&report.to_check("kernel")));
            if !self.kernel_reported.contains(&key) {
                self.kernel_reported.push(key);
                self.print(|summary| {
                    summary.check(guest.to_check("kernel", report).note("while", activity))
                });
            }
        }
    }

    fn receive_all(&mut self, engine: &mut RemoteProcess<'_, FsMessage>) -> Result<(), Error> {
        let limit = self.plan.filesystem.limit;
        loop {
            let event = engine.poll()?;
            // Save any kernel bug first, so a resume cannot skip the workload that caused it.
            if let Some(check) = self.kernel_log.as_mut().and_then(KernelLogWatch::poll_alert) {
                self.run.save_pending(check);
            }
            let reports = engine.machine().map(Vm::take_reports).unwrap_or_default();
            self.report_kernel(&reports, &self.activity.clone());
            match event {
                RemoteEvent::Message(FsMessage::Finished(cause)) => {
                    return cause.map_or(Ok(()), |cause| Err(Error::FromChild(cause)));
                }
                RemoteEvent::Message(message) => self.handle_message(message, engine)?,
                RemoteEvent::Pending => {}
                RemoteEvent::Exited(exit, output) => {
                    self.report_kernel(
                        &engine.machine().map_or(Ok(Vec::new()), Vm::wait_for_reports)?,
                        &self.activity.clone(),
                    );
                    return Err(brownout_vm::Error::Unfinished(exit, output).into());
                }
                RemoteEvent::GuestDown => {
                    self.run.mark_prefix_not_run("");
                    return if self.run.has_failed() {
                        Ok(())
                    } else {
                        Err(brownout_vm::Error::KernelDied.into())
                    };
                }
                RemoteEvent::Hung(_) if !self.controls_passed => {
                    return Err(Error::SetupHung(limit));
                }
                RemoteEvent::Hung(process) => {
                    self.progress = None;
                    let message = format!("no progress for {limit:?} while {}", self.activity);
                    let mut check = Check::new(
                        format!("{}/hang", self.plan.task.name()),
                        Status::Fail,
                        message,
                    );
                    check.detail.excerpt = blocked_stacks(process);
                    self.run.mark_prefix_not_run("");
                    let check = check.note("if it is only slow", "raise --timeout");
                    let is_expected = self.run.excuses(&check);
                    self.summary.check(check);
                    if is_expected {
                        let message = "the hang is an expected failure, but it ended the run, so the remaining tests did not run";
                        self.summary.check(Check::new(
                            "run/cut-short",
                            Status::CouldNotRun,
                            message,
                        ));
                    }
                    return Ok(());
                }
            }
        }
    }

    fn print(&mut self, print: impl FnOnce(&mut RepeatSummary<'_>)) {
        match &self.progress {
            Some(_) => print(self.summary),
            None => print(self.summary),
        }
    }

    fn handle_message(
        &mut self,
        message: FsMessage,
        engine: &mut RemoteProcess<'_, FsMessage>,
    ) -> Result<(), Error> {
        let run = self.run;
        match message {
            FsMessage::Check(check) => self.print(|summary| summary.check(check)),
            FsMessage::Finding(..) if self.findings == MAX_FINDINGS => {}
            FsMessage::Finding(check, mut files) => {
                if let Some(machine) = engine.machine() {
                    let guest_dir = std::mem::replace(&mut files, self.scratch.join("finding"));
                    machine.fetch(&guest_dir, &files, |_| true)?;
                }
                let is_new = !run.excuses(&check);
                if !self.reported.insert((check.id.clone(), !is_new)) {
                    // Anything that is not removed here is deleted with the scratch directory.
                    let _ = std::fs::remove_dir_all(files);
                    return Ok(());
                }
                self.print(|summary| {
                    let keeps = is_new && !summary.has_shown_unexpected(&check.id);
                    summary.check(if keeps {
                        evidence::save_files(check, &files, run)
                    } else {
                        Check { replay: None, ..check }
                    });
                });
                self.findings += u32::from(is_new);
                if self.findings == MAX_FINDINGS {
                    run.mark_prefix_not_run("");
                    engine.send(STOP);
                }
                // Anything that is not removed here is deleted with the scratch directory.
                let _ = std::fs::remove_dir_all(files);
            }
            FsMessage::Unshrunk(unit, check) => drop(self.unshrunk.insert(unit, check)),
            FsMessage::ShrinkDone(unit) => drop(self.unshrunk.remove(&unit)),
            FsMessage::Note(label, text) => self.print(|summary| summary.note(&label, &text)),
            FsMessage::Count(name, value) => run.count(&name, value),
            FsMessage::Result(line) => run.save_result(&line),
            FsMessage::IdleShard => self.print(|_| run.report_idle_shard()),
            FsMessage::LoopAttached(id) => self.loop_devices.push(id),
            FsMessage::ControlsPassed => {
                self.controls_passed = true;
                self.time_limit.start();
            }
            FsMessage::Phase(activity, total) => {
                self.progress = None;
                self.progress = Some(run.progress(&activity, total));
                self.activity = activity;
            }
            FsMessage::Heartbeat(units) => self
                .progress
                .iter()
                .for_each(|progress| (0..units).for_each(|_| progress.advance())),
            FsMessage::Finished(_) => {}
        }
        Ok(())
    }
}
