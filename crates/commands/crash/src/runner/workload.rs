//! Runs the workload under the recorder, with its server if it has one.

use std::process::Stdio;
use std::time::{Duration, Instant};

use brownout_dirtree::DirSnapshot;
use brownout_explore::{Rejection, WorkloadRun};
use brownout_model::{FileTree, RecordMode};
use brownout_record::{PtraceSession, Recording, TracedProgram};
use brownout_sys::ProcessExit;

use super::CommandRunner;
use super::server::{self, server_failure};
use crate::{Error, stdin};

/// How long background processes may outlive the workload, and how long a client may outlive its
/// server.
pub(crate) const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const WORKLOAD: usize = 0;
const SERVER: usize = 1;

impl CommandRunner<'_> {
    /// Records the workload again, starting from the tree `start`.
    pub(crate) fn record_workload_from(
        &mut self,
        start: &FileTree,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<WorkloadRun<Recording>, Error> {
        self.materialize(start)?;
        self.record_workload(
            self.snapshot_of(start)?,
            stdin::from_bytes(&self.scenario.stdin, &self.dir)?,
            mode,
            timeout,
        )
    }

    /// Records the workload in the runner's tree, whose snapshot is `start`. The trace is verified
    /// against the final tree, unless a command hung.
    pub(crate) fn record_workload(
        &mut self,
        start: DirSnapshot,
        stdin: Stdio,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<WorkloadRun<Recording>, Error> {
        let (scenario, env) = (self.scenario, self.scenario.environment());
        let mut programs =
            vec![TracedProgram { argv: scenario.workload.0.clone(), stdin, acknowledges: true }];
        programs.extend(
            scenario.commands.server.as_ref().map(|server| TracedProgram::new(&server.serve.0)),
        );
        let (recorder, started) =
            (self.start_recorder(programs, &env, start, mode)?, Instant::now());
        let session = &recorder.session;
        let server_start = scenario
            .commands
            .server
            .as_ref()
            .map(|server| self.start_server((session, SERVER), &server.ready, &env, timeout));
        let failure = match server_start.transpose()?.flatten() {
            None => self.wait_for_workload(session, timeout)?,
            failure => failure,
        };
        let left_processes = match &failure {
            Some(failure) if failure.is_hang() => {
                recorder.stop_recording();
                false
            }
            // The server's shutdown is recorded and crashed too, because it may save data then.
            _ if scenario.commands.server.is_some() => {
                !session.terminate_tracees(server::SHUTDOWN_TIMEOUT)?
            }
            _ => !session.wait_idle(LINGER_TIMEOUT)?,
        };
        let elapsed = started.elapsed();
        Ok(WorkloadRun { recording: recorder.finish()?, failure, left_processes, elapsed })
    }

    /// Launches the workload, and waits until it exits or times out, or its server dies.
    fn wait_for_workload(
        &self,
        session: &PtraceSession,
        timeout: Duration,
    ) -> Result<Option<Rejection>, Error> {
        let (started, mut server_died_at) = (Instant::now(), None);
        session.launch(WORKLOAD);
        loop {
            let exit = session.wait(WORKLOAD, POLL_INTERVAL.min(timeout))?;
            let exit =
                exit.or((started.elapsed() > timeout).then_some(ProcessExit::TimedOut(timeout)));
            let server = self
                .scenario
                .commands
                .server
                .as_ref()
                .map(|_| server_failure(session, SERVER, Duration::ZERO))
                .transpose()?
                .flatten();
            match (exit, server) {
                // A client that is waiting for a dead server has not hung: report the server's
                // failure.
                (_, Some(server_exit))
                    if exit.is_some()
                        || server_died_at.get_or_insert_with(Instant::now).elapsed()
                            > LINGER_TIMEOUT =>
                {
                    return self.reject("server", server_exit, session.output(SERVER)).map(Some);
                }
                (Some(exit), _) if exit.is_success() => return Ok(None),
                (Some(exit), _) => {
                    return self.reject("workload", exit, session.output(WORKLOAD)).map(Some);
                }
                (None, _) => {}
            }
        }
    }
}
