//! The messages between the main process and a worker.

use std::collections::BTreeSet;
use std::ffi::OsString;

use brownout_sys::ProcessNamespaces;
use serde::{Deserialize, Serialize};

use crate::call_page::MonotonicTime;
use crate::defect::CaseDefect;
use crate::feature::Feature;
use crate::identity::Credentials;
use crate::model::MeasuredFsParams;
use crate::random::RandomSequenceParams;
use crate::reproducer::LastCallResult;
use crate::session::{CaseStep, CaseStop, KnownFeatures};
use crate::worker_handle::WorkerFailure;

/// The configuration that a worker receives when it starts.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerStartupConfig {
    pub(crate) call_page: OsString,
    pub(crate) namespaces: Option<ProcessNamespaces>,
}

/// What a worker needs to know to run cases on a filesystem.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TestSandboxConfig {
    /// The directory in the sandbox under which each case gets its own directory.
    pub(crate) work_dir: OsString,
    /// The filesystem's type, such as `ext4`.
    pub(crate) fs_type: String,
    pub(crate) params: MeasuredFsParams,
    pub(crate) invoker: Credentials,
    pub(crate) features: KnownFeatures,
}

/// A unit of work that a worker runs in a new directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum WorkerTestUnit {
    /// A case, by its index in `CASES`.
    Case(usize),
    Sequence(RandomSequenceParams),
    /// The negative control, by its index in `control::DAMAGE`.
    Control(usize),
    /// A replay of the recorded steps of a defect.
    Replay(Vec<CaseStep>),
}

/// When a worker keeps an item's files instead of removing them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileRetentionPolicy {
    pub(crate) failed: bool,
    /// Keeps the files of an item that ran to its end, until they are verified after a remount.
    pub(crate) passed: bool,
}

/// A request from the main process to a worker.
#[derive(Serialize, Deserialize)]
pub(crate) enum PosixRequest {
    /// Creates `sandbox` with any missing parents, and measures the filesystem in it.
    CreateSandbox { dir: OsString, sandbox: OsString },
    /// Removes a directory tree.
    Remove(OsString),
    /// Removes the sandboxes that killed runs left beside this sandbox.
    RemoveAbandoned(OsString),
    /// Tests that a path exists.
    Stat(OsString),
    /// Creates a directory with mode 0755.
    MakeDir(OsString),
    /// Tests that the filesystem still works.
    CheckHealth(TestSandboxConfig),
    /// Runs an item in a new directory.
    Run(TestSandboxConfig, WorkerTestUnit, FileRetentionPolicy),
    /// Verifies the files that an item left in this directory, and removes them.
    Recheck(TestSandboxConfig, OsString, FileRetentionPolicy),
    /// Reduces a defect to its fewest steps. The result has no defect if it did not recur.
    Shrink(TestSandboxConfig, Box<CaseDefect>),
}

/// What a worker returns for a request that succeeds.
#[derive(Serialize, Deserialize)]
pub(crate) enum WorkerSuccessReply {
    Done,
    Sandbox(Box<TestSandboxConfig>),
    Item(Box<WorkItemResult>),
}

/// A worker's response to a request. An error says how the filesystem failed.
pub(crate) type PosixResponse = Result<WorkerSuccessReply, String>;

/// What a worker found when it ran one case, random sequence or replay.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct WorkItemResult {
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
    /// Set by the main process if the worker hung or died instead of responding.
    #[serde(skip)]
    pub(crate) worker_failure: Option<WorkerFailure>,
}

impl WorkItemResult {
    pub(crate) fn stopped(stop: CaseStop) -> Self {
        Self { stop: Some(stop), ..Self::default() }
    }

    /// If the filesystem hung or stopped working, the start time of the first call that showed it.
    pub(crate) fn breakdown_time(&self) -> Option<MonotonicTime> {
        if let Some(hang) = self.worker_failure.as_ref().filter(|failure| failure.is_hang()) {
            return Some(hang.started);
        }
        let since = self.health_error.as_ref()?.since;
        let fatal = self.defects.iter().find(|defect| defect.mismatch.is_fatal);
        Some(fatal.map_or(since, |defect| defect.started))
    }

    pub(crate) fn has_breakdown(&self) -> bool {
        self.breakdown_time().is_some()
    }

    /// Whether the filesystem stopped working, or the worker hung or died.
    pub(crate) fn is_disrupted(&self) -> bool {
        self.health_error.is_some() || self.worker_failure.is_some()
    }

    pub(crate) fn is_fs_full(&self) -> bool {
        self.health_error.as_ref().is_some_and(|error| error.is_full)
    }
}

/// The filesystem has stopped working: a basic operation such as creating a file failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HealthError {
    pub(crate) message: String,
    /// Whether the only cause is a lack of space or inodes.
    pub(crate) is_full: bool,
    pub(crate) since: MonotonicTime,
}
