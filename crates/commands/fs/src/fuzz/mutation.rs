//! Chooses which bytes of the seed image each fuzzed image changes.
//!
//! Two seed images from the same description differ slightly, and so do the blocks that a driver
//! reads from them. Offsets are chosen by rendezvous hashing, so such differences seldom change the
//! choice.

use std::fmt;

use brownout_base::{Rng, Seed};
use brownout_model::{ByteSpan, FileContent, PAGE_BYTES};
use serde::{Deserialize, Serialize};

use crate::disk::is_file_data;
use crate::pattern::splitmix64;

const MAX_MUTATIONS: u64 = 6;
/// The percentage of mutations that go to metadata pages which the driver reads.
const PREFERRED_PERCENT: u64 = 90;

/// A change to one byte of the fuzzer's seed image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ByteMutation {
    offset: u64,
    old: u8,
    new: u8,
}

impl fmt::Display for ByteMutation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{:02x}>{:02x}", self.offset, self.old, self.new)
    }
}

pub(super) fn format_mutations(mutations: &[ByteMutation]) -> String {
    mutations.iter().map(ByteMutation::to_string).collect::<Vec<String>>().join(" ")
}

/// Derives the mutations of each fuzzed image from the image's index and the run's seed.
pub(super) struct Mutator {
    pub(super) seed: FileContent,
    /// The offsets of the seed image's non-zero pages.
    pub(super) nonzero_pages: Vec<u64>,
    /// The offsets of the pages that the driver reads and that hold no file data.
    pub(super) metadata_pages: Vec<u64>,
    key: u64,
}

impl Mutator {
    /// `read` holds the sorted offsets of the pages that the driver read from `seed`.
    pub(super) fn new(seed: FileContent, read: &[u64], key: u64) -> Self {
        let runs = seed.nonzero_runs().into_iter();
        let pages = runs.flat_map(|run| run.widened(PAGE_BYTES).chunks(PAGE_BYTES));
        let mut all: Vec<u64> = pages.map(|page| page.start).collect();
        all.dedup();
        all.retain(|&at| read_page(&seed, at).iter().any(|&byte| byte != 0));
        // Reads by direct I/O cannot be observed, so if none was seen, treat every page as read.
        let is_read = |at: &u64| read.is_empty() || read.binary_search(at).is_ok();
        let is_preferred = |at: &&u64| is_read(at) && !is_file_data(&read_page(&seed, **at));
        let preferred = all.iter().filter(is_preferred).copied().collect();
        Self { seed, nonzero_pages: all, metadata_pages: preferred, key }
    }

    /// The mutations of image `index`. Each changes a different non-zero byte.
    pub(super) fn mutations(&self, index: u64) -> Vec<ByteMutation> {
        let random = |purpose: &str| Rng::new(Seed(self.key), &format!("image {index}, {purpose}"));
        let count = 1 + random("count").below(MAX_MUTATIONS);
        let mut mutations: Vec<ByteMutation> =
            (0..count).filter_map(|nth| self.random_mutation(random(&nth.to_string()))).collect();
        mutations.sort_by_key(|mutation| mutation.offset);
        mutations.dedup_by_key(|mutation| mutation.offset);
        mutations
    }

    fn random_mutation(&self, mut random: Rng) -> Option<ByteMutation> {
        let is_preferred = random.chance(PREFERRED_PERCENT) && !self.metadata_pages.is_empty();
        let (salt, strategy, noise) =
            (random.below(u64::MAX), random.below(8), 1 + random.below(255) as u8);
        // Pick the candidate with the highest hash, which is stable when other candidates change.
        let pool = if is_preferred { &self.metadata_pages } else { &self.nonzero_pages };
        let start = *pool.iter().max_by_key(|&&at| splitmix64(at ^ salt))?;
        let bytes = (start..).zip(read_page(&self.seed, start)).filter(|(_, byte)| *byte != 0);
        let (offset, old) = bytes.max_by_key(|(at, _)| splitmix64(at ^ !salt))?;
        let new = match strategy {
            0 => 0,
            1 if old != 0xff => 0xff,
            2 => old.wrapping_add(1),
            3 => old - 1,
            4 | 5 => old ^ 1 << (noise % 8),
            _ => old ^ noise,
        };
        Some(ByteMutation { offset, old, new })
    }

    /// The seed image with `mutations` applied, or `None` if one expects a different old byte.
    pub(super) fn apply(&self, mutations: &[ByteMutation]) -> Option<FileContent> {
        let mut image = self.seed.clone();
        for &ByteMutation { offset, old, new } in mutations {
            if offset >= image.size() || self.seed.read(ByteSpan::at(offset, 1)) != [old] {
                return None;
            }
            image.write(offset, &vec![new].into());
        }
        Some(image)
    }
}

fn read_page(image: &FileContent, at: u64) -> Vec<u8> {
    image.read(ByteSpan::at(at, PAGE_BYTES.min(image.size() - at)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mutations_favour_pages_that_are_read_and_are_stable_when_a_page_is_added() {
        let mut seed = FileContent::default();
        (0..40).for_each(|page| seed.write(page * 8192 + 100, &vec![page as u8 + 200; 50].into()));
        let read: Vec<u64> = (0..11).map(|page| page * 8192).collect();
        let (first, second) =
            (Mutator::new(seed.clone(), &read[..10], 7), Mutator::new(seed, &read, 7));
        let mutations: Vec<ByteMutation> =
            (0..500).flat_map(|index| first.mutations(index)).collect();
        assert!(mutations.iter().all(|mutation| mutation.old != 0 && mutation.old != mutation.new));
        let near = mutations.iter().filter(|mutation| mutation.offset < 10 * 8192).count();
        assert!((mutations.len() * 88 / 100..mutations.len() * 97 / 100).contains(&near), "{near}");
        assert!(
            (0..500).filter(|&index| first.mutations(index) == second.mutations(index)).count()
                > 330
        );
        assert_eq!(first.apply(&mutations[..1]).unwrap().differences(&first.seed).len(), 1);
        assert!(first.apply(&[ByteMutation { old: 1, ..mutations[0] }]).is_none());
    }
}
