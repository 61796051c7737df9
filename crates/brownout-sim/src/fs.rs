//! The [`Fs`] trait, which storage code uses in place of `std::fs`.

mod any;
mod contract;
mod file;
mod metadata;
mod options;
mod staged;

use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::any::AnyFs;
pub use self::contract::Contract;
pub use self::file::File;
#[cfg(feature = "sim")]
pub(crate) use self::file::bytes_moved;
pub use self::metadata::{DirEntry, FileType, Metadata};
pub use self::options::OpenOptions;
pub use self::staged::Staged;

/// A filesystem. Each method behaves like the function of the same name in [`std::fs`].
///
/// A change is not durable until it is synced. Syncing a file saves its contents and its size, and
/// [`sync_dir`](Self::sync_dir) saves the names in a directory. Neither does the other's job.
///
/// Take `&impl Fs` or `F: Fs` in your code, or use [`AnyFs`] to avoid a type parameter. The trait
/// has no `copy`, `remove_dir_all` or `try_clone`, and no permissions or timestamps.
///
/// # Implementing it
///
/// Write the required methods and run the [`conformance`](crate::conformance) cases. Return
/// [`ErrorKind::NotFound`] only for a path that is known to be absent, and
/// [`ErrorKind::Unsupported`] for links if your backend has none. Override a provided method only
/// to make it faster, since wrappers may not call your version. Any method that is added in a later
/// release will have a default.
pub trait Fs: Send + Sync {
    /// The type of an open file.
    type File: File + 'static;

    /// Opens the file at `path` with `options`.
    #[track_caller]
    fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<Self::File>;

    /// Returns the type and size of `path`, following symbolic links.
    #[track_caller]
    fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata>;

    /// Returns the type and size of `path`, without following a final symbolic link.
    #[track_caller]
    fn symlink_metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata>;

    /// Lists a directory, in no particular order. Fails if any entry cannot be read.
    #[track_caller]
    fn read_dir(&self, path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>>;

    /// Returns the target of a symbolic link.
    #[track_caller]
    fn read_link(&self, path: impl AsRef<Path>) -> io::Result<PathBuf>;

    /// Creates a directory. Its name is durable once its parent is synced.
    #[track_caller]
    fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// Renames `from` to `to`, atomically replacing any file at `to`.
    ///
    /// A rename syncs nothing. If a file moves to another directory, a crash may leave it under
    /// both names until both directories are synced.
    #[track_caller]
    fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()>;

    /// Creates `link` as a hard link to `original`.
    #[track_caller]
    fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()>;

    /// Creates `link` as a symbolic link to `target`.
    #[track_caller]
    fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()>;

    /// Removes a file or a symbolic link. A crash can bring it back until its directory is synced.
    #[track_caller]
    fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// Removes an empty directory.
    #[track_caller]
    fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// Makes the entries of a directory durable. This syncs neither the contents of its files nor
    /// the directory's own name.
    ///
    /// The empty path, which is the [parent](Path::parent) of a bare name, means `.`. If the
    /// [contract](Self::contract) has no directory sync, this only checks that the directory
    /// exists.
    #[track_caller]
    fn sync_dir(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// What this backend guarantees after a power loss.
    fn contract(&self) -> Contract {
        Contract::POSIX
    }

    /// Whether `path` exists, following symbolic links.
    ///
    /// `Ok(false)` means that the path is known to be absent. An error means that nothing is known,
    /// so do not treat it as either answer.
    #[track_caller]
    fn exists(&self, path: impl AsRef<Path>) -> io::Result<bool> {
        match self.metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            seen => seen.map(|_| true),
        }
    }

    /// Opens a file for reading.
    #[track_caller]
    fn open(&self, path: impl AsRef<Path>) -> io::Result<Self::File> {
        self.open_with(path, OpenOptions::new().read(true))
    }

    /// Opens a file for writing. The file is created if it is absent, and truncated if it exists.
    #[track_caller]
    fn create(&self, path: impl AsRef<Path>) -> io::Result<Self::File> {
        self.open_with(path, OpenOptions::new().write(true).create(true).truncate(true))
    }

    /// Creates a file that must not exist yet, and opens it for reading and writing.
    #[track_caller]
    fn create_new(&self, path: impl AsRef<Path>) -> io::Result<Self::File> {
        self.open_with(path, OpenOptions::new().read(true).write(true).create_new(true))
    }

    /// Reads a whole file.
    #[track_caller]
    fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path)?.read_to_end(&mut bytes).map(|_| bytes)
    }

    /// Reads a whole file as text. Fails with [`ErrorKind::InvalidData`] if it is not UTF-8.
    #[track_caller]
    fn read_to_string(&self, path: impl AsRef<Path>) -> io::Result<String> {
        String::from_utf8(self.read(path)?)
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    /// Creates or truncates a file, and writes `contents`. This is neither atomic nor durable: see
    /// [`publish`](Self::publish).
    #[track_caller]
    fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
        self.create(path)?.write_all(contents.as_ref())
    }

    /// Creates a directory and any missing parents, without syncing them.
    #[track_caller]
    fn create_dir_all(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let mut missing = vec![path.as_ref()];
        let mut climbing = true;
        while let Some(&dir) = missing.last().filter(|dir| !dir.as_os_str().is_empty()) {
            let parent = dir.parent().filter(|parent| climbing && !parent.as_os_str().is_empty());
            match (self.create_dir(dir), parent) {
                (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
                    missing.push(parent);
                    continue;
                }
                // brownout: allow(error-as-fact) the error from `create_dir` is returned instead
                (Err(error), _) if !self.metadata(dir).is_ok_and(|found| found.is_dir()) => {
                    return Err(error);
                }
                _ => climbing = false,
            }
            missing.pop();
        }
        Ok(())
    }

    /// Starts a temporary file that will atomically replace `path`. See [`Staged`].
    #[track_caller]
    fn stage(&self, path: impl AsRef<Path>) -> io::Result<Staged<'_, Self>> {
        Staged::new(self, path.as_ref())
    }

    /// Replaces `path` with `contents`, atomically and durably. See [`Staged::publish`].
    #[track_caller]
    fn publish(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
        let mut staged = self.stage(path)?;
        staged.write_all(contents.as_ref())?;
        staged.publish()
    }
}

/// Implements [`Fs`] for a pointer to an `F`.
macro_rules! through_pointer {
    ($pointer:ty) => {
        through_pointer!($pointer:
            metadata(path) -> Metadata, symlink_metadata(path) -> Metadata, read_dir(path) -> Vec<DirEntry>,
            read_link(path) -> PathBuf, create_dir(path) -> (), rename(from, to) -> (),
            hard_link(original, link) -> (), symlink(target, link) -> (), remove_file(path) -> (),
            remove_dir(path) -> (), sync_dir(path) -> (), read(path) -> Vec<u8>
        );
    };
    ($pointer:ty: $($method:ident($($path:ident),+) -> $output:ty),+) => {
        impl<F: Fs> Fs for $pointer {
            type File = F::File;

            fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<F::File> {
                (**self).open_with(path, options)
            }

            fn contract(&self) -> Contract {
                (**self).contract()
            }

            $(fn $method(&self, $($path: impl AsRef<Path>),+) -> io::Result<$output> {
                (**self).$method($($path),+)
            })+
        }
    };
}

through_pointer!(&F);
through_pointer!(&mut F);
through_pointer!(Box<F>);
through_pointer!(Arc<F>);
