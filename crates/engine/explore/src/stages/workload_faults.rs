//! The stage that reruns the workload with one injected fault at a time, and crashes each run.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::printable;
use brownout_model::{Fault, FaultHit, FaultSite, FileTree, RecordMode, Timeline};

use super::Explorer;
use super::fault_plan::{StablePaths, plan_faults};
use super::fault_schedule::{FaultSchedule, ScheduledFault, batch_size, limit_as_rejection};
use super::usual_lines::UsualLines;
use crate::check_result::Rejection;
use crate::checker::{hang_timeout, has_passed};
use crate::config::DEFAULT_WORKLOAD_TIMEOUT;
use crate::execution::{Execution, Reproducer};
use crate::invariants::{changed_shapes, file_digests};
use crate::runner::{Runner, WorkloadRun};
use crate::{Error, Remark, abbreviated_list, findings};

/// The maximum number of distinct lines kept for the note on output that appears only under a
/// fault.
const MAX_FAULT_ONLY_LINES: usize = 100;
/// The name of this stage's part of the coverage floor.
const UNIT: &str = "faults in the workload";
/// The most states that one required fault costs: three losses at each of two crash points.
pub(super) const MAX_STATES_PER_FAULT: u64 = 6;

/// Runs the workload with `fault` injected. If it hangs, it is run again with twice the `timeout`,
/// unless `deadline` has passed. A run that exceeds the recorder's limits has no recording, and
/// gives only a rejection.
pub fn run_workload_with_fault(
    runner: &mut dyn Runner,
    start: &FileTree,
    fault: &Fault,
    timeout: Duration,
    deadline: Option<Instant>,
) -> Result<Result<WorkloadRun, Rejection>, Error> {
    let mut once = |timeout: Duration| {
        limit_as_rejection(
            "workload",
            runner.rerun_workload(start, RecordMode::Inject(fault.clone()), timeout),
        )
    };
    match once(timeout)? {
        Ok(done) if done.failure.as_ref().is_some_and(Rejection::is_hang) => {
            if has_passed(deadline) {
                Err(Error::OutOfTime)
            } else {
                once(timeout.saturating_mul(2))
            }
        }
        done => Ok(done),
    }
}

/// How the workload behaves with no fault, as measured by running it twice more.
pub(super) struct WorkloadBaseline {
    /// The time after which a run of the workload counts as hung.
    timeout: Duration,
    /// The path shapes of the files that brownout verifies and whose contents differ between runs.
    varying_shapes: BTreeSet<String>,
    /// Whether the workload leaves processes behind that have to be killed.
    leaves_processes: bool,
    pub(super) lines: UsualLines,
    /// The two runs, each with the calls at which a fault could be injected.
    runs: Vec<(Timeline, Vec<FaultSite>)>,
}

