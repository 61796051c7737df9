//! The messages between the engine and the supervisor. The engine sends one line of JSON for each.

use std::path::PathBuf;

use brownout_base::Check;
use brownout_sys::LoopDeviceId;
use serde::{Deserialize, Serialize};

use crate::sharding::StoredUnitResult;

/// The supervisor's only message to the engine: stop, because the finding limit is reached.
pub(crate) const STOP: &str = "stop";

/// A message from the engine process to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FsMessage {
    Check(Check),
    /// A failed check, and a directory of files to copy into the evidence.
    Finding(Check, PathBuf),
    /// A failure in the work unit with this number, before shrinking. The supervisor reports it
    /// only if the run ends before `ShrinkDone` arrives.
    Unshrunk(u64, Check),
    /// The failure in the work unit with this number has been reported, or is a duplicate.
    ShrinkDone(u64),
    Note(String, String),
    Count(String, u64),
    /// A line to append to `results.jsonl`.
    Result(StoredUnitResult),
    /// This shard had no work to do.
    IdleShard,
    /// The engine attached a loop device, which must be gone when the run ends.
    LoopAttached(LoopDeviceId),
    /// The controls have passed, so later failures are blamed on the filesystem.
    ControlsPassed,
    /// A phase begins: its description, and its number of work units if that is known.
    Phase(String, Option<u64>),
    /// The engine is making progress, and has finished this many more work units.
    Heartbeat(u64),
    /// The engine's last message. It holds the error that stopped the run, if any.
    Finished(Option<String>),
}
