//! Matrix tests of the device's last sector, the 32-bit boundaries, and offsets past the end.

use super::TestResult;
use super::probe::MatrixProbe;
use crate::LbaRange;
use crate::engine::EngineResult;
use crate::engine::aliases::{self, BOUNDARIES};
use crate::engine::io_queue::SectorIo;
use crate::engine::table::SectorContent;
use crate::target::{IoFeature, IoOp, IoReply, IoRequest};

const SKIPPED_FOR_LEDGER: &str = "it could leave data that the ledger does not record";

/// In each dialect, writes and verifies the part of `sectors` inside the range, then reads them
/// all.
fn test_in_each_dialect(
    probe: &mut MatrixProbe<'_, '_>,
    sectors: LbaRange,
) -> EngineResult<TestResult> {
    let in_range = probe.lock(sectors);
    for (dialect, _) in probe.dialects(sectors) {
        if in_range.count > 0 {
            probe.queue.execute(SectorIo::new(IoOp::Write, in_range, dialect))?;
            in_range.chunks(1).try_for_each(|one| probe.queue.transfer(IoOp::Read, one))?;
            probe.queue.execute(SectorIo::new(IoOp::Read, in_range, dialect))?;
        }
        let request = probe.shared.request(IoOp::Read, sectors, dialect);
        let (_, reply) = probe.send(request)?;
        if reply != IoReply::Done(request.len.into()) {
            return Ok(TestResult::Failed(format!(
                "the {request} is within the device, but returned {reply}"
            )));
        }
    }
    Ok(TestResult::Passed)
}

pub(super) fn last_sector(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    test_in_each_dialect(probe, LbaRange::new(probe.shared.info.sectors() - 1, 1))
}

pub(super) fn boundary<const WHICH: usize>(
    probe: &mut MatrixProbe<'_, '_>,
) -> EngineResult<TestResult> {
    let (shared, boundary) = (probe.shared, BOUNDARIES[WHICH] / probe.shared.offset(1));
    if shared.info.sectors() <= boundary {
        return Ok(TestResult::Skipped("the target ends before that boundary"));
    }
    let straddling = [(1, 1), (0, 1), (1, 2), (3, 8), (7, 8)]
        .map(|(before, count)| LbaRange::new(boundary - before, count));
    for sectors in
        straddling.into_iter().filter(|sectors| sectors.count <= shared.limits.chunk_sectors)
    {
        if let failed @ TestResult::Failed(_) =
            test_in_each_dialect(probe, sectors.clip(0..shared.info.sectors()))?
        {
            return Ok(failed);
        }
    }
    if !shared.range.contains(boundary - 1) || !shared.range.contains(boundary) {
        shared.ctx.skip(
            format!("matrix/{}-write", probe.queue.activity),
            "the range does not span the boundary, so only reads are tested across it",
        );
    }
    aliases::check_sample(probe.queue, boundary, false).map(|()| TestResult::Passed)
}

pub(super) fn aliases(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let range = probe.shared.range;
    let sector = range.first + probe.pass.wrapping_mul(0x9e37_79b9_7f4a_7c15) % range.count;
    aliases::check_sample(probe.queue, sector, false).map(|()| TestResult::Passed)
}

/// Fails if a SCSI unit did not refuse a request past its end. SCSI requires CHECK CONDITION there.
fn require_scsi_refusal(
    probe: &MatrixProbe<'_, '_>,
    request: IoRequest,
    reply: IoReply,
) -> Option<TestResult> {
    let is_wrong = match reply {
        IoReply::Done(_) => true,
        IoReply::LinkDown => probe.shared.ctx.plan.target.reconnect.is_none(),
        _ => false,
    };
    (is_wrong && probe.shared.info.is_scsi()).then(|| {
        TestResult::Failed(format!(
            "the {request} reaches past the end and returned {reply}, but SCSI requires sense data"
        ))
    })
}

/// Sends `op` for `sectors`, which extend past the device's end. The target may refuse, or transfer
/// the part that exists and report that length.
fn send_past_end(
    probe: &mut MatrixProbe<'_, '_>,
    pin: &str,
    op: IoOp,
    sectors: LbaRange,
) -> EngineResult<TestResult> {
    let (shared, in_range) = (probe.shared, probe.lock(sectors));
    for (dialect, suffix) in probe.dialects(sectors) {
        let request = shared.request(op, sectors, dialect);
        let (buffer, reply) = probe.send(request)?;
        let (existing_bytes, first) =
            (shared.info.size_bytes.saturating_sub(request.offset), sectors.first);
        if op.modifies_data() && in_range.count > 0 {
            shared.table.set_content(in_range, SectorContent::Unknown);
            probe.queue.transfer(IoOp::Write, in_range)?;
        }
        match reply {
            IoReply::Done(bytes) if bytes > existing_bytes => {
                let what =
                    if op == IoOp::Read { "returned data from" } else { "was silently accepted" };
                let size = shared.info.size_bytes;
                return Ok(TestResult::Failed(format!(
                    "the {request} {what} past the end: it reported {bytes} bytes transferred, but the device ends at byte {size}"
                )));
            }
            IoReply::Done(bytes)
                if op == IoOp::Read
                    && in_range.count > 0
                    && shared
                        .verify(
                            &buffer.bytes()[..bytes.min(shared.offset(in_range.count)) as usize],
                            first,
                        )
                        .is_err() =>
            {
                return Ok(TestResult::Failed(format!(
                    "the {request} was shortened to the device's end, and returned wrong data"
                )));
            }
            // Pin a word, not the length: a fingerprint must not depend on the device's size.
            IoReply::Done(1..) => shared.ctx.pin(&format!("{pin}{suffix}"), "clamped"),
            _ => probe.pin(&format!("{pin}{suffix}"), reply),
        }
        if let Some(failed) = require_scsi_refusal(probe, request, reply) {
            return Ok(failed);
        }
    }
    Ok(TestResult::Passed)
}

