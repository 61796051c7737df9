//! Investigates a read that returned wrong data, by reading again, and writes the finding.

use super::EngineResult;
use super::classify::{BadSector, SectorDiagnosis};
use super::guarded_link::PREFILLS;
use super::io_queue::{IoQueue, SectorIo};
use super::request_log::format_requests;
use super::table::{ExpectedSector, SectorContent};
use crate::LbaRange;
use crate::pattern::{SectorHeader, WriteOrigin};
use crate::target::{GuardedBuffer, IoOp};

const SHOWN_BYTES: usize = 16;
/// The header bytes that identify the write. The table does not record them, so a difference there
/// is shown only if nothing else differs.
const ORIGIN_BYTES: std::ops::Range<usize> = 40..64;

/// A completed read in which at least one sector holds the wrong data.
pub(super) struct BadRead {
    pub(super) io: SectorIo,
    pub(super) serial: u64,
    pub(super) bytes: GuardedBuffer,
    /// The first wrong sector.
    pub(super) sector: u64,
    pub(super) expected: ExpectedSector,
}

/// Describes the header at the start of `bytes`, for a report.
pub(super) fn describe_header(bytes: &[u8], run_id: u64) -> String {
    let Some(header) = SectorHeader::parse(bytes) else {
        return "nothing: the sector has no valid header".to_owned();
    };
    let SectorHeader { seed, sector, generation, origin, .. } = header;
    let WriteOrigin { serial, queue, sectors } = origin;
    let len = sectors.count * bytes.len() as u64;
    let mut text = format!(
        "sector {sector}, generation {generation}, from request {serial} on queue {queue}, of {len} bytes"
    );
    if header.run_id != run_id {
        text += &format!(", in another run, with seed {seed}");
    }
    text
}

/// A table of the first bytes that differ from `correct`, with their values in both reads.
fn diff_table(correct: &[u8], first: &[u8], second: Option<&[u8]>) -> Vec<String> {
    let all = (0..correct.len()).filter(|&at| correct[at] != first[at]);
    let mut offsets: Vec<usize> =
        all.clone().filter(|at| !ORIGIN_BYTES.contains(at)).take(SHOWN_BYTES).collect();
    if offsets.is_empty() {
        offsets.extend(all.take(SHOWN_BYTES));
    }
    let row = |label: &str, cell: &dyn Fn(usize) -> String| {
        let cells: String = offsets.iter().map(|&at| format!("{:>5}", cell(at))).collect();
        format!("{label:<20}{cells}")
    };
    let bytes = |label: &str, bytes: &[u8]| row(label, &|at| format!("{:02x}", bytes[at]));
    let again = second
        .map_or("the second read failed".to_owned(), |second| bytes("read 2, over 5a", second));
    vec![
        row("byte", &|at| at.to_string()),
        bytes("expected", correct),
        bytes("read 1, over a5", first),
        again,
    ]
}

/// Finds the writes that covered `sector`, from the headers of its neighbours. The neighbours
/// listed in `wrong` are not trusted.
fn covering_writes(
    queue: &mut IoQueue,
    sector: u64,
    wrong: &[u64],
) -> EngineResult<Vec<WriteOrigin>> {
    let (shared, mut found) = (queue.shared, Vec::new());
    let radius = shared.limits.chunk_sectors.min(256);
    let around =
        LbaRange::new(sector.saturating_sub(radius), 2 * radius + 1).clip(shared.range.numbers());
    // Other queues may be writing these sectors, but an intact sector still describes a real write.
    for part in around.chunks(radius.div_ceil(2)) {
        let Some(buffer) = queue.link.try_read(queue.request(IoOp::Read, part))? else { continue };
        for (bytes, neighbour) in shared.info.split(buffer.bytes(), part) {
            if wrong.binary_search(&neighbour).is_err()
                && let Some(header) = shared.pattern.verify(bytes, neighbour)
                && header.origin.sectors.contains(sector)
            {
                found.push(header.origin);
            }
        }
    }
    Ok(found)
}

/// Reports `bad_read`, and marks its wrong sectors as unknown so that they are not reported again.
/// `queue` must be idle, and must still hold the read's stripe locks.
pub(super) fn investigate(queue: &mut IoQueue, bad_read: &BadRead) -> EngineResult {
    let BadRead { io, serial, sector, expected, .. } = *bad_read;
    let shared = queue.shared;
    let byte_range = shared.info.byte_range(LbaRange::one(sector));
    let request = shared.info.request(IoOp::Read, io.sectors, io.dialect);
    // Take the log now, so that it omits the reads of this investigation.
    let records = shared.ctx.logs.recent();
    let last_change =
        records.iter().rfind(|it| it.request.op.modifies_data() && it.overlaps(&byte_range));
    let (second, reply) = queue.link.call_with(request, |bytes| bytes.fill(PREFILLS[1]))?;
    let alone =
        queue.link.try_read(shared.info.request(IoOp::Read, LbaRange::one(sector), io.dialect))?;
    let start = shared.offset(sector - io.sectors.first) as usize;
    let found = &bad_read.bytes.bytes()[start..][..shared.sector_bytes()];
    let second = reply.completes(request).then(|| &second.bytes()[start..][..found.len()]);
    let is_correct = |bytes: &[u8]| shared.is_correct(bytes, sector, expected);
    let mut wrong = Vec::new();
    for (bytes, other) in shared.info.split(bad_read.bytes.bytes(), io.sectors) {
        if other == sector || !shared.is_correct(bytes, other, shared.table.expected(other)) {
            wrong.push(other);
        }
    }
    let bad_sector = BadSector {
        is_correct_alone: alone.is_some_and(|buffer| is_correct(buffer.bytes())),
        covering_writes: &covering_writes(queue, sector, &wrong)?,
        last_change: last_change.map(|record| record.serial),
        ..BadSector::new(&shared.pattern, sector, expected, found)
    };
    let SectorDiagnosis { kind, symptom, cause } = bad_sector.diagnose();
    let mut check = kind.failure(&format!("sector {sector} {symptom}"));
    for &other in &wrong {
        shared.table.set_content(LbaRange::one(other), SectorContent::Unknown);
        shared.ctx.mark_bad(shared.info.byte_range(LbaRange::one(other)), &check.id);
    }
    check.detail.excerpt = diff_table(&bad_sector.expected_bytes(), found, second);
    let again = match second {
        Some(second) if is_correct(second) => {
            "the data is correct. A wrong read that does not repeat is still a failure"
        }
        Some(second) if second == found => "the data is wrong in the same way",
        Some(_) => "the data is wrong in a different way",
        None => "the read fails",
    };
    let expected_text = match expected.content {
        SectorContent::Zero => "zeros".to_owned(),
        _ => format!("sector {sector}, generation {}", expected.generation),
    };
    let from = last_change
        .map(|record| format!(", from request {} on queue {}", record.serial, record.queue));
    let how_many = format!("{} of its {} sectors are wrong", wrong.len(), io.sectors.count);
    let guards = if bad_read.bytes.overrun().is_some() { "changed" } else { "untouched" };
    let check = check
        .note("likely cause", cause)
        .note("expected", expected_text + &from.unwrap_or_default())
        .note("it claims", describe_header(found, shared.pattern.run_id))
        .note("read by", format!("request {serial}, the {request}: {how_many}"))
        .note("read again", again)
        .note("guard bytes", guards)
        .note("seen in", queue.activity);
    let operations = || format_requests(&records, Some(byte_range));
    queue.failures += u32::from(shared.ctx.report_finding_with(check, operations));
    Ok(())
}
