//! The `--depth` stage: records the recovery from a crash state, crashes that recovery, and checks
//! the resulting states.

use std::collections::HashSet;
use std::sync::Arc;

use brownout_model::{CoverageFloor, Crash, Durability, RecordMode, Timeline};

use super::Explorer;
use super::fault_schedule::batch_size;
use crate::execution::{CheckInputKey, CrashState, Execution, Reproducer};
use crate::reporter::pluralize;
use crate::{Error, Status, findings};

/// A recovery that takes a new code path may use one part in this many of the remaining states.
const NEW_PATH_DIVISOR: u64 = 6;
/// The minimum and maximum number of new crash states to check for one recovery.
const STATES_PER_RUN: [u64; 2] = [4, 2000];
/// How many states one recovery passes on to the next level: if its code path is known, and if it
/// is new.
const FRONTIER_STATES_PER_RUN: [usize; 2] = [4, 64];
/// The names of this stage's two parts of the coverage floor.
const RECOVERIES_UNIT: &str = "recoveries";
const STATES_UNIT: &str = "states of a crashed recovery";

/// The progress of crashing recoveries at one level of `--depth`. Each recovery is identified by
/// the key of the state that it starts from.
#[derive(Default)]
pub(super) struct LaterCrashStage {
    /// Whether this level's recoveries have been added to the coverage floor.
    is_planned: bool,
    recorded: HashSet<CheckInputKey>,
    /// The recoveries that changed the data, and so were crashed.
    crashed: HashSet<CheckInputKey>,
    /// The recoveries of which every crash state was checked.
    exhausted: HashSet<CheckInputKey>,
    /// Hashes of the distinct code paths taken by the recoveries that changed the data.
    code_paths: HashSet<u64>,
    /// The accepted crashes from the floor pass, which the second pass hands to the next level
    /// again.
    floor_crashes: Vec<(Arc<Execution>, Vec<Crash>)>,
    explored: u64,
    has_rejected: bool,
}

