//! `brownout posix` and `brownout pjdfstest`: whether a mounted filesystem behaves. Internal: there is no stable API.
//!
//! A case is a list of calls. It says nothing of their answers: one model of POSIX and Linux judges
//! every call of every case, and of the random sequences too. Only worker processes touch the
//! filesystem, so the run ends and reports however that hangs or dies.

mod answer;
mod call;
mod capabilities;
mod cases;
mod clock;
mod defect;
mod error;
mod execute;
mod feature;
mod identity;
mod model;
mod mount;
mod options;
mod pjdfstest;
mod protocol;
mod pulse;
mod random;
mod remote;
mod reproducer;
mod sandbox;
mod selection;
mod session;
mod site;
mod source;
mod suite;
mod volume;
mod worker;

pub use error::Error;
pub use options::{Mounting, PjdfstestOptions, Place, PosixOptions, Profile, Subject};
pub use pjdfstest::{merge_pjdfstest, pjdfstest};
pub use random::Mix;
pub use selection::Selection;
pub use suite::{list_cases, merge_posix, posix};
pub use volume::posix_on;
pub use worker::{WORKER, serve};

/// The id of the check that a run reports if it skipped every case or file.
const NOTHING_TESTED: &str = "run/nothing-tested";
