//! Converts between real directories and [`FileTree`](brownout_model::FileTree)s. Internal to
//! brownout: there is no stable API.
//!
//! - [`snapshot()`] reads a directory into a tree.
//! - A [`DirMirror`] makes a scratch directory match one tree after another, rewriting only what
//!   differs.
//! - [`first_difference`] compares a directory with a tree.
//! - A [`TreeLocation`] lists the directories of a tree that spans several.
//!
//! None of them follows a symbolic link inside the directory.

mod chunks;
mod compare;
mod flags;
mod inode;
mod location;
mod mirror;
mod snapshot;
mod walk;

pub use chunks::{read_chunks, read_data_pages};
pub use compare::{TreeDifference, file_digests, first_difference};
pub use flags::{read_sync_flags, set_sync_flags};
pub use inode::{
    FileIdentity, basic_attrs, data_extents, kind_of, merged_chunks, mtime_nanos, now_nanos,
    read_xattrs,
};
pub use location::TreeLocation;
pub use mirror::{DirMirror, WrittenRanges, remove_all};
pub use snapshot::{
    DirSnapshot, read_all, snapshot, snapshot_known_tree, snapshot_location, store_bytes,
};
pub use walk::{DirOwner, SnapshotError, WalkEntry};
