//! Looks into a wrong read, and writes its report.

use brownout_base::{Check, Status};

use super::Step;
use super::classify::{Case, Diagnosis};
use super::journal::listing;
use super::lane::{Lane, Order};
use super::port::PREFILLS;
use super::table::{Content, Expected};
use crate::Sectors;
use crate::pattern::{Header, Origin};
use crate::target::{Buffer, Op};

const SHOWN_BYTES: usize = 16;
/// The header's words that say which write it came from, which nobody need remember.
const ORIGIN_BYTES: std::ops::Range<usize> = 40..64;

/// A read with a wrong sector in it.
pub(super) struct Suspect {
    pub(super) order: Order,
    pub(super) serial: u64,
    pub(super) bytes: Buffer,
    /// The first that is wrong.
    pub(super) sector: u64,
    pub(super) expected: Expected,
}

/// What `bytes` say of themselves.
pub(super) fn claim(bytes: &[u8], run: u64) -> String {
    let Some(Header { run: theirs, seed, sector, generation, origin }) = Header::read(bytes) else {
        return "nothing: it has no whole header".to_owned();
    };
    let whose =
        if theirs == run { String::new() } else { format!(", in another run, with seed {seed}") };
    let write = format!(
        "request {} on lane {}, of {} bytes",
        origin.serial,
        origin.lane,
        origin.sectors.count * bytes.len() as u64
    );
    format!("sector {sector}, generation {generation}, from {write}{whose}")
}

/// The first bytes that differ from `ideal`, as each read gave them.
fn differences(ideal: &[u8], first: &[u8], second: Option<&[u8]>) -> Vec<String> {
    let all = (0..ideal.len()).filter(|&at| ideal[at] != first[at]);
    let mut places: Vec<usize> =
        all.clone().filter(|at| !ORIGIN_BYTES.contains(at)).take(SHOWN_BYTES).collect();
    if places.is_empty() {
        places.extend(all.take(SHOWN_BYTES));
    }
    let row = |label: &str, cell: &dyn Fn(usize) -> String| {
        format!(
            "{label:<20}{}",
            places.iter().map(|&at| format!("{:>5}", cell(at))).collect::<String>()
        )
    };
    let bytes = |label: &str, bytes: &[u8]| row(label, &|at| format!("{:02x}", bytes[at]));
    let again = second
        .map_or("the second read failed".to_owned(), |second| bytes("read 2, over 5a", second));
    vec![
        row("byte", &|at| at.to_string()),
        bytes("expected", ideal),
        bytes("read 1, over a5", first),
        again,
    ]
}

/// The writes that the sectors around `sector` came from, and that covered it too. One that was `wrong` itself is no witness.
fn witnesses(lane: &mut Lane<'_>, sector: u64, wrong: &[u64]) -> Step<Vec<Origin>> {
    let (world, mut found) = (lane.world, Vec::new());
    let reach = world.shape.usual.min(256);
    let around =
        Sectors::new(sector.saturating_sub(reach), 2 * reach + 1).within(world.range.numbers());
    // Others may be writing these. A header that is whole is true all the same.
    for part in around.chunks(reach.div_ceil(2)) {
        let Some(buffer) =
            lane.port.fetch(world.request(Op::Read, part, lane.dialect(0, part)), PREFILLS[0])?
        else {
            continue;
        };
        let neighbours = buffer
            .bytes()
            .chunks(world.sector_bytes())
            .zip(part.numbers())
            .filter(|&(_, other)| wrong.binary_search(&other).is_err());
        let origins = neighbours
            .filter_map(|(bytes, other)| Some(world.pattern.intact(bytes, other)?.origin));
        found.extend(origins.filter(|origin| origin.sectors.contains(sector)));
    }
    Ok(found)
}

/// Reports `suspect`, and stops expecting anything of its wrong sectors. The lane is idle, and holds their stripes.
pub(super) fn investigate(lane: &mut Lane<'_>, suspect: &Suspect) -> Step {
    let Suspect { order, serial, sector, expected, .. } = *suspect;
    let (world, alone) = (lane.world, Sectors::new(sector, 1));
    let (place, request) =
        (world.place(alone), world.request(Op::Read, order.sectors, order.dialect));
    let records = world.desk.journals.last();
    let last_change =
        records.iter().rfind(|record| record.request.op.alters() && record.touches(&place));
    let second = lane.port.fetch(request, PREFILLS[1])?;
    let single = lane.port.fetch(world.request(Op::Read, alone, order.dialect), PREFILLS[0])?;
    let part = world.offset(sector - order.sectors.first) as usize
        ..world.offset(sector + 1 - order.sectors.first) as usize;
    let (found, second) =
        (&suspect.bytes.bytes()[part.clone()], second.as_ref().map(|buffer| &buffer.bytes()[part]));
    let is_right = |bytes: &[u8]| world.is_right(bytes, sector, expected);
    let read = suspect.bytes.bytes().chunks(world.sector_bytes()).zip(order.sectors.numbers());
    let is_wrong = |&(bytes, other): &(&[u8], u64)| {
        other == sector || !world.is_right(bytes, other, world.table.expected(other))
    };
    let wrong: Vec<u64> = read.filter(is_wrong).map(|(_, other)| other).collect();
    let case = Case {
        pattern: &world.pattern,
        sector,
        expected,
        found,
        is_right_alone: single.is_some_and(|buffer| is_right(buffer.bytes())),
        witnesses: &witnesses(lane, sector, &wrong)?,
        last_change: last_change.map(|record| record.serial),
    };
    wrong.iter().for_each(|&other| world.table.mark(Sectors::new(other, 1), Content::Unknown));
    let Diagnosis { class, what, cause } = case.diagnose();
    let message = format!("{}: sector {sector} {what}", class.title());
    let mut check = Check::new(format!("data/{}", class.name()), Status::Fail, message);
    wrong.iter().for_each(|&other| world.desk.mark(world.place(Sectors::new(other, 1)), &check.id));
    check.detail.excerpt = differences(&case.ideal(), found, second);
    let again = match second {
        Some(second) if is_right(second) => {
            "it is right. A wrong read that does not repeat is still a failure"
        }
        Some(second) if second == found => "it is wrong in the same way",
        Some(_) => "it is wrong in another way",
        None => "it fails",
    };
    let due = match expected.content {
        Content::Zero => "zeros".to_owned(),
        _ => format!("sector {sector}, generation {}", expected.generation),
    };
    let from = last_change
        .map(|record| format!(", from request {} on lane {}", record.serial, record.lane));
    let check = check
        .note("likely cause", cause)
        .note("expected", due + &from.unwrap_or_default())
        .note("it claims", claim(found, world.pattern.run))
        .note(
            "read by",
            format!(
                "request {serial}, the {request}: {} of its {} sectors are wrong",
                wrong.len(),
                order.sectors.count
            ),
        )
        .note("read again", again)
        .note(
            "guard bytes",
            if suspect.bytes.trespass().is_some() { "changed" } else { "untouched" },
        );
    // The list ends where the looking began.
    let check = check.note("seen in", lane.activity);
    lane.failures += u32::from(world.desk.find_with(check, || listing(&records, Some(place))));
    Ok(())
}
