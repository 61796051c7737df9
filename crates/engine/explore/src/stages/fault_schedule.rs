//! Schedules the faults of one stage: which to inject next, and what the earlier ones did.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use brownout_model::{Fault, FaultHit, FaultKind};

use super::Explorer;
use crate::check_result::Rejection;
use crate::execution::{CheckInputKey, CrashState};
use crate::reporter::{abbreviated_list, pluralize};
use crate::{Error, Remark, Status, findings};

/// While filling a batch, at most this many times its size in faults may be postponed.
const LOOKAHEAD: usize = 4;
/// The minimum and maximum number of new crash states to check for one run with a fault.
const STATES_PER_RUN: [u64; 2] = [3, 500];

/// How many runs to record in one batch, given the number of `operations` in the longest run so
/// far. This bounds memory use. It does not depend on the number of cores, so neither do the
/// results.
pub(super) fn batch_size(operations: Option<usize>) -> usize {
    operations.map_or(2, |operations| (100_000 / operations.max(1)).clamp(1, 32))
}

/// A fault that is scheduled to be injected into one run of the workload or of a recovery.
#[derive(Clone)]
pub(super) struct ScheduledFault {
    pub(super) fault: Fault,
    pub(super) site_id: u64,
    /// Whether this is the first fault for its site, rather than a repeat.
    pub(super) is_first_at_site: bool,
    /// Whether the coverage floor requires this fault.
    pub(super) is_required: bool,
    /// The crash state that the recovery starts from. `None` for a fault in the workload.
    pub(super) crash_state: Option<Arc<CrashState>>,
}

impl ScheduledFault {
    fn key(&self) -> (Fault, Option<CheckInputKey>) {
        (self.fault.clone(), self.crash_state.as_ref().map(|state| state.input.key()))
    }

    /// The id that a finding caused by this fault would have.
    pub(super) fn finding_id(&self) -> String {
        let after_lying_sync =
            self.crash_state.as_ref().is_some_and(|state| state.execution.has_lying_sync());
        findings::fault_id(&self.fault, self.crash_state.is_some(), after_lying_sync)
    }
}

/// The queue of faults that one stage has still to inject, and the results of those already
/// injected.
#[derive(Default)]
pub(super) struct FaultSchedule {
    /// The name of this stage's part of the coverage floor.
    pub(super) unit: String,
    queue: VecDeque<ScheduledFault>,
    /// How many faults in the queue and the current batch are the first for their site.
    first_faults_left: u64,
    sites: HashSet<u64>,
    /// The sites that have been tried, or skipped because a similar fault already has a finding.
    tried_sites: HashSet<u64>,
    /// The faults that have fired, each with the state that its recovery started from.
    fired: HashSet<(Fault, Option<CheckInputKey>)>,
    /// How many faults the program reported by failing.
    reported_errors: u64,
    /// Descriptions of the faults whose call was never made.
    unfired: Vec<String>,
    findings: u64,
    /// Whether any fault was skipped because a similar fault already has a finding.
    has_skipped: bool,
    /// The sites that the coverage floor requires and that have not been tried yet.
    required_sites: HashSet<u64>,
    /// The numbers of crash states that this stage has explored and rejected.
    states: (u64, u64),
}

impl FaultSchedule {
    pub(super) fn new(unit: String) -> Self {
        Self { unit, ..Self::default() }
    }

    /// Replaces the queue. Faults that the coverage floor requires go first, including any that an
    /// earlier pass required but did not try.
    pub(super) fn refill(
        &mut self,
        mut attempts: Vec<ScheduledFault>,
        sites: impl IntoIterator<Item = u64>,
    ) {
        let mut left_over = self.required_sites.clone();
        for attempt in &mut attempts {
            attempt.is_required |= left_over.remove(&attempt.site_id);
            self.required_sites.extend(attempt.is_required.then_some(attempt.site_id));
        }
        attempts.sort_by_key(|attempt| !attempt.is_required);
        self.first_faults_left =
            attempts.iter().filter(|attempt| attempt.is_first_at_site).count() as u64;
        self.queue = attempts.into();
        self.sites.extend(sites);
    }

    /// Records that `attempt` has been tested as far as the coverage floor requires.
    pub(super) fn mark_covered(&mut self, attempt: &ScheduledFault) {
        if attempt.is_required {
            self.required_sites.remove(&attempt.site_id);
        }
    }

    pub(super) fn has_fired(&self, attempt: &ScheduledFault) -> bool {
        self.fired.contains(&attempt.key())
    }

