//! The random requests of the soak: 45% writes, 45% verified reads and 10% housekeeping.

use std::sync::atomic::Ordering;
use std::time::Duration;

use brownout_base::{Random, Seed};

use super::Step;
use super::lane::{Lane, Order};
use super::matrix::Matrix;
use super::stripes::{Hold, NAP};
use crate::Sectors;
use crate::target::{Dialect, Feature, Hint, Op, Support};

const ABORT_ONE_IN: u64 = 1000;
const FUA_ONE_IN: u64 = 50;
/// How many places a request tries before it waits for locks to be released.
const TRIES: usize = 4;
/// One request in this many is the auditor's, while it sweeps.
const AUDIT_ONE_IN: u64 = 4;
/// The same where no clock may say when to sweep, so that it always does.
const SEQUENTIAL_AUDIT_ONE_IN: u64 = 64;

pub(super) struct Traffic {
    random: Random,
    dialects: Vec<Dialect>,
    /// What a housekeeping request may be, each as often as it should come.
    chores: Vec<(Op, Hint)>,
    has_fua: bool,
    /// Only NBD has FUA for discard and zeroing.
    blanks_with_fua: bool,
    has_whole_reads: bool,
    aborts: bool,
    /// The last few that were written, to come back to.
    recent: [Sectors; 8],
    /// One that was drawn and found no free place. Drawing anew would skew the mix.
    waiting: Option<Order>,
    pub(super) issued: u64,
}

impl Traffic {
    pub(super) fn new(lane: &Lane<'_>) -> Self {
        let (world, desk) = (lane.world, lane.world.desk);
        let has = |feature: Feature| {
            world.works(feature)
                && matches!(
                    lane.port.facts().support(feature),
                    Support::Advertised | Support::Unstated
                )
        };
        let chores = [
            (Feature::Flush, Op::Flush, Hint::None, 2),
            (Feature::Discard, Op::Discard, Hint::None, 1),
            (Feature::Zero, Op::Zero, Hint::None, 1),
            (Feature::ZeroAllocated, Op::Zero, Hint::Allocated, 1),
            (Feature::Status, Op::Status, Hint::None, 1),
            (Feature::Status, Op::Status, Hint::Whole, 1),
            (Feature::Cache, Op::Cache, Hint::None, 1),
            (Feature::Geometry, Op::Geometry, Hint::None, 3),
        ];
        let chores = chores.into_iter().filter(|&(feature, ..)| has(feature));
        // A blocking request would hold up the others of a deep lane.
        let dialects =
            lane.dialects.iter().copied().filter(|dialect| lane.depth() == 1 || !dialect.blocks());
        Self {
            random: Random::new(
                Seed(desk.plan.load.seed),
                &format!("soak lane {}", lane.port.lane),
            ),
            dialects: dialects.collect(),
            chores: chores
                .flat_map(|(_, op, hint, weight)| std::iter::repeat_n((op, hint), weight))
                .collect(),
            has_fua: has(Feature::Fua),
            blanks_with_fua: has(Feature::Fua) && world.facts.is_remote() && !world.facts.is_scsi(),
            has_whole_reads: has(Feature::WholeRead),
            aborts: desk.effects().skips("abort").is_none(),
            recent: [Sectors::new(world.range.first, 0); 8],
            waiting: None,
            issued: 0,
        }
    }

    /// The largest size is common, since limits breed bugs. Otherwise each doubling is as likely as the next.
    fn size(&mut self, most: u64) -> u64 {
        let top = 1 << self.random.below(u64::from(most.next_power_of_two().ilog2()) + 1);
        match self.random.below(8) {
            0 => most,
            1..=3 => top.min(most),
            _ => (top - self.random.below(top / 2)).min(most),
        }
    }

    fn place(&mut self, range: Sectors, count: u64) -> Sectors {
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
        Sectors::new(first.clamp(range.first, last), count)
    }

