//! Lengths and offsets that are large, zero, or no multiple of a sector.

use super::Outcome;
use super::probe::Probe;
use crate::Sectors;
use crate::engine::Step;
use crate::engine::lane::Order;
use crate::engine::table::Content;
use crate::target::{Answer, Feature, MOST_TRANSFER_BYTES, Op, Request};

/// Writes `count` sectors at once and reads them in pieces, then reads them at once.
fn transfer(probe: &mut Probe<'_, '_>, count: u64) -> Step {
    let sectors = probe.hold(Sectors::new(probe.world.range.first, count));
    let dialect = probe.lane.dialect(probe.pass + count.ilog2() as u64, sectors);
    probe.lane.perform(Order::new(Op::Write, sectors, dialect))?;
    probe.lane.cover(Op::Read, sectors)?;
    probe.lane.perform(Order::new(Op::Read, sectors, dialect)).map(drop)
}

/// Each power of two from the traffic's largest up to the target's: all in the first pass, and then one a pass.
pub(super) fn ladder(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (shape, range) = (&probe.world.shape, probe.world.range);
    let (least, most) = (shape.usual.min(range.count), shape.largest.min(range.count));
    let rungs: Vec<u64> = (0..32)
        .map(|power| 1 << power)
        .filter(|count| (least..most).contains(count))
        .chain([most])
        .collect();
    let due =
        if probe.pass == 0 { &rungs[..] } else { &rungs[probe.pass as usize % rungs.len()..][..1] };
    let climbed = due.iter().try_for_each(|&count| transfer(probe, count));
    probe.lane.shed_buffers();
    climbed.map(|()| Outcome::Held)
}

/// Reads in order, and rewrites each next piece just before it is read, when a target may have read it ahead.
pub(super) fn read_ahead(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    for each in [1, 8, probe.world.shape.usual].map(|each| each.min(probe.world.shape.usual)) {
        for (index, piece) in probe.fresh(6 * each)?.chunks(each).enumerate() {
            if index == 1 || index > 3 {
                probe.lane.cover(Op::Write, piece)?;
            }
            probe.lane.cover(Op::Read, piece)?;
        }
    }
    Ok(Outcome::Held)
}

/// A target that reads, changes and writes a block of its own loses one of two writes that share it.
pub(super) fn neighbours(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let depth = probe.lane.depth();
    if depth == 1 {
        return Ok(Outcome::Skipped("needs a larger -q, and a dialect that does not block"));
    }
    for each in [1, 8, 32].map(|each| each.min(probe.world.shape.usual)) {
        let window = probe.fresh(32 * each)?;
        for (dialect, _) in probe.dialects(window) {
            for burst in window.chunks(depth as u64 * each) {
                burst.chunks(each).try_for_each(|piece| {
                    probe.lane.launch(Order::new(Op::Write, piece, dialect))
                })?;
                probe.lane.drain()?;
            }
            probe.lane.cover(Op::Read, window)?;
        }
    }
    Ok(Outcome::Held)
}

/// A target may refuse more than its limit, or do it right.
pub(super) fn over_the_limit(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (world, count) = (probe.world, probe.world.shape.largest + 1);
    if !world.shape.is_limit_stated || world.offset(count) > MOST_TRANSFER_BYTES.into() {
        return Ok(Outcome::Skipped(
            "needs a limit below 32 MiB, from the target or -M, and no quirk on it",
        ));
    }
    if count > world.range.count {
        return Ok(Outcome::Skipped("the range is too small"));
    }
    let sectors = probe.fresh(count)?;
    for (op, name) in [(Op::Read, "maxxfer-over"), (Op::Write, "maxxfer-over-write")] {
        match probe.attempt(Order::new(op, sectors, probe.lane.dialect(0, sectors)))? {
            Answer::Done(bytes) => {
                world.desk.pin(name, if bytes < world.offset(count) { "clamped" } else { "served" })
            }
            answer => probe.pin(name, answer),
        }
        probe.lane.cover(Op::Read, sectors)?;
    }
    probe.lane.shed_buffers();
    probe.lane.cover(Op::Write, sectors).map(|()| Outcome::Held)
}

