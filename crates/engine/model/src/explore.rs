//! Lists crash states, the likeliest to fail first, each once.
//!
//! The space is exponential and random states rarely fail, so there are four stages. The [`floor`]
//! comes first. [`patterns`] goes through the simple losses at every other point. [`every`] then
//! lists all that is left at the points where there is little. Random losses use what remains of
//! the budget.

mod arrivals;
mod every;
mod floor;
mod kinds;
mod patterns;
mod sample;
mod simple;

use std::ops::ControlFlow;

use brownout_base::{Random, Seed};
use rustc_hash::FxHashSet;

use self::arrivals::Arrivals;
pub use self::floor::{Covered, Floor, FloorStates};
pub(crate) use self::kinds::point_kinds;
pub use self::kinds::spread;
use crate::crash::{Crash, Loss, State, StateKey};
use crate::durability::Durability;
use crate::focus::Focus;
use crate::tree::Tree;
use crate::units::Point;

/// How far to explore.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most distinct states.
    pub states: u64,
    /// What chooses among them when there are more.
    pub seed: Seed,
}

/// What a visitor says of a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visited {
    /// It counts against the budget.
    New,
    /// Another exploration has judged it already, so it is free.
    Known,
    /// The exploration is to end.
    Enough,
}

/// What an exploration covered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Distinct states listed.
    pub states: u64,
    /// How many of them were drawn at random.
    pub sampled: u64,
    /// Crash points in the focus.
    pub points: u64,
    /// Those at which some state was built.
    pub points_visited: u64,
    /// Those at which every state that the model allows was listed.
    pub points_exhausted: u64,
    /// Whether every point got every pattern: nothing lost, everything lost, each operation lost,
    /// each kept, and each write torn.
    pub patterns_complete: bool,
}

impl Coverage {
    /// Whether no state was left out.
    pub fn is_exhaustive(&self) -> bool {
        self.points_exhausted == self.points
    }
}

/// Work is counted in losses handled. Building a state counts as this many more.
const WORK_PER_CANDIDATE: u64 = 400;
/// Most candidates repeat a state. This much work for each state of the budget bounds the time
/// spent on them, and does so alike on every machine.
const WORK_PER_STATE: u64 = 200_000;
const LEAST_WORK: u64 = 100_000_000;
/// Picks often give equal states, so a point is listed whole if it has this many for each state left.
const PICKS_PER_STATE: u64 = 4;
/// Known states take time to build too, so only this many are free for each state of the budget.
const FREE_PER_STATE: u64 = 8;
/// Sampling ends after this many draws in a row that bring nothing new.
const BARREN_DRAWS: u64 = 2000;

type Flow = ControlFlow<()>;

struct Explorer<'a, 'b> {
    durability: &'b Durability<'a>,
    focus: &'b Focus,
    visit: &'b mut dyn FnMut(Crash, State, StateKey, bool) -> Visited,
    is_in_floor: bool,
    limit: u64,
    free_left: u64,
    work_left: u64,
    seen: FxHashSet<StateKey>,
    arrivals: Arrivals<'a>,
    visited: FxHashSet<Point>,
    /// The tree that the program saw at the point last used.
    live: (Point, Tree),
    random: Random,
}

/// Calls `visit` with each distinct state and a crash that leaves it, until it has had enough or
/// `budget` ends. The order depends only on the trace, the rules, the focus and the budget.
pub fn explore(
    durability: &Durability<'_>,
    focus: &Focus,
    budget: Budget,
    mut visit: impl FnMut(Crash, State, StateKey) -> Visited,
) -> Coverage {
    let floor = Floor::new(durability, focus, &mut Covered::default());
    explore_from(&floor, durability, focus, budget, |crash, state, key, has_room| match has_room {
        true => visit(crash, state, key),
        false => Visited::Enough,
    })
}

/// As [`explore`], beginning with the crashes of `floor`.
///
/// `visit` is also told whether the budget has room for the state. If it has none, a state of the
/// floor is still offered, and counts only if it is [`Visited::Known`].
pub(crate) fn explore_from(
    floor: &Floor,
    durability: &Durability<'_>,
    focus: &Focus,
    budget: Budget,
    mut visit: impl FnMut(Crash, State, StateKey, bool) -> Visited,
) -> Coverage {
    let timeline = durability.timeline();
    let mut explorer = Explorer {
        durability,
        visit: &mut visit,
        is_in_floor: true,
        focus,
        limit: budget.states,
        free_left: budget.states.saturating_mul(FREE_PER_STATE),
        work_left: budget.states.saturating_mul(WORK_PER_STATE).max(LEAST_WORK),
        seen: FxHashSet::default(),
        arrivals: Arrivals::new(timeline),
        visited: FxHashSet::default(),
        live: (Point(0), timeline.tree_at(Point(0))),
        random: Random::new(budget.seed, "crash states"),
    };
    let mut coverage =
        Coverage { points: focus.points(timeline).count() as u64, ..Coverage::default() };
    // Stopping early is no error: the coverage says how far it got.
    let _ = explorer.run(floor, &mut coverage);
    coverage.states = explorer.seen.len() as u64;
    coverage.points_visited = explorer.visited.len() as u64;
    coverage
}

