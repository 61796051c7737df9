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
use self::mend::Mends;
use crate::crash::{Crash, Loss, State, StateKey};
use crate::durability::{AddedSync, Durability, Model, Rules};
use crate::explore::{Budget, Coverage};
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
    /// once it has a verdict. An oracle that has seen enough may answer for the first one or more
    /// only, and that ends an exploration.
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
    /// Whether the syncs that findings call for are tried.
    pub prove: bool,
    /// The crashes to judge, in place of an exploration.
    pub given: Option<Vec<Crash>>,
}

impl Inquiry {
    /// One into the whole of a timeline.
    pub fn new(rules: Rules, budget: Budget) -> Self {
        Self { rules, focus: Focus::default(), budget, prove: true, given: None }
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
    /// Whether it ended early because of what it had found.
    pub cut_short: bool,
    /// The causes, in the order of the trace.
    pub findings: Vec<Finding<R>>,
    /// What the oracle failed with after that exploration, if it did. The findings so far stand.
    pub stopped: Option<E>,
}

struct Search<'a, O: Oracle> {
    judge: Judge<'a, O>,
    mends: Mends<'a>,
    findings: Vec<Finding<O::Rejection>>,
    groups: HashMap<Signature, usize>,
    shrinks_left: u32,
}

/// Explores `timeline`, puts each state to `oracle`, and explains those that it rejects.
pub fn diagnose<O: Oracle>(
    timeline: &Timeline,
    inquiry: &Inquiry,
    oracle: &mut O,
) -> Result<Diagnosis<O::Rejection, O::Error>, O::Error> {
    let base = Durability::new(timeline, inquiry.rules);
    let mut judge = Judge::new(&base, oracle);
    let first = match &inquiry.given {
        Some(crashes) => judge.consider(crashes)?,
        None => judge.explore(&base, &inquiry.focus, inquiry.budget, Stage::Exploring)?,
    };
    let mut diagnosis = Diagnosis {
        coverage: first.coverage,
        rejected: first.failures.len() as u64,
        accepted: first.accepted,
        cut_short: first.cut_short,
        stopped: None,
        findings: Vec::new(),
    };
    if first.failures.is_empty() {
        return Ok(diagnosis);
    }
    let mends = Mends::new(&base);
    let mut search = Search {
        judge,
        mends,
        findings: Vec::new(),
        groups: HashMap::new(),
        shrinks_left: MOST_SHRINKS,
    };
    // With a budget of time, the proof gets as many states as there was time for.
    let states =
        if search.judge.is_out_of_time() { first.coverage.states } else { inquiry.budget.states };
    let budget =
        Budget { states: states.max(first.coverage.states).min(MOST_PROVED), ..inquiry.budget };
    let finished = search.explain(first.failures, true).and_then(|_| {
        if inquiry.prove { search.prove(&inquiry.focus, budget) } else { Ok(Proof::None) }
    });
    let proof = finished.map_err(|error| diagnosis.stopped = Some(error)).unwrap_or(Proof::None);
    diagnosis.findings = search.findings;
    diagnosis
        .findings
        .sort_by_key(|finding| (finding.cause == Cause::Unexplained, finding.crash.point));
    let mut repeats: HashMap<String, u32> = HashMap::new();
    for finding in &mut diagnosis.findings {
        finding.proof = if finding.syncs.is_empty() { Proof::None } else { proof };

        let nth = repeats.entry(finding.id.clone()).and_modify(|nth| *nth += 1).or_insert(1);
        if *nth > 1 {
            finding.id = format!("{}/{nth}", finding.id);
        }
    }
    Ok(diagnosis)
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
    /// Gives each of `failures` to a finding. Says whether that took any that were not known.
    fn explain(&mut self, mut failures: Vec<Crash>, counted: bool) -> Result<bool, O::Error> {
        self.drop_mended(&mut failures)?;
        let any = !failures.is_empty();
        while let Some(simplest) = (0..failures.len())
            .min_by_key(|&index| (failures[index].lost.len(), failures[index].point))
        {
            let failure = failures.remove(simplest);
            let before = failures.len();
            let index = if self.shrinks_left == 0 {
                failures.clear();
                self.file(failure, Cause::Unexplained)?
            } else {
                self.shrinks_left -= 1;
                let crash = shrink::shrink(failure, &self.mends, &mut self.judge)?;
                let cause = cause::of(&crash, &mut self.judge)?;
                let index = self.file(crash, cause)?;
                self.drop_mended(&mut failures)?;
                index
            };
            if let Some(finding) = index
                .map(|index| &mut self.findings[index])
                .filter(|finding| counted || finding.states == 0)
            {
                finding.states += (1 + before - failures.len()) as u64;
            }
        }
        Ok(any)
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
        if index == self.findings.len() {
            let id = cause::id(timeline, cause);
            let (possible_on, syncs) = (possible_on(&crash, &mut self.judge)?, Vec::new());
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
        self.findings[index]
            .syncs
            .extend(syncs.iter().map(|&AddedSync { after, inode }| (after, inode)));
        Ok(Some(index))
    }

    /// Mends each of `failures`, and keeps those that still fail.
    fn drop_mended(&mut self, failures: &mut Vec<Crash>) -> Result<(), O::Error> {
        failures.iter_mut().for_each(|failure| *failure = self.mends.apply(failure));
        let mut still_fails = self.judge.rejected(failures)?.into_iter();
        failures.retain(|_| still_fails.next().unwrap_or(true));
        Ok(())
    }

    fn prove(&mut self, focus: &Focus, budget: Budget) -> Result<Proof, O::Error> {
        for _ in 0..MOST_PROOFS {
            let Some(mended) = self.mends.with_syncs() else { break };
            let again = self.judge.explore(mended, focus, budget, Stage::Proving)?;
            let states = again.coverage.states;
            if again.failures.is_empty() {
                return Ok(Proof::AllPass(again.coverage));
            }
            if !self.explain(again.failures, false)? {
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
