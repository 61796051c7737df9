//! Runs one case, random sequence or replay in a new directory, and collects its defects.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use super::directories::{health_error, is_out_of_space};
use super::{CASES, PosixWorker};
use crate::call::FsCall;
use crate::call_result::errno_name;
use crate::cases::control;
use crate::identity::TestUser;
use crate::mismatch::ResultField;
use crate::protocol::{FileRetentionPolicy, TestSandboxConfig, WorkItemResult, WorkerTestUnit};
use crate::random::RandomMix;
use crate::session::{CaseResult, CaseSession, CaseStep, CaseStop, FileInspectionSchedule};

/// The maximum number of non-fatal defects to report for one item.
const MAX_NONFATAL_DEFECTS: usize = 6;

/// Replays `steps`, and skips any that are not valid in the current state.
fn replay(session: &mut CaseSession<'_>, steps: &[CaseStep]) -> CaseResult {
    session.end_setup();
    session.keeps_last_result = true;
    for CaseStep { call, is_observation, .. } in steps {
        match call {
            FsCall::WaitForClock { .. } => session.wait_for_clock(),
            _ if *is_observation => session.observe_with(vec![call.clone()]),
            _ if session.model.can_verify(call) => session.call(call.clone()).map(drop),
            _ => Ok(()),
        }?;
    }
    Ok(())
}

fn run_in_session(session: &mut CaseSession<'_>, item: &WorkerTestUnit) -> CaseResult {
    match item {
        WorkerTestUnit::Case(index) => (CASES[*index].body)(session),
        WorkerTestUnit::Sequence(sequence) => sequence.run(session),
        WorkerTestUnit::Control(index) => control::run(session, *index),
        WorkerTestUnit::Replay(steps) => replay(session, steps),
    }?;
    if session.observe_mode == FileInspectionSchedule::AtEnd { session.observe() } else { Ok(()) }
}

/// The observation mode for each run of `item`. Observing after every call finds a defect at once,
/// whereas observing only at the end finds defects that an observation would hide.
fn observe_modes(item: &WorkerTestUnit) -> &'static [FileInspectionSchedule] {
    use FileInspectionSchedule::{Always, AtEnd, Never};
    match item {
        WorkerTestUnit::Case(index) if CASES[*index].runs_twice => &[Always, AtEnd],
        WorkerTestUnit::Sequence(sequence) if sequence.mix == RandomMix::Names => &[Always, AtEnd],
        WorkerTestUnit::Case(_) | WorkerTestUnit::Sequence(_) => &[Always],
        WorkerTestUnit::Control(_) | WorkerTestUnit::Replay(_) => &[Never],
    }
}

impl WorkItemResult {
    /// Adds the defects that `session` found. `ended` says how the session ended.
    fn add_session(&mut self, session: &mut CaseSession<'_>, ended: CaseResult) {
        self.stop = ended.err();
        for defect in std::mem::take(&mut session.defects) {
            let mismatch = &defect.mismatch;
            // A short read caused by a wrong size is not a second defect.
            let is_duplicate = mismatch.field == ResultField::Data
                && mismatch.position.is_none()
                && self.defects.iter().any(|known| known.mismatch.field == ResultField::Size);
            if is_duplicate || (!mismatch.is_fatal && self.defects.len() >= MAX_NONFATAL_DEFECTS) {
                continue;
            }
            let errno = defect.last_step().and_then(|step| step.errno);
            let symptom = defect.symptom();
            if is_out_of_space(errno, session.env.work_dir.as_ref()) {
                self.stop = Some(CaseStop::NoSpace);
            } else if mismatch.is_fatal || self.defects.iter().all(|old| old.symptom() != symptom) {
                self.defects.push(defect);
            }
        }
        self.calls += session.steps.len() as u64;
        self.features_used.append(&mut session.features_used);
        self.last_result = session.last_result.take();
    }
}

impl PosixWorker {
    pub(super) fn run_item(
        &mut self,
        env: &TestSandboxConfig,
        item: &WorkerTestUnit,
        keep: FileRetentionPolicy,
    ) -> WorkItemResult {
        let (mut result, modes) = (WorkItemResult::default(), observe_modes(item));
        for (index, mode) in modes.iter().enumerate() {
            let keep =
                FileRetentionPolicy { passed: keep.passed && index + 1 == modes.len(), ..keep };
            self.run_once(env, item, *mode, keep, &mut result);
            if result.health_error.is_some() || result.stop.is_some() {
                break;
            }
        }
        result.health_error = result.health_error.or_else(|| self.check_health(env));
        result
    }

    /// Runs `item` once in a new directory, and adds what it finds to `result`.
    pub(super) fn run_once(
        &mut self,
        env: &TestSandboxConfig,
        item: &WorkerTestUnit,
        mode: FileInspectionSchedule,
        keep: FileRetentionPolicy,
        result: &mut WorkItemResult,
    ) {
        let dir = self.new_name(env);
        let started = match self.enter_new_dir(&dir) {
            Ok(()) => CaseSession::new(env, &self.page, mode)
                .map_err(|errno| ("stat of a new directory", io::Error::from_raw_os_error(errno))),
            Err(error) => Err(("creating a directory", error)),
        };
        let mut session = match started {
            Ok(session) => session,
            Err((doing, error)) => {
                result.health_error = Some(health_error(&self.page, env, doing, &error));
                return;
            }
        };
        let ended = run_in_session(&mut session, item);
        // The model does not track the files that these calls create.
        let is_untracked =
            |step: &CaseStep| matches!(step.call, FsCall::Race(_) | FsCall::InstallProgram(_));
        let is_saved = keep.passed
            && ended.is_ok()
            && !session.steps.iter().any(is_untracked)
            && session.call_ok(FsCall::SetUser(TestUser::Invoker)).is_ok();
        let earlier_defects = result.defects.len();
        result.add_session(&mut session, ended);
        self.page.begin_call("closing the case's files");
        let saved = session.end();
        if is_saved {
            self.saved_sessions.insert(dir.clone().into(), saved);
        }
        let has_failed = result.defects.len() > earlier_defects;
        self.keep_or_remove(&dir, is_saved || (keep.failed && has_failed), result);
    }

    fn keep_or_remove(&self, dir: &Path, is_kept: bool, result: &mut WorkItemResult) {
        if is_kept {
            result.kept_dir = Some(dir.into());
        } else {
            // If this fails, removing the sandbox will fail too, and that is reported.
            let _ = self.remove(dir);
        }
    }

    pub(super) fn recheck(
        &mut self,
        env: &TestSandboxConfig,
        dir: OsString,
        keep: FileRetentionPolicy,
    ) -> WorkItemResult {
        let mut result = WorkItemResult::default();
        let Some(saved) = self.saved_sessions.remove(&dir) else { return result };
        self.page.begin_call("chdir after the remount");
        let entered = rustix::process::chdir(&dir);
        let mut session = CaseSession::resume(env, &self.page, saved);
        let earlier = session.steps.len() as u64;
        let ended = session.call_ok(FsCall::Remount).and_then(|_| match entered {
            Ok(()) => session.observe(),
            Err(errno) => {
                let got = errno_name(errno.raw_os_error());
                session.require(false, "directory", "the case's directory to still exist", got)
            }
        });
        result.add_session(&mut session, ended);
        drop(session);
        result.calls -= earlier;
        self.keep_or_remove(dir.as_ref(), keep.failed && !result.defects.is_empty(), &mut result);
        result.health_error = self.check_health(env);
        result
    }
}
