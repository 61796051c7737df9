//! The stream that every report is made from. Its JSON form is stored in evidence.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::Figure;
use crate::verdict::{Status, Verdict, WarningKind};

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

/// One thing that was judged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Check {
    /// Its name, which stays the same across runs and releases.
    pub id: String,
    /// How it ended.
    pub status: Status,
    /// For a warning, why it does not bear on the result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning_kind: Option<WarningKind>,
    /// One line that says what was seen.
    pub message: String,
    /// What backs the message up.
    #[serde(default, skip_serializing_if = "Detail::is_empty")]
    pub detail: Detail,
    /// The number that `brownout replay` knows it by, if it can be replayed. The run gives it one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finding: Option<u32>,
    /// What the instrument needs in order to replay it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay: Option<serde_json::Value>,
    /// For a merged finding, the directory in the evidence that holds its shard, and its number there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<(String, u32)>,
    /// How it had ended, if the user's expectations have excused it. Its last note is then the reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excused: Option<Status>,
    /// Whether the terminal leaves it out, because a summary or a check like it speaks for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quiet: bool,
}

/// The body of a check's report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Detail {
    /// Lines to show as they are, in a fixed-width font.
    pub excerpt: Vec<String>,
    /// Labels and their texts.
    pub notes: Vec<(String, String)>,
    /// A C program that shows the same without brownout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// What was expected, and what was observed, where the message says both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comparison: Option<(String, String)>,
    /// What the HTML page draws of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub figures: Vec<Figure>,
}

impl Detail {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Check {
    /// The label of the note that is the same for failures with one cause.
    pub const CAUSE: &str = "cause";
    /// That of the note on one that an interrupted run found.
    pub(crate) const EARLIER: &str = "earlier";

    /// A check with no detail.
    pub fn new(id: impl Into<String>, status: Status, message: impl Display) -> Self {
        Self {
            id: id.into(),
            status,
            warning_kind: None,
            message: message.to_string(),
            detail: Detail::default(),
            finding: None,
            replay: None,
            origin: None,
            excused: None,
            quiet: false,
        }
    }

    /// A warning, which leaves the exit status at 0. `kind` says why that is right.
    pub fn warning(id: impl Into<String>, kind: WarningKind, message: impl Display) -> Self {
        Self::new(id, Status::Warn, message).into_warning(kind)
    }

    /// Turns this check into a warning, keeping its message and detail.
    #[must_use]
    pub fn into_warning(self, kind: WarningKind) -> Self {
        Self { status: Status::Warn, warning_kind: Some(kind), ..self }
    }

    pub(crate) fn is_earlier(&self) -> bool {
        self.detail.notes.iter().any(|(label, _)| label == Self::EARLIER)
    }

    /// As its instrument reported it.
    pub(crate) fn unexcused(mut self) -> Self {
        if let Some(status) = self.excused.take() {
            self.status = status;
            self.detail.notes.pop();
        }
        self
    }

    /// Keeps it off the terminal.
    #[must_use]
    pub fn quietly(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Adds a labelled text, unless it is empty.
    #[must_use]
    pub fn note(mut self, label: &str, text: impl Display) -> Self {
        let text = text.to_string();
        if !text.is_empty() {
            self.detail.notes.push((label.to_owned(), text));
        }
        self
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
