//! Runs the stages of a crash test in order, and holds the state that they share.
//!
//! | Stage | Module |
//! |---|---|
//! | Crash the workload | [`first_crash`], or [`real_crashes`] with `--on` |
//! | Inject faults into the workload, and crash each run | [`workload_faults`] |
//! | Remove derived caches from states that passed | [`caches`] |
//! | Crash the recovery | [`later_crashes`] |
//! | Inject faults into the recovery | [`recovery_faults`] |
//!
//! The last two repeat for each level of `--depth`. Each stage first tries its part of the coverage
//! floor (see [`coverage`]), and then spends its share of the [`budget`].

mod budget;
mod caches;
mod coverage;
mod fault_plan;
mod fault_schedule;
mod faulted_run;
mod filter;
mod first_crash;
mod later_crashes;
mod real_crashes;
mod recovery_faults;
mod summary;
mod usual_lines;
mod workload_faults;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::Seed;
use brownout_model::{
    CoverageFloor, CoveredKinds, Crash, CrashScope, DiagnoseOptions, Diagnosis, Durability,
    FaultKind, Finding, FloorStates, RootCause, Timeline, diagnose,
};

use self::budget::StageBudget;
use self::coverage::FloorProgress;
use self::fault_schedule::FaultSchedule;
use self::filter::CrashFilter;
pub use self::first_crash::all_pass_message;
use self::later_crashes::LaterCrashStage;
pub use self::real_crashes::{RealCrashState, RealCrashes, floor_points};
pub use self::recovery_faults::{MAX_FAULT_RETRIES, run_recovery_with_fault};
pub use self::summary::REFUSED_AFTER_ACK_COUNT;
use self::workload_faults::WorkloadBaseline;
pub use self::workload_faults::run_workload_with_fault;
use crate::check_result::Rejection;
use crate::checker::{Checker, ExecutionOracle};
use crate::execution::{CheckInputKey, CrashState, Execution, Frontier, Reproducer};
use crate::input_control::check_inputs;
use crate::reporter::ReporterRef;
use crate::{
    CheckConfig, Error, ExploreOptions, Invariants, RecordedRun, Remark, Role, Status,
    VerdictStore, WarningKind, WorkerPool, controls, receipt,
};

/// The maximum number of crash states that one execution passes on to the recovery stages.
const MAX_FRONTIER_STATES: u64 = 4000;

/// The settings for one call of [`explore`].
#[derive(Clone, Copy)]
pub struct ExploreConfig<'a> {
    /// The user's choice of stages and limits.
    pub options: &'a ExploreOptions,
    /// When the first recording ended. `--max-time` counts from here.
    pub started: Instant,
    /// The seed for choosing random crash states.
    pub seed: Seed,
    /// The time limit for a rerun of the workload. If `None`, it is derived from the usual time.
    pub workload_timeout: Option<Duration>,
    /// With `--on`, the states that a real filesystem left. They replace the model's first crashes.
    pub real_crashes: Option<RealCrashes<'a>>,
    /// The results that this run shares with other shards or runs.
    pub store: Option<&'a dyn VerdictStore>,
}

/// Receives each finding, with the state or fault that reproduces it.
pub(crate) type FindingSink<'a> = &'a mut dyn FnMut(Remark, &Reproducer);

