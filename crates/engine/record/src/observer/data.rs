//! Calls that write a file or set its size, and writes to stdout.

use std::fs::File;
use std::os::unix::fs::FileExt;

use brownout_dirtree::Identity;
use brownout_model::{Atomicity, Change, Inode, Shift, Span, SyncScope};

use super::{Observer, Return};
use crate::RecordError;
use crate::calls::{Call, Source};
use crate::log::Caller;
use crate::tracee::{Description, Tracee, found};

/// Where a write goes, and whether the file is synced with it.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub(super) inode: Inode,
    pub(super) offset: u64,
    /// Whether `offset` is the end of the file, wherever that is by the time of the write.
    pub(super) appends: bool,
    pub(super) synced: bool,
    pub(super) atomicity: Atomicity,
}

/// The modes of `fallocate` that make a range read as zeros. The last is `FALLOC_FL_WRITE_ZEROES`.
const ZEROING_MODES: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE | 0x80;

pub(crate) enum Intent {
    Acknowledge {
        may_block: bool,
    },
    /// `early` has its caller and bytes, if they were read while it was under way.
    Write {
        to: Destination,
        source: Source,
        early: Option<(Caller, Vec<u8>)>,
    },
    Copy {
        to: Destination,
        fd: i32,
        may_block: bool,
    },
    Reshape {
        inode: Inode,
        fd: i32,
    },
    Resize {
        inode: Inode,
        size: u64,
    },
    Allocate {
        inode: Inode,
        fd: i32,
        mode: i32,
        span: Span,
    },
}

impl Intent {
    pub(super) fn may_block(&self) -> bool {
        matches!(self, Self::Acknowledge { may_block: true } | Self::Copy { may_block: true, .. })
    }
}

/// Whether a write with these `RWF_` flags syncs itself. `O_SYNC` includes the bit of `O_DSYNC`.
fn is_synced(open: Description, flags: i32) -> bool {
    open.flags & libc::O_DSYNC != 0 || flags & (libc::RWF_SYNC | libc::RWF_DSYNC) != 0
}

impl Observer {
    pub(super) fn enter_data(
        &mut self,
        tracee: Tracee,
        call: Call,
    ) -> Result<Option<Intent>, RecordError> {
        let target = match call {
            Call::Write { fd, .. }
            | Call::Copy { fd, .. }
            | Call::Reshape(fd)
            | Call::Allocate { fd, .. } => {
                tracee.stat_descriptor(fd)?.map(|metadata| (metadata, tracee.descriptor(fd)))
            }
            Call::Resize { target, .. } => {
                tracee.target(target)?.map(|(metadata, path, _)| (metadata, path))
            }
            _ => None,
        };
        let Some((metadata, path)) = target else { return Ok(None) };
        if Some(Identity::from(&metadata)) == self.stdout {
            self.note_stores(None)?;
            return Ok(match call {
                Call::Write { .. } => Some(Intent::Acknowledge { may_block: false }),
                Call::Copy { .. } => Some(Intent::Acknowledge { may_block: true }),
                _ => None,
            });
        }
        let Some(inode) = self.log.inode(&metadata).filter(|_| metadata.is_file()) else {
            let synced = match call {
                Call::Write { fd, flags, .. } if metadata.is_file() => {
                    self.description(tracee, fd)?.is_some_and(|open| is_synced(open, flags))
                }
                _ => false,
            };
            self.outside.written(&metadata, &path, synced);
            return Ok(None);
        };
        self.note_stores(Some(inode))?;
        Ok(match call {
            Call::Write { fd, source, offset, flags } => self
                .destination(tracee, fd, inode, offset, flags)?
                .map(|to| Intent::Write { to, source, early: None }),
            Call::Copy { fd, pointer, may_block, .. } => {
                let offset = if pointer == 0 {
                    None
                } else {
                    found(tracee.words(pointer))?.map(|[offset]| offset)
                };
                self.destination(tracee, fd, inode, offset, 0)?.map(|to| Intent::Copy {
                    to,
                    fd,
                    may_block,
                })
            }
            Call::Allocate { fd, mode, span } => Some(Intent::Allocate { inode, fd, mode, span }),
            Call::Reshape(fd) => Some(Intent::Reshape { inode, fd }),
            Call::Resize { size, .. } => Some(Intent::Resize { inode, size }),
            _ => None,
        })
    }

    /// Where a write with these `RWF_` flags goes. On Linux `O_APPEND` overrides a given offset.
    pub(super) fn destination(
        &mut self,
        tracee: Tracee,
        fd: i32,
        inode: Inode,
        offset: Option<u64>,
        flags: i32,
    ) -> Result<Option<Destination>, RecordError> {
        let destination = self.description(tracee, fd)?.map(|open| {
            let appends = flags & libc::RWF_APPEND != 0
                || (open.flags & libc::O_APPEND != 0 && flags & libc::RWF_NOAPPEND == 0);
            let synced = is_synced(open, flags) || self.log.sync_flags(inode).sync;
            let is_untorn = flags & libc::RWF_ATOMIC != 0;
            Destination {
                inode,
                offset: if appends {
                    self.log.size(inode)
                } else {
                    offset.unwrap_or(open.position)
                },
                appends,
                synced,
                atomicity: if is_untorn { Atomicity::Untorn } else { Atomicity::Default },
            }
        });
        if destination.is_some_and(|to| to.synced) {
            self.note_stores(None)?;
        }
        Ok(destination)
    }

