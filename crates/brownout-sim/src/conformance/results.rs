//! The results of the conformance cases.

use std::fmt;

/// The result of one conformance case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// The backend behaved as the case requires.
    Pass,
    /// The backend misbehaved, or made a claim that could not be verified.
    Fail,
    /// The case could not be run, so nothing is known.
    Unsupported,
}

/// One conformance case that was run, with its result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Case {
    /// The case's id, such as `dir-sync/keeps-rename`.
    pub id: &'static str,
    /// Whether the case passed.
    pub status: Status,
    /// Why the case did not pass. Empty if it passed.
    pub message: String,
}

/// The results of running a [`Suite`](super::Suite). It displays as one line for each case.
#[derive(Clone, Debug)]
#[must_use = "a failed case is only reported here: call `assert_all_pass` or `assert_no_failure`"]
pub struct Results(pub(super) Vec<Case>);

impl Results {
    /// Every case that was run.
    pub fn cases(&self) -> &[Case] {
        &self.0
    }

    /// The result of the case `id`, if it was run.
    pub fn status(&self, id: &str) -> Option<Status> {
        self.0.iter().find(|case| case.id == id).map(|case| case.status)
    }

    /// Panics unless every case passed.
    #[track_caller]
    pub fn assert_all_pass(&self) {
        let all_pass = self.0.iter().all(|case| case.status == Status::Pass);
        assert!(all_pass, "not every case passed:\n{self}");
    }

    /// Panics if a case failed, or if none passed. Unsupported cases are allowed.
    #[track_caller]
    pub fn assert_no_failure(&self) {
        let has = |status: Status| self.0.iter().any(|case| case.status == status);
        assert!(!has(Status::Fail), "a case failed:\n{self}");
        assert!(has(Status::Pass), "no case could be tried:\n{self}");
    }
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|Case { id, status, message }| match status {
            Status::Pass => writeln!(out, "PASS         {id}"),
            Status::Fail => writeln!(out, "FAIL         {id}: {message}"),
            Status::Unsupported => writeln!(out, "UNSUPPORTED  {id}: {message}"),
        })
    }
}
