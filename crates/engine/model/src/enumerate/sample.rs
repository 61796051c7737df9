//! Chooses random losses from the pending changes.

use brownout_base::Rng;

use crate::crash::{Loss, LostPart, losses_by_op};
use crate::timeline::Timeline;
use crate::units::ByteSpan;

/// A randomly torn write is divided into at most this many runs of sectors.
const MAX_RUNS: u64 = 16;

/// A random subset of `pending`, in which some operations are only partly lost.
pub(super) fn random_losses(timeline: &Timeline, pending: &[Loss], random: &mut Rng) -> Vec<Loss> {
    let ops: Vec<&[Loss]> = losses_by_op(pending).collect();
    // A lost name or size hides every change behind it, so dense losses alone give few states.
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
            let zeroed_tail = timeline.zeroed_tail(op);
            match part {
                LostPart::Bytes(span) => {
                    for span in random_sectors(span, random) {
                        lost.push(Loss { op, part: LostPart::Bytes(span) });
                    }
                }
                LostPart::Size(_) if zeroed_tail.is_some() => {
                    let end = zeroed_tail.map_or(0, |span| span.end);
                    lost.push(Loss { op, part: LostPart::SizeAfterZeroing(end) });
                }
                LostPart::Size(min_size) if random.chance(30) => {
                    let new_size = timeline.data(op).map_or(0, |data| data.new_size);
                    let appended = ByteSpan { start: min_size, end: new_size }.sectors();
                    let cut = appended.nth(random.below(appended.count)).span().start;
                    lost.push(Loss { op, part: LostPart::Size(cut.max(min_size)) });
                }
                LostPart::Size(_) | LostPart::Whole if parts.len() > 1 && random.chance(70) => {}
                _ => lost.push(Loss { op, part }),
            }
        }
    }
    lost
}

fn random_sectors(span: ByteSpan, random: &mut Rng) -> Vec<ByteSpan> {
    let sectors = span.sectors();
    let cut = sectors.nth(random.below(sectors.count)).span();
    match random.below(4) {
        0 => vec![cut],
        1 => vec![ByteSpan { start: cut.start, end: span.end }],
        _ => {
            let runs = sectors.count.min(MAX_RUNS);
            let edge = |run: u64| sectors.nth(sectors.count * run / runs).span().start;
            let lost = (0..runs).filter(|_| random.chance(50));
            lost.map(|run| ByteSpan { start: edge(run), end: edge(run + 1) }).collect()
        }
    }
}
