//! Runs the workload under the recorder, with its server if it has one.

use std::process::Stdio;
use std::time::{Duration, Instant};

use brownout_dirtree::Snapshot;
use brownout_explore::{Performance, Rejection};
use brownout_model::{Mode, Tree};
use brownout_record::{Program, Recording, Session};
use brownout_sys::Ending;

use super::Worker;
use super::serving::{self, death};
use crate::{Error, stdin};

/// How long background processes may outlast the workload, and a client its server.
pub(crate) const GRACE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(100);
const WORKLOAD: usize = 0;
const SERVER: usize = 1;

impl Worker<'_> {
    /// Records the workload again, from `start`.
    pub(crate) fn perform_again(
        &mut self,
        start: &Tree,
        mode: Mode,
        limit: Duration,
    ) -> Result<Performance<Recording>, Error> {
        self.lay_out(start)?;
        self.perform(
            self.identify(start)?,
            stdin::replaying(&self.scenario.stdin, &self.room)?,
            mode,
            limit,
        )
    }

    /// Records the workload in its tree, which holds `start`. The recording is proved, unless something hung.
    pub(crate) fn perform(
        &mut self,
        start: Snapshot,
        stdin: Stdio,
        mode: Mode,
        limit: Duration,
    ) -> Result<Performance<Recording>, Error> {
        let (scenario, env) = (self.scenario, self.scenario.environment());
        let mut programs =
            vec![Program { argv: scenario.workload.0.clone(), stdin, acknowledges: true }];
        programs.extend(scenario.steps.server.as_ref().map(|server| Program::new(&server.serve.0)));
        let (recorder, started) = (self.recorder(programs, &env, start, mode)?, Instant::now());
        let session = &recorder.session;
        let unready = scenario
            .steps
            .server
            .as_ref()
            .map(|server| self.serve((session, SERVER), &server.ready, &env, limit));
        let failure = match unready.transpose()?.flatten() {
            None => self.work(session, limit)?,
            failure => failure,
        };
        let lingered = match &failure {
            Some(failure) if failure.is_hang() => {
                recorder.close();
                false
            }
            // What it does on its way out can be crashed too, and may be what saves its data.
            _ if scenario.steps.server.is_some() => !session.stop(serving::GRACE)?,
            _ => !session.falls_idle(GRACE)?,
        };
        let elapsed = started.elapsed();
        Ok(Performance { recording: recorder.finish()?, failure, lingered, elapsed })
    }

    fn work(&self, session: &Session, limit: Duration) -> Result<Option<Rejection>, Error> {
        let (started, mut bereaved) = (Instant::now(), None);
        session.begin(WORKLOAD);
        loop {
            let ending = session.wait(WORKLOAD, TICK.min(limit))?;
            let ending = ending.or((started.elapsed() > limit).then_some(Ending::TimedOut(limit)));
            let server = self
                .scenario
                .steps
                .server
                .as_ref()
                .map(|_| death(session, SERVER, Duration::ZERO))
                .transpose()?
                .flatten();
            match (ending, server) {
                // A client that waits for a dead server has not hung: the server has failed loudly.
                (_, Some(death))
                    if ending.is_some()
                        || bereaved.get_or_insert_with(Instant::now).elapsed() > GRACE =>
                {
                    return self.failure("server", death, session.output(SERVER)).map(Some);
                }
                (Some(ending), _) if ending.is_success() => return Ok(None),
                (Some(ending), _) => {
                    return self.failure("workload", ending, session.output(WORKLOAD)).map(Some);
                }
                (None, _) => {}
            }
        }
    }
}
