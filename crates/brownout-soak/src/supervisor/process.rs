//! The engine's process, which is ended without being waited for.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use crate::message::Message;
use crate::options::Plan;
use crate::{ENGINE, Error};

const TICK: Duration = Duration::from_millis(50);
/// A thread that is stuck in a driver keeps its process from ending.
const LAST_RITES: Duration = Duration::from_secs(2);

pub(super) struct Engine {
    child: Child,
    messages: Receiver<io::Result<Message>>,
}

impl Engine {
    pub(super) fn start(plan: &Plan) -> Result<Self, Error> {
        // It shares no descriptor with us, so that whoever reads our output sees its end. In a group
        // of its own it does not hear Ctrl-C. It exits when its stdin closes.
        let (reader, writer) = io::pipe()?;
        let mut command = brownout_sys::helper_command(ENGINE);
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
        let mut engine = Self { child, messages };
        engine.say(&serde_json::to_string(plan).map_err(io::Error::from)?);
        Ok(engine)
    }

    pub(super) fn say(&mut self, line: &str) {
        if let Some(stdin) = &mut self.child.stdin {
            // If it has gone, `hear` says so.
            let _ = stdin.write_all(format!("{line}\n").as_bytes());
        }
    }

    /// The next message, if one comes soon.
    pub(super) fn hear(&mut self) -> Result<Option<Message>, Error> {
        match self.messages.recv_timeout(TICK) {
            Ok(message) => Ok(Some(message?)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                let ending =
                    self.end().map_or("has stopped".to_owned(), |ending| ending.to_string());
                Err(io::Error::other(format!("it {ending}")).into())
            }
        }
    }

    /// Kills it, and says how it ended if it has.
    pub(super) fn end(&mut self) -> Option<brownout_sys::Ending> {
        // That fails only if it has been waited for already.
        let (_, started) = (self.child.kill(), Instant::now());
        while started.elapsed() < LAST_RITES {
            match self.child.try_wait() {
                Ok(None) => std::thread::sleep(Duration::from_millis(2)),
                ended => return ended.ok().flatten().map(Into::into),
            }
        }
        None
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}
