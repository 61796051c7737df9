//! Tests the crash states of one workload, and of the recoveries from those crashes.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use brownout_base::{RemovalOrder, RetestResult, Rng, ddmin};
use brownout_block::{BlockCrash, BlockTrace};
use brownout_model::FileContent;

use super::budget::SharedStateBudget;
use super::finding::FailedState;
use super::harness::{
    CrashHarness, REMOVAL_FAILED, RecordResult, WorkloadRecording, completed_ops,
};
use super::summary::NOTHING_WRITTEN;
use super::verifier::{FsViolation, TreeVerifier};
use super::workload::FsWorkload;
use crate::engine::FsEngine;
use crate::{Error, Result};

/// The number of crashes sampled from one recovery.
const RECOVERY_CRASHES: usize = 4;
/// The maximum number of lost writes that shrinking tries to restore.
const MAX_RESTORED_WRITES: usize = 24;

/// How thoroughly to test the crash states of one workload.
#[derive(Clone, Copy)]
pub(super) struct CrashTestConfig<'a> {
    /// Whether the workload belongs to the coverage floor, whose states are then tried first.
    pub(super) is_floor: bool,
    /// The number of random crashes to try after the coverage floor's.
    pub(super) crashes: usize,
    pub(super) depth: u32,
    /// The percentage of states whose recovery is crashed too.
    pub(super) recovery_percent: u64,
    /// The percentage of states in which every file is then deleted.
    pub(super) removal_percent: u64,
    pub(super) budget: &'a SharedStateBudget<'a>,
}

/// Tests the crash images of one recorded workload.
struct CrashImageTester<'a, 'b> {
    harness: &'a mut CrashHarness<'b>,
    recording: &'a WorkloadRecording,
    verifier: TreeVerifier<'a>,
    /// `is_floor` is cleared once the floor's states are done.
    config: CrashTestConfig<'a>,
    random: &'a mut Rng,
    /// The digest of each image that was tested, and its range of completed operations.
    seen: HashSet<(u128, RangeInclusive<usize>)>,
    /// After a violation: the block trace and the crash of each recovery that led to it.
    recoveries: Vec<(BlockTrace, BlockCrash)>,
}

/// A crash image to test.
struct CrashImage {
    content: FileContent,
    /// How many of the workload's operations may have completed at the first power cut.
    completed: RangeInclusive<usize>,
    /// The number of consecutive power cuts that left this image.
    level: u32,
}

/// A crash of the workload, and the violation in its image or in a recovery from that image.
type FailedCrash = (BlockCrash, FsViolation);

/// The result of testing one crash image.
enum CrashImageResult {
    /// The same image was already tested.
    Duplicate,
    /// The image was not tested, because the budget was spent or the run is stopping.
    OverBudget,
    Passed,
    Failed(FsViolation),
}

/// Returns the first crash state of `workload` that fails. An invalid workload has no failure.
pub(super) fn test_workload(
    harness: &mut CrashHarness<'_>,
    workload: &FsWorkload,
    config: CrashTestConfig<'_>,
    random: &mut Rng,
) -> Result<Option<FailedState>> {
    let (op_trace, recording) = match harness.record_workload(workload, config.is_floor)? {
        RecordResult::Recorded(op_trace, recording) => (op_trace, recording),
        RecordResult::NoCrashes(failure) => return Ok(failure),
    };
    let WorkloadRecording { trace, first_entry, .. } = &recording;
    let running = |crash: &BlockCrash| workload.0.get(recording.op_at(crash.end)).map(|op| op.kind);
    let floor =
        if config.is_floor { trace.floor_crashes(*first_entry, running) } else { Vec::new() };
    let mut tester = CrashImageTester {
        verifier: TreeVerifier::new(&op_trace, harness.model),
        harness,
        recording: &recording,
        config,
        random,
        seen: HashSet::new(),
        recoveries: Vec::new(),
    };
    let found = match tester.test_floor(&floor)? {
        None => tester.test_sample(&floor)?,
        found => found,
    };
    let Some((crash, violation)) = found else {
        let has_written =
            trace.log.entries[*first_entry..].iter().any(|entry| entry.span().is_some());
        if config.is_floor && !has_written {
            return Err(Error::nothing_to_test(NOTHING_WRITTEN));
        }
        return Ok(None);
    };
    let mut crashes = tester.recoveries;
    let WorkloadRecording { trace, op_ends, .. } = recording;
    let completed = violation.completed.unwrap_or(*completed_ops(&crash, &op_ends).start());
    crashes.insert(0, (trace, crash));
    let (workload, changed_blocks) = (workload.clone(), String::new());
    Ok(Some(FailedState { workload, violation, crashes, completed, op_ends, changed_blocks }))
}

