//! Turns rejected states into findings: one for each cause, however many states show it.
//!
//! The simplest unexplained failure is shrunk and given a cause. The cause implies a mend, such as
//! a missing sync. Every other failure is mended in the same way and judged again: those that now
//! pass had that cause, and the rest go round again. Last, the trace is explored afresh with the
//! proposed syncs in it, which proves them or brings out what they were hiding.

mod cause;
mod intact;
mod judge;
mod mend;
mod shrink;

use std::collections::HashMap;

pub use self::intact::last_intact;
use self::judge::Judge;
pub use self::judge::MAX_HANGS;
use self::mend::Mends;
use crate::crash::{Crash, Loss, State, StateKey};
use crate::durability::{AddedSync, Durability, Model, Rules};
use crate::explore::{Budget, Coverage, Floor};
use crate::focus::Focus;
use crate::signature::Signature;
use crate::timeline::Timeline;
use crate::units::{Inode, OpId};

/// Failures that are left after this many shrinks are reported together.
const MOST_SHRINKS: u32 = 40;
/// How often the trace is explored again with more syncs.
const MOST_PROOFS: u32 = 3;
/// And in how many states. The failures may have been sought by many machines, and one tries the fix.
const MOST_PROVED: u64 = 20_000;

/// Why states are being judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// To find failures.
    Exploring,
    /// To shrink and group them.
    Explaining,
    /// To try the proposed syncs.
    Proving,
}

/// Says whether states are acceptable.
pub trait Oracle {
    /// Why a state is not.
    type Rejection: Clone;
    /// Why no verdict could be reached.
    type Error;

    /// A verdict for each of `states`, in order: `None` accepts. No state is ever offered twice
    /// once it has a verdict. An oracle may answer for only the first states: for those up to a
    /// hang, or in an exploration for those that it had time for.
    fn judge(
        &mut self,
        states: &[&(StateKey, State)],
        stage: Stage,
    ) -> Result<Vec<Option<Self::Rejection>>, Self::Error>;

    /// Says that at most `states` will follow the next batch in its stage, for an estimate of time.
    fn expect_more(&mut self, _states: u64) {}

    /// Whether the `nth` state of an exploration is for it to judge, and not for another like it.
    fn takes(&mut self, _nth: u64) -> bool {
        true
    }

    /// Hears that the `nth` state of the first exploration, which `crash` leaves, is rejected.
    fn note_failure(&mut self, _nth: u64, _crash: &Crash) {}

    /// Whether it can answer for a state at no cost, so that the budget need not be spent on it.
    fn knows(&self, _state: StateKey) -> bool {
        false
    }

    /// Why it has rejected `state`, if it has. This recovers the failures in a batch that
    /// [`Self::judge`] could not finish.
    fn known_rejection(&self, _state: StateKey) -> Option<Self::Rejection> {
        None
    }

    /// Whether `rejection` is a hang, which costs a whole timeout to observe.
    fn is_hang(&self, _rejection: &Self::Rejection) -> bool {
        false
    }

    /// Whether its time is up. An exploration that it ends for that reason is as complete as was asked.
    fn is_out_of_time(&self) -> bool {
        false
    }
}

/// What to look for in a timeline.
#[derive(Clone, Debug)]
pub struct Inquiry {
    /// Which states a crash may leave.
    pub rules: Rules,
    /// Where crashes are tried.
    pub focus: Focus,
    /// How many states are.
    pub budget: Budget,
    /// The crashes to try first, if not the floor of the whole focus.
    pub floor: Option<Floor>,
    /// Whether the syncs that findings call for are tried.
    pub prove: bool,
    /// The crashes to judge, in place of an exploration.
    pub given: Option<Vec<Crash>>,
}

impl Inquiry {
    /// One into the whole of a timeline.
    pub fn new(rules: Rules, budget: Budget) -> Self {
        Self { rules, focus: Focus::default(), budget, floor: None, prove: true, given: None }
    }
}

/// What went wrong, in terms of the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The starting tree is rejected.
    Start,
    /// A change can be lost although something that relies on it has happened.
    NotDurable {
        /// The change.
        loss: Loss,
        /// The acknowledgement or later change that relies on it.
        trigger: OpId,
    },
    /// A state that the program passes through is rejected, with nothing lost.
    NotAtomic {
        /// The operation that leads into it.
        first: OpId,
        /// The operation that leads out of it, if any does.
        last: Option<OpId>,
    },
    /// Part of one operation arrived.
    Torn(OpId),
    /// These failures were not traced to a cause, because there were too many causes.
    Unexplained,
    /// These failures were not traced to a cause, because the run stopped first.
    Unshrunk,
}

/// What came of exploring again with every proposed sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// No sync was tried.
    None,
    /// All of the states that this covers pass.
    AllPass(Coverage),
    /// Of this many states, only those that other findings explain still fail.
    OthersRemain(u64),
    /// The syncs were not shown to be enough.
    Unproven,
}