/// A crash at `point` that loses nothing, everything, or more often some part, as `random` has it.
pub fn random_crash(durability: &Durability<'_>, point: Point, random: &mut Random) -> Crash {
    let pending = durability.pending(point);
    let lost = match random.below(8) {
        0 => Vec::new(),
        1 => pending,
        _ => sample::losses(durability.timeline(), &pending, random),
    };
    durability.crash(point, &lost)
}

impl Explorer<'_, '_> {
    /// Only the budget of states limits the floor: not the work, and not the number of free states.
    fn offer_floor(&mut self, floor: &Floor) -> Flow {
        let limits = (self.work_left, self.free_left);
        (self.work_left, self.free_left) = (u64::MAX, u64::MAX);
        for &(point, loss) in &floor.crashes {
            let pending = self.focus.pending(self.durability, point);
            self.offer(point, &loss.losses(self.durability, point, &pending))?;
        }
        (self.work_left, self.free_left) = limits;
        self.is_in_floor = false;
        Flow::Continue(())
    }

    fn run(&mut self, floor: &Floor, coverage: &mut Coverage) -> Flow {
        self.offer_floor(floor)?;
        patterns::offer_all(self)?;
        coverage.patterns_complete = true;
        let peaks = every::peaks(self)?;
        let within_budget = |this: &Explorer<'_, '_>| {
            this.states_left().saturating_add(1).saturating_mul(PICKS_PER_STATE)
        };
        let open = every::exhaust(self, peaks, within_budget, &mut coverage.points_exhausted)?;
        // Listing a small space in order is soon cheaper than drawing from it.
        let picks = open.iter().fold(0, |sum: u64, peak| sum.saturating_add(peak.picks));
        let (mut barren, most_barren) = (0, (picks / PICKS_PER_STATE / 2).min(BARREN_DRAWS));
        while let Some(&every::Peak { point, .. }) =
            self.random.pick(&open).filter(|_| barren < most_barren)
        {
            let pending = self.pending(point)?;
            let losses = sample::losses(self.durability.timeline(), &pending, &mut self.random);
            let known = self.seen.len();
            let flow = self.offer(point, &losses);
            let fresh = self.seen.len() > known;
            coverage.sampled += u64::from(fresh);
            barren = if fresh { 0 } else { barren + 1 };
            flow?;
        }
        // Chance has run dry with budget to spare, so what is left is listed in order.
        every::exhaust(
            self,
            open,
            |this| this.work_left / WORK_PER_CANDIDATE,
            &mut coverage.points_exhausted,
        )?;
        Flow::Continue(())
    }

    fn spend(&mut self, work: u64) -> Flow {
        self.work_left = self.work_left.saturating_sub(work);
        if self.work_left == 0 { Flow::Break(()) } else { Flow::Continue(()) }
    }

    fn states_left(&self) -> u64 {
        self.limit.saturating_sub(self.seen.len() as u64)
    }

    fn pending(&mut self, point: Point) -> ControlFlow<(), Vec<Loss>> {
        let mut pending = self.durability.pending(point);
        self.spend(1 + pending.len() as u64 / 2)?;
        pending.retain(|loss| self.focus.may_lose(loss.op));
        ControlFlow::Continue(pending)
    }

    /// Visits the state that losing `losses` at `point` leaves, unless it has been seen.
    fn offer(&mut self, point: Point, losses: &[Loss]) -> Flow {
        let crash = self.durability.crash(point, losses);
        self.spend(WORK_PER_CANDIDATE + crash.lost.len() as u64)?;
        if self.arrivals.repeats(&crash) {
            self.visited.insert(point);
            return Flow::Continue(());
        }
        if self.live.0 != point {
            self.live = (point, self.durability.timeline().tree_at(point));
        }
        let state = self.durability.state_from(self.live.1.clone(), &crash);
        let key = state.key();
        if self.seen.contains(&key) {
            self.visited.insert(point);
            return Flow::Continue(());
        }
        let has_room = self.states_left() > 0;
        if !has_room && !self.is_in_floor {
            return Flow::Break(());
        }
        let visited = (self.visit)(crash, state, key, has_room);
        if !has_room && visited != Visited::Known {
            return Flow::Break(());
        }
        self.visited.insert(point);
        self.seen.insert(key);
        match visited {
            Visited::Enough => return Flow::Break(()),
            Visited::Known if self.free_left > 0 => {
                (self.limit, self.free_left) = (self.limit.saturating_add(1), self.free_left - 1);
            }
            Visited::Known | Visited::New => {}
        }
        Flow::Continue(())
    }
}
