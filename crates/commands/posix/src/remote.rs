//! The suite's end of a worker.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use brownout_sys::{Ending, Namespaces, interrupt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::{Greeting, Ground, Request};
use crate::pulse::{self, Moment};
use crate::{Error, WORKER};

const LOOK_EVERY: Duration = Duration::from_millis(200);

/// A worker stopped in the middle of a request, and is of no more use.
#[derive(Clone, Debug)]
pub(crate) struct Lapse {
    /// What it was doing.
    pub(crate) call: String,
    pub(crate) ending: Ending,
    pub(crate) since: Moment,
}

impl Lapse {
    pub(crate) fn is_hang(&self) -> bool {
        matches!(self.ending, Ending::TimedOut(_))
    }
}

impl std::fmt::Display for Lapse {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.ending {
            Ending::TimedOut(limit) => {
                write!(out, "{} hung: it had not returned after {limit:.0?}", self.call)
            }
            ending => write!(out, "the caller {ending} in {}", self.call),
        }
    }
}

/// Starts a worker when one is needed, and another after a lapse.
pub(crate) struct Remote {
    scratch: PathBuf,
    namespaces: Option<Namespaces>,
    /// How long one call may take.
    pub(crate) limit: Duration,
    /// Whether it goes on after Ctrl-C.
    pub(crate) is_clearing_up: bool,
    process: Option<Process>,
}

struct Process {
    child: Child,
    replies: BufReader<ChildStdout>,
    pulse: PathBuf,
    stderr: PathBuf,
}

impl Remote {
    pub(crate) fn new(scratch: &Path, namespaces: Option<Namespaces>, limit: Duration) -> Self {
        Self {
            scratch: scratch.to_owned(),
            namespaces,
            limit,
            is_clearing_up: false,
            process: None,
        }
    }

    /// Starts its worker now, so that it is ready by the first request. If that fails, the request will.
    pub(crate) fn ahead(self) -> Self {
        Self { process: Process::start(&self.scratch, self.namespaces).ok(), ..self }
    }

    pub(crate) fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request<&Ground>,
    ) -> Result<Result<T, Lapse>, Error> {
        let failed = |error: io::Error| Error::Worker(error.to_string());
        let mut process = self
            .process
            .take()
            .map_or_else(|| Process::start(&self.scratch, self.namespaces), Ok)
            .map_err(failed)?;
        let lapse = |process: &Process, ending: Ending| {
            let (since, call) = pulse::read(&process.pulse);
            Ok(Err(Lapse { call, ending, since }))
        };
        // If it has gone, the reply says how.
        let _ = process.send(request);
        if !process.wait(self.limit, self.is_clearing_up)? {
            return lapse(&process, Ending::TimedOut(self.limit));
        }
        let mut line = String::new();
        if process.replies.read_line(&mut line).map_err(failed)? == 0 {
            return match process.child.wait().map_err(failed)?.into() {
                ending @ Ending::Signalled(
                    libc::SIGBUS | libc::SIGSEGV | libc::SIGXFSZ | libc::SIGKILL,
                ) => lapse(&process, ending),
                ending => Err(Error::Worker(format!(
                    "it {ending}: {}",
                    fs::read_to_string(&process.stderr).map_err(failed)?.trim()
                ))),
            };
        }
        self.process = Some(process);
        serde_json::from_str(&line).map(Ok).map_err(|error| failed(error.into()))
    }
}

impl Process {
    fn start(scratch: &Path, namespaces: Option<Namespaces>) -> io::Result<Self> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let [pulse, stderr] =
            ["pulse", "stderr"].map(|name| scratch.join(format!("{name}-{number}")));
        let mut command = brownout_sys::helper_command(WORKER);
        // In a group of its own, so that Ctrl-C is not taken for a crash.
        command
            .process_group(0)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&stderr)?);
        let mut child = command.spawn()?;
        let replies = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut process = Self { child, replies, pulse, stderr };
        process.send(&Greeting { pulse: process.pulse.clone().into(), namespaces })?;
        Ok(process)
    }

    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.child
            .stdin
            .as_mut()
            .ok_or(io::ErrorKind::BrokenPipe)?
            .write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    /// Says whether a reply came before the pulse had stood still for `limit`.
    fn wait(&self, limit: Duration, is_clearing_up: bool) -> Result<bool, Error> {
        let (mut beat, mut still, step) =
            (Moment::default(), Duration::ZERO, LOOK_EVERY.min(limit));
        let mut waits = vec![PollFd::new(self.replies.get_ref(), PollFlags::IN)];
        waits.extend(
            interrupt::descriptor()
                .filter(|_| !is_clearing_up)
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
        );
        // Time is counted in steps, so that a machine that was suspended has not hung.
        while still < limit {
            let ready = rustix::io::retry_on_intr(|| {
                poll(&mut waits, Timespec::try_from(step).ok().as_ref())
            });
            match ready.map_err(|error| Error::Worker(error.to_string()))? {
                _ if interrupt::requested() && !is_clearing_up => return Err(Error::Interrupted),
                0 => {}
                _ => return Ok(true),
            }
            let last = std::mem::replace(&mut beat, pulse::read(&self.pulse).0);
            still = if last == beat { still + step } else { Duration::ZERO };
        }
        Ok(false)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // One that waits for a daemon cannot die until that answers or dies, so it is not waited for long.
        let (_, started) = (self.child.kill(), Instant::now());
        while matches!(self.child.try_wait(), Ok(None)) && started.elapsed() < LOOK_EVERY {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
