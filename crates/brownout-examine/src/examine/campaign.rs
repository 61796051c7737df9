//! The faults of one stage: those still to be tried, and what came of the rest.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use crate::{Error, Remark, Status, findings};
use brownout_model::{Fault, FaultKind, Firing};

use super::Examination;
use crate::checking::Tally;
use crate::episode::Wreck;
use crate::outcome::Rejection;
use crate::voice::{counted, some_of};

/// A batch is chosen from this many times its size.
const LOOKAHEAD: usize = 4;
/// The fewest and the most new states for the crashes of one run.
const STATES_PER_RUN: [u64; 2] = [3, 500];

/// How many runs to make at once, if the longest is known to have `operations`. That bounds their
/// memory. It does not depend on the number of cores, so no result does.
pub(super) fn batch_size(operations: Option<usize>) -> usize {
    operations.map_or(2, |operations| (100_000 / operations.max(1)).clamp(1, 32))
}

pub(super) struct Attempt {
    pub(super) fault: Fault,
    pub(super) site: u64,
    /// Whether it is the first of its site.
    pub(super) leads: bool,
    /// For a fault in a recovery, what that recovers from.
    pub(super) wreck: Option<Arc<Wreck>>,
}

impl Attempt {
    /// The id of a finding that it leads to.
    pub(super) fn id(&self) -> String {
        let lied_to = self.wreck.as_ref().is_some_and(|wreck| wreck.episode.was_lied_to());
        findings::fault_id(&self.fault, self.wreck.is_some(), lied_to)
    }
}

pub(super) struct Campaign {
    queue: VecDeque<Attempt>,
    /// How many of the queue and of the batch in hand lead.
    leaders: u64,
    sites: HashSet<u64>,
    /// Those that have been tried, or are like one that failed.
    reached: HashSet<u64>,
    fired: u64,
    /// How many of the faults the program answered with a failure.
    reported: u64,
    unfired: Vec<String>,
    findings: u64,
    /// Whether any fault was passed over because one like it had failed.
    passed_over: bool,
    /// How many states had been explored and rejected before it.
    before: (u64, u64),
}

impl Campaign {
    /// `sites` has those of `attempts`, and any that there is no room for.
    pub(super) fn new(attempts: Vec<Attempt>, sites: HashSet<u64>, tally: &Tally) -> Self {
        Self {
            leaders: attempts.iter().filter(|attempt| attempt.leads).count() as u64,
            queue: attempts.into(),
            sites,
            reached: HashSet::new(),
            fired: 0,
            reported: 0,
            unfired: Vec::new(),
            findings: 0,
            passed_over: false,
            before: (tally.explored, tally.rejected),
        }
    }

    /// Up to `size` attempts. None is like one that has been `found` to fail, and no two leaders are alike.
    pub(super) fn next_batch(&mut self, size: usize, found: &HashSet<String>) -> Vec<Attempt> {
        let (mut batch, mut waiting, mut ids) = (Vec::new(), Vec::new(), HashSet::new());
        while batch.len() < size && waiting.len() < LOOKAHEAD * size {
            let Some(attempt) = self.queue.pop_front() else { break };
            let id = attempt.id();
            if found.contains(&id) {
                self.leaders -= u64::from(attempt.leads);
                self.reached.insert(attempt.site);
                self.passed_over = true;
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
        self.fired += 1;
        self.reported += u64::from(reported);
        // A program is right to try an interrupted call for ever.
        if recurs && !attempt.fault.lasting && attempt.fault.kind != FaultKind::Eintr {
            let lasting = Attempt {
                fault: Fault { lasting: true, ..attempt.fault.clone() },
                wreck: attempt.wreck.clone(),
                ..*attempt
            };
            self.leaders += u64::from(attempt.leads);
            // A leader's waits only until each site has had a turn.
            let ahead =
                self.queue.iter().take(self.sites.len()).take_while(|other| other.leads).count();
            self.queue.insert(if attempt.leads { ahead } else { self.queue.len() }, lasting);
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
    /// Says what came of the faults in `subject`, as the check `id`.
    pub(super) fn report_campaign(&mut self, campaign: &Campaign, id: &str, subject: &str) {
        self.checker.rest();
        let (voice, tally) = (self.voice, &self.checker.tally);
        let (states, rejected) =
            (tally.explored - campaign.before.0, tally.rejected - campaign.before.1);
        let (sites, reached, unfired) = (
            campaign.sites.len() as u64,
            campaign.reached.len() as u64,
            campaign.unfired.len() as u64,
        );
        for (name, value) in [
            ("faults_fired_count", campaign.fired),
            ("faults_reported_count", campaign.reported),
            ("faults_unfired_count", unfired),
            ("fault_sites_count", sites),
            ("fault_sites_reached_count", reached),
        ] {
            voice.count(name, value);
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
        let faults = counted(campaign.fired, "fault");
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
        if campaign.fired == 0 && !campaign.passed_over {
            let remedy = if unfired > 0 {
                "Make it do the same each time that it runs".to_owned()
            } else {
                format!("Raise {}", self.tightest_limit())
            };
            voice.say(id, Status::CouldNotRun, format!("no fault fired in {subject}. {remedy}"));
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
