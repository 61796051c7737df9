//! The worker process, which makes every call on the filesystem under test. It is a separate
//! process because it changes its working directory, umask and user, and may hang forever.

mod directories;
mod measure;
mod run_item;
mod shrink;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::LazyLock;

use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;

use self::run_item::SavedSession;
use crate::call::TestData;
use crate::cases::{self, PosixCase};
use crate::heartbeat::HeartbeatPage;
use crate::identity::Credentials;
use crate::protocol::{PosixRequest, TestEnv, WorkerConfig};

/// The hidden subcommand that runs [`serve`].
pub const WORKER: &str = "__posix";

pub(crate) static CASES: LazyLock<Vec<PosixCase>> = LazyLock::new(cases::all);

/// The state of a worker process.
struct PosixWorker {
    invoker: Credentials,
    heartbeat: HeartbeatPage,
    /// A counter that makes the names of this worker's directories unique.
    name_counter: u64,
    /// The sessions whose files await verification after a remount, by directory.
    saved_sessions: HashMap<OsString, SavedSession>,
}

/// Runs a worker: answers the requests on stdin until it is closed.
pub fn serve() -> io::Result<()> {
    let mut lines = io::stdin().lines();
    let WorkerConfig { heartbeat, namespaces } =
        serde_json::from_str(&lines.next().ok_or(io::ErrorKind::UnexpectedEof)??)?;
    let heartbeat = HeartbeatPage::create(heartbeat.as_ref())?;
    namespaces.map_or(Ok(()), brownout_sys::ProcessNamespaces::join)?;
    std::thread::spawn(|| {
        // Build the test pattern and the cases while the first request is awaited.
        let _ = (TestData { start: 0, len: 0 }.bytes(), CASES.len());
        exit_when_orphaned();
    });
    rustix::process::umask(rustix::fs::Mode::empty());
    let mut worker = PosixWorker {
        invoker: Credentials::current()?,
        heartbeat,
        name_counter: 0,
        saved_sessions: HashMap::new(),
    };
    for line in lines {
        worker.handle(serde_json::from_str(&line?)?)?;
    }
    Ok(())
}

/// Exits when the parent closes stdin. `PR_SET_PDEATHSIG` would not work, because switching users
/// clears it.
fn exit_when_orphaned() {
    let stdin = io::stdin();
    let _ =
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&stdin, PollFlags::empty())], None));
    std::process::exit(0);
}

/// Leaves the filesystem, so that it can be unmounted, and then sends `response`.
fn respond(response: impl Serialize) -> io::Result<()> {
    std::env::set_current_dir("/")?;
    io::stdout().write_all((serde_json::to_string(&response)? + "\n").as_bytes())
}

impl PosixWorker {
    fn handle(&mut self, request: PosixRequest<TestEnv>) -> io::Result<()> {
        let to_message = |error: io::Error| error.to_string();
        match request {
            PosixRequest::CreateSandbox { dir, sandbox } => {
                respond(self.create_sandbox(dir.as_ref(), sandbox.as_ref()))
            }
            PosixRequest::Remove(dir) => respond(self.remove(dir.as_ref()).map_err(to_message)),
            PosixRequest::RemoveAbandoned(own) => {
                // The cases report a filesystem that cannot list or remove files.
                let _ = self.remove_abandoned(own.as_ref());
                respond(())
            }
            PosixRequest::Exists(path) => {
                self.heartbeat.begin_call("stat of the sandbox");
                respond(Path::new(&path).try_exists().map_err(to_message))
            }
            PosixRequest::MakeDir(dir) => {
                respond(self.make_dir(dir.as_ref(), 0o755).map_err(to_message))
            }
            PosixRequest::CheckHealth(env) => respond(self.check_health(&env)),
            PosixRequest::Run(env, item, keep) => respond(self.run_item(&env, &item, keep)),
            PosixRequest::Recheck(env, dir, keep) => respond(self.recheck(&env, dir, keep)),
            PosixRequest::Shrink(env, defect) => respond(self.shrink(&env, *defect)),
        }
    }
}
