//! Verifies a ledger after a power cut: each sector must hold the promised write or a later one.
//! Nothing is written to the target.

use std::collections::BTreeMap;

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_report::format_size;

use super::context::EngineContext;
use super::diagnosis::describe_header;
use super::guarded_link::{GuardedLink, PREFILLS};
use super::opening::{self, IoLimits};
use super::{EngineResult, power_cut};
use crate::ledger::{CompletedWrite, LedgerContents, LedgerHeader};
use crate::pattern::{SectorHeader, SectorPattern};
use crate::target::{BlockTarget, IoOp, IoReply, IoRequest};
use crate::{Error, LbaRange};

/// More requests than any run makes. A serial number this far past the promised one is corruption.
const MAX_SERIAL_GAP: u64 = 1 << 44;

/// What a sector holds in place of the write that the ledger says is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum BrokenPromise {
    LostWrite,
    Misplaced,
    Damaged,
    Unreadable,
    /// Parts of two writes, both new enough. No supported protocol makes more than 512 bytes
    /// atomic.
    Torn,
}

impl BrokenPromise {
    fn id(self) -> &'static str {
        match self {
            Self::LostWrite => "durability/lost-write",
            Self::Misplaced => "durability/wrong-sector",
            Self::Damaged => "durability/damaged",
            Self::Unreadable => "durability/unreadable",
            Self::Torn => "durability/torn-sector",
        }
    }
}

/// Checks that `bytes` hold write number `promised` or a later one, and says what is wrong if not.
fn verify_sector(
    pattern: &SectorPattern,
    bytes: &[u8],
    sector: u64,
    promised: u64,
) -> Option<BrokenPromise> {
    if let Some(header) = pattern.verify(bytes, sector) {
        return (header.origin.serial < promised).then_some(BrokenPromise::LostWrite);
    }
    let (header, at_end) = (SectorHeader::parse(bytes), pattern.serial_at_end(bytes));
    let is_new_enough =
        |serial: u64| (promised..promised.saturating_add(MAX_SERIAL_GAP)).contains(&serial);
    // The serials at both ends are new enough, so no piece between may be older than both.
    let is_torn = || {
        pattern.piece_generations(bytes, sector).is_some_and(|all| {
            let oldest = all[0].min(all[all.len() - 1]);
            all.iter().all(|&one| one >= oldest) && all.iter().any(|&one| one != oldest)
        })
    };
    Some(match header {
        Some(header) if header.sector != sector => BrokenPromise::Misplaced,
        Some(header) if header.run_id != pattern.run_id => BrokenPromise::LostWrite,
        Some(SectorHeader { origin, .. })
            if is_new_enough(origin.serial) && is_new_enough(at_end) && is_torn() =>
        {
            BrokenPromise::Torn
        }
        None if crate::pattern::is_all(bytes, 0) => BrokenPromise::LostWrite,
        _ => BrokenPromise::Damaged,
    })
}

fn report(ctx: &EngineContext, loss: BrokenPromise, (count, first): (u64, Check)) {
    let (what, cause) = match loss {
        BrokenPromise::LostWrite => (
            "lost a write that a flush or FUA had made durable",
            "the target acknowledges a flush or FUA before the data is durable, or another run has since written to the range",
        ),
        BrokenPromise::Misplaced => (
            "held another sector's data after the restart",
            "a mapping that was not made durable together with its data",
        ),
        BrokenPromise::Damaged => (
            "held damaged data after the restart, despite a flush or FUA",
            "data that is moved or rewritten in place without a log",
        ),
        BrokenPromise::Unreadable => (
            "could not be read after the restart, despite a flush or FUA",
            "a mapping or a checksum that was not made durable together with its data",
        ),
        BrokenPromise::Torn => (
            "held parts of two writes after the restart",
            "the power failed during a write, and this target does not write a sector atomically",
        ),
    };
    let mut check = Check {
        id: loss.id().to_owned(),
        message: format!("{} {what}", pluralize(count, "sector")),
        ..first
    };
    if loss == BrokenPromise::Torn {
        check = check.into_warning(WarningKind::AllowedBehaviour);
    }
    ctx.supervisor.ask(crate::message::EngineQuestion::Finding(
        check.note("likely cause", cause).into(),
        Vec::new(),
    ));
}

