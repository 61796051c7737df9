//! Requests and their replies, simple and structured.

use bytes::{Buf, BufMut};

use crate::target::wire::{Coverage, Ended, Protocol};
use crate::target::{Answer, Breach, Hint, Job, Op, Refusal, violation};

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668e_33ef;
const SIMPLE_BYTES: usize = 16;
const CHUNK_BYTES: usize = 20;

const CMD_DISC: u16 = 2;
/// Far above the numbers that the specification and its extensions assign.
const CMD_UNASSIGNED: u16 = 0x7ff0;
const FLAG_DONE: u16 = 1;
const TYPE_NONE: u16 = 0;
const TYPE_OFFSET_DATA: u16 = 1;
const TYPE_OFFSET_HOLE: u16 = 2;
const TYPE_BLOCK_STATUS: u16 = 5;
const TYPE_ANY_ERROR: u16 = 1 << 15;
const TYPE_ERROR_OFFSET: u16 = TYPE_ANY_ERROR + 2;
const STATE_ZERO: u32 = 2;
const ESHUTDOWN: u32 = 108;

const MOST_ERROR_BYTES: usize = 64 << 10;
/// The most extents that a server should send.
const MOST_STATUS_BYTES: usize = 4 + (8 << 20);
const TAG_BITS: u32 = 16;

#[derive(Debug, Default)]
struct Slot {
    job: Option<Job>,
    cookie: u64,
    coverage: Coverage,
    /// Those of data, holes or status.
    chunks: u32,
    error: Option<u32>,
}

pub(super) struct Transmission {
    slots: Vec<Slot>,
    is_structured: bool,
    allocation: Option<u32>,
    /// No cookie is used twice, so a second reply to one request is noticed.
    sent: u64,
}

fn put_request(out: &mut Vec<u8>, flags: u16, kind: u16, cookie: u64, offset: u64, len: u32) {
    out.put_u32(REQUEST_MAGIC);
    out.put_u16(flags);
    out.put_u16(kind);
    out.put_u64(cookie);
    out.put_u64(offset);
    out.put_u32(len);
}

impl Transmission {
    pub(super) fn new(depth: usize, is_structured: bool, allocation: Option<u32>) -> Self {
        Self {
            slots: (0..depth).map(|_| Slot::default()).collect(),
            is_structured,
            allocation,
            sent: 0,
        }
    }

    fn slot(&mut self, cookie: u64) -> Result<&mut Slot, Breach> {
        match self.slots.get_mut((cookie % (1 << TAG_BITS)) as usize) {
            Some(slot) if slot.cookie == cookie && slot.job.is_some() => Ok(slot),
            _ => violation(format!(
                "a reply has the cookie {cookie:#x}, and no request in flight does"
            )),
        }
    }

    fn simple(&mut self, input: &[u8], ended: &mut Ended) -> Result<usize, Breach> {
        let (mut header, is_structured) = (&input[4..SIMPLE_BYTES], self.is_structured);
        let error = header.try_get_u32()?;
        let slot = self.slot(header.try_get_u64()?)?;
        let Some(job) = &mut slot.job else { return Ok(0) };
        let mut len = SIMPLE_BYTES;
        match job.request.op {
            _ if slot.chunks > 0 || slot.error.is_some() => {
                return violation("a structured reply ends in a simple one");
            }
            Op::Read if is_structured => {
                return violation(
                    "a read has a simple reply, though structured replies were agreed",
                );
            }
            Op::Read if error == 0 => {
                len += job.request.len as usize;
                let Some(data) = input.get(SIMPLE_BYTES..len) else { return Ok(0) };
                job.buffer.bytes_mut().copy_from_slice(data);
                slot.coverage.bytes = data.len() as u64;
            }
            _ => {}
        }
        slot.error = (error != 0).then_some(error);
        slot.end(ended).map(|()| len)
    }

