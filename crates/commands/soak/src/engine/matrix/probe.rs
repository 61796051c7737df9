//! The helper through which a matrix test locks sectors and sends requests that may be invalid.

use std::time::Duration;

use crate::LbaRange;
use crate::engine::EngineResult;
use crate::engine::guarded_link::prefill;
use crate::engine::io_queue::{IoQueue, SectorIo};
use crate::engine::shared::SharedState;
use crate::engine::stripes::StripeLockMode;
use crate::engine::table::SectorContent;
use crate::message::EngineRequest;
use crate::target::{Completion, IoDialect, IoOp, IoReply, IoRequest, LinkError};

/// How long a target that disconnected on an invalid request has to accept a new connection.
const REOPEN_TIMEOUT: Duration = Duration::from_secs(5);

/// The context of one run of one matrix test: its I/O queue, and the sectors that it has locked.
pub(super) struct TestContext<'q> {
    pub(super) queue: &'q mut IoQueue,
    pub(super) shared: &'static SharedState,
    pub(super) name: &'static str,
    tier: u8,
    /// The number of matrix passes before this one.
    pub(super) pass: u64,
    locked: LbaRange,
    /// Whether the target disconnected during the test, which is then not repeated.
    has_disconnected: bool,
}

impl<'q> TestContext<'q> {
    pub(super) fn new(queue: &'q mut IoQueue, name: &'static str, tier: u8, pass: u64) -> Self {
        let (shared, locked) = (queue.shared, LbaRange::EMPTY);
        Self { queue, shared, name, tier, pass, locked, has_disconnected: false }
    }

    /// Unlocks the test's sectors. Returns whether the target disconnected during the test.
    pub(super) fn finish(self) -> bool {
        self.shared.stripes.unlock(self.locked, StripeLockMode::Exclusive);
        self.has_disconnected
    }

    /// Releases the test's locks, then exclusively locks the part of `sectors` inside the range.
    pub(super) fn lock(&mut self, sectors: LbaRange) -> LbaRange {
        self.shared.stripes.unlock(self.locked, StripeLockMode::Exclusive);
        self.locked = sectors.clip(self.shared.range.numbers());
        self.shared.stripes.lock_exclusive(self.locked);
        self.locked
    }

    /// Locks and rewrites up to `count` sectors at the start of the range.
    pub(super) fn prepare_start(&mut self, count: u64) -> EngineResult<LbaRange> {
        self.prepare(LbaRange::new(self.shared.range.first, count))
    }

    /// Locks and rewrites the part of `sectors` that is inside the range.
    pub(super) fn prepare(&mut self, sectors: LbaRange) -> EngineResult<LbaRange> {
        let window = self.lock(sectors);
        self.queue.write(window).map(|()| window)
    }

    pub(super) fn verify_and_rewrite(&mut self, sectors: LbaRange) -> EngineResult {
        self.queue.verify(sectors)?;
        self.queue.write(sectors)
    }

    /// Writes the locked `sectors` in one request in `dialect`. Then verifies them in pieces of
    /// `piece` sectors, and again in one request.
    pub(super) fn round_trip(
        &mut self,
        sectors: LbaRange,
        dialect: IoDialect,
        piece: u64,
    ) -> EngineResult {
        self.queue.execute(SectorIo::new(IoOp::Write, sectors, dialect))?;
        for part in sectors.chunks(piece) {
            self.queue.verify(part)?;
        }
        self.queue.execute(SectorIo::new(IoOp::Read, sectors, dialect)).map(drop)
    }

    /// The queue's dialects that can address `sectors`.
    pub(super) fn dialects(&self, sectors: LbaRange) -> Vec<IoDialect> {
        self.queue.dialects.iter().copied().filter(|it| it.can_address(sectors)).collect()
    }

    pub(super) fn pin(&self, name: &str, reply: IoReply) {
        // Under --reconnect, a lost connection may have nothing to do with the request.
        if reply != IoReply::LinkDown || !self.shared.may_reconnect() {
            self.shared.ctx.pin(name, reply);
        }
    }

    /// In the first pass, flushes a network target and logs `request` as a risky command.
    fn announce(&mut self, request: IoRequest) -> EngineResult {
        // A server may disconnect on an invalid request, and drop its unflushed writes.
        if self.pass == 0 && self.shared.info.is_remote() {
            self.queue.flush()?;
        }
        self.announce_command(&request.to_string());
        Ok(())
    }

    /// Reopens the target if it disconnected after the invalid `request`.
    fn recover(&mut self, request: IoRequest, reply: IoReply) -> EngineResult {
        let shared = self.shared;
        // A server may reply and then disconnect. Find out now, or the next test gets the blame.
        if matches!(reply, IoReply::Failed(_)) && shared.info.is_remote() {
            let first = LbaRange::one(shared.range.first);
            self.queue.link.call(self.queue.request(IoOp::Read, first))?;
        }
        match (self.queue.link.error(), shared.ctx.plan.target.reconnect) {
            (None, _) => return Ok(()),
            (Some(LinkError::Lost(_)), None) => self.queue.reopen(REOPEN_TIMEOUT, Some(request))?,
            _ => self.queue.reconnect(Some(request), 1)?,
        }
        shared.table.set_content(self.locked, SectorContent::Unknown);
        self.has_disconnected = true;
        Ok(())
    }

    /// In the first pass, has the supervisor log `command` as risky before it is sent.
    pub(super) fn announce_command(&self, command: &str) {
        if self.pass == 0 {
            let (tier, test, command) = (self.tier, self.name.to_owned(), command.to_owned());
            self.shared.ctx.supervisor.call(EngineRequest::LogRisk { tier, test, command });
        }
    }

    /// Sends `request`, after `prepare` has filled its buffer. In tiers 2 and 3 the target may
    /// disconnect, provided that it accepts a new connection.
    pub(super) fn send_with(
        &mut self,
        request: IoRequest,
        prepare: impl Fn(&mut [u8]),
    ) -> EngineResult<Completion> {
        if self.tier == 1 {
            return self.queue.call_with_retry(request, prepare);
        }
        self.announce(request)?;
        let (buffer, reply) = self.queue.link.call_with(request, prepare)?;
        self.recover(request, reply).map(|()| (buffer, reply))
    }

    pub(super) fn send(&mut self, request: IoRequest) -> EngineResult<Completion> {
        self.send_with(request, |bytes| prefill(request, bytes))
    }

    /// Executes `io`, and returns an error reply to the caller. The sector table tracks the effect.
    pub(super) fn attempt(&mut self, io: SectorIo) -> EngineResult<IoReply> {
        let (request, io) = (self.shared.request_for(io), SectorIo { may_fail: true, ..io });
        if self.tier == 1 {
            return self.queue.execute(io);
        }
        self.announce(request)?;
        let reply = self.queue.execute_once(io)?;
        self.recover(request, reply)?;
        self.queue.drain().map(|()| reply)
    }
}
