//! Writes soak's output files durably, and refuses to overwrite unrelated files or the target.

use std::fs::{self, File, Metadata, Permissions};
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
    let is_replaceable = || -> io::Result<bool> {
        // If the file is absent, its directory must exist.
        let Some(metadata) = brownout_sys::if_present(path.metadata())? else {
            return parent(path).metadata().map(|_| true);
        };
        if !metadata.is_file() {
            return Ok(false);
        }
        let mut start = Vec::new();
        File::open(path)?.take(64).read_to_end(&mut start)?;
        Ok(start.is_empty() || start.trim_ascii_start().starts_with(marker.as_bytes()))
    };
    match is_replaceable() {
        Ok(true) => Ok(()),
        Ok(false) => Err(Error::WrongFileType { path: path.to_owned(), kind }),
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
        let id = |stat: &Metadata| (stat.dev(), stat.ino());
        let is_target = match self {
            // brownout: allow(error-as-fact) a target that fails stat is refused when it is opened
            Self::Local(path) => fs::metadata(path).is_ok_and(|stat| id(&stat) == id(&output_stat)),
            Self::Nbd(_) | Self::Iscsi(_) => false,
        };
        if is_target || output_stat.file_type().is_block_device() {
            Err(Error::OutputOnTarget(output.to_owned()))
        } else {
            Ok(())
        }
    }
}
