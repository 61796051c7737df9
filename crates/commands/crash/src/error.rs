//! The errors that stop a crash test from running.

use std::io;
use std::path::PathBuf;

use brownout_dirtree::SnapshotError;
use brownout_process::{ReaperError, SubprocessError};
use brownout_record::RecordError;
use brownout_sys::ProcessExit;

use crate::DataPathError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// An error that stops a crash test. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum Error {
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error(transparent)]
    Explore(#[from] brownout_explore::Error),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Reaper(#[from] ReaperError),
    #[error(transparent)]
    Subprocess(#[from] SubprocessError),
    #[error("the process that runs the test on the real filesystem {0}. Please report this\n{1}")]
    ChildFailed(ProcessExit, String),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error(
        "the filesystem did not recover from a power cut: {0}\nThis is a problem in the filesystem, not in the workload. Test the filesystem with `brownout fs crash`"
    )]
    FsRecoveryFailed(String),
    #[error(
        "the filesystem has not responded for {0:?}. Test it with `brownout fs crash`, or raise --workload-timeout"
    )]
    FsHung(std::time::Duration),
    #[error(
        "some writes to the test volume were not recorded. Check that the filesystem description's `mount` uses \"$BROWNOUT_DEVICE\""
    )]
    WritesNotRecorded,
    #[error(
        "cannot use {path:?} as scratch space: {cause}. Pass --scratch a writable directory with free space"
    )]
    Scratch { path: PathBuf, cause: io::Error },
    #[error(
        "the disk that holds the scratch space {0:?} is full, so test results would be unreliable. Free some space, or pass another directory to --scratch"
    )]
    ScratchFull(PathBuf),
    #[error(
        "the workload changed nothing in the data directory, so there is nothing to crash. Make the workload keep its files in its working \
         directory, which is the data directory{hint}"
    )]
    NoChanges {
        hint: String,
        /// The `--data` directories that would cover what the workload wrote elsewhere.
        data: Vec<PathBuf>,
    },
    #[error(
        "the workload changed nothing in the --data directories, so there is nothing to crash. Name the directories in which it keeps its files{hint}"
    )]
    NoChangesHere { hint: String, data: Vec<PathBuf> },
    #[error("--data {path:?} {cause}")]
    DataPath { path: PathBuf, cause: DataPathError },
    #[error("the stored recording was not made with --here. Record the workload again with it")]
    NotRecordedHere,
    #[error(
        "--here runs the commands in {path:?}, which cannot be used: {cause}. Create that directory"
    )]
    WorkingDir { path: PathBuf, cause: io::Error },
    #[error(
        "--data needs a mount namespace to give the commands a private copy, and none could be set up: {0}. No command was run. `brownout doctor` says how to allow namespaces"
    )]
    NoPrivateCopy(String),
    #[error(
        "the recording depends on the path {path:?}, which cannot be recreated: {cause}. Wait for any run that is using that path, and make sure that its parent directory exists"
    )]
    RecordedPath { path: PathBuf, cause: io::Error },
    #[error(
        "the evidence in {0:?} contains no recording. Pass the evidence of a `brownout crash` run that recorded its workload, or one scenario's subdirectory in the evidence of `brownout run`"
    )]
    NoTrace(PathBuf),
    #[error("the recording is inconsistent: {0}. Please report this")]
    InconsistentTrace(#[from] brownout_model::TraceError),
    #[error(
        "the shards' results are inconsistent: {0}. Run all the shards again on the same kind of machine"
    )]
    InconsistentShards(String),
    #[error(
        "cannot write the crashed state to {path:?}: {cause}. Pass a new directory to --keep-in"
    )]
    KeepIn { path: PathBuf, cause: io::Error },
    #[error("cannot export the finding to {path:?}: {cause}. Pass a new directory to --export")]
    Export { path: PathBuf, cause: io::Error },
    #[error("the finding has no harm {number}. Pass --harm a number from 1 to {count}")]
    NoSuchHarm { number: usize, count: usize },
    #[error("cannot find brownout's own binary: {0}. Check that /proc is mounted")]
    OwnProgram(io::Error),
    #[error(
        "$BROWNOUT_OUTCOME contains {0:?}, which is not a valid outcome. Write `committed`, `rolled-back`, or `refused` followed by the type of error"
    )]
    InvalidOutcome(String),
    #[error(
        "the recovery or the check reads the boot id, and brownout cannot give it the new one that follows a power cut, because namespaces are not permitted here ({0}). {remedy}",
        remedy = crate::doctor::namespace_remedy()
    )]
    BootIdShared(String),
    #[error(
        "--atomicity-only needs --read. With --check, make the check itself accept earlier versions"
    )]
    AtomicityWithoutRead,
    #[error("no TCP port is free for the server: {0}. Check that 127.0.0.1 is up")]
    NoFreePort(io::Error),
    #[error(
        "cannot save the workload's stdin for later runs: {0}. Make the workload read its input from a file that --setup creates"
    )]
    Stdin(io::Error),
    #[error("the project file {path:?} cannot be used: {cause}")]
    Project { path: PathBuf, cause: String },
}

impl From<Error> for brownout_explore::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Explore(error) => error,
            Error::Record(RecordError::Limit(limit)) => {
                Self::LimitExceeded { limit, cause: error.into() }
            }
            error => Self::Runner(error.into()),
        }
    }
}
