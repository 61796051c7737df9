//! The simple losses at every crash point, spread over distinct kinds before repeats of one.
//!
//! Crash points are ranked within their [kind](super::kinds), and so are the changes at risk at a
//! point. Round `n` takes the pairs whose ranks multiply to at most `2^n`, so the first round sees
//! everything once and later rounds double the attention paid to repeats.

use std::ops::{ControlFlow, Range};

use super::kinds::{change_kind, classify, is_promise, point_kinds, spread};
use super::simple::{OtherFiles, SimpleLoss, Tear, partial_losses};
use super::{Explorer, Flow, sample};
use crate::units::Point;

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
    let kinds = point_kinds(explorer.durability);
    let classes =
        classify(explorer.focus.points(timeline).map(|point| (kinds[point.index()], point)));
    let (promising, ordinary): (Vec<&Vec<Point>>, Vec<&Vec<Point>>) = spread(classes.len())
        .map(|index| &classes[index])
        .partition(|class| is_promise(timeline, class[0]));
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
) -> ControlFlow<(), bool> {
    let whole_point = matches!(tier, Tier::Extremes | Tier::Newest | Tier::ByKind | Tier::Mixed);
    if whole_point && ranks.start > 0 {
        return ControlFlow::Continue(false);
    }
    let durability = explorer.durability;
    let timeline = durability.timeline();
    let pending = explorer.pending(point)?;
    let simple = |loss: SimpleLoss| loss.losses(durability, point, &pending);
    let mut more = false;
    match tier {
        Tier::Extremes => {
            explorer.offer(point, &[])?;
            explorer.offer(point, &pending)?;
        }
        Tier::Newest => {
            if let Some(op) = point.last_op().filter(|&op| pending.iter().any(|loss| loss.op == op))
            {
                explorer.offer(point, &simple(SimpleLoss::AllBut(op)))?;
            }
        }
        Tier::ByKind => {
            for loss in [SimpleLoss::Data, SimpleLoss::Bytes, SimpleLoss::Names] {
                explorer.offer(point, &simple(loss))?;
            }
        }
        Tier::Mixed => {
            for _ in 0..pending.len().saturating_sub(1).min(2) {
                let losses = sample::losses(timeline, &pending, &mut explorer.random);
                explorer.offer(point, &losses)?;
            }
        }
        Tier::OneLost | Tier::OneKept | Tier::Torn => {
            let changes = pending.chunk_by(|a, b| a.op == b.op);
            let kinds = classify(changes.map(|parts| (change_kind(timeline, parts[0].op), parts)));
            more = kinds.iter().any(|kind| kind.len() > ranks.end);
            for &parts in
                kinds.iter().flat_map(|kind| kind.iter().take(ranks.end).skip(ranks.start))
            {
                let op = parts[0].op;
                match tier {
                    Tier::OneLost => explorer.offer(point, parts)?,
                    Tier::OneKept => {
                        explorer.offer(point, &simple(SimpleLoss::AllBut(op)))?;
                        // A write shows nothing while its file's name is lost.
                        if timeline.data(op).is_some() {
                            explorer.offer(point, &simple(SimpleLoss::AllDataBut(op)))?;
                        }
                    }
                    _ => {
                        if Tear::Tail.loss(timeline, op).is_some() {
                            for others in [OtherFiles::None, OtherFiles::All] {
                                let torn = SimpleLoss::Torn(op, Tear::Tail, others);
                                explorer.offer(point, &simple(torn))?;
                            }
                        }
                        for losses in partial_losses(timeline, parts) {
                            explorer.offer(point, &losses)?;
                        }
                    }
                }
            }
        }
    }
    ControlFlow::Continue(more)
}
