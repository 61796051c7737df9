//! Matrix tests for `-X`: the replies to SCSI commands must agree with the results of plain I/O.
//! These tests send no SCSI command that writes.

use rustix::io::Errno;

use super::TestResult;
use super::probe::MatrixProbe;
use crate::engine::EngineResult;
use crate::engine::guarded_link::PREFILLS;
use crate::pattern::is_all;
use crate::target::scsi::{self, Cdb, INQUIRY_BYTES, InquiryData};
use crate::target::{FeatureSupport, IoFeature, IoOp, IoReply, IoRequest, TargetError};

const MAX_ATTENTIONS: usize = 8;

/// The data that a SCSI command returned, or the reply with which it failed.
type ScsiResult = Result<Vec<u8>, IoReply>;

/// Sends `cdb` with a buffer of `len` bytes. Returns the result and the whole buffer, or `None` if
/// SCSI commands cannot be sent to this target.
fn run_command(
    probe: &mut MatrixProbe<'_, '_>,
    cdb: Cdb,
    len: u32,
) -> EngineResult<Option<(ScsiResult, Vec<u8>)>> {
    if probe.shared.info.support(IoFeature::Scsi) == FeatureSupport::Unavailable {
        return Ok(None);
    }
    let (request, mut attentions) =
        (IoRequest::new(IoOp::Scsi(cdb), 0, len, probe.shared.info.dialects[0]), 0);
    loop {
        let (buffer, reply) = probe.send(request)?;
        let result = match reply {
            IoReply::Failed(TargetError::Sense(sense))
                if sense.is_attention() && attentions < MAX_ATTENTIONS =>
            {
                attentions += 1;
                continue;
            }
            // The driver has no SG_IO, or this user may not use it.
            IoReply::Failed(error)
                if [Errno::NOTTY, Errno::INVAL, Errno::NOSYS, Errno::OPNOTSUPP, Errno::PERM]
                    .into_iter()
                    .any(|errno| error.is(errno)) =>
            {
                return Ok(None);
            }
            IoReply::Done(bytes) => Ok(buffer.bytes()[..bytes as usize].to_vec()),
            other => Err(other),
        };
        return Ok(Some((result, buffer.bytes().to_vec())));
    }
}

/// Sends `cdb`, and fails the test if `find_fault` returns a message about the result.
fn check_command(
    probe: &mut MatrixProbe<'_, '_>,
    cdb: Cdb,
    len: u32,
    find_fault: impl FnOnce(ScsiResult, &[u8]) -> Option<String>,
) -> EngineResult<TestResult> {
    Ok(match run_command(probe, cdb, len)? {
        Some((result, buffer)) => {
            find_fault(result, &buffer).map_or(TestResult::Passed, TestResult::Failed)
        }
        None => TestResult::Skipped(
            "the target does not accept SCSI commands, or this user may not send them",
        ),
    })
}

pub(super) fn inquiry(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let ctx = probe.shared.ctx;
    check_command(probe, Cdb::INQUIRY, INQUIRY_BYTES, |result, _| {
        match result.map(|data| InquiryData::parse(&data)) {
            Ok(Some(inquiry)) if inquiry.is_disk() => {
                ctx.pin(
                    "scsi-product",
                    format!("{} {}", inquiry.vendor, inquiry.product).escape_debug(),
                );
                None
            }
            Ok(Some(inquiry)) => Some(format!(
                "INQUIRY returned the device type {:#04x}, which is not a disk",
                inquiry.peripheral
            )),
            Ok(None) => {
                Some("INQUIRY returned fewer than the 36 bytes that are required".to_owned())
            }
            Err(reply) => Some(format!("INQUIRY returned {reply}")),
        }
    })
}

pub(super) fn ready(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    check_command(probe, Cdb::TEST_UNIT_READY, 0, |result, _| {
        result.err().map(|reply| format!("TEST UNIT READY returned {reply}"))
    })
}

