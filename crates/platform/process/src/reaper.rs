//! Runs commands through a reaper: a helper process that kills everything that they leave behind.
//!
//! The reaper is a child subreaper, so it adopts every orphaned descendant, however a command forks
//! or daemonizes. It kills them when the command ends, and when its socket to brownout closes,
//! which happens even if brownout is killed. A reaper can have its own namespaces, so that many
//! crash states can be checked in parallel at the same path and port.

mod descendants;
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

use brownout_sys::{
    IsolationConfig, ProcessExit, ProcessNamespaces, ResourceUsage, helper_command, interrupt,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::descendants::parent_of;
pub(crate) use self::server::serve;
use crate::helper;

/// How long a reaper may take to kill a command that has timed out, or to shut down.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// The request socket of every reaper that this process has spawned.
static REQUEST_SOCKETS: Mutex<Vec<Weak<UnixStream>>> = Mutex::new(Vec::new());

/// The path of a file for a command's output, and the maximum number of bytes to write to it.
type OutputLog = (OsString, u64);

/// A command for a [`Reaper`] to run. Its stdin is empty, and its stdout and stderr are captured
/// together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandSpec {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The command's working directory.
    pub cwd: OsString,
    /// Variables to add to the command's environment.
    pub env: Vec<(OsString, OsString)>,
    /// How long the command may run before it is killed.
    pub timeout: Duration,
    /// Whether processes that the command leaves running survive until the next command ends. This
    /// applies only if the command succeeds.
    pub keep_daemons: bool,
}

/// The exit status, output and timing of a command that a [`Reaper`] ran.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandResult {
    /// How the command ended.
    pub exit: ProcessExit,
    /// The command's combined stdout and stderr. The middle of long output is omitted.
    pub output: String,
    /// The command's wall-clock time.
    pub elapsed: Duration,
    /// The resources used by the command and the descendants that it waited for. `None` after a
    /// timeout.
    pub usage: Option<ResourceUsage>,
    /// Whether any process from this command or an earlier command was still running at the end.
    pub left_running: bool,
}

/// Why a [`Reaper`] returned no result for a command.
#[derive(Debug, thiserror::Error)]
pub enum ReaperError {
    /// The user interrupted the run.
    #[error("interrupted")]
    Interrupted,
    /// The reaper could not carry out the request, for example because the program does not exist.
    #[error("{0}")]
    RequestFailed(String),
    /// The reaper could not be started, or has died.
    #[error(
        "brownout's helper process failed: {0}. Check that /proc is mounted, and that none of your commands kills its parent process"
    )]
    Io(#[from] io::Error),
    /// A command has timed out and cannot be killed, typically because its filesystem has hung.
    #[error("a command has hung and cannot be killed. Check the filesystem that it was using")]
    Unkillable,
}

/// A handle to a helper process that runs commands and kills their leftover descendants. Dropping
/// the handle stops the helper and everything that it started.
#[derive(Debug)]
pub struct Reaper {
    child: Child,
    requests: Arc<UnixStream>,
    replies: BufReader<PipeReader>,
    is_stuck: bool,
    is_interruptible: bool,
}

