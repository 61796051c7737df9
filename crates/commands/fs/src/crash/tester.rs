//! Tests the crash states of one workload, and of the recoveries from those crashes.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_base::Rng;
use brownout_block::{BlockCrash, BlockTrace};
use brownout_model::{FileContent, PersistenceModel};

use super::harness::{CrashHarness, WorkloadRecording, completed_ops, into_violation};
use super::summary::NOTHING_WRITTEN;
use super::verifier::{FsViolation, TreeVerifier};
use super::workload::{FsWorkload, WorkloadTrace};
use crate::Error;
use crate::engine::{heartbeat, is_stopping};

/// The number of crashes sampled from one recovery.
const RECOVERY_CRASHES: usize = 4;
/// The maximum number of lost writes that shrinking tries to restore, one at a time.
const MAX_RESTORED_WRITES: usize = 24;

/// A crash state that failed its tests, with the power cuts that led to it.
pub(super) struct FailedState {
    pub(super) violation: FsViolation,
    /// The block trace and the crash of the workload, then of each recovery. It is empty if the
    /// workload failed without a power cut.
    pub(super) crashes: Vec<(BlockTrace, BlockCrash)>,
    /// The number of operations that had completed.
    pub(super) completed: usize,
    /// For each operation, the number of log entries when it completed.
    pub(super) op_ends: Vec<usize>,
}

/// The number of states that may still be checked, shared by all workers.
pub(super) struct SharedBudget {
    remaining: AtomicU64,
    pub(super) spent: AtomicU64,
    pub(super) in_recovery: AtomicU64,
    /// Whether states taken from this budget advance the progress bar.
    shows_progress: bool,
    /// Whether the states of the coverage floor are checked even after the budget is spent.
    stretches: bool,
}

impl SharedBudget {
    /// The budget of the whole run. A default budget `stretches` to cover the whole coverage floor.
    pub(super) fn for_run(states: u64, stretches: bool) -> Self {
        Self { shows_progress: true, stretches, ..Self::for_shrinking(states) }
    }

    /// The budget of one attempt to shrink a failure.
    pub(super) fn for_shrinking(states: u64) -> Self {
        Self {
            remaining: states.into(),
            spent: 0.into(),
            in_recovery: 0.into(),
            shows_progress: false,
            stretches: false,
        }
    }

    /// Whether another state may be checked. `is_floor` marks a state of the coverage floor.
    pub(super) fn allows(&self, is_floor: bool) -> bool {
        !is_stopping()
            && (self.remaining.load(Ordering::Relaxed) > 0 || (is_floor && self.stretches))
    }

    /// Takes one state from the budget. Returns false if [`Self::allows`] would.
    pub(super) fn spend(&self, is_floor: bool) -> bool {
        if is_stopping() {
            return false;
        }
        let mut remaining = self.remaining.load(Ordering::Relaxed);
        while remaining > 0 {
            match self.remaining.compare_exchange(
                remaining,
                remaining - 1,
                Ordering::Relaxed,
                Ordering::Relaxed,
            ) {
                Ok(_) => break,
                Err(now) => remaining = now,
            }
        }
        let is_allowed = remaining > 0 || (is_floor && self.stretches);
        if is_allowed {
            self.spent.fetch_add(1, Ordering::Relaxed);
            heartbeat(self.shows_progress.into());
        }
        is_allowed
    }
}

/// How thoroughly to test the crash states of one workload.
#[derive(Clone, Copy)]
pub(super) struct CrashTestConfig<'a> {
    pub(super) model: PersistenceModel,
    /// Whether the workload belongs to the coverage floor, whose states are then tried first.
    pub(super) is_floor: bool,
    /// The number of random crashes to try after the coverage floor's.
    pub(super) crashes: usize,
    pub(super) depth: u32,
    /// The percentage of states whose recovery is crashed too.
    pub(super) recovery_percent: u64,
    /// The percentage of states in which every file is then deleted.
    pub(super) removal_percent: u64,
    pub(super) budget: &'a SharedBudget,
}

