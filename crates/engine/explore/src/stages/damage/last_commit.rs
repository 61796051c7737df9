//! Finds the writes whose damage a correct program cannot tell from a write that a power failure
//! tore.
//!
//! A log's last record with a bad checksum may never have been acknowledged, so the recovery must
//! drop it. A write counts as such a record if all of these hold:
//!
//! - It belongs to the last commit: the last writes to the files that the recovery reads, between
//!   two acknowledgements.
//! - Its file was not written, renamed or linked afterwards, which would prove it complete.
//!   Within the commit, a later write proves that only if a sync of the file precedes it.
//! - Its call site also wrote for an earlier commit. Damage to that commit has another id, so
//!   expecting this loss does not excuse a program that detects no damage at all.

use std::collections::HashSet;

use brownout_model::{ByteSpan, Change, Damage, FileTree, Inode, OpId};

use super::regions::{UsedFiles, call_site, written_span};
use crate::CrashState;

/// The last acknowledged commit before a crash state.
pub(super) struct LastCommit {
    /// How many bytes had been acknowledged before the commit.
    pub(super) acked_before: usize,
    writes: Vec<(Inode, ByteSpan)>,
}

impl LastCommit {
    /// The last commit in `state`, if another commit precedes it.
    pub(super) fn find(state: &CrashState, used: &UsedFiles) -> Option<Self> {
        let (timeline, end) = (&*state.execution.timeline, state.crash.point.0);
        let before = |end: u32| (0..end).map(OpId);
        let written = |op| written_span(timeline, op).filter(|(inode, _)| used.is_read(*inode));
        let last_ack = before(end).rfind(|&op| timeline.is_ack(op))?;
        let last_write = before(last_ack.0).rfind(|&op| written(op).is_some())?;
        let previous_ack = before(last_write.0).rfind(|&op| timeline.is_ack(op))?;
        let earlier_writes = before(previous_ack.0).filter(|&op| written(op).is_some());
        let earlier_sites: HashSet<u64> =
            earlier_writes.map(|op| call_site(timeline, op)).collect();
        let mut acked_before = timeline.acked_at(previous_ack.after());
        let mut writes: Vec<(Inode, ByteSpan)> = Vec::new();
        let mut synced: Vec<Inode> = Vec::new();
        for op in (previous_ack.0..end).map(OpId) {
            let proves_completion = match timeline.change(op) {
                Change::Write { .. } if op > last_ack => true,
                Change::Write { inode, .. } if synced.contains(inode) => {
                    // The synced writes may be an older commit that was acknowledged late.
                    acked_before = timeline.acked_at(last_ack.before());
                    synced.retain(|other| other != inode);
                    writes.retain(|(other, _)| other != inode);
                    false
                }
                Change::Sync { inode, .. } => {
                    synced.extend(writes.iter().any(|(other, _)| other == inode).then_some(*inode));
                    false
                }
                Change::SyncAll => {
                    synced = writes.iter().map(|(inode, _)| *inode).collect();
                    false
                }
                Change::Rename { .. } | Change::Exchange { .. } | Change::Link { .. } => true,
                _ => false,
            };
            if proves_completion {
                writes.retain(|(inode, _)| Some(*inode) != timeline.subject(op));
            } else if earlier_sites.contains(&call_site(timeline, op)) {
                writes.extend(written(op));
            }
        }
        Some(Self { acked_before, writes })
    }

    /// Whether `damage` to `tree` hits a write of this commit.
    pub(super) fn is_hit(&self, tree: &FileTree, damage: &Damage) -> bool {
        let (Some(file), Some(span)) = (tree.lookup(damage.path.as_bytes()), damage.span()) else {
            return false;
        };
        self.writes.iter().any(|(inode, written)| *inode == file && written.overlap(span).is_some())
    }
}
