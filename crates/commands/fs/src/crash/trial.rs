//! Cuts the power under one workload, and under the recoveries from that.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_base::Random;
use brownout_block::{Cut, Tape};
use brownout_model::{Content, Model};

use super::judge::{Flaw, Judge};
use super::rig::{Rig, Take, flaw_of, steps_ended};
use super::totals::NOTHING_WRITTEN;
use super::workload::{Script, Steps};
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
    /// How many entries the workload's log had when each step had ended.
    pub(super) stamps: Vec<usize>,
}

/// How many more states may be checked, by all workers together.
pub(super) struct Budget {
    left: AtomicU64,
    pub(super) spent: AtomicU64,
    pub(super) in_recovery: AtomicU64,
    /// Whether its states count towards the run's.
    is_shown: bool,
    /// Whether the states of the coverage floor are checked even when none is left.
    stretches: bool,
}

impl Budget {
    /// The budget of the whole run. One that the user did not set `stretches` to reach the floor.
    pub(super) fn for_run(states: u64, stretches: bool) -> Self {
        Self { is_shown: true, stretches, ..Self::for_shrinking(states) }
    }

    /// The budget of one attempt to shrink a failure.
    pub(super) fn for_shrinking(states: u64) -> Self {
        Self {
            left: states.into(),
            spent: 0.into(),
            in_recovery: 0.into(),
            is_shown: false,
            stretches: false,
        }
    }

    /// Whether another state may be checked. `is_floor` says whether it belongs to the floor.
    pub(super) fn allows(&self, is_floor: bool) -> bool {
        !is_stopping() && (self.left.load(Ordering::Relaxed) > 0 || (is_floor && self.stretches))
    }

    /// Takes one state, if it [`Self::allows`] one.
    pub(super) fn spend(&self, is_floor: bool) -> bool {
        if is_stopping() {
            return false;
        }
        let mut left = self.left.load(Ordering::Relaxed);
        while left > 0 {
            match self.left.compare_exchange(left, left - 1, Ordering::Relaxed, Ordering::Relaxed) {
                Ok(_) => break,
                Err(now) => left = now,
            }
        }
        let is_allowed = left > 0 || (is_floor && self.stretches);
        if is_allowed {
            self.spent.fetch_add(1, Ordering::Relaxed);
            advance(self.is_shown.into());
        }
        is_allowed
    }
}

/// How hard one workload is tried.
#[derive(Clone, Copy)]
pub(super) struct Effort<'a> {
    pub(super) model: Model,
    /// Whether the workload belongs to the coverage floor, whose states are then tried first.
    pub(super) is_floor: bool,
    /// How many cuts are sampled after those of the floor.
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

/// Records `steps`. The inner error is the result of the workload, if recording already decides it.
pub(super) fn record(
    rig: &mut Rig<'_>,
    steps: &Steps,
    script: &Script,
    is_floor: bool,
) -> Result<Result<Take, Option<Failure>>, Error> {
    let recorded = match rig.record(&steps.0, script) {
        Ok(take) => Ok(take),
        Err(Error::Stopped) => return Ok(Err(None)),
        Err(error) => Err(Some(Failure {
            flaw: flaw_of(error)?,
            cuts: Vec::new(),
            ended: steps.0.len(),
            stamps: Vec::new(),
        })),
    };
    rig.cost.floor.recorded += u64::from(is_floor);
    Ok(recorded)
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
    let take = match record(rig, steps, &script, effort.is_floor)? {
        Ok(take) => take,
        Err(result) => return Ok(result),
    };
    let running = |cut: &Cut| steps.0.get(take.step_at(cut.end)).map(|step| step.verb.name());
    let floor =
        if effort.is_floor { take.tape.floor_cuts(take.first, running) } else { Vec::new() };
    let judge = Judge::new(&ground, &steps.0, &script, effort.model);
    let mut trial = Trial { rig, judge, effort, random, seen: HashSet::new() };
    let found = match trial.try_floor(&take, &floor)? {
        None => trial.try_sample(&take, &floor)?,
        found => found,
    };
    let has_written =
        take.tape.log.entries[take.first..].iter().any(|entry| entry.span().is_some());
    if effort.is_floor && found.is_none() && !has_written {
        return Err(Error::Empty(NOTHING_WRITTEN.to_owned()));
    }
    Ok(found.map(|(cut, (flaw, mut cuts))| {
        let ended = flaw.after.unwrap_or(*steps_ended(&cut, &take.stamps).start());
        cuts.insert(0, (take.tape, cut));
        Failure { flaw, cuts, ended, stamps: take.stamps }
    }))
}

/// A flaw, and the log and the cut of each recovery that led to it.
type Flawed = (Flaw, Vec<(Tape, Cut)>);

/// What became of one image.
enum Examined {
    /// It had been examined before.
    Duplicate,
    /// The budget had ended.
    Unreached,
    Passed,
    Failed(Flaw),
}

impl Trial<'_, '_> {
    /// Examines `image`, which is what `level` power cuts have left.
    fn examine(
        &mut self,
        image: &Content,
        ended: &RangeInclusive<usize>,
        level: u32,
        is_floor: bool,
    ) -> Result<Examined, Error> {
        let Effort { removals, budget, .. } = self.effort;
        // The floor requires a removal, and its first state has one.
        let empties = (is_floor && self.seen.is_empty()) || self.random.chance(removals);
        if !self.seen.insert((image.digest(), ended.clone())) {
            return Ok(Examined::Duplicate);
        }
        if !budget.spend(is_floor) {
            return Ok(Examined::Unreached);
        }
        budget.in_recovery.fetch_add((level > 1).into(), Ordering::Relaxed);
        self.rig.cost.states += 1;
        self.rig.cost.in_recovery += u64::from(level > 1);
        self.rig.cost.floor.tried += u64::from(is_floor);
        let flaw = self.rig.examine(image, &self.judge, ended.clone(), empties)?;
        Ok(flaw.map_or(Examined::Passed, Examined::Failed))
    }

