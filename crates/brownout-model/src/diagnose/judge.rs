//! Puts crashes to the oracle in batches, and remembers every verdict.

use std::mem::take;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{Oracle, Stage};
use crate::crash::{Crash, State, StateKey};
use crate::durability::Durability;
use crate::explore::{Budget, Coverage, Visited, explore};
use crate::focus::Focus;
use crate::units::Point;

/// Enough to keep every core busy. It does not depend on their number, so neither does any result.
const BATCH: usize = 512;
/// An exploration ends once its failures hold this many losses, which bounds their memory.
const MOST_LOSSES_HELD: usize = 1_000_000;
/// A batch ends once its crashes hold this many. Each can cost its state a page of its own.
const MOST_LOSSES_BATCHED: usize = 250_000;
/// Accepted crashes are kept until they hold this many, counting one for each crash.
const MOST_ACCEPTED_HELD: usize = 200_000;

pub(super) struct Judge<'a, O: Oracle> {
    durability: &'a Durability<'a>,
    oracle: &'a mut O,
    /// There may be millions, and most accept.
    verdicts: FxHashMap<StateKey, Option<Box<O::Rejection>>>,
}

#[derive(Default)]
pub(super) struct Exploration {
    pub(super) coverage: Coverage,
    pub(super) failures: Vec<Crash>,
    pub(super) accepted: Vec<Crash>,
    pub(super) cut_short: bool,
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
        let verdicts =
            if open.is_empty() { Vec::new() } else { self.oracle.judge(&open, stage)? };
        let complete = verdicts.len() >= open.len();
        self.verdicts.extend(
            open.iter()
                .map(|(key, _)| *key)
                .zip(verdicts.into_iter().map(|verdict| verdict.map(Box::new))),
        );
        Ok(complete)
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

    /// Judges the states that `durability` allows, as far as `budget` goes.
    pub(super) fn explore(
        &mut self,
        durability: &Durability<'_>,
        focus: &Focus,
        budget: Budget,
        stage: Stage,
    ) -> Result<Exploration, O::Error> {
        let (mut tally, mut batch) = (Tally::default(), Batch::default());
        let (mut go_on, mut listed, mut left_to_others) = (Ok(true), 0, 0);
        let coverage = explore(durability, focus, budget, |crash, state, key| {
            let known = stage == Stage::Exploring && self.oracle.knows(key);
            tally.charged += u64::from(!known);
            listed += 1;
            if !self.oracle.takes(listed - 1) {
                left_to_others += 1;
                return Visited::New;
            }
            batch.losses += crash.lost.len();
            batch.crashes.push((listed - 1, crash));
            batch.states.push((key, state));
            if batch.states.len() == BATCH || batch.losses >= MOST_LOSSES_BATCHED {
                self.oracle.expect_more(budget.states.saturating_sub(tally.charged));
                go_on = self.settle(take(&mut batch), stage, &mut tally);
            }
            match go_on {
                Ok(true) if known => Visited::Known,
                Ok(true) => Visited::New,
                _ => Visited::Enough,
            }
        });
        self.oracle.expect_more(0);
        let complete = go_on? && self.settle(batch, stage, &mut tally)?;
        let Tally { found, judged, points, .. } = tally;
        let in_part = Coverage {
            states: judged,
            points: coverage.points,
            points_visited: points.len() as u64,
            ..Coverage::default()
        };
        Ok(Exploration {
            coverage: if judged + left_to_others < coverage.states { in_part } else { coverage },
            cut_short: !(complete || (stage == Stage::Exploring && self.is_out_of_time())),
            ..found
        })
    }

    /// Judges the states that `crashes` leave.
    pub(super) fn consider(&mut self, crashes: &[Crash]) -> Result<Exploration, O::Error> {
        let (mut tally, mut complete) = (Tally::default(), true);
        for crashes in crashes.chunks(BATCH) {
            let states = crashes.iter().map(|crash| self.keyed(crash)).collect();
            let batch = Batch {
                crashes: (tally.judged..).zip(crashes.to_vec()).collect(),
                states,
                losses: 0,
            };
            complete = complete && self.settle(batch, Stage::Exploring, &mut tally)?;
        }
        let coverage = Coverage {
            states: tally.judged,
            points_visited: tally.points.len() as u64,
            ..Coverage::default()
        };
        Ok(Exploration { coverage, cut_short: !(complete || self.is_out_of_time()), ..tally.found })
    }

    /// Judges `batch`, and says whether the exploration can go on.
    fn settle(&mut self, batch: Batch, stage: Stage, tally: &mut Tally) -> Result<bool, O::Error> {
        let complete = self.ask(&batch.states, stage)?;
        for ((nth, crash), (key, _)) in batch.crashes.into_iter().zip(&batch.states) {
            let Some(verdict) = self.verdicts.get(key) else { continue };
            tally.judged += 1;
            tally.points.insert(crash.point);
            if verdict.is_some() {
                if stage == Stage::Exploring {
                    self.oracle.note_failure(nth, &crash);
                }
                tally.failures_hold += crash.lost.len();
                tally.found.failures.push(crash);
            } else if tally.accepted_hold + crash.lost.len() < MOST_ACCEPTED_HELD {
                tally.accepted_hold += 1 + crash.lost.len();
                tally.found.accepted.push(crash);
            }
        }
        Ok(complete && tally.failures_hold < MOST_LOSSES_HELD)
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
#[derive(Default)]
struct Tally {
    found: Exploration,
    charged: u64,
    judged: u64,
    points: FxHashSet<Point>,
    failures_hold: usize,
    accepted_hold: usize,
}
