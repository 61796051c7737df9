//! Puts crashes to the oracle in batches, and remembers every verdict.

use std::mem::take;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{Oracle, Stage};
use crate::crash::{Crash, State, StateKey};
use crate::durability::Durability;
use crate::explore::{Budget, Coverage, Covered, Floor, Visited, explore_from, point_kinds};
use crate::focus::Focus;
use crate::signature::Signature;
use crate::units::Point;

/// Enough to keep every core busy. It does not depend on their number, so neither does any result.
const BATCH: usize = 512;
/// An exploration ends once its failures hold this many losses, which bounds their memory.
const MOST_LOSSES_HELD: usize = 1_000_000;
/// A batch ends once its crashes hold this many. Each can cost its state a page of its own.
const MOST_LOSSES_BATCHED: usize = 250_000;
/// Accepted crashes are kept until they hold this many, counting one for each crash.
const MOST_ACCEPTED_HELD: usize = 200_000;

/// After this many hangs, an exploration skips the kinds of crash point at which a state has hung.
pub const MAX_HANGS: usize = 2;

pub(super) struct Judge<'a, O: Oracle> {
    durability: &'a Durability<'a>,
    oracle: &'a mut O,
    /// There may be millions, and most accept.
    verdicts: FxHashMap<StateKey, Option<Box<O::Rejection>>>,
}

pub(super) struct Exploration<E> {
    pub(super) coverage: Coverage,
    pub(super) failures: Vec<Crash>,
    pub(super) accepted: Vec<Crash>,
    pub(super) cut_short: bool,
    /// The error with which the oracle ended it.
    pub(super) stopped: Option<E>,
}

impl<'a, O: Oracle> Judge<'a, O> {
    pub(super) fn new(durability: &'a Durability<'a>, oracle: &'a mut O) -> Self {
        Self { durability, oracle, verdicts: FxHashMap::default() }
    }

    pub(super) fn durability(&self) -> &'a Durability<'a> {
        self.durability
    }

    pub(super) fn is_out_of_time(&self) -> bool {
        self.oracle.is_out_of_time()
    }

    /// Asks about those of `states` that have no verdict. Says whether all now have one.
    fn ask(&mut self, states: &[(StateKey, State)], stage: Stage) -> Result<bool, O::Error> {
        let mut asked = FxHashSet::with_capacity_and_hasher(states.len(), FxBuildHasher);
        let open: Vec<&(StateKey, State)> = states
            .iter()
            .filter(|(key, _)| !self.verdicts.contains_key(key) && asked.insert(*key))
            .collect();
        let answer = if open.is_empty() { Ok(Vec::new()) } else { self.oracle.judge(&open, stage) };
        let answered = answer.as_ref().map_or(0, Vec::len);
        for (key, _) in open.iter().skip(answered) {
            if let Some(rejection) = self.oracle.known_rejection(*key) {
                self.verdicts.insert(*key, Some(Box::new(rejection)));
            }
        }
        let verdicts = answer?.into_iter().map(|verdict| verdict.map(Box::new));
        self.verdicts.extend(open.iter().map(|(key, _)| *key).zip(verdicts));
        Ok(answered >= open.len())
    }

    fn keyed(&self, crash: &Crash) -> (StateKey, State) {
        let state = self.durability.state(crash);
        (state.key(), state)
    }

    /// Why the state that `crash` leaves is rejected, if it is.
    pub(super) fn verdict(&mut self, crash: &Crash) -> Result<Option<O::Rejection>, O::Error> {
        let keyed = [self.keyed(crash)];
        self.ask(&keyed, Stage::Explaining)?;
        Ok(self.verdicts.get(&keyed[0].0).and_then(Option::as_deref).cloned())
    }

    /// As [`Self::verdict`], from what is already known.
    pub(super) fn known_verdict(&self, crash: &Crash) -> Option<O::Rejection> {
        self.verdicts.get(&self.keyed(crash).0)?.as_deref().cloned()
    }