    /// Tries the floor's `cuts` of `take`, then one cut of the first one's recovery at each depth.
    fn try_floor(&mut self, take: &Take, cuts: &[Cut]) -> Result<Option<(Cut, Flawed)>, Error> {
        for (index, cut) in cuts.iter().enumerate() {
            match self.examine(&take.tape.image(cut), &steps_ended(cut, &take.stamps), 1, true)? {
                Examined::Failed(flaw) => return Ok(Some((cut.clone(), (flaw, Vec::new())))),
                Examined::Unreached => {
                    let recoveries = u64::from(self.effort.depth.saturating_sub(1));
                    self.rig.cost.floor.missed += (cuts.len() - index) as u64 + recoveries;
                    return Ok(None);
                }
                Examined::Duplicate | Examined::Passed => {}
            }
        }
        let Some(cut) = cuts.first() else { return Ok(None) };
        let (image, ended) = (take.tape.image(cut), steps_ended(cut, &take.stamps));
        let found = self.try_recovery(&image, &ended, take.tape.reorders, 1, true)?;
        Ok(found.map(|flawed| (cut.clone(), flawed)))
    }

    /// Tries a random sample of the cuts of `take`. Those in `floor` have been examined already.
    fn try_sample(&mut self, take: &Take, floor: &[Cut]) -> Result<Option<(Cut, Flawed)>, Error> {
        let Effort { cuts, budget, recoveries, .. } = self.effort;
        if !budget.allows(false) {
            return Ok(None);
        }
        let mut cuts = take.tape.cuts(take.first, cuts, self.random);
        cuts.sort_by_key(|cut| (!cut.kept.is_empty(), cut.end));
        for cut in cuts {
            let (image, ended) = (take.tape.image(&cut), steps_ended(&cut, &take.stamps));
            match self.examine(&image, &ended, 1, false)? {
                Examined::Failed(flaw) => return Ok(Some((cut, (flaw, Vec::new())))),
                Examined::Unreached => break,
                Examined::Duplicate if !floor.contains(&cut) => continue,
                Examined::Duplicate | Examined::Passed => {}
            }
            if self.random.chance(recoveries)
                && let Some(flawed) =
                    self.try_recovery(&image, &ended, take.tape.reorders, 1, false)?
            {
                return Ok(Some((cut, flawed)));
            }
        }
        Ok(None)
    }

    /// Cuts the power during the recovery of `image`, which is what `level` power cuts have left.
    fn try_recovery(
        &mut self,
        image: &Content,
        ended: &RangeInclusive<usize>,
        reorders: bool,
        level: u32,
        is_floor: bool,
    ) -> Result<Option<Flawed>, Error> {
        let Effort { depth, recoveries, budget, .. } = self.effort;
        if level >= depth {
            return Ok(None);
        }
        let missed = if is_floor { u64::from(depth - level) } else { 0 };
        if !budget.allows(is_floor) {
            self.rig.cost.floor.missed += missed;
            return Ok(None);
        }
        let tape = match self.rig.recover(image, reorders) {
            Ok(tape) => tape,
            Err(error) => return Ok(Some((flaw_of(error)?, Vec::new()))),
        };
        let cuts = if is_floor {
            // The last of these stop the recovery with only part of its writes on the disk.
            tape.floor_cuts(0, |_| ()).into_iter().rev().collect()
        } else {
            tape.cuts(0, RECOVERY_CUTS, self.random)
        };
        for cut in cuts {
            let image = tape.image(&cut);
            let found = match self.examine(&image, ended, level + 1, is_floor)? {
                Examined::Duplicate => continue,
                Examined::Unreached => {
                    self.rig.cost.floor.missed += missed;
                    break;
                }
                Examined::Failed(flaw) => Some((flaw, Vec::new())),
                Examined::Passed if is_floor || self.random.chance(recoveries) => {
                    self.try_recovery(&image, ended, reorders, level + 1, is_floor)?
                }
                Examined::Passed => None,
            };
            if let Some((flaw, mut later)) = found {
                later.insert(0, (tape, cut));
                return Ok(Some((flaw, later)));
            }
            if is_floor {
                break;
            }
        }
        Ok(None)
    }
}

/// `found`, with as few lost writes as will do, if a single power cut under `steps` caused it.
pub(super) fn with_fewest_losses(
    rig: &mut Rig<'_>,
    steps: &Steps,
    model: Model,
    mut found: Failure,
) -> Result<Failure, Error> {
    let ground = rig.ground.clone();
    let (Some(script), [(tape, cut)]) = (ground.script(&steps.0, true), &mut found.cuts[..]) else {
        return Ok(found);
    };
    let (judge, empties) =
        (Judge::new(&ground, &steps.0, &script, model), found.flaw.kind == "removal");
    (found.flaw, *cut) = fewest_losses(tape, cut.clone(), found.flaw.clone(), |cut| {
        rig.examine(&tape.image(cut), &judge, steps_ended(cut, &found.stamps), empties)
    })?;
    found.ended = found.flaw.after.unwrap_or(*steps_ended(cut, &found.stamps).start());
    Ok(found)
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
