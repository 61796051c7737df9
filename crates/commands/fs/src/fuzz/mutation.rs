//! Which bytes of the seed an image has changed.
//!
//! Two seeds that one description makes differ a little, as do the blocks that a driver reads of them.
//! Each choice is made so that such a difference seldom changes it.

use std::fmt;

use brownout_base::{Random, Seed};
use brownout_model::{Content, PAGE_BYTES, Span};
use serde::{Deserialize, Serialize};

use crate::agent::is_filling;
use crate::stuff::mix;

const MOST_CHANGES: u64 = 6;
/// The share of changes that are in a page which the driver reads and interprets.
const PREFERRED_PERCENT: u64 = 90;

/// One byte that is not what the seed has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    offset: u64,
    old: u8,
    new: u8,
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{:02x}>{:02x}", self.offset, self.old, self.new)
    }
}

pub(super) fn listed(changes: &[Change]) -> String {
    changes.iter().map(Change::to_string).collect::<Vec<String>>().join(" ")
}

pub(super) struct Mutator {
    pub(super) seed: Content,
    /// The offsets of the pages that are not zeros.
    pub(super) all: Vec<u64>,
    pub(super) preferred: Vec<u64>,
    key: u64,
}

impl Mutator {
    /// `read` has the offsets of the pages that are read of `seed`, in order.
    pub(super) fn new(seed: Content, read: &[u64], key: u64) -> Self {
        let pages =
            seed.stored().into_iter().flat_map(|run| run.widened(PAGE_BYTES).chunks(PAGE_BYTES));
        let mut all: Vec<u64> = pages.map(|page| page.start).collect();
        all.dedup();
        all.retain(|&at| page(&seed, at).iter().any(|&byte| byte != 0));
        // Direct I/O leaves no sign of what was read.
        let is_read = |at: &u64| read.is_empty() || read.binary_search(at).is_ok();
        let is_preferred = |at: &&u64| is_read(at) && !is_filling(&page(&seed, **at));
        let preferred = all.iter().filter(is_preferred).copied().collect();
        Self { seed, all, preferred, key }
    }

    /// Those of image `index`. Each is to another byte, none of which is zero.
    pub(super) fn changes(&self, index: u64) -> Vec<Change> {
        let random = |what: &str| Random::new(Seed(self.key), &format!("image {index}, {what}"));
        let count = 1 + random("count").below(MOST_CHANGES);
        let mut changes: Vec<Change> =
            (0..count).filter_map(|nth| self.change(random(&nth.to_string()))).collect();
        changes.sort_by_key(|change| change.offset);
        changes.dedup_by_key(|change| change.offset);
        changes
    }

    fn change(&self, mut random: Random) -> Option<Change> {
        let is_preferred = random.chance(PREFERRED_PERCENT) && !self.preferred.is_empty();
        let (salt, manner, noise) =
            (random.below(u64::MAX), random.below(8), 1 + random.below(255) as u8);
        // The candidate with the highest hash stays the same when others come and go.
        let pool = if is_preferred { &self.preferred } else { &self.all };
        let start = *pool.iter().max_by_key(|&&at| mix(at ^ salt))?;
        let bytes = (start..).zip(page(&self.seed, start)).filter(|(_, byte)| *byte != 0);
        let (offset, old) = bytes.max_by_key(|(at, _)| mix(at ^ !salt))?;
        let new = match manner {
            0 => 0,
            1 if old != 0xff => 0xff,
            2 => old.wrapping_add(1),
            3 => old - 1,
            4 | 5 => old ^ 1 << (noise % 8),
            _ => old ^ noise,
        };
        Some(Change { offset, old, new })
    }

    /// The seed with `changes`, if it has the bytes that they expect.
    pub(super) fn apply(&self, changes: &[Change]) -> Option<Content> {
        let mut image = self.seed.clone();
        for &Change { offset, old, new } in changes {
            (offset < image.size() && self.seed.read(Span::at(offset, 1)) == [old]).then_some(())?;
            image.write(offset, &vec![new].into());
        }
        Some(image)
    }
}

fn page(image: &Content, at: u64) -> Vec<u8> {
    image.read(Span::at(at, PAGE_BYTES.min(image.size() - at)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_is_real_most_are_where_the_driver_reads_and_another_page_moves_few() {
        let mut seed = Content::default();
        (0..40).for_each(|page| seed.write(page * 8192 + 100, &vec![page as u8 + 200; 50].into()));
        let read: Vec<u64> = (0..11).map(|page| page * 8192).collect();
        let (first, second) =
            (Mutator::new(seed.clone(), &read[..10], 7), Mutator::new(seed, &read, 7));
        let changes: Vec<Change> = (0..500).flat_map(|index| first.changes(index)).collect();
        assert!(changes.iter().all(|change| change.old != 0 && change.old != change.new));
        let near = changes.iter().filter(|change| change.offset < 10 * 8192).count();
        assert!((changes.len() * 88 / 100..changes.len() * 97 / 100).contains(&near), "{near}");
        assert!(
            (0..500).filter(|&index| first.changes(index) == second.changes(index)).count() > 330
        );
        assert_eq!(first.apply(&changes[..1]).unwrap().differences(&first.seed).len(), 1);
        assert!(first.apply(&[Change { old: 1, ..changes[0] }]).is_none());
    }
}
