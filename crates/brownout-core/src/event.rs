//! The stream that every report is made from. Its JSON form is stored in evidence.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::verdict::{Status, Verdict};

/// The format of the stream.
pub(crate) const SCHEMA: &str = "brownout.events/1";

/// One thing that happened in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// The last, unless the run was killed.
    Finished {
        /// How the run ended.
        verdict: Verdict,
    },
}

/// What was asked for, and of whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

/// One thing that was judged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    /// Its name, which stays the same across runs and releases.
    pub id: String,
    /// How it ended.
    pub status: Status,
    /// One line that says what was seen.
    pub message: String,
    /// What backs the message up.
    #[serde(default, skip_serializing_if = "Detail::is_empty")]
    pub detail: Detail,
    /// The number that `brownout replay` knows it by, if it can be replayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finding: Option<u32>,
    /// What the instrument needs in order to replay it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay: Option<serde_json::Value>,
    /// Whether the terminal leaves it out, because a summary or a check like it speaks for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quiet: bool,
}

/// The body of a check's report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Detail {
    /// Lines to show as they are, in a fixed-width font.
    pub excerpt: Vec<String>,
    /// Labels and their texts.
    pub notes: Vec<(String, String)>,
    /// A C program that shows the same without brownout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
}

impl Detail {
    pub(crate) fn is_empty(&self) -> bool {
        self.excerpt.is_empty() && self.notes.is_empty() && self.program.is_none()
    }
}

impl Check {
    /// The label of the note that is the same for failures with one cause.
    pub const CAUSE: &str = "cause";
    /// A check with no detail.
    pub fn new(id: impl Into<String>, status: Status, message: impl Display) -> Self {
        Self {
            id: id.into(),
            status,
            message: message.to_string(),
            detail: Detail::default(),
            finding: None,
            replay: None,
            quiet: false,
        }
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
