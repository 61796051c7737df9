//! The worker process, which makes every call on the filesystem under test. It is a separate
//! process because it changes its working directory, umask and user, and may hang forever.

mod directories;
mod measure;
mod run_item;
mod shrink;

use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::LazyLock;
use std::{env, fs, io};

use brownout_process::ParentConnection;

use self::run_item::ItemRunner;
use crate::call::TestData;
use crate::call_page::CurrentCallSharedPage;
use crate::cases::{self, PosixCase};
use crate::identity::Credentials;
use crate::protocol::{PosixRequest, PosixResponse, WorkerStartupConfig, WorkerSuccessReply};
use crate::session::RemountCheckState;

/// The hidden subcommand that runs [`serve`].
pub const WORKER: &str = "__posix";

pub(crate) static CASES: LazyLock<Vec<PosixCase>> = LazyLock::new(cases::all);

/// The state of a worker process.
struct PosixWorker {
    invoker: Credentials,
    page: CurrentCallSharedPage,
    /// A counter that makes the names of this worker's directories unique.
    name_counter: u64,
    /// The sessions whose files await verification after a remount, by directory.
    saved_sessions: HashMap<OsString, RemountCheckState>,
}

/// Runs a worker: answers the main process's requests until it disconnects.
pub fn serve() -> io::Result<()> {
    env::set_current_dir("/")?;
    let (parent, config) =
        ParentConnection::<PosixRequest, PosixResponse>::connect::<WorkerStartupConfig>()?;
    let page = CurrentCallSharedPage::create(config.call_page.as_ref())?;
    if let Some(namespaces) = config.namespaces {
        namespaces.join()?;
    }
    parent.start_heartbeat()?;
    // Build the test pattern and the cases while the first request is awaited.
    std::thread::spawn(|| (TestData { start: 0, len: 0 }.bytes(), CASES.len()));
    rustix::process::umask(rustix::fs::Mode::empty());
    let invoker = Credentials::current()?;
    let mut worker = PosixWorker { invoker, page, name_counter: 0, saved_sessions: HashMap::new() };
    while let Some(request) = parent.receive()? {
        let response = worker.handle(request);
        // Leave the filesystem, so that it can be unmounted.
        env::set_current_dir("/")?;
        parent.send(&response);
    }
    Ok(())
}

impl PosixWorker {
    fn handle(&mut self, request: PosixRequest) -> PosixResponse {
        let done = |result: io::Result<()>| {
            result.map(|()| WorkerSuccessReply::Done).map_err(|error| error.to_string())
        };
        let item = |result| Ok(WorkerSuccessReply::Item(Box::new(result)));
        match request {
            PosixRequest::CreateSandbox { dir, sandbox } => {
                let env = self.create_sandbox(dir.as_ref(), sandbox.as_ref())?;
                Ok(WorkerSuccessReply::Sandbox(env.into()))
            }
            PosixRequest::Remove(dir) => done(self.remove(dir.as_ref())),
            PosixRequest::RemoveAbandoned(own) => done(self.remove_abandoned(own.as_ref())),
            PosixRequest::Stat(path) => {
                self.page.begin_call("stat of the sandbox");
                done(fs::metadata(path).map(drop))
            }
            PosixRequest::MakeDir(dir) => done(self.make_dir(dir.as_ref(), 0o755)),
            PosixRequest::CheckHealth(env) => match self.check_health(&env) {
                Some(error) => Err(error.message),
                None => Ok(WorkerSuccessReply::Done),
            },
            PosixRequest::Run(env, test, keep) => item(ItemRunner::new(self, env, keep).run(&test)),
            PosixRequest::Recheck(env, dir, keep) => {
                item(ItemRunner::new(self, env, keep).recheck(dir))
            }
            PosixRequest::Shrink(env, defect) => {
                item(ItemRunner::new(self, env, Default::default()).shrink(*defect))
            }
        }
    }
}
