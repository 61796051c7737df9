//! Matrix tests of the device's last sector, the 32-bit boundaries, and offsets past the end.

use super::probe::TestContext;
use super::{TestResult, fail, skip_if};
use crate::LbaRange;
use crate::engine::aliases::{self, BOUNDARIES};
use crate::engine::table::SectorContent;
use crate::target::{IoFeature, IoOp, IoReply, IoRequest};

/// In each dialect, writes and verifies those `sectors` that are in the range, then reads all.
fn test_in_each_dialect(probe: &mut TestContext<'_>, sectors: LbaRange) -> TestResult {
    let in_range = probe.lock(sectors);
    for dialect in probe.dialects(sectors) {
        if in_range.count > 0 {
            probe.round_trip(in_range, dialect, 1)?;
        }
        let request = probe.shared.info.request(IoOp::Read, sectors, dialect);
        let (_, reply) = probe.send(request)?;
        if !reply.completes(request) {
            return fail(format!("the {request} is within the device, but returned {reply}"));
        }
    }
    Ok(())
}

pub(super) fn last_sector(probe: &mut TestContext<'_>) -> TestResult {
    test_in_each_dialect(probe, LbaRange::one(probe.shared.info.sectors() - 1))
}

pub(super) fn boundary<const WHICH: usize>(probe: &mut TestContext<'_>) -> TestResult {
    let shared = probe.shared;
    let boundary = BOUNDARIES[WHICH] / shared.offset(1);
    skip_if(shared.info.sectors() <= boundary, "the target ends before that boundary")?;
    for (before, count) in [(1, 1), (0, 1), (1, 2), (3, 8), (7, 8)] {
        if count <= shared.limits.chunk_sectors {
            let sectors = LbaRange::new(boundary - before, count);
            test_in_each_dialect(probe, sectors.clip(0..shared.info.sectors()))?;
        }
    }
    if !shared.range.contains(boundary - 1) || !shared.range.contains(boundary) {
        let reason = "the range does not span the boundary, so only reads are tested across it";
        shared.ctx.skip(&format!("matrix/{}-write", probe.queue.activity), reason);
    }
    Ok(aliases::check_sample(probe.queue, boundary, false)?)
}

pub(super) fn aliases(probe: &mut TestContext<'_>) -> TestResult {
    let range = probe.shared.range;
    let sector = range.first + probe.pass.wrapping_mul(0x9e37_79b9_7f4a_7c15) % range.count;
    Ok(aliases::check_sample(probe.queue, sector, false)?)
}

/// Fails if a SCSI unit did not refuse a request past its end. SCSI requires CHECK CONDITION there.
fn require_scsi_refusal(probe: &TestContext<'_>, request: IoRequest, reply: IoReply) -> TestResult {
    let is_wrong = match reply {
        IoReply::Done(_) => true,
        IoReply::LinkDown => !probe.shared.may_reconnect(),
        _ => false,
    };
    if is_wrong && probe.shared.info.is_scsi() {
        return fail(format!(
            "the {request} reaches past the end and returned {reply}, but SCSI requires sense data"
        ));
    }
    Ok(())
}

/// Sends `op` for `sectors`, which extend past the device's end. The target may refuse, or transfer
/// the part that exists and report that length.
fn send_past_end(
    probe: &mut TestContext<'_>,
    pin: &str,
    op: IoOp,
    sectors: LbaRange,
) -> TestResult {
    let shared = probe.shared;
    let size = shared.info.size_bytes;
    let in_range = probe.lock(sectors);
    for dialect in probe.dialects(sectors) {
        let request = shared.info.request(op, sectors, dialect);
        let (buffer, reply) = probe.send(request)?;
        if op.modifies_data() && in_range.count > 0 {
            shared.table.set_content(in_range, SectorContent::Unknown);
            probe.queue.write(in_range)?;
        }
        let bytes = reply.bytes();
        if bytes > size.saturating_sub(request.offset) {
            let what =
                if op == IoOp::Read { "returned data from" } else { "was silently accepted" };
            return fail(format!(
                "the {request} {what} past the end: it reported {bytes} bytes transferred, but the device ends at byte {size}"
            ));
        }
        if op == IoOp::Read {
            let data = &buffer.bytes()[..bytes.min(shared.offset(in_range.count)) as usize];
            if shared.verify(data, sectors.first).is_err() {
                return fail(format!(
                    "the {request} was shortened to the device's end, and returned wrong data"
                ));
            }
        }
        let pin = format!("{pin}.{dialect}");
        if bytes > 0 {
            // Pin a word, not the length: a fingerprint must not depend on the device's size.
            shared.ctx.pin(&pin, "clamped");
        } else {
            probe.pin(&pin, reply);
        }
        require_scsi_refusal(probe, request, reply)?;
    }
    Ok(())
}

