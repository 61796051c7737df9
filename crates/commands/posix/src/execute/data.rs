//! Makes the system calls that read, write, map and resize a file's data.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd};

use brownout_sys::FileMapping;
use rustix::fs::{self, Advice, FallocateFlags, Mode, OFlags, SeekFrom};
use rustix::io::{self, Errno};

use super::{CallExecutor, SUCCESS, SyscallResult};
use crate::call::{FileRef, FsCall, MIN_PAGE};
use crate::call_result::CallOutput;

/// Whether a transfer of this length could use `O_DIRECT`, and so needs an aligned buffer.
fn is_page_multiple(len: u64) -> bool {
    len.is_multiple_of(MIN_PAGE)
}

fn aligned(buffer: &mut [u8], len: usize) -> &mut [u8] {
    let start = buffer.as_ptr().align_offset(MIN_PAGE as usize);
    &mut buffer[start..start + len]
}

fn write(fd: BorrowedFd<'_>, at: Option<u64>, bytes: &[u8], iovecs: usize) -> io::Result<usize> {
    let mut buffer;
    let bytes = if is_page_multiple(bytes.len() as u64) {
        buffer = vec![0; bytes.len() + MIN_PAGE as usize];
        let copy = aligned(&mut buffer, bytes.len());
        copy.copy_from_slice(bytes);
        &*copy
    } else {
        bytes
    };
    let chunk_len = bytes.len().div_ceil(iovecs).max(1);
    let slices = || Vec::from_iter(bytes.chunks(chunk_len).map(IoSlice::new));
    match (at, iovecs) {
        (None, 1) => io::write(fd, bytes),
        (Some(at), 1) => io::pwrite(fd, bytes, at),
        (None, _) => io::writev(fd, &slices()),
        (Some(at), _) => io::pwritev(fd, &slices(), at),
    }
}

fn read(fd: BorrowedFd<'_>, at: Option<u64>, len: u64, iovecs: usize) -> SyscallResult {
    let is_aligned = is_page_multiple(len);
    let len = len as usize;
    if let (Some(at), 1, false) = (at, iovecs, is_aligned) {
        let mut bytes = Vec::with_capacity(len);
        io::pread(fd, rustix::buffer::spare_capacity(&mut bytes), at)?;
        return Ok(CallOutput::Bytes(bytes));
    }
    let mut buffer = vec![0; len + MIN_PAGE as usize];
    let window = aligned(&mut buffer, len);
    let mut slices: Vec<IoSliceMut<'_>> =
        window.chunks_mut(len.div_ceil(iovecs).max(1)).map(IoSliceMut::new).collect();
    let filled = match (at, iovecs) {
        (None, 1) => io::read(fd, &mut *window),
        (Some(at), 1) => io::pread(fd, &mut *window, at),
        (None, _) => io::readv(fd, &mut slices),
        (Some(at), _) => io::preadv(fd, &mut slices, at),
    }?;
    Ok(CallOutput::Bytes(window[..filled.min(len)].to_vec()))
}

impl CallExecutor<'_> {
    /// The current mapping, and the position in it of the file offset `at`.
    fn mapped(&mut self, at: u64) -> SyscallResult<(&mut FileMapping, usize)> {
        let (mapping, start) = self.mapping.as_mut().ok_or(Errno::FAULT)?;
        Ok((mapping, at.saturating_sub(*start) as usize))
    }

    pub(super) fn execute_data(&mut self, call: &FsCall) -> SyscallResult {
        match *call {
            FsCall::Truncate { ref target, size } => match target {
                FileRef::Fd(fd) => fs::ftruncate(self.fd(*fd)?, size.cast_unsigned())?,
                FileRef::Path(path) | FileRef::NoFollow(path) => {
                    brownout_sys::truncate(path, size)?
                }
            },
            FsCall::Write { fd, at, data, iovecs } => {
                let written = write(self.fd(fd)?, at, data.bytes(), iovecs)?;
                return Ok(CallOutput::Number(written as u64));
            }
            FsCall::Read { fd, at, len, iovecs } => return read(self.fd(fd)?, at, len, iovecs),
            FsCall::ReadFile { ref path, at, len } => {
                let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let file = fs::open(path, flags, Mode::empty())?;
                return read(file.as_fd(), Some(at), len, 1);
            }
            FsCall::Seek { fd, offset, whence } => {
                let to = match whence {
                    libc::SEEK_CUR => SeekFrom::Current(offset),
                    libc::SEEK_END => SeekFrom::End(offset),
                    libc::SEEK_DATA => SeekFrom::Data(offset.cast_unsigned()),
                    libc::SEEK_HOLE => SeekFrom::Hole(offset.cast_unsigned()),
                    _ => SeekFrom::Start(offset.cast_unsigned()),
                };
                return Ok(CallOutput::Number(fs::seek(self.fd(fd)?, to)?));
            }
            FsCall::Fdatasync(fd) => fs::fdatasync(self.fd(fd)?)?,
            FsCall::Evict(fd) => {
                fs::fsync(self.fd(fd)?)?;
                fs::fadvise(self.fd(fd)?, 0, None, Advice::DontNeed)?;
            }
            FsCall::Fallocate { fd, mode, at, len } => {
                let mode = FallocateFlags::from_bits_retain(mode.cast_unsigned());
                fs::fallocate(self.fd(fd)?, mode, at.cast_unsigned(), len.cast_unsigned())?;
            }
            FsCall::Copy { from, mut from_at, to, mut to_at, len } => {
                let (from, to) = (self.fd(from)?, self.fd(to)?);
                let (from_at, to_at) = (Some(&mut from_at), Some(&mut to_at));
                let copied = fs::copy_file_range(from, from_at, to, to_at, len as usize)?;
                return Ok(CallOutput::Number(copied as u64));
            }
            FsCall::Reflink { from, to } => fs::ioctl_ficlone(self.fd(to)?, self.fd(from)?)?,
            FsCall::Mmap { fd, at, len, shared, writable } => {
                self.mapping =
                    Some((FileMapping::new(self.fd(fd)?, at, len as usize, shared, writable)?, at))
            }
            FsCall::Store { at, data } => {
                let (mapping, at) = self.mapped(at)?;
                mapping.store(at, data.bytes())?;
            }
            FsCall::Load { at, len } => {
                let (mapping, at) = self.mapped(at)?;
                return Ok(CallOutput::Bytes(mapping.load(at, len as usize)?));
            }
            FsCall::ProbePage { at } => {
                let (mapping, at) = self.mapped(at)?;
                mapping.probe(at)?;
            }
            FsCall::Msync => self.mapped(0)?.0.sync()?,
            FsCall::Munmap => self.mapping = None,
            _ => return Err(Errno::NOSYS.into()),
        }
        Ok(SUCCESS)
    }
}
