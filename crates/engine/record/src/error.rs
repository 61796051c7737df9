//! The errors that prevent a recording.

use std::ffi::OsString;
use std::io;

use brownout_dirtree::{SnapshotError, TreeDifference};
use brownout_sys::ptrace::LaunchError;

use crate::UringLimit;

pub(crate) type Result<T, E = RecordError> = std::result::Result<T, E>;

/// Why a workload could not be run or recorded. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum RecordError {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(
        "cannot run the workload {program:?}: {cause}. Give the path of an executable program, or one that is on PATH"
    )]
    NotExecuted { program: OsString, cause: String },
    #[error(
        "cannot create a pseudo-terminal for the workload's stdout: {0}. Mount devpts on /dev/pts"
    )]
    Terminal(io::Error),
    #[error(
        "cannot trace the workload: {0}. Only root can trace a process that changes user or makes itself non-dumpable"
    )]
    Tracing(#[from] io::Error),
    #[error(
        "the workload runs 32-bit code, whose system calls brownout does not record. Use a 64-bit build"
    )]
    Not64Bit,
    #[error(
        "the workload exceeded the limit of {0}. Record a shorter run: repeating the same step rarely finds more bugs"
    )]
    Limit(&'static str),
    #[error(
        "the workload wrote {written} bytes to stdout, but brownout received {read}. The workload must not change its terminal settings"
    )]
    AcksLost { written: usize, read: usize },
    #[error(
        "$BROWNOUT_RECOVERY_ACKS does not hold what the recovery wrote to it. Only append to that file, with `>>`, and only from --recover or --serve"
    )]
    AckFileChanged,
    #[error(
        "the recording no longer matches the data directory at a `{call}` call: {cause}. {UNTRACED_CHANGE_HINT}"
    )]
    Diverged { call: &'static str, cause: String },
    #[error("the recording is incomplete: \"{}\" {}. {UNTRACED_CHANGE_HINT}", .0.path, .0.description)]
    Incomplete(TreeDifference),
    #[error(
        "the recorder and a FUSE daemon that it traces were waiting for each other. Do not run programs from the daemon's mount, pass memory that maps its files to a system call, or put another filesystem on top of it"
    )]
    FuseDeadlock,
    #[error("cannot follow io_uring: the workload {0}")]
    IoUring(#[from] UringLimit),
    #[error(
        "brownout write-protected a mapping of the workload to see its stores, and the kernel refuses to make it writable again. Raise `sysctl vm.max_map_count`, or run the workload without its security policy"
    )]
    MappingStaysProtected,
    #[error("interrupted")]
    Interrupted,
}

const UNTRACED_CHANGE_HINT: &str = "A process that brownout does not trace, such as a daemon that was already running, may have \
    changed the data directory. Keep such processes out of it. If there are none, please report a bug";
