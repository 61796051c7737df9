//! A process that runs commands for us and outlives none of them.
//!
//! A keeper adopts every orphan of its commands, so it can end a whole family however that forks or
//! detaches. It does so when a command is over, and when its pipe from us closes, which happens
//! even if we are killed. It may have namespaces of its own, so that many states can be checked at
//! one path and one port at once.

mod family;
mod server;

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, PipeReader, Write};

use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::server::serve;
use crate::{Ending, Isolation, Namespaces, helper, interrupt};

/// A command to run. Its stdin is empty, and its stdout and stderr are captured together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// Its working directory.
    pub cwd: OsString,
    /// Variables to add to its environment.
    pub env: Vec<(OsString, OsString)>,
    /// How long it may run.
    pub limit: Duration,
    /// Whether processes that it leaves behind, if it succeeds, last until the next job is over.
    pub spare_descendants: bool,
}

/// How a job went.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// How it ended.
    pub ending: Ending,
    /// The start and the end of what it printed.
    pub output: String,
    /// How long it ran.
    pub elapsed: Duration,
}

/// Why a keeper gave no outcome.
#[derive(Debug, thiserror::Error)]
pub enum KeeperError {
    /// The user asked to stop.
    #[error("interrupted")]
    Interrupted,
    /// The keeper could not do what it was asked.
    #[error("{0}")]
    Refused(String),
    /// The keeper could not be started, or has died.
    #[error(
        "brownout's helper process failed: {0}. Check that /proc is mounted, and that no command kills its parent"
    )]
    Lost(#[from] io::Error),
}

/// Our end of a keeper. Dropping it ends the keeper and all that it started.
#[derive(Debug)]
pub struct Keeper {
    child: Child,
    replies: BufReader<PipeReader>,
}

impl Keeper {
    /// Starts one. Any `isolation` is refused where namespaces or mounts are.
    pub fn start(isolation: &Isolation) -> Result<Self, KeeperError> {
        let mut command = helper::command(helper::KEEPER);
        command.arg(serde_json::to_string(isolation).map_err(io::Error::from)?);
        let (replies, their_end) = io::pipe()?;
        let child =
            command.stdin(Stdio::piped()).stdout(their_end).stderr(Stdio::null()).spawn()?;
        drop(command);
        let mut keeper = Self { child, replies: BufReader::new(replies) };
        keeper.reply::<()>()?;
        Ok(keeper)
    }

    /// Where its commands run.
    pub fn namespaces(&self) -> Namespaces {
        Namespaces(self.child.id())
    }

    /// Runs `job` to its end.
    pub fn run(&mut self, job: &Job) -> Result<Outcome, KeeperError> {
        self.ask(Some(job))
    }

    /// Ends the processes that were spared.
    pub fn clear(&mut self) -> Result<(), KeeperError> {
        self.ask(None)
    }

    fn ask<T: DeserializeOwned>(&mut self, job: Option<&Job>) -> Result<T, KeeperError> {
        let request = serde_json::to_string(&job).map_err(io::Error::from)? + "\n";
        if let Some(requests) = &mut self.child.stdin {
            requests.write_all(request.as_bytes())?;
        }
        self.reply()
    }

    fn reply<T: DeserializeOwned>(&mut self) -> Result<T, KeeperError> {
        let mut waits = vec![PollFd::new(self.replies.get_ref(), PollFlags::IN)];
        waits.extend(interrupt::descriptor().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut waits, None)).map_err(io::Error::from)?;
        if interrupt::requested() {
            return Err(KeeperError::Interrupted);
        }
        let mut line = String::new();
        self.replies.read_line(&mut line)?;
        serde_json::from_str::<Result<T, String>>(&line)
            .map_err(io::Error::from)?
            .map_err(KeeperError::Refused)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // `wait` closes the keeper's stdin, which tells it to clear up and exit.
        let _ = self.child.wait();
    }
}
