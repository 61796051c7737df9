//! Reads and writes logs of block requests, in the format of Linux's dm-log-writes.
//!
//! A log starts with a header sector. Each entry is one sector, followed by the data of a write.
//! That sector holds four little-endian 64-bit numbers: the first sector of the request, the number
//! of sectors, the flags, and the length of a mark.

use std::fmt;

use brownout_base::{ensure, printable};
use brownout_model::{ByteSpan, FileContent};
use bytes::{Buf, BufMut, Bytes};

use crate::Error;

const MAGIC: u64 = 0x6a_7366_7773_6872;
const VERSION: u64 = 1;
const SECTOR_BYTES: usize = 512;
const FLUSH: u64 = 1;
const FUA: u64 = 2;
const DISCARD: u64 = 4;
const MARK: u64 = 8;
const METADATA: u64 = 16;
/// A flag for a failed request, whose data is omitted. Only brownout's in-memory log uses it.
const FAILED: u64 = 1 << 63;

/// One entry of a block write log. Entries are in order of completion.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum WriteLogEntry {
    /// A write of `data` at `offset`. With FUA (force unit access) it is durable on completion.
    Write { offset: u64, data: Bytes, is_fua: bool },
    /// A discard or a write of zeros. Both are assumed to leave zeros in the range.
    Discard(ByteSpan),
    /// A cache flush, which makes every earlier write durable.
    Flush,
    /// A label inserted by the program that made the log.
    Mark(Bytes),
    /// A request that failed and changed nothing. The range is empty for a failed flush.
    Failed(ByteSpan),
}

impl WriteLogEntry {
    /// The byte range that this entry changes on the disk, if any.
    pub fn span(&self) -> Option<ByteSpan> {
        match self {
            Self::Write { offset, data, .. } => Some(ByteSpan::at(*offset, data.len() as u64)),
            Self::Discard(span) => Some(*span),
            _ => None,
        }
    }

    /// Applies to `image` the bytes `part` of this write or discard, which must be within its
    /// [span](Self::span).
    pub fn apply(&self, image: &mut FileContent, part: ByteSpan) {
        let Self::Write { offset, data, .. } = self else { return image.zero(part) };
        let within = (part.start - offset) as usize..(part.end - offset) as usize;
        image.write(part.start, &data.slice(within));
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let none = ByteSpan::at(0, 0);
        let (span, flags, mark, data): (ByteSpan, u64, &[u8], &[u8]) = match self {
            Self::Write { data, is_fua, .. } => {
                (self.span().unwrap_or(none), if *is_fua { FUA } else { 0 }, &[], data)
            }
            Self::Discard(span) => (*span, DISCARD, &[], &[]),
            Self::Failed(span) => (*span, FAILED, &[], &[]),
            Self::Flush => (none, FLUSH, &[], &[]),
            Self::Mark(text) => (none, MARK, &text[..text.len().min(SECTOR_BYTES - 32)], &[]),
        };
        let sectors = |bytes| bytes / SECTOR_BYTES as u64;
        for word in [sectors(span.start), sectors(span.len()), flags, mark.len() as u64] {
            out.put_u64_le(word);
        }
        out.put_slice(mark);
        out.put_bytes(0, SECTOR_BYTES - 32 - mark.len());
        out.put_slice(data);
    }
}

impl fmt::Display for WriteLogEntry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { offset, data, is_fua } => {
                let fua = if *is_fua { ", FUA" } else { "" };
                write!(out, "write of {} bytes at {offset}{fua}", data.len())
            }
            Self::Discard(span) => write!(out, "discard of {} bytes at {}", span.len(), span.start),
            Self::Failed(span) => {
                write!(out, "failed write of {} bytes at {}", span.len(), span.start)
            }
            Self::Flush => out.write_str("flush"),
            Self::Mark(text) => write!(out, "mark {}", printable(text)),
        }
    }
}

/// The writes, discards and flushes that a block device received.
#[derive(Clone, Debug, Default)]
pub struct WriteLog {
    /// The entries, in order of completion.
    pub entries: Vec<WriteLogEntry>,
    /// For each entry, the recorder's position just after the entry was logged.
    ends: Vec<u64>,
}

impl WriteLog {
    /// Parses a log from dm-log-writes or QEMU's `blklogwrites`, for a device of `size` bytes.
    pub fn parse(bytes: &Bytes, size: u64) -> Result<Self, Error> {
        Self::read_with_header(bytes, size).map_err(Error::BadLog)
    }

    fn read_with_header(bytes: &Bytes, size: u64) -> Result<Self, String> {
        let mut header = bytes.clone();
        let [magic, version, count, sector] =
            [(); 4].map(|()| header.try_get_u64_le().unwrap_or(0));
        ensure!(
            magic == MAGIC,
            "it does not start with the dm-log-writes header. If it is compressed, decompress it"
        );
        let sector = sector as u32 as usize;
        ensure!(
            version == VERSION
                && sector.is_power_of_two()
                && (SECTOR_BYTES..=bytes.len()).contains(&sector),
            "it has version {version} and a sector size of {sector}. Only version 1, with a \
         power-of-two sector size from 512, is supported"
        );
        let flags = FLUSH | FUA | DISCARD | MARK | METADATA;
        let (log, found) = Self::read(bytes.slice(sector..), sector, count, size, flags)?;
        ensure!(
            found == count,
            "it ends after {found} of its {count} entries. Copy the whole file"
        );
        Ok(log)
    }

