//! `brownout posix` and `brownout pjdfstest`, which test whether a mounted filesystem follows POSIX
//! and the Linux manual pages. This crate is internal and has no stable API.
//!
//! - An `FsCall` is one filesystem operation, such as `rename` or `pwrite`.
//! - A `PosixCase` makes a series of calls. It does not state their expected results.
//! - The `PosixModel` is an in-memory filesystem that knows which results each call may have. It
//!   verifies every call of every case, and of the random sequences too.
//! - A `CaseSession` runs one case: the `CallExecutor` makes each call on the real filesystem, and
//!   the model verifies the result. A result that the model rejects is a `CaseDefect`.
//! - The `SuiteRunner` distributes cases to worker processes. It shrinks each new defect, replays
//!   it on a reference filesystem, and reports each cause once, with a reproducer in C.
//!
//! Only the workers touch the filesystem under test, so a run still ends with a report when that
//! filesystem hangs or its daemon dies.
//!
//! [`pjdfstest()`] shares the mounting and the workers, but runs pjdfstest's own test files instead
//! of the cases.

mod c_source;
mod call;
mod call_page;
mod call_result;
mod capabilities;
mod cases;
mod clock;
mod defect;
mod error;
mod execute;
mod feature;
mod identity;
mod mismatch;
mod model;
mod mount;
mod options;
mod pjdfstest;
mod protocol;
mod random;
mod reproducer;
mod sandbox;
mod selection;
mod session;
mod suite;
mod volume;
mod worker;
mod worker_handle;
mod workspace;

pub use error::Error;
pub use options::{
    FsLocation, KnownFailureSkipMode, MountCommands, PjdfstestOptions, PjdfstestResultSource,
    PosixOptions,
};
pub use pjdfstest::{merge_pjdfstest, pjdfstest};
pub use random::RandomMix;
pub use selection::IdSelection;
pub use suite::{list_cases, merge_posix, posix};
pub use volume::posix_on;
pub use worker::{WORKER, serve};

/// The id of the check that a run reports if it skipped every case or file.
const NOTHING_TESTED: &str = "run/nothing-tested";
