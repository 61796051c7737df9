//! Finds the last crash point before a failure at which the data was still safe.

use super::Oracle;
use super::evaluator::StateEvaluator;
use crate::crash::Crash;
use crate::durability::DurabilityPoints;
use crate::units::CrashPoint;

/// The search steps back one point at a time this far, and then doubles its step.
const LINEAR_SEARCH_POINTS: u32 = 8;

/// Finds a point, no later than `crash.point`, that is safe while the next point is not.
///
/// A point is safe if `oracle` accepts it with nothing lost, with everything lost, and with the
/// losses of `crash`.
pub fn last_safe_point<O: Oracle>(
    durability: &DurabilityPoints<'_>,
    crash: &Crash,
    oracle: &mut O,
) -> Result<Option<CrashPoint>, O::Error> {
    let mut evaluator = StateEvaluator::new(durability, oracle);
    let mut is_safe = |point: u32| {
        let point = CrashPoint(point);
        let crashes = [&[][..], &durability.pending(point), &crash.lost]
            .map(|lost| durability.crash(point, lost));
        evaluator.rejected(&crashes).map(|rejected| !rejected.contains(&true))
    };
    let (mut safe, mut not_safe) = (crash.point.0, crash.point.0 + 1);
    while !is_safe(safe)? {
        if safe == 0 {
            return Ok(None);
        }
        let distance = crash.point.0 - safe;
        (not_safe, safe) =
            (safe, safe.saturating_sub(if distance < LINEAR_SEARCH_POINTS { 1 } else { distance }));
    }
    let first_unsafe = CrashPoint(safe)
        .bisect(CrashPoint(not_safe), |point| is_safe(point.0).map(|safe| !safe))?;
    Ok(Some(CrashPoint(first_unsafe.0 - 1)))
}
