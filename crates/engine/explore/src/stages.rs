//! Runs the stages of a crash test in order, and holds the state that they share.
//!
//! | Stage | Module |
//! |---|---|
//! | Crash the workload | [`first_crash`], or [`real_crashes`] with `--on` |
//! | Crash the workload's other recordings | [`schedules`] |
//! | Inject faults into the workload, and crash each run | [`workload_faults`] |
//! | Remove derived caches from states that passed | [`caches`] |
//! | Crash the recovery | [`later_crashes`] |
//! | Kill a run, and crash the recovery that follows | [`restarts`] |
//! | Inject faults into the recovery | [`recovery_faults`] |
//! | Damage stored files before the recovery | [`damage`] |
//!
//! The three before the last repeat for each level of `--depth`. Each stage first tries its part of
//! the coverage floor (see [`coverage`]), and then spends its share of the [`budget`].

mod budget;
mod caches;
mod coverage;
mod damage;
mod fault_plan;
mod fault_schedule;
mod faulted_run;
mod filter;
mod first_crash;
mod later_crashes;
mod read_findings;
mod real_crashes;
mod reboot;
mod recovery_faults;
mod restarts;
mod schedules;
mod summary;
mod usual_lines;
mod workload_faults;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::{Check, FLOOR_CHECK, Reporter, Seed, Shard, Status, WarningKind};
use brownout_model::{
    CoverageFloor, CoverageFloorStates, CoveredCrashKinds, Crash, CrashScope, DiagnoseOptions,
    DurabilityPoints, Finding, RootCause, StateBudget, Timeline, diagnose,
};

use self::budget::StageBudget;
use self::coverage::{CoverageFloorProgress, FloorUnit};
use self::damage::DamageStage;
pub use self::damage::code::CODE_EXTENSIONS;
use self::fault_schedule::FaultProgress;
use self::filter::CrashFilter;
pub use self::first_crash::all_pass_message;
use self::later_crashes::RecoveryCrashStage;
pub use self::real_crashes::{MountedCrashImageStates, RealFsCrashState, floor_points};
pub(crate) use self::recovery_faults::{MAX_FAULT_RETRIES, run_recovery_with_fault};
use self::restarts::RestartProgress;
pub use self::schedules::FirstScheduleRepeat;
use self::schedules::ScheduleStage;
pub use self::summary::REFUSED_AFTER_ACK_COUNT;
pub(crate) use self::workload_faults::run_workload_with_fault;
use crate::checker::{CheckerOracle, StageCounts};
use crate::controls::ControlRunner;
use crate::execution::NextStageStateQueue;
use crate::explain::key_ops;
use crate::{
    CheckInputKey, Checker, CrashState, CrashTestStep, EarlierResults, Error, ExploreOptions,
    FileRole, FindingReport, Invariants, RecordedExecution, Rejection, Reproducer, Result,
    SavedResult, findings, receipt,
};

/// The crashes to try in one execution: those of `floor`, and then others within `scope`.
#[derive(Default)]
struct CrashPlan {
    scope: CrashScope,
    floor: CoverageFloor,
}

/// What a finding that fails the run does to the search for further findings.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SearchEffect {
    /// The coverage floor is waived, and the stages that need a passing run are skipped.
    Ends,
    /// The search goes on as if nothing had failed, because a library test may accept the finding
    /// afterwards.
    Continues,
}

type Diagnosis = brownout_model::DiagnosisResult<Rejection, Error>;

/// The maximum number of crash states that one execution passes on to the recovery stages.
const MAX_FRONTIER_STATES: usize = 4000;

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
    pub real_crashes: Option<MountedCrashImageStates<'a>>,
    /// Further recordings of the workload, in which it made its calls in other orders.
    pub schedules: &'a [Arc<Timeline>],
    /// What happened when the workload ran again under its first schedule.
    pub repeat: FirstScheduleRepeat<'a>,
    /// Whether the user asked for a number of schedules, so that a workload which cannot run twice
    /// does not pass.
    pub requires_schedules: bool,
    /// The part of the first stage to run, if this run is a shard. A shard runs no later stage.
    pub shard: Option<Shard>,
    /// The results of other shards, or of an interrupted run.
    pub earlier: Option<&'a EarlierResults>,
}