    /// All but its place.
    fn draw(&mut self, lane: &Lane<'_>) -> Order {
        let world = lane.world;
        let (op, hint) = match self.random.below(if self.chores.is_empty() { 90 } else { 100 }) {
            0..45 => (
                Op::Write,
                if self.has_fua && self.random.below(FUA_ONE_IN) == 0 {
                    Hint::Fua
                } else {
                    Hint::None
                },
            ),
            45..90 => (
                Op::Read,
                if self.has_whole_reads && self.random.chance(25) {
                    Hint::Whole
                } else {
                    Hint::None
                },
            ),
            _ => match self.random.pick(&self.chores).copied().unwrap_or((Op::Flush, Hint::None)) {
                (op, Hint::None)
                    if op.alters() && self.blanks_with_fua && self.random.chance(10) =>
                {
                    (op, Hint::Fua)
                }
                chore => chore,
            },
        };
        let most_bytes = match (op, hint) {
            // A server may refuse to send more in one piece.
            (Op::Read, Hint::Whole) => 64 << 10,
            (Op::Discard | Op::Zero, _) => world.facts.most_blanked_bytes,
            _ => u32::MAX,
        };
        let most = world
            .shape
            .usual
            .min(world.range.count)
            .min((most_bytes / world.facts.sector_bytes).max(1).into());
        let count = if matches!(op, Op::Flush | Op::Geometry) { 0 } else { self.size(most) };
        let dialect =
            self.random.pick(&self.dialects).copied().unwrap_or(lane.port.facts().dialects[0]);
        Order {
            hint,
            shift: self.random.pick(&world.shape.shifts).copied().unwrap_or(0),
            hold: if op.alters() { Hold::Alone } else { Hold::Shared },
            is_aborted: self.aborts
                && self.random.below(ABORT_ONE_IN) == 0
                && matches!(op, Op::Read | Op::Write),
            ..Order::new(op, Sectors::new(0, count), dialect)
        }
    }

    /// Launches the next request, unless all the places that it tries are locked.
    fn launch(&mut self, lane: &mut Lane<'_>) -> Step<bool> {
        let (world, mut order) =
            (lane.world, self.waiting.take().unwrap_or_else(|| self.draw(lane)));
        for _ in 0..TRIES {
            if order.sectors.count > 0 {
                order.sectors = self.place(world.range, order.sectors.count);
            }
            if world.stripes.try_take(order.sectors, order.hold) {
                if !order.dialect.reaches(order.sectors.first, order.sectors.count) {
                    order.dialect = lane.dialect(0, order.sectors);
                }
                if order.op.alters() {
                    self.recent[self.issued as usize % 8] = order.sectors;
                }
                self.issued += 1;
                return lane.launch(order).map(|()| true);
            }
        }
        self.waiting = Some(order);
        Ok(false)
    }

    /// Keeps the lane's queue full until `is_over`, which is told the requests so far and the time.
    pub(super) fn run(
        &mut self,
        lane: &mut Lane<'_>,
        mut duties: Option<&mut Duties>,
        is_over: impl Fn(u64, Duration) -> bool,
    ) -> Step {
        let mut now = lane.port.last_used;
        while !is_over(self.issued, now) && !lane.world.desk.is_interrupted.load(Ordering::Relaxed)
        {
            lane.tend()?;
            let is_launched = lane.has_room()
                && (duties
                    .as_mut()
                    .map_or(Ok(false), |duties| duties.attend(lane, self.issued))?
                    || self.launch(lane)?);
            if !is_launched && !lane.step()? {
                std::thread::sleep(NAP);
                now = lane.world.desk.journals.now();
            }
            // Reading the clock is a noticeable part of a small request.
            now = now.max(lane.port.last_used);
        }
        lane.drain()
    }
}

/// What the first lane does between its requests: the matrix, and the periodic audit.
pub(super) struct Duties {
    pub(super) matrix: Matrix,
    /// The next sector of the sweep that is under way.
    cursor: Option<u64>,
    last_sweep: Duration,
    /// How many requests had been issued when it last acted.
    last_turn: u64,
    pub(super) sweeps: u64,
}

impl Duties {
    pub(super) fn new(matrix: Matrix, now: Duration) -> Self {
        Self { matrix, cursor: None, last_sweep: now, last_turn: 0, sweeps: 0 }
    }

    /// Does what is due, and says whether that launched a request.
    fn attend(&mut self, lane: &mut Lane<'_>, issued: u64) -> Step<bool> {
        let (world, plan) = (lane.world, &lane.world.desk.plan);
        if issued
            < self.last_turn
                + if plan.is_sequential() { SEQUENTIAL_AUDIT_ONE_IN } else { AUDIT_ONE_IN - 1 }
        {
            return Ok(false);
        }
        self.last_turn = issued;
        let now = lane.port.last_used;
        if self.matrix.is_due(plan, issued, now) {
            lane.drain()?;
            self.matrix.pass(lane, issued)?;
        }
        if plan
            .load
            .audit_every
            .is_some_and(|every| plan.is_sequential() || now >= self.last_sweep + every)
        {
            self.cursor.get_or_insert(world.range.first);
        }
        let Some(first) = self.cursor else { return Ok(false) };
        let sectors = Sectors::new(first, world.shape.usual).within(world.range.numbers());
        if !world.stripes.try_take(sectors, Hold::Shared) {
            return Ok(false);
        }
        self.cursor = Some(sectors.end()).filter(|&next| world.range.contains(next));
        if self.cursor.is_none() {
            (self.last_sweep, self.sweeps) = (now, self.sweeps + 1);
        }
        lane.launch(Order {
            hold: Hold::Shared,
            ..Order::new(Op::Read, sectors, lane.dialect(0, sectors))
        })
        .map(|()| true)
    }
}
