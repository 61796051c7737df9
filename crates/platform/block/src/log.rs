//! What a block device was asked to do, in the format of Linux's dm-log-writes.
//!
//! A log starts with a sector for its header. Each entry has a sector with four little-endian 64-bit
//! numbers (its first sector, its sectors, its flags, the length of a mark), and then its data.

use std::fmt;

use brownout_base::printable;
use brownout_model::Span;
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
/// Ours alone, and never in a file: the device refused a write, whose data is left out.
const REFUSED: u64 = 1 << 63;

/// One request, in the order in which they completed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Entry {
    /// `data` is written at `offset`. With FUA it is durable at once.
    Write { offset: u64, data: Bytes, is_fua: bool },
    /// These bytes are discarded or zeroed. Both are taken to leave zeros.
    Discard(Span),
    /// All before it is durable.
    Flush,
    /// A note of whoever made the log.
    Mark(Bytes),
    /// A request failed, and changed nothing. That of a flush is empty.
    Refused(Span),
}

impl Entry {
    /// The bytes that it changes.
    pub fn span(&self) -> Option<Span> {
        match self {
            Self::Write { offset, data, .. } => Some(Span::at(*offset, data.len() as u64)),
            Self::Discard(span) => Some(*span),
            _ => None,
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let none = Span::at(0, 0);
        let (span, flags, mark, data): (Span, u64, &[u8], &[u8]) = match self {
            Self::Write { data, is_fua, .. } => {
                (self.span().unwrap_or(none), if *is_fua { FUA } else { 0 }, &[], data)
            }
            Self::Discard(span) => (*span, DISCARD, &[], &[]),
            Self::Refused(span) => (*span, REFUSED, &[], &[]),
            Self::Flush => (none, FLUSH, &[], &[]),
            Self::Mark(text) => (none, MARK, &text[..text.len().min(SECTOR_BYTES - 32)], &[]),
        };
        for word in [
            span.start / SECTOR_BYTES as u64,
            span.len() / SECTOR_BYTES as u64,
            flags,
            mark.len() as u64,
        ] {
            out.put_u64_le(word);
        }
        out.put_slice(mark);
        out.put_bytes(0, SECTOR_BYTES - 32 - mark.len());
        out.put_slice(data);
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { offset, data, is_fua } => write!(
                out,
                "write of {} bytes at {offset}{}",
                data.len(),
                if *is_fua { ", FUA" } else { "" }
            ),
            Self::Discard(span) => write!(out, "discard of {} bytes at {}", span.len(), span.start),
            Self::Refused(span) => write!(out, "refusal of {} bytes at {}", span.len(), span.start),
            Self::Flush => out.write_str("flush"),
            Self::Mark(text) => write!(out, "mark {}", printable(text)),
        }
    }
}

/// A whole log.
#[derive(Clone, Debug, Default)]
pub struct WriteLog {
    /// In order.
    pub entries: Vec<Entry>,
    /// For each, how many bytes of a recorder's log there were once it was there.
    ends: Vec<u64>,
}

impl WriteLog {
    /// Reads a file of dm-log-writes, or of QEMU's `blklogwrites`, for a device of `size` bytes.
    pub fn parse(bytes: &Bytes, size: u64) -> Result<Self, Error> {
        let mut header = bytes.clone();
        let mut word = || header.try_get_u64_le().unwrap_or(0);
        let (magic, version, count, sector_bytes) =
            (word(), word(), word(), word() as u32 as usize);
        let cause = match (magic, version) {
            (MAGIC, VERSION) if sector_bytes.is_power_of_two() && (SECTOR_BYTES..=bytes.len()).contains(&sector_bytes) => {
                let (log, found) = Self::read(bytes.slice(sector_bytes..), sector_bytes, count, size, FLUSH | FUA | DISCARD | MARK | METADATA)?;
                if found == count {
                    return Ok(log);
                }
                format!("it ends after {found} of its {count} entries. Copy all of it")
            }
            (MAGIC, _) => format!("its version is {version} and its sectors have {sector_bytes} bytes. Only version 1 is known"),
            _ => "it does not start as a log of dm-log-writes does. If it is compressed, decompress it".to_owned(),
        };
        Err(Error::Log(cause))
    }

