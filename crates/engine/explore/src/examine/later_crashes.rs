//! Records recoveries, crashes them, and recovers again.

use std::collections::HashSet;
use std::sync::Arc;

use brownout_model::{Crash, Durability, Floor, Mode, Timeline};

use super::Examination;
use super::campaign::batch_size;
use crate::episode::{Episode, ExhibitKey, Witness, Wreck};
use crate::voice::counted;
use crate::{Error, Status, findings};

/// A recovery that goes a new way may have this fraction of the states that are left.
const NOVEL_DIVISOR: u64 = 6;
/// The fewest and the most new states for the crashes of one recovery.
const STATES_PER_RUN: [u64; 2] = [4, 2000];
/// How many states one hands on to the next round, if it goes an old way and if it goes a new one.
const WRECKS_PER_RUN: [usize; 2] = [4, 64];
/// What the two parts of this stage's floor count.
const RECOVERIES: &str = "recoveries";
const STATES: &str = "states of a crashed recovery";

/// The progress of one level of later crashes. Recoveries are known by the state that they start from.
#[derive(Default)]
pub(super) struct LaterCrashes {
    /// Whether the recoveries of its floor have been counted.
    is_planned: bool,
    recorded: HashSet<ExhibitKey>,
    crashed: HashSet<ExhibitKey>,
    exhausted: HashSet<ExhibitKey>,
    /// The behaviours of those that changed the data.
    ways: HashSet<u64>,
    /// The states that their floors handed on to the next level.
    floor_wrecks: Vec<(Arc<Episode>, Vec<Crash>)>,
    explored: u64,
    has_rejected: bool,
}

