//! Opening the target again, opening what is not there, and its size over time.

use std::io::ErrorKind;
use std::time::Duration;

use super::Outcome;
use super::probe::Probe;
use crate::engine::{Step, opening};
use crate::target::{
    Answer, Breach, Buffer, Feature, Job, Op, OpenError, Purpose, Request, SERVED, Sharing,
};

const ONE_CLIENT: &str = "the target takes no further connection";

pub(super) fn geometry(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let facts = &probe.world.facts;
    if !probe.world.works(Feature::Geometry) {
        return Ok(Outcome::Skipped("the size cannot be asked for, except by reopening"));
    }
    Ok(match probe.send(Request::new(Op::Geometry, 0, 0, facts.dialects[0]))?.1 {
        Answer::Done(bytes) if bytes == facts.size_bytes => Outcome::Held,
        answer => Outcome::Failed(format!(
            "the size was {} bytes, and asking for it now gives {answer}",
            facts.size_bytes
        )),
    })
}

/// A target may limit its clients, if it does so from the start.
fn unopened(probe: &Probe<'_, '_>, error: &OpenError) -> Outcome {
    let is_turned_away = match error {
        OpenError::Breach(Breach::Lost(error)) => error.kind() != ErrorKind::InvalidData,
        OpenError::Breach(Breach::Violation(_)) => false,
        OpenError::Refused(_) | OpenError::Busy(_) => true,
    };
    if is_turned_away && (probe.pass == 0 || probe.world.desk.plan.reach.reconnect.is_some()) {
        Outcome::Skipped(ONE_CLIENT)
    } else {
        Outcome::Failed(format!("the target cannot be opened again: {error}"))
    }
}

/// A new link must find the same target and, where links share a cache, what another has just written.
pub(super) fn reopen(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (world, window) = (probe.world, probe.fresh(1)?);
    let mut link = match opening::open(world.desk, world.target, Purpose::Again, 1, Duration::ZERO)
    {
        Ok(link) => link,
        Err(error) => return Ok(unopened(probe, &error)),
    };
    let facts = link.facts().clone();
    if !facts.has_geometry_of(&world.facts) {
        let shown = |facts: &crate::target::Facts| {
            format!("{} sectors of {} bytes", facts.sectors(), facts.sector_bytes)
        };
        return Ok(Outcome::Failed(format!(
            "the target had {}, and has {} when it is opened again",
            shown(&world.facts),
            shown(&facts)
        )));
    }
    if facts.sharing == Sharing::OneLink {
        return Ok(Outcome::Held);
    }
    let (request, mut buffer) =
        (world.request(Op::Read, window, facts.dialects[0]), Buffer::default());
    buffer.shape(request.buffer_len(), 0);
    let ended = world.desk.journals.errand("a read on a new link", || {
        link.submit(Job { tag: 0, request, buffer });
        link.reap()
    });
    // Whether the old link reads it right decides whose fault a wrong read is.
    probe.lane.cover(Op::Read, window)?;
    Ok(match ended {
        Some((job, Answer::Done(_))) if world.verify(job.buffer.bytes(), window.first).is_ok() => {
            Outcome::Held
        }
        Some((_, Answer::Done(_))) => Outcome::Failed(format!(
            "a new link does not see what was written to {window}, though links should share a cache"
        )),
        Some((_, Answer::Broken)) if world.desk.plan.reach.reconnect.is_some() => Outcome::Held,
        other => Outcome::Failed(format!(
            "on a new link, the {request} gave {}",
            other.map_or(Answer::Broken, |(_, answer)| answer)
        )),
    })
}

/// Many NBD servers answer to any name, so for them that is only pinned.
pub(super) fn bad_unit(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let world = probe.world;
    if !world.facts.is_remote() {
        return Ok(Outcome::Skipped("a path has no export or unit"));
    }
    probe.announce_other("request for an export or unit that does not exist");
    Ok(
        match world.desk.journals.errand("asking for an absent unit", || world.target.open_absent())
        {
            Ok(Some(answer)) if answer == SERVED && world.facts.is_scsi() => Outcome::Failed(
                "the last LUN that can be named says that it is ready. Unless there is such a unit, the LUN is ignored".to_owned(),
            ),
            Ok(Some(answer)) => {
                world.desk.pin("bad-unit", answer);
                Outcome::Held
            }
            Ok(None) => Outcome::Skipped("the server's handshake cannot ask about an export"),
            Err(error) => unopened(probe, &error),
        },
    )
}