    /// Parses the headerless log that a [`BlockRecorder`](crate::BlockRecorder) writes.
    pub(crate) fn from_recorder(bytes: Bytes, size: u64) -> Result<Self, Error> {
        Ok(Self::read(bytes, SECTOR_BYTES, u64::MAX, size, u64::MAX).map_err(Error::BadLog)?.0)
    }

    /// Parses up to `max_entries` entries. Returns the log and the number of entries parsed.
    fn read(
        mut rest: Bytes,
        sector_bytes: usize,
        max_entries: u64,
        size: u64,
        known_flags: u64,
    ) -> Result<(Self, u64), String> {
        let (mut log, mut found, total_len) = (Self::default(), 0, rest.len());
        while found < max_entries && rest.len() >= sector_bytes {
            let mut head = rest.split_to(sector_bytes);
            let [sector, sectors, flags, mark_len] = [(); 4].map(|()| head.get_u64_le());
            let bytes = |sectors: u64| sectors.saturating_mul(sector_bytes as u64);
            let span = if sectors == 0 {
                ByteSpan::at(0, 0)
            } else {
                ByteSpan::from(bytes(sector)..bytes(sector.saturating_add(sectors)))
            };
            ensure!(
                flags & !known_flags == 0 && span.end <= size,
                "entry {} has unknown flags, or ends past the image's {size} bytes. Give the image that the log was recorded on",
                found + 1
            );
            let entry = match flags {
                _ if flags & MARK != 0 => {
                    Some(WriteLogEntry::Mark(head.slice(..head.len().min(mark_len as usize))))
                }
                _ if flags & FAILED != 0 => Some(WriteLogEntry::Failed(span)),
                _ if span.is_empty() => None,
                _ if flags & DISCARD != 0 => Some(WriteLogEntry::Discard(span)),
                _ if span.len() > rest.len() as u64 => break,
                _ => Some(WriteLogEntry::Write {
                    offset: span.start,
                    data: rest.split_to(span.len() as usize),
                    is_fua: flags & FUA != 0,
                }),
            };
            // When an entry has both the flush flag and data, the flush happens first.
            if flags & FLUSH != 0 {
                log.entries.push(WriteLogEntry::Flush);
            }
            log.entries.extend(entry);
            log.ends.resize(log.entries.len(), (total_len - rest.len()) as u64);
            found += 1;
        }
        Ok((log, found))
    }

    /// The number of entries that had been logged when the recorder was at `position`.
    pub fn count_at(&self, position: u64) -> usize {
        self.ends.partition_point(|&end| end <= position)
    }

    /// The recorder's position just before entry `index` was logged.
    pub fn position_of(&self, index: usize) -> u64 {
        index.checked_sub(1).and_then(|before| self.ends.get(before)).copied().unwrap_or(0)
    }

    /// Encodes the log as a dm-log-writes file, omitting failed requests.
    pub fn encode(&self) -> Vec<u8> {
        let succeeded =
            self.entries.iter().filter(|entry| !matches!(entry, WriteLogEntry::Failed(_)));
        let mut out = Vec::new();
        for word in [MAGIC, VERSION, succeeded.clone().count() as u64, SECTOR_BYTES as u64] {
            out.put_u64_le(word);
        }
        out.resize(SECTOR_BYTES, 0);
        for entry in succeeded {
            entry.encode(&mut out);
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use brownout_base::{Rng, Seed};

    use super::*;

    #[test]
    fn a_log_round_trips_and_a_damaged_log_stays_inside_the_image() {
        let write =
            |is_fua| WriteLogEntry::Write { offset: 1024, data: vec![7; 512].into(), is_fua };
        let entries = vec![
            write(false),
            WriteLogEntry::Flush,
            WriteLogEntry::Mark("done".into()),
            WriteLogEntry::Discard(ByteSpan::at(512, 2048)),
            write(true),
        ];
        let good = WriteLog { entries: entries.clone(), ends: Vec::new() }.encode();
        assert_eq!(WriteLog::parse(&good.clone().into(), 4096).unwrap().entries, entries);
        assert!(
            WriteLog::parse(&Bytes::from(good.clone()).slice(..good.len() - 1), 4096)
                .unwrap_err()
                .to_string()
                .contains("4 of its 5")
        );
        let mut random = Rng::new(Seed(1), "log");
        for _ in 0..20_000 {
            let mut bytes = good.clone();
            for _ in 0..2 {
                bytes[(random.below(good.len() as u64 / 512) * 512 + random.below(32)) as usize] =
                    random.below(256) as u8;
            }
            let log = WriteLog::parse(&bytes.into(), 4096).unwrap_or_default();
            assert!(
                log.entries.iter().filter_map(WriteLogEntry::span).all(|span| span.end <= 4096)
            );
        }
    }
}
