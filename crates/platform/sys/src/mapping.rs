//! A mapping of a file that others may change. No reference into it is ever made.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use rustix::mm::{MapFlags, MsyncFlags, ProtFlags, mmap, msync, munmap};
use rustix::param::page_size;

/// Touching a page that is past the end of the file ends the process with `SIGBUS`.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    /// In whole pages.
    len: usize,
    is_writable: bool,
}

// SAFETY: a mapping belongs to the process and not to a thread, and this is its only owner.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps `len` bytes of `fd` from `offset`.
    pub fn new(
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        is_shared: bool,
        is_writable: bool,
    ) -> io::Result<Self> {
        let access = if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so nothing of ours is replaced.
        let start = unsafe {
            mmap(
                ptr::null_mut(),
                len,
                access,
                if is_shared { MapFlags::SHARED } else { MapFlags::PRIVATE },
                fd,
                offset,
            )
        }?;
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            len: len.next_multiple_of(page_size()),
            is_writable,
        })
    }

    fn address(&self, at: usize, len: usize) -> io::Result<*mut u8> {
        let is_inside = at.checked_add(len).is_some_and(|end| end <= self.len);
        is_inside
            .then(|| self.start.as_ptr().wrapping_add(at))
            .ok_or_else(|| io::Error::from_raw_os_error(libc::EFAULT))
    }

    /// A copy of `len` bytes from `at`.
    pub fn load(&self, at: usize, len: usize) -> io::Result<Vec<u8>> {
        let (from, mut bytes) = (self.address(at, len)?, Vec::with_capacity(len));
        // SAFETY: the source is inside the mapping, and the copy fills all of the room that is then claimed.
        unsafe {
            ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), len);
            bytes.set_len(len);
        }
        Ok(bytes)
    }

    /// Puts `bytes` at `at`.
    pub fn store(&mut self, at: usize, bytes: &[u8]) -> io::Result<()> {
        let to = self.address(if self.is_writable { at } else { usize::MAX }, bytes.len())?;
        // SAFETY: the target is inside a writable mapping, into which `bytes` cannot point.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Has the kernel read the byte at `at`, so that what would be `SIGBUS` is `EFAULT`.
    pub fn touch(&self, at: usize) -> io::Result<()> {
        let (from, (_reader, writer)) = (self.address(at, 1)?, io::pipe()?);
        // SAFETY: the call only reads, and checks the address itself.
        if unsafe { libc::write(writer.as_raw_fd(), from.cast(), 1) } < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(())
        }
    }

    /// Has the kernel put `page`, of at most 4096 bytes, at `at`, so that what would be `SIGBUS` is `EFAULT`.
    pub fn store_gently(&mut self, at: usize, page: &[u8]) -> io::Result<()> {
        let (to, (reader, mut writer)) = (self.address(at, page.len())?, io::pipe()?);
        io::Write::write_all(&mut writer, &page[..page.len().min(4096)])?;
        drop(writer);
        // SAFETY: the target is inside the mapping, to which no reference exists, and the call checks it itself.
        match unsafe { libc::read(reader.as_raw_fd(), to.cast(), page.len()) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// How many of its pages are in the page cache.
    pub fn resident_pages(&self) -> io::Result<u64> {
        Ok(self.residency()?.map(u64::from).sum())
    }

    /// Whether each is.
    pub(crate) fn residency(&self) -> io::Result<impl Iterator<Item = bool> + use<>> {
        let mut pages = vec![0_u8; self.len / page_size()];
        // SAFETY: the range is this mapping, and the call writes one byte for each of its pages.
        if unsafe { libc::mincore(self.start.as_ptr().cast(), self.len, pages.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(pages.into_iter().map(|page| page & 1 == 1))
    }

    /// `msync` with `MS_SYNC`.
    pub fn sync(&self) -> io::Result<()> {
        // SAFETY: it is the whole of a live mapping.
        Ok(unsafe { msync(self.start.as_ptr().cast(), self.len, MsyncFlags::SYNC) }?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is the whole of a live mapping, and nothing points into it. That cannot fail.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
