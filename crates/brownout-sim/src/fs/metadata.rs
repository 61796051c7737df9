//! File types, file sizes and directory entries.

use std::ffi::{OsStr, OsString};

/// Whether a path names a regular file, a directory, a symbolic link or something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileType {
    /// A regular file.
    File,
    /// A directory.
    Dir,
    /// A symbolic link.
    Symlink,
    /// Anything else, such as a socket.
    Other,
}

/// The type and size of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metadata {
    file_type: FileType,
    len: u64,
}

#[allow(clippy::len_without_is_empty, reason = "it mirrors `std::fs::Metadata`")]
impl Metadata {
    /// Creates metadata, for a backend to return.
    pub fn new(file_type: FileType, len: u64) -> Self {
        Self { file_type, len }
    }

    /// The type of the file.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    /// The size of a regular file in bytes. The value is meaningless for other types.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether this is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type == FileType::File
    }

    /// Whether this is a directory.
    pub fn is_dir(&self) -> bool {
        self.file_type == FileType::Dir
    }

    /// Whether this is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.file_type == FileType::Symlink
    }
}

/// One entry of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    name: OsString,
    file_type: FileType,
}

impl DirEntry {
    /// Creates an entry, for a backend to return.
    pub fn new(name: impl Into<OsString>, file_type: FileType) -> Self {
        Self { name: name.into(), file_type }
    }

    /// The entry's name, without its directory.
    pub fn file_name(&self) -> &OsStr {
        &self.name
    }

    /// The entry's type. A symbolic link is not followed.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }
}
