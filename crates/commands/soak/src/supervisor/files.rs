//! Writes soak's output files durably, and refuses to overwrite unrelated files or the target.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use brownout_sys::parent_dir;

use crate::{Error, TargetAddress};

/// Atomically and durably replaces the file at `path` with `text`. Returns the new file, open for
/// writing at its end.
pub(crate) fn replace_file(path: &Path, text: &str) -> Result<File, Error> {
    brownout_sys::replace_file(path, 0o666, text.as_bytes())
        .map_err(|cause| Error::Write { path: path.to_owned(), cause })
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
            return parent_dir(path).metadata().map(|_| true);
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
