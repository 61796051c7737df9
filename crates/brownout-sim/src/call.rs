//! The kinds of filesystem call into which a fault can be injected.

/// A kind of call on a filesystem or a file.
///
/// The provided methods of [`Fs`](crate::Fs) are built from these calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Opening or creating a file.
    Open,
    /// A read, positioned or sequential.
    Read,
    /// A write, positioned or sequential.
    Write,
    /// [`File::set_len`](crate::File::set_len).
    SetLen,
    /// [`File::sync_all`](crate::File::sync_all) or [`File::sync_data`](crate::File::sync_data) of
    /// a regular file.
    SyncFile,
    /// [`Fs::sync_dir`](crate::Fs::sync_dir), or a sync of a directory that was opened as a file.
    SyncDir,
    /// `metadata`, `symlink_metadata`, `exists`, or [`File::size`](crate::File::size).
    Metadata,
    /// [`Fs::read_dir`](crate::Fs::read_dir).
    ReadDir,
    /// [`Fs::read_link`](crate::Fs::read_link).
    ReadLink,
    /// [`Fs::create_dir`](crate::Fs::create_dir).
    CreateDir,
    /// [`Fs::rename`](crate::Fs::rename).
    Rename,
    /// [`Fs::hard_link`](crate::Fs::hard_link).
    HardLink,
    /// [`Fs::symlink`](crate::Fs::symlink).
    Symlink,
    /// [`Fs::remove_file`](crate::Fs::remove_file).
    RemoveFile,
    /// [`Fs::remove_dir`](crate::Fs::remove_dir).
    RemoveDir,
    /// Taking a lock.
    Lock,
}
