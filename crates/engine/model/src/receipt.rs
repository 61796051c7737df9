//! Counts the I/O that a trace asked of the disk.

use std::collections::{HashMap, HashSet};

use crate::durability::{DurabilityPoints, PersistenceModel};
use crate::similarity::SimilarityHash;
use crate::timeline::Timeline;
use crate::trace::{Change, SyncScope};
use crate::units::{Inode, OpId};

/// How much a program opened and read in the data directory, through system calls.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the field names are self-explanatory")]
pub struct DataDirReadCounts {
    pub opens: u64,
    pub reads: u64,
    pub read_bytes: u64,
}

/// The number of writes, syncs, renames and removals in a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the field names are self-explanatory")]
pub struct TraceIoCounts {
    pub writes: u64,
    pub written_bytes: u64,
    pub file_syncs: u64,
    pub directory_syncs: u64,
    pub filesystem_syncs: u64,
    pub renames: u64,
    pub removes: u64,
    /// The syncs that made nothing durable under `posix`, so that this run did not need them. Each
    /// group of similar syncs is given as its first operation and its count, largest group first.
    pub redundant_syncs: Vec<(OpId, u64)>,
}

impl TraceIoCounts {
    /// Counts the operations of `timeline`.
    pub fn new(timeline: &Timeline) -> Self {
        let durability = DurabilityPoints::new(timeline, PersistenceModel::Posix.into());
        let mut receipt = Self::default();
        // The first sync of a new inode persists the inode itself, so it is never redundant.
        let mut new_inodes: HashSet<Inode> = HashSet::new();
        let mut redundant: HashMap<SimilarityHash, (OpId, u64)> = HashMap::new();
        for op in timeline.ops() {
            let mut saves_inode = false;
            match timeline.change(op) {
                Change::Create { inode, .. } => new_inodes.extend([inode]),
                Change::Write { data, .. } => {
                    receipt.writes += 1;
                    receipt.written_bytes += data.len() as u64;
                }
                Change::Rename { .. } | Change::Exchange { .. } => receipt.renames += 1,
                Change::Unlink { .. } => receipt.removes += 1,
                Change::Sync {
                    scope: SyncScope::AlreadyDurable | SyncScope::InodeFlag, ..
                } => continue,
                Change::SyncAll | Change::Sync { scope: SyncScope::Filesystem, .. } => {
                    receipt.filesystem_syncs += 1
                }
                Change::Sync { inode, .. } | Change::FailedSync { inode, .. } => {
                    saves_inode = new_inodes.remove(inode);
                    receipt.directory_syncs += u64::from(timeline.is_dir(*inode));
                    receipt.file_syncs += u64::from(!timeline.is_dir(*inode));
                }
                _ => {}
            }
            if !saves_inode && durability.redundant_syncs.binary_search(&op).is_ok() {
                redundant.entry(timeline.info(op).line_key).or_insert((op, 0)).1 += 1;
            }
        }
        receipt.redundant_syncs = redundant.into_values().collect();
        receipt.redundant_syncs.sort_unstable_by_key(|&(first, count)| (u64::MAX - count, first));
        receipt
    }
}