/// One cause of failures.
#[derive(Clone, Debug)]
pub struct Finding<R> {
    /// The same for the same cause in another run, such as `lost-unlink/db-journal`.
    pub id: String,
    /// What went wrong.
    pub cause: Cause,
    /// The smallest crash that shows it.
    pub crash: Crash,
    /// What the oracle said of that crash.
    pub rejection: R,
    /// How many of the explored states it explains.
    pub states: u64,
    /// The models that allow the crash.
    pub possible_on: Vec<Model>,
    /// Each place that lacks an `fsync`: the operation that it should follow, and what to sync.
    /// The first is for `crash`, and the rest are repeats.
    pub syncs: Vec<(OpId, Inode)>,
    /// Whether those syncs cure it.
    pub proof: Proof,
}

/// The result of [`diagnose`].
#[derive(Clone, Debug)]
pub struct Diagnosis<R, E> {
    /// What the first exploration covered.
    pub coverage: Coverage,
    /// How many of its states were rejected.
    pub rejected: u64,
    /// The crashes that leave the first of those that were accepted, in order.
    pub accepted: Vec<Crash>,
    /// Whether it left out states because of what it had found.
    pub cut_short: bool,
    /// The causes, in the order of the trace.
    pub findings: Vec<Finding<R>>,
    /// What the oracle failed with, if it did. The failures that were seen until then stand.
    pub stopped: Option<E>,
}

struct Search<'a, O: Oracle> {
    judge: Judge<'a, O>,
    mends: Mends<'a>,
    findings: Vec<Finding<O::Rejection>>,
    groups: HashMap<Signature, usize>,
    shrinks_left: u32,
    /// The failures that belong to no finding yet.
    unexplained: Vec<Crash>,
}

/// Explores `timeline`, puts each state to `oracle`, and explains those that it rejects.
pub fn diagnose<O: Oracle>(
    timeline: &Timeline,
    inquiry: &Inquiry,
    oracle: &mut O,
) -> Diagnosis<O::Rejection, O::Error> {
    let base = Durability::new(timeline, inquiry.rules);
    let mut judge = Judge::new(&base, oracle);
    let first = match &inquiry.given {
        Some(crashes) => judge.consider(crashes),
        None => {
            let floor = inquiry.floor.as_ref();
            judge.explore(&base, &inquiry.focus, floor, inquiry.budget, Stage::Exploring)
        }
    };
    let mut diagnosis = Diagnosis {
        coverage: first.coverage,
        rejected: first.failures.len() as u64,
        accepted: first.accepted,
        cut_short: first.cut_short,
        stopped: first.stopped,
        findings: Vec::new(),
    };
    if first.failures.is_empty() {
        return diagnosis;
    }
    let mends = Mends::new(&base);
    let mut search = Search {
        judge,
        mends,
        findings: Vec::new(),
        groups: HashMap::new(),
        shrinks_left: MOST_SHRINKS,
        unexplained: first.failures,
    };
    // With a budget of time, the proof gets as many states as there was time for.
    let states =
        if search.judge.is_out_of_time() { first.coverage.states } else { inquiry.budget.states };
    let budget =
        Budget { states: states.max(first.coverage.states).min(MOST_PROVED), ..inquiry.budget };
    let mut proof = Proof::None;
    if diagnosis.stopped.is_none() {
        match search.explain(true) {
            Ok(_) if inquiry.prove => match search.prove(&inquiry.focus, budget) {
                Ok(result) => proof = result,
                Err(error) => diagnosis.stopped = Some(error),
            },
            Ok(_) => {}
            Err(error) => diagnosis.stopped = Some(error),
        }
    }
    diagnosis.cut_short |= !search.unexplained.is_empty();
    search.file_unshrunk();
    diagnosis.findings = search.findings;
    diagnosis.findings.sort_by_key(|finding| {
        (matches!(finding.cause, Cause::Unexplained | Cause::Unshrunk), finding.crash.point)
    });
    let mut repeats: HashMap<String, u32> = HashMap::new();
    for finding in &mut diagnosis.findings {
        finding.proof = if finding.syncs.is_empty() { Proof::None } else { proof };

        let nth = repeats.entry(finding.id.clone()).and_modify(|nth| *nth += 1).or_insert(1);
        if *nth > 1 {
            finding.id = format!("{}/{nth}", finding.id);
        }
    }
    diagnosis
}

fn possible_on<O: Oracle>(crash: &Crash, judge: &mut Judge<'_, O>) -> Result<Vec<Model>, O::Error> {
    let base = judge.durability();
    let mut models = Vec::new();
    for model in Model::ALL {
        let other = Durability::new(base.timeline(), Rules { model, ..base.rules() });
        if judge.verdict(&other.crash(crash.point, &crash.lost))?.is_some() {
            models.push(model);
        }
    }
    Ok(models)
}

