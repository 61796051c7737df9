//! Shares the budget of states and time among the stages.
//!
//! A stage has two kinds of work. Its [floor](super::coverage) may use all that the user's limits
//! allow. Anything more comes from the stage's *share*, and what one stage leaves goes to those
//! after it. If the user has set a limit, every stage's floor is tried before any share is spent.

use std::time::Instant;

use crate::Exploring;

/// Each stage's share, unless a budget is set.
pub(super) const DEFAULT_STATES: u64 = 2000;
/// Each stage's share if only a time is set.
const STATES_WITHOUT_LIMIT: u64 = 100_000_000;
/// This fraction of the time is not shared out, so that a late failure can still be explained.
const EXPLAINING_DIVISOR: u32 = 10;

pub(super) struct Budget {
    /// What is left of the user's limit on states.
    limit: Option<u64>,
    /// What is left to share out, if the stages have a total between them.
    pool: Option<u64>,
    /// When the user's time ends, and when the shares of it end.
    ends: Option<(Instant, Instant)>,
    stages_left: u32,
    /// What is left of the current stage's share.
    share: u64,
    /// Whether shares are held back until every floor has been tried.
    pub(super) is_floor_only: bool,
    pub(super) spent: u64,
}

impl Budget {
    /// The budget for so many `stages`. Its time counts from `started`.
    pub(super) fn new(exploring: &Exploring, stages: u32, started: Instant) -> Self {
        let ends = (exploring.max_time)
            .map(|time| (started + time, started + time - time / EXPLAINING_DIVISOR));
        Self {
            limit: exploring.max_states,
            pool: exploring.max_states.or(exploring.default_states.filter(|_| ends.is_none())),
            ends,
            stages_left: stages,
            share: 0,
            is_floor_only: false,
            spent: 0,
        }
    }

    /// Whether one stage could spend what the floor of another needs.
    pub(super) fn must_try_floors_first(&self) -> bool {
        self.ends.is_some() || (self.limit.is_some() && self.stages_left > 1)
    }

    /// When the user's time ends.
    pub(super) fn end(&self) -> Option<Instant> {
        self.ends.map(|(end, _)| end)
    }

    /// Begins a stage, and returns when its exploration must stop.
    pub(super) fn begin_stage(&mut self) -> Option<Instant> {
        if self.is_floor_only {
            self.share = 0;
            return self.end();
        }
        self.take_share()
    }

    /// Gives the current stage its share, and returns when that ends.
    pub(super) fn take_share(&mut self) -> Option<Instant> {
        let (stages, now) = (self.stages_left.max(1), Instant::now());
        self.stages_left = stages - 1;
        let unpooled = if self.ends.is_some() { STATES_WITHOUT_LIMIT } else { DEFAULT_STATES };
        self.share = self.pool.map_or(unpooled, |pool| pool.div_ceil(stages.into()));
        self.ends.map(|(_, end)| now + end.saturating_duration_since(now) / stages)
    }

    /// How many more states the user's limit allows.
    pub(super) fn limit(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX)
    }

    /// How many more states the current stage may check beyond its floor.
    pub(super) fn share(&self) -> u64 {
        self.share
    }

    /// By how many states the current stage's share exceeds the default.
    pub(super) fn surplus(&self) -> usize {
        self.share.saturating_sub(DEFAULT_STATES) as usize
    }

    pub(super) fn spend(&mut self, states: u64) {
        let shared = states.min(self.share);
        self.share -= shared;
        self.spent += states;
        self.limit = self.limit.map(|limit| limit.saturating_sub(states));
        // A default budget stretches for a floor, and takes nothing from the later stages for it.
        self.pool = self.limit.or(self.pool.map(|pool| pool - shared));
    }
}
