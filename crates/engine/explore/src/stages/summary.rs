//! Reports the totals and the checks that cover all stages together.

use std::collections::BTreeSet;
use std::time::Duration;

use brownout_model::FaultKind;

use super::Explorer;
use super::coverage::StopReason;
use crate::check_result::{RecoveryOutcome, describe_outcomes};
use crate::{Remark, Status, WarningKind};

/// The name of the count of states that end in an allowed refusal after an acknowledgement.
pub const REFUSED_AFTER_ACK_COUNT: &str = "states_refused_after_acknowledgement_count";

impl Explorer<'_> {
    pub(super) fn report_totals(&self) {
        let (reporter, counts, config) =
            (self.reporter, &self.checker.counts, &self.checker.config);
        let count_outcomes = |wanted: fn(&RecoveryOutcome) -> bool| {
            let matching = counts.outcomes.iter().filter(|(outcome, _)| wanted(outcome));
            matching.map(|(_, count)| count).sum::<u64>()
        };
        for (name, value) in [
            ("states_checked_count", counts.explored),
            ("states_rejected_count", counts.rejected),
            ("states_judged_count", counts.checked),
            (
                "states_committed_count",
                count_outcomes(|outcome| *outcome == RecoveryOutcome::Committed),
            ),
            (
                "states_rolled_back_count",
                count_outcomes(|outcome| *outcome == RecoveryOutcome::RolledBack),
            ),
            ("states_refused_count", count_outcomes(RecoveryOutcome::is_refusal)),
            ("enumeration_ns", self.enumeration_time.as_nanos() as u64),
            ("checking_ns", counts.busy.as_nanos() as u64),
        ] {
            reporter.count(name, value);
        }
        if let Some(text) = describe_outcomes(
            &counts.outcomes,
            counts.explored,
            !config.allowed_refusals.is_empty(),
        ) {
            reporter.note("outcomes", text);
        }
        if self.config.options.max_time.is_some() {
            let text = format!(
                "{} limits this run, so it will not repeat exactly, even with the same seed",
                self.setting_name("max-time")
            );
            reporter.note("time", text);
        }
        self.report_refusals();
        if let Some(reason) = counts.undecidable.as_ref().filter(|_| !self.has_failure) {
            reporter.check(crate::controls::undecidable(&format!("after a crash {reason}")));
        }
        if let Some(example) = counts.flakes.first() {
            let message = format!(
                "the {} is flaky: it failed and then passed on the same state, for {}. {}",
                example.step,
                crate::pluralize(counts.flakes.len() as u64, "state"),
                config.advice.flaky_step()
            );
            reporter.check(example.annotate(Remark::new("flaky", Status::CouldNotRun, message)));
        } else if self.cut_short && !self.has_failure {
            let message = "the exploration stopped early or skipped states, because the failures \
                           were slow or numerous. Fix them or allow more time, and run again";
            reporter.report("states", Status::CouldNotRun, message);
        }
    }

    /// The report's result for whether the run has tried enough to pass.
    pub(super) fn floor_check(&self) -> Remark {
        let counts = &self.checker.counts;
        let reason = if self.budget.limit() == 0 {
            StopReason::States(self.budget.spent)
        } else if self.checker.is_run_expired() {
            let states = u32::try_from(counts.checked).unwrap_or(u32::MAX);
            StopReason::Time(counts.busy.checked_div(states).unwrap_or(Duration::ZERO))
        } else {
            StopReason::Failures
        };
        self.floor.check(&reason, self.has_failure, self.checker.config.advice)
    }

    /// Reports refusals that follow an acknowledgement. The check never sees the data of a refused
    /// state, so such a refusal can hide a loss.
    fn report_refusals(&self) {
        let refused = self.checker.counts.refused_after_ack;
        if refused == 0 {
            return;
        }
        self.reporter.count(REFUSED_AFTER_ACK_COUNT, refused);
        let setting = self.setting_name("allow-refusals");
        let (status, remedy) =
            match self.checker.config.allowed_refusals.iter().any(|glob| glob == "*") {
                true => (
                    Status::CouldNotRun,
                    format!("List in {setting} only the types of refusal that lose no data"),
                ),
                false => (
                    Status::Warn(WarningKind::AcceptedByUser),
                    format!("{setting} names these types of refusal as acceptable"),
                ),
            };
        let message = format!(
            "after an acknowledgement, a crash can leave data that the program refuses to open, \
             so the acknowledged data cannot be verified. {remedy}"
        );
        self.reporter.report("refused-after-acknowledgement", status, message);
    }

    /// Reports the kinds of fault that the user asked for and that never fired.
    pub(super) fn report_fault_kinds(&self) {
        const ID: &str = "inject/kinds";
        let names = |kinds: &BTreeSet<FaultKind>| {
            kinds
                .difference(&self.fired_kinds)
                .map(|kind| kind.name())
                .collect::<Vec<&str>>()
                .join(", ")
        };
        let asked = self.config.options.inject.iter().copied().collect();
        let (unused, unfired) = (names(&asked), names(&self.unfired_kinds));
        if !self.checker.config.has_recovery {
            let text = "there is no --recover or --serve, so no fault was injected into a recovery";
            self.reporter.note("scope", text);
        }
        if !unfired.is_empty() {
            let message = format!(
                "no {unfired} fault fired, because the rerun did not make the targeted calls. \
                 Make the program repeat the same calls on every run"
            );
            self.reporter.report(ID, Status::CouldNotRun, message);
        } else if self.fired_kinds.is_empty() && !self.has_untried_sites {
            let message = "no fault fired, so error handling was not tested. Choose kinds of fault \
                           that apply to the program's calls, or widen the phase or the paths";
            self.reporter.report(ID, Status::CouldNotRun, message);
        } else if !unused.is_empty() {
            let when = if self.has_untried_sites { " before the budget ended" } else { "" };
            self.reporter.report(
                ID,
                Status::Skipped,
                format!("no fault of the kind {unused} was injected{when}"),
            );
        }
    }
}
