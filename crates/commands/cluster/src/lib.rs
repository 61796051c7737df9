//! `brownout cluster`: runs the shards of one job as a Slurm job array. Internal to brownout: there
//! is no stable API.
//!
//! [`ClusterJob::open`] prepares a directory that all nodes share, which holds all of the job's
//! state. [`run_shards`] submits a task for each shard, and resubmits those that are lost. A shard
//! is done when its evidence is complete, whatever Slurm says about its task. A resubmitted task
//! resumes from the evidence that the earlier task left.

mod error;
mod job;
mod slurm;
mod watch;

pub use error::Error;
pub use job::{ClusterJob, ClusterOptions};
pub use watch::run_shards;
