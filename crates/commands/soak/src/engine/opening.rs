//! Opens the target, works out the limits on its I/O, and gets the user's consent before any write.

use std::time::{Duration, Instant};

use brownout_report::format_size;

use super::context::EngineContext;
use super::guarded_link::{GuardedLink, PREFILLS};
use super::table::SectorTable;
use super::{EngineResult, matrix};
use crate::message::{EngineMessage, EngineQuestion};
use crate::quirks::ActiveQuirks;
use crate::signature::{SCAN_BYTES, recognise};
use crate::target::{
    BlockTarget, Dialect, IoFeature, IoOp, IoRequest, LinkPurpose, MAX_TRANSFER_BYTES, MultiConn,
    OpenError, TargetInfo, TargetLink,
};
use crate::{Error, LbaRange};

const DEFAULT_CHUNK_BYTES: u32 = 128 << 10;
/// The largest transfer that is tested on a target that states no maximum.
const DEFAULT_MAX_TRANSFER_BYTES: u32 = 4 << 20;
const MAX_IN_FLIGHT: usize = 4096;
const MAX_BLOCKING_QUEUES: usize = 4;
/// An estimate of the memory that an I/O queue needs, apart from its buffers.
const QUEUE_OVERHEAD_BYTES: u64 = 2 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The request sizes, buffer alignments and queue depths that the options, the quirks and the
/// target allow.
pub(super) struct IoLimits {
    /// The maximum number of sectors in a request of the fill, the audits and the random I/O.
    pub(super) chunk_sectors: u64,
    /// The maximum number of sectors in any request that the target is required to serve.
    pub(super) max_sectors: u64,
    /// Whether the user or the target stated `max_sectors`, so that a test may try to exceed it.
    pub(super) is_limit_stated: bool,
    /// The offsets into a page at which a buffer may start. A repeated offset is picked more often.
    pub(super) page_offsets: Vec<usize>,
    /// The depth of each I/O queue.
    pub(super) queue_depths: Vec<usize>,
}

/// The dialects of a link that neither `--dialect` nor a quirk rules out.
pub(super) fn allowed_dialects(ctx: &EngineContext, info: &TargetInfo) -> Vec<Dialect> {
    let is_usable = |dialect: &Dialect| {
        ctx.plan.allows(*dialect) && ctx.quirks().skips(dialect.name()).is_none()
    };
    info.dialects.iter().copied().filter(is_usable).collect()
}

/// Divides the requests in flight among I/O queues. A request in a blocking dialect needs a thread
/// to itself, so one worker may get several queues.
fn queue_depths(ctx: &EngineContext, info: &TargetInfo, dialects: &[Dialect]) -> Vec<usize> {
    let (load, max) = (&ctx.plan.load, ctx.quirks().max_in_flight().unwrap_or(usize::MAX));
    let workers = load.workers.min(max);
    let depth = load.depth.min(max / workers);
    let blocking = match dialects.iter().filter(|dialect| dialect.is_blocking()).count() {
        0 => 0,
        all if all == dialects.len() => depth,
        _ => (depth / 2).min(MAX_BLOCKING_QUEUES),
    };
    // The deep queue comes first, because the matrix runs on queue 0 and needs concurrent requests.
    let deep = Some(depth - blocking).filter(|&rest| rest > 0);
    let worker = deep.into_iter().chain(std::iter::repeat_n(1, blocking));
    match info.multi_conn {
        MultiConn::Unsupported => vec![workers * depth],
        MultiConn::Supported => worker.collect::<Vec<usize>>().repeat(workers),
    }
}

