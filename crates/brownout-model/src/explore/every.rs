//! Every state that a model allows at a point, where there are few enough.
//!
//! A state is one pick from each of several independent choices: how old each sector is, how old
//! each size is, and which names arrived.

use std::collections::{BTreeMap, HashSet};
use std::ops::ControlFlow;

use super::{Explorer, Flow};
use crate::content::Content;
use crate::crash::{Loss, Part};
use crate::durability::Durability;
use crate::timeline::Timeline;
use crate::trace::Change;
use crate::units::{Inode, OpId, Point, SECTOR_BYTES, Sector, Span};

/// Picks often give equal states, so a point may have this many for each state left in the budget.
const PICKS_PER_STATE: u64 = 8;
/// A point with more than this at risk is taken to have too many states, without counting them.
const MOST_LOSSES: usize = 256;
const MOST_BYTES: u64 = 1 << 18;

/// The ways to lose something. Losing nothing is always one more.
type Choice = Vec<Vec<Loss>>;

/// Exhausts the points that have fewest states first, and returns the points that are left.
pub(super) fn offer_where_few(
    explorer: &mut Explorer<'_, '_>,
    exhausted: &mut u64,
) -> ControlFlow<(), Vec<Point>> {
    let durability = explorer.durability;
    // (picks, peak, the number of points whose states are all among the peak's)
    let mut peaks: Vec<(u64, Point, u64)> = Vec::new();
    let mut covered = 0;
    for point in (0..=durability.timeline().end().0).map(Point) {
        covered += 1;
        if durability.is_peak(point) {
            let picks = choices(durability, &explorer.pending(point)?)
                .map_or(u64::MAX, |choices| count(&choices));
            peaks.push((picks, point, std::mem::take(&mut covered)));
        }
    }
    peaks.sort_unstable();
    let mut open = Vec::new();
    for (picks, point, covered) in peaks {
        let affordable = picks
            <= explorer
                .states_left()
                .saturating_add(1)
                .saturating_mul(PICKS_PER_STATE)
                .min(u64::MAX - 1);
        match affordable.then(|| choices(durability, &durability.pending(point))).flatten() {
            Some(choices) => {
                offer_each(explorer, point, &choices, picks)?;
                *exhausted += covered;
            }
            None => open.push(point),
        }
    }
    ControlFlow::Continue(open)
}

fn count(choices: &[Choice]) -> u64 {
    choices.iter().fold(1, |picks, choice| picks.saturating_mul(choice.len() as u64 + 1))
}

fn offer_each(
    explorer: &mut Explorer<'_, '_>,
    point: Point,
    choices: &[Choice],
    picks: u64,
) -> Flow {
    let mut losses = Vec::new();
    for mut pick in 0..picks {
        losses.clear();
        for choice in choices {
            let radix = choice.len() as u64 + 1;
            losses.extend(choice.get((pick % radix) as usize).into_iter().flatten());
            pick /= radix;
        }
        explorer.offer(point, &losses)?;
    }
    Flow::Continue(())
}

fn choices(durability: &Durability<'_>, pending: &[Loss]) -> Option<Vec<Choice>> {
    let timeline = durability.timeline();
    let at_risk: u64 = pending
        .iter()
        .map(|loss| if let Part::Bytes(span) = loss.part { span.len() } else { 0 })
        .sum();
    if pending.len() > MOST_LOSSES || at_risk > MOST_BYTES {
        return None;
    }
    let mut sectors: BTreeMap<(Inode, Sector), Vec<OpId>> = BTreeMap::new();
    let mut sizes: BTreeMap<Inode, Choice> = BTreeMap::new();
    let mut shrunk: HashSet<Inode> = HashSet::new();
    let mut names: Choice = Vec::new();
    for &loss in pending {
        match (loss.part, timeline.data(loss.op)) {
            (Part::Bytes(span), Some(data)) => {
                span.sectors().iter().for_each(|sector| {
                    sectors.entry((data.inode, sector)).or_default().push(loss.op)
                });
            }
            (Part::Size(least), Some(data)) => {
                let choice = sizes.entry(data.inode).or_default();
                choice.push(vec![loss]);
                shrunk.extend((data.new_size < data.old_size).then_some(data.inode));
                if data.written.is_some() {
                    let appended = Span { start: least, end: data.new_size };
                    // An append far past the end has a boundary for each sector of its hole.
                    if appended.len() > MOST_BYTES {
                        return None;
                    }
                    let cuts = ((least + 1).next_multiple_of(SECTOR_BYTES)..appended.end)
                        .step_by(SECTOR_BYTES as usize);
                    choice
                        .extend(cuts.map(|cut| vec![Loss { op: loss.op, part: Part::Size(cut) }]));
                }
            }
            _ => names.push(vec![loss]),
        }
    }
    let mut choices: Vec<Choice> = sizes.into_values().collect();
    if durability.rules().model.has_log() {
        choices.push(names);
    } else {
        choices.extend(names.into_iter().map(|loss| vec![loss]));
    }
    for ((inode, sector), writes) in sectors {
        // What a write replaced is not what its loss shows if an earlier truncation is lost too.
        let always = shrunk.contains(&inode) || durability.rules().stale_garbage;
        let from = |first: usize| {
            writes[first..]
                .iter()
                .map(|&op| Loss { op, part: Part::Bytes(sector.span()) })
                .collect()
        };
        let versions =
            (0..writes.len()).filter(|&first| always || alters(timeline, writes[first], sector));
        choices.push(versions.map(from).collect());
    }
    choices.retain(|choice| !choice.is_empty());
    Some(choices)
}

/// Whether `op` left `sector` different. Databases rewrite whole pages to change a few bytes.
fn alters(timeline: &Timeline, op: OpId, sector: Sector) -> bool {
    let (Change::Write { offset, data: new, .. }, Some(data)) =
        (timeline.change(op), timeline.data(op))
    else {
        return true;
    };
    let Some(span) = Span::at(*offset, new.len() as u64).overlap(sector.span()) else {
        return false;
    };
    let mut old = Content::default();
    old.set_size(span.end);
    let overlapping = data
        .before
        .iter()
        .filter(|(start, piece)| Span::at(*start, piece.len() as u64).overlap(span).is_some());
    overlapping.for_each(|(start, piece)| old.write(*start, piece));
    old.read(span) != new[(span.start - offset) as usize..(span.end - offset) as usize]
}
