//! A file's bytes. Holes cost nothing.

use std::collections::BTreeMap;

const CHUNK: u64 = 1 << 18;

#[derive(Clone, Default)]
pub(super) struct Content {
    pub(super) size: u64,
    /// By offset. Each is as long as it needs to be.
    chunks: BTreeMap<u64, Vec<u8>>,
}

impl Content {
    /// Where anything has been written.
    pub(super) fn runs(&self) -> impl Iterator<Item = (u64, u64)> {
        self.chunks.iter().map(|(start, chunk)| (*start, chunk.len() as u64))
    }

    pub(super) fn write(&mut self, mut at: u64, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (inside, chunk) =
                ((at % CHUNK) as usize, self.chunks.entry(at - at % CHUNK).or_default());
            let (here, rest) = bytes.split_at(bytes.len().min(CHUNK as usize - inside));
            let overwritten = chunk.len().saturating_sub(inside).min(here.len());
            chunk.resize(chunk.len().max(inside), 0);
            chunk[inside..inside + overwritten].copy_from_slice(&here[..overwritten]);
            chunk.extend_from_slice(&here[overwritten..]);
            (at, bytes) = (at + here.len() as u64, rest);
            self.size = self.size.max(at);
        }
    }

    pub(super) fn zero(&mut self, at: u64, end: u64) {
        for (start, chunk) in self.chunks.range_mut(at - at % CHUNK..end.max(at)) {
            let [from, to] = [at, end]
                .map(|offset| offset.saturating_sub(*start).min(chunk.len() as u64) as usize);
            if to == chunk.len() { chunk.truncate(from) } else { chunk[from..to].fill(0) }
        }
    }

    pub(super) fn resize(&mut self, size: u64) {
        self.zero(size, u64::MAX);
        self.size = size;
    }

    /// The stored parts of a range, each with its offset.
    fn stored(&self, at: u64, end: u64) -> impl Iterator<Item = (u64, &[u8])> {
        self.chunks.range(at - at % CHUNK..end.max(at)).map(move |(start, chunk)| {
            let [from, to] = [at, end]
                .map(|offset| offset.saturating_sub(*start).min(chunk.len() as u64) as usize);
            (start + from as u64, &chunk[from..to.max(from)])
        })
    }

    /// `len` bytes from `at`, with zeros past the end.
    pub(super) fn padded(&self, at: u64, len: u64) -> std::borrow::Cow<'_, [u8]> {
        if let Some((_, whole)) =
            self.stored(at, at + len).next().filter(|(_, part)| part.len() as u64 == len)
        {
            return whole.into();
        }
        let mut bytes = vec![0; len as usize];
        for (start, part) in self.stored(at, at + len).filter(|(_, part)| !part.is_empty()) {
            bytes[(start - at) as usize..][..part.len()].copy_from_slice(part);
        }
        bytes.into()
    }

    /// Up to `len` bytes from `at`.
    pub(super) fn read(&self, at: u64, len: u64) -> std::borrow::Cow<'_, [u8]> {
        self.padded(at, len.min(self.size.saturating_sub(at)))
    }

    /// The offset of the first byte from `at` on that is not zero.
    pub(super) fn first_data(&self, at: u64) -> Option<u64> {
        self.stored(at, self.size)
            .find_map(|(start, part)| Some(start + part.iter().position(|&byte| byte != 0)? as u64))
    }

    /// Moves all from `from` on to `to`, and leaves zeros in any gap.
    pub(super) fn shift(&mut self, from: u64, to: u64) {
        let moved: Vec<(u64, Vec<u8>)> =
            self.stored(from, self.size).map(|(start, part)| (start, part.to_vec())).collect();
        let size = self.size - from + to;
        self.resize(from.min(to));
        moved
            .iter()
            .filter(|(_, part)| !part.is_empty())
            .for_each(|(start, part)| self.write(start - from + to, part));
        self.size = size;
    }
}
