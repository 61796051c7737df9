//! Runs a recovery under the recorder, with or without a fault.

use std::time::Duration;

use brownout_explore::{CheckResult, CrashTestStep, FaultedRecovery, Rejection};
use brownout_model::{Change, Fault, RecordedRun, RecorderFaultMode};
use brownout_record::{PtraceSession, RecordSession};

use super::CommandRunner;
use super::checking::{CheckAttempt, TracedCommands};
use crate::Result;

impl CommandRunner<'_> {
    /// Writes the attempt's state to disk, and starts a recorder that can run the recovery and the
    /// server `N` times.
    fn prepare_recoveries<const N: usize>(
        &mut self,
        attempt: CheckAttempt<'_>,
        mode: RecorderFaultMode,
    ) -> Result<(RecordSession, [TracedCommands; N])> {
        self.prepare_state(attempt.input)?;
        let mut programs = Vec::new();
        let ids =
            [(); N].map(|()| TracedCommands::add(&self.scenario.commands, false, &mut programs));
        let start = self.snapshot_of(&attempt.input.tree)?;
        Ok((self.start_recorder(programs, &self.check_env(), start, mode, attempt.timeout)?, ids))
    }

    /// Records a recovery, up to the moment when its server is ready. Returns the rejection instead
    /// if the recovery fails.
    pub(super) fn try_recording(
        &mut self,
        attempt: CheckAttempt<'_>,
        mode: RecorderFaultMode,
    ) -> Result<Result<RecordedRun, Rejection>> {
        let (recorder, [ids]) = self.prepare_recoveries(attempt, mode)?;
        let result = self.recover(attempt.in_session(&recorder.session, ids))?;
        // The server's shutdown gets no faults, but is recorded so that the trace can be verified.
        recorder.disarm();
        self.shut_down(&recorder.session)?;
        let (recording, _) = recorder.finish()?;
        // A recovery that sees a page change between two reads may report that, as it may a fault.
        let has_eviction =
            recording.trace.ops.iter().any(|op| matches!(op.change, Change::Evict { .. }));
        Ok(match result.and_then(|result| result.rejection) {
            Some(failure) if failure.is_hang() || !has_eviction => Err(failure),
            _ => Ok(recording),
        })
    }

    /// Records what the check command reads, for a scenario with no recovery. Returns the rejection
    /// instead if the check fails.
    pub(super) fn list_check_reads(
        &mut self,
        attempt: CheckAttempt<'_>,
    ) -> Result<Result<RecordedRun, Rejection>> {
        self.prepare_state(attempt.input)?;
        let (mut programs, mode) = (Vec::new(), RecorderFaultMode::ListReads);
        let ids = TracedCommands::add(&self.scenario.commands, true, &mut programs);
        let start = self.snapshot_of(&attempt.input.tree)?;
        let recorder =
            self.start_recorder(programs, &self.check_env(), start, mode, attempt.timeout)?;
        let result = self.check_recovered(attempt.in_session(&recorder.session, ids))?;
        // Only the reads are needed, so the trace is not verified.
        recorder.stop_recording();
        let (recording, _) = recorder.finish()?;
        Ok(match result.rejection {
            // The state passes, so a failure of the read command is its starting version.
            Some(failure) if failure.step != CrashTestStep::Read => Err(failure),
            _ => Ok(recording),
        })
    }

    /// Runs a recovery with `fault` injected. If the recovery reports success, the state is checked
    /// at once. Otherwise the recovery runs again without a fault, and then the check.
    pub(super) fn faulted_recovery(
        &mut self,
        attempt: CheckAttempt<'_>,
        fault: &Fault,
    ) -> Result<FaultedRecovery> {
        let mode = RecorderFaultMode::Inject(fault.clone());
        let (recorder, ids) = self.prepare_recoveries(attempt, mode)?;
        let (session, has_server) = (&recorder.session, self.scenario.commands.server.is_some());
        let [first, second] = ids.map(|ids| attempt.in_session(session, ids));
        let mut early_result = self.recover(first)?;
        recorder.disarm();
        let hangs =
            |result: &mut CheckResult| result.rejection.as_ref().is_some_and(Rejection::is_hang);
        if let Some(result) = early_result.take_if(hangs) {
            recorder.stop_recording();
            let (recording, _) = recorder.finish()?;
            return Ok(FaultedRecovery { recording, reported_error: false, result });
        }
        let mut reported_error = early_result.is_some();
        if reported_error {
            early_result = self.recover_again(session, second)?;
        }
        if session.wait_idle(Duration::ZERO)? && (!has_server || early_result.is_some()) {
            let (recording, _) = recorder.finish()?;
            let result = self.check_unless(early_result, attempt)?;
            return Ok(FaultedRecovery { recording, reported_error, result });
        }
        // The check command must talk to the processes that are still running, but is not recorded.
        recorder.stop_recording();
        let mut result = self.check_unless(early_result, first)?;
        // A server can report that it is ready, and only afterwards abort because of the fault.
        let failed_step = result.rejection.as_ref().map(|failure| failure.step);
        if !reported_error && failed_step == Some(CrashTestStep::Server) {
            reported_error = true;
            let early_result = self.recover_again(session, second)?;
            result = self.check_unless(early_result, second)?;
        }
        self.shut_down(session)?;
        Ok(FaultedRecovery { recording: recorder.finish()?.0, reported_error, result })
    }

    /// Kills what is left of a failed recovery in `session`, and runs the recovery again.
    fn recover_again(
        &mut self,
        session: &PtraceSession,
        attempt: CheckAttempt<'_>,
    ) -> Result<Option<CheckResult>> {
        session.kill_tracees()?;
        // A killed FUSE daemon leaves a dead mount, on which it could not mount again.
        self.reaper.remove_mounts()?;
        self.clear_outcome()?;
        self.read_output = None;
        self.recover(attempt)
    }

    /// Checks the recovered state, unless the recovery has already given its `result`.
    fn check_unless(
        &mut self,
        result: Option<CheckResult>,
        attempt: CheckAttempt<'_>,
    ) -> Result<CheckResult> {
        match result {
            Some(result) => Ok(result),
            None => self.check_recovered(attempt),
        }
    }
}
