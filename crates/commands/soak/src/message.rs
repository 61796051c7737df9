//! What the engine tells its supervisor: a line of JSON each. A question gets a line back.

use brownout_base::{Check, Figure};
use serde::{Deserialize, Serialize};

use crate::fingerprint::Fingerprint;
use crate::ledger::{Heading, Promise};
use crate::target::Identity;

pub(crate) const YES: &str = "yes";
pub(crate) const NO: &str = "no";
/// Sent at any time: end the traffic, and audit.
pub(crate) const STOP: &str = "stop";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Change {
    Eject,
    Insert,
}

/// What became of a link that was in use during `--power-cycle`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum LinkState {
    /// It answered every read, however slowly.
    Working,
    /// A read failed, or got no answer although a new link did.
    Dead,
    /// Neither it nor a new link answered, so the target may only be slow.
    Silent,
}

/// What can show that `--power-cycle` really cut the power.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PowerCut {
    pub(crate) link: LinkState,
    /// The last writes, which completed and were never flushed. Only a real cut loses one.
    pub(crate) unflushed: Vec<Promise>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Check(Check),
    Note(String, String),
    Count(String, u64),
    Figure(Figure),
    Status(String),
    Identity(Identity),
    /// The traffic has begun, so that a stop still leads to a verdict.
    Soaking,
    Survived(String),
    Ledger(Heading),
    Promised(Vec<Promise>),
    Fingerprint(Fingerprint),
    Question(Question),
    /// The last message of an engine whose target was power-cycled.
    PowerCut(PowerCut),
    /// The last. It holds whether the run did all that was asked, or why it could not run.
    Finished(Result<bool, String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    /// Is this a failure, or was it expected? It comes with the last operations.
    Finding(Box<Check>, Vec<String>),
    /// May the range be destroyed?
    Confirm(String),
    /// Has this risky command been noted for good?
    Risk { tier: u8, test: String, command: String },
    /// Has all that was said so far been written out?
    Heard,
    /// Has the medium been changed by a command? If not, the user has been asked to.
    Medium(Change),
    /// The traffic is over and the links are open. Has `--power-cycle` finished?
    CutPower,
}
