//! [`RealFs`], the backend for the operating system's filesystem.

use std::fs::{self, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Contract, DirEntry, File, FileType, Fs, Metadata, OpenOptions};

/// The operating system's filesystem, through [`std::fs`]. Its files are [`std::fs::File`]s.
///
/// | Platform | Durability |
/// |---|---|
/// | Linux, BSD | `fsync` or `fdatasync` of a file, and `fsync` of a directory |
/// | macOS, iOS | `fsync` leaves data in the drive's cache, so a sync needs `F_FULLFSYNC`. The standard library uses it for every sync, including those of directories |
/// | Windows | `FlushFileBuffers` of a file. There is no directory sync: the contract is [`Contract::WINDOWS`]. Symbolic links are to files only, and may need a privilege |
///
/// Only Linux on x86-64 has been tested.
#[derive(Clone, Copy, Debug, Default)]
pub struct RealFs;

fn file_type(real: fs::FileType) -> FileType {
    match real {
        _ if real.is_file() => FileType::File,
        _ if real.is_dir() => FileType::Dir,
        _ if real.is_symlink() => FileType::Symlink,
        _ => FileType::Other,
    }
}

fn metadata(real: &fs::Metadata) -> Metadata {
    Metadata::new(file_type(real.file_type()), real.len())
}

impl Fs for RealFs {
    type File = fs::File;

    fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<fs::File> {
        let OpenOptions { read, write, append, truncate, create, create_new } = options;
        fs::File::options()
            .read(read)
            .write(write)
            .append(append)
            .truncate(truncate)
            .create(create)
            .create_new(create_new)
            .open(path)
    }

    fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        Ok(metadata(&fs::metadata(path)?))
    }

    fn symlink_metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        Ok(metadata(&fs::symlink_metadata(path)?))
    }

    fn read_dir(&self, path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
        let entry = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok(DirEntry::new(entry.file_name(), file_type(entry.file_type()?)))
        };
        fs::read_dir(path)?.map(entry).collect()
    }

    fn read_link(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        fs::read_link(path)
    }

    fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        fs::hard_link(original, link)
    }

    fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        fs::read(path)
    }

    fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        platform::symlink(target, link)
    }

    fn sync_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        // On Unix, the trailing dot makes this fail unless the path is a directory.
        let dir = path.as_ref().join(".");
        match self.contract().syncs_directories {
            true => fs::File::open(dir)?.sync_all(),
            false if fs::metadata(dir)?.is_dir() => Ok(()),
            false => Err(io::ErrorKind::NotADirectory.into()),
        }
    }

    fn contract(&self) -> Contract {
        if cfg!(windows) { Contract::WINDOWS } else { Contract::POSIX }
    }
}

impl File for fs::File {
    #[inline]
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        platform::read_at(self, buffer, offset)
    }

    #[inline]
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        platform::write_at(self, bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn set_len(&self, size: u64) -> io::Result<()> {
        Self::set_len(self, size)
    }

    fn sync_all(&self) -> io::Result<()> {
        Self::sync_all(self)
    }

    fn sync_data(&self) -> io::Result<()> {
        Self::sync_data(self)
    }

    fn lock(&self) -> io::Result<()> {
        Self::lock(self)
    }

    fn lock_shared(&self) -> io::Result<()> {
        Self::lock_shared(self)
    }

    fn try_lock(&self) -> Result<(), TryLockError> {
        Self::try_lock(self)
    }

    fn try_lock_shared(&self) -> Result<(), TryLockError> {
        Self::try_lock_shared(self)
    }

    fn unlock(&self) -> io::Result<()> {
        Self::unlock(self)
    }
}

#[cfg(unix)]
mod platform {
    use std::os::unix::fs::FileExt;
    pub(super) use std::os::unix::fs::symlink;
    use std::{fs, io};

    #[inline]
    pub(super) fn read_at(file: &fs::File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        file.read_at(buffer, offset)
    }

    #[inline]
    pub(super) fn write_at(file: &fs::File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.write_at(bytes, offset)
    }
}

#[cfg(windows)]
mod platform {
    use std::os::windows::fs::FileExt;
    pub(super) use std::os::windows::fs::symlink_file as symlink;
    use std::{fs, io};

    pub(super) fn read_at(file: &fs::File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        file.seek_read(buffer, offset)
    }

    pub(super) fn write_at(file: &fs::File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.seek_write(bytes, offset)
    }
}

/// The standard library has neither positioned I/O nor symbolic links on other platforms.
#[cfg(not(any(unix, windows)))]
mod platform {
    use std::path::Path;
    use std::{fs, io};

    pub(super) fn read_at(_: &fs::File, _: &mut [u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn write_at(_: &fs::File, _: &[u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn symlink(_: impl AsRef<Path>, _: impl AsRef<Path>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
