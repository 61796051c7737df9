//! Watches a kernel for reports of its own bugs.
//!
//! The [`Classifier`] turns the lines of a log into [`Report`]s. A guest feeds it its console, and
//! [`KernelLog`] feeds it the host's `/dev/kmsg`. Both first verify it with [`PlantedReport`]s.

mod attribution;
mod classifier;
mod control;
mod findings;
mod kmsg;
mod lockdep;
mod patterns;
mod report;
mod watch;

pub use classifier::Classifier;
pub use control::{PLANTED_MARK, PlantedReport};
pub(crate) use kmsg::complaints;
pub use lockdep::Lockdep;
pub use report::{MOST_TRACE_LINES, Report, frame};
pub use watch::KernelLog;
