//! Trees on a real disk. Internal to brownout: there is no stable API.
//!
//! [`snapshot`] reads a directory into a [`Tree`](brownout_model::Tree), a [`Mirror`] makes a
//! directory hold one tree after another, and [`difference`] compares the two. None follows a link.

mod compare;
mod flags;
mod inode;
mod mirror;
mod snapshot;
mod walk;

pub use compare::{Difference, difference, digests};
pub use flags::{read_sync_flags, set_sync_flags};
pub use inode::{Identity, basic_attrs, data_extents, kind_of, modified, now, read_extended};
pub use mirror::{Mirror, Written, remove};
pub use snapshot::{Snapshot, identify, read_all, snapshot};
pub use walk::{Found, Ownership, SnapshotError};
