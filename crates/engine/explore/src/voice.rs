//! What an examination says, and to whom.

use std::fmt::Display;

pub use brownout_base::{counted, some_of};

/// How one thing that was judged ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of the report")]
pub enum Status {
    Pass,
    Warn(WarningKind),
    Fail,
    CouldNotRun,
    Skipped,
}

/// Why a warning does not bear on the result. These are kinds of the core's verdict rule, which the
/// library cannot depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarningKind {
    /// The user explicitly accepted this outcome or this limit.
    AcceptedByUser,
    /// The program did something unusual that its contract allows.
    AllowedBehaviour,
}

/// One thing that was judged.
#[derive(Clone, Debug)]
pub struct Remark {
    /// Its name, which stays the same across runs and releases.
    pub id: String,
    /// How it ended.
    pub status: Status,
    /// One line that says what was seen.
    pub message: String,
    /// Lines to show as they are.
    pub excerpt: Vec<String>,
    /// Labels and their texts.
    pub notes: Vec<(String, String)>,
    /// Why the state that it is about was rejected, if it is about one.
    pub rejection: Option<crate::Rejection>,
}

impl Remark {
    /// One with no detail.
    pub fn new(id: impl Into<String>, status: Status, message: impl Display) -> Self {
        let (id, message) = (id.into(), message.to_string());
        Self { id, status, message, excerpt: Vec::new(), notes: Vec::new(), rejection: None }
    }

    /// Adds a labelled text, unless it is empty.
    #[must_use]
    pub fn note(mut self, label: &str, text: impl Display) -> Self {
        let text = Some(text.to_string()).filter(|text| !text.is_empty());
        self.notes.extend(text.map(|text| (label.to_owned(), text)));
        self
    }
}

/// Hears all of an examination but its findings.
pub trait Listener {
    /// Takes something that was judged.
    fn remark(&self, remark: Remark);

    /// Takes something that is neither good nor bad.
    fn note(&self, label: &str, text: String);

    /// Takes a number. Those with one name add up.
    fn count(&self, name: &str, value: u64);

    /// Whether a failure has been reported that the user has not excused.
    fn has_failed(&self) -> bool;

    /// Whether the user has listed failures that are expected.
    fn has_expectations(&self) -> bool;

    /// Hears that nothing whose id begins with `prefix` was tried.
    fn leave_out(&self, _prefix: &str) {}

    /// Begins to show the progress of `what`, if it shows any.
    fn progress(&self, _what: &str, _total: Option<u64>) -> Option<Box<dyn Progress>> {
        None
    }
}

/// A bar, which goes when it is dropped.
pub trait Progress: Sync {
    /// Counts one more unit as done.
    fn advance(&self);

    /// Corrects the total: this many units are left.
    fn set_left(&self, left: u64);

    /// Hides the bar while `print` runs.
    fn aside(&self, print: Box<dyn FnOnce() + '_>);
}

/// Speaks to a listener.
#[derive(Clone, Copy)]
pub struct Voice<'a>(pub &'a dyn Listener);

impl Voice<'_> {
    pub(crate) fn remark(self, remark: Remark) {
        self.0.remark(remark);
    }

    /// Makes a remark that has no detail.
    pub(crate) fn say(self, id: &str, status: Status, message: impl Display) {
        self.remark(Remark::new(id, status, message));
    }

    pub(crate) fn note(self, label: &str, text: impl Display) {
        self.0.note(label, text.to_string());
    }

    pub(crate) fn count(self, name: &str, value: u64) {
        self.0.count(name, value);
    }
}
