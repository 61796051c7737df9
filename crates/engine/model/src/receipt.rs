//! The work that a trace asked of the disk.

use std::collections::{HashMap, HashSet};

use crate::durability::{Durability, Model};
use crate::signature::Signature;
use crate::timeline::Timeline;
use crate::trace::{Change, SyncScope};
use crate::units::{Inode, OpId};

/// What was looked at in the data directory, through calls.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Reading {
    pub opens: u64,
    pub reads: u64,
    pub read_bytes: u64,
}

/// How often a trace did each thing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Receipt {
    pub writes: u64,
    pub written_bytes: u64,
    pub file_syncs: u64,
    pub directory_syncs: u64,
    pub filesystem_syncs: u64,
    pub renames: u64,
    pub removes: u64,
    /// The syncs that made nothing durable under `posix`, which therefore no portable program
    /// needed in this run: the first of each like group and how many it has, the largest first.
    pub idle_syncs: Vec<(OpId, u64)>,
}

impl Receipt {
    /// Adds up `timeline`.
    pub fn new(timeline: &Timeline) -> Self {
        let durability = Durability::new(timeline, Model::Posix.into());
        let mut receipt = Self::default();
        // The first sync of a new inode saves the inode itself, even if nothing is in it.
        let mut new: HashSet<Inode> = HashSet::new();
        let mut idle: HashMap<Signature, (OpId, u64)> = HashMap::new();
        for op in timeline.ops() {
            let mut saves_inode = false;
            match timeline.change(op) {
                Change::Create { inode, .. } => new.extend([inode]),
                Change::Write { data, .. } => {
                    receipt.writes += 1;
                    receipt.written_bytes += data.len() as u64;
                }
                Change::Rename { .. } | Change::Exchange { .. } => receipt.renames += 1,
                Change::Unlink { .. } => receipt.removes += 1,
                Change::Sync { scope: SyncScope::Already | SyncScope::Flagged, .. } => continue,
                Change::Sync { inode, .. } | Change::FailedSync { inode, .. } => {
                    saves_inode = new.remove(inode);
                    receipt.directory_syncs += u64::from(timeline.is_dir(*inode));
                    receipt.file_syncs += u64::from(!timeline.is_dir(*inode));
                }
                Change::SyncAll => receipt.filesystem_syncs += 1,
                _ => {}
            }
            if !saves_inode && durability.idle_syncs.binary_search(&op).is_ok() {
                idle.entry(timeline.step(op).pattern).or_insert((op, 0)).1 += 1;
            }
        }
        receipt.idle_syncs = idle.into_values().collect();
        receipt.idle_syncs.sort_unstable_by_key(|&(first, count)| (u64::MAX - count, first));
        receipt
    }
}
