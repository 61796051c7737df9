//! The removable-medium test (`-R`): the target must report both an ejection and an insertion.

use std::time::Duration;

use brownout_base::{Status, WarningKind};
use brownout_sys::wait_until;

use super::context::failure;
use super::guarded_link::RangeCheckedLink;
use super::io_queue::IoQueue;
use super::shared::SharedState;
use super::table::SectorContent;
use super::{EarlyExit, EngineResult, opening, phases};
use crate::message::{EngineRequest, MediumChange};
use crate::pattern::SectorHeader;
use crate::target::scsi::Cdb;
use crate::target::{IoOp, IoReply, LinkPurpose, TargetError};
use crate::{Error, LbaRange};

const ID: &str = "media/change";
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MANUAL_CHANGE_TIMEOUT: Duration = Duration::from_secs(600);
/// How many iSCSI sessions stay open during the change. Each must get a UNIT ATTENTION.
const WATCHING_SESSIONS: usize = 3;

/// An iSCSI session that stays open during a medium change, and whether it got its UNIT ATTENTION.
struct WatchingSession {
    link: RangeCheckedLink,
    is_notified: bool,
}

/// Whether every session reports the state that `change` should leave. A local device has no
/// sessions, and is reopened for each poll, because an open descriptor can prevent ejection.
fn has_changed(
    shared: &SharedState,
    sessions: &mut [WatchingSession],
    change: MediumChange,
) -> EngineResult<bool> {
    let expects_medium = change == MediumChange::Insert;
    if sessions.is_empty() {
        let link = shared.ctx.open_link(LinkPurpose::Reopen, 1, Duration::ZERO);
        return Ok(link.is_ok_and(|link| link.info().size_bytes > 0) == expects_medium);
    }
    let request = shared.info.command(IoOp::Scsi(Cdb::TEST_UNIT_READY), 0);
    let mut all_agree = true;
    for WatchingSession { link, is_notified } in sessions {
        all_agree &= match link.call(request)?.1 {
            IoReply::LinkDown => return Err(link.report_link_error(Some(request))),
            IoReply::Done(_) => expects_medium,
            IoReply::Failed(TargetError::Sense(sense)) => {
                *is_notified |= sense.is_medium_change();
                sense.is_not_ready() && !expects_medium
            }
            _ => false,
        };
    }
    Ok(all_agree)
}

/// Has the supervisor make `change`, and waits until the target reports it.
fn make_change(
    shared: &SharedState,
    sessions: &mut [WatchingSession],
    change: MediumChange,
) -> EngineResult {
    let ctx = shared.ctx;
    ctx.supervisor.call(EngineRequest::ChangeMedium(change));
    let (has_hook, timeout) = (ctx.plan.has_medium_hook, ctx.plan.target.request_timeout);
    let limit = if has_hook { timeout } else { MANUAL_CHANGE_TIMEOUT };
    if wait_until(limit, POLL_INTERVAL, || has_changed(shared, sessions, change))? {
        return Ok(());
    }
    let verb = if change == MediumChange::Eject { "ejected" } else { "inserted" };
    if !has_hook {
        return Err(Error::MediumUnchanged(verb).into());
    }
    let message = format!(
        "{timeout:?} after the -H command {verb} the medium, the target still does not report the change"
    );
    ctx.fail(ID, message);
    Err(EarlyExit::Failed)
}

/// Reports whether the target announced the new medium to `sessions`, or on the new `link`.
fn report_announcement(
    shared: &SharedState,
    sessions: &[WatchingSession],
    link: &RangeCheckedLink,
) {
    let ctx = shared.ctx;
    let unnotified = sessions.iter().filter(|session| !session.is_notified).count();
    let old_sequence = shared.info.disk_sequence;
    let has_new_sequence = old_sequence.is_none() || link.info().disk_sequence != old_sequence;
    let is_announced = unnotified == 0 && has_new_sequence;
    ctx.pin("media-change", if is_announced { "announced" } else { "silent" });
    let unannounced = |how: &str| {
        let message = format!("the target did not announce the medium change: {how}");
        failure("media/announcement", message)
            .note("so", "a host would keep using its cached data from the old medium")
    };
    if unnotified > 0 {
        let how = format!("{unnotified} of {} sessions got no UNIT ATTENTION", sessions.len());
        ctx.report_finding(unannounced(&how), None);
    } else if !has_new_sequence {
        // Linux keeps the number when a correct device is only resized, or set offline and online.
        let check = unannounced("the disk's sequence number did not change");
        ctx.report_finding(check.into_warning(WarningKind::AllowedBehaviour), None);
    } else {
        let message = "the medium was ejected and inserted, and the target reported both";
        ctx.simple_check(ID, Status::Pass, message);
    }
}

/// Runs the medium change. Returns new queues, with the range filled and audited on the new medium.
pub(super) fn change_medium(mut queues: Vec<IoQueue>) -> EngineResult<Vec<IoQueue>> {
    let shared = queues[0].shared;
    let ctx = shared.ctx;
    if let Some(quirk) = ctx.quirks().skips("eject") {
        ctx.skip(ID, format!("quirk {quirk}"));
        return Ok(queues);
    }
    if !shared.info.may_be_removable {
        ctx.cannot_run(ID, "-R", "the target has no removable medium");
        return Ok(queues);
    }
    let ends = [shared.range.first, shared.range.end() - 1].map(LbaRange::one);
    queues[0].write(ends[0])?;
    queues[0].flush()?;
    queues.truncate(if shared.info.is_scsi() { WATCHING_SESSIONS } else { 0 });
    let watch = |queue: IoQueue| WatchingSession { link: queue.link, is_notified: false };
    let mut sessions: Vec<WatchingSession> = queues.into_iter().map(watch).collect();
    ctx.target.release();
    make_change(shared, &mut sessions, MediumChange::Eject)?;
    if let Some(session) = sessions.first_mut() {
        // Read both ends of the range, because a cache may hold the sector that was read last.
        for read in ends.map(|end| shared.info.read(end)) {
            if session.link.try_read(read)?.is_some() {
                let message = format!("the {read} succeeded although the medium was ejected");
                ctx.fail("media/stale-read", message);
                return Err(EarlyExit::Failed);
            }
        }
    }
    make_change(shared, &mut sessions, MediumChange::Insert)?;
    let depth = shared.limits.queue_depths[0];
    let mut link = RangeCheckedLink::open_first(ctx, depth, ctx.plan.target.request_timeout)?;
    if !link.info().has_same_geometry(&shared.info) {
        return Err(Error::MediumSizeChanged.into());
    }
    report_announcement(shared, &sessions, &link);
    drop(sessions);
    let start = link.try_read(shared.info.read(ends[0]))?;
    let header = start.and_then(|buffer| SectorHeader::parse(buffer.bytes()));
    let is_same = header.is_some_and(|header| header.run_id == shared.pattern.run_id);
    if !is_same {
        ctx.note("medium", "the inserted medium is not the one that was ejected");
        opening::confirm(ctx, &mut link, &shared.limits)?;
    }
    let mut queues = opening::open_queues(shared, link);
    if !is_same {
        shared.table.set_content(shared.range, SectorContent::Unknown);
        phases::fill(&mut queues)?;
    }
    phases::audit(&mut queues, "audit/medium", "the audit after the medium change").map(|()| queues)
}
