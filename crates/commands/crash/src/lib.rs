//! `brownout crash`, with `run`, `init`, `replay` and `demo`. Internal to brownout: there is no
//! stable API.
//!
//! [`crash()`] runs the user's workload under the recorder, and passes the trace to
//! `brownout-explore`, which lists the states that a power loss could leave. This crate runs the
//! user's commands on those states, and stores what is needed to replay each finding.
//!
//! - A `Scenario` holds the workload, the recovery and check commands, and their environment.
//! - A `CrashWorkspace` is the scratch space, including the data directory in which commands run.
//! - `UserDirs` are the user's own directories that `--data` and `--here` name.
//! - A `CommandRunner` writes one crash state to disk and runs the commands on it. Each parallel
//!   job has its own.
//! - A `TraceEvidenceWriter` saves traces in the evidence, for [`replay()`] and `--trace`.

mod ack_pattern;
mod caveat;
mod command;
mod crash;
mod demo;
mod doctor;
mod error;
mod evidence;
mod export;
mod figures;
mod next_command;
mod options;
mod outside;
mod prepare;
mod project;
mod real_fs;
mod recording;
mod replay;
mod runner;
mod scenario;
mod schedules;
mod sharding;
mod stdin;
mod stored;
mod user_dirs;
mod workspace;

pub use ack_pattern::AckPattern;
pub use brownout_explore::{ExploreOptions, FileRole, FileRoleOptions, MAX_DEPTH};
pub use brownout_model::{FaultKind, PersistenceModel};
pub use crash::crash;
pub use demo::{DemoStep, demo, run_demo_step};
pub use doctor::doctor;
pub use error::Error;
use error::Result;
pub use next_command::is_test_suite;
pub use options::{
    ANY_REFUSAL, CheckOptions, CrashOptions, InjectItem, RealFsOptions, ReplayOptions, TraceSource,
    parse_role,
};
pub use project::{
    PROJECT_FILE, ProjectLanguage, ProjectOptions, ProjectProfile, init, run_project,
};
pub use replay::replay;
pub use schedules::MAX_SCHEDULES;
pub use sharding::merge;
pub use user_dirs::DataPathError;
