//! Crashes a run into which a fault was injected, and reports the failures that the fault caused.

use std::sync::Arc;

use brownout_base::printable;
use brownout_model::{
    Change, CoverageFloor, CrashScope, Durability, Finding, OpId, RootCause, Timeline,
};

use super::Explorer;
use super::fault_schedule::{FaultSchedule, ScheduledFault};
use crate::check_result::Rejection;
use crate::execution::{CheckInput, CrashState, Execution, Reproducer};
use crate::{CheckMode, Error, Remark, Status, abbreviated_list, findings};

/// How many crash states each run with a fault passes on to the recovery stages.
const FRONTIER_STATES_PER_RUN: usize = 3;

impl Explorer<'_> {
    /// Crashes `execution`, the run into which `attempt` was injected. If the coverage floor
    /// requires the fault, the floor's crashes come first. Up to `allowance` states are then spent
    /// on the end of the run, even if that is outside `scope`, and on the crash points after the
    /// fault. Returns whether the floor was covered.
    pub(super) fn crash_faulted_run(
        &mut self,
        execution: &Arc<Execution>,
        mut scope: CrashScope,
        allowance: u64,
        schedule: &mut FaultSchedule,
        attempt: &ScheduledFault,
    ) -> Result<bool, Error> {
        let (timeline, explored) = (&execution.timeline, self.checker.counts.explored);
        let mut is_covered = true;
        if attempt.is_required {
            let durability = Durability::new(timeline, self.checker.config.rules);
            let floor = CoverageFloor::after_fault(timeline, &scope);
            let states = floor.states(&durability, &scope, || false);
            let needed = states.keys.len() as u64 - self.count_checked(execution, &states);
            let plan = (&scope, &floor, needed.min(self.budget.limit()));
            self.explore_faulted_run(execution, plan, schedule, attempt)?;
            is_covered = self.count_checked(execution, &states) == states.keys.len() as u64
                || self.reported_ids.contains(&attempt.finding_id());
        }
        let at_end = scope.at_end(timeline);
        if let Some(fault) = timeline.first_fault() {
            scope.keep_from(fault.after());
        }
        for (scope, share) in [(at_end, allowance.div_ceil(3).max(2)), (scope, allowance)] {
            let left = allowance.saturating_sub(self.checker.counts.explored - explored);
            let states = share.min(left).min(self.budget.share());
            if states == 0 || self.reported_ids.contains(&attempt.finding_id()) {
                break;
            }
            self.explore_faulted_run(
                execution,
                (&scope, &CoverageFloor::default(), states),
                schedule,
                attempt,
            )?;
        }
        Ok(is_covered)
    }

    /// Checks up to `states` new crash states of `execution` within `scope`, starting with those of
    /// `floor`, and reports the first failure that the fault caused.
    fn explore_faulted_run(
        &mut self,
        execution: &Arc<Execution>,
        (scope, floor, states): (&CrashScope, &CoverageFloor, u64),
        schedule: &mut FaultSchedule,
        attempt: &ScheduledFault,
    ) -> Result<(), Error> {
        let checked = self.checker.counts.checked;
        let diagnosis = self.explore_crashes(execution, scope, floor, states, false);
        let is_new = |finding: &&Finding<Rejection>| {
            self.is_caused_by_fault(&execution.timeline, finding) && !self.may_be_duplicate(finding)
        };
        if let Some(finding) = diagnosis.findings.iter().find(is_new)
            && let Some(state) = self.confirm_finding(execution, finding, diagnosis.error.is_some())
        {
            let intact = findings::describe_last_intact(&mut self.checker, execution, &state.crash);
            let check = findings::fault_finding(
                attempt.finding_id(),
                &attempt.fault,
                &state,
                finding,
                &intact,
            );
            let check = self.downgrade_for_fault_only_lines(check, &state);
            let check = self.downgrade_if_maybe_expected(check, finding);
            self.report_fault_finding(schedule, check, &Reproducer::Crash(state));
        }
        self.budget.spend(self.checker.counts.checked - checked);
        self.add_to_frontier(execution, diagnosis.accepted, FRONTIER_STATES_PER_RUN);
        self.propagate_error(diagnosis.error)
    }

    /// Downgrades `check` to could-not-run if `state` passes once the lines that the workload
    /// prints only under a fault are removed. Such a line may be an error message rather than an
    /// acknowledgement.
    fn downgrade_for_fault_only_lines(&mut self, check: Remark, state: &CrashState) -> Remark {
        let Some(baseline) = self.baseline.clone() else { return check };
        let fault_only = baseline.lines.unusual(&state.input.acks);
        if fault_only.is_empty() {
            return check;
        }
        let lines =
            abbreviated_list(fault_only.iter().map(|line| format!("\"{}\"", printable(line))));
        let acks = baseline.lines.without_unusual(&state.input.acks);
        let without =
            self.checker.check_once(&CheckInput { acks, ..state.input.clone() }, CheckMode::Full);
        if !without.is_ok_and(|result| result.rejection.is_none()) {
            return check.note("stdout", format!("{lines} is printed only under a fault"));
        }
        let message = format!(
            "under a fault the workload prints {lines}, and the check fails only because it takes \
             that line for an acknowledgement. Print errors to stderr, or have the check count only \
             the lines that are acknowledgements"
        );
        let notes = check.notes.into_iter().filter(|(label, _)| label != "fix").collect();
        Remark { status: Status::CouldNotRun, message, notes, ..check }
    }

    /// Whether the injected fault caused `finding`. It did not if the same failure was already
    /// found with no fault. The exception is data that a failed sync dropped: excusing the earlier
    /// failure must not excuse that loss too.
    fn is_caused_by_fault(&self, timeline: &Timeline, finding: &Finding<Rejection>) -> bool {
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
            || (!self.reporter.0.has_failed()
                && matches!(finding.cause, RootCause::NotDurable { loss, .. } if was_dropped(loss.op)))
    }
}
