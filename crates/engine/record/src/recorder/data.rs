//! Records calls that write a file or change its size, and writes to stdout.

use std::fs::File;
use std::os::unix::fs::FileExt;

use brownout_dirtree::FileIdentity;
use brownout_model::{Atomicity, ByteSpan, Change, ExtentShift, Inode, SyncScope};

use super::mappings::log_differences;
use super::{CallExit, SyscallRecorder};
use crate::error::Result;
use crate::op_log::CallOrigin;
use crate::syscalls::{Call, UserBuffer};
use crate::tracee::{Tracee, if_exists};

/// The inode and offset of a write, and whether the write is synchronous or atomic.
#[derive(Clone, Copy)]
pub(crate) struct WriteTarget {
    pub(super) inode: Inode,
    pub(super) offset: u64,
    /// Whether the write goes to the end of the file, even if that has moved past `offset`.
    pub(super) appends: bool,
    pub(super) synced: bool,
    pub(super) atomicity: Atomicity,
}

/// The `fallocate` modes that make a range read as zeros. 0x80 is `FALLOC_FL_WRITE_ZEROES`.
const ZEROING_MODES: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE | 0x80;

/// A running call that changes a file's data or size, or prints an acknowledgement.
pub(crate) enum PendingData {
    /// A write or a copy to stdout.
    Acknowledge { may_block: bool },
    /// `prefetched` holds the write's origin and bytes, if they were read while the call ran.
    Write { to: WriteTarget, source: UserBuffer, prefetched: Option<(CallOrigin, Vec<u8>)> },
    /// An in-kernel copy to `fd`, whose bytes are read back from the file.
    Copy { to: WriteTarget, fd: i32, may_block: bool },
    /// A clone into `fd`, whose effect is found by comparing the file with the log.
    Reflink { inode: Inode, fd: i32 },
    /// A `truncate` or an `ftruncate`.
    Resize { inode: Inode, size: u64 },
    /// An `fallocate` of `fd`, which can change the file even if it fails.
    Fallocate { inode: Inode, fd: i32, mode: i32, span: ByteSpan },
}

impl PendingData {
    pub(super) fn may_block(&self) -> bool {
        matches!(self, Self::Acknowledge { may_block: true } | Self::Copy { may_block: true, .. })
    }
}

impl SyscallRecorder {
    pub(super) fn enter_data(&mut self, tracee: Tracee, call: Call) -> Result<Option<PendingData>> {
        let target = match call {
            Call::Write { fd, .. }
            | Call::Copy { fd, .. }
            | Call::Reflink(fd, _)
            | Call::Fallocate { fd, .. } => {
                tracee.stat_fd(fd)?.map(|metadata| (metadata, tracee.fd_path(fd)))
            }
            Call::Resize { target, .. } => {
                tracee.resolve_file(target)?.map(|(metadata, path, _)| (metadata, path))
            }
            _ => None,
        };
        let Some((metadata, path)) = target else { return Ok(None) };
        if Some(FileIdentity::from(&metadata)) == self.stdout {
            self.log_stores(None)?;
            self.watch.end_interval();
            return Ok(match call {
                Call::Write { .. } => Some(PendingData::Acknowledge { may_block: false }),
                Call::Copy { .. } => Some(PendingData::Acknowledge { may_block: true }),
                _ => None,
            });
        }
        let Some(inode) = self.log.inode(&metadata).filter(|_| metadata.is_file()) else {
            let synced = match call {
                Call::Write { fd, flags, .. } if metadata.is_file() => {
                    self.fd_info(tracee, fd)?.is_some_and(|fd_info| fd_info.syncs_write(flags))
                }
                _ => false,
            };
            self.outside.record_write(&metadata, &path, synced);
            return Ok(None);
        };
        self.log_stores(Some(inode))?;
        Ok(match call {
            Call::Write { fd, source, offset, flags } => self
                .write_target(tracee, fd, inode, offset, flags)?
                .map(|to| PendingData::Write { to, source, prefetched: None }),
            Call::Copy { fd, pointer, may_block, .. } => {
                let to = self.write_target(tracee, fd, inode, tracee.read_word(pointer)?, 0)?;
                // `copy_file_range` may share blocks instead of writing, and then syncs nothing.
                let to = to.map(|to| WriteTarget { synced: to.synced && may_block, ..to });
                to.map(|to| PendingData::Copy { to, fd, may_block })
            }
            Call::Fallocate { fd, mode, span } => {
                Some(PendingData::Fallocate { inode, fd, mode, span })
            }
            Call::Reflink(fd, _) => Some(PendingData::Reflink { inode, fd }),
            Call::Resize { size, .. } => Some(PendingData::Resize { inode, size }),
            _ => None,
        })
    }

    /// Where a write with these `RWF_` flags goes. On Linux, `O_APPEND` overrides an explicit
    /// offset.
    pub(super) fn write_target(
        &mut self,
        tracee: Tracee,
        fd: i32,
        inode: Inode,
        offset: Option<u64>,
        flags: i32,
    ) -> Result<Option<WriteTarget>> {
        let Some(fd_info) = self.fd_info(tracee, fd)? else { return Ok(None) };
        let appends = fd_info.appends(flags);
        let offset =
            if appends { self.log.size(inode) } else { offset.unwrap_or(fd_info.position) };
        let is_untorn = flags & libc::RWF_ATOMIC != 0;
        let atomicity = if is_untorn { Atomicity::Untorn } else { Atomicity::Default };
        let synced = fd_info.syncs_write(flags) || self.log.sync_flags(inode).sync;
        if synced {
            self.log_stores(None)?;
            self.watch.end_interval();
        }
        Ok(Some(WriteTarget { inode, offset, appends, synced, atomicity }))
    }

