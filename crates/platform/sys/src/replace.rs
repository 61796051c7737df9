//! Replaces a file atomically and durably.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The directory that contains `path`, which is `.` for a bare file name.
pub fn parent_dir(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Syncs the parent directory of `path`, which makes the directory entry durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent_dir(path))?.sync_all()
}

/// Atomically and durably replaces `path` with a file that holds `contents`, and has `mode` less
/// the umask. Returns the new file, open for writing at its end.
pub fn replace_file(path: &Path, mode: u32, mut contents: impl Read) -> io::Result<File> {
    let mut draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(parent_dir(path))?;
    io::copy(&mut contents, &mut draft)?;
    draft.as_file().sync_all()?;
    let file = draft.persist(path)?;
    sync_parent(path).map(|()| file)
}