impl CrashImageTester<'_, '_> {
    /// The image that `crash` of the workload leaves.
    fn image_of(&self, crash: &BlockCrash) -> CrashImage {
        let completed = completed_ops(crash, &self.recording.op_ends);
        CrashImage { content: self.recording.trace.image(crash), completed, level: 1 }
    }

    fn test_image(&mut self, image: &CrashImage) -> Result<CrashImageResult> {
        let CrashTestConfig { is_floor, removal_percent, budget, .. } = self.config;
        let CrashImage { content, completed, level } = image;
        // The coverage floor includes deleting every file, in its first state.
        let deletes_all = (is_floor && self.seen.is_empty()) || self.random.chance(removal_percent);
        if !self.seen.insert((content.digest(), completed.clone())) {
            return Ok(CrashImageResult::Duplicate);
        }
        if !budget.spend(is_floor, *level > 1) {
            return Ok(CrashImageResult::OverBudget);
        }
        self.harness.counts.states += 1;
        self.harness.counts.in_recovery += u64::from(*level > 1);
        self.harness.counts.floor.tried += u64::from(is_floor);
        let violation =
            self.harness.test_image(content, &self.verifier, completed.clone(), deletes_all)?;
        Ok(violation.map_or(CrashImageResult::Passed, CrashImageResult::Failed))
    }

    /// Tests the coverage floor's `crashes`, then crashes the first one's recovery once per depth.
    fn test_floor(&mut self, crashes: &[BlockCrash]) -> Result<Option<FailedCrash>> {
        for (index, crash) in crashes.iter().enumerate() {
            match self.test_image(&self.image_of(crash))? {
                CrashImageResult::Failed(violation) => return Ok(Some((crash.clone(), violation))),
                CrashImageResult::OverBudget => {
                    let recoveries = u64::from(self.config.depth.saturating_sub(1));
                    self.harness.counts.floor.missed += (crashes.len() - index) as u64 + recoveries;
                    return Ok(None);
                }
                CrashImageResult::Duplicate | CrashImageResult::Passed => {}
            }
        }
        let Some(crash) = crashes.first() else { return Ok(None) };
        Ok(self.test_recovery(&self.image_of(crash))?.map(|violation| (crash.clone(), violation)))
    }

    /// Tests a random sample of the workload's crashes. The crashes in `floor` were already tested.
    fn test_sample(&mut self, floor: &[BlockCrash]) -> Result<Option<FailedCrash>> {
        self.config.is_floor = false;
        if !self.config.budget.allows(false) {
            return Ok(None);
        }
        let WorkloadRecording { trace, first_entry, .. } = self.recording;
        let mut crashes = trace.sample_crashes(*first_entry, self.config.crashes, self.random);
        crashes.sort_by_key(|crash| (!crash.persisted.is_empty(), crash.end));
        for crash in crashes {
            let image = self.image_of(&crash);
            match self.test_image(&image)? {
                CrashImageResult::Failed(violation) => return Ok(Some((crash, violation))),
                CrashImageResult::OverBudget => break,
                CrashImageResult::Duplicate if !floor.contains(&crash) => continue,
                CrashImageResult::Duplicate | CrashImageResult::Passed => {}
            }
            if self.random.chance(self.config.recovery_percent)
                && let Some(violation) = self.test_recovery(&image)?
            {
                return Ok(Some((crash, violation)));
            }
        }
        Ok(None)
    }

