//! What is known of a path without opening it.

use std::ffi::{OsStr, OsString};

/// The type of what a name leads to.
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

/// The type and the size of what a path leads to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metadata {
    file_type: FileType,
    len: u64,
}

#[allow(clippy::len_without_is_empty, reason = "it mirrors `std::fs::Metadata`")]
impl Metadata {
    /// For a backend to return.
    pub fn new(file_type: FileType, len: u64) -> Self {
        Self { file_type, len }
    }

    /// The type.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }

    /// A regular file's size in bytes. For any other type it means nothing.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type == FileType::File
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.file_type == FileType::Dir
    }

    /// Whether it is a symbolic link.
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
    /// For a backend to return.
    pub fn new(name: impl Into<OsString>, file_type: FileType) -> Self {
        Self { name: name.into(), file_type }
    }

    /// Its name, without the directory.
    pub fn file_name(&self) -> &OsStr {
        &self.name
    }

    /// Its type. A symbolic link is not followed.
    pub fn file_type(&self) -> FileType {
        self.file_type
    }
}
