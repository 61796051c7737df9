//! A file's bytes, as a persistent trie of pages.
//!
//! A copy costs one pointer and a change costs the pages that it touches, so thousands of crash
//! states can share one large file. Each node carries the sum of its pages' hashes, which makes
//! the digest independent of the trie's shape and lets a comparison skip what is shared.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::shift::Shift;
use crate::units::{PAGE_BYTES, Span};

const FAN_BITS: u32 = 4;
const FAN: usize = 1 << FAN_BITS;
/// A page that is made of more pieces than this is copied into one.
const MOST_PIECES: usize = 8;

type Link = Option<Arc<Trie>>;

#[derive(Clone)]
struct Trie {
    digest: u128,
    below: Below,
}

#[derive(Clone)]
enum Below {
    /// Never ends in a zero, so that equal pages are stored alike. It may be empty.
    Page(Bytes),
    /// A page in pieces, each with its offset, in order. A small write then costs no copy of the page.
    Patched(Box<[(usize, Bytes)]>),
    Branch(Box<[Link; FAN]>),
}

impl Trie {
    /// The pieces of a page.
    fn pieces(&self) -> impl Iterator<Item = (usize, &Bytes)> {
        let (whole, patches): (_, &[(usize, Bytes)]) = match &self.below {
            Below::Page(bytes) => (Some((0, bytes)), &[]),
            Below::Patched(pieces) => (None, pieces),
            Below::Branch(_) => (None, &[]),
        };
        whole.into_iter().chain(patches.iter().map(|(offset, bytes)| (*offset, bytes)))
    }
}

/// Works out [`Content::digest`] for a file that is read once and not kept.
#[derive(Clone, Copy, Debug, Default)]
pub struct ContentDigest(u128);

impl ContentDigest {
    /// Takes in `bytes`, which are at `offset`, the start of a page. No page may come twice.
    pub fn add(&mut self, offset: u64, bytes: &[u8]) {
        let pages = bytes.chunks(PAGE_BYTES as usize).zip((offset..).step_by(PAGE_BYTES as usize));
        self.0 =
            pages.fold(self.0, |sum, (page, start)| sum.wrapping_add(hash(start, trimmed(page))));
    }

    /// The digest of a file of `size` bytes, in which all that was not taken in is zeros.
    pub fn finish(self, size: u64) -> u128 {
        self.0.wrapping_add(xxh3_128_with_seed(&size.to_le_bytes(), u64::MAX))
    }
}

/// A file's size and bytes. Bytes that were never written read as zeros and take no memory.
#[derive(Clone, Default)]
pub struct Content {
    size: u64,
    height: u32,
    root: Link,
}

impl Content {
    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// A hash of the size and the bytes. Holes hash like zeros.
    pub fn digest(&self) -> u128 {
        ContentDigest(digest_of(&self.root)).finish(self.size)
    }

    /// Puts `data` at `offset`, growing the file if it must. Whole pages share `data`'s memory.
    pub fn write(&mut self, offset: u64, data: &Bytes) {
        let span = Span::at(offset, data.len() as u64);
        if span.is_empty() {
            return;
        }
        self.grow_to(span.end);
        edit(&mut self.root, self.height, 0, span, Some(data));
        self.size = self.size.max(span.end);
    }

    fn grow_to(&mut self, end: u64) {
        while reach(self.height) < end {
            self.root = self.root.take().map(|old| {
                let mut children: Box<[Link; FAN]> = Box::default();
                let digest = old.digest;
                children[0] = Some(old);
                Arc::new(Trie { digest, below: Below::Branch(children) })
            });
            self.height += 1;
        }
    }

    /// The runs of pages whose bytes are not those of `other`, in order. It costs what differs.
    pub fn differences(&self, other: &Self) -> Vec<Span> {
        let (mut ours, mut theirs, mut runs) = (self.clone(), other.clone(), Vec::new());
        ours.grow_to(reach(other.height));
        theirs.grow_to(reach(self.height));
        compare([&ours.root, &theirs.root], ours.height, 0, &mut runs);
        runs
    }

