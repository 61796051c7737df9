//! `brownout fs`: tests of a described filesystem. Internal to brownout: there is no stable API.
//!
//! A driver under test may hang whoever calls it. So the work is done by an engine, in a process
//! and a mount namespace of its own, and [`fs`] only supervises that. The engine is given all that
//! it needs in a [`Plan`], so it can as well be in a guest. Where the guest may not outlive a step, the
//! supervisor keeps the disk and the plan, and an agent does one job at a time.

mod agent;
mod boot;
mod crash;
mod engine;
mod error;
mod exercise;
mod fixtures;
mod full;
mod fuzz;
mod manifest;
mod matrix;
mod message;
mod needs;
mod plan;
mod remote;
mod replay;
mod rerun;
mod roundtrip;
mod sample;
mod sharing;
mod site;
mod stuff;
mod supervisor;
mod tree;

pub use agent::{AGENT, WRITER, serve_agent, write_for_ever};
pub use boot::{ROOT, play_root};
pub use crash::{Limits, Steps};
pub use engine::{ENGINE, serve};
pub use error::Error;
pub use full::{GUARDIAN, guard};
pub use fuzz::Change;
pub use matrix::Cell;
pub use plan::{
    CrashTask, FixturesTask, FsOptions, FuzzTask, LogTask, MatrixTask, Peer, Plan, Task, TreeTask,
};
pub use replay::replay;
pub use sharing::{Share, merge};
pub use supervisor::fs;
