//! Manages the filesystem under test: mounts it, creates the sandbox, remounts it after a failure,
//! and cleans up.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_process::ScratchDir;
use brownout_report::Run;
use brownout_sys::ProcessNamespaces;

use crate::mount::UserMount;
use crate::protocol::{HealthError, PosixRequest, TestEnv};
use crate::worker_handle::{WorkerFailure, WorkerHandle};
use crate::{Error, FsLocation, sandbox};

/// The time limit for a call on a filesystem that may be hung.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);

/// A mounted filesystem with a sandbox in which cases can run.
pub(crate) struct FsUnderTest {
    pub(crate) env: TestEnv,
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
    /// Workers that were started in advance.
    pub(crate) spare_workers: Vec<WorkerHandle>,
    pub(crate) mount: Option<UserMount>,
    pub(crate) scratch: ScratchDir,
}

/// The filesystem's condition after an attempt to recover from a hang or failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FsCondition {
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
        workspace.spare_workers = (0..workers).map(|_| workspace.new_worker().started()).collect();
        let env = match workspace
            .mount
            .as_mut()
            .map_or(Ok(()), UserMount::mount)
            .and_then(|()| workspace.create_sandbox())
        {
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

    pub(crate) fn check_health(&mut self) -> Result<Option<String>, Error> {
        let found = self
            .workspace
            .main_worker
            .request::<Option<HealthError>>(&PosixRequest::CheckHealth(&self.env))?;
        Ok(found.map_or_else(
            |failure| Some(failure.to_string()),
            |health_error| health_error.map(|health_error| health_error.message),
        ))
    }

    /// Tests whether the filesystem still works. If it does not, tries to remount it and create a
    /// new sandbox.
    pub(crate) fn recover(&mut self) -> Result<FsCondition, Error> {
        self.workspace.main_worker.timeout = self.workspace.timeout.min(SHORT_TIMEOUT);
        let health_error = self.check_health()?;
        self.workspace.main_worker.timeout = self.workspace.timeout;
        if health_error.is_none() {
            return Ok(FsCondition::Healthy);
        }
        self.workspace.is_broken = true;
        let Some(mount) = &mut self.workspace.mount else { return Ok(FsCondition::Broken) };
        match mount
            .abort()
            .and_then(|()| mount.mount())
            .and_then(|()| self.workspace.create_sandbox())
        {
            Ok(env) => (self.env.work_dir, self.workspace.is_broken) = (env.work_dir, false),
            Err(
                Error::Mount(_)
                | Error::UnusableDir { .. }
                | Error::Reaper(brownout_process::ReaperError::Unkillable),
            ) => return Ok(FsCondition::Broken),
            Err(error) => return Err(error),
        }
        Ok(FsCondition::Remounted)
    }

    /// The end of the daemon's output.
    pub(crate) fn daemon_log(&self) -> String {
        self.workspace.mount.as_ref().map(|mount| mount.point.log.excerpt()).unwrap_or_default()
    }
}

impl PosixWorkspace {
    pub(crate) fn new(location: &FsLocation, timeout: Duration) -> Result<Self, Error> {
        let is_inside = |path: &&PathBuf| {
            path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        if let Some(sandbox) = location.sandbox.as_ref().filter(|path| !is_inside(path)) {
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
        let mount = location
            .mount
            .as_ref()
            .map(|commands| UserMount::new(commands, &dir, scratch.path()))
            .transpose()?;
        let main_worker =
            WorkerHandle::new(scratch.path(), mount.as_ref().map(|mount| mount.point.reaper.namespaces()), timeout);
        Ok(Self {
            location: FsLocation { dir, ..location.clone() },
            timeout,
            sandboxes: Vec::new(),
            is_broken: false,
            main_worker,
            spare_workers: Vec::new(),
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

    /// Creates a sandbox, and measures the filesystem's parameters in it.
    pub(crate) fn create_sandbox(&mut self) -> Result<TestEnv, Error> {
        let dir = self.location.dir.clone();
        let parent =
            self.location.sandbox.as_ref().map_or_else(|| dir.clone(), |sandbox| dir.join(sandbox));
        let sandbox = parent.join(sandbox::new_name(self.location.keep).map_err(Error::Worker)?);
        self.sandboxes.push(sandbox.clone());
        let opened =
            self.main_worker.request::<Result<TestEnv, String>>(&PosixRequest::CreateSandbox {
                dir: dir.clone().into(),
                sandbox: sandbox.into(),
            })?;
        self.is_broken |= opened.is_err();
        opened
            .unwrap_or_else(|failure| Err(failure.to_string()))
            .map_err(|cause| Error::UnusableDir { dir, cause })
    }

    /// Removes this run's sandboxes, and any that killed runs left beside them. Returns each of
    /// this run's sandboxes that could not be removed, with the reason.
    pub(crate) fn remove_sandboxes(&mut self) -> Result<Vec<(PathBuf, String)>, Error> {
        self.main_worker.ignores_interrupt = true;
        if self.is_broken || brownout_sys::interrupt::is_requested() {
            self.main_worker.timeout = self.timeout.min(SHORT_TIMEOUT);
        } else if let Some(own) = self.sandboxes.last() {
            // A failure here is not a finding of this run, and the next run will try again.
            let request = PosixRequest::RemoveAbandoned(own.clone().into());
            drop(self.main_worker.request::<()>(&request)?);
        }
        let mut left = Vec::new();
        for sandbox in std::mem::take(&mut self.sandboxes) {
            let removed = self
                .main_worker
                .request::<Result<(), String>>(&PosixRequest::Remove(sandbox.clone().into()))?;
            self.is_broken |= removed.is_err();
            left.extend(
                removed
                    .unwrap_or_else(|failure: WorkerFailure| Err(failure.to_string()))
                    .err()
                    .map(|cause| (sandbox, cause)),
            );
        }
        Ok(left)
    }

    /// Removes the sandboxes and unmounts. If `is_quiet`, errors are not reported as failures,
    /// because an earlier error explains them.
    fn close(mut self, run: &Run, is_quiet: bool) -> Result<(), Error> {
        let is_quiet = is_quiet || self.is_broken;
        let is_mounted = self.mount.as_ref().map_or(Ok(true), |mount| mount.point.is_mounted())?;
        if self.location.keep {
            self.sandboxes.iter().for_each(|sandbox| run.note("kept", sandbox.display()));
        } else if is_mounted {
            let is_interrupted = brownout_sys::interrupt::is_requested();
            for (sandbox, cause) in
                self.remove_sandboxes()?.into_iter().filter(|_| !is_quiet || run.has_failed())
            {
                let message = format!("{} could not be removed: {cause}", sandbox.display());
                // Files that cannot be removed are a defect, unless the run already failed or was
                // interrupted.
                if run.has_failed() || is_interrupted {
                    run.note("left", message)
                } else {
                    run.check(Check::new("sandbox/removal", Status::Fail, message))
                }
            }
        }
        let Some(mount) = &mut self.mount else { return Ok(()) };
        match if self.is_broken || !is_mounted { mount.abort() } else { mount.unmount() } {
            Err(Error::Mount(error)) if !is_quiet => {
                run.check(Check::new("mount/unmount", Status::Fail, error))
            }
            Err(Error::Mount(_)) | Ok(()) => {}
            Err(error) => return Err(error),
        }
        if self.location.keep || run.has_evidence() || run.has_failed() {
            let path = run.evidence_dir()?.join("mount.log");
    std::fs::write(&path, mount.point.log.take()).map_err(|cause| Error::Write { path: path.clone(), cause })?;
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
