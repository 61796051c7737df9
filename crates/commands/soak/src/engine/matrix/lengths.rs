//! Matrix tests of large, zero and unaligned transfers, of read-ahead, and of adjacent writes.

use super::probe::TestContext;
use super::{TestResult, fail, skip_if};
use crate::LbaRange;
use crate::engine::io_queue::SectorIo;
use crate::engine::table::SectorContent;
use crate::target::{IoFeature, IoOp, IoReply, IoRequest, MAX_TRANSFER_BYTES};

/// Tests each power-of-two size from the random I/O's maximum up to the target's maximum. The first
/// pass tests all sizes, and each later pass tests one. Each size is written in one request, then
/// verified in pieces and in one request.
pub(super) fn transfer_sizes(probe: &mut TestContext<'_>) -> TestResult {
    let range = probe.shared.range;
    let min = probe.shared.limits.chunk_sectors.min(range.count);
    let max = probe.shared.limits.max_sectors.min(range.count);
    let powers = (0..32).map(|power| 1 << power).filter(|count| (min..max).contains(count));
    let mut sizes: Vec<u64> = powers.chain([max]).collect();
    if probe.pass > 0 {
        sizes = vec![sizes[probe.pass as usize % sizes.len()]];
    }
    for count in sizes {
        let sectors = probe.lock(LbaRange::new(range.first, count));
        let dialect = probe.queue.pick_dialect(probe.pass + u64::from(count.ilog2()), sectors);
        probe.round_trip(sectors, dialect, probe.shared.limits.chunk_sectors)?;
    }
    probe.queue.free_buffers();
    Ok(())
}

/// Detects a stale read-ahead cache, by rewriting sectors just ahead of a sequential reader.
pub(super) fn read_ahead(probe: &mut TestContext<'_>) -> TestResult {
    let chunk = probe.shared.limits.chunk_sectors;
    for size in [1, chunk.min(8), chunk] {
        for (index, piece) in probe.prepare_start(6 * size)?.chunks(size).enumerate() {
            if index == 1 || index > 3 {
                probe.queue.write(piece)?;
            }
            probe.queue.verify(piece)?;
        }
    }
    Ok(())
}

/// Sends adjacent small writes concurrently, one of which a racy read-modify-write would lose.
pub(super) fn neighbours(probe: &mut TestContext<'_>) -> TestResult {
    let depth = probe.queue.depth() as u64;
    skip_if(depth == 1, "needs a larger -q, and a non-blocking dialect")?;
    for size in [1, 8, 32].map(|size| probe.shared.limits.chunk_sectors.min(size)) {
        let window = probe.prepare_start(32 * size)?;
        for dialect in probe.dialects(window) {
            for burst in window.chunks(depth * size) {
                for piece in burst.chunks(size) {
                    probe.queue.submit(SectorIo::new(IoOp::Write, piece, dialect))?;
                }
                probe.queue.drain()?;
            }
            probe.queue.verify(window)?;
        }
    }
    Ok(())
}

/// Sends one sector more than the maximum transfer. The target must refuse it or get it right.
pub(super) fn over_max_transfer(probe: &mut TestContext<'_>) -> TestResult {
    let shared = probe.shared;
    let count = shared.limits.max_sectors + 1;
    skip_if(
        !shared.limits.is_limit_stated || shared.offset(count) > MAX_TRANSFER_BYTES.into(),
        "needs a maximum transfer size below 32 MiB, from the target or -M, and no maxxfer quirk",
    )?;
    skip_if(count > shared.range.count, "the range is too small")?;
    let sectors = probe.prepare_start(count)?;
    for (op, name) in [(IoOp::Read, "maxxfer-over"), (IoOp::Write, "maxxfer-over-write")] {
        match probe.attempt(probe.queue.io(op, sectors))? {
            IoReply::Done(bytes) if bytes < shared.offset(count) => shared.ctx.pin(name, "clamped"),
            IoReply::Done(_) => shared.ctx.pin(name, "served"),
            reply => probe.pin(name, reply),
        }
        probe.queue.verify(sectors)?;
    }
    probe.queue.free_buffers();
    Ok(probe.queue.write(sectors)?)
}

