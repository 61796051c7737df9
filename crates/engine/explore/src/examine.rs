//! Takes a recording through its stages: the controls, crashes, faults, and more of both in recovery.

mod aim;
mod budget;
mod caches;
mod campaign;
mod coverage;
mod faulted_run;
mod first_crash;
mod later_crashes;
mod planner;
mod real_crashes;
mod recovery_faults;
mod stray_acks;
mod summary;
mod workload_faults;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::Seed;
use brownout_model::{
    Cause, Covered, Crash, Diagnosis, Durability, FaultKind, Finding, Floor, FloorStates, Focus,
    Inquiry, Timeline, diagnose,
};

use self::aim::Aim;
use self::budget::Budget;
use self::campaign::Campaign;
use self::coverage::Floors;
pub use self::first_crash::all_pass;
use self::later_crashes::LaterCrashes;
pub use self::real_crashes::{Real, RealState, floor_points};
pub use self::recovery_faults::{CONFIRMATIONS, try_fault};
pub use self::summary::REFUSED_LATE;
use self::workload_faults::Habits;
pub use self::workload_faults::perform;
use crate::checking::{Case, Checker};
use crate::episode::{Episode, ExhibitKey, Witness, Wreck, Wreckage};
use crate::inputs::check_inputs;
use crate::outcome::Rejection;
use crate::voice::Voice;
use crate::{
    Crew, Error, Exploring, Memory, Recording, Remark, Role, Standard, Status, Terms, WarningKind,
    controls, receipt,
};

/// The most states that one stage hands on to have their recoveries disturbed.
const MOST_WRECKS: u64 = 4000;

/// What an examination is to try.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    /// Its stages and its budget.
    pub exploring: &'a Exploring,
    /// When the first recording ended, from which the limit on time counts.
    pub started: Instant,
    /// What chooses among states.
    pub seed: Seed,
    /// How long the workload may take when it runs again, if not by its usual time.
    pub workload_timeout: Option<Duration>,
    /// What a real filesystem left, in the place of the model's first crashes.
    pub real: Option<Real<'a>>,
    /// What it shares with other runs.
    pub memory: Option<&'a dyn Memory>,
}

/// Takes each finding, with what shows it.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Remark, &Witness);

struct Examination<'a> {
    checker: Checker<'a>,
    plan: Plan<'a>,
    voice: Voice<'a>,
    sink: Sink<'a>,
    aim: Aim,
    budget: Budget,
    floors: Floors,
    /// The states of the floors so far. The floor of a later stage starts from these.
    floor_keys: HashSet<ExhibitKey>,
    /// The kinds of crash, and the sites of faults, that the floor has in recoveries so far.
    covered_in_recovery: Covered,
    required_recovery_sites: HashSet<u64>,
    /// The progress of the later stages, by id and by level.
    campaigns: HashMap<String, Campaign>,
    later_crashes: HashMap<u32, LaterCrashes>,
    habits: Option<Rc<Habits>>,
    /// The lines that the workload has printed only under a fault.
    stray_lines: BTreeSet<String>,
    /// Whether a finding has been reported that the user has not excused.
    has_failure: bool,
    /// An error that came while a finding was confirmed. It waits until the finding is reported.
    deferred_error: Option<Error>,
    /// The ids of the findings so far.
    found: HashSet<String>,
    /// The states for the next round of recoveries, and how many one run may add to them.
    wreckage: Wreckage,
    wrecks_wanted: usize,
    /// The kinds of fault that have fired, and those that were injected and did not.
    fired: BTreeSet<FaultKind>,
    unfired: BTreeSet<FaultKind>,
    /// Whether an exploration was given up.
    cut_short: bool,
    /// Whether the budget ended before some site had a fault.
    is_starved: bool,
    enumerating: Duration,
    /// In operations.
    longest_recovery: Option<usize>,
}

