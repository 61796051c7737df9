//! Follows the fixed files and fixed buffers of a ring, and finds the file that a request uses.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::rc::Rc;

use brownout_dirtree::FileIdentity;
use brownout_model::ByteSpan;

use super::RecordedRing;
use crate::error::Result;
use crate::recorder::SyscallRecorder;
use crate::tracee::{Tracee, borrowed_fd, if_exists};
use crate::uring::{RingRegistration, UringLimit};

/// What an open file is to the recording.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FileRole {
    /// A file or directory that is in the data directory, or that could be moved there.
    Stored,
    /// The terminal that carries the acknowledgements.
    Stdout,
    /// A pipe, which matters only as the other end of a splice.
    Pipe,
}

/// Our duplicate of a tracee's open file. The two share their position and flags.
#[derive(Clone)]
pub(super) struct SharedFile {
    pub(super) file: Rc<File>,
    pub(super) role: FileRole,
    /// The descriptor by which a [`Tracee`] finds the file.
    pub(super) fd: i32,
}

/// The files and buffers that a program has registered with one ring.
#[derive(Default)]
pub(super) struct FixedResources {
    /// The fixed files that have a [`FileRole`], by slot.
    pub(super) files: HashMap<u32, SharedFile>,
    buffers: HashMap<u32, ByteSpan>,
    /// Whether `buffers` is incomplete, because some were copied from another ring.
    has_unknown_buffers: bool,
}

impl FixedResources {
    /// Whether each of the `segments` of memory is inside the fixed buffer `index`.
    pub(super) fn buffer_contains(&self, index: u32, segments: &[[u64; 2]]) -> bool {
        let contains = |buffer: &ByteSpan| {
            let mut parts = segments.iter().map(|&[address, len]| ByteSpan::at(address, len));
            parts.all(|part| buffer.start <= part.start && part.end <= buffer.end)
        };
        self.has_unknown_buffers || self.buffers.get(&index).is_some_and(contains)
    }

    pub(super) fn set_file(&mut self, slot: u32, file: Option<SharedFile>) {
        match file {
            Some(file) => {
                self.files.insert(slot, SharedFile { fd: borrowed_fd(&*file.file), ..file })
            }
            None => self.files.remove(&slot),
        };
    }
}

impl SyscallRecorder {
    /// What the file `metadata`, which is open as `fd`, is to the recording.
    fn file_role(
        &self,
        tracee: Tracee,
        fd: i32,
        metadata: &Metadata,
    ) -> io::Result<Option<FileRole>> {
        let is_stored = (metadata.is_file() || metadata.is_dir())
            && (self.log.inode(metadata).is_some() || self.can_move_in(tracee, fd, metadata)?);
        Ok(if is_stored {
            Some(FileRole::Stored)
        } else if Some(FileIdentity::from(metadata)) == self.stdout {
            Some(FileRole::Stdout)
        } else {
            metadata.file_type().is_fifo().then_some(FileRole::Pipe)
        })
    }

    /// Duplicates the descriptor `fd`, if its file has a [`FileRole`]. I/O on any other file is
    /// left to the kernel, so if the caller `may_write` it, it counts as changed.
    pub(super) fn share_file(
        &mut self,
        tracee: Tracee,
        fd: i32,
        may_write: bool,
    ) -> io::Result<Option<SharedFile>> {
        let Some(metadata) = tracee.stat_fd(fd)? else { return Ok(None) };
        let Some(role) = self.file_role(tracee, fd, &metadata)? else {
            let is_writable = |flags: i32| flags & libc::O_ACCMODE != libc::O_RDONLY;
            if may_write
                && metadata.is_file()
                && tracee.fd_info(fd)?.is_some_and(|open| is_writable(open.flags))
            {
                self.outside.record_write(&metadata, &tracee.fd_path(fd), false);
            }
            return Ok(None);
        };
        match self.uring.descriptors(tracee)?.duplicate(fd) {
            // Another thread has just closed the descriptor.
            Err(error) if error.raw_os_error() == Some(libc::EBADF) => Ok(None),
            file => {
                Ok(if_exists(file)?.map(|file| SharedFile { file: Rc::new(file.into()), role, fd }))
            }
        }
    }

    /// The file that a request names by `fd`, which is a slot of `ring` if `is_fixed`.
    pub(super) fn request_file(
        &mut self,
        tracee: Tracee,
        ring: &RecordedRing,
        (fd, is_fixed): (i32, bool),
        may_write: bool,
    ) -> io::Result<Option<SharedFile>> {
        if is_fixed {
            return Ok(ring.state.borrow().fixed.files.get(&(fd as u32)).cloned());
        }
        self.share_file(tracee, fd, may_write)
    }

    pub(super) fn apply_registration(
        &mut self,
        tracee: Tracee,
        ring: &RecordedRing,
        registration: RingRegistration,
    ) -> Result<()> {
        let state = &mut *ring.state.borrow_mut();
        match registration {
            RingRegistration::Files(files) => {
                for (slot, fd) in files {
                    state.fixed.set_file(slot, self.share_file(tracee, fd, true)?);
                }
            }
            RingRegistration::NoFiles => state.fixed.files.clear(),
            RingRegistration::Buffers(buffers) => state.fixed.buffers.extend(buffers),
            RingRegistration::NoBuffers => state.fixed.buffers.clear(),
            RingRegistration::ClonedBuffers => state.fixed.has_unknown_buffers = true,
            RingRegistration::Restrictions => state.is_restricted = true,
            RingRegistration::Unknown(opcode) => return UringLimit::RegisterOpcode(opcode).fail(),
            RingRegistration::Rings(_)
            | RingRegistration::NoRings(_)
            | RingRegistration::Resized(_)
            | RingRegistration::Other => {}
        }
        Ok(())
    }
}
