//! The limit on the number of crash states, which all workers share.

use parking_lot::Mutex;

use super::summary::FsStateCounts;
use crate::engine::FsEngine;

/// How many states may be checked, by a whole run or by one attempt to shrink a failure.
pub(super) struct SharedStateBudget<'a> {
    engine: &'a FsEngine,
    limit: u64,
    spent: Mutex<FsStateCounts>,
    /// Whether states taken from this budget advance the progress bar.
    shows_progress: bool,
    /// Whether the states of the coverage floor are checked even after the budget is spent.
    stretches: bool,
}

impl<'a> SharedStateBudget<'a> {
    /// The budget of the whole run. A default budget `stretches` to cover the whole coverage floor.
    pub(super) fn for_run(engine: &'a FsEngine, limit: u64, stretches: bool) -> Self {
        Self { shows_progress: true, stretches, ..Self::for_shrinking(engine, limit) }
    }

    pub(super) fn for_shrinking(engine: &'a FsEngine, limit: u64) -> Self {
        Self { engine, limit, spent: Mutex::default(), shows_progress: false, stretches: false }
    }

    pub(super) fn spent(&self) -> FsStateCounts {
        *self.spent.lock()
    }

    /// Whether another state may be checked. `is_floor` marks a state of the coverage floor.
    pub(super) fn allows(&self, is_floor: bool) -> bool {
        self.allows_after(self.spent().states, is_floor)
    }

    fn allows_after(&self, states: u64, is_floor: bool) -> bool {
        !self.engine.is_stopping() && (states < self.limit || (is_floor && self.stretches))
    }

    /// Takes one state from the budget. Returns false if [`Self::allows`] would.
    pub(super) fn spend(&self, is_floor: bool, is_in_recovery: bool) -> bool {
        let mut spent = self.spent.lock();
        if !self.allows_after(spent.states, is_floor) {
            return false;
        }
        spent.states += 1;
        spent.in_recovery += u64::from(is_in_recovery);
        if self.shows_progress {
            self.engine.advance();
        }
        true
    }
}
