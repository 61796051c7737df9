//! The removable-medium test (`-R`): the medium is ejected and inserted, and the target must report
//! both events.

use std::time::{Duration, Instant};

use brownout_base::{Check, Status, WarningKind};

use super::guarded_link::{GuardedLink, PREFILLS};
use super::io_queue::IoQueue;
use super::shared::SharedState;
use super::{EarlyExit, EngineResult, opening, phases};
use crate::message::{EngineQuestion, MediumChange};
use crate::pattern::SectorHeader;
use crate::target::scsi::Cdb;
use crate::target::{IoOp, IoReply, IoRequest, LinkPurpose, TargetError};
use crate::{Error, LbaRange};

const ID: &str = "media/change";
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MANUAL_CHANGE_TIMEOUT: Duration = Duration::from_secs(600);
/// How many iSCSI sessions stay open during the change. Each must get a UNIT ATTENTION.
const WATCHING_SESSIONS: usize = 3;

/// An iSCSI session that stays open during a medium change, and whether it got its UNIT ATTENTION.
struct WatchingSession {
    link: GuardedLink,
    is_notified: bool,
}

fn fail(shared: &SharedState<'_>, id: &str, message: impl std::fmt::Display) -> EarlyExit {
    shared.ctx.report_finding(Check::new(id, Status::Fail, message), None);
    EarlyExit::Failed
}

/// Whether the medium is present, or `None` if that is unclear. A local device is reopened for each
/// poll, because an open descriptor can prevent ejection.
fn is_medium_present(
    shared: &SharedState<'_>,
    sessions: &mut [WatchingSession],
) -> EngineResult<Option<bool>> {
    if sessions.is_empty() {
        let link =
            opening::open_link(shared.ctx, shared.target, LinkPurpose::Reopen, 1, Duration::ZERO);
        return Ok(Some(link.is_ok_and(|link| link.info().size_bytes > 0)));
    }
    let (request, mut states) = (
        IoRequest::new(IoOp::Scsi(Cdb::TEST_UNIT_READY), 0, 0, shared.info.dialects[0]),
        Vec::new(),
    );
    for WatchingSession { link, is_notified } in sessions {
        states.push(match link.call(request)?.1 {
            IoReply::LinkDown => return Err(link.report_link_error(Some(request))),
            IoReply::Done(_) => Some(true),
            IoReply::Failed(TargetError::Sense(sense)) => {
                *is_notified |= sense.is_medium_change();
                sense.is_not_ready().then_some(false)
            }
            _ => None,
        });
    }
    Ok(states[0].filter(|_| states.iter().all(|reply| *reply == states[0])))
}

fn wait_for(
    shared: &SharedState<'_>,
    sessions: &mut [WatchingSession],
    change: MediumChange,
) -> EngineResult {
    let is_scripted = shared.ctx.supervisor.ask(EngineQuestion::ChangeMedium(change));
    let (started, verb) =
        (Instant::now(), if change == MediumChange::Eject { "ejected" } else { "inserted" });
    let timeout =
        if is_scripted { shared.ctx.plan.target.request_timeout } else { MANUAL_CHANGE_TIMEOUT };
    while is_medium_present(shared, sessions)? != Some(change == MediumChange::Insert) {
        match (started.elapsed() > timeout, is_scripted) {
            (false, _) => std::thread::sleep(POLL_INTERVAL),
            (true, true) => {
                return Err(fail(
                    shared,
                    ID,
                    format!(
                        "{timeout:?} after the -H command {verb} the medium, the target still does not report the change"
                    ),
                ));
            }
            (true, false) => return Err(Error::MediumUnchanged(verb).into()),
        }
    }
    Ok(())
}

/// Runs the medium change. Returns new queues, with the range filled and audited on the new medium.
pub(super) fn change_medium<'w>(
    shared: &'w SharedState<'w>,
    mut queues: Vec<IoQueue<'w>>,
) -> EngineResult<Vec<IoQueue<'w>>> {
    let (ctx, ends) = (
        shared.ctx,
        [shared.range.first, shared.range.end() - 1].map(|sector| LbaRange::new(sector, 1)),
    );
    if let Some(quirk) = ctx.quirks().skips("eject") {
        ctx.skip(ID.to_owned(), format!("quirk {quirk}"));
        return Ok(queues);
    }
    if !shared.info.may_be_removable {
        ctx.cannot_run(ID, "-R", "the target has no removable medium");
        return Ok(queues);
    }
    queues[0].transfer(IoOp::Write, ends[0])?;
    queues[0].flush()?;
    let session_count = if shared.info.is_scsi() { WATCHING_SESSIONS } else { 0 };
    let mut sessions: Vec<WatchingSession> = queues
        .into_iter()
        .take(session_count)
        .map(|queue| WatchingSession { link: queue.link, is_notified: false })
        .collect();
    shared.target.release();
    wait_for(shared, &mut sessions, MediumChange::Eject)?;
    // Read both ends of the range, because a cache may hold the sector that was read last.
    let reads = ends.map(|end| shared.request(IoOp::Read, end, shared.info.dialects[0]));
    if let Some(WatchingSession { link: port, .. }) = sessions.first_mut() {
        for read in reads {
            if port.try_read(read, PREFILLS[0])?.is_some() {
                return Err(fail(
                    shared,
                    "media/stale-read",
                    format!("the {read} succeeded although the medium was ejected"),
                ));
            }
        }
    }
    wait_for(shared, &mut sessions, MediumChange::Insert)?;
    let depth = shared.limits.queue_depths[0];
    let link = opening::open_link(
        ctx,
        shared.target,
        LinkPurpose::Queue(0),
        depth,
        ctx.plan.target.request_timeout,
    );
    let mut port = GuardedLink::new(
        ctx,
        0,
        link.map_err(|cause| Error::Open { name: ctx.plan.target.name.clone(), cause })?,
        depth,
    );
    if !port.info().has_same_geometry(&shared.info) {
        return Err(Error::MediumSizeChanged.into());
    }
    let unnotified = sessions.iter().filter(|session| !session.is_notified).count();
    let has_new_sequence = shared.info.disk_sequence.is_none()
        || port.info().disk_sequence != shared.info.disk_sequence;
    ctx.pin(
        "media-change",
        if unnotified == 0 && has_new_sequence { "announced" } else { "silent" },
    );
    let unannounced = |how: &str| {
        let message = format!("the target did not announce the medium change: {how}");
        Check::new("media/announcement", Status::Fail, message)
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
        ctx.pass(ID, "the medium was ejected and inserted, and the target reported both");
    }
    drop(sessions);
    let start = port.try_read(reads[0], PREFILLS[0])?;
    let is_same = start
        .and_then(|buffer| SectorHeader::parse(buffer.bytes()))
        .is_some_and(|header| header.run_id == shared.pattern.run_id);
    if !is_same {
        ctx.note("medium", "the inserted medium is not the one that was ejected");
        opening::confirm(ctx, &mut port, &shared.limits)?;
    }
    let mut queues = phases::open_queues(shared, port);
    if !is_same {
        shared.table.set_content(shared.range, super::table::SectorContent::Unknown);
        phases::fill(&mut queues)?;
    }
    phases::audit(&mut queues, "audit/medium", "the audit after the medium change").map(|()| queues)
}
