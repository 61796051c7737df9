//! Random losses.

use brownout_base::Random;

use crate::crash::{Loss, Part};
use crate::timeline::Timeline;
use crate::units::Span;

/// A write is torn into at most this many runs of sectors.
const MOST_RUNS: u64 = 16;

/// Some of `pending`.
pub(super) fn losses(timeline: &Timeline, pending: &[Loss], random: &mut Random) -> Vec<Loss> {
    let ops: Vec<&[Loss]> = pending.chunk_by(|a, b| a.op == b.op).collect();
    // A lost name or size hides all behind it, so heavy losses alone would see few distinct states.
    let chosen: Vec<&[Loss]> = match random.pick(&[0, 0, 15, 40, 75]) {
        Some(&percent) if percent > 0 => {
            ops.iter().filter(|_| random.chance(percent)).copied().collect()
        }
        _ => (0..=random.below(3)).filter_map(|_| random.pick(&ops).copied()).collect(),
    };
    let mut lost = Vec::new();
    for parts in chosen {
        if random.chance(40) {
            lost.extend_from_slice(parts);
            continue;
        }
        for &Loss { op, part } in parts {
            match part {
                Part::Bytes(span) => {
                    lost.extend(
                        some_sectors(span, random)
                            .into_iter()
                            .map(|span| Loss { op, part: Part::Bytes(span) }),
                    );
                }
                Part::Size(_) if timeline.data(op).is_some_and(|data| data.cleared().is_some()) => {
                    let cleared = timeline.data(op).and_then(|data| data.cleared());
                    lost.extend(cleared.map(|span| Loss { op, part: Part::SizeAlone(span.end) }));
                }
                Part::Size(least) if random.chance(30) => {
                    let appended = Span {
                        start: least,
                        end: timeline.data(op).map_or(0, |data| data.new_size),
                    }
                    .sectors();
                    let cut = appended.nth(random.below(appended.count)).span().start;
                    lost.push(Loss { op, part: Part::Size(cut.max(least)) });
                }
                Part::Size(_) | Part::Whole if parts.len() > 1 && random.chance(70) => {}
                _ => lost.push(Loss { op, part }),
            }
        }
    }
    lost
}

fn some_sectors(span: Span, random: &mut Random) -> Vec<Span> {
    let sectors = span.sectors();
    let cut = sectors.nth(random.below(sectors.count)).span();
    match random.below(4) {
        0 => vec![cut],
        1 => vec![Span { start: cut.start, end: span.end }],
        _ => {
            let runs = sectors.count.min(MOST_RUNS);
            let edge = |run: u64| sectors.nth(sectors.count * run / runs).span().start;
            (0..runs)
                .filter(|_| random.chance(50))
                .map(|run| Span { start: edge(run), end: edge(run + 1) })
                .collect()
        }
    }
}
