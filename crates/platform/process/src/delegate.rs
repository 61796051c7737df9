//! A process that does work which may hang in a driver, and that is ended without being waited for.
//!
//! It reads its plan as one line of JSON on stdin, and writes a line of JSON for each message.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use brownout_sys::{Ending, helper_command};
use serde::Serialize;
use serde::de::DeserializeOwned;

const TICK: Duration = Duration::from_millis(50);
/// A thread that is stuck in a driver keeps its process from ending.
const LAST_RITES: Duration = Duration::from_secs(2);

/// Our end of one whose messages are `M`.
pub struct Delegate<M> {
    child: Child,
    messages: Receiver<io::Result<M>>,
}

impl<M: DeserializeOwned + Send + 'static> Delegate<M> {
    /// Starts the hidden command `job`.
    pub fn start(job: &str, plan: &impl Serialize) -> io::Result<Self> {
        // It shares no descriptor with us, so that whoever reads our output sees its end. In a group
        // of its own it does not hear Ctrl-C. It exits when its stdin closes.
        let (reader, writer) = io::pipe()?;
        let mut command = helper_command(job);
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let (child, (sender, messages)) = (command.spawn()?, sync_channel(256));
        drop(command);
        std::thread::Builder::new().spawn(move || {
            let mut lines = BufReader::new(reader)
                .lines()
                .map_while(Result::ok)
                .filter(|line| !line.is_empty());
            while let Some(line) = lines.next() {
                let said =
                    |_| io::Error::other(format!("{line} {}", lines.next().unwrap_or_default()));
                if sender.send(serde_json::from_str(&line).map_err(said)).is_err() {
                    break;
                }
            }
        })?;
        let mut delegate = Self { child, messages };
        delegate.say(&serde_json::to_string(plan)?);
        Ok(delegate)
    }

    /// Sends it a line.
    pub fn say(&mut self, line: &str) {
        if let Some(stdin) = &mut self.child.stdin {
            // If it has gone, `hear` says so.
            let _ = stdin.write_all(format!("{line}\n").as_bytes());
        }
    }

    /// The next message, if one comes soon.
    pub fn hear(&mut self) -> io::Result<Option<M>> {
        match self.messages.recv_timeout(TICK) {
            Ok(message) => Ok(Some(message?)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                let ending =
                    self.end().map_or("has stopped".to_owned(), |ending| ending.to_string());
                Err(io::Error::other(format!("it {ending}")))
            }
        }
    }

    /// As [`Self::end`], once it has had a moment to go by itself.
    pub fn dismiss(&mut self) -> Option<Ending> {
        drop(self.child.stdin.take());
        self.wait().or_else(|| self.end())
    }

    /// Kills it, and says how it ended if it has.
    pub fn end(&mut self) -> Option<Ending> {
        // That fails only if it has been waited for already.
        let _ = self.child.kill();
        self.wait()
    }

    fn wait(&mut self) -> Option<Ending> {
        let started = Instant::now();
        while started.elapsed() < LAST_RITES {
            match self.child.try_wait() {
                Ok(None) => std::thread::sleep(Duration::from_millis(2)),
                ended => return ended.ok().flatten().map(Into::into),
            }
        }
        None
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

impl<M> Drop for Delegate<M> {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}
