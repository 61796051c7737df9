//! The calls on an open file.

use std::fmt;
use std::fs::TryLockError;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use brownout_model::{Change, Inode, MAX_FILE_BYTES, SECTOR_BYTES, SyncScope, TreePath};
use bytes::Bytes;

use super::SimFs;
use super::calls::metadata_of;
use super::disk::{Disk, Target};
use super::errors::{EBADF, EFBIG, EINVAL, EIO, EISDIR, refuse};
use super::fault::Effect;
use super::handles::{HandleId, Lock};
use super::leash::Leash;
use crate::fs::progress;
use crate::{Call, File, OpenOptions};

const MOST_OFFSET: u64 = i64::MAX as u64;
/// How often a wait for a lock looks whether its test has run out of time.
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// An open file of a [`SimFs`]. Its methods are those of [`File`].
pub struct SimFile {
    fs: SimFs,
    id: HandleId,
    inode: Inode,
    options: OpenOptions,
    cursor: u64,
}

impl SimFile {
    pub(super) fn new(fs: SimFs, id: HandleId, inode: Inode, options: OpenOptions) -> Self {
        Self { fs, id, inode, options, cursor: 0 }
    }

    fn writes(&self) -> bool {
        self.options.write || self.options.append
    }

    fn len(&self, disk: &Disk) -> u64 {
        metadata_of(&disk.tree, self.inode).len()
    }

    /// Returns the offset after what it wrote, and how many bytes that was.
    #[track_caller]
    fn put(&self, bytes: &[u8], offset: u64) -> io::Result<(u64, usize)> {
        let mut disk = self.fs.enter()?;
        refuse(offset > MOST_OFFSET, EINVAL)?;
        refuse(!self.writes(), EBADF)?;
        if bytes.is_empty() {
            return Ok((offset, 0));
        }
        let offset = if self.options.append { self.len(&disk) } else { offset };
        refuse(offset + bytes.len() as u64 > MAX_FILE_BYTES, EFBIG)?;
        let effect = disk.strike(Call::Write, "write", Target::Handle(self.id), bytes.len());
        if let Some(error) = effect.and_then(Effect::error) {
            return Err(error);
        }
        let half = bytes.len() / 2;
        let len = match effect {
            Some(Effect::Short) => half,
            // At the sector boundary before the middle, if there is one.
            Some(Effect::Torn) => half
                .checked_sub(((offset + half as u64) % SECTOR_BYTES) as usize)
                .filter(|&len| len > 0)
                .unwrap_or(half),
            _ => bytes.len(),
        };
        disk.make(
            "write",
            Change::Write {
                inode: self.inode,
                offset,
                data: Bytes::copy_from_slice(&bytes[..len]),
            },
        )?;
        refuse(effect == Some(Effect::Torn), EIO)?;
        Ok((offset + len as u64, len))
    }

    /// Takes the lock that is `wanted`, and says whether it could without waiting.
    #[track_caller]
    fn try_for(&self, wanted: Lock) -> Result<(), TryLockError> {
        let mut disk = self.fs.enter().map_err(TryLockError::Error)?;
        disk.risk(Call::Lock, "flock", Target::Handle(self.id), 0).map_err(TryLockError::Error)?;
        self.fs.0.unlocked.notify_all();
        disk.handles.relock(self.id, Some(wanted)).then_some(()).ok_or(TryLockError::WouldBlock)
    }

    #[track_caller]
    fn wait_for(&self, wanted: Lock) -> io::Result<()> {
        match self.try_for(wanted) {
            Err(TryLockError::WouldBlock) => {}
            taken => return Ok(taken?),
        }
        loop {
            let mut disk = self.fs.enter()?;
            if disk.handles.relock(self.id, Some(wanted)) {
                return Ok(());
            }
            disk.leash.iter_mut().for_each(Leash::look_at_clock);
            drop(self.fs.0.unlocked.wait_timeout(disk, LOOK_EVERY));
        }
    }
}

/// Most of a page is unused zeros, so the wrong bit is in the middle one of the other bytes.
fn corrupt(bytes: &mut [u8]) {
    let mut used = bytes.iter().enumerate().filter(|(_, byte)| **byte != 0);
    let at = used.nth(used.clone().count() / 2).map_or(0, |(at, _)| at);
    bytes[at] ^= 1;
}

