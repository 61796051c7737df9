//! Why a job could not be submitted or finished.

use std::io;
use std::path::PathBuf;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error("cannot use {path:?}: {cause}. Give --dir a directory that every node can write to")]
    Dir { path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} holds other files, or another job. Give --dir a new directory, or the same command again"
    )]
    OtherJob(PathBuf),
    #[error(
        "the job in {0:?} is over, and what it tested may have changed since. Give --dir a new directory, or its shards to `brownout merge`"
    )]
    Over(PathBuf),
    #[error("another `brownout cluster` is watching {0:?}. Wait for it, or stop it")]
    Watched(PathBuf),
    #[error(
        "cannot run {0}: {1}. Run this where Slurm's commands work: `apt-get install slurm-client`"
    )]
    NoSlurm(&'static str, io::Error),
    #[error("{0} failed: {1}\nCheck --sbatch, and that `sinfo` answers")]
    Slurm(&'static str, String),
    #[error("interrupted, and the job is cancelled. The same command goes on from here")]
    Interrupted,
    #[error("{cause}\nIts tasks may still be running: `scancel --name {name}`")]
    Abandoned { cause: Box<Self>, name: String },
    #[error(
        "{0} of the shards could not finish. Mend that, and the same command goes on from here"
    )]
    Lost(usize),
}
