//! Runs a program under ptrace and yields the [`Trace`](brownout_model::Trace) of what it did in
//! one directory. Internal to brownout: there is no stable API.
//!
//! The recorder keeps no table of descriptors. At each call it asks the kernel which inode is meant,
//! so `dup`, `fork`, `exec`, shared offsets and renamed directories need no handling. Calls that
//! change the directory run one at a time, so the trace has them in the order that they took effect.
//! Every recording ends with a proof: the trace, applied to the starting tree, must give the tree
//! that is really there.

mod calls;
mod error;
mod inputs;
mod log;
mod numbers;
mod observer;
mod outside;
mod recording;
mod session;
mod stacks;
mod tracee;
mod work;
mod writes;

pub use error::RecordError;
pub use inputs::InputWatch;
pub use outside::Outside;
pub use recording::{Clock, Recorder, Recording};
pub use session::{Program, Session, Surroundings};
pub use work::{Work, count_work};
pub use writes::Supervisor;
