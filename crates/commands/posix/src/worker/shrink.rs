//! Shrinks a defect to the fewest steps that still reproduce it.

use std::time::{Duration, Instant};

use super::PosixWorker;
use crate::call::{FD_SLOTS, FdSlot, FsCall};
use crate::defect::CaseDefect;
use crate::protocol::{ItemResult, KeepFiles, TestEnv, TestItem};
use crate::session::{CaseStep, ObserveMode};

/// The time limit for shrinking one defect. The shortest result so far is then used.
const SHRINK_TIMEOUT: Duration = Duration::from_secs(10);

const MAX_STEPS_TO_SEARCH: usize = 20;

impl PosixWorker {
    /// Replays `steps`, and returns the defect that they produce if it is similar to `defect`.
    fn reproduce(
        &mut self,
        env: &TestEnv,
        defect: &CaseDefect,
        steps: Vec<CaseStep>,
    ) -> Option<CaseDefect> {
        let mut result = ItemResult::default();
        self.run_once(
            env,
            &TestItem::Replay(steps),
            ObserveMode::Never,
            KeepFiles::default(),
            &mut result,
        )
        .ok()?;
        result.defects.into_iter().find(|found| found.is_similar(defect, &env.invoker))
    }

    /// Removes every step that is not needed to reproduce the defect.
    fn minimise(&mut self, env: &TestEnv, mut best: CaseDefect, started: Instant) -> CaseDefect {
        let mut chunk = best.steps.len().next_power_of_two() / 2;
        while chunk > 0 {
            // Work backwards, because a step can be removed only after the steps that depend on it.
            let (before, mut end) = (best.steps.len(), best.steps.len() - 1);
            while end > 0 && started.elapsed() < SHRINK_TIMEOUT {
                let start = end.saturating_sub(chunk);
                let shorter =
                    self.reproduce(env, &best, [&best.steps[..start], &best.steps[end..]].concat());
                if let Some(shorter) = shorter.filter(|found| found.steps.len() < best.steps.len())
                {
                    best = shorter;
                }
                end = start.min(best.steps.len() - 1);
            }
            chunk = if chunk == 1 && best.steps.len() < before { 1 } else { chunk / 2 };
        }
        best
    }

    /// Finds the earliest step after which the data is wrong, by evicting the page cache after each
    /// step. The cache can hide wrong data until a later call happens to drop it.
    fn find_earlier_corruption(
        &mut self,
        env: &TestEnv,
        defect: &CaseDefect,
    ) -> Option<CaseDefect> {
        let culprit = defect.steps.iter().position(|step| {
            defect.culprit().is_some_and(|culprit| std::ptr::eq(culprit, &step.call))
        })?;
        (1..=culprit)
            .filter(|_| defect.mismatch.field == "data" && culprit <= MAX_STEPS_TO_SEARCH)
            .find_map(|len| {
                let evictions = (0..FD_SLOTS).map(|slot| CaseStep {
                    call: FsCall::Evict(FdSlot(slot)),
                    is_observation: false,
                    errno: None,
                });
                let (mut result, steps) = (
                    ItemResult::default(),
                    defect.steps[..len].iter().cloned().chain(evictions).collect(),
                );
                self.run_once(
                    env,
                    &TestItem::Replay(steps),
                    ObserveMode::AtEnd,
                    KeepFiles::default(),
                    &mut result,
                )
                .ok()?;
                result.defects.into_iter().find(|found| found.mismatch.field == "data")
            })
    }

    pub(super) fn shrink(&mut self, env: &TestEnv, defect: CaseDefect) -> ItemResult {
        let (started, last) = (Instant::now(), defect.steps.len().saturating_sub(1));
        let unobserved = defect
            .steps
            .iter()
            .enumerate()
            .filter(|(index, step)| !step.is_observation || *index == last);
        let unobserved = unobserved.map(|(_, step)| step.clone()).collect();
        let again = self
            .reproduce(env, &defect, unobserved)
            .or_else(|| self.reproduce(env, &defect, defect.steps.clone()));
        let best = again.map(|again| {
            let minimal = self.minimise(env, again, started);
            self.find_earlier_corruption(env, &minimal)
                .map_or(minimal, |earlier| self.minimise(env, earlier, started))
        });
        ItemResult {
            defects: best.into_iter().collect(),
            health_error: self.check_health(env),
            ..ItemResult::default()
        }
    }
}
