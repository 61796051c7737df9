//! Matrix tests for `-X`: the replies to SCSI commands must agree with the results of plain I/O.
//! These tests send no SCSI command that writes.

use rustix::io::Errno;

use super::probe::TestContext;
use super::{TestResult, fail, skip};
use crate::engine::guarded_link::PREFILLS;
use crate::pattern::is_all;
use crate::target::scsi::{
    self, Cdb, INQUIRY_BYTES, InquiryData, ReadCapacity, SHORT_INQUIRY_BYTES,
};
use crate::target::{
    Completion, FeatureSupport, GuardedBuffer, IoDialect, IoFeature, IoOp, IoReply, TargetError,
};

/// The errors which mean that the driver has no `SG_IO`, or that this user may not use it.
const NO_SG_IO: [Errno; 5] =
    [Errno::NOTTY, Errno::INVAL, Errno::NOSYS, Errno::OPNOTSUPP, Errno::PERM];

/// Sends `cdb` with a buffer of `len` bytes. Skips the test if SCSI commands cannot be sent.
fn send(probe: &mut TestContext<'_>, cdb: Cdb, len: u32) -> TestResult<Completion> {
    let info = &probe.shared.info;
    if info.support(IoFeature::Scsi) != FeatureSupport::Unavailable {
        let request = info.command(IoOp::Scsi(cdb), len);
        match scsi::retry_attentions(|| probe.send(request))? {
            (_, IoReply::Failed(error)) if NO_SG_IO.into_iter().any(|errno| error.is(errno)) => {}
            completed => return Ok(completed),
        }
    }
    skip("the target does not accept SCSI commands, or this user may not send them")
}

/// The data that the command called `name` returned. Fails the test if the command failed.
fn data<'b>(name: &str, buffer: &'b GuardedBuffer, reply: IoReply) -> TestResult<&'b [u8]> {
    match reply {
        IoReply::Done(bytes) => Ok(&buffer.bytes()[..bytes as usize]),
        _ => fail(format!("{name} returned {reply}")),
    }
}

pub(super) fn inquiry(probe: &mut TestContext<'_>) -> TestResult {
    let (buffer, reply) = send(probe, Cdb::INQUIRY, INQUIRY_BYTES)?;
    let Some(inquiry) = InquiryData::parse(data("INQUIRY", &buffer, reply)?) else {
        return fail("INQUIRY returned fewer than the 36 bytes that are required");
    };
    if !inquiry.is_disk() {
        let kind = inquiry.peripheral;
        return fail(format!("INQUIRY returned the device type {kind:#04x}, which is not a disk"));
    }
    let product = format!("{} {}", inquiry.vendor, inquiry.product);
    probe.shared.ctx.pin("scsi-product", product.escape_debug());
    Ok(())
}

pub(super) fn ready(probe: &mut TestContext<'_>) -> TestResult {
    let (buffer, reply) = send(probe, Cdb::TEST_UNIT_READY, 0)?;
    data("TEST UNIT READY", &buffer, reply).map(drop)
}

pub(super) fn capacity(probe: &mut TestContext<'_>) -> TestResult {
    let sector_bytes = probe.shared.info.sector_bytes;
    let last = probe.shared.info.sectors() - 1;
    let (ten, sixteen) = (ReadCapacity::TEN, ReadCapacity::SIXTEEN);
    for (command, expected) in [(ten, last.min(u32::MAX.into())), (sixteen, last)] {
        let name = format!("READ CAPACITY ({})", command.cdb.bytes().len());
        let (buffer, reply) = send(probe, command.cdb, command.data_bytes)?;
        let is_optional = command == sixteen && last < u32::MAX.into();
        if is_optional && reply.error().is_some_and(TargetError::is_invalid) {
            continue;
        }
        let Some((found, bytes)) = command.parse(data(&name, &buffer, reply)?) else {
            return fail(format!("{name} returned too little data"));
        };
        if (found, bytes) != (expected, sector_bytes) {
            return fail(format!(
                "{name} returned last sector {found} and sector size {bytes}, but should return {expected} and {sector_bytes}"
            ));
        }
    }
    Ok(())
}

pub(super) fn read(probe: &mut TestContext<'_>) -> TestResult {
    let shared = probe.shared;
    let window = probe.prepare_start(shared.limits.chunk_sectors.min(4))?;
    probe.queue.flush()?;
    probe.queue.verify(window)?;
    let len = shared.offset(window.count) as u32;
    for dialect in [IoDialect::Scsi10, IoDialect::Scsi16] {
        let cdb = Cdb::transfer(Cdb::READ, dialect, false, window);
        let name = format!("READ ({}) of {window}", cdb.bytes().len());
        let (buffer, reply) = send(probe, cdb, len)?;
        // A unit is required to support only one of READ (10) and READ (16).
        if reply.error().is_some_and(TargetError::is_unsupported) {
            shared.ctx.pin(&format!("scsi-read{}", cdb.bytes().len()), reply);
            continue;
        }
        let data = data(&name, &buffer, reply)?;
        if data.len() != len as usize || shared.verify(data, window.first).is_err() {
            return fail(format!("{name} returned different data from a plain read"));
        }
    }
    Ok(())
}

/// A unit must not return more than a command's allocation length, even if the buffer is larger.
pub(super) fn short_buffer(probe: &mut TestContext<'_>) -> TestResult {
    let name = format!("an INQUIRY for {SHORT_INQUIRY_BYTES} bytes");
    let (buffer, reply) = send(probe, Cdb::SHORT_INQUIRY, INQUIRY_BYTES)?;
    data(&name, &buffer, reply)?;
    // A driver may copy back its whole bounce buffer, so zeros are acceptable too.
    let rest = &buffer.bytes()[SHORT_INQUIRY_BYTES..];
    if !is_all(rest, PREFILLS[0]) && !is_all(rest, 0) {
        return fail(format!("{name} returned more"));
    }
    Ok(())
}

/// Requires the command called `name` to have failed with ILLEGAL REQUEST, and pins its sense code.
fn require_illegal_request(probe: &TestContext<'_>, name: &str, reply: IoReply) -> TestResult {
    match reply {
        IoReply::Failed(TargetError::Sense(sense)) if sense.is_illegal() => {
            probe.pin(probe.name, reply);
            Ok(())
        }
        IoReply::Done(_) => fail(format!("{name} succeeded, but should fail with ILLEGAL REQUEST")),
        _ => fail(format!("{name} returned {reply}, but should fail with ILLEGAL REQUEST")),
    }
}

pub(super) fn bad_field(probe: &mut TestContext<'_>) -> TestResult {
    let (_, reply) = send(probe, Cdb::BAD_INQUIRY, INQUIRY_BYTES)?;
    // Widely used devices ignore this field, and that harms no host.
    if let IoReply::Done(_) = reply {
        probe.shared.ctx.pin(probe.name, "ignored");
        return Ok(());
    }
    require_illegal_request(probe, "an INQUIRY with a page code and no EVPD", reply)
}

pub(super) fn bad_opcode(probe: &mut TestContext<'_>) -> TestResult {
    let (_, reply) = send(probe, Cdb::RESERVED, 0)?;
    require_illegal_request(probe, "the reserved operation code 1Fh", reply)
}
