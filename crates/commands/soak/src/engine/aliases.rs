//! Looks for this run's data where it does not belong. A device that wraps both reads and writes looks right from inside the range.

use brownout_base::{Check, Status};

use super::Step;
use super::classify::{Class, misplacement};
use super::diagnosis::claim;
use super::lane::Lane;
use super::world::World;
use crate::Sectors;
use crate::pattern::Header;

/// Where offsets in bytes, and numbers of 512-byte sectors, outgrow 32 bits.
pub(super) const BOUNDARIES: [u64; 2] = [4 << 30, 2 << 40];

/// Reads `sectors`, which are not ours to change, and reports any that holds our data for another place.
fn search(lane: &mut Lane<'_>, sectors: Sectors) -> Step {
    let world = lane.world;
    for part in sectors.chunks(world.shape.usual) {
        let bytes = lane.contents(part)?.unwrap_or_default();
        for (bytes, sector) in bytes.chunks(world.sector_bytes()).zip(part.numbers()) {
            if let Some(header) = Header::read(bytes)
                .filter(|header| header.run == world.pattern.run && header.sector != sector)
            {
                let class = Class::WrongSector;
                let message = format!(
                    "{}: what was written to sector {} is also read at sector {sector}",
                    class.title(),
                    header.sector
                );
                let outside = if world.range.contains(sector) {
                    ""
                } else {
                    "data outside the range may have been overwritten"
                };
                let check = Check::new(format!("data/{}", class.name()), Status::Fail, message)
                    .note("likely cause", misplacement(sector, header.sector, world.offset(1)))
                    .note("expected", "nothing that this run wrote for another place")
                    .note("it claims", claim(bytes, world.pattern.run))
                    .note("beware", outside);
                lane.report(check, Sectors::new(header.sector, 1).within(world.range.numbers()));
                return lane.drain();
            }
        }
    }
    Ok(())
}

/// Reads each sector that differs from `sector` by one lost bit, or by all bits above one.
/// Those of the range are left to the audits, unless `is_unfilled`.
pub(super) fn sample(lane: &mut Lane<'_>, sector: u64, is_unfilled: bool) -> Step {
    let (world, mut aliases) = (lane.world, Vec::new());
    for bit in (8..=world.facts.sectors().ilog2()).map(|power| 1 << power) {
        aliases.extend([sector ^ bit, sector % bit]);
    }
    aliases.sort_unstable();
    aliases.dedup();
    aliases.retain(|&alias| {
        alias < world.facts.sectors() && (is_unfilled || !world.range.contains(alias))
    });
    aliases.into_iter().try_for_each(|alias| search(lane, Sectors::new(alias, 1)))
}

/// Where the part of `range` above `boundary` would be if it wrapped there, less the range itself.
fn below(range: Sectors, boundary: u64) -> impl Iterator<Item = Sectors> {
    let above = range.within(boundary..u64::MAX);
    let wrapped = Sectors::new(above.first % boundary, above.count.min(boundary));
    let parts =
        [wrapped.within(0..boundary), Sectors::new(0, wrapped.end().saturating_sub(boundary))];
    parts.into_iter().map(move |part| part.within(0..range.first)).filter(|part| part.count > 0)
}

/// The sectors before the range that `sectors` would be if the target wrapped at a boundary.
pub(super) fn of(world: &World<'_>, sectors: Sectors) -> Vec<Sectors> {
    // Sectors of another size outgrow 32 bits elsewhere.
    let mut boundaries: Vec<u64> =
        BOUNDARIES.iter().map(|bytes| bytes / world.offset(1)).chain([1 << 32]).collect();
    boundaries.dedup();
    let parts = boundaries.into_iter().flat_map(|boundary| below(sectors, boundary));
    parts.map(|part| part.within(0..world.range.first)).filter(|part| part.count > 0).collect()
}

/// Reads all aliases below the boundaries, and returns how many sectors they are.
pub(super) fn sweep(lane: &mut Lane<'_>) -> Step<u64> {
    let parts = of(lane.world, lane.world.range);
    parts.iter().try_for_each(|&part| search(lane, part))?;
    Ok(parts.iter().map(|part| part.count).sum())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_alias_outside_the_range_is_read() {
        for (first, count) in (0..35).flat_map(|first| (1..25).map(move |count| (first, count))) {
            let range = Sectors::new(first, count);
            let aliases = range.numbers().filter(|&sector| sector >= 10).map(|sector| sector % 10);
            let expected: BTreeSet<u64> = aliases.filter(|&alias| !range.contains(alias)).collect();
            assert_eq!(
                below(range, 10).flat_map(Sectors::numbers).collect::<BTreeSet<u64>>(),
                expected,
                "{range}"
            );
        }
    }
}