/// Two invalid ranges: the first sector past the device's end, and a range that straddles the end.
fn past_end_ranges(probe: &TestContext<'_>) -> [LbaRange; 2] {
    let info = &probe.shared.info;
    let beyond = info.size_bytes.div_ceil(info.sector_bytes.into());
    [LbaRange::one(beyond), LbaRange::new(info.sectors() - 1, beyond + 2 - info.sectors())]
}

pub(super) fn past_end(probe: &mut TestContext<'_>) -> TestResult {
    send_past_end(probe, "past-end", IoOp::Read, past_end_ranges(probe)[0])
}

pub(super) fn straddle(probe: &mut TestContext<'_>) -> TestResult {
    send_past_end(probe, "straddle", IoOp::Read, past_end_ranges(probe)[1])
}

/// Sends each of `ops` just past the device's end and, if the range reaches the end, across it.
fn modify_past_end(probe: &mut TestContext<'_>, ops: &[IoOp]) -> TestResult {
    let shared = probe.shared;
    skip_if(shared.info.is_file, "a write past its end would make a file grow")?;
    let reason = "needs a range that is the whole device, or --write-past-end";
    skip_if(!shared.may_write_past_end(), reason)?;
    skip_if(shared.ctx.plan.keeps_ledger, "it could leave data that the ledger does not record")?;
    skip_if(ops.is_empty(), "the target has neither discard nor zeroing")?;
    let [beyond, across] = past_end_ranges(probe);
    for &op in ops {
        send_past_end(probe, &format!("past-end-{}", op.name()), op, beyond)?;
        if shared.info.byte_range(shared.range).end == shared.info.size_bytes {
            send_past_end(probe, &format!("straddle-{}", op.name()), op, across)?;
        }
    }
    Ok(())
}

pub(super) fn past_end_write(probe: &mut TestContext<'_>) -> TestResult {
    modify_past_end(probe, &[IoOp::Write])
}

pub(super) fn past_end_discard(probe: &mut TestContext<'_>) -> TestResult {
    let ops = [(IoFeature::Discard, IoOp::Discard), (IoFeature::Zero, IoOp::Zero)].into_iter();
    let ops: Vec<IoOp> =
        ops.filter(|&(feature, _)| probe.shared.works(feature)).map(|(_, op)| op).collect();
    modify_past_end(probe, &ops)
}

/// Reads `count` sectors at `offset`, which is far past the end.
fn read_far(probe: &mut TestContext<'_>, pin: &str, offset: u64, count: u64) -> TestResult {
    let shared = probe.shared;
    for dialect in probe.dialects(LbaRange::new(offset / shared.offset(1), count)) {
        let request = IoRequest::new(IoOp::Read, offset, shared.offset(count) as u32, dialect);
        let (_, reply) = probe.send(request)?;
        if let IoReply::Done(bytes @ 1..) = reply {
            let why = "the offset's high bits are ignored, or a bounds check overflows";
            return fail(format!(
                "the {request}, at {offset:#x}, is far past the end but returned {bytes} bytes: {why}"
            ));
        }
        require_scsi_refusal(probe, request, reply)?;
        probe.pin(&format!("{pin}.{dialect}"), reply);
    }
    Ok(())
}

pub(super) fn high_word(probe: &mut TestContext<'_>) -> TestResult {
    let shared = probe.shared;
    for bit in [32, 32 + shared.info.sector_bytes.ilog2(), 48, 62] {
        let offset = shared.offset(shared.range.first) + (1 << bit);
        if (shared.info.size_bytes..1 << 63).contains(&offset) {
            read_far(probe, "high-word", offset, 1)?;
        }
    }
    Ok(())
}

/// Reads at an offset so large that offset plus length wraps around 64 bits to the device's start.
pub(super) fn overflow(probe: &mut TestContext<'_>) -> TestResult {
    read_far(probe, "offset-overflow", probe.shared.offset(1).wrapping_neg(), 2)
}
