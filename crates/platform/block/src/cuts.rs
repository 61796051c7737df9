//! The images that a power loss could leave of a log.
//!
//! All before the last flush is there. Of the writes after it any may be, whole or in pieces of the
//! atomic unit, except that one with FUA is there once it has completed.

mod floor;

use std::collections::HashSet;
use std::ops::RangeInclusive;

use brownout_base::Random;
use brownout_model::{Content, Point, Span};

use crate::{Entry, WriteLog};

/// Drawing ends when this many in a row have been seen before.
const MOST_REPEATS: u32 = 60;
const MOST_LISTED: usize = 8;

/// One power loss.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
    /// The entries before this one are durable.
    pub flushed: usize,
    /// This one, and those after it, had not completed.
    pub end: usize,
    /// What arrived of the entries between, in order.
    pub kept: Vec<(usize, Span)>,
}

impl Cut {
    /// The points of a trace at which it can have struck, if `stamps` has for each operation how many
    /// entries there were when that was done.
    pub fn points(&self, stamps: &[usize]) -> RangeInclusive<Point> {
        let needed = self.kept.last().map_or(self.flushed, |(index, _)| index + 1);
        let before = |count: usize| Point(stamps.partition_point(|&stamp| stamp < count) as u32);
        before(needed)..=before(self.end + 1)
    }
}

/// A starting image and its log.
pub struct Tape {
    /// The log.
    pub log: WriteLog,
    /// Whether writes may arrive out of order, and in pieces.
    pub reorders: bool,
    /// The size of a piece.
    unit: u64,
    /// By the first entry that it lacks, the image at the start and at each flush.
    flushed: Vec<(usize, Content)>,
}

fn apply(image: &mut Content, entry: &Entry, part: Span) {
    match entry {
        Entry::Write { offset, data, .. } => image.write(
            part.start,
            &data.slice((part.start - offset) as usize..(part.end - offset) as usize),
        ),
        _ => image.zero(part),
    }
}

impl Tape {
    /// No write is torn inside a `unit`. Unless it `reorders`, writes arrive whole and in order.
    pub fn new(start: Content, log: WriteLog, unit: u64, reorders: bool) -> Self {
        let (mut image, mut flushed) = (start.clone(), vec![(0, start)]);
        for (index, entry) in log.entries.iter().enumerate() {
            entry.span().into_iter().for_each(|span| apply(&mut image, entry, span));
            flushed.extend((*entry == Entry::Flush).then(|| (index + 1, image.clone())));
        }
        Self { log, reorders, unit, flushed }
    }

    fn writes(&self, from: usize, to: usize) -> Vec<(usize, Span)> {
        (from..to).filter_map(|index| Some((index, self.log.entries[index].span()?))).collect()
    }

    fn is_fua(&self, index: usize) -> bool {
        matches!(self.log.entries[index], Entry::Write { is_fua: true, .. })
    }

    /// The cut before entry `end` that keeps only what it must.
    pub fn barest(&self, end: usize) -> Cut {
        let flushed = self.flushed[self.flushed.partition_point(|(first, _)| *first <= end) - 1].0;
        let mut kept = self.writes(flushed, end);
        let last = kept.iter().rposition(|&(index, _)| self.is_fua(index));
        if self.reorders {
            kept.retain(|&(index, _)| self.is_fua(index));
        } else {
            kept.truncate(last.map_or(0, |last| last + 1));
        }
        Cut { flushed, end, kept }
    }

    /// The cut at the log's end that loses nothing.
    pub fn whole(&self) -> Cut {
        let Cut { flushed, end, .. } = self.barest(self.log.entries.len());
        Cut { flushed, end, kept: self.writes(flushed, end) }
    }

    /// What `cut` leaves.
    pub fn image(&self, cut: &Cut) -> Content {
        let mut image =
            self.flushed[self.flushed.partition_point(|(first, _)| *first < cut.flushed)].1.clone();
        cut.kept
            .iter()
            .for_each(|&(index, part)| apply(&mut image, &self.log.entries[index], part));
        image
    }

    /// The writes in flight at `cut`, each with how many of its bytes arrived.
    pub fn in_flight(&self, cut: &Cut) -> Vec<(usize, u64)> {
        let arrived = |index: usize| {
            let parts = cut.kept[cut.kept.partition_point(|(kept, _)| *kept < index)..].iter();
            parts.take_while(|(kept, _)| *kept == index).map(|(_, part)| part.len()).sum()
        };
        self.writes(cut.flushed, cut.end)
            .into_iter()
            .map(|(index, _)| (index, arrived(index)))
            .collect()
    }

    /// Whether no unit is torn. The loop driver may hand over one request as several writes in a row.
    fn is_possible(&self, cut: &Cut) -> bool {
        let has = |index: usize, byte: u64| {
            let parts = cut.kept[cut.kept.partition_point(|(kept, _)| *kept < index)..].iter();
            parts
                .take_while(|(kept, _)| *kept == index)
                .any(|(_, part)| (part.start..part.end).contains(&byte))
        };
        self.writes(cut.flushed, cut.end).windows(2).all(|pair| {
            let ((first, left), (second, right)) = (pair[0], pair[1]);
            left.end != right.start
                || left.end.is_multiple_of(self.unit)
                || has(first, left.end - 1) == has(second, right.start)
        })
    }

    /// `cut` with all of the write `index` as well, if a power loss could leave that.
    pub fn with(&self, cut: &Cut, index: usize) -> Option<Cut> {
        let mut fuller = cut.clone();
        fuller.kept.retain(|(kept, _)| *kept != index);
        fuller.kept.push((index, self.log.entries[index].span()?));
        fuller.kept.sort_unstable();
        Some(fuller).filter(|fuller| self.reorders && self.is_possible(fuller))
    }

