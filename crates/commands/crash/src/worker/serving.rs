//! Starting a server, and stopping it.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use brownout_explore::Rejection;
use brownout_record::Session;
use brownout_sys::Ending;

use super::Worker;
use crate::Error;
use crate::capture::Caveat;
use crate::command::Command;

/// A server that is killed can leave shared memory behind, so it is asked to stop first.
pub(super) const GRACE: Duration = Duration::from_secs(10);
/// Between two tries of the ready command there is a pause of this fraction of the wait so far.
const PAUSE_DIVISOR: u32 = 12;
/// The first try comes after this much of the wait for the last start.
const FIRST_PAUSE: f64 = 0.95;
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];

/// How the server ended, if it has failed. One that exits with 0 may have left a daemon.
pub(super) fn death(
    session: &Session,
    server: usize,
    within: Duration,
) -> Result<Option<Ending>, Error> {
    Ok(session.wait(server, within)?.filter(|ending| !ending.is_success()))
}

impl Worker<'_> {
    /// Starts the program `server` and waits until it is `ready`. Says how that failed, if it did.
    pub(super) fn serve(
        &mut self,
        (session, server): (&Session, usize),
        ready: &Command,
        env: &[(OsString, OsString)],
        limit: Duration,
    ) -> Result<Option<Rejection>, Error> {
        let started = Instant::now();
        session.begin(server);
        // Asking costs processes, which would slow the server. So the first try waits until one is likely to succeed.
        let mut pause = self.start_time.mul_f64(FIRST_PAUSE);
        let (ending, last_words) = loop {
            session
                .wait(server, pause)?
                .filter(|ending| ending.is_success())
                .inspect(|_| std::thread::sleep(pause));
            let asked = started.elapsed();
            let (answer, said) =
                self.run(ready, env.to_vec(), limit.saturating_sub(started.elapsed()), false)?;
            let gone = session.wait(server, Duration::ZERO)?;
            pause = (started.elapsed() / PAUSE_DIVISOR).clamp(PAUSES[0], PAUSES[1]);
            match gone {
                Some(ending) if !ending.is_success() || session.falls_idle(Duration::ZERO)? => {
                    break (ending, String::new());
                }
                _ if answer.is_success() => {
                    self.start_time = asked.min(self.start_time * 3 / 2 + PAUSES[0]).min(PAUSES[1]);
                    self.slowest_step = self.slowest_step.max(started.elapsed());
                    return Ok(None);
                }
                // The shell could not run it, and waiting will not change that.
                _ if matches!(answer, Ending::Exited(126 | 127)) => {
                    let remedy = format!("Mend it.{}", ready.path_hint());
                    return Err(super::rejection("ready command", answer, said)
                        .into_error(remedy)
                        .into());
                }
                _ if started.elapsed() >= limit => {
                    break (Ending::TimedOut(limit), format!("\n[it never became ready] {said}"));
                }
                _ => {}
            }
        };
        self.failure("server", ending, (session.output(server) + &last_words).trim().to_owned())
            .map(Some)
    }

    /// Stops all that is left once a state has been judged.
    pub(super) fn dismiss(&mut self, session: &Session) -> Result<(), Error> {
        if self.scenario.steps.server.is_some()
            && !self.scenario.caveats.iter().any(Caveat::is_deaf_server)
        {
            session.stop(GRACE)?;
        }
        Ok(session.clear()?)
    }
}
