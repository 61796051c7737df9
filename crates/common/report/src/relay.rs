//! Relays the events of a run inside a VM guest to the run on the host.
//!
//! Checks are sent before expectations are applied, so that only the host applies them.

use std::io::Write;
use std::path::PathBuf;

use brownout_base::{Check, Figure};
use serde::{Deserialize, Serialize};

/// The prefix of each relayed line. Ordinary report text on the same stream never contains it.
const LINE_PREFIX: char = '\x1e';

/// A message from a guest to its host, which stands for one method call on the guest's
/// [`Run`](crate::Run).
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "variants are named after `Run` methods")]
pub enum RelayMessage {
    Check(Check),
    Note(String, String),
    Count(String, u64),
    Figure(Figure),
    PrefixNotRun(String),
    IdNotRun(String),
    JobConfig(serde_json::Map<String, serde_json::Value>),
    Result(serde_json::Value),
    /// The guest has created its evidence directory at this path.
    EvidenceDir(PathBuf),
    /// The command has returned.
    Finished,
}

/// The prefix of the line in a guest's kernel log that gives the id of the test case now starting.
pub const CASE_LOG_PREFIX: &str = "brownout: case ";
/// The environment variable that lists the test cases that crashed earlier boots of a guest, one on
/// each line.
pub const CRASHED_CASES_VAR: &str = "BROWNOUT_RELAYED_FELLED";

/// Writes the id of the starting case to the kernel log. Returns false if the case crashed an
/// earlier boot, and so must be skipped.
pub(crate) fn begin_case(id: &str) -> bool {
    // The console shows this line before the write returns. If the write fails, the only loss is
    // that a kernel report cannot name the case.
    let _ = std::fs::write("/dev/kmsg", format!("<5>{CASE_LOG_PREFIX}{id}\n"));
    !std::env::var(CRASHED_CASES_VAR).is_ok_and(|ids| ids.lines().any(|crashed| crashed == id))
}

impl RelayMessage {
    /// Parses a `line` of the guest's output. Returns `None` if the line is not a relayed message.
    pub fn parse(line: &str) -> Option<serde_json::Result<Self>> {
        line.strip_prefix(LINE_PREFIX).map(serde_json::from_str)
    }

    pub(crate) fn send(&self) {
        // If stdout fails, the host also misses `Finished`, and reports that the run did not
        // finish.
        let _ = serde_json::to_string(self)
            .map(|json| writeln!(std::io::stdout(), "{LINE_PREFIX}{json}"));
    }
}
