//! Takes a recording through its stages: the controls, crashes, faults, and more of both in recovery.

mod aim;
mod caches;
mod campaign;
mod first_crash;
mod later_crashes;
mod planner;
mod purse;
mod real_crashes;
mod recovery_faults;
mod workload_faults;

use std::collections::{BTreeSet, HashSet};

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{
    Crew, Error, Exploring, Memory, Recording, Remark, Role, Status, Terms, controls, receipt,
};
use brownout_model::{
    Budget, Diagnosis, Durability, FaultKind, Finding, Focus, Inquiry, Seed, Timeline, diagnose,
};

use self::aim::Aim;
pub use self::first_crash::{REFUSED_LATE, all_pass};
use self::purse::Purse;
pub use self::real_crashes::{Real, RealState};
pub use self::recovery_faults::{CONFIRMATIONS, try_fault};
pub use self::workload_faults::perform;
use crate::checking::{Case, Checker};
use crate::episode::{Episode, Witness, Wreck, Wreckage};
use crate::outcome::{Class, Rejection, outcomes};
use crate::voice::Voice;

/// The most states that one stage hands on to have their recoveries disturbed.
const MOST_WRECKS: u64 = 4000;

/// What an examination is to try.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    /// Its stages and its budget.
    pub exploring: &'a Exploring,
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
    purse: Purse,
    /// The ids of the findings so far.
    found: HashSet<String>,
    /// The states for the next round of recoveries, and how many one run may add to them.
    wreckage: Wreckage,
    wrecks_wanted: usize,
    fired: BTreeSet<FaultKind>,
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
        let caveat = "there is no --check, so a built-in rule requires each file to be one whole version. It knows nothing of journals \
                      or of what was promised: write a check before you rely on the verdict";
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
    let Some(standard) = controls::hold_controls(timeline, &mut checker, voice)? else {
        return Ok(false);
    };
    if !standard.casting.is_empty() {
        voice.note("roles", standard.casting.describe(&timeline.tree_at(timeline.end())));
    }
    let purse = Purse::new(plan.exploring, 1 + u32::from(injects) + recovery_stages);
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
        purse,
        found: HashSet::new(),
        wreckage: Wreckage::default(),
        wrecks_wanted,
        fired: BTreeSet::new(),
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
        voice.say("recovery/depth", Status::Warn, message);
    }
    for (part, ran) in [("inject/", injects), ("recovery/", recovery_stages > 0)] {
        if !ran {
            voice.0.leave_out(part);
        }
    }
    if injects && !is_shard {
        this.report_kinds();
    }
    Ok(true)
}

