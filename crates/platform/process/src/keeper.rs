//! A process that runs commands for us and outlives none of them.
//!
//! A keeper adopts every orphan of its commands, so it can end a whole family however that forks or
//! detaches. It does so when a command is over, and when its line from us closes, which happens
//! even if we are killed. It may have namespaces of its own, so that many states can be checked at
//! one path and one port at once.

mod family;
mod server;

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use brownout_sys::{Ending, Isolation, Namespaces, Usage, helper_command, interrupt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::family::parent_of;
pub(crate) use self::server::serve;
use crate::helper;

/// How long a keeper may take to end a job that has run out of time.
const LAST_RITES: Duration = Duration::from_secs(30);

/// The line to each keeper that this process has.
static LINES: Mutex<Vec<Weak<UnixStream>>> = Mutex::new(Vec::new());

/// A file for what a job prints, and how many bytes it takes.
type Log = (OsString, u64);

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
    /// What it and the descendants that it waited for used, unless it ran out of time.
    pub usage: Option<Usage>,
    /// Whether it left a process running, or an earlier job did.
    pub left_running: bool,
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
    /// A command is past its time and cannot be killed, as when its filesystem has hung.
    #[error("a command has hung and cannot be killed. Check the filesystem that it was using")]
    Stuck,
}

/// Our end of a keeper. Dropping it ends the keeper and all that it started.
#[derive(Debug)]
pub struct Keeper {
    child: Child,
    requests: Arc<UnixStream>,
    replies: BufReader<PipeReader>,
    is_stuck: bool,
    heeds_interrupts: bool,
}

impl Keeper {
    /// Starts one. Any `isolation` is refused where namespaces or mounts are.
    pub fn start(isolation: &Isolation) -> Result<Self, KeeperError> {
        let mut command = helper_command(helper::KEEPER);
        command.arg(serde_json::to_string(isolation).map_err(io::Error::from)?);
        let (replies, their_end) = io::pipe()?;
        let (requests, their_line) = UnixStream::pair()?;
        let child = command
            .stdin(OwnedFd::from(their_line))
            .stdout(their_end)
            .stderr(Stdio::null())
            .spawn()?;
        drop(command);
        let mut keeper = Self {
            child,
            requests: requests.into(),
            replies: BufReader::new(replies),
            is_stuck: false,
            heeds_interrupts: true,
        };
        let mut lines = LINES.lock().unwrap_or_else(PoisonError::into_inner);
        lines.retain(|line| line.strong_count() > 0);
        lines.push(Arc::downgrade(&keeper.requests));
        drop(lines);
        keeper.reply::<()>(None)?;
        Ok(keeper)
    }

    /// Has every keeper of this process clear up and exit.
    ///
    /// Exiting does that too, unless a thread waits for a FUSE daemon that one of them keeps.
    pub fn dismiss_all() {
        let lines = LINES.lock().unwrap_or_else(PoisonError::into_inner);
        lines.iter().filter_map(Weak::upgrade).for_each(|line| hang_up(&line));
    }

    /// Its process's id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Where its commands run.
    pub fn namespaces(&self) -> Namespaces {
        Namespaces(self.child.id())
    }

    /// Has it go on working after Ctrl-C, as one that clears up must.
    pub fn ignore_interrupts(&mut self) {
        self.heeds_interrupts = false;
    }

    /// Runs `job` to its end.
    pub fn run(&mut self, job: &Job) -> Result<Outcome, KeeperError> {
        self.ask(Some(job), None)
    }

    /// Does that, and writes the first `most` bytes that it prints to the file `log`.
    pub fn run_logged(&mut self, job: &Job, log: &Path, most: u64) -> Result<Outcome, KeeperError> {
        self.ask(Some(job), Some((log.into(), most)))
    }

    /// Whether any process that was spared is still running.
    pub fn has_spared(&self) -> io::Result<bool> {
        Ok(family::children(self.child.id())?.iter().any(|(_, is_alive)| *is_alive))
    }

    /// How a process that was spared has been killed since the last job, if one has.
    pub fn spared_killed(&self) -> io::Result<Option<Ending>> {
        let dead = family::children(self.child.id())?.into_iter().filter(|(_, is_alive)| !is_alive);
        Ok(dead.filter_map(|(pid, _)| family::ending_of(pid)).find(|ending| ending.is_abnormal()))
    }

    /// Ends the processes that were spared.
    pub fn clear(&mut self) -> Result<(), KeeperError> {
        self.ask(None, None)
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        job: Option<&Job>,
        log: Option<Log>,
    ) -> Result<T, KeeperError> {
        let request = serde_json::to_string(&(job, log)).map_err(io::Error::from)? + "\n";
        (&*self.requests).write_all(request.as_bytes())?;
        self.reply(Some(job.map_or(LAST_RITES, |job| job.limit.saturating_add(LAST_RITES))))
    }

    fn reply<T: DeserializeOwned>(&mut self, limit: Option<Duration>) -> Result<T, KeeperError> {
        let mut waits = vec![PollFd::new(self.replies.get_ref(), PollFlags::IN)];
        waits.extend(
            interrupt::descriptor()
                .filter(|_| self.heeds_interrupts)
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
        );
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        self.is_stuck |= rustix::io::retry_on_intr(|| poll(&mut waits, limit.as_ref()))
            .map_err(io::Error::from)?
            == 0;
        if self.is_stuck {
            return Err(KeeperError::Stuck);
        }
        if self.heeds_interrupts && interrupt::requested() {
            return Err(KeeperError::Interrupted);
        }
        let mut line = String::new();
        self.replies.read_line(&mut line)?;
        serde_json::from_str::<Result<T, String>>(&line)
            .map_err(io::Error::from)?
            .map_err(KeeperError::Refused)
    }
}

fn hang_up(line: &UnixStream) {
    // That fails only if the keeper has gone.
    let _ = line.shutdown(Shutdown::Write);
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Closing its stdin tells it to clear up and exit, which closes the pipe from it.
        hang_up(&self.requests);
        let mut hangup = [PollFd::new(self.replies.get_ref(), PollFlags::empty())];
        let limit =
            Timespec::try_from(if self.is_stuck { Duration::ZERO } else { LAST_RITES }).ok();
        if rustix::io::retry_on_intr(|| poll(&mut hangup, limit.as_ref())) == Ok(1) {
            let _ = self.child.wait();
        }
    }
}
