//! Finds the losses that turn a file into what a real filesystem left of it.

use rangemap::RangeSet;

use crate::content::Content;
use crate::crash::{Loss, Part};
use crate::durability::Durability;
use crate::shift::Shift;
use crate::units::{Inode, OpId, Point, SECTOR_BYTES, Span};

/// How many of a file's last truncations may each have cleared its block or not.
const MOST_CLEARINGS: usize = 8;
/// The sizes that such a block may have.
const BLOCKS: [u64; 4] = [4096, 2048, 1024, 512];

/// The sectors of `spans` in which the two differ.
fn wrong_sectors(
    ours: &Content,
    theirs: &Content,
    spans: impl IntoIterator<Item = Span>,
) -> RangeSet<u64> {
    let sectors =
        spans.into_iter().flat_map(|span| span.widened(SECTOR_BYTES).chunks(SECTOR_BYTES));
    sectors.filter(|&sector| ours.read(sector) != theirs.read(sector)).map(Span::range).collect()
}

/// A write that can be lost, and where its sectors are in the file that a crash leaves.
struct Placed {
    loss: Loss,
    spans: Vec<Span>,
    /// The shifts that take offsets in that file back to the write's own.
    way_back: Vec<Shift>,
}

/// Where the bytes of `span` are after each of `shifts` in turn.
fn relocated(span: Span, shifts: &[Shift]) -> Vec<Span> {
    shifts.iter().fold(vec![span], |spans, shift| {
        spans.into_iter().flat_map(|span| shift.relocate(span)).collect()
    })
}

impl Durability<'_> {
    /// Places `loss`, which takes `span` of a write to `inode`, in the file that is left if the
    /// changes of size before `arrived` reach the disk and no others do.
    fn place(&self, inode: Inode, (loss, span): (Loss, Span), arrived: OpId) -> Placed {
        let timeline = self.timeline();
        let between = |first: OpId, end: OpId| {
            let ops = timeline.shifts(inode).iter().filter(move |&&op| first <= op && op < end);
            ops.filter_map(|&op| timeline.data(op)?.shift)
        };
        let lost_before = between(arrived, loss.op).rev().map(Shift::inverse);
        let way: Vec<Shift> = lost_before.chain(between(loss.op, arrived)).collect();
        let way_back = way.iter().rev().map(|shift| shift.inverse()).collect();
        Placed { loss, spans: relocated(span, &way), way_back }
    }

    /// Those of `pending`, or parts of them, that make `found` of `live`; or the rest of a sentence about the file.
    pub(super) fn lost_bytes(
        &self,
        inode: Inode,
        point: Point,
        pending: &[Loss],
        live: &Content,
        found: &Content,
    ) -> Result<Vec<Loss>, String> {
        if live.digest() == found.digest() {
            return Ok(Vec::new());
        }
        let resizes = pending.iter().rev().filter_map(|&most| {
            let asked = Loss { part: Part::Size(found.size()), ..most };
            (asked == most || self.is_partial(asked, most)).then_some(asked)
        });
        let writes: Vec<(Loss, Span)> = pending
            .iter()
            .filter_map(|&loss| {
                if let Part::Bytes(span) = loss.part {
                    Some((loss, span.widened(SECTOR_BYTES)))
                } else {
                    None
                }
            })
            .collect();
        let undone = |wanted: &[Loss]| {
            let mut lost = self.crash(point, wanted).lost;
            lost.retain(|loss| {
                self.timeline().data(loss.op).is_some_and(|data| data.inode == inode)
            });
            lost.reverse();
            self.undo_data(live.clone(), inode, &lost, point)
        };
        let mut trouble = format!(
            "has {} bytes, which is no size that it may have. It had {}",
            found.size(),
            live.size()
        );
        let cleared = |loss: &Loss| {
            Some((
                loss.op,
                self.timeline().data(loss.op).filter(|_| loss.atom().is_some())?.cleared()?,
            ))
        };
        let truncations: Vec<(OpId, Span)> =
            pending.iter().rev().filter_map(cleared).take(MOST_CLEARINGS).collect();
        let blocks = if truncations.is_empty() { &BLOCKS[..1] } else { &BLOCKS };
        let resizes =
            blocks.iter().flat_map(|&block| resizes.clone().map(move |first| (block, first)));
        let resizes = resizes.flat_map(|(block, first): (u64, Loss)| {
            let alone = |&(op, span): &(OpId, Span)| Loss {
                op,
                part: Part::SizeAlone(span.start.next_multiple_of(block).min(span.end)),
            };
            let later: Vec<Loss> =
                truncations.iter().filter(|(op, _)| *op >= first.op).map(alone).collect();
            (0..1_u32 << later.len()).map(move |bits| {
                let chosen = later.iter().zip(0..).filter(|(_, bit)| bits >> bit & 1 == 1);
                let mut wanted: Vec<Loss> = chosen.map(|(&loss, _)| loss).collect();
                wanted.extend(wanted.iter().all(|loss| loss.op != first.op).then_some(first));
                wanted
            })
        });
        for mut wanted in (live.size() == found.size()).then(Vec::new).into_iter().chain(resizes) {
            let whole = undone(&wanted);
            let mut wrong = wrong_sectors(&whole, found, whole.differences(found));
            let arrived = wanted.iter().map(|loss| loss.op).min().unwrap_or(OpId(point.0));
            let placed: Vec<Placed> =
                writes.iter().map(|&write| self.place(inode, write, arrived)).collect();
            // Each wrong sector loses its newest write, until it is right.
            for (index, Placed { loss, spans, way_back }) in placed.iter().enumerate().rev() {
                for &span in spans {
                    let parts: Vec<Span> = wrong
                        .overlapping(span.range())
                        .filter_map(|run| Span::from(run.clone()).overlap(span))
                        .collect();
                    let own = parts.iter().flat_map(|&part| relocated(part, way_back));
                    wanted.extend(own.map(|part| Loss { part: Part::Bytes(part), ..*loss }));
                    let mut older = placed[..index].iter().flat_map(|older| &older.spans);
                    if !parts.is_empty() && older.any(|older| older.overlap(span).is_some()) {
                        wrong.remove(span.range());
                        wrong.extend(wrong_sectors(&undone(&wanted), found, parts));
                    }
                }
            }
            let left = undone(&wanted);
            let Some(first) = wrong_sectors(&left, found, left.differences(found)).first().cloned()
            else {
                return Ok(wanted);
            };
            let is_zero = found
                .read(Span::at(first.start, SECTOR_BYTES))
                .iter()
                .rev()
                .take(8)
                .all(|&byte| byte == 0);
            let what = if is_zero { "zeros" } else { "other bytes" };
            trouble = format!(
                "has {what} in {} to {}, where it may not",
                first.start,
                first.end.min(found.size()) - 1
            );
        }
        Err(trouble)
    }
}
