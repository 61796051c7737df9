//! A process that touches the filesystem, on this machine or in a guest.

use std::io::Write;
use std::time::{Duration, Instant};

use brownout_process::{Delegate, Output};
use brownout_sys::{Ending, interrupt};
use brownout_vm::{Heard, Machine};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// A command that is out of time is reported by the process, which needs a moment for that.
const GRACE: Duration = Duration::from_secs(2);

/// One whose messages are `M`.
pub(crate) enum Remote<'g, M> {
    Host { process: Delegate<M>, heard: Instant, limit: Duration },
    Guest { machine: Box<Machine<'g>>, said: Output },
}

pub(crate) enum Word<M> {
    Message(M),
    Nothing,
    /// The one on this machine, which has this id, has been silent for too long.
    Hung(u32),
    /// Its guest has died or hung, as the machine's reports say.
    Down,
    /// It has ended in its guest, and had printed this.
    Ended(Ending, String),
}

impl<'g, M: DeserializeOwned + Send + 'static> Remote<'g, M> {
    /// Starts the hidden command `job`, in `machine` if there is one. It has hung when it is silent for `limit`.
    pub(crate) fn start(
        machine: Option<Machine<'g>>,
        job: &str,
        plan: &impl Serialize,
        limit: Duration,
    ) -> Result<Self, Error> {
        let limit = limit + GRACE;
        let Some(mut machine) = machine else {
            return Ok(Self::Host {
                process: Delegate::start(job, plan)?,
                heard: Instant::now(),
                limit,
            });
        };
        machine.start(vec![job.to_owned()], Vec::new(), limit);
        machine.say(&serde_json::to_string(plan).map_err(std::io::Error::from)?);
        Ok(Self::Guest { machine: Box::new(machine), said: Output::default() })
    }

    pub(crate) fn say(&mut self, line: &str) {
        match self {
            Self::Host { process, heard, .. } => {
                process.say(line);
                *heard = Instant::now();
            }
            Self::Guest { machine, .. } => machine.say(line),
        }
    }

    pub(crate) fn machine(&mut self) -> Option<&mut Machine<'g>> {
        if let Self::Guest { machine, .. } = self { Some(machine) } else { None }
    }

    /// What it does next, if that is soon.
    pub(crate) fn hear(&mut self) -> Result<Word<M>, Error> {
        if interrupt::requested() {
            return Err(Error::Interrupted);
        }
        Ok(match self {
            Self::Host { process, heard, limit } => match process.hear()? {
                Some(message) => {
                    *heard = Instant::now();
                    Word::Message(message)
                }
                None if heard.elapsed() < *limit => Word::Nothing,
                None => Word::Hung(process.id()),
            },
            Self::Guest { machine, said } => match machine.hear()? {
                Heard::Line(line) => match serde_json::from_str(&line) {
                    Ok(message) => Word::Message(message),
                    Err(_) => writeln!(said, "{line}").map(|()| Word::Nothing)?,
                },
                Heard::Ended(ending) => Word::Ended(ending, said.text()),
                Heard::Nothing => Word::Nothing,
                Heard::Down => Word::Down,
            },
        })
    }
}
