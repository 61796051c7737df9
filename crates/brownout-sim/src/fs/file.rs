//! The [`File`] trait, for a file that was opened through [`Fs`](super::Fs).

use std::fmt::Debug;
use std::fs::TryLockError;
use std::io::{self, ErrorKind, Read, Seek, Write};

/// An open file. Each method behaves like the method of the same name on [`std::fs::File`], which
/// implements this trait.
///
/// Sequential I/O goes through [`Read`], [`Write`] and [`Seek`], so a shared reference allows only
/// positioned I/O. Neither `flush` nor dropping the file makes anything durable. Any method that is
/// added in a later release will have a default.
///
/// The positioned methods have the names of Unix's `FileExt`, so do not import both traits.
pub trait File: Read + Write + Seek + Debug + Send + Sync {
    /// Reads at `offset`, and returns the number of bytes read. The read may be short, and returns
    /// 0 at the end of the file.
    ///
    /// On Windows, positioned I/O on a real file moves the cursor. Elsewhere it does not.
    #[track_caller]
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Writes at `offset`, and returns the number of bytes written, which may be short. Do not use
    /// this on a file that was opened to append, where Linux ignores the offset.
    #[track_caller]
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize>;

    /// The file's size in bytes.
    #[track_caller]
    fn size(&self) -> io::Result<u64>;

    /// Truncates the file to `size`, or extends it with zeros.
    #[track_caller]
    fn set_len(&self, size: u64) -> io::Result<()>;

    /// Makes the file's contents, size and attributes durable, but not its name.
    ///
    /// If this fails, the written data may never reach the disk, even if a later sync succeeds.
    #[track_caller]
    fn sync_all(&self) -> io::Result<()>;

    /// Like [`sync_all`](Self::sync_all), but only for the contents and the size.
    #[track_caller]
    fn sync_data(&self) -> io::Result<()>;

    /// Waits for an exclusive lock. A lock belongs to this handle, and is released when it is
    /// dropped.
    #[track_caller]
    fn lock(&self) -> io::Result<()>;

    /// Waits for a shared lock.
    #[track_caller]
    fn lock_shared(&self) -> io::Result<()>;

    /// Takes an exclusive lock, unless another handle holds any lock on the file.
    #[track_caller]
    fn try_lock(&self) -> Result<(), TryLockError>;

    /// Takes a shared lock, unless another handle holds an exclusive lock on the file.
    #[track_caller]
    fn try_lock_shared(&self) -> Result<(), TryLockError>;

    /// Releases this handle's lock.
    #[track_caller]
    fn unlock(&self) -> io::Result<()>;

    /// Fills `buffer` from `offset`, or fails with [`ErrorKind::UnexpectedEof`].
    #[track_caller]
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            let read = self.read_at(&mut buffer[done..], offset + done as u64);
            done += bytes_moved(read, ErrorKind::UnexpectedEof)?;
        }
        Ok(())
    }

    /// Writes all of `bytes` at `offset`.
    #[track_caller]
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            let written = self.write_at(&bytes[done..], offset + done as u64);
            done += bytes_moved(written, ErrorKind::WriteZero)?;
        }
        Ok(())
    }
}

/// The bytes moved by one read or write in a retry loop. An interrupted call counts as 0 bytes, and
/// a call that moves nothing fails with `stalled`.
pub(crate) fn bytes_moved(moved: io::Result<usize>, stalled: ErrorKind) -> io::Result<usize> {
    match moved {
        Ok(0) => Err(stalled.into()),
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
        moved => moved,
    }
}

impl<T: File + ?Sized> File for Box<T> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        (**self).read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        (**self).write_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        (**self).size()
    }

    fn set_len(&self, size: u64) -> io::Result<()> {
        (**self).set_len(size)
    }

    fn sync_all(&self) -> io::Result<()> {
        (**self).sync_all()
    }

    fn sync_data(&self) -> io::Result<()> {
        (**self).sync_data()
    }

    fn lock(&self) -> io::Result<()> {
        (**self).lock()
    }

    fn lock_shared(&self) -> io::Result<()> {
        (**self).lock_shared()
    }

    fn try_lock(&self) -> Result<(), TryLockError> {
        (**self).try_lock()
    }

    fn try_lock_shared(&self) -> Result<(), TryLockError> {
        (**self).try_lock_shared()
    }

    fn unlock(&self) -> io::Result<()> {
        (**self).unlock()
    }
}
