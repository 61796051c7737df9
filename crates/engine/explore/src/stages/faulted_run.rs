//! Crashes a run into which a fault was injected, and reports the failures that the fault caused.

use std::sync::Arc;

use brownout_base::{Check, Status, abbreviated_list};
use brownout_model::{Change, CoverageFloor, CrashScope, Finding, OpId, RootCause, Timeline};

use super::fault_plan::PlannedFault;
use super::{CrashPlan, Explorer};
use crate::{CheckInput, CrashState, RecordedExecution, Rejection, Result, findings};

/// How many crash states each run with a fault passes on to the recovery stages.
const FRONTIER_STATES_PER_RUN: usize = 3;

impl Explorer<'_> {
    /// Crashes `execution`, the run into which `attempt` was injected. If the coverage floor
    /// requires the fault, the floor's crashes come first. The fault's allowance of states is then
    /// spent on the end of the run, even if that is outside `scope`, and on the crash points after
    /// the fault. Returns whether the floor was covered.
    pub(super) fn crash_faulted_run(
        &mut self,
        execution: &Arc<RecordedExecution>,
        mut scope: CrashScope,
        attempt: &PlannedFault,
    ) -> Result<bool> {
        let (timeline, id) = (&execution.timeline, attempt.finding_id());
        let allowance = self.faults.schedule.state_allowance(attempt, self.budget.share());
        let last_state = self.checker.counts.explored + allowance;
        let mut is_covered = true;
        if attempt.is_required {
            let floor = CoverageFloor::after_fault(timeline, &scope);
            let states = floor.states(&self.durability(execution), &scope, || false);
            let plan = CrashPlan { scope: scope.clone(), floor };
            let required = states.keys.len() as u64;
            let needed =
                (required - self.count_checked(execution, &states)).min(self.budget.limit());
            self.explore_faulted_run(execution, &id, &plan, needed)?;
            is_covered = self.count_checked(execution, &states) == required
                || self.reported_ids.contains(&id);
        }
        let at_end = scope.at_end(timeline);
        if let Some(fault) = timeline.first_fault() {
            scope.keep_from(fault.after());
        }
        for (scope, share) in [(at_end, allowance.div_ceil(3).max(2)), (scope, allowance)] {
            let left = last_state.saturating_sub(self.checker.counts.explored);
            let states = share.min(left).min(self.budget.share());
            if states == 0 || self.reported_ids.contains(&id) {
                break;
            }
            let plan = CrashPlan { scope, floor: CoverageFloor::default() };
            self.explore_faulted_run(execution, &id, &plan, states)?;
        }
        Ok(is_covered)
    }

    /// Checks up to `states` new crash states of `execution`, following `plan`. Reports the first
    /// failure that the fault caused, under `id`.
    fn explore_faulted_run(
        &mut self,
        execution: &Arc<RecordedExecution>,
        id: &str,
        plan: &CrashPlan,
        states: u64,
    ) -> Result<()> {
        let checked = self.checker.counts.checked;
        let diagnosis = self.diagnose(execution, self.diagnose_options(plan, states));
        let is_new = |finding: &&Finding<Rejection>| {
            self.is_caused_by_fault(&execution.timeline, finding) && !self.may_be_duplicate(finding)
        };
        if let Some(finding) = diagnosis.findings.iter().find(is_new) {
            self.report_crash(execution, id.to_owned(), finding, &diagnosis, None);
        }
        self.budget.spend(self.checker.counts.checked - checked);
        self.add_to_frontier(execution, &diagnosis.accepted, FRONTIER_STATES_PER_RUN);
        self.propagate_error(diagnosis.error)
    }

    /// Downgrades `check` to could-not-run if `state` passes once the lines that the workload
    /// prints only under a fault are removed. Such a line may be an error message rather than an
    /// acknowledgement.
    pub(super) fn downgrade_for_fault_only_lines(
        &mut self,
        mut check: Check,
        state: &CrashState,
    ) -> Check {
        let Some(baseline) = &self.faults.baseline else { return check };
        // The read rule itself tells such lines from acknowledgements.
        if state.input.invariants.read.is_some() {
            return check;
        }
        let fault_only = baseline.lines.unusual(&state.input.acks);
        if fault_only.is_empty() {
            return check;
        }
        let lines = abbreviated_list(fault_only);
        let acks = baseline.lines.without_unusual(&state.input.acks);
        let without = self.checker.check_once(&CheckInput { acks, ..state.input.clone() });
        if !without.is_ok_and(|result| result.rejection.is_none()) {
            return check.note("stdout", format!("{lines} is printed only under a fault"));
        }
        let message = format!(
            "under a fault the workload prints {lines}, and the check fails only because it takes \
             that line for an acknowledgement. Print errors to stderr, or have the check count only \
             the lines that are acknowledgements"
        );
        check.detail.notes.retain(|(label, _)| label != "fix");
        Check { status: Status::CouldNotRun, message, ..check }
    }

    /// Whether the injected fault caused `finding`. It did not if the same failure was already
    /// found with no fault. The exception is data that a failed sync dropped: excusing the earlier
    /// failure must not excuse that loss too.
    pub(super) fn is_caused_by_fault(
        &self,
        timeline: &Timeline,
        finding: &Finding<Rejection>,
    ) -> bool {
        let is_known = self.reported_ids.contains(&finding.id)
            || self.reported_ids.contains(&findings::recovery_id(&finding.id, false));
        let was_dropped = |lost: OpId| {
            let mut later = (lost.0..finding.crash.point.0).map(OpId);
            later.any(|op| {
                matches!(timeline.change(op), Change::FailedSync { .. })
                    && timeline.path(op) == timeline.path(lost)
            })
        };
        !is_known
            || (!self.reporter.has_failed()
                && matches!(finding.cause, RootCause::NotDurable { loss, .. } if was_dropped(loss.op)))
    }
}