impl Explorer<'_> {
    pub(super) fn run_workload_faults(&mut self, base: &Arc<Execution>) -> Result<(), Error> {
        const ID: &str = "inject/workload";
        self.begin_stage();
        self.checker.start_progress("injecting faults");
        let known = self.fault_schedules.remove(ID);
        let is_first_pass = known.is_none();
        let mut schedule = known.unwrap_or_else(|| FaultSchedule::new(UNIT.to_owned()));
        if is_first_pass {
            self.baseline = self.measure_baseline(base)?.map(Rc::new);
        }
        let required = match self.baseline.clone() {
            Some(baseline) => {
                self.plan_workload_faults(base, &baseline, &mut schedule, is_first_pass)
            }
            // Time ran out before the faults were planned. Require one, so that the floor is not
            // met.
            None => u64::from(is_first_pass),
        };
        self.floor.part(UNIT, Some(MAX_STATES_PER_FAULT)).required += required;
        if let Some(baseline) = self.baseline.clone() {
            let (start, deadline) = (&base.timeline.trace().start, self.checker.run_deadline);
            let size = batch_size(Some(base.timeline.end().index()));
            self.run_schedule(
                &mut schedule,
                |_| size,
                |this, schedule, batch| {
                    let timeout = baseline.timeout;
                    let runs = this.checker.run_until_deadline(batch, |runner, attempt| {
                        run_workload_with_fault(runner, start, &attempt.fault, timeout, deadline)
                    })?;
                    for (attempt, run) in batch.iter().zip(runs) {
                        if !this.has_budget_for(attempt) {
                            break;
                        }
                        let spent = this.budget.spent;
                        let is_tried =
                            this.evaluate_workload_run(base, schedule, attempt, run, &baseline)?;
                        this.budget.spend(u64::from(this.budget.spent == spent));
                        if is_tried {
                            schedule.mark_covered(attempt);
                        }
                    }
                    Ok(())
                },
            )?;
        }
        if !self.budget.is_floor_only {
            self.report_schedule(&schedule, ID, "the workload");
            self.report_fault_only_lines();
        }
        self.fault_schedules.insert(ID.to_owned(), schedule);
        Ok(())
    }

    /// Fills `schedule` with the faults for this pass, and returns how many the coverage floor
    /// requires. The second pass repeats the floor's faults, to crash their runs in more ways.
    fn plan_workload_faults(
        &self,
        base: &Execution,
        baseline: &WorkloadBaseline,
        schedule: &mut FaultSchedule,
        is_first_pass: bool,
    ) -> u64 {
        let ((timeline, fault_sites), (_, again)) = (&baseline.runs[0], &baseline.runs[1]);
        let planned = plan_faults(
            fault_sites,
            &StablePaths::new(&base.timeline.trace().start, fault_sites, again),
            &self.config.options.inject,
            self.filter.fault_predicate(timeline, true),
            self.budget.surplus(),
        );
        let sites: Vec<u64> = planned.iter().map(|planned| planned.site_id).collect();
        let attempts: Vec<ScheduledFault> = (planned.into_iter())
            .map(|planned| ScheduledFault {
                fault: planned.fault,
                site_id: planned.site_id,
                is_first_at_site: planned.rank == 0,
                is_required: planned.is_required && is_first_pass,
                crash_state: None,
            })
            .collect();
        let required = attempts.iter().filter(|attempt| attempt.is_required).count();
        schedule.refill(attempts, sites);
        required as u64
    }

    fn report_fault_only_lines(&self) {
        if !self.fault_only_lines.is_empty() {
            let text = format!(
                "under a fault the workload printed {}, which it never prints otherwise. The check \
                 gets all of stdout as acknowledgements, so print errors to stderr",
                abbreviated_list(&self.fault_only_lines)
            );
            self.reporter.note("stdout", text);
        }
    }

    /// Runs the workload twice with no fault. Returns `None` if `--max-time` expires first.
    fn measure_baseline(&mut self, base: &Execution) -> Result<Option<WorkloadBaseline>, Error> {
        let (start, max_timeout) = (
            &base.timeline.trace().start,
            self.config.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_TIMEOUT),
        );
        let (mut runs, mut leaves_processes) = (Vec::new(), false);
        let mut slowest = Duration::ZERO;
        let reruns = self.checker.run_parallel(
            &[(); 2],
            || false,
            |runner, ()| runner.rerun_workload(start, RecordMode::ListFaultSites, max_timeout),
        );
        for WorkloadRun { recording, failure, elapsed, left_processes } in reruns.into_prefix()? {
            if let Some(failure) = failure {
                let remedy = "This happened on a rerun from the same data, with no fault. Make it \
                              independent of anything that its first run changes or uses up.";
                return Err(failure.into_error(remedy));
            }
            leaves_processes |= left_processes;
            slowest = slowest.max(elapsed);
            runs.push((Timeline::new(recording.trace)?, recording.fault_sites));
        }
        let [(timeline, _), _] = &runs[..] else { return Ok(None) };
        if !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Err(Error::Unrepeatable(format!(
                "the workload changed nothing when it was run again. {}",
                self.checker.config.advice.unrepeatable_workload()
            )));
        }
        let invariants = &base.invariants;
        let result = |timeline: &Timeline| {
            file_digests(&timeline.tree_at(timeline.end()), |path| {
                (invariants.rule.is_some() || invariants.is_guarded(path))
                    && !invariants.roles.is_expendable(path)
            })
        };
        let compared = runs.iter().filter(|_| invariants.has_roles() || invariants.rule.is_some());
        let varying_shapes: BTreeSet<String> = compared
            .flat_map(|(timeline, ..)| changed_shapes(&result(timeline), &result(&base.timeline)))
            .collect();
        if !varying_shapes.is_empty() && !self.checker.config.has_check {
            let cause = "the workload writes different bytes on each run, so the built-in rule \
                         cannot recognise damage. Give a --check";
            return Err(Error::Unrepeatable(cause.to_owned()));
        }
        let timeout =
            self.config.workload_timeout.unwrap_or(hang_timeout(slowest).min(max_timeout));
        let timelines = runs.iter().map(|(timeline, _)| timeline).chain([&*base.timeline]);
        let lines = UsualLines::new(timelines.map(|timeline| &timeline.trace().acks));
        Ok(Some(WorkloadBaseline { timeout, varying_shapes, leaves_processes, lines, runs }))
    }

    /// Evaluates the `run` of the workload into which `attempt` was injected, and crashes it.
    /// Returns whether the coverage floor for that fault was covered.
    fn evaluate_workload_run(
        &mut self,
        base: &Execution,
        schedule: &mut FaultSchedule,
        attempt: &ScheduledFault,
        run: Result<WorkloadRun, Rejection>,
        baseline: &WorkloadBaseline,
    ) -> Result<bool, Error> {
        let fault = &attempt.fault;
        let (hit, failure) = match &run {
            Ok(done) => (done.recording.fault_hit, done.failure.clone()),
            Err(rejection) => (Some(FaultHit { recurs: false }), Some(rejection.clone())),
        };
        let hang = failure.clone().filter(|failure| run.is_err() || failure.is_hang());
        if !self.record_fault_result(schedule, attempt, hit, failure.is_some() && hang.is_none()) {
            return Ok(true);
        }
        let (Ok(WorkloadRun { recording, left_processes, .. }), None) = (run, &hang) else {
            hang.inspect(|hang| {
                self.report_fault_finding(
                    schedule,
                    findings::hang_finding(
                        attempt.finding_id(),
                        fault,
                        hang,
                        &self.setting_name("workload-timeout"),
                    ),
                    &Reproducer::WorkloadHang(fault.clone()),
                )
            });
            return Ok(true);
        };
        // A server may refuse to stop until its data is safe, so this is only a warning.
        let id = format!("{}/left-running", attempt.finding_id());
        if left_processes && !baseline.leaves_processes && self.reported_ids.insert(id.clone()) {
            self.checker.suspend_progress(|| {
                self.reporter.check(findings::leftover_process_warning(id, fault))
            });
        }
        let timeline = Arc::new(Timeline::new(recording.trace)?);
        for line in baseline.lines.unusual(&timeline.trace().acks) {
            if self.fault_only_lines.len() < MAX_FAULT_ONLY_LINES {
                self.fault_only_lines.insert(format!("\"{}\"", printable(line)));
            }
        }
        let invariants = Arc::new(base.invariants.for_rerun(&timeline, &baseline.varying_shapes));
        let (scope, allowance) = (
            self.filter.workload_scope(&timeline),
            schedule.state_allowance(attempt, self.budget.share()),
        );
        self.crash_faulted_run(
            &Arc::new(Execution::workload(timeline, Some(fault.clone()), invariants)),
            scope,
            allowance,
            schedule,
            attempt,
        )
    }

    /// Records whether the fault of `attempt` fired, in `schedule` and for its kind. Returns
    /// whether it fired.
    pub(super) fn record_fault_result(
        &mut self,
        schedule: &mut FaultSchedule,
        attempt: &ScheduledFault,
        hit: Option<FaultHit>,
        reported: bool,
    ) -> bool {
        if hit.is_some() { &mut self.fired_kinds } else { &mut self.unfired_kinds }
            .insert(attempt.fault.kind);
        schedule.record_result(attempt, hit, reported)
    }

    /// Reports the finding `check`, unless a finding with the same id has been reported.
    pub(super) fn report_fault_finding(
        &mut self,
        schedule: &mut FaultSchedule,
        check: Remark,
        reproducer: &Reproducer,
    ) {
        if !self.reported_ids.contains(&check.id) {
            schedule.count_finding();
            self.report_finding(check, reproducer);
        }
    }
}