    fn chunk(&mut self, input: &[u8], ended: &mut Ended) -> Result<usize, Breach> {
        let (mut header, allocation) = (&input[4..CHUNK_BYTES], self.allocation);
        let (is_last, kind) = (header.try_get_u16()? & FLAG_DONE != 0, header.try_get_u16()?);
        let (slot, len) = (self.slot(header.try_get_u64()?)?, header.try_get_u32()? as usize);
        let Some(job) = &mut slot.job else { return Ok(0) };
        let request = job.request;
        let is_sound = match (kind, request.op) {
            (TYPE_NONE, _) => len == 0 && is_last,
            (TYPE_OFFSET_DATA, Op::Read) => {
                (9..=8 + request.len as usize).contains(&len)
                // What a read of no bytes gets is unspecified.
                || (len, request.len) == (8, 0)
            }
            (TYPE_OFFSET_HOLE, Op::Read) => len == 12,
            (TYPE_BLOCK_STATUS, Op::Status) => {
                len % 8 == 4 && (12..=MOST_STATUS_BYTES).contains(&len)
            }
            (TYPE_ANY_ERROR.., _) => (6..=MOST_ERROR_BYTES).contains(&len),
            _ => false,
        };
        if !is_sound {
            let last = if is_last { "last " } else { "" };
            return violation(format!(
                "the reply to the {request} has a {last}chunk of type {kind} and length {len}"
            ));
        }
        let Some(mut payload) = input.get(CHUNK_BYTES..CHUNK_BYTES + len) else { return Ok(0) };
        match kind {
            TYPE_NONE => {}
            TYPE_OFFSET_DATA | TYPE_OFFSET_HOLE => {
                let at = payload.try_get_u64()?.wrapping_sub(request.offset);
                let is_hole = kind == TYPE_OFFSET_HOLE;
                let size =
                    if is_hole { payload.try_get_u32()?.into() } else { payload.len() as u64 };
                slot.chunks += 1;
                if is_hole && size == 0 && request.len > 0 {
                    return violation(format!("the reply to the {request} has an empty hole"));
                }
                if request.hint == Hint::Whole && slot.chunks > 1 {
                    return violation(format!("the reply to the {request} comes in several"));
                }
                let part = &mut job.buffer.bytes_mut()[slot.coverage.add(at, size, request.len)?];
                if is_hole { part.fill(0) } else { part.copy_from_slice(payload) }
            }
            TYPE_BLOCK_STATUS => {
                slot.chunks += 1;
                if Some(payload.try_get_u32()?) != allocation || slot.chunks > 1 {
                    return violation("a block status is for another context, or comes twice");
                }
                mark_zeros(job, payload)?;
            }
            _ => {
                let (error, message) =
                    (payload.try_get_u32()?, usize::from(payload.try_get_u16()?));
                let rest = payload.get(message..).filter(|_| error != 0);
                let Some(mut rest) = rest else {
                    return violation(
                        "an error chunk has no error, or a message that does not fit",
                    );
                };
                if kind == TYPE_ERROR_OFFSET
                    && rest.try_get_u64()?.wrapping_sub(request.offset) >= request.len.max(1).into()
                {
                    return violation("an error chunk has an offset outside its request");
                }
                slot.error.get_or_insert(error);
            }
        }
        if is_last {
            slot.end(ended)?;
        }
        Ok(CHUNK_BYTES + len)
    }
}

fn mark_zeros(job: &mut Job, mut extents: &[u8]) -> Result<(), Breach> {
    let (whole, wants_one) = (u64::from(job.request.len), job.request.hint == Hint::Whole);
    let mut at = 0;
    while !extents.is_empty() {
        let (len, state) = (u64::from(extents.try_get_u32()?), extents.try_get_u32()?);
        if len == 0 || at >= whole || (wants_one && (at > 0 || len > whole)) {
            let what = if len == 0 { "an empty extent" } else { "more than was asked for" };
            return violation(format!("the reply to the {} has {what}", job.request));
        }
        if state & STATE_ZERO != 0 {
            job.buffer.bytes_mut()[(at / 512) as usize..whole.min(at + len).div_ceil(512) as usize]
                .fill(1);
        }
        at += len;
    }
    Ok(())
}

