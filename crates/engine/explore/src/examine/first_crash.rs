//! Crashes the workload as it ran with no fault.

use std::sync::Arc;

use brownout_model::{
    Budget, Coverage, Covered, Crash, Diagnosis, Durability, Floor, FloorStates, Focus, Inquiry,
};

use super::Examination;
use super::budget::DEFAULT_STATES;
use crate::episode::{Episode, Witness};
use crate::outcome::Rejection;
use crate::standard::not_durable_at_exit;
use crate::{Error, Memory, Remark, Status, Survey, WarningKind, findings};

/// What this stage's part of the floor counts.
const UNIT: &str = "crash states";

/// The message when none of so many states fails.
pub fn all_pass(states: u64) -> String {
    format!("all {states} states pass")
}

/// The progress of this stage, which a run with a limit enters twice: for its floor, and for its share.
pub(super) struct FirstCrash {
    focus: Focus,
    floor: Floor,
    floor_states: FloorStates,
    pub(super) coverage: Coverage,
    accepted: Vec<Crash>,
    explored: u64,
    has_rejected: bool,
    cut_short: bool,
    is_reported: bool,
}

impl Examination<'_> {
    pub(super) fn plan_first_crash(&mut self, base: &Episode) -> FirstCrash {
        let focus = self.aim.workload(&base.timeline);
        let durability = Durability::new(&base.timeline, self.checker.terms.rules);
        let floor = Floor::new(&durability, &focus, &mut Covered::default());
        let floor_states = self.list_floor(base, &durability, &focus, &floor);
        self.floors.part(UNIT, Some(1)).required =
            floor_states.keys.len() as u64 + floor_states.unlisted;
        FirstCrash {
            coverage: Coverage {
                points: focus.points(&base.timeline).count() as u64,
                ..Coverage::default()
            },
            focus,
            floor,
            floor_states,
            accepted: Vec::new(),
            explored: 0,
            has_rejected: false,
            cut_short: false,
            is_reported: false,
        }
    }

    pub(super) fn first_crash(
        &mut self,
        base: &Arc<Episode>,
        stage: &mut FirstCrash,
    ) -> Result<(), Error> {
        if !stage.is_reported {
            self.begin_stage();
            match self.plan.memory.and_then(Memory::survey) {
                Some(survey) => self.take_over(base, stage, survey)?,
                None if self.budget.is_floor_only => self.try_first_floor(base, stage)?,
                None => self.spend_first_share(base, stage)?,
            }
        }
        self.keep_accepted(base, stage.accepted.clone(), usize::MAX);
        Ok(())
    }

    /// Checks up to so many new `states`, and adds them to the progress of the stage.
    fn explore_first(
        &mut self,
        base: &Episode,
        stage: &mut FirstCrash,
        states: u64,
        prove: bool,
    ) -> Diagnosis<Rejection, Error> {
        let before = self.checker.tally.explored;
        let mut diagnosis = self.probe(base, &stage.focus, &stage.floor, states, prove);
        let fresh = self.checker.tally.explored - before;
        self.budget.spend(fresh);
        stage.explored += fresh;
        stage.has_rejected |= diagnosis.rejected > 0;
        stage.cut_short = diagnosis.cut_short;
        // Each exploration lists the earlier states again, unless its time ends first.
        let (earlier, latest) = (stage.coverage, diagnosis.coverage);
        stage.coverage = Coverage {
            states: stage.explored + self.checker.tally.left_to_others,
            points_visited: earlier.points_visited.max(latest.points_visited),
            ..if earlier.states > 0 && !latest.patterns_complete { earlier } else { latest }
        };
        if diagnosis.accepted.len() > stage.accepted.len() {
            stage.accepted = std::mem::take(&mut diagnosis.accepted);
        }
        self.floors.part(UNIT, Some(1)).tried = match self.checker.tally.left_to_others {
            0 => self.count_judged(base, &stage.floor_states),
            // The floor comes first, and the other shards check their parts of what was listed.
            _ => stage.coverage.states.min(stage.floor_states.keys.len() as u64),
        };
        diagnosis
    }

    /// How many new states this stage's floor may still check.
    fn first_floor_allowance(&self) -> u64 {
        if self.checker.has_ended() {
            0
        } else {
            self.floors.shortfall(UNIT).min(self.budget.limit())
        }
    }

    /// Tries the floor, while the shares are held back.
    fn try_first_floor(
        &mut self,
        base: &Arc<Episode>,
        stage: &mut FirstCrash,
    ) -> Result<(), Error> {
        let is_timed = self.budget.end().is_some();
        // A failure pauses a timed exploration so that it can be explained. If the user expects
        // that failure, the rest of the floor is still needed.
        while let states @ 1.. = self.first_floor_allowance() {
            let explored = stage.explored;
            let diagnosis = self.explore_first(base, stage, states, is_timed);
            if diagnosis.rejected > 0 && diagnosis.stopped.is_none() && !is_timed {
                // The later stages need to know what fails with no fault.
                self.checker.deadline = self.budget.take_share();
                return self.spend_first_share(base, stage);
            }
            let is_last = stage.explored == explored || diagnosis.cut_short;
            self.report_first_findings(base, stage, diagnosis)?;
            if is_last || self.has_failure {
                break;
            }
        }
        Ok(())
    }

    /// Tries what is left of the floor, spends the stage's share, and reports the stage.
    ///
    /// The explorer needs to know its budget. So a share of time is spent in rounds, each twice the last.
    fn spend_first_share(
        &mut self,
        base: &Arc<Episode>,
        stage: &mut FirstCrash,
    ) -> Result<(), Error> {
        let is_timed = self.budget.end().is_some();
        let mut round = if is_timed { DEFAULT_STATES } else { u64::MAX };
        // A fix is tried on all states, and so by the merge.
        let proves = self.plan.memory.and_then(Memory::shards).is_none();
        let mut last = None;
        while !is_timed || (self.can_go_on() && !(stage.has_rejected && self.has_failure)) {
            let states = self.first_floor_allowance().max(round.min(self.budget.share()));
            let explored = stage.explored;
            let diagnosis = self.explore_first(base, stage, states, proves);
            let is_last = stage.explored - explored < round
                || diagnosis.rejected > 0
                || diagnosis.stopped.is_some()
                || diagnosis.coverage.is_exhaustive();
            (last, round) = (Some(diagnosis), round.saturating_mul(2));
            if is_last {
                break;
            }
        }
        self.report_first_stage(base, stage);
        last.map_or(Ok(()), |diagnosis| self.report_first_findings(base, stage, diagnosis))
    }

    /// Explains the failures in `survey`, and counts its states as explored.
    fn take_over(
        &mut self,
        base: &Arc<Episode>,
        stage: &mut FirstCrash,
        survey: &Survey,
    ) -> Result<(), Error> {
        let rules = self.checker.terms.rules;
        let durability = Durability::new(&base.timeline, rules);
        let failures =
            survey.failures.iter().map(|crash| durability.crash(crash.point, &crash.lost));
        let inquiry = Inquiry {
            focus: stage.focus.clone(),
            given: Some(failures.collect()),
            ..Inquiry::new(rules, Budget { states: survey.coverage.states, seed: self.plan.seed })
        };
        let diagnosis = self.inquire(base, &inquiry);
        let tally = &mut self.checker.tally;
        tally.explored = survey.coverage.states;
        tally.judged = tally.explored + tally.judged - tally.recalled;
        (tally.classes, tally.refused_late) = (survey.classes.clone(), survey.refused_late);
        self.budget.spend(survey.coverage.states);
        (stage.coverage, stage.explored) = (survey.coverage, survey.coverage.states);
        (stage.has_rejected, stage.cut_short) = (diagnosis.rejected > 0, diagnosis.cut_short);
        let floor = self.floors.part(UNIT, Some(1));
        floor.tried = floor.required.min(stage.explored);
        self.report_first_stage(base, stage);
        self.report_first_findings(base, stage, diagnosis)
    }

    /// Reports the findings of `diagnosis` that are new and that hold when they are checked alone.
    fn report_first_findings(
        &mut self,
        base: &Arc<Episode>,
        stage: &FirstCrash,
        diagnosis: Diagnosis<Rejection, Error>,
    ) -> Result<(), Error> {
        self.checker.rest();
        for finding in &diagnosis.findings {
            if !self.found.contains(&finding.id)
                && let Some(wreck) = self.confirmed(base, finding, diagnosis.stopped.is_some())
            {
                let check = findings::of_crash(&base.timeline, finding, &diagnosis, stage.explored);
                self.report(self.allow_for_expectations(check, finding), &Witness::Crash(wreck));
            }
        }
        self.resume_after(diagnosis.stopped)
    }

    fn report_first_stage(&mut self, base: &Episode, stage: &mut FirstCrash) {
        stage.is_reported = true;
        self.checker.rest();
        self.report_coverage(stage);
        let tally = &self.checker.tally;
        let is_clear = !stage.has_rejected && tally.flakes.is_empty() && tally.doubt.is_none();
        if is_clear && stage.explored > 0 {
            self.voice.say("states", Status::Pass, all_pass(stage.explored));
        }
        self.report_exit(base);
    }

    fn report_coverage(&self, stage: &FirstCrash) {
        let Coverage {
            states,
            sampled,
            points,
            points_visited,
            points_exhausted,
            patterns_complete,
        } = stage.coverage;
        let how = if stage.cut_short {
            "before it stopped".to_owned()
        } else if stage.coverage.is_exhaustive() {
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

    /// With no check, lists what a crash after the workload's exit can still undo.
    pub(super) fn report_exit(&self, base: &Episode) {
        if self.checker.terms.has_check {
            return;
        }
        let durability = Durability::new(&base.timeline, self.checker.terms.rules);
        let lines =
            not_durable_at_exit(&durability, |path| !base.standard.casting.is_expendable(path));
        let (status, message) = match lines.is_empty() {
            true => (Status::Pass, "every change is durable when the workload exits"),
            false => (
                Status::Warn(WarningKind::AllowedBehaviour),
                "a crash after the workload has exited can still undo some of its changes",
            ),
        };
        self.voice.remark(
            Remark::new("durable-at-exit", status, message).note("not durable", lines.join("\n")),
        );
    }
}
