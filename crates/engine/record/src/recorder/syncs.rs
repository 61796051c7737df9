//! Records the calls that make changes durable, and those that only appear to.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use brownout_model::{ByteSpan, Change, CrashPoint, RecordMode, SyncScope};

use super::mappings::SyncedCopies;
use super::{SyscallRecorder, SyscallReturn};
use crate::RecordError;
use crate::op_log::CallOrigin;
use crate::syscalls::DecodedCall;
use crate::tracee::Tracee;

/// A running sync call.
pub(crate) struct PendingSync {
    /// The operations to log. One `msync` can cover several files.
    changes: Vec<Change>,
    began: CrashPoint,
    /// The file being synced, if it is outside the data directory.
    outside: Option<Metadata>,
    /// For `sync_file_range`, the range whose dirty pages are dropped if the call fails.
    awaited: Option<ByteSpan>,
    /// What the call makes durable in mapped files outside the data directory.
    copies: SyncedCopies,
}

impl SyscallRecorder {
    pub(super) fn enter_sync(
        &mut self,
        tracee: Tracee,
        call: DecodedCall,
    ) -> Result<Option<PendingSync>, RecordError> {
        let metadata = match call {
            DecodedCall::Sync { fd, .. }
            | DecodedCall::Syncfs(fd)
            | DecodedCall::SyncFileRange { fd, .. } => tracee.stat_fd(fd)?,
            _ => None,
        };
        let inode = metadata.as_ref().and_then(|metadata| self.log.inode(metadata));
        let copies = self.copy_before_sync(tracee, call, metadata.as_ref())?;
        let changes: Vec<Change> = match call {
            DecodedCall::Sync { scope, .. } => match inode {
                Some(inode) => vec![Change::Sync { inode, scope }],
                None => {
                    return Ok(Some(PendingSync {
                        changes: Vec::new(),
                        began: self.log.now(),
                        outside: metadata,
                        awaited: None,
                        copies,
                    }));
                }
            },
            DecodedCall::SyncFileRange { .. } => {
                inode.map(|inode| Change::SyncHint { inode }).into_iter().collect()
            }
            DecodedCall::Msync(addresses) => {
                (self.mapped_files.files_at(tracee, addresses)?.into_iter())
                    .map(|(inode, span)| Change::Sync { inode, scope: SyncScope::Range(span) })
                    .collect()
            }
            DecodedCall::Syncfs(_)
                if inode.is_none()
                    && metadata.is_none_or(|metadata| metadata.dev() != self.device) =>
            {
                Vec::new()
            }
            _ => {
                self.outside.mark_all_synced();
                vec![Change::SyncAll]
            }
        };
        if changes.is_empty() && copies.is_empty() {
            return Ok(None);
        }
        self.log_stores(None)?;
        let awaited =
            if let DecodedCall::SyncFileRange { awaited, .. } = call { awaited } else { None };
        Ok(Some(PendingSync { changes, began: self.log.now(), outside: None, awaited, copies }))
    }

    /// Whether `call` can be logged without being run: a sync of scratch space that is sure to
    /// succeed, in any recording but the first. There are thousands of those, and real syncs are
    /// slow.
    pub(super) fn can_skip_sync(&mut self, tracee: Tracee, call: DecodedCall) -> io::Result<bool> {
        let (DecodedCall::Sync { fd, .. }, false) =
            (call, matches!(self.mode, RecordMode::Baseline))
        else {
            return Ok(false);
        };
        let is_ours =
            |file: Metadata| (file.is_file() || file.is_dir()) && self.log.inode(&file).is_some();
        Ok(tracee.stat_fd(fd)?.is_some_and(is_ours)
            && self.fd_info(tracee, fd)?.is_some_and(|fd_info| fd_info.flags & libc::O_PATH == 0))
    }

    pub(super) fn exit_sync(
        &mut self,
        exit: SyscallReturn,
        PendingSync { changes, began, outside, awaited, copies }: PendingSync,
    ) -> Result<(), RecordError> {
        if !exit.has_failed() {
            self.commit_copies(copies);
        }
        if let Some(metadata) = outside.filter(|_| exit.registers.result == 0) {
            self.outside.mark_synced(&metadata);
            self.log.forget_file(&metadata);
            return Ok(());
        }
        if changes.is_empty() {
            return Ok(());
        }
        let origin = self.origin_without_stack(exit.tracee, exit.call)?;
        let as_sync = |change: Change| match (change, awaited) {
            (Change::SyncHint { inode }, Some(span)) if exit.registers.result < 0 => {
                Change::Sync { inode, scope: SyncScope::Range(span) }
            }
            (change, _) => change,
        };
        changes
            .into_iter()
            .map(as_sync)
            .try_for_each(|change| self.log_sync(change, began, exit.registers.result, origin))
    }

    /// Logs the sync `change`, which began at `began` and returned `result`.
    pub(super) fn log_sync(
        &mut self,
        change: Change,
        began: CrashPoint,
        result: i64,
        origin: CallOrigin,
    ) -> Result<(), RecordError> {
        let change = match (change, -result as i32) {
            (change, _) if result >= 0 => change,
            (Change::Sync { inode, scope }, libc::EIO | libc::ENOSPC | libc::EDQUOT) => {
                Change::FailedSync {
                    inode,
                    span: if let SyncScope::Range(span) = scope { span } else { ByteSpan::ALL },
                }
            }
            (Change::SyncAll, libc::EIO | libc::ENOSPC | libc::EDQUOT) => {
                let fail = |inode| Change::FailedSync { inode, span: ByteSpan::ALL };
                let mut failures = self.log.unsynced_files().into_iter().map(fail);
                return failures.try_for_each(|change| self.log.push(change, origin).map(drop));
            }
            // Any other error means that the call was refused before it wrote anything.
            _ => return Ok(()),
        };
        self.log.push(change, origin)?.began = began;
        Ok(())
    }
}
