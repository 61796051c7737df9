//! Starting a server, and stopping it.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use brownout_record::Session;
use brownout_sys::Ending;

use super::Worker;
use crate::Error;
use crate::command::Command;
use crate::outcome::Rejection;

/// A server that is killed can leave shared memory behind, so it is asked to stop first.
pub(super) const FIRST_GRACE: Duration = Duration::from_secs(10);
/// Between two tries of the ready command there is a pause of this fraction of the wait so far.
const PAUSE_DIVISOR: u32 = 12;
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
        let (ending, last_words) = loop {
            std::thread::sleep((started.elapsed() / PAUSE_DIVISOR).clamp(PAUSES[0], PAUSES[1]));
            let (answer, said) =
                self.run(ready, env.to_vec(), limit.saturating_sub(started.elapsed()), false)?;
            let gone = session.wait(server, Duration::ZERO)?;
            match gone {
                Some(ending) if !ending.is_success() || session.falls_idle(Duration::ZERO)? => {
                    break (ending, String::new());
                }
                _ if answer.is_success() => {
                    self.slowest_step = self.slowest_step.max(started.elapsed());
                    return Ok(None);
                }
                // The shell could not run it, and waiting will not change that.
                _ if matches!(answer, Ending::Exited(126 | 127)) => {
                    return Err(Error::Step {
                        step: "ready command",
                        ending: answer,
                        remedy: format!("Mend it.{}", ready.path_hint()),
                        output: said,
                    });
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
        // One that has not stopped when asked is not waited for again.
        if self.scenario.steps.server.is_none() || !session.stop(self.grace)? {
            self.grace = Duration::ZERO;
        }
        Ok(session.clear()?)
    }
}