    /// Takes up to `size` faults from the queue, skipping those whose finding is in `reported_ids`.
    /// A batch has at most one first fault for each finding id, since one finding makes the others
    /// redundant.
    fn next_batch(
        &mut self,
        size: usize,
        only_required: bool,
        reported_ids: &HashSet<String>,
    ) -> Vec<ScheduledFault> {
        let (mut batch, mut postponed, mut ids) = (Vec::new(), Vec::new(), HashSet::new());
        while batch.len() < size && postponed.len() < LOOKAHEAD * size {
            if only_required && !self.queue.front().is_some_and(|next| next.is_required) {
                break;
            }
            let Some(attempt) = self.queue.pop_front() else { break };
            let id = attempt.finding_id();
            if reported_ids.contains(&id) {
                self.first_faults_left -= u64::from(attempt.is_first_at_site);
                self.tried_sites.insert(attempt.site_id);
                self.has_skipped = true;
                self.mark_covered(&attempt);
            } else if ids.insert(id) || !attempt.is_first_at_site {
                batch.push(attempt);
            } else {
                postponed.push(attempt);
            }
        }
        postponed.into_iter().rev().for_each(|attempt| self.queue.push_front(attempt));
        batch
    }

    /// Records the result of injecting `attempt`, and returns whether its fault fired. If the call
    /// recurred, also schedules a persistent version of the fault.
    pub(super) fn record_result(
        &mut self,
        attempt: &ScheduledFault,
        hit: Option<FaultHit>,
        reported: bool,
    ) -> bool {
        self.first_faults_left -= u64::from(attempt.is_first_at_site);
        let Some(FaultHit { recurs }) = hit else {
            self.unfired.push(findings::describe_target(&attempt.fault));
            return false;
        };
        self.tried_sites.insert(attempt.site_id);
        self.reported_errors += u64::from(self.fired.insert(attempt.key()) & reported);
        // EINTR is never made persistent: a correct program may retry an interrupted call forever.
        if recurs && !attempt.fault.persistent && attempt.fault.kind != FaultKind::Eintr {
            let persistent = ScheduledFault {
                fault: Fault { persistent: true, ..attempt.fault.clone() },
                crash_state: attempt.crash_state.clone(),
                is_required: false,
                ..*attempt
            };
            self.first_faults_left += u64::from(attempt.is_first_at_site);
            // The persistent version of a site's first fault waits only until every site has had a
            // turn.
            let ahead = self
                .queue
                .iter()
                .take(self.sites.len())
                .take_while(|other| other.is_first_at_site)
                .count();
            let required = self.queue.partition_point(|other| other.is_required);
            self.queue.insert(
                if attempt.is_first_at_site { ahead.max(required) } else { self.queue.len() },
                persistent,
            );
        }
        true
    }

    pub(super) fn count_finding(&mut self) {
        self.findings += 1;
    }

    /// Whether `remaining` states are enough to give every site a fault and also crash each run.
    pub(super) fn can_afford_crashes(&self, remaining: u64) -> bool {
        remaining > self.first_faults_left * (1 + STATES_PER_RUN[0])
    }

    /// How many of the `remaining` states to spend on crashing the run of `attempt`. The first
    /// faults of all sites share two thirds of them.
    pub(super) fn state_allowance(&self, attempt: &ScheduledFault, remaining: u64) -> u64 {
        let fair = if attempt.is_first_at_site {
            remaining * 2 / 3 / (self.first_faults_left + 1)
        } else {
            remaining / (self.queue.len() as u64 + 1)
        };
        fair.clamp(STATES_PER_RUN[0], STATES_PER_RUN[1]).min(remaining)
    }
}

/// Converts the error for a run that exceeded the recorder's limits into a rejection. Under a
/// fault, such a run is taken to be an endless loop.
pub(super) fn limit_as_rejection<T>(
    step: &'static str,
    result: Result<T, Error>,
) -> Result<Result<T, Rejection>, Error> {
    match result {
        Err(Error::LimitExceeded { limit, .. }) => {
            Ok(Err(Rejection::new(step, format!("it kept running until it exceeded {limit}"))))
        }
        result => result.map(Ok),
    }
}

