//! `brownout fs`: tests a filesystem driver on volumes that brownout creates. Internal to brownout:
//! there is no stable API.
//!
//! An [`FsPlan`] describes one run: the filesystem, the seed, and an [`FsTask`], which is the
//! subcommand with its options. [`run_fs`] executes the plan.
//!
//! A broken driver can hang any process that calls it, so the main process (the *supervisor*) never
//! touches a volume. It starts one of two child processes, on the host or in a guest:
//!
//! - The *engine* runs a whole subcommand in its own mount namespace, and sends back the results.
//! - An *agent* executes one request at a time on a disk that the supervisor owns. `fs fuzz`, `fs
//!   matrix` and `fs boot` use agents, because they must continue after the guest has died.
//!
//! Every subcommand starts with its *controls*: self-tests which show that an undamaged volume
//! passes and that deliberate damage is detected. An error during the controls is could-not-run. An
//! error from the filesystem after them is a finding.

mod agent;
mod agent_session;
mod boot;
mod crash;
mod engine;
mod error;
mod fixtures;
mod full;
mod fuzz;
mod manifest;
mod matrix;
mod message;
mod needs;
mod pattern;
mod plan;
mod remote;
mod replay;
mod rerun;
mod roundtrip;
mod run_program;
mod sample;
mod sharding;
mod supervisor;
mod tree;

pub use agent::{AGENT_COMMAND, WRITER_COMMAND, serve_agent, serve_writer};
pub use boot::{BOOT_INIT_COMMAND, serve_boot_init};
pub use crash::{BudgetOptions, FsWorkload};
pub use engine::{ENGINE_COMMAND, serve_engine};
pub use error::Error;
pub use full::{THAW_GUARD_COMMAND, serve_thaw_guard};
pub use fuzz::ByteMutation;
pub use matrix::MatrixCell;
pub use plan::{
    CrashTask, FixturesTask, FsOptions, FsPlan, FsTask, FuzzTask, LogTask, MatrixTask,
    RoundtripPeer, TreeTask,
};
pub use replay::replay;
pub use sharding::{WorkAssignment, merge};
pub use supervisor::run_fs;
