//! The filesystem trait.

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
pub(crate) use self::file::progress;
pub use self::metadata::{DirEntry, FileType, Metadata};
pub use self::options::OpenOptions;
pub use self::staged::Staged;

/// A filesystem. Each method is like the function of its name in [`std::fs`].
///
/// A change is not durable until it is synced. Syncing a file saves its bytes and its size, and
/// [`sync_dir`](Self::sync_dir) saves the names in a directory. Neither does the other's job.
///
/// Take `&impl Fs` or `F: Fs` in your code, or [`AnyFs`] to do without a type parameter. There is no
/// `copy`, `remove_dir_all` or `try_clone`, and nothing about permissions or times.
///
/// # Implementing it
///
/// Write the required methods and run the [`conformance`](crate::conformance) cases. Return
/// [`ErrorKind::NotFound`] only for what is known to be absent, and [`ErrorKind::Unsupported`] for
/// links if you have none. Override a provided method only to make it faster, since wrappers may
/// not call it. Any method that is added later will have a default.
pub trait Fs: Send + Sync {
    /// An open file.
    type File: File + 'static;

    /// Opens `path` as `options` say.
    #[track_caller]
    fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<Self::File>;

    /// What `path` is, following symbolic links.
    #[track_caller]
    fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata>;

    /// What `path` is. If that is a symbolic link, it is not followed.
    #[track_caller]
    fn symlink_metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata>;

    /// The entries of a directory, in no promised order. If any cannot be read, it is an error.
    #[track_caller]
    fn read_dir(&self, path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>>;

    /// The target of a symbolic link.
    #[track_caller]
    fn read_link(&self, path: impl AsRef<Path>) -> io::Result<PathBuf>;

    /// Makes a directory. Its name is durable once its parent is synced.
    #[track_caller]
    fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// Moves `from` to `to`, and replaces what is there in one step.
    ///
    /// It syncs nothing. Until both directories are synced, a file that changes directory may be
    /// found under both names.
    #[track_caller]
    fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()>;

    /// Gives `original` the further name `link`.
    #[track_caller]
    fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()>;

    /// Makes `link` a symbolic link to `target`.
    #[track_caller]
    fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()>;

    /// Removes a name that is not a directory's. A crash can bring it back until its directory is synced.
    #[track_caller]
    fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// Removes an empty directory.
    #[track_caller]
    fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// Makes the entries of a directory durable: not what they hold, nor its own name.
    ///
    /// The empty path, which is the [parent](Path::parent) of a bare name, means `.`. Where the
    /// [contract](Self::contract) has no directory sync, this only checks that the directory is there.
    #[track_caller]
    fn sync_dir(&self, path: impl AsRef<Path>) -> io::Result<()>;

    /// What it promises about a power loss.
    fn contract(&self) -> Contract {
        Contract::POSIX
    }

    /// Whether `path` is present, following symbolic links.
    ///
    /// There are three answers. `Ok(false)` means that it was seen to be absent. An error means
    /// that nothing is known, so act on neither.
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

    /// Opens a file for writing. It is made if it is absent, and emptied if it is not.
    #[track_caller]
    fn create(&self, path: impl AsRef<Path>) -> io::Result<Self::File> {
        self.open_with(path, OpenOptions::new().write(true).create(true).truncate(true))
    }

    /// Makes a file that must be absent, and opens it for reading and writing.
    #[track_caller]
    fn create_new(&self, path: impl AsRef<Path>) -> io::Result<Self::File> {
        self.open_with(path, OpenOptions::new().read(true).write(true).create_new(true))
    }

    /// All the bytes of a file.
    #[track_caller]
    fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path)?.read_to_end(&mut bytes).map(|_| bytes)
    }

    /// All the text of a file. Bytes that are not UTF-8 are [`ErrorKind::InvalidData`].
    #[track_caller]
    fn read_to_string(&self, path: impl AsRef<Path>) -> io::Result<String> {
        String::from_utf8(self.read(path)?)
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    /// Empties or makes a file, and writes `contents`. That is neither atomic nor durable: see [`publish`](Self::publish).
    #[track_caller]
    fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
        self.create(path)?.write_all(contents.as_ref())
    }

    /// Makes a directory and any that are missing above it. It syncs none of them.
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
                // brownout: allow(error-as-fact) the first error is passed on
                (Err(error), _) if !self.metadata(dir).is_ok_and(|found| found.is_dir()) => {
                    return Err(error);
                }
                _ => climbing = false,
            }
            missing.pop();
        }
        Ok(())
    }

    /// Begins a file that will replace `path` in one step. See [`Staged`].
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
