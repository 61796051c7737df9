//! Replaces a file atomically and durably.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The start of the name under which [`replace_file`] writes the new contents.
const DRAFT_PREFIX: &str = ".brownout-draft-";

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
        .prefix(DRAFT_PREFIX)
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(parent_dir(path))?;
    io::copy(&mut contents, &mut draft)?;
    draft.as_file().sync_all()?;
    let file = draft.persist(path)?;
    sync_parent(path).map(|()| file)
}

/// Removes the temporary files that a killed [`replace_file`] left in `dir`. No other process may
/// be replacing a file there.
pub fn remove_drafts(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reader that leaves a copy of the draft behind, as SIGKILL would.
    struct KeepsDraft<'a>(&'a Path);

    impl Read for KeepsDraft<'_> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            let draft = fs::read_dir(self.0)?.next().unwrap()?.path();
            let mut left_behind = draft.clone().into_os_string();
            left_behind.push("x");
            fs::hard_link(draft, left_behind).map(|()| 0)
        }
    }

    #[test]
    fn only_drafts_are_removed() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("file");
        replace_file(&file, 0o644, KeepsDraft(dir.path())).unwrap();
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
        remove_drafts(dir.path()).unwrap();
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
        assert!(file.is_file());
    }
}