impl<O: Oracle> Search<'_, O> {
    /// The position of the unexplained failure that loses least.
    fn simplest(&self) -> Option<usize> {
        let failures = &self.unexplained;
        (0..failures.len()).min_by_key(|&index| (failures[index].lost.len(), failures[index].point))
    }

    /// Gives each unexplained failure to a finding. Says whether any had a cause that was not known.
    fn explain(&mut self, counted: bool) -> Result<bool, O::Error> {
        self.drop_mended()?;
        let any = !self.unexplained.is_empty();
        while let Some(simplest) = self.simplest() {
            let (failure, before) = (self.unexplained[simplest].clone(), self.unexplained.len());
            let index = if self.shrinks_left == 0 {
                let index = self.file(failure, Cause::Unexplained)?;
                self.unexplained.clear();
                index
            } else {
                self.shrinks_left -= 1;
                let crash = shrink::shrink(failure, &self.mends, &mut self.judge)?;
                let cause = cause::of(&crash, &mut self.judge)?;
                let index = self.file(crash, cause)?;
                self.unexplained.remove(simplest);
                self.drop_mended()?;
                index
            };
            if let Some(finding) = index
                .map(|index| &mut self.findings[index])
                .filter(|finding| counted || finding.states == 0)
            {
                finding.states += (before - self.unexplained.len()) as u64;
            }
        }
        Ok(any)
    }

    /// Makes one finding of the failures that there was no time to explain. It asks the oracle
    /// nothing, and leaves out a failure that a known cause would have changed.
    fn file_unshrunk(&mut self) {
        let mends = &self.mends;
        self.unexplained.retain(|failure| mends.apply(failure) == *failure);
        while let Some(simplest) = self.simplest() {
            let states = self.unexplained.len() as u64;
            let crash = self.unexplained.swap_remove(simplest);
            let Some(rejection) = self.judge.known_verdict(&crash) else { continue };
            let durability = self.judge.durability();
            self.findings.push(Finding {
                id: cause::id(durability.timeline(), Cause::Unshrunk),
                cause: Cause::Unshrunk,
                crash,
                rejection,
                states,
                possible_on: vec![durability.rules().model],
                syncs: Vec::new(),
                proof: Proof::None,
            });
            return;
        }
    }

    /// Adds `crash` to the finding for its cause, and that cause's mend to the others.
    fn file(&mut self, crash: Crash, cause: Cause) -> Result<Option<usize>, O::Error> {
        let timeline = self.judge.durability().timeline();
        let Some(rejection) = self.judge.verdict(&crash)? else { return Ok(None) };
        let syncs = self.mends.add(cause);
        let index = *self
            .groups
            .entry(cause::group(timeline, cause, syncs.first()))
            .or_insert(self.findings.len());
        let is_new = index == self.findings.len();
        if is_new {
            let id = cause::id(timeline, cause);
            // The finding must stand even if the oracle stops while the other models are tried.
            let (possible_on, syncs) = (vec![self.judge.durability().rules().model], Vec::new());
            self.findings.push(Finding {
                id,
                cause,
                crash,
                rejection,
                states: 0,
                possible_on,
                syncs,
                proof: Proof::None,
            });
        }
        let finding = &mut self.findings[index];
        finding.syncs.extend(syncs.iter().map(|&AddedSync { after, inode }| (after, inode)));
        if is_new {
            finding.possible_on = possible_on(&finding.crash, &mut self.judge)?;
        }
        Ok(Some(index))
    }

    /// Mends each unexplained failure, and keeps those that still fail.
    fn drop_mended(&mut self) -> Result<(), O::Error> {
        let mut mended: Vec<Crash> =
            self.unexplained.iter().map(|failure| self.mends.apply(failure)).collect();
        let mut still_fails = self.judge.rejected(&mended)?.into_iter();
        mended.retain(|_| still_fails.next().unwrap_or(true));
        self.unexplained = mended;
        Ok(())
    }

    fn prove(&mut self, focus: &Focus, budget: Budget) -> Result<Proof, O::Error> {
        for _ in 0..MOST_PROOFS {
            let Some(mended) = self.mends.with_syncs() else { break };
            let again = self.judge.explore(mended, focus, None, budget, Stage::Proving);
            self.unexplained = again.failures;
            if let Some(error) = again.stopped {
                return Err(error);
            }
            let states = again.coverage.states;
            if self.unexplained.is_empty() {
                return Ok(Proof::AllPass(again.coverage));
            }
            if !self.explain(false)? {
                return Ok(if again.cut_short {
                    Proof::Unproven
                } else {
                    Proof::OthersRemain(states)
                });
            }
            if self.findings.iter().any(|finding| finding.cause == Cause::Unexplained) {
                break;
            }
        }
        Ok(Proof::Unproven)
    }
}
