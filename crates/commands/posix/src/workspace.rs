//! Manages the filesystem under test: mounts it, creates the sandbox, remounts it after a failure,
//! and cleans up.

use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::Status;
use brownout_process::{ReaperError, ScratchDir};
use brownout_report::Run;
use brownout_sys::{ProcessNamespaces, interrupt};

use crate::mount::UserCommandMount;
use crate::protocol::{PosixRequest, TestSandboxConfig, WorkerSuccessReply};
use crate::worker_handle::WorkerHandle;
use crate::{Error, FsLocation, sandbox};

/// The time limit for a call on a filesystem that may be hung.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);

/// A mounted filesystem with a sandbox in which cases can run.
pub(crate) struct FsUnderTest {
    pub(crate) env: TestSandboxConfig,
    pub(crate) workspace: PosixWorkspace,
}

/// The mount, sandboxes and scratch space of a run, which must be cleaned up even if the filesystem
/// never works.
pub(crate) struct PosixWorkspace {
    pub(crate) location: FsLocation,
    timeout: Duration,
    /// The sandboxes that this run has created: one at first, and another after each recovery.
    sandboxes: Vec<PathBuf>,
    /// Whether the filesystem has stopped working and has not recovered.
    pub(crate) is_broken: bool,
    /// The worker for everything except parallel batches: setup, health checks, reruns and cleanup.
    pub(crate) main_worker: WorkerHandle,
    /// The workers for parallel batches.
    pub(crate) workers: Vec<WorkerHandle>,
    pub(crate) mount: Option<UserCommandMount>,
    pub(crate) scratch: ScratchDir,
}

/// The filesystem's condition after an attempt to recover from a hang or failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FsHealth {
    /// The filesystem still works, so no remount was needed.
    Healthy,
    Remounted,
    Broken,
}

/// Twelve random hexadecimal digits, for a name that other users cannot guess.
pub(crate) fn random_name() -> Result<String, String> {
    brownout_report::random_seed()
        .map(|seed| format!("{:012x}", seed.0 >> 5))
        .map_err(|error| error.to_string())
}

impl FsUnderTest {
    /// Prepares the filesystem at `location`, runs `work` on it, and cleans up whatever the result.
    /// `timeout` applies to each call. `workers` processes are started while the filesystem is
    /// being mounted and measured.
    pub(crate) fn with(
        location: &FsLocation,
        timeout: Duration,
        workers: usize,
        run: &Run,
        work: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut workspace = PosixWorkspace::new(location, timeout)?;
        let env = match workspace.prepare(workers) {
            Ok(env) => env,
            Err(error) => {
                workspace.location.keep = false;
                return Err(workspace.close(run, true).err().unwrap_or(error));
            }
        };
        let mut fs = Self { env, workspace };
        let result = work(&mut fs);
        result.and(fs.workspace.close(run, false))
    }

    /// Tests whether the filesystem still works. If it does not, tries to remount it and create a
    /// new sandbox.
    pub(crate) fn recover(&mut self) -> Result<FsHealth, Error> {
        let Self { env, workspace } = self;
        workspace.main_worker.timeout = workspace.timeout.min(SHORT_TIMEOUT);
        let health = workspace.main_worker.perform(PosixRequest::CheckHealth(env.clone()))?;
        workspace.main_worker.timeout = workspace.timeout;
        let Err(cause) = health else { return Ok(FsHealth::Healthy) };
        tracing::debug!(cause, "the filesystem has stopped working");
        workspace.is_broken = true;
        let Some(mount) = &mut workspace.mount else { return Ok(FsHealth::Broken) };
        // The workers' saved sessions belong to the old sandbox.
        workspace.workers.clear();
        match mount.abort().and_then(|()| workspace.prepare(0)) {
            Ok(new) => env.work_dir = new.work_dir,
            Err(
                Error::Mount(_)
                | Error::UnusableDir { .. }
                | Error::Reaper(ReaperError::Unkillable),
            ) => return Ok(FsHealth::Broken),
            Err(error) => return Err(error),
        }
        workspace.is_broken = false;
        Ok(FsHealth::Remounted)
    }

    /// The end of the daemon's output.
    pub(crate) fn daemon_log(&self) -> String {
        self.workspace.mount.as_ref().map(|mount| mount.point.log.excerpt()).unwrap_or_default()
    }
}

impl PosixWorkspace {
    pub(crate) fn new(location: &FsLocation, timeout: Duration) -> Result<Self, Error> {
        if let Some(sandbox) =
            location.sandbox.as_ref().filter(|dir| !brownout_sys::is_plain_relative(dir))
        {
            return Err(Error::SandboxOutside(sandbox.clone()));
        }
        // Resolve symlinks only in an unmounted mount point, because this process must not touch
        // the filesystem under test.
        let dir = if location.mount.is_some() {
            location.dir.canonicalize()
        } else {
            std::path::absolute(&location.dir)
        };
        let dir = dir.map_err(|error| Error::UnusableDir {
            dir: location.dir.clone(),
            cause: error.to_string(),
        })?;
        let scratch = ScratchDir::new(&scratch_parent(&dir)).map_err(Error::Scratch)?;
        let mount = match &location.mount {
            Some(commands) => Some(UserCommandMount::new(commands, &dir, scratch.path())?),
            None => None,
        };
        let namespaces = mount.as_ref().map(|mount| mount.point.reaper.namespaces());
        let main_worker = WorkerHandle::new(scratch.path(), namespaces, timeout);
        Ok(Self {
            location: FsLocation { dir, ..location.clone() },
            timeout,
            sandboxes: Vec::new(),
            is_broken: false,
            main_worker,
            workers: Vec::new(),
            mount,
            scratch,
        })
    }

