//! Starts the engine, reports what it says, and sees that it moves and leaves nothing behind.

mod keeping;
mod tally;
mod time_limit;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, WarningKind};
use brownout_block::KernelLog;
use brownout_process::Delegate;
use brownout_report::{Progress, Run};
use brownout_sys::LoopId;
use brownout_vm::{Guest, Machine, Report, SCRATCH};

pub(crate) use self::keeping::stuck_threads;
use self::tally::Tally;
use self::time_limit::TimeLimit;
use crate::message::{Message, STOP};
use crate::needs::needs;
use crate::remote::{Remote, Word};
use crate::site::Stage;
use crate::{ENGINE, Error, FsOptions, Plan, Share, Task, boot, fuzz, matrix};

/// A broken filesystem fails most workloads, and each finding keeps an image.
const MOST_FINDINGS: u32 = 3;
const DETACHING: Duration = Duration::from_secs(30);

/// One run of the engine.
struct Round<'a, 'b> {
    run: &'a Run,
    plan: &'a Plan,
    tally: &'a mut Tally<'b>,
    time_limit: &'a mut TimeLimit,
    guest: Option<&'a Guest>,
    scratch: &'a Path,
    /// This machine's, unless there is a guest.
    kernel: &'a mut Option<KernelLog>,
    /// The signatures of what the guest's kernel has reported.
    told: Vec<(String, bool)>,
    loops: Vec<LoopId>,
    doing: String,
    progress: Option<Progress>,
    is_trusted: bool,
    findings: u32,
    /// The id of each finding that has been reported, and whether it was expected.
    reported: HashSet<(String, bool)>,
    /// The failures that the engine is still shrinking, by the number of their unit.
    unsettled: BTreeMap<u64, Check>,
}

/// Does what `options` ask.
///
/// # Errors
/// Why the run came to no verdict.
pub fn fs(options: &FsOptions, run: &Run) -> Result<(), Error> {
    if matches!(options.plan.task, Task::Crash(_) | Task::Log(_) | Task::Errors(_)) {
        run.count("states_checked_count", 0);
    }
    let description = options.plan.filesystem.describe()?;
    if !matches!(options.plan.task, Task::Log(_)) {
        options.plan.filesystem.require_size()?;
    }
    if description.untried {
        run.note(
            "untried",
            format!("the description of {} has never been run. Suspect it first", description.name),
        );
    }
    for excuse in description.obsolete_excuses() {
        let message = format!(
            "`{excuse}` in the description's `lacks` no longer excuses anything. Remove it, and name known failures with --expect"
        );
        run.check(Check::warning(
            format!("description/{excuse}"),
            WarningKind::StaleEntry,
            message,
        ));
    }
    let plan = &options.plan;
    if let Task::Crash(task) | Task::Errors(task) = &plan.task
        && task.workload.is_none()
        && task.length.is_none()
    {
        // A random sample that misses a known failure does not show that it has gone.
        run.leave_out("crash/");
        run.leave_out("errors/");
    }
    let parent = options.scratch.clone().unwrap_or_else(std::env::temp_dir);
    match plan.task {
        Task::Fuzz(_) | Task::Boot if options.repeat > 1 => {
            return Err(Error::NoRepeat(plan.task.name()));
        }
        Task::Matrix(_) | Task::Boot if plan.guest.is_none() => {
            return Err(Error::NeedsKernel("this"));
        }
        _ if plan.guest.is_none() && !brownout_sys::is_root() => {
            return Err(brownout_block::Error::NotRoot.into());
        }
        _ => {}
    }
    let plan = &Plan { share: Share::begin(options, run)?, ..plan.clone() };
    let guest = plan
        .guest
        .as_ref()
        .map(|wanted| Ok::<Guest, Error>(Guest::prepare(wanted, needs(plan)?)?))
        .transpose()?;
    let stage = Stage { plan, description, guest: guest.as_ref(), parent: &parent, run };
    let ended = match &plan.task {
        Task::Fuzz(task) => fuzz::fuzz(&stage, task),
        Task::Matrix(task) => matrix::matrix(&stage, task, options.repeat),
        Task::Boot => boot::boot(&stage),
        _ => rounds(&stage, options.repeat),
    };
    if matches!(plan.task, Task::Crash(_) | Task::Errors(_))
        && run.has_failed()
        && stage.description.known_defects().is_some()
    {
        let name = &stage.description.name;
        let text =
            format!("`brownout fs describe {name} --known-defects` prints a file for --expect");
        run.note("known defects", text);
    }
    let summed = guest.as_ref().map_or(Ok(()), |guest| guest.sum_up(run));
    ended.and(summed.map_err(Error::from))
}

