//! What the supervisor knows about a run, and how it starts an engine and listens to it.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::Check;
use brownout_block::{FsDescription, write_image};
use brownout_model::FileContent;
use brownout_process::{ChildStopReason, Received, Subprocess};
use brownout_report::Run;
use brownout_sys::AtPath;
use brownout_vm::{GuestDisk, HostOrGuest, KernelReport, PreparedGuest, Vm};
use parking_lot::Mutex;

use crate::protocol::{EngineStartupConfig, FsRequest, FsResponse};
use crate::supervisor::RepeatCheckCollector;
use crate::{ENGINE_COMMAND, Error, FsPlan, Result};

/// Extra time for the engine to report that one of its own commands timed out.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The supervisor's handle to an engine process, on the host or in a guest.
pub(crate) type FsEngineProcess<'g> = Subprocess<FsRequest, FsResponse, HostOrGuest<'g>>;

/// The plan, description, guest and report of a run, shared by all of the supervisor's threads.
pub(crate) struct FsContext<'a> {
    pub(crate) plan: &'a FsPlan,
    pub(crate) description: FsDescription,
    pub(crate) guest: Option<&'a PreparedGuest>,
    /// The directory in which scratch directories are created.
    pub(crate) scratch_parent: &'a Path,
    pub(crate) run: &'a Run,
    pub(crate) repeats: Mutex<RepeatCheckCollector>,
    /// The id of each finding of the current run, and whether it was expected.
    pub(crate) findings: Mutex<HashSet<(String, bool)>>,
}

impl<'a> FsContext<'a> {
    /// Boots a VM with `disk`. Returns `None` if the run has no guest.
    pub(crate) fn boot(&self, disk: Option<&GuestDisk>) -> Result<Option<Vm<'a>>> {
        let Some(guest) = self.guest else { return Ok(None) };
        let mut vm = guest.boot(disk)?;
        self.report_kernel(&vm.wait_for_reports()?, "loading the modules");
        Ok(Some(vm))
    }

    /// Starts an engine for `job`, in a newly booted VM with `disk` if the run has a guest.
    pub(crate) fn spawn_engine(
        &self,
        disk: Option<&GuestDisk>,
        job: &EngineStartupConfig,
    ) -> Result<FsEngineProcess<'a>> {
        let timeout = self.plan.filesystem.limit + GRACE_PERIOD;
        let transport = HostOrGuest::spawn(self.boot(disk)?, ENGINE_COMMAND, timeout)?;
        Ok(Subprocess::connect(transport, job)?)
    }

    /// Unloads the modules of `vm` and stops it, reporting any last kernel bugs.
    pub(crate) fn shut_down(&self, vm: Vm<'_>) -> Result<()> {
        self.report_kernel(&vm.shut_down()?, "removing the modules");
        Ok(())
    }

    /// Reports each of the guest kernel's `reports` that is new to the current run.
    pub(crate) fn report_kernel(&self, reports: &[KernelReport], activity: &str) {
        if let Some(guest) = self.guest {
            for check in guest.new_bugs(self.run, reports, activity) {
                self.report(check);
            }
        }
    }

    /// Reports `check` as a result of the current run of `--repeat`.
    pub(crate) fn report(&self, check: Check) {
        self.repeats.lock().check(self.run, check);
    }

    /// Records the finding `check`, and returns whether it is the first of its kind in this run. An
    /// expected failure does not hide a later failure with the same id that is not expected.
    pub(crate) fn is_new_finding(&self, check: &Check) -> bool {
        self.findings.lock().insert((check.id.clone(), self.run.excuses(check)))
    }

    /// Converts `report` into a failed check with the id `PREFIX/KIND/LOCATION`.
    pub(crate) fn crash_check(&self, prefix: &str, report: &KernelReport) -> Check {
        self.guest.map_or_else(|| report.to_check(prefix), |guest| guest.to_check(prefix, report))
    }

    /// An all-zero image for a volume that needs `min_bytes`.
    pub(crate) fn blank_image(&self, min_bytes: u64) -> FileContent {
        let mut image = FileContent::default();
        image.set_size(self.plan.filesystem.size_for(&self.description, min_bytes));
        image
    }

    /// Saves `image` in the evidence directory as `name`, and returns its path.
    pub(crate) fn save_image(&self, name: &str, image: &FileContent) -> Result<PathBuf> {
        let path = self.run.evidence_dir()?.join(name);
        let written = File::create(&path).and_then(|file| write_image(image, &file));
        written.at(&path)?;
        Ok(path)
    }
}

/// Waits briefly for the next message of `engine`. It is an error if the engine cannot continue, or
/// exits on the host, where the filesystem cannot be the cause.
pub(crate) fn receive(engine: &mut FsEngineProcess<'_>) -> Result<Received<FsResponse>> {
    match engine.receive()? {
        Received::Response(FsResponse::CouldNotRun(cause)) => Err(Error::FromChild(cause)),
        Received::Stopped(ChildStopReason::Exited(exit)) if engine.transport.vm().is_none() => {
            Err(io::Error::other(format!("it {exit}: {}", engine.output())).into())
        }
        received => Ok(received),
    }
}