impl Slot {
    fn end(&mut self, ended: &mut Ended) -> Result<(), Breach> {
        let Some(request) = self.job.as_ref().map(|job| job.request) else { return Ok(()) };
        let answer = match (self.error, request.op) {
            (Some(ESHUTDOWN), _) => {
                return Err(std::io::Error::other("the server is shutting down").into());
            }
            (Some(error), _) => Answer::Refused(Refusal::Errno(error as i32)),
            (None, Op::Read) if self.coverage.bytes < request.len.into() => {
                return violation(format!(
                    "the {request} succeeded with {} bytes of data",
                    self.coverage.bytes
                ));
            }
            (None, Op::Status) if self.chunks == 0 => {
                return violation("a block status succeeded with no extent");
            }
            (None, _) => Answer::Done(request.len.into()),
        };
        ended.extend(self.job.take().map(|job| (job, answer)));
        Ok(())
    }
}

impl Protocol for Transmission {
    fn submit(&mut self, job: Job, out: &mut Vec<u8>, _: &mut Ended) {
        let request = job.request;
        let kind = match request.op {
            Op::Read => 0,
            Op::Write => 1,
            Op::Flush => 3,
            Op::Discard => 4,
            Op::Cache => 5,
            Op::Zero => 6,
            Op::Status => 7,
            Op::Unknown | Op::Geometry | Op::Scsi(_) => CMD_UNASSIGNED,
        };
        let flags = match (request.hint, request.op) {
            (Hint::None, _) => 0,
            (Hint::Fua, _) => 1,
            (Hint::Allocated, _) => 1 << 1,
            (Hint::Whole, Op::Read) => 1 << 2,
            (Hint::Whole, _) => 1 << 3,
            (Hint::Fast, _) => 1 << 4,
        };
        self.sent += 1;
        let slot = &mut self.slots[job.tag];
        (slot.cookie, slot.chunks, slot.error) = (self.sent << TAG_BITS | job.tag as u64, 0, None);
        slot.coverage.clear();
        put_request(out, flags, kind, slot.cookie, request.offset, request.len);
        if request.op == Op::Write {
            out.put_slice(job.buffer.bytes());
        }
        slot.job = Some(job);
    }

    fn receive(
        &mut self,
        input: &[u8],
        _: &mut Vec<u8>,
        ended: &mut Ended,
    ) -> Result<usize, Breach> {
        match input.first_chunk().copied().map(u32::from_be_bytes) {
            Some(SIMPLE_MAGIC) if input.len() >= SIMPLE_BYTES => self.simple(input, ended),
            Some(STRUCTURED_MAGIC) if !self.is_structured => {
                violation("a reply is structured, though that was not agreed")
            }
            Some(STRUCTURED_MAGIC) if input.len() >= CHUNK_BYTES => self.chunk(input, ended),
            Some(SIMPLE_MAGIC | STRUCTURED_MAGIC) | None => Ok(0),
            Some(magic) => violation(format!(
                "a reply starts with {magic:#010x}, which is no magic. The one before may have had too much or too little data"
            )),
        }
    }

    fn surrender(&mut self) -> Vec<Job> {
        self.slots.iter_mut().filter_map(|slot| slot.job.take()).collect()
    }