/// The state of one crash test while its stages run.
struct Explorer<'a> {
    checker: Checker<'a>,
    config: ExploreConfig<'a>,
    reporter: ReporterRef<'a>,
    sink: FindingSink<'a>,
    filter: CrashFilter,
    budget: StageBudget,
    floor: FloorProgress,
    /// The crash states in the coverage floor so far. A later stage's floor starts from these.
    floor_keys: HashSet<CheckInputKey>,
    /// The kinds of crash point in recoveries that are already in the coverage floor.
    covered_in_recovery: CoveredKinds,
    /// The fault sites in recoveries that are already in the coverage floor.
    required_recovery_sites: HashSet<u64>,
    /// The progress of each fault stage, by check id.
    fault_schedules: HashMap<String, FaultSchedule>,
    /// The progress of crashing recoveries, by the number of earlier crashes.
    later_crashes: HashMap<u32, LaterCrashStage>,
    baseline: Option<Rc<WorkloadBaseline>>,
    /// The lines that the workload has printed only under a fault.
    fault_only_lines: BTreeSet<String>,
    /// Whether a finding has been reported that the user has not excused.
    has_failure: bool,
    /// An error that occurred while confirming a finding. It is returned after the finding is
    /// reported.
    deferred_error: Option<Error>,
    /// The ids of the findings reported so far.
    reported_ids: HashSet<String>,
    /// The accepted crash states that the next round of recoveries starts from.
    frontier: Frontier,
    /// The maximum number of states that one execution may add to the frontier.
    frontier_limit: usize,
    /// The kinds of fault that have fired at least once.
    fired_kinds: BTreeSet<FaultKind>,
    /// The kinds of fault that were injected at least once into a call that was never made.
    unfired_kinds: BTreeSet<FaultKind>,
    /// Whether an exploration stopped early or skipped states.
    cut_short: bool,
    /// Whether the budget ran out before every fault site had been tried.
    has_untried_sites: bool,
    /// The time spent generating states, as opposed to checking them.
    enumeration_time: Duration,
    /// The number of operations in the longest recovery recorded so far.
    longest_recovery: Option<usize>,
}

/// Runs the controls and, if they pass, every stage that `config` asks for. Returns whether the
/// controls passed. `spawn_runners` is told whether its runners will need to record.
pub fn explore<'a>(
    timeline: &Arc<Timeline>,
    check_config: CheckConfig<'a>,
    config: ExploreConfig<'a>,
    spawn_runners: impl FnOnce(bool) -> Result<WorkerPool<'a>, Error>,
    reporter: ReporterRef<'a>,
    sink: FindingSink<'a>,
) -> Result<bool, Error> {
    receipt::report(timeline, check_config.read_counts, reporter);
    if !check_config.has_check {
        let caveat = "there is no --check, so a built-in rule looks for durable data that a crash \
                      destroys before its replacement is durable. It knows nothing of what was promised";
        reporter.note("heuristic", caveat);
    }
    let filter = CrashFilter::new(config.options, timeline, check_config.rules)?;
    let (injects, asked_depth) =
        (!config.options.inject.is_empty(), config.options.depth.unwrap_or(1));
    // With no recovery step, there is nothing to run after the first crash.
    let depth = if check_config.has_recovery { asked_depth } else { 0 };
    let recovery_stages = depth.saturating_sub(1) + u32::from(injects) * depth;
    let is_shard = config.store.and_then(VerdictStore::shard_count).is_some();
    let mut checker = Checker::new(
        spawn_runners(!is_shard && (injects || recovery_stages > 0))?,
        check_config,
        reporter,
    );
    checker.store = config.store;
    let budget =
        StageBudget::new(config.options, 1 + u32::from(injects) + recovery_stages, config.started);
    checker.run_deadline = budget.deadline();
    let Some(invariants) = run_all_controls(timeline, &mut checker, reporter)? else {
        return Ok(false);
    };
    if !invariants.roles.is_empty() {
        reporter.note("roles", invariants.roles.describe(&timeline.tree_at(timeline.end())));
    }
    let has_caches = invariants.roles.uses_role(Role::DerivedCache);
    let frontier_limit = if is_shard {
        0
    } else if recovery_stages > 0 {
        MAX_FRONTIER_STATES as usize
    } else {
        usize::from(has_caches) * caches::MAX_CACHE_STATES
    };
    let mut explorer = Explorer {
        checker,
        config,
        reporter,
        sink,
        filter,
        budget,
        floor: FloorProgress::new(config.options.min_coverage),
        floor_keys: HashSet::new(),
        covered_in_recovery: CoveredKinds::default(),
        required_recovery_sites: HashSet::new(),
        fault_schedules: HashMap::new(),
        later_crashes: HashMap::new(),
        baseline: None,
        fault_only_lines: BTreeSet::new(),
        has_failure: false,
        deferred_error: None,
        reported_ids: HashSet::new(),
        frontier: Frontier::default(),
        frontier_limit,
        fired_kinds: BTreeSet::new(),
        unfired_kinds: BTreeSet::new(),
        cut_short: false,
        has_untried_sites: false,
        enumeration_time: Duration::ZERO,
        longest_recovery: None,
    };
    let base = Arc::new(Execution::workload(Arc::clone(timeline), None, invariants));
    let finished = match config.store.filter(|_| is_shard) {
        Some(store) => {
            explorer.run_shard(&base, store, injects || recovery_stages > 0 || has_caches)
        }
        None => explorer.run_stages(&base, depth),
    };
    explorer.checker.clear_progress();
    explorer.report_totals();
    finished?;
    if depth == 0 && asked_depth > 1 {
        let message = "--depth has no recovery to crash: only --recover and --serve are recorded. \
                       Move the code that opens the data into one of them";
        reporter.report("recovery/depth", Status::CouldNotRun, message);
    }
    for (part, ran) in [("inject/", injects), ("recovery/", recovery_stages > 0)] {
        if !ran {
            reporter.0.mark_not_run(part);
        }
    }
    if injects && !is_shard {
        explorer.report_fault_kinds();
    }
    if !is_shard {
        reporter.check(explorer.floor_check());
    }
    Ok(true)
}

