//! The calls that a case is made of. Each can be made, judged by the model, and written out in C.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::feature::Feature;
use crate::identity::Who;

/// How many files a case can have open.
pub(crate) const SLOTS: usize = 6;
/// The smallest page of any processor. Mappings go by this machine's.
pub(crate) const PAGE: u64 = 4096;
pub(crate) const PATTERN_BYTES: usize = (1 << 20) + (1 << 16);
/// A major number that is set aside for local use. No node that a case makes is ever opened.
pub(crate) const DEVICE: (u32, u32) = (241, 300);
pub(crate) const ACCESS_ACL: &str = "system.posix_acl_access";
pub(crate) const DEFAULT_ACL: &str = "system.posix_acl_default";

/// One of a case's open files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fd(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    File,
    Dir,
    Symlink,
    Fifo,
    Socket,
    Char,
    Block,
}

impl Kind {
    pub(crate) const ALL: [Self; 7] =
        [Self::File, Self::Dir, Self::Symlink, Self::Fifo, Self::Socket, Self::Char, Self::Block];

    pub(crate) fn name(self) -> &'static str {
        ["file", "dir", "symlink", "fifo", "socket", "char", "block"][self as usize]
    }

    pub(crate) fn format(self) -> u32 {
        [
            libc::S_IFREG,
            libc::S_IFDIR,
            libc::S_IFLNK,
            libc::S_IFIFO,
            libc::S_IFSOCK,
            libc::S_IFCHR,
            libc::S_IFBLK,
        ][self as usize]
    }

    pub(crate) fn of(mode: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.format() == mode & libc::S_IFMT)
    }

    pub(crate) fn is_device(self) -> bool {
        matches!(self, Self::Char | Self::Block)
    }
}

/// What a call is about. Paths are from the case's own directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Target {
    Path(String),
    /// A path whose last link is not followed.
    Link(String),
    Fd(Fd),
}

/// Some bytes of one fixed pattern, which has no zero in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Data {
    pub(crate) start: u16,
    pub(crate) len: u64,
}

impl Data {
    pub(crate) fn bytes(self) -> &'static [u8] {
        static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
            // One generator, as a reproducer has it. Every worker makes this, so it is run in lanes.
            const LANES: usize = 32;
            let step = |state: &u32| Some(state.wrapping_mul(1_103_515_245).wrapping_add(12_345));
            let after = |state: u32, steps: usize| {
                std::iter::successors(Some(state), step).nth(steps).unwrap_or_default()
            };
            let (plus, mut states) = (after(0, LANES), std::array::from_fn(|lane| after(1, lane)));
            let times = after(1, LANES).wrapping_sub(plus);
            let mut bytes = vec![0; PATTERN_BYTES];
            for run in bytes.as_chunks_mut::<LANES>().0 {
                *run = states.map(|state: u32| 1 + ((state >> 16) as u16 % 255) as u8);
                states = states.map(|state| state.wrapping_mul(times).wrapping_add(plus));
            }
            bytes
        });
        &PATTERN[self.start.into()..][..self.len as usize]
    }
}

/// The permissions of the owner, the friend, the owning group, the stranger's group, the mask, and others.
pub(crate) type Acl = [u32; 6];

/// The value of an extended attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Value {
    Data(Data),
    Acl(Acl),
}

