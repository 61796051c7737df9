//! Does a request's I/O on our duplicate of its file.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::AsFd;

use brownout_model::PAGE_BYTES;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FallocateFlags, XattrFlags};
use rustix::io::{Errno, ReadWriteFlags};
use rustix::pipe::SpliceFlags;

use super::fixed::{FileRole, SharedFile};
use crate::syscalls::optional_offset;
use crate::tracee::Tracee;
use crate::uring::Sqe;

/// The most that one read or write can transfer.
const MAX_RW_COUNT: u64 = 0x7fff_f000;
const XATTR_SIZE_MAX: u32 = 1 << 16;

/// The result that a completion would give for `outcome`: a count, or a negated error number.
pub(super) fn result_of(outcome: io::Result<usize>) -> i32 {
    match outcome {
        Ok(count) => count as i32,
        Err(error) => -error.raw_os_error().unwrap_or(libc::EIO),
    }
}

/// A buffer that stands for the segments of a tracee's memory.
pub(super) struct TransferBuffer {
    bytes: Vec<u8>,
    start: usize,
    segments: Vec<[u64; 2]>,
}

impl TransferBuffer {
    /// A buffer for the first `limit` bytes of `segments`. It has their alignment, so that the
    /// kernel accepts or refuses direct I/O as it would for the tracee.
    pub(super) fn new(mut segments: Vec<[u64; 2]>, limit: u64) -> Self {
        let mut total = 0;
        for [_, len] in &mut segments {
            *len = (*len).min(limit.min(MAX_RW_COUNT) - total);
            total += *len;
        }
        let mut bytes: Vec<u8> = vec![0; (total + PAGE_BYTES) as usize];
        let address = segments.first().map_or(0, |[address, _]| *address);
        let start = (address.wrapping_sub(bytes.as_ptr() as u64) % PAGE_BYTES) as usize;
        bytes.truncate(start + total as usize);
        Self { bytes, start, segments }
    }

    pub(super) fn into_bytes(mut self) -> Vec<u8> {
        self.bytes.drain(..self.start);
        self.bytes
    }

    /// Writes the tracee's bytes to `to`.
    pub(super) fn write(&mut self, tracee: Tracee, to: &SharedFile, sqe: Sqe) -> io::Result<usize> {
        let mut rest = &mut self.bytes[self.start..];
        for &[address, len] in &self.segments {
            let (segment, after) = rest.split_at_mut(len as usize);
            tracee.read(address, segment)?;
            rest = after;
        }
        // io_uring ignores the offset of a write to a terminal.
        let offset = if to.role == FileRole::Stdout { u64::MAX } else { sqe.offset() };
        let bytes = [IoSlice::new(&self.bytes[self.start..])];
        Ok(rustix::io::retry_on_intr(|| {
            rustix::io::pwritev2(&*to.file, &bytes, offset, flags(sqe))
        })?)
    }

    /// Reads `from` into the tracee's memory.
    pub(super) fn read(
        &mut self,
        tracee: Tracee,
        from: &SharedFile,
        sqe: Sqe,
    ) -> io::Result<usize> {
        let bytes = &mut self.bytes[self.start..];
        let count = rustix::io::preadv2(
            &*from.file,
            &mut [IoSliceMut::new(bytes)],
            sqe.offset(),
            flags(sqe),
        )?;
        let mut rest = &bytes[..count];
        for &[address, len] in &self.segments {
            let (segment, after) = rest.split_at(rest.len().min(len as usize));
            tracee.0.write_memory(address, segment)?;
            rest = after;
        }
        Ok(count)
    }
}

fn flags(sqe: Sqe) -> ReadWriteFlags {
    ReadWriteFlags::from_bits_retain(sqe.op_flags())
}

pub(super) fn sync(file: &SharedFile, sqe: Sqe) -> io::Result<usize> {
    if sqe.op_flags() == 0 { file.file.sync_all() } else { file.file.sync_data() }.map(|()| 0)
}

pub(super) fn sync_range(file: &SharedFile, sqe: Sqe) -> io::Result<usize> {
    let (offset, len) = (sqe.offset(), sqe.length().into());
    brownout_sys::sync_file_range(file.file.as_fd(), offset, len, sqe.op_flags()).map(|()| 0)
}

pub(super) fn fallocate(file: &SharedFile, sqe: Sqe) -> io::Result<usize> {
    let mode = FallocateFlags::from_bits_retain(sqe.length());
    Ok(rustix::fs::fallocate(&*file.file, mode, sqe.offset(), sqe.address()).map(|()| 0)?)
}

pub(super) fn truncate(file: &SharedFile, sqe: Sqe) -> io::Result<usize> {
    Ok(rustix::fs::ftruncate(&*file.file, sqe.offset()).map(|()| 0)?)
}

pub(super) fn set_xattr(tracee: Tracee, file: &SharedFile, sqe: Sqe) -> io::Result<usize> {
    if sqe.length() > XATTR_SIZE_MAX {
        return Err(Errno::TOOBIG.into());
    }
    let name = tracee.read_string(sqe.address())?.ok_or(Errno::FAULT)?;
    let mut value = vec![0; sqe.length() as usize];
    tracee.read(sqe.offset(), &mut value)?;
    let flags = XattrFlags::from_bits_retain(sqe.op_flags());
    Ok(rustix::fs::fsetxattr(&*file.file, &name[..], &value, flags).map(|()| 0)?)
}

/// Whether the splice `sqe`, from `from` to `to`, would wait for its pipe.
pub(super) fn splice_blocks(from: &SharedFile, to: &SharedFile, sqe: Sqe) -> io::Result<bool> {
    if sqe.length() == 0 || sqe.op_flags() & libc::SPLICE_F_NONBLOCK != 0 {
        return Ok(false);
    }
    let mut pipe = match from.role {
        FileRole::Pipe => [PollFd::new(&*from.file, PollFlags::IN)],
        _ => [PollFd::new(&*to.file, PollFlags::OUT)],
    };
    Ok(rustix::io::retry_on_intr(|| poll(&mut pipe, Some(&Timespec::default())))? == 0)
}

/// Moves up to `limit` bytes, without waiting for the pipe.
pub(super) fn splice(
    from: &SharedFile,
    to: &SharedFile,
    sqe: Sqe,
    limit: u64,
) -> io::Result<usize> {
    let [mut from_offset, mut to_offset] = [sqe.address(), sqe.offset()].map(optional_offset);
    let len = limit.min(sqe.length().into()) as usize;
    let (input, output, flags) = (&*from.file, &*to.file, SpliceFlags::NONBLOCK);
    Ok(rustix::pipe::splice(input, from_offset.as_mut(), output, to_offset.as_mut(), len, flags)?)
}
