//! A link to a network target, generic over the protocol (NBD or iSCSI).

use std::collections::VecDeque;
use std::ops::Range;

use super::socket::SocketStream;
use super::{IoJob, IoReply, LinkError, LinkResult, TargetInfo, TargetLink, protocol_error};

/// A network protocol's state machine after the handshake. It does no I/O itself, so tests can feed
/// it arbitrary bytes.
pub(super) trait WireProtocol: Send + 'static {
    /// Takes `job`, and appends to `out` whatever can be sent for it now.
    fn submit(&mut self, job: IoJob, out: &mut Vec<u8>);

    /// Parses one message from the start of `input`. Returns its length, or 0 if it is incomplete.
    /// A length that no valid reply could have is an error at once, without waiting for the data.
    fn receive(&mut self, input: &[u8], out: &mut Vec<u8>) -> LinkResult<usize>;

    fn abort(&mut self, _tag: usize, _out: &mut Vec<u8>) -> bool {
        false
    }

    /// The jobs that have completed and have not been reaped yet.
    fn completed(&mut self) -> &mut CompletedJobs;

    /// Removes and returns every job that has not completed.
    fn take_jobs(&mut self) -> Vec<IoJob>;

    /// Appends the protocol's disconnect or logout message to `out`.
    fn disconnect(&mut self, out: &mut Vec<u8>);
}

/// Jobs with their replies, in order of completion.
pub(super) type CompletedJobs = VecDeque<(IoJob, IoReply)>;

/// A link that runs a [`WireProtocol`] over a socket.
pub(super) struct NetworkLink<P: WireProtocol> {
    stream: SocketStream,
    pub(super) protocol: P,
    pub(super) info: TargetInfo,
    in_flight: usize,
    pub(super) error: Option<LinkError>,
}

impl<P: WireProtocol> NetworkLink<P> {
    pub(super) fn new(stream: SocketStream, protocol: P, info: TargetInfo) -> Self {
        Self { stream, protocol, info, in_flight: 0, error: None }
    }

    /// Clears the handshake's deadline. From now on, the engine's watchdog detects a hang.
    pub(super) fn without_deadline(mut self) -> Box<dyn TargetLink> {
        self.stream.deadline = None;
        Box::new(self)
    }

    fn advance(&mut self) -> LinkResult {
        let (input, out) = self.stream.buffers();
        match self.protocol.receive(input, out)? {
            0 => self.stream.exchange()?,
            len => self.stream.consume(len),
        }
        Ok(())
    }
}

impl<P: WireProtocol> TargetLink for NetworkLink<P> {
    fn info(&self) -> &TargetInfo {
        &self.info
    }

    fn submit(&mut self, job: IoJob) {
        self.in_flight += 1;
        match self.error {
            Some(_) => self.protocol.completed().push_back((job, IoReply::LinkDown)),
            None => self.protocol.submit(job, &mut self.stream.outgoing),
        }
    }

    fn reap(&mut self) -> Option<(IoJob, IoReply)> {
        self.in_flight = self.in_flight.checked_sub(1)?;
        while self.protocol.completed().is_empty() && self.error.is_none() {
            self.error = self.advance().err();
        }
        if self.error.is_some() {
            for job in self.protocol.take_jobs() {
                self.protocol.completed().push_back((job, IoReply::LinkDown));
            }
        }
        self.protocol.completed().pop_front()
    }

    fn abort(&mut self, tag: usize) -> bool {
        self.error.is_none() && self.protocol.abort(tag, &mut self.stream.outgoing)
    }

    fn error(&self) -> Option<&LinkError> {
        self.error.as_ref()
    }
}

impl<P: WireProtocol> Drop for NetworkLink<P> {
    fn drop(&mut self) {
        if self.error.is_none() {
            self.protocol.disconnect(&mut self.stream.outgoing);
        }
    }
}

/// Tracks which byte ranges of a read have arrived, in any order, and detects overlaps.
#[derive(Debug, Default)]
pub(super) struct ReceivedRanges {
    /// The ranges that have arrived, sorted and disjoint.
    parts: Vec<Range<u64>>,
    pub(super) bytes: u64,
}

impl ReceivedRanges {
    pub(super) fn clear(&mut self) {
        self.parts.clear();
        self.bytes = 0;
    }

    /// Records that `len` bytes arrived at offset `at`, within a read of `total` bytes.
    pub(super) fn add(&mut self, at: u64, len: u64, total: u32) -> LinkResult<Range<usize>> {
        let Some(end) = at.checked_add(len).filter(|&end| end <= total.into()) else {
            return protocol_error("a reply holds data from outside its request");
        };
        let index = self.parts.partition_point(|part| part.end <= at);
        if self.parts.get(index).is_some_and(|next| next.start < end) {
            return protocol_error("a reply holds the same bytes twice");
        }
        match index.checked_sub(1).map(|before| &mut self.parts[before]) {
            Some(before) if before.end == at => before.end = end,
            _ => self.parts.insert(index, at..end),
        }
        self.bytes += len;
        Ok(at as usize..end as usize)
    }
}
