//! Crashes the workload as it ran with no fault.

use std::sync::Arc;

use crate::{Error, Memory, Remark, Status, Survey, findings};
use brownout_model::{Budget, Coverage, Diagnosis, Durability, Inquiry};

use super::Examination;
use super::purse::USUAL_STATES;
use crate::episode::{Episode, Witness};
use crate::outcome::Rejection;
use crate::standard::not_durable_at_exit;

/// The count of states that are refused, as is allowed, after an acknowledgement.
pub const REFUSED_LATE: &str = "states_refused_after_acknowledgement_count";

/// The message when none of so many states fails.
pub fn all_pass(states: u64) -> String {
    format!("all {states} states pass")
}

impl Examination<'_> {
    pub(super) fn first_crash(&mut self, base: &Arc<Episode>) -> Result<Coverage, Error> {
        self.begin_stage();
        let mut diagnosis = match self.plan.memory.and_then(Memory::survey) {
            Some(survey) => self.take_over(base, survey)?,
            None => self.in_rounds(base)?,
        };
        self.checker.rest();
        let mut confirmed = Vec::new();
        for finding in &diagnosis.findings {
            confirmed.extend(
                self.confirmed(base, finding, diagnosis.stopped.is_some())?
                    .map(|wreck| (finding, wreck)),
            );
        }
        self.report_coverage(&diagnosis);
        let tally = &self.checker.tally;
        if diagnosis.rejected == 0 && tally.flakes.is_empty() && tally.explored > 0 {
            self.voice.say("states", Status::Pass, all_pass(tally.explored));
        }
        self.report_refusals();
        if !self.checker.terms.has_check {
            self.report_exit(base);
        }
        for (finding, wreck) in confirmed {
            self.report(
                findings::of_crash(
                    &base.timeline,
                    finding,
                    &diagnosis,
                    self.checker.tally.explored,
                ),
                &Witness::Crash(wreck),
            );
        }
        self.salvage(base, &mut diagnosis, usize::MAX);
        diagnosis.stopped.map_or(Ok(diagnosis.coverage), Err)
    }

    /// Explains the failures in `survey`, and counts its states as explored.
    fn take_over(
        &mut self,
        base: &Episode,
        survey: &Survey,
    ) -> Result<Diagnosis<Rejection, Error>, Error> {
        let rules = self.checker.terms.rules;
        let durability = Durability::new(&base.timeline, rules);
        let failures =
            survey.failures.iter().map(|crash| durability.crash(crash.point, &crash.lost));
        let inquiry = Inquiry {
            focus: self.aim.workload(&base.timeline),
            given: Some(failures.collect()),
            ..Inquiry::new(rules, Budget { states: self.purse.left(), seed: self.plan.seed })
        };
        let diagnosis = self.inquire(base, &inquiry)?;
        let tally = &mut self.checker.tally;
        tally.explored = survey.coverage.states;
        tally.judged = tally.explored + tally.judged - tally.recalled;
        (tally.classes, tally.refused_late) = (survey.classes.clone(), survey.refused_late);
        Ok(Diagnosis { coverage: survey.coverage, ..diagnosis })
    }

    /// The explorer needs to know its budget. So a budget of time is spent in rounds, each twice the last.
    fn in_rounds(&mut self, base: &Episode) -> Result<Diagnosis<Rejection, Error>, Error> {
        let focus = self.aim.workload(&base.timeline);
        let mut round = if self.checker.deadline.is_some() { USUAL_STATES } else { u64::MAX };
        let mut earlier = Coverage::default();
        // A fix is tried on all states, and so by the merge.
        let proves = self.plan.memory.and_then(Memory::shards).is_none();
        loop {
            let before = self.checker.tally.explored;
            let mut diagnosis =
                self.probe(base, focus.clone(), round.min(self.purse.left()), proves)?;
            let fresh = self.checker.tally.explored - before;
            self.purse.spend(fresh);
            if earlier.states > 0 && !diagnosis.coverage.patterns_complete {
                let points_visited = earlier.points_visited.max(diagnosis.coverage.points_visited);
                diagnosis.coverage = Coverage { points_visited, ..earlier };
            }
            diagnosis.coverage.states =
                self.checker.tally.explored + self.checker.tally.left_to_others;
            if fresh < round
                || diagnosis.rejected > 0
                || diagnosis.coverage.is_exhaustive()
                || !self.can_go_on()
            {
                return Ok(diagnosis);
            }
            (earlier, round) = (diagnosis.coverage, round.saturating_mul(2));
        }
    }

    fn report_coverage(&self, diagnosis: &Diagnosis<Rejection, Error>) {
        let Coverage {
            states,
            sampled,
            points,
            points_visited,
            points_exhausted,
            patterns_complete,
        } = diagnosis.coverage;
        let how = if diagnosis.cut_short {
            "before it stopped".to_owned()
        } else if diagnosis.coverage.is_exhaustive() {
            format!("exhaustive: every state that the model allows, at all {points} crash points")
        } else if patterns_complete {
            format!(
                "sampled: every simple loss at all {points} crash points, then {sampled} random states. \
                 The states of {points_exhausted} points were exhausted"
            )
        } else {
            format!(
                "sampled: some simple losses at {points_visited} of {points} crash points, distinct call sites before repeats. \
                 Raise {} for more",
                self.tightest_limit()
            )
        };
        if !self.aim.description.is_empty() {
            self.voice.note(
                "only",
                format!("crashes and faults are tried {}, and nowhere else", self.aim.description),
            );
        }
        self.voice.note(
            "explored",
            format!("{states} distinct states under {}, {how}", self.checker.terms.rules.model),
        );
        for (name, value) in [
            ("states_random_count", sampled),
            ("crash_points_count", points),
            ("crash_points_visited_count", points_visited),
            ("crash_points_exhausted_count", points_exhausted),
        ] {
            self.voice.count(name, value);
        }
    }

    /// The option that has ended a stage.
    pub(super) fn tightest_limit(&self) -> String {
        self.setting(if self.checker.is_out_of_time() { "max-time" } else { "max-states" })
    }

    /// Warns if a refusal that is allowed may hide the loss of what was acknowledged.
    pub(super) fn report_refusals(&self) {
        let tally = &self.checker.tally;
        if tally.refused_late > 0 {
            self.voice.count(REFUSED_LATE, tally.refused_late);
            let message = "a crash after an acknowledgement can leave data that is refused, so nothing shows that what was \
                           acknowledged is still there. Have the check fail for a refusal that would lose it";
            self.voice.say("refused-after-acknowledgement", Status::Warn, message);
        }
    }

    pub(super) fn report_exit(&self, base: &Episode) {
        let durability = Durability::new(&base.timeline, self.checker.terms.rules);
        let lines =
            not_durable_at_exit(&durability, |path| !base.standard.casting.is_expendable(path));
        let (status, message) = match lines.is_empty() {
            true => (Status::Pass, "every change is durable when the workload exits"),
            false => (
                Status::Warn,
                "a crash after the workload has exited can still undo some of its changes",
            ),
        };
        self.voice.remark(
            Remark::new("durable-at-exit", status, message).note("not durable", lines.join("\n")),
        );
    }
}
