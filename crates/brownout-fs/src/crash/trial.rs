//! Cuts the power under one workload, and under the recoveries from that.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_model::{Content, Model, Random};
use brownout_volume::{Cut, Tape};

use super::judge::{Flaw, Judge};
use super::rig::{Rig, flaw_of};
use super::totals::Cost;
use super::workload::Steps;
use crate::Error;
use crate::engine::{advance, is_stopping};

/// How many cuts one recovery gets.
const RECOVERY_CUTS: usize = 4;
/// How many lost writes are put back, one at a time, to see whether they matter.
const MOST_MENDS: usize = 24;

/// A state that failed.
pub(super) struct Failure {
    pub(super) flaw: Flaw,
    /// The workload's log and its cut, then those of each recovery. There is none if no power cut was needed.
    pub(super) cuts: Vec<(Tape, Cut)>,
    /// How many steps had ended.
    pub(super) ended: usize,
}

/// How many more states may be checked, by all workers together.
pub(super) struct Budget {
    left: AtomicU64,
    pub(super) spent: AtomicU64,
    pub(super) in_recovery: AtomicU64,
    /// Whether its states count towards the run's.
    is_shown: bool,
}

impl Budget {
    pub(super) fn new(states: u64, is_shown: bool) -> Self {
        Self { left: states.into(), spent: 0.into(), in_recovery: 0.into(), is_shown }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left.load(Ordering::Relaxed) == 0 || is_stopping()
    }

    /// Takes one state, if there is one.
    pub(super) fn spend(&self) -> bool {
        let mut left = self.left.load(Ordering::Relaxed);
        while left > 0 && !is_stopping() {
            match self.left.compare_exchange(left, left - 1, Ordering::Relaxed, Ordering::Relaxed) {
                Ok(_) => {
                    self.spent.fetch_add(1, Ordering::Relaxed);
                    advance(self.is_shown.into());
                    return true;
                }
                Err(now) => left = now,
            }
        }
        false
    }
}

/// How hard one workload is tried.
#[derive(Clone, Copy)]
pub(super) struct Effort<'a> {
    pub(super) model: Model,
    pub(super) cuts: usize,
    pub(super) depth: u32,
    /// In how many of a hundred states the recovery is cut, and in how many all is removed.
    pub(super) recoveries: u64,
    pub(super) removals: u64,
    pub(super) budget: &'a Budget,
}

struct Trial<'a, 'b> {
    rig: &'a mut Rig<'b>,
    judge: Judge<'a>,
    effort: Effort<'a>,
    random: &'a mut Random,
    /// Each image, and the steps that it has answered for.
    seen: HashSet<(u128, RangeInclusive<usize>)>,
}

/// The first state of `steps` that fails, if one does. They fail nothing if they cannot run.
pub(super) fn try_workload(
    rig: &mut Rig<'_>,
    steps: &Steps,
    effort: Effort<'_>,
    random: &mut Random,
) -> Result<Option<Failure>, Error> {
    let ground = rig.ground.clone();
    let Some(script) = ground.script(&steps.0, true) else { return Ok(None) };
    let take = match rig.record(&steps.0, &script) {
        Ok(take) => take,
        Err(error) => {
            return Ok(Some(Failure {
                flaw: flaw_of(error)?,
                cuts: Vec::new(),
                ended: steps.0.len(),
            }));
        }
    };
    let mut cuts = take.tape.cuts(take.first, effort.cuts, random);
    cuts.sort_by_key(|cut| (!cut.kept.is_empty(), cut.end));
    let judge = Judge::new(&ground, &steps.0, &script, effort.model);
    let mut trial = Trial { rig, judge, effort, random, seen: HashSet::new() };
    for cut in cuts {
        let Some((flaw, mut later)) =
            trial.try_image(&take.tape.image(&cut), take.ended(&cut), take.tape.reorders, 1)?
        else {
            continue;
        };
        let (flaw, cut) = if later.is_empty() {
            trial.mend(&take.tape, cut, flaw, |cut| take.ended(cut))?
        } else {
            (flaw, cut)
        };
        let ended = flaw.after.unwrap_or(*take.ended(&cut).start());
        later.insert(0, (take.tape, cut));
        return Ok(Some(Failure { flaw, cuts: later, ended }));
    }
    Ok(None)
}

type Found = Option<(Flaw, Vec<(Tape, Cut)>)>;

impl Trial<'_, '_> {
    /// Examines `image`, which is what `level` power cuts have left.
    fn try_image(
        &mut self,
        image: &Content,
        ended: RangeInclusive<usize>,
        reorders: bool,
        level: u32,
    ) -> Result<Found, Error> {
        let Effort { depth, recoveries, removals, budget, .. } = self.effort;
        if !self.seen.insert((image.digest(), ended.clone())) || !budget.spend() {
            return Ok(None);
        }
        budget.in_recovery.fetch_add((level > 1).into(), Ordering::Relaxed);
        self.rig.cost =
            self.rig.cost.and(Cost { states: 1, in_recovery: (level > 1).into(), undecided: 0 });
        if let Some(flaw) =
            self.rig.examine(image, &self.judge, ended.clone(), self.random.chance(removals))?
        {
            return Ok(Some((flaw, Vec::new())));
        }
        if level >= depth || !self.random.chance(recoveries) || budget.is_spent() {
            return Ok(None);
        }
        let tape = match self.rig.recover(image, reorders) {
            Ok(tape) => tape,
            Err(error) => return Ok(Some((flaw_of(error)?, Vec::new()))),
        };
        for cut in tape.cuts(0, RECOVERY_CUTS, self.random) {
            if let Some((flaw, mut later)) =
                self.try_image(&tape.image(&cut), ended.clone(), reorders, level + 1)?
            {
                later.insert(0, (tape, cut));
                return Ok(Some((flaw, later)));
            }
        }
        Ok(None)
    }

    fn mend(
        &mut self,
        tape: &Tape,
        cut: Cut,
        flaw: Flaw,
        ended: impl Fn(&Cut) -> RangeInclusive<usize>,
    ) -> Result<(Flaw, Cut), Error> {
        let empties = flaw.kind == "removal";
        fewest_losses(tape, cut, flaw, |cut| {
            self.rig.examine(&tape.image(cut), &self.judge, ended(cut), empties)
        })
    }
}

/// Puts back each lost write without which `examine` still finds that kind of flaw.
pub(super) fn fewest_losses(
    tape: &Tape,
    mut cut: Cut,
    mut flaw: Flaw,
    mut examine: impl FnMut(&Cut) -> Result<Option<Flaw>, Error>,
) -> Result<(Flaw, Cut), Error> {
    let is_lost = |&(index, arrived): &(usize, u64)| {
        tape.log.entries[index].span().is_some_and(|span| arrived < span.len())
    };
    for (index, _) in tape
        .in_flight(&cut)
        .into_iter()
        .filter(is_lost)
        .take(MOST_MENDS)
        .take_while(|_| !is_stopping())
    {
        let Some(fuller) = tape.with(&cut, index) else { continue };
        if let Some(still) = examine(&fuller)?.filter(|still| still.kind == flaw.kind) {
            (flaw, cut) = (still, fuller);
        }
    }
    Ok((flaw, cut))
}
