//! Matrix tests of large, zero and unaligned transfers, of read-ahead, and of adjacent writes.

use super::TestResult;
use super::probe::MatrixProbe;
use crate::LbaRange;
use crate::engine::EngineResult;
use crate::engine::io_queue::SectorIo;
use crate::engine::table::SectorContent;
use crate::target::{IoFeature, IoOp, IoReply, IoRequest, MAX_TRANSFER_BYTES};

/// Writes `count` sectors in one request, verifies them in pieces, then verifies them in one
/// request.
fn test_size(probe: &mut MatrixProbe<'_, '_>, count: u64) -> EngineResult {
    let sectors = probe.lock(LbaRange::new(probe.shared.range.first, count));
    let dialect = probe.queue.pick_dialect(probe.pass + count.ilog2() as u64, sectors);
    probe.queue.execute(SectorIo::new(IoOp::Write, sectors, dialect))?;
    probe.queue.transfer(IoOp::Read, sectors)?;
    probe.queue.execute(SectorIo::new(IoOp::Read, sectors, dialect)).map(drop)
}

/// Tests each power-of-two size from the random I/O's maximum up to the target's maximum. The first
/// pass tests all sizes, and each later pass tests one.
pub(super) fn transfer_sizes(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (limits, range) = (&probe.shared.limits, probe.shared.range);
    let (min, max) = (limits.chunk_sectors.min(range.count), limits.max_sectors.min(range.count));
    let sizes: Vec<u64> = (0..32)
        .map(|power| 1 << power)
        .filter(|count| (min..max).contains(count))
        .chain([max])
        .collect();
    let selected =
        if probe.pass == 0 { &sizes[..] } else { &sizes[probe.pass as usize % sizes.len()..][..1] };
    let result = selected.iter().try_for_each(|&count| test_size(probe, count));
    probe.queue.free_buffers();
    result.map(|()| TestResult::Passed)
}

/// Detects a stale read-ahead cache: reads sequentially, and rewrites a piece just before reading
/// it.
pub(super) fn read_ahead(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    for piece_sectors in [1, 8, probe.shared.limits.chunk_sectors]
        .map(|piece_sectors| piece_sectors.min(probe.shared.limits.chunk_sectors))
    {
        for (index, piece) in
            probe.prepare_start(6 * piece_sectors)?.chunks(piece_sectors).enumerate()
        {
            if index == 1 || index > 3 {
                probe.queue.transfer(IoOp::Write, piece)?;
            }
            probe.queue.transfer(IoOp::Read, piece)?;
        }
    }
    Ok(TestResult::Passed)
}

/// Sends adjacent small writes concurrently. A target with a racy read-modify-write loses one of
/// them.
pub(super) fn neighbours(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let depth = probe.queue.depth();
    if depth == 1 {
        return Ok(TestResult::Skipped("needs a larger -q, and a non-blocking dialect"));
    }
    for piece_sectors in
        [1, 8, 32].map(|piece_sectors| piece_sectors.min(probe.shared.limits.chunk_sectors))
    {
        let window = probe.prepare_start(32 * piece_sectors)?;
        for (dialect, _) in probe.dialects(window) {
            for burst in window.chunks(depth as u64 * piece_sectors) {
                burst.chunks(piece_sectors).try_for_each(|piece| {
                    probe.queue.submit(SectorIo::new(IoOp::Write, piece, dialect))
                })?;
                probe.queue.drain()?;
            }
            probe.queue.transfer(IoOp::Read, window)?;
        }
    }
    Ok(TestResult::Passed)
}

/// Sends one sector more than the maximum transfer. The target may refuse, or transfer it
/// correctly.
pub(super) fn over_max_transfer(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let (shared, count) = (probe.shared, probe.shared.limits.max_sectors + 1);
    if !shared.limits.is_limit_stated || shared.offset(count) > MAX_TRANSFER_BYTES.into() {
        return Ok(TestResult::Skipped(
            "needs a maximum transfer size below 32 MiB, from the target or -M, and no maxxfer quirk",
        ));
    }
    if count > shared.range.count {
        return Ok(TestResult::Skipped("the range is too small"));
    }
    let sectors = probe.prepare_start(count)?;
    for (op, name) in [(IoOp::Read, "maxxfer-over"), (IoOp::Write, "maxxfer-over-write")] {
        match probe.attempt(SectorIo::new(op, sectors, probe.queue.pick_dialect(0, sectors)))? {
            IoReply::Done(bytes) => shared
                .ctx
                .pin(name, if bytes < shared.offset(count) { "clamped" } else { "served" }),
            reply => probe.pin(name, reply),
        }
        probe.queue.transfer(IoOp::Read, sectors)?;
    }
    probe.queue.free_buffers();
    probe.queue.transfer(IoOp::Write, sectors).map(|()| TestResult::Passed)
}

