//! `brownout fs`: tests a filesystem driver on volumes that brownout creates. Internal to brownout:
//! there is no stable API.
//!
//! An [`FsPlan`] describes one run: the filesystem, the seed, and an [`FsTask`], which is the
//! subcommand with its options. [`run_fs`] executes the plan.
//!
//! A broken driver can hang any process that calls it, so the main process (the *supervisor*) never
//! touches a volume. A child process, the *engine*, does that, on the host or in a guest. Most
//! subcommands are one job for one engine, which sends back events. `fs fuzz`, `fs matrix` and `fs
//! boot` must continue after a guest has died, so for them the supervisor owns the disk, and sends
//! the engine one request at a time.
//!
//! Every subcommand starts with its *controls*: self-tests which show that an undamaged volume
//! passes and that deliberate damage is detected. An error during the controls is could-not-run. An
//! error from the filesystem after them is a finding.

mod boot;
mod checks;
mod context;
mod crash;
mod disk;
mod disk_session;
mod engine;
mod error;
mod fixtures;
mod full;
mod fuzz;
mod manifest;
mod matrix;
mod needs;
mod pattern;
mod plan;
mod protocol;
mod replay;
mod roundtrip;
mod run_program;
mod sample;
mod sharding;
mod supervisor;
mod tree;
mod volumes;
mod walk;

pub use boot::{BOOT_INIT_COMMAND, serve_boot_init};
pub use crash::{BudgetOptions, FsWorkload};
pub use engine::{ENGINE_COMMAND, serve_engine};
pub use error::Error;
use error::Result;
pub use full::{THAW_GUARD_COMMAND, serve_thaw_guard};
pub use fuzz::{ByteMutation, FUZZ_ID_PREFIX};
pub use matrix::MatrixCell;
pub use plan::{
    FixturesTask, FsCrashOptions, FsFuzzOptions, FsMatrixOptions, FsOptions, FsPlan, FsTask,
    RoundtripPeer, TreeFileSource, WriteLogReplayTask,
};
pub use replay::replay;
pub use sharding::{WorkAssignment, merge};
pub use supervisor::run_fs;
