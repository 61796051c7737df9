//! The explorer: runs the stages of a crash test on a recorded trace, and reports the findings.
//! Internal to brownout: there is no stable API.
//!
//! - [`explore`] is the entry point. It first runs the *controls*, which show that the user's check
//!   can both pass and fail. It then crashes the workload, injects faults into the workload,
//!   crashes the recovery, and injects faults into the recovery.
//! - A [`Runner`] runs the user's workload, recovery and check, which are called *steps*. `brownout
//!   crash` implements it with processes, and `brownout-sim` with closures. This crate does no I/O
//!   of its own.
//! - An [`Execution`] is one recorded run of the workload or of a recovery, and a [`CrashState`] is
//!   what one crash of that run leaves. A recovery starts from a crash state, so a failure that
//!   needs several crashes is a chain of executions and crash states.
//! - The [`Checker`] gives each [`CheckInput`] (files and acknowledgements) to a runner, and caches
//!   the [`CheckResult`]. A state must also satisfy brownout's own [`Invariants`].
//! - A [`Reporter`] receives the results. Each finding comes with a [`Reproducer`].

mod check_result;
mod checker;
mod config;
mod controls;
mod damage;
mod error;
mod execution;
mod explain;
mod findings;
mod globs;
mod input_control;
mod invariants;
mod receipt;
mod reporter;
mod runner;
mod stages;
mod verdict_store;

pub use check_result::{
    CheckResult, FailureKind, RecoveryOutcome, Rejection, StepFailure, describe_outcomes,
};
pub use checker::{Checker, hang_timeout};
pub use config::{
    CheckConfig, DEFAULT_WORKLOAD_TIMEOUT, ExploreOptions, MAX_DEPTH, Role, RoleOptions, UserAdvice,
};
pub use controls::run_controls;
pub use error::Error;
pub use execution::{CheckInput, CheckInputKey, CrashState, Execution, Reproducer};
pub use explain::{describe_origin, op_row, trace_listing};
pub use findings::fault_clause;
pub use globs::GlobList;
pub use invariants::{FileDigests, Invariants, file_digests};
pub use reporter::{
    ProgressBar, Remark, Reporter, ReporterRef, Status, WarningKind, abbreviated_list, pluralize,
};
pub use runner::{
    CheckMode, FaultedRecovery, ObservedReads, RecordedRun, Runner, WorkerPool, WorkloadRun,
};
pub use stages::{
    ExploreConfig, MAX_FAULT_RETRIES, REFUSED_AFTER_ACK_COUNT, RealCrashState, RealCrashes,
    all_pass_message, explore, floor_points, run_recovery_with_fault, run_workload_with_fault,
};
pub use verdict_store::{ConfirmedResult, ShardSummary, VerdictStore};
