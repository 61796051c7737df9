//! The state that all I/O queues share once the target is open.

use std::sync::atomic::{AtomicBool, Ordering};

use brownout_sys::with_avx2;

use super::context::EngineContext;
use super::flush_tracker::FlushTracker;
use super::io_queue::SectorIo;
use super::limits::IoLimits;
use super::stripes::StripeLocks;
use super::table::{ExpectedSector, SectorContent, SectorTable};
use crate::LbaRange;
use crate::ledger::CompletedWrite;
use crate::message::{EngineMessage, EngineRequest};
use crate::pattern::{SectorHeader, SectorPattern, WriteOrigin, is_all};
use crate::target::{IoFeature, IoFlag, IoRequest, TargetInfo};

/// The open target as every I/O queue sees it: its properties and limits, the expected contents of
/// the test range, and the locks on that range.
pub(super) struct SharedState {
    pub(super) ctx: &'static EngineContext,
    /// The target's properties, as the first link reported them.
    pub(super) info: TargetInfo,
    pub(super) limits: IoLimits,
    pub(super) range: LbaRange,
    pub(super) pattern: SectorPattern,
    pub(super) table: SectorTable,
    pub(super) stripes: StripeLocks,
    pub(super) flushes: FlushTracker,
    /// Whether each [`IoFeature`] is believed to work.
    working: [AtomicBool; IoFeature::ALL.len()],
}

impl SharedState {
    pub(super) fn new(
        ctx: &'static EngineContext,
        info: TargetInfo,
        limits: IoLimits,
        run_id: u64,
    ) -> Self {
        let (range, load) = (ctx.plan.range, &ctx.plan.load);
        Self {
            pattern: SectorPattern::new(run_id, load.seed, info.sector_bytes),
            table: SectorTable::new(range),
            stripes: StripeLocks::new(range, load.stripe_sectors),
            flushes: FlushTracker::default(),
            working: Default::default(),
            ctx,
            info,
            limits,
            range,
        }
    }

    pub(super) fn sector_bytes(&self) -> usize {
        self.info.sector_bytes as usize
    }

    /// The byte offset of `sector`, which is also the size of that many sectors.
    pub(super) fn offset(&self, sector: u64) -> u64 {
        self.info.offset(sector)
    }

    pub(super) fn request_for(&self, io: SectorIo) -> IoRequest {
        IoRequest { flag: io.flag, ..self.info.request(io.op, io.sectors, io.dialect) }
    }

    pub(super) fn may_reconnect(&self) -> bool {
        self.ctx.plan.target.reconnect.is_some()
    }

    /// Whether a write past the end is allowed. A faulty device may put it anywhere, so the user
    /// must have given up the whole device, or accepted that risk. A file would simply grow.
    pub(super) fn may_write_past_end(&self) -> bool {
        let is_whole = self.info.byte_range(self.range) == (0..self.info.size_bytes);
        !self.info.is_file && (is_whole || self.ctx.plan.tests.write_past_end)
    }

    pub(super) fn works(&self, feature: IoFeature) -> bool {
        self.working[feature as usize].load(Ordering::Relaxed)
    }

    pub(super) fn set_working(&self, feature: IoFeature, works: bool) {
        self.working[feature as usize].store(works, Ordering::Relaxed);
    }

    /// Whether `bytes` are what `sector` should hold.
    #[inline(always)]
    pub(super) fn is_correct(&self, bytes: &[u8], sector: u64, expected: ExpectedSector) -> bool {
        match expected.content {
            SectorContent::Unknown => true,
            SectorContent::Zero => is_all(bytes, 0),
            SectorContent::Written | SectorContent::Rewritten => self
                .pattern
                .verify(bytes, sector)
                .is_some_and(|header| header.generation == expected.generation),
        }
    }

    /// Verifies `bytes`, which were read from sector `first` onwards. Returns how many bytes had
    /// known contents, or the first wrong sector and what it should have held.
    pub(super) fn verify(&self, bytes: &[u8], first: u64) -> Result<u64, (u64, ExpectedSector)> {
        with_avx2(
            #[inline(always)]
            || {
                let mut known = 0;
                for (bytes, sector) in bytes.chunks_exact(self.sector_bytes()).zip(first..) {
                    let expected = self.table.expected(sector);
                    if self.is_correct(bytes, sector, expected) {
                        known += u64::from(expected.content != SectorContent::Unknown);
                    } else if !self.may_be_lost(bytes, sector) {
                        return Err((sector, expected));
                    }
                }
                Ok(self.offset(known))
            },
        )
    }

    /// Whether a lost connection explains the wrong data. It can undo a write, but not move one.
    #[cold]
    fn may_be_lost(&self, bytes: &[u8], sector: u64) -> bool {
        let is_misplaced =
            |header: SectorHeader| header.run_id == self.pattern.run_id && header.sector != sector;
        self.flushes.may_be_lost(sector) && !SectorHeader::parse(bytes).is_some_and(is_misplaced)
    }

    /// Fills `bytes` with the next generation of each sector that the write `origin` covers.
    pub(super) fn fill_write(&self, bytes: &mut [u8], origin: WriteOrigin) {
        with_avx2(
            #[inline(always)]
            || {
                let sectors = bytes.chunks_exact_mut(self.sector_bytes());
                for (bytes, sector) in sectors.zip(origin.sectors.numbers()) {
                    self.pattern.fill(bytes, sector, self.table.next_generation(sector), origin);
                }
            },
        );
    }

    /// Whether the run needs to know which writes have been flushed.
    pub(super) fn tracks_flushes(&self) -> bool {
        self.ctx.plan.keeps_ledger || self.may_reconnect()
    }

    /// Records a write, discard or zeroing that succeeded on a link of `epoch`.
    pub(super) fn record_write(&self, epoch: u64, change: CompletedWrite, flag: IoFlag) {
        if self.tracks_flushes() {
            // A target without flush is assumed to have no cache, so it may not lose the write.
            let is_durable = flag == IoFlag::Fua || !self.works(IoFeature::Flush);
            self.flushes.completed(epoch, change, is_durable);
        }
        if flag == IoFlag::Fua && self.ctx.plan.keeps_ledger {
            self.record_durable(vec![change]);
        }
    }

    /// Sends writes that are now durable to the ledger, if there is one.
    pub(super) fn record_durable(&self, promises: Vec<CompletedWrite>) {
        if self.ctx.plan.keeps_ledger && !promises.is_empty() {
            self.ctx.supervisor.send(&EngineMessage::Promised(promises));
            // Under `brownout crash`, a promise counts only once it is printed, so wait for that.
            if self.ctx.plan.is_sequential() {
                self.ctx.supervisor.call(EngineRequest::Barrier);
            }
        }
    }
}
