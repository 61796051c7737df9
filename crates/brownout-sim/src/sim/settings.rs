//! The settings of a simulated filesystem: its persistence model and its seed.

use brownout_model::CrashRules;

/// The persistence model, which decides the states that a power loss may leave.
///
/// In every model a 512-byte sector is written atomically, unsynced sectors reach the disk in any
/// order, and a file's new size may reach the disk without its data. A failed sync drops its dirty
/// pages: no later sync saves them unless they are written again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// What a portable Unix program may rely on. A name is durable only once its directory is
    /// synced, and changes to different names reach the disk in any order. Use this for macOS too.
    #[default]
    Posix,
    /// ext4: changes to names reach the disk in order, and a sync also saves all earlier ones.
    Ext4,
    /// XFS: like `Ext4`, but a directory sync saves changes only up to that directory's last
    /// change.
    Xfs,
    /// Btrfs: like `Posix`, but a sync also saves the names that lead to its file.
    Btrfs,
    /// Windows: a directory sync does nothing. A file's sync saves the names that lead to the file,
    /// and nothing makes a removal durable. This follows Microsoft's documentation, and was not
    /// measured.
    Windows,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SimConfig {
    pub(crate) model: Model,
    pub(crate) stale_garbage: bool,
    pub(crate) seed: u64,
}

impl SimConfig {
    pub(crate) fn rules(self) -> CrashRules {
        let model = match self.model {
            Model::Posix => brownout_model::PersistenceModel::Posix,
            Model::Ext4 => brownout_model::PersistenceModel::Ext4,
            Model::Xfs => brownout_model::PersistenceModel::Xfs,
            // Windows is Btrfs without directory syncs, which `SimDisk::sync` keeps out of the
            // trace.
            Model::Btrfs | Model::Windows => brownout_model::PersistenceModel::Btrfs,
        };
        CrashRules { model, stale_garbage: self.stale_garbage }
    }
}
