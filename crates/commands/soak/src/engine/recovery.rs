//! After a power cycle: every sector must hold the write that was promised, or a later one. Nothing is written.

use std::collections::BTreeMap;

use brownout_base::{Check, Status, WarningKind, counted};

use super::desk::Desk;
use super::diagnosis::claim;
use super::opening::{self, Shape};
use super::port::{PREFILLS, Port};
use super::{Step, power_cut};
use crate::ledger::{Heading, Promise, Promised};
use crate::pattern::{Header, Pattern};
use crate::sectors::size;
use crate::target::{Answer, Op, Request, Target};
use crate::{Error, Sectors};

/// More requests than any run makes, so that a serial this far ahead is noise.
const MOST_LATER: u64 = 1 << 44;

/// What has become of a sector whose promise was not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    Older,
    Misplaced,
    Damaged,
    Unreadable,
    /// A later write was under way. No protocol here says that more than 512 bytes are written whole.
    Torn,
}

impl Loss {
    fn id(self) -> &'static str {
        match self {
            Self::Older => "durability/lost-write",
            Self::Misplaced => "durability/wrong-sector",
            Self::Damaged => "durability/damaged",
            Self::Unreadable => "durability/unreadable",
            Self::Torn => "durability/torn-sector",
        }
    }
}

fn judge(pattern: &Pattern, bytes: &[u8], sector: u64, promised: u64) -> Option<Loss> {
    if let Some(header) = pattern.intact(bytes, sector) {
        return (header.origin.serial < promised).then_some(Loss::Older);
    }
    let (header, at_end) = (Header::read(bytes), pattern.serial_at_end(bytes));
    let is_due = |serial: u64| (promised..promised.saturating_add(MOST_LATER)).contains(&serial);
    // No piece may be older than both ends, whose serials say that they are new enough.
    let is_torn = || {
        pattern.generations(bytes, sector).is_some_and(|all| {
            let oldest = all[0].min(all[all.len() - 1]);
            all.iter().all(|&one| one >= oldest) && all.iter().any(|&one| one != oldest)
        })
    };
    Some(match header {
        Some(header) if header.sector != sector => Loss::Misplaced,
        Some(header) if header.run != pattern.run => Loss::Older,
        Some(Header { origin, .. }) if is_due(origin.serial) && is_due(at_end) && is_torn() => {
            Loss::Torn
        }
        None if crate::pattern::is_all(bytes, 0) => Loss::Older,
        _ => Loss::Damaged,
    })
}

fn report(desk: &Desk, loss: Loss, (count, first): (u64, Check)) {
    let (what, cause) = match loss {
        Loss::Older => (
            "lost a write that a flush or FUA had promised",
            "a flush or a FUA that lies: it is answered before the data is durable. Or another run has written to the range since",
        ),
        Loss::Misplaced => {
            ("came back with another sector's data", "a mapping that was not durable with its data")
        }
        Loss::Damaged => (
            "came back damaged, though promised",
            "data that is moved or rewritten in place without a log",
        ),
        Loss::Unreadable => (
            "cannot be read, though promised",
            "a mapping or a checksum that was not durable with its data",
        ),
        Loss::Torn => (
            "came back as parts of two writes",
            "the power failed during a write, and a sector is not atomic here",
        ),
    };
    let mut check = Check {
        id: loss.id().to_owned(),
        message: format!("{} {what}", counted(count, "sector")),
        ..first
    };
    if loss == Loss::Torn {
        check = check.into_warning(WarningKind::AllowedBehaviour);
    }
    desk.outlet.ask(crate::message::Question::Finding(
        check.note("likely cause", cause).into(),
        Vec::new(),
    ));
}

/// Runs of promises that one read covers.
fn batches(promises: &[Promise], most: u64) -> impl Iterator<Item = Vec<Promise>> {
    let split = promises.iter().flat_map(move |&promise| {
        promise.sectors.chunks(most).map(move |sectors| Promise { sectors, ..promise })
    });
    let mut split = split.peekable();
    std::iter::from_fn(move || {
        let mut batch = vec![split.next()?];
        let end = batch[0].sectors.first + most;
        batch.extend(std::iter::from_fn(|| split.next_if(|next| next.sectors.end() <= end)));
        Some(batch)
    })
}

