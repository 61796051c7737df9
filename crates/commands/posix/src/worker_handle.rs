//! Starts worker processes, sends them requests, and detects when they hang or die.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use brownout_sys::{ProcessExit, ProcessNamespaces, interrupt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::heartbeat::{self, MonotonicTime};
use crate::protocol::{PosixRequest, TestEnv, WorkerConfig};
use crate::{Error, WORKER};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A worker hung or was killed during a request, and cannot be used again.
#[derive(Clone, Debug)]
pub(crate) struct WorkerFailure {
    /// The call that the worker was making.
    pub(crate) call: String,
    pub(crate) exit: ProcessExit,
    pub(crate) since: MonotonicTime,
}

impl WorkerFailure {
    pub(crate) fn is_hang(&self) -> bool {
        matches!(self.exit, ProcessExit::TimedOut(_))
    }
}

impl std::fmt::Display for WorkerFailure {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.exit {
            ProcessExit::TimedOut(timeout) => {
                write!(out, "{} hung: it did not return within {timeout:.0?}", self.call)
            }
            exit => write!(out, "the calling process {exit} during {}", self.call),
        }
    }
}

/// The main process's handle to a worker. It starts the process on first use, and again after a
/// failure.
pub(crate) struct WorkerHandle {
    scratch: PathBuf,
    namespaces: Option<ProcessNamespaces>,
    /// The time after which a call is considered hung.
    pub(crate) timeout: Duration,
    /// Whether requests continue after Ctrl-C, as cleanup requires.
    pub(crate) ignores_interrupt: bool,
    process: Option<WorkerProcess>,
}

struct WorkerProcess {
    child: Child,
    replies: BufReader<ChildStdout>,
    heartbeat: PathBuf,
    stderr: PathBuf,
}

impl WorkerHandle {
    pub(crate) fn new(
        scratch: &Path,
        namespaces: Option<ProcessNamespaces>,
        timeout: Duration,
    ) -> Self {
        Self {
            scratch: scratch.to_owned(),
            namespaces,
            timeout,
            ignores_interrupt: false,
            process: None,
        }
    }

    /// Starts the process now, so that it is ready for the first request. If that fails, the
    /// request reports the error.
    pub(crate) fn started(self) -> Self {
        Self { process: WorkerProcess::start(&self.scratch, self.namespaces).ok(), ..self }
    }

    pub(crate) fn request<T: DeserializeOwned>(
        &mut self,
        request: &PosixRequest<&TestEnv>,
    ) -> Result<Result<T, WorkerFailure>, Error> {
        let failed = |error: io::Error| Error::Worker(error.to_string());
        let mut process = self
            .process
            .take()
            .map_or_else(|| WorkerProcess::start(&self.scratch, self.namespaces), Ok)
            .map_err(failed)?;
        let failure = |process: &WorkerProcess, exit: ProcessExit| {
            let (since, call) = heartbeat::read(&process.heartbeat);
            Ok(Err(WorkerFailure { call, exit, since }))
        };
        // If the worker has exited, reading the response reports how.
        let _ = process.send(request);
        if !process.wait(self.timeout, self.ignores_interrupt)? {
            return failure(&process, ProcessExit::TimedOut(self.timeout));
        }
        let mut line = String::new();
        if process.replies.read_line(&mut line).map_err(failed)? == 0 {
            return match process.child.wait().map_err(failed)?.into() {
                exit @ ProcessExit::Signalled(
                    libc::SIGBUS | libc::SIGSEGV | libc::SIGXFSZ | libc::SIGKILL,
                ) => failure(&process, exit),
                exit => Err(Error::Worker(format!(
                    "it {exit}: {}",
                    fs::read_to_string(&process.stderr).map_err(failed)?.trim()
                ))),
            };
        }
        self.process = Some(process);
        serde_json::from_str(&line).map(Ok).map_err(|error| failed(error.into()))
    }
}

impl WorkerProcess {
    fn start(scratch: &Path, namespaces: Option<ProcessNamespaces>) -> io::Result<Self> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let [heartbeat, stderr] =
            ["pulse", "stderr"].map(|name| scratch.join(format!("{name}-{number}")));
        let mut command = brownout_sys::helper_command(WORKER);
        // Use a separate process group, so that Ctrl-C does not kill the worker and look like a
        // crash.
        command
            .process_group(0)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&stderr)?);
        let mut child = command.spawn()?;
        let replies = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut process = Self { child, replies, heartbeat, stderr };
        process.send(&WorkerConfig { heartbeat: process.heartbeat.clone().into(), namespaces })?;
        Ok(process)
    }

    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.child
            .stdin
            .as_mut()
            .ok_or(io::ErrorKind::BrokenPipe)?
            .write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    /// Waits for a response. Returns false if the heartbeat stops for `timeout` first.
    fn wait(&self, timeout: Duration, ignores_interrupt: bool) -> Result<bool, Error> {
        let (mut beat, mut stalled, step) =
            (MonotonicTime::default(), Duration::ZERO, POLL_INTERVAL.min(timeout));
        let mut waits = vec![PollFd::new(self.replies.get_ref(), PollFlags::IN)];
        waits.extend(
            interrupt::poll_fd()
                .filter(|_| !ignores_interrupt)
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
        );
        // Count polling intervals rather than elapsed time, so that suspending the machine does not
        // look like a hang.
        while stalled < timeout {
            let ready = rustix::io::retry_on_intr(|| {
                poll(&mut waits, Timespec::try_from(step).ok().as_ref())
            });
            match ready.map_err(|error| Error::Worker(error.to_string()))? {
                _ if interrupt::is_requested() && !ignores_interrupt => {
                    return Err(Error::Interrupted);
                }
                0 => {}
                _ => return Ok(true),
            }
            let last = std::mem::replace(&mut beat, heartbeat::read(&self.heartbeat).0);
            stalled = if last == beat { stalled + step } else { Duration::ZERO };
        }
        Ok(false)
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        // A process that is blocked on a FUSE daemon cannot die until the daemon answers or exits,
        // so wait only briefly.
        let (_, started) = (self.child.kill(), Instant::now());
        while matches!(self.child.try_wait(), Ok(None)) && started.elapsed() < POLL_INTERVAL {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
