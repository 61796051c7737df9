//! Replacing a file in one step.

use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::{File, Fs};

/// How many temporary names are tried.
const MOST_NAMES: u32 = 10_000;

/// A file that is being written under a temporary name, to replace another in one step.
///
/// The name is `NAME.N.tmp` beside the final one, with the least `N` that is free. Dropping it
/// removes that file. A crash can leave one, which is never read and is yours to remove on start-up.
/// The new file has default permissions, and not those of the old.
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
    /// Whether a write has failed, so that it may not be whole.
    is_spoilt: bool,
}

impl<'a, F: Fs + ?Sized> Staged<'a, F> {
    #[track_caller]
    pub(super) fn new(fs: &'a F, path: &Path) -> io::Result<Self> {
        let Some(name) = path.file_name() else {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("{path:?} cannot be staged: give the path of a file"),
            ));
        };
        for number in 0..MOST_NAMES {
            let mut name = name.to_owned();
            name.push(format!(".{number}.tmp"));
            let temporary = path.with_file_name(name);
            match fs.create_new(&temporary) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                file => {
                    return Ok(Self {
                        fs,
                        file: file?,
                        path: path.to_owned(),
                        temporary,
                        is_renamed: false,
                        is_spoilt: false,
                    });
                }
            }
        }
        let message = format!(
            "{path:?} has {MOST_NAMES} temporary files beside it: remove those that crashes have left"
        );
        Err(io::Error::new(ErrorKind::AlreadyExists, message))
    }

    /// The file, for more than streamed writes. Errors that it gives are yours to heed.
    pub fn file(&mut self) -> &mut F::File {
        &mut self.file
    }

    /// Syncs the file, renames it into place, and makes that durable.
    ///
    /// Whenever the power fails, the path holds all of the old file or all of the new. After an
    /// error it may hold either, and the new one may yet be lost. It refuses if a write has failed.
    #[track_caller]
    pub fn publish(mut self) -> io::Result<()> {
        if self.is_spoilt {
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
        self.file
            .write(bytes)
            .inspect_err(|error| self.is_spoilt |= error.kind() != ErrorKind::Interrupted)
    }

    #[track_caller]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes).inspect_err(|_| self.is_spoilt = true)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush().inspect_err(|_| self.is_spoilt = true)
    }
}

impl<F: Fs + ?Sized> Drop for Staged<'_, F> {
    fn drop(&mut self) {
        if !self.is_renamed {
            // A temporary file that stays does no harm: a crash can leave one too.
            let _ = self.fs.remove_file(&self.temporary);
        }
    }
}

impl<F: Fs + ?Sized> fmt::Debug for Staged<'_, F> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Staged").field("path", &self.path).finish_non_exhaustive()
    }
}
