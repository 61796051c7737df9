//! A guest's disk, which the host serves over NBD from memory.
//!
//! Killing QEMU loses nothing that it has written, so it is no power cut. A drive knows what has
//! not been flushed, and can stop answering at a chosen request.

use std::collections::BTreeSet;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use brownout_block::{Entry, Tape, WriteLog};
use brownout_model::{Content, PAGE_BYTES, Span};
use bytes::{Buf, BufMut, Bytes};

/// Where the guest has it.
pub const DISK: &str = "/dev/vda";

const GREETING: &[u8] = b"NBDMAGICIHAVEOPT";
const FIXED_NEWSTYLE: u16 = 1;
const OPTION_REPLY: u64 = 0x0003_e889_0455_65a9;
const OPTION_GO: u32 = 7;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;
const REPLY_UNSUPPORTED: u32 = 0x8000_0001;
/// `HAS_FLAGS`, `SEND_FLUSH` and `SEND_WRITE_ZEROES`. virtio has no FUA, so the guest follows such a write with a flush.
const ABILITIES: u16 = 1 | 1 << 2 | 1 << 6;
const SIMPLE_REPLY: u32 = 0x6744_6698;
const READ: u16 = 0;
const WRITE: u16 = 1;
const FLUSH: u16 = 3;
const WRITE_ZEROES: u16 = 6;
/// The most that a client sends, unless it is told otherwise.
const MOST_REQUEST_BYTES: u32 = 32 << 20;

/// The request at which a drive stops answering.
#[derive(Clone, Debug)]
pub enum Trigger {
    /// A flush that has writes to make durable. It is not done.
    Flush,
    /// A write to one of these. It is the last in the log.
    Write(Vec<Span>),
}

#[derive(Debug, Default)]
struct Platter {
    /// As it was at the last flush, and what has been written since.
    flushed: Content,
    unflushed: Vec<Entry>,
    current: Content,
    pages_read: BTreeSet<u64>,
    trigger: Option<Trigger>,
    is_stopped: bool,
}

/// It outlasts the machines that it is given to.
#[derive(Clone, Debug, Default)]
pub struct Drive {
    platter: Arc<Mutex<Platter>>,
    requests: Arc<AtomicU64>,
}

impl Platter {
    /// Does a write or a flush. Says whether it is to be answered.
    fn apply(&mut self, entry: Entry) -> bool {
        self.is_stopped |= match (&self.trigger, entry.span()) {
            (Some(Trigger::Flush), None) => !self.unflushed.is_empty(),
            (Some(Trigger::Write(spans)), Some(written)) => {
                spans.iter().any(|span| span.overlap(written).is_some())
            }
            _ => false,
        };
        match &entry {
            Entry::Write { offset, data, .. } => self.current.write(*offset, data),
            Entry::Discard(span) => self.current.zero(*span),
            _ if self.is_stopped => return false,
            _ => {
                (self.flushed, self.unflushed) = (self.current.clone(), Vec::new());
                return true;
            }
        }
        self.unflushed.push(entry);
        !self.is_stopped
    }
}

fn receive(from: &mut impl Read, len: u32) -> io::Result<Bytes> {
    if len > MOST_REQUEST_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; len as usize];
    from.read_exact(&mut bytes).map(|()| bytes.into())
}

impl Drive {
    fn platter(&self) -> MutexGuard<'_, Platter> {
        self.platter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has it hold `image`, as a new drive would. A machine that has it keeps the size that it booted with.
    pub fn load(&self, image: &Content) {
        *self.platter() =
            Platter { flushed: image.clone(), current: image.clone(), ..Platter::default() };
    }

    /// What it holds, with all that is in its cache.
    pub fn content(&self) -> Content {
        self.platter().current.clone()
    }

    /// The offsets of the pages that have been read since it was loaded.
    pub fn pages_read(&self) -> Vec<u64> {
        self.platter().pages_read.iter().copied().collect()
    }

    /// Has it stop at `trigger`, and answer nothing more.
    pub fn arm(&self, trigger: Trigger) {
        self.platter().trigger = Some(trigger);
    }

    /// Whether that has happened.
    pub fn is_stopped(&self) -> bool {
        self.platter().is_stopped
    }

    /// What it held at the last flush, and the writes since.
    pub fn tape(&self, atomic_unit: u64) -> Tape {
        let (platter, mut log) = (self.platter(), WriteLog::default());
        log.entries.clone_from(&platter.unflushed);
        Tape::new(platter.flushed.clone(), log, atomic_unit, true)
    }

    /// A number that grows while it is in use.
    pub(crate) fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    /// Serves `client` until it has gone.
    pub(crate) fn serve(&self, client: &UnixStream) -> io::Result<()> {
        let (mut from, mut to, size) = (BufReader::new(client), client, self.content().size());
        to.write_all(&[GREETING, &FIXED_NEWSTYLE.to_be_bytes()].concat())?;
        receive(&mut from, 4)?;
        while !Self::negotiate(&mut from, &mut to, size)? {}
        loop {
            let mut head = receive(&mut from, 28)?.slice(6..);
            let (command, cookie, offset, len) =
                (head.get_u16(), head.get_u64(), head.get_u64(), head.get_u32());
            let span = Span::at(offset.min(size), len.into());
            let entry = match command {
                _ if span.end > size => return Err(io::ErrorKind::InvalidData.into()),
                READ if len <= MOST_REQUEST_BYTES => None,
                WRITE => {
                    Some(Entry::Write { offset, data: receive(&mut from, len)?, is_fua: false })
                }
                WRITE_ZEROES => Some(Entry::Discard(span)),
                FLUSH => Some(Entry::Flush),
                _ => return Ok(()),
            };
            let mut reply = Vec::new();
            reply.put_u32(SIMPLE_REPLY);
            reply.put_u32(0);
            reply.put_u64(cookie);
            let mut platter = self.platter();
            if platter.is_stopped || entry.is_some_and(|entry| !platter.apply(entry)) {
                continue;
            }
            if command == READ {
                reply.extend(platter.current.read(span));
                platter
                    .pages_read
                    .extend(span.widened(PAGE_BYTES).chunks(PAGE_BYTES).map(|page| page.start));
            }
            drop(platter);
            self.requests.fetch_add(1, Ordering::Relaxed);
            to.write_all(&reply)?;
        }
    }

    /// Answers one option. Says whether it was the last.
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
        reply(REPLY_INFO, &[&[0, 0], &size.to_be_bytes()[..], &ABILITIES.to_be_bytes()].concat())?;
        reply(REPLY_ACK, &[]).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drive_that_stops_at_a_flush_has_lost_only_what_that_would_have_saved() {
        let (drive, mut blank) = (Drive::default(), Content::default());
        blank.set_size(8192);
        drive.load(&blank);
        let write = |offset| Entry::Write { offset, data: vec![1; 512].into(), is_fua: false };
        assert!(drive.platter().apply(write(0)) && drive.platter().apply(Entry::Flush));
        drive.arm(Trigger::Flush);
        assert!(drive.platter().apply(Entry::Flush) && drive.platter().apply(write(4096)));
        assert!(!drive.platter().apply(Entry::Flush) && drive.is_stopped());
        let tape = drive.tape(512);
        let firsts = |cut| [0, 4096].map(|at| tape.image(&cut).read(Span::at(at, 1))[0]);
        assert_eq!((firsts(tape.barest(1)), firsts(tape.whole())), ([1, 0], [1, 1]));
    }
}