    pub(super) fn leave_data(&mut self, done: Return, intent: Intent) -> Result<(), RecordError> {
        let len = done.value();
        match intent {
            Intent::Acknowledge { .. } | Intent::Write { .. } | Intent::Copy { .. } if len == 0 => {
                Ok(())
            }
            Intent::Acknowledge { .. } => {
                self.acked += len as usize;
                self.relayed |= !self.changers.contains(&done.tracee.0)
                    && done.tracee.reads_inner_pipe(&self.stdins)?;
                let caller = self.process(done.tracee, "stdout")?;
                self.log.push(Change::Ack { upto: self.acked }, caller).map(drop)
            }
            Intent::Write { to, source, early } => {
                let (caller, mut data) = match early {
                    Some(early) => early,
                    None => (self.caller(done, done.call)?, done.tracee.gather(source, len)?),
                };
                data.truncate(len as usize);
                self.wrote(done, caller, to, &data)
            }
            Intent::Copy { to, fd, .. } => {
                let mut data = vec![0; len as usize];
                File::open(done.tracee.descriptor(fd))?.read_exact_at(&mut data, to.offset)?;
                let caller = self.caller(done, done.call)?;
                // A copy within one filesystem may share blocks instead, and then nothing is synced.
                self.wrote(
                    done,
                    caller,
                    Destination { synced: to.synced && done.call != "copy", ..to },
                    &data,
                )
            }
            Intent::Reshape { inode, fd } => {
                let (file, caller) =
                    (File::open(done.tracee.descriptor(fd))?, self.caller(done, done.call)?);
                let size = file.metadata()?.len();
                super::mappings::catch_up(&mut self.log, inode, &file, size, caller)?;
                self.resize(done, done.call, inode, size)
            }
            Intent::Resize { inode, size } => self.truncate(done, inode, size),
            Intent::Allocate { inode, mode, span, .. } => self.allocated(done, inode, mode, span),
        }
    }

    /// Logs what a failed call did before it failed. `fallocate` and the clone ioctls work extent
    /// by extent, and keep what they have done when the disk fills.
    pub(super) fn leave_failed_data(
        &mut self,
        done: Return,
        intent: &Intent,
    ) -> Result<(), RecordError> {
        let (inode, fd, changes_bytes) = match *intent {
            Intent::Allocate { inode, fd, mode, .. } => {
                (inode, fd, mode & !libc::FALLOC_FL_KEEP_SIZE != 0)
            }
            Intent::Reshape { inode, fd } => (inode, fd, true),
            _ => return Ok(()),
        };
        let Some(metadata) = done.tracee.stat_descriptor(fd)? else { return Ok(()) };
        // These errors come before any change.
        let errno = -done.registers.result as i32;
        let was_refused =
            [libc::EOPNOTSUPP, libc::EINVAL, libc::EXDEV, libc::EBADF].contains(&errno);
        if was_refused || self.log.inode(&metadata) != Some(inode) {
            return Ok(());
        }
        self.grow(done, inode, metadata.len())?;
        if changes_bytes && let Some(file) = found(File::open(done.tracee.descriptor(fd)))? {
            let caller = self.caller(done, done.call)?;
            super::mappings::catch_up(&mut self.log, inode, &file, metadata.len(), caller)?;
        }
        Ok(())
    }

    /// Logs a successful `fallocate`.
    fn allocated(
        &mut self,
        done: Return,
        inode: Inode,
        mode: i32,
        span: Span,
    ) -> Result<(), RecordError> {
        let change = match mode {
            libc::FALLOC_FL_COLLAPSE_RANGE => {
                Some(Change::Shift { inode, shift: Shift::Collapse(span) })
            }
            libc::FALLOC_FL_INSERT_RANGE => {
                Some(Change::Shift { inode, shift: Shift::Insert(span) })
            }
            _ => (mode & ZEROING_MODES != 0).then_some(Change::Zero { inode, span }),
        };
        let keeps_size =
            mode & libc::FALLOC_FL_KEEP_SIZE != 0 || matches!(change, Some(Change::Shift { .. }));
        if let Some(change) = change {
            let caller = self.caller(done, done.call)?;
            self.log.push(change, caller)?;
        }
        if keeps_size { Ok(()) } else { self.grow(done, inode, span.end) }
    }

    /// Logs that the file grew to `size` block by block, unless it was that long already.
    fn grow(&mut self, done: Return, inode: Inode, size: u64) -> Result<(), RecordError> {
        if size > self.log.size(inode) {
            let caller = self.caller(done, done.call)?;
            self.log.push(Change::Resize { inode, size }, caller)?.atomicity = Atomicity::Stepwise;
        }
        Ok(())
    }

    fn wrote(
        &mut self,
        done: Return,
        caller: Caller,
        to: Destination,
        data: &[u8],
    ) -> Result<(), RecordError> {
        let span = Span::at(to.offset, data.len() as u64);
        self.log.write(to.inode, to.offset, data, caller)?.atomicity = to.atomicity;
        if to.synced {
            let caller = self.process(done.tracee, "O_SYNC")?;
            self.log
                .push(Change::Sync { inode: to.inode, scope: SyncScope::Range(span) }, caller)?;
        }
        Ok(())
    }

    /// Logs a `truncate`, an `ftruncate` or an `O_TRUNC`.
    pub(super) fn truncate(
        &mut self,
        done: Return,
        inode: Inode,
        size: u64,
    ) -> Result<(), RecordError> {
        let shrinks = size < self.log.size(inode);
        self.resize(done, "truncate", inode, size)?;
        if shrinks { self.sync_flagged_truncation(done, inode) } else { Ok(()) }
    }

    pub(super) fn resize(
        &mut self,
        done: Return,
        call: &'static str,
        inode: Inode,
        size: u64,
    ) -> Result<(), RecordError> {
        if size != self.log.size(inode) {
            let caller = self.caller(done, call)?;
            self.log.push(Change::Resize { inode, size }, caller)?;
        }
        Ok(())
    }
}
