//! The simple losses that show most bugs, spread over distinct call sites before repeats of one.
//!
//! Points with the same operations around them and the same kinds of change at risk form a class.
//! The changes at risk at a point form classes by call site. Round `n` takes the pairs whose ranks
//! in their classes multiply to at most `2^n`, so the first round sees everything once and later
//! rounds double the attention paid to repeats.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Explorer, Flow, sample};
use crate::crash::{Loss, Part};
use crate::durability::Durability;
use crate::focus::Focus;
use crate::signature::Signature;
use crate::timeline::Timeline;
use crate::units::{OpId, PAGE_BYTES, Point, SECTOR_BYTES, Span};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tier {
    Extremes,
    /// All is lost but the last operation. That one state tests its order against all before it.
    Newest,
    ByKind,
    OneLost,
    OneKept,
    Torn,
    Mixed,
}

/// Each tier, and whether it is for the points at which a promise has just been made or for the
/// others. Those with a state or two for each point come first, so a small budget reaches every point.
const TURNS: [(Tier, bool); 13] = [
    (Tier::Extremes, true),
    (Tier::ByKind, true),
    (Tier::Newest, false),
    (Tier::Extremes, false),
    (Tier::OneLost, true),
    (Tier::ByKind, false),
    (Tier::Torn, true),
    (Tier::OneKept, true),
    (Tier::OneLost, false),
    (Tier::Torn, false),
    (Tier::OneKept, false),
    (Tier::Mixed, true),
    (Tier::Mixed, false),
];

pub(super) fn offer_all(explorer: &mut Explorer<'_, '_>) -> Flow {
    let timeline = explorer.durability.timeline();
    let classes = point_classes(explorer.durability, explorer.focus);
    let (promising, ordinary): (Vec<&Vec<Point>>, Vec<&Vec<Point>>) =
        spread(classes.len()).map(|index| &classes[index]).partition(|class| {
            class[0] == timeline.end() || class[0].last_op().is_some_and(|op| timeline.is_ack(op))
        });
    if explorer.focus.has_point(Point(0)) {
        explorer.offer(Point(0), &[])?;
    }
    let mut reach = 1;
    loop {
        let mut more = classes.iter().any(|class| class.len() > reach);
        for (tier, at_promises) in TURNS {
            let group = if at_promises { &promising } else { &ordinary };
            for (rank, &point) in
                group.iter().flat_map(|class| class.iter().take(reach).enumerate())
            {
                more |=
                    offer_tier(explorer, tier, point, reach / 2 / (rank + 1)..reach / (rank + 1))?;
            }
        }
        if !more {
            return Flow::Continue(());
        }
        reach *= 2;
    }
}

/// Offers one tier's states at `point`, for the changes whose rank is in `ranks`. Says whether
/// there are changes of a higher rank.
fn offer_tier(
    explorer: &mut Explorer<'_, '_>,
    tier: Tier,
    point: Point,
    ranks: Range<usize>,
) -> std::ops::ControlFlow<(), bool> {
    let whole_point = matches!(tier, Tier::Extremes | Tier::Newest | Tier::ByKind | Tier::Mixed);
    if whole_point && ranks.start > 0 {
        return std::ops::ControlFlow::Continue(false);
    }
    let durability = explorer.durability;
    let timeline = durability.timeline();
    let pending = explorer.pending(point)?;
    let only = |wanted: fn(&Part) -> bool| -> Vec<Loss> {
        pending.iter().filter(|loss| wanted(&loss.part)).copied().collect()
    };
    let data = || only(|part| matches!(part, Part::Bytes(_) | Part::Size(_)));
    let mut more = false;
    match tier {
        Tier::Extremes => {
            explorer.offer(point, &[])?;
            explorer.offer(point, &pending)?;
        }
        Tier::Newest => {
            if let Some(op) = point.last_op().filter(|&op| pending.iter().any(|loss| loss.op == op))
            {
                explorer.offer(point, &durability.all_but(op, &pending, point))?;
            }
        }
        Tier::ByKind => {
            explorer.offer(point, &data())?;
            explorer.offer(point, &only(|part| matches!(part, Part::Bytes(_))))?;
            explorer.offer(point, &only(|part| matches!(part, Part::Whole | Part::OldName)))?;
        }
        Tier::Mixed => {
            for _ in 0..pending.len().saturating_sub(1).min(2) {
                let losses = sample::losses(timeline, &pending, &mut explorer.random);
                explorer.offer(point, &losses)?;
            }
        }
        Tier::OneLost | Tier::OneKept | Tier::Torn => {
            let sites = classify(
                pending
                    .chunk_by(|a, b| a.op == b.op)
                    .map(|parts| (timeline.step(parts[0].op).site, parts)),
            );
            more = sites.iter().any(|site| site.len() > ranks.end);
            for &parts in
                sites.iter().flat_map(|site| site.iter().take(ranks.end).skip(ranks.start))
            {
                let op = parts[0].op;
                match tier {
                    Tier::OneLost => explorer.offer(point, parts)?,
                    Tier::OneKept => {
                        explorer.offer(point, &durability.all_but(op, &pending, point))?;
                        // A write shows nothing while its file's name is lost.
                        if timeline.data(op).is_some() {
                            explorer.offer(point, &durability.all_but(op, &data(), point))?;
                        }
                    }
                    _ => torn(timeline, parts)
                        .iter()
                        .try_for_each(|losses| explorer.offer(point, losses))?,
                }
            }
        }
    }
    std::ops::ControlFlow::Continue(more)
}

