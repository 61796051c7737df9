//! Decides which calls of a recording are paused, and for how long.
//!
//! A *hold* keeps a task inside a sync, as a slow disk would. A *delay* keeps a task from starting
//! a call that changes the data, as a busy processor would. Either lets the other tasks get ahead.
//!
//! The time for pauses is bounded. It is kept in separate pools, so that start-up and the repeats
//! of a loop cannot use up the time that a new call site needs.

use std::collections::HashMap;
use std::time::Duration;

use brownout_base::Seed;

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
    /// Delays while an acknowledgement can follow.
    Delays,
}

/// Whether a call is paused because it is a sync, or because it changes the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PauseKind {
    Hold,
    Delay,
}

/// The pauses to make in one recording. The default makes none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    max_hold: Duration,
    /// The size of each [`PausePool`], as a percentage of `max_hold`.
    pool_percents: [u32; 4],
    /// Which call of each site gets the long pause, counting from 1.
    chosen_call: u32,
    pub(crate) order: TaskOrder,
    /// Whether `order` is reversed. An order and its reverse try each race both ways.
    pub(crate) is_reversed: bool,
    /// Whether a sync is held before the kernel starts it, instead of before it returns.
    pub(crate) holds_before_call: bool,
}

impl Schedule {
    /// The schedule of a workload's first recording. It holds syncs, and delays nothing.
    pub fn first(max_hold: Duration) -> Self {
        Self { max_hold, pool_percents: [400, 140, 60, 0], chosen_call: 1, ..Self::default() }
    }

    /// The schedule of recording `number` of a workload, counting from 1.
    ///
    /// After the first, they come in threes: an order of the tasks, its reverse, and no pauses at
    /// all, because some races need a fast disk.
    pub fn numbered(number: u32, seed: Seed, max_hold: Duration) -> Self {
        let Some(later) = number.checked_sub(2) else { return Self::first(max_hold) };
        let order = match (later / 3, later % 3) {
            (_, 2) => return Self::default(),
            (0, _) => TaskOrder::OldestTask,
            (round, _) => TaskOrder::Shuffled(seed.0.wrapping_add(round.into())),
        };
        Self {
            max_hold,
            pool_percents: [200, 100, 100, 300],
            chosen_call: number - later / 3,
            order,
            is_reversed: later % 3 == 1,
            holds_before_call: false,
        }
    }

    /// A few short holds, for a recovery or a run with a fault. A test records hundreds of those.
    pub fn brief(max_hold: Duration) -> Self {
        Self { pool_percents: [200, 50, 200, 0], ..Self::first(max_hold / 5) }
    }

    /// This schedule, shortened if its pauses could use up much of `timeout`.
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

    /// The longest that one task stays paused, even on a busy machine.
    pub(crate) fn max_pause(&self) -> Duration {
        self.max_hold * MAX_STRETCH
    }

    fn pools(&self) -> [Duration; 4] {
        self.pool_percents.map(|percent| self.max_hold * percent / 100)
    }
}

/// The time that remains for the pauses of one recording.
#[derive(Default)]
pub(crate) struct PauseBudget {
    schedule: Schedule,
    pools: [Duration; 4],
    /// How much longer any task may be paused, whether or not that time is charged to a pool.
    wall_time: Duration,
    /// How many calls each site has made, with a client running and without one.
    calls_by_site: HashMap<(u64, bool), u32>,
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
    pub(crate) fn allowance(
        &mut self,
        kind: PauseKind,
        site: u64,
        has_client: bool,
    ) -> Option<(Duration, PausePool)> {
        let calls = self.calls_by_site.entry((site, has_client)).or_default();
        *calls = calls.saturating_add(1);
        let is_chosen = *calls == self.schedule.chosen_call
            || (*calls >= FIRST_DOUBLING && calls.is_power_of_two());
        // A pause takes only a part of what remains, so that later call sites get some too.
        let (pool, hold_divisor, pool_divisor) = match (kind, has_client, is_chosen) {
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
        (!left.is_zero()).then_some((time.min(left), pool))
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
            if let Some((time, pool)) = budget.allowance(PauseKind::Hold, site, has_client) {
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
    fn pauses_use_a_small_part_of_a_timeout() {
        let timeout = Duration::from_secs(1);
        for number in 1..9 {
            let schedule = Schedule::numbered(number, Seed(1), DEFAULT_MAX_HOLD).within(timeout);
            assert!(schedule.max_added_time() < timeout / 3);
        }
    }
}
