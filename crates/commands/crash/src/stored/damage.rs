//! The stored form of the damage at rest in a finding.

use std::sync::Arc;

use brownout_explore::{CrashState, DamagedState};
use brownout_model::{BitPosition, ByteSpan, Damage, DamageEffect, TreePath};
use serde::{Deserialize, Serialize};

use super::format::{StoredBytes, StoredRange};

/// The damage that is done to a finding's crash state before the recovery.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredDamage {
    path: StoredBytes,
    effect: StoredDamageEffect,
    /// How many bytes of the state's acknowledgements the check is given.
    acked: usize,
    /// If only the last commit was lost, how many bytes were acknowledged before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    acked_before_commit: Option<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredDamageEffect {
    Flip { offset: u64, bit: u8 },
    Zero(StoredRange),
    Misplace { sector: StoredRange, source: StoredBytes, source_offset: u64 },
    Truncate(u64),
    Remove,
}

impl StoredDamage {
    pub(super) fn new(state: &DamagedState) -> Self {
        let effect = match state.damage.effect.clone() {
            DamageEffect::Flip(BitPosition { offset, bit }) => {
                StoredDamageEffect::Flip { offset, bit }
            }
            DamageEffect::Zero(sector) => StoredDamageEffect::Zero((sector.start, sector.end)),
            DamageEffect::Misplace { sector, source, source_offset } => {
                let (sector, source) =
                    ((sector.start, sector.end), StoredBytes::new(source.as_bytes()));
                StoredDamageEffect::Misplace { sector, source, source_offset }
            }
            DamageEffect::Truncate(size) => StoredDamageEffect::Truncate(size),
            DamageEffect::Remove => StoredDamageEffect::Remove,
        };
        let path = StoredBytes::new(state.damage.path.as_bytes());
        let (acked, acked_before_commit) = (state.input.acks.len(), state.acked_before_commit);
        Self { path, effect, acked, acked_before_commit }
    }

    /// Damages `intact` again. Returns `None` if that state lacks the damaged file or bytes.
    pub(super) fn rebuild(&self, intact: &Arc<CrashState>) -> Option<DamagedState> {
        let span = |(start, end): StoredRange| ByteSpan { start, end };
        let path = |path: StoredBytes| TreePath::new(&path.into_bytes());
        let effect = match self.effect.clone() {
            StoredDamageEffect::Flip { offset, bit } => {
                DamageEffect::Flip(BitPosition { offset, bit })
            }
            StoredDamageEffect::Zero(sector) => DamageEffect::Zero(span(sector)),
            StoredDamageEffect::Misplace { sector, source, source_offset } => {
                DamageEffect::Misplace { sector: span(sector), source: path(source), source_offset }
            }
            StoredDamageEffect::Truncate(size) => DamageEffect::Truncate(size),
            StoredDamageEffect::Remove => DamageEffect::Remove,
        };
        let damage = Damage { path: path(self.path.clone()), effect };
        let state = DamagedState::new(intact, damage)?.with_acked(self.acked);
        Some(DamagedState { acked_before_commit: self.acked_before_commit, ..state })
    }
}
