//! Shrinks a failing crash to the fewest losses and the earliest point that still fail.

use brownout_base::{RemovalOrder, RetestResult, ddmin};

use super::Oracle;
use super::evaluator::StateEvaluator;
use super::fixes::Fixes;
use crate::crash::{Crash, Loss};
use crate::units::CrashPoint;

/// The maximum number of crashes tried for one failure. Each may run the check command.
const MAX_ATTEMPTS: u32 = 400;

struct CrashShrinker<'a, 'b, O: Oracle> {
    best: Crash,
    fixes: &'b Fixes<'a>,
    evaluator: &'b mut StateEvaluator<'a, O>,
    attempts: u32,
}

/// Shrinks `failure`. The result still fails, for a reason that `fixes` does not cover.
pub(super) fn shrink<'a, O: Oracle>(
    failure: Crash,
    fixes: &Fixes<'a>,
    evaluator: &mut StateEvaluator<'a, O>,
) -> Result<Crash, O::Error> {
    let mut shrinker = CrashShrinker { best: failure, fixes, evaluator, attempts: 0 };
    loop {
        let before = shrinker.best.clone();
        shrinker.shrink_losses()?;
        shrinker.shrink_point()?;
        if shrinker.best == before {
            return Ok(shrinker.best);
        }
    }
}

impl<O: Oracle> CrashShrinker<'_, '_, O> {
    /// Keeps the crash that loses `wanted` at `point`, if it is smaller than `best` and still
    /// fails.
    fn try_crash(&mut self, point: CrashPoint, wanted: &[Loss]) -> Result<bool, O::Error> {
        let crash = self.evaluator.durability.crash(point, wanted);
        let smaller = (crash.point, crash.lost.len()) < (self.best.point, self.best.lost.len());
        if !smaller || self.attempts == MAX_ATTEMPTS || self.fixes.apply(&crash) != crash {
            return Ok(false);
        }
        self.attempts += 1;
        let fails = self.evaluator.rejection(&crash)?.is_some();
        if fails {
            self.best = crash;
        }
        Ok(fails)
    }

    fn shrink_losses(&mut self) -> Result<(), O::Error> {
        ddmin(self.best.lost.clone(), RemovalOrder::FirstToLast, |wanted| {
            Ok(match self.try_crash(self.best.point, &wanted)? {
                true => RetestResult::StillFails(self.best.lost.clone()),
                false if self.attempts == MAX_ATTEMPTS => RetestResult::Stop,
                false => RetestResult::NotReproduced,
            })
        })?;
        Ok(())
    }

    /// Bisects for a failing point whose predecessor passes.
    fn shrink_point(&mut self) -> Result<(), O::Error> {
        // If the state is already bad before the first lost operation, that loss is irrelevant.
        if let Some(first) = self.best.lost.first() {
            self.try_crash(first.op.before(), &[])?;
        }
        let earliest = self.best.lost.first().map_or(CrashPoint(0), |loss| loss.op.after());
        let latest = self.best.point;
        let mut fails_at = |point| self.try_crash(point, &self.best.lost.clone());
        if !fails_at(earliest)? {
            earliest.bisect(latest, fails_at)?;
        }
        Ok(())
    }
}
