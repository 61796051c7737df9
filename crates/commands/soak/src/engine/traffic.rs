//! The random I/O of the soak phase: 45% writes, 45% verified reads and 10% other commands.

use std::time::Duration;

use brownout_base::{Rng, Seed};

use super::EngineResult;
use super::io_queue::{IoQueue, SectorIo};
use super::matrix::TestMatrix;
use super::stripes::{LOCK_RETRY_INTERVAL, StripeLockMode};
use crate::LbaRange;
use crate::target::{IoDialect, IoFeature, IoFlag, IoOp};

const ABORT_ONE_IN: u64 = 1000;
const FUA_ONE_IN: u64 = 50;
/// How many random locations a request tries before it waits for stripe locks to be released.
const MAX_PLACEMENT_TRIES: usize = 4;
/// During a periodic audit, one request in this many on the first queue is an audit read.
const AUDIT_ONE_IN: u64 = 4;
/// The audit's share of a sequential run, which may not use the clock and so always audits.
const SEQUENTIAL_AUDIT_ONE_IN: u64 = 64;

/// The commands other than read and write, each with the feature that it needs and its weight.
const OTHER_OPS: [(IoFeature, IoOp, IoFlag, usize); 8] = [
    (IoFeature::Flush, IoOp::Flush, IoFlag::None, 2),
    (IoFeature::Discard, IoOp::Discard, IoFlag::None, 1),
    (IoFeature::Zero, IoOp::Zero, IoFlag::None, 1),
    (IoFeature::ZeroNoHole, IoOp::Zero, IoFlag::NoHole, 1),
    (IoFeature::BlockStatus, IoOp::BlockStatus, IoFlag::None, 1),
    (IoFeature::BlockStatus, IoOp::BlockStatus, IoFlag::OnePiece, 1),
    (IoFeature::Cache, IoOp::Cache, IoFlag::None, 1),
    (IoFeature::Geometry, IoOp::Geometry, IoFlag::None, 3),
];

/// Generates one I/O queue's random requests from the run's seed.
pub(super) struct TrafficGenerator {
    random: Rng,
    dialects: Vec<IoDialect>,
    /// The commands other than read and write to pick from, each repeated according to its weight.
    other_ops: Vec<(IoOp, IoFlag)>,
    has_fua: bool,
    /// Whether discard and zeroing can carry FUA, which is possible only on NBD.
    has_discard_fua: bool,
    has_whole_reads: bool,
    sends_aborts: bool,
    /// The last few ranges that were modified, which later requests are biased towards.
    recent: [LbaRange; 8],
    /// A request that found only locked locations. Picking a new one would skew the mix.
    deferred: Option<SectorIo>,
    pub(super) issued: u64,
}

impl TrafficGenerator {
    pub(super) fn new(queue: &IoQueue) -> Self {
        let (shared, ctx) = (queue.shared, queue.shared.ctx);
        let has = |feature: IoFeature| {
            shared.works(feature) && queue.link.info().support(feature).is_possible()
        };
        let mut other_ops = Vec::new();
        for (feature, op, flag, weight) in OTHER_OPS {
            if has(feature) {
                other_ops.extend(vec![(op, flag); weight]);
            }
        }
        // A blocking request would stall the other requests of a deep queue.
        let mut dialects = queue.dialects.clone();
        dialects.retain(|dialect| queue.depth() == 1 || !dialect.is_blocking());
        // This text selects the random stream. Changing it would change every seed's I/O.
        let purpose = format!("soak lane {}", queue.link.queue_id);
        let is_nbd = shared.info.is_remote() && !shared.info.is_scsi();
        Self {
            random: Rng::new(Seed(ctx.plan.load.seed), &purpose),
            dialects,
            other_ops,
            has_fua: has(IoFeature::Fua),
            has_discard_fua: has(IoFeature::Fua) && is_nbd,
            has_whole_reads: has(IoFeature::WholeRead),
            sends_aborts: ctx.quirks().skips("abort").is_none(),
            recent: [LbaRange::new(shared.range.first, 0); 8],
            deferred: None,
            issued: 0,
        }
    }

