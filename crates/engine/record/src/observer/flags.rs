//! What `chattr +S` and `chattr +D` make the kernel sync without being asked.
//!
//! A write to a file with `+S` is handled as one with `O_DSYNC`. This module logs the rest.

use brownout_model::{Change, Inode, Point, SyncScope};

use super::{Observer, Return};
use crate::RecordError;

impl Observer {
    /// Logs a sync of each directory that has either flag and whose entries changed since `first`.
    pub(super) fn sync_flagged_directories(
        &mut self,
        done: Return,
        first: Point,
    ) -> Result<(), RecordError> {
        let mut dirs = Vec::new();
        for op in self.log.ops_since(first) {
            match &op.change {
                Change::Create { place: Some(place), .. }
                | Change::Link { place, .. }
                | Change::Unlink { place } => dirs.push(place.dir),
                Change::Rename { from, to } | Change::Exchange { from, to } => {
                    dirs.extend([from.dir, to.dir]);
                }
                _ => {}
            }
        }
        dirs.retain(|&dir| self.log.sync_flags(dir).any());
        dirs.sort_unstable();
        dirs.dedup();
        dirs.into_iter().try_for_each(|dir| self.sync_by_flag(done, "dirsync", dir))
    }

    /// Logs a sync of the size of `file`, which has just been made shorter, if it has `+S`.
    pub(super) fn sync_flagged_truncation(
        &mut self,
        done: Return,
        file: Inode,
    ) -> Result<(), RecordError> {
        if self.log.sync_flags(file).sync {
            self.sync_by_flag(done, "O_SYNC", file)
        } else {
            Ok(())
        }
    }

    fn sync_by_flag(
        &mut self,
        done: Return,
        call: &'static str,
        inode: Inode,
    ) -> Result<(), RecordError> {
        let caller = self.process(done.tracee, call)?;
        self.log.push(Change::Sync { inode, scope: SyncScope::Flagged }, caller).map(drop)
    }
}