    /// Makes `span` read as zeros. The size stays.
    pub fn zero(&mut self, span: Span) {
        edit(&mut self.root, self.height, 0, span, None);
    }

    /// Cuts the file, or extends it with zeros.
    pub fn set_size(&mut self, size: u64) {
        if size < self.size {
            self.zero(Span { start: size, end: u64::MAX });
        }
        self.size = size;
    }

    /// Moves the file's blocks and changes its size as `shift` says.
    pub(crate) fn shift(&mut self, shift: Shift) {
        let (size, (moving, target)) = (shift.new_size(self.size), shift.movement());
        // Pages of zeros have no pieces, and must stay allocated all the same.
        let zero_pages = self.zero_filled().into_iter().filter_map(|run| run.overlap(moving));
        let zeros = zero_pages
            .flat_map(|run| run.chunks(PAGE_BYTES))
            .map(|page| (page.start, Bytes::from_static(&[0])));
        let pieces: Vec<(u64, Bytes)> = zeros.chain(self.pieces(moving)).collect();
        self.zero(shift.affected());
        for (offset, piece) in pieces {
            self.write(target + (offset - moving.start), &piece);
        }
        self.size = size;
    }

    /// The stored runs inside `span`, in order, each with its offset. All else is zeros.
    pub fn pieces(&self, span: Span) -> Vec<(u64, Bytes)> {
        let mut found = Vec::new();
        visit(&self.root, self.height, 0, span, &mut |start, page| {
            for (offset, piece) in page.pieces() {
                let start = start + offset as u64;
                if let Some(part) = Span::at(start, piece.len() as u64).overlap(span) {
                    let inside = (part.start - start) as usize..(part.end - start) as usize;
                    found.push((part.start, piece.slice(inside)));
                }
            }
        });
        found
    }

    /// The runs of pages that hold anything but zeros, in order, as far as the file goes.
    pub fn stored(&self) -> Vec<Span> {
        self.runs(|page| page.digest != 0)
    }

    /// The runs of pages that are not holes, though they may hold only zeros. Overwriting one
    /// needs no new block, so syncing it asks less of a journal.
    pub fn allocated(&self) -> Vec<Span> {
        self.runs(|_| true)
    }

    /// The runs of pages that were written with nothing but zeros.
    pub fn zero_filled(&self) -> Vec<Span> {
        self.runs(|page| page.digest == 0)
    }

    fn runs(&self, wanted: fn(&Trie) -> bool) -> Vec<Span> {
        let mut runs: Vec<Span> = Vec::new();
        visit(&self.root, self.height, 0, Span::at(0, self.size), &mut |start, page| {
            let end = self.size.min(start + PAGE_BYTES);
            match runs.last_mut() {
                _ if !wanted(page) => {}
                Some(run) if run.end == start => run.end = end,
                _ => runs.push(Span { start, end }),
            }
        });
        runs
    }

    /// The bytes of `span`, as far as the file goes.
    pub fn read(&self, span: Span) -> Vec<u8> {
        let span = Span { start: span.start, end: span.end.min(self.size) };
        let mut bytes = vec![0; span.len() as usize];
        self.copy_stored(span.start, &mut bytes);
        bytes
    }

    /// Puts what is stored from `offset` on into `zeros`.
    pub fn copy_stored(&self, offset: u64, zeros: &mut [u8]) {
        let span = Span::at(offset, zeros.len() as u64);
        visit(&self.root, self.height, 0, span, &mut |start, page| {
            for (within, piece) in page.pieces() {
                let start = start + within as u64;
                if let Some(part) = Span::at(start, piece.len() as u64).overlap(span) {
                    zeros[(part.start - offset) as usize..(part.end - offset) as usize]
                        .copy_from_slice(
                            &piece[(part.start - start) as usize..(part.end - start) as usize],
                        );
                }
            }
        });
    }

