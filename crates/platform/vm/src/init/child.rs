//! The first process's children. Every orphan is one too, so a single thread waits for them all.

use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use brownout_process::Output;
use brownout_sys::Ending;
use rustix::process::{Pid, WaitOptions, wait};

use super::send;
use crate::protocol::Told;

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// The child that we started last, and who wants to know how it ends.
type Awaited = Option<(Pid, Sender<Ending>)>;

pub(super) struct Children {
    awaited: Arc<Mutex<Awaited>>,
    stdin: Option<ChildStdin>,
}

impl Children {
    pub(super) fn adopt() -> io::Result<Self> {
        let awaited = Arc::new(Mutex::new(Awaited::None));
        let shared = Arc::clone(&awaited);
        std::thread::Builder::new().spawn(move || {
            loop {
                let Ok(Some((pid, status))) = wait(WaitOptions::empty()) else {
                    std::thread::sleep(LOOK_EVERY);
                    continue;
                };
                let mut awaited = shared.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some((_, waiter)) = awaited.take_if(|(child, _)| *child == pid) {
                    // Nobody may be waiting any more.
                    let _ = waiter.send(ExitStatus::from_raw(status.as_raw()).into());
                }
            }
        })?;
        Ok(Self { awaited, stdin: None })
    }

    fn spawn(&mut self, command: &mut Command) -> io::Result<(PipeReader, Receiver<Ending>)> {
        let ((reader, writer), (sender, ending)) = (io::pipe()?, channel());
        let mut awaited = self.awaited.lock().unwrap_or_else(PoisonError::into_inner);
        let child =
            command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn();
        // The command holds the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = child?;
        (*awaited, self.stdin) = (Some((Pid::from_child(&child), sender)), child.stdin.take());
        Ok((reader, ending))
    }

    /// Runs `command` to its end, and returns what it printed. It may leave a daemon.
    pub(super) fn run(&mut self, command: &mut Command) -> io::Result<(Ending, String)> {
        let (mut reader, ending) = self.spawn(command)?;
        self.stdin = None;
        let printed = std::thread::Builder::new().spawn(move || {
            let mut output = Output::default();
            io::copy(&mut reader, &mut output).map(|_| output.text())
        })?;
        let ending = ending.recv().map_err(io::Error::other)?;
        if !ending.is_success() {
            std::thread::sleep(LOOK_EVERY);
        }
        let said = printed.is_finished().then(|| printed.join().ok()).flatten().transpose()?;
        Ok((ending, said.unwrap_or_default()))
    }

    /// Starts `command`. The host is told each line that it prints, and then how it ended.
    pub(super) fn start(&mut self, command: &mut Command) -> io::Result<()> {
        let (reader, ending) = self.spawn(command)?;
        let pump = move || {
            for line in BufReader::new(reader).split(b'\n') {
                send(&Told::Line(String::from_utf8_lossy(&line?).into_owned()))?;
            }
            send(&Told::Ended(ending.recv().map_err(io::Error::other)?))
        };
        std::thread::Builder::new().spawn(pump).map(drop)
    }

    /// Gives the last one a line, or ends its input.
    pub(super) fn say(&mut self, line: Option<String>) {
        match line.zip(self.stdin.as_mut()) {
            // If it has gone, the host is told that.
            Some((line, stdin)) => drop(stdin.write_all((line + "\n").as_bytes())),
            None => self.stdin = None,
        }
    }
}
