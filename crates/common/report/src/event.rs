//! The stream that every report is made from. Its JSON form is stored in evidence.

use std::collections::BTreeMap;

use brownout_base::{Check, Figure, Verdict};
use serde::{Deserialize, Serialize};

/// The format of the stream.
pub(crate) const SCHEMA: &str = "brownout.events/1";

/// One thing that happened in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "event", rename_all = "kebab-case")]
pub(crate) enum Event {
    /// Always the first.
    Started(Start),
    /// Something that the user should know, and that is neither good nor bad.
    Note {
        /// What it is about, in a word.
        label: String,
        /// The note.
        text: String,
    },
    /// A check ended.
    Check(Check),
    /// A number was measured. Those with one name add up.
    Count {
        /// Its name, which ends in `_count`, `_bytes` or `_ns`.
        name: String,
        /// The number.
        value: u64,
    },
    /// Something to draw.
    Figure(Figure),
    /// A shard's word to `merge`, near its end.
    Shard(Part),
    /// The last, unless the run was killed.
    Finished {
        /// How the run ended.
        verdict: Verdict,
    },
}

impl Event {
    /// Its line in the stream.
    pub(crate) fn line(&self) -> Vec<u8> {
        // It holds no map whose keys are not text, and nothing else can fail.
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

/// What `merge` needs of a shard, besides its checks and its results.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Part {
    /// Where its evidence was while it ran.
    pub(crate) dir: String,
    /// The text of its `--expect` file.
    pub(crate) expectations: Option<String>,
    /// No check whose id starts with one of these was tried, so no expectation of one is stale.
    pub(crate) prefixes_left_out: Vec<String>,
    /// Nor were these.
    pub(crate) ids_left_out: Vec<String>,
}

/// What was asked for, and of whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Start {
    pub(crate) schema: String,
    /// The subcommand.
    pub command: String,
    /// The whole command line.
    pub arguments: Vec<String>,
    /// The seed, if the command uses one.
    pub seed: Option<u64>,
    /// Whether a warning fails the run.
    pub deny_warnings: bool,
    /// The versions of brownout and of what it ran on.
    pub identities: BTreeMap<String, String>,
}

impl Start {
    /// The start of a run about which only the subcommand is known.
    pub(crate) fn for_command(command: &str) -> Self {
        Self {
            schema: SCHEMA.to_owned(),
            command: command.to_owned(),
            arguments: Vec::new(),
            seed: None,
            deny_warnings: false,
            identities: BTreeMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::require_published::<Event>(
            "event",
            "brownout.events/1: a line of events.jsonl",
        );
    }
}
