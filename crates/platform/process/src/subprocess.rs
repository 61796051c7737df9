//! The parent's side of a child process that exchanges messages.
//!
//! brownout does any work that can hang in a driver in a child process, so that the parent can
//! always report a verdict. The child is the brownout binary again, started with a hidden command.
//! The child reads one line of JSON for its configuration and one for each request. It writes
//! responses, events and heartbeats, each as a marked line of JSON.
//! [`ParentConnection`](crate::ParentConnection) is the child's side.

use std::io;
use std::marker::PhantomData;
use std::time::Duration;

use brownout_base::Event;
use brownout_sys::ProcessExit;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{CapturedOutput, LocalProcess, logging};

/// The first character of each message from a child. Any other line is ordinary output, such as the
/// text of a panic.
pub(crate) const MESSAGE_MARK: char = '\x1e';

/// A message from a child to its parent.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ChildMessage<Response> {
    Response(Response),
    Event(Event),
    Heartbeat,
}

/// The parent could not start a child process, or could not communicate with it.
#[derive(Debug, thiserror::Error)]
pub enum SubprocessError {
    /// The user asked brownout to stop.
    #[error("interrupted")]
    Interrupted,
    /// A system call failed, or a message was malformed.
    #[error("cannot run brownout's helper process: {0}. Check that /proc is mounted")]
    Io(#[from] io::Error),
}

/// The connection to a child process: pipes on this machine, or the serial port of a guest.
pub trait Transport {
    /// The error of a failed connection.
    type Error: From<io::Error>;

    /// Sends one line to the child. If the child has exited, the next poll reports that.
    fn send_line(&mut self, line: &str);

    /// Waits for a short time for the child's next line of output.
    fn poll_line(&mut self) -> Result<PollResult, Self::Error>;
}

/// The result of one poll of a [`Transport`].
#[derive(Debug)]
pub enum PollResult {
    /// The child wrote this line.
    Line(String),
    /// Nothing has happened yet.
    Idle,
    /// The child will write no more.
    Stopped(ChildStopReason),
}

/// The reason that a child process stopped sending messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildStopReason {
    /// The child exited or was killed.
    Exited(ProcessExit),
    /// The child, on this machine, sent no message or heartbeat within its timeout.
    Hung {
        /// The id of the child, which is still running.
        pid: u32,
    },
    /// The kernel of the child's guest crashed or hung.
    GuestDown,
}

/// The result of one call of [`Subprocess::receive`].
#[derive(Debug)]
pub enum Received<Response> {
    /// The child sent a response.
    Response(Response),
    /// The child reported an event.
    Event(Event),
    /// The child wrote a line that is not a message. [`Subprocess::output`] keeps it too.
    Output(String),
    /// There is nothing to act on yet.
    Idle,
    /// The child will send no more.
    Stopped(ChildStopReason),
}

/// The parent's handle to a child process that takes `Request`s and sends `Response`s.
#[derive(Debug)]
pub struct Subprocess<Request, Response, T = LocalProcess> {
    /// The connection, for operations that only one kind of transport has.
    pub transport: T,
    output: CapturedOutput,
    messages: PhantomData<fn(Request) -> Response>,
}

impl<Request: Serialize, Response: DeserializeOwned> Subprocess<Request, Response> {
    /// Starts the hidden command `job` on this machine, and sends it `config`. The child counts as
    /// hung after `timeout` with no message or heartbeat.
    pub fn spawn(
        job: &str,
        config: &impl Serialize,
        timeout: Option<Duration>,
    ) -> Result<Self, SubprocessError> {
        Self::connect(LocalProcess::spawn(job, timeout)?, config)
    }
}

/// Encodes a configuration or a request as the line that a child's
/// [`ParentConnection`](crate::ParentConnection) reads.
pub fn encode_message(message: &impl Serialize) -> io::Result<String> {
    Ok(serde_json::to_string(message)?)
}

impl<Request: Serialize, Response: DeserializeOwned, T: Transport>
    Subprocess<Request, Response, T>
{
    /// Sends `config` to the child that has just been started behind `transport`.
    pub fn connect(mut transport: T, config: &impl Serialize) -> Result<Self, T::Error> {
        transport.send_line(&encode_message(config)?);
        Ok(Self { transport, output: CapturedOutput::default(), messages: PhantomData })
    }

    /// Sends `request` to the child.
    pub fn send(&mut self, request: &Request) -> Result<(), T::Error> {
        self.transport.send_line(&encode_message(request)?);
        Ok(())
    }

    /// Waits for a short time for the child's next message.
    pub fn receive(&mut self) -> Result<Received<Response>, T::Error> {
        let line = match self.transport.poll_line()? {
            PollResult::Line(line) => line,
            PollResult::Idle => return Ok(Received::Idle),
            PollResult::Stopped(stop) => return Ok(Received::Stopped(stop)),
        };
        if logging::forward_child_line(&line) {
            return Ok(Received::Idle);
        }
        // Output that did not end in a newline comes before the mark. JSON cannot contain the mark.
        let Some((_, json)) = line.rsplit_once(MESSAGE_MARK) else {
            self.output.push(format!("{line}\n").as_bytes());
            return Ok(Received::Output(line));
        };
        Ok(match serde_json::from_str(json).map_err(io::Error::from)? {
            ChildMessage::Response(response) => Received::Response(response),
            ChildMessage::Event(event) => Received::Event(event),
            ChildMessage::Heartbeat => Received::Idle,
        })
    }

    /// Waits for the next response of a child that reports no events.
    pub fn wait_for_response(&mut self) -> Result<Result<Response, ChildStopReason>, T::Error> {
        loop {
            match self.receive()? {
                Received::Response(response) => return Ok(Ok(response)),
                Received::Stopped(stop) => return Ok(Err(stop)),
                Received::Output(_) | Received::Idle => {}
                // Dropping an event could lose a failure.
                Received::Event(event) => {
                    return Err(io::Error::other(format!("unexpected event: {event:?}")).into());
                }
            }
        }
    }

    /// The start and the end of the child's ordinary output.
    pub fn output(&self) -> String {
        self.output.text()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Starts a shell script in the role of the child.
    fn child(script: &str, timeout: Option<Duration>) -> Subprocess<u32, u32> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Subprocess::connect(LocalProcess::spawn_command(command, timeout).unwrap(), &20).unwrap()
    }

    #[test]
    fn a_child_receives_its_configuration_and_answers_a_request() {
        let script = r#"read a; read b; echo noise >&2; printf '\036{"Response":%d}\n' $((a + b))"#;
        let mut child = child(script, None);
        child.send(&22).unwrap();
        assert_eq!(child.wait_for_response().unwrap(), Ok(42));
        assert_eq!(child.output(), "noise");
    }

    #[test]
    fn an_exit_is_reported_with_the_last_output() {
        let mut child = child("printf 'no newline'; exit 3", None);
        let stop = child.wait_for_response().unwrap();
        assert_eq!(stop, Err(ChildStopReason::Exited(ProcessExit::Exited(3))));
        assert_eq!(child.output(), "no newline");
    }

    #[test]
    fn a_silent_child_is_reported_as_hung() {
        let mut child = child("exec sleep 600", Some(Duration::from_millis(10)));
        let pid = child.transport.id();
        assert_eq!(child.wait_for_response().unwrap(), Err(ChildStopReason::Hung { pid }));
        assert!(child.transport.kill().is_some());
    }

    #[test]
    fn a_malformed_message_is_an_error() {
        assert!(child(r"printf '\036{]\n'", None).wait_for_response().is_err());
    }
}
