//! `-X`: what the unit says in SCSI must agree with what it does as a block device. Nothing here writes through SCSI.

use rustix::io::Errno;

use super::Outcome;
use super::probe::Probe;
use crate::engine::Step;
use crate::engine::port::PREFILLS;
use crate::pattern::is_all;
use crate::target::scsi::{self, Cdb, INQUIRY_BYTES, Inquiry};
use crate::target::{Answer, Feature, Op, Refusal, Request, Support};

const MOST_ATTENTIONS: usize = 8;

/// The data of a command, or how it ended without any.
type Reply = Result<Vec<u8>, Answer>;

/// Sends `cdb` with room for `len` bytes. Returns the reply and the whole buffer, or None if there is no SCSI here.
fn ask(probe: &mut Probe<'_, '_>, cdb: Cdb, len: u32) -> Step<Option<(Reply, Vec<u8>)>> {
    if probe.world.facts.support(Feature::Scsi) == Support::Inexpressible {
        return Ok(None);
    }
    let (request, mut attentions) =
        (Request::new(Op::Scsi(cdb), 0, len, probe.world.facts.dialects[0]), 0);
    loop {
        let (buffer, answer) = probe.send(request)?;
        let reply = match answer {
            Answer::Refused(Refusal::Sense(sense))
                if sense.is_attention() && attentions < MOST_ATTENTIONS =>
            {
                attentions += 1;
                continue;
            }
            // The driver has no SG_IO, or this user may not use it.
            Answer::Refused(refusal)
                if [Errno::NOTTY, Errno::INVAL, Errno::NOSYS, Errno::OPNOTSUPP, Errno::PERM]
                    .into_iter()
                    .any(|errno| refusal.is(errno)) =>
            {
                return Ok(None);
            }
            Answer::Done(bytes) => Ok(buffer.bytes()[..bytes as usize].to_vec()),
            other => Err(other),
        };
        return Ok(Some((reply, buffer.bytes().to_vec())));
    }
}

/// Sends `cdb`, and has `fault` say what is wrong with the reply, if anything.
fn require(
    probe: &mut Probe<'_, '_>,
    cdb: Cdb,
    len: u32,
    fault: impl FnOnce(Reply, &[u8]) -> Option<String>,
) -> Step<Outcome> {
    Ok(match ask(probe, cdb, len)? {
        Some((reply, buffer)) => fault(reply, &buffer).map_or(Outcome::Held, Outcome::Failed),
        None => Outcome::Skipped("the target takes no SCSI commands, or none from this user"),
    })
}

pub(super) fn inquiry(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let desk = probe.world.desk;
    require(probe, Cdb::INQUIRY, INQUIRY_BYTES, |reply, _| {
        match reply.map(|data| Inquiry::parse(&data)) {
            Ok(Some(inquiry)) if inquiry.is_disk() => {
                desk.pin(
                    "scsi-product",
                    format!("{} {}", inquiry.vendor, inquiry.product).escape_debug(),
                );
                None
            }
            Ok(Some(inquiry)) => Some(format!(
                "INQUIRY gives the device type {:#04x}, which is no disk",
                inquiry.peripheral
            )),
            Ok(None) => Some("INQUIRY gives fewer than the 36 bytes that are required".to_owned()),
            Err(answer) => Some(format!("INQUIRY gives {answer}")),
        }
    })
}

pub(super) fn ready(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    require(probe, Cdb::TEST_UNIT_READY, 0, |reply, _| {
        reply.err().map(|answer| format!("TEST UNIT READY gives {answer}"))
    })
}

