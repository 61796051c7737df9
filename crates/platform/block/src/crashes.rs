//! Derives, from a block write log, the disk images that a power loss could leave.
//!
//! The disk model:
//!
//! - Every write before the last completed flush is durable.
//! - A write with FUA (force unit access) is durable as soon as it completes.
//! - Any other write since the last flush is *in flight*: it may persist, be lost, or be torn at
//!   multiples of the atomic unit.
//! - If [`BlockTrace::may_reorder`] is false, only a prefix of the writes in flight persists, and
//!   no write is torn.

mod floor;

use std::collections::HashSet;
use std::ops::RangeInclusive;

use brownout_base::{Rng, abbreviated_lines};
use brownout_model::{ByteSpan, CrashPoint, FileContent};

use crate::{WriteLog, WriteLogEntry};

/// Random sampling stops after this many consecutive crashes that are duplicates or impossible.
const MAX_REPEATS: u32 = 60;
const MAX_LISTED_WRITES: usize = 8;

/// One power loss on a block device: where in the write log it happens, and which writes persist.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlockCrash {
    /// The log entries before this index are durable, because a flush has completed.
    pub flushed: usize,
    /// The log entries from this index on had not completed when the power failed.
    pub end: usize,
    /// The parts of entries `flushed..end` that reached the disk, as (index, bytes), in log order.
    pub persisted: Vec<(usize, ByteSpan)>,
}

impl BlockCrash {
    /// The parts of the write at log entry `index` that persisted.
    fn parts_of(&self, index: usize) -> impl Iterator<Item = ByteSpan> {
        let rest = &self.persisted[self.persisted.partition_point(|(write, _)| *write < index)..];
        rest.iter().take_while(move |(write, _)| *write == index).map(|(_, part)| *part)
    }

    /// Returns the crash points of a file-level trace at which this power loss could have happened.
    /// `log_lengths[i]` is the length of the write log when operation `i` finished.
    pub fn crash_points(&self, log_lengths: &[usize]) -> RangeInclusive<CrashPoint> {
        let needed = self.persisted.last().map_or(self.flushed, |(index, _)| index + 1);
        let before =
            |count: usize| CrashPoint(log_lengths.partition_point(|&length| length < count) as u32);
        before(needed)..=before(self.end + 1)
    }
}

/// A starting disk image and the log of the writes made to it. Crash images are built from these.
pub struct BlockTrace {
    /// The writes and flushes, in order of completion.
    pub log: WriteLog,
    /// Whether writes in flight may persist out of order, and may be torn.
    pub may_reorder: bool,
    /// The size in bytes of the blocks that the disk writes atomically.
    atomic_unit: u64,
    /// The image at the start and after each flush, with the index of the first entry that it
    /// lacks.
    flushed_images: Vec<(usize, FileContent)>,
}

impl BlockTrace {
    /// Creates a trace whose writes tear only at multiples of `unit`. Unless `may_reorder` is set,
    /// writes persist whole and in order.
    pub fn new(start: FileContent, log: WriteLog, unit: u64, may_reorder: bool) -> Self {
        let mut image = start.clone();
        let mut flushed_images = vec![(0, start)];
        for (index, entry) in log.entries.iter().enumerate() {
            if let Some(span) = entry.span() {
                entry.apply(&mut image, span);
            } else if *entry == WriteLogEntry::Flush {
                flushed_images.push((index + 1, image.clone()));
            }
        }
        Self { log, may_reorder, atomic_unit: unit, flushed_images }
    }

    fn writes(&self, from: usize, to: usize) -> Vec<(usize, ByteSpan)> {
        (from..to).filter_map(|index| Some((index, self.log.entries[index].span()?))).collect()
    }

    /// The writes between the last flush and `crash`.
    fn unflushed(&self, crash: &BlockCrash) -> Vec<(usize, ByteSpan)> {
        self.writes(crash.flushed, crash.end)
    }

    /// The last of [`Self::flushed_images`] that holds no entry from `end` on.
    fn last_flush(&self, end: usize) -> &(usize, FileContent) {
        &self.flushed_images[self.flushed_images.partition_point(|(first, _)| *first <= end) - 1]
    }

    fn is_fua(&self, index: usize) -> bool {
        matches!(self.log.entries[index], WriteLogEntry::Write { is_fua: true, .. })
    }

    /// The crash just before entry `end` that loses every write that the disk may lose.
    pub fn minimal_crash(&self, end: usize) -> BlockCrash {
        let flushed = self.last_flush(end).0;
        let mut persisted = self.writes(flushed, end);
        let last = persisted.iter().rposition(|&(index, _)| self.is_fua(index));
        if self.may_reorder {
            persisted.retain(|&(index, _)| self.is_fua(index));
        } else {
            persisted.truncate(last.map_or(0, |last| last + 1));
        }
        BlockCrash { flushed, end, persisted }
    }

