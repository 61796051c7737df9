//! Records recoveries, crashes them, and recovers again.

use std::collections::HashSet;
use std::sync::Arc;

use crate::{Error, Status, findings};
use brownout_model::{Mode, Timeline};

use super::Examination;
use super::campaign::batch_size;
use crate::episode::{Episode, Witness, Wreck};
use crate::voice::counted;

/// A recovery that goes a new way may have this fraction of the states that are left.
const NOVEL_DIVISOR: u64 = 6;
/// The fewest and the most new states for the crashes of one recovery.
const STATES_PER_RUN: [u64; 2] = [4, 2000];
/// How many states one hands on to the next round, if it goes an old way and if it goes a new one.
const WRECKS_PER_RUN: [usize; 2] = [4, 64];

impl Examination<'_> {
    /// Crashes the recoveries from `wrecks`, which `level` crashes left.
    pub(super) fn later_crashes(&mut self, wrecks: &[Arc<Wreck>], level: u32) -> Result<(), Error> {
        self.begin_stage();
        self.checker.announce("crashing recovery");
        let (limit, tally, findings) = (self.checker.limit, &self.checker.tally, self.found.len());
        let before = (tally.explored, tally.rejected);
        let (mut recorded, mut crashed, mut exhausted, mut ways) = (0, 0, 0, HashSet::new());
        while recorded < wrecks.len() && self.can_go_on() {
            let batch = &wrecks[recorded
                ..wrecks.len().min(
                    recorded
                        + batch_size(self.longest_recovery)
                            .min(self.purse.left().div_ceil(STATES_PER_RUN[0]) as usize),
                )];
            let recordings = self.checker.in_time(batch, |worker, wreck| {
                worker.record_recovery(&wreck.exhibit, Mode::Plain, limit)
            })?;
            for (wreck, recording) in batch.iter().zip(recordings) {
                if self.purse.left() == 0 {
                    break;
                }
                recorded += 1;
                self.note_recovery(&recording);
                let (timeline, judged) =
                    (Timeline::new(recording.trace)?, self.checker.tally.judged);
                if timeline.ops().any(|op| timeline.changes_tree(op)) {
                    let (novel, left) = (ways.insert(timeline.behaviour()), self.purse.left());
                    let fair = (left / (wrecks.len() - recorded + 1) as u64).max(if novel {
                        left / NOVEL_DIVISOR
                    } else {
                        0
                    });
                    let states = fair.clamp(STATES_PER_RUN[0], STATES_PER_RUN[1]).min(left);
                    crashed += 1;
                    exhausted += u64::from(self.crash_recovery(
                        &Episode::recovery(timeline, None, wreck),
                        states,
                        novel,
                    )?);
                    self.purse.spend((self.checker.tally.judged - judged).max(1));
                }
            }
        }
        self.checker.rest();
        let (voice, tally) = (self.voice, &self.checker.tally);
        let (id, states) = (
            format!("recovery/crashes/{}", level + 1),
            counted(tally.explored - before.0, "new state"),
        );
        voice.count("recoveries_recorded_count", recorded as u64);
        voice.count("recoveries_crashed_count", crashed);
        let subject = if level == 1 {
            "a second crash".to_owned()
        } else {
            format!("crash {} in a row", level + 1)
        };
        let more = if recorded < wrecks.len() {
            format!(". Raise {} for more", self.tightest_limit())
        } else {
            String::new()
        };
        if wrecks.is_empty() {
            voice.say(
                &id,
                Status::Skipped,
                format!("there is no new state that passes, to try {subject}"),
            );
        } else if recorded == 0 {
            voice.say(
                &id,
                Status::CouldNotRun,
                format!("the budget had nothing left for {subject}{more}"),
            );
        } else if crashed == 0 {
            voice.say(
                &id,
                Status::Skipped,
                format!(
                    "the recovery changed nothing in any of {}, so {subject} can do no more",
                    counted(recorded as u64, "state")
                ),
            );
        } else {
            let text = format!(
                "{subject}, in {} of the {} that could be recorded. {crashed} changed the data, in {}, with every state tried for {exhausted} of them{more}",
                counted(recorded as u64, "recovery"),
                wrecks.len(),
                counted(ways.len() as u64, "distinct way"),
            );
            voice.note("explored", text);
            if self.found.len() == findings && tally.flakes.is_empty() && tally.rejected == before.1
            {
                voice.say(
                    &id,
                    Status::Pass,
                    format!("the recovery loses nothing to {subject}: {states} checked"),
                );
            }
        }
        Ok(())
    }

    /// Says whether that took in every state that `episode` can leave.
    fn crash_recovery(
        &mut self,
        episode: &Arc<Episode>,
        states: u64,
        novel: bool,
    ) -> Result<bool, Error> {
        let mut diagnosis =
            self.probe(episode, self.aim.recovery(&episode.timeline), states, novel)?;
        for finding in &diagnosis.findings {
            let id = findings::later_id(&finding.id, episode.was_lied_to());
            if !self.found.contains(&id)
                && let Some(wreck) =
                    self.confirmed(episode, finding, diagnosis.stopped.is_some())?
            {
                let intact = if diagnosis.stopped.is_some() {
                    String::new()
                } else {
                    findings::last_intact(&mut self.checker, episode, &wreck.crash)?
                };
                self.report(
                    findings::of_later_crash(id, &wreck, finding, &diagnosis, &intact),
                    &Witness::Crash(wreck),
                );
            }
        }
        self.salvage(episode, &mut diagnosis, WRECKS_PER_RUN[usize::from(novel)]);
        diagnosis.stopped.map_or(Ok(diagnosis.coverage.is_exhaustive()), Err)
    }
}
