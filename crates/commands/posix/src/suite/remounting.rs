//! Remounts the filesystem to discard every cache, and verifies the files of finished cases again.

use brownout_base::{Check, Status};

use super::SuiteRunner;
use super::plan::PlannedCase;
use super::workers::CaseAttempt;
use crate::Error;
use crate::feature::Feature;
use crate::protocol::{KeepFiles, PosixRequest};
use crate::workspace::FsCondition;

const PERSISTENCE_ID: &str = "feature/persistence";

impl SuiteRunner<'_> {
    /// Unmounts and mounts the filesystem. If that fails, reports the failure, disables further
    /// remounts and returns false.
    fn remount(&mut self) -> Result<bool, Error> {
        let remounted = match (&mut self.volume, &mut self.fs.workspace.mount) {
            (Some(volume), _) => volume.remount(),
            (None, Some(mount)) => mount.unmount().and_then(|()| mount.mount()),
            (None, None) => return Ok(false),
        };
        let error = match remounted {
            Ok(()) => return Ok(true),
            Err(
                error @ (Error::Mount(_) | Error::Volume(brownout_block::Error::StepFailed { .. })),
            ) => error,
            Err(error) => return Err(error),
        };
        self.reporter.report(Check::new(
            "mount/remount",
            Status::Fail,
            format!("the filesystem cannot be mounted again: {error}"),
        ));
        self.disable_remounts("mount/remount failed")?;
        Ok(false)
    }

    fn disable_remounts(&mut self, reason: &str) -> Result<(), Error> {
        self.fs.env.features.absent.insert(Feature::Persistence, reason.to_owned());
        self.workers.0.clear();
        if self.fs.recover()? == FsCondition::Broken {
            self.stop_reason = Some(
                "the filesystem could not be mounted again. Repair it, or declare \
                `persistence` absent in --capabilities"
                    .to_owned(),
            );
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
            [PERSISTENCE_ID, "mount/remount"]
                .into_iter()
                .for_each(|id| self.run.mark_id_not_run(id));
            return Ok(());
        }
        if !self.remount()? {
            return Ok(());
        }
        let found =
            self.fs.workspace.main_worker.request::<Result<bool, String>>(
                &PosixRequest::Exists(self.fs.env.work_dir.clone()),
            )?;
        let problem = match found.unwrap_or_else(|worker_failure| Err(worker_failure.to_string())) {
            Ok(true) => return Ok(()),
            Ok(false) => "is gone".to_owned(),
            Err(cause) => format!("cannot be accessed ({cause})"),
        };
        let check = Check::new(
            PERSISTENCE_ID,
            Status::Fail,
            format!("a directory {problem} after a remount"),
        );
        self.reporter
            .report(check.note("if that is meant", "declare persistence absent in --capabilities"));
        self.disable_remounts(&format!("{PERSISTENCE_ID} failed"))
    }

    /// Remounts, verifies the files that each of `done` left, and adds any new defects to its
    /// result.
    pub(super) fn recheck(&mut self, done: &mut [(PlannedCase, CaseAttempt)]) -> Result<(), Error> {
        let is_kept = |attempt: &CaseAttempt| {
            attempt.result.stop.is_none() && attempt.result.kept_dir.is_some()
        };
        if !done.iter().any(|(_, attempt)| is_kept(attempt)) || !self.remount()? {
            return Ok(());
        }
        let keep = KeepFiles { failed: self.options.location.keep, passed: false };
        for (_, attempt) in done.iter_mut().filter(|(_, attempt)| is_kept(attempt)) {
            let result = &mut attempt.result;
            let request = PosixRequest::Recheck(
                &self.fs.env,
                result.kept_dir.take().unwrap_or_default(),
                keep,
            );
            let CaseAttempt { result: mut again, worker_failure, .. } =
                CaseAttempt::new(self.workers.0[attempt.worker].request(&request)?, 0);
            attempt.is_rechecked = again.calls > 0;
            result.defects.append(&mut again.defects);
            (result.calls, result.health_error, result.kept_dir, attempt.worker_failure) =
                (result.calls + again.calls, again.health_error, again.kept_dir, worker_failure);
            if attempt.breakdown_time().is_some() {
                break;
            }
        }
        Ok(())
    }
}
