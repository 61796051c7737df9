//! Judges the states that a real filesystem left, and explains them by the model.

use std::sync::Arc;

use brownout_base::counted;
use brownout_model::{
    Budget, Crash, Durability, Floor, Inquiry, Oracle, Point, Rules, Stage, State, StateKey,
    Timeline, Tree, mention,
};

use super::aim::Aim;
use super::{Examination, all_pass};
use crate::checking::Case;
use crate::episode::{Episode, ExhibitKey, Witness};
use crate::{Error, Exploring, Remark, Status, findings};

/// What one power cut left.
pub struct RealState {
    /// When it struck.
    pub point: Point,
    /// The crash that leaves the same files or, if the model has none, the files.
    pub account: Result<Crash, Tree>,
    /// Whether an image of the coverage floor leaves it.
    pub is_in_floor: bool,
}

/// The states of a real filesystem's crash images.
#[derive(Clone, Copy)]
pub struct Real<'a> {
    /// The filesystem.
    pub name: &'a str,
    /// They are distinct, and those of the floor come first.
    pub states: &'a [RealState],
    /// How many images of the floor there are, and how many of them were mounted.
    pub floor_images: (u64, u64),
    /// Keeps the image of the state at an index, and says where.
    pub keep: &'a dyn Fn(usize) -> String,
}

/// The crash points at which a real filesystem's images must be tried: those that stand for each
/// kind of crash point in the phase and on the paths of `exploring`.
pub fn floor_points(
    timeline: &Timeline,
    rules: Rules,
    exploring: &Exploring,
) -> Result<Vec<Point>, Error> {
    let focus = Aim::new(exploring, timeline, rules)?.workload(timeline);
    Ok(Floor::crash_points(&Durability::new(timeline, rules), &focus))
}

/// The state in which a crash of `base` at `point` has left `tree`, which the model cannot explain.
fn stray_state(base: &Episode, point: Point, tree: &Tree) -> State {
    let timeline = &base.timeline;
    State { tree: tree.clone(), acked: timeline.acked_at(point), epoch: timeline.epoch_at(point) }
}

