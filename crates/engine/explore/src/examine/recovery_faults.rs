//! Recovers from crashes with one fault at a time.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_model::{Crash, Fault, FaultKind, Firing, Mode, Timeline};
use xxhash_rust::xxh3::xxh3_64;

use super::Examination;
use super::aim::Aim;
use super::campaign::{Attempt, Campaign, batch_size, unless_runaway};
use super::planner::{Planned, Stability, plan};
use crate::checking::has_passed;
use crate::episode::{Episode, Witness, Wreck};
use crate::outcome::{Judgement, Rejection};
use crate::worker::{Trial, Worker};
use crate::{Error, findings};

/// What the two parts of this stage's floor count.
const UNIT: &str = "faults in recovery";
const SURVEYS: &str = "recoveries searched for faults";
/// States are surveyed this many at a time.
const BATCH: usize = 32;
/// One state is surveyed for this many of the budget, and surveys take at most this fraction of the time.
const SURVEY_DIVISOR: u32 = 4;
const MOST_ATTEMPTS: u64 = 100_000;
/// A fault strikes a threaded program a little differently each time, so a failure has this many
/// chances to happen again.
pub const CONFIRMATIONS: u32 = 3;

/// Recovers from `wreck` with `fault`. What does not end is all that is said of it.
pub fn try_fault(
    worker: &mut dyn Worker,
    wreck: &Wreck,
    fault: &Fault,
    limit: Duration,
) -> Result<Result<Trial, Rejection>, Error> {
    unless_runaway("recovery", worker.recover_with_fault(&wreck.exhibit, fault, limit))
}

/// The faults for a recovery from `wreck`, and a hash of the way that it goes.
fn survey(
    worker: &mut dyn Worker,
    wreck: &Wreck,
    kinds: &[FaultKind],
    aim: &Aim,
    limit: Duration,
) -> Result<(Vec<Planned>, u64), Error> {
    let (tree, first) =
        (&wreck.exhibit.tree, worker.record_recovery(&wreck.exhibit, Mode::Survey, limit)?);
    let all_known = first
        .sightings
        .iter()
        .filter_map(|seen| seen.path.as_ref())
        .all(|(path, _)| tree.lookup(path.as_bytes()).is_some());
    let second = (!all_known)
        .then(|| worker.record_recovery(&wreck.exhibit, Mode::Survey, limit))
        .transpose()?;
    let stability = Stability::new(
        tree,
        &first.sightings,
        second.as_ref().map_or(&first.sightings, |second| &second.sightings),
    );
    let timeline = Timeline::new(first.trace)?;
    let planned = plan(&first.sightings, &stability, kinds, aim.calls(&timeline, false), 0);
    let sites: BTreeSet<u64> =
        planned.iter().map(|planned| planned.site).chain([timeline.behaviour()]).collect();
    Ok((planned, xxh3_64(&sites.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<u8>>())))
}

