//! Walks a real directory tree, within size limits and without following symlinks.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_model::{Attrs, FileName, InodeKind, MAX_FILE_BYTES};

use crate::chunks::read_data_pages;
use crate::inode::{kind_of, mtime_nanos, read_attrs};

const MAX_ENTRIES: usize = 1_000_000;
const MAX_BYTES: u64 = 16 << 30;
const MAX_DEPTH: usize = 200;

/// Whether a directory belongs to brownout or to the user, which decides if it may be modified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirOwner {
    /// Scratch space. An unreadable file's mode is relaxed while the file is read.
    Brownout,
    /// The user's directory, which is only ever read.
    User,
}

/// Why a directory could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum SnapshotError {
    #[error(
        "cannot read {path:?}: {cause}. The data directory and everything in it must exist and be readable"
    )]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "cannot store a copy of the data in {path:?}: {cause}. Free some space, or choose another directory with --scratch"
    )]
    Spool { path: PathBuf, cause: io::Error },
    #[error("{0:?} is a device node, which the data directory must not contain. Move it elsewhere")]
    Device(PathBuf),
    #[error("the data directory exceeds the limit of {limit}, at {path:?}. Test with less data")]
    Limit { path: PathBuf, limit: &'static str },
}

impl SnapshotError {
    pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        move |cause| Self::Read { path: path.to_owned(), cause }
    }
}

pub(crate) type Result<T, E = SnapshotError> = std::result::Result<T, E>;

/// A file or directory that a walk visited.
#[derive(Debug)]
pub struct WalkEntry<T> {
    /// The position of the parent directory in the walk, and the entry's name. `None` for the root.
    pub parent: Option<(usize, FileName)>,
    /// The result of `lstat`.
    pub metadata: Metadata,
    /// The file's type.
    pub kind: InodeKind,
    /// The file's attributes.
    pub attrs: Attrs,
    /// What the walk's reader returned, if this is a regular file.
    pub content: T,
}

pub(crate) type FileReader<'a, T> = &'a mut dyn FnMut(&Path, &Metadata) -> Result<T>;

/// Lists `path` and everything under it, parents first and in order of name. Calls `read` on each
/// regular file. Sync flags are read only if `reads_flags`, since that takes opening each inode.
pub(crate) fn walk<T: Default>(
    path: &Path,
    owner: DirOwner,
    reads_flags: bool,
    read: FileReader<'_, T>,
) -> Result<Vec<WalkEntry<T>>> {
    let mut walker =
        DirWalker { owner, read, reads_flags, entries: Vec::new(), bytes_left: MAX_BYTES };
    walker.visit(path, None, 0)?;
    Ok(walker.entries)
}

/// Calls `on_chunk` with the offset and bytes of a file's data, in whole pages. Holes are skipped.
pub(crate) fn read_pages(
    path: &Path,
    size: u64,
    on_chunk: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let unreadable = SnapshotError::unreadable(path);
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path).map_err(unreadable)?;
    read_data_pages(&file, size, unreadable, on_chunk)
}

struct DirWalker<'a, T> {
    owner: DirOwner,
    read: FileReader<'a, T>,
    reads_flags: bool,
    entries: Vec<WalkEntry<T>>,
    bytes_left: u64,
}

impl<T: Default> DirWalker<'_, T> {
    fn visit(
        &mut self,
        path: &Path,
        parent: Option<(usize, FileName)>,
        depth: usize,
    ) -> Result<()> {
        let unreadable = SnapshotError::unreadable(path);
        let limit = |limit| Err(SnapshotError::Limit { path: path.to_owned(), limit });
        let metadata = fs::symlink_metadata(path).map_err(unreadable)?;
        let allocated =
            if metadata.is_file() { metadata.len().min(metadata.blocks() * 512) } else { 0 };
        match self.bytes_left.checked_sub(allocated).filter(|_| metadata.len() <= MAX_FILE_BYTES) {
            None => return limit("16 GiB of data"),
            Some(_) if depth > MAX_DEPTH => return limit("200 levels of directories"),
            Some(_) if self.entries.len() > MAX_ENTRIES => return limit("1,000,000 files"),
            Some(left) => self.bytes_left = left,
        }
        let needed = if metadata.is_dir() { 0o500 } else { 0o400 };
        let is_unreadable = self.owner == DirOwner::Brownout
            && !brownout_sys::is_root()
            && metadata.mode() & needed != needed;
        let chmod =
            |mode| fs::set_permissions(path, Permissions::from_mode(mode)).map_err(unreadable);
        if is_unreadable {
            chmod(metadata.mode() | needed)?;
        }
        let kind = kind_of(path, &metadata)?;
        let mut attrs = read_attrs(path, &metadata, self.reads_flags).map_err(unreadable)?;
        let (mut content, mut names) = (T::default(), Vec::new());
        if metadata.is_file() {
            attrs.mtime = Some(mtime_nanos(&metadata));
            content = (self.read)(path, &metadata)?;
        } else if metadata.is_dir() {
            let entries = fs::read_dir(path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            names = entries.map_err(unreadable)?;
            names.sort_unstable();
        }
        let position = self.entries.len();
        self.entries.push(WalkEntry { parent, metadata: metadata.clone(), kind, attrs, content });
        for name in names {
            let parent = FileName::new(name.as_encoded_bytes()).map(|name| (position, name));
            self.visit(&path.join(&name), parent, depth + 1)?;
        }
        if is_unreadable { chmod(metadata.mode()) } else { Ok(()) }
    }
}
