//! Runs a recovery under the recorder, with or without a fault.

use std::time::Duration;

use brownout_explore::{CheckInput, CheckMode, CheckResult, FaultedRecovery, Rejection};
use brownout_model::{Fault, RecordMode};
use brownout_record::{PtraceSession, Recording};

use super::CommandRunner;
use super::checking::ProgramIds;
use crate::Error;
use crate::pool::to_recorded_run;

impl CommandRunner<'_> {
    /// Records the recovery from `input`, up to the moment when its server is ready. The recovery
    /// is known to succeed without the recorder.
    pub(crate) fn recorded_recovery(
        &mut self,
        input: &CheckInput,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<Recording, Error> {
        let (recording, failure) = self.try_recording(input, mode.clone(), timeout)?;
        let (recording, failure) = match failure {
            Some(_) => self.try_recording(input, mode, timeout.saturating_mul(2))?,
            None => (recording, None),
        };
        let Some(failure) = failure else { return Ok(recording) };
        let remedy = "The recovery succeeded on this state before, and fails only under the recorder. If it needs longer, raise --timeout; \
                      if it uses a leak sanitizer, turn that off.";
        Err(failure.into_error(remedy).into())
    }

    fn try_recording(
        &mut self,
        input: &CheckInput,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<(Recording, Option<Rejection>), Error> {
        self.prepare_state(input)?;
        let mut programs = Vec::new();
        let ids = ProgramIds::for_recovery(&self.scenario.commands, &mut programs);
        let recorder =
            self.start_recorder(programs, &self.check_env(), self.snapshot_of(&input.tree)?, mode)?;
        let failure = self
            .recover(Some(&recorder.session), ids, timeout)?
            .and_then(|result| result.rejection);
        // The server's shutdown is recorded so that the trace can be verified, but it gets no
        // faults.
        recorder.disarm();
        self.shut_down(&recorder.session)?;
        Ok((recorder.finish()?, failure))
    }

    /// Runs the recovery on `input` with `fault` injected. If the recovery reports success, the
    /// state is checked at once. Otherwise the recovery runs again without a fault, and then the
    /// check.
    pub(crate) fn faulted_recovery(
        &mut self,
        input: &CheckInput,
        fault: &Fault,
        timeout: Duration,
    ) -> Result<FaultedRecovery, Error> {
        self.prepare_state(input)?;
        let mut programs = Vec::new();
        let [first, second] =
            [(); 2].map(|()| ProgramIds::for_recovery(&self.scenario.commands, &mut programs));
        let start = self.snapshot_of(&input.tree)?;
        let recorder = self.start_recorder(
            programs,
            &self.check_env(),
            start,
            RecordMode::Inject(fault.clone()),
        )?;
        let session = &recorder.session;
        let mut first_failure = self.recover(Some(session), first, timeout)?;
        recorder.disarm();
        if let Some(hung) = first_failure
            .take_if(|result| result.rejection.as_ref().is_some_and(Rejection::is_hang))
        {
            recorder.stop_recording();
            return Ok(FaultedRecovery {
                recording: to_recorded_run(recorder.finish()?),
                reported_error: first_failure.is_some(),
                result: hung,
            });
        }
        let early_result = if first_failure.is_some() {
            self.recover_again(session, second, timeout)?
        } else {
            None
        };
        if session.wait_idle(Duration::ZERO)?
            && (self.scenario.commands.server.is_none() || early_result.is_some())
        {
            let recording = recorder.finish()?;
            let result = early_result.map_or_else(
                || self.run_check(input, None, ProgramIds::default(), CheckMode::Full, timeout),
                Ok,
            )?;
            return Ok(FaultedRecovery {
                recording: to_recorded_run(recording),
                reported_error: first_failure.is_some(),
                result,
            });
        }
        // The check command must talk to the processes that are still running, but is not recorded.
        recorder.stop_recording();
        let mut result = early_result.map_or_else(
            || self.run_check(input, Some(session), first, CheckMode::Full, timeout),
            Ok,
        )?;
        // A server can report that it is ready, and only afterwards abort because of the fault.
        if first_failure.is_none()
            && result.rejection.as_ref().is_some_and(|failure| failure.step == "server")
        {
            first_failure = Some(result);
            let early_result = self.recover_again(session, second, timeout)?;
            result = early_result.map_or_else(
                || self.run_check(input, Some(session), second, CheckMode::Full, timeout),
                Ok,
            )?;
        }
        self.shut_down(session)?;
        Ok(FaultedRecovery {
            recording: to_recorded_run(recorder.finish()?),
            reported_error: first_failure.is_some(),
            result,
        })
    }

    fn recover_again(
        &mut self,
        session: &PtraceSession,
        ids: ProgramIds,
        timeout: Duration,
    ) -> Result<Option<CheckResult>, Error> {
        session.kill_tracees()?;
        self.clear_outcome()?;
        self.recover(Some(session), ids, timeout)
    }
}
