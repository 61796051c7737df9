//! The process that touches the filesystem. It has a working directory, a umask and an identity of its own, and may hang for good.

mod measure;
mod shrink;
mod trial;
mod yard;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::LazyLock;

use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;

use self::trial::Kept;
use crate::call::Data;
use crate::cases::{self, Case};
use crate::identity::Credentials;
use crate::protocol::{Greeting, Ground, Request};
use crate::pulse::Pulse;

/// The hidden subcommand that runs [`serve`].
pub const WORKER: &str = "__posix";

pub(crate) static CASES: LazyLock<Vec<Case>> = LazyLock::new(cases::all);

struct Worker {
    me: Credentials,
    pulse: Pulse,
    /// How many directories it has made for trials.
    made: u64,
    /// By directory.
    kept: HashMap<OsString, Kept>,
}

/// Answers the requests on stdin, until there are no more.
pub fn serve() -> io::Result<()> {
    let mut lines = io::stdin().lines();
    let Greeting { pulse, namespaces } =
        serde_json::from_str(&lines.next().ok_or(io::ErrorKind::UnexpectedEof)??)?;
    let pulse = Pulse::create(pulse.as_ref())?;
    namespaces.map_or(Ok(()), brownout_sys::Namespaces::join)?;
    std::thread::spawn(|| {
        // They are made while the first request is awaited.
        let _ = (Data { start: 0, len: 0 }.bytes(), CASES.len());
        exit_when_orphaned();
    });
    rustix::process::umask(rustix::fs::Mode::empty());
    let mut worker = Worker { me: Credentials::own()?, pulse, made: 0, kept: HashMap::new() };
    for line in lines {
        worker.answer(serde_json::from_str(&line?)?)?;
    }
    Ok(())
}

/// The kernel's own notice of a parent's death is cancelled by a change of identity.
fn exit_when_orphaned() {
    let stdin = io::stdin();
    let _ =
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&stdin, PollFlags::empty())], None));
    std::process::exit(0);
}

/// Leaves the filesystem, so that it can be unmounted, and replies.
fn reply(answer: impl Serialize) -> io::Result<()> {
    std::env::set_current_dir("/")?;
    io::stdout().write_all((serde_json::to_string(&answer)? + "\n").as_bytes())
}

impl Worker {
    fn answer(&mut self, request: Request<Ground>) -> io::Result<()> {
        let in_words = |error: io::Error| error.to_string();
        match request {
            Request::Open { dir, sandbox } => reply(self.open(dir.as_ref(), sandbox.as_ref())),
            Request::Remove(dir) => reply(self.remove(dir.as_ref()).map_err(in_words)),
            Request::RemoveAbandoned(own) => {
                // The cases report a filesystem that cannot list or remove files.
                let _ = self.remove_abandoned(own.as_ref());
                reply(())
            }
            Request::Exists(path) => {
                self.pulse.announce("stat of the sandbox");
                reply(Path::new(&path).try_exists().map_err(in_words))
            }
            Request::MakeDir(dir) => reply(self.make_dir(dir.as_ref(), 0o755).map_err(in_words)),
            Request::Examine(ground) => reply(self.examine(&ground)),
            Request::Try(ground, item, leave) => reply(self.attempt(&ground, &item, leave)),
            Request::Recheck(ground, dir, leave) => reply(self.recheck(&ground, dir, leave)),
            Request::Shrink(ground, defect) => reply(self.shrink(&ground, *defect)),
        }
    }
}
