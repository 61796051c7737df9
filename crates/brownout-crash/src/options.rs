//! What the user asked for.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_model::{Model, Seed};

/// About a minute on two cores with a check that takes 50 ms.
pub const DEFAULT_MAX_STATES: u64 = 2000;

/// Where the trace comes from.
#[derive(Clone, Debug)]
pub enum Subject {
    /// A program to record, with its arguments.
    Workload(Vec<OsString>),
    /// The evidence of an earlier run. What that run was told stands unless this one says otherwise.
    Trace(PathBuf),
}

/// How a state is judged.
#[derive(Clone, Debug, Default)]
pub struct CheckOptions {
    /// A shell command that recovers from a crash.
    pub recover: Option<OsString>,
    /// A shell command that accepts or rejects the result.
    pub check: Option<OsString>,
    /// How long each may take. With none it is worked out from the uncrashed state.
    pub timeout: Option<Duration>,
    /// Where to make scratch space, if not with the temporary files.
    pub scratch: Option<PathBuf>,
}

/// The options of `brownout crash`.
#[derive(Clone, Debug)]
pub struct CrashOptions {
    /// What to crash.
    pub subject: Subject,
    /// A directory to start from a copy of.
    pub from: Option<PathBuf>,
    /// A shell command that prepares the data directory.
    pub setup: Option<OsString>,
    /// How long the set-up and the workload may each take.
    pub workload_timeout: Duration,
    /// How a state is judged.
    pub checking: CheckOptions,
    /// The persistence model, if not the default.
    pub model: Option<Model>,
    /// Whether appended sectors that never arrived hold garbage.
    pub stale_garbage: bool,
    /// The most distinct states to explore.
    pub max_states: u64,
    /// How many to check at once.
    pub jobs: NonZeroUsize,
    /// What chooses among them.
    pub seed: Seed,
}

/// The options of `brownout replay`.
#[derive(Clone, Debug)]
pub struct ReplayOptions {
    /// The finding's number. With none, every finding is replayed.
    pub finding: Option<u32>,
    /// A new directory in which to leave the crashed tree.
    pub keep: Option<PathBuf>,
    /// What to use in place of the run's own recovery and check.
    pub checking: CheckOptions,
}
