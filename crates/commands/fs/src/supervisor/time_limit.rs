//! Divides `--max-time` among the runs of `--repeat`.

use std::time::{Duration, Instant};

use crate::{FsPlan, FsTask};

/// The `--max-time` budget that all runs of `--repeat` share.
pub(super) struct RepeatTimeLimit {
    total: Option<Duration>,
    /// When the controls of the first run passed.
    started: Option<Instant>,
}

impl RepeatTimeLimit {
    pub(super) fn new(plan: &FsPlan) -> Self {
        let whole = match &plan.task {
            FsTask::Crash(task) | FsTask::Errors(task) => task.limits.max_time,
            FsTask::Log(task) => task.limits.max_time,
            _ => None,
        };
        Self { total: whole, started: None }
    }

    /// Starts the clock, unless an earlier run has started it.
    pub(super) fn start(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    fn remaining(&self) -> Option<Duration> {
        let spent = self.started.map(|started| started.elapsed()).unwrap_or_default();
        Some(self.total?.saturating_sub(spent))
    }

    pub(super) fn has_expired(&self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    /// Gives `plan` an equal share of the remaining time, with `rounds` runs still to do.
    pub(super) fn allot(&self, plan: &mut FsPlan, rounds: u32) {
        let share = self.remaining().and_then(|left| left.checked_div(rounds));
        match &mut plan.task {
            FsTask::Crash(task) | FsTask::Errors(task) => task.limits.max_time = share,
            FsTask::Log(task) => task.limits.max_time = share,
            _ => {}
        }
    }
}
