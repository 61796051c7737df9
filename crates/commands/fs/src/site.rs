//! A disk that the supervisor owns, and an agent that works on it: in a guest, or here. What breaks is replaced.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use brownout_base::Check;
use brownout_block::{
    Description, Filesystem, memory_file, read_image, replace_image, shared_path,
};
use brownout_model::Content;
use brownout_process::Scratch;
use brownout_report::Run;
use brownout_vm::{DISK, Drive, Guest, Machine, Report, SCRATCH};

use crate::agent::{AGENT, Brief, Job, Outcome, Reply, Seen};
use crate::remote::{Remote, Word};
use crate::supervisor::stuck_threads;
use crate::{Error, Plan};

/// In a guest a command's hang is for the machine to judge, which can say where the kernel is stuck.
const NO_LIMIT: Duration = Duration::from_secs(24 * 3600);

/// What the sites of a run share.
pub(crate) struct Stage<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) description: Description,
    pub(crate) guest: Option<&'a Guest>,
    /// Where scratch space is made.
    pub(crate) parent: &'a Path,
    pub(crate) run: &'a Run,
}

impl Stage<'_> {
    /// An image of zeros, of the size of a volume that wants `least` bytes.
    pub(crate) fn blank(&self, least: u64) -> Content {
        let mut image = Content::default();
        image.set_size(self.plan.filesystem.size_for(&self.description, least));
        image
    }

    /// The failure `PREFIX/KIND/PLACE`.
    pub(crate) fn failure(&self, prefix: &str, report: &Report) -> Check {
        self.guest.map_or_else(|| report.failure(prefix), |guest| guest.failure(prefix, report))
    }

    /// Reports those of the kernel's `reports` that are new.
    pub(crate) fn tell(&self, reports: &[Report], doing: &str) {
        self.guest.iter().for_each(|guest| guest.tell(self.run, reports, doing));
    }
}

enum Medium {
    Drive(Drive),
    /// An image, and the scratch space of the agent that has it.
    File(File, Option<Scratch>),
}

pub(crate) struct Site<'a> {
    stage: &'a Stage<'a>,
    filesystems: Vec<Filesystem>,
    size: u64,
    agent: Option<Remote<'a, Reply>>,
    medium: Medium,
    /// If the job that was begun last gives no kernel's driver an image, who gets it.
    process: Option<&'static str>,
    /// What the kernel has reported, and outlived, since this was last taken.
    pub(crate) survived: Vec<Report>,
}

impl<'a> Site<'a> {
    /// One that holds `image`, for these `filesystems`. Nothing is started until it has a job.
    pub(crate) fn new(
        stage: &'a Stage<'a>,
        filesystems: Vec<Filesystem>,
        image: &Content,
    ) -> Result<Self, Error> {
        let medium = match stage.guest {
            Some(_) => Medium::Drive(Drive::default()),
            None => Medium::File(memory_file(image.size())?, None),
        };
        let (size, survived) = (image.size(), Vec::new());
        let this = Self { stage, filesystems, size, agent: None, medium, process: None, survived };
        this.load(image).map(|()| this)
    }

    pub(crate) fn load(&self, image: &Content) -> Result<(), Error> {
        match &self.medium {
            Medium::Drive(drive) => drive.load(image),
            Medium::File(file, _) => replace_image(image, file)?,
        }
        Ok(())
    }

    pub(crate) fn content(&self) -> Result<Content, Error> {
        match &self.medium {
            Medium::Drive(drive) => Ok(drive.content()),
            Medium::File(file, _) => Ok(read_image(file)?),
        }
    }

    pub(crate) fn drive(&self) -> Option<&Drive> {
        if let Medium::Drive(drive) = &self.medium { Some(drive) } else { None }
    }

