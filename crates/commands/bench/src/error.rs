//! Why a benchmark, or a report of one, could not run.

use std::io;
use std::path::{Path, PathBuf};

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error(transparent)]
    Keeper(#[from] brownout_process::KeeperError),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error("{path:?} is not valid: {cause}")]
    Malformed { path: PathBuf, cause: String },
    #[error(
        "cannot use {path:?}: {cause}. Check that it exists, its permissions, and that its disk has room"
    )]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "choose what to run: --case ID while you work, or --all for evidence. The cases are {0}"
    )]
    NoSelection(String),
    #[error("the family has no case {0:?}. Its cases are {1}")]
    NoSuchCase(String, String),
    #[error(
        "--pairs {0} is too few for a verdict with the confidence that is asked. Give at least {1}, or leave it out"
    )]
    TooFewPairs(u32, u32),
    #[error(
        "the command of the identity {name:?} {said}. Correct it, so that it prints what identifies the thing"
    )]
    Identity { name: String, said: String },
    #[error("there is no cache directory for fixtures. Name one with --cache-dir")]
    NoCache,
    #[error("{0:?} holds other things than brownout's fixtures. Give --cache-dir a new directory")]
    ForeignCache(PathBuf),
    #[error(
        "the fixture {0:?} links to something outside itself, which samples would share. Copy that into it"
    )]
    FixtureLink(PathBuf),
    #[error(
        "cannot use the cgroup {path:?}: {cause}. Run as root, or give --cgroup-parent one that you may write to and that enables the memory controller for its children"
    )]
    Cgroup { path: PathBuf, cause: io::Error },
    #[error("{0:?} is the evidence of `brownout {1}`. This needs that of `brownout bench`")]
    OtherEvidence(PathBuf, String),
    #[error(
        "the control failed: reads from tmpfs were not seen to be at cache speed, so others might not be. Check that /dev/shm is a tmpfs"
    )]
    BlindToCache,
}

impl Error {
    /// For `map_err`.
    pub(crate) fn at<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause: cause.into() }
    }
}
