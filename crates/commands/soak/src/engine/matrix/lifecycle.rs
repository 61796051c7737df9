//! Matrix tests that reopen the target, open an absent export or LUN, and check that the size is
//! stable.

use std::io::ErrorKind;
use std::time::Duration;

use super::TestResult;
use super::probe::MatrixProbe;
use crate::engine::{EngineResult, opening};
use crate::target::{
    GuardedBuffer, IoFeature, IoJob, IoOp, IoReply, IoRequest, LinkError, LinkPurpose, MultiConn,
    OpenError, SERVED,
};

const ONE_CLIENT: &str = "the target accepts no additional connection";

pub(super) fn geometry_stable(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let info = &probe.shared.info;
    if !probe.shared.works(IoFeature::Geometry) {
        return Ok(TestResult::Skipped("the size can be queried only by reopening the target"));
    }
    Ok(match probe.send(IoRequest::new(IoOp::Geometry, 0, 0, info.dialects[0]))?.1 {
        IoReply::Done(bytes) if bytes == info.size_bytes => TestResult::Passed,
        reply => TestResult::Failed(format!(
            "the size was {} bytes, but querying it now returns {reply}",
            info.size_bytes
        )),
    })
}

/// Evaluates a failure to open another link. A target may limit its clients, but must do so from
/// the first pass.
fn evaluate_open_error(probe: &MatrixProbe<'_, '_>, error: &OpenError) -> TestResult {
    let is_refused = match error {
        OpenError::Link(LinkError::Lost(error)) => error.kind() != ErrorKind::InvalidData,
        OpenError::Link(LinkError::Protocol(_)) => false,
        OpenError::Refused(_) | OpenError::Busy(_) => true,
    };
    if is_refused && (probe.pass == 0 || probe.shared.ctx.plan.target.reconnect.is_some()) {
        TestResult::Skipped(ONE_CLIENT)
    } else {
        TestResult::Failed(format!("the target cannot be opened again: {error}"))
    }
}

/// Opens a new link. It must report the same geometry and, if the target supports multiple
/// connections, see what the old link has just written.
pub(super) fn reopen(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (shared, window) = (probe.shared, probe.prepare_start(1)?);
    let mut link =
        match opening::open_link(shared.ctx, shared.target, LinkPurpose::Reopen, 1, Duration::ZERO)
        {
            Ok(link) => link,
            Err(error) => return Ok(evaluate_open_error(probe, &error)),
        };
    let info = link.info().clone();
    if !info.has_same_geometry(&shared.info) {
        let describe = |info: &crate::target::TargetInfo| {
            format!("{} sectors of {} bytes", info.sectors(), info.sector_bytes)
        };
        return Ok(TestResult::Failed(format!(
            "the target had {}, but has {} when it is opened again",
            describe(&shared.info),
            describe(&info)
        )));
    }
    if info.multi_conn == MultiConn::Unsupported {
        return Ok(TestResult::Passed);
    }
    let (request, mut buffer) =
        (shared.request(IoOp::Read, window, info.dialects[0]), GuardedBuffer::default());
    buffer.resize(request.buffer_len(), 0);
    let completed = shared.ctx.logs.watch("a read on a new connection", || {
        link.submit(IoJob { tag: 0, request, buffer });
        link.reap()
    });
    // Verify on the old link first, so that a lost write is not blamed on the new link.
    probe.queue.transfer(IoOp::Read, window)?;
    Ok(match completed {
        Some((job, IoReply::Done(_)))
            if shared.verify(job.buffer.bytes(), window.first).is_ok() =>
        {
            TestResult::Passed
        }
        Some((_, IoReply::Done(_))) => TestResult::Failed(format!(
            "a new connection does not see the data written to {window}, although the target claims that its connections are coherent"
        )),
        Some((_, IoReply::LinkDown)) if shared.ctx.plan.target.reconnect.is_some() => {
            TestResult::Passed
        }
        other => TestResult::Failed(format!(
            "on a new connection, the {request} returned {}",
            other.map_or(IoReply::LinkDown, |(_, reply)| reply)
        )),
    })
}

/// Asks for an export or LUN that does not exist. Many NBD servers accept any export name, so for
/// NBD the reply is only pinned.
pub(super) fn bad_unit(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let shared = probe.shared;
    if !shared.info.is_remote() {
        return Ok(TestResult::Skipped("a local target has no exports or LUNs"));
    }
    probe.announce_command("request for an export or unit that does not exist");
    Ok(
        match shared.ctx.logs.watch("asking for an absent unit", || shared.target.open_absent())
        {
            Ok(Some(reply)) if reply == SERVED && shared.info.is_scsi() => TestResult::Failed(
                "the highest addressable LUN reports that it is ready. Unless that unit really exists, the target ignores the LUN field".to_owned(),
            ),
            Ok(Some(reply)) => {
                shared.ctx.pin("bad-unit", reply);
                TestResult::Passed
            }
            Ok(None) => TestResult::Skipped("the server's handshake cannot ask about an export"),
            Err(error) => evaluate_open_error(probe, &error),
        },
    )
}
