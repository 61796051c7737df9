//! Why a run could not start, or could not keep or read its evidence.

use std::io;
use std::path::PathBuf;

use crate::Shard;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(
        "cannot write {path:?}: {cause}. Choose a place that you can write to and that has room"
    )]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read {path:?}: {cause}. Check the path and its permissions")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot read {0:?}: it is larger than {1} MiB. Check that it is the right file")]
    TooLarge(PathBuf, u64),
    #[error("cannot read {0:?}: it is not text in UTF-8. Save it as that")]
    NotText(PathBuf),
    #[error("{path:?} is not valid: line {line}: {cause}")]
    Malformed { path: PathBuf, line: usize, cause: String },
    #[error(
        "{0:?} already exists, and evidence is never overwritten. Give --evidence a new directory, or --resume if the command has that and was interrupted"
    )]
    EvidenceExists(PathBuf),
    #[error(
        "{0:?} is inside the evidence directory, which is sealed before reports are written. Put the report beside it"
    )]
    ReportInEvidence(PathBuf),
    #[error("{0:?} holds no events.jsonl. Name a directory that a run wrote with --evidence")]
    NotEvidence(PathBuf),
    #[error(
        "{path:?} has format {found}, and this brownout reads {known}. Open it with a newer brownout"
    )]
    Newer { path: PathBuf, found: String, known: &'static str },
    #[error("the evidence in {dir:?} is damaged: {cause}. Restore it from a copy, or run again")]
    Damaged { dir: PathBuf, cause: String },
    #[error(
        "the evidence in {0:?} has no manifest, so its run did not finish. `brownout report` shows how far it got"
    )]
    Unsealed(PathBuf),
    #[error(
        "{path:?} is no report: {cause}. Name a file that --json wrote, or an evidence directory"
    )]
    NotAReport { path: PathBuf, cause: String },
    #[error(
        "the run in {0:?} did not finish, or judged nothing. Run it again, and name that report"
    )]
    Unfinished(PathBuf),
    #[error(
        "one run is of `brownout {0}` and the other of `brownout {1}`. Name two runs of one command"
    )]
    OtherCommand(String, String),
    #[error("{0:?} already exists, and its reasons would be lost. Name a new file")]
    ExpectationsExist(PathBuf),
    #[error("the run in {0:?} is still going. Wait for it, or stop it")]
    StillGoing(PathBuf),
    #[error(
        "the run in {0:?} has finished, so there is nothing to resume. `brownout report` shows it again"
    )]
    Finished(PathBuf),
    #[error(
        "the run in {0:?} is of another job: {1}. Give the options that it had, or a new --evidence"
    )]
    OtherJob(PathBuf, String),
    #[error("the results in {0:?} are from brownout {1}. Use that release, or run again")]
    OtherRelease(PathBuf, String),
    #[error("the job's terms cannot be stored or read: {0}. Give paths that are UTF-8")]
    Terms(serde_json::Error),
    #[error(
        "{0:?} is not the evidence of a shard. Name the directories that runs with --shard wrote"
    )]
    NotAShard(PathBuf),
    #[error("the shard in {0:?} did not finish: {1}\nRun it again with --resume")]
    UnfinishedShard(PathBuf, String),
    #[error(
        "{dir:?} is a shard of another job than {of:?}: {how}. Give every shard the same options and inputs"
    )]
    ForeignShard { dir: PathBuf, of: PathBuf, how: String },
    #[error("shard {0} is repeated, in {1:?} and {2:?}. Name it once")]
    RepeatedShard(Shard, PathBuf, PathBuf),
    #[error("shards are missing: {0}. Run them, and name their evidence too")]
    MissingShards(String),
    #[error("there is no finding {0}: they are numbered from 1 to {1}")]
    NoSuchFinding(u32, usize),
    #[error("the evidence in {0:?} holds no finding to replay")]
    NoFindings(PathBuf),
    #[error("the system gave no random seed: {0}. Give one with --seed")]
    NoSeed(getrandom::Error),
}