impl<'a> ExploreConfig<'a> {
    /// Settings for an unsharded run on the model's crashes, whose time counts from now.
    pub fn new(options: &'a ExploreOptions, seed: Seed) -> Self {
        let started = Instant::now();
        Self {
            options,
            started,
            seed,
            workload_timeout: None,
            real_crashes: None,
            schedules: &[],
            repeat: FirstScheduleRepeat::NotRecorded,
            requires_schedules: false,
            shard: None,
            earlier: None,
        }
    }
}

/// The state of one crash test while its stages run.
struct Explorer<'a> {
    checker: Checker<'a>,
    config: ExploreConfig<'a>,
    reporter: &'a Reporter,
    /// The recorded run of the workload, with no fault.
    base: Arc<RecordedExecution>,
    filter: CrashFilter,
    budget: StageBudget,
    floor: CoverageFloorProgress,
    /// The crash states in the coverage floor so far. A later stage's floor starts from these.
    floor_keys: HashSet<CheckInputKey>,
    /// The kinds of crash point in recoveries that are already in the coverage floor.
    covered_in_recovery: CoveredCrashKinds,
    faults: FaultProgress,
    /// The progress of crashing recoveries, by the number of earlier crashes.
    later_crashes: HashMap<u32, RecoveryCrashStage>,
    restarts: RestartProgress,
    /// Whether a finding that [ends the search](SearchEffect) was reported, and is not excused.
    has_failure: bool,
    /// An error that occurred while confirming a finding. It is returned after the finding is
    /// reported.
    deferred_error: Option<Error>,
    /// The ids of the findings reported so far.
    reported_ids: HashSet<String>,
    /// The accepted crash states that the next round of recoveries starts from.
    frontier: NextStageStateQueue,
    /// The maximum number of states that one execution may add to the frontier.
    frontier_limit: usize,
    /// Whether an exploration stopped early or skipped states.
    cut_short: bool,
    /// The settings whose limit, or whose default, ended a stage with work untried.
    limits_reached: BTreeSet<&'static str>,
    /// The time spent generating states, as opposed to checking them.
    enumeration_time: Duration,
    /// The number of operations in the longest recovery recorded so far.
    longest_recovery: Option<usize>,
}

/// Runs the controls and, if they pass, every stage that `config` asks for, with the runners of
/// `checker`. Returns whether the controls passed.
pub fn explore<'a>(
    timeline: &Arc<Timeline>,
    mut checker: Checker<'a>,
    config: ExploreConfig<'a>,
) -> Result<bool> {
    let (reporter, options) = (checker.reporter, config.options);
    receipt::report(timeline, checker.config.read_counts, reporter);
    if !checker.config.has_check() {
        let caveat = "there is no --check, so a built-in rule looks for durable data that a crash \
                      destroys before its replacement is durable. It knows nothing of what was \
                      promised";
        reporter.note("heuristic", caveat);
    }
    let filter = CrashFilter::new(options, timeline, checker.config.rules)?;
    let injects = !options.inject.is_empty();
    let asked_depth = options.depth.unwrap_or(1);
    // With no recovery step, there is nothing to run after the first crash.
    let depth = if checker.config.has_recovery { asked_depth } else { 0 };
    let recovery_stages = 2 * depth.saturating_sub(1) + u32::from(injects) * depth;
    let damages = !options.damage.is_empty();
    let later_stages = u32::from(!config.schedules.is_empty())
        + u32::from(injects)
        + recovery_stages
        + u32::from(damages);
    let budget = StageBudget::new(options, 1 + later_stages, config.started);
    checker.shard = config.shard;
    checker.earlier = config.earlier;
    checker.run_deadline = budget.deadline();
    let Some(invariants) = run_all_controls(timeline, &mut checker, &filter)? else {
        return Ok(false);
    };
    if invariants.has_roles() {
        reporter.note("roles", invariants.roles.describe(&timeline.final_tree()));
    }
    let has_caches = invariants.roles.uses_role(FileRole::DerivedCache);
    let mut explorer = Explorer {
        checker,
        config,
        reporter,
        base: Arc::new(RecordedExecution::workload(Arc::clone(timeline), None, invariants)),
        filter,
        budget,
        floor: CoverageFloorProgress::new(options.min_coverage),
        floor_keys: HashSet::new(),
        covered_in_recovery: CoveredCrashKinds::default(),
        faults: FaultProgress::default(),
        later_crashes: HashMap::new(),
        restarts: RestartProgress::default(),
        has_failure: false,
        deferred_error: None,
        reported_ids: HashSet::new(),
        frontier: NextStageStateQueue::default(),
        frontier_limit: 0,
        cut_short: false,
        limits_reached: BTreeSet::new(),
        enumeration_time: Duration::ZERO,
        longest_recovery: None,
    };
    let finished = match config.shard {
        Some(_) => explorer.run_shard(later_stages > 0 || has_caches),
        None if recovery_stages > 0 => explorer.run_stages(depth, MAX_FRONTIER_STATES),
        None => explorer.run_stages(depth, if has_caches { caches::MAX_CACHE_STATES } else { 0 }),
    };
    explorer.checker.clear_progress();
    explorer.report_totals();
    finished?;
    if depth == 0 && asked_depth > 1 {
        let message = "--depth has no recovery to crash: only --recover and --serve are recorded. \
                       Move the code that opens the data into one of them";
        reporter.simple_check("recovery/depth", Status::CouldNotRun, message);
    }
    if !injects {
        reporter.mark_prefix_not_run("inject/");
    }
    if !damages {
        reporter.mark_prefix_not_run("damage/");
    }
    if recovery_stages == 0 {
        reporter.mark_prefix_not_run("recovery/");
    }
    if config.shard.is_none() {
        if injects {
            explorer.report_fault_kinds();
        }
        reporter.check(explorer.floor_check());
    }
    Ok(true)
}

