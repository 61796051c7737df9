//! The NBD transmission phase: encodes requests, and validates simple and structured replies.

use bytes::{Buf, BufMut};

use crate::target::network_link::{CompletedJobs, ReceivedRanges, WireProtocol};
use crate::target::{IoFlag, IoJob, IoOp, IoReply, LinkResult, TargetError, protocol_error};

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668e_33ef;
const SIMPLE_HEADER_BYTES: usize = 16;
const CHUNK_HEADER_BYTES: usize = 20;

const CMD_DISC: u16 = 2;
/// A command number far above any that the specification and its extensions assign.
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

const MAX_ERROR_BYTES: usize = 64 << 10;
/// Limits a block status chunk to the 2^20 extents that a server should send at most.
const MAX_STATUS_BYTES: usize = 4 + (8 << 20);
const TAG_BITS: u32 = 16;

/// The state of one NBD request in flight, while its reply arrives.
#[derive(Debug, Default)]
struct RequestSlot {
    job: Option<IoJob>,
    cookie: u64,
    received: ReceivedRanges,
    /// How many data, hole or block status chunks have arrived.
    chunks: u32,
    error: Option<u32>,
}

/// The protocol state of an NBD connection after its handshake.
pub(super) struct NbdTransmission {
    slots: Vec<RequestSlot>,
    completed: CompletedJobs,
    is_structured: bool,
    allocation_context: Option<u32>,
    /// Counts requests. The count is part of each cookie, so a duplicate reply is detected.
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

impl NbdTransmission {
    pub(super) fn new(depth: usize, is_structured: bool, allocation_context: Option<u32>) -> Self {
        let slots = (0..depth).map(|_| RequestSlot::default()).collect();
        Self { slots, completed: CompletedJobs::new(), is_structured, allocation_context, sent: 0 }
    }

    fn slot(&mut self, cookie: u64) -> LinkResult<&mut RequestSlot> {
        match self.slots.get_mut((cookie % (1 << TAG_BITS)) as usize) {
            Some(slot) if slot.cookie == cookie && slot.job.is_some() => Ok(slot),
            _ => protocol_error(format!(
                "a reply has the cookie {cookie:#x}, which matches no request in flight"
            )),
        }
    }

    fn receive_simple(&mut self, input: &[u8]) -> LinkResult<usize> {
        let (mut header, is_structured) = (&input[4..SIMPLE_HEADER_BYTES], self.is_structured);
        let error = header.try_get_u32()?;
        let slot = self.slot(header.try_get_u64()?)?;
        let Some(job) = &mut slot.job else { return Ok(0) };
        let mut len = SIMPLE_HEADER_BYTES;
        match job.request.op {
            _ if slot.chunks > 0 || slot.error.is_some() => {
                return protocol_error(
                    "a request got a simple reply after part of a structured reply",
                );
            }
            IoOp::Read if is_structured => {
                return protocol_error(
                    "a read got a simple reply, although structured replies were negotiated",
                );
            }
            IoOp::Read if error == 0 => {
                len += job.request.len as usize;
                let Some(data) = input.get(SIMPLE_HEADER_BYTES..len) else { return Ok(0) };
                job.buffer.bytes_mut().copy_from_slice(data);
                slot.received.bytes = data.len() as u64;
            }
            _ => {}
        }
        slot.error = (error != 0).then_some(error);
        let finished = slot.finish()?;
        self.completed.extend(finished);
        Ok(len)
    }