/// Tests the crash images of one recorded workload.
struct CrashImageTester<'a, 'b> {
    harness: &'a mut CrashHarness<'b>,
    verifier: TreeVerifier<'a>,
    config: CrashTestConfig<'a>,
    random: &'a mut Rng,
    /// The digest of each image that was tested, and its range of completed operations.
    seen: HashSet<(u128, RangeInclusive<usize>)>,
}

/// Records `workload`. The inner `Err` means that there are no crashes to test: it holds the
/// failure if the workload itself failed, or `None` if the run is stopping.
pub(super) fn record(
    harness: &mut CrashHarness<'_>,
    workload: &FsWorkload,
    op_trace: &WorkloadTrace,
    is_floor: bool,
) -> Result<Result<WorkloadRecording, Option<FailedState>>, Error> {
    let recorded = match harness.record(&workload.0, op_trace) {
        Ok(recording) => Ok(recording),
        Err(Error::Stopped) => return Ok(Err(None)),
        Err(error) => Err(Some(FailedState {
            violation: into_violation(error)?,
            crashes: Vec::new(),
            completed: workload.0.len(),
            op_ends: Vec::new(),
        })),
    };
    harness.counts.floor.recorded += u64::from(is_floor);
    Ok(recorded)
}

/// Returns the first crash state of `workload` that fails. An invalid workload has no failure.
pub(super) fn test_workload(
    harness: &mut CrashHarness<'_>,
    workload: &FsWorkload,
    config: CrashTestConfig<'_>,
    random: &mut Rng,
) -> Result<Option<FailedState>, Error> {
    let initial = harness.initial.clone();
    let Some(op_trace) = initial.trace(&workload.0, true) else { return Ok(None) };
    let recording = match record(harness, workload, &op_trace, config.is_floor)? {
        Ok(recording) => recording,
        Err(result) => return Ok(result),
    };
    let running =
        |crash: &BlockCrash| workload.0.get(recording.op_at(crash.end)).map(|op| op.kind.name());
    let floor = if config.is_floor {
        recording.trace.floor_crashes(recording.first_entry, running)
    } else {
        Vec::new()
    };
    let verifier = TreeVerifier::new(&initial, &workload.0, &op_trace, config.model);
    let mut tester = CrashImageTester { harness, verifier, config, random, seen: HashSet::new() };
    let found = match tester.test_floor(&recording, &floor)? {
        None => tester.test_sample(&recording, &floor)?,
        found => found,
    };
    let has_written = recording.trace.log.entries[recording.first_entry..]
        .iter()
        .any(|entry| entry.span().is_some());
    if config.is_floor && found.is_none() && !has_written {
        return Err(Error::NothingToTest(NOTHING_WRITTEN.to_owned()));
    }
    Ok(found.map(|(crash, (violation, mut crashes))| {
        let completed =
            violation.completed.unwrap_or(*completed_ops(&crash, &recording.op_ends).start());
        crashes.insert(0, (recording.trace, crash));
        FailedState { violation, crashes, completed, op_ends: recording.op_ends }
    }))
}

/// A violation, and the block trace and crash of each recovery that led to it.
type ViolationChain = (FsViolation, Vec<(BlockTrace, BlockCrash)>);

/// The result of testing one crash image.
enum CrashImageResult {
    /// The same image was already tested.
    Duplicate,
    /// The image was not tested, because the budget was spent or the run is stopping.
    OverBudget,
    Passed,
    Failed(FsViolation),
}

