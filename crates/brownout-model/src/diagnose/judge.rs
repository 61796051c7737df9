//! Puts crashes to the oracle in batches, and remembers every verdict.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::ops::ControlFlow;

use super::{Oracle, Stage};
use crate::crash::{Crash, State, StateKey};
use crate::durability::Durability;
use crate::explore::{Budget, Coverage, explore};

/// Enough to keep every core busy. It does not depend on their number, so neither does any result.
const BATCH: usize = 512;
/// An exploration ends once its failures hold this many losses, which bounds their memory.
const MOST_LOSSES_HELD: usize = 1_000_000;

pub(super) struct Judge<'a, O: Oracle> {
    durability: &'a Durability<'a>,
    oracle: &'a mut O,
    verdicts: HashMap<StateKey, Option<O::Rejection>>,
}

#[derive(Default)]
pub(super) struct Exploration {
    pub(super) coverage: Coverage,
    pub(super) failures: Vec<Crash>,
    pub(super) cut_short: bool,
}

impl<'a, O: Oracle> Judge<'a, O> {
    pub(super) fn new(durability: &'a Durability<'a>, oracle: &'a mut O) -> Self {
        Self { durability, oracle, verdicts: HashMap::new() }
    }

    pub(super) fn durability(&self) -> &'a Durability<'a> {
        self.durability
    }

    /// Asks about those of `states` that have no verdict. Says whether all now have one.
    fn ask(&mut self, states: &[(StateKey, State)], stage: Stage) -> Result<bool, O::Error> {
        let mut asked = HashSet::new();
        let open =
            states.iter().filter(|(key, _)| !self.verdicts.contains_key(key) && asked.insert(*key));
        let (keys, states): (Vec<StateKey>, Vec<State>) = open.cloned().unzip();
        let verdicts =
            if states.is_empty() { Vec::new() } else { self.oracle.judge(&states, stage)? };
        let complete = verdicts.len() >= keys.len();
        self.verdicts.extend(keys.into_iter().zip(verdicts));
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
        Ok(self.verdicts.get(&keyed[0].0).cloned().flatten())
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
        budget: Budget,
        stage: Stage,
    ) -> Result<Exploration, O::Error> {
        let mut found = Exploration::default();
        let (mut judged, mut held) = (0, 0);
        let mut flush = |crashes: Vec<Crash>,
                         states: Vec<(StateKey, State)>,
                         last: bool|
         -> Result<bool, O::Error> {
            self.oracle.expect_more(if last {
                0
            } else {
                budget.states.saturating_sub(judged + states.len() as u64)
            });
            let complete = self.ask(&states, stage)?;
            for (crash, verdict) in crashes
                .into_iter()
                .zip(&states)
                .filter_map(|(crash, (key, _))| Some((crash, self.verdicts.get(key)?)))
            {
                judged += 1;
                if verdict.is_some() {
                    held += crash.lost.len();
                    found.failures.push(crash);
                }
            }
            Ok(complete && held < MOST_LOSSES_HELD)
        };
        let (mut crashes, mut states, mut losses) = (Vec::new(), Vec::new(), 0);
        let mut go_on = Ok(true);
        let coverage = explore(durability, budget, |crash, state, key| {
            losses += crash.lost.len();
            crashes.push(crash);
            states.push((key, state));
            if states.len() == BATCH || losses >= MOST_LOSSES_HELD {
                losses = 0;
                go_on = flush(take(&mut crashes), take(&mut states), false);
            }
            if matches!(go_on, Ok(true)) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        found.cut_short = !(go_on? && flush(crashes, states, true)?);
        found.coverage = coverage;
        if judged < coverage.states {
            found.coverage =
                Coverage { states: judged, points: coverage.points, ..Coverage::default() };
        }
        Ok(found)
    }
}
