//! Plays a server whose replies are damaged, for the parsers' tests.

use std::io;

pub(super) use brownout_testkit::mangled;

use super::channel::Talk;
use super::wire::{Ended, Protocol};
use super::{Answer, Breach, Buffer, Job, Request};

/// A server that says these bytes whatever it is told.
pub(super) struct Script<'a>(pub(super) &'a [u8]);

impl Talk for Script<'_> {
    fn say(&mut self, _: &[u8]) {}

    fn hear(&mut self, len: usize) -> io::Result<Vec<u8>> {
        assert!(len <= 1 << 20, "it waits for {len} bytes");
        Ok(self.0.split_off(..len).ok_or(io::ErrorKind::UnexpectedEof)?.to_vec())
    }
}

/// Submits `requests`, and gives `protocol` the `replies` a few bytes at a time. Every job must
/// come back once, with its guards whole.
pub(super) fn converse(
    mut protocol: impl Protocol,
    requests: &[Request],
    replies: &[u8],
) -> Result<Vec<(Job, Answer)>, Breach> {
    let (mut out, mut ended) = (Vec::new(), Ended::new());
    for (tag, &request) in requests.iter().enumerate() {
        let mut buffer = Buffer::default();
        buffer.shape(request.buffer_len(), 0);
        buffer.bytes_mut().fill(0xa5);
        protocol.submit(Job { tag, request, buffer }, &mut out, &mut ended);
    }
    let (mut start, mut end) = (0, 0);
    let outcome = loop {
        match protocol.receive(&replies[start..end], &mut out, &mut ended) {
            Ok(0) if end == replies.len() => break Ok(()),
            Ok(0) => end = replies.len().min(end + 13),
            Ok(len) => start += len,
            Err(breach) => break Err(breach),
        }
    };
    let rest = protocol.surrender();
    let jobs = || ended.iter().map(|(job, _)| job).chain(&rest);
    let mut tags: Vec<usize> = jobs().map(|job| job.tag).collect();
    tags.sort_unstable();
    assert!(tags.into_iter().eq(0..requests.len()));
    assert!(jobs().all(|job| job.buffer.trespass().is_none()));
    outcome.map(|()| ended.into())
}