    /// What a recorder has written.
    pub(crate) fn recorded(bytes: Bytes, size: u64) -> Result<Self, Error> {
        Self::read(bytes, SECTOR_BYTES, u64::MAX, size, u64::MAX).map(|(log, _)| log)
    }

    /// Up to `most` entries, and how many there were.
    fn read(
        mut rest: Bytes,
        sector_bytes: usize,
        most: u64,
        size: u64,
        known: u64,
    ) -> Result<(Self, u64), Error> {
        let (mut log, mut found, whole) = (Self::default(), 0, rest.len());
        while found < most && rest.len() >= sector_bytes {
            let mut head = rest.split_to(sector_bytes);
            let [sector, sectors, flags, mark_len] = [(); 4].map(|()| head.get_u64_le());
            let bytes = |sectors: u64| sectors.saturating_mul(sector_bytes as u64);
            let span = if sectors == 0 {
                Span::at(0, 0)
            } else {
                Span::from(bytes(sector)..bytes(sector.saturating_add(sectors)))
            };
            if flags & !known != 0 || span.end > size {
                return Err(Error::Log(format!(
                    "entry {} has unknown flags, or ends past the image's {size} bytes. Give the image that it was made on",
                    found + 1
                )));
            }
            let entry = match flags {
                _ if flags & MARK != 0 => {
                    Some(Entry::Mark(head.slice(..head.len().min(mark_len as usize))))
                }
                _ if flags & REFUSED != 0 => Some(Entry::Refused(span)),
                _ if span.is_empty() => None,
                _ if flags & DISCARD != 0 => Some(Entry::Discard(span)),
                _ if span.len() > rest.len() as u64 => break,
                _ => Some(Entry::Write {
                    offset: span.start,
                    data: rest.split_to(span.len() as usize),
                    is_fua: flags & FUA != 0,
                }),
            };
            // A flush that has data comes before it.
            log.entries
                .extend((flags & FLUSH != 0).then_some(Entry::Flush).into_iter().chain(entry));
            log.ends.resize(log.entries.len(), (whole - rest.len()) as u64);
            found += 1;
        }
        Ok((log, found))
    }

    /// How many entries there were when the recorder was at `position`.
    pub fn count_at(&self, position: u64) -> usize {
        self.ends.partition_point(|&end| end <= position)
    }

    /// Where the recorder was before entry `index`.
    pub fn position_of(&self, index: usize) -> u64 {
        index.checked_sub(1).and_then(|before| self.ends.get(before)).copied().unwrap_or(0)
    }

    /// As a file, without what was refused.
    pub fn encode(&self) -> Vec<u8> {
        let (done, mut out) =
            (self.entries.iter().filter(|entry| !matches!(entry, Entry::Refused(_))), Vec::new());
        [MAGIC, VERSION, done.clone().count() as u64, SECTOR_BYTES as u64]
            .into_iter()
            .for_each(|word| out.put_u64_le(word));
        out.resize(SECTOR_BYTES, 0);
        done.for_each(|entry| entry.encode(&mut out));
        out
    }
}

#[cfg(test)]
mod tests {
    use brownout_base::{Random, Seed};

    use super::*;

    #[test]
    fn a_log_reads_back_and_no_damaged_one_reaches_past_the_image() {
        let write = |is_fua| Entry::Write { offset: 1024, data: vec![7; 512].into(), is_fua };
        let entries = vec![
            write(false),
            Entry::Flush,
            Entry::Mark("done".into()),
            Entry::Discard(Span::at(512, 2048)),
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
        let mut random = Random::new(Seed(1), "log");
        for _ in 0..20_000 {
            let mut bytes = good.clone();
            for _ in 0..2 {
                bytes[(random.below(good.len() as u64 / 512) * 512 + random.below(32)) as usize] =
                    random.below(256) as u8;
            }
            let log = WriteLog::parse(&bytes.into(), 4096).unwrap_or_default();
            assert!(log.entries.iter().filter_map(Entry::span).all(|span| span.end <= 4096));
        }
    }
}
