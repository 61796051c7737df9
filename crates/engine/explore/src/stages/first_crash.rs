//! The first stage: crashes the recorded run of the workload, with no fault injected.

use std::sync::Arc;

use brownout_model::{
    Coverage, CoverageFloor, CoveredKinds, Crash, CrashScope, DiagnoseOptions, Diagnosis,
    Durability, FloorStates, StateBudget,
};

use super::Explorer;
use super::budget::DEFAULT_STATES;
use crate::check_result::Rejection;
use crate::execution::{Execution, Reproducer};
use crate::invariants::not_durable_at_exit;
use crate::{Error, Remark, ShardSummary, Status, VerdictStore, WarningKind, findings};

/// The name of this stage's part of the coverage floor.
const UNIT: &str = "crash states";

/// The report's message for a run in which all `states` pass.
pub fn all_pass_message(states: u64) -> String {
    format!("all {states} states pass")
}

/// The progress of the stage that crashes the workload. A run with a limit enters this stage twice:
/// once for its coverage floor, and once for its share of the budget.
pub(super) struct FirstCrashStage {
    scope: CrashScope,
    floor: CoverageFloor,
    floor_states: FloorStates,
    pub(super) coverage: Coverage,
    accepted: Vec<Crash>,
    explored: u64,
    has_rejected: bool,
    cut_short: bool,
    is_reported: bool,
}

