//! Reporting on behalf of one scenario.

use std::fmt::Display;

use brownout_base::{Check, Detail, Status, WarningKind};
use brownout_explore::{Listener, Progress, Remark, WarningKind as Kind, Witness};
use brownout_report::Run;

/// Reports to a run, with a prefix on every id.
#[derive(Clone, Copy)]
pub(crate) struct Voice<'a> {
    pub(crate) run: &'a Run,
    pub(crate) prefix: &'a str,
}

impl Voice<'_> {
    pub(crate) fn check(self, check: Check) {
        self.run.check(Check { id: format!("{}/{}", self.prefix, check.id), ..check });
    }

    /// Reports a check that has no detail.
    pub(crate) fn say(self, id: &str, status: Status, message: impl Display) {
        self.check(Check::new(id, status, message));
    }

    pub(crate) fn count(self, name: &str, value: u64) {
        self.run.count(name, value);
    }
}

/// What the ids of a scenario begin with, if it has the `name` in a project and if not.
pub(crate) fn prefix(name: Option<&str>) -> String {
    name.map_or("crash".to_owned(), |name| format!("crash/{name}"))
}

impl Listener for Voice<'_> {
    fn remark(&self, remark: Remark) {
        self.check(check_of(remark));
    }

    fn note(&self, label: &str, text: String) {
        self.run.note(label, text);
    }

    fn count(&self, name: &str, value: u64) {
        self.run.count(name, value);
    }

    fn has_failed(&self) -> bool {
        self.run.has_failed()
    }

    fn has_expectations(&self) -> bool {
        self.run.has_expectations()
    }

    fn leave_out(&self, prefix: &str) {
        self.run.leave_out(&format!("{}/{prefix}", self.prefix));
    }

    fn progress(&self, what: &str, total: Option<u64>) -> Option<Box<dyn Progress>> {
        Some(Box::new(Bar(self.run.progress(what, total))))
    }
}

struct Bar(brownout_report::Progress);

impl Progress for Bar {
    fn advance(&self) {
        self.0.advance();
    }

    fn set_left(&self, left: u64) {
        self.0.set_left(left);
    }

    fn aside(&self, print: Box<dyn FnOnce() + '_>) {
        self.0.aside(print);
    }
}

/// The check for a finding that `witness` shows.
pub(crate) fn finding_of(remark: Remark, witness: &Witness) -> Check {
    let mut check = check_of(remark);
    check.detail.figures = crate::figures::of_finding(witness);
    check
}

pub(crate) fn check_of(Remark { id, status, message, excerpt, notes, .. }: Remark) -> Check {
    let warning_kind = match status {
        brownout_explore::Status::Warn(Kind::AcceptedByUser) => Some(WarningKind::AcceptedByUser),
        brownout_explore::Status::Warn(Kind::AllowedBehaviour) => {
            Some(WarningKind::AllowedBehaviour)
        }
        _ => None,
    };
    let status = match status {
        brownout_explore::Status::Pass => Status::Pass,
        brownout_explore::Status::Warn(_) => Status::Warn,
        brownout_explore::Status::Fail => Status::Fail,
        brownout_explore::Status::CouldNotRun => Status::CouldNotRun,
        brownout_explore::Status::Skipped => Status::Skipped,
    };
    Check {
        warning_kind,
        detail: Detail { excerpt, notes, ..Detail::default() },
        ..Check::new(id, status, message)
    }
}
