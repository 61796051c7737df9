//! A guest's disk, which the host serves from memory over NBD.
//!
//! Killing QEMU loses nothing that it has written, so it is no power cut. To simulate one, the disk
//! tracks which writes have not been flushed, and can stop answering at a chosen request.

use std::collections::BTreeSet;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use brownout_block::{BlockTrace, WriteLog, WriteLogEntry};
use brownout_model::{ByteSpan, FileContent, PAGE_BYTES};
use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;

/// The device path of a [`GuestDisk`] inside the guest.
pub const GUEST_DISK: &str = "/dev/vda";

const GREETING: &[u8] = b"NBDMAGICIHAVEOPT";
const FIXED_NEWSTYLE: u16 = 1;
const OPTION_REPLY: u64 = 0x0003_e889_0455_65a9;
const OPTION_GO: u32 = 7;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;
const REPLY_UNSUPPORTED: u32 = 0x8000_0001;
/// The NBD flags `HAS_FLAGS`, `SEND_FLUSH` and `SEND_WRITE_ZEROES`. virtio has no FUA, so the guest
/// sends a write and then a flush instead.
const TRANSMISSION_FLAGS: u16 = 1 | 1 << 2 | 1 << 6;
const SIMPLE_REPLY: u32 = 0x6744_6698;
const READ: u16 = 0;
const WRITE: u16 = 1;
const FLUSH: u16 = 3;
const WRITE_ZEROES: u16 = 6;
/// The default maximum size of an NBD request.
const MAX_REQUEST_BYTES: u32 = 32 << 20;

/// The request at which a [`GuestDisk`] stops answering, to simulate a power cut.
#[derive(Clone, Debug)]
pub enum PowerCutTrigger {
    /// Stop at the next flush that has unflushed writes, without performing that flush.
    Flush,
    /// Stop at the next write that overlaps one of these ranges. That write is the last to be
    /// logged.
    Write(Vec<ByteSpan>),
}

#[derive(Debug, Default)]
struct GuestDiskContents {
    /// The disk's contents at the last flush.
    flushed: FileContent,
    unflushed: Vec<WriteLogEntry>,
    current: FileContent,
    pages_read: BTreeSet<u64>,
    trigger: Option<PowerCutTrigger>,
    is_stopped: bool,
}

/// An in-memory disk that the host serves to a guest. It keeps its contents across boots, and its
/// clones share the same contents.
#[derive(Clone, Debug, Default)]
pub struct GuestDisk {
    state: Arc<Mutex<GuestDiskContents>>,
    requests: Arc<AtomicU64>,
}

impl GuestDiskContents {
    /// Applies a write or a flush. Returns whether to reply, which is false once the disk has
    /// stopped.
    fn apply(&mut self, entry: WriteLogEntry) -> bool {
        self.is_stopped |= match (&self.trigger, entry.span()) {
            (Some(PowerCutTrigger::Flush), None) => !self.unflushed.is_empty(),
            (Some(PowerCutTrigger::Write(spans)), Some(written)) => {
                spans.iter().any(|span| span.overlap(written).is_some())
            }
            _ => false,
        };
        let Some(span) = entry.span() else {
            if !self.is_stopped {
                (self.flushed, self.unflushed) = (self.current.clone(), Vec::new());
            }
            return !self.is_stopped;
        };
        entry.apply(&mut self.current, span);
        self.unflushed.push(entry);
        !self.is_stopped
    }
}

fn receive(from: &mut impl Read, len: u32) -> io::Result<Bytes> {
    if len > MAX_REQUEST_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; len as usize];
    from.read_exact(&mut bytes).map(|()| bytes.into())
}

impl GuestDisk {
    /// Resets the disk, and loads `image` into it. A running VM still sees the size that it booted
    /// with.
    pub fn load(&self, image: &FileContent) {
        let (flushed, current) = (image.clone(), image.clone());
        *self.state.lock() = GuestDiskContents { flushed, current, ..GuestDiskContents::default() };
    }

    /// The disk's current contents, including unflushed writes.
    pub fn content(&self) -> FileContent {
        self.state.lock().current.clone()
    }

    /// The offsets of the pages that have been read since the last [`Self::load`].
    pub fn pages_read(&self) -> Vec<u64> {
        self.state.lock().pages_read.iter().copied().collect()
    }

    /// Makes the disk stop answering requests when `trigger` matches.
    pub fn stop_at(&self, trigger: PowerCutTrigger) {
        self.state.lock().trigger = Some(trigger);
    }