impl Explorer<'_> {
    pub(super) fn plan_first_crash(&mut self, base: &Execution) -> FirstCrashStage {
        let scope = self.filter.workload_scope(&base.timeline);
        let durability = Durability::new(&base.timeline, self.checker.config.rules);
        let floor = CoverageFloor::new(&durability, &scope, &mut CoveredKinds::default());
        let floor_states = self.build_floor_states(base, &durability, &scope, &floor);
        self.floor.part(UNIT, Some(1)).required =
            floor_states.keys.len() as u64 + floor_states.unlisted;
        FirstCrashStage {
            coverage: Coverage {
                points: scope.points(&base.timeline).count() as u64,
                ..Coverage::default()
            },
            scope,
            floor,
            floor_states,
            accepted: Vec::new(),
            explored: 0,
            has_rejected: false,
            cut_short: false,
            is_reported: false,
        }
    }

    pub(super) fn run_first_crash(
        &mut self,
        base: &Arc<Execution>,
        stage: &mut FirstCrashStage,
    ) -> Result<(), Error> {
        if !stage.is_reported {
            self.begin_stage();
            match self.config.store.and_then(VerdictStore::shard_summary) {
                Some(summary) => self.merge_shards(base, stage, summary)?,
                None if self.budget.is_floor_only => self.try_first_floor(base, stage)?,
                None => self.spend_first_share(base, stage)?,
            }
        }
        self.add_to_frontier(base, stage.accepted.clone(), usize::MAX);
        Ok(())
    }

    /// Checks up to `states` new crash states, and adds them to the progress of `stage`.
    fn explore_first(
        &mut self,
        base: &Execution,
        stage: &mut FirstCrashStage,
        states: u64,
        verify_fixes: bool,
    ) -> Diagnosis<Rejection, Error> {
        let before = self.checker.counts.explored;
        let mut diagnosis =
            self.explore_crashes(base, &stage.scope, &stage.floor, states, verify_fixes);
        let fresh = self.checker.counts.explored - before;
        self.budget.spend(fresh);
        stage.explored += fresh;
        stage.has_rejected |= diagnosis.rejected > 0;
        stage.cut_short = diagnosis.cut_short;
        // Each exploration enumerates the earlier states again, unless it runs out of time first.
        let (earlier, latest) = (stage.coverage, diagnosis.coverage);
        stage.coverage = Coverage {
            states: stage.explored + self.checker.counts.in_other_shards,
            points_visited: earlier.points_visited.max(latest.points_visited),
            ..if earlier.states > 0 && !latest.patterns_complete { earlier } else { latest }
        };
        if diagnosis.accepted.len() > stage.accepted.len() {
            stage.accepted = std::mem::take(&mut diagnosis.accepted);
        }
        self.floor.part(UNIT, Some(1)).tried = match self.checker.counts.in_other_shards {
            0 => self.count_checked(base, &stage.floor_states),
            // The floor's states are enumerated first, and the other shards check their parts of
            // them.
            _ => stage.coverage.states.min(stage.floor_states.keys.len() as u64),
        };
        diagnosis
    }

    /// How many more states this stage may check for its coverage floor.
    fn first_floor_allowance(&self) -> u64 {
        if self.checker.is_run_expired() {
            0
        } else {
            self.floor.shortfall(UNIT).min(self.budget.limit())
        }
    }

    /// Tries only the coverage floor, in the first pass of a run with a limit.
    fn try_first_floor(
        &mut self,
        base: &Arc<Execution>,
        stage: &mut FirstCrashStage,
    ) -> Result<(), Error> {
        let is_timed = self.budget.deadline().is_some();
        // Under `--max-time`, a failure pauses the exploration so that it can be explained. If the
        // user expects that failure, the rest of the floor is still needed.
        while let states @ 1.. = self.first_floor_allowance() {
            let explored = stage.explored;
            let diagnosis = self.explore_first(base, stage, states, is_timed);
            if diagnosis.rejected > 0 && diagnosis.error.is_none() && !is_timed {
                // The later stages need to know what fails with no fault.
                self.checker.stage_deadline = self.budget.take_share();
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

    /// Tries the rest of the coverage floor, spends the stage's share, and reports the stage.
    ///
    /// Enumeration needs a number of states, so a share of time is spent in rounds that double in
    /// size.
    fn spend_first_share(
        &mut self,
        base: &Arc<Execution>,
        stage: &mut FirstCrashStage,
    ) -> Result<(), Error> {
        let is_timed = self.budget.deadline().is_some();
        let mut round = if is_timed { DEFAULT_STATES } else { u64::MAX };
        // A fix must be verified on all states, so a shard leaves that to the merge.
        let verify_fixes = self.config.store.and_then(VerdictStore::shard_count).is_none();
        let mut last = None;
        while !is_timed || (self.has_share_left() && !(stage.has_rejected && self.has_failure)) {
            let states = self.first_floor_allowance().max(round.min(self.budget.share()));
            let explored = stage.explored;
            let diagnosis = self.explore_first(base, stage, states, verify_fixes);
            let is_last = stage.explored - explored < round
                || diagnosis.rejected > 0
                || diagnosis.error.is_some()
                || diagnosis.coverage.is_exhaustive();
            (last, round) = (Some(diagnosis), round.saturating_mul(2));
            if is_last {
                break;
            }
        }
        self.report_first_stage(base, stage);
        last.map_or(Ok(()), |diagnosis| self.report_first_findings(base, stage, diagnosis))
    }

    /// For a merge: diagnoses the failures in the shards' `summary`, and counts the shards' states
    /// as explored.
    fn merge_shards(
        &mut self,
        base: &Arc<Execution>,
        stage: &mut FirstCrashStage,
        summary: &ShardSummary,
    ) -> Result<(), Error> {
        let rules = self.checker.config.rules;
        let durability = Durability::new(&base.timeline, rules);
        let failures =
            summary.failures.iter().map(|crash| durability.crash(crash.point, &crash.lost));
        let options = DiagnoseOptions {
            scope: stage.scope.clone(),
            crashes: Some(failures.collect()),
            ..DiagnoseOptions::new(
                rules,
                StateBudget { states: summary.coverage.states, seed: self.config.seed },
            )
        };
        let diagnosis = self.run_diagnosis(base, &options);
        let counts = &mut self.checker.counts;
        counts.explored = summary.coverage.states;
        counts.checked = counts.explored + counts.checked - counts.reused;
        (counts.outcomes, counts.refused_after_ack) =
            (summary.outcomes.clone(), summary.refused_after_ack);
        self.budget.spend(summary.coverage.states);
        (stage.coverage, stage.explored) = (summary.coverage, summary.coverage.states);
        (stage.has_rejected, stage.cut_short) = (diagnosis.rejected > 0, diagnosis.cut_short);
        let floor = self.floor.part(UNIT, Some(1));
        floor.tried = floor.required.min(stage.explored);
        self.report_first_stage(base, stage);
        self.report_first_findings(base, stage, diagnosis)
    }

    /// Reports each new finding of `diagnosis` that still fails when it is checked alone.
    fn report_first_findings(
        &mut self,
        base: &Arc<Execution>,
        stage: &FirstCrashStage,
        diagnosis: Diagnosis<Rejection, Error>,
    ) -> Result<(), Error> {
        self.checker.clear_progress();
        for finding in &diagnosis.findings {
            if !self.reported_ids.contains(&finding.id)
                && let Some(state) = self.confirm_finding(base, finding, diagnosis.error.is_some())
            {
                let check =
                    findings::crash_finding(&base.timeline, finding, &diagnosis, stage.explored);
                self.report_finding(
                    self.downgrade_if_maybe_expected(check, finding),
                    &Reproducer::Crash(state),
                );
            }
        }
        self.propagate_error(diagnosis.error)
    }

    fn report_first_stage(&mut self, base: &Execution, stage: &mut FirstCrashStage) {
        stage.is_reported = true;
        self.checker.clear_progress();
        self.report_coverage(stage);
        let counts = &self.checker.counts;
        let is_clear =
            !stage.has_rejected && counts.flakes.is_empty() && counts.undecidable.is_none();
        if is_clear && stage.explored > 0 {
            self.reporter.report("states", Status::Pass, all_pass_message(stage.explored));
        }
        self.report_durable_at_exit(base);
    }

    fn report_coverage(&self, stage: &FirstCrashStage) {
        let Coverage {
            states,
            sampled,
            points,
            points_visited,
            points_exhausted,
            patterns_complete,
        } = stage.coverage;
        let how = if stage.cut_short {
            "before the exploration stopped early".to_owned()
        } else if stage.coverage.is_exhaustive() {
            format!("exhaustive: every state that the model allows, at all {points} crash points")
        } else if patterns_complete {
            format!(
                "sampled: every simple loss at all {points} crash points, then {sampled} random \
                 states. Every state was checked at {points_exhausted} of the points"
            )
        } else {
            format!(
                "sampled: some simple losses at {points_visited} of {points} crash points, with \
                 distinct call sites before repeats. Raise {} for more",
                self.tightest_limit()
            )
        };
        if !self.filter.description.is_empty() {
            self.reporter.note(
                "only",
                format!("crashes and faults are tried only {}", self.filter.description),
            );
        }
        self.reporter.note(
            "explored",
            format!("{states} distinct states under {}, {how}", self.checker.config.rules.model),
        );
        for (name, value) in [
            ("states_random_count", sampled),
            ("crash_points_count", points),
            ("crash_points_visited_count", points_visited),
            ("crash_points_exhausted_count", points_exhausted),
        ] {
            self.reporter.count(name, value);
        }
    }

    /// The name of the option that limited the current stage: `--max-time` or `--max-states`.
    pub(super) fn tightest_limit(&self) -> String {
        self.setting_name(if self.checker.is_stage_expired() { "max-time" } else { "max-states" })
    }

    /// If there is no check, reports the changes that a crash after the workload's exit can still
    /// undo.
    pub(super) fn report_durable_at_exit(&self, base: &Execution) {
        if self.checker.config.has_check {
            return;
        }
        let durability = Durability::new(&base.timeline, self.checker.config.rules);
        let lines =
            not_durable_at_exit(&durability, |path| !base.invariants.roles.is_expendable(path));
        let (status, message) = match lines.is_empty() {
            true => (Status::Pass, "every change is durable when the workload exits"),
            false => (
                Status::Warn(WarningKind::AllowedBehaviour),
                "a crash after the workload has exited can still undo some of its changes",
            ),
        };
        self.reporter.check(
            Remark::new("durable-at-exit", status, message).note("not durable", lines.join("\n")),
        );
    }
}
