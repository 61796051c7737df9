//! The stage that injects faults into the recovery from crash states, one fault for each run.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_model::{Crash, Fault, FaultHit, FaultKind, RecordMode, Timeline};
use xxhash_rust::xxh3::xxh3_64;

use super::Explorer;
use super::fault_plan::{PlannedFault, StablePaths, plan_faults};
use super::fault_schedule::{FaultSchedule, ScheduledFault, batch_size, limit_as_rejection};
use super::filter::CrashFilter;
use crate::check_result::{CheckResult, Rejection};
use crate::checker::has_passed;
use crate::execution::{CrashState, Execution, Reproducer};
use crate::runner::{FaultedRecovery, Runner};
use crate::{Error, findings};

/// The names of this stage's two parts of the coverage floor.
const FAULTS_UNIT: &str = "faults in recovery";
const SCANS_UNIT: &str = "recoveries searched for faults";
/// Recoveries are scanned for fault sites in batches of this size.
const SCAN_BATCH_SIZE: usize = 32;
/// Scanning for fault sites uses at most one part in this many of the stage's states and time.
const SCAN_DIVISOR: u32 = 4;
const MAX_SCHEDULED_FAULTS: u64 = 100_000;
/// How many times a recovery is rerun to reproduce a failure under a fault. In a threaded program,
/// the fault lands a little differently each time.
pub const MAX_FAULT_RETRIES: u32 = 3;

/// Recovers from `state` with `fault` injected. A run that exceeds the recorder's limits has no
/// recording, and gives only a rejection.
pub fn run_recovery_with_fault(
    runner: &mut dyn Runner,
    state: &CrashState,
    fault: &Fault,
    timeout: Duration,
) -> Result<Result<FaultedRecovery, Rejection>, Error> {
    limit_as_rejection("recovery", runner.recover_with_fault(&state.input, fault, timeout))
}

/// Records the recovery from `state` to find its fault sites. Returns the faults to inject, and a
/// hash of the code path that the recovery takes.
fn scan_recovery(
    runner: &mut dyn Runner,
    state: &CrashState,
    kinds: &[FaultKind],
    filter: &CrashFilter,
    timeout: Duration,
) -> Result<(Vec<PlannedFault>, u64), Error> {
    let (tree, first) = (
        &state.input.tree,
        runner.record_recovery(&state.input, RecordMode::ListFaultSites, timeout)?,
    );
    let all_known = first
        .fault_sites
        .iter()
        .filter_map(|site| site.path.as_ref())
        .all(|(path, _)| tree.lookup(path.as_bytes()).is_some());
    let second = (!all_known)
        .then(|| runner.record_recovery(&state.input, RecordMode::ListFaultSites, timeout))
        .transpose()?;
    let stable = StablePaths::new(
        tree,
        &first.fault_sites,
        second.as_ref().map_or(&first.fault_sites, |second| &second.fault_sites),
    );
    let timeline = Timeline::new(first.trace)?;
    let planned = plan_faults(
        &first.fault_sites,
        &stable,
        kinds,
        filter.fault_predicate(&timeline, false),
        0,
    );
    let sites: BTreeSet<u64> =
        planned.iter().map(|planned| planned.site_id).chain([timeline.call_sites_hash()]).collect();
    Ok((planned, xxh3_64(&sites.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<u8>>())))
}

