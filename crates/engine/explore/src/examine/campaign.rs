//! The faults of one stage: those still to be tried, and what came of the rest.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use brownout_model::{Fault, FaultKind, Firing};

use super::Examination;
use crate::episode::{ExhibitKey, Wreck};
use crate::outcome::Rejection;
use crate::voice::{counted, some_of};
use crate::{Error, Remark, Status, findings};

/// A batch is chosen from this many times its size.
const LOOKAHEAD: usize = 4;
/// The fewest and the most new states for the crashes of one run.
const STATES_PER_RUN: [u64; 2] = [3, 500];

/// How many runs to make at once, if the longest is known to have `operations`. That bounds their
/// memory. It does not depend on the number of cores, so no result does.
pub(super) fn batch_size(operations: Option<usize>) -> usize {
    operations.map_or(2, |operations| (100_000 / operations.max(1)).clamp(1, 32))
}

#[derive(Clone)]
pub(super) struct Attempt {
    pub(super) fault: Fault,
    pub(super) site: u64,
    /// Whether it is the first of its site.
    pub(super) leads: bool,
    /// Whether it belongs to the coverage floor.
    pub(super) is_required: bool,
    /// For a fault in a recovery, what that recovers from.
    pub(super) wreck: Option<Arc<Wreck>>,
}

impl Attempt {
    fn key(&self) -> (Fault, Option<ExhibitKey>) {
        (self.fault.clone(), self.wreck.as_ref().map(|wreck| wreck.exhibit.key()))
    }

    /// The id of a finding that it leads to.
    pub(super) fn id(&self) -> String {
        let lied_to = self.wreck.as_ref().is_some_and(|wreck| wreck.episode.was_lied_to());
        findings::fault_id(&self.fault, self.wreck.is_some(), lied_to)
    }
}

#[derive(Default)]
pub(super) struct Campaign {
    /// What its part of the floor counts.
    pub(super) unit: String,
    queue: VecDeque<Attempt>,
    /// How many of the queue and of the batch in hand lead.
    leaders: u64,
    sites: HashSet<u64>,
    /// Those that have been tried, or are like one that failed.
    reached: HashSet<u64>,
    /// The faults that have fired, each with the state that its recovery started from.
    fired: HashSet<(Fault, Option<ExhibitKey>)>,
    /// How many of the faults the program answered with a failure.
    reported: u64,
    unfired: Vec<String>,
    findings: u64,
    /// Whether any fault was passed over because one like it had failed.
    passed_over: bool,
    /// The sites that the floor requires and that are still to be tried.
    required: HashSet<u64>,
    /// How many states it has explored and rejected.
    states: (u64, u64),
}

impl Campaign {
    pub(super) fn new(unit: String) -> Self {
        Self { unit, ..Self::default() }
    }

    /// Replaces the faults that are still to be tried. Those that are required come first, with any
    /// that an earlier pass required and did not try.
    pub(super) fn refill(
        &mut self,
        mut attempts: Vec<Attempt>,
        sites: impl IntoIterator<Item = u64>,
    ) {
        let mut left_over = self.required.clone();
        for attempt in &mut attempts {
            attempt.is_required |= left_over.remove(&attempt.site);
            self.required.extend(attempt.is_required.then_some(attempt.site));
        }
        attempts.sort_by_key(|attempt| !attempt.is_required);
        self.leaders = attempts.iter().filter(|attempt| attempt.leads).count() as u64;
        self.queue = attempts.into();
        self.sites.extend(sites);
    }

    /// Notes that `attempt` has had all that the floor asks of it.
    pub(super) fn note_covered(&mut self, attempt: &Attempt) {
        if attempt.is_required {
            self.required.remove(&attempt.site);
        }
    }

    pub(super) fn has_fired(&self, attempt: &Attempt) -> bool {
        self.fired.contains(&attempt.key())
    }