impl IoLimits {
    pub(super) fn new(ctx: &EngineContext, info: &TargetInfo) -> Result<Self, Error> {
        let (range, sector_bytes) = (ctx.plan.range, info.sector_bytes);
        if range.end() > info.sectors() {
            return Err(Error::RangeTooLarge { range, sectors: info.sectors(), sector_bytes });
        }
        let (given, quirk) = (ctx.plan.load.max_transfer_bytes, ctx.quirks().max_transfer_bytes());
        let stated = [given, quirk, info.max_transfer_bytes].into_iter().flatten().min();
        let max = stated.unwrap_or(DEFAULT_MAX_TRANSFER_BYTES).min(MAX_TRANSFER_BYTES);
        if max < sector_bytes {
            return Err(Error::TransferTooSmall { max_bytes: max, sector_bytes });
        }
        let usable = allowed_dialects(ctx, info);
        if !usable.iter().any(|dialect| dialect.can_address(range.end() - 1, 1)) {
            let names: Vec<&str> = info.dialects.iter().map(|dialect| dialect.name()).collect();
            return Err(Error::NoDialect(names.join(", ")));
        }
        let unit =
            info.alignment.map_or(4096, |unit| unit.max(ctx.quirks().alignment().unwrap_or(1)));
        let page_offsets = [0, 0, 0, 1, 2, 4, 512, 4096 - 512, 4096 - unit.min(4096)];
        Ok(Self {
            chunk_sectors: (max.min(given.unwrap_or(DEFAULT_CHUNK_BYTES)) / sector_bytes).into(),
            max_sectors: (max / sector_bytes).into(),
            is_limit_stated: stated.is_some() && quirk.is_none(),
            page_offsets: page_offsets.into_iter().filter(|offset| offset % unit == 0).collect(),
            queue_depths: queue_depths(ctx, info, &usable),
        })
    }

    /// Refuses a run that needs more memory than this machine has available.
    pub(super) fn require_memory(
        &self,
        ctx: &EngineContext,
        info: &TargetInfo,
    ) -> Result<(), Error> {
        let (sectors, sector_bytes) = (ctx.plan.range.count, u64::from(info.sector_bytes));
        let table_bytes = sectors
            .saturating_add(sectors / ctx.plan.load.stripe_sectors)
            .saturating_mul(SectorTable::BYTES_PER_SECTOR);
        // Count each buffer twice, because a network link keeps a copy of the data that it has yet
        // to send.
        let buffers = self.queue_depths.iter().map(|&depth| {
            QUEUE_OVERHEAD_BYTES + 2 * depth as u64 * self.chunk_sectors * sector_bytes
        });
        let needed_mib = table_bytes
            .saturating_add(buffers.sum::<u64>() + 3 * self.max_sectors * sector_bytes)
            >> 20;
        let meminfo = std::fs::read_to_string("/proc/meminfo")?;
        let free_kib = meminfo.lines().find_map(|line| {
            line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
        });
        match free_kib.map(|kib| kib >> 10) {
            Some(free_mib) if needed_mib > free_mib => {
                Err(Error::OutOfMemory { needed_mib, free_mib })
            }
            _ => Ok(()),
        }
    }
}

/// Opens a link, retrying for up to `timeout`.
pub(super) fn open_link(
    ctx: &EngineContext,
    target: &dyn BlockTarget,
    purpose: LinkPurpose,
    depth: usize,
    timeout: Duration,
) -> Result<Box<dyn TargetLink>, OpenError> {
    let started = Instant::now();
    loop {
        match ctx.logs.watch("opening the target", || target.open(purpose, depth)) {
            Err(_) if started.elapsed() < timeout => std::thread::sleep(RETRY_INTERVAL),
            opened => return opened,
        }
    }
}

/// The total queue depth. The first link is opened with it, in case the target allows no other
/// link.
pub(super) fn total_depth(ctx: &EngineContext) -> usize {
    ctx.plan.load.workers * ctx.plan.load.depth
}

