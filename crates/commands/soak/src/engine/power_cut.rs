//! Runs `--power-cycle`, and decides whether it really cut the power.
//!
//! If the command cuts nothing, even a target that ignores every flush keeps all its promises. A
//! cut shows in one of two ways: a link that was in use during the command stops working, or a write
//! that was never flushed is lost.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use brownout_base::{Check, Status};

use super::Step;
use super::desk::Desk;
use super::lane::{Lane, Order};
use crate::message::{LinkState, Message, PowerCut, Question};
use crate::options::BOOT_TIME;
use crate::target::{self, Answer, Buffer, Feature, Hint, Job, Op, Purpose, Request, Target};
use crate::{Sectors, locked};

pub(super) const ID: &str = "durability/power-cut";
/// The time between reads during the command, and between attempts to make a new link.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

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

/// Has the supervisor run the command, and tells it what became of the link of `lane`.
pub(super) fn run(lane: &mut Lane<'_>) -> Step {
    let (world, desk) = (lane.world, lane.world.desk);
    last_writes(lane)?;
    let mut unflushed = world.unflushed.pending();
    unflushed.sort_by_key(|write| write.sectors.first);
    desk.draw();
    let (first, dialect) = (Sectors::new(world.range.first, 1), lane.port.facts().dialects[0]);
    let read = world.request(Op::Read, first, dialect);
    let done = Answer::Done(read.len.into());
    let mut is_working = thread::scope(|scope| -> Step<bool> {
        let command = scope.spawn(|| {
            desk.outlet.ask(Question::CutPower);
            *locked(&desk.power_cut) = Some(PowerCut { link: LinkState::Silent, unflushed });
        });
        // A proxy or a server may close an idle link, and that would look like a cut.
        while !command.is_finished() {
            if lane.port.call(read)?.1 != done {
                return Ok(false);
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(true)
    })?;
    if is_working {
        if world.facts.is_cached {
            lane.port.call(world.request(Op::Cache, Sectors::default(), dialect))?;
        }
        is_working = lane.port.call(read)?.1 == done;
    }
    report_link(desk, if is_working { LinkState::Working } else { LinkState::Dead });
    Ok(())
}

/// Tells the supervisor what became of the old link. Only the first call does.
fn report_link(desk: &Desk, link: LinkState) {
    if let Some(cut) = locked(&desk.power_cut).take() {
        desk.outlet.tell(&Message::PowerCut(PowerCut { link, ..cut }));
    }
}

/// Handles the watchdog's timeout if the old link is being tested, and returns whether it is.
///
/// A link to a target that lost power may never answer, but a slow target looks the same. So the
/// link is dead only if it stays silent for another timeout after a new link has answered. If it
/// answers in the meantime, [`run`] reports that first.
pub(super) fn report_timeout(desk: &Desk) -> bool {
    if locked(&desk.power_cut).is_none() {
        return false;
    }
    let (target, (sender, answered)) = (target::find(&desk.plan), mpsc::channel());
    // The new link may hang too, so it gets a thread that nothing joins.
    let prober = thread::Builder::new().spawn(move || {
        while !answers_on_new_link(&*target) {
            thread::sleep(POLL_INTERVAL);
        }
        sender.send(())
    });
    let patience = desk.plan.reach.reconnect.unwrap_or(BOOT_TIME);
    if prober.is_ok() && answered.recv_timeout(patience).is_ok() {
        thread::sleep(desk.plan.reach.watchdog);
        report_link(desk, LinkState::Dead);
    } else {
        report_link(desk, LinkState::Silent);
    }
    true
}

/// Whether `target` accepts a new link, and reads its first sector on it.
fn answers_on_new_link(target: &dyn Target) -> bool {
    let Ok(mut link) = target.open(Purpose::Again, 1) else { return false };
    let request = Request::new(Op::Read, 0, link.facts().sector_bytes, link.facts().dialects[0]);
    let mut buffer = Buffer::default();
    buffer.shape(request.buffer_len(), 0);
    link.submit(Job { tag: 0, request, buffer });
    matches!(link.reap(), Some((_, Answer::Done(_))))
}

/// Judges the cut. `lost_data` says whether any write, promised or not, was lost.
pub(super) fn judge(cut: &PowerCut, lost_data: bool) -> Check {
    let reached = |sign: &str| {
        Check::new(ID, Status::Pass, format!("--power-cycle reached the target: {sign}"))
    };
    let link = match cut.link {
        _ if lost_data => return reached("writes were lost"),
        LinkState::Dead => return reached("the link that was open stopped working"),
        LinkState::Working => "the link that was open still works",
        LinkState::Silent => "the target was too slow to show whether the old link still works",
    };
    let message = format!(
        "nothing shows that --power-cycle cut the power: {link}, and no unflushed write was lost"
    );
    let remedy = "check that the command cuts this target's power. If the target can hide a cut, \
                  verify the ledger with --verify-only";
    Check::new(ID, Status::CouldNotRun, message).note("next", remedy)
}