impl File for SimFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut disk = self.fs.enter()?;
        refuse(offset > MOST_OFFSET, EINVAL)?;
        refuse(!self.options.read, EBADF)?;
        let content = disk.tree.content(self.inode).ok_or(EISDIR)?.clone();
        let len = content.size().saturating_sub(offset).min(buffer.len() as u64) as usize;
        let effect = disk.strike(Call::Read, "read", Target::Handle(self.id), len);
        if let Some(error) = effect.and_then(Effect::error) {
            return Err(error);
        }
        let filled = &mut buffer[..if effect == Some(Effect::Short) { len / 2 } else { len }];
        filled.fill(0);
        content.copy_stored(offset, filled);
        if effect == Some(Effect::Corrupt) {
            corrupt(filled);
        }
        disk.reading.reads += 1;
        disk.reading.read_bytes += filled.len() as u64;
        Ok(filled.len())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        Ok(self.put(bytes, offset)?.1)
    }

    fn size(&self) -> io::Result<u64> {
        let mut disk = self.fs.enter()?;
        disk.risk(Call::Metadata, "stat", Target::Handle(self.id), 0).map(|()| self.len(&disk))
    }

    fn set_len(&self, size: u64) -> io::Result<()> {
        let mut disk = self.fs.enter()?;
        refuse(size > MOST_OFFSET || !self.writes(), EINVAL)?;
        refuse(size > MAX_FILE_BYTES, EFBIG)?;
        disk.risk(Call::SetLen, "truncate", Target::Handle(self.id), 0)?;
        disk.make("truncate", Change::Resize { inode: self.inode, size })
    }

    fn sync_all(&self) -> io::Result<()> {
        self.fs.enter()?.sync(self.inode, SyncScope::Full, Target::Handle(self.id))
    }

    fn sync_data(&self) -> io::Result<()> {
        self.fs.enter()?.sync(self.inode, SyncScope::Data, Target::Handle(self.id))
    }

    fn lock(&self) -> io::Result<()> {
        self.wait_for(Lock::Exclusive)
    }

    fn lock_shared(&self) -> io::Result<()> {
        self.wait_for(Lock::Shared)
    }

    fn try_lock(&self) -> Result<(), TryLockError> {
        self.try_for(Lock::Exclusive)
    }

    fn try_lock_shared(&self) -> Result<(), TryLockError> {
        self.try_for(Lock::Shared)
    }

    fn unlock(&self) -> io::Result<()> {
        self.fs.enter()?.handles.relock(self.id, None);
        self.fs.0.unlocked.notify_all();
        Ok(())
    }
}

// The provided methods are written again here so that a finding names the user's line, and not the standard library's.
impl Read for SimFile {
    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.read_at(buffer, self.cursor)?;
        self.cursor += len as u64;
        Ok(len)
    }

    #[track_caller]
    fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            done += progress(self.read(&mut buffer[done..]), ErrorKind::UnexpectedEof)?;
        }
        Ok(())
    }

    #[track_caller]
    fn read_to_end(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let start = bytes.len();
        let left = self.len(&self.fs.disk()).saturating_sub(self.cursor);
        let mut room = usize::try_from(left + 1).unwrap_or(usize::MAX);
        loop {
            let filled = bytes.len();
            bytes.try_reserve(room)?;
            bytes.resize(filled + room, 0);
            let read = self.read(&mut bytes[filled..]);
            bytes.truncate(filled + read.as_ref().unwrap_or(&0));
            match read {
                Ok(0) => return Ok(bytes.len() - start),
                // The room runs out only if the file has grown.
                Ok(len) => room = if len < room { room - len } else { bytes.len() },
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Write for SimFile {
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (end, len) = self.put(bytes, self.cursor)?;
        self.cursor = end;
        Ok(len)
    }

    #[track_caller]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            done += progress(self.write(&bytes[done..]), ErrorKind::WriteZero)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for SimFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let disk = self.fs.enter()?;
        let cursor = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(by) => self.cursor.checked_add_signed(by),
            SeekFrom::End(by) => self.len(&disk).checked_add_signed(by),
        };
        self.cursor = cursor.filter(|&cursor| cursor <= MOST_OFFSET).ok_or(EINVAL)?;
        Ok(self.cursor)
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        if self.fs.disk().handles.close(self.id) {
            self.fs.0.unlocked.notify_all();
        }
    }
}

impl fmt::Debug for SimFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = TreePath::new(self.fs.disk().handles.path(self.id));
        out.debug_struct("SimFile").field("path", &path).field("cursor", &self.cursor).finish()
    }
}