impl CrashImageTester<'_, '_> {
    /// Tests `image`, which is the result of `level` consecutive power cuts.
    fn test_image(
        &mut self,
        image: &FileContent,
        completed: &RangeInclusive<usize>,
        level: u32,
        is_floor: bool,
    ) -> Result<CrashImageResult, Error> {
        let CrashTestConfig { removal_percent, budget, .. } = self.config;
        // The coverage floor includes deleting every file, in its first state.
        let deletes_all = (is_floor && self.seen.is_empty()) || self.random.chance(removal_percent);
        if !self.seen.insert((image.digest(), completed.clone())) {
            return Ok(CrashImageResult::Duplicate);
        }
        if !budget.spend(is_floor) {
            return Ok(CrashImageResult::OverBudget);
        }
        budget.in_recovery.fetch_add((level > 1).into(), Ordering::Relaxed);
        self.harness.counts.states += 1;
        self.harness.counts.in_recovery += u64::from(level > 1);
        self.harness.counts.floor.tried += u64::from(is_floor);
        let violation =
            self.harness.test_image(image, &self.verifier, completed.clone(), deletes_all)?;
        Ok(violation.map_or(CrashImageResult::Passed, CrashImageResult::Failed))
    }

    /// Tests the coverage floor's `crashes`, then crashes the first one's recovery once per depth.
    fn test_floor(
        &mut self,
        recording: &WorkloadRecording,
        crashes: &[BlockCrash],
    ) -> Result<Option<(BlockCrash, ViolationChain)>, Error> {
        for (index, crash) in crashes.iter().enumerate() {
            match self.test_image(
                &recording.trace.image(crash),
                &completed_ops(crash, &recording.op_ends),
                1,
                true,
            )? {
                CrashImageResult::Failed(violation) => {
                    return Ok(Some((crash.clone(), (violation, Vec::new()))));
                }
                CrashImageResult::OverBudget => {
                    let recoveries = u64::from(self.config.depth.saturating_sub(1));
                    self.harness.counts.floor.missed += (crashes.len() - index) as u64 + recoveries;
                    return Ok(None);
                }
                CrashImageResult::Duplicate | CrashImageResult::Passed => {}
            }
        }
        let Some(crash) = crashes.first() else { return Ok(None) };
        let (image, completed) =
            (recording.trace.image(crash), completed_ops(crash, &recording.op_ends));
        let found = self.test_recovery(&image, &completed, recording.trace.may_reorder, 1, true)?;
        Ok(found.map(|chain| (crash.clone(), chain)))
    }

    /// Tests a random sample of the crashes of `recording`. The crashes in `floor` were already
    /// tested.
    fn test_sample(
        &mut self,
        recording: &WorkloadRecording,
        floor: &[BlockCrash],
    ) -> Result<Option<(BlockCrash, ViolationChain)>, Error> {
        let CrashTestConfig { crashes, budget, recovery_percent, .. } = self.config;
        if !budget.allows(false) {
            return Ok(None);
        }
        let mut crashes =
            recording.trace.sample_crashes(recording.first_entry, crashes, self.random);
        crashes.sort_by_key(|crash| (!crash.persisted.is_empty(), crash.end));
        for crash in crashes {
            let (image, completed) =
                (recording.trace.image(&crash), completed_ops(&crash, &recording.op_ends));
            match self.test_image(&image, &completed, 1, false)? {
                CrashImageResult::Failed(violation) => {
                    return Ok(Some((crash, (violation, Vec::new()))));
                }
                CrashImageResult::OverBudget => break,
                CrashImageResult::Duplicate if !floor.contains(&crash) => continue,
                CrashImageResult::Duplicate | CrashImageResult::Passed => {}
            }
            if self.random.chance(recovery_percent)
                && let Some(chain) =
                    self.test_recovery(&image, &completed, recording.trace.may_reorder, 1, false)?
            {
                return Ok(Some((crash, chain)));
            }
        }
        Ok(None)
    }

