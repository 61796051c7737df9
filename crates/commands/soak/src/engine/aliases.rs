//! Detects address wrap-around, by looking for this run's data at sectors where it was not written.
//!
//! An *alias* of a sector is where that sector would land if the target dropped high address bits.
//! A device that wraps both reads and writes looks correct from inside the range, so the aliases
//! outside the range must be read too.

use super::EngineResult;
use super::classify::{DamageKind, misplacement_cause};
use super::diagnosis::describe_header;
use super::io_queue::IoQueue;
use super::shared::SharedState;
use crate::LbaRange;
use crate::pattern::SectorHeader;

/// The sizes at which a byte offset, and a number of 512-byte sectors, no longer fit in 32 bits.
pub(super) const BOUNDARIES: [u64; 2] = [4 << 30, 2 << 40];

/// Reads `sectors`, and reports the first that holds data which this run wrote to another sector.
fn check_not_aliased(queue: &mut IoQueue, sectors: LbaRange) -> EngineResult {
    let shared = queue.shared;
    for part in sectors.chunks(shared.limits.chunk_sectors) {
        let bytes = queue.read_unverified(part)?.unwrap_or_default();
        for (bytes, sector) in shared.info.split(&bytes, part) {
            let Some(header) = SectorHeader::parse(bytes) else { continue };
            if header.run_id != shared.pattern.run_id || header.sector == sector {
                continue;
            }
            let (kind, source) = (DamageKind::WrongSector, header.sector);
            let symptom =
                format!("the data written to sector {source} also appears at sector {sector}");
            let mut check = kind
                .failure(&symptom)
                .note("likely cause", misplacement_cause(sector, source, shared.offset(1)))
                .note("expected", "no data that this run wrote to another sector")
                .note("it claims", describe_header(bytes, shared.pattern.run_id));
            if !shared.range.contains(sector) {
                check = check.note("beware", "data outside the range may have been overwritten");
            }
            queue.report(check, LbaRange::one(source).clip(shared.range.numbers()));
            return queue.drain();
        }
    }
    Ok(())
}

/// Reads each sector whose number is `sector` with one bit flipped, or with its high bits dropped.
/// Sectors inside the range are left to the audits, unless the range `is_unfilled`.
pub(super) fn check_sample(queue: &mut IoQueue, sector: u64, is_unfilled: bool) -> EngineResult {
    let (shared, mut aliases) = (queue.shared, Vec::new());
    for bit in (8..=shared.info.sectors().ilog2()).map(|power| 1 << power) {
        aliases.extend([sector ^ bit, sector % bit]);
    }
    aliases.sort_unstable();
    aliases.dedup();
    aliases.retain(|&alias| {
        alias < shared.info.sectors() && (is_unfilled || !shared.range.contains(alias))
    });
    aliases.into_iter().try_for_each(|alias| check_not_aliased(queue, LbaRange::one(alias)))
}

/// Where the part of `range` above `boundary` would land if addresses wrapped at `boundary`,
/// excluding `range` itself.
fn wrapped_ranges(range: LbaRange, boundary: u64) -> impl Iterator<Item = LbaRange> {
    let above = range.clip(boundary..u64::MAX);
    let wrapped = LbaRange::new(above.first % boundary, above.count.min(boundary));
    let parts =
        [wrapped.clip(0..boundary), LbaRange::new(0, wrapped.end().saturating_sub(boundary))];
    parts.into_iter().map(move |part| part.clip(0..range.first)).filter(|part| part.count > 0)
}

/// The sectors below the test range on which `sectors` would land if the target wrapped addresses.
pub(super) fn aliases_of(shared: &SharedState, sectors: LbaRange) -> Vec<LbaRange> {
    // With sectors larger than 512 bytes, sector numbers overflow 32 bits above 2 TiB.
    let mut boundaries: Vec<u64> =
        BOUNDARIES.iter().map(|bytes| bytes / shared.offset(1)).chain([1 << 32]).collect();
    boundaries.dedup();
    let parts = boundaries.into_iter().flat_map(|boundary| wrapped_ranges(sectors, boundary));
    parts.map(|part| part.clip(0..shared.range.first)).filter(|part| part.count > 0).collect()
}

/// Reads every alias of the test range, and returns the number of sectors read.
pub(super) fn check_all(queue: &mut IoQueue) -> EngineResult<u64> {
    let parts = aliases_of(queue.shared, queue.shared.range);
    parts.iter().try_for_each(|&part| check_not_aliased(queue, part))?;
    Ok(parts.iter().map(|part| part.count).sum())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_alias_outside_the_range_is_read() {
        for (first, count) in (0..35).flat_map(|first| (1..25).map(move |count| (first, count))) {
            let range = LbaRange::new(first, count);
            let aliases = range.numbers().filter(|&sector| sector >= 10).map(|sector| sector % 10);
            let expected: BTreeSet<u64> = aliases.filter(|&alias| !range.contains(alias)).collect();
            assert_eq!(
                wrapped_ranges(range, 10).flat_map(LbaRange::numbers).collect::<BTreeSet<u64>>(),
                expected,
                "{range}"
            );
        }
    }
}
