//! `brownout fs`: tests of a described filesystem. Internal to brownout: there is no stable API.
//!
//! A driver under test may hang whoever calls it. So the work is done by an engine, in a process
//! and a mount namespace of its own, and [`fs`] only supervises that. The engine is given all that
//! it needs in a [`Plan`].

mod crash;
mod engine;
mod error;
mod fixtures;
mod full;
mod manifest;
mod message;
mod plan;
mod roundtrip;
mod sample;
mod stuff;
mod supervisor;
mod tree;

pub use crash::{Steps, replay};
pub use engine::{ENGINE, serve};
pub use error::Error;
pub use full::{GUARDIAN, guard};
pub use plan::{CrashTask, FixturesTask, FsOptions, LogTask, Peer, Plan, Task, TreeTask};
pub use supervisor::fs;
