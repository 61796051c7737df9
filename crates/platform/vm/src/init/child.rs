//! Runs the children of the guest's init. Init inherits every orphan, so one thread reaps them all.

use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use brownout_process::CapturedOutput;
use brownout_sys::ProcessExit;
use parking_lot::Mutex;
use rustix::process::{Pid, WaitOptions, wait};

use super::send;
use crate::protocol::GuestResponse;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The pid of the most recently spawned child, and the channel that receives its exit status.
type AwaitedChild = Option<(Pid, Sender<ProcessExit>)>;

pub(super) struct InitChildren {
    awaited: Arc<Mutex<AwaitedChild>>,
    stdin: Option<ChildStdin>,
}

impl InitChildren {
    pub(super) fn start_reaping() -> io::Result<Self> {
        let awaited = Arc::new(Mutex::new(AwaitedChild::None));
        let shared = Arc::clone(&awaited);
        std::thread::Builder::new().spawn(move || {
            loop {
                let Ok(Some((pid, status))) = wait(WaitOptions::empty()) else {
                    std::thread::sleep(POLL_INTERVAL);
                    continue;
                };
                let mut awaited = shared.lock();
                if let Some((_, waiter)) = awaited.take_if(|(child, _)| *child == pid) {
                    // The receiver may have been dropped.
                    let _ = waiter.send(ExitStatus::from_raw(status.as_raw()).into());
                }
            }
        })?;
        Ok(Self { awaited, stdin: None })
    }

    fn spawn(&mut self, command: &mut Command) -> io::Result<(PipeReader, Receiver<ProcessExit>)> {
        let (reader, writer) = io::pipe()?;
        let (sender, exit) = channel();
        let mut awaited = self.awaited.lock();
        let child =
            command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn();
        // `command` holds the pipe's write end, which would keep the reader from seeing EOF.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = child?;
        *awaited = Some((Pid::from_child(&child), sender));
        self.stdin = child.stdin.take();
        Ok((reader, exit))
    }

    /// Runs `command` until it exits, and returns its status and output. It may leave a daemon
    /// running.
    pub(super) fn run(&mut self, command: &mut Command) -> io::Result<(ProcessExit, String)> {
        let (mut reader, exit) = self.spawn(command)?;
        self.stdin = None;
        let printed = std::thread::Builder::new().spawn(move || {
            let mut output = CapturedOutput::default();
            io::copy(&mut reader, &mut output).map(|_| output.text())
        })?;
        let exit = exit.recv().map_err(io::Error::other)?;
        if !exit.is_success() {
            std::thread::sleep(POLL_INTERVAL);
        }
        let output = printed.is_finished().then(|| printed.join().ok()).flatten().transpose()?;
        Ok((exit, output.unwrap_or_default()))
    }

    /// Spawns `command`, and forwards each line of its output to the host, then its exit status.
    pub(super) fn start(&mut self, command: &mut Command) -> io::Result<()> {
        let (reader, exit) = self.spawn(command)?;
        let forward = move || {
            for line in BufReader::new(reader).split(b'\n') {
                send(&GuestResponse::Line(String::from_utf8_lossy(&line?).into_owned()))?;
            }
            send(&GuestResponse::Exited(exit.recv().map_err(io::Error::other)?))
        };
        std::thread::Builder::new().spawn(forward).map(drop)
    }

    /// Writes `line` to the most recent child's stdin. `None` closes its stdin.
    pub(super) fn write_stdin(&mut self, line: Option<String>) {
        match line.zip(self.stdin.as_mut()) {
            // If the child has exited, the host learns that from its exit status.
            Some((line, stdin)) => drop(stdin.write_all((line + "\n").as_bytes())),
            None => self.stdin = None,
        }
    }
}
