//! Runs one case, random sequence or replay in a new directory, and collects its defects.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use super::directories::is_out_of_space;
use super::{CASES, PosixWorker};
use crate::call::FsCall;
use crate::cases::control;
use crate::defect::CaseDefect;
use crate::identity::TestUser;
use crate::model::PosixModel;
use crate::protocol::{HealthError, ItemResult, KeepFiles, TestEnv, TestItem};
use crate::random::RandomMix;
use crate::session::{
    CaseConfig, CaseResult, CaseSession, CaseStep, CaseStop, MismatchRecord, ObserveMode,
};

/// The maximum number of non-fatal defects to report for one item.
const MAX_NONFATAL_DEFECTS: usize = 6;

/// The model and steps of a finished session, saved so that its files can be verified after a
/// remount.
pub(super) struct SavedSession {
    model: PosixModel,
    steps: Vec<CaseStep>,
}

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

fn run_in_session(session: &mut CaseSession<'_>, item: &TestItem) -> CaseResult {
    match item {
        TestItem::Case(index) => (CASES[*index].body)(session),
        TestItem::Sequence(sequence) => sequence.run(session),
        TestItem::Control(index) => control::run(session, *index),
        TestItem::Replay(steps) => replay(session, steps),
    }?;
    if session.observe_mode == ObserveMode::AtEnd { session.observe() } else { Ok(()) }
}

/// The observation mode for each run of `item`. Observing after every call finds a defect at once,
/// whereas observing only at the end finds defects that an observation would hide.
fn observe_modes(item: &TestItem) -> &'static [ObserveMode] {
    match item {
        TestItem::Case(index) if CASES[*index].runs_twice => {
            &[ObserveMode::Always, ObserveMode::AtEnd]
        }
        TestItem::Sequence(sequence) if sequence.mix == RandomMix::Names => {
            &[ObserveMode::Always, ObserveMode::AtEnd]
        }
        TestItem::Case(_) | TestItem::Sequence(_) => &[ObserveMode::Always],
        TestItem::Control(_) | TestItem::Replay(_) => &[ObserveMode::Never],
    }
}

impl ItemResult {
    /// Adds the mismatches that `session` found. `ended` says how the session ended.
    fn add_session(&mut self, session: &mut CaseSession<'_>, ended: CaseResult, env: &TestEnv) {
        let mut symptoms: HashSet<String> =
            self.defects.iter().map(|defect| defect.symptom(&env.invoker)).collect();
        self.stop = ended.err();
        for MismatchRecord { mismatch, steps, is_in_setup, is_from_model, started } in
            std::mem::take(&mut session.mismatches)
        {
            // A short read caused by a wrong size is not a second defect.
            let is_short_read = mismatch.field == "data" && mismatch.position.is_none();
            let is_duplicate =
                is_short_read && self.defects.iter().any(|defect| defect.mismatch.field == "size");
            if is_duplicate || (!mismatch.is_fatal && self.defects.len() >= MAX_NONFATAL_DEFECTS) {
                continue;
            }
            let defect = CaseDefect {
                mismatch,
                steps: session.steps[..steps].to_vec(),
                is_in_setup,
                is_from_model,
                started,
            };
            if is_out_of_space(
                defect.last_step().and_then(|step| step.errno),
                env.work_dir.as_ref(),
            ) {
                self.stop = Some(CaseStop::NoSpace);
            } else if symptoms.insert(defect.symptom(&env.invoker)) || defect.mismatch.is_fatal {
                self.defects.push(defect);
            }
        }
        self.calls += session.steps.len() as u64;
        self.features_used.append(&mut session.features_used);
        self.last_result = session.last_result.take();
    }
}

impl PosixWorker {
    fn case_config<'a>(&'a self, env: &'a TestEnv) -> CaseConfig<'a> {
        CaseConfig {
            params: env.params,
            features: &env.features,
            invoker: &self.invoker,
            heartbeat: &self.heartbeat,
        }
    }

    pub(super) fn run_item(
        &mut self,
        env: &TestEnv,
        item: &TestItem,
        keep: KeepFiles,
    ) -> ItemResult {
        let (mut result, modes) = (ItemResult::default(), observe_modes(item));
        for (index, mode) in modes.iter().enumerate() {
            let keep = KeepFiles { passed: keep.passed && index + 1 == modes.len(), ..keep };
            result.health_error = self.run_once(env, item, *mode, keep, &mut result).err();
            if result.health_error.is_some() || result.stop.is_some() {
                break;
            }
        }
        result.health_error = result.health_error.or_else(|| self.check_health(env));
        result
    }

    pub(super) fn run_once(
        &mut self,
        env: &TestEnv,
        item: &TestItem,
        mode: ObserveMode,
        keep: KeepFiles,
        result: &mut ItemResult,
    ) -> Result<(), HealthError> {
        let (dir, before) = (self.enter_new_dir(env)?, result.defects.len());
        let stat_failed = |errno: i32| {
            self.health_error(env, "stat of a new directory", &io::Error::from_raw_os_error(errno))
        };
        let mut session = CaseSession::new(self.case_config(env), mode).map_err(stat_failed)?;
        let ended = run_in_session(&mut session, item);
        // The model does not track the files that these calls create.
        let is_modelled = !session
            .steps
            .iter()
            .any(|step| matches!(step.call, FsCall::Race(_) | FsCall::InstallProgram(_)));
        let is_kept = keep.passed
            && ended.is_ok()
            && is_modelled
            && session.call_ok(FsCall::SetUser(TestUser::Invoker)).is_ok();
        result.add_session(&mut session, ended, env);
        self.heartbeat.begin_call("closing the case's files");
        let (model, steps) = session.end();
        if is_kept {
            self.saved_sessions.insert(dir.clone().into(), SavedSession { model, steps });
        }
        self.keep_or_remove(
            &dir,
            is_kept || (keep.failed && result.defects.len() > before),
            result,
        );
        Ok(())
    }

    fn keep_or_remove(&self, dir: &Path, is_kept: bool, result: &mut ItemResult) {
        if is_kept {
            result.kept_dir = Some(dir.into());
        } else {
            // If this fails, removing the sandbox will fail too, and that is reported.
            let _ = self.remove(dir);
        }
    }

    pub(super) fn recheck(&mut self, env: &TestEnv, dir: OsString, keep: KeepFiles) -> ItemResult {
        let mut result = ItemResult::default();
        let Some(SavedSession { model, steps }) = self.saved_sessions.remove(&dir) else {
            return result;
        };
        let earlier = steps.len() as u64;
        self.heartbeat.begin_call("chdir after the remount");
        let entered = std::env::set_current_dir(&dir)
            .map_err(|error| error.raw_os_error().unwrap_or(libc::EIO));
        let mut session = CaseSession::resume(self.case_config(env), model, steps);
        let ended = session.call_ok(FsCall::Remount).and_then(|_| match entered {
            Ok(()) => session.observe(),
            Err(errno) => session.require(
                false,
                "directory",
                "the case's directory to still exist",
                crate::call_result::errno_name(errno),
            ),
        });
        result.add_session(&mut session, ended, env);
        drop(session);
        result.calls -= earlier;
        self.keep_or_remove(dir.as_ref(), keep.failed && !result.defects.is_empty(), &mut result);
        result.health_error = self.check_health(env);
        result
    }
}
