//! Handles a breakdown, in which the filesystem hangs or stops working: finds the case that caused
//! it, and decides whether the run can continue.

use super::SuiteRunner;
use super::plan::PlannedCase;
use super::workers::CaseAttempt;
use crate::Error;
use crate::protocol::{FileRetentionPolicy, PosixRequest};
use crate::workspace::FsHealth;

/// The run stops when breakdowns have used up this budget. A breakdown costs 1, but a hang costs
/// more because it takes the whole timeout.
pub(super) const FAILURE_BUDGET: u32 = 24;
const HANG_COST: u32 = 8;

impl SuiteRunner<'_> {
    /// Gets the filesystem working again after `attempt` broke it. If that fails, stops the run.
    fn recover(&mut self, attempt: &mut CaseAttempt) -> Result<FsHealth, Error> {
        attempt.notes.push(("daemon said", self.fs.daemon_log()));
        let condition = self.fs.recover()?;
        if condition != FsHealth::Broken || self.stop_reason.is_some() {
            return Ok(condition);
        }
        let advice = if self.fs.workspace.mount.is_some() {
            ", and remounting it did not help. Repair it, and skip that case with --exclude"
        } else if self.volume.is_some() {
            ". To run the other cases, skip that case with --exclude"
        } else {
            ". Mount it again and skip that case with --exclude, or let brownout remount it with \
             --mount"
        };
        self.stop_reason = Some(if attempt.result.is_fs_full() {
            "the filesystem is full. Give it at least 100 MiB and 5,000 inodes".to_owned()
        } else {
            format!("the filesystem stopped working during {}{advice}", attempt.case.id)
        });
        Ok(condition)
    }

    /// Sends `request` for `case` while no other case runs, and recovers from any breakdown.
    pub(super) fn run_alone(
        &mut self,
        case: &PlannedCase,
        request: PosixRequest,
    ) -> Result<CaseAttempt, Error> {
        let mut attempt = CaseAttempt::new(case, self.fs.workspace.main_worker.run(request)?);
        if attempt.result.has_breakdown() {
            self.recover(&mut attempt)?;
        }
        Ok(attempt)
    }

    pub(super) fn rerun_alone(&mut self, case: &PlannedCase) -> Result<CaseAttempt, Error> {
        tracing::debug!(case = case.id, "rerunning a case alone");
        let keep = FileRetentionPolicy { failed: self.options.location.keep, passed: false };
        self.run_alone(case, PosixRequest::Run(self.fs.env.clone(), case.item.clone(), keep))
    }

    /// One case's breakdown can disrupt every case that runs beside it. This reruns the affected
    /// cases alone, and blames only those that cause a breakdown again.
    pub(super) fn find_culprits(&mut self, done: &mut [CaseAttempt]) -> Result<(), Error> {
        let mut suspects: Vec<&mut CaseAttempt> =
            done.iter_mut().filter(|attempt| attempt.result.has_breakdown()).collect();
        // A daemon handles calls in order, so the first unanswered call is the most likely cause.
        suspects.sort_by_key(|attempt| attempt.result.breakdown_time());
        let Some(first) = suspects.first_mut() else { return Ok(()) };
        let case = first.case.clone();
        let has_hung = first.result.worker_failure.is_some();
        let was_transient = self.recover(first)? == FsHealth::Healthy && !has_hung;
        let needs_reruns = (was_transient && first.ran_in_parallel) || suspects.len() > 1;
        let mut reruns = Vec::new();
        for suspect in &suspects {
            if needs_reruns && self.stop_reason.is_none() {
                reruns.push(self.rerun_alone(&suspect.case)?);
            }
        }
        let confirmed = reruns.iter().find(|rerun| rerun.result.has_breakdown());
        for other in &mut suspects[1..] {
            other.disrupted_by = Some(confirmed.map_or(&case, |rerun| &rerun.case).id.clone());
        }
        // With no confirmed culprit, the first suspect keeps its failure.
        let kept = usize::from(confirmed.is_none());
        if confirmed.is_none() {
            let others: Vec<&str> =
                suspects[1..].iter().take(8).map(|other| &*other.case.id).collect();
            let mut note = others.join(", ");
            if reruns.is_empty() && !note.is_empty() {
                note += " (use --jobs 1 to find which case is the cause)";
            }
            suspects[0].notes.push(("also running", note));
            suspects[0].is_intermittent = !reruns.is_empty();
        }
        for (suspect, rerun) in suspects.into_iter().zip(reruns).skip(kept) {
            *suspect = rerun;
        }
        // A probe costs nothing: its feature is now blocked, so the breakdown will not recur.
        if !case.is_probe() {
            let cost = if has_hung { HANG_COST } else { 1 };
            self.failure_budget = self.failure_budget.saturating_sub(cost);
        }
        if self.failure_budget == 0 {
            self.stop_reason.get_or_insert(format!(
                "the filesystem keeps hanging or failing, most recently during {}. Skip such cases \
                 with --exclude, or declare their feature absent in --capabilities",
                case.id
            ));
        }
        Ok(())
    }
}