    fn receive_chunk(&mut self, input: &[u8]) -> LinkResult<usize> {
        let (mut header, allocation) = (&input[4..CHUNK_HEADER_BYTES], self.allocation_context);
        let (is_last, kind) = (header.try_get_u16()? & FLAG_DONE != 0, header.try_get_u16()?);
        let (slot, len) = (self.slot(header.try_get_u64()?)?, header.try_get_u32()? as usize);
        let Some(job) = &mut slot.job else { return Ok(0) };
        let request = job.request;
        let is_valid = match (kind, request.op) {
            (TYPE_NONE, _) => len == 0 && is_last,
            (TYPE_OFFSET_DATA, IoOp::Read) => {
                (9..=8 + request.len as usize).contains(&len)
                // The specification does not define the reply to a zero-length read.
                || (len, request.len) == (8, 0)
            }
            (TYPE_OFFSET_HOLE, IoOp::Read) => len == 12,
            (TYPE_BLOCK_STATUS, IoOp::BlockStatus) => {
                len % 8 == 4 && (12..=MAX_STATUS_BYTES).contains(&len)
            }
            (TYPE_ANY_ERROR.., _) => (6..=MAX_ERROR_BYTES).contains(&len),
            _ => false,
        };
        if !is_valid {
            let last = if is_last { "last " } else { "" };
            return protocol_error(format!(
                "the reply to the {request} has an invalid {last}chunk of type {kind} and length {len}"
            ));
        }
        let Some(mut payload) = input.get(CHUNK_HEADER_BYTES..CHUNK_HEADER_BYTES + len) else {
            return Ok(0);
        };
        match kind {
            TYPE_NONE => {}
            TYPE_OFFSET_DATA | TYPE_OFFSET_HOLE => {
                let at = payload.try_get_u64()?.wrapping_sub(request.offset);
                let is_hole = kind == TYPE_OFFSET_HOLE;
                let size =
                    if is_hole { payload.try_get_u32()?.into() } else { payload.len() as u64 };
                slot.chunks += 1;
                if is_hole && size == 0 && request.len > 0 {
                    return protocol_error(format!("the reply to the {request} has an empty hole"));
                }
                if request.flag == IoFlag::OnePiece && slot.chunks > 1 {
                    return protocol_error(format!(
                        "the reply to the {request} came in several chunks, despite NBD_CMD_FLAG_DF"
                    ));
                }
                let part = &mut job.buffer.bytes_mut()[slot.received.add(at, size, request.len)?];
                if is_hole { part.fill(0) } else { part.copy_from_slice(payload) }
            }
            TYPE_BLOCK_STATUS => {
                slot.chunks += 1;
                if Some(payload.try_get_u32()?) != allocation || slot.chunks > 1 {
                    return protocol_error(
                        "a block status chunk is for the wrong metadata context, or is a duplicate",
                    );
                }
                mark_zeros(job, payload)?;
            }
            _ => {
                let (error, message) =
                    (payload.try_get_u32()?, usize::from(payload.try_get_u16()?));
                let rest = payload.get(message..).filter(|_| error != 0);
                let Some(mut rest) = rest else {
                    return protocol_error(
                        "an error chunk has an error code of 0, or a message that does not fit",
                    );
                };
                if kind == TYPE_ERROR_OFFSET
                    && rest.try_get_u64()?.wrapping_sub(request.offset) >= request.len.max(1).into()
                {
                    return protocol_error("an error chunk has an offset outside its request");
                }
                slot.error.get_or_insert(error);
            }
        }
        if is_last {
            let finished = slot.finish()?;
            self.completed.extend(finished);
        }
        Ok(CHUNK_HEADER_BYTES + len)
    }
}

fn mark_zeros(job: &mut IoJob, mut extents: &[u8]) -> LinkResult {
    let (total, wants_one) = (u64::from(job.request.len), job.request.flag == IoFlag::OnePiece);
    let mut at = 0;
    while !extents.is_empty() {
        let (len, state) = (u64::from(extents.try_get_u32()?), extents.try_get_u32()?);
        if len == 0 || at >= total || (wants_one && (at > 0 || len > total)) {
            let excess = "more extents or bytes than were requested";
            let what = if len == 0 { "an empty extent" } else { excess };
            return protocol_error(format!("the reply to the {} has {what}", job.request));
        }
        if state & STATE_ZERO != 0 {
            job.buffer.bytes_mut()[(at / 512) as usize..total.min(at + len).div_ceil(512) as usize]
                .fill(1);
        }
        at += len;
    }
    Ok(())
}

impl RequestSlot {
    fn finish(&mut self) -> LinkResult<Option<(IoJob, IoReply)>> {
        let Some(request) = self.job.as_ref().map(|job| job.request) else { return Ok(None) };
        let reply = match (self.error, request.op) {
            (Some(ESHUTDOWN), _) => {
                return Err(std::io::Error::other("the server is shutting down").into());
            }
            (Some(error), _) => IoReply::Failed(TargetError::Errno(error as i32)),
            (None, IoOp::Read) if self.received.bytes < request.len.into() => {
                let bytes = self.received.bytes;
                return protocol_error(format!(
                    "the {request} succeeded with only {bytes} bytes of data"
                ));
            }
            (None, IoOp::BlockStatus) if self.chunks == 0 => {
                return protocol_error("a block status request succeeded, but returned no extent");
            }
            (None, _) => IoReply::Done(request.len.into()),
        };
        Ok(self.job.take().map(|job| (job, reply)))
    }
}

impl WireProtocol for NbdTransmission {
    fn submit(&mut self, job: IoJob, out: &mut Vec<u8>) {
        let request = job.request;
        let kind = match request.op {
            IoOp::Read => 0,
            IoOp::Write => 1,
            IoOp::Flush => 3,
            IoOp::Discard => 4,
            IoOp::Cache => 5,
            IoOp::Zero => 6,
            IoOp::BlockStatus => 7,
            IoOp::Unassigned | IoOp::Geometry | IoOp::Scsi(_) => CMD_UNASSIGNED,
        };
        let flags = match (request.flag, request.op) {
            (IoFlag::None, _) => 0,
            (IoFlag::Fua, _) => 1,
            (IoFlag::NoHole, _) => 1 << 1,
            (IoFlag::OnePiece, IoOp::Read) => 1 << 2,
            (IoFlag::OnePiece, _) => 1 << 3,
            (IoFlag::Fast, _) => 1 << 4,
        };
        self.sent += 1;
        let slot = &mut self.slots[job.tag];
        (slot.cookie, slot.chunks, slot.error) = (self.sent << TAG_BITS | job.tag as u64, 0, None);
        slot.received.clear();
        put_request(out, flags, kind, slot.cookie, request.offset, request.len);
        if request.op == IoOp::Write {
            out.put_slice(job.buffer.bytes());
        }
        slot.job = Some(job);
    }