/// Runs the engine so many times. In a guest, each has a boot of its own.
fn rounds(stage: &Stage<'_>, repeat: u32) -> Result<(), Error> {
    let (run, mut ended) = (stage.run, Ok(()));
    let (mut tally, mut kernel) =
        (Tally::new(run, repeat), stage.guest.is_none().then(KernelLog::follow));
    let mut time_limit = TimeLimit::of(stage.plan);
    for round in 0..repeat {
        let mut plan =
            Plan { seed: stage.plan.seed.wrapping_add(round.into()), ..stage.plan.clone() };
        if round > 0 && time_limit.has_passed() {
            tally.skip_rounds(repeat - round);
            break;
        }
        time_limit.share(&mut plan, repeat - round);
        let scratch = brownout_block::scratch(stage.parent)?;
        ended = Round {
            run,
            plan: &plan,
            guest: stage.guest,
            scratch: scratch.path(),
            tally: &mut tally,
            time_limit: &mut time_limit,
            kernel: &mut kernel,
            told: Vec::new(),
            loops: Vec::new(),
            doing: "starting".to_owned(),
            progress: None,
            is_trusted: false,
            findings: 0,
            reported: HashSet::new(),
            unsettled: BTreeMap::new(),
        }
        .attend();
        if matches!(ended, Err(Error::Interrupted)) {
            break;
        }
        ended = tally.end_round(plan.seed, ended);
    }
    tally.sum_up();
    kernel.into_iter().for_each(|log| log.report(run));
    ended
}

impl Round<'_, '_> {
    fn attend(mut self) -> Result<(), Error> {
        let mut machine = self.guest.map(|guest| guest.boot(None)).transpose()?;
        self.tell(
            &machine.as_mut().map_or(Ok(Vec::new()), Machine::reports)?,
            "loading the modules",
        );
        let scratch = if machine.is_some() { SCRATCH.as_ref() } else { self.scratch };
        let mut engine =
            Remote::start(machine, ENGINE, &(self.plan, scratch), self.plan.filesystem.limit)?;
        let ended = self.listen(&mut engine);
        self.progress = None;
        self.report_unsettled();
        match engine {
            Remote::Host { process, .. } => {
                self.dismiss(process);
                ended
            }
            Remote::Guest { .. } if matches!(ended, Err(Error::Interrupted | Error::Guest(_))) => {
                ended
            }
            Remote::Guest { machine, .. } => ended.and(self.shut_down(*machine)),
        }
    }

    /// Reports the failures that the engine had seen, and was still shrinking when the run ended.
    fn report_unsettled(&mut self) {
        for mut check in std::mem::take(&mut self.unsettled).into_values() {
            let is_expected = self.run.excuses(&check);
            if !self.reported.insert((check.id.clone(), is_expected)) {
                continue;
            }
            if is_expected {
                check.replay = None;
            } else if let Err(error) = self.run.evidence_dir() {
                check = Check { replay: None, ..check }.note("not kept", error);
            }
            self.tally.check(check.note("not shrunk", "the run ended first"));
        }
    }

    fn dismiss(&mut self, mut engine: Delegate<Message>) {
        let has_gone = engine.dismiss().is_some();
        let started = Instant::now();
        while has_gone
            && started.elapsed() < DETACHING
            && self.loops.iter().any(LoopId::is_attached)
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        if !has_gone || self.loops.iter().any(LoopId::is_attached) {
            let message = format!(
                "the driver has not let go. Its loop devices, and process {}, go when it does",
                engine.id()
            );
            self.tally.check(Check::new("run/leftovers", Status::CouldNotRun, message));
        }
    }

    fn shut_down(&mut self, mut machine: Machine<'_>) -> Result<(), Error> {
        self.tell(&machine.reports()?, &self.doing.clone());
        if let Task::Fixtures(task) = &self.plan.task {
            for path in task.outputs().into_iter().flatten() {
                if !machine.fetch(&path, &path, |below| below == Path::new(""))? {
                    return Err(brownout_vm::Error::Fell.into());
                }
            }
        }
        self.tell(&machine.shut_down()?, "removing the modules");
        Ok(())
    }

    /// Reports what a guest's kernel has, while the engine was `doing` that.
    fn tell(&mut self, reports: &[Report], doing: &str) {
        for (guest, report) in self
            .guest
            .into_iter()
            .flat_map(|guest| reports.iter().map(move |report| (guest, report)))
        {
            // The tally counts the runs in which one recurs.
            let key = (report.signature(), self.run.excuses(&report.failure("kernel")));
            if !self.told.contains(&key) {
                self.told.push(key);
                self.print(|tally| {
                    tally.check(guest.failure("kernel", report).note("while", doing))
                });
            }
        }
    }

