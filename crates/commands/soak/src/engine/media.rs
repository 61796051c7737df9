//! `-R`: the medium is ejected and inserted, and the target must notice both.

use std::time::{Duration, Instant};

use brownout_base::{Check, Status, WarningKind};

use super::lane::Lane;
use super::port::{PREFILLS, Port};
use super::world::World;
use super::{Halt, Step, opening, phases};
use crate::message::{Change, Question};
use crate::pattern::Header;
use crate::target::scsi::Cdb;
use crate::target::{Answer, Op, Purpose, Refusal, Request};
use crate::{Error, Sectors};

const ID: &str = "media/change";
const POLL_EVERY: Duration = Duration::from_millis(100);
const FOR_A_PERSON: Duration = Duration::from_secs(600);
/// How many sessions stay open, each of which must be told of the change.
const LISTENERS: usize = 3;

/// A session that stays open, and whether it has been told of a new medium.
struct Listener {
    port: Port,
    is_told: bool,
}

fn fail(world: &World<'_>, id: &str, message: impl std::fmt::Display) -> Halt {
    world.desk.find(Check::new(id, Status::Fail, message), None);
    Halt::Failed
}

/// Whether the medium is in, if that is clear. A local device is opened anew each time, since one that is held may not let go.
fn presence(world: &World<'_>, listeners: &mut [Listener]) -> Step<Option<bool>> {
    if listeners.is_empty() {
        let link = opening::open(world.desk, world.target, Purpose::Again, 1, Duration::ZERO);
        return Ok(Some(link.is_ok_and(|link| link.facts().size_bytes > 0)));
    }
    let (request, mut answers) =
        (Request::new(Op::Scsi(Cdb::TEST_UNIT_READY), 0, 0, world.facts.dialects[0]), Vec::new());
    for Listener { port, is_told } in listeners {
        answers.push(match port.call(request)?.1 {
            Answer::Broken => return Err(port.report_breach(Some(request))),
            Answer::Done(_) => Some(true),
            Answer::Refused(Refusal::Sense(sense)) => {
                *is_told |= sense.is_medium_change();
                sense.is_not_ready().then_some(false)
            }
            _ => None,
        });
    }
    Ok(answers[0].filter(|_| answers.iter().all(|answer| *answer == answers[0])))
}

fn wait_for(world: &World<'_>, listeners: &mut [Listener], change: Change) -> Step {
    let is_scripted = world.desk.outlet.ask(Question::Medium(change));
    let (started, verb) =
        (Instant::now(), if change == Change::Eject { "ejected" } else { "inserted" });
    let limit = if is_scripted { world.desk.plan.reach.watchdog } else { FOR_A_PERSON };
    while presence(world, listeners)? != Some(change == Change::Insert) {
        match (started.elapsed() > limit, is_scripted) {
            (false, _) => std::thread::sleep(POLL_EVERY),
            (true, true) => {
                return Err(fail(
                    world,
                    ID,
                    format!(
                        "{limit:?} after the -H command {verb} the medium, the target has not noticed"
                    ),
                ));
            }
            (true, false) => return Err(Error::MediumUnchanged(verb).into()),
        }
    }
    Ok(())
}

/// Has the medium changed, and returns new lanes over a range that is filled and audited.
pub(super) fn change<'w>(world: &'w World<'w>, mut lanes: Vec<Lane<'w>>) -> Step<Vec<Lane<'w>>> {
    let (desk, ends) = (
        world.desk,
        [world.range.first, world.range.end() - 1].map(|sector| Sectors::new(sector, 1)),
    );
    if let Some(quirk) = desk.effects().skips("eject") {
        desk.skip(ID.to_owned(), format!("quirk {quirk}"));
        return Ok(lanes);
    }
    if !world.facts.may_be_removable {
        desk.cannot_run(ID, "-R", "the target has no removable medium");
        return Ok(lanes);
    }
    lanes[0].cover(Op::Write, ends[0])?;
    lanes[0].flush()?;
    let kept = if world.facts.is_scsi() { LISTENERS } else { 0 };
    let mut listeners: Vec<Listener> = lanes
        .into_iter()
        .take(kept)
        .map(|lane| Listener { port: lane.port, is_told: false })
        .collect();
    world.target.release();
    wait_for(world, &mut listeners, Change::Eject)?;
    // Both ends, since a cache may hold the one that was read last.
    let reads = ends.map(|end| world.request(Op::Read, end, world.facts.dialects[0]));
    if let Some(Listener { port, .. }) = listeners.first_mut() {
        for read in reads {
            if port.fetch(read, PREFILLS[0])?.is_some() {
                return Err(fail(
                    world,
                    "media/stale-read",
                    format!("the {read} succeeded with no medium in"),
                ));
            }
        }
    }
    wait_for(world, &mut listeners, Change::Insert)?;
    let depth = world.shape.lanes[0];
    let link = opening::open(desk, world.target, Purpose::Lane(0), depth, desk.plan.reach.watchdog);
    let mut port = Port::new(
        desk,
        0,
        link.map_err(|cause| Error::Open { name: desk.plan.reach.name.clone(), cause })?,
        depth,
    );
    if !port.facts().has_geometry_of(&world.facts) {
        return Err(Error::OtherMedium.into());
    }
    let untold = listeners.iter().filter(|listener| !listener.is_told).count();
    let is_counted = world.facts.medium.is_none() || port.facts().medium != world.facts.medium;
    desk.pin("media-change", if untold == 0 && is_counted { "announced" } else { "silent" });
    let unannounced = |how: &str| {
        let message = format!("the change of medium was not announced: {how}");
        Check::new("media/announcement", Status::Fail, message)
            .note("so", "a host would go on using what it has cached of the old one")
    };
    if untold > 0 {
        let how = format!("{untold} of {} sessions had no UNIT ATTENTION for it", listeners.len());
        desk.find(unannounced(&how), None);
    } else if !is_counted {
        // Linux keeps the number when a sound device is only resized, or set offline and back.
        let check = unannounced("the disk's sequence number is the same");
        desk.find(check.into_warning(WarningKind::AllowedBehaviour), None);
    } else {
        desk.pass(ID, "the medium was ejected and inserted, and the target noticed both");
    }
    drop(listeners);
    let start = port.fetch(reads[0], PREFILLS[0])?;
    let is_same = start
        .and_then(|buffer| Header::read(buffer.bytes()))
        .is_some_and(|header| header.run == world.pattern.run);
    if !is_same {
        desk.note("medium", "this is another one");
        opening::confirm(desk, &mut port, &world.shape)?;
    }
    let mut lanes = phases::open_lanes(world, port);
    if !is_same {
        world.table.mark(world.range, super::table::Content::Unknown);
        phases::fill(&mut lanes)?;
    }
    phases::audit(&mut lanes, "audit/medium", "the audit after the change of medium")
        .map(|()| lanes)
}
