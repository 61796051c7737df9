//! Replaces a file atomically and durably: write a temporary file, sync it, and rename it.

use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::{File, Fs};

/// The maximum number of temporary names that are tried.
const MAX_TEMPORARY_NAMES: u32 = 10_000;

/// A file that is being written under a temporary name, to replace another file atomically.
///
/// The temporary file is `NAME.N.tmp` in the same directory, with the lowest `N` that is free.
/// Dropping the `Staged` without publishing it removes that file. A crash can leave a temporary
/// file behind: it is never read, and your program should remove it on start-up. The new file has
/// default permissions, not the permissions of the old file.
///
/// ```
/// use brownout_sim::{Fs, RealFs};
/// use std::io::Write;
///
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("index");
/// let mut index = RealFs.stage(&path)?;
/// writeln!(index, "3 segments")?;
/// assert!(!RealFs.exists(&path)?);
/// index.publish()?;
/// assert_eq!(RealFs.read_to_string(&path)?, "3 segments\n");
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use = "nothing is replaced until `publish` is called"]
pub struct Staged<'a, F: Fs + ?Sized> {
    fs: &'a F,
    file: F::File,
    path: PathBuf,
    temporary: PathBuf,
    is_renamed: bool,
    /// Whether a write has failed, so that the file may be incomplete.
    has_failed_write: bool,
}

impl<'a, F: Fs + ?Sized> Staged<'a, F> {
    #[track_caller]
    pub(super) fn new(fs: &'a F, path: &Path) -> io::Result<Self> {
        let Some(name) = path.file_name() else {
            let message = format!("{path:?} cannot be staged: give the path of a file");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        };
        for number in 0..MAX_TEMPORARY_NAMES {
            let mut name = name.to_owned();
            name.push(format!(".{number}.tmp"));
            let temporary = path.with_file_name(name);
            let file = match fs.create_new(&temporary) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                file => file?,
            };
            let path = path.to_owned();
            return Ok(Self {
                fs,
                file,
                path,
                temporary,
                is_renamed: false,
                has_failed_write: false,
            });
        }
        let message = format!(
            "{path:?} has {MAX_TEMPORARY_NAMES} temporary files beside it: remove those that crashes have left"
        );
        Err(io::Error::new(ErrorKind::AlreadyExists, message))
    }

    /// The temporary file, for operations other than sequential writes. [`Self::publish`] does not
    /// know about errors from these, so handle them yourself.
    pub fn file(&mut self) -> &mut F::File {
        &mut self.file
    }

    /// Syncs the file, renames it into place, and makes the rename durable.
    ///
    /// Whenever the power fails, the path holds either the whole old file or the whole new file.
    /// After an error it may hold either, and a crash may still lose the new file. This method
    /// fails without renaming if an earlier write failed.
    #[track_caller]
    pub fn publish(mut self) -> io::Result<()> {
        if self.has_failed_write {
            return Err(io::Error::other(format!(
                "a write to the new {:?} has failed, so it is not published. Stage it again",
                self.path
            )));
        }
        self.file.sync_all()?;
        self.fs.rename(&self.temporary, &self.path)?;
        self.is_renamed = true;
        if self.fs.contract().syncs_directories {
            self.fs.sync_dir(self.path.parent().unwrap_or(Path::new("")))
        } else {
            self.file.sync_all()
        }
    }
}

impl<F: Fs + ?Sized> Write for Staged<'_, F> {
    #[track_caller]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let result = self.file.write(bytes);
        self.has_failed_write |=
            matches!(&result, Err(error) if error.kind() != ErrorKind::Interrupted);
        result
    }

    #[track_caller]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let result = self.file.write_all(bytes);
        self.has_failed_write |= result.is_err();
        result
    }

    fn flush(&mut self) -> io::Result<()> {
        let result = self.file.flush();
        self.has_failed_write |= result.is_err();
        result
    }
}

impl<F: Fs + ?Sized> Drop for Staged<'_, F> {
    fn drop(&mut self) {
        if !self.is_renamed {
            // A leftover temporary file does no harm, since a crash can leave one too.
            let _ = self.fs.remove_file(&self.temporary);
        }
    }
}

impl<F: Fs + ?Sized> fmt::Debug for Staged<'_, F> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Staged").field("path", &self.path).finish_non_exhaustive()
    }
}
