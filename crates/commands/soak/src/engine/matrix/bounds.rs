//! The end of the device, and offsets beyond it.

use super::Outcome;
use super::probe::Probe;
use crate::Sectors;
use crate::engine::Step;
use crate::engine::aliases::{self, BOUNDARIES};
use crate::engine::lane::Order;
use crate::engine::table::Content;
use crate::target::{Answer, Feature, Op, Request};

const UNSURE: &str = "could leave data that no ledger knows of";

/// Reads and writes the part of `sectors` that is in the range, and reads them all, in each dialect.
fn cross(probe: &mut Probe<'_, '_>, sectors: Sectors) -> Step<Outcome> {
    let ours = probe.hold(sectors);
    for (dialect, _) in probe.dialects(sectors) {
        if ours.count > 0 {
            probe.lane.perform(Order::new(Op::Write, ours, dialect))?;
            ours.chunks(1).try_for_each(|one| probe.lane.cover(Op::Read, one))?;
            probe.lane.perform(Order::new(Op::Read, ours, dialect))?;
        }
        let request = probe.world.request(Op::Read, sectors, dialect);
        let (_, answer) = probe.send(request)?;
        if answer != Answer::Done(request.len.into()) {
            return Ok(Outcome::Failed(format!(
                "the {request} is inside the device, and gave {answer}"
            )));
        }
    }
    Ok(Outcome::Held)
}

pub(super) fn last_sector(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    cross(probe, Sectors::new(probe.world.facts.sectors() - 1, 1))
}

pub(super) fn boundary<const WHICH: usize>(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (world, boundary) = (probe.world, BOUNDARIES[WHICH] / probe.world.offset(1));
    if world.facts.sectors() <= boundary {
        return Ok(Outcome::Skipped("the target ends before that boundary"));
    }
    let straddling = [(1, 1), (0, 1), (1, 2), (3, 8), (7, 8)]
        .map(|(before, count)| Sectors::new(boundary - before, count));
    for sectors in straddling.into_iter().filter(|sectors| sectors.count <= world.shape.usual) {
        if let failed @ Outcome::Failed(_) = cross(probe, sectors.within(0..world.facts.sectors()))?
        {
            return Ok(failed);
        }
    }
    if !world.range.contains(boundary - 1) || !world.range.contains(boundary) {
        world.desk.skip(
            format!("matrix/{}-write", probe.lane.activity),
            "the range does not span the boundary, so it is only read",
        );
    }
    aliases::sample(probe.lane, boundary, false).map(|()| Outcome::Held)
}

pub(super) fn aliases(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let range = probe.world.range;
    let sector = range.first + probe.pass.wrapping_mul(0x9e37_79b9_7f4a_7c15) % range.count;
    aliases::sample(probe.lane, sector, false).map(|()| Outcome::Held)
}

/// SCSI leaves a unit no choice: a command for sectors that it lacks ends in CHECK CONDITION.
fn unrefused(probe: &Probe<'_, '_>, request: Request, answer: Answer) -> Option<Outcome> {
    let is_wrong = match answer {
        Answer::Done(_) => true,
        Answer::Broken => probe.world.desk.plan.reach.reconnect.is_none(),
        _ => false,
    };
    (is_wrong && probe.world.facts.is_scsi()).then(|| {
        Outcome::Failed(format!(
            "the {request} reaches past the end and gave {answer}, where SCSI requires sense data"
        ))
    })
}

/// Sends `op` for sectors that the device does not all have. It may refuse, or do the part that it has and say so.
fn overreach(probe: &mut Probe<'_, '_>, pin: &str, op: Op, sectors: Sectors) -> Step<Outcome> {
    let (world, ours) = (probe.world, probe.hold(sectors));
    for (dialect, suffix) in probe.dialects(sectors) {
        let request = world.request(op, sectors, dialect);
        let (buffer, answer) = probe.send(request)?;
        let (there, first) = (world.facts.size_bytes.saturating_sub(request.offset), sectors.first);
        if op.alters() && ours.count > 0 {
            world.table.mark(ours, Content::Unknown);
            probe.lane.cover(Op::Write, ours)?;
        }
        match answer {
            Answer::Done(bytes) if bytes > there => {
                let what =
                    if op == Op::Read { "returned data from" } else { "was silently accepted" };
                let size = world.facts.size_bytes;
                return Ok(Outcome::Failed(format!(
                    "the {request} {what} past the end: it claims {bytes} bytes, and the device ends at {size}"
                )));
            }
            Answer::Done(bytes)
                if op == Op::Read
                    && ours.count > 0
                    && world
                        .verify(
                            &buffer.bytes()[..bytes.min(world.offset(ours.count)) as usize],
                            first,
                        )
                        .is_err() =>
            {
                return Ok(Outcome::Failed(format!(
                    "the {request} was cut to the device's end, and gave wrong data"
                )));
            }
            // How much there is before the end depends on the size, which a fingerprint must not.
            Answer::Done(1..) => world.desk.pin(&format!("{pin}{suffix}"), "clamped"),
            _ => probe.pin(&format!("{pin}{suffix}"), answer),
        }
        if let Some(failed) = unrefused(probe, request, answer) {
            return Ok(failed);
        }
    }
    Ok(Outcome::Held)
}

