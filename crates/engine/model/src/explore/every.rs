//! Every state that a model allows at a point, where there are few enough.
//!
//! A state is one pick from each of several independent choices: how old each sector is, how old
//! each size is, and which names arrived.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use super::{Explorer, Flow};
use crate::content::Content;
use crate::crash::{Loss, Part};
use crate::durability::Durability;
use crate::timeline::Timeline;
use crate::trace::Change;
use crate::units::{Inode, OpId, Point, SECTOR_BYTES, Sector, Span};

/// A point with more than this at risk is taken to have too many states, without counting them.
const MOST_LOSSES: usize = 256;
const MOST_BYTES: u64 = 1 << 18;

/// The ways to lose something. Losing nothing is always one more.
type Choice = Vec<Vec<Loss>>;

/// All that can be lost at one point.
struct Space {
    /// And whether each truncation has cleared its block without arriving.
    names: Vec<Choice>,
    files: Vec<Versions>,
}

/// All that can be lost of one file's contents.
#[derive(Default)]
struct File {
    sizes: Vec<Loss>,
    /// In order of offset.
    sectors: Vec<(Sector, Rc<Choice>)>,
    /// Its truncations.
    cuts: Vec<OpId>,
    /// Whether one of them can be lost in part, which is not among `sizes`.
    has_clearing: bool,
    /// Whether its blocks move, so that a sector past its size may show.
    is_shifted: bool,
}

/// Each size that a file can have, as the loss that gives it, and the choices for the sectors that then show.
struct Versions(Vec<(Option<Loss>, Vec<Rc<Choice>>)>);

impl File {
    /// `live` is the size that the program saw.
    fn into_versions(self, live: u64) -> Versions {
        let version = |loss: Option<Loss>| {
            let end = match loss {
                _ if self.is_shifted => u64::MAX,
                Some(Loss { part: Part::Size(size), .. }) => size,
                _ if self.has_clearing => u64::MAX,
                _ => live,
            };
            // A truncation that is lost whole has put all its bytes back already.
            let is_implied = |losses: &Vec<Loss>| {
                let first = losses.first().map(|first| first.op);
                !self.has_clearing
                    && first
                        .zip(loss)
                        .is_some_and(|(first, loss)| loss.op <= first && self.cuts.contains(&first))
            };
            let shown = self.sectors.iter().take_while(|(sector, _)| sector.span().start < end);
            let open = |(_, choice): &(Sector, Rc<Choice>)| match choice.iter().any(is_implied) {
                true => {
                    Rc::new(choice.iter().filter(|losses| !is_implied(losses)).cloned().collect())
                }
                false => Rc::clone(choice),
            };
            (loss, shown.map(open).collect())
        };
        Versions(self.sizes.iter().copied().map(Some).chain([None]).map(version).collect())
    }
}

impl Versions {
    fn picks(&self) -> u64 {
        self.0
            .iter()
            .fold(0, |sum, (_, sectors)| sum.saturating_add(count(sectors.iter().map(Rc::as_ref))))
    }

    fn pick(&self, mut pick: u64, losses: &mut Vec<Loss>) {
        for (size, sectors) in &self.0 {
            let Some(rest) = pick.checked_sub(count(sectors.iter().map(Rc::as_ref))) else {
                losses.extend(*size);
                take(sectors.iter().map(Rc::as_ref), pick, losses);
                return;
            };
            pick = rest;
        }
    }
}

impl Space {
    fn picks(&self) -> u64 {
        self.files
            .iter()
            .fold(count(self.names.iter()), |picks, file| picks.saturating_mul(file.picks()))
    }
}

/// A point whose states include all those of the points just before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Peak {
    pub(super) picks: u64,
    pub(super) point: Point,
    /// How many points it stands for.
    covers: u64,
}

/// Every peak, those with fewest states first.
pub(super) fn peaks(explorer: &mut Explorer<'_, '_>) -> ControlFlow<(), Vec<Peak>> {
    let (durability, focus) = (explorer.durability, explorer.focus);
    let (mut peaks, mut covers) = (Vec::new(), 0);
    for point in focus.points(durability.timeline()) {
        covers += 1;
        let next = OpId(point.0);
        if durability.is_peak(point) || !focus.has_point(next.after()) || !focus.may_lose(next) {
            let picks = choices(durability, point, &explorer.pending(point)?)
                .map_or(u64::MAX, |space| space.picks());
            peaks.push(Peak { picks, point, covers: std::mem::take(&mut covers) });
        }
    }
    peaks.sort_unstable();
    ControlFlow::Continue(peaks)
}

/// Exhausts those of `peaks` that have no more picks than `affordable` says, and returns the rest.
pub(super) fn exhaust(
    explorer: &mut Explorer<'_, '_>,
    mut peaks: Vec<Peak>,
    affordable: fn(&Explorer<'_, '_>) -> u64,
    exhausted: &mut u64,
) -> ControlFlow<(), Vec<Peak>> {
    let durability = explorer.durability;
    let mut done = 0;
    while let Some(peak) = peaks.get(done).filter(|peak| peak.picks < affordable(explorer)) {
        let Some(space) = choices(durability, peak.point, &explorer.pending(peak.point)?) else {
            break;
        };
        offer_each(explorer, peak.point, &space)?;
        *exhausted += peak.covers;
        done += 1;
    }
    ControlFlow::Continue(peaks.split_off(done))
}

