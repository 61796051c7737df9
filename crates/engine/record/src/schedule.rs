//! Decides which calls of a recording are paused, and for how long.
//!
//! A *hold* keeps a task inside a sync, as a slow disk would. A *delay* keeps a task from starting
//! a call that changes the data, as a busy processor would. Either lets the other tasks get ahead.
//!
//! The time for pauses is bounded. It is kept in separate pools, so that start-up and the repeats
//! of a loop cannot use up the time that a new call site needs. If a site still gets no useful
//! hold, the later recordings have a pool for it alone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use brownout_base::Seed;

use crate::sync_sites::{SiteStatus, SyncSite, SyncSiteCoverage};

/// The default for the longest hold of one sync.
pub const DEFAULT_MAX_HOLD: Duration = Duration::from_millis(250);
/// Time in which the other tasks wait for a processor is not charged to a pause. On a busy machine
/// the pauses may therefore last up to this many times longer.
const MAX_STRETCH: u32 = 3;
/// A timeout must be this many times the longest hold, so that pauses use about a quarter of it at
/// most.
const TIMEOUT_PER_HOLD: u32 = 80;
/// Pauses do not get shorter than this as their pool empties.
const MIN_PAUSE: Duration = Duration::from_millis(5);
/// From this many calls on, a call site gets a long pause each time that its count doubles.
const FIRST_DOUBLING: u32 = 16;
/// The size of [`PausePool::MissedSites`], as a percentage of the longest hold. It suffices for 80
/// sites whose holds all run to their end.
const MISSED_SITES_PERCENT: u32 = 4000;

/// Which of several paused tasks continues first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TaskOrder {
    /// The task that was paused last.
    #[default]
    LatestPause,
    /// The task that was created first. A task's descendants come before its younger siblings.
    OldestTask,
    /// An order of tasks and call sites that this seed decides.
    Shuffled(u64),
}

/// What a pause is charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PausePool {
    /// Holds of the chosen calls of each site, while an acknowledgement can follow.
    NewSites,
    /// Holds of the other calls, while an acknowledgement can follow.
    Repeats,
    /// Pauses while nothing can acknowledge: a server's start-up and shutdown, or a recovery.
    NoClient,
    /// The first hold of each site that had no useful hold in the earlier recordings.
    MissedSites,
    /// Delays while an acknowledgement can follow.
    Delays,
}

/// Whether a call is paused because it is a sync, or because it changes the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PauseKind {
    Hold,
    Delay,
}

/// The time that one pause may last.
#[derive(Clone, Copy)]
pub(crate) struct PauseGrant {
    pub(crate) kind: PauseKind,
    pub(crate) time: Duration,
    pub(crate) pool: PausePool,
    /// The site that counts as held if the pause is useful.
    pub(crate) tracked_site: Option<SyncSite>,
}

/// The pauses to make in one recording. The default makes none.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    max_hold: Duration,
    /// The size of each [`PausePool`], as a percentage of `max_hold`.
    pool_percents: [u32; 5],
    /// Which call of each site gets the long pause, counting from 1.
    chosen_call: u32,
    pub(crate) order: TaskOrder,
    /// Whether `order` is reversed. An order and its reverse try each race both ways.
    pub(crate) is_reversed: bool,
    /// Whether a sync is held before the kernel starts it, instead of before it returns.
    pub(crate) holds_before_call: bool,
    /// The sites of the earlier recordings. `None` if this recording does not track its own.
    earlier_sites: Option<Arc<SyncSiteCoverage>>,
}

impl Schedule {
    /// The schedule of a workload's first recording. It holds syncs, and delays nothing.
    pub fn first(max_hold: Duration) -> Self {
        Self {
            max_hold,
            pool_percents: [400, 140, 60, 0, 0],
            chosen_call: 1,
            earlier_sites: Some(Arc::default()),
            ..Self::default()
        }
    }

    /// The schedule of recording `number` of a workload, counting from 1.
    ///
    /// After the first, they come in threes: an order of the tasks, its reverse, and no pauses at
    /// all, because some races need a fast disk. `earlier` has the sites of the recordings so far.
    pub fn numbered(
        number: u32,
        seed: Seed,
        max_hold: Duration,
        earlier: &SyncSiteCoverage,
    ) -> Self {
        let Some(later) = number.checked_sub(2) else { return Self::first(max_hold) };
        let order = match (later / 3, later % 3) {
            (_, 2) => return Self::default(),
            (0, _) => TaskOrder::OldestTask,
            (round, _) => TaskOrder::Shuffled(seed.0.wrapping_add(round.into())),
        };
        let missed_sites = if earlier.missed_count() > 0 { MISSED_SITES_PERCENT } else { 0 };
        Self {
            max_hold,
            pool_percents: [200, 100, 100, missed_sites, 300],
            chosen_call: number - later / 3,
            order,
            is_reversed: later % 3 == 1,
            holds_before_call: false,
            earlier_sites: Some(Arc::new(earlier.clone())),
        }
    }

