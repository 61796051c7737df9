//! Calls that make changes durable, or seem to.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use brownout_model::{Change, Mode, Point, Span, SyncScope};

use super::mappings::SyncedCopies;
use super::{Observer, Return};
use crate::RecordError;
use crate::calls::Call;
use crate::log::Caller;
use crate::tracee::Tracee;

pub(crate) struct Intent {
    /// One `msync` can cover several files.
    changes: Vec<Change>,
    began: Point,
    /// The file that it syncs, if that is outside the data directory.
    outside: Option<Metadata>,
    /// For a hint, the bytes that are dropped if it fails.
    awaited: Option<Span>,
    /// What it syncs of mapped files outside the data directory.
    copies: SyncedCopies,
}

impl Observer {
    pub(super) fn enter_sync(
        &mut self,
        tracee: Tracee,
        call: Call,
    ) -> Result<Option<Intent>, RecordError> {
        let metadata = match call {
            Call::Sync { fd, .. } | Call::SyncFilesystem(fd) | Call::Hint { fd, .. } => {
                tracee.stat_descriptor(fd)?
            }
            _ => None,
        };
        let inode = metadata.as_ref().and_then(|metadata| self.log.inode(metadata));
        let copies = self.copy_before_sync(tracee, call, metadata.as_ref())?;
        let changes: Vec<Change> = match call {
            Call::Sync { scope, .. } => match inode {
                Some(inode) => vec![Change::Sync { inode, scope }],
                None => {
                    return Ok(Some(Intent {
                        changes: Vec::new(),
                        began: self.log.now(),
                        outside: metadata,
                        awaited: None,
                        copies,
                    }));
                }
            },
            Call::Hint { .. } => inode.map(|inode| Change::Hint { inode }).into_iter().collect(),
            Call::SyncMapping(addresses) => (self.mapped.files_at(tracee, addresses)?.into_iter())
                .map(|(inode, span)| Change::Sync { inode, scope: SyncScope::Range(span) })
                .collect(),
            Call::SyncFilesystem(_)
                if inode.is_none()
                    && metadata.is_none_or(|metadata| metadata.dev() != self.device) =>
            {
                Vec::new()
            }
            _ => {
                self.outside.all_synced();
                vec![Change::SyncAll]
            }
        };
        if changes.is_empty() && copies.is_empty() {
            return Ok(None);
        }
        self.note_stores(None)?;
        let awaited = if let Call::Hint { awaited, .. } = call { awaited } else { None };
        Ok(Some(Intent { changes, began: self.log.now(), outside: None, awaited, copies }))
    }

    /// Whether `call` is a sync of scratch space that is sure to succeed, in a run after the first.
    /// There are thousands of those runs, and only the trace needs to know of it.
    pub(super) fn is_needless_sync(&mut self, tracee: Tracee, call: Call) -> io::Result<bool> {
        let (Call::Sync { fd, .. }, false) = (call, matches!(self.mode, Mode::First)) else {
            return Ok(false);
        };
        let is_ours =
            |file: Metadata| (file.is_file() || file.is_dir()) && self.log.inode(&file).is_some();
        Ok(tracee.stat_descriptor(fd)?.is_some_and(is_ours)
            && self.description(tracee, fd)?.is_some_and(|open| open.flags & libc::O_PATH == 0))
    }

    pub(super) fn leave_sync(
        &mut self,
        done: Return,
        Intent { changes, began, outside, awaited, copies }: Intent,
    ) -> Result<(), RecordError> {
        if !done.has_failed() {
            self.keep_copies(copies);
        }
        if let Some(metadata) = outside.filter(|_| done.registers.result == 0) {
            self.outside.synced(&metadata);
            self.log.disown(&metadata);
            return Ok(());
        }
        if changes.is_empty() {
            return Ok(());
        }
        let caller = self.process(done.tracee, done.call)?;
        let as_sync = |change: Change| match (change, awaited) {
            (Change::Hint { inode }, Some(span)) if done.registers.result < 0 => {
                Change::Sync { inode, scope: SyncScope::Range(span) }
            }
            (change, _) => change,
        };
        changes
            .into_iter()
            .map(as_sync)
            .try_for_each(|change| self.synced(change, began, done.registers.result, caller))
    }

    /// Logs the sync `change`, which began at `began` and has ended with `result`.
    pub(super) fn synced(
        &mut self,
        change: Change,
        began: Point,
        result: i64,
        caller: Caller,
    ) -> Result<(), RecordError> {
        let change = match (change, -result as i32) {
            (change, _) if result >= 0 => change,
            (Change::Sync { inode, scope }, libc::EIO | libc::ENOSPC | libc::EDQUOT) => {
                Change::FailedSync {
                    inode,
                    span: if let SyncScope::Range(span) = scope { span } else { Span::ALL },
                }
            }
            (Change::SyncAll, libc::EIO | libc::ENOSPC | libc::EDQUOT) => {
                let fail = |inode| Change::FailedSync { inode, span: Span::ALL };
                let mut failures = self.log.unsynced_files().into_iter().map(fail);
                return failures.try_for_each(|change| self.log.push(change, caller).map(drop));
            }
            // It was turned away before it wrote anything.
            _ => return Ok(()),
        };
        self.log.push(change, caller)?.began = began;
        Ok(())
    }
}
