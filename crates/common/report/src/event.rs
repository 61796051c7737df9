//! The events from which every report is built. Evidence stores them as JSON, one on each line.

use std::collections::BTreeMap;
use std::fmt::Display;

use brownout_base::{Check, Figure, Verdict};
use serde::{Deserialize, Serialize};

/// The name and version of the format of `events.jsonl`.
pub(crate) const SCHEMA: &str = "brownout.events/1";

/// One thing that happened in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "event", rename_all = "kebab-case")]
pub(crate) enum StoredEvent {
    /// The first event of every run.
    Started(RunHeader),
    /// Information for the user that does not affect the verdict.
    Note {
        /// A short label for the note's topic.
        label: String,
        /// The note's text.
        text: String,
    },
    /// The result of a check.
    Check(Check),
    /// A measured number. Counts with the same name are added together.
    Count {
        /// The count's name, which ends in `_count`, `_bytes` or `_ns`.
        name: String,
        /// The amount to add.
        value: u64,
    },
    /// A figure for the HTML report.
    Figure(Figure),
    /// Data that `brownout merge` needs, written near the end of a shard's run.
    Shard(ShardTrailer),
    /// The last event, which is missing if the run was killed.
    Finished {
        /// The run's verdict.
        verdict: Verdict,
    },
}

impl StoredEvent {
    pub(crate) fn note(label: &str, text: impl Display) -> Self {
        Self::Note { label: label.to_owned(), text: text.to_string() }
    }

    /// Serializes the event as one line of JSON, including the newline.
    pub(crate) fn to_json_line(&self) -> Vec<u8> {
        // Serialization fails only for maps with non-string keys, and events contain none.
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        line.push(b'\n');
        line
    }

    pub(crate) fn parse(line: &str) -> serde_json::Result<Self> {
        // Nearly all lines are checks, and serde reads a tagged enum at half the speed.
        match line.starts_with(r#"{"event":"check","#) {
            true => serde_json::from_str(line).map(Self::Check),
            false => serde_json::from_str(line),
        }
    }
}

/// The last data that a shard records for `brownout merge`: its location and its expectations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct ShardTrailer {
    /// The path of the shard's evidence directory at the time when the shard ran.
    pub(crate) dir: String,
    /// The contents of the shard's `--expect` file.
    pub(crate) expectations: Option<String>,
    /// Id prefixes of checks that were not run. An expectation for such a check is not stale.
    pub(crate) prefixes_left_out: Vec<String>,
    /// Exact ids of checks that were not run.
    pub(crate) ids_left_out: Vec<String>,
}

/// Describes how a run was started: its command line, seed and software versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct RunHeader {
    pub(crate) schema: String,
    /// The subcommand.
    pub command: String,
    /// The whole command line.
    pub arguments: Vec<String>,
    /// The seed, if the command uses one.
    pub seed: Option<u64>,
    /// Whether a warning fails the run.
    pub deny_warnings: bool,
    /// The versions of brownout and of the system that it ran on, by name.
    pub identities: BTreeMap<String, String>,
}

impl RunHeader {
    /// Creates a header for a run of which only the subcommand is known.
    pub(crate) fn for_command(command: &str) -> Self {
        Self { schema: SCHEMA.to_owned(), command: command.to_owned(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::assert_schema_published::<StoredEvent>(
            "event",
            "brownout.events/1: a line of events.jsonl",
        );
    }
}