/// Sends zero-length requests. They may succeed or fail, but must transfer nothing. The guard bytes
/// detect a read that does transfer data.
pub(super) fn zero_length(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    let window = probe.prepare_start(2)?;
    for (op, name) in [(IoOp::Read, "zero-length"), (IoOp::Write, "zero-length-write")] {
        for (dialect, suffix) in probe.dialects(window) {
            let request = probe.shared.request(op, LbaRange::new(window.first, 0), dialect);
            match probe.send(request)?.1 {
                IoReply::Done(bytes @ 1..) => {
                    return Ok(TestResult::Failed(format!(
                        "the {request} reported {bytes} bytes transferred"
                    )));
                }
                reply => probe.pin(&format!("{name}{suffix}"), reply),
            }
        }
    }
    probe.queue.transfer(IoOp::Read, window).map(|()| TestResult::Passed)
}

/// Sends requests for `len` bytes at offset `at` in a window of three sectors. The target may
/// refuse them, but otherwise must transfer exactly those bytes.
fn unaligned(
    probe: &mut MatrixProbe<'_, '_>,
    name: &str,
    at: usize,
    len: usize,
) -> EngineResult<TestResult> {
    let shared = probe.shared;
    if shared.info.is_scsi() {
        return Ok(TestResult::Skipped("SCSI can address only whole sectors"));
    }
    if shared.range.count < 3 || shared.limits.max_sectors < 2 {
        return Ok(TestResult::Skipped("the range is too small"));
    }
    // With a ledger, only read: a partly written sector would look like a broken promise.
    let ops: &[IoOp] = match (shared.ctx.plan.keeps_ledger, shared.works(IoFeature::Zero)) {
        (true, _) => &[IoOp::Read],
        (false, false) => &[IoOp::Read, IoOp::Write],
        (false, true) => &[IoOp::Read, IoOp::Write, IoOp::Zero],
    };
    for (dialect, suffix) in probe.dialects(shared.range) {
        for &op in ops {
            let window = probe.prepare_start(3)?;
            probe.queue.transfer(IoOp::Read, window)?;
            let Some(mut expected) = probe.queue.read_unverified(window)? else { continue };
            let request =
                IoRequest::new(op, shared.offset(window.first) + at as u64, len as u32, dialect);
            let inverse: Vec<u8> = expected[at..at + len]
                .iter()
                .map(|byte| if op == IoOp::Zero { 0 } else { !byte })
                .collect();
            let (buffer, reply) =
                probe.send_with(request, |bytes| bytes.copy_from_slice(&inverse[..bytes.len()]))?;
            let kind = if op == IoOp::Read { String::new() } else { format!("-{}", op.name()) };
            probe.pin(&format!("{name}{kind}{suffix}"), reply);
            let moved =
                if let IoReply::Done(bytes) = reply { (bytes as usize).min(len) } else { 0 };
            let mut found = expected.clone();
            if op == IoOp::Read {
                found[at..at + moved].copy_from_slice(&buffer.bytes()[..moved]);
            } else {
                expected[at..at + moved].copy_from_slice(&inverse[..moved]);
                shared.table.set_content(window, SectorContent::Unknown);
                let after =
                    probe.queue.read_unverified(window)?.filter(|_| reply != IoReply::LinkDown);
                found = after.unwrap_or_else(|| expected.clone());
                probe.queue.transfer(IoOp::Write, window)?;
            }
            if let Some(wrong) = (0..expected.len()).find(|&index| expected[index] != found[index])
            {
                let what = if op == IoOp::Read {
                    "the data is not the requested bytes"
                } else {
                    "it did not change exactly the bytes that it reported"
                };
                return Ok(TestResult::Failed(format!(
                    "the {request} returned {reply}, but {what}: byte {} is {:02x}, and should be {:02x}. A target may refuse an unaligned request instead",
                    shared.offset(window.first) + wrong as u64,
                    found[wrong],
                    expected[wrong]
                )));
            }
        }
    }
    Ok(TestResult::Passed)
}

pub(super) fn unaligned_length(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    unaligned(probe, "unaligned-length", 0, probe.shared.sector_bytes() + 101)
}

pub(super) fn unaligned_offset(probe: &mut MatrixProbe<'_, '_>) -> EngineResult<TestResult> {
    unaligned(probe, "unaligned-offset", 101, probe.shared.sector_bytes())
}
