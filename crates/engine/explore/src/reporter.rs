//! The interface through which the explorer reports checks, notes, counts and progress.

use std::fmt::Display;

pub use brownout_base::{abbreviated_list, pluralize};

/// The result of one reported check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of the report")]
pub enum Status {
    Pass,
    Warn(WarningKind),
    Fail,
    CouldNotRun,
    Skipped,
}

/// Why a warning does not affect the verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarningKind {
    /// The user explicitly accepted this outcome or this limit.
    AcceptedByUser,
    /// The program did something unusual that its contract allows.
    AllowedBehaviour,
}

/// One item in the report, with its status and explanation.
#[derive(Clone, Debug)]
pub struct Remark {
    /// The item's id, which is stable across runs and releases.
    pub id: String,
    /// Whether the item passed.
    pub status: Status,
    /// A one-line summary of what was observed.
    pub message: String,
    /// Lines of the trace, shown verbatim.
    pub excerpt: Vec<String>,
    /// Further details, each with its label.
    pub notes: Vec<(String, String)>,
    /// Why the crash state was rejected, if this item is about one state.
    pub rejection: Option<crate::Rejection>,
}

impl Remark {
    /// An item with no excerpt or notes.
    pub fn new(id: impl Into<String>, status: Status, message: impl Display) -> Self {
        let (id, message) = (id.into(), message.to_string());
        Self { id, status, message, excerpt: Vec::new(), notes: Vec::new(), rejection: None }
    }

    /// Adds a labelled note, unless `text` is empty.
    #[must_use]
    pub fn note(mut self, label: &str, text: impl Display) -> Self {
        let text = Some(text.to_string()).filter(|text| !text.is_empty());
        self.notes.extend(text.map(|text| (label.to_owned(), text)));
        self
    }
}

/// Receives everything that the explorer reports, except for findings.
pub trait Reporter {
    /// Reports the result of one check.
    fn check(&self, check: Remark);

    /// Reports information that has no pass or fail status.
    fn note(&self, label: &str, text: String);

    /// Adds `value` to the counter `name`.
    fn count(&self, name: &str, value: u64);

    /// Whether a failure has been reported that the user has not excused.
    fn has_failed(&self) -> bool;

    /// Whether the user has listed expected failures with `--expect`.
    fn has_expectations(&self) -> bool;

    /// Records that no check whose id begins with `prefix` was run.
    fn mark_not_run(&self, _prefix: &str) {}

    /// Starts a progress bar with a label. Returns `None` if progress is not shown.
    fn progress(&self, _label: &str, _total: Option<u64>) -> Option<Box<dyn ProgressBar>> {
        None
    }
}

/// A progress bar, which is removed when it is dropped.
pub trait ProgressBar: Sync {
    /// Counts one more unit as done.
    fn advance(&self);

    /// Updates the bar's total, so that `remaining` units are left to do.
    fn set_remaining(&self, remaining: u64);

    /// Hides the bar while `print` runs.
    fn suspend(&self, print: Box<dyn FnOnce() + '_>);
}

/// A reference to a [`Reporter`], with shorthand methods.
#[derive(Clone, Copy)]
pub struct ReporterRef<'a>(pub &'a dyn Reporter);

impl ReporterRef<'_> {
    pub(crate) fn check(self, check: Remark) {
        self.0.check(check);
    }

    /// Reports a check that has no excerpt or notes.
    pub(crate) fn report(self, id: &str, status: Status, message: impl Display) {
        self.check(Remark::new(id, status, message));
    }

    pub(crate) fn note(self, label: &str, text: impl Display) {
        self.0.note(label, text.to_string());
    }

    pub(crate) fn count(self, name: &str, value: u64) {
        self.0.count(name, value);
    }
}
