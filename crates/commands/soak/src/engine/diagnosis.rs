//! Investigates a read that returned wrong data, by reading again, and writes the finding.

use brownout_base::{Check, Status};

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
    let Some(SectorHeader { run_id: header_run_id, seed, sector, generation, origin }) =
        SectorHeader::parse(bytes)
    else {
        return "nothing: the sector has no valid header".to_owned();
    };
    let whose = if header_run_id == run_id {
        String::new()
    } else {
        format!(", in another run, with seed {seed}")
    };
    let write = format!(
        "request {} on queue {}, of {} bytes",
        origin.serial,
        origin.queue,
        origin.sectors.count * bytes.len() as u64
    );
    format!("sector {sector}, generation {generation}, from {write}{whose}")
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
        format!(
            "{label:<20}{}",
            offsets.iter().map(|&at| format!("{:>5}", cell(at))).collect::<String>()
        )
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
    queue: &mut IoQueue<'_>,
    sector: u64,
    wrong: &[u64],
) -> EngineResult<Vec<WriteOrigin>> {
    let (shared, mut found) = (queue.shared, Vec::new());
    let radius = shared.limits.chunk_sectors.min(256);
    let around =
        LbaRange::new(sector.saturating_sub(radius), 2 * radius + 1).clip(shared.range.numbers());
    // Other queues may be writing these sectors, but an intact sector still describes a real write.
    for part in around.chunks(radius.div_ceil(2)) {
        let Some(buffer) = queue
            .link
            .try_read(shared.request(IoOp::Read, part, queue.pick_dialect(0, part)), PREFILLS[0])?
        else {
            continue;
        };
        let neighbours = buffer
            .bytes()
            .chunks(shared.sector_bytes())
            .zip(part.numbers())
            .filter(|&(_, other)| wrong.binary_search(&other).is_err());
        let origins = neighbours
            .filter_map(|(bytes, other)| Some(shared.pattern.verify(bytes, other)?.origin));
        found.extend(origins.filter(|origin| origin.sectors.contains(sector)));
    }
    Ok(found)
}

/// Reports `bad_read`, and marks its wrong sectors as unknown so that they are not reported again.
/// `queue` must be idle, and must still hold the read's stripe locks.
pub(super) fn investigate(queue: &mut IoQueue<'_>, bad_read: &BadRead) -> EngineResult {
    let BadRead { io, serial, sector, expected, .. } = *bad_read;
    let (shared, one_sector) = (queue.shared, LbaRange::new(sector, 1));
    let (byte_range, request) =
        (shared.byte_range(one_sector), shared.request(IoOp::Read, io.sectors, io.dialect));
    let records = shared.ctx.logs.recent();
    let last_change = records
        .iter()
        .rfind(|record| record.request.op.modifies_data() && record.overlaps(&byte_range));
    let second = queue.link.try_read(request, PREFILLS[1])?;
    let single =
        queue.link.try_read(shared.request(IoOp::Read, one_sector, io.dialect), PREFILLS[0])?;
    let part = shared.offset(sector - io.sectors.first) as usize
        ..shared.offset(sector + 1 - io.sectors.first) as usize;
    let (found, second) = (
        &bad_read.bytes.bytes()[part.clone()],
        second.as_ref().map(|buffer| &buffer.bytes()[part]),
    );
    let is_correct = |bytes: &[u8]| shared.is_correct(bytes, sector, expected);
    let read = bad_read.bytes.bytes().chunks(shared.sector_bytes()).zip(io.sectors.numbers());
    let is_wrong = |&(bytes, other): &(&[u8], u64)| {
        other == sector || !shared.is_correct(bytes, other, shared.table.expected(other))
    };
    let wrong: Vec<u64> = read.filter(is_wrong).map(|(_, other)| other).collect();
    let bad_sector = BadSector {
        pattern: &shared.pattern,
        sector,
        expected,
        found,
        is_correct_alone: single.is_some_and(|buffer| is_correct(buffer.bytes())),
        covering_writes: &covering_writes(queue, sector, &wrong)?,
        last_change: last_change.map(|record| record.serial),
    };
    wrong.iter().for_each(|&other| {
        shared.table.set_content(LbaRange::new(other, 1), SectorContent::Unknown)
    });
    let SectorDiagnosis { kind, symptom, cause } = bad_sector.diagnose();
    let message = format!("{}: sector {sector} {symptom}", kind.title());
    let mut check = Check::new(format!("data/{}", kind.name()), Status::Fail, message);
    wrong.iter().for_each(|&other| {
        shared.ctx.mark_bad(shared.byte_range(LbaRange::new(other, 1)), &check.id)
    });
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
    let check = check
        .note("likely cause", cause)
        .note("expected", expected_text + &from.unwrap_or_default())
        .note("it claims", describe_header(found, shared.pattern.run_id))
        .note(
            "read by",
            format!(
                "request {serial}, the {request}: {} of its {} sectors are wrong",
                wrong.len(),
                io.sectors.count
            ),
        )
        .note("read again", again)
        .note(
            "guard bytes",
            if bad_read.bytes.overrun().is_some() { "changed" } else { "untouched" },
        );
    // `records` was taken earlier, so the list omits the reads of this investigation.
    let check = check.note("seen in", queue.activity);
    queue.failures += u32::from(
        shared.ctx.report_finding_with(check, || format_requests(&records, Some(byte_range))),
    );
    Ok(())
}
