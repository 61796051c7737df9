//! Care for the files that a soak keeps beside its target.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use crate::{Address, Error};

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes the name `path` durable.
pub(crate) fn sync_name(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

/// Puts `text` at `path` durably, so that a crash leaves the old file or the new. Returns it, open at its end.
pub(crate) fn replace(path: &Path, text: &str) -> Result<File, Error> {
    let write = || {
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(parent(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_data()?;
        let file = file.persist(path)?;
        sync_name(path).map(|()| file)
    };
    write().map_err(|cause| Error::Write { path: path.to_owned(), cause })
}

/// Requires `path` to be absent, empty, or a regular file that starts with `marker`.
pub(crate) fn require_ours(path: &Path, marker: &str, kind: &'static str) -> Result<(), Error> {
    let is_ours = || {
        let mut start = Vec::new();
        let is_file = path.metadata()?.is_file()
            && File::open(path)?.take(64).read_to_end(&mut start).map(|_| true)?;
        Ok::<bool, io::Error>(
            is_file
                && (start.is_empty() || start.trim_ascii_start().starts_with(marker.as_bytes())),
        )
    };
    match is_ours() {
        Ok(true) => Ok(()),
        Ok(false) => Err(Error::OtherFile { path: path.to_owned(), kind }),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => parent(path)
            .metadata()
            .map(drop)
            .map_err(|cause| Error::Write { path: path.to_owned(), cause }),
        Err(cause) => Err(Error::Write { path: path.to_owned(), cause }),
    }
}

impl Address {
    /// Refuses an output that would be written over this target, or over any block device.
    ///
    /// # Errors
    /// If `output` is such.
    pub fn require_apart(&self, output: &Path) -> Result<(), Error> {
        // brownout: allow(wildcard-error) one that cannot be looked at is not the target, and says so when it is written
        let Ok(theirs) = output.metadata() else { return Ok(()) };
        let is_target = matches!(self, Self::Local(path) if Path::new(path).metadata()
            // brownout: allow(error-as-fact) a target that cannot be looked at is refused when it is opened
            .is_ok_and(|ours| (ours.dev(), ours.ino()) == (theirs.dev(), theirs.ino())));
        if is_target || theirs.file_type().is_block_device() {
            Err(Error::OnTarget(output.to_owned()))
        } else {
            Ok(())
        }
    }
}
