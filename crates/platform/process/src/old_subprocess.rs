//! Runs work that may hang in a driver in a child process, which can be killed and abandoned.
//!
//! The child reads its plan as one line of JSON on stdin, and writes one line of JSON per message.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use brownout_sys::{ProcessExit, helper_command};
use serde::Serialize;
use serde::de::DeserializeOwned;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long to wait for a child to exit. A thread that is stuck in a driver can block it forever.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// The parent's handle to a child process that sends messages of type `M`.
pub struct OldSubprocess<M> {
    child: Child,
    messages: Receiver<io::Result<M>>,
}

impl<M: DeserializeOwned + Send + 'static> OldSubprocess<M> {
    /// Spawns the hidden subcommand `helper`, and sends it `plan`.
    pub fn spawn(helper: &str, plan: &impl Serialize) -> io::Result<Self> {
        // The child does not inherit our stdout or stderr, so a hung child cannot hold them open.
        // Its own process group shields it from Ctrl-C. It exits when its stdin closes.
        let (reader, writer) = io::pipe()?;
        let mut command = helper_command(helper);
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let (child, (sender, messages)) = (command.spawn()?, sync_channel(256));
        drop(command);
        std::thread::Builder::new().spawn(move || {
            let mut lines = BufReader::new(reader)
                .lines()
                .map_while(Result::ok)
                .filter(|line| !line.is_empty());
            while let Some(line) = lines.next() {
                let parse_error =
                    |_| io::Error::other(format!("{line} {}", lines.next().unwrap_or_default()));
                if sender.send(serde_json::from_str(&line).map_err(parse_error)).is_err() {
                    break;
                }
            }
        })?;
        let mut subprocess = Self { child, messages };
        subprocess.send(&serde_json::to_string(plan)?);
        Ok(subprocess)
    }

    /// Writes `line` to the child's stdin.
    pub fn send(&mut self, line: &str) {
        if let Some(stdin) = &mut self.child.stdin {
            // If the child has exited, `receive` reports that.
            let _ = stdin.write_all(format!("{line}\n").as_bytes());
        }
    }

    /// Waits briefly for the child's next message. Fails if the child has exited.
    pub fn receive(&mut self) -> io::Result<Option<M>> {
        match self.messages.recv_timeout(POLL_INTERVAL) {
            Ok(message) => Ok(Some(message?)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                let exit = self
                    .kill()
                    .map_or("closed its output and cannot be killed".to_owned(), |exit| {
                        exit.to_string()
                    });
                Err(io::Error::other(format!("it {exit}")))
            }
        }
    }

    /// Closes the child's stdin and gives it time to exit, then kills it if necessary.
    pub fn shut_down(&mut self) -> Option<ProcessExit> {
        drop(self.child.stdin.take());
        self.wait().or_else(|| self.kill())
    }

    /// Kills the child. Returns `None` if it is stuck and has not exited.
    pub fn kill(&mut self) -> Option<ProcessExit> {
        // `kill` fails only if the child has already been reaped.
        let _ = self.child.kill();
        self.wait()
    }

    fn wait(&mut self) -> Option<ProcessExit> {
        let started = Instant::now();
        while started.elapsed() < KILL_TIMEOUT {
            match self.child.try_wait() {
                Ok(None) => std::thread::sleep(Duration::from_millis(2)),
                ended => return ended.ok().flatten().map(Into::into),
            }
        }
        None
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

impl<M> Drop for OldSubprocess<M> {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}
