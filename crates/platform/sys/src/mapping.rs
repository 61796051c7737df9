//! Memory-mapped access to a file that other processes may change.
//!
//! Bytes are always copied in or out. A Rust reference into the mapping would be unsound.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, fence};

use rustix::mm::{MapFlags, MsyncFlags, ProtFlags, mmap, msync, munmap};
use rustix::param::page_size;

use crate::files::check_errno;

/// An `mmap` of part of a file. Accessing a page past the end of the file raises `SIGBUS`.
#[derive(Debug)]
pub struct FileMapping {
    start: NonNull<u8>,
    /// The length in bytes, rounded up to whole pages.
    len: usize,
    is_writable: bool,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this value is its only owner.
unsafe impl Send for FileMapping {}

impl FileMapping {
    /// Maps `len` bytes of `fd` from `offset`.
    pub fn new(
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        is_shared: bool,
        is_writable: bool,
    ) -> io::Result<Self> {
        let access = if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let flags = if is_shared { MapFlags::SHARED } else { MapFlags::PRIVATE };
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let start = unsafe { mmap(ptr::null_mut(), len, access, flags, fd, offset) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len: len.next_multiple_of(page_size()), is_writable })
    }

    fn address(&self, offset: usize, len: usize) -> io::Result<*mut u8> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(self.start.as_ptr().wrapping_add(offset)),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }

    /// Copies `len` bytes out of the mapping, starting at `offset`.
    pub fn load(&self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        let (from, mut bytes) = (self.address(offset, len)?, Vec::with_capacity(len));
        // SAFETY: the source is inside the mapping, and the copy initialises all `len` bytes.
        unsafe {
            ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), len);
            bytes.set_len(len);
        }
        Ok(bytes)
    }

    /// Fills `bytes` from the mapping, starting at `offset`. Later loads are ordered after this one,
    /// as the reader of a shared queue needs.
    pub fn load_into(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let from = self.address(offset, bytes.len())?;
        // SAFETY: the source is inside the mapping, into which `bytes` cannot point.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` into the mapping at `offset`.
    pub fn store(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let to = self.address(if self.is_writable { offset } else { usize::MAX }, bytes.len())?;
        // SAFETY: the target is inside a writable mapping, into which `bytes` cannot point.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Tests that the byte at `offset` is readable. The kernel does the read, so a fault returns
    /// `EFAULT` instead of raising `SIGBUS`.
    pub fn probe(&self, offset: usize) -> io::Result<()> {
        let from = self.address(offset, 1)?;
        let (_reader, writer) = io::pipe()?;
        // SAFETY: `write(2)` only reads the address, and the kernel validates it.
        check_errno(unsafe { libc::write(writer.as_raw_fd(), from.cast(), 1) }).map(drop)
    }

    /// Copies `page`, at most 4096 bytes, into the mapping at `offset`. The kernel does the copy,
    /// so a fault returns `EFAULT` instead of raising `SIGBUS`.
    pub fn store_checked(&mut self, offset: usize, page: &[u8]) -> io::Result<()> {
        let to = self.address(offset, page.len())?;
        let (reader, mut writer) = io::pipe()?;
        io::Write::write_all(&mut writer, &page[..page.len().min(4096)])?;
        drop(writer);
        // SAFETY: the target is inside the mapping, no reference to it exists, and the kernel
        // validates it.
        check_errno(unsafe { libc::read(reader.as_raw_fd(), to.cast(), page.len()) }).map(drop)
    }

    /// Counts the mapped pages that are in the page cache.
    pub fn resident_pages(&self) -> io::Result<u64> {
        Ok(self.residency()?.map(u64::from).sum())
    }

    /// For each mapped page, whether it is in the page cache.
    pub(crate) fn residency(&self) -> io::Result<impl Iterator<Item = bool> + use<>> {
        let mut pages = vec![0_u8; self.len / page_size()];
        // SAFETY: the range is this mapping, and the call writes one byte for each of its pages.
        check_errno(unsafe {
            libc::mincore(self.start.as_ptr().cast(), self.len, pages.as_mut_ptr())
        })?;
        Ok(pages.into_iter().map(|page| page & 1 == 1))
    }

    /// Writes the mapping's dirty pages to the file, using `msync` with `MS_SYNC`.
    pub fn sync(&self) -> io::Result<()> {
        // SAFETY: the range is exactly this live mapping.
        Ok(unsafe { msync(self.start.as_ptr().cast(), self.len, MsyncFlags::SYNC) }?)
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        // SAFETY: the range is exactly this live mapping, and nothing points into it. So `munmap`
        // cannot fail.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