    /// The crash at the end of the log in which every write persists.
    pub fn lossless_crash(&self) -> BlockCrash {
        let BlockCrash { flushed, end, .. } = self.minimal_crash(self.log.entries.len());
        BlockCrash { flushed, end, persisted: self.writes(flushed, end) }
    }

    /// Builds the disk image that `crash` leaves.
    pub fn image(&self, crash: &BlockCrash) -> FileContent {
        let mut image = self.last_flush(crash.flushed).1.clone();
        for &(index, part) in &crash.persisted {
            self.log.entries[index].apply(&mut image, part);
        }
        image
    }

    /// Lists the writes in flight at `crash`, as (log index, number of bytes that persisted).
    pub fn in_flight(&self, crash: &BlockCrash) -> Vec<(usize, u64)> {
        let writes = self.unflushed(crash).into_iter();
        writes.map(|(index, _)| (index, crash.parts_of(index).map(ByteSpan::len).sum())).collect()
    }

    /// Whether `crash` leaves every atomic unit whole. Adjacent writes can share a unit, because
    /// the loop driver may split one request into several writes.
    fn is_possible(&self, crash: &BlockCrash) -> bool {
        let has =
            |index, byte| crash.parts_of(index).any(|part| (part.start..part.end).contains(&byte));
        self.unflushed(crash).windows(2).all(|pair| {
            let ((first, left), (second, right)) = (pair[0], pair[1]);
            left.end != right.start
                || left.end.is_multiple_of(self.atomic_unit)
                || has(first, left.end - 1) == has(second, right.start)
        })
    }

    /// Returns `crash` with the whole of write `index` also persisted, if that crash is possible.
    pub fn with_write(&self, crash: &BlockCrash, index: usize) -> Option<BlockCrash> {
        let mut extended = crash.clone();
        extended.persisted.retain(|(persisted, _)| *persisted != index);
        extended.persisted.push((index, self.log.entries[index].span()?));
        extended.persisted.sort_unstable();
        Some(extended).filter(|extended| self.may_reorder && self.is_possible(extended))
    }

    /// Describes the writes that `crash` loses: a summary line, then one line per write.
    pub fn describe_losses(&self, crash: &BlockCrash) -> Vec<String> {
        let line = |(index, arrived): (usize, u64)| {
            let entry = &self.log.entries[index];
            match entry.span().map_or(0, ByteSpan::len) {
                len if len == arrived => None,
                _ if arrived == 0 => Some(format!("entry {}: the {entry}", index + 1)),
                len => Some(format!("entry {}: {} bytes of the {entry}", index + 1, len - arrived)),
            }
        };
        let in_flight = self.in_flight(crash);
        let lost: Vec<String> = in_flight.iter().copied().filter_map(line).collect();
        let when = format!("in flight after entry {} of {}", crash.flushed, self.log.entries.len());
        let heading = match in_flight.len() {
            0 => format!("none: no write was {when}"),
            all => format!("{} of the {all} {when}", lost.len()),
        };
        [vec![heading], abbreviated_lines(lost, MAX_LISTED_WRITES)].concat()
    }

    /// Returns the `minimal` crash plus a random selection of its writes in flight, with at most
    /// one write torn.
    fn random_crash(&self, minimal: &BlockCrash, random: &mut Rng) -> BlockCrash {
        let writes = self.unflushed(minimal);
        // Patterns: 0 keeps a prefix, 1 and 2 lose one write, 3 keeps one, 4 tears one, 5 keeps a
        // random subset, and 6 keeps a random subset and tears one.
        let (chosen, mut persisted) = (random.below(writes.len() as u64) as usize, Vec::new());
        let pattern = if self.may_reorder { random.below(7) } else { 0 };
        for (position, &(index, span)) in writes.iter().enumerate() {
            let is_required = minimal.persisted.binary_search(&(index, span)).is_ok();
            let is_kept = match pattern {
                0 => position <= chosen,
                1 | 2 => position != chosen,
                3 => position == chosen,
                4 => true,
                _ => random.chance(50),
            };
            if !is_required && position == chosen && matches!(pattern, 4 | 6) {
                // Tear a huge discard into at most about 256 pieces.
                let unit = self.atomic_unit.max((span.len() / 256).next_power_of_two());
                let pieces =
                    span.widened(unit).chunks(unit).filter_map(|piece| piece.overlap(span));
                persisted.extend(pieces.filter(|_| random.chance(50)).map(|piece| (index, piece)));
            } else if is_kept || is_required {
                persisted.push((index, span));
            }
        }
        BlockCrash { persisted, ..*minimal }
    }

