//! Damages good replies, for the parsers' tests.

use std::io;

use brownout_model::{Random, Seed};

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

/// Copies of `good` with a few changes each: 20,000, or as many as `BROWNOUT_FUZZ_CASES` says.
pub(super) fn mangled(good: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let cases = std::env::var("BROWNOUT_FUZZ_CASES").map_or(20_000, |text| text.parse().unwrap());
    let mut random = Random::new(Seed(1), "mangle");
    (0..cases).map(move |_| {
        let mut bytes = good.to_vec();
        for _ in 0..=random.below(3) {
            let [at, other] = [(); 2].map(|()| random.below(bytes.len() as u64) as usize);
            let end = bytes.len().min(at + 1 + random.below(8) as usize);
            match random.below(7) {
                0 => bytes[at] ^= 1 << random.below(8),
                1 => bytes[at] = random.below(256) as u8,
                2 => bytes[at..end].fill(0xff),
                3 => bytes[at..end].fill(0),
                4 => bytes[at] = bytes[at].wrapping_add(*random.pick(&[1, 0xff]).unwrap()),
                5 => bytes.extend_from_within(at.min(other)..at.max(other)),
                _ => drop(bytes.drain(at.min(other)..at.max(other))),
            }
        }
        bytes
    })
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
