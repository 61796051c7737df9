//! Verifies a ledger after a power cut: each sector must hold the promised write or a later one.
//! Nothing is written to the target.

use std::collections::BTreeMap;

use brownout_base::{Check, Status, WarningKind, format_size, pluralize};

use super::context::{EngineContext, failure};
use super::diagnosis::describe_header;
use super::guarded_link::RangeCheckedLink;
use super::limits::IoLimits;
use super::{EngineResult, opening, power_cut};
use crate::ledger::{CompletedWrite, LedgerContents, LedgerHeader};
use crate::message::EngineRequest;
use crate::pattern::{SectorHeader, SectorPattern, is_all};
use crate::target::IoReply;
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
    /// Parts of two writes, both new enough. No protocol here makes over 512 bytes atomic.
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
        None if is_all(bytes, 0) => BrokenPromise::LostWrite,
        _ => BrokenPromise::Damaged,
    })
}

/// The sectors that broke their promise in one way: how many, and the first of them.
struct DurabilityViolations {
    count: u64,
    first: u64,
    serial: u64,
    found: String,
}

fn finding(loss: BrokenPromise, sectors: &DurabilityViolations) -> Check {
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
    let check = failure(loss.id(), format!("{} {what}", pluralize(sectors.count, "sector")))
        .note("the first", format!("sector {}", sectors.first))
        .note("promised", format!("request {}, or a later one", sectors.serial))
        .note("it claims", &sectors.found)
        .note("likely cause", cause);
    match loss {
        BrokenPromise::Torn => check.into_warning(WarningKind::AllowedBehaviour),
        _ => check,
    }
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

/// The negative control: whether the verifier rejects a damaged copy of an intact sector, and
/// rejects the sector itself when a later write is promised.
fn control_passes(pattern: &SectorPattern, bytes: &[u8], sector: u64, serial: u64) -> bool {
    let damaged = [&bytes[..100], &[!bytes[100]], &bytes[101..]].concat();
    let later = pattern.serial_at_end(bytes) + 1;
    verify_sector(pattern, &damaged, sector, serial) == Some(BrokenPromise::Damaged)
        && verify_sector(pattern, bytes, sector, later) == Some(BrokenPromise::LostWrite)
}

/// Reads sectors from the target, and compares them with the writes that they should hold.
struct LedgerVerifier {
    link: RangeCheckedLink,
    pattern: SectorPattern,
    chunk_sectors: u64,
}

impl LedgerVerifier {
    /// Whether any of the unflushed `writes` is missing, which proves a real power cut.
    fn has_lost_any(&mut self, writes: &[CompletedWrite]) -> EngineResult<bool> {
        for write in writes {
            for part in write.sectors.chunks(self.chunk_sectors) {
                let read = self.link.info().read(part);
                let Some(buffer) = self.link.try_read(read)? else { continue };
                for (bytes, sector) in self.link.info().split(buffer.bytes(), part) {
                    if verify_sector(&self.pattern, bytes, sector, write.serial).is_some() {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }

    /// Verifies and reports `promises`. Returns whether any was broken.
    fn verify(&mut self, ctx: &EngineContext, promises: &[CompletedWrite]) -> EngineResult<bool> {
        let (info, pattern) = (self.link.info().clone(), &self.pattern);
        let mut losses = BTreeMap::new();
        let mut intact = 0;
        let mut has_control_failed = false;
        for batch in batches(promises, self.chunk_sectors) {
            let start = batch[0].sectors.first;
            let request =
                info.read(LbaRange::new(start, batch[batch.len() - 1].sectors.end() - start));
            let (buffer, reply) = self.link.call(request)?;
            if reply == IoReply::LinkDown {
                return Err(self.link.report_link_error(Some(request)));
            }
            let is_read = reply.completes(request);
            for CompletedWrite { serial, sectors } in batch {
                for sector in sectors.numbers() {
                    let at = info.offset(sector - start) as usize;
                    let bytes = &buffer.bytes()[at..][..info.sector_bytes as usize];
                    let loss = match is_read {
                        true => verify_sector(pattern, bytes, sector, serial),
                        false => Some(BrokenPromise::Unreadable),
                    };
                    let Some(loss) = loss else {
                        has_control_failed |=
                            intact == 0 && !control_passes(pattern, bytes, sector, serial);
                        intact += 1;
                        continue;
                    };
                    ctx.mark_bad(info.byte_range(LbaRange::one(sector)), loss.id());
                    let broken = losses.entry(loss).or_insert_with(|| {
                        let found = match is_read {
                            true => describe_header(bytes, pattern.run_id),
                            false => format!("nothing: the {request} returned {reply}"),
                        };
                        DurabilityViolations { count: 0, first: sector, serial, found }
                    });
                    broken.count += 1;
                }
            }
        }
        ctx.count("promised_bytes", info.offset(promises.iter().map(|it| it.sectors.count).sum()));
        ctx.count("kept_bytes", info.offset(intact));
        if has_control_failed {
            let message = "the verifier did not detect deliberate damage to a sector. This is a bug in brownout: please report it";
            ctx.simple_check("durability/control", Status::CouldNotRun, message);
        } else if losses.is_empty() {
            let size = format_size(info.offset(intact));
            let message = format!("all {size} that flush or FUA made durable is intact");
            ctx.simple_check("durability/promises", Status::Pass, message);
        }
        for (&loss, sectors) in &losses {
            ctx.supervisor.call(EngineRequest::Report(finding(loss, sectors).into(), Vec::new()));
        }
        Ok(!losses.is_empty())
    }
}

pub(super) fn verify(ctx: &'static EngineContext, ledger: &LedgerContents) -> EngineResult {
    let LedgerHeader { run_id, seed, sector_bytes, .. } = ledger.header;
    if ledger.promises.is_empty() {
        return Err(Error::EmptyLedger.into());
    }
    let mut link = opening::open_first_link(ctx)?;
    if link.info().sector_bytes != sector_bytes {
        return Err(Error::LedgerMismatch(format!("sectors of {sector_bytes} bytes")).into());
    }
    let chunk_sectors = IoLimits::new(ctx, link.info())?.chunk_sectors;
    ctx.charts.lock().sector_bytes = Some(sector_bytes.into());
    link.drop_page_cache()?;
    ctx.note("scope", "this result is only as strong as the power cut. Killing a server leaves its machine's page cache intact, which tests only a crash of the process");
    let pattern = SectorPattern::new(run_id, seed, sector_bytes);
    let mut verifier = LedgerVerifier { link, pattern, chunk_sectors };
    let is_broken = verifier.verify(ctx, &ledger.promises)?;
    if let Some(cut) = &ctx.plan.power_cut {
        let lost_data = is_broken || verifier.has_lost_any(&cut.unflushed)?;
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
        let data = |serial: u64| {
            let mut bytes = vec![0; 1024];
            pattern.fill(&mut bytes, 4, serial, WriteOrigin { serial, ..WriteOrigin::unknown(4) });
            bytes
        };
        for (start, tear, end, loss) in [
            (5, 512, 5, None),
            (6, 512, 6, None),
            (4, 512, 4, Some(BrokenPromise::LostWrite)),
            (5, 512, 6, Some(BrokenPromise::Torn)),
            (5, 512, 4, Some(BrokenPromise::Damaged)),
            (5, 300, 6, Some(BrokenPromise::Damaged)),
        ] {
            let bytes = [&data(start)[..tear], &data(end)[tear..]].concat();
            assert_eq!(verify_sector(&pattern, &bytes, 4, 5), loss);
        }
    }
}