    /// The runs of pages that `span` touches and that have never been written, even with zeros.
    pub(crate) fn holes(&self, span: Span) -> Vec<Span> {
        let (mut holes, mut rest) = (Vec::new(), span.widened(PAGE_BYTES));
        visit(&self.root, self.height, 0, span, &mut |start, _| {
            holes.extend(rest.overlap(Span::at(0, start)));
            rest.start = start + PAGE_BYTES;
        });
        holes.extend(rest.overlap(Span::ALL));
        holes
    }
}

impl From<Bytes> for Content {
    fn from(data: Bytes) -> Self {
        let mut content = Self::default();
        content.write(0, &data);
        content
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} bytes, digest {:08x}", self.size, self.digest() as u32)
    }
}

/// The number of bytes under a node of `height`.
fn reach(height: u32) -> u64 {
    PAGE_BYTES.saturating_mul((FAN as u64).saturating_pow(height))
}

fn digest_of(link: &Link) -> u128 {
    link.as_ref().map_or(0, |node| node.digest)
}

/// `page` without the zeros at its end.
fn trimmed(page: &[u8]) -> &[u8] {
    // Database pages are mostly zeros, and whole blocks of them are skipped far faster than bytes.
    let blank = page.rchunks_exact(64).take_while(|block| **block == [0; 64]).count() * 64;
    &page[..page[..page.len() - blank]
        .iter()
        .rposition(|&byte| byte != 0)
        .map_or(0, |last| last + 1)]
}

fn hash(start: u64, trimmed: &[u8]) -> u128 {
    if trimmed.is_empty() { 0 } else { xxh3_128_with_seed(trimmed, start) }
}

fn whole_page(start: u64, bytes: &Bytes) -> Trie {
    // An empty slice shares nothing, so zeros keep no buffer alive.
    let bytes = bytes.slice(..trimmed(bytes).len());
    Trie { digest: hash(start, &bytes), below: Below::Page(bytes) }
}

/// The page at `start`, which was `old`, with `data` or else zeros over `target`.
fn patched_page(start: u64, old: &Link, target: Range<usize>, data: Option<Bytes>) -> Trie {
    let mut pieces: Vec<(usize, Bytes)> =
        data.map(|data| (target.start, data)).into_iter().collect();
    for (offset, piece) in old.iter().flat_map(|old| old.pieces()) {
        let cut = |at: usize| at.saturating_sub(offset).min(piece.len());
        let sides = [0..cut(target.start), cut(target.end)..piece.len()];
        let kept = sides.into_iter().filter(|side| !side.is_empty());
        pieces.extend(kept.map(|side| (offset + side.start, piece.slice(side))));
    }
    if let [(0, only)] = pieces.as_slice() {
        return whole_page(start, only);
    }
    pieces.sort_unstable_by_key(|(offset, _)| *offset);
    let (mut flat, mut end) = ([0; PAGE_BYTES as usize], 0);
    for (offset, piece) in &pieces {
        end = offset + piece.len();
        flat[*offset..end].copy_from_slice(piece);
    }
    let flat = trimmed(&flat[..end]);
    let below = if flat.is_empty() || pieces.len() > MOST_PIECES {
        Below::Page(Bytes::copy_from_slice(flat))
    } else {
        Below::Patched(pieces.into())
    };
    Trie { digest: hash(start, flat), below }
}

/// Puts `data`, or else a hole, over `span`, under the node that starts at `start`.
fn edit(link: &mut Link, height: u32, start: u64, span: Span, data: Option<&Bytes>) {
    let covered = Span::at(start, reach(height));
    let Some(part) = covered.overlap(span) else { return };
    if data.is_none() && (link.is_none() || part == covered) {
        *link = None;
    } else if height == 0 {
        let source = (part.start - span.start) as usize..(part.end - span.start) as usize;
        let target = (part.start - start) as usize..(part.end - start) as usize;
        let data = data.map(|data| data.slice(source));
        *link = Some(Arc::new(patched_page(start, link, target, data)));
    } else {
        let empty = || Arc::new(Trie { digest: 0, below: Below::Branch(Box::default()) });
        let node = Arc::make_mut(link.get_or_insert_with(empty));
        let Below::Branch(children) = &mut node.below else { return };
        let step = reach(height - 1);
        for slot in (part.start - start) / step..=(part.end - 1 - start) / step {
            let child = &mut children[slot as usize];
            node.digest = node.digest.wrapping_sub(digest_of(child));
            edit(child, height - 1, start + slot * step, span, data);
            node.digest = node.digest.wrapping_add(digest_of(child));
        }
    }
}

