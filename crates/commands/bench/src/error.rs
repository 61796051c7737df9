//! The errors that stop a benchmark, or a report on one, from running.

use std::io;
use std::path::PathBuf;

use brownout_sys::PathError;

/// An error of `bench`. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error(transparent)]
    Reaper(#[from] brownout_process::ReaperError),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error("{path:?} is not valid: {cause}")]
    Malformed { path: PathBuf, cause: String },
    #[error("{0}. Check that it exists, its permissions, and that its disk has room")]
    File(#[from] PathError),
    #[error(
        "no case is selected. Pass --case ID for an exploratory run, or --all for a run that can be admitted. The cases are {0}"
    )]
    NoSelection(String),
    #[error("the family has no case {0:?}. Its cases are {1}")]
    NoSuchCase(String, String),
    #[error(
        "--pairs {0} is too few to reach the required confidence. Give at least {1}, or omit the option"
    )]
    TooFewPairs(u32, u32),
    #[error(
        "the command for the identity {name:?} {result}. It must exit with 0 and print a version or a digest"
    )]
    Identity { name: String, result: String },
    #[error("there is no cache directory for fixtures. Name one with --cache-dir")]
    NoCacheDir,
    #[error(
        "{0:?} is not empty and is not a brownout fixture cache. Give --cache-dir a new or empty directory"
    )]
    ForeignCache(PathBuf),
    #[error(
        "the symlink {0:?} is absolute or points outside its fixture, so samples would share its target. Copy the target into the fixture"
    )]
    FixtureLink(PathBuf),
    #[error(
        "cannot use the cgroup {path:?}: {cause}. Run as root, or give --cgroup-parent a writable cgroup that enables the memory controller for its children"
    )]
    Cgroup { path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} holds evidence from `brownout {1}`, but evidence from `brownout bench` is needed"
    )]
    NotBenchEvidence(PathBuf, String),
    #[error(
        "the control failed: brownout did not recognise reads from tmpfs as cached, so it could mistake other cached reads for disk reads. Check that /dev/shm is a tmpfs"
    )]
    CacheControlFailed,
}
