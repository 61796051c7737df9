//! Why a run could not start, or could not go on.

use std::io;
use std::path::PathBuf;

use brownout_process::KeeperError;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Keeper(KeeperError),
    #[error(
        "cannot test {dir:?}: {cause}. Name a directory that exists, that you can write to, and that has room"
    )]
    Unusable { dir: PathBuf, cause: String },
    #[error("--sandbox {0:?} leads out of the directory. Give a relative path with no `..` in it")]
    SandboxOutside(PathBuf),
    #[error(
        "cannot use scratch space: {0}. Set TMPDIR to a directory that has room, on another filesystem than the one under test"
    )]
    Scratch(io::Error),
    #[error("brownout's worker failed: {0}. Check that /proc is mounted, and report this if it is")]
    Worker(String),
    #[error(
        "a private mount namespace is refused: {0}. Run as root, or mount the filesystem yourself and leave out --mount"
    )]
    NoNamespace(String),
    #[error("{0}")]
    Mount(crate::mount::MountError),
    #[error("cannot read {path:?}: {cause}. Check the path and its permissions")]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "cannot write {path:?}: {cause}. Choose a place that you can write to and that has room"
    )]
    Write { path: PathBuf, cause: io::Error },
    #[error("{path:?} is not valid: {cause}")]
    Capabilities { path: PathBuf, cause: String },
    #[error("{path}:{line}: {cause}", path = .path.display())]
    Manifest { path: PathBuf, line: usize, cause: String },
    #[error("{0}. Correct the glob")]
    Glob(#[from] globset::Error),
    #[error("nothing is selected, of {0}. Check --include and --exclude")]
    NothingSelected(String),
    #[error("{path:?} is not a whole log of prove: {cause}. Save all that `prove -v` prints")]
    ProveLog { path: PathBuf, cause: String },
    #[error("--reference {dir:?} cannot be used: {cause}. Name a directory that you can write to")]
    Reference { dir: PathBuf, cause: String },
}

impl From<KeeperError> for Error {
    fn from(error: KeeperError) -> Self {
        if matches!(error, KeeperError::Interrupted) {
            Self::Interrupted
        } else {
            Self::Keeper(error)
        }
    }
}