impl Explorer<'_> {
    /// Crashes the recovery from each state of `frontier`. Each of those states is the result of
    /// `level` crashes.
    pub(super) fn run_later_crashes(
        &mut self,
        frontier: &[Arc<CrashState>],
        level: u32,
    ) -> Result<(), Error> {
        self.begin_stage();
        self.checker.start_progress("crashing recovery");
        let mut stage = self.later_crashes.remove(&level).unwrap_or_default();
        for (execution, accepted) in &stage.floor_crashes {
            self.add_to_frontier(execution, accepted.clone(), usize::MAX);
        }
        let floor_size = frontier.iter().take_while(|state| self.is_in_floor(state)).count();
        if !std::mem::replace(&mut stage.is_planned, true) {
            self.floor.part(RECOVERIES_UNIT, None).required += floor_size as u64;
        }

        let before = (self.checker.counts.explored, self.checker.counts.rejected);
        let (timeout, mut next) = (self.checker.step_timeout, 0);
        while next < frontier.len() {
            let size = batch_size(self.longest_recovery);
            let size =
                if next < floor_size && self.must_exceed_share(&[RECOVERIES_UNIT, STATES_UNIT]) {
                    size.min(floor_size - next)
                } else if self.has_share_left() {
                    size.min(self.budget.share().div_ceil(STATES_PER_RUN[0]) as usize)
                } else {
                    break;
                };
            let batch = &frontier[next..frontier.len().min(next + size)];
            let recordings = self.checker.run_until_deadline(batch, |runner, state| {
                runner.record_recovery(&state.input, RecordMode::Plain, timeout)
            })?;
            for (state, recording) in batch.iter().zip(recordings) {
                self.record_recovery_size(&recording);
                let execution = Execution::recovery(Timeline::new(recording.trace)?, None, state);
                self.crash_recovery(
                    &mut stage,
                    &execution,
                    next < floor_size,
                    frontier.len() - next,
                )?;
                next += 1;
            }
        }
        stage.explored += self.checker.counts.explored - before.0;
        stage.has_rejected |= self.checker.counts.rejected > before.1;
        if !self.budget.is_floor_only {
            self.report_later_crashes(&stage, frontier.len(), level);
        }
        self.later_crashes.insert(level, stage);
        Ok(())
    }

    /// Crashes the recovery `execution`, which shares the stage's budget with `remaining`
    /// recoveries.
    fn crash_recovery(
        &mut self,
        stage: &mut LaterCrashStage,
        execution: &Arc<Execution>,
        is_in_floor: bool,
        remaining: usize,
    ) -> Result<(), Error> {
        let Some(key) = execution.recovers_from.as_ref().map(|state| state.input.key()) else {
            return Ok(());
        };
        let exceeds_share = is_in_floor && self.must_exceed_share(&[RECOVERIES_UNIT, STATES_UNIT]);
        let is_new_to_floor = stage.recorded.insert(key) && is_in_floor;
        self.floor.part(RECOVERIES_UNIT, None).tried += u64::from(is_new_to_floor);
        let timeline = &execution.timeline;
        if !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Ok(());
        }
        stage.crashed.insert(key);
        let scope = self.filter.recovery_scope(timeline);
        let durability = Durability::new(timeline, self.checker.config.rules);
        let floor = match is_new_to_floor {
            true => CoverageFloor::new(&durability, &scope, &mut self.covered_in_recovery),
            false => CoverageFloor::default(),
        };
        let floor_states = self.build_floor_states(execution, &durability, &scope, &floor);
        let floor_size = floor_states.keys.len() as u64 + floor_states.unlisted;
        let needed = match exceeds_share {
            true => floor_size - self.count_checked(execution, &floor_states),
            false => 0,
        };
        let (is_new_path, share) =
            (stage.code_paths.insert(timeline.call_sites_hash()), self.budget.share());
        let fair =
            (share / remaining as u64).max(if is_new_path { share / NEW_PATH_DIVISOR } else { 0 });
        let states = fair.clamp(STATES_PER_RUN[0], STATES_PER_RUN[1]).min(share);
        let states = states.max(needed.min(self.budget.limit()));

        let checked = self.checker.counts.checked;
        let mut diagnosis = self.explore_crashes(execution, &scope, &floor, states, is_new_path);
        for finding in &diagnosis.findings {
            let id = findings::recovery_id(&finding.id, execution.has_lying_sync());
            if !self.reported_ids.contains(&id)
                && !self.may_be_duplicate(finding)
                && let Some(state) =
                    self.confirm_finding(execution, finding, diagnosis.error.is_some())
            {
                let intact =
                    findings::describe_last_intact(&mut self.checker, execution, &state.crash);
                let check =
                    findings::recovery_crash_finding(id, &state, finding, &diagnosis, &intact);
                self.report_finding(
                    self.downgrade_if_maybe_expected(check, finding),
                    &Reproducer::Crash(state),
                );
            }
        }
        self.budget.spend((self.checker.counts.checked - checked).max(u64::from(share > 0)));
        let tried = self.count_checked(execution, &floor_states);
        let part = self.floor.part(STATES_UNIT, Some(1));
        (part.required, part.tried) = (part.required + floor_size, part.tried + tried);
        if diagnosis.coverage.is_exhaustive() {
            stage.exhausted.insert(key);
        }
        let accepted = std::mem::take(&mut diagnosis.accepted);
        if self.budget.is_floor_only && floor_size > 0 {
            stage.floor_crashes.push((Arc::clone(execution), accepted.clone()));
        }
        let max_states = FRONTIER_STATES_PER_RUN[usize::from(is_new_path)].max(floor_size as usize);
        self.add_to_frontier(execution, accepted, max_states);
        self.propagate_error(diagnosis.error)
    }

    fn report_later_crashes(&mut self, stage: &LaterCrashStage, available: usize, level: u32) {
        self.checker.clear_progress();
        let (reporter, id) = (self.reporter, format!("recovery/crashes/{}", level + 1));
        let [recorded, crashed] = [&stage.recorded, &stage.crashed].map(|keys| keys.len() as u64);
        reporter.count("recoveries_recorded_count", recorded);
        reporter.count("recoveries_crashed_count", crashed);
        let subject = match level {
            1 => "a second crash".to_owned(),
            _ => format!("consecutive crash number {}", level + 1),
        };
        let available = recorded.max(available as u64);
        let more = match recorded < available {
            true => format!(". Raise {} for more", self.tightest_limit()),
            false => String::new(),
        };
        // If the stage tried nothing, the coverage floor decides whether the run can still pass.
        let untried = if available == 0 {
            format!("{subject} was not tried, because no new state passed")
        } else if recorded == 0 {
            format!("the budget ran out before {subject} was tried{more}")
        } else if crashed == 0 {
            let states = pluralize(recorded, "state");
            format!("the recovery changed nothing in any of {states}, so {subject} has no effect")
        } else {
            let text = format!(
                "{subject}, in {} of a possible {available}. {crashed} changed the data, in {}, \
                 and every state was checked for {} of them{more}",
                pluralize(recorded, "recovery"),
                pluralize(stage.code_paths.len() as u64, "distinct way"),
                stage.exhausted.len(),
            );
            reporter.note("explored", text);
            if !stage.has_rejected && self.checker.counts.flakes.is_empty() {
                let states = pluralize(stage.explored, "new state");
                let message = format!("the recovery survives {subject}: {states} checked");
                reporter.report(&id, Status::Pass, message);
            }
            if self.checker.counts.outcomes.is_empty() {
                let text = "the check does not say whether work was committed or rolled back, so \
                            a crashed recovery is not compared with an uninterrupted one";
                reporter.note("scope", text);
            }
            return;
        };
        reporter.report(&id, Status::Skipped, untried);
    }
}
