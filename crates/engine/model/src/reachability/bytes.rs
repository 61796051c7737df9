//! Finds the lost writes and size changes that explain a file's contents after a real crash.

use rangemap::RangeSet;

use crate::content::FileContent;
use crate::crash::{Loss, LostPart};
use crate::durability::Durability;
use crate::shift::ExtentShift;
use crate::units::{ByteSpan, CrashPoint, Inode, OpId, SECTOR_BYTES};

/// How many of a file's latest truncations are tried both with and without their zeroing.
const MAX_TRUNCATIONS: usize = 8;
/// The filesystem block sizes to try. A truncation zeroes up to the end of a block.
const BLOCK_SIZES: [u64; 4] = [4096, 2048, 1024, 512];

/// The sectors within `spans` in which the two files differ.
fn mismatched_sectors(
    modelled: &FileContent,
    observed: &FileContent,
    spans: impl IntoIterator<Item = ByteSpan>,
) -> RangeSet<u64> {
    let sectors =
        spans.into_iter().flat_map(|span| span.widened(SECTOR_BYTES).chunks(SECTOR_BYTES));
    sectors
        .filter(|&sector| modelled.read(sector) != observed.read(sector))
        .map(ByteSpan::range)
        .collect()
}

/// A pending write, and the offsets of its sectors in the file that a crash leaves.
struct LocatedWrite {
    loss: Loss,
    spans: Vec<ByteSpan>,
    /// The shifts that map offsets in the crashed file back to the offsets of the write.
    inverse_shifts: Vec<ExtentShift>,
}

/// Where the bytes of `span` end up after applying `shifts` in order.
fn relocated(span: ByteSpan, shifts: &[ExtentShift]) -> Vec<ByteSpan> {
    shifts.iter().fold(vec![span], |spans, shift| {
        spans.into_iter().flat_map(|span| shift.relocate(span)).collect()
    })
}

