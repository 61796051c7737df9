//! Stores the expected contents of a file sparsely, so that holes use no memory.

use std::borrow::Cow;
use std::collections::BTreeMap;

const CHUNK_BYTES: u64 = 1 << 18;

/// The data that the model expects a file to hold.
#[derive(Clone, Default)]
pub(super) struct SparseData {
    pub(super) size: u64,
    /// Chunks of up to `CHUNK_BYTES`, by file offset. Bytes past the end of a chunk are zero.
    chunks: BTreeMap<u64, Vec<u8>>,
}

/// The positions of the file offsets `range` in `chunk`, which starts at the offset `start`.
fn positions_in(chunk: &[u8], start: u64, range: [u64; 2]) -> [usize; 2] {
    range.map(|offset| offset.saturating_sub(start).min(chunk.len() as u64) as usize)
}

impl SparseData {
    /// The offset and length of each stored chunk.
    pub(super) fn written_ranges(&self) -> impl Iterator<Item = (u64, u64)> {
        self.chunks.iter().map(|(start, chunk)| (*start, chunk.len() as u64))
    }

    pub(super) fn write(&mut self, mut at: u64, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let inside = (at % CHUNK_BYTES) as usize;
            let chunk = self.chunks.entry(at - at % CHUNK_BYTES).or_default();
            let (here, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES as usize - inside));
            let overwritten = chunk.len().saturating_sub(inside).min(here.len());
            chunk.resize(chunk.len().max(inside), 0);
            chunk[inside..inside + overwritten].copy_from_slice(&here[..overwritten]);
            chunk.extend_from_slice(&here[overwritten..]);
            (at, bytes) = (at + here.len() as u64, rest);
            self.size = self.size.max(at);
        }
    }

    pub(super) fn zero(&mut self, at: u64, end: u64) {
        for (start, chunk) in self.chunks.range_mut(at - at % CHUNK_BYTES..end.max(at)) {
            let [from, to] = positions_in(chunk, *start, [at, end]);
            if to == chunk.len() { chunk.truncate(from) } else { chunk[from..to].fill(0) }
        }
    }

    pub(super) fn resize(&mut self, size: u64) {
        self.zero(size, u64::MAX);
        self.size = size;
    }

    /// The stored parts of the range from `at` to `end`, each with its file offset.
    fn stored_parts(&self, at: u64, end: u64) -> impl Iterator<Item = (u64, &[u8])> {
        self.chunks.range(at - at % CHUNK_BYTES..end.max(at)).map(move |(start, chunk)| {
            let [from, to] = positions_in(chunk, *start, [at, end]);
            (start + from as u64, &chunk[from..to.max(from)])
        })
    }

    /// Returns exactly `len` bytes from offset `at`, with zeros past the end of the file.
    pub(super) fn read_padded(&self, at: u64, len: u64) -> Cow<'_, [u8]> {
        if let Some((_, whole)) =
            self.stored_parts(at, at + len).next().filter(|(_, part)| part.len() as u64 == len)
        {
            return whole.into();
        }
        let mut bytes = vec![0; len as usize];
        for (start, part) in self.stored_parts(at, at + len).filter(|(_, part)| !part.is_empty()) {
            bytes[(start - at) as usize..][..part.len()].copy_from_slice(part);
        }
        bytes.into()
    }

    /// Returns up to `len` bytes from offset `at`, stopping at the end of the file.
    pub(super) fn read(&self, at: u64, len: u64) -> Cow<'_, [u8]> {
        self.read_padded(at, len.min(self.size.saturating_sub(at)))
    }

    /// The offset of the first nonzero byte at or after `at`.
    pub(super) fn first_nonzero(&self, at: u64) -> Option<u64> {
        self.stored_parts(at, self.size)
            .find_map(|(start, part)| Some(start + part.iter().position(|&byte| byte != 0)? as u64))
    }

    /// Moves the data from offset `from` onwards so that it starts at `to`. Any gap reads as zeros.
    pub(super) fn shift(&mut self, from: u64, to: u64) {
        let parts = self.stored_parts(from, self.size).filter(|(_, part)| !part.is_empty());
        let moved = Vec::from_iter(parts.map(|(start, part)| (start, part.to_vec())));
        let size = self.size - from + to;
        self.resize(from.min(to));
        for (start, part) in moved {
            self.write(start - from + to, &part);
        }
        self.size = size;
    }
}