/// Either answer will do, if nothing is moved. The guard bytes catch a read that does.
pub(super) fn zero_length(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let window = probe.fresh(2)?;
    for (op, name) in [(Op::Read, "zero-length"), (Op::Write, "zero-length-write")] {
        for (dialect, suffix) in probe.dialects(window) {
            let request = probe.world.request(op, Sectors::new(window.first, 0), dialect);
            match probe.send(request)?.1 {
                Answer::Done(bytes @ 1..) => {
                    return Ok(Outcome::Failed(format!("the {request} claims {bytes} bytes")));
                }
                answer => probe.pin(&format!("{name}{suffix}"), answer),
            }
        }
    }
    probe.lane.cover(Op::Read, window).map(|()| Outcome::Held)
}

/// A request for `len` bytes at `at` of three sectors may be refused. If it is not, it moves exactly those bytes.
fn unaligned(probe: &mut Probe<'_, '_>, name: &str, at: usize, len: usize) -> Step<Outcome> {
    let world = probe.world;
    if world.facts.is_scsi() {
        return Ok(Outcome::Skipped("SCSI counts whole sectors"));
    }
    if world.range.count < 3 || world.shape.largest < 2 {
        return Ok(Outcome::Skipped("the range is too small"));
    }
    // Half of a sector would be neither what a ledger was promised nor anything later.
    let ops: &[Op] = match (world.desk.plan.keeps_ledger, world.works(Feature::Zero)) {
        (true, _) => &[Op::Read],
        (false, false) => &[Op::Read, Op::Write],
        (false, true) => &[Op::Read, Op::Write, Op::Zero],
    };
    for (dialect, suffix) in probe.dialects(world.range) {
        for &op in ops {
            let window = probe.fresh(3)?;
            probe.lane.cover(Op::Read, window)?;
            let Some(mut due) = probe.lane.contents(window)? else { continue };
            let request =
                Request::new(op, world.offset(window.first) + at as u64, len as u32, dialect);
            let inverse: Vec<u8> = due[at..at + len]
                .iter()
                .map(|byte| if op == Op::Zero { 0 } else { !byte })
                .collect();
            let (buffer, answer) =
                probe.send_with(request, |bytes| bytes.copy_from_slice(&inverse[..bytes.len()]))?;
            let kind = if op == Op::Read { String::new() } else { format!("-{}", op.name()) };
            probe.pin(&format!("{name}{kind}{suffix}"), answer);
            let moved =
                if let Answer::Done(bytes) = answer { (bytes as usize).min(len) } else { 0 };
            let mut found = due.clone();
            if op == Op::Read {
                found[at..at + moved].copy_from_slice(&buffer.bytes()[..moved]);
            } else {
                due[at..at + moved].copy_from_slice(&inverse[..moved]);
                world.table.mark(window, Content::Unknown);
                let after = probe.lane.contents(window)?.filter(|_| answer != Answer::Broken);
                found = after.unwrap_or_else(|| due.clone());
                probe.lane.cover(Op::Write, window)?;
            }
            if let Some(wrong) = (0..due.len()).find(|&index| due[index] != found[index]) {
                let what = if op == Op::Read {
                    "returned other bytes than those"
                } else {
                    "did not change exactly the bytes that it claims"
                };
                return Ok(Outcome::Failed(format!(
                    "the {request} gave {answer}, and {what}: byte {} is {:02x}, and should be {:02x}. A target may refuse what is not whole sectors",
                    world.offset(window.first) + wrong as u64,
                    found[wrong],
                    due[wrong]
                )));
            }
        }
    }
    Ok(Outcome::Held)
}

pub(super) fn unaligned_length(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    unaligned(probe, "unaligned-length", 0, probe.world.sector_bytes() + 101)
}

pub(super) fn unaligned_offset(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    unaligned(probe, "unaligned-offset", 101, probe.world.sector_bytes())
}