impl Durability<'_> {
    /// Maps `span`, part of a pending write to `inode`, to its offsets in the crashed file. Size
    /// changes before `first_lost` are assumed to be on disk, and all later ones lost.
    fn locate_write(
        &self,
        inode: Inode,
        (loss, span): (Loss, ByteSpan),
        first_lost: OpId,
    ) -> LocatedWrite {
        let timeline = self.timeline();
        let between = |first: OpId, end: OpId| {
            let ops = timeline.shifts(inode).iter().filter(move |&&op| first <= op && op < end);
            ops.filter_map(|&op| timeline.data(op)?.shift)
        };
        let lost_before = between(first_lost, loss.op).rev().map(ExtentShift::inverse);
        let shifts: Vec<ExtentShift> = lost_before.chain(between(loss.op, first_lost)).collect();
        let inverse_shifts = shifts.iter().rev().map(|shift| shift.inverse()).collect();
        LocatedWrite { loss, spans: relocated(span, &shifts), inverse_shifts }
    }

    /// Finds the parts of `pending` whose loss turns the file `live` into `observed`. The error
    /// says what no loss explains, as a phrase that follows the file's path.
    pub(super) fn find_lost_data(
        &self,
        inode: Inode,
        point: CrashPoint,
        pending: &[Loss],
        live: &FileContent,
        observed: &FileContent,
    ) -> Result<Vec<Loss>, String> {
        if live.digest() == observed.digest() {
            return Ok(Vec::new());
        }
        let resizes = pending.iter().rev().filter_map(|&full_loss| {
            let partial_loss = Loss { part: LostPart::Size(observed.size()), ..full_loss };
            (partial_loss == full_loss || self.is_partial_growth(partial_loss, full_loss))
                .then_some(partial_loss)
        });
        let writes: Vec<(Loss, ByteSpan)> = pending
            .iter()
            .filter_map(|&loss| {
                if let LostPart::Bytes(span) = loss.part {
                    Some((loss, span.widened(SECTOR_BYTES)))
                } else {
                    None
                }
            })
            .collect();
        let content_without = |wanted: &[Loss]| {
            let mut lost = self.crash(point, wanted).lost;
            lost.retain(|loss| {
                self.timeline().data(loss.op).is_some_and(|data| data.inode == inode)
            });
            lost.reverse();
            self.undo_data(live.clone(), inode, &lost, point)
        };
        // `known-defects/ext4.toml` and users' copies of it match the words after the comma.
        let mut problem = format!(
            "has {} bytes, which is no size that it may have (the program last saw {} bytes)",
            observed.size(),
            live.size()
        );
        let cleared = |loss: &Loss| {
            Some((
                loss.op,
                self.timeline().data(loss.op).filter(|_| loss.atom().is_some())?.zeroed_tail()?,
            ))
        };
        let truncations: Vec<(OpId, ByteSpan)> =
            pending.iter().rev().filter_map(cleared).take(MAX_TRUNCATIONS).collect();
        let blocks = if truncations.is_empty() { &BLOCK_SIZES[..1] } else { &BLOCK_SIZES };
        let resizes =
            blocks.iter().flat_map(|&block| resizes.clone().map(move |first| (block, first)));
        let resizes = resizes.flat_map(|(block, first): (u64, Loss)| {
            let zeroed_only = |&(op, span): &(OpId, ByteSpan)| Loss {
                op,
                part: LostPart::SizeAfterZeroing(span.start.next_multiple_of(block).min(span.end)),
            };
            let later: Vec<Loss> =
                truncations.iter().filter(|(op, _)| *op >= first.op).map(zeroed_only).collect();
            (0..1_u32 << later.len()).map(move |bits| {
                let chosen = later.iter().zip(0..).filter(|(_, bit)| bits >> bit & 1 == 1);
                let mut wanted: Vec<Loss> = chosen.map(|(&loss, _)| loss).collect();
                wanted.extend(wanted.iter().all(|loss| loss.op != first.op).then_some(first));
                wanted
            })
        });
        for mut wanted in (live.size() == observed.size()).then(Vec::new).into_iter().chain(resizes)
        {
            let candidate = content_without(&wanted);
            let mut mismatched =
                mismatched_sectors(&candidate, observed, candidate.differences(observed));
            let first_lost = wanted.iter().map(|loss| loss.op).min().unwrap_or(OpId(point.0));
            let located: Vec<LocatedWrite> =
                writes.iter().map(|&write| self.locate_write(inode, write, first_lost)).collect();
            // Each mismatched sector loses its writes, newest first, until it matches.
            for (index, LocatedWrite { loss, spans, inverse_shifts }) in
                located.iter().enumerate().rev()
            {
                for &span in spans {
                    let parts: Vec<ByteSpan> = mismatched
                        .overlapping(span.range())
                        .filter_map(|run| ByteSpan::from(run.clone()).overlap(span))
                        .collect();
                    let own = parts.iter().flat_map(|&part| relocated(part, inverse_shifts));
                    wanted.extend(own.map(|part| Loss { part: LostPart::Bytes(part), ..*loss }));
                    let mut older = located[..index].iter().flat_map(|older| &older.spans);
                    if !parts.is_empty() && older.any(|older| older.overlap(span).is_some()) {
                        mismatched.remove(span.range());
                        mismatched.extend(mismatched_sectors(
                            &content_without(&wanted),
                            observed,
                            parts,
                        ));
                    }
                }
            }
            let crashed = content_without(&wanted);
            let Some(first) = mismatched_sectors(&crashed, observed, crashed.differences(observed))
                .first()
                .cloned()
            else {
                return Ok(wanted);
            };
            let is_zero = observed
                .read(ByteSpan::at(first.start, SECTOR_BYTES))
                .iter()
                .rev()
                .take(8)
                .all(|&byte| byte == 0);
            let what = if is_zero { "zeros" } else { "unexpected data" };
            problem = format!(
                "has {what} at bytes {} to {}, which the model does not allow",
                first.start,
                first.end.min(observed.size()) - 1
            );
        }
        Err(problem)
    }
}
