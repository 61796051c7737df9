//! The stage that reruns the workload with one injected fault at a time, and crashes each run.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::{Check, WarningKind, abbreviated_list};
use brownout_model::{Fault, FaultHit, FaultSite, FileTree, RecorderFaultMode, Timeline, TreePath};

use super::fault_plan::{PlannedFault, StablePaths, plan_faults};
use super::fault_schedule::{batch_size, limit_as_rejection};
use super::usual_lines::UsualLines;
use super::{Explorer, FloorUnit, SearchEffect};
use crate::checker::{hang_timeout, has_passed};
use crate::invariants::changed_shapes;
use crate::read::{VersionReader, Versions};
use crate::{
    CrashTestStep, DEFAULT_WORKLOAD_TIMEOUT, Error, FindingReport, RecordedExecution, Rejection,
    Reproducer, Result, RunVariation, Runner, RunnerSpecificMessage, WorkloadRun, fault_clause,
    file_digests, findings,
};

/// The maximum number of distinct lines kept for the note on output that appears only under a
/// fault.
const MAX_FAULT_ONLY_LINES: usize = 100;
/// With `--read`, the reruns start this long after the first run, so that a stored time differs.
const CLOCK_TICK: Duration = Duration::from_secs(1);

/// Runs the workload with `fault` injected. If it hangs, it is run again with twice the `timeout`,
/// unless `deadline` has passed. A run that exceeds the recorder's limits has no recording, and
/// gives only a rejection.
pub(crate) fn run_workload_with_fault(
    runner: &mut dyn Runner,
    start: &FileTree,
    fault: &Fault,
    timeout: Duration,
    deadline: Option<Instant>,
) -> Result<Result<WorkloadRun, Rejection>> {
    let mut once = |timeout: Duration| {
        let mode = RecorderFaultMode::Inject(fault.clone());
        limit_as_rejection(CrashTestStep::Workload, runner.rerun_workload(start, mode, timeout))
    };
    match once(timeout)? {
        Ok(WorkloadRun { failure: Some(failure), .. }) if failure.is_hang() => {
            if has_passed(deadline) {
                return Err(Error::OutOfTime);
            }
            once(timeout.saturating_mul(2))
        }
        run => Ok(run),
    }
}

/// How the workload behaves with no fault, as measured by running it twice more.
pub(super) struct WorkloadBaseline {
    /// The time after which a run of the workload counts as hung.
    timeout: Duration,
    /// The path shapes of the files that brownout verifies and whose contents differ between runs.
    varying_shapes: BTreeSet<String>,
    variation: RunVariation,
    /// Whether the workload leaves processes behind that have to be killed.
    leaves_processes: bool,
    pub(super) lines: UsualLines,
    /// The two runs, each with the calls at which a fault could be injected.
    runs: Vec<(Arc<Timeline>, Vec<FaultSite>)>,
}