impl Examination<'_> {
    /// Judges and reports the states of `real`. Returns the crashes that leave those that pass.
    pub(super) fn real_crashes(
        &mut self,
        base: &Arc<Episode>,
        real: Real<'_>,
    ) -> Result<Vec<Crash>, Error> {
        // The images have been chosen within the budget, so all of their states are checked.
        self.budget.take_share();
        self.checker.deadline = self.budget.end();
        let (focus, rules) = (self.aim.workload(&base.timeline), self.checker.terms.rules);
        let chosen =
            || real.states.iter().enumerate().filter(|(_, state)| focus.has_point(state.point));
        let crashes: Vec<(usize, &Crash)> = chosen()
            .filter_map(|(index, state)| Some((index, state.account.as_ref().ok()?)))
            .collect();
        let strays: Vec<(usize, &Tree)> = chosen()
            .filter_map(|(index, state)| Some((index, state.account.as_ref().err()?)))
            .collect();
        // The fix is not tried: that would take states which no image has shown.
        let inquiry = Inquiry {
            prove: false,
            given: Some(crashes.iter().map(|(_, crash)| (*crash).clone()).collect()),
            ..Inquiry::new(rules, Budget { states: crashes.len() as u64, seed: self.plan.seed })
        };
        let mut diagnosis = self.inquire(base, &inquiry);
        let stray = self.judge_strays(base, real, &strays).unwrap_or_else(|error| {
            diagnosis.stopped.get_or_insert(error);
            None
        });
        self.count_real_floor(base, real, &mut chosen().map(|(_, state)| state));
        self.checker.rest();
        let states = self.checker.tally.explored;
        self.budget.spend(states);
        self.voice.count("states_outside_model_count", strays.len() as u64);
        self.voice.note(
            "explored",
            format!(
                "{} that {} really left, of which {} outside the {} model. Without --on, all that it allows are tried",
                counted(states, "distinct state"),
                real.name,
                match strays.len() {
                    0 => "none is".to_owned(),
                    1 => "1 is".to_owned(),
                    more => format!("{more} are"),
                },
                rules.model
            ),
        );
        if !self.plan.exploring.inject.is_empty()
            || self.plan.exploring.depth.is_some_and(|depth| depth > 1)
        {
            self.voice.note("scope", "only the first power cut is real. The states after a fault or a second cut are the model's");
        }
        match states {
            0 if chosen().next().is_some() => {}
            0 => self.voice.say(
                "states",
                Status::CouldNotRun,
                "no crash image falls in the phase or on the paths that were asked for. Widen them",
            ),
            _ if diagnosis.rejected > 0
                || stray.is_some()
                || !self.checker.tally.flakes.is_empty() => {}
            _ => self.voice.say("states", Status::Pass, all_pass(states)),
        }
        self.report_exit(base);
        let durability = Durability::new(&base.timeline, rules);
        let rejected: Vec<(usize, &Crash)> = crashes
            .into_iter()
            .filter(|(_, crash)| self.checker.rejects(base.key_of(durability.state(crash).key())))
            .collect();
        for finding in &diagnosis.findings {
            let Some(wreck) = self.confirmed(base, finding, diagnosis.stopped.is_some()) else {
                continue;
            };
            let unshared = |crash: &Crash| {
                finding
                    .crash
                    .lost
                    .iter()
                    .filter(|loss| !crash.lost.iter().any(|lost| lost.op == loss.op))
                    .count()
            };
            let nearest = rejected.iter().min_by_key(|(_, crash)| {
                (unshared(crash), crash.point.0.abs_diff(finding.crash.point.0))
            });
            let image = nearest.map(|(index, _)| (real.keep)(*index)).unwrap_or_default();
            let check =
                findings::of_crash(&base.timeline, finding, &diagnosis, diagnosis.coverage.states)
                    .note("real image", image);
            self.report(self.allow_for_expectations(check, finding), &Witness::Crash(wreck));
        }
        stray.into_iter().for_each(|remark| self.voice.remark(remark));
        self.resume_after(diagnosis.stopped).map(|()| diagnosis.accepted)
    }

    /// Counts the images of the floor, and which of their states among those `chosen` were checked.
    fn count_real_floor(
        &mut self,
        base: &Episode,
        real: Real<'_>,
        chosen: &mut dyn Iterator<Item = &RealState>,
    ) {
        let images = self.floors.part("crash images", Some(1));
        (images.required, images.tried) = real.floor_images;
        let durability = Durability::new(&base.timeline, self.checker.terms.rules);
        let key = |state: &RealState| match &state.account {
            Ok(crash) => base.key_of(durability.state(crash).key()),
            Err(tree) => base.key_of(stray_state(base, state.point, tree).key()),
        };
        let keys: Vec<ExhibitKey> = chosen.filter(|state| state.is_in_floor).map(key).collect();
        let tried = keys.iter().filter(|&&key| self.checker.has_judged(key)).count();
        let states = self.floors.part("states of those images", Some(1));
        (states.required, states.tried) = (keys.len() as u64, tried as u64);
        self.floor_keys.extend(keys);
    }

    /// Judges the states that the model cannot explain. One finding stands for all that are rejected.
    fn judge_strays(
        &mut self,
        base: &Episode,
        real: Real<'_>,
        strays: &[(usize, &Tree)],
    ) -> Result<Option<Remark>, Error> {
        let state =
            |&(index, tree): &(usize, &Tree)| stray_state(base, real.states[index].point, tree);
        let states: Vec<(StateKey, State)> =
            strays.iter().map(state).map(|state| (state.key(), state)).collect();
        let verdicts = Case { checker: &mut self.checker, episode: base }
            .judge(&states.iter().collect::<Vec<_>>(), Stage::Exploring)?;
        let failed = verdicts.iter().flatten().count();
        let Some((&(index, _), rejection)) =
            strays.iter().zip(verdicts).find_map(|(stray, verdict)| Some((stray, verdict?)))
        else {
            return Ok(None);
        };
        let when = real.states[index].point.last_op().map_or("at the start".to_owned(), |op| {
            format!("after {}", mention(&base.timeline, op))
        });
        let message = format!(
            "a power cut {when} leaves files on {} that are rejected, and that no loss in the {} model explains",
            real.name, self.checker.terms.rules.model
        );
        let remark =
            rejection.abridged().annotate(Remark::new("outside-the-model", Status::Fail, message));
        Ok(Some(
            remark
                .note(
                    "suspect",
                    "the filesystem, or its mount options: try them with `brownout fs crash`",
                )
                .note("seen in", counted(failed as u64, "state"))
                .note("real image", (real.keep)(index)),
        ))
    }
}