    fn receive(&mut self, input: &[u8], _: &mut Vec<u8>) -> LinkResult<usize> {
        match input.first_chunk().copied().map(u32::from_be_bytes) {
            Some(SIMPLE_MAGIC) if input.len() >= SIMPLE_HEADER_BYTES => self.receive_simple(input),
            Some(STRUCTURED_MAGIC) if !self.is_structured => protocol_error(
                "the server sent a structured reply, although structured replies were not negotiated",
            ),
            Some(STRUCTURED_MAGIC) if input.len() >= CHUNK_HEADER_BYTES => {
                self.receive_chunk(input)
            }
            Some(SIMPLE_MAGIC | STRUCTURED_MAGIC) | None => Ok(0),
            Some(magic) => protocol_error(format!(
                "a reply starts with {magic:#010x}, which is not an NBD magic number. The previous reply may have had too much or too little data"
            )),
        }
    }

    fn completed(&mut self) -> &mut CompletedJobs {
        &mut self.completed
    }

    fn take_jobs(&mut self) -> Vec<IoJob> {
        self.slots.iter_mut().filter_map(|slot| slot.job.take()).collect()
    }

    fn disconnect(&mut self, out: &mut Vec<u8>) {
        put_request(out, 0, CMD_DISC, 0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::fake_server::{damaged_copies, feed_replies};
    use crate::target::{IoDialect, IoRequest};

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

    fn run_session(is_structured: bool, replies: &[u8]) -> LinkResult<Vec<(IoJob, IoReply)>> {
        let requests =
            [(IoOp::Read, 6), (IoOp::BlockStatus, 2048), (IoOp::Write, 4), (IoOp::Flush, 0)]
                .map(|(op, len)| IoRequest::new(op, 100, len, IoDialect::Structured));
        feed_replies(NbdTransmission::new(4, is_structured, Some(7)), &requests, replies)
    }

    fn valid_replies() -> Vec<u8> {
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
    fn chunks_may_arrive_out_of_order_and_interleaved_with_other_replies() {
        let completed = run_session(true, &valid_replies()).unwrap();
        let seen: Vec<(&[u8], String)> =
            completed.iter().map(|(job, reply)| (job.buffer.bytes(), reply.to_string())).collect();
        assert_eq!(seen[0], (&b"\xa5\xa5\x01\x01"[..], "ok-2048".into()));
        assert_eq!(seen[1], (&b"ab\0\0ef"[..], "ok-6".into()));
        assert_eq!((&*seen[2].1, &*seen[3].1), ("ENOSPC", "ok-0"));
    }

    #[test]
    fn each_protocol_violation_is_reported() {
        for (replies, words) in [
            ([data(0, 100, b"abc"), data(1, 102, b"cdef")].concat(), "twice"),
            (data(1, 99, b"abcdef"), "outside"),
            (data(1, 100, b"abc"), "with only 3 bytes"),
            (data(1, 100, b"abcdefg"), "length 15"),
            (simple(0, b"abcdef"), "simple reply"),
            ([simple(3, b""), simple(3, b"")].concat(), "cookie"),
            (chunk(3, 0, TYPE_NONE, b""), "type 0"),
            (chunk(3, 1, TYPE_ANY_ERROR + 9, b"\0\0\0\x05\0\x09"), "does not fit"),
            (simple(1, b""), "no extent"),
            (b"HTTP".to_vec(), "not an NBD magic"),
        ] {
            let message = run_session(true, &replies).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn a_corrupted_reply_never_completes_a_read_without_filling_its_buffer() {
        let plain = [simple(2, b""), simple(0, b"abcdef"), simple(3, b"")].concat();
        for (is_structured, good) in [(true, valid_replies()), (false, plain)] {
            for replies in damaged_copies(&good).filter(|replies| !replies.contains(&0xa5)) {
                for (job, reply) in run_session(is_structured, &replies).unwrap_or_default() {
                    let is_read = job.tag == 0 && matches!(reply, IoReply::Done(_));
                    assert!(!is_read || !job.buffer.bytes().contains(&0xa5), "{replies:?}");
                }
            }
        }
    }
}