    /// Up to `size` attempts, which may have to be `only_required` ones. None is like one that has
    /// been `found` to fail, and no two leaders are alike.
    fn next_batch(
        &mut self,
        size: usize,
        only_required: bool,
        found: &HashSet<String>,
    ) -> Vec<Attempt> {
        let (mut batch, mut waiting, mut ids) = (Vec::new(), Vec::new(), HashSet::new());
        while batch.len() < size && waiting.len() < LOOKAHEAD * size {
            if only_required && !self.queue.front().is_some_and(|next| next.is_required) {
                break;
            }
            let Some(attempt) = self.queue.pop_front() else { break };
            let id = attempt.id();
            if found.contains(&id) {
                self.leaders -= u64::from(attempt.leads);
                self.reached.insert(attempt.site);
                self.passed_over = true;
                self.note_covered(&attempt);
            } else if ids.insert(id) || !attempt.leads {
                batch.push(attempt);
            } else {
                waiting.push(attempt);
            }
        }
        waiting.into_iter().rev().for_each(|attempt| self.queue.push_front(attempt));
        batch
    }

    /// Takes in that `attempt` was made. Says whether its fault fired.
    pub(super) fn note(
        &mut self,
        attempt: &Attempt,
        firing: Option<Firing>,
        reported: bool,
    ) -> bool {
        self.leaders -= u64::from(attempt.leads);
        let Some(Firing { recurs }) = firing else {
            self.unfired.push(findings::fault_call(&attempt.fault));
            return false;
        };
        self.reached.insert(attempt.site);
        self.reported += u64::from(self.fired.insert(attempt.key()) & reported);
        // A program is right to try an interrupted call for ever.
        if recurs && !attempt.fault.lasting && attempt.fault.kind != FaultKind::Eintr {
            let lasting = Attempt {
                fault: Fault { lasting: true, ..attempt.fault.clone() },
                wreck: attempt.wreck.clone(),
                is_required: false,
                ..*attempt
            };
            self.leaders += u64::from(attempt.leads);
            // A leader's waits only until each site has had a turn.
            let ahead =
                self.queue.iter().take(self.sites.len()).take_while(|other| other.leads).count();
            let required = self.queue.partition_point(|other| other.is_required);
            self.queue.insert(
                if attempt.leads { ahead.max(required) } else { self.queue.len() },
                lasting,
            );
        }
        true
    }

    pub(super) fn note_finding(&mut self) {
        self.findings += 1;
    }

    /// Whether, with `left` states, each site can have a turn even if every run is crashed.
    pub(super) fn is_affluent(&self, left: u64) -> bool {
        left > self.leaders * (1 + STATES_PER_RUN[0])
    }

    /// How many of the states that are `left` the crashes of `attempt` may have. Leaders share two thirds.
    pub(super) fn allowance(&self, attempt: &Attempt, left: u64) -> u64 {
        let fair = if attempt.leads {
            left * 2 / 3 / (self.leaders + 1)
        } else {
            left / (self.queue.len() as u64 + 1)
        };
        fair.clamp(STATES_PER_RUN[0], STATES_PER_RUN[1]).min(left)
    }
}

/// Takes a run that went past the recorder's limits under a fault for what it is: one that does not end.
pub(super) fn unless_runaway<T>(
    step: &'static str,
    result: Result<T, Error>,
) -> Result<Result<T, Rejection>, Error> {
    match result {
        Err(Error::Runaway { limit, .. }) => {
            Ok(Err(Rejection::by(step, format!("it went on past {limit}"))))
        }
        result => result.map(Ok),
    }
}