    /// Returns the crashes that lose every write in flight: one before each flush and each FUA
    /// write from entry `first` on, and one at the end of the log.
    fn flush_crashes(&self, first: usize) -> Vec<BlockCrash> {
        let entries = &self.log.entries;
        let is_end = |&end: &usize| {
            end == entries.len() || entries[end] == WriteLogEntry::Flush || self.is_fua(end)
        };
        let ends = (first.min(entries.len())..=entries.len()).filter(is_end);
        ends.map(|end| self.minimal_crash(end)).collect()
    }

    /// Samples up to `max` distinct crashes that end at entry `first` or later.
    ///
    /// Crashes that lose every write in flight come first, then random subsets and tears. If there
    /// are too many of the first kind, they get two thirds of the budget.
    pub fn sample_crashes(&self, first: usize, max: usize, random: &mut Rng) -> Vec<BlockCrash> {
        let (entries, mut minimal) = (&self.log.entries, self.flush_crashes(first));
        let has_choice = |crash: &&BlockCrash| self.unflushed(crash).len() > crash.persisted.len();
        let variable: Vec<BlockCrash> = minimal.iter().filter(has_choice).cloned().collect();
        for index in 0..minimal.len() {
            let other = index + random.below((minimal.len() - index) as u64) as usize;
            minimal.swap(index, other);
        }
        let mut seen: HashSet<BlockCrash> = minimal.iter().cloned().collect();
        let later = minimal.split_off(minimal.len().min(max - max / 3));
        let (mut crashes, mut repeats) = (minimal, 0);
        while let Some(crash) =
            random.pick(&variable).filter(|_| crashes.len() < max && repeats < MAX_REPEATS)
        {
            let drawn = self.random_crash(crash, random);
            // A crash that keeps every write has the same image as the crash after the next flush.
            let equals_next_flush = entries.get(drawn.end) == Some(&WriteLogEntry::Flush)
                && drawn.persisted == self.unflushed(&drawn);
            if !equals_next_flush && self.is_possible(&drawn) && seen.insert(drawn.clone()) {
                crashes.push(drawn);
                repeats = 0;
            } else {
                repeats += 1;
            }
        }
        crashes.extend(later);
        crashes.truncate(max);
        crashes
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use brownout_base::Seed;

    use super::*;

    /// Returns the first byte of each of the four blocks, for every crash image of a small log.
    fn images(unit: u64, may_reorder: bool) -> BTreeSet<[u8; 4]> {
        let write = |block: u64, blocks: usize, byte: u8, is_fua| WriteLogEntry::Write {
            offset: block * 4096,
            data: vec![byte; blocks * 4096].into(),
            is_fua,
        };
        let mut log = WriteLog::default();
        log.entries = vec![
            write(0, 1, 1, false),
            WriteLogEntry::Flush,
            write(1, 2, 2, false),
            write(3, 1, 3, true),
        ];
        let mut start = FileContent::default();
        start.set_size(4 * 4096);
        let trace = BlockTrace::new(start, log, unit, may_reorder);
        let crashes = trace.sample_crashes(0, 100, &mut Rng::new(Seed(1), "cuts"));
        crashes
            .iter()
            .map(|crash| {
                [0, 1, 2, 3].map(|block| trace.image(crash).read(ByteSpan::at(block * 4096, 1))[0])
            })
            .collect()
    }

    #[test]
    fn nothing_is_lost_across_a_flush_and_no_unit_is_torn() {
        let ordered = BTreeSet::from([[0; 4], [1, 0, 0, 0], [1, 2, 2, 0], [1, 2, 2, 3]]);
        assert_eq!(images(4096, false), ordered);
        let torn = [[1, 0, 0, 3], [1, 2, 0, 0], [1, 0, 2, 0], [1, 2, 0, 3], [1, 0, 2, 3]];
        assert_eq!(images(4096, true), &ordered | &BTreeSet::from(torn));
        assert!(images(1 << 20, true).iter().all(|image| image[1] == image[2]));
    }

    #[test]
    fn crash_points_run_from_the_last_persisted_write_to_the_next_flush() {
        let crash = BlockCrash { flushed: 2, end: 5, persisted: vec![(3, ByteSpan::at(0, 512))] };
        assert_eq!(crash.crash_points(&[0, 3, 4, 5, 6]), CrashPoint(2)..=CrashPoint(4));
    }
}