/// Whether any of `writes`, which nothing promised to keep, is no longer on the target.
fn has_lost_any(port: &mut Port, pattern: &Pattern, writes: &[Promise], most: u64) -> Step<bool> {
    let (sector_bytes, dialect) = (u64::from(port.facts().sector_bytes), port.facts().dialects[0]);
    for write in writes {
        for part in write.sectors.chunks(most) {
            let (offset, len) = (part.first * sector_bytes, (part.count * sector_bytes) as u32);
            let read = Request::new(Op::Read, offset, len, dialect);
            let Some(buffer) = port.fetch(read, PREFILLS[0])? else { continue };
            let mut sectors = buffer.bytes().chunks(sector_bytes as usize).zip(part.numbers());
            if sectors.any(|(bytes, sector)| judge(pattern, bytes, sector, write.serial).is_some())
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Verifies and reports `promises`. Returns whether any was broken.
fn check_all(
    desk: &Desk,
    port: &mut Port,
    pattern: &Pattern,
    promises: &[Promise],
    most: u64,
) -> Step<bool> {
    let (sector_bytes, dialect) = (u64::from(port.facts().sector_bytes), port.facts().dialects[0]);
    let (mut losses, mut kept, mut is_control_seen) = (BTreeMap::new(), 0, None);
    for batch in batches(promises, most) {
        let read = Sectors::new(
            batch[0].sectors.first,
            batch[batch.len() - 1].sectors.end() - batch[0].sectors.first,
        );
        let request = Request::new(
            Op::Read,
            read.first * sector_bytes,
            (read.count * sector_bytes) as u32,
            dialect,
        );
        let (buffer, answer) = port.call(request)?;
        if answer == Answer::Broken {
            return Err(port.report_breach(Some(request)));
        }
        for (sector, serial) in batch
            .iter()
            .flat_map(|promise| promise.sectors.numbers().map(|sector| (sector, promise.serial)))
        {
            let bytes = &buffer.bytes()[((sector - read.first) * sector_bytes) as usize..]
                [..sector_bytes as usize];
            let is_read = answer == Answer::Done(request.len.into());
            let Some(loss) = (if is_read {
                judge(pattern, bytes, sector, serial)
            } else {
                Some(Loss::Unreadable)
            }) else {
                kept += sector_bytes;
                is_control_seen.get_or_insert_with(|| {
                    let damaged = [&bytes[..100], &[!bytes[100]], &bytes[101..]].concat();
                    let later = pattern.serial_at_end(bytes) + 1;
                    judge(pattern, &damaged, sector, serial) == Some(Loss::Damaged)
                        && judge(pattern, bytes, sector, later) == Some(Loss::Older)
                });
                continue;
            };
            let first = || {
                let found = if is_read {
                    claim(bytes, pattern.run)
                } else {
                    format!("nothing: the {request} gave {answer}")
                };
                let check =
                    Check::new("", Status::Fail, "").note("the first", format!("sector {sector}"));
                (
                    0,
                    check
                        .note("promised", format!("request {serial}, or a later one"))
                        .note("it claims", found),
                )
            };
            desk.mark(sector * sector_bytes..(sector + 1) * sector_bytes, loss.id());
            losses.entry(loss).or_insert_with(first).0 += 1;
        }
    }
    desk.count(
        "promised_bytes",
        promises.iter().map(|promise| promise.sectors.count * sector_bytes).sum(),
    );
    desk.count("kept_bytes", kept);
    if is_control_seen == Some(false) {
        desk.check(Check::new(
            "durability/control",
            Status::CouldNotRun,
            "damage that was done on purpose went unseen. Report this",
        ));
    } else if losses.is_empty() {
        desk.pass(
            "durability/promises",
            format!("all {} that flush and FUA promised are there", size(kept)),
        );
    }
    let is_broken = !losses.is_empty();
    losses.into_iter().for_each(|(loss, found)| report(desk, loss, found));
    Ok(is_broken)
}

pub(super) fn verify(desk: &'static Desk, target: &dyn Target, promised: &Promised) -> Step {
    let Heading { run, seed, sector_bytes, .. } = promised.heading;
    if promised.promises.is_empty() {
        return Err(Error::NothingPromised.into());
    }
    let mut port = opening::first_port(desk, target)?;
    let facts = port.facts().clone();
    if facts.sector_bytes != sector_bytes {
        return Err(Error::OtherTarget(format!("sectors of {sector_bytes} bytes")).into());
    }
    let shape = Shape::new(desk, &facts)?;
    crate::locked(&desk.plots).sector_bytes = Some(sector_bytes.into());
    if facts.is_cached {
        port.call(Request::new(Op::Cache, 0, 0, facts.dialects[0]))?;
    }
    desk.note("scope", "this proves as much as the cut did. Killing a server leaves its machine's cache, so it tests only a crash of the process");
    let pattern = Pattern::new(run, seed, sector_bytes);
    let is_broken = check_all(desk, &mut port, &pattern, &promised.promises, shape.usual)?;
    if let Some(cut) = &desk.plan.power_cut {
        let lost_data =
            is_broken || has_lost_any(&mut port, &pattern, &cut.unflushed, shape.usual)?;
        desk.check(power_cut::judge(cut, lost_data));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pattern::Origin;

    #[test]
    fn a_tear_is_excused_only_between_writes_that_are_both_new_enough() {
        let pattern = Pattern::new(1 << 60, 2, 1024);
        let made = |serial: u64| {
            let mut bytes = vec![0; 1024];
            pattern.write(
                &mut bytes,
                4,
                serial,
                Origin { serial, lane: 0, sectors: Sectors::new(4, 1) },
            );
            bytes
        };
        for (start, end, loss) in [
            (5, 5, None),
            (6, 6, None),
            (4, 4, Some(Loss::Older)),
            (5, 6, Some(Loss::Torn)),
            (5, 4, Some(Loss::Damaged)),
        ] {
            assert_eq!(
                judge(&pattern, &[&made(start)[..512], &made(end)[512..]].concat(), 4, 5),
                loss
            );
        }
        let inside = [&made(5)[..300], &made(6)[300..]].concat();
        assert_eq!(judge(&pattern, &inside, 4, 5), Some(Loss::Damaged));
    }
}
