//! The first stage under `--on`: checks the states that a real filesystem left, and uses the model
//! to explain their failures.

use std::sync::Arc;

use brownout_base::pluralize;
use brownout_model::{
    CoverageFloor, Crash, CrashPoint, CrashRules, DiagnoseOptions, DiagnosePhase, Durability,
    FileTree, Oracle, State, StateBudget, StateKey, Timeline,
};

use super::filter::CrashFilter;
use super::{Explorer, all_pass_message};
use crate::checker::ExecutionOracle;
use crate::execution::{CheckInputKey, Execution, Reproducer};
use crate::explain::describe_op;
use crate::{Error, ExploreOptions, Remark, Status, findings};

/// The state that a real filesystem left after one simulated power cut.
pub struct RealCrashState {
    /// The point in the trace at which the power was cut.
    pub point: CrashPoint,
    /// The model's crash that leaves the same files or, if the model allows no such crash, the
    /// files.
    pub model_crash: Result<Crash, FileTree>,
    /// Whether a crash image in the coverage floor leaves this state.
    pub is_in_floor: bool,
}

/// The states found by mounting the crash images of a real filesystem.
#[derive(Clone, Copy)]
pub struct RealCrashes<'a> {
    /// The name of the filesystem, such as `ext4`.
    pub filesystem: &'a str,
    /// The distinct states, with those in the coverage floor first.
    pub states: &'a [RealCrashState],
    /// The number of images in the coverage floor, and how many of them were mounted.
    pub floor_images: (u64, u64),
    /// Saves the disk image of the state at an index, and returns where it was saved.
    pub save_image: &'a dyn Fn(usize) -> String,
}

/// The crash points at which a real filesystem's images must be tried: representatives of each kind
/// of crash point, within the phase and the paths that `options` select.
pub fn floor_points(
    timeline: &Timeline,
    rules: CrashRules,
    options: &ExploreOptions,
) -> Result<Vec<CrashPoint>, Error> {
    let scope = CrashFilter::new(options, timeline, rules)?.workload_scope(timeline);
    Ok(CoverageFloor::crash_points(&Durability::new(timeline, rules), &scope))
}

/// The state for a `tree` that a real crash at `point` left, and that the model cannot explain.
fn unexplained_state(base: &Execution, point: CrashPoint, tree: &FileTree) -> State {
    let timeline = &base.timeline;
    State { tree: tree.clone(), acked: timeline.acked_at(point), epoch: timeline.epoch_at(point) }
}

