//! Reads the cause off a shrunk crash, and names it.

use super::judge::Judge;
use super::{Cause, Oracle};
use crate::crash::Crash;
use crate::durability::AddedSync;
use crate::signature::{Signature, lasting_path, shape, verb};
use crate::timeline::Timeline;
use crate::units::{OpId, Point};

/// The end of a rejected stretch is sought point by point this far, and then by bisection.
const NEAR: u32 = 16;

pub(super) fn of<O: Oracle>(crash: &Crash, judge: &mut Judge<'_, O>) -> Result<Cause, O::Error> {
    // Shrinking showed that the crash passes one point earlier, so this is what tips it.
    let Some(trigger) = crash.point.last_op() else { return Ok(Cause::Start) };
    Ok(match crash.lost.first() {
        None => Cause::NotAtomic {
            first: trigger,
            last: next_accepted(crash.point, judge)?.and_then(Point::last_op),
        },
        Some(loss) if loss.op == trigger => Cause::Torn(trigger),
        Some(&loss) => Cause::NotDurable { loss, trigger },
    })
}

/// A point after `rejected` that passes with nothing lost, right after one that does not.
fn next_accepted<O: Oracle>(
    mut rejected: Point,
    judge: &mut Judge<'_, O>,
) -> Result<Option<Point>, O::Error> {
    let mut accepted = judge.durability().timeline().end();
    let mut passes = |point: Point| {
        judge.verdict(&Crash { point, lost: Vec::new() }).map(|verdict| verdict.is_none())
    };
    if !passes(accepted)? {
        return Ok(None);
    }
    let near = rejected.0 + NEAR;
    while rejected.0 + 1 < accepted.0 {
        let next =
            Point(if rejected.0 < near { rejected.0 + 1 } else { rejected.0.midpoint(accepted.0) });
        *(if passes(next)? { &mut accepted } else { &mut rejected }) = next;
    }
    Ok(Some(accepted))
}

/// Equal for causes that one change to the program would remove.
pub(super) fn group(timeline: &Timeline, cause: Cause, sync: Option<&AddedSync>) -> Signature {
    let (kind, op) = match cause {
        Cause::Start => (0, None),
        Cause::Unexplained | Cause::Unshrunk => (1, None),
        Cause::NotAtomic { first, .. } => (2, Some(first)),
        Cause::Torn(op) => (3, Some(op)),
        Cause::NotDurable { loss, .. } => {
            let of_directory = sync.is_some_and(|sync| timeline.is_dir(sync.inode));
            (4 + u64::from(of_directory), Some(sync.map_or(loss.op, |sync| sync.after)))
        }
    };
    op.map_or(Signature(kind), |op| timeline.step(op).pattern.and(Signature(kind)))
}

/// The id of a finding. It holds nothing that differs between two recordings of one program.
pub(super) fn id(timeline: &Timeline, cause: Cause) -> String {
    let about = |kind: &str, op: OpId| {
        let change = timeline.change(op);
        let path = lasting_path(change, timeline.step(op), |inode| timeline.last_path(inode));
        if timeline.is_ack(op) {
            "early-acknowledgement".to_owned()
        } else {
            format!("{kind}-{}/{}", verb(change), shape(path))
        }
    };
    match cause {
        Cause::Start => "starting-state".to_owned(),
        Cause::Unexplained | Cause::Unshrunk => "unexplained".to_owned(),
        Cause::NotDurable { loss, .. } => about("lost", loss.op),
        Cause::NotAtomic { first, .. } => about("gap-after", first),
        Cause::Torn(op) => about("torn", op),
    }
}