/// Two invalid ranges: the first sector past the device's end, and a range that straddles the end.
fn past_end_ranges(probe: &MatrixProbe<'_, '_>) -> [LbaRange; 2] {
    let info = &probe.shared.info;
    let beyond = info.size_bytes.div_ceil(info.sector_bytes.into());
    [LbaRange::new(beyond, 1), LbaRange::new(info.sectors() - 1, beyond + 2 - info.sectors())]
}

pub(super) fn past_end(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    send_past_end(probe, "past-end", IoOp::Read, past_end_ranges(probe)[0])
}

pub(super) fn straddle(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    send_past_end(probe, "straddle", IoOp::Read, past_end_ranges(probe)[1])
}

/// Sends each of `ops` just past the device's end and, if the range reaches the end, across it.
fn modify_past_end(probe: &mut MatrixProbe<'_, '_>, ops: &[IoOp]) -> EngineResult<TestResult> {
    let shared = probe.shared;
    if shared.info.is_file {
        return Ok(TestResult::Skipped("a write past its end would make a file grow"));
    }
    if !shared.may_write_past_end() {
        return Ok(TestResult::Skipped(
            "needs a range that is the whole device, or --write-past-end",
        ));
    }
    let reaches_end = shared.byte_range(shared.range).end == shared.info.size_bytes;
    let names = if reaches_end { &["past-end", "straddle"][..] } else { &["past-end"] };
    if probe.shared.ctx.plan.keeps_ledger {
        return Ok(TestResult::Skipped(SKIPPED_FOR_LEDGER));
    }
    for &op in ops {
        for (name, sectors) in names.iter().zip(past_end_ranges(probe)) {
            if let failed @ TestResult::Failed(_) =
                send_past_end(probe, &format!("{name}-{}", op.name()), op, sectors)?
            {
                return Ok(failed);
            }
        }
    }
    Ok(if ops.is_empty() {
        TestResult::Skipped("the target has neither discard nor zeroing")
    } else {
        TestResult::Passed
    })
}

pub(super) fn past_end_write(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    modify_past_end(probe, &[IoOp::Write])
}

pub(super) fn past_end_discard(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let ops = [(IoFeature::Discard, IoOp::Discard), (IoFeature::Zero, IoOp::Zero)].into_iter();
    let ops: Vec<IoOp> =
        ops.filter(|&(feature, _)| probe.shared.works(feature)).map(|(_, op)| op).collect();
    modify_past_end(probe, &ops)
}

/// Reads `count` sectors at `offset`, which is far past the end.
fn read_far_past_end(
    probe: &mut MatrixProbe<'_, '_>,
    pin: &str,
    offset: u64,
    count: u64,
) -> EngineResult<TestResult> {
    let shared = probe.shared;
    for (dialect, suffix) in probe.dialects(LbaRange::new(offset / shared.offset(1), count)) {
        let request = IoRequest::new(IoOp::Read, offset, shared.offset(count) as u32, dialect);
        match probe.send(request)?.1 {
            IoReply::Done(bytes @ 1..) => {
                let why = "the offset's high bits are ignored, or a bounds check overflows";
                return Ok(TestResult::Failed(format!(
                    "the {request}, at {offset:#x}, is far past the end but returned {bytes} bytes: {why}"
                )));
            }
            reply => match require_scsi_refusal(probe, request, reply) {
                Some(failed) => return Ok(failed),
                None => probe.pin(&format!("{pin}{suffix}"), reply),
            },
        }
    }
    Ok(TestResult::Passed)
}

pub(super) fn high_word(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (shared, start) = (probe.shared, probe.shared.offset(probe.shared.range.first));
    let bits = [32, 32 + shared.info.sector_bytes.ilog2(), 48, 62].into_iter();
    for offset in bits
        .map(|bit| start + (1 << bit))
        .filter(|&offset| offset >= shared.info.size_bytes && offset < 1 << 63)
    {
        if let failed @ TestResult::Failed(_) = read_far_past_end(probe, "high-word", offset, 1)? {
            return Ok(failed);
        }
    }
    Ok(TestResult::Passed)
}

/// Reads at an offset so large that offset plus length wraps around 64 bits to the device's start.
pub(super) fn overflow(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    read_far_past_end(probe, "offset-overflow", probe.shared.offset(1).wrapping_neg(), 2)
}
