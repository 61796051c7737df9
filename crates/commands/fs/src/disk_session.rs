//! The supervisor's side of a disk that it owns: it sends requests to an engine, and starts a new
//! engine after a crash or a hang.

use std::fs::File;
use std::mem::take;
use std::time::Duration;

use brownout_block::FsckControlDamage::OnlyHeaders;
use brownout_block::{FsSpec, memory_file, read_image, replace_image, shared_path};
use brownout_model::FileContent;
use brownout_process::{ChildStopReason, Received, ScratchDir};
use brownout_vm::{BugKind, GUEST_DISK, GUEST_SCRATCH, GuestDisk, HostOrGuest, KernelReport, Vm};

use crate::checks::{CHECKER_CONTROL, checker_control_result};
use crate::context::{FsContext, FsEngineProcess, receive};
use crate::protocol::{
    DiskAction, DiskEngineConfig, DiskResult, EngineStartupConfig, FsRequest, FsResponse,
    VolumeScanResult,
};
use crate::supervisor::blocked_stacks;
use crate::{Error, Result};

/// The timeout of commands inside a guest, which in effect is none. The host detects the hang
/// instead, because it can report where the kernel is stuck.
const NO_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const CONTROLS: &str = "running the controls";

/// Where a session's disk is stored: in a virtual drive for a guest, or in a file on the host.
enum DiskBacking {
    Drive(GuestDisk),
    /// The image file, and the scratch directory of the engine that is using it.
    File(File, Option<ScratchDir>),
}

/// A disk and the engine process that works on it. The disk outlives any crash of the engine.
pub(crate) struct DiskSession<'a> {
    pub(crate) context: &'a FsContext<'a>,
    /// The filesystem under test, followed by its second implementation if there is one.
    pub(crate) filesystems: Vec<FsSpec>,
    size: u64,
    /// The engine, and the last request that it was sent.
    engine: Option<(FsEngineProcess<'a>, DiskAction)>,
    backing: DiskBacking,
    /// The non-fatal kernel reports that have not been passed on yet.
    pub(crate) kernel_reports: Vec<KernelReport>,
}

impl<'a> DiskSession<'a> {
    /// Creates a session whose disk holds `image`. The engine starts with the first request.
    pub(crate) fn new(
        context: &'a FsContext<'a>,
        filesystems: Vec<FsSpec>,
        image: &FileContent,
    ) -> Result<Self> {
        let size = image.size();
        let backing = match context.guest {
            Some(_) => DiskBacking::Drive(GuestDisk::default()),
            None => DiskBacking::File(memory_file(size)?, None),
        };
        let session =
            Self { context, filesystems, size, engine: None, backing, kernel_reports: Vec::new() };
        session.load(image)?;
        Ok(session)
    }

    pub(crate) fn load(&self, image: &FileContent) -> Result<()> {
        match &self.backing {
            DiskBacking::Drive(drive) => drive.load(image),
            DiskBacking::File(file, _) => replace_image(image, file)?,
        }
        Ok(())
    }

    pub(crate) fn content(&self) -> Result<FileContent> {
        match &self.backing {
            DiskBacking::Drive(drive) => Ok(drive.content()),
            DiskBacking::File(file, _) => Ok(read_image(file)?),
        }
    }

    pub(crate) fn drive(&self) -> Option<&GuestDisk> {
        if let DiskBacking::Drive(drive) = &self.backing { Some(drive) } else { None }
    }