    /// Whether each of `crashes` is rejected.
    pub(super) fn rejected(&mut self, crashes: &[Crash]) -> Result<Vec<bool>, O::Error> {
        let mut rejected = Vec::with_capacity(crashes.len());
        for batch in crashes.chunks(BATCH) {
            let states: Vec<(StateKey, State)> =
                batch.iter().map(|crash| self.keyed(crash)).collect();
            // Each call answers for at least one state.
            for _ in 0..states.len() {
                if self.ask(&states, Stage::Explaining)? {
                    break;
                }
            }
            rejected.extend(
                states.iter().map(|(key, _)| !matches!(self.verdicts.get(key), Some(None))),
            );
        }
        Ok(rejected)
    }

    /// Judges the states that `durability` allows, as far as `budget` goes. It begins with `floor`,
    /// or with the floor of the whole focus.
    pub(super) fn explore(
        &mut self,
        durability: &Durability<'_>,
        focus: &Focus,
        floor: Option<&Floor>,
        budget: Budget,
        stage: Stage,
    ) -> Exploration<O::Error> {
        let floor = floor
            .cloned()
            .unwrap_or_else(|| Floor::new(durability, focus, &mut Covered::default()));
        let (mut tally, mut batch) = (Tally::new(), Batch::default());
        let (mut go_on, mut listed, mut left_to_others) = (true, 0, 0);
        let coverage =
            explore_from(&floor, durability, focus, budget, |crash, state, key, has_room| {
                let known = stage == Stage::Exploring && self.oracle.knows(key);
                if !has_room && !known {
                    return Visited::Enough;
                }
                tally.charged += u64::from(!known);
                listed += 1;
                if !self.oracle.takes(listed - 1) {
                    left_to_others += 1;
                    return Visited::New;
                }
                batch.losses += crash.lost.len();
                batch.crashes.push((listed - 1, crash));
                batch.states.push((key, state));
                let is_late = stage == Stage::Exploring && self.is_out_of_time();
                if batch.states.len() == BATCH || batch.losses >= MOST_LOSSES_BATCHED || is_late {
                    self.oracle.expect_more(budget.states.saturating_sub(tally.charged));
                    go_on = self.settle(take(&mut batch), stage, &mut tally) && !is_late;
                }
                match go_on {
                    true if known => Visited::Known,
                    true => Visited::New,
                    false => Visited::Enough,
                }
            });
        self.oracle.expect_more(0);
        let complete = go_on && self.settle(batch, stage, &mut tally);
        let in_part = Coverage { points: coverage.points, ..tally.coverage() };
        let is_partial = tally.judged + left_to_others < coverage.states;
        let is_late = stage == Stage::Exploring && self.is_out_of_time();
        tally.finish(if is_partial { in_part } else { coverage }, complete || is_late)
    }

    /// Judges the states that `crashes` leave.
    pub(super) fn consider(&mut self, crashes: &[Crash]) -> Exploration<O::Error> {
        let (mut tally, mut complete) = (Tally::new(), true);
        for crashes in crashes.chunks(BATCH) {
            let states = crashes.iter().map(|crash| self.keyed(crash)).collect();
            let batch = Batch {
                crashes: (tally.judged..).zip(crashes.to_vec()).collect(),
                states,
                losses: 0,
            };
            complete = complete && self.settle(batch, Stage::Exploring, &mut tally);
        }
        let coverage = tally.coverage();
        tally.finish(coverage, complete || self.is_out_of_time())
    }

