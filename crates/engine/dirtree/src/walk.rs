//! Goes through a real directory, within limits. It follows no link.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_model::{Attrs, Kind, MAX_FILE_BYTES, Name, PAGE_BYTES, Span};
use rangemap::RangeSet;

use crate::inode::{attrs_of, data_extents, kind_of, modified};

const MOST_ENTRIES: usize = 1_000_000;
const MOST_BYTES: u64 = 16 << 30;
const MOST_DEPTH: usize = 200;
const CHUNK_BYTES: u64 = 1 << 20;

/// Whose a directory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Scratch space. What its mode forbids reading is opened up for a moment.
    Ours,
    /// The user's. It is only ever read.
    Theirs,
}

/// Why a directory could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SnapshotError {
    #[error(
        "cannot read {path:?}: {cause}. The data directory and all in it must exist and be readable"
    )]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "cannot keep a copy of the data in {path:?}: {cause}. Free some space, or give --scratch another directory"
    )]
    Spool { path: PathBuf, cause: io::Error },
    #[error("{0:?} is a device, which a data directory may not hold. Keep it elsewhere")]
    Device(PathBuf),
    #[error("at {path:?} the data directory goes past the limit of {limit}. Test a smaller one")]
    Limit { path: PathBuf, limit: &'static str },
}

/// One name that a walk met.
#[derive(Debug)]
pub struct Found<T> {
    /// The position of its directory in the walk, and its name there. The first has neither.
    pub parent: Option<(usize, Name)>,
    /// What `stat` says of it.
    pub metadata: Metadata,
    /// Its type.
    pub kind: Kind,
    /// Its attributes.
    pub attrs: Attrs,
    /// What was read of it, if it is a regular file.
    pub content: T,
}

type Reader<'a, T> = &'a mut dyn FnMut(&Path, &Metadata) -> Result<T, SnapshotError>;

/// `path` and all under it, each directory before its entries, in order of name. Each regular file
/// is given to `read`.
pub(crate) fn walk<T: Default>(
    path: &Path,
    ownership: Ownership,
    read: Reader<'_, T>,
) -> Result<Vec<Found<T>>, SnapshotError> {
    Walk { ownership, read, reads_flags: false, found: Vec::new(), bytes_left: MOST_BYTES }
        .run(path)
}

/// As [`walk`], and also reads each inode's sync flags, which takes opening it.
pub(crate) fn walk_with_flags<T: Default>(
    path: &Path,
    ownership: Ownership,
    read: Reader<'_, T>,
) -> Result<Vec<Found<T>>, SnapshotError> {
    Walk { ownership, read, reads_flags: true, found: Vec::new(), bytes_left: MOST_BYTES }.run(path)
}

/// Gives `take` the offset and the bytes of all but the holes of a file, in whole pages.
pub(crate) fn read_pages(
    path: &Path,
    size: u64,
    mut take: impl FnMut(u64, &[u8]) -> Result<(), SnapshotError>,
) -> Result<(), SnapshotError> {
    let unreadable = |cause: io::Error| SnapshotError::Read { path: path.to_owned(), cause };
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path).map_err(unreadable)?;
    let extents = data_extents(&file, size)
        .map_err(unreadable)?
        .into_iter()
        .map(|extent| extent.widened(PAGE_BYTES));
    let pages: RangeSet<u64> = extents.map(|extent| extent.start..extent.end.min(size)).collect();
    let mut bytes = Vec::new();
    for chunk in pages.into_iter().flat_map(|run| Span::from(run).chunks(CHUNK_BYTES)) {
        bytes.resize(chunk.len() as usize, 0);
        file.read_exact_at(&mut bytes, chunk.start).map_err(unreadable)?;
        take(chunk.start, &bytes)?;
    }
    Ok(())
}

struct Walk<'a, T> {
    ownership: Ownership,
    read: Reader<'a, T>,
    reads_flags: bool,
    found: Vec<Found<T>>,
    bytes_left: u64,
}

impl<T: Default> Walk<'_, T> {
    fn run(mut self, path: &Path) -> Result<Vec<Found<T>>, SnapshotError> {
        self.visit(path, None, 0)?;
        Ok(self.found)
    }

    fn visit(
        &mut self,
        path: &Path,
        parent: Option<(usize, Name)>,
        depth: usize,
    ) -> Result<(), SnapshotError> {
        let unreadable = |cause: io::Error| SnapshotError::Read { path: path.to_owned(), cause };
        let limit =
            |limit: &'static str| Err(SnapshotError::Limit { path: path.to_owned(), limit });
        let metadata = fs::symlink_metadata(path).map_err(unreadable)?;
        let stored =
            if metadata.is_file() { metadata.len().min(metadata.blocks() * 512) } else { 0 };
        match self.bytes_left.checked_sub(stored).filter(|_| metadata.len() <= MAX_FILE_BYTES) {
            None => return limit("16 GiB of data"),
            Some(_) if depth > MOST_DEPTH => return limit("200 levels of directories"),
            Some(_) if self.found.len() > MOST_ENTRIES => return limit("1,000,000 files"),
            Some(left) => self.bytes_left = left,
        }
        let needed = if metadata.is_dir() { 0o500 } else { 0o400 };
        let locked = self.ownership == Ownership::Ours
            && !brownout_sys::is_root()
            && metadata.mode() & needed != needed;
        if locked {
            fs::set_permissions(path, Permissions::from_mode(metadata.mode() | needed))
                .map_err(unreadable)?;
        }
        let kind = kind_of(path, &metadata)?;
        let mut attrs = attrs_of(path, &metadata, self.reads_flags).map_err(unreadable)?;
        let (mut content, mut names) = (T::default(), Vec::new());
        if metadata.is_file() {
            attrs.modified = Some(modified(&metadata));
            content = (self.read)(path, &metadata)?;
        } else if metadata.is_dir() {
            let entries = fs::read_dir(path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            names = entries.map_err(unreadable)?;
            names.sort_unstable();
        }
        let position = self.found.len();
        self.found.push(Found { parent, metadata: metadata.clone(), kind, attrs, content });
        for name in names {
            self.visit(
                &path.join(&name),
                Name::new(name.as_encoded_bytes()).map(|name| (position, name)),
                depth + 1,
            )?;
        }
        if locked {
            fs::set_permissions(path, metadata.permissions()).map_err(unreadable)?;
        }
        Ok(())
    }
}
