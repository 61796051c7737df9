//! Checks one crash state: writes it to disk, runs the recovery, and runs the check command.

use std::time::Duration;

use brownout_base::printable;
use brownout_dirtree::{DirOwner, snapshot};
use brownout_explore::{
    CheckInput, CheckMode, CheckResult, FailureKind, FileDigests, GlobList, ObservedReads,
    RecoveryOutcome, Rejection, file_digests,
};
use brownout_record::{InputSession, PtraceSession, TracedProgram, UnrecordedSession};

use super::CommandRunner;
use super::server::server_failure;
use crate::Error;
use crate::command::{CheckCommands, UserCommand};

/// Write monitoring is switched on once scanning the tree for changes takes longer than this, and
/// longer than the commands themselves.
const SLOW_SCAN: Duration = Duration::from_millis(4);

/// How long a server may take to exit after it has dropped the check's connection.
const SERVER_EXIT_TIMEOUT: Duration = Duration::from_millis(20);

/// The index of each command among a ptrace session's programs. `None` means that the command is
/// not run in the session.
#[derive(Clone, Copy, Default)]
pub(super) struct ProgramIds {
    recover: Option<usize>,
    server: Option<usize>,
    run_check: Option<usize>,
}

fn add_program(programs: &mut Vec<TracedProgram>, command: Option<&UserCommand>) -> Option<usize> {
    programs.push(TracedProgram::new(&command?.0));
    Some(programs.len() - 1)
}

impl ProgramIds {
    /// Adds the recovery and the server to `programs`.
    pub(super) fn for_recovery(
        commands: &CheckCommands,
        programs: &mut Vec<TracedProgram>,
    ) -> Self {
        let server = commands.server.as_ref().map(|server| &server.serve);
        Self {
            recover: add_program(programs, commands.recover.as_ref()),
            server: add_program(programs, server),
            run_check: None,
        }
    }
}

