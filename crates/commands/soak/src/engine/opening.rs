//! Opens the target and its I/O queues, and gets the user's consent before any write.

use std::time::Duration;

use brownout_base::{Check, Status, WarningKind, format_size};

use super::classify::DamageKind;
use super::context::EngineContext;
use super::guarded_link::RangeCheckedLink;
use super::io_queue::IoQueue;
use super::limits::{IoLimits, allowed_dialects};
use super::shared::SharedState;
use super::{EngineResult, matrix};
use crate::message::{EngineMessage, EngineRequest};
use crate::quirks::ActiveQuirks;
use crate::signature::{SCAN_BYTES, recognise};
use crate::target::{IoDialect, IoFeature, LinkError, OpenError, TargetIdentity};
use crate::{Error, LbaRange};

const MAX_IN_FLIGHT: usize = 4096;

/// Opens the first link, reports what the target is, and selects the quirks that apply to it.
pub(super) fn open_first_link(ctx: &'static EngineContext) -> Result<RangeCheckedLink, Error> {
    let plan = &ctx.plan;
    // This link takes every request, in case the target allows no other link.
    let depth = plan.load.workers * plan.load.depth;
    if depth > MAX_IN_FLIGHT {
        return Err(Error::TooManyInFlight(depth));
    }
    let timeout = plan.target.reconnect.unwrap_or_default();
    let link = RangeCheckedLink::open_first(ctx, depth, timeout)?;
    let info = link.info();
    let geometry = format!("{} ({})", info.geometry(), format_size(info.size_bytes));
    ctx.note("target", format!("{}: {}, {geometry}", plan.target.name, info.description));
    let TargetIdentity { name, version, revision, id } = &info.identity;
    ctx.note("identity", format!("name={name} version={version} revision={revision} id={id:?}"));
    let known: Vec<&str> = (IoFeature::ALL.map(IoFeature::name).into_iter())
        .chain(IoDialect::ALL.map(IoDialect::name))
        .chain(["read", "write", "unknown", "abort", "eject", "payload", "announcement"])
        .chain(matrix::test_names())
        .chain(DamageKind::ALL.map(|kind| kind.name_and_title().0))
        .collect();
    let notify = |line| ctx.note("quirk", line);
    let quirks =
        ActiveQuirks::select(&plan.quirks, &plan.forced_quirks, &info.identity, &known, notify);
    let quirks = ctx.quirks.get_or_init(|| quirks);
    let mut skipped = IoDialect::ALL.to_vec();
    skipped.retain(|dialect| quirks.skips(dialect.name()).is_some());
    if ctx.target.disable_dialects(&skipped) && allowed_dialects(ctx, info).is_empty() {
        drop(link);
        return RangeCheckedLink::open_first(ctx, depth, timeout);
    }
    Ok(link)
}

/// Creates the I/O queues, the first on the link `first`, until a link cannot be opened.
pub(super) fn open_queues(shared: &'static SharedState, first: RangeCheckedLink) -> Vec<IoQueue> {
    let ctx = shared.ctx;
    let depths = &shared.limits.queue_depths;
    let mut queues = vec![IoQueue::new(shared, first, depths[0])];
    for (id, &depth) in depths.iter().enumerate().skip(1) {
        let connection = format!("connection {}", id + 1);
        match RangeCheckedLink::open(ctx, id, depth, Duration::ZERO) {
            Ok(link) if link.info().has_same_geometry(&shared.info) => {
                queues.push(IoQueue::new(shared, link, depth));
                continue;
            }
            Ok(link) => {
                let size = link.info().geometry();
                let message =
                    format!("the target reports a different size on {connection}: {size}");
                ctx.fail("target/geometry-stable", message);
            }
            Err(OpenError::Link(LinkError::Protocol(what))) => {
                let message = format!("the target broke its protocol on {connection}: {what}");
                ctx.fail("target/protocol", message);
            }
            Err(error) => {
                let why = match error {
                    OpenError::Link(error) => error.to_string(),
                    error => error.to_string(),
                };
                let message = format!(
                    "the load is lighter than planned: the target accepted {id} of {} connections, and the next failed: {why}. Lower -w, or raise the target's connection limit",
                    depths.len()
                );
                ctx.check(if ctx.plan.load.is_worker_count_given {
                    Check::new("soak/links", Status::not_run(true), message)
                } else {
                    Check::warning("soak/links", WarningKind::AllowedBehaviour, message)
                });
            }
        }
        break;
    }
    queues
}

/// Describes the filesystem or partition signatures of a volume that would start at sector `first`.
fn signatures(link: &mut RangeCheckedLink, limits: &IoLimits, first: u64) -> EngineResult<String> {
    let scanned = LbaRange::new(first, SCAN_BYTES / u64::from(link.info().sector_bytes));
    let mut start = Vec::new();
    for part in scanned.clip(0..link.info().sectors()).chunks(limits.chunk_sectors) {
        let read = link.info().read(part);
        match link.try_read(read)? {
            Some(buffer) => start.extend_from_slice(buffer.bytes()),
            None if link.error().is_some() => return Err(link.report_link_error(Some(read))),
            None => return Ok("unreadable sectors".to_owned()),
        }
    }
    let found = recognise(&start);
    Ok(if found.is_empty() { "no known signature".to_owned() } else { found.join(" and ") })
}

/// Checks that the range can be written, and has the user confirm that it may be overwritten.
pub(super) fn confirm(
    ctx: &EngineContext,
    link: &mut RangeCheckedLink,
    limits: &IoLimits,
) -> EngineResult {
    let range = ctx.plan.range;
    let info = link.info().clone();
    if info.is_read_only {
        return Err(Error::ReadOnly.into());
    }
    let page = brownout_sys::page_bytes();
    let splits_page = |edge: u64| edge != info.sectors() && !info.offset(edge).is_multiple_of(page);
    if info.is_cached && !info.is_file && (splits_page(range.first) || splits_page(range.end())) {
        return Err(Error::RangeNotPageAligned(page).into());
    }
    let mut found = format!("The target starts with {}.", signatures(link, limits, 0)?);
    if range.first > 0 {
        found += &format!(" The range starts with {}.", signatures(link, limits, range.first)?);
    }
    let warning = format!(
        "{range} ({}) of {}.\n{found}\nA faulty device may misplace a write, and so damage data outside the range too.",
        format_size(info.offset(range.count)),
        ctx.plan.target.name
    );
    ctx.supervisor.call(EngineRequest::Confirm(warning));
    ctx.supervisor.send(&EngineMessage::Identity(info.identity));
    Ok(())
}
