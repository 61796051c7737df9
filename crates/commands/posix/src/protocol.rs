//! The messages between the main process and a worker. Each message is one line of JSON.

use std::collections::BTreeSet;
use std::ffi::OsString;

use brownout_sys::ProcessNamespaces;
use serde::{Deserialize, Serialize};

use crate::defect::CaseDefect;
use crate::feature::Feature;
use crate::heartbeat::MonotonicTime;
use crate::identity::Credentials;
use crate::model::FsParamsInfo;
use crate::random::RandomSequence;
use crate::reproducer::LastCallResult;
use crate::session::{CaseStep, CaseStop, KnownFeatures};

/// The first message that a worker receives. It has no response.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerConfig {
    pub(crate) heartbeat: OsString,
    pub(crate) namespaces: Option<ProcessNamespaces>,
}

/// What a worker needs to know to run cases on a filesystem.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TestEnv {
    /// The directory in the sandbox under which each case gets its own directory.
    pub(crate) work_dir: OsString,
    /// The filesystem's type, such as `ext4`.
    pub(crate) fs_type: String,
    pub(crate) params: FsParamsInfo,
    pub(crate) invoker: Credentials,
    pub(crate) features: KnownFeatures,
}

/// A unit of work that a worker runs in a new directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum TestItem {
    /// A case, by its index in `CASES`.
    Case(usize),
    Sequence(RandomSequence),
    /// The negative control, by its index in `control::DAMAGE`.
    Control(usize),
    /// A replay of the recorded steps of a defect.
    Replay(Vec<CaseStep>),
}

/// When a worker keeps an item's files instead of removing them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct KeepFiles {
    pub(crate) failed: bool,
    /// Keeps the files of an item that ran to its end, until they are verified after a remount.
    pub(crate) passed: bool,
}

/// A request from the main process to a worker.
#[derive(Serialize, Deserialize)]
pub(crate) enum PosixRequest<G> {
    /// Creates `sandbox` with any missing parents and a work directory in it, and measures the
    /// filesystem. Returns a [`TestEnv`] or an error message.
    CreateSandbox { dir: OsString, sandbox: OsString },
    /// Removes a directory tree. Returns an error message if that fails.
    Remove(OsString),
    /// Removes the sandboxes that killed runs left beside this sandbox.
    RemoveAbandoned(OsString),
    /// Returns whether a path exists, or an error message.
    Exists(OsString),
    /// Creates a directory with mode 0755. Returns an error message if that fails.
    MakeDir(OsString),
    /// Tests whether the filesystem still works, and returns a [`HealthError`] if it does not.
    CheckHealth(G),
    /// Runs an item, and returns an [`ItemResult`].
    Run(G, TestItem, KeepFiles),
    /// Verifies the files that an item left in this directory, and removes them. Returns an
    /// [`ItemResult`].
    Recheck(G, OsString, KeepFiles),
    /// Returns an [`ItemResult`] with the defect reduced to its fewest steps, or with no defect if
    /// it did not recur.
    Shrink(G, Box<CaseDefect>),
}

/// What a worker found when it ran one case, random sequence or replay.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ItemResult {
    pub(crate) defects: Vec<CaseDefect>,
    pub(crate) stop: Option<CaseStop>,
    pub(crate) features_used: BTreeSet<Feature>,
    pub(crate) calls: u64,
    /// The result of the last call, for a replay of recorded steps.
    pub(crate) last_result: Option<LastCallResult>,
    /// Set if the filesystem no longer worked afterwards.
    pub(crate) health_error: Option<HealthError>,
    /// The item's directory, if its files were kept.
    pub(crate) kept_dir: Option<OsString>,
}

/// The filesystem has stopped working: a basic operation such as creating a file failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HealthError {
    pub(crate) message: String,
    /// Whether the only cause is a lack of space or inodes.
    pub(crate) is_full: bool,
    pub(crate) since: MonotonicTime,
}
