//! The optional features that cases can depend on.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! features {
    ($($variant:ident = $name:literal,)*) => {
        /// Something that a filesystem may not support or, for `Root`, that the user may not have.
        /// Features are probed in this order, so each may depend on earlier features.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub(crate) enum Feature { $($variant,)* }

        impl Feature {
            /// Every feature, with its name in reports and in the `--capabilities` file.
            pub(crate) const ALL: [(Self, &str); 42] = [$((Self::$variant, $name),)*];
        }
    };
}

features! {
    Root = "root",
    OtherUsers = "other-users",
    Modes = "modes",
    Owners = "owners",
    Times = "times",
    SubsecondTimes = "subsecond-times",
    ByteNames = "byte-names",
    Symlinks = "symlinks",
    LongSymlinks = "long-symlinks",
    HardLinks = "hard-links",
    Fifos = "fifos",
    Sockets = "sockets",
    Devices = "devices",
    Sparse = "sparse",
    LargeFiles = "large-files",
    Mmap = "mmap",
    Direct = "direct",
    Tmpfile = "tmpfile",
    CopyRange = "copy-range",
    Reflink = "reflink",
    RenameNoreplace = "rename-noreplace",
    RenameExchange = "rename-exchange",
    RenameWhiteout = "rename-whiteout",
    Fallocate = "fallocate",
    KeepSize = "keep-size",
    PunchHole = "punch-hole",
    ZeroRange = "zero-range",
    CollapseRange = "collapse-range",
    InsertRange = "insert-range",
    UnshareRange = "unshare-range",
    SeekHoles = "seek-holes",
    Fiemap = "fiemap",
    Xattrs = "xattrs",
    TrustedXattrs = "trusted-xattrs",
    Acls = "acls",
    Flock = "flock",
    OfdLocks = "ofd-locks",
    PosixLocks = "posix-locks",
    Handles = "handles",
    Exec = "exec",
    Dedup = "dedup",
    Persistence = "persistence",
}

impl Feature {
    pub(crate) fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