pub(super) fn capacity(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (info, mut test_result) = (&probe.shared.info, TestResult::Passed);
    let (last, is_large) = (info.sectors() - 1, info.sectors() > u32::MAX.into());
    for (cdb, len, width, expected) in [
        (Cdb::READ_CAPACITY_10, 8, 4, last.min(u32::MAX.into())),
        (Cdb::READ_CAPACITY_16, 32, 8, last),
    ] {
        let name = format!("READ CAPACITY ({})", cdb.bytes().len());
        test_result = check_command(probe, cdb, len, |result, _| {
            match result.map(|data| scsi::parse_capacity(&data, width)) {
                Ok(Some(found)) if found == (expected, info.sector_bytes) => None,
                Ok(Some((found, bytes))) => Some(format!(
                    "{name} returned last sector {found} and sector size {bytes}, but should return {expected} and {}",
                    info.sector_bytes
                )),
                Ok(None) => Some(format!("{name} returned too little data")),
                Err(IoReply::Failed(error)) if width == 8 && !is_large && error.is_invalid() => {
                    None
                }
                Err(reply) => Some(format!("{name} returned {reply}")),
            }
        })?;
        if !matches!(test_result, TestResult::Passed) {
            break;
        }
    }
    Ok(test_result)
}

pub(super) fn read(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (shared, mut test_result) = (probe.shared, TestResult::Passed);
    let window = probe.prepare_start(shared.limits.chunk_sectors.min(4))?;
    probe.queue.flush()?;
    probe.queue.transfer(IoOp::Read, window)?;
    for wants_ten in [true, false] {
        let (cdb, len) = (
            Cdb::transfer(Cdb::READ, wants_ten, false, window.first, window.count as u32),
            shared.offset(window.count),
        );
        let name = format!("READ ({}) of {window}", cdb.bytes().len());
        test_result = check_command(probe, cdb, len as u32, |result, _| match result {
            Ok(data) if data.len() as u64 == len && shared.verify(&data, window.first).is_ok() => {
                None
            }
            Ok(_) => Some(format!("{name} returned different data from a plain read")),
            // A unit is required to support only one of READ (10) and READ (16).
            Err(IoReply::Failed(error)) if error.is_unsupported() => {
                shared.ctx.pin(&format!("scsi-read{}", cdb.bytes().len()), error);
                None
            }
            Err(reply) => Some(format!("{name} returned {reply}")),
        })?;
        if !matches!(test_result, TestResult::Passed) {
            break;
        }
    }
    Ok(test_result)
}

/// A unit must not return more than a command's allocation length, even if the buffer is larger.
pub(super) fn short_buffer(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    check_command(probe, Cdb::SHORT_INQUIRY, INQUIRY_BYTES, |result, buffer| {
        // A driver may copy back its whole bounce buffer, so zeros are acceptable too.
        let rest = &buffer[scsi::SHORT_INQUIRY_BYTES..];
        match result {
            Ok(_) if is_all(rest, PREFILLS[0]) || is_all(rest, 0) => None,
            Ok(_) => {
                Some(format!("an INQUIRY for {} bytes returned more", scsi::SHORT_INQUIRY_BYTES))
            }
            Err(reply) => {
                Some(format!("an INQUIRY for {} bytes returned {reply}", scsi::SHORT_INQUIRY_BYTES))
            }
        }
    })
}

fn require_illegal_request(
    probe: &mut MatrixProbe<'_, '_>,
    pin: &str,
    what: &str,
    cdb: Cdb,
    len: u32,
) -> EngineResult<TestResult> {
    let ctx = probe.shared.ctx;
    check_command(probe, cdb, len, |result, _| match result {
        Err(IoReply::Failed(TargetError::Sense(sense))) if sense.is_illegal() => {
            ctx.pin(pin, sense);
            None
        }
        Err(reply) => {
            Some(format!("{what} returned {reply}, but should fail with ILLEGAL REQUEST"))
        }
        // Widely used devices ignore this field, and that harms no host.
        Ok(_) if cdb == Cdb::BAD_INQUIRY => {
            ctx.pin(pin, "ignored");
            None
        }
        Ok(_) => Some(format!("{what} succeeded, but should fail with ILLEGAL REQUEST")),
    })
}

pub(super) fn bad_field(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    require_illegal_request(
        probe,
        "scsi-bad-field",
        "an INQUIRY with a page code and no EVPD",
        Cdb::BAD_INQUIRY,
        INQUIRY_BYTES,
    )
}

pub(super) fn bad_opcode(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    require_illegal_request(
        probe,
        "scsi-bad-opcode",
        "the reserved operation code 1Fh",
        Cdb::RESERVED,
        0,
    )
}
