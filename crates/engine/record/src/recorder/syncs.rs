//! Records the calls that make changes durable, and those that only appear to.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use brownout_model::{
    ByteSpan, Change, CrashPoint, Inode, InodeDevices, RecorderFaultMode, SyncScope,
};

use super::mappings::SyncedCopies;
use super::{CallExit, SyscallRecorder};
use crate::error::Result;
use crate::op_log::CallOrigin;
use crate::stacks::RawStack;
use crate::syscalls::Call;
use crate::tracee::Tracee;

/// A running sync call.
#[derive(Default)]
pub(crate) struct PendingSync {
    /// The operations to log. One `msync` can cover several files.
    changes: Vec<Change>,
    pub(super) began: CrashPoint,
    /// The file being synced, if it is outside the data directory.
    outside: Option<Metadata>,
    /// For `sync_file_range`, the range whose dirty pages are dropped if the call fails.
    awaited: Option<ByteSpan>,
    /// What the call makes durable in mapped files outside the data directory.
    copies: SyncedCopies,
}

impl PendingSync {
    /// The first file or directory that the call syncs.
    pub(super) fn inode(&self) -> Option<Inode> {
        self.changes.first()?.inode()
    }

    /// Whether the call makes something in the data directory durable if it succeeds.
    pub(super) fn makes_data_durable(&self) -> bool {
        self.changes.iter().any(|change| !matches!(change, Change::SyncHint { .. }))
    }
}

impl SyscallRecorder {
    pub(super) fn enter_sync(&mut self, tracee: Tracee, call: Call) -> Result<Option<PendingSync>> {
        let metadata = match call {
            Call::Sync { fd, .. } | Call::Syncfs(fd) | Call::SyncFileRange { fd, .. } => {
                tracee.stat_fd(fd)?
            }
            _ => None,
        };
        let inode = metadata.as_ref().and_then(|metadata| self.log.inode(metadata));
        let copies = self.copy_before_sync(tracee, call, metadata.as_ref())?;
        let mut pending = PendingSync { began: self.log.now(), copies, ..PendingSync::default() };
        let is_on_device = metadata.as_ref().is_some_and(|file| file.dev() == self.dirs.device);
        match (call, inode) {
            (Call::Sync { .. }, None) => {
                return Ok(Some(PendingSync { outside: metadata, ..pending }));
            }
            (Call::Sync { scope, .. }, Some(inode)) => {
                pending.changes.push(Change::Sync { inode, scope })
            }
            (Call::SyncFileRange { awaited, .. }, Some(inode)) => {
                pending.changes.push(Change::SyncHint { inode });
                pending.awaited = awaited;
            }
            (Call::Msync(addresses), _) => {
                for (inode, span) in self.mapped.files_at(tracee, addresses)? {
                    pending.changes.push(Change::Sync { inode, scope: SyncScope::Range(span) });
                }
            }
            (Call::SyncFileRange { .. }, None) => {}
            (Call::Syncfs(_), _) if self.dirs.has_extra() => {
                let covered = match (inode, &metadata) {
                    (Some(inode), _) => vec![inode],
                    (None, Some(outside)) => self.dirs.roots_on(outside.dev()),
                    (None, None) => Vec::new(),
                };
                if covered.contains(&Inode::ROOT) {
                    self.outside.mark_all_synced();
                }
                for inode in covered {
                    pending.changes.push(Change::Sync { inode, scope: SyncScope::Filesystem });
                }
            }
            (Call::Syncfs(_), None) if !is_on_device => {}
            _ => {
                self.outside.mark_all_synced();
                pending.changes.push(Change::SyncAll);
            }
        }
        if pending.changes.is_empty() && pending.copies.is_empty() {
            return Ok(None);
        }
        self.log_stores(None)?;
        self.watch.end_interval();
        Ok(Some(PendingSync { began: self.log.now(), ..pending }))
    }

