//! What is tested: a file, a Linux block device, an NBD export or an iSCSI unit.
//!
//! A target knows nothing of patterns, ranges or verdicts. It carries a [`Request`] and its bytes
//! there, and an [`Answer`] back, so that an agent on another machine could be one too.

mod address;
mod buffer;
mod channel;
mod facts;
mod iscsi;
mod local;
#[cfg(test)]
mod mangle;
mod nbd;
mod request;
pub(crate) mod scsi;
mod tls;
mod wire;

use std::io;

pub use self::address::{Address, without_secret};
pub(crate) use self::buffer::Buffer;
pub(crate) use self::facts::{Facts, Feature, Identity, Sharing, Support};
pub use self::local::Cache;
pub use self::request::Dialect;
pub(crate) use self::request::{Answer, Hint, Op, Refusal, Request};
use crate::options::Plan;

/// The most that one request moves. NBD lets a server hang up on more.
pub(crate) const MOST_TRANSFER_BYTES: u32 = 32 << 20;

/// The answer of a target that has what [`Target::open_absent`] asks for.
pub(crate) const SERVED: &str = "served";

/// A request and its memory, which are the link's until it hands them back.
#[derive(Debug)]
pub(crate) struct Job {
    /// Less than the link's depth, and not that of another job in flight.
    pub(crate) tag: usize,
    pub(crate) request: Request,
    pub(crate) buffer: Buffer,
}

/// Why a link carries no more requests.
#[derive(Debug, thiserror::Error)]
pub enum Breach {
    /// The other end has gone.
    #[error("{0}")]
    Lost(#[from] io::Error),
    /// The other end said what its protocol forbids.
    #[error("{0}")]
    Violation(String),
}

/// Why no link was made.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The conversation broke off.
    #[error("{0}. Check the address, and that the target is running")]
    Breach(#[from] Breach),
    /// The target, or this machine, said no. The text holds the remedy.
    #[error("{0}")]
    Refused(String),
    /// Somebody else is using it.
    #[error("{0}. Unmount or release it. If the range is free all the same, add --allow-busy")]
    Busy(String),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Breach(error.into())
    }
}

/// What a link is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The traffic of the lane with this number.
    Lane(usize),
    /// To see that the target can be opened anew. It may be refused, or kept waiting.
    Again,
}

pub(crate) trait Target: Send + Sync {
    /// Makes a link that keeps up to `depth` requests in flight.
    fn open(&self, purpose: Purpose, depth: usize) -> Result<Box<dyn Link>, OpenError>;

    /// Asks for an export or unit that does not exist, and says in a word what the answer was.
    fn open_absent(&self) -> Result<Option<String>, OpenError> {
        Ok(None)
    }

    /// Has later links agree on none of `dialects`, and says whether that changes anything.
    fn avoid(&self, _dialects: &[Dialect]) -> bool {
        false
    }

    /// Lets go of the device until the next `open`, so that its medium can be changed.
    fn release(&self) {}
}

/// One queue to a target, for one thread.
pub(crate) trait Link: Send {
    /// What the target said of itself when this link was made.
    fn facts(&self) -> &Facts;

    /// Queues `job`. It may not leave before the next `reap`.
    fn submit(&mut self, job: Job);

    /// Waits for a job to end. After a breach, each job in flight ends as [`Answer::Broken`].
    fn reap(&mut self) -> Option<(Job, Answer)>;

    /// Asks for the job with `tag` to be given up, and says whether such a thing can be asked.
    fn abort(&mut self, tag: usize) -> bool;

    /// Why jobs end as [`Answer::Broken`].
    fn breach(&self) -> Option<&Breach>;
}

/// The target that `plan` names. Nothing is opened yet.
pub(crate) fn find(plan: &Plan) -> Box<dyn Target> {
    match &plan.reach.address {
        Address::Local(path) => Box::new(local::Local::new(path.into(), plan)),
        Address::Nbd(address) => Box::new(nbd::Nbd::new(address.clone(), plan)),
        Address::Iscsi(address) => Box::new(iscsi::Iscsi::new(address.clone())),
    }
}

/// A [`Breach::Violation`].
fn violation<T>(text: impl Into<String>) -> Result<T, Breach> {
    Err(Breach::Violation(text.into()))
}

impl From<bytes::TryGetError> for Breach {
    fn from(error: bytes::TryGetError) -> Self {
        Self::Violation(format!("a message ends {} bytes early", error.requested - error.available))
    }
}