impl Explorer<'_> {
    /// Checks and reports the states of `real`. Returns the crashes whose states pass.
    pub(super) fn run_real_crashes(
        &mut self,
        base: &Arc<Execution>,
        real: RealCrashes<'_>,
    ) -> Result<Vec<Crash>, Error> {
        // The images were already chosen within the budget, so all of their states are checked.
        self.budget.take_share();
        self.checker.stage_deadline = self.budget.deadline();
        let (scope, rules) =
            (self.filter.workload_scope(&base.timeline), self.checker.config.rules);
        let chosen =
            || real.states.iter().enumerate().filter(|(_, state)| scope.has_point(state.point));
        let crashes: Vec<(usize, &Crash)> = chosen()
            .filter_map(|(index, state)| Some((index, state.model_crash.as_ref().ok()?)))
            .collect();
        let unexplained: Vec<(usize, &FileTree)> = chosen()
            .filter_map(|(index, state)| Some((index, state.model_crash.as_ref().err()?)))
            .collect();
        // A fix is not verified, because that would need states that no real image has shown.
        let options = DiagnoseOptions {
            verify_fixes: false,
            crashes: Some(crashes.iter().map(|(_, crash)| (*crash).clone()).collect()),
            ..DiagnoseOptions::new(
                rules,
                StateBudget { states: crashes.len() as u64, seed: self.config.seed },
            )
        };
        let mut diagnosis = self.run_diagnosis(base, &options);
        let finding_outside_model =
            self.check_unexplained(base, real, &unexplained).unwrap_or_else(|error| {
                diagnosis.error.get_or_insert(error);
                None
            });
        self.count_real_floor(base, real, &mut chosen().map(|(_, state)| state));
        self.checker.clear_progress();
        let states = self.checker.counts.explored;
        self.budget.spend(states);
        self.reporter.count("states_outside_model_count", unexplained.len() as u64);
        self.reporter.note(
            "explored",
            format!(
                "{} that {} really left, of which {} outside the {} model. Without --on, all \
                 states that the model allows are tried",
                pluralize(states, "distinct state"),
                real.filesystem,
                match unexplained.len() {
                    0 => "none is".to_owned(),
                    1 => "1 is".to_owned(),
                    more => format!("{more} are"),
                },
                rules.model
            ),
        );
        if !self.config.options.inject.is_empty()
            || self.config.options.depth.is_some_and(|depth| depth > 1)
        {
            let text = "only the first power cut is on the real filesystem. The states after a \
                        fault or a second cut come from the model";
            self.reporter.note("scope", text);
        }
        match states {
            0 if chosen().next().is_some() => {}
            0 => self.reporter.report(
                "states",
                Status::CouldNotRun,
                "no crash image is in the chosen phase and on the chosen paths. Widen them",
            ),
            _ if diagnosis.rejected > 0
                || finding_outside_model.is_some()
                || !self.checker.counts.flakes.is_empty() => {}
            _ => self.reporter.report("states", Status::Pass, all_pass_message(states)),
        }
        self.report_durable_at_exit(base);
        let durability = Durability::new(&base.timeline, rules);
        let rejected: Vec<(usize, &Crash)> = crashes
            .into_iter()
            .filter(|(_, crash)| {
                self.checker.is_rejected(base.key_of(durability.state(crash).key()))
            })
            .collect();
        for finding in &diagnosis.findings {
            let Some(crash_state) = self.confirm_finding(base, finding, diagnosis.error.is_some())
            else {
                continue;
            };
            let missing_losses = |crash: &Crash| {
                finding
                    .crash
                    .lost
                    .iter()
                    .filter(|loss| !crash.lost.iter().any(|lost| lost.op == loss.op))
                    .count()
            };
            let nearest = rejected.iter().min_by_key(|(_, crash)| {
                (missing_losses(crash), crash.point.0.abs_diff(finding.crash.point.0))
            });
            let image = nearest.map(|(index, _)| (real.save_image)(*index)).unwrap_or_default();
            let check = findings::crash_finding(
                &base.timeline,
                finding,
                &diagnosis,
                diagnosis.coverage.states,
            )
            .note("real image", image);
            self.report_finding(
                self.downgrade_if_maybe_expected(check, finding),
                &Reproducer::Crash(crash_state),
            );
        }
        finding_outside_model.into_iter().for_each(|check| self.reporter.check(check));
        self.propagate_error(diagnosis.error).map(|()| diagnosis.accepted)
    }

    /// Adds the floor's images to the coverage floor, and counts which of their `chosen` states
    /// were checked.
    fn count_real_floor(
        &mut self,
        base: &Execution,
        real: RealCrashes<'_>,
        chosen: &mut dyn Iterator<Item = &RealCrashState>,
    ) {
        let images = self.floor.part("crash images", Some(1));
        (images.required, images.tried) = real.floor_images;
        let durability = Durability::new(&base.timeline, self.checker.config.rules);
        let key = |state: &RealCrashState| match &state.model_crash {
            Ok(crash) => base.key_of(durability.state(crash).key()),
            Err(tree) => base.key_of(unexplained_state(base, state.point, tree).key()),
        };
        let keys: Vec<CheckInputKey> = chosen.filter(|state| state.is_in_floor).map(key).collect();
        let tried = keys.iter().filter(|&&key| self.checker.is_checked(key)).count();
        let states = self.floor.part("states of those images", Some(1));
        (states.required, states.tried) = (keys.len() as u64, tried as u64);
        self.floor_keys.extend(keys);
    }

    /// Checks the real states that the model cannot explain. Returns one finding for all that are
    /// rejected.
    fn check_unexplained(
        &mut self,
        base: &Execution,
        real: RealCrashes<'_>,
        unexplained: &[(usize, &FileTree)],
    ) -> Result<Option<Remark>, Error> {
        let state = |&(index, tree): &(usize, &FileTree)| {
            unexplained_state(base, real.states[index].point, tree)
        };
        let states: Vec<(StateKey, State)> =
            unexplained.iter().map(state).map(|state| (state.key(), state)).collect();
        let rejections = ExecutionOracle { checker: &mut self.checker, execution: base }
            .evaluate(&states.iter().collect::<Vec<_>>(), DiagnosePhase::Exploring)?;
        let failed = rejections.iter().flatten().count();
        let Some((&(index, _), rejection)) =
            unexplained.iter().zip(rejections).find_map(|(entry, verdict)| Some((entry, verdict?)))
        else {
            return Ok(None);
        };
        let when = real.states[index].point.last_op().map_or("at the start".to_owned(), |op| {
            format!("after {}", describe_op(&base.timeline, op))
        });
        let message = format!(
            "a power cut {when} leaves files on {} that are rejected, and that no loss in the {} model explains",
            real.filesystem, self.checker.config.rules.model
        );
        let check =
            rejection.truncated().annotate(Remark::new("outside-the-model", Status::Fail, message));
        Ok(Some(
            check
                .note(
                    "suspect",
                    "the filesystem, or its mount options: try them with `brownout fs crash`",
                )
                .note("seen in", pluralize(failed as u64, "state"))
                .note("real image", (real.save_image)(index)),
        ))
    }
}