    /// Picks a request size of up to `max` sectors. The maximum is common, because bugs cluster at
    /// limits. Otherwise each power of two is equally likely as the size's magnitude.
    fn pick_size(&mut self, max: u64) -> u64 {
        let top = 1 << self.random.below(u64::from(max.next_power_of_two().ilog2()) + 1);
        match self.random.below(8) {
            0 => max,
            1..=3 => top.min(max),
            _ => (top - self.random.below(top / 2)).min(max),
        }
    }

    fn pick_location(&mut self, range: LbaRange, count: u64) -> LbaRange {
        let (last, near) = (range.end() - count, self.recent[self.random.below(8) as usize]);
        let first = match self.random.below(64) {
            0 => range.first,
            1 => last,
            2..=9 => near.first,
            10..=13 => near.end(),
            14..=17 => (near.first + self.random.below(near.count))
                .saturating_sub(self.random.below(count)),
            18..=40 => (range.first + self.random.below(last - range.first + 1)) / 8 * 8,
            _ => range.first + self.random.below(last - range.first + 1),
        };
        LbaRange::new(first.clamp(range.first, last), count)
    }

    fn pick_op(&mut self) -> (IoOp, IoFlag) {
        let random = &mut self.random;
        match random.below(if self.other_ops.is_empty() { 90 } else { 100 }) {
            0..45 if self.has_fua && random.below(FUA_ONE_IN) == 0 => (IoOp::Write, IoFlag::Fua),
            0..45 => (IoOp::Write, IoFlag::None),
            45..90 if self.has_whole_reads && random.chance(25) => (IoOp::Read, IoFlag::OnePiece),
            45..90 => (IoOp::Read, IoFlag::None),
            _ => {
                let (op, flag) =
                    *random.pick(&self.other_ops).unwrap_or(&(IoOp::Flush, IoFlag::None));
                let allows_fua = flag == IoFlag::None && op.modifies_data() && self.has_discard_fua;
                (op, if allows_fua && random.chance(10) { IoFlag::Fua } else { flag })
            }
        }
    }

    /// Picks everything about the next request except its location.
    fn pick_io(&mut self, queue: &IoQueue) -> SectorIo {
        let shared = queue.shared;
        let (op, flag) = self.pick_op();
        let max_bytes = match (op, flag) {
            // An NBD server may refuse to send more than this in a single chunk.
            (IoOp::Read, IoFlag::OnePiece) => 64 << 10,
            (IoOp::Discard | IoOp::Zero, _) => shared.info.max_discard_bytes,
            _ => u32::MAX,
        };
        let max = u64::from(max_bytes / shared.info.sector_bytes).clamp(1, shared.range.count);
        let count =
            if op.has_range() { self.pick_size(max.min(shared.limits.chunk_sectors)) } else { 0 };
        let dialect =
            self.random.pick(&self.dialects).copied().unwrap_or(queue.link.info().dialects[0]);
        let lock_mode =
            if op.modifies_data() { StripeLockMode::Exclusive } else { StripeLockMode::Shared };
        SectorIo {
            flag,
            page_offset: self.random.pick(&shared.limits.page_offsets).copied().unwrap_or(0),
            lock_mode,
            wants_abort: self.sends_aborts
                && self.random.below(ABORT_ONE_IN) == 0
                && matches!(op, IoOp::Read | IoOp::Write),
            ..SectorIo::new(op, LbaRange::new(0, count), dialect)
        }
    }

