//! Reports what holds for all stages together.

use std::collections::BTreeSet;
use std::time::Duration;

use brownout_model::FaultKind;

use super::Examination;
use super::coverage::Limit;
use crate::outcome::{Class, outcomes};
use crate::{Remark, Status, WarningKind};

/// The count of states that are refused, as is allowed, after an acknowledgement.
pub const REFUSED_LATE: &str = "states_refused_after_acknowledgement_count";

impl Examination<'_> {
    pub(super) fn sum_up(&self) {
        let (voice, tally, terms) = (self.voice, &self.checker.tally, &self.checker.terms);
        let of_class = |wanted: fn(&Class) -> bool| {
            let classes = tally.classes.iter().filter(|(class, _)| wanted(class));
            classes.map(|(_, count)| count).sum::<u64>()
        };
        for (name, value) in [
            ("states_checked_count", tally.explored),
            ("states_rejected_count", tally.rejected),
            ("states_judged_count", tally.judged),
            ("states_committed_count", of_class(|class| *class == Class::Committed)),
            ("states_rolled_back_count", of_class(|class| *class == Class::RolledBack)),
            ("states_refused_count", of_class(Class::is_refusal)),
            ("enumeration_ns", self.enumerating.as_nanos() as u64),
            ("checking_ns", tally.busy.as_nanos() as u64),
        ] {
            voice.count(name, value);
        }
        if let Some(text) = outcomes(&tally.classes, tally.explored, !terms.refusals.is_empty()) {
            voice.note("outcomes", text);
        }
        if self.plan.exploring.max_time.is_some() {
            let text = format!(
                "{} decided how far this went, so it does not repeat exactly, even with its seed",
                self.setting("max-time")
            );
            voice.note("time", text);
        }
        self.report_refusals();
        if let Some(doubt) = tally.doubt.as_ref().filter(|_| !self.has_failure) {
            voice.remark(crate::controls::undecidable(&format!("after a crash {doubt}")));
        }
        if let Some(example) = tally.flakes.first() {
            let message = format!(
                "the {} is flaky: it failed and then passed on the same state, for {} of them. {}",
                example.step,
                tally.flakes.len(),
                terms.wording.for_flaky()
            );
            voice.remark(example.annotate(Remark::new("flaky", Status::CouldNotRun, message)));
        } else if self.cut_short && !self.has_failure {
            let message = "the exploration stopped early or skipped states, because the failures \
                           found were slow or large. Fix them, or allow more time, and run again";
            voice.say("states", Status::CouldNotRun, message);
        }
    }

    /// The check on whether the run has tried enough for a pass.
    pub(super) fn floor_check(&self) -> Remark {
        let tally = &self.checker.tally;
        let limit = if self.budget.limit() == 0 {
            Limit::States(self.budget.spent)
        } else if self.checker.has_ended() {
            let states = u32::try_from(tally.judged).unwrap_or(u32::MAX);
            Limit::Time(tally.busy.checked_div(states).unwrap_or(Duration::ZERO))
        } else {
            Limit::Failures
        };
        self.floors.check(&limit, self.has_failure, self.checker.terms.wording)
    }

    /// No check sees a state that is refused, so a refusal after an acknowledgement can hide a loss.
    fn report_refusals(&self) {
        let refused = self.checker.tally.refused_late;
        if refused == 0 {
            return;
        }
        self.voice.count(REFUSED_LATE, refused);
        let setting = self.setting("allow-refusals");
        let (status, remedy) = match self.checker.terms.refusals.iter().any(|glob| glob == "*") {
            true => (
                Status::CouldNotRun,
                format!("Give {setting} only the types of refusal that keep it"),
            ),
            false => (
                Status::Warn(WarningKind::AcceptedByUser),
                format!("{setting} names these types of refusal as acceptable"),
            ),
        };
        let message = format!(
            "a crash after an acknowledgement can leave data that is refused, so nothing shows \
             that what was acknowledged is still there. {remedy}"
        );
        self.voice.say("refused-after-acknowledgement", status, message);
    }

    /// Says which of the kinds of fault that were asked for struck nothing.
    pub(super) fn report_kinds(&self) {
        const ID: &str = "inject/kinds";
        let names = |kinds: &BTreeSet<FaultKind>| {
            kinds.difference(&self.fired).map(|kind| kind.name()).collect::<Vec<&str>>().join(", ")
        };
        let asked = self.plan.exploring.inject.iter().copied().collect();
        let (idle, unfired) = (names(&asked), names(&self.unfired));
        if !self.checker.terms.recovers {
            let text = "there is no --recover or --serve, so no fault was injected into a recovery";
            self.voice.note("scope", text);
        }
        if !unfired.is_empty() {
            let message = format!(
                "no fault of the kind {unfired} fired, because its calls did not come again. \
                 Make the program do the same each time that it runs"
            );
            self.voice.say(ID, Status::CouldNotRun, message);
        } else if self.fired.is_empty() && !self.is_starved {
            let message = "no fault fired, so none was tested. Choose kinds that its calls can \
                           return, or widen the phase or the paths";
            self.voice.say(ID, Status::CouldNotRun, message);
        } else if !idle.is_empty() {
            let when = if self.is_starved { " before the budget ended" } else { "" };
            self.voice.say(ID, Status::Skipped, format!("no call was struck by {idle}{when}"));
        }
    }
}
