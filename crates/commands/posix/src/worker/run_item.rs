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

/// Serves one request to run, recheck or shrink an item, and collects its result.
pub(super) struct ItemRunner<'a> {
    worker: &'a mut PosixWorker,
    env: TestSandboxConfig,
    keep: FileRetentionPolicy,
    pub(super) result: WorkItemResult,
}

impl<'a> ItemRunner<'a> {
    pub(super) fn new(
        worker: &'a mut PosixWorker,
        env: TestSandboxConfig,
        keep: FileRetentionPolicy,
    ) -> Self {
        Self { worker, env, keep, result: WorkItemResult::default() }
    }

    /// Tests that the filesystem still works, and returns the result.
    pub(super) fn finish(self) -> WorkItemResult {
        let health_error = self.result.health_error.or_else(|| self.worker.check_health(&self.env));
        WorkItemResult { health_error, ..self.result }
    }

    pub(super) fn run(mut self, item: &WorkerTestUnit) -> WorkItemResult {
        for mode in observe_modes(item) {
            self.run_once(item, *mode);
            if self.result.health_error.is_some() || self.result.stop.is_some() {
                break;
            }
        }
        self.finish()
    }

    /// Runs `item` once in a new directory, and adds what it finds to the result.
    pub(super) fn run_once(&mut self, item: &WorkerTestUnit, mode: FileInspectionSchedule) {
        let Self { worker, env, keep, result } = self;
        let dir = worker.new_name(env);
        let mut fail = |doing: &str, error: io::Error| {
            result.health_error = Some(health_error(&worker.page, env, doing, &error));
        };
        if let Err(error) = worker.enter_new_dir(&dir) {
            return fail("creating a directory", error);
        }
        let mut session = match CaseSession::new(env, &worker.page, mode) {
            Ok(session) => session,
            Err(errno) => {
                return fail("stat of a new directory", io::Error::from_raw_os_error(errno));
            }
        };
        let ended = run_in_session(&mut session, item);
        // The model does not track the files that these calls create.
        let is_untracked =
            |step: &CaseStep| matches!(step.call, FsCall::Race(_) | FsCall::InstallProgram(_));
        let is_last_run = observe_modes(item).last() == Some(&mode);
        let is_saved = keep.passed
            && is_last_run
            && ended.is_ok()
            && !session.steps.iter().any(is_untracked)
            && session.call_ok(FsCall::SetUser(TestUser::Invoker)).is_ok();
        let earlier_defects = result.defects.len();
        result.add_session(&mut session, ended);
        worker.page.begin_call("closing the case's files");
        let saved = session.end();
        if is_saved {
            worker.saved_sessions.insert(dir.clone().into(), saved);
        }
        let is_kept = is_saved || (keep.failed && result.defects.len() > earlier_defects);
        self.keep_or_remove(&dir, is_kept);
    }

    fn keep_or_remove(&mut self, dir: &Path, is_kept: bool) {
        if is_kept {
            self.result.kept_dir = Some(dir.into());
        } else {
            // If this fails, removing the sandbox will fail too, and that is reported.
            let _ = self.worker.remove(dir);
        }
    }

    pub(super) fn recheck(mut self, dir: OsString) -> WorkItemResult {
        let Some(saved) = self.worker.saved_sessions.remove(&dir) else { return self.result };
        self.worker.page.begin_call("chdir after the remount");
        let entered = rustix::process::chdir(&dir);
        let mut session = CaseSession::resume(&self.env, &self.worker.page, saved);
        let earlier = session.steps.len() as u64;
        let ended = session.call_ok(FsCall::Remount).and_then(|_| match entered {
            Ok(()) => session.observe(),
            Err(errno) => {
                let got = errno_name(errno.raw_os_error());
                session.require(false, "directory", "the case's directory to still exist", got)
            }
        });
        self.result.add_session(&mut session, ended);
        drop(session);
        self.result.calls -= earlier;
        self.keep_or_remove(dir.as_ref(), self.keep.failed && !self.result.defects.is_empty());
        self.finish()
    }
}
