//! Plans the damage to try in each [region](super::regions). Every group of regions is damaged
//! before any group is damaged in many places.
//!
//! The coverage floor requires each kind of damage in the first few regions of each group.

use std::collections::HashSet;

use brownout_model::{
    BitPosition, ByteSpan, Damage, DamageEffect, DamageKind, FileContent, FileTree, PAGE_BYTES,
    SECTOR_BYTES, TreePath, aimed_bits, spread_order,
};

use super::regions::{DamageRegion, GroupKey, RegionSource};

/// Bits are flipped only in this many bytes at the start of a region. The rest of a long region is
/// covered by the regions of its pages.
const MAX_RECORD_BYTES: u64 = 16 << 10;
/// The maximum number of places in one region at which a sector is damaged.
const MAX_REGION_SECTORS: usize = 8;
/// The least rank up to which damage is planned. It is beyond all of the coverage floor.
const MIN_RANKS: usize = 32;
/// A group that an earlier state also has gets this many times less damage.
const REPEATED_GROUP_DIVISOR: usize = 8;

/// Damage to try on one of the stage's states.
pub(super) struct PlannedDamage {
    /// The index of the state.
    pub(super) state: usize,
    pub(super) damage: Damage,
    /// Whether the coverage floor requires this damage.
    pub(super) is_required: bool,
    /// Damage with a lower rank is tried earlier.
    rank: usize,
}

/// Builds one ordered list of damage for several states.
pub(super) struct DamagePlanner<'a> {
    kinds: &'a [DamageKind],
    /// How much damage to plan beyond the coverage floor.
    extra: usize,
    seen_groups: HashSet<GroupKey>,
    pub(super) planned: Vec<PlannedDamage>,
}

/// How much damage of `kind` the coverage floor requires in the `nth` region of a group.
fn required_count(kind: DamageKind, nth: usize) -> usize {
    match (kind, nth) {
        // A low bit in each of 16 header bytes and in 2 later bytes, and a high bit in 8 bytes.
        (DamageKind::BitFlip, 0) => 26,
        (DamageKind::BitFlip, ..10) | (_, ..3) => 3,
        _ => 0,
    }
}

impl<'a> DamagePlanner<'a> {
    pub(super) fn new(kinds: &'a [DamageKind], extra: usize) -> Self {
        Self { kinds, extra, seen_groups: HashSet::new(), planned: Vec::new() }
    }

    /// Plans damage to the `groups` of regions in `tree`, the files of the state at index `state`.
    pub(super) fn add(
        &mut self,
        state: usize,
        tree: &FileTree,
        groups: &[(GroupKey, Vec<DamageRegion>)],
    ) {
        let max_rank = (self.extra / groups.len().max(1)).max(MIN_RANKS);
        for (key, regions) in groups {
            let is_new = self.seen_groups.insert(key.clone());
            let weight = if is_new { 1 } else { REPEATED_GROUP_DIVISOR };
            for &kind in self.kinds {
                if (kind == DamageKind::MissingFile) != (key.1 == RegionSource::Existence) {
                    continue;
                }
                for (nth, region) in regions.iter().enumerate().take(max_rank / weight) {
                    let step = (nth + 1) * weight;
                    let effects = effects_in(kind, tree, region, regions).into_iter();
                    for (turn, effect) in effects.enumerate().take(max_rank / step) {
                        self.planned.push(PlannedDamage {
                            state,
                            damage: Damage { path: region.path.clone(), effect },
                            is_required: is_new && turn < required_count(kind, nth),
                            rank: step * (turn + 1),
                        });
                    }
                }
            }
        }
        self.planned.sort_by_key(|planned| (!planned.is_required, planned.rank));
        let mut seen = HashSet::new();
        self.planned.retain(|planned| seen.insert((planned.state, planned.damage.clone())));
        let required = self.planned.partition_point(|planned| planned.is_required);
        self.planned.truncate(required + self.extra);
    }
}

