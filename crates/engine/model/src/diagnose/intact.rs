//! How far a run got before its data was in danger.

use super::Oracle;
use super::judge::Judge;
use crate::crash::Crash;
use crate::durability::Durability;
use crate::units::Point;

/// The search goes back point by point this far, and then in ever longer steps.
const NEAR: u32 = 8;

/// The last point, up to that of `crash`, at which a power cut is seen to do no harm: whether it
/// loses nothing, everything, or what `crash` does. The next point is not like that.
pub fn last_intact<O: Oracle>(
    durability: &Durability<'_>,
    crash: &Crash,
    oracle: &mut O,
) -> Result<Option<Point>, O::Error> {
    let mut judge = Judge::new(durability, oracle);
    let mut is_intact = |point: u32| {
        let point = Point(point);
        let crashes = [&[][..], &durability.pending(point), &crash.lost]
            .map(|lost| durability.crash(point, lost));
        judge.rejected(&crashes).map(|rejected| !rejected.contains(&true))
    };
    let (mut intact, mut harmed) = (crash.point.0, crash.point.0 + 1);
    while !is_intact(intact)? {
        if intact == 0 {
            return Ok(None);
        }
        let distance = crash.point.0 - intact;
        (harmed, intact) =
            (intact, intact.saturating_sub(if distance < NEAR { 1 } else { distance }));
    }
    while intact + 1 < harmed {
        let middle = intact.midpoint(harmed);
        *(if is_intact(middle)? { &mut intact } else { &mut harmed }) = middle;
    }
    Ok(Some(Point(intact)))
}
