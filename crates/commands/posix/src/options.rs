//! What the user asked for.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::Seed;
use serde::{Deserialize, Serialize};

use crate::{Mix, Selection};

/// Where the filesystem is.
#[derive(Clone, Debug)]
pub struct Place {
    /// A directory of it, or where it is to be mounted.
    pub dir: PathBuf,
    /// A directory under that one to work in.
    pub sandbox: Option<PathBuf>,
    /// How to mount it, if it is not yet.
    pub mounting: Option<Mounting>,
    /// Whether to leave the files of what failed, and the logs.
    pub keep: bool,
}

/// How to mount a filesystem.
#[derive(Clone, Debug)]
pub struct Mounting {
    /// The command, which may stay in the foreground.
    pub mount: OsString,
    /// The command that undoes it, if that is not `umount`.
    pub unmount: Option<OsString>,
    /// How long each may take.
    pub limit: Duration,
}

/// The options of `brownout posix`.
#[derive(Clone, Debug)]
pub struct PosixOptions {
    /// Where the filesystem is.
    pub place: Place,
    /// What the user called the filesystem, if a volume of it is made for the run.
    pub on: Option<String>,
    /// Which cases to run.
    pub selection: Selection,
    /// How many random operations to make instead of the cases, and which.
    pub random: Option<(u64, Mix)>,
    /// A file that declares features as promised or absent.
    pub capabilities: Option<PathBuf>,
    /// A directory on a filesystem that is known to be good.
    pub reference: Option<PathBuf>,
    /// How long one call may take.
    pub timeout: Duration,
    /// How many cases run at once.
    pub jobs: NonZeroUsize,
    /// What decides the random operations.
    pub seed: Seed,
}

/// Which of pjdfstest's files run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Profile {
    /// Those that no manifest names.
    Smoke,
    /// All.
    Full,
}

impl Profile {
    /// Every profile.
    pub const ALL: [Self; 2] = [Self::Smoke, Self::Full];

    /// The name that users give it.
    pub fn name(self) -> &'static str {
        ["smoke", "full"][self as usize]
    }
}

/// Where pjdfstest's results come from.
#[derive(Clone, Debug)]
pub enum Subject {
    /// Running the checkout, if one was named, on a filesystem.
    Run(Place, Option<PathBuf>),
    /// A saved log of `prove`.
    Log(PathBuf),
    /// Built-in logs, whose results are known.
    SelfTest,
}

/// The options of `brownout pjdfstest`.
#[derive(Clone, Debug)]
pub struct PjdfstestOptions {
    /// Where the results come from.
    pub subject: Subject,
    /// Which files to run.
    pub selection: Selection,
    /// Whether the files that a manifest names run.
    pub profile: Profile,
    /// The manifests of expected, blocked and caller-identity failures.
    pub manifests: [Option<PathBuf>; 3],
    /// Whether to run unexpected failures again, alone, into a log.
    pub reruns: bool,
    /// Where to write the summary.
    pub report: Option<PathBuf>,
    /// How long one file may take.
    pub timeout: Duration,
    /// How many files run at once.
    pub jobs: NonZeroUsize,
}