fn count<'a>(choices: impl Iterator<Item = &'a Choice>) -> u64 {
    choices.fold(1, |picks, choice| picks.saturating_mul(choice.len() as u64 + 1))
}

/// Reads `pick` as one digit for each of `choices`, and returns the digits that are left.
fn take<'a>(choices: impl Iterator<Item = &'a Choice>, pick: u64, losses: &mut Vec<Loss>) -> u64 {
    choices.fold(pick, |pick, choice| {
        let radix = choice.len() as u64 + 1;
        losses.extend(choice.get((pick % radix) as usize).into_iter().flatten());
        pick / radix
    })
}

fn offer_each(explorer: &mut Explorer<'_, '_>, point: Point, space: &Space) -> Flow {
    let radices: Vec<u64> = space.files.iter().map(Versions::picks).collect();
    let mut losses = Vec::new();
    for pick in 0..space.picks() {
        losses.clear();
        let mut rest = take(space.names.iter(), pick, &mut losses);
        for (file, radix) in space.files.iter().zip(&radices) {
            file.pick(rest % radix, &mut losses);
            rest /= radix;
        }
        explorer.offer(point, &losses)?;
    }
    Flow::Continue(())
}

fn choices(durability: &Durability<'_>, point: Point, pending: &[Loss]) -> Option<Space> {
    let timeline = durability.timeline();
    let at_risk: u64 = pending
        .iter()
        .map(|loss| if let Part::Bytes(span) = loss.part { span.len() } else { 0 })
        .sum();
    if pending.len() > MOST_LOSSES || at_risk > MOST_BYTES {
        return None;
    }
    let mut sectors: BTreeMap<(Inode, Sector, usize), Vec<OpId>> = BTreeMap::new();
    let mut files: BTreeMap<Inode, File> = BTreeMap::new();
    let (mut names, mut clearings): (Choice, Vec<Choice>) = (Vec::new(), Vec::new());
    for &loss in pending {
        match (loss.part, timeline.data(loss.op)) {
            (Part::Bytes(_), Some(data)) if data.is_untorn() => clearings.push(vec![vec![loss]]),
            (Part::Bytes(span), Some(data)) => {
                // Writes to one offset reach different sectors if a shift comes between them.
                let shifts = timeline.shifts(data.inode).partition_point(|&op| op < loss.op);
                span.sectors().iter().for_each(|sector| {
                    sectors.entry((data.inode, sector, shifts)).or_default().push(loss.op)
                });
            }
            (Part::Size(least), Some(data)) => {
                let File { sizes, cuts, has_clearing, .. } = files.entry(data.inode).or_default();
                sizes.push(loss);
                cuts.extend((data.new_size < data.old_size).then_some(loss.op));
                *has_clearing |= data.cleared().is_some();
                clearings.extend(
                    data.cleared()
                        .map(|span| vec![vec![Loss { part: Part::SizeAlone(span.end), ..loss }]]),
                );
                if let Some(unit) = data.growth_unit() {
                    let appended = Span { start: least, end: data.new_size };
                    // An append far past the end has a boundary for each sector of its hole.
                    if appended.len() / unit > MOST_BYTES / SECTOR_BYTES {
                        return None;
                    }
                    let cuts =
                        ((least + 1).next_multiple_of(unit)..appended.end).step_by(unit as usize);
                    sizes.extend(cuts.map(|cut| Loss { op: loss.op, part: Part::Size(cut) }));
                }
            }
            _ => names.push(vec![loss]),
        }
    }
    let mut names = if durability.rules().model.has_log() {
        vec![names]
    } else {
        names.into_iter().map(|loss| vec![loss]).collect()
    };
    names.extend(clearings);
    for ((inode, sector, _), writes) in sectors {
        files.entry(inode).or_default().is_shifted = timeline.is_shifted(inode);
        // What a write replaced is not what its loss shows if an earlier truncation is lost too.
        let always = files.get(&inode).is_some_and(|file| !file.cuts.is_empty())
            || durability.rules().stale_garbage;
        let from = |first: usize| {
            writes[first..]
                .iter()
                .map(|&op| Loss { op, part: Part::Bytes(sector.span()) })
                .collect()
        };
        let versions =
            (0..writes.len()).filter(|&first| always || alters(timeline, writes[first], sector));
        let choice: Choice = versions.map(from).collect();
        files
            .entry(inode)
            .or_default()
            .sectors
            .extend((!choice.is_empty()).then(|| (sector, Rc::new(choice))));
    }
    let live = |inode: Inode| {
        let ops = timeline.data_ops(inode);
        let last = ops[..ops.partition_point(|op| op.after() <= point)].last();
        last.and_then(|&op| timeline.data(op)).map_or(u64::MAX, |data| data.new_size)
    };
    Some(Space {
        names,
        files: files.into_iter().map(|(inode, file)| file.into_versions(live(inode))).collect(),
    })
}

/// Whether `op` left `sector` different. Databases rewrite whole pages to change a few bytes.
pub(super) fn alters(timeline: &Timeline, op: OpId, sector: Sector) -> bool {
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
