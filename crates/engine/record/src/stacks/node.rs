//! Gives the system calls of Node.js their JavaScript stacks.
//!
//! Most of Node's file calls run later, on a thread of libuv's pool, where there is no JavaScript
//! stack to read. So [`preload`] has each Node process load a script, which takes the stack when
//! the program makes its request. The script keeps a [`log`] in its own memory, and a system call
//! gets the stack of the pending [`request`] that it fits.

mod log;
mod preload;
mod request;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use brownout_sys::ptrace::Tid;

pub(super) use self::log::LOG_FD;
use self::log::ScriptLog;
use self::preload::Preloader;
use self::request::ObservedCall;
use super::RawFrame;
use super::binary::BinaryCache;
use super::runtime::RuntimeFrame;
use crate::syscalls::{Call, UserBuffer};
use crate::tracee::Tracee;

/// The name prefixes of the libraries that Node is split into, in a distribution's build.
const NODE_LIBRARIES: [&str; 2] = ["libnode.so", "libuv.so"];

/// The Node processes of a recording. It is empty, and costs nothing, until one starts.
#[derive(Default)]
pub(super) struct NodeProcesses {
    preloader: Preloader,
    by_leader: HashMap<Tid, NodeProcess>,
}

/// One process that has the script.
struct NodeProcess {
    executable: PathBuf,
    /// The log of the main thread, and of each worker.
    logs: HashMap<Tid, ScriptLog>,
    /// The latest call of each thread.
    calls: HashMap<Tid, Call>,
}

impl NodeProcesses {
    pub(super) fn is_empty(&self) -> bool {
        self.by_leader.is_empty()
    }

    /// Preloads the script if `tracee`, which is stopped at its `exec`, now runs Node.
    pub(super) fn on_exec(&mut self, tracee: Tracee) {
        match self.preloader.add_script(tracee) {
            Ok(Some(executable)) => {
                let (logs, calls) = Default::default();
                self.by_leader.insert(tracee.0, NodeProcess { executable, logs, calls });
            }
            Ok(None) => {}
            Err(error) => tracing::debug!(%error, "a program will have no JavaScript stacks"),
        }
    }

    /// Notes that `tracee`, in the process of `leader`, is about to make `call`.
    pub(super) fn on_call(&mut self, leader: Tid, tracee: Tracee, call: Call) {
        let Some(process) = self.by_leader.get_mut(&leader) else { return };
        process.calls.insert(tracee.0, call);
        if let Call::Write { fd: LOG_FD, source: UserBuffer::Contiguous { pointer, len }, .. } =
            call
        {
            let log = process.logs.entry(tracee.0).or_insert_with(|| ScriptLog::new(pointer, len));
            log.flush(tracee, pointer);
        }
    }

    pub(super) fn forget(&mut self, tid: Tid) {
        self.by_leader.remove(&tid);
        for process in self.by_leader.values_mut() {
            process.logs.remove(&tid);
            process.calls.remove(&tid);
        }
    }

    /// Replaces Node's own frames in the native `stack` of `tracee` with the JavaScript ones.
    pub(super) fn extend_stack(
        &mut self,
        leader: Tid,
        tracee: Tracee,
        binaries: &BinaryCache,
        stack: &mut Vec<RawFrame>,
    ) -> io::Result<()> {
        let Some(process) = self.by_leader.get_mut(&leader) else { return Ok(()) };
        let (mut is_from_node, mut is_from_addon) = (false, false);
        stack.retain(|frame| {
            let RawFrame::Native((binary, _)) = frame else { return true };
            let path = &binaries.get(*binary).path;
            let is_nodes = *path == process.executable || is_node_library(path);
            is_from_node |= is_nodes;
            is_from_addon |= path.extension().is_some_and(|extension| extension == "node");
            !is_nodes
        });
        // An add-on makes its calls itself, so the script has not seen them.
        if is_from_node && !is_from_addon {
            stack.extend(process.script_frames(tracee)?.into_iter().map(RawFrame::Runtime));
        }
        Ok(())
    }
}

impl NodeProcess {
    /// The JavaScript frames of the latest call of `tracee`. There are none if they are in doubt.
    fn script_frames(&mut self, tracee: Tracee) -> io::Result<Vec<RuntimeFrame>> {
        if let Some(own) = self.logs.get_mut(&tracee.0) {
            own.update(tracee);
            if let Some(frames) = own.synchronous_stack() {
                return Ok(frames.to_vec());
            }
        }
        for log in self.logs.values_mut() {
            log.update(tracee);
        }
        let call =
            self.calls.get(&tracee.0).filter(|_| self.logs.values().all(ScriptLog::is_valid));
        let Some(&call) = call else { return Ok(Vec::new()) };
        let Some(call) = ObservedCall::read(tracee, call)? else { return Ok(Vec::new()) };
        let requests = self.logs.values().flat_map(ScriptLog::requests);
        Ok(call.stack_among(requests).map(<[_]>::to_vec).unwrap_or_default())
    }
}

fn is_node_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    NODE_LIBRARIES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