impl Explorer<'_> {
    pub(super) fn run_workload_faults(&mut self) -> Result<()> {
        let is_first_pass = self.begin_fault_stage(0);
        self.checker.start_progress("injecting faults");
        if is_first_pass {
            self.faults.baseline = self.measure_baseline()?.map(Rc::new);
        }
        if let Some(baseline) = self.faults.baseline.clone() {
            self.plan_workload_faults(&baseline, is_first_pass);
            self.inject_into_workload(&baseline)?;
        } else {
            // Time ran out before the faults were planned. Require one, so the floor is not met.
            self.floor.part(FloorUnit::WorkloadFaults).required = 1;
        }
        self.end_fault_stage();
        let has_filter = self.checker.config.ack_filter.is_some();
        if !self.budget.is_floor_only && !self.faults.fault_only_lines.is_empty() && !has_filter {
            let effect = match self.base.invariants.read {
                Some(_) => "Such a line is not an acknowledgement, unless --ack matches it",
                None => {
                    "The check gets all of stdout as acknowledgements, so print errors to stderr"
                }
            };
            let text = format!(
                "under a fault the workload printed {}, which it never prints otherwise. {effect}",
                abbreviated_list(&self.faults.fault_only_lines)
            );
            self.reporter.note("stdout", text);
        }
        Ok(())
    }

    /// Runs the workload twice with no fault. Returns `None` if `--max-time` expires first.
    fn measure_baseline(&mut self) -> Result<Option<WorkloadBaseline>> {
        let RecordedExecution { timeline: first, invariants, .. } = &*self.base;
        let max_timeout = self.config.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_TIMEOUT);
        let start = &first.trace().start;
        if invariants.read.is_some() {
            std::thread::sleep(CLOCK_TICK.saturating_sub(self.config.started.elapsed()));
        }
        let reruns = self.checker.run_until(None, &[(); 2], |runner, ()| {
            runner.rerun_workload(start, RecorderFaultMode::ListFaultSites, max_timeout)
        })?;
        let leaves_processes = reruns.iter().any(|run| run.left_processes);
        let slowest = reruns.iter().map(|run| run.elapsed).max().unwrap_or_default();
        let mut runs = Vec::new();
        for WorkloadRun { recording, failure, .. } in reruns {
            if let Some(failure) = failure {
                let remedy = "This happened on a rerun from the same data, with no fault. Make it \
                              independent of anything that its first run changes or uses up.";
                return Err(failure.into_error(remedy));
            }
            runs.push((Arc::new(Timeline::new(recording.trace)?), recording.fault_sites));
        }
        let [(second, _), (third, _)] = &runs[..] else { return Ok(None) };
        if !second.has_changes() {
            let remedy = self.checker.advise(RunnerSpecificMessage::UnrepeatableWorkload);
            let cause = format!("the workload changed nothing when it was run again. {remedy}");
            return Err(Error::Unrepeatable(cause));
        }
        let uses_rule = invariants.rule.is_some();
        let is_verified = |path: &TreePath| match uses_rule {
            true => !invariants.roles.is_expendable(path),
            false => invariants.is_guarded(path),
        };
        let verified_files = |run: &Timeline| file_digests(&run.final_tree(), is_verified);
        let expected = verified_files(first);
        let mut varying_shapes = changed_shapes(&verified_files(second), &expected);
        varying_shapes.extend(changed_shapes(&verified_files(third), &expected));
        if uses_rule && !varying_shapes.is_empty() {
            let cause = "the workload writes different bytes on each run, so the built-in rule \
                         cannot recognise damage. Give a --check";
            return Err(Error::Unrepeatable(cause.to_owned()));
        }
        let timeout =
            self.config.workload_timeout.unwrap_or(hang_timeout(slowest).min(max_timeout));
        let lines = UsualLines::new([first, second, third].map(|run| &run.trace().acks));
        let data = match self.does_data_vary([second, third]) {
            Err(Error::OutOfTime) => return Ok(None),
            varies => varies?,
        };
        let variation = RunVariation { data, lines: lines.vary() };
        Ok(Some(WorkloadBaseline {
            timeout,
            varying_shapes,
            variation,
            leaves_processes,
            lines,
            runs,
        }))
    }

    /// Whether the read command prints other data after `reruns` than after the first run.
    fn does_data_vary(&mut self, reruns: [&Arc<Timeline>; 2]) -> Result<bool> {
        let (invariants, timeout) = (&self.base.invariants, self.checker.step_timeout);
        let Some(rule) = &invariants.read else { return Ok(false) };
        let mut reader = VersionReader::new(rule, self.checker.runner()?, invariants, timeout);
        let first = &rule.versions;
        for rerun in reruns {
            let again = Versions::new(rerun, rule.filter.as_ref());
            // The last commit may delete the data that varies.
            for (ours, theirs) in
                [(first.end(), again.end()), (1, 1), (first.end() / 2, again.end() / 2)]
            {
                let version = reader.version(first, ours)?;
                if !reader.is_version(&version, &again, theirs)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Schedules the faults for this pass. The second pass repeats the faults of the coverage
    /// floor, to crash their runs in more ways.
    fn plan_workload_faults(&mut self, baseline: &WorkloadBaseline, is_first_pass: bool) {
        let ((timeline, fault_sites), (_, again)) = (&baseline.runs[0], &baseline.runs[1]);
        let mut planned = plan_faults(
            fault_sites,
            &StablePaths::new(&self.base.timeline.trace().start, fault_sites, again),
            &self.config.options.inject,
            self.filter.fault_predicate(timeline, true),
            self.budget.surplus(),
        );
        for fault in &mut planned {
            fault.is_required &= is_first_pass;
            self.floor.part(FloorUnit::WorkloadFaults).required += u64::from(fault.is_required);
        }
        let sites = planned.iter().map(|planned| planned.site_id).collect();
        self.faults.schedule.refill(planned, sites);
    }

    fn inject_into_workload(&mut self, baseline: &WorkloadBaseline) -> Result<()> {
        let timeline = Arc::clone(&self.base.timeline);
        let (start, end) = (&timeline.trace().start, self.checker.run_deadline);
        while let Some(batch) = self.next_faults(batch_size(Some(timeline.end().index()))) {
            let deadline = self.checker.stage_deadline;
            let runs = self.checker.run_until(deadline, &batch, |runner, attempt| {
                run_workload_with_fault(runner, start, &attempt.fault, baseline.timeout, end)
            })?;
            for (attempt, run) in batch.iter().zip(runs) {
                if !self.has_budget_for(attempt) {
                    break;
                }
                let spent = self.budget.spent;
                if self.evaluate_workload_run(attempt, run, baseline)? {
                    self.mark_covered(attempt);
                }
                // Every run costs at least one state.
                self.budget.spend(u64::from(self.budget.spent == spent));
            }
        }
        Ok(())
    }

    /// Evaluates the `run` of the workload into which `attempt` was injected, and crashes it.
    /// Returns whether the coverage floor for that fault was covered.
    fn evaluate_workload_run(
        &mut self,
        attempt: &PlannedFault,
        run: Result<WorkloadRun, Rejection>,
        baseline: &WorkloadBaseline,
    ) -> Result<bool> {
        let WorkloadRun { recording, failure, left_processes, .. } = match run {
            Ok(WorkloadRun { recording, failure: Some(hang), .. }) if hang.is_hang() => {
                self.report_hang(attempt, recording.fault_hit, hang);
                return Ok(true);
            }
            Err(over_limit) => {
                self.report_hang(attempt, Some(FaultHit { recurs: false }), over_limit);
                return Ok(true);
            }
            Ok(run) => run,
        };
        if !self.record_fault_result(attempt, recording.fault_hit, failure.is_some()) {
            return Ok(true);
        }
        // A server may refuse to stop until its data is safe, so this is only a warning.
        let id = format!("{}/left-running", attempt.finding_id());
        if left_processes && !baseline.leaves_processes && self.reported_ids.insert(id.clone()) {
            let message = format!(
                "when {}, the workload's server or a background process does not stop",
                fault_clause(&attempt.fault, None)
            );
            self.reporter.check(Check::warning(id, WarningKind::AllowedBehaviour, message));
        }
        let timeline = Arc::new(Timeline::new(recording.trace)?);
        for line in baseline.lines.unusual(&timeline.trace().acks) {
            if self.faults.fault_only_lines.len() < MAX_FAULT_ONLY_LINES {
                self.faults.fault_only_lines.insert(line);
            }
        }
        let invariants =
            self.base.invariants.for_rerun(&timeline, &baseline.varying_shapes, baseline.variation);
        let scope = self.filter.workload_scope(&timeline);
        let execution =
            RecordedExecution::workload(timeline, Some(attempt.fault.clone()), invariants.into());
        let execution = Arc::new(execution);
        self.plan_kills_after_fault(&execution, &scope, attempt.is_required);
        self.crash_faulted_run(&execution, scope, attempt)
    }

    /// Reports that the workload hung, if the fault of `attempt` was `hit` before that.
    fn report_hang(&mut self, attempt: &PlannedFault, hit: Option<FaultHit>, hang: Rejection) {
        if self.record_fault_result(attempt, hit, false) {
            let setting = self.checker.setting_name("workload-timeout");
            let check = findings::hang_check(attempt.finding_id(), &attempt.fault, &hang, &setting);
            let reproducer = Reproducer::WorkloadHang(attempt.fault.clone());
            self.report_finding(FindingReport::new(check, hang, reproducer), SearchEffect::Ends);
        }
    }
}