/// Runs the controls and, if they hold, every stage that `plan` asks for. Says whether they held.
/// `hire` is told whether its workers will have to record.
pub fn examine<'a>(
    timeline: &Arc<Timeline>,
    terms: Terms<'a>,
    plan: Plan<'a>,
    hire: impl FnOnce(bool) -> Result<Crew<'a>, Error>,
    voice: Voice<'a>,
    sink: Sink<'a>,
) -> Result<bool, Error> {
    receipt::report(timeline, terms.reading, voice);
    if !terms.has_check {
        let caveat = "there is no --check, so a built-in rule looks for durable data that a crash \
                      destroys before its replacement is durable. It knows nothing of what was promised";
        voice.note("heuristic", caveat);
    }
    let aim = Aim::new(plan.exploring, timeline, terms.rules)?;
    let (injects, asked_depth) =
        (!plan.exploring.inject.is_empty(), plan.exploring.depth.unwrap_or(1));
    // With no recovery there is nothing to disturb after the first crash.
    let depth = if terms.recovers { asked_depth } else { 0 };
    let recovery_stages = depth.saturating_sub(1) + u32::from(injects) * depth;
    let is_shard = plan.memory.and_then(Memory::shards).is_some();
    let mut checker =
        Checker::new(hire(!is_shard && (injects || recovery_stages > 0))?, terms, voice);
    checker.memory = plan.memory;
    let budget =
        Budget::new(plan.exploring, 1 + u32::from(injects) + recovery_stages, plan.started);
    checker.end = budget.end();
    let Some(standard) = prepare(timeline, &mut checker, voice)? else { return Ok(false) };
    if !standard.casting.is_empty() {
        voice.note("roles", standard.casting.describe(&timeline.tree_at(timeline.end())));
    }
    let has_caches = standard.casting.gives(Role::DerivedCache);
    let wrecks_wanted = if is_shard {
        0
    } else if recovery_stages > 0 {
        MOST_WRECKS as usize
    } else {
        usize::from(has_caches) * caches::MOST_TRIED
    };
    let mut this = Examination {
        checker,
        plan,
        voice,
        sink,
        aim,
        budget,
        floors: Floors::new(plan.exploring.min_coverage),
        floor_keys: HashSet::new(),
        covered_in_recovery: Covered::default(),
        required_recovery_sites: HashSet::new(),
        campaigns: HashMap::new(),
        later_crashes: HashMap::new(),
        habits: None,
        stray_lines: BTreeSet::new(),
        has_failure: false,
        deferred_error: None,
        found: HashSet::new(),
        wreckage: Wreckage::default(),
        wrecks_wanted,
        fired: BTreeSet::new(),
        unfired: BTreeSet::new(),
        cut_short: false,
        is_starved: false,
        enumerating: Duration::ZERO,
        longest_recovery: None,
    };
    let base = Arc::new(Episode::workload(Arc::clone(timeline), None, standard));
    let finished = match plan.memory.filter(|_| is_shard) {
        Some(memory) => this.do_share(&base, memory, injects || recovery_stages > 0 || has_caches),
        None => this.run_stages(&base, depth),
    };
    this.checker.rest();
    this.sum_up();
    finished?;
    if depth == 0 && asked_depth > 1 {
        let message = "--depth has nothing to crash: only --recover and --serve are recorded. Move what opens the data into one of them";
        voice.say("recovery/depth", Status::CouldNotRun, message);
    }
    for (part, ran) in [("inject/", injects), ("recovery/", recovery_stages > 0)] {
        if !ran {
            voice.0.leave_out(part);
        }
    }
    if injects && !is_shard {
        this.report_kinds();
    }
    if !is_shard {
        voice.remark(this.floor_check());
    }
    Ok(true)
}

/// Runs the controls, and watches what the check reads. If a verdict can be trusted, returns what
/// brownout requires of a state besides the check.
fn prepare(
    timeline: &Timeline,
    checker: &mut Checker<'_>,
    voice: Voice<'_>,
) -> Result<Option<Arc<Standard>>, Error> {
    let mut run = || match controls::hold_controls(timeline, checker, voice)? {
        Some(standard) if check_inputs(timeline, &standard, checker, voice)? => Ok(Some(standard)),
        _ => Ok(None),
    };
    match run() {
        Err(Error::OutOfTime) => {
            let setting = checker.terms.wording.setting("max-time");
            let message = format!(
                "{setting} ended the run during the controls, below the coverage floor: no crash \
                 state was tried. Raise it, or leave it out"
            );
            voice.say(coverage::ID, Status::CouldNotRun, message);
            Ok(None)
        }
        prepared => prepared,
    }
}

