//! Answers the model's questions about the states of one episode.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_model::{Crash, MAX_HANGS, Oracle, Stage, State, StateKey};
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::{Checker, Finished, has_passed};
use crate::episode::{Episode, Exhibit, ExhibitKey};
use crate::outcome::Rejection;
use crate::worker::{Procedure, Worker};
use crate::{Error, Memory, Ruling};

pub(crate) struct Case<'a, 'b> {
    pub(crate) checker: &'a mut Checker<'b>,
    pub(crate) episode: &'a Episode,
}

impl Oracle for Case<'_, '_> {
    type Rejection = Rejection;
    type Error = Error;

    fn judge(
        &mut self,
        states: &[&(StateKey, State)],
        stage: Stage,
    ) -> Result<Vec<Option<Rejection>>, Error> {
        let keys: Vec<ExhibitKey> =
            states.iter().map(|(key, _)| self.episode.key_of(*key)).collect();
        // States that differ only in acknowledgements are one, if a lie has made those void.
        let mut asked = FxHashSet::with_capacity_and_hasher(states.len(), FxBuildHasher);
        let open: Vec<(ExhibitKey, &State)> = (keys.iter().zip(states))
            .filter(|(key, _)| !self.checker.known.contains_key(key) && asked.insert(**key))
            .map(|(key, (_, state))| (*key, state))
            .collect();
        if !open.is_empty() {
            self.checker.learn(self.episode, &open, stage)?;
        }
        let verdict = |key: &ExhibitKey| {
            Some(
                self.checker
                    .known
                    .get(key)?
                    .as_ref()
                    .and_then(|known| known.against(self.episode.class())),
            )
        };
        Ok(keys.iter().map_while(verdict).collect())
    }

    fn expect_more(&mut self, states: u64) {
        let shards = self.checker.memory.and_then(Memory::shards).unwrap_or(1);
        self.checker.to_come = states / u64::from(shards);
    }

    fn takes(&mut self, nth: u64) -> bool {
        let is_ours = self.checker.memory.is_none_or(|memory| memory.owns(nth));
        self.checker.tally.left_to_others += u64::from(!is_ours);
        is_ours
    }

    fn note_failure(&mut self, nth: u64, crash: &Crash) {
        self.checker.memory.inspect(|memory| memory.note_failure(nth, crash));
    }

    fn knows(&self, state: StateKey) -> bool {
        self.checker.has_judged(self.episode.key_of(state))
    }

    fn known_rejection(&self, state: StateKey) -> Option<Rejection> {
        let known = self.checker.known.get(&self.episode.key_of(state))?;
        known.as_ref()?.against(self.episode.class())
    }

    fn is_hang(&self, rejection: &Rejection) -> bool {
        rejection.is_hang()
    }

    fn is_out_of_time(&self) -> bool {
        self.checker.is_out_of_time() || has_passed(self.checker.pause)
    }
}

