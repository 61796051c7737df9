//! Shares the budget out among the stages. What one leaves goes to those after it.

use std::time::Instant;

use crate::Exploring;

/// What each stage gets unless the user sets a budget.
pub(super) const USUAL_STATES: u64 = 2000;
/// And what it gets if they set only a time.
const STATES_WITHOUT_LIMIT: u64 = 100_000_000;

pub(super) struct Purse {
    /// The user's limit, less what has been spent.
    total: Option<u64>,
    end: Option<Instant>,
    stages_left: u32,
    /// Of this stage's share.
    left: u64,
}

impl Purse {
    pub(super) fn new(exploring: &Exploring, stages: u32) -> Self {
        let end = exploring.max_time.map(|time| Instant::now() + time);
        Self { total: exploring.max_states, end, stages_left: stages, left: 0 }
    }

    /// Begins a stage, and returns its deadline.
    pub(super) fn open(&mut self) -> Option<Instant> {
        let (stages, now) = (self.stages_left.max(1), Instant::now());
        self.stages_left = stages - 1;
        let unbounded = if self.end.is_some() { STATES_WITHOUT_LIMIT } else { USUAL_STATES };
        self.left = self.total.map_or(unbounded, |total| total.div_ceil(stages.into()));
        self.end.map(|end| now + end.saturating_duration_since(now) / stages)
    }

    pub(super) fn left(&self) -> u64 {
        self.left
    }

    /// How many states the user has given this stage beyond the usual.
    pub(super) fn bounty(&self) -> usize {
        self.left.saturating_sub(USUAL_STATES) as usize
    }

    pub(super) fn spend(&mut self, states: u64) {
        let spent = states.min(self.left);
        self.left -= spent;
        self.total = self.total.map(|total| total - spent);
    }
}
