//! Runs `--power-cycle`, and decides whether it really cut the power.
//!
//! If the command cuts nothing, even a target that ignores every flush keeps all its promises. A
//! cut shows in one of two ways: a link that was in use during the command stops working, or a
//! write that was never flushed is lost.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use brownout_base::{Check, Status};

use super::EngineResult;
use super::context::EngineContext;
use super::io_queue::{IoQueue, SectorIo};
use crate::LbaRange;
use crate::message::{
    EngineExit, EngineMessage, EngineRequest, LinkAfterCut, PowerCutObservations,
};
use crate::options::DEFAULT_BOOT_TIMEOUT;
use crate::target::{self, BlockTarget, IoFeature, IoFlag, IoOp, IoReply, LinkPurpose};

pub(super) const ID: &str = "durability/power-cut";
/// The time between reads during the command, and between attempts to make a new link.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Makes some flushed, some FUA and some unflushed writes, for the power cut to test.
fn last_writes(queue: &mut IoQueue) -> EngineResult {
    let shared = queue.shared;
    let chunk = shared.limits.chunk_sectors.min(shared.range.count.div_ceil(24));
    for (index, part) in shared.range.chunks(chunk).take(24).enumerate() {
        let uses_fua = (8..16).contains(&index) && shared.works(IoFeature::Fua);
        let flag = if uses_fua { IoFlag::Fua } else { IoFlag::None };
        queue.execute(SectorIo { flag, ..queue.io(IoOp::Write, part) })?;
        if index as u64 == (shared.range.count.div_ceil(chunk) - 1).min(7) {
            queue.flush()?;
        }
    }
    Ok(())
}

/// Has the supervisor run the `--power-cycle` command, and reports what happened to `queue`'s link.
pub(super) fn run(queue: &mut IoQueue) -> EngineResult {
    let (shared, ctx) = (queue.shared, queue.shared.ctx);
    last_writes(queue)?;
    let mut unflushed = shared.flushes.pending();
    unflushed.sort_by_key(|write| write.sectors.first);
    ctx.send_figures();
    let read = queue.link.info().read(LbaRange::one(shared.range.first));
    let mut is_working = thread::scope(|scope| -> EngineResult<bool> {
        let command = scope.spawn(|| {
            ctx.supervisor.call(EngineRequest::CutPower);
            *ctx.power_cut.lock() =
                Some(PowerCutObservations { link: LinkAfterCut::Silent, unflushed });
        });
        // A proxy or a server may close an idle link, and that would look like a cut.
        while !command.is_finished() {
            if queue.link.try_read(read)?.is_none() {
                return Ok(false);
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(true)
    })?;
    if is_working {
        queue.link.drop_page_cache()?;
        is_working = queue.link.try_read(read)?.is_some();
    }
    report_link(ctx, if is_working { LinkAfterCut::Working } else { LinkAfterCut::Dead });
    Ok(())
}

/// Tells the supervisor what happened to the old link. Only the first call has any effect.
fn report_link(ctx: &EngineContext, link: LinkAfterCut) {
    if let Some(cut) = ctx.power_cut.lock().take() {
        let exit = EngineExit::PowerCut(PowerCutObservations { link, ..cut });
        ctx.supervisor.send(&EngineMessage::Finished(exit));
    }
}

/// Handles the watchdog's timeout if the old link is being tested, and returns whether it is.
///
/// A link to a target that lost power may never answer, but a slow target looks the same. So the
/// link is dead only if it stays silent for another timeout after a new link has answered. If it
/// answers in the meantime, [`run`] reports that first.
pub(super) fn report_timeout(ctx: &EngineContext) -> bool {
    if ctx.power_cut.lock().is_none() {
        return false;
    }
    let target = target::from_plan(&ctx.plan);
    let (sender, answered) = mpsc::channel();
    // The new link may hang too, so it gets a thread that nothing joins.
    let prober = thread::Builder::new().spawn(move || {
        while !answers_on_new_link(&*target) {
            thread::sleep(POLL_INTERVAL);
        }
        sender.send(())
    });
    let timeout = ctx.plan.target.reconnect.unwrap_or(DEFAULT_BOOT_TIMEOUT);
    if prober.is_ok() && answered.recv_timeout(timeout).is_ok() {
        thread::sleep(ctx.plan.target.request_timeout);
        report_link(ctx, LinkAfterCut::Dead);
    } else {
        report_link(ctx, LinkAfterCut::Silent);
    }
    true
}

/// Whether `target` accepts a new link, and reads its first sector on it.
fn answers_on_new_link(target: &dyn BlockTarget) -> bool {
    let Ok(mut link) = target.open(LinkPurpose::Reopen, 1) else { return false };
    let read = link.info().read(LbaRange::one(0));
    matches!(link.call(read).1, IoReply::Done(_))
}

/// Decides whether the power was really cut. `lost_data` is whether any write, even an unflushed
/// one, was lost.
pub(super) fn evaluate(cut: &PowerCutObservations, lost_data: bool) -> Check {
    let reached = |sign: &str| {
        Check::new(ID, Status::Pass, format!("--power-cycle reached the target: {sign}"))
    };
    let link = match cut.link {
        _ if lost_data => return reached("writes were lost"),
        LinkAfterCut::Dead => return reached("the connection that was open stopped working"),
        LinkAfterCut::Working => "the connection that was open still works",
        LinkAfterCut::Silent => {
            "the target was too slow to show whether the old connection still works"
        }
    };
    let message = format!(
        "nothing shows that --power-cycle cut the power: {link}, and no unflushed write was lost"
    );
    let remedy = "check that the command cuts this target's power. If the target can hide a cut, \
                  verify the ledger with --verify-only";
    Check::new(ID, Status::CouldNotRun, message).note("next", remedy)
}
