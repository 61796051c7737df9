//! What the engine tells its supervisor: a line of JSON each.

use std::path::PathBuf;

use brownout_base::Check;
use brownout_sys::LoopId;
use serde::{Deserialize, Serialize};

use crate::sharing::Line;

/// The one line that goes the other way: enough has been found.
pub(crate) const STOP: &str = "stop";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Check(Check),
    /// A failure, and a directory of files for the evidence.
    Finding(Check, PathBuf),
    /// A failure in the unit with this number, as it is before shrinking. The supervisor reports it
    /// only if the run ends before `Settled` follows.
    Seen(u64, Check),
    /// The failure in the unit with this number has been reported, or repeats one that has.
    Settled(u64),
    Note(String, String),
    Count(String, u64),
    Result(Line),
    /// This shard has had no unit.
    Idle,
    Attached(LoopId),
    /// The controls have held, so what goes wrong from now on is the filesystem's doing.
    Trusted,
    /// A stage begins, of so many units if that is known.
    Doing(String, Option<u64>),
    /// The engine is getting on, and this many more units are done.
    Pulse(u64),
    /// The last. It holds why the run could not go on.
    Finished(Option<String>),
}
