//! What the host and the guest's first process say to each other: a line of JSON each, over virtio-serial.

use std::path::PathBuf;

use brownout_sys::Ending;
use serde::{Deserialize, Serialize};

use crate::detector::Detectors;
use crate::parcel::Parcel;

/// The file in the initramfs that holds the [`Boot`].
pub(crate) const BOOT: &str = "/.brownout/boot.json";
/// Starts a line of the kernel's log that the host waits for. A number follows.
pub(crate) const MARK: &str = "brownout: mark ";
/// Follows the number of a mark if lockdep has turned itself off.
pub(crate) const LOCKDEP_STOPPED: &str = ", lockdep is off";

/// A module to load. Its file is in the initramfs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Load {
    pub(crate) name: String,
    pub(crate) parameters: String,
}

impl Load {
    pub(crate) fn path(&self) -> PathBuf {
        format!("/.brownout/modules/{}.ko", self.name).into()
    }
}

/// What the guest needs to know before it can be told anything.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Boot {
    pub(crate) helpers: Vec<Load>,
    /// Those that brownout is linked with.
    pub(crate) libraries: Vec<PathBuf>,
    pub(crate) cwd: PathBuf,
    pub(crate) path: Vec<PathBuf>,
}

/// From the host.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Write this to the kernel's log.
    Log(String),
    /// Write the mark with this number to the kernel's log, with the state of lockdep.
    Mark(u64),
    /// Run the command, then load the modules. It is answered by `Done`.
    Load(Option<String>, Vec<Load>),
    Put(Parcel),
    /// Run brownout with these arguments and variables.
    Start(Vec<String>, Vec<(String, String)>),
    /// Become brownout with these arguments.
    Become(Vec<String>),
    /// A line for its stdin, or the end of that.
    Say(Option<String>),
    /// Send the files under this path that are new, then `Done`.
    Fetch(PathBuf),
    /// Remove these modules, look for leaks, and answer `Unloaded`.
    Unload(Vec<String>),
}

/// From the guest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Told {
    /// It has booted, and its kernel has these detectors.
    Ready(Detectors),
    /// It is alive.
    Beat,
    Done,
    /// It could not do as it was told.
    Trouble(String),
    /// What brownout printed.
    Line(String),
    Ended(Ending),
    Parcel(Parcel),
    Unloaded(Unloaded),
}

/// What a guest found as it ended.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Unloaded {
    /// Each module that stayed, and why.
    pub(crate) stuck: Vec<(String, String)>,
    /// kmemleak's report.
    pub(crate) leaks: String,
}