impl Checker<'_> {
    /// Judges `states`, which are of `episode`, until the time is up or too many have hung.
    fn learn(
        &mut self,
        episode: &Episode,
        states: &[(ExhibitKey, &State)],
        stage: Stage,
    ) -> Result<(), Error> {
        self.show_progress(stage, states.len());
        // Once hangs are known to be real, a state that hangs is not given a second wait.
        let patient = self.hangs < if stage == Stage::Explaining { 1 } else { MAX_HANGS };
        let (limit, end, hangs) = (self.limit, self.end, AtomicUsize::new(0));
        let pause: OnceLock<Instant> = self.pause.map_or_else(OnceLock::new, OnceLock::from);
        let deadline = self.deadline;
        let is_late = || has_passed(deadline) || has_passed(pause.get().copied());
        if stage == Stage::Exploring && is_late() {
            return Ok(());
        }
        let halt = || {
            hangs.load(Ordering::Relaxed) >= MAX_HANGS || (stage == Stage::Exploring && is_late())
        };
        let memory = self.memory;
        // A merge takes each ruling of a shard's for that of an explored state.
        let keeper = memory.filter(|memory| stage == Stage::Exploring || memory.shards().is_none());
        let Finished { results, error } = self.share_out(states, halt, |worker, (key, state)| {
            let recalled = memory.and_then(|memory| memory.recall(*key));
            let is_recalled = recalled.is_some();
            let verdict = match recalled {
                Some(ruling) => ruling,
                None => rule(worker, &episode.exhibit(state), limit, patient, end)
                    .inspect(|ruling| keeper.iter().for_each(|keeper| keeper.keep(*key, ruling)))?,
            };
            hangs.fetch_add(usize::from(verdict.is_hang()), Ordering::Relaxed);
            // The first failure leaves the exploration half of the remaining time.
            if let Some(end) = end.filter(|_| verdict.judgement.rejection.is_some()) {
                let now = Instant::now();
                pause.get_or_init(|| now + end.saturating_duration_since(now) / 2);
            }
            Ok((verdict, is_recalled))
        });
        self.pause = pause.into_inner();
        // States are taken in order, so cutting at the same hang gives the same answer on any number of cores.
        let before = self.hangs;
        for (index, (verdict, is_recalled)) in results {
            let (key, state) = &states[index];
            if self.hangs - before == MAX_HANGS {
                break;
            }
            self.hangs += usize::from(verdict.is_hang());
            self.tally.judged += 1;
            self.tally.recalled += u64::from(is_recalled);
            self.tally.flakes.extend(verdict.retracted);
            if stage == Stage::Exploring {
                self.tally.add_explored(&verdict.judgement);
                let is_refused =
                    verdict.judgement.objects() && verdict.judgement.rejection.is_none();
                self.tally.refused_late +=
                    u64::from(is_refused && !episode.acks(state.acked).is_empty());
            }
            let is_plain =
                verdict.judgement.class.is_none() && verdict.judgement.rejection.is_none();
            self.known.insert(*key, (!is_plain).then(|| Box::new(verdict.judgement)));
        }
        match error {
            Some(Error::OutOfTime) if stage == Stage::Exploring => Ok(()),
            error => error.map_or(Ok(()), Err),
        }
    }

    fn show_progress(&mut self, stage: Stage, batch: usize) {
        if matches!(self.progress, Some((None, _))) {
            return;
        }
        let left = Some(batch as u64 + self.to_come).filter(|_| self.deadline.is_none());
        let (what, left) = match stage {
            Stage::Exploring => ("checking states", left),
            Stage::Explaining => ("shrinking failures", None),
            Stage::Proving => ("trying the fix", left),
        };
        self.progress.take_if(|(current, _)| *current != Some(stage));
        if self.progress.is_none() {
            self.progress =
                self.voice.0.progress(what, left).map(|progress| (Some(stage), progress));
        }
        self.progress.as_ref().zip(left).inspect(|((_, progress), left)| progress.set_left(*left));
    }
}

/// A state is rejected only if it is rejected twice, unless the time ends after the first try.
fn rule(
    worker: &mut dyn Worker,
    exhibit: &Exhibit,
    limit: Duration,
    patient: bool,
    end: Option<Instant>,
) -> Result<Ruling, Error> {
    let first = worker.examine(exhibit, Procedure::Full, limit)?;

    let Some(rejection) =
        first.rejection.clone().filter(|rejection| patient || !rejection.is_hang())
    else {
        return Ok(Ruling { judgement: first, retracted: None });
    };
    if has_passed(end) {
        // A hang may be slowness, and a check may object to being watched. Those need the second try.
        return match rejection.is_hang() || worker.stop_watching() {
            true => Err(Error::OutOfTime),
            false => Ok(Ruling { judgement: first, retracted: None }),
        };
    }
    let second = worker.examine_plainly(exhibit, limit.saturating_mul(2))?;
    // It may be the watching that it objects to. And a hang that ends when given longer was only slow.
    let flaky = second.rejection.is_none() && !worker.stop_watching() && !rejection.is_hang();
    Ok(Ruling { judgement: second, retracted: flaky.then_some(rejection) })
}
