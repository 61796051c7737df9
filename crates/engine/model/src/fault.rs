//! Faults that can be injected, and how one call is picked out from one run to the next.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use crate::name::TreePath;
use crate::units::Point;

/// A way for a call to go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FaultKind {
    /// An I/O error.
    Eio,
    /// A full disk.
    Enospc,
    /// A full quota.
    Edquot,
    /// A refusal of permission.
    Eacces,
    /// A signal that interrupts it.
    Eintr,
    /// A lack of memory.
    Enomem,
    /// A read gives fewer bytes than there are.
    ShortRead,
    /// A write takes fewer bytes than it is given.
    ShortWrite,
    /// A read gives a wrong bit.
    CorruptRead,
    /// A sync of a file succeeds and does nothing.
    LyingFileSync,
    /// A sync of a directory does.
    LyingDirSync,
}

impl FaultKind {
    /// Every kind.
    pub const ALL: [Self; 11] = [
        Self::Eio,
        Self::Enospc,
        Self::Edquot,
        Self::Eacces,
        Self::Eintr,
        Self::Enomem,
        Self::ShortRead,
        Self::ShortWrite,
        Self::CorruptRead,
        Self::LyingFileSync,
        Self::LyingDirSync,
    ];

    /// The name that users give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Eio => "eio",
            Self::Enospc => "enospc",
            Self::Edquot => "edquot",
            Self::Eacces => "eacces",
            Self::Eintr => "eintr",
            Self::Enomem => "enomem",
            Self::ShortRead => "short-read",
            Self::ShortWrite => "short-write",
            Self::CorruptRead => "corrupt-read",
            Self::LyingFileSync => "lying-file-sync",
            Self::LyingDirSync => "lying-dir-sync",
        }
    }

    /// Whether it makes a call return an error.
    pub fn is_error(self) -> bool {
        self <= Self::Enomem
    }

    /// Whether it is a sync that only says that it succeeded.
    pub fn lies(self) -> bool {
        matches!(self, Self::LyingFileSync | Self::LyingDirSync)
    }

    /// What it does to a call, as the rest of a sentence about that.
    pub fn effect(self) -> String {
        match self {
            Self::ShortRead | Self::ShortWrite => "is cut short".to_owned(),
            Self::CorruptRead => "returns a wrong bit".to_owned(),
            Self::LyingFileSync | Self::LyingDirSync => "succeeds and does nothing".to_owned(),
            _ => format!("fails with {}", self.name().to_uppercase()),
        }
    }
}

/// A set of kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FaultKinds(u16);

impl FaultKinds {
    /// Whether it has `kind`.
    pub fn has(self, kind: FaultKind) -> bool {
        self.0 & 1 << kind as u16 != 0
    }

    /// Its kinds, in order.
    pub fn iter(self) -> impl Iterator<Item = FaultKind> {
        FaultKind::ALL.into_iter().filter(move |&kind| self.has(kind))
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<FaultKind> for FaultKinds {
    fn from_iter<I: IntoIterator<Item = FaultKind>>(kinds: I) -> Self {
        Self(kinds.into_iter().fold(0, |set, kind| set | 1 << kind as u16))
    }
}

/// A call that a fault could be injected into.
#[derive(Clone, Debug)]
pub struct Sighting {
    /// The name of the process that made it.
    pub process: Arc<str>,
    /// The call, by its name in reports.
    pub call: &'static str,
    /// What it was about, and that path's [`shape`](crate::shape). An allocation has none.
    pub path: Option<(TreePath, Arc<str>)>,
    /// What can go wrong with it.
    pub kinds: FaultKinds,
    /// A hash of its callers.
    pub callers: u64,
    /// When it was made.
    pub point: Point,
}

/// The paths that an address is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PathMatch {
    /// None: the call allocates memory.
    Memory,
    /// This one.
    Exact(TreePath),
    /// Those of this shape, for a name with a number that differs from run to run.
    Shaped(String),
    /// Those of none of these shapes, for a name that is random.
    Unlike(Arc<BTreeSet<String>>),
}

/// One call of a run, in terms that hold for the next run too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// As [`Sighting::process`].
    pub process: String,
    /// As [`Sighting::call`].
    pub call: String,
    /// What it is about.
    pub path: PathMatch,
    /// Which of the calls like that it is, from 1. Only those that the fault could strike count.
    pub occurrence: u32,
}

/// What to do to which call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fault {
    /// What goes wrong.
    pub kind: FaultKind,
    /// Where.
    pub address: Address,
    /// Whether it strikes each later call like that one too.
    pub lasting: bool,
}

impl Fault {
    /// Whether it fills the disk or the quota, so that if it lasts it strikes every write.
    pub fn spreads(&self) -> bool {
        matches!(self.kind, FaultKind::Enospc | FaultKind::Edquot)
    }

    /// Whether `seen` is like the call that it strikes, whichever occurrence it is.
    pub fn fits(&self, seen: &Sighting) -> bool {
        let Address { process, call, path, .. } = &self.address;
        let same_path = || match (path, &seen.path) {
            (PathMatch::Memory, None) => true,
            (PathMatch::Exact(wanted), Some((path, _))) => wanted == path,
            (PathMatch::Shaped(wanted), Some((_, shape))) => **wanted == **shape,
            (PathMatch::Unlike(shapes), Some((_, shape))) => !shapes.contains(&**shape),
            _ => false,
        };
        seen.kinds.has(self.kind) && seen.call == call && *seen.process == **process && same_path()
    }
}

impl fmt::Display for PathMatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => out.write_str("memory"),
            Self::Exact(path) => path.fmt(out),
            Self::Shaped(shape) => out.write_str(shape),
            Self::Unlike(_) => out.write_str("a temporary file"),
        }
    }
}

/// That a fault struck.
#[derive(Clone, Copy, Debug)]
pub struct Firing {
    /// Whether a call like it came again, so that a lasting fault would go differently.
    pub recurs: bool,
}

/// What is done besides recording.
#[derive(Clone, Debug)]
pub enum Mode {
    /// Nothing.
    Plain,
    /// Opens and reads are counted. This is a tree's first recording, so its proof reads every byte.
    First,
    /// Every call that a fault could be injected into is listed.
    Survey,
    /// A fault is injected.
    Inject(Fault),
}
