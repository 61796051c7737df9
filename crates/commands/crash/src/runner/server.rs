//! Starts the user's server, waits until it is ready, and stops it.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use brownout_explore::Rejection;
use brownout_record::PtraceSession;
use brownout_sys::ProcessExit;

use super::CommandRunner;
use crate::Error;
use crate::command::UserCommand;
use crate::recording::RecordingCaveat;

/// How long a server may take to exit after SIGTERM. It gets SIGTERM first because SIGKILL can
/// leave shared memory behind.
pub(super) const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between attempts of the ready command is the time waited so far, divided by this.
const PAUSE_DIVISOR: u32 = 12;
/// The first attempt of the ready command comes after this fraction of the last start-up time.
const FIRST_PAUSE_FRACTION: f64 = 0.95;
/// The shortest and the longest pause between attempts of the ready command.
const PAUSE_RANGE: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];

/// Returns the server's exit status if it fails `within` the given time. An exit with status 0 is
/// not a failure, because the server may have daemonized.
pub(super) fn server_failure(
    session: &PtraceSession,
    server: usize,
    within: Duration,
) -> Result<Option<ProcessExit>, Error> {
    Ok(session.wait(server, within)?.filter(|exit| !exit.is_success()))
}

impl CommandRunner<'_> {
    /// Starts the program `server`, and polls `ready` until it succeeds. Returns a rejection if the
    /// server exits or never becomes ready.
    pub(super) fn start_server(
        &mut self,
        (session, server): (&PtraceSession, usize),
        ready: &UserCommand,
        env: &[(OsString, OsString)],
        timeout: Duration,
    ) -> Result<Option<Rejection>, Error> {
        let started = Instant::now();
        session.launch(server);
        // Each poll spawns processes that slow the server, so delay the first until it may succeed.
        let mut pause = self.server_start_time.mul_f64(FIRST_PAUSE_FRACTION);
        let (exit, ready_output) = loop {
            session
                .wait(server, pause)?
                .filter(|exit| exit.is_success())
                .inspect(|_| std::thread::sleep(pause));
            let polled_at = started.elapsed();
            let (ready_exit, output) =
                self.run(ready, env.to_vec(), timeout.saturating_sub(started.elapsed()), false)?;
            let server_exit = session.wait(server, Duration::ZERO)?;
            pause = (started.elapsed() / PAUSE_DIVISOR).clamp(PAUSE_RANGE[0], PAUSE_RANGE[1]);
            match server_exit {
                Some(exit) if !exit.is_success() || session.wait_idle(Duration::ZERO)? => {
                    break (exit, String::new());
                }
                _ if ready_exit.is_success() => {
                    self.server_start_time = polled_at
                        .min(self.server_start_time * 3 / 2 + PAUSE_RANGE[0])
                        .min(PAUSE_RANGE[1]);
                    self.slowest_step = self.slowest_step.max(started.elapsed());
                    return Ok(None);
                }
                // The shell could not execute the ready command, so waiting longer is pointless.
                _ if matches!(ready_exit, ProcessExit::Exited(126 | 127)) => {
                    let remedy = format!("Fix the --ready command.{}", ready.path_hint());
                    return Err(super::rejection("ready command", ready_exit, output)
                        .into_error(remedy)
                        .into());
                }
                _ if started.elapsed() >= timeout => {
                    break (
                        ProcessExit::TimedOut(timeout),
                        format!("\n[the server never became ready] {output}"),
                    );
                }
                _ => {}
            }
        };
        self.reject("server", exit, (session.output(server) + &ready_output).trim().to_owned())
            .map(Some)
    }

    /// Stops the server and kills all remaining processes, after a state has been checked.
    pub(super) fn shut_down(&mut self, session: &PtraceSession) -> Result<(), Error> {
        if self.scenario.commands.server.is_some()
            && !self.scenario.caveats.iter().any(RecordingCaveat::is_server_ignoring_sigterm)
        {
            session.terminate_tracees(SHUTDOWN_TIMEOUT)?;
        }
        Ok(session.kill_tracees()?)
    }
}
