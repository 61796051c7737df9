//! Reduces a failing crash to the fewest losses and the earliest point that still fail.

use super::Oracle;
use super::judge::Judge;
use super::mend::Mends;
use crate::crash::{Crash, Loss};
use crate::units::Point;

/// The most crashes tried for one failure. Each may cost a run of the user's check.
const MOST_TRIALS: u32 = 400;

struct Shrinker<'a, 'b, O: Oracle> {
    best: Crash,
    mends: &'b Mends<'a>,
    judge: &'b mut Judge<'a, O>,
    trials: u32,
}

/// The result still fails for a reason that `mends` does not cover.
pub(super) fn shrink<'a, O: Oracle>(
    failure: Crash,
    mends: &Mends<'a>,
    judge: &mut Judge<'a, O>,
) -> Result<Crash, O::Error> {
    let mut shrinker = Shrinker { best: failure, mends, judge, trials: 0 };
    loop {
        let before = shrinker.best.clone();
        shrinker.fewer_losses()?;
        shrinker.earlier_point()?;
        if shrinker.best == before {
            return Ok(shrinker.best);
        }
    }
}

impl<O: Oracle> Shrinker<'_, '_, O> {
    /// Keeps the crash that loses `wanted` at `point` if it is smaller and fails.
    fn adopt(&mut self, point: Point, wanted: &[Loss]) -> Result<bool, O::Error> {
        let crash = self.judge.durability().crash(point, wanted);
        let smaller = (crash.point, crash.lost.len()) < (self.best.point, self.best.lost.len());
        if !smaller || self.trials == MOST_TRIALS || self.mends.apply(&crash) != crash {
            return Ok(false);
        }
        self.trials += 1;
        let fails = self.judge.verdict(&crash)?.is_some();
        if fails {
            self.best = crash;
        }
        Ok(fails)
    }

    /// Drops runs of losses, halving the length of the run down to one.
    fn fewer_losses(&mut self) -> Result<(), O::Error> {
        let mut run = self.best.lost.len();
        while run > 0 {
            let mut start = 0;
            // Dropping a loss that another implies changes nothing and runs no check, but finding
            // that out is not free: a long list gets a bounded number of tries at each length.
            for _ in 0..MOST_TRIALS {
                let lost = &self.best.lost;
                if start >= lost.len() {
                    break;
                }
                let wanted = [&lost[..start], &lost[(start + run).min(lost.len())..]].concat();
                if !self.adopt(self.best.point, &wanted)? {
                    start += run;
                }
            }
            run = if run == 1 { 0 } else { run.div_ceil(2) };
        }
        Ok(())
    }

    /// Finds a point that fails right after one that does not.
    fn earlier_point(&mut self) -> Result<(), O::Error> {
        // If the state is bad before the first lost operation even happens, its loss is beside the point.
        if let Some(first) = self.best.lost.first() {
            self.adopt(first.op.before(), &[])?;
        }
        let mut least = self.best.lost.first().map_or(Point(0), |loss| loss.op.after());
        if self.adopt(least, &self.best.lost.clone())? {
            return Ok(());
        }
        while least.0 + 1 < self.best.point.0 {
            let middle = Point(least.0.midpoint(self.best.point.0));
            if !self.adopt(middle, &self.best.lost.clone())? {
                least = middle;
            }
        }
        Ok(())
    }
}