    fn leave(&mut self, out: &mut Vec<u8>) {
        put_request(out, 0, CMD_DISC, 0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::mangle::{converse, mangled};
    use crate::target::{Dialect, Request};

    fn chunk(tag: u64, flags: u16, kind: u16, payload: &[u8]) -> Vec<u8> {
        let mut out = STRUCTURED_MAGIC.to_be_bytes().to_vec();
        out.put_u16(flags);
        out.put_u16(kind);
        out.put_u64((tag + 1) << TAG_BITS | tag);
        out.put_u32(payload.len() as u32);
        [out, payload.to_vec()].concat()
    }

    fn data(flags: u16, at: u64, bytes: &[u8]) -> Vec<u8> {
        chunk(0, flags, TYPE_OFFSET_DATA, &[&at.to_be_bytes(), bytes].concat())
    }

    fn simple(tag: u64, bytes: &[u8]) -> Vec<u8> {
        [
            &SIMPLE_MAGIC.to_be_bytes()[..],
            &[0; 4],
            &((tag + 1) << TAG_BITS | tag).to_be_bytes(),
            bytes,
        ]
        .concat()
    }

    fn answers(is_structured: bool, replies: &[u8]) -> Result<Vec<(Job, Answer)>, Breach> {
        let requests = [(Op::Read, 6), (Op::Status, 2048), (Op::Write, 4), (Op::Flush, 0)]
            .map(|(op, len)| Request::new(op, 100, len, Dialect::Structured));
        converse(Transmission::new(4, is_structured, Some(7)), &requests, replies)
    }

    fn good() -> Vec<u8> {
        [
            data(0, 104, b"ef"),
            chunk(1, 1, TYPE_BLOCK_STATUS, b"\0\0\0\x07\0\0\x04\0\0\0\0\0\0\x10\0\0\0\0\0\x03"),
            chunk(0, 0, TYPE_OFFSET_HOLE, b"\0\0\0\0\0\0\0\x66\0\0\0\x02"),
            chunk(2, 0, TYPE_ERROR_OFFSET, b"\0\0\0\x1c\0\x02no\0\0\0\0\0\0\0\x65"),
            data(1, 100, b"ab"),
            chunk(2, 1, TYPE_NONE, b""),
            simple(3, b""),
        ]
        .concat()
    }

    #[test]
    fn chunks_may_come_in_any_order_and_between_others() {
        let ended = answers(true, &good()).unwrap();
        let seen: Vec<(&[u8], String)> =
            ended.iter().map(|(job, answer)| (job.buffer.bytes(), answer.to_string())).collect();
        assert_eq!(seen[0], (&b"\xa5\xa5\x01\x01"[..], "ok-2048".into()));
        assert_eq!(seen[1], (&b"ab\0\0ef"[..], "ok-6".into()));
        assert_eq!((&*seen[2].1, &*seen[3].1), ("ENOSPC", "ok-0"));
    }

    #[test]
    fn each_broken_rule_is_named() {
        for (replies, words) in [
            ([data(0, 100, b"abc"), data(1, 102, b"cdef")].concat(), "twice"),
            (data(1, 99, b"abcdef"), "outside"),
            (data(1, 100, b"abc"), "with 3 bytes"),
            (data(1, 100, b"abcdefg"), "length 15"),
            (simple(0, b"abcdef"), "simple reply"),
            ([simple(3, b""), simple(3, b"")].concat(), "cookie"),
            (chunk(3, 0, TYPE_NONE, b""), "type 0"),
            (chunk(3, 1, TYPE_ANY_ERROR + 9, b"\0\0\0\x05\0\x09"), "does not fit"),
            (simple(1, b""), "no extent"),
            (b"HTTP".to_vec(), "no magic"),
        ] {
            let said = answers(true, &replies).unwrap_err().to_string();
            assert!(said.contains(words), "{said}");
        }
    }

    #[test]
    fn no_mangled_reply_passes_off_a_read_that_it_did_not_fill() {
        let plain = [simple(2, b""), simple(0, b"abcdef"), simple(3, b"")].concat();
        for (is_structured, good) in [(true, good()), (false, plain)] {
            for replies in mangled(&good).filter(|replies| !replies.contains(&0xa5)) {
                for (job, answer) in answers(is_structured, &replies).unwrap_or_default() {
                    let is_read = job.tag == 0 && matches!(answer, Answer::Done(_));
                    assert!(!is_read || !job.buffer.bytes().contains(&0xa5), "{replies:?}");
                }
            }
        }
    }
}
