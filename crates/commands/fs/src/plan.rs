//! What the user asked for.

use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_block::Filesystem;
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use crate::manifest::Manifest;
use crate::{Cell, Change, Limits, Share, Steps};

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
    /// Where it runs, if not on this machine.
    pub guest: Option<GuestOptions>,
    /// Which units of the task it does.
    pub share: Share,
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
    Run(Vec<String>),
    Fuzz(FuzzTask),
    Matrix(MatrixTask),
    Boot,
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
            Self::Run(_) => "run",
            Self::Fuzz(_) => "fuzz",
            Self::Matrix(_) => "matrix",
            Self::Boot => "boot",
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
    /// How long the run may take, and how much it must cover.
    #[serde(default)]
    pub limits: Limits,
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
    #[serde(default)]
    pub limits: Limits,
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

impl FixturesTask {
    /// Where the image is of the `manifest` at `path`.
    pub(crate) fn image_of(&self, path: &Path, manifest: &Manifest) -> PathBuf {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let dir = self.image_dir.as_deref().or(path.parent()).unwrap_or(Path::new(""));
        dir.join(format!("{}.img", manifest.image.as_deref().unwrap_or(&stem)))
    }

    /// The image and the manifest that it writes.
    pub(crate) fn outputs(&self) -> Option<[PathBuf; 2]> {
        let stem = self.write.as_ref()?.as_os_str();
        Some([".img", ".manifest"].map(|ending| [stem, ending.as_ref()].join("".as_ref()).into()))
    }
}

/// Damaged images.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the options' help says it")]
pub struct FuzzTask {
    pub images: u64,
    pub index: Option<u64>,
    pub writes: bool,
    pub checker: bool,
    pub from: Option<PathBuf>,
    /// Those of the one image to try.
    pub changes: Option<Vec<Change>>,
}

/// The crash matrix.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the options' help says it")]
pub struct MatrixTask {
    /// The cells that the user asked for. With none, every cell that applies runs.
    pub cells: Vec<Cell>,
    pub peer: Option<Filesystem>,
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