/// Ways to lose some of one operation's `parts` and not all.
fn torn(timeline: &Timeline, parts: &[Loss]) -> Vec<Vec<Loss>> {
    let op = parts[0].op;
    let mut forms: Vec<Vec<Loss>> =
        parts.iter().filter(|_| parts.len() > 1).map(|&part| vec![part]).collect();
    forms.extend(
        timeline
            .data(op)
            .and_then(|data| data.cleared())
            .map(|span| vec![Loss { op, part: Part::SizeAlone(span.end) }]),
    );
    let Some((data, written)) = timeline.data(op).and_then(|data| Some((data, data.written?)))
    else {
        return forms;
    };
    let sectors = written.sectors();
    if sectors.count < 2 {
        return forms;
    }
    let bytes = |span: Span| vec![Loss { op, part: Part::Bytes(span) }];
    let middle = sectors.nth(sectors.count / 2).span();
    let page = (written.start + 1).next_multiple_of(PAGE_BYTES);
    let mut cuts = vec![
        sectors.nth(1).span().start,
        sectors.nth(sectors.count - 1).span().start,
        middle.start,
        page,
    ];
    cuts.retain(|&cut| cut < written.end);
    for cut in cuts {
        forms.push(bytes(Span { start: cut, end: written.end }));
        forms.push(bytes(Span { start: written.start, end: cut }));
        if data.old_size < cut && data.resizes() {
            forms.push(vec![Loss { op, part: Part::Size(cut) }]);
        }
    }
    forms.push(bytes(Span::at(middle.start, SECTOR_BYTES)));
    forms
}

/// Groups the points of a trace that are alike.
fn point_classes(durability: &Durability<'_>, focus: &Focus) -> Vec<Vec<Point>> {
    let timeline = durability.timeline();
    let site = |op: Option<OpId>| {
        op.filter(|op| op.before() < timeline.end())
            .map_or(Signature(0), |op| timeline.step(op).site)
    };
    let mut expiring: FxHashMap<Point, Vec<Signature>> = FxHashMap::default();
    let mut at_risk: FxHashMap<Signature, u32> = FxHashMap::default();
    // The XOR of the sites that have a change at risk.
    let mut mix = 0;
    let points = (0..=timeline.end().0).map(Point).map(|point| {
        if let Some(op) = point.last_op().filter(|&op| durability.durable_from(op) > point) {
            let site = timeline.step(op).site;
            let count = at_risk.entry(site).or_default();
            mix ^= if *count == 0 { site.0 } else { 0 };
            *count += 1;
            expiring.entry(durability.durable_from(op)).or_default().push(site);
        }
        for site in expiring.remove(&point).unwrap_or_default() {
            let count = at_risk.entry(site).or_default();
            *count -= 1;
            mix ^= if *count == 0 { site.0 } else { 0 };
        }
        (site(point.last_op()).and(site(Some(OpId(point.0)))).and(Signature(mix)), point)
    });
    classify(points.filter(|&(_, point)| focus.has_point(point)))
}

/// Groups `items` by signature, in order of first appearance. Each group is [`spread`].
fn classify<T: Copy>(items: impl Iterator<Item = (Signature, T)>) -> Vec<Vec<T>> {
    let mut numbers: BTreeMap<Signature, usize> = BTreeMap::new();
    let mut groups: Vec<Vec<T>> = Vec::new();
    for (signature, item) in items {
        let number = *numbers.entry(signature).or_insert(groups.len());
        groups.resize_with(groups.len().max(number + 1), Vec::new);
        groups[number].push(item);
    }
    groups.iter().map(|group| spread(group.len()).map(|index| group[index]).collect()).collect()
}

/// The numbers below `count`: the first, the last, then ever more finely between, so that any
/// prefix of them is spread evenly.
pub fn spread(count: usize) -> impl Iterator<Item = usize> {
    let last = count.saturating_sub(1);
    let bits = last.next_power_of_two().trailing_zeros();
    let between = (1..1_usize << bits).map(move |n| n.reverse_bits() >> (usize::BITS - bits));
    [0, last].into_iter().take(count).chain(between.filter(move |&index| index < last))
}
