//! The errors that prevent a run from starting or continuing.

use std::io;
use std::path::PathBuf;

use brownout_process::{ReaperError, SubprocessError};

/// Why `posix` or `pjdfstest` could not run. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error(transparent)]
    Reaper(#[from] ReaperError),
    #[error("cannot test {dir:?}: {cause}. Choose an existing, writable directory with free space")]
    UnusableDir { dir: PathBuf, cause: String },
    #[error(
        "--sandbox {0:?} is outside the directory under test. Use a relative path without `..`"
    )]
    SandboxOutside(PathBuf),
    #[error(
        "cannot use scratch space: {0}. Set TMPDIR to a directory that has free space and is not \
         on the filesystem under test"
    )]
    Scratch(io::Error),
    #[error(
        "a brownout worker process failed: {0}. Check that /proc is mounted. If it is, report \
        this as a bug in brownout"
    )]
    Worker(String),
    #[error(
        "cannot create a private mount namespace: {0}. Run as root, or mount the filesystem \
         yourself and omit --mount"
    )]
    NoNamespace(String),
    #[error("{0}")]
    Mount(String),
    #[error("invalid capabilities file {path:?}: {cause}")]
    Capabilities { path: PathBuf, cause: String },
    #[error("{path}:{line}: {cause}", path = .path.display())]
    Manifest { path: PathBuf, line: usize, cause: String },
    #[error("{0}. Correct the glob")]
    Glob(#[from] globset::Error),
    #[error("nothing is selected from {0}. Check --include and --exclude")]
    NothingSelected(String),
    #[error(
        "{path:?} is not a complete log of prove: {cause}. Save the entire output of `prove -v`"
    )]
    ProveLog { path: PathBuf, cause: String },
    #[error("cannot use --reference {dir:?}: {cause}. Choose a writable directory")]
    Reference { dir: PathBuf, cause: String },
}

impl From<SubprocessError> for Error {
    fn from(error: SubprocessError) -> Self {
        match error {
            SubprocessError::Interrupted => Self::Reaper(ReaperError::Interrupted),
            SubprocessError::Io(cause) => Self::worker(cause),
        }
    }
}

impl Error {
    pub(crate) fn worker(cause: io::Error) -> Self {
        Self::Worker(cause.to_string())
    }
}
