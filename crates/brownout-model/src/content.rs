//! A file's bytes, as a persistent trie of pages.
//!
//! A copy costs one pointer and a change costs the pages that it touches, so thousands of crash
//! states can share one large file. Each node carries the sum of its pages' hashes, which makes
//! the digest independent of the trie's shape and lets a comparison skip what is shared.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::units::{PAGE_BYTES, Span};

const FAN_BITS: u32 = 4;
const FAN: usize = 1 << FAN_BITS;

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
    Branch(Box<[Link; FAN]>),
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
        digest_of(&self.root).wrapping_add(xxh3_128_with_seed(&self.size.to_le_bytes(), u64::MAX))
    }

    /// Puts `data` at `offset`, growing the file if it must. Whole pages share `data`'s memory.
    pub fn write(&mut self, offset: u64, data: &Bytes) {
        let span = Span::at(offset, data.len() as u64);
        if span.is_empty() {
            return;
        }
        while reach(self.height) < span.end {
            self.root = self.root.take().map(|old| {
                let mut children: Box<[Link; FAN]> = Box::default();
                let digest = old.digest;
                children[0] = Some(old);
                Arc::new(Trie { digest, below: Below::Branch(children) })
            });
            self.height += 1;
        }
        edit(&mut self.root, self.height, 0, span, Some(data));
        self.size = self.size.max(span.end);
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

    /// The stored runs inside `span`, in order, each with its offset. All else is zeros.
    pub fn pieces(&self, span: Span) -> Vec<(u64, Bytes)> {
        let mut found = Vec::new();
        visit(&self.root, self.height, 0, span, &mut |start, page| {
            if let Some(part) = Span::at(start, page.len() as u64).overlap(span) {
                let inside = (part.start - start) as usize..(part.end - start) as usize;
                found.push((part.start, page.slice(inside)));
            }
        });
        found
    }

    /// The runs of pages that hold anything but zeros, in order, as far as the file goes.
    pub fn stored(&self) -> Vec<Span> {
        self.runs(|page| !page.is_empty())
    }

    /// The runs of pages that are not holes, though they may hold only zeros. Overwriting one
    /// needs no new block, so syncing it asks less of a journal.
    pub fn allocated(&self) -> Vec<Span> {
        self.runs(|_| true)
    }

    /// The runs of pages that were written with nothing but zeros.
    pub fn zero_filled(&self) -> Vec<Span> {
        self.runs(Bytes::is_empty)
    }

    fn runs(&self, wanted: fn(&Bytes) -> bool) -> Vec<Span> {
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
        for (offset, piece) in self.pieces(span) {
            bytes[(offset - span.start) as usize..][..piece.len()].copy_from_slice(&piece);
        }
        bytes
    }

    /// Whether every page that `span` touches has been written, if only with zeros.
    pub(crate) fn is_allocated(&self, span: Span) -> bool {
        let mut pages = 0;
        visit(&self.root, self.height, 0, span, &mut |_, _| pages += 1);
        pages == span.widened(PAGE_BYTES).len() / PAGE_BYTES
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

fn page(start: u64, bytes: Bytes) -> Arc<Trie> {
    // Database pages are mostly zeros, and whole blocks of them are skipped far faster than bytes.
    let blank = bytes.rchunks_exact(64).take_while(|block| **block == [0; 64]).count() * 64;
    let len =
        bytes[..bytes.len() - blank].iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    // An empty slice shares nothing, so zeros keep no buffer alive.
    let bytes = bytes.slice(..len);
    let digest = if bytes.is_empty() { 0 } else { xxh3_128_with_seed(&bytes, start) };
    Arc::new(Trie { digest, below: Below::Page(bytes) })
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
        let old: &[u8] = match link.as_deref() {
            Some(Trie { below: Below::Page(old), .. }) => old,
            _ => &[],
        };
        let new = match data {
            Some(data) if target.start == 0 && target.end >= old.len() => data.slice(source),
            _ => {
                let mut merged = old.to_vec();
                merged.resize(old.len().max(target.end), 0);
                match data {
                    Some(data) => merged[target].copy_from_slice(&data[source]),
                    None => merged[target].fill(0),
                }
                merged.into_boxed_slice().into()
            }
        };
        *link = Some(page(start, new));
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

fn visit(link: &Link, height: u32, start: u64, span: Span, see: &mut impl FnMut(u64, &Bytes)) {
    let Some(node) = link else { return };
    let Some(part) = Span::at(start, reach(height)).overlap(span) else { return };
    match &node.below {
        Below::Page(bytes) => see(start, bytes),
        Below::Branch(children) => {
            let step = reach(height - 1);
            for slot in (part.start - start) / step..=(part.end - 1 - start) / step {
                visit(&children[slot as usize], height - 1, start + slot * step, span, see);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_FILE_BYTES, Random, Seed};

    #[test]
    fn it_behaves_like_a_vector_and_hashes_by_value() {
        for seed in 0..60 {
            let mut random = Random::new(Seed(seed), "content");
            let (mut content, mut plain) = (Content::default(), Vec::<u8>::new());
            for _ in 0..25 {
                let (earlier, earlier_plain) = (content.clone(), plain.clone());
                let (at, len) = (random.below(90_000) as usize, 1 + random.below(9000) as usize);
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
                assert_eq!(earlier.digest() == content.digest(), earlier_plain == plain);
            }
        }
    }

    #[test]
    fn a_huge_sparse_file_costs_only_its_pages() {
        let mut content = Content::default();
        content.write(MAX_FILE_BYTES - 1, &Bytes::from_static(b"x"));
        assert_eq!(
            content.pieces(Span::ALL),
            [(MAX_FILE_BYTES - 4096, [vec![0; 4095], vec![b'x']].concat().into())]
        );
        content.set_size(0);
        assert_eq!(content.digest(), Content::default().digest());
    }
}