    /// Submits the next random request. Returns false if every location that it tried was locked.
    fn submit_next(&mut self, queue: &mut IoQueue) -> EngineResult<bool> {
        let shared = queue.shared;
        let mut io = self.deferred.take().unwrap_or_else(|| self.pick_io(queue));
        for _ in 0..MAX_PLACEMENT_TRIES {
            if io.sectors.count > 0 {
                io.sectors = self.pick_location(shared.range, io.sectors.count);
            }
            if shared.stripes.try_lock(io.sectors, io.lock_mode) {
                if !io.dialect.can_address(io.sectors) {
                    io.dialect = queue.pick_dialect(0, io.sectors);
                }
                if io.op.modifies_data() {
                    self.recent[self.issued as usize % 8] = io.sectors;
                }
                self.issued += 1;
                return queue.submit(io).map(|()| true);
            }
        }
        self.deferred = Some(io);
        Ok(false)
    }

    /// Keeps `queue` full until `is_over` returns true, given the request count and the time.
    pub(super) fn run(
        &mut self,
        queue: &mut IoQueue,
        mut tasks: Option<&mut PeriodicTasks>,
        is_over: impl Fn(u64, Duration) -> bool,
    ) -> EngineResult {
        let mut now = queue.link.last_used;
        while !is_over(self.issued, now) && !queue.shared.ctx.is_interrupted() {
            queue.drain_if_needed()?;
            let is_submitted = match &mut tasks {
                _ if !queue.has_room() => false,
                Some(tasks) => tasks.run_due(queue, self.issued)? || self.submit_next(queue)?,
                None => self.submit_next(queue)?,
            };
            if !is_submitted && !queue.reap_one()? {
                std::thread::sleep(LOCK_RETRY_INTERVAL);
                now = queue.shared.ctx.logs.now();
            }
            // Reuse the link's timestamp: reading the clock slows small requests noticeably.
            now = now.max(queue.link.last_used);
        }
        queue.drain()
    }
}

/// The work that the first I/O queue does between random requests: the matrix and periodic audits.
pub(super) struct PeriodicTasks {
    pub(super) matrix: TestMatrix,
    /// The next sector to read, while an audit is in progress.
    audit_cursor: Option<u64>,
    last_audit: Duration,
    /// The number of random requests that had been submitted when these tasks last had a turn.
    last_turn: u64,
    pub(super) audit_count: u64,
}

impl PeriodicTasks {
    pub(super) fn new(matrix: TestMatrix, now: Duration) -> Self {
        Self { matrix, audit_cursor: None, last_audit: now, last_turn: 0, audit_count: 0 }
    }

    /// Runs a matrix pass or submits an audit read, if due. Returns whether it submitted a request.
    fn run_due(&mut self, queue: &mut IoQueue, issued: u64) -> EngineResult<bool> {
        let (shared, plan) = (queue.shared, &queue.shared.ctx.plan);
        let gap = if plan.is_sequential() { SEQUENTIAL_AUDIT_ONE_IN } else { AUDIT_ONE_IN - 1 };
        if issued < self.last_turn + gap {
            return Ok(false);
        }
        self.last_turn = issued;
        let now = queue.link.last_used;
        if self.matrix.is_due(plan, issued, now) {
            queue.drain()?;
            self.matrix.run_pass(queue, issued)?;
        }
        if let Some(interval) = plan.load.audit_interval
            && (plan.is_sequential() || now >= self.last_audit + interval)
        {
            self.audit_cursor.get_or_insert(shared.range.first);
        }
        let Some(first) = self.audit_cursor else { return Ok(false) };
        let sectors =
            LbaRange::new(first, shared.limits.chunk_sectors).clip(shared.range.numbers());
        if !shared.stripes.try_lock(sectors, StripeLockMode::Shared) {
            return Ok(false);
        }
        self.audit_cursor = Some(sectors.end()).filter(|&next| shared.range.contains(next));
        if self.audit_cursor.is_none() {
            self.last_audit = now;
            self.audit_count += 1;
        }
        let io = SectorIo { lock_mode: StripeLockMode::Shared, ..queue.io(IoOp::Read, sectors) };
        queue.submit(io).map(|()| true)
    }
}