    /// Judges `batch`, and says whether the exploration can go on.
    ///
    /// Each hang costs a whole timeout. So once the oracle has paused at hangs, the states that
    /// remain at those kinds of crash point are skipped, and the other crash points go on.
    fn settle(&mut self, mut batch: Batch, stage: Stage, tally: &mut Tally<O::Error>) -> bool {
        loop {
            tally.skip_hung_points(&mut batch);
            let (size, answer) = (batch.states.len(), self.ask(&batch.states, stage));
            let mut unanswered = Batch::default();
            for ((nth, crash), state) in batch.crashes.into_iter().zip(batch.states) {
                match self.verdicts.get(&state.0) {
                    None => {
                        unanswered.crashes.push((nth, crash));
                        unanswered.states.push(state);
                    }
                    Some(None) => tally.accept(crash),
                    Some(Some(rejection)) => {
                        if self.oracle.is_hang(rejection) {
                            tally.hung_points.push(crash.point);
                        }
                        if stage == Stage::Exploring {
                            self.oracle.note_failure(nth, &crash);
                        }
                        tally.reject(crash);
                    }
                }
            }
            if let Err(error) = answer {
                tally.stopped = Some(error);
                return false;
            }
            if tally.hung_points.len() >= MAX_HANGS && tally.point_kinds.is_empty() {
                tally.point_kinds = point_kinds(self.durability);
            }
            let has_room = tally.failures_hold < MOST_LOSSES_HELD;
            if unanswered.states.is_empty() {
                return has_room;
            }
            if unanswered.states.len() == size || !has_room {
                return false;
            }
            batch = unanswered;
        }
    }
}

#[derive(Default)]
struct Batch {
    /// Each with its place in the exploration.
    crashes: Vec<(u64, Crash)>,
    states: Vec<(StateKey, State)>,
    losses: usize,
}

/// An exploration that is under way.
struct Tally<E> {
    failures: Vec<Crash>,
    accepted: Vec<Crash>,
    stopped: Option<E>,
    charged: u64,
    judged: u64,
    points: FxHashSet<Point>,
    failures_hold: usize,
    accepted_hold: usize,
    hung_points: Vec<Point>,
    /// The kind of each crash point. It is filled in once there have been too many hangs.
    point_kinds: Vec<Signature>,
    has_skipped: bool,
}

impl<E> Tally<E> {
    fn new() -> Self {
        Self {
            failures: Vec::new(),
            accepted: Vec::new(),
            stopped: None,
            charged: 0,
            judged: 0,
            points: FxHashSet::default(),
            failures_hold: 0,
            accepted_hold: 0,
            hung_points: Vec::new(),
            point_kinds: Vec::new(),
            has_skipped: false,
        }
    }

    fn accept(&mut self, crash: Crash) {
        self.judged += 1;
        self.points.insert(crash.point);
        if self.accepted_hold + crash.lost.len() < MOST_ACCEPTED_HELD {
            self.accepted_hold += 1 + crash.lost.len();
            self.accepted.push(crash);
        }
    }

    fn reject(&mut self, crash: Crash) {
        self.judged += 1;
        self.points.insert(crash.point);
        self.failures_hold += crash.lost.len();
        self.failures.push(crash);
    }

    /// Takes out of `batch` the crashes at the kinds of point where a state has hung.
    fn skip_hung_points(&mut self, batch: &mut Batch) {
        if self.point_kinds.is_empty() {
            return;
        }
        let kind = |point: Point| self.point_kinds[point.index()];
        let hung: FxHashSet<Signature> = self.hung_points.iter().copied().map(kind).collect();
        let before = batch.states.len();
        let entries = take(&mut batch.crashes).into_iter().zip(take(&mut batch.states));
        (batch.crashes, batch.states) =
            entries.filter(|((_, crash), _)| !hung.contains(&kind(crash.point))).unzip();
        self.has_skipped |= batch.states.len() < before;
    }

    /// What has a verdict so far.
    fn coverage(&self) -> Coverage {
        Coverage {
            states: self.judged,
            points_visited: self.points.len() as u64,
            ..Coverage::default()
        }
    }

    fn finish(self, coverage: Coverage, is_complete: bool) -> Exploration<E> {
        Exploration {
            coverage,
            failures: self.failures,
            accepted: self.accepted,
            cut_short: !is_complete || self.has_skipped,
            stopped: self.stopped,
        }
    }
}
