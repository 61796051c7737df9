//! Reports one scenario's results to the run, prefixing each check id.

use std::fmt::Display;

use brownout_base::{Check, CheckDetail, Status, WarningKind};
use brownout_explore::{ProgressBar, Remark, Reporter, Reproducer, WarningKind as Kind};
use brownout_report::Run;

/// Forwards one scenario's checks, notes and counts to the [`Run`], adding a prefix to each check
/// id.
#[derive(Clone, Copy)]
pub(crate) struct ScenarioReporter<'a> {
    pub(crate) run: &'a Run,
    pub(crate) prefix: &'a str,
}

impl ScenarioReporter<'_> {
    pub(crate) fn check(self, check: Check) {
        self.run.check(Check { id: format!("{}/{}", self.prefix, check.id), ..check });
    }

    /// Reports a check that has no detail.
    pub(crate) fn report(self, id: &str, status: Status, message: impl Display) {
        self.check(Check::new(id, status, message));
    }

    pub(crate) fn count(self, name: &str, value: u64) {
        self.run.count(name, value);
    }
}

/// The prefix of a scenario's check ids: `crash`, or `crash/NAME` for a scenario in a project file.
pub(crate) fn id_prefix(name: Option<&str>) -> String {
    name.map_or("crash".to_owned(), |name| format!("crash/{name}"))
}

impl Reporter for ScenarioReporter<'_> {
    fn check(&self, remark: Remark) {
        ScenarioReporter::check(*self, check_of(remark));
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

    fn mark_not_run(&self, prefix: &str) {
        self.run.mark_prefix_not_run(&format!("{}/{prefix}", self.prefix));
    }

    fn progress(&self, what: &str, total: Option<u64>) -> Option<Box<dyn ProgressBar>> {
        Some(Box::new(Bar(self.run.progress(what, total))))
    }
}

struct Bar(brownout_base::Progress);

impl ProgressBar for Bar {
    fn advance(&self) {
        self.0.advance();
    }

    fn set_remaining(&self, left: u64) {
        self.0.set_remaining(left);
    }

    fn suspend(&self, print: Box<dyn FnOnce() + '_>) {
        print();
    }
}

/// Builds the check for a finding, with figures of the crashes in `reproducer`.
pub(crate) fn finding_check(remark: Remark, reproducer: &Reproducer) -> Check {
    let mut check = check_of(remark);
    check.detail.figures = crate::figures::finding_figures(reproducer);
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
        detail: CheckDetail { excerpt, notes, ..CheckDetail::default() },
        ..Check::new(id, status, message)
    }
}