pub(super) fn capacity(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (facts, mut outcome) = (&probe.world.facts, Outcome::Held);
    let (last, is_large) = (facts.sectors() - 1, facts.sectors() > u32::MAX.into());
    for (cdb, len, width, due) in [
        (Cdb::READ_CAPACITY_10, 8, 4, last.min(u32::MAX.into())),
        (Cdb::READ_CAPACITY_16, 32, 8, last),
    ] {
        let name = format!("READ CAPACITY ({})", cdb.bytes().len());
        outcome = require(probe, cdb, len, |reply, _| {
            match reply.map(|data| scsi::capacity(&data, width)) {
                Ok(Some(found)) if found == (due, facts.sector_bytes) => None,
                Ok(Some((found, bytes))) => Some(format!(
                    "{name} gives a last sector of {found}, of {bytes} bytes, and should give {due}, of {}",
                    facts.sector_bytes
                )),
                Ok(None) => Some(format!("{name} gives too little data")),
                Err(Answer::Refused(refusal))
                    if width == 8 && !is_large && refusal.is_invalid() =>
                {
                    None
                }
                Err(answer) => Some(format!("{name} gives {answer}")),
            }
        })?;
        if !matches!(outcome, Outcome::Held) {
            break;
        }
    }
    Ok(outcome)
}

pub(super) fn read(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    let (world, mut outcome) = (probe.world, Outcome::Held);
    let window = probe.fresh(world.shape.usual.min(4))?;
    probe.lane.flush()?;
    probe.lane.cover(Op::Read, window)?;
    for wants_ten in [true, false] {
        let (cdb, len) = (
            Cdb::transfer(Cdb::READ, wants_ten, false, window.first, window.count as u32),
            world.offset(window.count),
        );
        let name = format!("READ ({}) of {window}", cdb.bytes().len());
        outcome = require(probe, cdb, len as u32, |reply, _| match reply {
            Ok(data) if data.len() as u64 == len && world.verify(&data, window.first).is_ok() => {
                None
            }
            Ok(_) => Some(format!("{name} gives other bytes than a plain read does")),
            // A unit need have only one of the two.
            Err(Answer::Refused(refusal)) if refusal.is_unsupported() => {
                world.desk.pin(&format!("scsi-read{}", cdb.bytes().len()), refusal);
                None
            }
            Err(answer) => Some(format!("{name} gives {answer}")),
        })?;
        if !matches!(outcome, Outcome::Held) {
            break;
        }
    }
    Ok(outcome)
}

/// An allocation length is a limit, however much room the buffer has.
pub(super) fn short_buffer(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    require(probe, Cdb::SHORT_INQUIRY, INQUIRY_BYTES, |reply, buffer| {
        // A bounce buffer may come back whole, as zeros.
        let rest = &buffer[scsi::SHORT_INQUIRY_BYTES..];
        match reply {
            Ok(_) if is_all(rest, PREFILLS[0]) || is_all(rest, 0) => None,
            Ok(_) => {
                Some(format!("an INQUIRY for {} bytes returned more", scsi::SHORT_INQUIRY_BYTES))
            }
            Err(answer) => {
                Some(format!("an INQUIRY for {} bytes gives {answer}", scsi::SHORT_INQUIRY_BYTES))
            }
        }
    })
}

fn refused(probe: &mut Probe<'_, '_>, pin: &str, what: &str, cdb: Cdb, len: u32) -> Step<Outcome> {
    let desk = probe.world.desk;
    require(probe, cdb, len, |reply, _| match reply {
        Err(Answer::Refused(Refusal::Sense(sense))) if sense.is_illegal() => {
            desk.pin(pin, sense);
            None
        }
        Err(answer) => {
            Some(format!("{what} gives {answer}, and should give the sense ILLEGAL REQUEST"))
        }
        // Devices in wide use ignore that field, and no host is harmed.
        Ok(_) if cdb == Cdb::BAD_INQUIRY => {
            desk.pin(pin, "ignored");
            None
        }
        Ok(_) => Some(format!("{what} succeeds, and should give the sense ILLEGAL REQUEST")),
    })
}

pub(super) fn bad_field(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    refused(
        probe,
        "scsi-bad-field",
        "an INQUIRY with a page code and no EVPD",
        Cdb::BAD_INQUIRY,
        INQUIRY_BYTES,
    )
}

pub(super) fn bad_opcode(probe: &mut Probe<'_, '_>) -> Step<Outcome> {
    refused(probe, "scsi-bad-opcode", "the reserved operation code 1Fh", Cdb::RESERVED, 0)
}
