//! The errors that stop an `fs` run before it has a verdict.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use brownout_block::FsStep;
use brownout_process::SubprocessError;
use brownout_sys::PathError;

/// A result whose error is by default the [`Error`] of this crate.
pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// An error that stops an `fs` run. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "documented by the messages")]
pub enum Error {
    #[error("--workload and --repeat cannot be sharded or resumed. Remove --shard and --resume")]
    NotShardable,
    #[error("--max-time cannot be divided among shards. Use --max-states instead")]
    MaxTimeWithShard,
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error(transparent)]
    Guest(#[from] brownout_vm::Error),
    #[error("{0} could crash this machine's kernel, so it runs only in a guest. Use --kernel")]
    NeedsKernel(&'static str),
    #[error("`fs {0}` does not support --repeat. Remove that option")]
    RepeatUnsupported(&'static str),
    #[error(
        "cannot run {0}. Check the program's path. In a guest, add the files that it needs with --with"
    )]
    NoProgram(String),
    #[error(
        "cannot boot from {0}: a root filesystem needs a kernel driver, and a `mkfs` command that sets the volume's label to \"$BROWNOUT_LABEL\""
    )]
    NotBootable(String),
    #[error(
        "the description's `repair` command failed: {0}\nMake it exit 0 even for an image that it cannot repair"
    )]
    Repair(String),
    #[error(
        "cannot watch the volume for the program's changes: {0}. This needs inotify: check the kernel's CONFIG_INOTIFY_USER and fs.inotify.max_user_instances"
    )]
    Watch(io::Error),
    #[error("cannot interrupt the writer process after {0} syncs: {1}")]
    WriterNotInterrupted(u64, &'static str),
    #[error("{0}")]
    FromChild(String),
    #[error("the run was stopped while a workload was being recorded")]
    Stopped,
    #[error(
        "brownout's engine process failed: {0}. Check that /proc is mounted and that there is enough memory"
    )]
    Engine(#[from] io::Error),
    #[error(
        "{0}\nThis happened on an undamaged volume, before the test began. Correct the description, --mount-options or --size"
    )]
    SetupFailed(String),
    #[error(
        "no progress for {0:?} during the controls, before the test began. Check the description's commands, or raise --timeout"
    )]
    SetupHung(std::time::Duration),
    #[error(
        "the first volume works, but a second volume cannot be used at the same time: {0}\nTry --jobs 1"
    )]
    SecondVolume(String),
    #[error("a control (self-test) failed, so the results cannot be trusted: {0}")]
    ControlFailed(String),
    #[error("there is nothing to test: {0}")]
    NothingToTest(String),
    #[error("line {line} of the workload is invalid: {cause}. docs/fs.md lists the operations")]
    Workload { line: usize, cause: String },
    #[error("line {line} of {path:?} is invalid: {cause}. docs/fixtures.md describes the format")]
    Manifest { path: PathBuf, line: usize, cause: String },
    #[error("{0}. Check the path, its permissions and the free space")]
    File(#[from] PathError),
    #[error(
        "cannot copy {0:?}: it is a symbolic link or a special file, and the description's `lacks` rules those out. Remove it from the source tree"
    )]
    UnsupportedFile(PathBuf),
    #[error(
        "an `fs` finding is replayed with the commands stored in its evidence, which also holds its image. Remove --keep-in, --export, --harm, --recover, --serve and --check"
    )]
    ReplayOptions,
    #[error("{0:?} already exists, and is never overwritten. Choose another name")]
    Exists(PathBuf),
    #[error(
        "the volume needs {needed} MiB of scratch space, but only {free} MiB are free. Point --scratch at a larger filesystem, or run a smaller test"
    )]
    NoScratchSpace { needed: u64, free: u64 },
    #[error(
        "the peer gave no file listing: {0}. Its command must exit 0 and print hashes as md5sum does"
    )]
    Peer(String),
    #[error(
        "the volume is too small for its second redundant header, which ends at byte {0}. Raise --size"
    )]
    NoRoomForHeader(u64),
    #[error("the volume ran out of space: {0}. Raise --size")]
    VolumeTooSmall(String),
    #[error(
        "{0}. Repeat the original run, or give `brownout replay` the number from a finding's `reproduce` line"
    )]
    Replay(String),
}

impl Error {
    /// A failure of the filesystem under test in `step`. It becomes a finding if the controls have
    /// passed.
    pub(crate) fn step(step: FsStep, message: impl Display) -> Self {
        brownout_block::Error::StepFailed { step, detail: message.to_string() }.into()
    }

    pub(crate) fn control_failed(cause: &str) -> Self {
        Self::ControlFailed(cause.to_owned())
    }

    pub(crate) fn nothing_to_test(cause: &str) -> Self {
        Self::NothingToTest(cause.to_owned())
    }

    /// Whether the user stopped the run while it waited for a child process or a guest.
    pub(crate) fn is_interrupted(&self) -> bool {
        matches!(self, Self::Guest(brownout_vm::Error::Subprocess(SubprocessError::Interrupted)))
    }

    /// Splits a failure of the filesystem into its step and message. Returns other errors as `Err`.
    pub(crate) fn into_step(self) -> Result<(FsStep, String), Self> {
        match self {
            Self::Volume(brownout_block::Error::StepFailed { step, detail }) => Ok((step, detail)),
            other => Err(other),
        }
    }
}

/// Attributes an I/O error to the filesystem under test.
pub(crate) trait FsErrorContext<T> {
    /// Converts an I/O error into a failure of the filesystem in `step`.
    fn during(self, step: FsStep) -> Result<T>;
}

impl<T, E: Into<io::Error>> FsErrorContext<T> for Result<T, E> {
    fn during(self, step: FsStep) -> Result<T> {
        self.map_err(|cause| Error::step(step, cause.into()))
    }
}
