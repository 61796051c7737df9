//! Works out the sizes, alignments and queue depths of a run's requests.

use procfs::{Current, Meminfo};

use super::context::EngineContext;
use super::table::SectorTable;
use crate::options::SoakPlan;
use crate::target::{IoDialect, MAX_TRANSFER_BYTES, TargetInfo};
use crate::{Error, LbaRange};

const DEFAULT_CHUNK_BYTES: u32 = 128 << 10;
/// The largest transfer that is tested on a target that states no maximum.
const DEFAULT_MAX_TRANSFER_BYTES: u32 = 4 << 20;
const MAX_BLOCKING_QUEUES: usize = 4;
/// An estimate of the memory that an I/O queue needs, apart from its buffers.
const QUEUE_OVERHEAD_BYTES: u64 = 2 << 20;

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
pub(super) fn allowed_dialects(ctx: &EngineContext, info: &TargetInfo) -> Vec<IoDialect> {
    let is_usable = |dialect: &IoDialect| {
        ctx.plan.allows(*dialect) && ctx.quirks().skips(dialect.name()).is_none()
    };
    info.dialects.iter().copied().filter(is_usable).collect()
}

/// Divides the requests in flight among I/O queues. A request in a blocking dialect needs a thread
/// to itself, so one worker may get several queues.
fn queue_depths(ctx: &EngineContext, info: &TargetInfo, dialects: &[IoDialect]) -> Vec<usize> {
    let load = &ctx.plan.load;
    let max = ctx.quirks().limits().in_flight;
    let workers = load.workers.min(max);
    let depth = load.depth.min(max / workers);
    if !info.has_multi_conn {
        return vec![workers * depth];
    }
    let blocking = match dialects.iter().filter(|dialect| dialect.is_blocking()).count() {
        0 => 0,
        all if all == dialects.len() => depth,
        _ => (depth / 2).min(MAX_BLOCKING_QUEUES),
    };
    // The deep queue comes first, because the matrix runs on queue 0 and needs concurrent requests.
    let mut worker = if depth > blocking { vec![depth - blocking] } else { Vec::new() };
    worker.extend(vec![1; blocking]);
    worker.repeat(workers)
}

impl IoLimits {
    pub(super) fn new(ctx: &EngineContext, info: &TargetInfo) -> Result<Self, Error> {
        let (range, sector_bytes) = (ctx.plan.range, info.sector_bytes);
        if range.end() > info.sectors() {
            return Err(Error::RangeTooLarge { range, sectors: info.sectors(), sector_bytes });
        }
        let quirks = ctx.quirks().limits();
        let (given, quirk) = (ctx.plan.load.max_transfer_bytes, quirks.transfer_bytes);
        let stated = [given, quirk, info.max_transfer_bytes].into_iter().flatten().min();
        let max = stated.unwrap_or(DEFAULT_MAX_TRANSFER_BYTES).min(MAX_TRANSFER_BYTES);
        if max < sector_bytes {
            return Err(Error::TransferTooSmall { max_bytes: max, sector_bytes });
        }
        let usable = allowed_dialects(ctx, info);
        if !usable.iter().any(|dialect| dialect.can_address(LbaRange::one(range.end() - 1))) {
            return Err(Error::NoDialect(IoDialect::join(&info.dialects, ", ")));
        }
        let unit = info.alignment.map_or(4096, |unit| unit.max(quirks.alignment));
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
    pub(super) fn require_memory(&self, plan: &SoakPlan, info: &TargetInfo) -> Result<(), Error> {
        let cells = plan.range.count.saturating_add(plan.range.count / plan.load.stripe_sectors);
        let table_bytes = cells.saturating_mul(SectorTable::BYTES_PER_SECTOR);
        let mut buffer_bytes = 3 * info.offset(self.max_sectors);
        for &depth in &self.queue_depths {
            // Count each buffer twice, because a network link keeps a copy of its unsent data.
            buffer_bytes +=
                QUEUE_OVERHEAD_BYTES + 2 * depth as u64 * info.offset(self.chunk_sectors);
        }
        let needed_mib = table_bytes.saturating_add(buffer_bytes) >> 20;
        // A sandbox may hide this information, and the run can still be tried.
        let available = Meminfo::current().ok().and_then(|memory| memory.mem_available);
        let free_mib = available.unwrap_or(u64::MAX) >> 20;
        if needed_mib > free_mib {
            return Err(Error::OutOfMemory { needed_mib, free_mib });
        }
        Ok(())
    }
}