impl CommandRunner<'_> {
    pub(crate) fn check_state(
        &mut self,
        input: &CheckInput,
        mode: CheckMode,
        timeout: Duration,
    ) -> Result<CheckResult, Error> {
        let commands = &self.scenario.commands;
        if commands.check.is_none() && (!commands.has_recovery() || mode == CheckMode::SkipRecovery)
        {
            let invariants = &input.invariants;
            let files = || file_digests(&input.tree, |path| invariants.is_guarded(path));
            let files = if invariants.has_roles() { files() } else { FileDigests::new() };
            return Ok(match invariants.check_roles(&files, &files, &input.acks) {
                Some(rejection) => rejection.into(),
                None => invariants.apply_rule(&input.tree, input.epoch),
            });
        }
        let last_step = self.slowest_step;
        self.prepare_state(input)?;
        let slow = self.mirror.search_time > SLOW_SCAN.max(last_step);
        self.monitors_writes = self.monitors_writes.map(|is_monitored| is_monitored || slow);
        let is_monitored = self.monitors_writes == Some(true) && mode == CheckMode::Full;
        if mode == CheckMode::SkipRecovery || (commands.server.is_none() && !is_monitored) {
            return self.recover_and_check(input, None, ProgramIds::default(), mode, timeout);
        }
        let (mut programs, env) = (Vec::new(), self.check_env());
        let mut ids = ProgramIds::for_recovery(commands, &mut programs);
        ids.run_check =
            add_program(&mut programs, commands.check.as_ref().filter(|_| is_monitored));
        let supervisor =
            UnrecordedSession::start(self.session_config(&env), programs, is_monitored)?;
        let result =
            self.recover_and_check(input, Some(&supervisor.session), ids, mode, timeout)?;
        if let Some(written) = supervisor.finish()? {
            self.mirror.set_written_ranges(written);
        }
        Ok(result)
    }

    /// Runs the recovery and check commands on `input` under a tracer, to see which files they
    /// read.
    pub(crate) fn trace_reads(
        &mut self,
        input: &CheckInput,
        timeout: Duration,
    ) -> Result<ObservedReads, Error> {
        self.prepare_state(input)?;
        let (commands, env, mut programs) = (&self.scenario.commands, self.check_env(), Vec::new());
        let mut ids = ProgramIds::for_recovery(commands, &mut programs);
        ids.run_check = add_program(&mut programs, commands.check.as_ref());
        let acks = self
            .dir
            .join("acks")
            .canonicalize()
            .map_err(|cause| self.workspace.scratch_error(cause))?;
        let watched = self.scenario.outside_files.iter().cloned().chain([acks.clone()]);
        let watch = InputSession::start(self.session_config(&env), programs, watched)?;
        let result = self.recover_and_check(
            input,
            Some(&watch.session),
            ids,
            CheckMode::IgnoreRecoveryFailure,
            timeout,
        )?;
        let mut read = watch.finish()?;
        Ok(ObservedReads {
            reads_acks: read.remove(&acks),
            accepted: !result.is_rejected_or_refused(),
            outside_files: read
                .iter()
                .map(|path| printable(path.as_os_str().as_encoded_bytes()))
                .collect(),
        })
    }

    pub(crate) fn file_digests(&self, input: &CheckInput) -> Result<FileDigests, Error> {
        Ok(brownout_dirtree::file_digests(self.mirror.root(), |path| {
            input.invariants.is_guarded(path)
        })?)
    }

    fn recover_and_check(
        &mut self,
        input: &CheckInput,
        session: Option<&PtraceSession>,
        ids: ProgramIds,
        mode: CheckMode,
        timeout: Duration,
    ) -> Result<CheckResult, Error> {
        let early_result = if mode == CheckMode::SkipRecovery {
            None
        } else {
            self.recover(session, ids, timeout)?
        };
        match early_result.filter(|_| mode == CheckMode::Full) {
            Some(result) => self.kill_leftovers(session).map(|()| result),
            None => self.run_check(input, session, ids, mode, timeout),
        }
    }

    /// Kills any processes that the recovery left running, when no check command will follow.
    fn kill_leftovers(&mut self, session: Option<&PtraceSession>) -> Result<(), Error> {
        match session {
            Some(session) => self.shut_down(session),
            None => Ok(self.reaper.kill_daemons()?),
        }
    }

    /// Runs the recovery command and starts the server. Returns the state's result if either one
    /// fails or refuses the state, and `None` if the check should go ahead.
    pub(super) fn recover(
        &mut self,
        session: Option<&PtraceSession>,
        ids: ProgramIds,
        timeout: Duration,
    ) -> Result<Option<CheckResult>, Error> {
        let commands = &self.scenario.commands;
        let mut failure = None;
        if let Some(recover) = &commands.recover {
            failure = self.run_step("recovery", recover, session.zip(ids.recover), timeout)?;
        }
        let refused = commands.recover.is_some()
            && self.read_outcome()?.is_some_and(|outcome| outcome.is_refusal());
        if let Some((server, program)) = commands
            .server
            .as_ref()
            .zip(session.zip(ids.server))
            .filter(|_| failure.is_none() && !refused)
        {
            failure = self.start_server(program, &server.ready, &self.check_env(), timeout)?;
        }
        // A refusal counts only if the program exited normally, with any status, and named its
        // error.
        let orderly = failure.as_ref().is_none_or(|failure| {
            matches!(failure.failure_kind(), Some(FailureKind::Rejected | FailureKind::OtherExit))
        });
        let outcome = if refused || failure.is_some() { self.read_outcome()? } else { None };
        Ok(match outcome.filter(|outcome| outcome.is_refusal() && orderly) {
            Some(refusal) => Some(self.outcome_result(Some(refusal))?),
            None => failure.map(Into::into),
        })
    }

    /// Builds the result for a recovery outcome. A refusal is rejected unless the user allowed its
    /// type.
    fn outcome_result(&self, outcome: Option<RecoveryOutcome>) -> Result<CheckResult, Error> {
        let is_allowed = match &outcome {
            Some(RecoveryOutcome::Refused(kind)) => {
                GlobList::new(&self.scenario.commands.allowed_refusals)?
                    .matches_text(kind.as_bytes())
            }
            _ => true,
        };
        Ok(CheckResult::from_outcome(outcome, (!is_allowed).then_some("--allow-refusals")))
    }

    /// Checks a state that has been recovered, and then stops the server.
    pub(super) fn run_check(
        &mut self,
        input: &CheckInput,
        session: Option<&PtraceSession>,
        ids: ProgramIds,
        mode: CheckMode,
        timeout: Duration,
    ) -> Result<CheckResult, Error> {
        let (commands, invariants) = (&self.scenario.commands, &input.invariants);
        let has_roles =
            invariants.has_roles() && (mode == CheckMode::Full || commands.check.is_none());
        let crashed = if has_roles {
            file_digests(&input.tree, |path| invariants.is_guarded(path))
        } else {
            FileDigests::new()
        };
        let check_roles =
            |recovered: &FileDigests| invariants.check_roles(&crashed, recovered, &input.acks);
        // The check command may modify files, so verify their roles first, unless a server is
        // running.
        let at_rest = commands.recover.is_some() && commands.server.is_none();
        let before =
            if has_roles && at_rest { check_roles(&self.file_digests(input)?) } else { None };
        let mut failure = commands
            .check
            .as_ref()
            .map(|check| self.run_step("check", check, session.zip(ids.run_check), timeout))
            .transpose()?
            .flatten();
        // If the check failed because the server died, blame the server.
        if let Some((session, server)) =
            session.zip(ids.server).filter(|_| failure.is_some() && mode == CheckMode::Full)
        {
            let died = server_failure(session, server, SERVER_EXIT_TIMEOUT)?;
            failure = died
                .map(|exit| self.reject("server", exit, session.output(server)))
                .transpose()?
                .or(failure);
            // A daemonized server has no exit status, so look for a session with no processes left.
            if died.is_none() && session.wait_idle(Duration::ZERO)? {
                failure = failure.map(|failure| {
                    Rejection::new(
                        "server",
                        format!(
                            "[the server had stopped, and the check failed] {}",
                            failure.reason
                        ),
                    )
                });
            }
        }
        session.map(|session| self.shut_down(session)).transpose()?;
        if let Some(failure) = failure {
            return Ok(failure.into());
        }
        let outcome = self.read_outcome()?;
        let mut result = self.outcome_result(outcome)?;
        if has_roles && !result.is_rejected_or_refused() {
            result.rejection = match (at_rest, commands.server.is_some()) {
                (true, _) => before,
                (_, true) => check_roles(&self.file_digests(input)?),
                // With no recovery command, the check may have repaired the data by opening it.
                _ if check_roles(&crashed).is_some() => check_roles(&self.file_digests(input)?),
                _ => None,
            };
        }
        if commands.check.is_none() && !result.is_rejected_or_refused() {
            let recovered =
                snapshot(self.mirror.root(), DirOwner::Brownout, &mut self.workspace.spool())?;
            let by_rule = invariants.apply_rule(&recovered.tree, input.epoch);
            result = CheckResult { outcome: result.outcome, ..by_rule };
        }
        Ok(result)
    }
}