/// Runs the controls, and verifies what the check reads. Returns the invariants for the crash
/// states, or `None` if the check's results could not be trusted.
fn run_all_controls(
    timeline: &Timeline,
    checker: &mut Checker<'_>,
    reporter: ReporterRef<'_>,
) -> Result<Option<Arc<Invariants>>, Error> {
    let mut run = || match controls::run_controls(timeline, checker, reporter)? {
        Some(invariants) if check_inputs(timeline, &invariants, checker, reporter)? => {
            Ok(Some(invariants))
        }
        _ => Ok(None),
    };
    match run() {
        Err(Error::OutOfTime) => {
            let setting = checker.config.advice.setting_name("max-time");
            let message = format!(
                "{setting} ended the run during the controls, below the coverage floor: no crash \
                 state was checked. Raise the limit, or remove it"
            );
            reporter.report(coverage::FLOOR_CHECK_ID, Status::CouldNotRun, message);
            Ok(None)
        }
        prepared => prepared,
    }
}

impl Explorer<'_> {
    /// Runs every stage. Under a user's limit the stages run twice: first only for their coverage
    /// floors, and then for their shares of the budget.
    fn run_stages(&mut self, base: &Arc<Execution>, depth: u32) -> Result<(), Error> {
        let injects = !self.config.options.inject.is_empty();
        let passes: &[bool] =
            if self.budget.must_try_floors_first() { &[true, false] } else { &[false] };
        let (mut first, real_crashes) = match self.config.real_crashes {
            Some(real) => (None, self.run_real_crashes(base, real)?),
            None => (Some(self.plan_first_crash(base)), Vec::new()),
        };
        let frontier_limit = self.frontier_limit;
        for (pass, &is_floor_only) in passes.iter().enumerate() {
            (self.budget.is_floor_only, self.frontier_limit) = (is_floor_only, frontier_limit);
            match &mut first {
                Some(stage) => self.run_first_crash(base, stage)?,
                None => self.add_to_frontier(base, real_crashes.clone(), usize::MAX),
            }
            if injects {
                self.run_workload_faults(base)?;
            }
            let mut frontier = self.take_frontier();
            if pass == 0 && base.invariants.roles.uses_role(Role::DerivedCache) {
                self.check_without_caches(&frontier)?;
            }
            for level in 1..=depth {
                let is_last = level == depth;
                if level + 1 == depth && !injects {
                    self.frontier_limit = 0;
                }
                if !is_last {
                    self.run_later_crashes(&frontier, level)?;
                }
                if injects {
                    self.run_recovery_faults(&frontier, level, !is_last)?;
                }
                frontier = self.take_frontier();
            }
        }
        Ok(())
    }

    /// Runs this shard's part of the first stage. The later stages cannot be sharded, because each
    /// run that they record depends on all earlier results.
    fn run_shard(
        &mut self,
        base: &Arc<Execution>,
        store: &dyn VerdictStore,
        has_later_stages: bool,
    ) -> Result<(), Error> {
        let mut stage = self.plan_first_crash(base);
        self.run_first_crash(base, &mut stage)?;
        // The budget covers the whole job, so count the states that the other shards check.
        self.budget.spend(self.checker.counts.in_other_shards);
        store.record_coverage(stage.coverage, self.floor_check(), has_later_stages);
        let rest = if has_later_stages {
            ". The stages after the first crash run during the merge"
        } else {
            ""
        };
        self.reporter.note(
            "share",
            format!("this shard checked {} of those states{rest}", self.checker.counts.explored),
        );
        Ok(())
    }

    /// Gives the next stage its share of the budget.
    fn begin_stage(&mut self) {
        self.checker.stage_deadline = self.budget.begin_stage();
    }

    /// Takes the accepted states for the next stage. States in the coverage floor come first, and
    /// among them those with the most acknowledgements, which have the most to lose.
    fn take_frontier(&mut self) -> Vec<Arc<CrashState>> {
        let mut frontier = std::mem::take(&mut self.frontier).into_interleaved();
        frontier.sort_by_cached_key(|state| {
            Reverse(self.is_in_floor(state).then(|| state.input.acks.len()))
        });
        frontier
    }

    fn is_in_floor(&self, state: &CrashState) -> bool {
        self.floor_keys.contains(&state.input.key())
    }

    /// Builds the states in the coverage `floor` of `execution`, until `--max-time` expires.
    fn build_floor_states(
        &mut self,
        execution: &Execution,
        durability: &Durability<'_>,
        scope: &CrashScope,
        floor: &CoverageFloor,
    ) -> FloorStates {
        let started = Instant::now();
        let states = floor.states(durability, scope, || self.checker.is_run_expired());
        self.enumeration_time += started.elapsed();
        self.floor_keys.extend(states.keys.iter().map(|&key| execution.key_of(key)));
        states
    }

    /// How many of the floor `states` of `execution` have been checked.
    fn count_checked(&self, execution: &Execution, states: &FloorStates) -> u64 {
        let judged =
            states.keys.iter().filter(|&&key| self.checker.is_checked(execution.key_of(key)));
        judged.count() as u64
    }

    /// Whether the stage should exceed its share of the budget to complete the parts of the
    /// coverage floor named by `units`. It never exceeds a user's limit, and a failed run needs no
    /// floor.
    fn must_exceed_share(&self, units: &[&str]) -> bool {
        !self.has_failure
            && self.budget.limit() > 0
            && !self.checker.is_run_expired()
            && units.iter().any(|unit| self.floor.shortfall(unit) > 0)
    }

    fn record_recovery_size(&mut self, recording: &RecordedRun) {
        self.longest_recovery = self.longest_recovery.max(Some(recording.trace.ops.len()));
    }

    fn setting_name(&self, name: &str) -> String {
        self.checker.config.advice.setting_name(name)
    }

    /// Whether the stage's share of the budget has both states and time left.
    fn has_share_left(&self) -> bool {
        self.budget.share() > 0 && !self.checker.is_stage_expired()
    }

    /// Checks up to `states` new crash states of `execution` within `scope`, starting with those of
    /// `floor`, and diagnoses the failures.
    fn explore_crashes(
        &mut self,
        execution: &Execution,
        scope: &CrashScope,
        floor: &CoverageFloor,
        states: u64,
        verify_fixes: bool,
    ) -> Diagnosis<Rejection, Error> {
        let options = DiagnoseOptions {
            rules: self.checker.config.rules,
            scope: scope.clone(),
            budget: brownout_model::StateBudget { states, seed: self.config.seed },
            floor: Some(floor.clone()),
            verify_fixes,
            crashes: None,
        };
        self.run_diagnosis(execution, &options)
    }

    fn run_diagnosis(
        &mut self,
        execution: &Execution,
        options: &DiagnoseOptions,
    ) -> Diagnosis<Rejection, Error> {
        let (started, busy) = (Instant::now(), self.checker.counts.busy);
        self.checker.pause_at = None;
        let diagnosis = diagnose(
            &execution.timeline,
            options,
            &mut ExecutionOracle { checker: &mut self.checker, execution },
        );
        self.checker.counts.in_other_shards += diagnosis.unselected;
        if let Some(store) = self.config.store {
            for (position, crash) in &diagnosis.failures {
                store.record_failure(*position, crash);
            }
        }
        self.checker.pause_at = None;
        self.enumeration_time += started.elapsed().saturating_sub(self.checker.counts.busy - busy);
        self.cut_short |= matches!(diagnosis.error, None | Some(Error::OutOfTime))
            && (diagnosis.cut_short || (diagnosis.rejected > 0 && diagnosis.findings.is_empty()));
        diagnosis
    }

    /// Returns the error that stopped a diagnosis, or that occurred while confirming a finding.
    /// Running out of time is not an error here, since each stage stops by itself.
    fn propagate_error(&mut self, stopped: Option<Error>) -> Result<(), Error> {
        match stopped.or(self.deferred_error.take()) {
            None | Some(Error::OutOfTime) => Ok(()),
            Some(error) => Err(error),
        }
    }

    /// Whether `finding` may duplicate a reported finding, because time ran out before its cause
    /// was found.
    fn may_be_duplicate(&self, finding: &Finding<Rejection>) -> bool {
        finding.cause == RootCause::StoppedEarly && !self.reported_ids.is_empty()
    }

    /// Downgrades `check` to could-not-run if the cause of `finding` is unknown and the user has
    /// listed expected failures. With no cause there is no id to match, so the failure may be
    /// expected.
    fn downgrade_if_maybe_expected(&self, check: Remark, finding: &Finding<Rejection>) -> Remark {
        if finding.cause != RootCause::StoppedEarly || !self.reporter.0.has_expectations() {
            return check;
        }
        Remark { status: Status::CouldNotRun, ..check }
            .note("expected", "unknown, because the cause of this failure was not found")
    }

    /// Checks the crash state of `finding` again with nothing else running, and returns it unless
    /// it now passes. If the run has `stopped`, the finding stands without another check.
    fn confirm_finding(
        &mut self,
        execution: &Arc<Execution>,
        finding: &Finding<Rejection>,
        stopped: bool,
    ) -> Option<Arc<CrashState>> {
        let durability = Durability::new(&execution.timeline, self.checker.config.rules);
        let state = CrashState::new(execution, &durability, finding.crash.clone());
        if !stopped && self.deferred_error.is_none() {
            match self.checker.confirm_rejection(
                &state.input,
                execution.expected_outcome(),
                &finding.rejection,
            ) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => self.deferred_error = Some(error),
            }
        }
        Some(Arc::new(state))
    }

    /// Adds up to `max_states` states from the `accepted` crashes of `execution` to the frontier.
    fn add_to_frontier(
        &mut self,
        execution: &Arc<Execution>,
        accepted: Vec<Crash>,
        max_states: usize,
    ) {
        let (checker, max_states) = (&self.checker, max_states.min(self.frontier_limit));
        self.frontier.add(execution, checker.config.rules, accepted, max_states, |key| {
            checker.outcome_of(key)
        });
    }

    fn report_finding(&mut self, mut check: Remark, reproducer: &Reproducer) {
        let is_tolerated =
            |lie: FaultKind| self.config.options.tolerated_lying_syncs.contains(&lie);
        if reproducer.lying_sync().is_some_and(is_tolerated) {
            check.status = Status::Warn(WarningKind::AllowedBehaviour);
        }
        self.reported_ids.insert(check.id.clone());
        let is_failure = check.status == Status::Fail;
        self.checker.suspend_progress(|| (self.sink)(check, reproducer));
        self.has_failure |= is_failure && self.reporter.0.has_failed();
    }
}