    pub(crate) fn namespaces(&self) -> Option<ProcessNamespaces> {
        self.mount.as_ref().map(|mount| mount.point.reaper.namespaces())
    }

    pub(crate) fn new_worker(&self) -> WorkerHandle {
        WorkerHandle::new(self.scratch.path(), self.namespaces(), self.timeout)
    }

    /// The first `width` workers for parallel batches.
    pub(crate) fn pool(&mut self, width: usize) -> &mut [WorkerHandle] {
        while self.workers.len() < width {
            self.workers.push(self.new_worker());
        }
        &mut self.workers[..width]
    }

    /// Starts `workers` processes, mounts the filesystem if necessary, and creates a sandbox.
    fn prepare(&mut self, workers: usize) -> Result<TestSandboxConfig, Error> {
        for worker in self.pool(workers) {
            worker.start()?;
        }
        if let Some(mount) = &mut self.mount {
            mount.mount()?;
        }
        self.create_sandbox()
    }

    /// Creates a sandbox, and measures the filesystem's parameters in it.
    pub(crate) fn create_sandbox(&mut self) -> Result<TestSandboxConfig, Error> {
        let FsLocation { dir, sandbox: subdir, keep, .. } = self.location.clone();
        let name = sandbox::new_name(keep).map_err(Error::Worker)?;
        let sandbox = dir.join(subdir.unwrap_or_default()).join(name);
        self.sandboxes.push(sandbox.clone());
        let request =
            PosixRequest::CreateSandbox { dir: dir.clone().into(), sandbox: sandbox.into() };
        let response = self.main_worker.perform(request)?;
        self.is_broken |= !self.main_worker.is_running();
        match response {
            Ok(WorkerSuccessReply::Sandbox(env)) => Ok(*env),
            Ok(_) => Err(Error::Worker("it did not describe the sandbox".to_owned())),
            Err(cause) => Err(Error::UnusableDir { dir, cause }),
        }
    }

    /// Removes this run's sandboxes, and any that killed runs left beside them. Returns each of
    /// this run's sandboxes that could not be removed, with the reason.
    pub(crate) fn remove_sandboxes(&mut self) -> Result<Vec<(PathBuf, String)>, Error> {
        self.main_worker.ignores_interrupts = true;
        if self.is_broken || interrupt::is_requested() {
            self.main_worker.timeout = self.timeout.min(SHORT_TIMEOUT);
        } else if let Some(own) = self.sandboxes.last() {
            // A failure here is not a finding of this run, and the next run will try again.
            let _ = self.main_worker.perform(PosixRequest::RemoveAbandoned(own.into()))?;
        }
        let mut left = Vec::new();
        for sandbox in std::mem::take(&mut self.sandboxes) {
            if let Err(cause) =
                self.main_worker.perform(PosixRequest::Remove(sandbox.clone().into()))?
            {
                left.push((sandbox, cause));
            }
            self.is_broken |= !self.main_worker.is_running();
        }
        Ok(left)
    }

    /// Removes the sandboxes and unmounts. If `is_quiet`, errors are not reported as failures,
    /// because an earlier error explains them.
    fn close(mut self, run: &Run, is_quiet: bool) -> Result<(), Error> {
        let is_quiet = is_quiet || self.is_broken;
        let is_mounted = self.mount.as_ref().map_or(Ok(true), |mount| mount.point.is_mounted())?;
        if self.location.keep {
            for sandbox in &self.sandboxes {
                run.note("kept", sandbox.display());
            }
        } else if is_mounted {
            let is_interrupted = interrupt::is_requested();
            for (sandbox, cause) in self.remove_sandboxes()? {
                let message = format!("{} could not be removed: {cause}", sandbox.display());
                // Files that cannot be removed are a defect, unless something else explains them.
                if run.has_failed() || (is_interrupted && !is_quiet) {
                    run.note("left", message);
                } else if !is_quiet {
                    run.simple_check("sandbox/removal", Status::Fail, message);
                }
            }
        }
        let Some(mount) = &mut self.mount else { return Ok(()) };
        match if self.is_broken || !is_mounted { mount.abort() } else { mount.unmount() } {
            Err(Error::Mount(error)) if !is_quiet => {
                run.simple_check("mount/unmount", Status::Fail, error)
            }
            Err(Error::Mount(_)) | Ok(()) => {}
            Err(error) => return Err(error),
        }
        if self.location.keep || run.has_evidence() || run.has_failed() {
            let path = run.evidence_dir()?.join("mount.log");
            std::fs::write(&path, mount.point.log.take())
                .map_err(brownout_report::Error::writing(&path))?;
            run.note("mount log", path.display());
        }
        Ok(())
    }
}

/// A directory for scratch files that is not under `dir`, which may be mounted over or may hang.
fn scratch_parent(dir: &Path) -> PathBuf {
    let usual = std::env::temp_dir();
    [usual.clone(), "/tmp".into(), "/dev/shm".into()]
        .into_iter()
        .find(|parent| !parent.starts_with(dir) && parent.is_dir())
        .unwrap_or(usual)
}
