//! What the user asked for.

use std::path::PathBuf;
use std::time::Duration;

use brownout_volume::Filesystem;
use serde::{Deserialize, Serialize};

use crate::Steps;

/// The options of `brownout fs`.
#[derive(Clone, Debug)]
pub struct FsOptions {
    /// What one run does.
    pub plan: Plan,
    /// How many runs there are. Each has the next seed.
    pub repeat: u32,
    /// Where to make scratch space, if not with the temporary files.
    pub scratch: Option<PathBuf>,
}

/// One run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// What is tested.
    pub filesystem: Filesystem,
    /// How.
    pub task: Task,
    /// What decides every random choice.
    pub seed: u64,
    /// How many volumes or writers work at once.
    pub jobs: usize,
}

/// A subcommand, and its own options.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the subcommands' help says it")]
pub enum Task {
    Crash(CrashTask),
    Log(LogTask),
    Errors(CrashTask),
    Full,
    Fixtures(FixturesTask),
    Roundtrip(Option<Peer>),
    Tree(TreeTask),
}

impl Task {
    /// How the ids of its checks start.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Crash(_) | Self::Log(_) => "crash",
            Self::Errors(_) => "errors",
            Self::Full => "full",
            Self::Fixtures(_) => "fixtures",
            Self::Roundtrip(_) => "roundtrip",
            Self::Tree(_) => "tree",
        }
    }
}

/// Workloads on a recorded disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CrashTask {
    /// How many states to check, if not the usual number.
    pub max_states: Option<u64>,
    /// All sequences of up to this many operations, in the place of the usual mixture.
    pub length: Option<u32>,
    /// The one workload to run.
    pub workload: Option<Steps>,
    /// The name of a model, in the place of the description's.
    pub model: Option<String>,
    /// How many power cuts in a row.
    pub depth: u32,
    /// How long each write takes.
    pub latency: Duration,
}

/// A log that another tool recorded.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the options' help says it")]
pub struct LogTask {
    pub log: PathBuf,
    pub image: Option<PathBuf>,
    pub after: Option<String>,
    pub check: Option<String>,
    pub max_states: Option<u64>,
}

/// With no manifests, a fixture is made and verified.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the options' help says it")]
pub struct FixturesTask {
    pub manifests: Vec<PathBuf>,
    pub image_dir: Option<PathBuf>,
    pub write: Option<PathBuf>,
    pub from: Option<PathBuf>,
}

/// The other implementation of a round trip.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Peer {
    /// One that is mounted here.
    Described(Filesystem),
    /// The user's commands, each of which prints the MD5 of files.
    Commands {
        /// Lists all that the image holds.
        read: String,
        /// Adds files to it, and lists them.
        write: Option<String>,
    },
}

/// Many files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TreeTask {
    /// This many are made.
    Generate(u64),
    /// Those of this directory are copied.
    Copy(PathBuf),
}
