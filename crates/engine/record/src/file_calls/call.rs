//! The calls that a [`FileCallObserver`](super::FileCallObserver) receives.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use brownout_model::ByteSpan;

use crate::tracee::if_exists;

/// Identifies a file. The birth time tells it from an earlier file with the same inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    /// The device of the file's filesystem.
    pub device: u64,
    inode: u64,
    born: Option<SystemTime>,
}

/// A file's size and modification time. A write changes at least one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentStamp {
    /// The size in bytes.
    pub size: u64,
    /// The modification time.
    pub modified: SystemTime,
}

/// A regular file or a directory, at one moment.
#[derive(Clone, Copy, Debug)]
pub struct FileStatus {
    /// The file's identity.
    pub id: FileId,
    /// Whether it is a directory.
    pub is_dir: bool,
    /// The number of its hard links.
    pub links: u64,
    /// The version of its contents.
    pub stamp: ContentStamp,
}

impl FileStatus {
    /// The status of `path`, without following a final symlink. It is `None` unless that is a
    /// regular file or a directory.
    pub fn at(path: &Path) -> io::Result<Option<Self>> {
        Ok(if_exists(fs::symlink_metadata(path))?.and_then(Self::of))
    }

    pub(super) fn of(metadata: Metadata) -> Option<Self> {
        if !metadata.is_file() && !metadata.is_dir() {
            return None;
        }
        // Some filesystems keep no birth time.
        let born = metadata.created().ok();
        Some(Self {
            id: FileId { device: metadata.dev(), inode: metadata.ino(), born },
            is_dir: metadata.is_dir(),
            links: metadata.nlink(),
            stamp: ContentStamp { size: metadata.len(), modified: metadata.modified().ok()? },
        })
    }
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileEntry {
    /// The directory that holds the name.
    pub dir: FileId,
    /// The absolute path, with no symlink before its last component.
    pub path: PathBuf,
}

/// How a file was opened for writing.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpenMode {
    /// Whether the call created the file.
    pub created: bool,
    /// Whether the call discarded some contents, with `O_TRUNC`.
    pub truncated: bool,
    /// Whether the call has `O_TRUNC`, even if the file was new or empty.
    pub has_truncate_flag: bool,
    /// Whether the file had to be new, with `O_EXCL` or `O_TMPFILE`.
    pub is_exclusive: bool,
    /// Whether the descriptor can also read, with `O_RDWR`.
    pub is_readable: bool,
    /// Whether the descriptor has `O_APPEND`.
    pub appends: bool,
    /// Whether the descriptor has `O_SYNC` or `O_DSYNC`.
    pub is_synchronous: bool,
}

/// What a sync covers.
#[derive(Clone, Copy, Debug)]
pub enum SyncedContents {
    /// The contents that the file's stamp identifies, or all the names in a directory.
    Whole,
    /// Only this range of those contents.
    Range(ByteSpan),
    /// Also some asynchronous writes that the stamp may not show yet.
    WithPendingWrites,
}

/// A call that has succeeded on a regular file or a directory.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum FileCall {
    /// `file` was created or opened for writing. A file made with `O_TMPFILE` has no `entry`.
    Opened { file: FileStatus, entry: Option<FileEntry>, mode: OpenMode },
    /// The directory `file` was created.
    MadeDir { file: FileStatus, entry: FileEntry },
    /// `file` was renamed. `replaced` had the name `to`, and now has `from` if `exchanged` is set.
    Renamed {
        file: FileStatus,
        from: FileEntry,
        to: FileEntry,
        replaced: Option<FileStatus>,
        exchanged: bool,
    },
    /// `file` got the further name `to`.
    Linked { file: FileStatus, to: FileEntry },
    /// A name of `file` was removed. The status is from before the call.
    Removed { file: FileStatus, entry: FileEntry },
    /// The system call `call` synced `file`.
    Synced { call: &'static str, file: FileStatus, path: PathBuf, contents: SyncedContents },
    /// One filesystem, or all of them, was synced. Any later write gives its file a modification
    /// time after `time`.
    SyncedAll { device: Option<u64>, time: SystemTime },
    /// The modification time of `file` was set, which changed its stamp to `after`.
    TimeSet { file: FileStatus, after: ContentStamp },
}