impl Value {
    pub(crate) fn bytes(self) -> Vec<u8> {
        let acl = match self {
            Self::Data(data) => return data.bytes().to_vec(),
            Self::Acl(acl) => acl,
        };
        let entries = [
            (1, u32::MAX),
            (2, Who::FRIEND),
            (4, u32::MAX),
            (8, Who::STRANGER),
            (16, u32::MAX),
            (32, u32::MAX),
        ];
        let words = entries
            .into_iter()
            .zip(acl)
            .flat_map(|((tag, id), permissions)| [tag | permissions << 16, id]);
        [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
    }
}

/// A time to set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Time {
    Now,
    Omit,
    At(i64, i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Locker {
    Flock,
    /// A record lock of the open file.
    Ofd,
    /// One of this process.
    Process,
    /// One of a child, which exits at once.
    Child,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Hold {
    Shared,
    Exclusive,
    Release,
}

/// How a directory is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Listing {
    OneBatch,
    ToEnd,
    /// To the end, unlinking each entry as it comes.
    Removing,
    /// To the end, taking one entry of each batch and seeking back to the next.
    Seeking,
}

/// What several callers do at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Race {
    Append,
    Create,
    Mkdir,
    Link,
    Symlink,
    Unlink,
    Rename,
    NoReplace,
    Replace,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Call {
    As(Who),
    Umask(u32),
    /// Waits until any time that is set from now on is later than `after`, in nanoseconds.
    Tick {
        after: i128,
    },
    /// Stands for a remount, which only the suite can do.
    Remount,
    Open {
        fd: Fd,
        path: String,
        flags: i32,
        mode: u32,
    },
    Close(Fd),
    Mkdir {
        path: String,
        mode: u32,
    },
    Mknod {
        path: String,
        kind: Kind,
        mode: u32,
    },
    Bind(String),
    Symlink {
        target: String,
        path: String,
    },
    Link {
        from: Target,
        to: String,
    },
    Unlink(String),
    Rmdir(String),
    Rename {
        from: String,
        to: String,
        flags: u32,
    },
    /// Makes or removes the empty files `PREFIX0`, and so on, with numbers of `width` digits and in steps of `stride`.
    Many {
        prefix: String,
        count: usize,
        width: usize,
        stride: usize,
        removes: bool,
    },
    Chmod {
        target: Target,
        mode: u32,
    },
    Chown {
        target: Target,
        uid: Option<u32>,
        gid: Option<u32>,
    },
    Utimes {
        target: Target,
        times: [Time; 2],
    },
    Access {
        path: String,
        mode: u32,
    },
    Stat(Target),
    Statx(String),
    Statfs,
    ReadLink(String),
    Truncate {
        target: Target,
        size: i64,
    },
    Write {
        fd: Fd,
        at: Option<u64>,
        data: Data,
        pieces: usize,
    },
    Read {
        fd: Fd,
        at: Option<u64>,
        len: u64,
        pieces: usize,
    },
    /// Opens, reads and closes.
    Contents {
        path: String,
        at: u64,
        len: u64,
    },
    Seek {
        fd: Fd,
        offset: i64,
        whence: i32,
    },
    /// Syncs, and has the kernel forget the file's cached pages.
    Evict(Fd),
    SyncData(Fd),
    Allocate {
        fd: Fd,
        mode: i32,
        at: i64,
        len: i64,
    },
    Copy {
        from: Fd,
        from_at: u64,
        to: Fd,
        to_at: u64,
        len: u64,
    },
    Reflink {
        from: Fd,
        to: Fd,
    },
    /// There is one mapping at a time. Offsets in it are those of the file.
    Map {
        fd: Fd,
        at: u64,
        len: u64,
        shared: bool,
        writable: bool,
    },
    Store {
        at: u64,
        data: Data,
    },
    Load {
        at: u64,
        len: u64,
    },
    /// Fails with `EFAULT` if a load would raise `SIGBUS`.
    Touch {
        at: u64,
    },
    Msync,
    Unmap,
    SetXattr {
        target: Target,
        name: String,
        value: Value,
        flags: u32,
    },
    GetXattr {
        target: Target,
        name: String,
        room: usize,
    },
    ListXattr {
        target: Target,
        room: usize,
    },
    RemoveXattr {
        target: Target,
        name: String,
    },
    /// A length of 0 reaches to the end.
    Lock {
        fd: Fd,
        by: Locker,
        hold: Hold,
        at: u64,
        len: u64,
    },
    /// Asks what would block an exclusive lock of this open file.
    TestLock {
        fd: Fd,
        at: u64,
        len: u64,
    },
    List {
        fd: Fd,
        dir: String,
        room: usize,
        how: Listing,
    },
    /// Opens, lists and closes.
    Names(String),
    /// Makes a file of this name in a new directory, gives the name that is listed there, and removes both.
    Spell(Vec<u8>),
    Fiemap(Fd),
    Ioctl(Fd),
    /// Gives the file's handle.
    Handle(String),
    /// Opens the last handle with `O_PATH`, and gives what `fstat` says. Each bit of `forged` has one of its words changed first.
    OpenHandle {
        forged: u32,
    },
    /// Copies `/bin/true` there.
    Install(String),
    Run(String),
    /// Gives how many times the rule was broken. It works in the directory `race`.
    Race(Race),
}

impl Call {
    /// What a filesystem must have for this call to mean anything.
    pub(crate) fn needs(&self) -> Option<Feature> {
        use libc::{
            FALLOC_FL_COLLAPSE_RANGE, FALLOC_FL_INSERT_RANGE, FALLOC_FL_PUNCH_HOLE,
            FALLOC_FL_ZERO_RANGE,
        };
        Some(match self {
            Self::As(Who::Friend | Who::Stranger) => Feature::OtherUsers,
            Self::Open { flags, .. } if flags & libc::O_TMPFILE == libc::O_TMPFILE => {
                Feature::Tmpfile
            }
            Self::Open { flags, .. } if flags & libc::O_DIRECT != 0 => Feature::Direct,
            Self::Mknod { kind: Kind::Fifo, .. } => Feature::Fifos,
            Self::Mknod { kind: Kind::Socket, .. } | Self::Bind(_) => Feature::Sockets,
            Self::Mknod { kind: Kind::Char | Kind::Block, .. } => Feature::Devices,
            Self::Symlink { .. } | Self::Race(Race::Symlink) => Feature::Symlinks,
            Self::Link { .. } | Self::Race(Race::Link) => Feature::HardLinks,
            Self::Rename { flags: libc::RENAME_NOREPLACE, .. } | Self::Race(Race::NoReplace) => {
                Feature::RenameNoreplace
            }
            Self::Rename { flags: libc::RENAME_EXCHANGE, .. } => Feature::RenameExchange,
            Self::Rename { flags: libc::RENAME_WHITEOUT, .. } => Feature::RenameWhiteout,
            Self::Chmod { .. } => Feature::Modes,
            Self::Chown { .. } => Feature::Owners,
            Self::Utimes { .. } => Feature::Times,
            Self::Allocate { mode, .. } if mode & FALLOC_FL_PUNCH_HOLE != 0 => Feature::PunchHole,
            Self::Allocate { mode, .. } if mode & FALLOC_FL_ZERO_RANGE != 0 => Feature::ZeroRange,
            Self::Allocate { mode: FALLOC_FL_COLLAPSE_RANGE, .. } => Feature::CollapseRange,
            Self::Allocate { mode: FALLOC_FL_INSERT_RANGE, .. } => Feature::InsertRange,
            Self::Allocate { mode: libc::FALLOC_FL_UNSHARE_RANGE, .. } => Feature::UnshareRange,
            Self::Allocate { mode: libc::FALLOC_FL_KEEP_SIZE, .. } => Feature::KeepSize,
            Self::Allocate { .. } => Feature::Fallocate,
            Self::Copy { .. } => Feature::CopyRange,
            Self::Reflink { .. } => Feature::Reflink,
            Self::Map { .. } => Feature::Mmap,
            Self::SetXattr { name, .. }
            | Self::GetXattr { name, .. }
            | Self::RemoveXattr { name, .. } => match name.split('.').next() {
                Some("system") => Feature::Acls,
                Some("trusted") => Feature::TrustedXattrs,
                _ => Feature::Xattrs,
            },
            Self::Lock { by: Locker::Flock, .. } => Feature::Flock,
            Self::Lock { by: Locker::Ofd, .. } | Self::TestLock { .. } => Feature::OfdLocks,
            Self::Lock { .. } => Feature::PosixLocks,
            Self::Spell(_) => Feature::ByteNames,
            Self::Fiemap(_) => Feature::Fiemap,
            Self::Handle(_) | Self::OpenHandle { .. } => Feature::Handles,
            Self::Run(_) => Feature::Exec,
            _ => return None,
        })
    }

    /// Whether it is of a kind that changes no file.
    pub(crate) fn only_looks(&self) -> bool {
        matches!(
            self,
            Self::As(_)
                | Self::Umask(_)
                | Self::Tick { .. }
                | Self::Access { .. }
                | Self::Stat(_)
                | Self::Statx(_)
                | Self::Statfs
                | Self::ReadLink(_)
                | Self::Read { .. }
                | Self::Contents { .. }
                | Self::Seek { .. }
                | Self::Load { .. }
                | Self::Touch { .. }
                | Self::GetXattr { .. }
                | Self::ListXattr { .. }
                | Self::Lock { .. }
                | Self::TestLock { .. }
                | Self::Names(_)
                | Self::List { how: Listing::OneBatch | Listing::ToEnd | Listing::Seeking, .. }
        )
    }

    /// The names that it makes or takes away if it succeeds.
    pub(crate) fn names(&self) -> Vec<&String> {
        match self {
            Self::Rename { from, to, .. } => vec![from, to],
            Self::Open { path, flags, .. } if flags & libc::O_CREAT != 0 => vec![path],
            Self::Mkdir { path, .. }
            | Self::Mknod { path, .. }
            | Self::Bind(path)
            | Self::Symlink { path, .. }
            | Self::Link { to: path, .. }
            | Self::Unlink(path)
            | Self::Rmdir(path) => vec![path],
            _ => Vec::new(),
        }
    }
}

/// The names of [`Call::Many`].
pub(crate) fn many(
    prefix: &str,
    count: usize,
    width: usize,
    stride: usize,
) -> impl Iterator<Item = String> {
    (0..count).step_by(stride).map(move |number| format!("{prefix}{number:0width$}"))
}
