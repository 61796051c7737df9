//! Divides `--max-time` among the rounds of `--repeat`.

use std::time::{Duration, Instant};

use crate::{Plan, Task};

pub(super) struct TimeLimit {
    whole: Option<Duration>,
    /// When the controls first held.
    started: Option<Instant>,
}

impl TimeLimit {
    pub(super) fn of(plan: &Plan) -> Self {
        let whole = match &plan.task {
            Task::Crash(task) | Task::Errors(task) => task.limits.max_time,
            Task::Log(task) => task.limits.max_time,
            _ => None,
        };
        Self { whole, started: None }
    }

    /// Starts the clock, unless an earlier round has.
    pub(super) fn start(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    fn left(&self) -> Option<Duration> {
        let spent = self.started.map(|started| started.elapsed()).unwrap_or_default();
        Some(self.whole?.saturating_sub(spent))
    }

    pub(super) fn has_passed(&self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// Limits `plan` to an equal share of the time that is left for `rounds` more rounds.
    pub(super) fn share(&self, plan: &mut Plan, rounds: u32) {
        let share = self.left().and_then(|left| left.checked_div(rounds));
        match &mut plan.task {
            Task::Crash(task) | Task::Errors(task) => task.limits.max_time = share,
            Task::Log(task) => task.limits.max_time = share,
            _ => {}
        }
    }
}