/// The damage of `kind` to try in `region`, which is one of `group`, in order. Each changes the
/// file.
fn effects_in(
    kind: DamageKind,
    tree: &FileTree,
    region: &DamageRegion,
    group: &[DamageRegion],
) -> Vec<DamageEffect> {
    let Some(content) = tree.content_at(&region.path) else { return Vec::new() };
    let (span, mut effects) = (region.span, Vec::new());
    match kind {
        DamageKind::BitFlip => {
            let record = content.read(ByteSpan::at(span.start, span.len().min(MAX_RECORD_BYTES)));
            for BitPosition { offset, bit } in aimed_bits(&record) {
                effects.push(DamageEffect::Flip(BitPosition { offset: span.start + offset, bit }));
            }
        }
        DamageKind::ZeroedSector => {
            let sectors = sectors_in(content, span).into_iter().map(|(sector, _)| sector);
            let with_data = sectors.filter(|&sector| has_data(&content.read(sector)));
            effects.extend(with_data.map(DamageEffect::Zero));
        }
        DamageKind::MisplacedSector => {
            let similar = group.iter().map(|other| &other.path).find(|path| **path != region.path);
            for (sector, unit) in sectors_in(content, span) {
                effects.extend(misplacements(tree, &region.path, similar, sector, unit));
            }
        }
        DamageKind::TruncatedFile => {
            let sizes = [span.start, span.start.midpoint(span.end), span.end.saturating_sub(1)];
            effects.extend(sizes.map(DamageEffect::Truncate));
        }
        DamageKind::MissingFile => effects.push(DamageEffect::Remove),
    }
    effects
}

fn has_data(bytes: &[u8]) -> bool {
    bytes.iter().any(|&byte| byte != 0)
}

/// Some sectors that `span` touches, cut off at the end of the file, each with its full size.
///
/// Disks have sectors of 512 and of 4,096 bytes. Both are tried, because a page's checksum detects
/// a wrong part of the page, but may accept another whole page.
fn sectors_in(content: &FileContent, span: ByteSpan) -> Vec<(ByteSpan, u64)> {
    let (wide, mut sectors) = (span.widened(SECTOR_BYTES), Vec::new());
    for nth in spread_order((wide.len() / SECTOR_BYTES) as usize).take(MAX_REGION_SECTORS) {
        let byte = ByteSpan::at(wide.start + nth as u64 * SECTOR_BYTES, 1);
        for unit in [SECTOR_BYTES, PAGE_BYTES] {
            if let Some(sector) = byte.widened(unit).overlap(ByteSpan::at(0, content.size()))
                && sectors.iter().all(|(known, _)| *known != sector)
            {
                sectors.push((sector, unit));
            }
        }
    }
    sectors
}

/// Ways to fill `sector` of the file `path` with other data. The most plausible data comes from the
/// same place in a `similar` file or in a neighbouring page. Failing that, any other file serves.
fn misplacements(
    tree: &FileTree,
    path: &TreePath,
    similar: Option<&TreePath>,
    sector: ByteSpan,
    unit: u64,
) -> Vec<DamageEffect> {
    let read = |file: &TreePath, offset: u64| {
        let mut bytes = tree.content_at(file)?.read(ByteSpan::at(offset, sector.len()));
        bytes.resize(sector.len() as usize, 0);
        Some(bytes)
    };
    let original = read(path, sector.start);
    let copy_of = |source: &TreePath, source_offset: u64| {
        let bytes = read(source, source_offset).filter(|bytes| has_data(bytes));
        (bytes.is_some() && bytes != original).then(|| DamageEffect::Misplace {
            sector,
            source: source.clone(),
            source_offset,
        })
    };
    let start = sector.start;
    let neighbours = [PAGE_BYTES, unit].map(|by| [start.checked_sub(by), start.checked_add(by)]);
    let mut effects = Vec::from_iter(similar.and_then(|file| copy_of(file, start)));
    effects.extend(neighbours.into_iter().flatten().flatten().find_map(|at| copy_of(path, at)));
    if effects.is_empty() && original.as_deref().is_some_and(has_data) {
        effects.extend(tree.files().find_map(|(file, ..)| copy_of(&file, 0)));
    }
    effects
}