impl Examination<'_> {
    fn run_stages(&mut self, base: &Arc<Episode>, depth: u32) -> Result<(), Error> {
        let injects = !self.plan.exploring.inject.is_empty();
        match self.plan.real {
            Some(real) => self.real_crashes(base, real)?,
            None => self.first_crash(base).map(drop)?,
        }
        if injects {
            self.workload_faults(base)?;
        }
        let mut wrecks = std::mem::take(&mut self.wreckage).into_order();
        if base.standard.casting.gives(Role::DerivedCache) {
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
            wrecks = std::mem::take(&mut self.wreckage).into_order();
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
        memory.note_whole(self.first_crash(base)?, has_later_stages);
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
        self.checker.deadline = self.purse.open();
    }

    fn note_recovery(&mut self, recording: &Recording) {
        self.longest_recovery = self.longest_recovery.max(Some(recording.trace.ops.len()));
    }

    fn setting(&self, name: &str) -> String {
        self.checker.terms.wording.setting(name)
    }

    /// Whether the stage has states and time left.
    fn can_go_on(&self) -> bool {
        self.purse.left() > 0 && !self.checker.is_out_of_time()
    }

    /// Crashes `episode` within `focus`, in up to `states` ways that are new, and explains what is rejected.
    fn probe(
        &mut self,
        episode: &Episode,
        focus: Focus,
        states: u64,
        prove: bool,
    ) -> Result<Diagnosis<Rejection, Error>, Error> {
        let inquiry = Inquiry {
            rules: self.checker.terms.rules,
            focus,
            budget: Budget { states, seed: self.plan.seed },
            prove,
            given: None,
        };
        self.inquire(episode, &inquiry)
    }

    fn inquire(
        &mut self,
        episode: &Episode,
        inquiry: &Inquiry,
    ) -> Result<Diagnosis<Rejection, Error>, Error> {
        let (started, busy) = (Instant::now(), self.checker.tally.busy);
        let diagnosis = diagnose(
            &episode.timeline,
            inquiry,
            &mut Case { checker: &mut self.checker, episode },
        )?;
        self.enumerating += started.elapsed().saturating_sub(self.checker.tally.busy - busy);
        self.cut_short |= diagnosis.stopped.is_none()
            && (diagnosis.cut_short || (diagnosis.rejected > 0 && diagnosis.findings.is_empty()));
        Ok(diagnosis)
    }

    /// The crash of `finding`, unless its state passes when it is checked alone. After `trouble` nothing more is run.
    fn confirmed(
        &mut self,
        episode: &Arc<Episode>,
        finding: &Finding<Rejection>,
        trouble: bool,
    ) -> Result<Option<Arc<Wreck>>, Error> {
        let durability = Durability::new(&episode.timeline, self.checker.terms.rules);
        let wreck = Wreck::new(episode, &durability, finding.crash.clone());
        let holds = trouble
            || self.checker.confirms(&wreck.exhibit, episode.class(), &finding.rejection)?;
        Ok(holds.then(|| Arc::new(wreck)))
    }

    /// Keeps up to `most` of the states that `diagnosis` accepted, for the next round.
    fn salvage(
        &mut self,
        episode: &Arc<Episode>,
        diagnosis: &mut Diagnosis<Rejection, Error>,
        most: usize,
    ) {
        let (checker, accepted) = (&self.checker, std::mem::take(&mut diagnosis.accepted));
        self.wreckage.add(
            episode,
            checker.terms.rules,
            accepted,
            most.min(self.wrecks_wanted),
            |key| checker.class_of(key),
        );
    }

    fn report(&mut self, check: Remark, witness: &Witness) {
        self.found.insert(check.id.clone());
        self.checker.aside(|| (self.sink)(check, witness));
    }

    /// Says what holds for all stages together.
    fn sum_up(&self) {
        let (voice, tally) = (self.voice, &self.checker.tally);
        let of_class = |wanted: fn(&Class) -> bool| {
            tally
                .classes
                .iter()
                .filter(|(class, _)| wanted(class))
                .map(|(_, count)| count)
                .sum::<u64>()
        };
        for (name, value) in [
            ("states_checked_count", tally.explored),
            ("states_rejected_count", tally.rejected),
            ("states_judged_count", tally.judged),
            ("states_committed_count", of_class(|class| *class == Class::Committed)),
            ("states_rolled_back_count", of_class(|class| *class == Class::RolledBack)),
            ("states_refused_count", of_class(Class::is_refusal)),
            ("enumeration_ns", self.enumerating.as_nanos() as u64),
            ("checking_ns", tally.busy.as_nanos() as u64),
        ] {
            voice.count(name, value);
        }
        outcomes(&tally.classes, tally.explored, self.checker.terms.allow_refusals)
            .inspect(|text| voice.note("outcomes", text));
        if self.plan.exploring.max_time.is_some() {
            let setting = self.setting("max-time");
            voice.note("time", format!("{setting} decided how far this went, so it does not repeat exactly, even with its seed"));
        }
        if let Some(example) = tally.flakes.first() {
            let message = format!(
                "the {} is flaky: it failed and then passed on the same state, for {} of them. {}",
                example.step,
                tally.flakes.len(),
                self.checker.terms.wording.for_flaky()
            );
            voice.remark(example.annotate(Remark::new("flaky", Status::CouldNotRun, message)));
        } else if self.cut_short {
            let message = "the exploration stopped early, because the failures found were slow or large. Mend them and run again";
            voice.say("states", Status::CouldNotRun, message);
        }
    }

    /// Says which of the kinds of fault that were asked for struck nothing.
    fn report_kinds(&self) {
        let asked: BTreeSet<FaultKind> = self.plan.exploring.inject.iter().copied().collect();
        let idle: Vec<&str> = asked.difference(&self.fired).map(|kind| kind.name()).collect();
        if !self.checker.terms.recovers {
            self.voice.note(
                "scope",
                "there is no --recover or --serve, so no fault was injected into a recovery",
            );
        }
        if self.fired.is_empty() {
            let message = "no fault fired, so none was tested. Choose kinds that its calls can return, widen the phase or the paths, or raise the budget";
            self.voice.say("inject/kinds", Status::CouldNotRun, message);
        } else if !idle.is_empty() {
            self.voice.say(
                "inject/kinds",
                Status::Skipped,
                format!(
                    "no call was struck by {}{}",
                    idle.join(", "),
                    if self.is_starved { " before the budget ended" } else { "" }
                ),
            );
        }
    }
}
