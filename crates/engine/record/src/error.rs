//! Why there is no recording.

use std::ffi::OsString;
use std::io;

use brownout_dirtree::SnapshotError;
use brownout_model::TreePath;
use brownout_sys::ptrace::LaunchError;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RecordError {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(
        "cannot run the workload {program:?}: {cause}. Give the path of an executable program, or one that is on PATH"
    )]
    NotExecuted { program: OsString, cause: String },
    #[error("cannot make a terminal for the workload's stdout: {0}. Mount devpts on /dev/pts")]
    Terminal(io::Error),
    #[error(
        "cannot follow the workload: {0}. A process that changes user or makes itself undumpable can be followed only by root"
    )]
    Tracing(#[from] io::Error),
    #[error(
        "the workload runs 32-bit code, whose system calls brownout does not record. Use a 64-bit build"
    )]
    Foreign,
    #[error(
        "the workload went past the limit of {0}. Record a shorter run: repeats of one step add little"
    )]
    Limit(&'static str),
    #[error(
        "the workload wrote {written} bytes to stdout, and {read} arrived. It must leave its terminal's settings alone"
    )]
    Acks { written: usize, read: usize },
    #[error("the recording lost track of the data directory at a `{call}`: {cause}. {UNSEEN}")]
    Diverged { call: &'static str, cause: String },
    #[error("the recording is incomplete: \"{path}\" {difference}. {UNSEEN}")]
    Unproven { path: TreePath, difference: String },
    #[error("interrupted")]
    Interrupted,
}

const UNSEEN: &str = "Something changed it unseen: keep other processes, such as a daemon that was already running, out of the data \
                      directory. If there are none, please report this";
