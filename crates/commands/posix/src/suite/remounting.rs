//! Remounts the filesystem to discard every cache, and verifies the files of finished cases again.

use brownout_base::{Check, Status};
use brownout_block::Error::StepFailed;

use super::SuiteRunner;
use super::workers::CaseAttempt;
use crate::Error;
use crate::feature::Feature;
use crate::protocol::{FileRetentionPolicy, PosixRequest};
use crate::workspace::FsHealth;

const PERSISTENCE_ID: &str = "feature/persistence";

impl SuiteRunner<'_> {
    /// Unmounts and mounts the filesystem. If that fails, reports the failure, disables further
    /// remounts and returns false.
    fn remount(&mut self) -> Result<bool, Error> {
        let remounted = match (&mut self.volume, &mut self.fs.workspace.mount) {
            (Some(volume), _) => volume.remount().map_err(Error::Volume),
            (None, Some(mount)) => mount.unmount().and_then(|()| mount.mount()),
            (None, None) => return Ok(false),
        };
        let cause = match remounted {
            Ok(()) => return Ok(true),
            Err(Error::Mount(cause)) => cause,
            Err(Error::Volume(error @ StepFailed { .. })) => error.to_string(),
            Err(error) => return Err(error),
        };
        let message = format!("the filesystem cannot be mounted again: {cause}");
        self.run.simple_check("mount/remount", Status::Fail, message);
        self.disable_remounts("mount/remount failed")?;
        Ok(false)
    }

    fn disable_remounts(&mut self, reason: &str) -> Result<(), Error> {
        self.fs.env.features.absent.insert(Feature::Persistence, reason.to_owned());
        self.fs.workspace.workers.clear();
        if self.fs.recover()? == FsHealth::Broken {
            let reason = "the filesystem could not be mounted again. Repair it, or declare \
                `persistence` absent in --capabilities";
            self.stop_reason = Some(reason.to_owned());
        }
        Ok(())
    }

    /// Tests whether the work directory survives a remount.
    pub(super) fn probe_persistence(&mut self) -> Result<(), Error> {
        let (env, is_mounted_by_us) = (&mut self.fs.env, self.fs.workspace.mount.is_some());
        let skip_reason = match env.fs_type.as_str() {
            _ if self.volume.is_some() => None,
            _ if !is_mounted_by_us => Some("there is no --mount command"),
            "tmpfs" | "ramfs" => Some("the filesystem keeps its files in memory"),
            _ => None,
        };
        if let Some(skip_reason) = skip_reason {
            env.features.absent.entry(Feature::Persistence).or_insert(skip_reason.to_owned());
        }
        if env.features.absent.contains_key(&Feature::Persistence) || self.stop_reason.is_some() {
            self.run.mark_id_not_run(PERSISTENCE_ID);
            self.run.mark_id_not_run("mount/remount");
            return Ok(());
        }
        if !self.remount()? {
            return Ok(());
        }
        let request = PosixRequest::Stat(self.fs.env.work_dir.clone());
        let Err(cause) = self.fs.workspace.main_worker.perform(request)? else { return Ok(()) };
        let message = format!("a directory cannot be found after a remount: {cause}");
        let check = Check::new(PERSISTENCE_ID, Status::Fail, message);
        self.run
            .check(check.note("if that is meant", "declare persistence absent in --capabilities"));
        self.disable_remounts(&format!("{PERSISTENCE_ID} failed"))
    }

    /// Remounts, verifies the files that each of `done` left, and adds any new defects to it.
    pub(super) fn recheck(&mut self, done: &mut [CaseAttempt]) -> Result<(), Error> {
        let is_kept = |attempt: &CaseAttempt| {
            attempt.result.stop.is_none() && attempt.result.kept_dir.is_some()
        };
        if !done.iter().any(is_kept) || !self.remount()? {
            return Ok(());
        }
        let keep = FileRetentionPolicy { failed: self.options.location.keep, passed: false };
        for attempt in done.iter_mut().filter(|attempt| is_kept(attempt)) {
            let result = &mut attempt.result;
            let mut workers = self.fs.workspace.workers.iter_mut();
            let worker = workers.find(|worker| Some(worker.id) == attempt.worker);
            let (Some(worker), Some(dir)) = (worker, result.kept_dir.take()) else { continue };
            let mut again = worker.run(PosixRequest::Recheck(self.fs.env.clone(), dir, keep))?;
            attempt.is_rechecked = again.calls > 0;
            result.defects.append(&mut again.defects);
            result.calls += again.calls;
            result.kept_dir = again.kept_dir;
            result.health_error = again.health_error;
            result.worker_failure = again.worker_failure;
            if result.has_breakdown() {
                break;
            }
        }
        Ok(())
    }
}