impl Explorer<'_> {
    /// Injects the faults of `schedule` by calling `try_batch` on batches of up to `size()`, for as
    /// long as the coverage floor needs them or the stage's share lasts.
    pub(super) fn run_schedule(
        &mut self,
        schedule: &mut FaultSchedule,
        size: impl Fn(&Self) -> usize,
        mut try_batch: impl FnMut(&mut Self, &mut FaultSchedule, &[ScheduledFault]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let before = (self.checker.counts.explored, self.checker.counts.rejected);
        loop {
            let exceeds_share = schedule.queue.front().is_some_and(|next| next.is_required)
                && self.must_exceed_share(&[&schedule.unit]);
            let room = match exceeds_share {
                true => self.floor.shortfall(&schedule.unit).min(self.budget.limit()),
                false if self.has_share_left() => self.budget.share(),
                false => break,
            };
            let size = size(self).min(usize::try_from(room).unwrap_or(usize::MAX));
            let required = schedule.required_sites.len();
            let batch = schedule.next_batch(size, exceeds_share, &self.reported_ids);
            let result = try_batch(self, schedule, &batch);
            self.floor.part(&schedule.unit, None).tried +=
                (required - schedule.required_sites.len()) as u64;
            result?;
            if batch.is_empty() && !exceeds_share {
                break;
            }
        }
        schedule.states.0 += self.checker.counts.explored - before.0;
        schedule.states.1 += self.checker.counts.rejected - before.1;
        Ok(())
    }

    /// Whether the budget still has a state for `attempt`.
    pub(super) fn has_budget_for(&self, attempt: &ScheduledFault) -> bool {
        (if attempt.is_required { self.budget.limit() } else { self.budget.share() }) > 0
    }

    /// Reports the results of injecting faults into `subject`, under the check `id`.
    pub(super) fn report_schedule(&mut self, schedule: &FaultSchedule, id: &str, subject: &str) {
        self.checker.clear_progress();
        let (reporter, (states, rejected), fired) =
            (self.reporter, schedule.states, schedule.fired.len() as u64);
        let (sites, reached, unfired) = (
            schedule.sites.len() as u64,
            schedule.tried_sites.len() as u64,
            schedule.unfired.len() as u64,
        );
        for (name, value) in [
            ("faults_fired_count", fired),
            ("faults_reported_count", schedule.reported_errors),
            ("faults_unfired_count", unfired),
            ("fault_sites_count", sites),
            ("fault_sites_reached_count", reached),
        ] {
            reporter.count(name, value);
        }
        if sites == 0 && self.checker.is_run_expired() {
            self.has_untried_sites = true;
            return reporter.report(
                id,
                Status::Skipped,
                format!("no time was left for faults in {subject}"),
            );
        }
        if sites == 0 {
            return reporter.report(
                id,
                Status::Skipped,
                format!("{subject} makes no call to which the chosen faults apply"),
            );
        }
        let has_untried_sites = reached < sites && !self.has_share_left();
        self.has_untried_sites |= has_untried_sites;
        let (reporter, counts) = (self.reporter, &self.checker.counts);
        let more = if has_untried_sites {
            format!(". Raise {} for more", self.tightest_limit())
        } else {
            String::new()
        };
        let faults = pluralize(fired, "fault");
        let text = format!(
            "{faults} into {subject}, at {reached} of {sites} sites. It reported an error for {} \
             of them{more}",
            schedule.reported_errors
        );
        reporter.note("injected", text);
        if unfired > 0 {
            let message = format!(
                "{} never fired, because the rerun did not make the targeted call",
                pluralize(unfired, "fault")
            );
            reporter.check(
                Remark::new(format!("{id}/unfired"), Status::Skipped, message)
                    .note("calls", abbreviated_list(&schedule.unfired)),
            );
        }
        if fired == 0 && !schedule.has_skipped {
            // If the budget ran out first, the coverage floor decides whether the run can still
            // pass.
            let (status, remedy) = match unfired {
                0 => (Status::Skipped, format!("Raise {}", self.tightest_limit())),
                _ => (Status::CouldNotRun, "Make it repeat the same calls on every run".to_owned()),
            };
            reporter.report(id, status, format!("no fault fired in {subject}. {remedy}"));
        } else if schedule.findings == 0 && counts.flakes.is_empty() {
            let qualifier =
                if schedule.has_skipped { " other than those reported above" } else { "" };
            let qualifier = if has_untried_sites {
                format!("{qualifier}, with {} sites left untried", sites - reached)
            } else {
                qualifier.to_owned()
            };
            let how = match (states, rejected) {
                (0, _) => "every resulting state had already been checked".to_owned(),
                (_, 0) => format!("{} checked", pluralize(states, "new state")),
                _ => format!(
                    "of {}, {rejected} fail for causes that are reported above",
                    pluralize(states, "new state")
                ),
            };
            reporter.report(
                id,
                Status::Pass,
                format!("{subject} survives {faults}{qualifier}: {how}"),
            );
        }
    }
}
