//! The plan of a run, and the options of each `fs` subcommand.

use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_block::FsSpec;
use brownout_vm::GuestOptions;
use serde::{Deserialize, Serialize};

use crate::manifest::FixtureManifest;
use crate::{BudgetOptions, ByteMutation, FsWorkload, MatrixCell, WorkAssignment};

/// The options of `brownout fs`.
#[derive(Clone, Debug)]
pub struct FsOptions {
    /// The plan of the first run.
    pub plan: FsPlan,
    /// The number of runs. Each run uses the previous run's seed plus one.
    pub repeat: u32,
    /// The parent of the scratch directory. The default is the system's temporary directory.
    pub scratch: Option<PathBuf>,
}

/// Everything needed to run one `fs` subcommand once, on the host or in a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FsPlan {
    /// The filesystem under test.
    pub filesystem: FsSpec,
    /// The subcommand and its options.
    pub task: FsTask,
    /// The seed of every random choice.
    pub seed: u64,
    /// The number of volumes or writers that work in parallel.
    pub jobs: usize,
    /// The guest to run in, or `None` to run on the host.
    pub guest: Option<GuestOptions>,
    /// The part of the task that this run does, if it is a shard or is resumed.
    pub assignment: WorkAssignment,
}

/// An `fs` subcommand and its options.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "documented in the subcommands' help")]
pub enum FsTask {
    Crash(FsCrashOptions),
    Log(WriteLogReplayTask),
    Errors(FsCrashOptions),
    Full,
    Fixtures(FixturesTask),
    Roundtrip(Option<RoundtripPeer>),
    Tree(TreeFileSource),
    Run(Vec<String>),
    Fuzz(FsFuzzOptions),
    Matrix(FsMatrixOptions),
    Boot,
}

impl FsTask {
    /// The subcommand's name, which is also the prefix of its check ids.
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

    /// The task's `--max-time`.
    pub(crate) fn max_time(&self) -> Option<Duration> {
        self.limits()?.max_time
    }

    pub(crate) fn limits(&self) -> Option<BudgetOptions> {
        match self {
            Self::Crash(task) | Self::Errors(task) => Some(task.limits),
            Self::Log(task) => Some(task.limits),
            _ => None,
        }
    }

    pub(crate) fn set_max_time(&mut self, max_time: Option<Duration>) {
        match self {
            Self::Crash(task) | Self::Errors(task) => task.limits.max_time = max_time,
            Self::Log(task) => task.limits.max_time = max_time,
            _ => {}
        }
    }
}

/// The options of `fs crash` and `fs errors`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FsCrashOptions {
    /// The maximum number of states to check, if the user set it.
    pub max_states: Option<u64>,
    /// Run every sequence of up to this many operations, instead of the default workloads.
    pub length: Option<u32>,
    /// Run only this workload.
    pub workload: Option<FsWorkload>,
    /// The name of a persistence model that overrides the description's model.
    pub model: Option<String>,
    /// The maximum number of consecutive power cuts. Each after the first interrupts a recovery.
    pub depth: u32,
    /// The simulated duration of each disk write.
    pub latency: Duration,
    /// The time limit and the required coverage.
    #[serde(default)]
    pub limits: BudgetOptions,
}

/// The options of `fs crash --log`, which tests a write log recorded by another tool.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "documented in the options' help")]
pub struct WriteLogReplayTask {
    pub log: PathBuf,
    pub image: Option<PathBuf>,
    pub after: Option<String>,
    pub check: Option<String>,
    pub max_states: Option<u64>,
    #[serde(default)]
    pub limits: BudgetOptions,
}

/// The options of `fs fixtures`. If `manifests` is empty, it creates and verifies a new fixture.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "documented in the options' help")]
pub struct FixturesTask {
    pub manifests: Vec<PathBuf>,
    pub image_dir: Option<PathBuf>,
    pub save: Option<PathBuf>,
    pub from: Option<PathBuf>,
}

impl FixturesTask {
    /// The path of the image that `manifest` describes. `path` is the manifest's own path.
    pub(crate) fn image_path(&self, path: &Path, manifest: &FixtureManifest) -> PathBuf {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let dir = self.image_dir.as_deref().or(path.parent()).unwrap_or(Path::new(""));
        dir.join(format!("{}.img", manifest.image.as_deref().unwrap_or(&stem)))
    }

    /// The paths of the image and the manifest that `--save` writes.
    pub(crate) fn output_paths(&self) -> Option<[PathBuf; 2]> {
        let stem = self.save.as_ref()?.as_os_str();
        Some([".img", ".manifest"].map(|end| [stem, end.as_ref()].join("".as_ref()).into()))
    }
}

/// The options of `fs fuzz`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "documented in the options' help")]
pub struct FsFuzzOptions {
    pub images: u64,
    pub index: Option<u64>,
    pub writes: bool,
    pub checker: bool,
    pub from: Option<PathBuf>,
    /// For a replay: the mutations to apply, instead of generated ones.
    pub changes: Option<Vec<ByteMutation>>,
}

/// The options of `fs matrix`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "documented in the options' help")]
pub struct FsMatrixOptions {
    /// The cells that the user asked for. With none, every cell that applies runs.
    pub cells: Vec<MatrixCell>,
    pub peer: Option<FsSpec>,
}

/// The second implementation of the filesystem in `fs roundtrip`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RoundtripPeer {
    /// A driver that brownout mounts from its description.
    Described(FsSpec),
    /// The user's commands, which access the image and print MD5 hashes as `md5sum` does.
    Commands {
        /// The command that lists every file in the image.
        read: String,
        /// The command that adds files to the image and lists them.
        write: Option<String>,
    },
}

/// The source of the files in `fs tree`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TreeFileSource {
    /// Generate this many files.
    Generate(u64),
    /// Copy this directory.
    Copy(PathBuf),
}
