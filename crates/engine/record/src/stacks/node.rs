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
use super::binary::BinaryCache;
use super::runtime::RuntimeFrame;
use super::{RawFrame, RawStack, mix};
use crate::syscalls::{Call, UserBuffer};
use crate::tracee::Tracee;

/// The name prefixes of the libraries that Node is split into, in a distribution's build.
const NODE_LIBRARIES: [&str; 2] = ["libnode.so", "libuv.so"];

/// What a binary is to a Node process.
#[derive(PartialEq, Eq)]
enum NativeCode {
    Node,
    Addon,
    Other,
}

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

    pub(super) fn contains(&self, leader: Tid) -> bool {
        self.by_leader.contains_key(&leader)
    }

    /// Preloads the script if `tracee`, which is stopped at its `exec`, now runs Node. If it runs
    /// Node and cannot have the script, returns a note for the report.
    pub(super) fn on_exec(&mut self, tracee: Tracee) -> Option<String> {
        let executable = preload::node_executable(tracee)?;
        if let Err(cause) = self.preloader.add_script(tracee) {
            return Some(format!(
                "findings show no JavaScript lines for a Node.js process: {cause}"
            ));
        }
        let (logs, calls) = Default::default();
        self.by_leader.insert(tracee.0, NodeProcess { executable, logs, calls });
        None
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
        stack: &mut RawStack,
    ) -> io::Result<()> {
        let Some(process) = self.by_leader.get_mut(&leader) else { return Ok(()) };
        let synchronous = process.synchronous_frames(tracee);
        let code = |frame: &RawFrame| match frame {
            RawFrame::Native((binary, _)) => process.code_in(&binaries.get(*binary).path),
            RawFrame::Runtime(_) => NativeCode::Other,
        };
        let script_frames = match remove_node_frames(stack, synchronous.is_some(), code) {
            // An add-on makes its calls itself, so the script has not seen them.
            None | Some(Caller::Addon) => Vec::new(),
            Some(Caller::Script) => synchronous.unwrap_or_default(),
            Some(Caller::Request) => process.request_frames(tracee)?,
        };
        stack.frames.extend(script_frames.into_iter().map(RawFrame::Runtime));
        Ok(())
    }
}

/// What makes a system call in a Node process.
#[derive(Debug, PartialEq, Eq)]
enum Caller {
    /// A synchronous call from JavaScript.
    Script,
    Addon,
    /// Node itself, usually for an asynchronous request.
    Request,
}

/// Removes the frames of Node and of its callers from `stack`. Returns `None` if it has none.
fn remove_node_frames(
    stack: &mut RawStack,
    is_synchronous: bool,
    code: impl Fn(&RawFrame) -> NativeCode,
) -> Option<Caller> {
    let frames = &mut stack.frames;
    let last_of_addon = frames.iter().rposition(|frame| code(frame) == NativeCode::Addon);
    let first_of_node = frames.iter().position(|frame| code(frame) == NativeCode::Node);
    let (caller, len) = match last_of_addon {
        // In a synchronous call, an add-on can only be a caller of the JavaScript code.
        _ if is_synchronous => (Caller::Script, first_of_node?),
        Some(last) => (Caller::Addon, last + 1),
        None => (Caller::Request, first_of_node?),
    };
    frames.truncate(len);
    frames.retain(|frame| code(frame) != NativeCode::Node);
    // V8's own frames depend on what it has compiled, so they must not be in the hash. A pool thread
    // has none, and its whole stack tells its sync from a synchronous one, which is held separately.
    if caller != Caller::Request {
        stack.native_hash = Some(frames.iter().fold(0, |hash, frame| match frame {
            RawFrame::Native((_, offset)) => mix(hash, *offset),
            RawFrame::Runtime(_) => hash,
        }));
    }
    Some(caller)
}

impl NodeProcess {
    fn code_in(&self, binary: &Path) -> NativeCode {
        let name = binary.file_name().unwrap_or_default().as_encoded_bytes();
        let is_library = NODE_LIBRARIES.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
        if is_library || binary == self.executable {
            NativeCode::Node
        } else if name.ends_with(b".node") {
            NativeCode::Addon
        } else {
            NativeCode::Other
        }
    }

    /// The frames of the synchronous call that `tracee` is in, if the script has seen one.
    fn synchronous_frames(&mut self, tracee: Tracee) -> Option<Vec<RuntimeFrame>> {
        let log = self.logs.get_mut(&tracee.0)?;
        log.update(tracee);
        log.synchronous_stack().map(<[_]>::to_vec)
    }

    /// The frames of the request that the latest call of `tracee` is for, unless that is in doubt.
    fn request_frames(&mut self, tracee: Tracee) -> io::Result<Vec<RuntimeFrame>> {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The hash of a call of libc's function at offset 1 from Node's code at `offset`.
    fn hash(offset: u64, is_synchronous: bool) -> u64 {
        let frames = [1, offset].map(|offset| RawFrame::Native((Default::default(), offset)));
        let mut stack = RawStack { frames: frames.into(), native_hash: Some(offset) };
        let code = |frame: &RawFrame| match frame {
            RawFrame::Native((_, 1)) => NativeCode::Other,
            _ => NativeCode::Node,
        };
        assert!(remove_node_frames(&mut stack, is_synchronous, code).is_some());
        assert_eq!(stack.frames.len(), 1);
        stack.hash()
    }

    #[test]
    fn a_call_on_the_pool_keeps_its_hash_and_a_synchronous_one_ignores_v8() {
        assert_eq!(hash(7, false), 7);
        assert_eq!(hash(8, true), hash(9, true));
        assert_ne!(hash(7, false), hash(8, true));
    }
}