    /// A few short holds, for a recovery or a run with a fault. A test records hundreds of those.
    pub fn brief(max_hold: Duration) -> Self {
        Self {
            pool_percents: [200, 50, 200, 0, 0],
            earlier_sites: None,
            ..Self::first(max_hold / 5)
        }
    }

    /// This schedule, shortened if its pauses could use up much of `timeout`. The caller must add
    /// [`Self::max_time_for_missed_sites`] to that timeout.
    #[must_use]
    pub fn within(self, timeout: Duration) -> Self {
        Self { max_hold: self.max_hold.min(timeout / TIMEOUT_PER_HOLD), ..self }
    }

    /// This schedule for a disk whose writes are logged, where a held sync must not have reached
    /// the disk yet.
    #[must_use]
    pub fn for_real_disk(self) -> Self {
        Self { holds_before_call: true, ..self }
    }

    /// The most time that the pauses can add to a recording, even on a busy machine.
    pub fn max_added_time(&self) -> Duration {
        self.pools().into_iter().sum::<Duration>() * MAX_STRETCH
    }

    /// The part of [`Self::max_added_time`] that is for the sites which earlier recordings missed.
    pub fn max_time_for_missed_sites(&self) -> Duration {
        self.pools()[PausePool::MissedSites as usize] * MAX_STRETCH
    }

    /// Whether the recording lists the sites of the pauses of this `kind`.
    pub(crate) fn tracks(&self, kind: PauseKind) -> bool {
        kind == PauseKind::Hold && self.earlier_sites.is_some() && !self.max_hold.is_zero()
    }

    /// The status that `site` has if this recording gives it no useful hold.
    pub(crate) fn status_if_missed(&self, site: SyncSite) -> SiteStatus {
        match self.earlier_sites.as_ref().and_then(|earlier| earlier.status(site)) {
            None => SiteStatus::Missed,
            Some(status) => status.max(SiteStatus::MissedRepeatedly),
        }
    }

    /// How long a sync from `site` must be held, if other tasks can run for that long.
    pub(crate) fn useful_hold(&self, site: SyncSite) -> Duration {
        self.max_hold / if site.has_client { 2 } else { 10 }
    }

    /// The longest that one task stays paused, even on a busy machine.
    pub(crate) fn max_pause(&self) -> Duration {
        self.max_hold * MAX_STRETCH
    }

    fn pools(&self) -> [Duration; 5] {
        self.pool_percents.map(|percent| self.max_hold * percent / 100)
    }
}

/// The time that remains for the pauses of one recording.
#[derive(Default)]
pub(crate) struct PauseBudget {
    pub(crate) schedule: Schedule,
    pools: [Duration; 5],
    /// How much longer any task may be paused, whether or not that time is charged to a pool.
    wall_time: Duration,
    /// How many calls each site has made. A synchronous write can be both delayed and held.
    calls_by_site: HashMap<(SyncSite, PauseKind), u32>,
}

impl PauseBudget {
    pub(crate) fn new(schedule: Schedule) -> Self {
        let (pools, wall_time) = (schedule.pools(), schedule.max_added_time());
        Self { schedule, pools, wall_time, calls_by_site: HashMap::new() }
    }

    /// Whether any time remains for pauses of this `kind`.
    pub(crate) fn has_time_for(&self, kind: PauseKind) -> bool {
        let [holds @ .., delays] = self.pools;
        let left = match kind {
            PauseKind::Hold => holds.into_iter().sum(),
            PauseKind::Delay => delays,
        };
        !left.is_zero() && !self.is_out_of_wall_time()
    }

    pub(crate) fn is_out_of_wall_time(&self) -> bool {
        self.wall_time.is_zero()
    }

