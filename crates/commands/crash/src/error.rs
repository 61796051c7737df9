//! Why a crash test could not run.

use std::io;
use std::path::PathBuf;

use brownout_dirtree::SnapshotError;
use brownout_process::KeeperError;
use brownout_record::RecordError;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error(transparent)]
    Examine(#[from] brownout_explore::Error),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Keeper(#[from] KeeperError),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error(
        "the filesystem did not recover from a power cut: {0}\nThat is not the workload's doing. Test the filesystem with `brownout fs crash`"
    )]
    Unrecovered(String),
    #[error(
        "the filesystem has not answered for {0:?}. Test it with `brownout fs crash`, or raise --workload-timeout"
    )]
    Hung(std::time::Duration),
    #[error(
        "the volume's writes were not all recorded. Check that the description's `mount` uses \"$BROWNOUT_DEVICE\""
    )]
    Unrecorded,
    #[error(
        "cannot use {path:?} as scratch space: {cause}. Give --scratch a directory that you can write to and that has room"
    )]
    Scratch { path: PathBuf, cause: io::Error },
    #[error(
        "the disk that holds the scratch space {0:?} is full, so a failure there proves nothing. Free some space, or give --scratch another directory"
    )]
    ScratchFull(PathBuf),
    #[error(
        "the workload changed nothing in the data directory, so there is nothing to crash. That directory is its working \
         directory: have it keep its files there{0}"
    )]
    Untouched(String),
    #[error(
        "the recording holds the path {path:?}, which cannot be made again: {cause}. Wait for any run that is using it, and see that its parent exists"
    )]
    RecordedPath { path: PathBuf, cause: io::Error },
    #[error(
        "the evidence in {0:?} holds no recording. Name the evidence of a `brownout crash` run that got as far as recording its workload, or a scenario's directory in that of `brownout run`"
    )]
    NoTrace(PathBuf),
    #[error("the recording is inconsistent: {0}. Please report this")]
    Inconsistent(#[from] brownout_model::TraceError),
    #[error("the shards do not add up: {0}. Run them again, on one kind of machine")]
    Disagreement(String),
    #[error("cannot leave the crashed tree in {path:?}: {cause}. Give --keep-in a new directory")]
    Keep { path: PathBuf, cause: io::Error },
    #[error("cannot find brownout's own binary: {0}. Check that /proc is mounted")]
    OwnProgram(io::Error),
    #[error(
        "$BROWNOUT_OUTCOME holds {0:?}. Write `committed`, `rolled-back`, or `refused` and the type of the error"
    )]
    Outcome(String),
    #[error("no TCP port is free for the server: {0}. Check that 127.0.0.1 is up")]
    Port(io::Error),
    #[error(
        "cannot keep the workload's stdin for running it again: {0}. Have the workload read a file that --setup makes"
    )]
    Stdin(io::Error),
    #[error("the project file {path:?} cannot be used: {cause}")]
    Project { path: PathBuf, cause: String },
}

impl From<Error> for brownout_explore::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Examine(error) => error,
            Error::Record(RecordError::Limit(limit)) => {
                Self::Runaway { limit, cause: error.into() }
            }
            error => Self::Worker(error.into()),
        }
    }
}