impl Examination<'_> {
    /// Tries the faults of `campaign` in batches of up to `size()`, for as long as the floor needs
    /// them or the stage's share lasts. `try_batch` tries one batch.
    pub(super) fn run_campaign(
        &mut self,
        campaign: &mut Campaign,
        size: impl Fn(&Self) -> usize,
        mut try_batch: impl FnMut(&mut Self, &mut Campaign, &[Attempt]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let before = (self.checker.tally.explored, self.checker.tally.rejected);
        loop {
            let stretches = campaign.queue.front().is_some_and(|next| next.is_required)
                && self.must_stretch(&[&campaign.unit]);
            let room = match stretches {
                true => self.floors.shortfall(&campaign.unit).min(self.budget.limit()),
                false if self.can_go_on() => self.budget.share(),
                false => break,
            };
            let size = size(self).min(usize::try_from(room).unwrap_or(usize::MAX));
            let required = campaign.required.len();
            let batch = campaign.next_batch(size, stretches, &self.found);
            let result = try_batch(self, campaign, &batch);
            self.floors.part(&campaign.unit, None).tried +=
                (required - campaign.required.len()) as u64;
            result?;
            if batch.is_empty() && !stretches {
                break;
            }
        }
        campaign.states.0 += self.checker.tally.explored - before.0;
        campaign.states.1 += self.checker.tally.rejected - before.1;
        Ok(())
    }

    /// Whether the budget still has a state for `attempt`.
    pub(super) fn has_room_for(&self, attempt: &Attempt) -> bool {
        (if attempt.is_required { self.budget.limit() } else { self.budget.share() }) > 0
    }

    /// Says what came of the faults in `subject`, as the check `id`.
    pub(super) fn report_campaign(&mut self, campaign: &Campaign, id: &str, subject: &str) {
        self.checker.rest();
        let (voice, (states, rejected), fired) =
            (self.voice, campaign.states, campaign.fired.len() as u64);
        let (sites, reached, unfired) = (
            campaign.sites.len() as u64,
            campaign.reached.len() as u64,
            campaign.unfired.len() as u64,
        );
        for (name, value) in [
            ("faults_fired_count", fired),
            ("faults_reported_count", campaign.reported),
            ("faults_unfired_count", unfired),
            ("fault_sites_count", sites),
            ("fault_sites_reached_count", reached),
        ] {
            voice.count(name, value);
        }
        if sites == 0 && self.checker.has_ended() {
            self.is_starved = true;
            return voice.say(
                id,
                Status::Skipped,
                format!("no time was left for faults in {subject}"),
            );
        }
        if sites == 0 {
            return voice.say(
                id,
                Status::Skipped,
                format!("{subject} makes no call that these faults can strike"),
            );
        }
        let is_starved = reached < sites && !self.can_go_on();
        self.is_starved |= is_starved;
        let (voice, tally) = (self.voice, &self.checker.tally);
        let more = if is_starved {
            format!(". Raise {} for more", self.tightest_limit())
        } else {
            String::new()
        };
        let faults = counted(fired, "fault");
        voice.note("injected", format!("{faults} into {subject}, at {reached} of {sites} sites. It failed loudly at {}{more}", campaign.reported));
        if unfired > 0 {
            let message = format!(
                "{} never fired, because the call did not come again",
                counted(unfired, "fault")
            );
            voice.remark(
                Remark::new(format!("{id}/unfired"), Status::Skipped, message)
                    .note("calls", some_of(&campaign.unfired)),
            );
        }
        if fired == 0 && !campaign.passed_over {
            // The floor decides whether a budget that ended first stands in the way of a pass.
            let (status, remedy) = match unfired {
                0 => (Status::Skipped, format!("Raise {}", self.tightest_limit())),
                _ => (Status::CouldNotRun, "Make it do the same each time that it runs".to_owned()),
            };
            voice.say(id, status, format!("no fault fired in {subject}. {remedy}"));
        } else if campaign.findings == 0 && tally.flakes.is_empty() {
            let besides = if campaign.passed_over { " unlike those reported above" } else { "" };
            let besides = if is_starved {
                format!("{besides}, with {} sites left untried", sites - reached)
            } else {
                besides.to_owned()
            };
            let how = match (states, rejected) {
                (0, _) => "every state that they left had been checked already".to_owned(),
                (_, 0) => format!("{} checked", counted(states, "new state")),
                _ => format!(
                    "of {}, {rejected} fail for causes that are reported above",
                    counted(states, "new state")
                ),
            };
            voice.say(
                id,
                Status::Pass,
                format!("{subject} loses nothing to {faults}{besides}: {how}"),
            );
        }
    }
}
