//! The transport to a child process on this machine, with the detection of a hang.

use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use brownout_sys::{ProcessExit, helper_command, interrupt};
use rustix::process::{Pid, Signal, kill_process};

use crate::parent::HEARTBEAT_INTERVAL;
use crate::{ChildStopReason, PollResult, SubprocessError, Transport};

/// The longest that one poll waits.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long to wait for a child to exit. A thread that is stuck in a driver prevents the exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A child process on this machine. Dropping the handle kills the child, without waiting for it.
///
/// The child shares no descriptor with this process, so whoever reads brownout's output sees its
/// end even if the child is stuck.
#[derive(Debug)]
pub struct LocalProcess {
    /// The child counts as hung after this long with no output. `None` allows any silence.
    pub timeout: Option<Duration>,
    /// Whether polling continues after Ctrl-C, as it must during clean-up.
    pub ignores_interrupts: bool,
    /// False for a child that must be left to clean up after itself.
    pub(crate) kills_on_drop: bool,
    child: Child,
    stdin: Arc<UnixStream>,
    /// The child's stdout and stderr.
    output: BufReader<PipeReader>,
    partial_line: Vec<u8>,
    /// The time spent polling since the last line. It is a sum of poll intervals and not a reading
    /// of the clock, so that a suspended machine or a stopped brownout is not taken for a hang.
    silence: Duration,
}

impl LocalProcess {
    /// Starts the hidden command `job`, in a process group of its own so that it ignores Ctrl-C.
    pub fn spawn(job: &str, timeout: Option<Duration>) -> io::Result<Self> {
        let mut command = helper_command(job);
        command.process_group(0);
        Self::spawn_command(command, timeout)
    }

    /// Starts `command`, with its standard streams connected to this process.
    pub fn spawn_command(mut command: Command, timeout: Option<Duration>) -> io::Result<Self> {
        let (output, child_output) = io::pipe()?;
        let (stdin, child_stdin) = UnixStream::pair()?;
        command.stdin(OwnedFd::from(child_stdin));
        let child = command.stdout(child_output.try_clone()?).stderr(child_output).spawn()?;
        tracing::debug!(pid = child.id(), job = ?command.get_args().next(), "started a child");
        Ok(Self {
            timeout,
            ignores_interrupts: false,
            kills_on_drop: true,
            child,
            stdin: Arc::new(stdin),
            output: BufReader::with_capacity(1 << 16, output),
            partial_line: Vec::new(),
            silence: Duration::ZERO,
        })
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A handle with which another thread can close the child's stdin.
    pub(crate) fn stdin_handle(&self) -> Weak<UnixStream> {
        Arc::downgrade(&self.stdin)
    }

    /// Asks the child to exit, and kills it if it does not. Returns `None` if it is stuck.
    pub fn shut_down(&mut self) -> Option<ProcessExit> {
        self.close_and_wait(EXIT_TIMEOUT).or_else(|| self.kill())
    }

    /// Sends SIGTERM to the child, unless it has exited.
    pub fn terminate(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            // The child keeps its id until it is reaped, so the signal cannot fail or go astray.
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        }
    }

    /// Kills the child. Returns `None` if it is stuck in the kernel and has not exited.
    pub fn kill(&mut self) -> Option<ProcessExit> {
        // This fails only if the child has already been reaped.
        let _ = self.child.kill();
        self.close_and_wait(EXIT_TIMEOUT)
    }

    /// Closes the child's stdin, which asks it to exit, and waits up to `timeout` for the exit.
    pub fn close_and_wait(&mut self, timeout: Duration) -> Option<ProcessExit> {
        // This fails only if the child has already closed its end.
        let _ = self.stdin.shutdown(Shutdown::Write);
        let started = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(Some(status)) => return Some(status.into()),
                Ok(None) if started.elapsed() < timeout => {}
                Ok(None) | Err(_) => return None,
            }
            // Discard further output, so that a full pipe cannot keep the child from exiting.
            if self.wait_readable(Duration::from_millis(2), false).is_ok_and(|ready| ready) {
                match self.output.fill_buf().map(<[u8]>::len) {
                    Ok(len @ 1..) => self.output.consume(len),
                    _ => std::thread::sleep(Duration::from_micros(100)),
                }
            }
        }
    }

    /// Waits up to `timeout` until a read of the child's output would not block.
    fn wait_readable(&self, timeout: Duration, wakes_on_interrupt: bool) -> io::Result<bool> {
        if !self.output.buffer().is_empty() {
            return Ok(true);
        }
        let interrupt = interrupt::poll_fd().filter(|_| wakes_on_interrupt);
        let fds = [self.output.get_ref().as_fd()].into_iter().chain(interrupt);
        Ok(brownout_sys::wait_readable(fds, timeout)?[0])
    }
}

impl Transport for LocalProcess {
    type Error = SubprocessError;

    fn send_line(&mut self, line: &str) {
        self.silence = Duration::ZERO;
        // If the child has exited, the next poll reports that.
        let _ = (&*self.stdin).write_all(format!("{line}\n").as_bytes());
    }

    fn poll_line(&mut self) -> Result<PollResult, SubprocessError> {
        let is_readable = self.wait_readable(POLL_INTERVAL, !self.ignores_interrupts)?;
        if !self.ignores_interrupts && interrupt::is_requested() {
            return Err(SubprocessError::Interrupted);
        }
        if !is_readable {
            self.silence += POLL_INTERVAL;
            // A heartbeat is sent up to one interval after the progress that it reports.
            let overdue = self.silence.saturating_sub(HEARTBEAT_INTERVAL);
            if self.timeout.is_some_and(|timeout| overdue > timeout) {
                tracing::debug!(pid = self.id(), silence = ?self.silence, "a child has hung");
                return Ok(PollResult::Stopped(ChildStopReason::Hung { pid: self.id() }));
            }
            return Ok(PollResult::Idle);
        }
        // Take only what is already available, because the rest of a line may never come.
        let mut available = self.output.fill_buf()?;
        let len = available.read_until(b'\n', &mut self.partial_line)?;
        self.output.consume(len);
        if len == 0 && self.partial_line.is_empty() {
            let stop = match self.shut_down() {
                Some(exit) => ChildStopReason::Exited(exit),
                None => ChildStopReason::Hung { pid: self.id() },
            };
            tracing::debug!(pid = self.id(), ?stop, "a child has closed its output");
            return Ok(PollResult::Stopped(stop));
        }
        if len > 0 && self.partial_line.pop_if(|byte| *byte == b'\n').is_none() {
            return Ok(PollResult::Idle);
        }
        self.silence = Duration::ZERO;
        let line = String::from_utf8_lossy(&self.partial_line).into_owned();
        self.partial_line.clear();
        Ok(PollResult::Line(line))
    }
}

impl Drop for LocalProcess {
    fn drop(&mut self) {
        if self.kills_on_drop {
            // This fails only if the child has already been reaped.
            let _ = self.child.kill();
            // A child that is stuck in a driver cannot exit, so the wait is brief.
            self.close_and_wait(POLL_INTERVAL * 4);
        }
    }
}
