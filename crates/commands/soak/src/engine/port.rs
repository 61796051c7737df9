//! The one way to a link. It keeps writes inside the range, records each request, and checks the guard bytes.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use brownout_base::{Check, Status};

use super::desk::Desk;
use super::journal::{Journal, Record};
use super::{Halt, Step};
use crate::target::{Answer, Breach, Buffer, Facts, Job, Link, Op, Request};
use crate::{Error, locked};

/// What a buffer holds before a read, and before a second look. A byte that is first one and then the other was never filled.
pub(super) const PREFILLS: [u8; 2] = [0xa5, 0x5a];

pub(super) struct Port {
    desk: &'static Desk,
    pub(super) lane: u16,
    link: Box<dyn Link>,
    journal: Arc<Mutex<Journal>>,
    /// The bytes that may be changed. At first there are none.
    pub(super) writable: Range<u64>,
    /// Whether a write may also cover bytes that the device does not have.
    pub(super) may_write_past_end: bool,
    /// When the link last answered.
    pub(super) last_used: Duration,
}

impl Port {
    pub(super) fn new(desk: &'static Desk, lane: usize, link: Box<dyn Link>, depth: usize) -> Self {
        let (journal, last_used) = (desk.journals.add(depth), desk.journals.now());
        Self {
            desk,
            lane: lane as u16,
            link,
            journal,
            writable: 0..0,
            may_write_past_end: false,
            last_used,
        }
    }

    /// Swaps the link, which has nothing in flight.
    pub(super) fn relink(&mut self, link: Box<dyn Link>) {
        (self.link, self.last_used) = (link, self.desk.journals.now());
    }

    pub(super) fn facts(&self) -> &Facts {
        self.link.facts()
    }

    pub(super) fn breach(&self) -> Option<&Breach> {
        self.link.breach()
    }

    fn may_change(&self, request: Request) -> bool {
        let Some(mut end) = request.offset.checked_add(request.len.into()) else { return false };
        if self.may_write_past_end {
            let size = self.facts().size_bytes;
            if request.offset >= size {
                return true;
            }
            end = end.min(size);
        }
        self.writable.contains(&request.offset) && end <= self.writable.end
    }

    pub(super) fn submit(&mut self, job: Job, serial: u64) -> Step {
        let request = job.request;
        if request.op.alters() && !self.may_change(request) {
            return Err(Error::OutOfRange(request.to_string()).into());
        }
        let record = Record {
            serial,
            lane: self.lane,
            request,
            began: self.desk.journals.now(),
            is_aborted: false,
            answer: None,
        };
        locked(&self.journal).begin(job.tag, record);
        self.link.submit(job);
        Ok(())
    }

    pub(super) fn abort(&mut self, tag: usize) {
        if self.link.abort(tag) {
            locked(&self.journal).abort(tag);
        }
    }

    pub(super) fn reap(&mut self) -> Option<(Job, Answer)> {
        let (job, answer) = self.link.reap()?;
        self.last_used = self.desk.journals.now();
        locked(&self.journal).end(job.tag, answer, self.last_used);
        if let Some([before, after]) = job.buffer.trespass() {
            let message = format!(
                "the {} changed {before} bytes before its buffer and {after} after it",
                job.request
            );
            let check = Check::new("request/overrun", Status::Fail, message);
            self.desk.find(
                check
                    .note("likely cause", "a transfer that is rounded up, or a wrong scatter list"),
                None,
            );
        }
        Some((job, answer))
    }

    pub(super) fn count_verified(&self, bytes: u64) {
        locked(&self.journal).tally.verified_bytes += bytes;
    }

    /// Makes one request while no other is in flight. `prepare` fills its buffer.
    pub(super) fn call_with(
        &mut self,
        request: Request,
        prepare: impl FnOnce(&mut [u8]),
    ) -> Step<(Buffer, Answer)> {
        let mut buffer = Buffer::default();
        buffer.shape(request.buffer_len(), 0);
        prepare(buffer.bytes_mut());
        self.submit(Job { tag: 0, request, buffer }, self.desk.journals.next_serial())?;
        self.reap().map(|(job, answer)| (job.buffer, answer)).ok_or(Halt::Failed)
    }

    pub(super) fn call(&mut self, request: Request) -> Step<(Buffer, Answer)> {
        self.call_with(request, |bytes| {
            bytes.fill(if request.op == Op::Status { 0 } else { PREFILLS[0] })
        })
    }

    /// The bytes of a read that succeeded in full.
    pub(super) fn fetch(&mut self, request: Request, prefill: u8) -> Step<Option<Buffer>> {
        let (buffer, answer) = self.call_with(request, |bytes| bytes.fill(prefill))?;
        Ok((answer == Answer::Done(request.len.into())).then_some(buffer))
    }

    /// Reports why the link is broken. `during` is a request that was in flight.
    pub(super) fn report_breach(&self, during: Option<Request>) -> Halt {
        let check = match self.breach() {
            Some(Breach::Violation(what)) => Check::new(
                "target/protocol",
                Status::Fail,
                format!("the target broke its protocol: {what}"),
            ),
            lost => {
                let cause = lost.map_or("it was lost".to_owned(), Breach::to_string);
                let remedy = match (self.desk.plan.keeps_ledger, self.desk.plan.reach.reconnect) {
                    (true, _) => {
                        "if you cut its power, restore it and run with --verify-only and the same --ledger"
                    }
                    (false, None) => "if it is meant to restart during a run, add --reconnect",
                    (false, Some(_)) => {
                        "look into the request below: each connection that it is sent on is lost"
                    }
                };
                Check::new("target/lost", Status::Fail, format!("the target has gone: {cause}"))
                    .note("next", remedy)
            }
        };
        self.desk.find(
            check
                .note("during", during.map(|request| format!("the {request}")).unwrap_or_default()),
            None,
        );
        Halt::Failed
    }
}
