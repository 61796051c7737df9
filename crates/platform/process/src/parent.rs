//! The child's side of a [`Subprocess`](crate::Subprocess): its connection to the parent.

use std::io::{self, Write};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use brownout_base::{Event, EventSink, Reporter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Reaper;
use crate::subprocess::{ChildMessage, MESSAGE_MARK};

/// The shortest time between two heartbeat messages.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);

/// Whether [`heartbeat`] has been called since the last heartbeat message.
static HAS_PROGRESSED: AtomicBool = AtomicBool::new(false);

/// Records that this process is making progress, so that its parent does not take it for hung. The
/// call is one atomic store. Every message to the parent has the same effect.
pub fn heartbeat() {
    HAS_PROGRESSED.store(true, Ordering::Relaxed);
}

/// A child process's handle to its parent, which sends `Request`s and takes `Response`s.
#[derive(Debug)]
pub struct ParentConnection<Request, Response>(PhantomData<fn(Response) -> Request>);

impl<Request, Response> Clone for ParentConnection<Request, Response> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Response> Copy for ParentConnection<Request, Response> {}

impl<Request: DeserializeOwned, Response: Serialize> ParentConnection<Request, Response> {
    /// Reads the configuration that the parent sent. This starts no thread, so the caller can still
    /// enter namespaces.
    pub fn connect<Config: DeserializeOwned>() -> io::Result<(Self, Config)> {
        let config = read_message()?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((Self(PhantomData), config))
    }

    /// Starts the thread that sends heartbeats, and that ends this process when the parent closes
    /// the connection or dies. `PR_SET_PDEATHSIG` cannot do that: a change of user cancels it.
    pub fn start_heartbeat(self) -> io::Result<()> {
        let interval = Timespec::try_from(HEARTBEAT_INTERVAL).map_err(io::Error::other)?;
        std::thread::Builder::new().spawn(move || {
            let stdin = io::stdin();
            let mut hangup = [PollFd::new(&stdin, PollFlags::RDHUP)];
            while rustix::io::retry_on_intr(|| poll(&mut hangup, Some(&interval))) == Ok(0) {
                if HAS_PROGRESSED.swap(false, Ordering::Relaxed) {
                    write_message(&ChildMessage::<()>::Heartbeat);
                }
            }
            exit_without_parent()
        })?;
        Ok(())
    }

    /// Waits for the next request. Returns `None` when the parent has closed the connection.
    pub fn receive(self) -> io::Result<Option<Request>> {
        read_message()
    }

    /// Sends `response`. If the parent has gone, this process exits.
    pub fn send(self, response: &Response) {
        write_message(&ChildMessage::Response(response));
    }

    /// Like [`Self::send`], but returns an error if the parent has gone.
    pub(crate) fn try_send(self, response: &Response) -> io::Result<()> {
        try_write_message(&ChildMessage::Response(response))
    }

    /// Returns a reporter whose events go to the parent.
    pub fn reporter(self) -> Reporter {
        Reporter::new(Arc::new(ParentSink))
    }
}

/// Sends events to the parent process.
struct ParentSink;

impl EventSink for ParentSink {
    fn accept(&self, event: Event) {
        write_message(&ChildMessage::<()>::Event(event));
    }
}

fn read_message<T: DeserializeOwned>() -> io::Result<Option<T>> {
    match io::stdin().lines().next() {
        Some(line) => Ok(Some(serde_json::from_str(&line?)?)),
        None => Ok(None),
    }
}

fn try_write_message(message: &ChildMessage<impl Serialize>) -> io::Result<()> {
    let json = serde_json::to_string(message)?;
    io::stdout().write_all(format!("{MESSAGE_MARK}{json}\n").as_bytes())
}

/// Writes `message`, or exits: a parent that missed a message must not see a normal end.
fn write_message(message: &ChildMessage<impl Serialize>) {
    if let Err(error) = try_write_message(message) {
        // The parent shows this text, unless it has gone.
        let _ = writeln!(io::stderr(), "cannot send a message to the parent process: {error}");
        exit_without_parent();
    }
}

/// Ends this process. Its reapers stop first, because a thread that waits for one of their FUSE
/// daemons would prevent the exit.
fn exit_without_parent() -> ! {
    Reaper::shut_down_all();
    std::process::exit(0)
}
