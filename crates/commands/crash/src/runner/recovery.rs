//! Runs a recovery under the recorder, with or without a fault.

use std::time::Duration;

use brownout_explore::{
    CheckInput, CheckResult, CheckStepsMode, CrashTestStep, FaultedRecovery, Rejection,
};
use brownout_model::{Fault, RecorderFaultMode};
use brownout_record::{PtraceSession, Recording};

use super::CommandRunner;
use super::checking::{TracedCommandRouting, TracedCommands};
use super::explorer::to_recorded_run;
use crate::Error;

impl CommandRunner<'_> {
    /// Records the recovery from `input`, up to the moment when its server is ready. Returns the
    /// rejection instead if the recovery fails.
    pub(super) fn try_recording(
        &mut self,
        input: &CheckInput,
        mode: RecorderFaultMode,
        timeout: Duration,
    ) -> Result<Result<Recording, Rejection>, Error> {
        self.prepare_state(input)?;
        let mut programs = Vec::new();
        let ids = TracedCommands::add(&self.scenario.commands, false, &mut programs);
        let start = self.snapshot_of(&input.tree)?;
        let recorder = self.start_recorder(programs, &self.check_env(), start, mode)?;
        let result = self.recover(ids.in_session(&recorder.session), timeout)?;
        // The server's shutdown gets no faults, but is recorded so that the trace can be verified.
        recorder.disarm();
        self.shut_down(&recorder.session)?;
        let recording = recorder.finish()?;
        Ok(match result.and_then(|result| result.rejection) {
            Some(failure) => Err(failure),
            None => Ok(recording),
        })
    }

    /// Runs the recovery on `input` with `fault` injected. If the recovery reports success, the
    /// state is checked at once. Otherwise the recovery runs again without a fault, and then the
    /// check.
    pub(super) fn faulted_recovery(
        &mut self,
        input: &CheckInput,
        fault: &Fault,
        timeout: Duration,
    ) -> Result<FaultedRecovery, Error> {
        self.prepare_state(input)?;
        let commands = &self.scenario.commands;
        let mut programs = Vec::new();
        let ids = [(); 2].map(|()| TracedCommands::add(commands, false, &mut programs));
        let (start, mode) =
            (self.snapshot_of(&input.tree)?, RecorderFaultMode::Inject(fault.clone()));
        let recorder = self.start_recorder(programs, &self.check_env(), start, mode)?;
        let session = &recorder.session;
        let [first, second] = ids.map(|ids| ids.in_session(session));
        let mut early_result = self.recover(first, timeout)?;
        recorder.disarm();
        let hangs =
            |result: &mut CheckResult| result.rejection.as_ref().is_some_and(Rejection::is_hang);
        if let Some(result) = early_result.take_if(hangs) {
            recorder.stop_recording();
            let recording = to_recorded_run(recorder.finish()?);
            return Ok(FaultedRecovery { recording, reported_error: false, result });
        }
        let mut reported_error = early_result.is_some();
        if reported_error {
            early_result = self.recover_again(session, second, timeout)?;
        }
        if session.wait_idle(Duration::ZERO)?
            && (commands.server.is_none() || early_result.is_some())
        {
            let recording = to_recorded_run(recorder.finish()?);
            let result =
                self.check_unless(early_result, input, TracedCommandRouting::default(), timeout)?;
            return Ok(FaultedRecovery { recording, reported_error, result });
        }
        // The check command must talk to the processes that are still running, but is not recorded.
        recorder.stop_recording();
        let mut result = self.check_unless(early_result, input, first, timeout)?;
        // A server can report that it is ready, and only afterwards abort because of the fault.
        if !reported_error
            && result
                .rejection
                .as_ref()
                .is_some_and(|failure| failure.step == CrashTestStep::Server)
        {
            reported_error = true;
            let early_result = self.recover_again(session, second, timeout)?;
            result = self.check_unless(early_result, input, second, timeout)?;
        }
        self.shut_down(session)?;
        Ok(FaultedRecovery {
            recording: to_recorded_run(recorder.finish()?),
            reported_error,
            result,
        })
    }

    /// Kills what is left of a failed recovery in `session`, and runs the recovery again.
    fn recover_again(
        &mut self,
        session: &PtraceSession,
        launcher: TracedCommandRouting<'_>,
        timeout: Duration,
    ) -> Result<Option<CheckResult>, Error> {
        session.kill_tracees()?;
        self.clear_outcome()?;
        self.recover(launcher, timeout)
    }

    /// Checks the recovered state, unless the recovery has already given its `early_result`.
    fn check_unless(
        &mut self,
        early_result: Option<CheckResult>,
        input: &CheckInput,
        launcher: TracedCommandRouting<'_>,
        timeout: Duration,
    ) -> Result<CheckResult, Error> {
        match early_result {
            Some(result) => Ok(result),
            None => self.check_recovered(input, launcher, CheckStepsMode::Full, timeout),
        }
    }
}