    /// The writes that `cut` loses, under a heading.
    pub fn losses(&self, cut: &Cut) -> Vec<String> {
        let line = |(index, arrived): (usize, u64)| {
            let entry = &self.log.entries[index];
            match entry.span().map_or(0, Span::len) {
                len if len == arrived => None,
                _ if arrived == 0 => Some(format!("entry {}: the {entry}", index + 1)),
                len => Some(format!("entry {}: {} bytes of the {entry}", index + 1, len - arrived)),
            }
        };
        let flying = self.in_flight(cut);
        let mut lost: Vec<String> = flying.iter().copied().filter_map(line).collect();
        let when = format!("in flight after entry {} of {}", cut.flushed, self.log.entries.len());
        let heading = match flying.len() {
            0 => format!("none: no write was {when}"),
            all => format!("{} of the {all} {when}", lost.len()),
        };
        let more = lost.len().saturating_sub(MOST_LISTED);
        lost.truncate(MOST_LISTED);
        [heading]
            .into_iter()
            .chain(lost)
            .chain((more > 0).then(|| format!("and {more} more")))
            .collect()
    }

    /// `bare` with some of its writes in flight.
    fn draw(&self, bare: &Cut, random: &mut Random) -> Cut {
        let writes = self.writes(bare.flushed, bare.end);
        let (chosen, mut kept) = (random.below(writes.len() as u64) as usize, Vec::new());
        let pattern = if self.reorders { random.below(7) } else { 0 };
        for (position, &(index, span)) in writes.iter().enumerate() {
            let is_due = bare.kept.binary_search(&(index, span)).is_ok();
            let is_kept = match pattern {
                0 => position <= chosen,
                1 | 2 => position != chosen,
                3 => position == chosen,
                4 => true,
                _ => random.chance(50),
            };
            if !is_due && position == chosen && matches!(pattern, 4 | 6) {
                // The pieces of a huge discard are large too, so that they are few.
                let unit = self.unit.max((span.len() / 256).next_power_of_two());
                let pieces =
                    span.widened(unit).chunks(unit).filter_map(|piece| piece.overlap(span));
                kept.extend(pieces.filter(|_| random.chance(50)).map(|piece| (index, piece)));
            } else {
                kept.extend((is_kept || is_due).then_some((index, span)));
            }
        }
        Cut { kept, ..*bare }
    }

    /// The cuts that lose all writes in flight: at each flush and each write with FUA from entry
    /// `first` on, and at the end of the log.
    fn flush_cuts(&self, first: usize) -> Vec<Cut> {
        let entries = &self.log.entries;
        let is_end =
            |&end: &usize| end == entries.len() || entries[end] == Entry::Flush || self.is_fua(end);
        (first.min(entries.len())..=entries.len())
            .filter(is_end)
            .map(|end| self.barest(end))
            .collect()
    }

    /// Up to `most` cuts that end at entry `first` or later: the flushes, then subsets and tears of what
    /// was in flight after them. Where not all flushes fit, they get two thirds.
    pub fn cuts(&self, first: usize, most: usize, random: &mut Random) -> Vec<Cut> {
        let (entries, mut bare) = (&self.log.entries, self.flush_cuts(first));
        let has_choice = |cut: &&Cut| self.writes(cut.flushed, cut.end).len() > cut.kept.len();
        let open: Vec<Cut> = bare.iter().filter(has_choice).cloned().collect();
        for index in 0..bare.len() {
            let other = index + random.below((bare.len() - index) as u64) as usize;
            bare.swap(index, other);
        }
        let mut seen: HashSet<Cut> = bare.iter().cloned().collect();
        let later = bare.split_off(bare.len().min(most - most / 3));
        let (mut cuts, mut repeats) = (bare, 0);
        while let Some(cut) =
            random.pick(&open).filter(|_| cuts.len() < most && repeats < MOST_REPEATS)
        {
            let drawn = self.draw(cut, random);
            // With all there, it is the next flush's image at an earlier time.
            let is_next = entries.get(drawn.end) == Some(&Entry::Flush)
                && drawn.kept == self.writes(drawn.flushed, drawn.end);
            if !is_next && self.is_possible(&drawn) && seen.insert(drawn.clone()) {
                cuts.push(drawn);
                repeats = 0;
            } else {
                repeats += 1;
            }
        }
        cuts.extend(later);
        cuts.truncate(most);
        cuts
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use brownout_base::Seed;

    use super::*;

    /// For each image, the first byte of each of its four blocks.
    fn images(unit: u64, reorders: bool) -> BTreeSet<[u8; 4]> {
        let write = |block: u64, blocks: usize, byte: u8, is_fua| Entry::Write {
            offset: block * 4096,
            data: vec![byte; blocks * 4096].into(),
            is_fua,
        };
        let mut log = WriteLog::default();
        log.entries =
            vec![write(0, 1, 1, false), Entry::Flush, write(1, 2, 2, false), write(3, 1, 3, true)];
        let mut start = Content::default();
        start.set_size(4 * 4096);
        let tape = Tape::new(start, log, unit, reorders);
        let cuts = tape.cuts(0, 100, &mut Random::new(Seed(1), "cuts"));
        cuts.iter()
            .map(|cut| [0, 1, 2, 3].map(|block| tape.image(cut).read(Span::at(block * 4096, 1))[0]))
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
    fn a_cut_strikes_after_its_last_write_began_and_before_the_next_flush_is_answered() {
        let cut = Cut { flushed: 2, end: 5, kept: vec![(3, Span::at(0, 512))] };
        assert_eq!(cut.points(&[0, 3, 4, 5, 6]), Point(2)..=Point(4));
    }
}