impl Examination<'_> {
    /// Crashes the recoveries from `wrecks`, which `level` crashes left.
    pub(super) fn later_crashes(&mut self, wrecks: &[Arc<Wreck>], level: u32) -> Result<(), Error> {
        self.begin_stage();
        self.checker.announce("crashing recovery");
        let mut stage = self.later_crashes.remove(&level).unwrap_or_default();
        for (episode, accepted) in &stage.floor_wrecks {
            self.keep_accepted(episode, accepted.clone(), usize::MAX);
        }
        let floor_size = wrecks.iter().take_while(|wreck| self.is_in_floor(wreck)).count();
        if !std::mem::replace(&mut stage.is_planned, true) {
            self.floors.part(RECOVERIES, None).required += floor_size as u64;
        }

        let before = (self.checker.tally.explored, self.checker.tally.rejected);
        let (limit, mut next) = (self.checker.limit, 0);
        while next < wrecks.len() {
            let size = batch_size(self.longest_recovery);
            let size = if next < floor_size && self.must_stretch(&[RECOVERIES, STATES]) {
                size.min(floor_size - next)
            } else if self.can_go_on() {
                size.min(self.budget.share().div_ceil(STATES_PER_RUN[0]) as usize)
            } else {
                break;
            };
            let batch = &wrecks[next..wrecks.len().min(next + size)];
            let recordings = self.checker.in_time(batch, |worker, wreck| {
                worker.record_recovery(&wreck.exhibit, Mode::Plain, limit)
            })?;
            for (wreck, recording) in batch.iter().zip(recordings) {
                self.note_recovery(&recording);
                let episode = Episode::recovery(Timeline::new(recording.trace)?, None, wreck);
                self.crash_recovery(&mut stage, &episode, next < floor_size, wrecks.len() - next)?;
                next += 1;
            }
        }
        stage.explored += self.checker.tally.explored - before.0;
        stage.has_rejected |= self.checker.tally.rejected > before.1;
        if !self.budget.is_floor_only {
            self.report_later_crashes(&stage, wrecks.len(), level);
        }
        self.later_crashes.insert(level, stage);
        Ok(())
    }

    /// Crashes the recovery `episode`. It shares the budget with so many `remaining` recoveries.
    fn crash_recovery(
        &mut self,
        stage: &mut LaterCrashes,
        episode: &Arc<Episode>,
        is_in_floor: bool,
        remaining: usize,
    ) -> Result<(), Error> {
        let Some(key) = episode.after.as_ref().map(|wreck| wreck.exhibit.key()) else {
            return Ok(());
        };
        let stretches = is_in_floor && self.must_stretch(&[RECOVERIES, STATES]);
        let is_new_to_floor = stage.recorded.insert(key) && is_in_floor;
        self.floors.part(RECOVERIES, None).tried += u64::from(is_new_to_floor);
        let timeline = &episode.timeline;
        if !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Ok(());
        }
        stage.crashed.insert(key);
        let focus = self.aim.recovery(timeline);
        let durability = Durability::new(timeline, self.checker.terms.rules);
        let floor = match is_new_to_floor {
            true => Floor::new(&durability, &focus, &mut self.covered_in_recovery),
            false => Floor::default(),
        };
        let floor_states = self.list_floor(episode, &durability, &focus, &floor);
        let floor_size = floor_states.keys.len() as u64 + floor_states.unlisted;
        let needed = match stretches {
            true => floor_size - self.count_judged(episode, &floor_states),
            false => 0,
        };
        let (novel, share) = (stage.ways.insert(timeline.behaviour()), self.budget.share());
        let fair = (share / remaining as u64).max(if novel { share / NOVEL_DIVISOR } else { 0 });
        let states = fair.clamp(STATES_PER_RUN[0], STATES_PER_RUN[1]).min(share);
        let states = states.max(needed.min(self.budget.limit()));

        let judged = self.checker.tally.judged;
        let mut diagnosis = self.probe(episode, &focus, &floor, states, novel);
        for finding in &diagnosis.findings {
            let id = findings::later_id(&finding.id, episode.was_lied_to());
            if !self.found.contains(&id)
                && !self.may_be_known(finding)
                && let Some(wreck) = self.confirmed(episode, finding, diagnosis.stopped.is_some())
            {
                let intact = findings::last_intact(&mut self.checker, episode, &wreck.crash);
                let check = findings::of_later_crash(id, &wreck, finding, &diagnosis, &intact);
                self.report(self.allow_for_expectations(check, finding), &Witness::Crash(wreck));
            }
        }
        self.budget.spend((self.checker.tally.judged - judged).max(u64::from(share > 0)));
        let tried = self.count_judged(episode, &floor_states);
        let part = self.floors.part(STATES, Some(1));
        (part.required, part.tried) = (part.required + floor_size, part.tried + tried);
        if diagnosis.coverage.is_exhaustive() {
            stage.exhausted.insert(key);
        }
        let accepted = std::mem::take(&mut diagnosis.accepted);
        if self.budget.is_floor_only && floor_size > 0 {
            stage.floor_wrecks.push((Arc::clone(episode), accepted.clone()));
        }
        let most = WRECKS_PER_RUN[usize::from(novel)].max(floor_size as usize);
        self.keep_accepted(episode, accepted, most);
        self.resume_after(diagnosis.stopped)
    }

    fn report_later_crashes(&mut self, stage: &LaterCrashes, available: usize, level: u32) {
        self.checker.rest();
        let (voice, id) = (self.voice, format!("recovery/crashes/{}", level + 1));
        let [recorded, crashed] = [&stage.recorded, &stage.crashed].map(|keys| keys.len() as u64);
        voice.count("recoveries_recorded_count", recorded);
        voice.count("recoveries_crashed_count", crashed);
        let subject = match level {
            1 => "a second crash".to_owned(),
            _ => format!("crash {} in a row", level + 1),
        };
        let available = recorded.max(available as u64);
        let more = match recorded < available {
            true => format!(". Raise {} for more", self.tightest_limit()),
            false => String::new(),
        };
        // The floor decides whether a stage that tried nothing stands in the way of a pass.
        let untried = if available == 0 {
            format!("there is no new state that passes, to try {subject}")
        } else if recorded == 0 {
            format!("the budget had nothing left for {subject}{more}")
        } else if crashed == 0 {
            let states = counted(recorded, "state");
            format!("the recovery changed nothing in any of {states}, so {subject} can do no more")
        } else {
            let text = format!(
                "{subject}, in {} of the {available} that could be recorded. {crashed} changed \
                 the data, in {}, with every state tried for {} of them{more}",
                counted(recorded, "recovery"),
                counted(stage.ways.len() as u64, "distinct way"),
                stage.exhausted.len(),
            );
            voice.note("explored", text);
            if !stage.has_rejected && self.checker.tally.flakes.is_empty() {
                let states = counted(stage.explored, "new state");
                let message = format!("the recovery loses nothing to {subject}: {states} checked");
                voice.say(&id, Status::Pass, message);
            }
            if self.checker.tally.classes.is_empty() {
                let text = "the check does not say whether work was committed or rolled back, so \
                            a crashed recovery is not compared with an undisturbed one";
                voice.note("scope", text);
            }
            return;
        };
        voice.say(&id, Status::Skipped, untried);
    }
}
