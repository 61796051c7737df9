//! The supervisor's side of an agent: it owns the disk, sends requests, and starts a new agent
//! after a crash or a hang.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use brownout_base::Check;
use brownout_block::{FsDescription, FsSpec, memory_file, read_image, replace_image, shared_path};
use brownout_model::FileContent;
use brownout_process::ScratchDir;
use brownout_report::Run;
use brownout_vm::{GUEST_DISK, GUEST_SCRATCH, GuestDisk, KernelReport, PreparedGuest, Vm};

use crate::agent::{
    AGENT_COMMAND, AgentConfig, AgentRequest, AgentResponse, AgentResult, ScanResult,
};
use crate::remote::{RemoteEvent, RemoteProcess};
use crate::supervisor::blocked_stacks;
use crate::{Error, FsPlan};

/// The timeout of commands inside a guest, which in effect is none. The host detects the hang
/// instead, because it can report where the kernel is stuck.
const NO_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// The plan, description, guest and report of a run, shared by all of its agent sessions.
pub(crate) struct FsContext<'a> {
    pub(crate) plan: &'a FsPlan,
    pub(crate) description: FsDescription,
    pub(crate) guest: Option<&'a PreparedGuest>,
    /// The directory in which scratch directories are created.
    pub(crate) scratch_parent: &'a Path,
    pub(crate) run: &'a Run,
}

impl FsContext<'_> {
    /// An all-zero image for a volume that needs `min_bytes`.
    pub(crate) fn blank_image(&self, min_bytes: u64) -> FileContent {
        let mut image = FileContent::default();
        image.set_size(self.plan.filesystem.size_for(&self.description, min_bytes));
        image
    }

    /// Converts `report` into a failed check with the id `PREFIX/KIND/PLACE`.
    pub(crate) fn failed_check(&self, prefix: &str, report: &KernelReport) -> Check {
        self.guest.map_or_else(|| report.to_check(prefix), |guest| guest.to_check(prefix, report))
    }

    /// Reports each of the guest kernel's `reports` that has not been reported before.
    pub(crate) fn report_kernel(&self, reports: &[KernelReport], activity: &str) {
        self.guest.iter().for_each(|guest| guest.report_bugs(self.run, reports, activity));
    }
}

/// Where an agent's disk is stored: in a virtual drive for a guest, or in a file on the host.
enum DiskBacking {
    Drive(GuestDisk),
    /// The image file, and the scratch directory of the agent that is using it.
    File(File, Option<ScratchDir>),
}

/// A disk and the agent process that works on it. The disk outlives any crash of the agent.
pub(crate) struct AgentSession<'a> {
    context: &'a FsContext<'a>,
    filesystems: Vec<FsSpec>,
    size: u64,
    agent: Option<RemoteProcess<'a, AgentResponse>>,
    backing: DiskBacking,
    /// "checker" or "driver" if the current request runs in userspace, to name what hung. `None` if
    /// it runs in a kernel driver.
    userspace_role: Option<&'static str>,
    /// The non-fatal kernel reports that have not been passed on yet.
    pub(crate) kernel_reports: Vec<KernelReport>,
}

impl<'a> AgentSession<'a> {
    /// Creates a session whose disk holds `image`. The agent starts with the first request.
    pub(crate) fn new(
        context: &'a FsContext<'a>,
        filesystems: Vec<FsSpec>,
        image: &FileContent,
    ) -> Result<Self, Error> {
        let backing = match context.guest {
            Some(_) => DiskBacking::Drive(GuestDisk::default()),
            None => DiskBacking::File(memory_file(image.size())?, None),
        };
        let (size, kernel_reports) = (image.size(), Vec::new());
        let session = Self {
            context,
            filesystems,
            size,
            agent: None,
            backing,
            userspace_role: None,
            kernel_reports,
        };
        session.load(image).map(|()| session)
    }

    pub(crate) fn load(&self, image: &FileContent) -> Result<(), Error> {
        match &self.backing {
            DiskBacking::Drive(drive) => drive.load(image),
            DiskBacking::File(file, _) => replace_image(image, file)?,
        }
        Ok(())
    }

    pub(crate) fn content(&self) -> Result<FileContent, Error> {
        match &self.backing {
            DiskBacking::Drive(drive) => Ok(drive.content()),
            DiskBacking::File(file, _) => Ok(read_image(file)?),
        }
    }

    pub(crate) fn drive(&self) -> Option<&GuestDisk> {
        if let DiskBacking::Drive(drive) = &self.backing { Some(drive) } else { None }
    }

