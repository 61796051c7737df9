//! Writes soak's output files durably, and refuses to overwrite unrelated files or the target.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use crate::{Error, TargetAddress};

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Syncs the parent directory of `path`, which makes the directory entry durable.
pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

/// Atomically and durably replaces the file at `path` with `text`. Returns the new file, open for
/// writing at its end.
pub(crate) fn replace_file(path: &Path, text: &str) -> Result<File, Error> {
    let write = || {
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(parent(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_data()?;
        let file = file.persist(path)?;
        sync_parent(path).map(|()| file)
    };
    write().map_err(|cause| Error::Write { path: path.to_owned(), cause })
}

/// Requires `path` to be absent, empty, or a regular file that starts with `marker`.
pub(crate) fn require_file_type(
    path: &Path,
    marker: &str,
    kind: &'static str,
) -> Result<(), Error> {
    let has_marker = || {
        let mut start = Vec::new();
        let is_file = path.metadata()?.is_file()
            && File::open(path)?.take(64).read_to_end(&mut start).map(|_| true)?;
        Ok::<bool, io::Error>(
            is_file
                && (start.is_empty() || start.trim_ascii_start().starts_with(marker.as_bytes())),
        )
    };
    match has_marker() {
        Ok(true) => Ok(()),
        Ok(false) => Err(Error::WrongFileType { path: path.to_owned(), kind }),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => parent(path)
            .metadata()
            .map(drop)
            .map_err(|cause| Error::Write { path: path.to_owned(), cause }),
        Err(cause) => Err(Error::Write { path: path.to_owned(), cause }),
    }
}

impl TargetAddress {
    /// Checks that writing `output` will not overwrite this target or any block device.
    ///
    /// # Errors
    /// Returns [`Error::OutputOnTarget`] if it would.
    pub fn check_output_path(&self, output: &Path) -> Result<(), Error> {
        // brownout: allow(wildcard-error) a path that fails stat fails again when it is written
        let Ok(output_stat) = output.metadata() else { return Ok(()) };
        let is_target = matches!(self, Self::Local(path) if Path::new(path).metadata()
            // brownout: allow(error-as-fact) a target that fails stat is refused when it is opened
            .is_ok_and(|target_stat| (target_stat.dev(), target_stat.ino()) == (output_stat.dev(), output_stat.ino())));
        if is_target || output_stat.file_type().is_block_device() {
            Err(Error::OutputOnTarget(output.to_owned()))
        } else {
            Ok(())
        }
    }
}