impl Examination<'_> {
    /// Injects faults into recoveries from `wrecks`, which `level` crashes left. Those recoveries are `crashed` too, if asked.
    pub(super) fn recovery_faults(
        &mut self,
        wrecks: &[Arc<Wreck>],
        level: u32,
        crashed: bool,
    ) -> Result<(), Error> {
        self.begin_stage();
        let (id, subject) = match level {
            1 => ("recovery/faults".to_owned(), "the recovery".to_owned()),
            _ => (format!("recovery/faults/{level}"), format!("the recovery from {level} crashes")),
        };
        let known = self.campaigns.remove(&id);
        if wrecks.is_empty() && known.is_none() {
            if !self.budget.is_floor_only {
                let message =
                    format!("there is no new state that passes, to try faults in {subject}");
                self.voice.say(&id, crate::Status::Skipped, message);
            }
            return Ok(());
        }
        self.checker.announce("injecting faults into recovery");
        let is_first_pass = known.is_none();
        let mut campaign = known.unwrap_or_else(|| Campaign::new(UNIT.to_owned()));
        self.plan_recoveries(&mut campaign, wrecks, crashed, is_first_pass)?;
        let (limit, size) = (self.checker.limit, |this: &Self| batch_size(this.longest_recovery));
        self.run_campaign(&mut campaign, size, |this, campaign, batch| {
            let cases: Vec<(&Attempt, &Arc<Wreck>)> = batch
                .iter()
                .filter_map(|attempt| Some((attempt, attempt.wreck.as_ref()?)))
                .collect();
            let trials = this.checker.in_time(&cases, |worker, (attempt, wreck)| {
                try_fault(worker, wreck, &attempt.fault, limit)
            })?;
            for ((attempt, wreck), trial) in cases.into_iter().zip(trials) {
                if !this.has_room_for(attempt) {
                    break;
                }
                this.budget.spend(1);
                if let Ok(trial) = &trial {
                    this.note_recovery(&trial.recording);
                }
                let passed = this.assess_trial(campaign, attempt, wreck, trial)?;
                let is_tried = match passed.filter(|_| crashed) {
                    Some(episode) => this.crash_faulted_recovery(&episode, campaign, attempt)?,
                    None => true,
                };
                if is_tried {
                    campaign.note_covered(attempt);
                }
            }
            Ok(())
        })?;
        if !self.budget.is_floor_only {
            self.report_campaign(&campaign, &id, &subject);
        }
        self.campaigns.insert(id, campaign);
        Ok(())
    }

    /// Crashes a recovery that a fault has struck, if that is worth its states. Says whether its
    /// floor was covered.
    fn crash_faulted_recovery(
        &mut self,
        episode: &Arc<Episode>,
        campaign: &mut Campaign,
        attempt: &Attempt,
    ) -> Result<bool, Error> {
        // Each site has its turn before states are spent on crashing. But a lie shows in no other way.
        let (lies, timeline) = (attempt.fault.kind.lies(), &episode.timeline);
        let is_worth_it = lies || campaign.is_affluent(self.budget.share());
        if !is_worth_it || !timeline.ops().any(|op| timeline.changes_tree(op)) {
            return Ok(true);
        }
        let allowance = campaign.allowance(attempt, self.budget.share());
        let attempt = Attempt { is_required: attempt.is_required && lies, ..attempt.clone() };
        self.crash_faulted(episode, self.aim.recovery(timeline), allowance, campaign, &attempt)
    }

    /// Each site comes first, then each site in each way that a recovery can go, and then the repeats.
    fn plan_recoveries(
        &mut self,
        campaign: &mut Campaign,
        wrecks: &[Arc<Wreck>],
        crashed: bool,
        is_first_pass: bool,
    ) -> Result<(), Error> {
        // A lie shows only if the power fails after it.
        let kinds: Vec<FaultKind> = self
            .plan
            .exploring
            .inject
            .iter()
            .copied()
            .filter(|kind| crashed || !kind.lies())
            .collect();
        let floor_size = match is_first_pass {
            true => wrecks.iter().take_while(|wreck| self.is_in_floor(wreck)).count(),
            false => 0,
        };
        self.floors.part(SURVEYS, None).required += floor_size as u64;
        let (aim, limit) = (self.aim.clone(), self.checker.limit);
        let room = self.budget.share().min(MOST_ATTEMPTS) as usize;
        let until = self.checker.deadline.map(|deadline| {
            Instant::now() + deadline.saturating_duration_since(Instant::now()) / SURVEY_DIVISOR
        });
        let mut attempts: Vec<((bool, usize, usize), Attempt)> = Vec::new();
        let mut by_way: HashMap<(u64, u64, usize), usize> = HashMap::new();
        let mut by_site: HashMap<(u64, usize), usize> = HashMap::new();
        let (mut sites, mut required, mut next) = (HashSet::new(), 0, 0);
        loop {
            let stretches = next < floor_size && self.must_stretch(&[SURVEYS]);
            let last = match stretches {
                true => floor_size,
                false if has_passed(until) => break,
                false => wrecks.len().min(room.div_ceil(SURVEY_DIVISOR as usize)),
            };
            let Some(batch) = wrecks.get(next..last.min(next + BATCH)).filter(|_| next < last)
            else {
                break;
            };
            let surveys = self.checker.share_out(
                batch,
                || !stretches && has_passed(until),
                |worker, wreck| survey(worker, wreck, &kinds, &aim, limit),
            );
            for (wreck, (planned, way)) in batch.iter().zip(surveys.into_prefix()?) {
                let is_in_floor = next < floor_size;
                self.floors.part(SURVEYS, None).tried += u64::from(is_in_floor);
                next += 1;
                for Planned { fault, site, rank, is_required } in planned {
                    let round = rank
                        + *by_way
                            .entry((site, way, rank))
                            .and_modify(|count| *count += 1)
                            .or_insert(0);
                    let turn =
                        *by_site.entry((site, round)).and_modify(|count| *count += 1).or_insert(0);
                    sites.insert(site);
                    let is_required =
                        is_required && is_in_floor && self.required_recovery_sites.insert(site);
                    required += usize::from(is_required);
                    let wreck = Some(Arc::clone(wreck));
                    let attempt = Attempt { fault, site, leads: round == 0, is_required, wreck };
                    // A fault of the floor is repeated only to crash its recovery.
                    if crashed || !campaign.has_fired(&attempt) {
                        attempts.push(((!is_required, round, turn), attempt));
                    }
                }
            }
            attempts.sort_by_key(|(turn, _)| *turn);
            attempts.truncate(required + 2 * room);
        }
        self.floors.part(UNIT, Some(1)).required += required as u64;
        campaign.refill(attempts.into_iter().map(|(_, attempt)| attempt).collect(), sites);
        Ok(())
    }

    /// Reports what `trial` did wrong. Returns its recovery if the fault fired and all was well.
    fn assess_trial(
        &mut self,
        campaign: &mut Campaign,
        attempt: &Attempt,
        wreck: &Arc<Wreck>,
        trial: Result<Trial, Rejection>,
    ) -> Result<Option<Arc<Episode>>, Error> {
        let (firing, reported, judgement) = match &trial {
            Ok(trial) => (trial.recording.firing, trial.reported, trial.judgement.clone()),
            Err(runaway) => {
                (Some(Firing { recurs: false }), false, Judgement::from(runaway.clone()))
            }
        };
        if !self.take_in(campaign, attempt, firing, reported) {
            return Ok(None);
        }
        let is_news = !self.found.contains(&attempt.id());
        let rejection = match judgement.against(wreck.class.as_ref()) {
            Some(rejection) if is_news && !self.recurs(wreck, &attempt.fault, &rejection)? => {
                return Ok(None);
            }
            rejection => rejection,
        };
        self.checker.tally.judged += 1;
        self.checker.tally.add_explored(&Judgement { rejection: rejection.clone(), ..judgement });
        let episode = trial.ok().map(|trial| Timeline::new(trial.recording.trace)).transpose()?;
        let episode =
            episode.map(|timeline| Episode::recovery(timeline, Some(attempt.fault.clone()), wreck));
        let Some(rejection) = rejection else { return Ok(episode) };
        if !is_news {
            return Ok(None);
        }
        let at_end = |episode: &Arc<Episode>| {
            findings::last_intact(
                &mut self.checker,
                episode,
                &Crash { point: episode.timeline.end(), lost: Vec::new() },
            )
        };
        let intact = episode.as_ref().filter(|_| !rejection.is_hang()).map(at_end);
        let story = findings::Trouble {
            wreck,
            fault: &attempt.fault,
            timeline: episode.as_ref().map(|episode| &*episode.timeline),
            reported,
        };
        let check = findings::of_recovery(attempt.id(), story, &rejection, intact);
        self.report_fault(
            campaign,
            check,
            &Witness::Recovery(Arc::clone(wreck), attempt.fault.clone()),
        );
        Ok(None)
    }

    /// Whether `fault` does its harm again, with nothing else running and more time.
    fn recurs(
        &mut self,
        wreck: &Wreck,
        fault: &Fault,
        rejection: &Rejection,
    ) -> Result<bool, Error> {
        let limit = self.checker.limit.saturating_mul(2);
        for _ in 0..if rejection.is_hang() { 1 } else { CONFIRMATIONS } {
            // With no time left for another try, harm that was seen once stands.
            let Ok(worker) = self.checker.worker() else { return Ok(!rejection.is_hang()) };
            let trial = try_fault(worker, wreck, fault, limit)?;
            if trial.map_or(true, |trial| trial.judgement.against(wreck.class.as_ref()).is_some()) {
                return Ok(true);
            }
        }
        // One that ends when it is given longer was only slow.
        self.checker.tally.flakes.extend((!rejection.is_hang()).then(|| rejection.clone()));
        Ok(false)
    }
}