    /// Counts a call from `site`. Returns how long it may be paused, and which pool pays for that.
    pub(crate) fn grant(&mut self, kind: PauseKind, site: SyncSite) -> Option<PauseGrant> {
        let calls = self.calls_by_site.entry((site, kind)).or_default();
        *calls = calls.saturating_add(1);
        let calls = *calls;
        if !self.has_time_for(kind) {
            return None;
        }
        let tracked_site = self.schedule.tracks(kind).then_some(site);
        let mut is_chosen = calls == self.schedule.chosen_call
            || (calls >= FIRST_DOUBLING && calls.is_power_of_two());
        if let (1, Some(_), Some(earlier)) = (calls, tracked_site, &self.schedule.earlier_sites) {
            let (time, pool) = (self.schedule.useful_hold(site), PausePool::MissedSites);
            match earlier.status(site) {
                Some(SiteStatus::Held) => {}
                Some(_) if self.pools[pool as usize] >= time => {
                    return Some(PauseGrant { kind, time, pool, tracked_site });
                }
                Some(_) | None => is_chosen = true,
            }
        }
        // A pause takes only a part of what remains, so that later call sites get some too.
        let (pool, hold_divisor, pool_divisor) = match (kind, site.has_client, is_chosen) {
            (PauseKind::Hold, true, true) => (PausePool::NewSites, 1, 3),
            (PauseKind::Hold, true, false) => (PausePool::Repeats, 5, 6),
            (PauseKind::Hold, false, true) => (PausePool::NoClient, 2, 4),
            (PauseKind::Hold, false, false) | (PauseKind::Delay, false, _) => {
                (PausePool::NoClient, 10, 12)
            }
            (PauseKind::Delay, true, true) => (PausePool::Delays, 3, 6),
            (PauseKind::Delay, true, false) => (PausePool::Delays, 10, 12),
        };
        let left = self.pools[pool as usize];
        let time =
            (self.schedule.max_hold / hold_divisor).min((left / pool_divisor).max(MIN_PAUSE));
        (!left.is_zero()).then_some(PauseGrant { kind, time: time.min(left), pool, tracked_site })
    }

    /// Records that tasks were paused for `wall_time`, of which `charged` counts against `pool`.
    pub(crate) fn spend(&mut self, pool: PausePool, charged: Duration, wall_time: Duration) {
        self.pools[pool as usize] = self.pools[pool as usize].saturating_sub(charged);
        self.wall_time = self.wall_time.saturating_sub(wall_time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Holds `count` syncs from `site` for as long as is allowed, and returns the total time.
    fn hold(budget: &mut PauseBudget, site: u64, has_client: bool, count: u32) -> Duration {
        let mut total = Duration::ZERO;
        for _ in 0..count {
            let site = SyncSite { hash: site, has_client };
            if let Some(PauseGrant { time, pool, .. }) = budget.grant(PauseKind::Hold, site) {
                budget.spend(pool, time, time);
                total += time;
            }
        }
        total
    }

    #[test]
    fn start_up_and_a_loop_leave_time_for_a_new_call_site() {
        let mut budget = PauseBudget::new(Schedule::first(DEFAULT_MAX_HOLD));
        for site in 0..100 {
            hold(&mut budget, site, false, 10);
        }
        assert_eq!(hold(&mut budget, 1, true, 1), DEFAULT_MAX_HOLD);
        hold(&mut budget, 1, true, 100);
        assert!(hold(&mut budget, 2, true, 1) > DEFAULT_MAX_HOLD / 4);
    }

    #[test]
    fn the_holds_of_a_recording_total_less_than_two_seconds() {
        let mut budget = PauseBudget::new(Schedule::first(DEFAULT_MAX_HOLD));
        let total: Duration = (0..500).map(|site| hold(&mut budget, site, site % 2 == 0, 50)).sum();
        assert!(total < Duration::from_secs(2) && !budget.has_time_for(PauseKind::Hold));
    }

    #[test]
    fn later_recordings_hold_the_sites_that_earlier_ones_missed() {
        let (mut coverage, mut missed) = (SyncSiteCoverage::default(), Vec::new());
        for number in 1..=3 {
            let schedule = Schedule::numbered(number, Seed(1), DEFAULT_MAX_HOLD, &coverage);
            let (mut budget, mut sites) = (PauseBudget::new(schedule), SyncSiteCoverage::default());
            for hash in 0..150 {
                let site = SyncSite { hash, has_client: true };
                sites.mark(site, budget.schedule.status_if_missed(site));
                if hold(&mut budget, hash, true, 1) >= budget.schedule.useful_hold(site) {
                    sites.mark(site, SiteStatus::Held);
                }
            }
            coverage.merge(sites);
            missed.push((coverage.missed_count(), coverage.has_recurring_miss()));
        }
        assert_eq!(missed, [(147, false), (66, true), (0, false)]);
    }

    #[test]
    fn pauses_use_a_small_part_of_a_timeout() {
        let timeout = Duration::from_secs(1);
        for number in 1..9 {
            let schedule =
                Schedule::numbered(number, Seed(1), DEFAULT_MAX_HOLD, &SyncSiteCoverage::default())
                    .within(timeout);
            assert!(schedule.max_added_time() < timeout / 3);
        }
    }
}