/// Runs the controls, and verifies what the check reads. Returns the invariants for the crash
/// states, or `None` if the check's results could not be trusted.
fn run_all_controls(
    timeline: &Arc<Timeline>,
    checker: &mut Checker<'_>,
    filter: &CrashFilter,
) -> Result<Option<Arc<Invariants>>> {
    let mut controls = ControlRunner::new(checker, timeline)?;
    match controls.run().and_then(|passed| Ok(passed && controls.verify_inputs()?)) {
        Err(Error::OutOfTime) => {
            let message = format!(
                "{} ended the run during the controls, below the coverage floor: no crash state \
                 was checked. Raise the limit, or remove it",
                checker.setting_name("max-time")
            );
            checker.reporter.simple_check(FLOOR_CHECK, Status::CouldNotRun, message);
            Ok(None)
        }
        Ok(true) if controls.acks_are_early && !filter.description.is_empty() => {
            let message = "the workload prints its acknowledgements before their data is written. \
                           Run without a phase or chosen paths to see that failure";
            checker.reporter.simple_check("control/acknowledgements", Status::CouldNotRun, message);
            Ok(None)
        }
        passed => Ok(passed?.then_some(controls.invariants)),
    }
}

impl Explorer<'_> {
    /// Runs every stage. Under a user's limit the stages run twice: first only for their coverage
    /// floors, and then for their shares of the budget.
    fn run_stages(&mut self, depth: u32, frontier_limit: usize) -> Result<()> {
        let injects = !self.config.options.inject.is_empty();
        let passes = if self.budget.must_try_floors_first() { 2 } else { 1 };
        let (mut first, mut accepted) = match self.config.real_crashes {
            Some(real) => (None, self.run_real_crashes(real)?),
            None => (Some(self.plan_first_crash()), Vec::new()),
        };
        let mut schedules = ScheduleStage::default();
        let mut damage = DamageStage::default();
        let base = Arc::clone(&self.base);
        self.plan_kills(&base, &self.filter.workload_scope(&base.timeline), true);
        for pass in 1..=passes {
            self.budget.is_floor_only = pass < passes;
            self.frontier_limit = frontier_limit;
            if let Some(stage) = &mut first {
                self.run_first_crash(stage)?;
                accepted.clone_from(&stage.accepted);
            }
            self.add_to_frontier(&base, &accepted, usize::MAX);
            self.run_schedules(&mut schedules)?;
            if injects {
                self.run_workload_faults()?;
            }
            let mut frontier = self.take_frontier();
            if pass == 1 && self.base.invariants.roles.uses_role(FileRole::DerivedCache) {
                self.check_without_caches(&frontier)?;
            }
            for level in 1..=depth {
                if level + 1 == depth && !injects {
                    self.frontier_limit = 0;
                }
                if level < depth {
                    self.run_later_crashes(&frontier, level)?;
                    self.run_restarts(level)?;
                }
                if injects {
                    self.run_recovery_faults(&frontier, level, level < depth)?;
                }
                frontier = self.take_frontier();
            }
            if !self.config.options.damage.is_empty() {
                self.run_damage(&mut damage)?;
            }
        }
        Ok(())
    }

    /// Runs this shard's part of the first stage. The later stages cannot be sharded, because each
    /// run that they record depends on all earlier results.
    fn run_shard(&mut self, has_later_stages: bool) -> Result<()> {
        let mut stage = self.plan_first_crash();
        self.run_first_crash(&mut stage)?;
        // The budget covers the whole job, so count the states that the other shards check.
        self.budget.spend(self.checker.counts.in_other_shards);
        let (coverage, floor) = (stage.coverage, &self.floor_check());
        let whole = SavedResult::Coverage { coverage, floor, has_later_stages };
        self.checker.runners[0].save_result(whole);
        let mut text =
            format!("this shard checked {} of those states", self.checker.counts.explored);
        if has_later_stages {
            text += ". The stages after the first crash run during the merge";
        }
        self.reporter.note("share", text);
        Ok(())
    }

    /// Gives the next stage its share of the budget. `counts` are its totals from an earlier pass.
    fn begin_stage(&mut self, counts: StageCounts) {
        self.checker.stage_deadline = self.budget.begin_stage();
        self.checker.counts.stage = counts;
    }

    /// Whether the stage should exceed its share of the budget to complete the `units` of the
    /// coverage floor. It never exceeds a user's limit, and a failed run needs no floor.
    fn must_exceed_share(&self, units: &[FloorUnit]) -> bool {
        !self.has_failure
            && self.budget.limit() > 0
            && !self.checker.is_run_expired()
            && units.iter().any(|&unit| self.floor.shortfall(unit) > 0)
    }

    /// Whether the stage's share of the budget has both states and time left.
    fn has_share_left(&self) -> bool {
        self.budget.share() > 0 && !self.checker.is_stage_expired()
    }

    /// Records that a limit ended the current stage with work untried. The summary reports it once.
    fn note_limit_reached(&mut self) {
        let name = if self.checker.is_stage_expired() { "max-time" } else { "max-states" };
        self.limits_reached.insert(name);
    }

    fn durability<'e>(&self, execution: &'e RecordedExecution) -> DurabilityPoints<'e> {
        DurabilityPoints::new(&execution.timeline, self.checker.config.rules)
    }

    /// Adds up to `max_states` states from the `accepted` crashes of `execution` to the frontier.
    fn add_to_frontier(
        &mut self,
        execution: &Arc<RecordedExecution>,
        accepted: &[Crash],
        max_states: usize,
    ) {
        self.frontier.add(execution, accepted, max_states.min(self.frontier_limit), &self.checker);
    }

    /// Takes the accepted states for the next stage. States in the coverage floor come first, and
    /// among them those with the most acknowledgements, which have the most to lose.
    fn take_frontier(&mut self) -> Vec<Arc<CrashState>> {
        let mut frontier = std::mem::take(&mut self.frontier).into_interleaved();
        frontier.sort_by_cached_key(|state| {
            Reverse(self.floor_keys.contains(&state.input.key()).then_some(state.input.acks.len()))
        });
        frontier
    }

    /// How many of the leading states of `frontier` are in the coverage floor.
    fn floor_prefix(&self, frontier: &[Arc<CrashState>]) -> usize {
        frontier.iter().take_while(|state| self.floor_keys.contains(&state.input.key())).count()
    }

    /// Builds the states in the coverage `floor` of `execution`, until `--max-time` expires.
    fn build_floor_states(
        &mut self,
        execution: &RecordedExecution,
        durability: &DurabilityPoints<'_>,
        plan: &CrashPlan,
    ) -> CoverageFloorStates {
        let started = Instant::now();
        let states = plan.floor.states(durability, &plan.scope, || self.checker.is_run_expired());
        self.enumeration_time += started.elapsed();
        self.floor_keys.extend(states.keys.iter().map(|&key| execution.key_of(key)));
        states
    }

    /// How many of the floor `states` of `execution` have been checked.
    fn count_checked(&self, execution: &RecordedExecution, states: &CoverageFloorStates) -> u64 {
        let keys = states.keys.iter().map(|&key| execution.key_of(key));
        keys.filter(|&key| self.checker.is_checked(key)).count() as u64
    }

    /// Options to check up to `states` new crash states of `plan`, without verifying fixes.
    fn diagnose_options(&self, plan: &CrashPlan, states: u64) -> DiagnoseOptions {
        let budget = StateBudget { states, seed: self.config.seed };
        DiagnoseOptions {
            scope: plan.scope.clone(),
            floor: Some(plan.floor.clone()),
            verify_fixes: false,
            ..DiagnoseOptions::new(self.checker.config.rules, budget)
        }
    }

    /// Checks crash states of `execution`, and finds the causes of the failures.
    fn diagnose(&mut self, execution: &RecordedExecution, options: DiagnoseOptions) -> Diagnosis {
        let (started, busy) = (Instant::now(), self.checker.counts.busy);
        self.checker.pause_at = None;
        let oracle = &mut CheckerOracle { checker: &mut self.checker, execution };
        let diagnosis = diagnose(&execution.timeline, &options, oracle);
        if self.config.shard.is_some() {
            self.checker.counts.in_other_shards += diagnosis.unselected;
            for (position, crash) in &diagnosis.failures {
                self.checker.runners[0].save_result(SavedResult::Failure(*position, crash));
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
    fn propagate_error(&mut self, stopped: Option<Error>) -> Result<()> {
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

    /// Reports `finding`, a crash of `execution`, under `id`, unless it passes when it is checked
    /// again with nothing else running. `real_state` is the nearest state of a real filesystem.
    fn report_crash(
        &mut self,
        execution: &Arc<RecordedExecution>,
        id: String,
        finding: &Finding<Rejection>,
        diagnosis: &Diagnosis,
        real_state: Option<usize>,
    ) {
        if self.reported_ids.contains(&id) {
            return;
        }
        let rejection = finding.rejection.clone();
        let state = CrashState::new(execution, &self.durability(execution), finding.crash.clone());
        // If the run has stopped, the finding stands without another check.
        if diagnosis.error.is_none() && self.deferred_error.is_none() {
            let expected = execution.expected_outcome();
            match self.checker.confirm_rejection(&state.input, expected, &rejection) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => self.deferred_error = Some(error),
            }
        }
        let all = &diagnosis.findings;
        let mut check = if execution.fault.is_none() && !execution.is_recovery() {
            let states = self.checker.counts.stage.explored;
            let check = findings::crash_check(&execution.timeline, finding, all, states);
            self.note_schedule(check, execution)
        } else {
            let intact = findings::describe_last_intact(&mut self.checker, execution, &state.crash);
            findings::compound_check(id, &state, finding, all, &intact)
        };
        check = self.note_boot_id(check, &state, &rejection);
        check = self.review_read_finding(check, &state, finding, all);
        let mut killed =
            std::iter::successors(Some(execution), |run| Some(&run.killed.as_ref()?.execution));
        if killed.any(|run| run.fault.is_some()) {
            check = self.downgrade_for_fault_only_lines(check, &state);
        }
        // With no cause there is no id to match, so this may be a failure that the user expects.
        if finding.cause == RootCause::StoppedEarly && self.reporter.has_expectations() {
            check = Check { status: Status::CouldNotRun, ..check }
                .note("expected", "unknown, because the cause of this failure was not found");
        }
        let report = FindingReport::new(check, rejection, Reproducer::Crash(Arc::new(state)));
        let other_harms = finding.other_harms.iter().map(|harm| harm.crash.clone()).collect();
        let report = FindingReport { real_state, other_harms, key_ops: key_ops(finding), ..report };
        self.report_finding(report, SearchEffect::Ends);
    }

    /// Has a runner save `finding`, and reports it, unless its id has been reported already.
    fn report_finding(&mut self, mut finding: FindingReport, effect: SearchEffect) {
        if !self.reported_ids.insert(finding.check.id.clone()) {
            return;
        }
        if finding.rejection.step == CrashTestStep::Read
            && let Some(state) = finding.reproducer.as_ref().and_then(Reproducer::crash_state)
            && let Some(check) = self.recheck_versions(state)
        {
            if self.reported_ids.insert(check.id.clone()) {
                self.reporter.check(check);
            }
            return;
        }
        if let Some(kind) = finding.reproducer.as_ref().and_then(Reproducer::lying_sync)
            && self.config.options.tolerated_lying_syncs.contains(&kind)
        {
            finding.check = finding.check.into_warning(WarningKind::AllowedBehaviour);
        }
        let may_end_search = effect == SearchEffect::Ends && finding.check.status == Status::Fail;
        self.checker.counts.stage.findings += 1;
        self.reporter.check(self.checker.runners[0].save_finding(finding));
        self.has_failure |= may_end_search && self.reporter.has_failed();
    }
}
