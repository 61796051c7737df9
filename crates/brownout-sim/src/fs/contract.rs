//! What a backend promises about a power loss.

/// What a backend promises about a power loss.
///
/// Every backend makes a file's bytes durable when it is synced, and replaces a name in one step.
/// A claim beyond [`POSIX`](Self::POSIX) has to be proved to pass the [`conformance`](crate::conformance) cases.
///
/// ```
/// let mut transactional = brownout_sim::Contract::POSIX;
/// transactional.names_need_no_sync = true;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contract {
    /// Whether [`Fs::sync_dir`](crate::Fs::sync_dir) makes names durable. If not, a name is durable
    /// once its file has been synced under it, and nothing makes a removal durable.
    pub syncs_directories: bool,
    /// Whether every change to a name is durable as soon as it has been made.
    pub names_need_no_sync: bool,
    /// Whether every write is.
    pub writes_need_no_sync: bool,
}

impl Contract {
    /// What a portable Unix program may rely on.
    pub const POSIX: Self =
        Self { syncs_directories: true, names_need_no_sync: false, writes_need_no_sync: false };

    /// The same with no directory sync.
    pub const WINDOWS: Self = Self { syncs_directories: false, ..Self::POSIX };
}
