//! Handles a breakdown, in which the filesystem hangs or stops working: finds the case that caused
//! it, and decides whether the run can continue.

use super::SuiteRunner;
use super::plan::PlannedCase;
use super::workers::CaseAttempt;
use crate::Error;
use crate::cases::CasePhase;
use crate::protocol::{KeepFiles, PosixRequest};
use crate::workspace::FsCondition;

/// The run stops when breakdowns have used up this budget. A breakdown costs 1, but a hang costs
/// more because it takes the whole timeout.
pub(super) const FAILURE_BUDGET: u32 = 24;
const HANG_COST: u32 = 8;

impl SuiteRunner<'_> {
    /// Gets the filesystem working again after the case `id` broke it. If that fails, stops the
    /// run.
    pub(super) fn recover(
        &mut self,
        id: &str,
        attempt: &mut CaseAttempt,
    ) -> Result<FsCondition, Error> {
        attempt.notes.push(("daemon said", self.fs.daemon_log()));
        let is_full =
            attempt.result.health_error.as_ref().is_some_and(|health_error| health_error.is_full);
        let condition = self.fs.recover()?;
        if condition == FsCondition::Remounted {
            self.workers.0.clear();
        }
        self.stop_reason = self.stop_reason.take().or((condition == FsCondition::Broken).then(
            || match (is_full, &self.fs.workspace.mount) {
                (true, _) => {
                    "the filesystem is full. Give it at least 100 MiB and 5,000 inodes".to_owned()
                }
                (false, Some(_)) => format!(
                    "the filesystem stopped working during {id}, and remounting it did not help. \
                Repair it, and skip that case with --exclude"
                ),
                (false, None) if self.volume.is_some() => format!(
                    "the filesystem stopped working during {id}. To run the other cases, skip \
                that case with --exclude"
                ),
                (false, None) => format!(
                    "the filesystem stopped working during {id}. Mount it again and skip that \
                case with --exclude, or let brownout remount it with --mount"
                ),
            },
        ));
        Ok(condition)
    }

    /// Reruns `entry` with no other case running, and recovers from any breakdown.
    pub(super) fn rerun_alone(&mut self, entry: &PlannedCase) -> Result<CaseAttempt, Error> {
        let request = PosixRequest::Run(
            &self.fs.env,
            entry.item.clone(),
            KeepFiles { failed: self.options.location.keep, passed: false },
        );
        let mut attempt = CaseAttempt::new(self.fs.workspace.main_worker.request(&request)?, 0);
        if attempt.breakdown_time().is_some() {
            self.recover(&entry.id, &mut attempt)?;
        }
        Ok(attempt)
    }

    /// One case's breakdown can disrupt every case that runs beside it. This reruns the affected
    /// cases alone, and blames only those that cause a breakdown again.
    pub(super) fn find_culprits(
        &mut self,
        done: &mut [(PlannedCase, CaseAttempt)],
    ) -> Result<(), Error> {
        let mut suspects: Vec<usize> =
            (0..done.len()).filter(|&index| done[index].1.breakdown_time().is_some()).collect();
        // A daemon handles calls in order, so the first unanswered call is the most likely cause.
        suspects.sort_by_key(|&index| done[index].1.breakdown_time());
        let Some((&first, others)) = suspects.split_first() else { return Ok(()) };
        let (entry, attempt) = &mut done[first];
        let (culprit, has_hung, is_probe) = (
            entry.id.clone(),
            attempt.worker_failure.is_some(),
            matches!(entry.phase, CasePhase::Probe(_)),
        );
        let was_transient = self.recover(&culprit, attempt)? == FsCondition::Healthy && !has_hung;
        let (needs_reruns, mut again) =
            (!others.is_empty() || (was_transient && attempt.ran_in_parallel), Vec::new());
        for &index in suspects.iter().filter(|_| needs_reruns) {
            if self.stop_reason.is_none() {
                again.push((index, self.rerun_alone(&done[index].0)?));
            }
        }
        let confirmed = again
            .iter()
            .find(|(_, attempt)| attempt.breakdown_time().is_some())
            .map(|(index, _)| done[*index].0.id.clone());
        others.iter().for_each(|&index| {
            done[index].1.disrupted_by = Some(confirmed.clone().unwrap_or(culprit.clone()))
        });
        if confirmed.is_none() {
            let names: Vec<&str> =
                others.iter().take(8).map(|&index| done[index].0.id.as_str()).collect();
            let advice = if again.is_empty() && !names.is_empty() {
                " (use --jobs 1 to find which case is the cause)"
            } else {
                ""
            };
            let note = names.join(", ") + advice;
            done[first].1.notes.push(("also running", note));
            done[first].1.is_intermittent = !again.is_empty();
        }
        for (index, attempt) in
            again.into_iter().filter(|(index, _)| confirmed.is_some() || *index != first)
        {
            done[index].1 = attempt;
        }
        // A probe costs nothing: its feature is now blocked, so the breakdown will not recur.
        self.failure_budget = self.failure_budget.saturating_sub(if is_probe {
            0
        } else if has_hung {
            HANG_COST
        } else {
            1
        });
        if self.failure_budget == 0 {
            self.stop_reason.get_or_insert(format!(
                "the filesystem keeps hanging or failing, most recently during {culprit}. \
                Skip such cases with --exclude, or declare their feature absent in \
                --capabilities"
            ));
        }
        Ok(())
    }
}
