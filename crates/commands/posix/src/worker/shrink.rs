//! Cuts a defect's steps down to those that it needs.

use std::time::{Duration, Instant};

use super::Worker;
use crate::call::{Call, Fd, SLOTS};
use crate::defect::Defect;
use crate::protocol::{Ground, Item, Leave, Trial};
use crate::session::{Step, Watch};

/// What one defect may take. It is then left as short as it has got.
const BUDGET: Duration = Duration::from_secs(10);

const MOST_STEPS_TO_SEARCH: usize = 20;

impl Worker {
    /// The likeness of `defect` that `steps` show, if they do.
    fn again(&mut self, ground: &Ground, defect: &Defect, steps: Vec<Step>) -> Option<Defect> {
        let mut trial = Trial::default();
        self.run_once(ground, &Item::Steps(steps), Watch::Never, Leave::default(), &mut trial)
            .ok()?;
        trial.defects.into_iter().find(|found| found.is_like(defect, &ground.me))
    }

    /// Leaves out all the steps that it can.
    fn pare(&mut self, ground: &Ground, mut best: Defect, started: Instant) -> Defect {
        let mut chunk = best.steps.len().next_power_of_two() / 2;
        while chunk > 0 {
            // From the end, since a step can go only once those that need it have.
            let (before, mut end) = (best.steps.len(), best.steps.len() - 1);
            while end > 0 && started.elapsed() < BUDGET {
                let start = end.saturating_sub(chunk);
                let shorter =
                    self.again(ground, &best, [&best.steps[..start], &best.steps[end..]].concat());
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

    /// Wrong bytes may lie under a cache until a later call happens to drop that. This looks for them after each step.
    fn earlier(&mut self, ground: &Ground, defect: &Defect) -> Option<Defect> {
        let culprit = defect.steps.iter().position(|step| {
            defect.culprit().is_some_and(|culprit| std::ptr::eq(culprit, &step.call))
        })?;
        (1..=culprit)
            .filter(|_| defect.mismatch.field == "data" && culprit <= MOST_STEPS_TO_SEARCH)
            .find_map(|len| {
                let evictions = (0..SLOTS).map(|slot| Step {
                    call: Call::Evict(Fd(slot)),
                    is_observation: false,
                    errno: None,
                });
                let (mut trial, steps) = (
                    Trial::default(),
                    defect.steps[..len].iter().cloned().chain(evictions).collect(),
                );
                self.run_once(
                    ground,
                    &Item::Steps(steps),
                    Watch::AtEnd,
                    Leave::default(),
                    &mut trial,
                )
                .ok()?;
                trial.defects.into_iter().find(|found| found.mismatch.field == "data")
            })
    }

    pub(super) fn shrink(&mut self, ground: &Ground, defect: Defect) -> Trial {
        let (started, last) = (Instant::now(), defect.steps.len().saturating_sub(1));
        let unwatched = defect
            .steps
            .iter()
            .enumerate()
            .filter(|(index, step)| !step.is_observation || *index == last);
        let unwatched = unwatched.map(|(_, step)| step.clone()).collect();
        let again = self
            .again(ground, &defect, unwatched)
            .or_else(|| self.again(ground, &defect, defect.steps.clone()));
        let best = again.map(|again| {
            let pared = self.pare(ground, again, started);
            self.earlier(ground, &pared)
                .map_or(pared, |earlier| self.pare(ground, earlier, started))
        });
        Trial {
            defects: best.into_iter().collect(),
            sickness: self.examine(ground),
            ..Trial::default()
        }
    }
}