    pub(super) fn exit_data(&mut self, exit: CallExit, pending: PendingData) -> Result<()> {
        let len = exit.value();
        match pending {
            PendingData::Acknowledge { .. }
            | PendingData::Write { .. }
            | PendingData::Copy { .. }
                if len == 0 =>
            {
                Ok(())
            }
            PendingData::Acknowledge { .. } => {
                self.acked += len as usize;
                self.details.acks_relayed |= !self.writer_tasks.contains(&exit.tracee.0)
                    && exit.tracee.reads_inner_pipe(&self.stdins)?;
                let origin = self.unblamed_origin(exit.named(self.ack_call))?;
                self.log.push(Change::Ack { upto: self.acked }, origin).map(drop)
            }
            PendingData::Write { to, source, prefetched } => {
                let (origin, mut data) = match prefetched {
                    Some(prefetched) => prefetched,
                    None => (self.origin(exit)?, exit.tracee.read_buffer(source, len)?),
                };
                data.truncate(len as usize);
                self.log_write(exit, origin, to, &data)
            }
            PendingData::Copy { to, fd, .. } => {
                let mut data = vec![0; len as usize];
                File::open(exit.tracee.fd_path(fd))?.read_exact_at(&mut data, to.offset)?;
                let origin = self.origin(exit)?;
                self.log_write(exit, origin, to, &data)
            }
            PendingData::Reflink { inode, fd } => {
                let file = File::open(exit.tracee.fd_path(fd))?;
                let origin = self.origin(exit)?;
                let size = file.metadata()?.len();
                log_differences(&mut self.log, inode, &file, size, origin)?;
                self.log_resize(exit, inode, size)
            }
            PendingData::Resize { inode, size } => self.log_truncate(exit, inode, size),
            PendingData::Fallocate { inode, mode, span, .. } => {
                self.log_fallocate(exit, inode, mode, span)
            }
        }
    }

    /// Logs what a failed call did before it failed. `fallocate` and the clone ioctls work extent
    /// by extent, and keep what they have done when the disk fills.
    pub(super) fn exit_failed_data(&mut self, exit: CallExit, pending: &PendingData) -> Result<()> {
        let (inode, fd, changes_bytes) = match *pending {
            PendingData::Fallocate { inode, fd, mode, .. } => {
                (inode, fd, mode & !libc::FALLOC_FL_KEEP_SIZE != 0)
            }
            PendingData::Reflink { inode, fd } => (inode, fd, true),
            _ => return Ok(()),
        };
        let Some(metadata) = exit.tracee.stat_fd(fd)? else { return Ok(()) };
        // These errors are returned before anything changes.
        let errno = -exit.registers.result as i32;
        let was_refused =
            [libc::EOPNOTSUPP, libc::EINVAL, libc::EXDEV, libc::EBADF].contains(&errno);
        if was_refused || self.log.inode(&metadata) != Some(inode) {
            return Ok(());
        }
        self.log_growth(exit, inode, metadata.len())?;
        if changes_bytes && let Some(file) = if_exists(File::open(exit.tracee.fd_path(fd)))? {
            let origin = self.origin(exit)?;
            log_differences(&mut self.log, inode, &file, metadata.len(), origin)?;
        }
        Ok(())
    }

    /// Logs a successful `fallocate`.
    fn log_fallocate(
        &mut self,
        exit: CallExit,
        inode: Inode,
        mode: i32,
        span: ByteSpan,
    ) -> Result<()> {
        let shift = |shift| Change::Shift { inode, shift };
        if mode == libc::FALLOC_FL_COLLAPSE_RANGE {
            return self.log_call(exit, shift(ExtentShift::Collapse(span)));
        } else if mode == libc::FALLOC_FL_INSERT_RANGE {
            return self.log_call(exit, shift(ExtentShift::Insert(span)));
        }
        if mode & ZEROING_MODES != 0 {
            self.log_call(exit, Change::Zero { inode, span })?;
        }
        if mode & libc::FALLOC_FL_KEEP_SIZE == 0 {
            self.log_growth(exit, inode, span.end)?;
        }
        Ok(())
    }

    /// Logs that the file grew to `size` block by block, unless it was already that long.
    fn log_growth(&mut self, exit: CallExit, inode: Inode, size: u64) -> Result<()> {
        if size > self.log.size(inode) {
            let origin = self.origin(exit)?;
            self.log.push(Change::Resize { inode, size }, origin)?.atomicity = Atomicity::Stepwise;
        }
        Ok(())
    }

    fn log_write(
        &mut self,
        exit: CallExit,
        origin: CallOrigin,
        to: WriteTarget,
        data: &[u8],
    ) -> Result<()> {
        let span = ByteSpan::at(to.offset, data.len() as u64);
        self.log.write(to.inode, to.offset, data, origin)?.atomicity = to.atomicity;
        if to.synced {
            self.log_implicit_sync(exit.named("O_SYNC"), to.inode, SyncScope::Range(span))?;
        }
        Ok(())
    }

    /// Logs a `truncate`, an `ftruncate` or an `O_TRUNC`.
    pub(super) fn log_truncate(&mut self, exit: CallExit, inode: Inode, size: u64) -> Result<()> {
        let shrinks = size < self.log.size(inode);
        self.log_resize(exit.named("truncate"), inode, size)?;
        // `chattr +S` syncs the size of a file that is made shorter.
        if shrinks && self.log.sync_flags(inode).sync {
            self.log_implicit_sync(exit.named("O_SYNC"), inode, SyncScope::InodeFlag)?;
        }
        Ok(())
    }

    pub(super) fn log_resize(&mut self, exit: CallExit, inode: Inode, size: u64) -> Result<()> {
        if size != self.log.size(inode) {
            self.log_call(exit, Change::Resize { inode, size })?;
        }
        Ok(())
    }
}
