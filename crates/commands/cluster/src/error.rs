//! The errors that stop `brownout cluster`.

use std::io;
use std::path::PathBuf;

use brownout_sys::PathError;

/// Why a job could not be submitted or finished. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum Error {
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error("{0}. Give --dir a directory that every node can write to")]
    Dir(#[from] PathError),
    #[error(
        "{0:?} holds another job or unrelated files. Give --dir a new directory, or repeat the original command to resume that job"
    )]
    OtherJob(PathBuf),
    #[error(
        "the job in {0:?} has already finished, and what it tested may have changed since. Give --dir a new directory, or run `brownout merge` on its shards to see the result again"
    )]
    AlreadyMerged(PathBuf),
    #[error(
        "another `brownout cluster` is already running the job in {0:?}. Wait for it, or stop it"
    )]
    AlreadyRunning(PathBuf),
    #[error(
        "cannot run {0}: {1}. Run brownout on a machine that has Slurm's client commands (`apt-get install slurm-client`)"
    )]
    NoSlurm(&'static str, io::Error),
    #[error("{0} failed: {1}\nCheck the --sbatch options, and that `sinfo` works")]
    Slurm(&'static str, String),
    #[error("interrupted, so the Slurm job was cancelled. Run the same command again to resume it")]
    Interrupted,
    #[error(
        "{cause}\nThe job's tasks may still be running. Cancel them with `scancel --name {name}`"
    )]
    CancelFailed { cause: Box<Self>, name: String },
    #[error(
        "{0} of the shards could not finish. Fix the cause, then run the same command again to resume the job"
    )]
    ShardsFailed(usize),
}
