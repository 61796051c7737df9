//! What all lanes share: the target, how it may be used, and what it should hold.

use std::sync::atomic::{AtomicU32, Ordering};

use brownout_sys::vectorised;

use super::desk::Desk;
use super::opening::Shape;
use super::promises::Unflushed;
use super::stripes::Stripes;
use super::table::{Content, Expected, Table};
use crate::Sectors;
use crate::ledger::Promise;
use crate::message::{Message, Question};
use crate::pattern::{Header, Origin, Pattern, is_all};
use crate::target::{Dialect, Facts, Feature, Hint, Op, Request, Target};

pub(super) struct World<'t> {
    pub(super) desk: &'static Desk,
    pub(super) target: &'t dyn Target,
    /// As the first link gave them.
    pub(super) facts: Facts,
    pub(super) shape: Shape,
    pub(super) range: Sectors,
    pub(super) pattern: Pattern,
    pub(super) table: Table,
    pub(super) stripes: Stripes,
    pub(super) unflushed: Unflushed,
    /// A bit for each feature that has been seen to work.
    working: AtomicU32,
}

impl<'t> World<'t> {
    pub(super) fn new(
        desk: &'static Desk,
        target: &'t dyn Target,
        facts: Facts,
        shape: Shape,
        run: u64,
    ) -> Self {
        let (range, load) = (desk.plan.range, &desk.plan.load);
        Self {
            pattern: Pattern::new(run, load.seed, facts.sector_bytes),
            table: Table::new(range),
            stripes: Stripes::new(range, load.stripe),
            unflushed: Unflushed::default(),
            working: AtomicU32::new(0),
            desk,
            target,
            facts,
            shape,
            range,
        }
    }

    pub(super) fn sector_bytes(&self) -> usize {
        self.facts.sector_bytes as usize
    }

    /// Where `sector` starts.
    pub(super) fn offset(&self, sector: u64) -> u64 {
        sector * u64::from(self.facts.sector_bytes)
    }

    pub(super) fn place(&self, sectors: Sectors) -> std::ops::Range<u64> {
        self.offset(sectors.first)..self.offset(sectors.end())
    }

    pub(super) fn request(&self, op: Op, sectors: Sectors, dialect: Dialect) -> Request {
        Request::new(op, self.offset(sectors.first), self.offset(sectors.count) as u32, dialect)
    }

    /// Whether a write past the end is allowed. A faulty device may put it anywhere, so the user
    /// must have given up the whole device, or accepted that risk. A file would simply grow.
    pub(super) fn may_write_past_end(&self) -> bool {
        let is_whole = self.place(self.range) == (0..self.facts.size_bytes);
        !self.facts.is_file && (is_whole || self.desk.plan.probes.write_past_end)
    }

    pub(super) fn works(&self, feature: Feature) -> bool {
        self.working.load(Ordering::Relaxed) & 1 << feature as u32 != 0
    }

    pub(super) fn set_working(&self, feature: Feature, works: bool) {
        match works {
            true => self.working.fetch_or(1 << feature as u32, Ordering::Relaxed),
            false => self.working.fetch_and(!(1 << feature as u32), Ordering::Relaxed),
        };
    }

    /// Whether `bytes` are what `sector` should hold.
    #[inline(always)]
    pub(super) fn is_right(&self, bytes: &[u8], sector: u64, expected: Expected) -> bool {
        match expected.content {
            Content::Unknown => true,
            Content::Zero => is_all(bytes, 0),
            Content::Written | Content::Rewritten => self
                .pattern
                .intact(bytes, sector)
                .is_some_and(|header| header.generation == expected.generation),
        }
    }

    /// How many of `bytes`, which were read from `first` on, are known to be right; or the first sector that is wrong.
    pub(super) fn verify(&self, bytes: &[u8], first: u64) -> Result<u64, (u64, Expected)> {
        vectorised(
            #[inline(always)]
            || {
                let mut known = 0;
                for (bytes, sector) in bytes.chunks_exact(self.sector_bytes()).zip(first..) {
                    let expected = self.table.expected(sector);
                    if self.is_right(bytes, sector, expected) {
                        known += u64::from(expected.content != Content::Unknown);
                    } else if !self.is_excused(bytes, sector) {
                        return Err((sector, expected));
                    }
                }
                Ok(self.offset(known))
            },
        )
    }

    /// A lost connection may undo a write, and never moves one.
    #[cold]
    fn is_excused(&self, bytes: &[u8], sector: u64) -> bool {
        let is_misplaced =
            |header: Header| header.run == self.pattern.run && header.sector != sector;
        self.unflushed.doubted(sector).is_some() && !Header::read(bytes).is_some_and(is_misplaced)
    }

    /// Makes `bytes` the next generation of each sector of the write `origin`.
    pub(super) fn stamp(&self, bytes: &mut [u8], origin: Origin) {
        vectorised(
            #[inline(always)]
            || {
                for (bytes, sector) in
                    bytes.chunks_exact_mut(self.sector_bytes()).zip(origin.sectors.numbers())
                {
                    self.pattern.write(bytes, sector, self.table.advance(sector), origin);
                }
            },
        );
    }

    /// Whether anything depends on which writes have been flushed.
    pub(super) fn tracks_flushes(&self) -> bool {
        self.desk.plan.keeps_ledger || self.desk.plan.reach.reconnect.is_some()
    }

    /// Notes a change that has succeeded on a link of `epoch`.
    pub(super) fn changed(&self, epoch: u64, change: Promise, hint: Hint) {
        if self.tracks_flushes() {
            // A target without flush has no cache to lose, and promises nothing either.
            self.unflushed.completed(
                epoch,
                change,
                hint == Hint::Fua || !self.works(Feature::Flush),
            );
        }
        if hint == Hint::Fua && self.desk.plan.keeps_ledger {
            self.promise(vec![change]);
        }
    }

    pub(super) fn promise(&self, promises: Vec<Promise>) {
        if self.desk.plan.keeps_ledger && !promises.is_empty() {
            self.desk.outlet.tell(&Message::Promised(promises));
            // Under `brownout crash` a promise binds from when it is printed, so it must not lag.
            if self.desk.plan.is_sequential() {
                self.desk.outlet.ask(Question::Heard);
            }
        }
    }
}
