//! Why a test of a filesystem came to no verdict.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("--workload and --repeat cannot be split or resumed. Leave out --shard and --resume")]
    Indivisible,
    #[error("--max-time cannot be split among shards. Give --max-states instead")]
    TimedShard,
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error(transparent)]
    Guest(brownout_vm::Error),
    #[error("{0} would endanger this machine, so it runs only in a guest. Give --kernel")]
    NeedsKernel(&'static str),
    #[error("--repeat is not for `fs {0}`. Leave it out")]
    NoRepeat(&'static str),
    #[error("cannot run {0}. Check the program's path. In a guest, name what it needs with --with")]
    NoProgram(String),
    #[error(
        "{0} cannot be a root. That takes a kernel's driver, and a `mkfs` that gives the volume the label \"$BROWNOUT_LABEL\""
    )]
    NoRoot(String),
    #[error(
        "the description's `repair` failed: {0}\nHave it exit 0 even for an image that it cannot repair"
    )]
    Repair(String),
    #[error(
        "cannot watch the volume for the program's changes: {0}. That needs inotify: check the kernel's CONFIG_INOTIFY_USER and fs.inotify.max_user_instances"
    )]
    Watch(io::Error),
    #[error("the writer could not be cut off: in {0} syncs {1}")]
    Uncut(u64, &'static str),
    #[error("{0}")]
    Relayed(String),
    #[error("interrupted")]
    Interrupted,
    #[error("the run was stopped while a workload was being recorded")]
    Stopped,
    #[error("brownout's engine failed: {0}. Check that /proc is mounted, and that memory is free")]
    Engine(#[from] io::Error),
    #[error(
        "{0}\nNothing had been done to the volume yet, so correct the description, --mount-options or --size"
    )]
    Untrusted(String),
    #[error(
        "nothing moved for {0:?} before the controls had held. Check the description's commands, or raise --timeout"
    )]
    Stalled(std::time::Duration),
    #[error("one volume works, and another beside it does not: {0}\nTry --jobs 1")]
    Crowded(String),
    #[error("a control did not hold, so no verdict can be trusted: {0}")]
    Blind(String),
    #[error("there is nothing to test: {0}")]
    Empty(String),
    #[error("line {line} of the workload cannot be used: {cause}. docs/fs.md lists the operations")]
    Workload { line: usize, cause: String },
    #[error("line {line} of {path:?} cannot be used: {cause}. docs/fixtures.md has the format")]
    Manifest { path: PathBuf, line: usize, cause: String },
    #[error("cannot use {path:?}: {cause}. Check the path, its permissions and the free space")]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} is a link or a special file, which the description says that it lacks. Give a tree without one"
    )]
    Unfit(PathBuf),
    #[error(
        "a finding of `fs` is replayed with its own commands, and its image is in the evidence. Leave out --keep-in, --recover, --serve and --check"
    )]
    ReplayOptions,
    #[error("{0:?} exists, and is never overwritten. Choose another name")]
    Exists(PathBuf),
    #[error(
        "a volume needs {needed} MiB of scratch space, and there are {free}. Give --scratch a directory with more, or ask for less"
    )]
    NoRoom { needed: u64, free: u64 },
    #[error("the peer gave no listing: {0}. Its command must exit 0 and print what md5sum does")]
    Peer(String),
    #[error(
        "the volume must hold two redundant headers, and the second ends at byte {0}. Raise --size"
    )]
    OneHeader(u64),
    #[error("the volume became full: {0}. Raise --size")]
    TooSmall(String),
    #[error(
        "{0}. Run it again, or give `brownout replay` the number that a finding's `reproduce` line has"
    )]
    Replay(String),
}

impl From<brownout_vm::Error> for Error {
    fn from(error: brownout_vm::Error) -> Self {
        match error {
            brownout_vm::Error::Interrupted => Self::Interrupted,
            other => Self::Guest(other),
        }
    }
}

impl Error {
    /// What the filesystem did in `step`. Once the controls have held, that is a finding.
    pub(crate) fn step(step: &'static str, said: impl Display) -> Self {
        brownout_block::Error::Step { step, said: said.to_string() }.into()
    }

    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }

    /// The step and what it said, if this is the filesystem's doing.
    pub(crate) fn into_step(self) -> Result<(&'static str, String), Self> {
        match self {
            Self::Volume(brownout_block::Error::Step { step, said }) => Ok((step, said)),
            other => Err(other),
        }
    }
}

/// For calls to the filesystem under test.
pub(crate) trait During<T> {
    /// Has a failure be that of `step`.
    fn during(self, step: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::step(step, cause.into()))
    }
}