impl Reaper {
    /// Spawns a reaper. Fails if `isolation` needs namespaces or mounts that the system forbids.
    pub fn spawn(isolation: &IsolationConfig) -> Result<Self, ReaperError> {
        let mut command = helper_command(helper::REAPER_HELPER);
        command.arg(serde_json::to_string(isolation).map_err(io::Error::from)?);
        let (replies, child_stdout) = io::pipe()?;
        let (requests, child_stdin) = UnixStream::pair()?;
        let child = command
            .stdin(OwnedFd::from(child_stdin))
            .stdout(child_stdout)
            .stderr(Stdio::null())
            .spawn()?;
        drop(command);
        let mut reaper = Self {
            child,
            requests: requests.into(),
            replies: BufReader::new(replies),
            is_stuck: false,
            is_interruptible: true,
        };
        let mut sockets = REQUEST_SOCKETS.lock().unwrap_or_else(PoisonError::into_inner);
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(&reaper.requests));
        drop(sockets);
        reaper.read_reply::<()>(None)?;
        Ok(reaper)
    }

    /// Tells every reaper of this process to kill its descendants and exit.
    ///
    /// Exiting normally has the same effect. But a process cannot finish exiting while one of its
    /// threads waits for a FUSE daemon that a reaper is keeping alive.
    pub fn shut_down_all() {
        let sockets = REQUEST_SOCKETS.lock().unwrap_or_else(PoisonError::into_inner);
        sockets.iter().filter_map(Weak::upgrade).for_each(|socket| close_requests(&socket));
    }

    /// The reaper's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The namespaces in which the reaper's commands run.
    pub fn namespaces(&self) -> ProcessNamespaces {
        ProcessNamespaces(self.child.id())
    }

    /// Keeps this reaper usable after Ctrl-C, so that it can run cleanup commands.
    pub fn ignore_interrupts(&mut self) {
        self.is_interruptible = false;
    }

    /// Runs a command, and waits until it exits or times out.
    pub fn run(&mut self, spec: &CommandSpec) -> Result<CommandResult, ReaperError> {
        self.request(Some(spec), None)
    }

    /// Like [`Self::run`], and also writes the first `max_bytes` of the output to the file `log`.
    pub fn run_logged(
        &mut self,
        spec: &CommandSpec,
        log: &Path,
        max_bytes: u64,
    ) -> Result<CommandResult, ReaperError> {
        self.request(Some(spec), Some((log.into(), max_bytes)))
    }

    /// Whether any process kept by [`CommandSpec::keep_daemons`] is still running.
    pub fn has_daemons(&self) -> io::Result<bool> {
        Ok(descendants::children(self.child.id())?.iter().any(|(_, is_alive)| *is_alive))
    }

    /// If a signal has killed a kept daemon since the last command, returns how that daemon ended.
    pub fn killed_daemon(&self) -> io::Result<Option<ProcessExit>> {
        let dead =
            descendants::children(self.child.id())?.into_iter().filter(|(_, is_alive)| !is_alive);
        Ok(dead
            .filter_map(|(pid, _)| descendants::zombie_exit(pid))
            .find(|exit| exit.is_abnormal()))
    }

    /// Kills the processes kept by [`CommandSpec::keep_daemons`].
    pub fn kill_daemons(&mut self) -> Result<(), ReaperError> {
        self.request(None, None)
    }

    fn request<T: DeserializeOwned>(
        &mut self,
        spec: Option<&CommandSpec>,
        log: Option<OutputLog>,
    ) -> Result<T, ReaperError> {
        let request = serde_json::to_string(&(spec, log)).map_err(io::Error::from)? + "\n";
        (&*self.requests).write_all(request.as_bytes())?;
        self.read_reply(Some(
            spec.map_or(KILL_TIMEOUT, |spec| spec.timeout.saturating_add(KILL_TIMEOUT)),
        ))
    }

    fn read_reply<T: DeserializeOwned>(
        &mut self,
        timeout: Option<Duration>,
    ) -> Result<T, ReaperError> {
        let mut poll_fds = vec![PollFd::new(self.replies.get_ref(), PollFlags::IN)];
        poll_fds.extend(
            interrupt::poll_fd()
                .filter(|_| self.is_interruptible)
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
        );
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        self.is_stuck |= rustix::io::retry_on_intr(|| poll(&mut poll_fds, timeout.as_ref()))
            .map_err(io::Error::from)?
            == 0;
        if self.is_stuck {
            return Err(ReaperError::Unkillable);
        }
        if self.is_interruptible && interrupt::is_requested() {
            return Err(ReaperError::Interrupted);
        }
        let mut line = String::new();
        self.replies.read_line(&mut line)?;
        serde_json::from_str::<Result<T, String>>(&line)
            .map_err(io::Error::from)?
            .map_err(ReaperError::RequestFailed)
    }
}

fn close_requests(socket: &UnixStream) {
    // `shutdown` fails only if the reaper has already exited.
    let _ = socket.shutdown(Shutdown::Write);
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // On end of input the reaper kills its descendants and exits, which closes the reply pipe.
        close_requests(&self.requests);
        let mut hangup = [PollFd::new(self.replies.get_ref(), PollFlags::empty())];
        let timeout =
            Timespec::try_from(if self.is_stuck { Duration::ZERO } else { KILL_TIMEOUT }).ok();
        if rustix::io::retry_on_intr(|| poll(&mut hangup, timeout.as_ref())) == Ok(1) {
            let _ = self.child.wait();
        }
    }
}
