//! Opens the target, decides how it may be used, and asks the user before anything is written.

use std::time::{Duration, Instant};

use super::desk::Desk;
use super::port::{PREFILLS, Port};
use super::table::Table;
use super::{Step, matrix};
use crate::message::{Message, Question};
use crate::quirks::Effects;
use crate::sectors::size;
use crate::signature::{START_BYTES, recognise};
use crate::target::{
    Dialect, Facts, Feature, Link, MOST_TRANSFER_BYTES, Op, OpenError, Purpose, Request, Sharing,
    Target,
};
use crate::{Error, Sectors};

const USUAL_TRANSFER_BYTES: u32 = 128 << 10;
/// The largest that is tried on a target that states no limit.
const UNSTATED_TRANSFER_BYTES: u32 = 4 << 20;
const MOST_IN_FLIGHT: usize = 4096;
const MOST_BLOCKING_LANES: usize = 4;
/// What a lane needs beside its buffers.
const LANE_BYTES: u64 = 2 << 20;
const RETRY_EVERY: Duration = Duration::from_millis(100);

/// The limits that the options, the quirks and the target add up to.
pub(super) struct Shape {
    /// The most sectors in a request of the traffic.
    pub(super) usual: u64,
    /// The most in any request that must work.
    pub(super) largest: u64,
    /// Whether `largest` is a limit that the user or the target stated, and that may be probed.
    pub(super) is_limit_stated: bool,
    /// How far past a page's start a buffer may be.
    pub(super) shifts: Vec<usize>,
    /// The depth of each lane.
    pub(super) lanes: Vec<usize>,
}

/// The dialects of a link that may be used for the range.
pub(super) fn dialects(desk: &Desk, facts: &Facts) -> Vec<Dialect> {
    let is_usable = |dialect: &Dialect| {
        desk.plan.allows(*dialect) && desk.effects().skips(dialect.name()).is_none()
    };
    facts.dialects.iter().copied().filter(is_usable).collect()
}

/// A request of a blocking dialect needs a thread to itself, so such a worker has several lanes.
fn lanes(desk: &Desk, facts: &Facts, dialects: &[Dialect]) -> Vec<usize> {
    let (load, most) = (&desk.plan.load, desk.effects().most_in_flight().unwrap_or(usize::MAX));
    let workers = load.workers.min(most);
    let depth = load.depth.min(most / workers);
    let blocking = match dialects.iter().filter(|dialect| dialect.blocks()).count() {
        0 => 0,
        all if all == dialects.len() => depth,
        _ => (depth / 2).min(MOST_BLOCKING_LANES),
    };
    // The first lane has the matrix, which needs requests in flight together.
    let deep = Some(depth - blocking).filter(|&rest| rest > 0);
    let worker = deep.into_iter().chain(std::iter::repeat_n(1, blocking));
    match facts.sharing {
        Sharing::OneLink => vec![workers * depth],
        Sharing::Links => worker.collect::<Vec<usize>>().repeat(workers),
    }
}

impl Shape {
    pub(super) fn new(desk: &Desk, facts: &Facts) -> Result<Self, Error> {
        let (range, sector_bytes) = (desk.plan.range, facts.sector_bytes);
        if range.end() > facts.sectors() {
            return Err(Error::Range { range, sectors: facts.sectors(), sector_bytes });
        }
        let (given, quirk) =
            (desk.plan.load.most_transfer_bytes, desk.effects().most_transfer_bytes());
        let stated = [given, quirk, facts.most_transfer_bytes].into_iter().flatten().min();
        let most = stated.unwrap_or(UNSTATED_TRANSFER_BYTES).min(MOST_TRANSFER_BYTES);
        if most < sector_bytes {
            return Err(Error::Transfer { most, sector_bytes });
        }
        let usable = dialects(desk, facts);
        if !usable.iter().any(|dialect| dialect.reaches(range.end() - 1, 1)) {
            let names: Vec<&str> = facts.dialects.iter().map(|dialect| dialect.name()).collect();
            return Err(Error::NoDialect(names.join(", ")));
        }
        let unit =
            facts.alignment.map_or(4096, |unit| unit.max(desk.effects().alignment().unwrap_or(1)));
        let shifts = [0, 0, 0, 1, 2, 4, 512, 4096 - 512, 4096 - unit.min(4096)];
        Ok(Self {
            usual: (most.min(given.unwrap_or(USUAL_TRANSFER_BYTES)) / sector_bytes).into(),
            largest: (most / sector_bytes).into(),
            is_limit_stated: stated.is_some() && quirk.is_none(),
            shifts: shifts.into_iter().filter(|shift| shift % unit == 0).collect(),
            lanes: lanes(desk, facts, &usable),
        })
    }

    /// Refuses a run that this machine has no room for.
    pub(super) fn require_memory(&self, desk: &Desk, facts: &Facts) -> Result<(), Error> {
        let (sectors, sector_bytes) = (desk.plan.range.count, u64::from(facts.sector_bytes));
        let cells = sectors
            .saturating_add(sectors / desk.plan.load.stripe)
            .saturating_mul(Table::SECTOR_BYTES);
        // A network link holds a copy of what it has yet to send.
        let buffers = self
            .lanes
            .iter()
            .map(|&depth| LANE_BYTES + 2 * depth as u64 * self.usual * sector_bytes);
        let needed_mib =
            cells.saturating_add(buffers.sum::<u64>() + 3 * self.largest * sector_bytes) >> 20;
        let meminfo = std::fs::read_to_string("/proc/meminfo")?;
        let free_kib = meminfo.lines().find_map(|line| {
            line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
        });
        match free_kib.map(|kib| kib >> 10) {
            Some(free_mib) if needed_mib > free_mib => Err(Error::Memory { needed_mib, free_mib }),
            _ => Ok(()),
        }
    }
}

