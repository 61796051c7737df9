//! The trait of an open file.

use std::fmt::Debug;
use std::fs::TryLockError;
use std::io::{self, ErrorKind, Read, Seek, Write};

/// An open file. Each method is like that of its name on [`std::fs::File`], which implements this.
///
/// Streamed I/O is through [`Read`], [`Write`] and [`Seek`]. Neither `flush` nor dropping the file
/// makes anything durable. A shared reference has only positioned I/O. Any method that is added later
/// will have a default.
///
/// The positioned methods have the names of Unix's `FileExt`, so do not import both traits.
pub trait File: Read + Write + Seek + Debug + Send + Sync {
    /// Reads at `offset`, and says how many bytes: perhaps fewer than there are, and 0 at the end.
    ///
    /// On Windows, positioned I/O on a real file moves the cursor. Elsewhere it does not.
    #[track_caller]
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Writes at `offset`, and says how many bytes: perhaps not all. Do not use it on a file that
    /// was opened to append, where Linux ignores the offset.
    #[track_caller]
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize>;

    /// The size in bytes.
    #[track_caller]
    fn size(&self) -> io::Result<u64>;

    /// Cuts the file, or extends it with zeros.
    #[track_caller]
    fn set_len(&self, size: u64) -> io::Result<()>;

    /// Makes the bytes, the size and the attributes durable, and not the name.
    ///
    /// If it fails, what was written may never reach the disk, even when a later sync succeeds.
    #[track_caller]
    fn sync_all(&self) -> io::Result<()>;

    /// As [`sync_all`](Self::sync_all), for the bytes and the size.
    #[track_caller]
    fn sync_data(&self) -> io::Result<()>;

    /// Waits for an exclusive lock. A lock belongs to this handle, and ends with it.
    #[track_caller]
    fn lock(&self) -> io::Result<()>;

    /// Waits for a shared lock.
    #[track_caller]
    fn lock_shared(&self) -> io::Result<()>;

    /// Takes an exclusive lock, unless another handle has any.
    #[track_caller]
    fn try_lock(&self) -> Result<(), TryLockError>;

    /// Takes a shared lock, unless another handle has an exclusive one.
    #[track_caller]
    fn try_lock_shared(&self) -> Result<(), TryLockError>;

    /// Gives up this handle's lock.
    #[track_caller]
    fn unlock(&self) -> io::Result<()>;

    /// Fills `buffer` from `offset`, or fails with [`ErrorKind::UnexpectedEof`].
    #[track_caller]
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            done += progress(
                self.read_at(&mut buffer[done..], offset + done as u64),
                ErrorKind::UnexpectedEof,
            )?;
        }
        Ok(())
    }

    /// Writes all of `bytes` at `offset`.
    #[track_caller]
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            done += progress(
                self.write_at(&bytes[done..], offset + done as u64),
                ErrorKind::WriteZero,
            )?;
        }
        Ok(())
    }
}

/// How far one try at a transfer got. An interruption is no error, and moving nothing is `stalled`.
pub(crate) fn progress(moved: io::Result<usize>, stalled: ErrorKind) -> io::Result<usize> {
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
