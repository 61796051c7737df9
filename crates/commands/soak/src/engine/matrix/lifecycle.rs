//! Matrix tests of reopening the target, opening an absent export or LUN, and a stable size.

use std::io::ErrorKind;
use std::time::Duration;

use super::probe::TestContext;
use super::{TestResult, TestStop, fail, skip, skip_if};
use crate::target::{AbsentUnitReply, IoFeature, IoOp, IoReply, LinkError, LinkPurpose, OpenError};

pub(super) fn geometry_stable(probe: &mut TestContext<'_>) -> TestResult {
    let reason = "the size can be queried only by reopening the target";
    skip_if(!probe.shared.works(IoFeature::Geometry), reason)?;
    let size = probe.shared.info.size_bytes;
    let (_, reply) = probe.send(probe.shared.info.command(IoOp::Geometry, 0))?;
    if reply != IoReply::Done(size) {
        return fail(format!("the size was {size} bytes, but querying it now returns {reply}"));
    }
    Ok(())
}

/// Evaluates a failure to open another link. A target may limit its clients, but must do so from
/// the first pass.
fn evaluate_open_error(probe: &TestContext<'_>, error: &OpenError) -> TestStop {
    let is_refused = match error {
        OpenError::Link(LinkError::Lost(error)) => error.kind() != ErrorKind::InvalidData,
        OpenError::Link(LinkError::Protocol(_)) => false,
        OpenError::Refused(_) | OpenError::Busy(_) => true,
    };
    if is_refused && (probe.pass == 0 || probe.shared.may_reconnect()) {
        TestStop::Skipped("the target accepts no additional connection")
    } else {
        TestStop::Failed(format!("the target cannot be opened again: {error}"))
    }
}

/// Opens a new link. It must report the same geometry and, if the target supports multiple
/// connections, see what the old link has just written.
pub(super) fn reopen(probe: &mut TestContext<'_>) -> TestResult {
    let shared = probe.shared;
    let window = probe.prepare_start(1)?;
    let link = shared.ctx.open_link(LinkPurpose::Reopen, 1, Duration::ZERO);
    let mut link = link.map_err(|error| evaluate_open_error(probe, &error))?;
    if !link.info().has_same_geometry(&shared.info) {
        let (old, new) = (shared.info.geometry(), link.info().geometry());
        return fail(format!("the target had {old}, but has {new} when it is opened again"));
    }
    if !link.info().has_multi_conn {
        return Ok(());
    }
    let request = link.info().read(window);
    let (buffer, reply) =
        shared.ctx.logs.watch("a read on a new connection", || link.call(request));
    // Verify on the old link first, so that a lost write is not blamed on the new link.
    probe.queue.verify(window)?;
    match reply {
        IoReply::Done(_) if shared.verify(buffer.bytes(), window.first).is_ok() => Ok(()),
        IoReply::Done(_) => fail(format!(
            "a new connection does not see the data written to {window}, although the target claims that its connections are coherent"
        )),
        IoReply::LinkDown if shared.may_reconnect() => Ok(()),
        _ => fail(format!("on a new connection, the {request} returned {reply}")),
    }
}

/// Asks for an export or LUN that does not exist. Many NBD servers accept any export name, so for
/// NBD the reply is only pinned.
pub(super) fn bad_unit(probe: &mut TestContext<'_>) -> TestResult {
    let ctx = probe.shared.ctx;
    skip_if(!probe.shared.info.is_remote(), "a local target has no exports or LUNs")?;
    probe.announce_command("request for an export or unit that does not exist");
    let reply = ctx.logs.watch("asking for an absent unit", || ctx.target.open_absent());
    match reply.map_err(|error| evaluate_open_error(probe, &error))? {
        AbsentUnitReply::CannotAsk => {
            return skip("the server's handshake cannot ask about an export");
        }
        AbsentUnitReply::Served if probe.shared.info.is_scsi() => {
            return fail(
                "the highest addressable LUN reports that it is ready. Unless that unit really exists, the target ignores the LUN field",
            );
        }
        AbsentUnitReply::Served => ctx.pin("bad-unit", "served"),
        AbsentUnitReply::Refused(error) => ctx.pin("bad-unit", error),
    }
    Ok(())
}