impl Examination<'_> {
    /// Runs every stage. Under a limit it runs them twice: for their floors, then for their shares.
    fn run_stages(&mut self, base: &Arc<Episode>, depth: u32) -> Result<(), Error> {
        let injects = !self.plan.exploring.inject.is_empty();
        let passes: &[bool] =
            if self.budget.must_try_floors_first() { &[true, false] } else { &[false] };
        let (mut first, real_crashes) = match self.plan.real {
            Some(real) => (None, self.real_crashes(base, real)?),
            None => (Some(self.plan_first_crash(base)), Vec::new()),
        };
        let wrecks_wanted = self.wrecks_wanted;
        for (pass, &is_floor_only) in passes.iter().enumerate() {
            (self.budget.is_floor_only, self.wrecks_wanted) = (is_floor_only, wrecks_wanted);
            match &mut first {
                Some(stage) => self.first_crash(base, stage)?,
                None => self.keep_accepted(base, real_crashes.clone(), usize::MAX),
            }
            if injects {
                self.workload_faults(base)?;
            }
            let mut wrecks = self.take_wrecks();
            if pass == 0 && base.standard.casting.gives(Role::DerivedCache) {
                self.without_caches(&wrecks)?;
            }
            for level in 1..=depth {
                let is_last = level == depth;
                if level + 1 == depth && !injects {
                    self.wrecks_wanted = 0;
                }
                if !is_last {
                    self.later_crashes(&wrecks, level)?;
                }
                if injects {
                    self.recovery_faults(&wrecks, level, !is_last)?;
                }
                wrecks = self.take_wrecks();
            }
        }
        Ok(())
    }

    /// The later stages record new runs, each chosen by all that came before, so they cannot be split.
    fn do_share(
        &mut self,
        base: &Arc<Episode>,
        memory: &dyn Memory,
        has_later_stages: bool,
    ) -> Result<(), Error> {
        let mut stage = self.plan_first_crash(base);
        self.first_crash(base, &mut stage)?;
        // The budget is that of the whole job, and the other shards spend the rest of it.
        self.budget.spend(self.checker.tally.left_to_others);
        memory.note_whole(stage.coverage, self.floor_check(), has_later_stages);
        let rest = if has_later_stages {
            ". The stages after the first crash are left to the merge"
        } else {
            ""
        };
        self.voice.note("share", format!("{} of those states{rest}", self.checker.tally.explored));
        Ok(())
    }

    /// Gives the next stage its share of the budget.
    fn begin_stage(&mut self) {
        self.checker.deadline = self.budget.begin_stage();
    }

    /// The accepted states for the next stage. Those of the floor come first, and among them those
    /// with the most acknowledgements, which have the most to lose.
    fn take_wrecks(&mut self) -> Vec<Arc<Wreck>> {
        let mut wrecks = std::mem::take(&mut self.wreckage).into_order();
        wrecks.sort_by_cached_key(|wreck| {
            Reverse(self.is_in_floor(wreck).then(|| wreck.exhibit.acks.len()))
        });
        wrecks
    }

    fn is_in_floor(&self, wreck: &Wreck) -> bool {
        self.floor_keys.contains(&wreck.exhibit.key())
    }

    /// Builds the states of `floor`, a floor of `episode`, for as long as there is time.
    fn list_floor(
        &mut self,
        episode: &Episode,
        durability: &Durability<'_>,
        focus: &Focus,
        floor: &Floor,
    ) -> FloorStates {
        let started = Instant::now();
        let states = floor.states(durability, focus, || self.checker.has_ended());
        self.enumerating += started.elapsed();
        self.floor_keys.extend(states.keys.iter().map(|&key| episode.key_of(key)));
        states
    }

    /// How many of the `states` of `episode` have a verdict.
    fn count_judged(&self, episode: &Episode, states: &FloorStates) -> u64 {
        let judged =
            states.keys.iter().filter(|&&key| self.checker.has_judged(episode.key_of(key)));
        judged.count() as u64
    }

    /// Whether the stage must go past its share, and can, for the parts of the floor that count
    /// `units`. A run that has failed needs no floor.
    fn must_stretch(&self, units: &[&str]) -> bool {
        !self.has_failure
            && self.budget.limit() > 0
            && !self.checker.has_ended()
            && units.iter().any(|unit| self.floors.shortfall(unit) > 0)
    }

    fn note_recovery(&mut self, recording: &Recording) {
        self.longest_recovery = self.longest_recovery.max(Some(recording.trace.ops.len()));
    }

    fn setting(&self, name: &str) -> String {
        self.checker.terms.wording.setting(name)
    }

    /// Whether the stage's share has states and time left.
    fn can_go_on(&self) -> bool {
        self.budget.share() > 0 && !self.checker.is_out_of_time()
    }

    /// Crashes `episode` within `focus` in up to `states` ways that are new, beginning with `floor`.
    /// It explains what is rejected.
    fn probe(
        &mut self,
        episode: &Episode,
        focus: &Focus,
        floor: &Floor,
        states: u64,
        prove: bool,
    ) -> Diagnosis<Rejection, Error> {
        let inquiry = Inquiry {
            rules: self.checker.terms.rules,
            focus: focus.clone(),
            budget: brownout_model::Budget { states, seed: self.plan.seed },
            floor: Some(floor.clone()),
            prove,
            given: None,
        };
        self.inquire(episode, &inquiry)
    }

    fn inquire(&mut self, episode: &Episode, inquiry: &Inquiry) -> Diagnosis<Rejection, Error> {
        let (started, busy) = (Instant::now(), self.checker.tally.busy);
        self.checker.pause = None;
        let diagnosis =
            diagnose(&episode.timeline, inquiry, &mut Case { checker: &mut self.checker, episode });
        self.checker.pause = None;
        self.enumerating += started.elapsed().saturating_sub(self.checker.tally.busy - busy);
        self.cut_short |= matches!(diagnosis.stopped, None | Some(Error::OutOfTime))
            && (diagnosis.cut_short || (diagnosis.rejected > 0 && diagnosis.findings.is_empty()));
        diagnosis
    }

    /// Passes on the error that `stopped` a diagnosis, or that came while a finding was confirmed.
    /// Running out of time is none: the stages end by themselves.
    fn resume_after(&mut self, stopped: Option<Error>) -> Result<(), Error> {
        match stopped.or(self.deferred_error.take()) {
            None | Some(Error::OutOfTime) => Ok(()),
            Some(error) => Err(error),
        }
    }

    /// Whether `finding` could not be explained in time, and may have a cause that is reported already.
    fn may_be_known(&self, finding: &Finding<Rejection>) -> bool {
        finding.cause == Cause::Unshrunk && !self.found.is_empty()
    }

    /// The `check` of `finding`. If that was not explained in time, its id cannot be compared with
    /// the user's expectations, so it may be a known failure.
    fn allow_for_expectations(&self, check: Remark, finding: &Finding<Rejection>) -> Remark {
        if finding.cause != Cause::Unshrunk || !self.voice.0.has_expectations() {
            return check;
        }
        Remark { status: Status::CouldNotRun, ..check }
            .note("expected", "not known: that depends on the cause")
    }

    /// The crash of `finding`, unless its state passes when it is checked alone. Once the run has
    /// `stopped` nothing more is checked, and the finding stands.
    fn confirmed(
        &mut self,
        episode: &Arc<Episode>,
        finding: &Finding<Rejection>,
        stopped: bool,
    ) -> Option<Arc<Wreck>> {
        let durability = Durability::new(&episode.timeline, self.checker.terms.rules);
        let wreck = Wreck::new(episode, &durability, finding.crash.clone());
        if !stopped && self.deferred_error.is_none() {
            match self.checker.confirms(&wreck.exhibit, episode.class(), &finding.rejection) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => self.deferred_error = Some(error),
            }
        }
        Some(Arc::new(wreck))
    }

    /// Keeps up to `most` of the states that the `accepted` crashes of `episode` leave, for the next stage.
    fn keep_accepted(&mut self, episode: &Arc<Episode>, accepted: Vec<Crash>, most: usize) {
        let (checker, most) = (&self.checker, most.min(self.wrecks_wanted));
        self.wreckage
            .add(episode, checker.terms.rules, accepted, most, |key| checker.class_of(key));
    }

    fn report(&mut self, mut check: Remark, witness: &Witness) {
        let is_tolerated = |lie: FaultKind| self.plan.exploring.tolerated_lies.contains(&lie);
        if witness.lie().is_some_and(is_tolerated) {
            check.status = Status::Warn(WarningKind::AllowedBehaviour);
        }
        self.found.insert(check.id.clone());
        let is_failure = check.status == Status::Fail;
        self.checker.aside(|| (self.sink)(check, witness));
        self.has_failure |= is_failure && self.voice.0.has_failed();
    }
}
