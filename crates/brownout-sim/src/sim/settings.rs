//! What decides the crashes and the faults of a filesystem.

use brownout_model::Rules;

/// Which states a power loss may leave.
///
/// Under each, a 512-byte sector is written whole, unsynced sectors arrive in any order, and a file's
/// size may arrive without its bytes. A failed sync drops its pages: no later sync writes them
/// unless they are written again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// What a portable Unix program may rely on. A name is durable only once its directory is synced,
    /// and changes to different names arrive in any order. Use it for macOS too.
    #[default]
    Posix,
    /// ext4: changes to names arrive in order, and a sync takes earlier ones with it.
    Ext4,
    /// XFS: the same, but a directory sync reaches only as far as that directory's last change.
    Xfs,
    /// Btrfs: as `Posix`, and a sync also saves the names that lead to its file.
    Btrfs,
    /// Windows: a directory sync does nothing. A file's sync saves the names that lead to it, and
    /// nothing makes a removal durable. This follows Microsoft's documentation, and was not measured.
    Windows,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) model: Model,
    pub(crate) stale_garbage: bool,
    pub(crate) seed: u64,
}

impl Settings {
    pub(crate) fn rules(self) -> Rules {
        let model = match self.model {
            Model::Posix => brownout_model::Model::Posix,
            Model::Ext4 => brownout_model::Model::Ext4,
            Model::Xfs => brownout_model::Model::Xfs,
            // Windows differs in that its directory syncs never reach the trace.
            Model::Btrfs | Model::Windows => brownout_model::Model::Btrfs,
        };
        Rules { model, stale_garbage: self.stale_garbage }
    }
}