impl Explorer<'_> {
    /// Injects faults into the recovery from each state of `frontier`, which `level` crashes left.
    /// With `also_crash`, those recoveries are then crashed as well.
    pub(super) fn run_recovery_faults(
        &mut self,
        frontier: &[Arc<CrashState>],
        level: u32,
        also_crash: bool,
    ) -> Result<(), Error> {
        self.begin_stage();
        let (id, subject) = match level {
            1 => ("recovery/faults".to_owned(), "the recovery".to_owned()),
            _ => (format!("recovery/faults/{level}"), format!("the recovery from {level} crashes")),
        };
        let known = self.fault_schedules.remove(&id);
        if frontier.is_empty() && known.is_none() {
            if !self.budget.is_floor_only {
                let message =
                    format!("no fault was injected into {subject}, because no new state passed");
                self.reporter.report(&id, crate::Status::Skipped, message);
            }
            return Ok(());
        }
        self.checker.start_progress("injecting faults into recovery");
        let is_first_pass = known.is_none();
        let mut schedule = known.unwrap_or_else(|| FaultSchedule::new(FAULTS_UNIT.to_owned()));
        self.plan_recovery_faults(&mut schedule, frontier, also_crash, is_first_pass)?;
        let (timeout, size) =
            (self.checker.step_timeout, |this: &Self| batch_size(this.longest_recovery));
        self.run_schedule(&mut schedule, size, |this, schedule, batch| {
            let cases: Vec<(&ScheduledFault, &Arc<CrashState>)> = batch
                .iter()
                .filter_map(|attempt| Some((attempt, attempt.crash_state.as_ref()?)))
                .collect();
            let runs = this.checker.run_until_deadline(&cases, |runner, (attempt, state)| {
                run_recovery_with_fault(runner, state, &attempt.fault, timeout)
            })?;
            for ((attempt, state), run) in cases.into_iter().zip(runs) {
                if !this.has_budget_for(attempt) {
                    break;
                }
                this.budget.spend(1);
                if let Ok(run) = &run {
                    this.record_recovery_size(&run.recording);
                }
                let passed = this.evaluate_recovery(schedule, attempt, state, run)?;
                let is_tried = match passed.filter(|_| also_crash) {
                    Some(execution) => {
                        this.crash_faulted_recovery(&execution, schedule, attempt)?
                    }
                    None => true,
                };
                if is_tried {
                    schedule.mark_covered(attempt);
                }
            }
            Ok(())
        })?;
        if !self.budget.is_floor_only {
            self.report_schedule(&schedule, &id, &subject);
        }
        self.fault_schedules.insert(id, schedule);
        Ok(())
    }

    /// Crashes a recovery into which a fault was injected, if the budget allows. Returns whether
    /// the coverage floor for that fault was covered.
    fn crash_faulted_recovery(
        &mut self,
        execution: &Arc<Execution>,
        schedule: &mut FaultSchedule,
        attempt: &ScheduledFault,
    ) -> Result<bool, Error> {
        // Every site gets a fault before states are spent on crashing. But a lying sync has no
        // visible effect without a crash.
        let (is_lying_sync, timeline) = (attempt.fault.kind.is_lying_sync(), &execution.timeline);
        let is_worth_it = is_lying_sync || schedule.can_afford_crashes(self.budget.share());
        if !is_worth_it || !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Ok(true);
        }
        let allowance = schedule.state_allowance(attempt, self.budget.share());
        let attempt =
            ScheduledFault { is_required: attempt.is_required && is_lying_sync, ..attempt.clone() };
        self.crash_faulted_run(
            execution,
            self.filter.recovery_scope(timeline),
            allowance,
            schedule,
            &attempt,
        )
    }

    /// Fills `schedule` with faults for the recoveries from `frontier`. Each site comes first, then
    /// each site on each distinct code path of the recovery, and then the repeats.
    fn plan_recovery_faults(
        &mut self,
        schedule: &mut FaultSchedule,
        frontier: &[Arc<CrashState>],
        also_crash: bool,
        is_first_pass: bool,
    ) -> Result<(), Error> {
        // A lying sync has no effect unless the power fails after it.
        let kinds: Vec<FaultKind> = self
            .config
            .options
            .inject
            .iter()
            .copied()
            .filter(|kind| also_crash || !kind.is_lying_sync())
            .collect();
        let floor_size = match is_first_pass {
            true => frontier.iter().take_while(|state| self.is_in_floor(state)).count(),
            false => 0,
        };
        self.floor.part(SCANS_UNIT, None).required += floor_size as u64;
        let (filter, timeout) = (self.filter.clone(), self.checker.step_timeout);
        let room = self.budget.share().min(MAX_SCHEDULED_FAULTS) as usize;
        let until = self.checker.stage_deadline.map(|deadline| {
            Instant::now() + deadline.saturating_duration_since(Instant::now()) / SCAN_DIVISOR
        });
        let mut attempts: Vec<((bool, usize, usize), ScheduledFault)> = Vec::new();
        let mut by_code_path: HashMap<(u64, u64, usize), usize> = HashMap::new();
        let mut by_site: HashMap<(u64, usize), usize> = HashMap::new();
        let (mut sites, mut required, mut next) = (HashSet::new(), 0, 0);
        loop {
            let exceeds_share = next < floor_size && self.must_exceed_share(&[SCANS_UNIT]);
            let last = match exceeds_share {
                true => floor_size,
                false if has_passed(until) => break,
                false => frontier.len().min(room.div_ceil(SCAN_DIVISOR as usize)),
            };
            let Some(batch) =
                frontier.get(next..last.min(next + SCAN_BATCH_SIZE)).filter(|_| next < last)
            else {
                break;
            };
            let scans = self.checker.run_parallel(
                batch,
                || !exceeds_share && has_passed(until),
                |runner, state| scan_recovery(runner, state, &kinds, &filter, timeout),
            );
            for (state, (planned, code_path)) in batch.iter().zip(scans.into_prefix()?) {
                let is_in_floor = next < floor_size;
                self.floor.part(SCANS_UNIT, None).tried += u64::from(is_in_floor);
                next += 1;
                for PlannedFault { fault, site_id, rank, is_required } in planned {
                    let round = rank
                        + *by_code_path
                            .entry((site_id, code_path, rank))
                            .and_modify(|count| *count += 1)
                            .or_insert(0);
                    let turn = *by_site
                        .entry((site_id, round))
                        .and_modify(|count| *count += 1)
                        .or_insert(0);
                    sites.insert(site_id);
                    let is_required =
                        is_required && is_in_floor && self.required_recovery_sites.insert(site_id);
                    required += usize::from(is_required);
                    let state = Some(Arc::clone(state));
                    let attempt = ScheduledFault {
                        fault,
                        site_id,
                        is_first_at_site: round == 0,
                        is_required,
                        crash_state: state,
                    };
                    // A fault that fired in the floor pass is repeated only to crash its recovery.
                    if also_crash || !schedule.has_fired(&attempt) {
                        attempts.push(((!is_required, round, turn), attempt));
                    }
                }
            }
            attempts.sort_by_key(|(turn, _)| *turn);
            attempts.truncate(required + 2 * room);
        }
        self.floor.part(FAULTS_UNIT, Some(1)).required += required as u64;
        schedule.refill(attempts.into_iter().map(|(_, attempt)| attempt).collect(), sites);
        Ok(())
    }

    /// Evaluates a recovery that was run with a fault, and reports a failure. Returns its execution
    /// if the fault fired and the result was accepted.
    fn evaluate_recovery(
        &mut self,
        schedule: &mut FaultSchedule,
        attempt: &ScheduledFault,
        state: &Arc<CrashState>,
        run: Result<FaultedRecovery, Rejection>,
    ) -> Result<Option<Arc<Execution>>, Error> {
        let (hit, reported, result) = match &run {
            Ok(run) => (run.recording.fault_hit, run.reported_error, run.result.clone()),
            Err(rejection) => {
                (Some(FaultHit { recurs: false }), false, CheckResult::from(rejection.clone()))
            }
        };
        if !self.record_fault_result(schedule, attempt, hit, reported) {
            return Ok(None);
        }
        let is_new = !self.reported_ids.contains(&attempt.finding_id());
        let rejection = match result.rejection_against(state.outcome.as_ref()) {
            Some(rejection)
                if is_new && !self.failure_reproduces(state, &attempt.fault, &rejection)? =>
            {
                return Ok(None);
            }
            rejection => rejection,
        };
        self.checker.counts.checked += 1;
        self.checker.counts.add_explored(&CheckResult { rejection: rejection.clone(), ..result });
        let execution = run.ok().map(|run| Timeline::new(run.recording.trace)).transpose()?;
        let execution = execution
            .map(|timeline| Execution::recovery(timeline, Some(attempt.fault.clone()), state));
        let Some(rejection) = rejection else { return Ok(execution) };
        if !is_new {
            return Ok(None);
        }
        let at_end = |execution: &Arc<Execution>| {
            findings::describe_last_intact(
                &mut self.checker,
                execution,
                &Crash { point: execution.timeline.end(), lost: Vec::new() },
            )
        };
        let intact = execution.as_ref().filter(|_| !rejection.is_hang()).map(at_end);
        let context = findings::RecoveryFaultInfo {
            state,
            fault: &attempt.fault,
            timeline: execution.as_ref().map(|execution| &*execution.timeline),
            reported,
        };
        let check =
            findings::recovery_fault_finding(attempt.finding_id(), context, &rejection, intact);
        self.report_fault_finding(
            schedule,
            check,
            &Reproducer::RecoveryFault(Arc::clone(state), attempt.fault.clone()),
        );
        Ok(None)
    }

    /// Whether `fault` causes a failure again, with nothing else running and twice the timeout.
    fn failure_reproduces(
        &mut self,
        state: &CrashState,
        fault: &Fault,
        rejection: &Rejection,
    ) -> Result<bool, Error> {
        let timeout = self.checker.step_timeout.saturating_mul(2);
        for _ in 0..if rejection.is_hang() { 1 } else { MAX_FAULT_RETRIES } {
            // With no time left for a retry, a failure that was seen once stands, unless it is a
            // hang.
            let Ok(runner) = self.checker.runner() else { return Ok(!rejection.is_hang()) };
            let run = run_recovery_with_fault(runner, state, fault, timeout)?;
            if run
                .map_or(true, |run| run.result.rejection_against(state.outcome.as_ref()).is_some())
            {
                return Ok(true);
            }
        }
        // A hang that goes away with a longer timeout was only slowness, so it is not flaky.
        self.checker.counts.flakes.extend((!rejection.is_hang()).then(|| rejection.clone()));
        Ok(false)
    }
}
