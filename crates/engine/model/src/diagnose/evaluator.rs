//! Sends crash states to the oracle in batches, and caches every result.

use std::mem::take;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{DiagnoseOptions, DiagnosePhase, DiagnosisResult, HarmKey, Oracle};
use crate::crash::{Crash, State, StateKey};
use crate::durability::DurabilityPoints;
use crate::enumerate::{CoverageFloor, VisitResult, enumerate_from, point_kinds};
use crate::similarity::SimilarityHash;
use crate::units::CrashPoint;

/// Enough states to keep every core busy. It is fixed, so results do not depend on core count.
const BATCH_STATES: usize = 512;
/// An exploration stops once its failures hold this many losses, to bound their memory.
const MAX_FAILURE_LOSSES: usize = 1_000_000;
/// A batch is sent once its crashes hold this many losses. Each loss can cost a page of memory.
const MAX_BATCH_LOSSES: usize = 250_000;
/// Accepted crashes are kept until their number plus their losses reaches this total.
const MAX_ACCEPTED_SIZE: usize = 200_000;

/// After this many hangs, an exploration skips the kinds of crash point at which a state has hung.
pub const MAX_HANGS: usize = 2;

/// What an exploration with the oracle `O` found.
type Exploration<O> = DiagnosisResult<<O as Oracle>::Rejection, <O as Oracle>::Error>;

/// Evaluates crashes through an [`Oracle`], and never sends it the same state twice.
pub(super) struct StateEvaluator<'a, O: Oracle> {
    pub(super) durability: &'a DurabilityPoints<'a>,
    oracle: &'a mut O,
    /// The result for each evaluated state. Rejections are boxed, because there may be millions of
    /// entries and most are `None`.
    results: FxHashMap<StateKey, Option<Box<O::Rejection>>>,
}

impl<'a, O: Oracle> StateEvaluator<'a, O> {
    pub(super) fn new(durability: &'a DurabilityPoints<'a>, oracle: &'a mut O) -> Self {
        Self { durability, oracle, results: FxHashMap::default() }
    }

    pub(super) fn is_out_of_time(&self) -> bool {
        self.oracle.is_out_of_time()
    }

    /// Evaluates the `states` that have no result yet. Returns whether all now have a result.
    fn evaluate_new(
        &mut self,
        states: &[(StateKey, State)],
        phase: DiagnosePhase,
    ) -> Result<bool, O::Error> {
        let mut queued = FxHashSet::with_capacity_and_hasher(states.len(), FxBuildHasher);
        let is_new = |key: StateKey| !self.results.contains_key(&key);
        let unevaluated: Vec<&(StateKey, State)> =
            states.iter().filter(|(key, _)| is_new(*key) && queued.insert(*key)).collect();
        let answer = if unevaluated.is_empty() {
            Ok(Vec::new())
        } else {
            self.oracle.evaluate(&unevaluated, phase)
        };
        let answered = answer.as_ref().map_or(0, Vec::len);
        assert!(answered <= unevaluated.len(), "the oracle gave more results than states");
        for (key, _) in unevaluated.iter().skip(answered) {
            if let Some(rejection) = self.oracle.cached_rejection(*key) {
                self.results.insert(*key, Some(Box::new(rejection)));
            }
        }
        let results = answer?.into_iter().map(|result| result.map(Box::new));
        self.results.extend(unevaluated.iter().map(|(key, _)| *key).zip(results));
        Ok(answered >= unevaluated.len())
    }

    fn keyed_state(&self, crash: &Crash) -> (StateKey, State) {
        let state = self.durability.state(crash);
        (state.key(), state)
    }

    /// Why the state that `crash` leaves is rejected, if it is.
    pub(super) fn rejection(&mut self, crash: &Crash) -> Result<Option<O::Rejection>, O::Error> {
        self.rejection_of(self.durability.state(crash))
    }

    /// Why `state` is rejected, if it is.
    pub(super) fn rejection_of(&mut self, state: State) -> Result<Option<O::Rejection>, O::Error> {
        let keyed = [(state.key(), state)];
        self.evaluate_new(&keyed, DiagnosePhase::Explaining)?;
        Ok(self.results.get(&keyed[0].0).and_then(Option::as_deref).cloned())
    }

