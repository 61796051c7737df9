//! The messages between the engine and its supervisor.
//!
//! The engine sends each message as a line of JSON. The supervisor answers a question with a line
//! that says yes or no.

use brownout_base::{Check, Figure};
use serde::{Deserialize, Serialize};

use crate::fingerprint::Fingerprint;
use crate::ledger::{CompletedWrite, LedgerHeader};
use crate::target::TargetIdentity;

pub(crate) const YES: &str = "yes";
pub(crate) const NO: &str = "no";
/// Tells the engine to end the soak phase and run the final audit. It can be sent at any time.
pub(crate) const STOP: &str = "stop";

/// A step of the removable-medium test (`-R`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MediumChange {
    Eject,
    Insert,
}

/// What happened to the link that was kept open during `--power-cycle`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum LinkAfterCut {
    /// The link answered every read, however slowly.
    Working,
    /// A read on the link failed, or got no reply although a new link did.
    Dead,
    /// Neither the link nor a new one answered, so the target may only be slow.
    Silent,
}

/// The observations that can show whether `--power-cycle` really cut the power.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PowerCutInfo {
    pub(crate) link: LinkAfterCut,
    /// The last writes, which completed and were never flushed. Only a real cut loses one.
    pub(crate) unflushed: Vec<CompletedWrite>,
}

/// A message from the engine process to its supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineMessage {
    Check(Check),
    Note(String, String),
    Count(String, u64),
    Figure(Figure),
    Status(String),
    Identity(TargetIdentity),
    /// The soak phase has begun. From now on, Ctrl-C leads to a final audit and a verdict.
    SoakStarted,
    /// The named matrix test sent its risky commands, and this machine did not crash.
    Survived(String),
    /// Tells the supervisor to start a new ledger.
    StartLedger(LedgerHeader),
    /// A flush or FUA has made these writes durable, so they go in the ledger.
    Promised(Vec<CompletedWrite>),
    Fingerprint(Fingerprint),
    Question(EngineQuestion),
    /// The last message of an engine whose target was power-cycled.
    PowerCut(PowerCutInfo),
    /// The engine's last message: whether the run did all that was asked, or why it could not run.
    Finished(Result<bool, String>),
}

/// A message after which the engine's thread waits for the supervisor to answer yes or no.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineQuestion {
    /// Report this finding, with its list of recent requests. Yes means an unexpected failure.
    Finding(Box<Check>, Vec<String>),
    /// Show this warning, and get the user's consent to overwrite the range.
    Confirm(String),
    /// Log this risky command durably in the breadcrumb file, before it is sent to the target.
    RiskyCommand { tier: u8, test: String, command: String },
    /// Answer once every earlier message has been handled.
    Barrier,
    /// Change the medium. Yes means that the `-H` command did so, and no that the user was asked
    /// to.
    ChangeMedium(MediumChange),
    /// Run the `--power-cycle` command, and answer when it has finished.
    CutPower,
}