    /// Cuts the power during the recovery of `image`.
    fn test_recovery(&mut self, image: &CrashImage) -> Result<Option<FsViolation>> {
        let CrashTestConfig { is_floor, depth, recovery_percent, budget, .. } = self.config;
        if image.level >= depth {
            return Ok(None);
        }
        let missed = if is_floor { u64::from(depth - image.level) } else { 0 };
        if !budget.allows(is_floor) {
            self.harness.counts.floor.missed += missed;
            return Ok(None);
        }
        let mut trace = match self.harness.record_recovery(&image.content) {
            Ok(trace) => trace,
            Err(error) => return FsViolation::from_error(error).map(Some),
        };
        trace.may_reorder &= self.recording.trace.may_reorder;
        let crashes = if is_floor {
            // In the last crashes of the list, only some of the recovery's writes reach the disk.
            trace.floor_crashes(0, |_| ()).into_iter().rev().collect()
        } else {
            trace.sample_crashes(0, RECOVERY_CRASHES, self.random)
        };
        for crash in crashes {
            let completed = image.completed.clone();
            let next =
                CrashImage { content: trace.image(&crash), completed, level: image.level + 1 };
            let violation = match self.test_image(&next)? {
                CrashImageResult::Duplicate => continue,
                CrashImageResult::OverBudget => {
                    self.harness.counts.floor.missed += missed;
                    break;
                }
                CrashImageResult::Failed(violation) => Some(violation),
                CrashImageResult::Passed if is_floor || self.random.chance(recovery_percent) => {
                    self.test_recovery(&next)?
                }
                CrashImageResult::Passed => None,
            };
            if violation.is_some() {
                self.recoveries.insert(0, (trace, crash));
                return Ok(violation);
            }
            if is_floor {
                break;
            }
        }
        Ok(None)
    }
}

/// Shrinks the lost writes of `failure`, if it needs only one power cut.
pub(super) fn shrink_lost_writes(
    harness: &mut CrashHarness<'_>,
    failure: &mut FailedState,
) -> Result<()> {
    let FailedState { workload, violation, crashes, completed, op_ends, .. } = failure;
    let op_trace = harness.initial.trace(&workload.0, true);
    let (Some(op_trace), [(trace, crash)]) = (op_trace, &mut crashes[..]) else { return Ok(()) };
    let verifier = TreeVerifier::new(&op_trace, harness.model);
    let deletes_all = violation.kind == REMOVAL_FAILED;
    restore_writes(harness.engine, trace, crash, violation, |crash| {
        let completed = completed_ops(crash, op_ends);
        harness.test_image(&trace.image(crash), &verifier, completed, deletes_all)
    })?;
    *completed = violation.completed.unwrap_or(*completed_ops(crash, op_ends).start());
    Ok(())
}

/// Restores lost writes to `crash`, as long as `retest` finds the same kind of `violation`.
pub(super) fn restore_writes(
    engine: &FsEngine,
    trace: &BlockTrace,
    crash: &mut BlockCrash,
    violation: &mut FsViolation,
    mut retest: impl FnMut(&BlockCrash) -> Result<Option<FsViolation>>,
) -> Result<()> {
    let original = crash.clone();
    let is_lost = |&(index, arrived): &(usize, u64)| {
        trace.log.entries[index].span().is_some_and(|span| arrived < span.len())
    };
    let lost = trace.in_flight(crash).into_iter().filter(is_lost).take(MAX_RESTORED_WRITES);
    let lost: Vec<usize> = lost.map(|(index, _)| index).collect();
    ddmin(lost.clone(), RemovalOrder::FirstToLast, |still_lost| -> Result<_> {
        if engine.is_stopping() {
            return Ok(RetestResult::Stop);
        }
        let mut restored = lost.iter().filter(|index| !still_lost.contains(index));
        let candidate =
            restored.try_fold(original.clone(), |crash, &index| trace.with_write(&crash, index));
        let Some(candidate) = candidate else { return Ok(RetestResult::NotReproduced) };
        match retest(&candidate)? {
            Some(again) if again.kind == violation.kind => {
                (*crash, *violation) = (candidate, again)
            }
            _ => return Ok(RetestResult::NotReproduced),
        }
        Ok(RetestResult::StillFails(still_lost))
    })?;
    Ok(())
}
