//! A link over a socket, whatever its protocol.

use std::collections::VecDeque;
use std::ops::Range;

use super::channel::Channel;
use super::{Answer, Breach, Facts, Job, Link, violation};

/// A protocol after its handshake. It does no I/O, so that any bytes can be thrown at it.
pub(super) trait Protocol: Send {
    /// Takes `job`, and adds to `out` what can be sent for it now.
    fn submit(&mut self, job: Job, out: &mut Vec<u8>, ended: &mut Ended);

    /// Takes one message from the start of `input`, and returns its length, or 0 if it has not all
    /// come. It refuses a length that no reply needs before it waits for it.
    fn receive(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        ended: &mut Ended,
    ) -> Result<usize, Breach>;

    fn abort(&mut self, _tag: usize, _out: &mut Vec<u8>) -> bool {
        false
    }

    /// Gives up every job that it has.
    fn surrender(&mut self) -> Vec<Job>;

    /// Says goodbye.
    fn leave(&mut self, out: &mut Vec<u8>);
}

/// Jobs that are over, and have not been reaped.
pub(super) type Ended = VecDeque<(Job, Answer)>;

pub(super) struct Wire<P: Protocol> {
    channel: Channel,
    pub(super) protocol: P,
    pub(super) facts: Facts,
    ended: Ended,
    in_flight: usize,
    breach: Option<Breach>,
}

impl<P: Protocol> Wire<P> {
    pub(super) fn new(channel: Channel, protocol: P, facts: Facts) -> Self {
        Self { channel, protocol, facts, ended: Ended::new(), in_flight: 0, breach: None }
    }

    /// Leaves all waiting to the watchdog.
    pub(super) fn without_deadline(mut self) -> Box<dyn Link>
    where
        P: 'static,
    {
        self.channel.deadline = None;
        Box::new(self)
    }

    pub(super) fn take_breach(&mut self) -> Option<Breach> {
        self.breach.take()
    }

    fn advance(&mut self) -> Result<(), Breach> {
        let (input, out) = self.channel.both_ways();
        match self.protocol.receive(input, out, &mut self.ended)? {
            0 => self.channel.exchange()?,
            len => self.channel.consume(len),
        }
        Ok(())
    }
}

impl<P: Protocol> Link for Wire<P> {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn submit(&mut self, job: Job) {
        self.in_flight += 1;
        match self.breach {
            Some(_) => self.ended.push_back((job, Answer::Broken)),
            None => self.protocol.submit(job, &mut self.channel.outgoing, &mut self.ended),
        }
    }

    fn reap(&mut self) -> Option<(Job, Answer)> {
        self.in_flight = self.in_flight.checked_sub(1)?;
        while self.ended.is_empty() && self.breach.is_none() {
            self.breach = self.advance().err();
        }
        if self.breach.is_some() {
            self.ended
                .extend(self.protocol.surrender().into_iter().map(|job| (job, Answer::Broken)));
        }
        self.ended.pop_front()
    }

    fn abort(&mut self, tag: usize) -> bool {
        self.breach.is_none() && self.protocol.abort(tag, &mut self.channel.outgoing)
    }

    fn breach(&self) -> Option<&Breach> {
        self.breach.as_ref()
    }
}

impl<P: Protocol> Drop for Wire<P> {
    fn drop(&mut self) {
        if self.breach.is_none() {
            self.protocol.leave(&mut self.channel.outgoing);
        }
    }
}

/// The parts of a read that have arrived, in any order.
#[derive(Debug, Default)]
pub(super) struct Coverage {
    /// Sorted and disjoint.
    parts: Vec<Range<u64>>,
    pub(super) bytes: u64,
}

impl Coverage {
    pub(super) fn clear(&mut self) {
        self.parts.clear();
        self.bytes = 0;
    }

    /// Adds `len` bytes at `at` of a read of `whole` bytes.
    pub(super) fn add(&mut self, at: u64, len: u64, whole: u32) -> Result<Range<usize>, Breach> {
        let Some(end) = at.checked_add(len).filter(|&end| end <= whole.into()) else {
            return violation("a reply holds data from outside its request");
        };
        let index = self.parts.partition_point(|part| part.end <= at);
        if self.parts.get(index).is_some_and(|next| next.start < end) {
            return violation("a reply holds the same bytes twice");
        }
        match index.checked_sub(1).map(|before| &mut self.parts[before]) {
            Some(before) if before.end == at => before.end = end,
            _ => self.parts.insert(index, at..end),
        }
        self.bytes += len;
        Ok(at as usize..end as usize)
    }
}