    pub(crate) fn vm(&mut self) -> Option<&mut Vm<'a>> {
        self.engine.as_mut()?.0.transport.vm()
    }

    fn spawn_engine(&mut self) -> Result<FsEngineProcess<'a>> {
        let mut config = DiskEngineConfig {
            filesystems: self.filesystems.clone(),
            disk: GUEST_DISK.into(),
            size: self.size,
            scratch: GUEST_SCRATCH.into(),
            seed: self.context.plan.seed,
        };
        if let DiskBacking::File(file, scratch) = &mut self.backing {
            let dir = scratch.insert(brownout_block::create_scratch(self.context.scratch_parent)?);
            config.scratch = dir.path().to_owned();
            config.disk = shared_path(file).into();
        } else {
            for filesystem in &mut config.filesystems {
                filesystem.limit = NO_TIMEOUT;
            }
        }
        self.context.spawn_engine(self.drive(), &EngineStartupConfig::Disk(config))
    }

    /// Sends `request` without waiting for the result.
    pub(crate) fn send(&mut self, request: DiskAction) -> Result<()> {
        let engine = match self.engine.take() {
            Some((engine, _)) => engine,
            None => self.spawn_engine()?,
        };
        Ok(self.engine.insert((engine, request)).0.send(&FsRequest::Disk(request))?)
    }

    /// Waits briefly for the engine's next response. After a crash or a hang the engine is killed,
    /// and the next request starts a new engine.
    pub(crate) fn poll(&mut self) -> Result<Option<FsResponse>> {
        let Some((engine, request)) = &mut self.engine else { return Ok(None) };
        let mut result = match receive(engine)? {
            Received::Response(FsResponse::DiskDone(result)) => result,
            Received::Response(response) => return Ok(Some(response)),
            Received::Event(event) => {
                self.context.run.report(event);
                return Ok(None);
            }
            Received::Output(_) | Received::Idle => return Ok(None),
            Received::Stopped(ChildStopReason::GuestDown) => DiskResult::Crashed(Vec::new()),
            Received::Stopped(ChildStopReason::Hung { pid }) => {
                let limit = self.context.plan.filesystem.limit;
                let headline =
                    format!("the driver hung: a system call did not return within {limit:?}");
                let stacks = blocked_stacks(pid).join("\n");
                DiskResult::process_crash("driver", "hang", headline, &stacks)
            }
            Received::Stopped(ChildStopReason::Exited(exit)) if exit.is_abnormal() => {
                let headline = format!("the process that used the volume {exit}");
                DiskResult::process_crash("killed", &exit.name(), headline, "")
            }
            Received::Stopped(ChildStopReason::Exited(exit)) => {
                return Err(brownout_vm::Error::Unfinished(exit, engine.output()).into());
            }
        };
        let mut reports = engine.transport.wait_for_reports()?;
        // If no kernel driver had the image, a hang of the guest is a hang of a program.
        if let [report] = &mut reports[..]
            && report.kind == BugKind::Hang
            && (*request == DiskAction::RunChecker
                || self.filesystems[request.driver()].description()?.userspace)
        {
            let headline = format!("the {} hung: {}", request.role(), report.headline);
            let trace = take(&mut report.trace);
            *report = KernelReport::of_process(request.role(), "hang", headline, trace);
        }
        match (&mut result, engine.transport.vm(), &self.backing) {
            (DiskResult::Crashed(own), ..) if own.is_empty() && reports.is_empty() => {
                return Err(brownout_vm::Error::KernelDied.into());
            }
            (DiskResult::Crashed(own), ..) => own.append(&mut reports),
            (_, Some(vm), _) if vm.is_down() => result = DiskResult::Crashed(take(&mut reports)),
            (DiskResult::Done(scan), _, DiskBacking::Drive(drive)) => {
                scan.pages_read = drive.pages_read();
            }
            (DiskResult::Failed(_, output), Some(vm), _) => {
                *output = [vec![take(output)], vm.lines_between_marks()].concat().join("\n");
            }
            _ => {}
        }
        self.kernel_reports.extend(reports);
        if matches!(result, DiskResult::Crashed(_)) {
            self.kill();
        }
        Ok(Some(FsResponse::DiskDone(result)))
    }

    /// Sends `request` and waits for the result.
    pub(crate) fn execute(&mut self, request: DiskAction) -> Result<DiskResult> {
        self.send(request)?;
        loop {
            if let Some(FsResponse::DiskDone(result)) = self.poll()? {
                return Ok(result);
            }
        }
    }

    /// Loads `image` and executes `request`. Any kernel report counts as a crash, and shuts the VM
    /// down.
    pub(crate) fn test_image(
        &mut self,
        image: &FileContent,
        request: DiskAction,
    ) -> Result<DiskResult> {
        self.load(image)?;
        let result = self.execute(request)?;
        let reports = take(&mut self.kernel_reports);
        if reports.is_empty() {
            return Ok(result);
        }
        self.shut_down()?;
        Ok(DiskResult::Crashed(reports))
    }

    /// Reports the non-fatal kernel reports from `activity`. Returns whether all were expected.
    pub(crate) fn flush_reports(&mut self, activity: &str) -> bool {
        let reports = take(&mut self.kernel_reports);
        self.context.report_kernel(&reports, activity);
        reports.iter().all(|report| self.context.run.excuses(&report.to_check("kernel")))
    }

    /// Executes `request` as part of a control, which fails unless the request succeeds.
    pub(crate) fn require(&mut self, request: DiskAction) -> Result<VolumeScanResult> {
        let result = self.execute(request)?;
        self.flush_reports(CONTROLS);
        match result {
            DiskResult::Done(scan) => Ok(scan),
            DiskResult::Failed(step, output) => {
                Err(Error::SetupFailed(format!("the {step} failed: {output}")))
            }
            DiskResult::Crashed(reports) => {
                self.context.report_kernel(&reports, CONTROLS);
                let headline = reports.first().map(|report| report.headline.as_str());
                Err(Error::control_failed(headline.unwrap_or_default()))
            }
        }
    }

    /// Executes `request` on `image` as part of a control. Returns `None` if a step fails cleanly.
    pub(crate) fn try_control(
        &mut self,
        image: &FileContent,
        request: DiskAction,
    ) -> Result<Option<VolumeScanResult>> {
        self.load(image)?;
        match self.require(request) {
            Err(Error::SetupFailed(_)) => Ok(None),
            result => result.map(Some),
        }
    }

    /// The checker's control: it must accept `undamaged` without changing it, and reject damaged
    /// copies. Returns the offsets of the pages that the checker read from `undamaged`.
    pub(crate) fn checker_control(&mut self, undamaged: &FileContent) -> Result<Vec<u64>> {
        let FsContext { description, run, .. } = self.context;
        let mut pages_read = Vec::new();
        if description.has_checker() {
            self.load(undamaged)?;
            pages_read = self.require(DiskAction::RunChecker)?.pages_read;
            if self.content()?.digest() != undamaged.digest() {
                return Err(brownout_block::Error::CheckerWrites.into());
            }
            let images = std::slice::from_ref(undamaged);
            let accepts = |damage, images: Vec<_>| {
                match self.try_control(&images[0], DiskAction::RunChecker) {
                    // A checker that crashes has rejected the image. Any kernel bug has been reported.
                    Err(Error::ControlFailed(_)) if damage == OnlyHeaders => Ok(false),
                    result => result.map(|scan| scan.is_some()),
                }
            };
            if let Some(shallow) = description.verify_checker_rejects(images, accepts)? {
                run.check(shallow);
            }
        }
        run.check(checker_control_result(CHECKER_CONTROL, description, 1));
        Ok(pages_read)
    }

    /// Kills the engine, and its VM if it has one.
    pub(crate) fn kill(&mut self) {
        if let Some(HostOrGuest::Host(mut process)) = self.take_transport() {
            process.shut_down();
        }
    }

    /// Stops the engine and shuts its VM down cleanly.
    pub(crate) fn shut_down(&mut self) -> Result<()> {
        match self.take_transport() {
            Some(HostOrGuest::Guest(vm)) => self.context.shut_down(*vm)?,
            Some(HostOrGuest::Host(mut process)) => drop(process.shut_down()),
            None => {}
        }
        Ok(())
    }

    fn take_transport(&mut self) -> Option<HostOrGuest<'a>> {
        Some(self.engine.take()?.0.transport)
    }
}

impl Drop for DiskSession<'_> {
    fn drop(&mut self) {
        self.kill();
        self.flush_reports("the volume was in use");
    }
}