/// Sends zero-length requests. They may succeed or fail, but must transfer nothing. The guard bytes
/// detect a read that does transfer data.
pub(super) fn zero_length(probe: &mut TestContext<'_>) -> TestResult {
    let window = probe.prepare_start(2)?;
    for (op, name) in [(IoOp::Read, "zero-length"), (IoOp::Write, "zero-length-write")] {
        for dialect in probe.dialects(window) {
            let request = probe.shared.info.request(op, LbaRange::new(window.first, 0), dialect);
            let (_, reply) = probe.send(request)?;
            if let IoReply::Done(bytes @ 1..) = reply {
                return fail(format!("the {request} reported {bytes} bytes transferred"));
            }
            probe.pin(&format!("{name}.{dialect}"), reply);
        }
    }
    Ok(probe.queue.verify(window)?)
}

/// Sends requests for `len` bytes at offset `at` in a window of three sectors. The target may
/// refuse them, but otherwise must transfer exactly those bytes.
fn unaligned(probe: &mut TestContext<'_>, name: &str, at: usize, len: usize) -> TestResult {
    let shared = probe.shared;
    skip_if(shared.info.is_scsi(), "SCSI can address only whole sectors")?;
    skip_if(shared.range.count < 3 || shared.limits.max_sectors < 2, "the range is too small")?;
    // With a ledger, only read: a partly written sector would look like a broken promise.
    let ops: &[IoOp] = match (shared.ctx.plan.keeps_ledger, shared.works(IoFeature::Zero)) {
        (true, _) => &[IoOp::Read],
        (false, false) => &[IoOp::Read, IoOp::Write],
        (false, true) => &[IoOp::Read, IoOp::Write, IoOp::Zero],
    };
    for dialect in probe.dialects(shared.range) {
        for &op in ops {
            let window = probe.prepare_start(3)?;
            probe.queue.verify(window)?;
            let Some(mut expected) = probe.queue.read_unverified(window)? else { continue };
            let start = shared.offset(window.first);
            let request = IoRequest::new(op, start + at as u64, len as u32, dialect);
            let invert = |byte: &u8| if op == IoOp::Zero { 0 } else { !byte };
            let new_data: Vec<u8> = expected[at..at + len].iter().map(invert).collect();
            let (buffer, reply) = probe
                .send_with(request, |bytes| bytes.copy_from_slice(&new_data[..bytes.len()]))?;
            let kind = if op == IoOp::Read { String::new() } else { format!("-{}", op.name()) };
            probe.pin(&format!("{name}{kind}.{dialect}"), reply);
            let moved = (reply.bytes() as usize).min(len);
            let mut found = expected.clone();
            let problem = if op == IoOp::Read {
                found[at..at + moved].copy_from_slice(&buffer.bytes()[..moved]);
                "the data is not the requested bytes"
            } else {
                expected[at..at + moved].copy_from_slice(&new_data[..moved]);
                shared.table.set_content(window, SectorContent::Unknown);
                let after = probe.queue.read_unverified(window)?;
                found = after.filter(|_| reply != IoReply::LinkDown).unwrap_or(expected.clone());
                probe.queue.write(window)?;
                "it did not change exactly the bytes that it reported"
            };
            if let Some(at) = (0..expected.len()).find(|&at| expected[at] != found[at]) {
                let (byte, found, expected) = (start + at as u64, found[at], expected[at]);
                return fail(format!(
                    "the {request} returned {reply}, but {problem}: byte {byte} is {found:02x}, and should be {expected:02x}. A target may refuse an unaligned request instead"
                ));
            }
        }
    }
    Ok(())
}

pub(super) fn unaligned_length(probe: &mut TestContext<'_>) -> TestResult {
    unaligned(probe, "unaligned-length", 0, probe.shared.sector_bytes() + 101)
}

pub(super) fn unaligned_offset(probe: &mut TestContext<'_>) -> TestResult {
    unaligned(probe, "unaligned-offset", 101, probe.shared.sector_bytes())
}