    /// Notes that `sync` begins, if asynchronous operations are in flight and it begins now.
    pub(super) fn start_sync(&mut self, tracee: Tracee, sync: &PendingSync) -> io::Result<()> {
        if sync.began == self.log.now() && (!self.rings.is_empty() || self.uring.has_requests()) {
            let origin = self.sync_start_origin(tracee)?;
            for change in &sync.changes {
                self.log.start_sync(change, origin);
            }
        }
        Ok(())
    }

    pub(super) fn sync_start_origin(&mut self, tracee: Tracee) -> io::Result<CallOrigin> {
        self.origins.intern(tracee, "begin sync", RawStack::default())
    }

    /// Whether `call` can be logged without being run: a sync of scratch space that is sure to
    /// succeed, in any recording but the first. There are thousands of those, and real syncs are
    /// slow.
    pub(super) fn can_skip_sync(&mut self, tracee: Tracee, call: Call) -> io::Result<bool> {
        let Call::Sync { fd, .. } = call else { return Ok(false) };
        let is_ours =
            |file: Metadata| (file.is_file() || file.is_dir()) && self.log.inode(&file).is_some();
        Ok(!matches!(self.mode, RecorderFaultMode::Baseline)
            && tracee.stat_fd(fd)?.is_some_and(is_ours)
            && self.fd_info(tracee, fd)?.is_some_and(|fd_info| fd_info.flags & libc::O_PATH == 0))
    }

    /// Logs a sync that has returned. `origin_of` may unwind the tracee only if it is still stopped.
    pub(super) fn exit_sync(
        &mut self,
        exit: CallExit,
        pending: PendingSync,
        origin_of: fn(&mut Self, CallExit) -> io::Result<CallOrigin>,
    ) -> Result<()> {
        let PendingSync { changes, began, outside, awaited, copies } = pending;
        if !exit.has_failed() {
            self.commit_copies(copies);
        }
        if let Some(metadata) = outside.filter(|_| exit.registers.result == 0) {
            self.outside.mark_synced(&metadata);
            self.log.forget_file(&metadata);
        }
        for mut change in changes {
            // A failed wait has consumed the writeback error, just as a failed sync would.
            if let (&Change::SyncHint { inode }, Some(span)) = (&change, awaited)
                && exit.has_failed()
            {
                change = Change::Sync { inode, scope: SyncScope::Range(span) };
            }
            let origin = origin_of(self, exit)?;
            self.log_sync(change, began, exit.registers.result, origin)?;
        }
        Ok(())
    }

    /// Logs a sync that the kernel makes unasked, because of `O_SYNC` or an inode flag.
    pub(super) fn log_implicit_sync(
        &mut self,
        exit: CallExit,
        inode: Inode,
        scope: SyncScope,
    ) -> Result<()> {
        let origin = self.origin_without_stack(exit)?;
        self.log.push(Change::Sync { inode, scope }, origin).map(drop)
    }

    /// Logs the sync `change`, which began at `began` and returned `result`.
    pub(super) fn log_sync(
        &mut self,
        change: Change,
        began: CrashPoint,
        result: i64,
        origin: CallOrigin,
    ) -> Result<()> {
        let span = ByteSpan::ALL;
        let change = match change {
            _ if result >= 0 => change,
            // Any other error means that the call was refused before it wrote anything.
            _ if !matches!(-result as i32, libc::EIO | libc::ENOSPC | libc::EDQUOT) => {
                return Ok(());
            }
            Change::Sync { inode, scope: SyncScope::Range(span) } => {
                Change::FailedSync { inode, span }
            }
            Change::SyncAll | Change::Sync { scope: SyncScope::Filesystem, .. } => {
                let mut files = self.log.unsynced_files();
                if let Some(synced) = change.inode() {
                    let devices = InodeDevices::new(&self.log.trace);
                    files.retain(|&file| devices.of(file) == devices.of(synced));
                }
                for inode in files {
                    self.log.push(Change::FailedSync { inode, span }, origin)?;
                }
                return Ok(());
            }
            Change::Sync { inode, .. } => Change::FailedSync { inode, span },
            _ => return Ok(()),
        };
        self.log.push(change, origin)?.began = began;
        Ok(())
    }
}