/// Makes a link, trying again for as long as `patience`.
pub(super) fn open(
    desk: &Desk,
    target: &dyn Target,
    purpose: Purpose,
    depth: usize,
    patience: Duration,
) -> Result<Box<dyn Link>, OpenError> {
    let started = Instant::now();
    loop {
        match desk.journals.errand("opening the target", || target.open(purpose, depth)) {
            Err(_) if started.elapsed() < patience => std::thread::sleep(RETRY_EVERY),
            opened => return opened,
        }
    }
}

/// The depth that the first link is made with, before it is known how many links there can be.
pub(super) fn whole_depth(desk: &Desk) -> usize {
    desk.plan.load.workers * desk.plan.load.depth
}

/// Opens the first link, says what the target is, and applies the quirks.
pub(super) fn first_port(desk: &'static Desk, target: &dyn Target) -> Result<Port, Error> {
    let (plan, depth) = (&desk.plan, whole_depth(desk));
    if depth > MOST_IN_FLIGHT {
        return Err(Error::TooDeep(depth));
    }
    let connect = || {
        open(desk, target, Purpose::Lane(0), depth, plan.reach.reconnect.unwrap_or_default())
            .map_err(|cause| Error::Open { name: plan.reach.name.clone(), cause })
    };
    let mut link = connect()?;
    let (facts, identity) = (link.facts(), &link.facts().identity);
    let geometry = format!(
        "{} sectors of {} bytes ({})",
        facts.sectors(),
        facts.sector_bytes,
        size(facts.size_bytes)
    );
    desk.note("target", format!("{}: {}, {geometry}", plan.reach.name, facts.kind));
    let numbers = format!("version={} revision={}", identity.version, identity.revision);
    desk.note("identity", format!("name={} {numbers} id={:?}", identity.name, identity.id));
    let known: Vec<&str> = (Feature::ALL.map(Feature::name).into_iter())
        .chain(Dialect::ALL.map(Dialect::name))
        .chain(["read", "write", "unknown", "abort", "eject", "payload", "announcement"])
        .chain(matrix::names())
        .chain(super::classify::Class::ALL.map(super::classify::Class::name))
        .collect();
    desk.effects.get_or_init(|| {
        Effects::of(&plan.quirks, &plan.forced, identity, &known, |line| desk.note("quirk", line))
    });
    let skipped =
        Dialect::ALL.into_iter().filter(|dialect| desk.effects().skips(dialect.name()).is_some());
    if target.avoid(&skipped.collect::<Vec<Dialect>>()) && dialects(desk, facts).is_empty() {
        drop(link);
        link = connect()?;
    }
    Ok(Port::new(desk, 0, link, depth))
}

/// What is found where a volume would begin if it began at `first`.
fn signatures(port: &mut Port, shape: &Shape, first: u64) -> Step<String> {
    let (facts, mut start) = (port.facts().clone(), Vec::new());
    let sector_bytes = u64::from(facts.sector_bytes);
    for part in Sectors::new(first, START_BYTES / sector_bytes)
        .within(0..facts.sectors())
        .chunks(shape.usual)
    {
        let read = Request::new(
            Op::Read,
            part.first * sector_bytes,
            (part.count * sector_bytes) as u32,
            facts.dialects[0],
        );
        match port.fetch(read, PREFILLS[0])? {
            Some(buffer) => start.extend_from_slice(buffer.bytes()),
            None if port.breach().is_some() => return Err(port.report_breach(Some(read))),
            None => return Ok("something that cannot be read".to_owned()),
        }
    }
    Ok(Some(recognise(&start).join(" and "))
        .filter(|found| !found.is_empty())
        .unwrap_or("no known signature".to_owned()))
}

/// Returns only if the range may be destroyed.
pub(super) fn confirm(desk: &Desk, port: &mut Port, shape: &Shape) -> Step {
    let (range, facts) = (desk.plan.range, port.facts().clone());
    let bytes = |sectors: u64| sectors * u64::from(facts.sector_bytes);
    if facts.is_read_only {
        return Err(Error::ReadOnly.into());
    }
    let edges = [range.first, range.end()].into_iter().filter(|&edge| edge != facts.sectors());
    let page = brownout_sys::page_bytes();
    if facts.is_cached && !facts.is_file && edges.into_iter().any(|edge| bytes(edge) % page != 0) {
        return Err(Error::RangeInPage(page).into());
    }
    let mut found = format!("The target starts with {}.", signatures(port, shape, 0)?);
    if range.first > 0 {
        found += &format!(" The range starts with {}.", signatures(port, shape, range.first)?);
    }
    let warning = format!(
        "{range} ({}) of {}.\n{found}\nA faulty device may misplace a write, and so damage data outside the range too.",
        size(bytes(range.count)),
        desk.plan.reach.name
    );
    desk.outlet.ask(Question::Confirm(warning));
    desk.outlet.tell(&Message::Identity(facts.identity));
    Ok(())
}