    fn listen(&mut self, engine: &mut Remote<'_, Message>) -> Result<(), Error> {
        let limit = self.plan.filesystem.limit;
        loop {
            let word = engine.hear()?;
            // Before the workload that caused it is kept as passed.
            if let Some(check) = self.kernel.as_mut().and_then(KernelLog::alarm) {
                self.run.keep_ahead(check);
            }
            let reports = engine.machine().map(Machine::take_reports).unwrap_or_default();
            self.tell(&reports, &self.doing.clone());
            match word {
                Word::Message(Message::Finished(cause)) => {
                    return cause.map_or(Ok(()), |cause| Err(Error::Relayed(cause)));
                }
                Word::Message(message) => self.take(message, engine)?,
                Word::Nothing => {}
                Word::Ended(ending, said) => {
                    self.tell(
                        &engine.machine().map_or(Ok(Vec::new()), Machine::reports)?,
                        &self.doing.clone(),
                    );
                    return Err(brownout_vm::Error::Unfinished(ending, said).into());
                }
                Word::Down => {
                    self.run.leave_out("");
                    return if self.run.has_failed() {
                        Ok(())
                    } else {
                        Err(brownout_vm::Error::Fell.into())
                    };
                }
                Word::Hung(_) if !self.is_trusted => return Err(Error::Stalled(limit)),
                Word::Hung(process) => {
                    self.progress = None;
                    let message = format!("nothing moved for {limit:?} while {}", self.doing);
                    let mut check = Check::new(
                        format!("{}/hang", self.plan.task.name()),
                        Status::Fail,
                        message,
                    );
                    check.detail.excerpt = stuck_threads(process);
                    self.run.leave_out("");
                    let check = check.note("if it is only slow", "raise --timeout");
                    let is_expected = self.run.excuses(&check);
                    self.tally.check(check);
                    if is_expected {
                        let message =
                            "the hang is expected, but it ended the run, so the rest was not tried";
                        self.tally.check(Check::new("run/cut-short", Status::CouldNotRun, message));
                    }
                    return Ok(());
                }
            }
        }
    }

    fn print(&mut self, print: impl FnOnce(&mut Tally<'_>)) {
        match &self.progress {
            Some(progress) => progress.aside(|| print(self.tally)),
            None => print(self.tally),
        }
    }

    fn take(&mut self, message: Message, engine: &mut Remote<'_, Message>) -> Result<(), Error> {
        let run = self.run;
        match message {
            Message::Check(check) => self.print(|tally| tally.check(check)),
            Message::Finding(..) if self.findings == MOST_FINDINGS => {}
            Message::Finding(check, mut files) => {
                if let Some(machine) = engine.machine() {
                    let theirs = std::mem::replace(&mut files, self.scratch.join("finding"));
                    machine.fetch(&theirs, &files, |_| true)?;
                }
                let is_new = !run.excuses(&check);
                if !self.reported.insert((check.id.clone(), !is_new)) {
                    // What is left goes with the scratch space.
                    let _ = std::fs::remove_dir_all(files);
                    return Ok(());
                }
                self.print(|tally| {
                    let keeps = is_new && !tally.has_shown_unexpected(&check.id);
                    tally.check(if keeps {
                        keeping::keep(check, &files, run)
                    } else {
                        Check { replay: None, ..check }
                    });
                });
                self.findings += u32::from(is_new);
                if self.findings == MOST_FINDINGS {
                    run.leave_out("");
                    engine.say(STOP);
                }
                // What is left goes with the scratch space.
                let _ = std::fs::remove_dir_all(files);
            }
            Message::Seen(unit, check) => drop(self.unsettled.insert(unit, check)),
            Message::Settled(unit) => drop(self.unsettled.remove(&unit)),
            Message::Note(label, text) => self.print(|tally| tally.note(&label, &text)),
            Message::Count(name, value) => run.count(&name, value),
            Message::Result(line) => run.keep_result(&line),
            Message::Idle => self.print(|_| run.report_idle_shard()),
            Message::Attached(id) => self.loops.push(id),
            Message::Trusted => {
                self.is_trusted = true;
                self.time_limit.start();
            }
            Message::Doing(what, total) => {
                self.progress = None;
                self.progress = Some(run.progress(&what, total));
                self.doing = what;
            }
            Message::Pulse(units) => self
                .progress
                .iter()
                .for_each(|progress| (0..units).for_each(|_| progress.advance())),
            Message::Finished(_) => {}
        }
        Ok(())
    }
}
