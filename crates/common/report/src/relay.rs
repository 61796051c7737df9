//! A run in a guest, as the run on its host hears of it.
//!
//! Checks travel as the instrument made them, so that the host applies the expectations, once.

use std::io::Write;
use std::path::PathBuf;

use brownout_base::{Check, Figure};
use serde::{Deserialize, Serialize};

/// Starts each line. The terminal's report, on the same stream, never holds it.
const SEPARATOR: char = '\x1e';

/// One call of a [`Run`](crate::Run).
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each is named as its method is")]
pub enum Relayed {
    Check(Check),
    Note(String, String),
    Count(String, u64),
    Figure(Figure),
    LeaveOut(String),
    LeaveOutId(String),
    Terms(serde_json::Map<String, serde_json::Value>),
    Result(serde_json::Value),
    /// It keeps evidence there from now on.
    Evidence(PathBuf),
    /// The instrument has returned.
    Finished,
}

/// In a guest's kernel log, the id of the case that begins follows this.
pub const CASE_MARK: &str = "brownout: case ";
/// The variable that names, a line each, the cases in which earlier boots of a guest went down.
pub const FELLED: &str = "BROWNOUT_RELAYED_FELLED";

/// Logs that the case `id` begins, and says whether it may.
pub(crate) fn begin_case(id: &str) -> bool {
    // The console shows this before the write returns. Without it, a report only names no case.
    let _ = std::fs::write("/dev/kmsg", format!("<5>{CASE_MARK}{id}\n"));
    !std::env::var(FELLED).is_ok_and(|ids| ids.lines().any(|felled| felled == id))
}

impl Relayed {
    /// What a `line` of the guest's output holds, if it is one.
    pub fn parse(line: &str) -> Option<serde_json::Result<Self>> {
        line.strip_prefix(SEPARATOR).map(serde_json::from_str)
    }

    pub(crate) fn send(&self) {
        // A host that misses a line misses the last too, and then the run could not finish.
        let _ = serde_json::to_string(self)
            .map(|json| writeln!(std::io::stdout(), "{SEPARATOR}{json}"));
    }
}
