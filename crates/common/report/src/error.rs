//! Errors in starting a run, reading the user's files, and writing or reading evidence.

use std::io;
use std::path::{Path, PathBuf};

use crate::Shard;

/// An error from this crate. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum Error {
    #[error("cannot write {path:?}: {cause}. Choose a writable location with free space")]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read {path:?}: {cause}. Check the path and its permissions")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot read {0:?}: it is larger than {1} MiB. Check that it is the right file")]
    TooLarge(PathBuf, u64),
    #[error("cannot read {0:?}: it is not UTF-8 text. Convert the file to UTF-8")]
    NotUtf8(PathBuf),
    #[error("{path:?} is not valid: line {line}: {cause}")]
    Malformed { path: PathBuf, line: usize, cause: String },
    #[error(
        "{0:?} already exists, and evidence is never overwritten. Pass a new directory to --evidence, or continue an interrupted run with --resume if the command supports it"
    )]
    EvidenceExists(PathBuf),
    #[error(
        "{0:?} is inside the evidence directory, which is sealed before reports are written. Write the report outside that directory"
    )]
    ReportInEvidence(PathBuf),
    #[error(
        "{0:?} is not an evidence directory: it has no events.jsonl. Pass a directory that a run wrote with --evidence"
    )]
    NotEvidence(PathBuf),
    #[error(
        "{path:?} has format {found}, but this version of brownout reads only {supported}. Open it with a newer brownout"
    )]
    UnsupportedFormat { path: PathBuf, found: String, supported: &'static str },
    #[error("the evidence in {dir:?} is damaged: {cause}. Restore it from a copy, or run again")]
    DamagedEvidence { dir: PathBuf, cause: String },
    #[error(
        "the evidence in {0:?} has no manifest, so its run did not finish. `brownout report` shows the results so far"
    )]
    Unsealed(PathBuf),
    #[error(
        "{path:?} is not a brownout report: {cause}. Pass a file that --json wrote, or an evidence directory"
    )]
    NotAReport { path: PathBuf, cause: String },
    #[error(
        "the run in {0:?} did not finish, or checked nothing. Run the command again, and pass the new report"
    )]
    IncompleteRun(PathBuf),
    #[error(
        "cannot compare a run of `brownout {0}` with a run of `brownout {1}`. Pass two runs of the same command"
    )]
    CommandMismatch(String, String),
    #[error(
        "{0:?} already exists, and overwriting it would lose the reasons written there. Choose a new file name"
    )]
    ExpectationsExist(PathBuf),
    #[error("the run in {0:?} is still in progress. Wait for it to finish, or stop it")]
    RunInProgress(PathBuf),
    #[error(
        "the run in {0:?} has finished, so there is nothing to resume. `brownout report` shows its results"
    )]
    AlreadyFinished(PathBuf),
    #[error(
        "cannot resume the run in {0:?}, which had different settings: {1}. Pass the same options as before, or a new --evidence directory"
    )]
    JobMismatch(PathBuf, String),
    #[error(
        "the results in {0:?} were written by brownout {1}, and only that release can read them. Use that release, or start a new run"
    )]
    ReleaseMismatch(PathBuf, String),
    #[error("cannot store or read the run's settings: {0}. Use only paths that are valid UTF-8")]
    JobConfig(serde_json::Error),
    #[error(
        "{0:?} is not the evidence of a shard. Pass the evidence directories of runs that used --shard"
    )]
    NotAShard(PathBuf),
    #[error("the shard in {0:?} did not finish: {1}\nRun it again with --resume")]
    UnfinishedShard(PathBuf, String),
    #[error(
        "{dir:?} does not belong to the same sharded job as {first:?}: {difference}. Run every shard with the same options and inputs"
    )]
    ShardMismatch { dir: PathBuf, first: PathBuf, difference: String },
    #[error("shard {0} was given twice, in {1:?} and {2:?}. Pass each shard only once")]
    DuplicateShard(Shard, PathBuf, PathBuf),
    #[error("shards are missing: {0}. Run those shards, and pass their evidence directories too")]
    MissingShards(String),
    #[error("there is no finding {0}: the findings are numbered from 1 to {1}")]
    NoSuchFinding(u32, usize),
    #[error("the evidence in {0:?} holds no finding to replay")]
    NoFindings(PathBuf),
    #[error("cannot get a random seed from the system: {0}. Pass one with --seed")]
    NoSeed(getrandom::Error),
}

impl Error {
    /// Returns a function that wraps an error in reading `path`.
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        move |cause| Self::Read { path: path.to_owned(), cause }
    }

    /// Returns a function that wraps an error in writing `path`.
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        move |cause| Self::Write { path: path.to_owned(), cause }
    }
}