    /// Boots a machine with this session's disk. Returns `None` if the run has no guest.
    pub(crate) fn boot(&self) -> Result<Option<Vm<'a>>, Error> {
        let Some(guest) = self.context.guest else { return Ok(None) };
        let mut machine = guest.boot(self.drive())?;
        self.context.report_kernel(&machine.wait_for_reports()?, "loading the modules");
        Ok(Some(machine))
    }

    /// Starts an agent, in a newly booted machine if the run has a guest.
    fn spawn_agent(&mut self) -> Result<(), Error> {
        let machine = self.boot()?;
        let (plan, mut filesystems) = (self.context.plan, self.filesystems.clone());
        let (disk, scratch) = match &mut self.backing {
            DiskBacking::Drive(_) => {
                filesystems.iter_mut().for_each(|filesystem| filesystem.limit = NO_TIMEOUT);
                (GUEST_DISK.into(), GUEST_SCRATCH.into())
            }
            DiskBacking::File(file, scratch) => (
                shared_path(file).into(),
                scratch
                    .insert(brownout_block::create_scratch(self.context.scratch_parent)?)
                    .path()
                    .to_owned(),
            ),
        };
        let config = AgentConfig { filesystems, disk, size: self.size, scratch, seed: plan.seed };
        self.agent =
            Some(RemoteProcess::start(machine, AGENT_COMMAND, &config, plan.filesystem.limit)?);
        Ok(())
    }

    pub(crate) fn machine(&mut self) -> Option<&mut Vm<'a>> {
        self.agent.as_mut()?.machine()
    }

    /// Sends `request` to the agent without waiting for the result.
    pub(crate) fn send(&mut self, request: AgentRequest) -> Result<(), Error> {
        if self.agent.is_none() {
            self.spawn_agent()?;
        }
        self.userspace_role = match request {
            AgentRequest::RunChecker => Some("checker"),
            _ => self.filesystems[request.implementation()]
                .description()?
                .userspace
                .then_some("driver"),
        };
        let line = serde_json::to_string(&request).map_err(std::io::Error::from)?;
        self.agent.iter_mut().for_each(|agent| agent.send(&line));
        Ok(())
    }

    /// Waits briefly for the agent's next response. After a crash or a hang the agent is killed,
    /// and the next request starts a new agent.
    pub(crate) fn poll(&mut self) -> Result<Option<AgentResponse>, Error> {
        let Some(agent) = &mut self.agent else { return Ok(None) };
        let crashed = |kind: &str, headline: String, trace: Vec<String>, place: &str| {
            AgentResult::Crashed(vec![KernelReport::of_process(kind, place, headline, trace)])
        };
        let result = match agent.poll()? {
            RemoteEvent::Message(AgentResponse::CouldNotRun(cause)) => {
                return Err(Error::FromChild(cause));
            }
            RemoteEvent::Message(AgentResponse::Finished(result)) => result,
            RemoteEvent::Message(response) => return Ok(Some(response)),
            RemoteEvent::Pending => return Ok(None),
            RemoteEvent::GuestDown => AgentResult::Crashed(Vec::new()),
            RemoteEvent::Hung(process) => {
                let headline = format!(
                    "the driver hung: a system call did not return within {:?}",
                    self.context.plan.filesystem.limit
                );
                crashed("driver", headline, blocked_stacks(process), "hang")
            }
            RemoteEvent::Exited(exit, _) if exit.is_abnormal() => crashed(
                "killed",
                format!("the process that used the volume {exit}"),
                Vec::new(),
                &exit.name(),
            ),
            RemoteEvent::Exited(exit, output) => {
                return Err(brownout_vm::Error::Unfinished(exit, output).into());
            }
        };
        let mut reports = agent.machine().map_or(Ok(Vec::new()), Vm::wait_for_reports)?;
        if let (Some(role), [report]) = (self.userspace_role, &mut reports[..])
            && report.kind == brownout_vm::BugKind::Hang
        {
            let headline = format!("the {role} hung: {}", report.headline);
            *report = KernelReport::of_process(role, "hang", headline, report.trace.clone());
        }
        let result = match result {
            AgentResult::Crashed(from_agent) if from_agent.is_empty() && reports.is_empty() => {
                return Err(brownout_vm::Error::KernelDied.into());
            }
            AgentResult::Crashed(from_agent) => {
                AgentResult::Crashed([from_agent, std::mem::take(&mut reports)].concat())
            }
            _ if agent.machine().is_some_and(|machine| machine.is_down()) => {
                AgentResult::Crashed(std::mem::take(&mut reports))
            }
            AgentResult::Done(scan) => AgentResult::Done(ScanResult {
                pages_read: self.drive().map_or(scan.pages_read, GuestDisk::pages_read),
                ..scan
            }),
            AgentResult::Failed(step, output) => {
                let logged = agent.machine().map(|machine| machine.lines_between_marks());
                let lines = [vec![output], logged.unwrap_or_default()].concat();
                AgentResult::Failed(step, lines.join("\n"))
            }
        };
        self.kernel_reports.extend(reports);
        if matches!(result, AgentResult::Crashed(_)) {
            self.kill();
        }
        Ok(Some(AgentResponse::Finished(result)))
    }

    /// Sends `request` to the agent and waits for the result.
    pub(crate) fn execute(&mut self, request: AgentRequest) -> Result<AgentResult, Error> {
        self.send(request)?;
        loop {
            if let Some(AgentResponse::Finished(result)) = self.poll()? {
                return Ok(result);
            }
        }
    }

    /// Loads `image` and executes `request`. Any kernel report counts as a crash, and shuts the
    /// machine down.
    pub(crate) fn execute_on(
        &mut self,
        image: &FileContent,
        request: AgentRequest,
    ) -> Result<AgentResult, Error> {
        let result = self.load(image).and_then(|()| self.execute(request))?;
        let reports = std::mem::take(&mut self.kernel_reports);
        if reports.is_empty() {
            Ok(result)
        } else {
            self.shut_down().map(|()| AgentResult::Crashed(reports))
        }
    }

    /// Reports the non-fatal kernel reports from `activity`. Returns whether all were expected.
    pub(crate) fn flush_reports(&mut self, activity: &str) -> bool {
        let reports = std::mem::take(&mut self.kernel_reports);
        self.context.report_kernel(&reports, activity);
        reports.iter().all(|report| self.context.run.excuses(&report.to_check("kernel")))
    }

    /// Executes `request` as part of a control. The inner error describes a step that failed
    /// cleanly. A crash or a hang fails the control.
    pub(crate) fn run_control(
        &mut self,
        request: AgentRequest,
    ) -> Result<Result<ScanResult, String>, Error> {
        let result = self.execute(request)?;
        self.flush_reports("running the controls");
        match result {
            AgentResult::Done(scan) => Ok(Ok(scan)),
            AgentResult::Failed(step, output) => Ok(Err(format!("the {step} failed: {output}"))),
            AgentResult::Crashed(reports) => {
                self.context.report_kernel(&reports, "running the controls");
                Err(Error::ControlFailed(
                    reports.first().map(|report| report.headline.clone()).unwrap_or_default(),
                ))
            }
        }
    }

    /// Like [`Self::run_control`], for a request that must succeed.
    pub(crate) fn require(&mut self, request: AgentRequest) -> Result<ScanResult, Error> {
        self.run_control(request)?.map_err(Error::SetupFailed)
    }

    /// The checker's control: it must accept `undamaged` without changing it, and reject a copy
    /// with destroyed headers. Returns `None` if the description has no checker.
    pub(crate) fn checker_control(
        &mut self,
        undamaged: &FileContent,
    ) -> Result<Option<ScanResult>, Error> {
        let (context, id) = (self.context, "control/checker");
        if !context.description.has_checker() {
            context.run.check(Check::new(
                id,
                brownout_base::Status::Skipped,
                crate::engine::NO_CHECKER,
            ));
            return Ok(None);
        }
        self.load(undamaged)?;
        let scan = self.require(AgentRequest::RunChecker)?;
        if self.content()?.digest() != undamaged.digest() {
            return Err(brownout_block::Error::CheckerWrites.into());
        }
        self.load(&context.description.with_corrupt_headers(undamaged))?;
        if self.run_control(AgentRequest::RunChecker)?.is_ok() {
            return Err(brownout_block::Error::CheckerAcceptsDamage.into());
        }
        context.run.check(crate::engine::checker_control_passed(id, &context.description, ""));
        if let Some(headers_only) = context.description.with_only_headers(undamaged) {
            self.load(&headers_only)?;
            match self.execute(AgentRequest::RunChecker)? {
                AgentResult::Done(_) => {
                    context.run.check(context.description.shallow_checker_result())
                }
                AgentResult::Failed(..) => {}
                // A checker that crashes has rejected the image. A kernel crash is still a bug.
                AgentResult::Crashed(reports) => self.kernel_reports.extend(reports),
            }
            self.flush_reports("running the controls");
        }
        Ok(Some(scan))
    }

    /// Kills the agent, and its machine if it has one.
    pub(crate) fn kill(&mut self) {
        if let Some(RemoteProcess::Host { mut process, .. }) = self.agent.take() {
            process.shut_down();
        }
    }

    /// Stops the agent and shuts its machine down cleanly, reporting any last kernel reports.
    pub(crate) fn shut_down(&mut self) -> Result<(), Error> {
        if let Some(RemoteProcess::Guest { machine, .. }) =
            self.agent.take_if(|agent| agent.machine().is_some())
        {
            self.context.report_kernel(&machine.shut_down()?, "removing the modules");
        }
        self.kill();
        Ok(())
    }
}

impl Drop for AgentSession<'_> {
    fn drop(&mut self) {
        self.kill();
        self.flush_reports("the volume was in use");
    }
}
