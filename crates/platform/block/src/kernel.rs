//! Watches a kernel's log for bug reports, such as warnings, oopses and lockdep splats.
//!
//! A [`LogClassifier`] turns log lines into [`KernelReport`]s. A guest feeds it the serial console,
//! and [`KernelLogWatch`] feeds it the host's `/dev/kmsg`. Both first verify the classifier with
//! [`PlantedReport`]s.

mod analysis;
mod attribution;
mod case;
mod classifier;
mod control;
mod kmsg;
mod lockdep;
mod patterns;
mod report;
mod watch;

pub use analysis::{KERNEL_ID_PREFIX, KERNEL_LOG_CHECK_ID};
pub use case::{CASE_LOG_PREFIX, FATAL_CASES_VARIABLE, begin_case};
pub use classifier::LogClassifier;
pub use control::{PLANTED_MARK, PlantedReport};
pub(crate) use kmsg::device_warnings;
pub use lockdep::LockdepState;
pub use report::{BugKind, KernelReport, MAX_TRACE_LINES, parse_frame};
pub use watch::KernelLogWatch;
