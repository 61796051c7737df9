//! Makes the calls on a file's bytes.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd};

use brownout_sys::Mapping;
use rustix::fs::{self, Advice, FallocateFlags, Mode, OFlags, SeekFrom};
use rustix::io::{self, Errno};

use super::{DONE, Executor, Outcome};
use crate::answer::Reply;
use crate::call::{Call, PAGE, Target};

/// Whether a transfer could be one for `O_DIRECT`, which needs its memory aligned too.
fn is_in_pages(len: u64) -> bool {
    len.is_multiple_of(PAGE)
}

fn aligned(buffer: &mut [u8], len: usize) -> &mut [u8] {
    let start = buffer.as_ptr().align_offset(PAGE as usize);
    &mut buffer[start..start + len]
}

fn write(fd: BorrowedFd<'_>, at: Option<u64>, bytes: &[u8], pieces: usize) -> io::Result<usize> {
    let mut copy = if is_in_pages(bytes.len() as u64) {
        vec![0; bytes.len() + PAGE as usize]
    } else {
        Vec::new()
    };
    let bytes = if copy.is_empty() {
        bytes
    } else {
        let copy = aligned(&mut copy, bytes.len());
        copy.copy_from_slice(bytes);
        &*copy
    };
    let slices = || {
        bytes
            .chunks(bytes.len().div_ceil(pieces).max(1))
            .map(IoSlice::new)
            .collect::<Vec<IoSlice<'_>>>()
    };
    match (at, pieces) {
        (None, 1) => io::write(fd, bytes),
        (Some(at), 1) => io::pwrite(fd, bytes, at),
        (None, _) => io::writev(fd, &slices()),
        (Some(at), _) => io::pwritev(fd, &slices(), at),
    }
}

fn read(fd: BorrowedFd<'_>, at: Option<u64>, len: u64, pieces: usize) -> Outcome {
    let (is_aligned, len) = (is_in_pages(len), len as usize);
    if let (Some(at), 1, false) = (at, pieces, is_aligned) {
        let mut bytes = Vec::with_capacity(len);
        io::pread(fd, rustix::buffer::spare_capacity(&mut bytes), at)?;
        return Ok(Reply::Bytes(bytes));
    }
    let mut buffer = vec![0; len + PAGE as usize];
    let room = aligned(&mut buffer, len);
    let mut slices: Vec<IoSliceMut<'_>> =
        room.chunks_mut(len.div_ceil(pieces).max(1)).map(IoSliceMut::new).collect();
    let filled = match (at, pieces) {
        (None, 1) => io::read(fd, &mut *room),
        (Some(at), 1) => io::pread(fd, &mut *room, at),
        (None, _) => io::readv(fd, &mut slices),
        (Some(at), _) => io::preadv(fd, &mut slices, at),
    }?;
    Ok(Reply::Bytes(room[..filled.min(len)].to_vec()))
}

impl Executor<'_> {
    /// The mapping, and where the file's offset `at` is in it.
    fn mapped(&mut self, at: u64) -> Outcome<(&mut Mapping, usize)> {
        let (mapping, start) = self.mapping.as_mut().ok_or(Errno::FAULT)?;
        Ok((mapping, at.saturating_sub(*start) as usize))
    }

    pub(super) fn on_data(&mut self, call: &Call) -> Outcome {
        match *call {
            Call::Truncate { target: Target::Fd(fd), size } => {
                fs::ftruncate(self.fd(fd)?, size.cast_unsigned())?
            }
            Call::Truncate { target: Target::Path(ref path) | Target::Link(ref path), size } => {
                brownout_sys::truncate(path, size)?
            }
            Call::Write { fd, at, data, pieces } => {
                return Ok(Reply::Number(write(self.fd(fd)?, at, data.bytes(), pieces)? as u64));
            }
            Call::Read { fd, at, len, pieces } => return read(self.fd(fd)?, at, len, pieces),
            Call::Contents { ref path, at, len } => {
                let file = fs::open(
                    path,
                    OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                return read(file.as_fd(), Some(at), len, 1);
            }
            Call::Seek { fd, offset, whence } => {
                let to = match whence {
                    libc::SEEK_CUR => SeekFrom::Current(offset),
                    libc::SEEK_END => SeekFrom::End(offset),
                    libc::SEEK_DATA => SeekFrom::Data(offset.cast_unsigned()),
                    libc::SEEK_HOLE => SeekFrom::Hole(offset.cast_unsigned()),
                    _ => SeekFrom::Start(offset.cast_unsigned()),
                };
                return Ok(Reply::Number(fs::seek(self.fd(fd)?, to)?));
            }
            Call::SyncData(fd) => fs::fdatasync(self.fd(fd)?)?,
            Call::Evict(fd) => self.fd(fd).and_then(|fd| {
                Ok(fs::fsync(fd).and_then(|()| fs::fadvise(fd, 0, None, Advice::DontNeed))?)
            })?,
            Call::Allocate { fd, mode, at, len } => {
                fs::fallocate(
                    self.fd(fd)?,
                    FallocateFlags::from_bits_retain(mode.cast_unsigned()),
                    at.cast_unsigned(),
                    len.cast_unsigned(),
                )?;
            }
            Call::Copy { from, mut from_at, to, mut to_at, len } => {
                let copied = fs::copy_file_range(
                    self.fd(from)?,
                    Some(&mut from_at),
                    self.fd(to)?,
                    Some(&mut to_at),
                    len as usize,
                )?;
                return Ok(Reply::Number(copied as u64));
            }
            Call::Reflink { from, to } => fs::ioctl_ficlone(self.fd(to)?, self.fd(from)?)?,
            Call::Map { fd, at, len, shared, writable } => {
                self.mapping =
                    Some((Mapping::new(self.fd(fd)?, at, len as usize, shared, writable)?, at))
            }
            Call::Store { at, data } => {
                self.mapped(at).and_then(|(mapping, at)| Ok(mapping.store(at, data.bytes())?))?
            }
            Call::Load { at, len } => {
                return self
                    .mapped(at)
                    .and_then(|(mapping, at)| Ok(Reply::Bytes(mapping.load(at, len as usize)?)));
            }
            Call::Touch { at } => {
                self.mapped(at).and_then(|(mapping, at)| Ok(mapping.touch(at)?))?
            }
            Call::Msync => self.mapped(0)?.0.sync()?,
            Call::Unmap => self.mapping = None,
            _ => return Err(Errno::NOSYS.into()),
        }
        Ok(DONE)
    }
}
