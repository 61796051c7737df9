//! The wrapper around a link that enforces the test range and logs requests.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use brownout_base::Check;
use parking_lot::Mutex;

use super::context::{EngineContext, failure};
use super::request_log::{LoggedRequest, RequestLog};
use super::{EarlyExit, EngineResult};
use crate::Error;
use crate::target::{
    Completion, GuardedBuffer, IoJob, IoOp, IoReply, IoRequest, LinkError, LinkPurpose, OpenError,
    TargetInfo, TargetLink,
};

/// The bytes that fill a buffer before a first read and before a second. A byte that reads as the
/// first value and then as the second was never transferred.
pub(super) const PREFILLS: [u8; 2] = [0xa5, 0x5a];

/// Fills the buffer of `request` with what it must hold before the target transfers any data.
pub(super) fn prefill(request: IoRequest, bytes: &mut [u8]) {
    bytes.fill(if request.op == IoOp::BlockStatus { 0 } else { PREFILLS[0] });
}

/// A link to the target that refuses writes outside the test range, logs each request, and checks
/// each buffer's guard bytes. Every write goes through one.
pub(super) struct RangeCheckedLink {
    ctx: &'static EngineContext,
    pub(super) queue_id: u16,
    inner: Box<dyn TargetLink>,
    log: Arc<Mutex<RequestLog>>,
    /// The byte range that requests may modify. It is empty until an I/O queue takes the link.
    pub(super) writable: Range<u64>,
    /// Whether a write may also extend past the end of the device.
    pub(super) may_write_past_end: bool,
    /// When a request last completed on this link.
    pub(super) last_used: Duration,
}

impl RangeCheckedLink {
    /// Opens the link of queue `id`, retrying for up to `timeout`.
    pub(super) fn open(
        ctx: &'static EngineContext,
        id: usize,
        depth: usize,
        timeout: Duration,
    ) -> Result<Self, OpenError> {
        Ok(Self {
            ctx,
            queue_id: id as u16,
            inner: ctx.open_link(LinkPurpose::Queue(id), depth, timeout)?,
            log: ctx.logs.add(depth),
            writable: 0..0,
            may_write_past_end: false,
            last_used: ctx.logs.now(),
        })
    }

    /// Opens the link of queue 0, without which the run cannot continue.
    pub(super) fn open_first(
        ctx: &'static EngineContext,
        depth: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let name = &ctx.plan.target.name;
        Self::open(ctx, 0, depth, timeout)
            .map_err(|cause| Error::Open { name: name.clone(), cause })
    }

    /// Replaces the underlying link, which must have nothing in flight.
    pub(super) fn replace_link(&mut self, inner: Box<dyn TargetLink>) {
        (self.inner, self.last_used) = (inner, self.ctx.logs.now());
    }

    pub(super) fn info(&self) -> &TargetInfo {
        self.inner.info()
    }

    pub(super) fn error(&self) -> Option<&LinkError> {
        self.inner.error()
    }

    fn may_modify(&self, request: IoRequest) -> bool {
        let Some(mut end) = request.offset.checked_add(request.len.into()) else { return false };
        if self.may_write_past_end {
            let size = self.info().size_bytes;
            if request.offset >= size {
                return true;
            }
            end = end.min(size);
        }
        self.writable.contains(&request.offset) && end <= self.writable.end
    }

    pub(super) fn submit(&mut self, job: IoJob, serial: u64) -> EngineResult {
        let request = job.request;
        if request.op.modifies_data() && !self.may_modify(request) {
            return Err(Error::WriteOutsideRange(request.to_string()).into());
        }
        let (queue, started) = (self.queue_id, self.ctx.logs.now());
        let record =
            LoggedRequest { serial, queue, request, started, is_aborted: false, reply: None };
        self.log.lock().in_flight[job.tag] = Some(record);
        self.inner.submit(job);
        Ok(())
    }

    pub(super) fn abort(&mut self, tag: usize) {
        if self.inner.abort(tag) {
            self.log.lock().abort(tag);
        }
    }

    pub(super) fn reap(&mut self) -> Option<(IoJob, IoReply)> {
        let (job, reply) = self.inner.reap()?;
        self.last_used = self.ctx.logs.now();
        self.log.lock().end(job.tag, reply, self.last_used);
        if let Some([before, after]) = job.buffer.overrun() {
            let request = job.request;
            let message = format!(
                "the {request} changed {before} bytes before its buffer and {after} after it"
            );
            let cause = "a transfer that is rounded up, or a wrong scatter-gather list";
            let check = failure("request/overrun", message).note("likely cause", cause);
            self.ctx.report_finding(check, None);
        }
        Some((job, reply))
    }

    pub(super) fn count_verified(&self, bytes: u64) {
        self.log.lock().counts.verified_bytes += bytes;
    }

    /// Sends one request on an idle link, after `prepare` has filled its buffer, and waits.
    pub(super) fn call_with(
        &mut self,
        request: IoRequest,
        prepare: impl FnOnce(&mut [u8]),
    ) -> EngineResult<Completion> {
        let mut job = IoJob::new(0, request);
        prepare(job.buffer.bytes_mut());
        self.submit(job, self.ctx.logs.next_serial())?;
        self.reap().map(|(job, reply)| (job.buffer, reply)).ok_or(EarlyExit::Failed)
    }

    pub(super) fn call(&mut self, request: IoRequest) -> EngineResult<Completion> {
        self.call_with(request, |bytes| prefill(request, bytes))
    }

    /// Sends a read, and returns its data if it succeeded in full.
    pub(super) fn try_read(&mut self, request: IoRequest) -> EngineResult<Option<GuardedBuffer>> {
        let (buffer, reply) = self.call(request)?;
        Ok(reply.completes(request).then_some(buffer))
    }

    /// Drops the target's data from this machine's page cache, if I/O goes through that.
    pub(super) fn drop_page_cache(&mut self) -> EngineResult {
        if self.info().is_cached {
            self.call(self.info().command(IoOp::Cache, 0))?;
        }
        Ok(())
    }

    /// Reports why the link has failed. `during` is a request that was in flight.
    pub(super) fn report_link_error(&self, during: Option<IoRequest>) -> EarlyExit {
        let plan = &self.ctx.plan;
        let remedy = if plan.keeps_ledger {
            "if you cut the target's power, restore it and run with --verify-only and the same --ledger"
        } else if plan.target.reconnect.is_none() {
            "if the target is meant to restart during a run, add --reconnect"
        } else {
            "investigate the request below: the connection is lost every time that it is sent"
        };
        let check = match self.error() {
            Some(LinkError::Protocol(what)) => {
                failure("target/protocol", format!("the target broke its protocol: {what}"))
            }
            lost => {
                let cause = lost.map_or("the cause is unknown".to_owned(), LinkError::to_string);
                let message = format!("the connection to the target was lost: {cause}");
                failure("target/lost", message).note("next", remedy)
            }
        };
        self.report_link_failure(check, during)
    }

    /// Reports `check`, a finding that ends the use of this link.
    pub(super) fn report_link_failure(&self, check: Check, during: Option<IoRequest>) -> EarlyExit {
        let during = during.map(|request| format!("the {request}")).unwrap_or_default();
        self.ctx.report_finding(check.note("during", during), None);
        EarlyExit::Failed
    }
}