    /// A new machine with this disk, if the run has a guest.
    pub(crate) fn boot(&self) -> Result<Option<Machine<'a>>, Error> {
        let Some(guest) = self.stage.guest else { return Ok(None) };
        let mut machine = guest.boot(self.drive())?;
        self.stage.tell(&machine.reports()?, "loading the modules");
        Ok(Some(machine))
    }

    /// Starts an agent: in a new machine, if the run has a guest.
    fn staff(&mut self) -> Result<(), Error> {
        let machine = self.boot()?;
        let (plan, mut filesystems) = (self.stage.plan, self.filesystems.clone());
        let (disk, scratch) = match &mut self.medium {
            Medium::Drive(_) => {
                filesystems.iter_mut().for_each(|filesystem| filesystem.limit = NO_LIMIT);
                (DISK.into(), SCRATCH.into())
            }
            Medium::File(file, scratch) => (
                shared_path(file).into(),
                scratch.insert(brownout_block::scratch(self.stage.parent)?).path().to_owned(),
            ),
        };
        let brief = Brief { filesystems, disk, size: self.size, scratch, seed: plan.seed };
        self.agent = Some(Remote::start(machine, AGENT, &brief, plan.filesystem.limit)?);
        Ok(())
    }

    pub(crate) fn machine(&mut self) -> Option<&mut Machine<'a>> {
        self.agent.as_mut()?.machine()
    }

    /// Has the agent begin `job`.
    pub(crate) fn begin(&mut self, job: Job) -> Result<(), Error> {
        if self.agent.is_none() {
            self.staff()?;
        }
        self.process = match job {
            Job::Check => Some("checker"),
            _ => self.filesystems[job.by()].describe()?.userspace.then_some("driver"),
        };
        let line = serde_json::to_string(&job).map_err(std::io::Error::from)?;
        self.agent.iter_mut().for_each(|agent| agent.say(&line));
        Ok(())
    }

    /// The agent's next reply, if one comes soon. After an outcome that is `Broke`, the next job has a new agent.
    pub(crate) fn hear(&mut self) -> Result<Option<Reply>, Error> {
        let Some(agent) = &mut self.agent else { return Ok(None) };
        let broke = |kind: &str, headline: String, trace: Vec<String>, place: &str| {
            Outcome::Broke(vec![Report::of_process(kind, place, headline, trace)])
        };
        let outcome = match agent.hear()? {
            Word::Message(Reply::Unable(cause)) => return Err(Error::Relayed(cause)),
            Word::Message(Reply::Outcome(outcome)) => outcome,
            Word::Message(reply) => return Ok(Some(reply)),
            Word::Nothing => return Ok(None),
            Word::Down => Outcome::Broke(Vec::new()),
            Word::Hung(process) => {
                let headline = format!(
                    "the driver hung: a call had not returned after {:?}",
                    self.stage.plan.filesystem.limit
                );
                broke("driver", headline, stuck_threads(process), "hang")
            }
            Word::Ended(ending, _) if ending.is_abnormal() => broke(
                "killed",
                format!("the process that used the volume {ending}"),
                Vec::new(),
                &ending.name(),
            ),
            Word::Ended(ending, said) => {
                return Err(brownout_vm::Error::Unfinished(ending, said).into());
            }
        };
        let mut reports = agent.machine().map_or(Ok(Vec::new()), Machine::reports)?;
        if let (Some(who), [report]) = (self.process, &mut reports[..])
            && report.kind == "hang"
        {
            let headline = format!("the {who} hung: {}", report.headline);
            *report = Report::of_process(who, "hang", headline, report.trace.clone());
        }
        let outcome = match outcome {
            Outcome::Broke(own) if own.is_empty() && reports.is_empty() => {
                return Err(brownout_vm::Error::Fell.into());
            }
            Outcome::Broke(own) => Outcome::Broke([own, std::mem::take(&mut reports)].concat()),
            _ if agent.machine().is_some_and(|machine| machine.is_down()) => {
                Outcome::Broke(std::mem::take(&mut reports))
            }
            Outcome::Done(seen) => Outcome::Done(Seen {
                pages: self.drive().map_or(seen.pages, Drive::pages_read),
                ..seen
            }),
            Outcome::Refused(step, said) => {
                let logged = agent.machine().map(|machine| machine.last_spell());
                let lines = [vec![said], logged.unwrap_or_default()].concat();
                Outcome::Refused(step, lines.join("\n"))
            }
        };
        self.survived.extend(reports);
        if matches!(outcome, Outcome::Broke(_)) {
            self.abandon();
        }
        Ok(Some(Reply::Outcome(outcome)))
    }

    /// Has the agent do `job` on what the disk holds.
    pub(crate) fn ask(&mut self, job: Job) -> Result<Outcome, Error> {
        self.begin(job)?;
        loop {
            if let Some(Reply::Outcome(outcome)) = self.hear()? {
                return Ok(outcome);
            }
        }
    }

    /// Has it do `job` on `image`. Any report of the kernel's ends the boot, and is the outcome.
    pub(crate) fn try_on(&mut self, image: &Content, job: Job) -> Result<Outcome, Error> {
        let outcome = self.load(image).and_then(|()| self.ask(job))?;
        let reports = std::mem::take(&mut self.survived);
        if reports.is_empty() {
            Ok(outcome)
        } else {
            self.close().map(|()| Outcome::Broke(reports))
        }
    }

    /// Reports what the kernel has outlived while it was `doing` that. Says whether all of it was expected.
    pub(crate) fn tell(&mut self, doing: &str) -> bool {
        let reports = std::mem::take(&mut self.survived);
        self.stage.tell(&reports, doing);
        reports.iter().all(|report| self.stage.run.excuses(&report.failure("kernel")))
    }

    /// As [`Self::ask`], for a job of a control. What is refused is an `Err` with the step and its words.
    pub(crate) fn control(&mut self, job: Job) -> Result<Result<Seen, String>, Error> {
        let outcome = self.ask(job)?;
        self.tell("trying the controls");
        match outcome {
            Outcome::Done(seen) => Ok(Ok(seen)),
            Outcome::Refused(step, said) => Ok(Err(format!("the {step} failed: {said}"))),
            Outcome::Broke(reports) => {
                self.stage.tell(&reports, "trying the controls");
                Err(Error::Blind(
                    reports.first().map(|report| report.headline.clone()).unwrap_or_default(),
                ))
            }
        }
    }

    /// As [`Self::control`], for a job that must succeed.
    pub(crate) fn require(&mut self, job: Job) -> Result<Seen, Error> {
        self.control(job)?.map_err(Error::Untrusted)
    }

    /// Requires the checker, if there is one, to accept `sound` and leave it alone, and to reject it once its headers are destroyed.
    pub(crate) fn try_checker(&mut self, sound: &Content) -> Result<Option<Seen>, Error> {
        let (stage, id) = (self.stage, "control/checker");
        if !stage.description.has_checker() {
            stage.run.check(Check::new(
                id,
                brownout_base::Status::Skipped,
                crate::engine::NO_CHECKER,
            ));
            return Ok(None);
        }
        self.load(sound)?;
        let seen = self.require(Job::Check)?;
        if self.content()?.digest() != sound.digest() {
            return Err(brownout_block::Error::CheckerWrites.into());
        }
        self.load(&stage.description.beheaded(sound))?;
        if self.control(Job::Check)?.is_ok() {
            return Err(brownout_block::Error::BlindChecker.into());
        }
        stage.run.check(crate::engine::checker_holds(id, &stage.description, ""));
        if let Some(gutted) = stage.description.gutted(sound) {
            self.load(&gutted)?;
            match self.ask(Job::Check)? {
                Outcome::Done(_) => stage.run.check(stage.description.shallow_checker()),
                Outcome::Refused(..) => {}
                // A checker that crashes has not accepted it. The kernel must not crash at all.
                Outcome::Broke(reports) => self.survived.extend(reports),
            }
            self.tell("trying the controls");
        }
        Ok(Some(seen))
    }

    /// Ends the agent at once, and its machine.
    pub(crate) fn abandon(&mut self) {
        if let Some(Remote::Host { mut process, .. }) = self.agent.take() {
            process.dismiss();
        }
    }

    /// Ends the agent in good order, and reports what its kernel has left to say.
    pub(crate) fn close(&mut self) -> Result<(), Error> {
        if let Some(Remote::Guest { machine, .. }) =
            self.agent.take_if(|agent| agent.machine().is_some())
        {
            self.stage.tell(&machine.shut_down()?, "removing the modules");
        }
        self.abandon();
        Ok(())
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        self.abandon();
        self.tell("the volume was in use");
    }
}