    /// Like [`Self::rejection`], but uses only cached results.
    pub(super) fn cached_rejection(&self, crash: &Crash) -> Option<O::Rejection> {
        self.results.get(&self.keyed_state(crash).0)?.as_deref().cloned()
    }

    /// The harm of each of `crashes` that is known to be rejected.
    pub(super) fn harm_keys(&self, crashes: &[Crash]) -> Vec<Option<HarmKey>> {
        let cached = |crash| self.results.get(&self.keyed_state(crash).0)?.as_deref();
        let results: Vec<Option<&O::Rejection>> = crashes.iter().map(cached).collect();
        let rejections: Vec<&O::Rejection> = results.iter().flatten().copied().collect();
        let mut keys = self.oracle.harm_keys(&rejections).into_iter();
        results.iter().map(|result| if result.is_some() { keys.next() } else { None }).collect()
    }

    /// Whether each of `crashes` is rejected.
    pub(super) fn rejected(&mut self, crashes: &[Crash]) -> Result<Vec<bool>, O::Error> {
        let mut rejected = Vec::with_capacity(crashes.len());
        for batch in crashes.chunks(BATCH_STATES) {
            let states: Vec<_> = batch.iter().map(|crash| self.keyed_state(crash)).collect();
            // Each call answers for at least one state.
            for _ in 0..states.len() {
                if self.evaluate_new(&states, DiagnosePhase::Explaining)? {
                    break;
                }
            }
            let is_accepted = |key: &StateKey| matches!(self.results.get(key), Some(None));
            rejected.extend(states.iter().map(|(key, _)| !is_accepted(key)));
        }
        Ok(rejected)
    }

    /// Evaluates the states that `durability` allows, until the budget runs out. The result has no
    /// findings yet.
    pub(super) fn explore(
        &mut self,
        durability: &DurabilityPoints<'_>,
        options: &DiagnoseOptions,
        phase: DiagnosePhase,
    ) -> Exploration<O> {
        let DiagnoseOptions { scope, budget, floor, .. } = options;
        let floor = floor.clone().unwrap_or_else(|| CoverageFloor::whole(durability, scope));
        let is_first = phase == DiagnosePhase::Exploring;
        let mut progress = ExplorationProgress::new();
        let mut batch = StateBatch::default();
        let (mut listed, mut charged) = (0, 0);
        let mut can_continue = true;
        let visit = |crash: Crash, state: State, key: StateKey, has_room: bool| {
            let is_cached = is_first && self.oracle.is_cached(key);
            if !has_room && !is_cached {
                return VisitResult::Stop;
            }
            let position = listed;
            listed += 1;
            charged += u64::from(!is_cached);
            if is_first && !self.oracle.selects(position) {
                progress.result.unselected += 1;
                return VisitResult::New;
            }
            batch.losses += crash.lost.len();
            batch.crashes.push((position, crash));
            batch.states.push((key, state));
            let is_late = is_first && self.is_out_of_time();
            if batch.states.len() == BATCH_STATES || batch.losses >= MAX_BATCH_LOSSES || is_late {
                self.oracle.expect_more(budget.states.saturating_sub(charged));
                can_continue =
                    self.evaluate_batch(take(&mut batch), phase, &mut progress) && !is_late;
            }
            match can_continue {
                true if is_cached => VisitResult::Cached,
                true => VisitResult::New,
                false => VisitResult::Stop,
            }
        };
        let coverage = enumerate_from(&floor, durability, scope, *budget, visit);
        self.oracle.expect_more(0);
        let is_complete = can_continue && self.evaluate_batch(batch, phase, &mut progress);
        let mut result = progress.finish(is_complete || (is_first && self.is_out_of_time()));
        // If some listed states got no result, only the others count as covered.
        if result.coverage.states + result.unselected >= coverage.states {
            result.coverage = coverage;
        }
        result.coverage.points = coverage.points;
        result
    }