    /// Whether the disk has stopped at its trigger.
    pub fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped
    }

    /// Returns a trace of the unflushed writes, starting from the contents at the last flush.
    pub fn trace(&self, atomic_unit: u64) -> BlockTrace {
        let state = self.state.lock();
        let mut log = WriteLog::default();
        log.entries.clone_from(&state.unflushed);
        BlockTrace::new(state.flushed.clone(), log, atomic_unit, true)
    }

    /// The number of requests that the disk has answered.
    pub(crate) fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    /// Serves NBD requests from `client` until it disconnects.
    pub(crate) fn serve(&self, client: &UnixStream) -> io::Result<()> {
        let (mut from, mut to, size) = (BufReader::new(client), client, self.content().size());
        to.write_all(&[GREETING, &FIXED_NEWSTYLE.to_be_bytes()].concat())?;
        receive(&mut from, 4)?;
        while !Self::negotiate(&mut from, &mut to, size)? {}
        loop {
            let mut head = receive(&mut from, 28)?.slice(6..);
            let (command, cookie, offset, len) =
                (head.get_u16(), head.get_u64(), head.get_u64(), head.get_u32());
            let span = ByteSpan::at(offset.min(size), len.into());
            let entry = match command {
                _ if span.end > size => return Err(io::ErrorKind::InvalidData.into()),
                READ if len <= MAX_REQUEST_BYTES => None,
                WRITE => {
                    let data = receive(&mut from, len)?;
                    Some(WriteLogEntry::Write { offset, data, is_fua: false })
                }
                WRITE_ZEROES => Some(WriteLogEntry::Discard(span)),
                FLUSH => Some(WriteLogEntry::Flush),
                _ => return Ok(()),
            };
            let mut reply = Vec::new();
            reply.put_u32(SIMPLE_REPLY);
            reply.put_u32(0);
            reply.put_u64(cookie);
            let mut state = self.state.lock();
            if state.is_stopped || entry.is_some_and(|entry| !state.apply(entry)) {
                continue;
            }
            if command == READ {
                reply.extend(state.current.read(span));
                let pages = span.widened(PAGE_BYTES).chunks(PAGE_BYTES);
                state.pages_read.extend(pages.map(|page| page.start));
            }
            drop(state);
            self.requests.fetch_add(1, Ordering::Relaxed);
            to.write_all(&reply)?;
        }
    }

    /// Answers one NBD option. Returns true when negotiation is complete.
    fn negotiate(from: &mut impl Read, to: &mut impl Write, size: u64) -> io::Result<bool> {
        let mut head = receive(from, 16)?.slice(8..);
        let (option, len) = (head.get_u32(), head.get_u32());
        receive(from, len)?;
        let mut reply = |kind: u32, data: &[u8]| {
            let words = [option, kind, data.len() as u32].map(u32::to_be_bytes).concat();
            to.write_all(&[&OPTION_REPLY.to_be_bytes(), &words[..], data].concat())
        };
        if option != OPTION_GO {
            return reply(REPLY_UNSUPPORTED, &[]).map(|()| false);
        }
        let export = [&[0, 0], &size.to_be_bytes()[..], &TRANSMISSION_FLAGS.to_be_bytes()].concat();
        reply(REPLY_INFO, &export)?;
        reply(REPLY_ACK, &[]).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_that_stops_at_a_flush_can_lose_only_unflushed_writes() {
        let (disk, mut blank) = (GuestDisk::default(), FileContent::default());
        blank.set_size(8192);
        disk.load(&blank);
        let write =
            |offset| WriteLogEntry::Write { offset, data: vec![1; 512].into(), is_fua: false };
        assert!(disk.state.lock().apply(write(0)) && disk.state.lock().apply(WriteLogEntry::Flush));
        disk.stop_at(PowerCutTrigger::Flush);
        assert!(
            disk.state.lock().apply(WriteLogEntry::Flush) && disk.state.lock().apply(write(4096))
        );
        assert!(!disk.state.lock().apply(WriteLogEntry::Flush) && disk.is_stopped());
        let trace = disk.trace(512);
        let first_bytes =
            |crash| [0, 4096].map(|at| trace.image(&crash).read(ByteSpan::at(at, 1))[0]);
        assert_eq!(
            (first_bytes(trace.minimal_crash(1)), first_bytes(trace.lossless_crash())),
            ([1, 0], [1, 1])
        );
    }
}
