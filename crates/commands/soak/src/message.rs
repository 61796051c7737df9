//! The messages between the engine and its supervisor, other than the events of the report.

use brownout_base::Check;
use serde::{Deserialize, Serialize};

use crate::fingerprint::DeviceFingerprint;
use crate::ledger::{CompletedWrite, LedgerHeader};
use crate::target::TargetIdentity;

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
pub(crate) struct PowerCutObservations {
    pub(crate) link: LinkAfterCut,
    /// The last writes, which completed and were never flushed. Only a real cut loses one.
    pub(crate) unflushed: Vec<CompletedWrite>,
}

/// How the work of one engine process ended.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineExit {
    Complete,
    /// A failure stopped the run before it had done all that was asked.
    StoppedEarly,
    /// `--power-cycle` has run, so a second engine must now verify the ledger.
    PowerCut(PowerCutObservations),
    /// The run could not continue, for this reason.
    Error(String),
}

/// A message from the engine process to its supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineMessage {
    Identity(TargetIdentity),
    /// The soak phase has begun. From now on, Ctrl-C leads to a final audit and a verdict.
    SoakStarted,
    /// The named matrix test sent its risky commands, and this machine did not crash.
    Survived(String),
    /// A flush or FUA has made these writes durable, so they go in the ledger.
    Promised(Vec<CompletedWrite>),
    Fingerprint(DeviceFingerprint),
    Request(EngineRequest),
    /// The engine's last message.
    Finished(EngineExit),
}

/// A task for the supervisor. The engine's thread waits until the task has been done.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineRequest {
    /// Report this finding, with its list of recent requests.
    Report(Box<Check>, Vec<String>),
    /// Show this warning, and get the user's consent to overwrite the range.
    Confirm(String),
    /// Log this risky command durably in the breadcrumb file, before it is sent to the target.
    LogRisk { tier: u8, test: String, command: String },
    /// Replace the ledger file with an empty ledger for this run.
    StartLedger(LedgerHeader),
    /// Do nothing. The reply shows that every earlier message has been handled.
    Barrier,
    /// Run the `-H` command, or ask the user to change the medium.
    ChangeMedium(MediumChange),
    /// Run the `--power-cycle` command.
    CutPower,
}

/// A message from the supervisor to the engine.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SupervisorMessage {
    /// The engine's request has been done.
    Done,
    /// The finding has been reported, and is a failure that no expectation excuses.
    ReportedFailure,
    /// End the soak phase and run the final audit. This can be sent at any time.
    Stop,
}