fn visit(link: &Link, height: u32, start: u64, span: Span, see: &mut impl FnMut(u64, &Trie)) {
    let Some(node) = link else { return };
    let Some(part) = Span::at(start, reach(height)).overlap(span) else { return };
    match &node.below {
        Below::Page(_) | Below::Patched(_) => see(start, node),
        Below::Branch(children) => {
            let step = reach(height - 1);
            for slot in (part.start - start) / step..=(part.end - 1 - start) / step {
                visit(&children[slot as usize], height - 1, start + slot * step, span, see);
            }
        }
    }
}

fn compare(links: [&Link; 2], height: u32, start: u64, runs: &mut Vec<Span>) {
    if digest_of(links[0]) == digest_of(links[1]) {
        return;
    }
    let Some(below) = height.checked_sub(1) else {
        return match runs.last_mut() {
            Some(run) if run.end == start => run.end += PAGE_BYTES,
            _ => runs.push(Span::at(start, PAGE_BYTES)),
        };
    };
    for slot in 0..FAN {
        let children = links.map(|link| match link.as_deref() {
            Some(Trie { below: Below::Branch(children), .. }) => &children[slot],
            _ => &None,
        });
        compare(children, below, start + slot as u64 * reach(below), runs);
    }
}

#[cfg(test)]
mod tests {
    use brownout_base::{Random, Seed};

    use super::*;
    use crate::MAX_FILE_BYTES;

    #[test]
    fn it_behaves_like_a_vector_and_hashes_by_value() {
        for seed in 0..60 {
            let mut random = Random::new(Seed(seed), "content");
            let (mut content, mut plain) = (Content::default(), Vec::<u8>::new());
            for _ in 0..60 {
                let (earlier, earlier_plain) = (content.clone(), plain.clone());
                let (reach, most) = if seed % 2 == 0 { (90_000, 9000) } else { (5000, 200) };
                let (at, len) = (random.below(reach) as usize, 1 + random.below(most) as usize);
                match random.below(4) {
                    0 => {
                        content.set_size(at as u64);
                        plain.resize(at, 0);
                    }
                    1 => {
                        content.zero(Span::at(at as u64, len as u64));
                        plain.iter_mut().skip(at).take(len).for_each(|byte| *byte = 0);
                    }
                    _ => {
                        let data = random.bytes(len);
                        plain.resize(plain.len().max(at + len), 0);
                        plain[at..at + len].copy_from_slice(&data);
                        content.write(at as u64, &data.into());
                    }
                }
                assert_eq!(content.read(Span::ALL), plain);
                assert_eq!(content.digest(), Content::from(Bytes::from(plain.clone())).digest());
                assert_eq!(earlier.read(Span::ALL), earlier_plain);
                let mut streamed = ContentDigest::default();
                streamed.add(0, &plain);
                assert_eq!(streamed.finish(plain.len() as u64), content.digest());
                let mut repaired = earlier.clone();
                for run in content.differences(&earlier) {
                    repaired.write(run.start, &content.read(run).into());
                }
                repaired.set_size(content.size());
                assert_eq!(repaired.read(Span::ALL), plain);
                assert_eq!(earlier.digest() == content.digest(), earlier_plain == plain);
            }
        }
    }

    #[test]
    fn a_huge_sparse_file_costs_only_its_pages() {
        let mut content = Content::default();
        content.write(MAX_FILE_BYTES - 1, &Bytes::from_static(b"x"));
        assert_eq!(content.pieces(Span::ALL), [(MAX_FILE_BYTES - 1, Bytes::from_static(b"x"))]);
        content.set_size(0);
        assert_eq!(content.digest(), Content::default().digest());
    }
}
