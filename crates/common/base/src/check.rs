//! The result of one check, as a command reports it.

use std::fmt::Display;

use crate::{Figure, Status, WarningKind};

/// One thing that was judged.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Check {
    /// Its name, which stays the same across runs and releases.
    pub id: String,
    /// How it ended.
    pub status: Status,
    /// For a warning, why it does not bear on the result.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub warning_kind: Option<WarningKind>,
    /// One line that says what was seen.
    pub message: String,
    /// What backs the message up.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Detail::is_empty"))]
    pub detail: Detail,
    /// The number that `brownout replay` knows it by, if it can be replayed. The run gives it one.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub finding: Option<u32>,
    /// What the instrument needs in order to replay it.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    #[cfg(feature = "serde")]
    pub replay: Option<serde_json::Value>,
    /// For a merged finding, the directory in the evidence that holds its shard, and its number there.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub origin: Option<(String, u32)>,
    /// How it had ended, if the user's expectations have excused it. Its last note is then the reason.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub excused: Option<Status>,
    /// Whether the terminal leaves it out, because a summary or a check like it speaks for it.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "std::ops::Not::not"))]
    pub quiet: bool,
}

/// The body of a check's report.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Detail {
    /// Lines to show as they are, in a fixed-width font.
    pub excerpt: Vec<String>,
    /// Labels and their texts.
    pub notes: Vec<(String, String)>,
    /// A C program that shows the same without brownout.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub program: Option<String>,
    /// What was expected, and what was observed, where the message says both.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub comparison: Option<(String, String)>,
    /// What the HTML page draws of it.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Vec::is_empty"))]
    pub figures: Vec<Figure>,
}

impl Detail {
    /// Whether there is nothing to show.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Check {
    /// The label of the note that is the same for failures with one cause.
    pub const CAUSE: &str = "cause";
    /// That of the note on one that an interrupted run found.
    pub const EARLIER: &str = "earlier";

    /// A check with no detail.
    pub fn new(id: impl Into<String>, status: Status, message: impl Display) -> Self {
        Self {
            id: id.into(),
            status,
            warning_kind: None,
            message: message.to_string(),
            detail: Detail::default(),
            finding: None,
            #[cfg(feature = "serde")]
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

    /// Whether an earlier, interrupted run found this result.
    pub fn is_earlier(&self) -> bool {
        self.detail.notes.iter().any(|(label, _)| label == Self::EARLIER)
    }

    /// As its instrument reported it.
    pub fn unexcused(mut self) -> Self {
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
