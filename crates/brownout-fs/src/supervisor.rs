//! Starts the engine, reports what it says, and sees that it moves and leaves nothing behind.

mod keeping;
mod tally;

use std::path::Path;
use std::time::{Duration, Instant};

use brownout_core::{Check, Progress, Run, Status};
use brownout_sys::{Delegate, LoopId, Scratch, interrupt};
use brownout_volume::KernelLog;

use self::tally::Tally;
use crate::message::{Message, STOP};
use crate::{ENGINE, Error, FsOptions, Plan, Task};

/// A broken filesystem fails most workloads, and each finding keeps an image.
const MOST_FINDINGS: u32 = 3;
/// A command that is out of time is reported by the engine, which needs a moment for that.
const GRACE: Duration = Duration::from_secs(2);
const DETACHING: Duration = Duration::from_secs(30);

/// One run of the engine.
struct Round<'a, 'b> {
    run: &'a Run,
    plan: &'a Plan,
    tally: &'a mut Tally<'b>,
    kernel: &'a mut KernelLog,
    loops: Vec<LoopId>,
    doing: String,
    progress: Option<Progress>,
    is_trusted: bool,
    findings: u32,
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
    if !brownout_sys::is_root() {
        return Err(brownout_volume::Error::NotRoot.into());
    }
    if description.untried {
        run.note(
            "untried",
            format!("the description of {} has never been run. Suspect it first", description.name),
        );
    }
    let parent = options.scratch.clone().unwrap_or_else(std::env::temp_dir);
    let (mut tally, mut kernel) = (Tally::new(run, options.repeat), KernelLog::follow());
    let mut ended = Ok(());
    for round in 0..options.repeat {
        let scratch = Scratch::new(&parent)
            .map_err(|cause| brownout_volume::Error::Scratch { path: parent.clone(), cause })?;
        let plan =
            Plan { seed: options.plan.seed.wrapping_add(round.into()), ..options.plan.clone() };
        ended = Round {
            run,
            plan: &plan,
            tally: &mut tally,
            kernel: &mut kernel,
            loops: Vec::new(),
            doing: "starting".to_owned(),
            progress: None,
            is_trusted: false,
            findings: 0,
        }
        .attend(scratch.path());
        if matches!(ended, Err(Error::Interrupted)) {
            break;
        }
        ended = tally.end_round(plan.seed, ended);
    }
    tally.sum_up();
    let (check, counts) = kernel.sum_up();
    counts.into_iter().for_each(|(name, value)| run.count(name, value));
    run.check(check);
    ended
}

impl Round<'_, '_> {
    fn attend(mut self, scratch: &Path) -> Result<(), Error> {
        let mut engine = Delegate::start(ENGINE, &(self.plan, scratch))?;
        let ended = self.listen(&mut engine);
        self.progress = None;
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
            self.tally.check(Check::new("run/leftovers", Status::Warn, message));
        }
        ended
    }

    fn listen(&mut self, engine: &mut Delegate<Message>) -> Result<(), Error> {
        let (mut heard, limit) = (Instant::now(), self.plan.filesystem.limit);
        loop {
            if interrupt::requested() {
                return Err(Error::Interrupted);
            }
            self.kernel.catch_up();
            match engine.hear()? {
                Some(Message::Finished(cause)) => {
                    return cause.map_or(Ok(()), |cause| Err(Error::Relayed(cause)));
                }
                Some(message) => self.take(message, engine),
                None if heard.elapsed() < limit + GRACE => continue,
                None if !self.is_trusted => return Err(Error::Stalled(limit)),
                None => {
                    self.progress = None;
                    let message = format!("nothing moved for {limit:?} while {}", self.doing);
                    let mut check = Check::new(
                        format!("{}/hang", self.plan.task.name()),
                        Status::Fail,
                        message,
                    );
                    check.detail.excerpt = keeping::stuck_threads(engine.id());
                    self.run.leave_out("");
                    self.tally.check(check.note("if it is only slow", "raise --timeout"));
                    return Ok(());
                }
            }
            heard = Instant::now();
        }
    }

    fn print(&mut self, print: impl FnOnce(&mut Tally<'_>)) {
        match &self.progress {
            Some(progress) => progress.aside(|| print(self.tally)),
            None => print(self.tally),
        }
    }

    fn take(&mut self, message: Message, engine: &mut Delegate<Message>) {
        let run = self.run;
        match message {
            Message::Check(check) => self.print(|tally| tally.check(check)),
            Message::Finding(..) if self.findings == MOST_FINDINGS => {}
            Message::Finding(check, files) => {
                let is_new = !run.excuses(&check);
                self.print(|tally| {
                    let keeps = is_new && !tally.has_shown(&check.id);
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
            Message::Note(label, text) => self.print(|tally| tally.note(&label, &text)),
            Message::Count(name, value) => run.count(&name, value),
            Message::Attached(id) => self.loops.push(id),
            Message::Trusted => self.is_trusted = true,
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
    }
}