/// Groups `promises` into batches that each fit in one read of at most `max` sectors.
fn batches(promises: &[CompletedWrite], max: u64) -> impl Iterator<Item = Vec<CompletedWrite>> {
    let split = promises.iter().flat_map(move |&promise| {
        promise.sectors.chunks(max).map(move |sectors| CompletedWrite { sectors, ..promise })
    });
    let mut split = split.peekable();
    std::iter::from_fn(move || {
        let mut batch = vec![split.next()?];
        let end = batch[0].sectors.first + max;
        batch.extend(std::iter::from_fn(|| split.next_if(|next| next.sectors.end() <= end)));
        Some(batch)
    })
}

/// Whether any of the unflushed `writes` is missing from the target, which proves a real power cut.
fn has_lost_any(
    link: &mut GuardedLink,
    pattern: &SectorPattern,
    writes: &[CompletedWrite],
    max: u64,
) -> EngineResult<bool> {
    let (sector_bytes, dialect) = (u64::from(link.info().sector_bytes), link.info().dialects[0]);
    for write in writes {
        for part in write.sectors.chunks(max) {
            let (offset, len) = (part.first * sector_bytes, (part.count * sector_bytes) as u32);
            let read = IoRequest::new(IoOp::Read, offset, len, dialect);
            let Some(buffer) = link.try_read(read, PREFILLS[0])? else { continue };
            let mut sectors = buffer.bytes().chunks(sector_bytes as usize).zip(part.numbers());
            if sectors.any(|(bytes, sector)| {
                verify_sector(pattern, bytes, sector, write.serial).is_some()
            }) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Verifies and reports `promises`. Returns whether any was broken.
fn verify_promises(
    ctx: &EngineContext,
    link: &mut GuardedLink,
    pattern: &SectorPattern,
    promises: &[CompletedWrite],
    max: u64,
) -> EngineResult<bool> {
    let (sector_bytes, dialect) = (u64::from(link.info().sector_bytes), link.info().dialects[0]);
    let (mut losses, mut intact_bytes, mut control_passed) = (BTreeMap::new(), 0, None);
    for batch in batches(promises, max) {
        let read = LbaRange::new(
            batch[0].sectors.first,
            batch[batch.len() - 1].sectors.end() - batch[0].sectors.first,
        );
        let request = IoRequest::new(
            IoOp::Read,
            read.first * sector_bytes,
            (read.count * sector_bytes) as u32,
            dialect,
        );
        let (buffer, reply) = link.call(request)?;
        if reply == IoReply::LinkDown {
            return Err(link.report_link_error(Some(request)));
        }
        for (sector, serial) in batch
            .iter()
            .flat_map(|promise| promise.sectors.numbers().map(|sector| (sector, promise.serial)))
        {
            let bytes = &buffer.bytes()[((sector - read.first) * sector_bytes) as usize..]
                [..sector_bytes as usize];
            let is_read = reply == IoReply::Done(request.len.into());
            let Some(loss) = (if is_read {
                verify_sector(pattern, bytes, sector, serial)
            } else {
                Some(BrokenPromise::Unreadable)
            }) else {
                intact_bytes += sector_bytes;
                control_passed.get_or_insert_with(|| {
                    let damaged = [&bytes[..100], &[!bytes[100]], &bytes[101..]].concat();
                    let later = pattern.serial_at_end(bytes) + 1;
                    verify_sector(pattern, &damaged, sector, serial) == Some(BrokenPromise::Damaged)
                        && verify_sector(pattern, bytes, sector, later)
                            == Some(BrokenPromise::LostWrite)
                });
                continue;
            };
            let first = || {
                let found = if is_read {
                    describe_header(bytes, pattern.run_id)
                } else {
                    format!("nothing: the {request} returned {reply}")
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
            ctx.mark_bad(sector * sector_bytes..(sector + 1) * sector_bytes, loss.id());
            losses.entry(loss).or_insert_with(first).0 += 1;
        }
    }
    ctx.count(
        "promised_bytes",
        promises.iter().map(|promise| promise.sectors.count * sector_bytes).sum(),
    );
    ctx.count("kept_bytes", intact_bytes);
    if control_passed == Some(false) {
        ctx.check(Check::new(
            "durability/control",
            Status::CouldNotRun,
            "the verifier did not detect deliberate damage to a sector. This is a bug in brownout: please report it",
        ));
    } else if losses.is_empty() {
        ctx.pass(
            "durability/promises",
            format!("all {} that flush or FUA made durable is intact", format_size(intact_bytes)),
        );
    }
    let is_broken = !losses.is_empty();
    losses.into_iter().for_each(|(loss, found)| report(ctx, loss, found));
    Ok(is_broken)
}

pub(super) fn verify(
    ctx: &'static EngineContext,
    target: &dyn BlockTarget,
    ledger: &LedgerContents,
) -> EngineResult {
    let LedgerHeader { run_id, seed, sector_bytes, .. } = ledger.header;
    if ledger.promises.is_empty() {
        return Err(Error::EmptyLedger.into());
    }
    let mut link = opening::open_first_link(ctx, target)?;
    let info = link.info().clone();
    if info.sector_bytes != sector_bytes {
        return Err(Error::LedgerMismatch(format!("sectors of {sector_bytes} bytes")).into());
    }
    let limits = IoLimits::new(ctx, &info)?;
    crate::locked(&ctx.charts).sector_bytes = Some(sector_bytes.into());
    if info.is_cached {
        link.call(IoRequest::new(IoOp::Cache, 0, 0, info.dialects[0]))?;
    }
    ctx.note("scope", "this result is only as strong as the power cut. Killing a server leaves its machine's page cache intact, which tests only a crash of the process");
    let pattern = SectorPattern::new(run_id, seed, sector_bytes);
    let is_broken =
        verify_promises(ctx, &mut link, &pattern, &ledger.promises, limits.chunk_sectors)?;
    if let Some(cut) = &ctx.plan.power_cut {
        let lost_data =
            is_broken || has_lost_any(&mut link, &pattern, &cut.unflushed, limits.chunk_sectors)?;
        ctx.check(power_cut::evaluate(cut, lost_data));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pattern::WriteOrigin;

    #[test]
    fn a_tear_is_excused_only_between_writes_that_are_both_new_enough() {
        let pattern = SectorPattern::new(1 << 60, 2, 1024);
        let sector_data = |serial: u64| {
            let mut bytes = vec![0; 1024];
            pattern.fill(
                &mut bytes,
                4,
                serial,
                WriteOrigin { serial, queue: 0, sectors: LbaRange::new(4, 1) },
            );
            bytes
        };
        for (start, end, loss) in [
            (5, 5, None),
            (6, 6, None),
            (4, 4, Some(BrokenPromise::LostWrite)),
            (5, 6, Some(BrokenPromise::Torn)),
            (5, 4, Some(BrokenPromise::Damaged)),
        ] {
            assert_eq!(
                verify_sector(
                    &pattern,
                    &[&sector_data(start)[..512], &sector_data(end)[512..]].concat(),
                    4,
                    5
                ),
                loss
            );
        }
        let inside = [&sector_data(5)[..300], &sector_data(6)[300..]].concat();
        assert_eq!(verify_sector(&pattern, &inside, 4, 5), Some(BrokenPromise::Damaged));
    }
}