    /// Evaluates exactly the states that `crashes` leave. The result has no findings yet.
    pub(super) fn evaluate_crashes(&mut self, crashes: &[Crash]) -> Exploration<O> {
        let mut progress = ExplorationProgress::new();
        let is_complete = crashes.chunks(BATCH_STATES).all(|crashes| {
            let states = crashes.iter().map(|crash| self.keyed_state(crash)).collect();
            let crashes = (progress.result.coverage.states..).zip(crashes.to_vec()).collect();
            let batch = StateBatch { crashes, states, losses: 0 };
            self.evaluate_batch(batch, DiagnosePhase::Exploring, &mut progress)
        });
        progress.finish(is_complete || self.is_out_of_time())
    }

    /// Evaluates `batch`, and returns whether the exploration can continue.
    ///
    /// Each hang costs a whole timeout. So after [`MAX_HANGS`] hangs, the remaining states at those
    /// kinds of crash point are skipped, and only the other crash points continue.
    fn evaluate_batch(
        &mut self,
        mut batch: StateBatch,
        phase: DiagnosePhase,
        progress: &mut ExplorationProgress<O>,
    ) -> bool {
        loop {
            progress.skip_hung_points(&mut batch);
            let size = batch.states.len();
            let answer = self.evaluate_new(&batch.states, phase);
            let mut unanswered = StateBatch::default();
            for ((position, crash), state) in batch.crashes.into_iter().zip(batch.states) {
                let Some(rejection) = self.results.get(&state.0) else {
                    unanswered.crashes.push((position, crash));
                    unanswered.states.push(state);
                    continue;
                };
                if rejection.as_ref().is_some_and(|rejection| self.oracle.is_hang(rejection)) {
                    progress.hung_points.push(crash.point);
                }
                progress.add(position, crash, rejection.is_some());
            }
            if let Err(error) = answer {
                progress.result.error = Some(error);
                return false;
            }
            if progress.hung_points.len() >= MAX_HANGS && progress.point_kinds.is_empty() {
                progress.point_kinds = point_kinds(self.durability);
            }
            let has_room = progress.failure_losses < MAX_FAILURE_LOSSES;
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

/// Crashes and their states, waiting to be sent to the oracle together.
#[derive(Default)]
struct StateBatch {
    /// Each crash, with its position in the exploration.
    crashes: Vec<(u64, Crash)>,
    states: Vec<(StateKey, State)>,
    losses: usize,
}

/// The results so far of an exploration that is still running.
struct ExplorationProgress<O: Oracle> {
    result: Exploration<O>,
    points: FxHashSet<CrashPoint>,
    failure_losses: usize,
    accepted_size: usize,
    hung_points: Vec<CrashPoint>,
    /// The kind of each crash point. Empty until there have been [`MAX_HANGS`] hangs.
    point_kinds: Vec<SimilarityHash>,
}

impl<O: Oracle> ExplorationProgress<O> {
    fn new() -> Self {
        Self {
            result: DiagnosisResult::default(),
            points: FxHashSet::default(),
            failure_losses: 0,
            accepted_size: 0,
            hung_points: Vec::new(),
            point_kinds: Vec::new(),
        }
    }

    fn add(&mut self, position: u64, crash: Crash, is_rejected: bool) {
        self.result.coverage.states += 1;
        self.points.insert(crash.point);
        if is_rejected {
            self.failure_losses += crash.lost.len();
            self.result.rejected += 1;
            self.result.failures.push((position, crash));
        } else if self.accepted_size + crash.lost.len() < MAX_ACCEPTED_SIZE {
            self.accepted_size += 1 + crash.lost.len();
            self.result.accepted.push(crash);
        }
    }

    /// Removes from `batch` the crashes at the kinds of point where a state has hung.
    fn skip_hung_points(&mut self, batch: &mut StateBatch) {
        if self.point_kinds.is_empty() {
            return;
        }
        let kind = |point: CrashPoint| self.point_kinds[point.index()];
        let hung: FxHashSet<SimilarityHash> = self.hung_points.iter().copied().map(kind).collect();
        let before = batch.states.len();
        let entries = take(&mut batch.crashes).into_iter().zip(take(&mut batch.states));
        (batch.crashes, batch.states) =
            entries.filter(|((_, crash), _)| !hung.contains(&kind(crash.point))).unzip();
        self.result.cut_short |= batch.states.len() < before;
    }

    fn finish(mut self, is_complete: bool) -> Exploration<O> {
        self.result.coverage.points_visited = self.points.len() as u64;
        self.result.cut_short |= !is_complete;
        self.result
    }
}