/// Opens the first link, reports what the target is, and selects the quirks that apply to it.
pub(super) fn open_first_link(
    ctx: &'static EngineContext,
    target: &dyn BlockTarget,
) -> Result<GuardedLink, Error> {
    let (plan, depth) = (&ctx.plan, total_depth(ctx));
    if depth > MAX_IN_FLIGHT {
        return Err(Error::TooManyInFlight(depth));
    }
    let connect = || {
        open_link(
            ctx,
            target,
            LinkPurpose::Queue(0),
            depth,
            plan.target.reconnect.unwrap_or_default(),
        )
        .map_err(|cause| Error::Open { name: plan.target.name.clone(), cause })
    };
    let mut link = connect()?;
    let (info, identity) = (link.info(), &link.info().identity);
    let geometry = format!(
        "{} sectors of {} bytes ({})",
        info.sectors(),
        info.sector_bytes,
        format_size(info.size_bytes)
    );
    ctx.note("target", format!("{}: {}, {geometry}", plan.target.name, info.description));
    let numbers = format!("version={} revision={}", identity.version, identity.revision);
    ctx.note("identity", format!("name={} {numbers} id={:?}", identity.name, identity.id));
    let known: Vec<&str> = (IoFeature::ALL.map(IoFeature::name).into_iter())
        .chain(Dialect::ALL.map(Dialect::name))
        .chain(["read", "write", "unknown", "abort", "eject", "payload", "announcement"])
        .chain(matrix::test_names())
        .chain(super::classify::DamageKind::ALL.map(super::classify::DamageKind::name))
        .collect();
    ctx.quirks.get_or_init(|| {
        ActiveQuirks::select(&plan.quirks, &plan.forced_quirks, identity, &known, |line| {
            ctx.note("quirk", line)
        })
    });
    let skipped =
        Dialect::ALL.into_iter().filter(|dialect| ctx.quirks().skips(dialect.name()).is_some());
    if target.disable_dialects(&skipped.collect::<Vec<Dialect>>())
        && allowed_dialects(ctx, info).is_empty()
    {
        drop(link);
        link = connect()?;
    }
    Ok(GuardedLink::new(ctx, 0, link, depth))
}

/// Describes the filesystem or partition signatures of a volume that would start at sector `first`.
fn describe_signatures(
    link: &mut GuardedLink,
    limits: &IoLimits,
    first: u64,
) -> EngineResult<String> {
    let (info, mut start) = (link.info().clone(), Vec::new());
    let sector_bytes = u64::from(info.sector_bytes);
    for part in LbaRange::new(first, SCAN_BYTES / sector_bytes)
        .clip(0..info.sectors())
        .chunks(limits.chunk_sectors)
    {
        let read = IoRequest::new(
            IoOp::Read,
            part.first * sector_bytes,
            (part.count * sector_bytes) as u32,
            info.dialects[0],
        );
        match link.try_read(read, PREFILLS[0])? {
            Some(buffer) => start.extend_from_slice(buffer.bytes()),
            None if link.error().is_some() => return Err(link.report_link_error(Some(read))),
            None => return Ok("unreadable sectors".to_owned()),
        }
    }
    Ok(Some(recognise(&start).join(" and "))
        .filter(|found| !found.is_empty())
        .unwrap_or("no known signature".to_owned()))
}

/// Checks that the range can be written, and has the user confirm that it may be overwritten.
pub(super) fn confirm(
    ctx: &EngineContext,
    link: &mut GuardedLink,
    limits: &IoLimits,
) -> EngineResult {
    let (range, info) = (ctx.plan.range, link.info().clone());
    let bytes = |sectors: u64| sectors * u64::from(info.sector_bytes);
    if info.is_read_only {
        return Err(Error::ReadOnly.into());
    }
    let edges = [range.first, range.end()].into_iter().filter(|&edge| edge != info.sectors());
    let page = brownout_sys::page_bytes();
    if info.is_cached && !info.is_file && edges.into_iter().any(|edge| bytes(edge) % page != 0) {
        return Err(Error::RangeNotPageAligned(page).into());
    }
    let mut found = format!("The target starts with {}.", describe_signatures(link, limits, 0)?);
    if range.first > 0 {
        found +=
            &format!(" The range starts with {}.", describe_signatures(link, limits, range.first)?);
    }
    let warning = format!(
        "{range} ({}) of {}.\n{found}\nA faulty device may misplace a write, and so damage data outside the range too.",
        format_size(bytes(range.count)),
        ctx.plan.target.name
    );
    ctx.supervisor.ask(EngineQuestion::Confirm(warning));
    ctx.supervisor.send(&EngineMessage::Identity(info.identity));
    Ok(())
}
