//! The durability guarantees that a filesystem backend declares.

/// What a filesystem backend guarantees after a power loss.
///
/// Every backend makes a file's contents durable when the file is synced, and renames atomically. A
/// backend that claims more than [`POSIX`](Self::POSIX) must prove its claim to pass the
/// [`conformance`](crate::conformance) cases.
///
/// ```
/// let mut transactional = brownout_sim::Contract::POSIX;
/// transactional.names_need_no_sync = true;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contract {
    /// Whether [`Fs::sync_dir`](crate::Fs::sync_dir) makes names durable. If not, a name is durable
    /// once its file has been synced under that name, and nothing makes a removal durable.
    pub syncs_directories: bool,
    /// Whether every create, rename and removal is durable as soon as it returns.
    pub names_need_no_sync: bool,
    /// Whether every write is durable as soon as it returns.
    pub writes_need_no_sync: bool,
}

impl Contract {
    /// What a portable Unix program may rely on.
    pub const POSIX: Self =
        Self { syncs_directories: true, names_need_no_sync: false, writes_need_no_sync: false };

    /// Like [`POSIX`](Self::POSIX), but with no directory sync.
    pub const WINDOWS: Self = Self { syncs_directories: false, ..Self::POSIX };
}
