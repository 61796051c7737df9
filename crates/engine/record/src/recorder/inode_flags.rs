//! Records the implicit syncs that `chattr +S` and `chattr +D` cause.
//!
//! A write to a file with `+S` is recorded like an `O_DSYNC` write. This module logs the rest.

use brownout_model::{Change, CrashPoint, Inode, SyncScope};

use super::{SyscallRecorder, SyscallReturn};
use crate::RecordError;

impl SyscallRecorder {
    /// Logs a sync of each directory that has either flag and whose entries changed since `first`.
    pub(super) fn sync_flagged_directories(
        &mut self,
        exit: SyscallReturn,
        first: CrashPoint,
    ) -> Result<(), RecordError> {
        let mut dirs = Vec::new();
        for op in self.log.ops_since(first) {
            match &op.change {
                Change::Create { dentry: Some(dentry), .. }
                | Change::Link { dentry, .. }
                | Change::Unlink { dentry } => dirs.push(dentry.dir),
                Change::Rename { from, to } | Change::Exchange { from, to } => {
                    dirs.extend([from.dir, to.dir]);
                }
                _ => {}
            }
        }
        dirs.retain(|&dir| self.log.sync_flags(dir).any());
        dirs.sort_unstable();
        dirs.dedup();
        dirs.into_iter().try_for_each(|dir| self.sync_by_flag(exit, "dirsync", dir))
    }

    /// Logs a sync of the size of `file`, which was just truncated, if the file has `+S`.
    pub(super) fn sync_flagged_truncation(
        &mut self,
        exit: SyscallReturn,
        file: Inode,
    ) -> Result<(), RecordError> {
        if self.log.sync_flags(file).sync {
            self.sync_by_flag(exit, "O_SYNC", file)
        } else {
            Ok(())
        }
    }

    fn sync_by_flag(
        &mut self,
        exit: SyscallReturn,
        call: &'static str,
        inode: Inode,
    ) -> Result<(), RecordError> {
        let origin = self.origin_without_stack(exit.tracee, call)?;
        self.log.push(Change::Sync { inode, scope: SyncScope::InodeFlag }, origin).map(drop)
    }
}