/// The first sector of which the device has nothing, and its last whole one with what follows.
fn edges(probe: &Probe<'_, '_>) -> [Sectors; 2] {
    let facts = &probe.world.facts;
    let beyond = facts.size_bytes.div_ceil(facts.sector_bytes.into());
    [Sectors::new(beyond, 1), Sectors::new(facts.sectors() - 1, beyond + 2 - facts.sectors())]
}

pub(super) fn past_end(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    overreach(probe, "past-end", Op::Read, edges(probe)[0])
}

pub(super) fn straddle(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    overreach(probe, "straddle", Op::Read, edges(probe)[1])
}

/// Sends each of `ops` just past the end and, if the range reaches the end, across it.
fn alter_beyond(probe: &mut Probe<'_, '_>, ops: &[Op]) -> Step<Outcome> {
    let world = probe.world;
    if world.facts.is_file {
        return Ok(Outcome::Skipped("a write past its end would make a file grow"));
    }
    if !world.may_write_past_end() {
        return Ok(Outcome::Skipped("needs a range that is the whole device, or --write-past-end"));
    }
    let reaches_end = world.place(world.range).end == world.facts.size_bytes;
    let names = if reaches_end { &["past-end", "straddle"][..] } else { &["past-end"] };
    if probe.world.desk.plan.keeps_ledger {
        return Ok(Outcome::Skipped(UNSURE));
    }
    for &op in ops {
        for (name, sectors) in names.iter().zip(edges(probe)) {
            if let failed @ Outcome::Failed(_) =
                overreach(probe, &format!("{name}-{}", op.name()), op, sectors)?
            {
                return Ok(failed);
            }
        }
    }
    Ok(if ops.is_empty() {
        Outcome::Skipped("the target has neither discard nor zeroing")
    } else {
        Outcome::Held
    })
}

pub(super) fn past_end_write(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    alter_beyond(probe, &[Op::Write])
}

pub(super) fn past_end_blank(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let ops = [(Feature::Discard, Op::Discard), (Feature::Zero, Op::Zero)].into_iter();
    let ops: Vec<Op> =
        ops.filter(|&(feature, _)| probe.world.works(feature)).map(|(_, op)| op).collect();
    alter_beyond(probe, &ops)
}

/// Reads `count` sectors at `offset`, which is far past the end.
fn read_beyond(probe: &mut Probe<'_, '_>, pin: &str, offset: u64, count: u64) -> Step<Outcome> {
    let world = probe.world;
    for (dialect, suffix) in probe.dialects(Sectors::new(offset / world.offset(1), count)) {
        let request = Request::new(Op::Read, offset, world.offset(count) as u32, dialect);
        match probe.send(request)?.1 {
            Answer::Done(bytes @ 1..) => {
                let why = "the offset's high bits are ignored, or a bounds check overflows";
                return Ok(Outcome::Failed(format!(
                    "the {request}, at {offset:#x}, is far past the end and gave {bytes} bytes: {why}"
                )));
            }
            answer => match unrefused(probe, request, answer) {
                Some(failed) => return Ok(failed),
                None => probe.pin(&format!("{pin}{suffix}"), answer),
            },
        }
    }
    Ok(Outcome::Held)
}

pub(super) fn high_word(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (world, start) = (probe.world, probe.world.offset(probe.world.range.first));
    let bits = [32, 32 + world.facts.sector_bytes.ilog2(), 48, 62].into_iter();
    for offset in bits
        .map(|bit| start + (1 << bit))
        .filter(|&offset| offset >= world.facts.size_bytes && offset < 1 << 63)
    {
        if let failed @ Outcome::Failed(_) = read_beyond(probe, "high-word", offset, 1)? {
            return Ok(failed);
        }
    }
    Ok(Outcome::Held)
}

/// The end of this request, as an unsigned number, is back at the device's start.
pub(super) fn overflow(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    read_beyond(probe, "offset-overflow", probe.world.offset(1).wrapping_neg(), 2)
}
