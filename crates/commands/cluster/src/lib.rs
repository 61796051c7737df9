//! `brownout cluster`: the shards of one job, as a job array of Slurm's. Internal to brownout: there is no stable API.
//!
//! Slurm schedules, and the shared directory holds all state. A shard is done when its evidence is
//! whole, whatever Slurm says of its task, and each task resumes what an earlier one left.

mod error;
mod job;
mod slurm;
mod watch;

pub use error::Error;
pub use job::{ClusterOptions, Job};
pub use watch::run_shards;
