//! The supervisor's handle to an engine or agent process, on the host or in a guest.

use std::io::Write;
use std::time::{Duration, Instant};

use brownout_process::{CapturedOutput, ChildStop, OldSubprocess, PollResult, Transport};
use brownout_sys::{ProcessExit, interrupt};
use brownout_vm::Vm;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// Extra time for the child to report that one of its own commands timed out.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// A child process, on the host or in a guest, that sends messages of type `M`.
pub(crate) enum RemoteProcess<'g, M> {
    Host { process: OldSubprocess<M>, last_message: Instant, timeout: Duration },
    Guest { machine: Box<Vm<'g>>, output: CapturedOutput },
}

/// The result of polling a [`RemoteProcess`].
pub(crate) enum RemoteEvent<M> {
    Message(M),
    Pending,
    /// The host process with this pid has been silent for longer than its timeout.
    Hung(u32),
    /// The guest has crashed or hung. Its kernel reports give the cause.
    GuestDown,
    /// The process exited inside its guest, after printing this text.
    Exited(ProcessExit, String),
}

impl<'g, M: DeserializeOwned + Send + 'static> RemoteProcess<'g, M> {
    /// Starts the hidden `subcommand`, in `machine` if there is one, and sends it `plan`. The child
    /// counts as hung once it has been silent for `timeout`.
    pub(crate) fn start(
        machine: Option<Vm<'g>>,
        subcommand: &str,
        plan: &impl Serialize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let timeout = timeout + GRACE_PERIOD;
        let Some(mut machine) = machine else {
            return Ok(Self::Host {
                process: OldSubprocess::spawn(subcommand, plan)?,
                last_message: Instant::now(),
                timeout,
            });
        };
        machine.spawn_brownout(vec![subcommand.to_owned()], Vec::new(), timeout);
        machine.send_line(&serde_json::to_string(plan).map_err(std::io::Error::from)?);
        Ok(Self::Guest { machine: Box::new(machine), output: CapturedOutput::default() })
    }

    pub(crate) fn send(&mut self, line: &str) {
        match self {
            Self::Host { process, last_message, .. } => {
                process.send(line);
                *last_message = Instant::now();
            }
            Self::Guest { machine, .. } => machine.send_line(line),
        }
    }

    pub(crate) fn machine(&mut self) -> Option<&mut Vm<'g>> {
        if let Self::Guest { machine, .. } = self { Some(machine) } else { None }
    }

    /// Waits briefly for the child's next message or change of state.
    pub(crate) fn poll(&mut self) -> Result<RemoteEvent<M>, Error> {
        if interrupt::is_requested() {
            return Err(Error::Interrupted);
        }
        Ok(match self {
            Self::Host { process, last_message, timeout } => match process.receive()? {
                Some(message) => {
                    *last_message = Instant::now();
                    RemoteEvent::Message(message)
                }
                None if last_message.elapsed() < *timeout => RemoteEvent::Pending,
                None => RemoteEvent::Hung(process.id()),
            },
            Self::Guest { machine, output } => match machine.poll_line()? {
                PollResult::Line(line) => match serde_json::from_str(&line) {
                    Ok(message) => RemoteEvent::Message(message),
                    Err(_) => writeln!(output, "{line}").map(|()| RemoteEvent::Pending)?,
                },
                PollResult::Stopped(ChildStop::Exited(exit)) => {
                    RemoteEvent::Exited(exit, output.text())
                }
                PollResult::Idle => RemoteEvent::Pending,
                PollResult::Stopped(_) => RemoteEvent::GuestDown,
            },
        })
    }
}