    /// Cuts the power during the recovery of `image`, which is the result of `level` power cuts.
    fn test_recovery(
        &mut self,
        image: &FileContent,
        completed: &RangeInclusive<usize>,
        reorders: bool,
        level: u32,
        is_floor: bool,
    ) -> Result<Option<ViolationChain>, Error> {
        let CrashTestConfig { depth, recovery_percent, budget, .. } = self.config;
        if level >= depth {
            return Ok(None);
        }
        let missed = if is_floor { u64::from(depth - level) } else { 0 };
        if !budget.allows(is_floor) {
            self.harness.counts.floor.missed += missed;
            return Ok(None);
        }
        let trace = match self.harness.record_recovery(image, reorders) {
            Ok(trace) => trace,
            Err(error) => return Ok(Some((into_violation(error)?, Vec::new()))),
        };
        let crashes = if is_floor {
            // Start from the end of the list, where only some of the recovery's writes reach the
            // disk.
            trace.floor_crashes(0, |_| ()).into_iter().rev().collect()
        } else {
            trace.sample_crashes(0, RECOVERY_CRASHES, self.random)
        };
        for crash in crashes {
            let image = trace.image(&crash);
            let found = match self.test_image(&image, completed, level + 1, is_floor)? {
                CrashImageResult::Duplicate => continue,
                CrashImageResult::OverBudget => {
                    self.harness.counts.floor.missed += missed;
                    break;
                }
                CrashImageResult::Failed(violation) => Some((violation, Vec::new())),
                CrashImageResult::Passed if is_floor || self.random.chance(recovery_percent) => {
                    self.test_recovery(&image, completed, reorders, level + 1, is_floor)?
                }
                CrashImageResult::Passed => None,
            };
            if let Some((violation, mut later)) = found {
                later.insert(0, (trace, crash));
                return Ok(Some((violation, later)));
            }
            if is_floor {
                break;
            }
        }
        Ok(None)
    }
}

/// Shrinks the lost writes of a failure that needs only one power cut. Other failures are returned
/// unchanged.
pub(super) fn with_fewest_losses(
    harness: &mut CrashHarness<'_>,
    workload: &FsWorkload,
    model: PersistenceModel,
    mut failure: FailedState,
) -> Result<FailedState, Error> {
    let initial = harness.initial.clone();
    let (Some(op_trace), [(trace, crash)]) =
        (initial.trace(&workload.0, true), &mut failure.crashes[..])
    else {
        return Ok(failure);
    };
    let (verifier, deletes_all) = (
        TreeVerifier::new(&initial, &workload.0, &op_trace, model),
        failure.violation.kind == "removal",
    );
    (failure.violation, *crash) =
        fewest_losses(trace, crash.clone(), failure.violation.clone(), |crash| {
            harness.test_image(
                &trace.image(crash),
                &verifier,
                completed_ops(crash, &failure.op_ends),
                deletes_all,
            )
        })?;
    failure.completed =
        failure.violation.completed.unwrap_or(*completed_ops(crash, &failure.op_ends).start());
    Ok(failure)
}

/// Restores each lost write of `crash` if `test` still finds the same kind of violation with it.
pub(super) fn fewest_losses(
    trace: &BlockTrace,
    mut crash: BlockCrash,
    mut violation: FsViolation,
    mut test: impl FnMut(&BlockCrash) -> Result<Option<FsViolation>, Error>,
) -> Result<(FsViolation, BlockCrash), Error> {
    let is_lost = |&(index, arrived): &(usize, u64)| {
        trace.log.entries[index].span().is_some_and(|span| arrived < span.len())
    };
    for (index, _) in trace
        .in_flight(&crash)
        .into_iter()
        .filter(is_lost)
        .take(MAX_RESTORED_WRITES)
        .take_while(|_| !is_stopping())
    {
        let Some(restored) = trace.with_write(&crash, index) else { continue };
        if let Some(still) = test(&restored)?.filter(|still| still.kind == violation.kind) {
            (violation, crash) = (still, restored);
        }
    }
    Ok((violation, crash))
}
