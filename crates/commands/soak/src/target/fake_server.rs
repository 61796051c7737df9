//! Test helpers that feed canned, possibly corrupted, server replies to the protocol parsers.

use std::io;

pub(super) use brownout_testkit::damaged_copies;

use super::network_link::WireProtocol;
use super::socket::HandshakeStream;
use super::{IoJob, IoReply, IoRequest, LinkResult};

/// A stream that returns these bytes, and ignores whatever is written to it.
pub(super) struct CannedStream<'a>(pub(super) &'a [u8]);

impl HandshakeStream for CannedStream<'_> {
    fn write(&mut self, _: &[u8]) {}

    fn read_exact(&mut self, len: usize) -> io::Result<Vec<u8>> {
        assert!(len <= 1 << 20, "the client waits for {len} bytes");
        Ok(self.0.split_off(..len).ok_or(io::ErrorKind::UnexpectedEof)?.to_vec())
    }
}

/// Submits `requests`, then feeds `replies` to `protocol` a few bytes at a time. Asserts that every
/// job is returned exactly once, with its guard bytes intact.
pub(super) fn feed_replies(
    mut protocol: impl WireProtocol,
    requests: &[IoRequest],
    replies: &[u8],
) -> LinkResult<Vec<(IoJob, IoReply)>> {
    let mut out = Vec::new();
    for (tag, &request) in requests.iter().enumerate() {
        let mut job = IoJob::new(tag, request);
        job.buffer.bytes_mut().fill(0xa5);
        protocol.submit(job, &mut out);
    }
    let (mut start, mut end) = (0, 0);
    let result = loop {
        match protocol.receive(&replies[start..end], &mut out) {
            Ok(0) if end == replies.len() => break Ok(()),
            Ok(0) => end = replies.len().min(end + 13),
            Ok(len) => start += len,
            Err(error) => break Err(error),
        }
    };
    let completed = std::mem::take(protocol.completed());
    let rest = protocol.take_jobs();
    let jobs = || completed.iter().map(|(job, _)| job).chain(&rest);
    let mut tags: Vec<usize> = jobs().map(|job| job.tag).collect();
    tags.sort_unstable();
    assert!(tags.into_iter().eq(0..requests.len()));
    assert!(jobs().all(|job| job.buffer.overrun().is_none()));
    result.map(|()| completed.into())
}
