//! [`Check`], the unit in which every command reports its results.

use std::fmt::Display;

use crate::{Figure, Status, WarningKind};

/// One judged item in a report: an id, a status, a message and supporting detail.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Check {
    /// The check's identifier, which is stable across runs and releases.
    pub id: String,
    /// The check's result.
    pub status: Status,
    /// For a warning, the reason why it does not affect the verdict.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub warning_kind: Option<WarningKind>,
    /// A one-line description of what was observed.
    pub message: String,
    /// The excerpt, notes and figures that support the message.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "CheckDetail::is_empty"))]
    pub detail: CheckDetail,
    /// The finding number that `brownout replay` accepts. The run assigns a number to each check
    /// that can be replayed.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub finding: Option<u32>,
    /// Command-specific data that `brownout replay` needs to reproduce the finding.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    #[cfg(feature = "serde")]
    pub replay: Option<serde_json::Value>,
    /// For a finding merged from a shard: the shard's subdirectory in the evidence, and the
    /// finding's number within that shard.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub origin: Option<(String, u32)>,
    /// The original status of a check that an `--expect` entry excused. The check's last note then
    /// holds the entry's reason.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub excused: Option<Status>,
    /// Whether the terminal omits this check because a summary or a similar check covers it.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "std::ops::Not::not"))]
    pub quiet: bool,
}

/// The supporting material that a report shows below a check's message.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CheckDetail {
    /// Lines shown verbatim in a fixed-width font, such as part of a trace.
    pub excerpt: Vec<String>,
    /// Labelled notes, as (label, text) pairs.
    pub notes: Vec<(String, String)>,
    /// A C program that reproduces the failure without brownout.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub program: Option<String>,
    /// The expected and the observed value, if the message compares the two.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub comparison: Option<(String, String)>,
    /// Figures that the HTML report draws for this check.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Vec::is_empty"))]
    pub figures: Vec<Figure>,
}

impl CheckDetail {
    /// Whether there is nothing to show.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Check {
    /// The label of the note that names a failure's cause. Failures with one cause share its text.
    pub const CAUSE_LABEL: &str = "cause";
    /// The label of the note that marks a check as carried over from an interrupted run.
    pub const EARLIER_LABEL: &str = "earlier";
    /// The last part of the id of a failure whose cause was not found.
    pub const UNEXPLAINED_ID: &str = "unexplained";

    /// The start of the label of a note that describes another harm from the same cause.
    pub const HARM_LABEL_PREFIX: &str = "harm ";

    /// The label of the note that counts the harms that a finding does not show.
    pub const OMITTED_HARMS_LABEL: &str = "not shown";

    /// Whether a note with `label` says how a step of a crash test ended, or what it printed.
    pub fn is_step_label(label: &str) -> bool {
        const STEPS: [&str; 7] =
            ["workload", "recovery", "server", "ready command", "check", "read command", "outcome"];
        label.ends_with(" said")
            || STEPS.contains(&label)
            || ["processes", "expected", "found"].contains(&label)
    }

    /// The label of the note that describes a finding's harm `number`.
    pub fn harm_label(number: usize) -> String {
        format!("{}{number}", Self::HARM_LABEL_PREFIX)
    }

    /// Creates a check with no detail.
    pub fn new(id: impl Into<String>, status: Status, message: impl Display) -> Self {
        Self {
            id: id.into(),
            status,
            warning_kind: None,
            message: message.to_string(),
            detail: CheckDetail::default(),
            finding: None,
            #[cfg(feature = "serde")]
            replay: None,
            origin: None,
            excused: None,
            quiet: false,
        }
    }

    /// Creates a warning, which leaves the exit status at 0. `kind` says why that is justified.
    pub fn warning(id: impl Into<String>, kind: WarningKind, message: impl Display) -> Self {
        Self::new(id, Status::Warn, message).into_warning(kind)
    }

    /// Turns this check into a warning, keeping its message and detail.
    #[must_use]
    pub fn into_warning(self, kind: WarningKind) -> Self {
        Self { status: Status::Warn, warning_kind: Some(kind), ..self }
    }

    /// Gives this check `kind` if it is a warning. Any other check is returned unchanged.
    #[must_use]
    pub fn with_warning_kind(self, kind: WarningKind) -> Self {
        if self.status == Status::Warn { self.into_warning(kind) } else { self }
    }

    /// Whether this check was carried over from an interrupted run by `--resume`.
    pub fn is_carried_over(&self) -> bool {
        self.note_text(Self::EARLIER_LABEL).is_some()
    }

    /// The text of the first note with `label`.
    pub fn note_text(&self, label: &str) -> Option<&str> {
        self.detail.notes.iter().find(|note| note.0 == label).map(|note| note.1.as_str())
    }

    /// Undoes the effect of an `--expect` entry, restoring the status that the command reported.
    pub fn unexcused(mut self) -> Self {
        if let Some(status) = self.excused.take() {
            self.status = status;
            self.detail.notes.pop();
        }
        self
    }

    /// Hides this check from the terminal. The report files still list it.
    #[must_use]
    pub fn into_quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Adds a labelled note, unless `text` is empty.
    #[must_use]
    pub fn note(mut self, label: &str, text: impl Display) -> Self {
        let text = text.to_string();
        if !text.is_empty() {
            self.detail.notes.push((label.to_owned(), text));
        }
        self
    }
}
