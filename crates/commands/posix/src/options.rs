//! The user's options for `posix` and `pjdfstest`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::Seed;
use serde::{Deserialize, Serialize};

use crate::{IdSelection, RandomMix};

/// Where the filesystem under test is, and how to mount it.
#[derive(Clone, Debug)]
pub struct FsLocation {
    /// A directory on the filesystem, or its mount point if brownout mounts it.
    pub dir: PathBuf,
    /// `--sandbox`: the subdirectory of `dir` to work in.
    pub sandbox: Option<PathBuf>,
    /// How to mount the filesystem. `None` if it is already mounted.
    pub mount: Option<MountCommands>,
    /// `--keep`: whether to keep the logs and the files of failed cases.
    pub keep: bool,
}

/// The user's commands for mounting and unmounting the filesystem under test.
#[derive(Clone, Debug)]
pub struct MountCommands {
    /// The mount command. It may keep running in the foreground.
    pub mount: OsString,
    /// The unmount command. The default is `umount`.
    pub unmount: Option<OsString>,
    /// The time limit for mounting, and for unmounting.
    pub timeout: Duration,
}

/// The options of `brownout posix`.
#[derive(Clone, Debug)]
pub struct PosixOptions {
    /// Where the filesystem under test is.
    pub location: FsLocation,
    /// `--on`: the built-in filesystem or description file from which to create a new volume.
    pub on: Option<String>,
    /// Which cases to run.
    pub selection: IdSelection,
    /// `--random` and `--mix`: the number and kind of random operations to run instead of the
    /// cases.
    pub random: Option<(u64, RandomMix)>,
    /// A file that declares features as promised or absent.
    pub capabilities: Option<PathBuf>,
    /// A directory on a known-good filesystem, where each failure is replayed.
    pub reference: Option<PathBuf>,
    /// The time after which a call is considered hung.
    pub timeout: Duration,
    /// How many cases run at once.
    pub jobs: NonZeroUsize,
    /// The seed of the random operations.
    pub seed: Seed,
}

/// Whether a pjdfstest run skips the test files that are listed as known failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KnownFailureSkipMode {
    /// Skips the test files that a manifest lists.
    Smoke,
    /// Runs every test file.
    Full,
}

impl KnownFailureSkipMode {
    /// Every value of `--profile`.
    pub const ALL: [Self; 2] = [Self::Smoke, Self::Full];

    /// The value of `--profile` that selects this profile.
    pub fn name(self) -> &'static str {
        ["smoke", "full"][self as usize]
    }
}

/// Where pjdfstest's results come from.
#[derive(Clone, Debug)]
pub enum PjdfstestResultSource {
    /// Run pjdfstest on a filesystem. The path is the pjdfstest checkout, if the user named one.
    Run(FsLocation, Option<PathBuf>),
    /// Read a saved log of `prove`.
    ProveLog(PathBuf),
    /// Read a built-in log whose results are known.
    SelfTest,
}

/// The options of `brownout pjdfstest`.
#[derive(Clone, Debug)]
pub struct PjdfstestOptions {
    /// Where pjdfstest's results come from.
    pub source: PjdfstestResultSource,
    /// Which test files to run.
    pub selection: IdSelection,
    /// Whether to skip the test files that a manifest lists.
    pub profile: KnownFailureSkipMode,
    /// The manifests of expected, blocked and caller-identity failures.
    pub manifests: [Option<PathBuf>; 3],
    /// Whether to rerun the unexpected failures one at a time, and log their output.
    pub rerun_failures: bool,
    /// A file to write the summary to.
    pub summary_file: Option<PathBuf>,
    /// The time after which a test file is considered hung.
    pub timeout: Duration,
    /// How many test files run at once.
    pub jobs: NonZeroUsize,
}
