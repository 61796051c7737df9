//! The run from start to end: fill, audit, soak, final audit.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use brownout_base::{Check, Status, WarningKind, counted};

use super::desk::Desk;
use super::lane::{Lane, Order};
use super::matrix::{self, Matrix};
use super::opening::{self, Shape};
use super::port::Port;
use super::traffic::{Duties, Traffic};
use super::world::World;
use super::{Halt, Step, aliases, control, free_space, media, monitor, power_cut};
use crate::fingerprint::{Fingerprint, SECTOR_PIN};
use crate::ledger::Heading;
use crate::message::{Message, Question};
use crate::sectors::size;
use crate::target::{Breach, Feature, Op, OpenError, Purpose, Sharing, Support, Target};
use crate::{Dialect, Error, Sectors, locked};

/// The fill flushes this often, so that no one flush has enough to do to look like a hang.
const FLUSH_EVERY_BYTES: u64 = 32 << 20;
/// How many failures an audit goes on after, in each lane. Later ones may be of another class.
const AUDIT_PATIENCE: u32 = 16;

/// Has each lane do `work` on a thread of its own. An error outranks a failure, which has been reported.
fn together<'w>(
    lanes: &mut [Lane<'w>],
    activity: &'static str,
    patience: u32,
    work: impl Fn(&mut Lane<'w>) -> Step + Sync,
) -> Step {
    let ends = std::thread::scope(|scope| {
        let threads = lanes.iter_mut().filter(|lane| lane.port.breach().is_none()).map(|lane| {
            (lane.activity, lane.patience, lane.failures) = (activity, patience, 0);
            std::thread::Builder::new().spawn_scoped(scope, || {
                match lane.wake().and_then(|()| work(lane)) {
                    Ok(()) if lane.failures > 0 => Err(Halt::Failed),
                    // The other lanes might wait for ever for the stripes that this one holds.
                    Err(Halt::Error(error)) => {
                        lane.world.desk.outlet.tell(&Message::Finished(Err(error.to_string())));
                        Err(Halt::Failed)
                    }
                    end => end,
                }
            })
        });
        let threads: Vec<_> = threads.collect();
        let join = |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, Step>>| {
            thread.map_err(Error::from)?.join().unwrap_or(Err(Halt::Failed))
        };
        threads.into_iter().map(join).collect::<Vec<Step>>()
    });
    lanes.iter_mut().for_each(|lane| (lane.patience, lane.failures) = (0, 0));
    if ends.is_empty() { Err(Halt::Failed) } else { ends.into_iter().collect() }
}

/// Writes or verifies `sectors` in order, with every lane's queue full.
fn sweep(lanes: &mut [Lane<'_>], op: Op, sectors: Sectors, activity: &'static str) -> Step {
    let next = AtomicU64::new(0);
    together(lanes, activity, if op == Op::Read { AUDIT_PATIENCE } else { 0 }, |lane| {
        let (world, each) = (lane.world, lane.world.shape.usual);
        let flush_every = (FLUSH_EVERY_BYTES / world.offset(each)).max(1);
        // A deep lane has its queued dialect last.
        let deep = (lane.depth() > 1 && lane.dialects.iter().any(|dialect| dialect.blocks()))
            .then(|| lane.dialects.len() as u64 - 1);
        loop {
            lane.tend()?;
            if !lane.has_room() {
                lane.step()?;
                continue;
            }
            let index = next.fetch_add(1, Ordering::Relaxed);
            let part = Sectors::new(sectors.first + index * each, each).within(sectors.numbers());
            if part.count == 0 {
                return lane.drain();
            }
            lane.launch(Order::new(op, part, lane.dialect(deep.unwrap_or(index), part)))?;
            if op == Op::Write && (index + 1).is_multiple_of(flush_every) {
                lane.drain().and_then(|()| lane.flush())?;
            }
        }
    })
}

fn first_sound<'l, 'w>(
    lanes: &'l mut [Lane<'w>],
    activity: &'static str,
) -> Step<&'l mut Lane<'w>> {
    let lane = lanes.iter_mut().find(|lane| lane.port.breach().is_none()).ok_or(Halt::Failed)?;
    lane.activity = activity;
    lane.wake().map(|()| lane)
}

pub(super) fn fill(lanes: &mut [Lane<'_>]) -> Step {
    let lane = first_sound(lanes, "the fill")?;
    let (world, mut rest) = (lane.world, lane.world.range);
    if world.offset(rest.end()) > aliases::BOUNDARIES[0] {
        // One sector goes first, so that a device that wraps damages no more than that.
        rest.count -= 1;
        lane.cover(Op::Write, Sectors::new(rest.end(), 1))?;
        lane.flush()?;
        aliases::sample(lane, rest.end(), true)?;
    }
    sweep(lanes, Op::Write, rest, "the fill")
}

/// Reads the whole range, from the target and not from this machine's cache, and then its aliases.
pub(super) fn audit(lanes: &mut [Lane<'_>], id: &str, activity: &'static str) -> Step {
    let lane = first_sound(lanes, activity)?;
    let (world, desk) = (lane.world, lane.world.desk);
    let flushed = lane.flush();
    if world.facts.is_cached {
        lane.port.call(world.request(Op::Cache, Sectors::default(), world.facts.dialects[0]))?;
    }
    let (before, errors) = (desk.journals.tally(), desk.errors.load(Ordering::Relaxed));
    sweep(lanes, Op::Read, world.range, activity).and(flushed)?;
    let verified = desk.journals.tally().since(&before).verified_bytes;
    let lane = first_sound(lanes, activity)?;
    [world.range.first, world.range.end() - 1]
        .into_iter()
        .try_for_each(|sector| aliases::sample(lane, sector, false))?;
    let aliases = match aliases::sweep(lane)? {
        0 => String::new(),
        sectors => format!(", and none of it at {} of aliases", size(world.offset(sectors))),
    };
    if desk.errors.load(Ordering::Relaxed) == errors {
        desk.pass(id, format!("{activity} found {} right{aliases}", size(verified)));
    }
    Ok(())
}

/// Opens the lanes after the first, as far as the target takes them.
pub(super) fn open_lanes<'w>(world: &'w World<'w>, first: Port) -> Vec<Lane<'w>> {
    let (desk, depths) = (world.desk, &world.shape.lanes);
    let mut lanes = vec![Lane::new(world, first, depths[0])];
    for (number, &depth) in depths.iter().enumerate().skip(1) {
        match opening::open(desk, world.target, Purpose::Lane(number), depth, Duration::ZERO) {
            Ok(link) if link.facts().has_geometry_of(&world.facts) => {
                lanes.push(Lane::new(world, Port::new(desk, number, link, depth), depth))
            }
            Err(OpenError::Breach(Breach::Violation(what))) => {
                let message =
                    format!("the target broke its protocol on connection {}: {what}", number + 1);
                desk.find(Check::new("target/protocol", Status::Fail, message), None);
                break;
            }
            Ok(link) => {
                let (sectors, bytes) = (link.facts().sectors(), link.facts().sector_bytes);
                let message = format!(
                    "the target has another size on connection {}: {sectors} sectors of {bytes} bytes",
                    number + 1
                );
                desk.find(Check::new("target/geometry-stable", Status::Fail, message), None);
                break;
            }
            Err(error) => {
                let why = match error {
                    OpenError::Breach(breach) => breach.to_string(),
                    error => error.to_string(),
                };
                let message = format!(
                    "the load is lighter than planned: the target took {number} of {} connections, and then {why}. Lower -w, or let it take more",
                    depths.len()
                );
                desk.check(if desk.plan.load.is_worker_count_given {
                    Check::new("soak/links", Status::untried(true), message)
                } else {
                    Check::warning("soak/links", WarningKind::AllowedBehaviour, message)
                });
                break;
            }
        }
    }
    lanes
}

fn soak(lanes: &mut [Lane<'_>], duties: &mut Duties) -> Step {
    let (desk, count) = (lanes[0].world.desk, lanes.len() as u64);
    let (load, began, errors) =
        (&desk.plan.load, desk.journals.now(), desk.errors.load(Ordering::Relaxed));
    desk.outlet.tell(&Message::Soaking);
    let before = desk.journals.tally();
    locked(&desk.plots).read(Duration::ZERO, before.clone());
    *locked(&desk.journals.soak) = Some((began, before));
    let duties = std::sync::Mutex::new(duties);
    let end = together(lanes, "the soak", 0, |lane| {
        let quota = load
            .operations
            .map_or(u64::MAX, |all| all.saturating_sub(lane.port.lane.into()).div_ceil(count));
        let mut duties = (lane.port.lane == 0).then(|| locked(&duties));
        let is_over =
            |issued: u64, now: Duration| issued >= quota || now.saturating_sub(began) >= load.time;
        Traffic::new(lane).run(lane, duties.as_deref_mut().map(|duties| &mut **duties), is_over)
    });
    let Some((tally, time)) = monitor::close_soak(desk) else { return end };
    let ([rates, latencies], sweeps) = (monitor::rates(&tally, time), locked(&duties).sweeps);
    desk.count("periodic_audits_count", sweeps);
    let done = format!(
        "{} in {time:.1?}, with {} verified",
        counted(tally.operations, "operation"),
        size(tally.verified_bytes)
    );
    let aborts = format!(
        "{}, of which {} took effect",
        counted(tally.aborts_asked, "abort probe"),
        tally.aborted
    );
    desk.note(
        "soak",
        format!("{rates}\n{latencies}\n{}; {aborts}", counted(sweeps, "periodic audit")),
    );
    let check =
        |status: Status, message: String| desk.check(Check::new("soak/traffic", status, message));
    match end {
        Ok(()) if desk.is_interrupted.load(Ordering::Relaxed) => {
            let asked = load.time;
            let message = format!(
                "the soak was cut short after {done}, and was to last {asked:?}. Run it to its end, or lower -t"
            );
            check(Status::untried(true), message)
        }
        Ok(()) if tally.verified_bytes == 0 => check(
            Status::CouldNotRun,
            format!("the soak verified nothing in {time:.1?}. Let it run longer"),
        ),
        Ok(()) if desk.errors.load(Ordering::Relaxed) == errors => check(Status::Pass, done),
        _ => desk.note("done", done),
    }
    end
}

fn fingerprint(lanes: &[Lane<'_>]) -> Fingerprint {
    let world = lanes[0].world;
    let is_used = |dialect: &Dialect| lanes.iter().any(|lane| lane.dialects.contains(dialect));
    let dialects =
        Dialect::ALL.into_iter().filter(is_used).map(|dialect| dialect.name().to_owned());
    Fingerprint {
        identity: world.facts.identity.clone(),
        dialects: dialects.collect(),
        pins: world.desk.pins(),
        settings: Some(world.desk.plan.pin_settings()),
    }
}

/// Reports each dialect that the user named, or the target offers, and that no lane uses.
fn report_unused_dialects(desk: &Desk, lanes: &[Lane<'_>]) {
    let uses = |dialect: Dialect| lanes.iter().any(|lane| lane.dialects.contains(&dialect));
    for dialect in Dialect::ALL.into_iter().filter(|&it| desk.plan.allows(it) && !uses(it)) {
        let id = format!("command/{}", dialect.name());
        let is_requested = desk.plan.reach.dialects.contains(&dialect);
        let needs_link = dialect == Dialect::Simple && uses(Dialect::Structured);
        let reason = if needs_link {
            "it needs a second connection, or a run with only --dialect simple"
        } else {
            "the target or this system does not offer it"
        };
        match desk.effects().skips(dialect.name()) {
            _ if !is_requested && !needs_link => {}
            Some(quirk) => desk.skip(id, format!("quirk {quirk}")),
            None if is_requested => desk.cannot_run(&id, "--dialect", reason),
            None => desk.skip(id, reason),
        }
    }
}

/// From the fill to the final audit.
fn exercise<'w>(
    world: &'w World<'w>,
    mut lanes: Vec<Lane<'w>>,
    duties: &mut Duties,
) -> Step<Vec<Lane<'w>>> {
    let desk = world.desk;
    matrix::try_flush(first_sound(&mut lanes, "the first flush")?)?;
    if desk.plan.keeps_ledger {
        if !world.works(Feature::Flush) && world.facts.support(Feature::Fua) != Support::Advertised
        {
            return Err(Error::NoPromises.into());
        }
        let (seed, sector_bytes) = (desk.plan.load.seed, world.facts.sector_bytes);
        desk.outlet.tell(&Message::Ledger(Heading {
            run: world.pattern.run,
            seed,
            sector_bytes,
            range: world.range,
        }));
        // An older ledger must be gone before its sectors are.
        desk.outlet.ask(Question::Heard);
    }
    fill(&mut lanes)?;
    audit(&mut lanes, "audit/initial", "the first audit")?;
    control::run(first_sound(&mut lanes, "the control")?)?;
    let probed = duties.matrix.pass(&mut lanes[0], 0);
    if probed.is_ok() && desk.plan.probes.removable {
        lanes = media::change(world, lanes)?;
    }
    let soaked = probed.and_then(|()| soak(&mut lanes, duties));
    if let Err(Halt::Error(error)) = soaked {
        return Err(error.into());
    }
    let audited = if desk.must_stop() {
        Err(Halt::Failed)
    } else {
        audit(&mut lanes, "audit/final", "the final audit")
    };
    audited.and(soaked).map(|()| lanes)
}

pub(super) fn run(desk: &'static Desk, target: &dyn Target) -> Step {
    let mut port = opening::first_port(desk, target)?;
    let facts = port.facts().clone();
    let shape = Shape::new(desk, &facts)?;
    shape.require_memory(desk, &facts)?;
    free_space::require(&desk.plan, &facts)?;
    opening::confirm(desk, &mut port, &shape)?;
    locked(&desk.plots).sector_bytes = Some(facts.sector_bytes.into());
    let id =
        getrandom::u64().map_err(|error| Error::from(std::io::Error::other(error.to_string())))?;
    let world = World::new(desk, target, facts, shape, id);
    let lanes = open_lanes(&world, port);
    let (in_flight, dialects) = (
        lanes.iter().map(Lane::depth).sum::<usize>() as u64,
        fingerprint(&lanes).dialects.join(", "),
    );
    let how = match world.facts.sharing {
        Sharing::OneLink => "one connection, since the server does not offer several".to_owned(),
        Sharing::Links => counted(lanes.len() as u64, "lane"),
    };
    desk.note(
        "load",
        format!(
            "{} in flight on {how}; up to {} each; {dialects}",
            counted(in_flight, "request"),
            size(world.offset(world.shape.usual))
        ),
    );
    desk.pin(SECTOR_PIN, world.facts.sector_bytes);
    report_unused_dialects(desk, &lanes);
    let mut duties = Duties::new(Matrix::new(&lanes[0])?, desk.journals.now());
    let end = exercise(&world, lanes, &mut duties);
    duties.matrix.report(desk);
    desk.report_skips();
    desk.count("errors_count", desk.errors.load(Ordering::Relaxed));
    let mut lanes = end?;
    desk.outlet.tell(&Message::Fingerprint(fingerprint(&lanes)));
    if desk.plan.cycles_power {
        if desk.is_interrupted.load(Ordering::Relaxed) {
            let message = "the run was interrupted, so --power-cycle was not run";
            desk.check(Check::new(power_cut::ID, Status::untried(true), message));
        } else {
            power_cut::run(first_sound(&mut lanes, "the last writes")?)?;
        }
    }
    Ok(())
}
