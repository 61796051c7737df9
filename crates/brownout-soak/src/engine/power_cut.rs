//! Runs `--power-cycle`, and decides whether it really cut the power.
//!
//! If the command cuts nothing, even a target that ignores every flush keeps all its promises. A
//! cut shows in one of two ways: a link that was open during the command stops working, or a write
//! that was never flushed is lost.

use brownout_core::{Check, Status};

use super::Step;
use super::desk::Desk;
use super::lane::{Lane, Order};
use crate::message::{Message, PowerCut, Question};
use crate::target::{Answer, Feature, Hint, Op};
use crate::{Sectors, locked};

pub(super) const ID: &str = "durability/power-cut";

/// Leaves fresh promises of both kinds, and writes that have none, for the power cut to find.
fn last_writes(lane: &mut Lane<'_>) -> Step {
    let (world, each) =
        (lane.world, lane.world.shape.usual.min(lane.world.range.count.div_ceil(24)));
    for (index, part) in world.range.chunks(each).take(24).enumerate() {
        let hint = if (8..16).contains(&index) && world.works(Feature::Fua) {
            Hint::Fua
        } else {
            Hint::None
        };
        lane.perform(Order { hint, ..Order::new(Op::Write, part, lane.dialect(0, part)) })?;
        if index as u64 == (world.range.count.div_ceil(each) - 1).min(7) {
            lane.flush()?;
        }
    }
    Ok(())
}

/// Has the supervisor run the command, and tells it what became of the link of the idle `lane`.
pub(super) fn run(lane: &mut Lane<'_>) -> Step {
    let (world, desk) = (lane.world, lane.world.desk);
    last_writes(lane)?;
    let mut unflushed = world.unflushed.pending();
    unflushed.sort_by_key(|write| write.sectors.first);
    desk.draw();
    desk.outlet.ask(Question::CutPower);
    *locked(&desk.power_cut) = Some(PowerCut { link_survived: false, unflushed });
    let (first, dialect) = (Sectors::new(world.range.first, 1), lane.port.facts().dialects[0]);
    if world.facts.is_cached {
        lane.port.call(world.request(Op::Cache, Sectors::default(), dialect))?;
    }
    let read = world.request(Op::Read, first, dialect);
    let (_, answer) = lane.port.call(read)?;
    report_link(desk, answer == Answer::Done(read.len.into()));
    Ok(())
}

/// Tells the supervisor whether the old link survived, if that is being tested, and returns
/// whether it was. The watchdog calls this too, because a link to a dead target may never answer.
pub(super) fn report_link(desk: &Desk, link_survived: bool) -> bool {
    let mut pending = locked(&desk.power_cut);
    let Some(cut) = pending.take() else { return false };
    desk.outlet.tell(&Message::PowerCut(PowerCut { link_survived, ..cut }));
    true
}

/// Judges the cut. `lost_data` says whether any write, promised or not, was lost.
pub(super) fn judge(cut: &PowerCut, lost_data: bool) -> Check {
    let sign = match (lost_data, cut.link_survived) {
        (true, _) => "writes were lost",
        (false, false) => "the link that was open stopped working",
        (false, true) => {
            let message = "nothing shows that --power-cycle cut the power: the link that was open \
                           still works, and no unflushed write was lost";
            let remedy = "check that the command cuts this target's power. If the target can hide \
                          a cut, verify the ledger with --verify-only";
            return Check::new(ID, Status::CouldNotRun, message).note("next", remedy);
        }
    };
    Check::new(ID, Status::Pass, format!("--power-cycle reached the target: {sign}"))
}
