//! The messages between the host and the guest's init. Each is one line of JSON over virtio-serial.

use std::path::PathBuf;
use std::{fs, io};

use brownout_sys::ProcessExit;
use serde::{Deserialize, Serialize};

use crate::detector::BugDetectorStates;
use crate::transfer::FileChunk;

/// The file in the initramfs that holds the [`InitConfig`].
pub(crate) const INIT_CONFIG: &str = "/.brownout/boot.json";
/// The start of a mark: a numbered line in the kernel's log that the host waits for.
pub(crate) const MARK_PREFIX: &str = "brownout: mark ";
/// Follows the number of a mark if lockdep has turned itself off.
pub(crate) const LOCKDEP_STOPPED: &str = ", lockdep is off";

/// A kernel module to load from the initramfs, with its parameters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ModuleSpec {
    pub(crate) name: String,
    pub(crate) parameters: String,
}

impl ModuleSpec {
    pub(crate) fn path(&self) -> PathBuf {
        format!("/.brownout/modules/{}.ko", self.name).into()
    }
}

/// The settings that the guest's init needs before it can receive requests.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct InitConfig {
    pub(crate) helper_modules: Vec<ModuleSpec>,
    /// The shared libraries that the brownout binary needs.
    pub(crate) libraries: Vec<PathBuf>,
    pub(crate) cwd: PathBuf,
    pub(crate) path: Vec<PathBuf>,
}

impl InitConfig {
    /// Inside a guest, reads the settings from the initramfs.
    pub(crate) fn read() -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(INIT_CONFIG)?)?)
    }
}

/// A request from the host to the guest's init.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum GuestRequest {
    /// Write this text to the kernel's log.
    Log(String),
    /// Write the mark with this number to the kernel's log, with the state of lockdep.
    Mark(u64),
    /// Run the `--before-load` command, if any, then load the modules, and reply `Done`.
    LoadModules(Option<String>, Vec<ModuleSpec>),
    PutChunk(FileChunk),
    /// Spawn brownout with these arguments and environment variables.
    Spawn(Vec<String>, Vec<(String, String)>),
    /// Replace init with brownout, run with these arguments.
    Exec(Vec<String>),
    /// Write a line to the spawned brownout's stdin. `None` closes its stdin.
    Stdin(Option<String>),
    /// Send the changed files under this path, then reply `Done`.
    Fetch(PathBuf),
    /// Unload these modules, scan for leaks, and reply `Unloaded`.
    UnloadModules(Vec<String>),
}

/// A message from the guest's init to the host.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum GuestResponse {
    /// The guest has booted, and its kernel has these bug detectors.
    Ready(BugDetectorStates),
    /// Init is alive. This is sent every second.
    Heartbeat,
    Done,
    /// A request failed with this error.
    Failed(String),
    /// A line that the guest's brownout printed.
    Line(String),
    Exited(ProcessExit),
    Chunk(FileChunk),
    Unloaded(UnloadResult),
}

/// The result of unloading the modules under test and scanning for leaks.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct UnloadResult {
    /// The name of each module that could not be unloaded, and the reason.
    pub(crate) stuck: Vec<(String, String)>,
    /// kmemleak's report.
    pub(crate) leaks: String,
}
