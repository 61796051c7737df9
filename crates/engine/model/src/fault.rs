//! The faults that can be injected into a system call, and how to find that call again in a rerun.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use crate::name::TreePath;
use crate::trace::Trace;
use crate::units::CrashPoint;

/// A way in which an injected fault makes a system call misbehave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FaultKind {
    /// The call fails with `EIO`: an I/O error.
    Eio,
    /// The call fails with `ENOSPC`: the disk is full.
    Enospc,
    /// The call fails with `EDQUOT`: the quota is exhausted.
    Edquot,
    /// The call fails with `EACCES`: permission is denied.
    Eacces,
    /// The call fails with `EINTR`: a signal interrupted it.
    Eintr,
    /// The call fails with `ENOMEM`: memory is exhausted.
    Enomem,
    /// A read returns fewer bytes than are available.
    ShortRead,
    /// A write accepts fewer bytes than it is given.
    ShortWrite,
    /// A read returns data with one bit flipped.
    CorruptRead,
    /// A sync of a file reports success but does nothing.
    LyingFileSync,
    /// A sync of a directory reports success but does nothing.
    LyingDirSync,
}

impl FaultKind {
    /// Every kind of fault.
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

    /// The fault's name, as given to `--inject`.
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

    /// Whether the fault makes the call return an error.
    pub fn is_error(self) -> bool {
        self <= Self::Enomem
    }

    /// Whether the fault makes a sync report success without syncing.
    pub fn is_lying_sync(self) -> bool {
        matches!(self, Self::LyingFileSync | Self::LyingDirSync)
    }

    /// What the call does under the fault, as a verb phrase such as "fails with EIO".
    pub fn effect(self) -> String {
        match self {
            Self::ShortRead | Self::ShortWrite => "is cut short".to_owned(),
            Self::CorruptRead => "returns a wrong bit".to_owned(),
            Self::LyingFileSync | Self::LyingDirSync => "succeeds and does nothing".to_owned(),
            _ => format!("fails with {}", self.name().to_uppercase()),
        }
    }
}

/// A set of [`FaultKind`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FaultKindSet(u16);

impl FaultKindSet {
    /// Whether the set contains `kind`.
    pub fn contains(self, kind: FaultKind) -> bool {
        self.0 & 1 << kind as u16 != 0
    }

    /// The kinds in the set, in the order of [`FaultKind::ALL`].
    pub fn iter(self) -> impl Iterator<Item = FaultKind> {
        FaultKind::ALL.into_iter().filter(move |&kind| self.contains(kind))
    }

    /// Whether the set is empty.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<FaultKind> for FaultKindSet {
    fn from_iter<I: IntoIterator<Item = FaultKind>>(kinds: I) -> Self {
        Self(kinds.into_iter().fold(0, |set, kind| set | 1 << kind as u16))
    }
}

/// A recorded system call into which a fault could be injected.
#[derive(Clone, Debug)]
pub struct FaultSite {
    /// The name of the process that made the call.
    pub process: Arc<str>,
    /// The call's name, as shown in reports.
    pub call: &'static str,
    /// The call's path and its [`path_shape`](crate::path_shape). `None` for a memory allocation.
    pub path: Option<(TreePath, Arc<str>)>,
    /// The kinds of fault that the call can have.
    pub kinds: FaultKindSet,
    /// A hash of the call's stack.
    pub callers: u64,
    /// When the call was made.
    pub point: CrashPoint,
}

/// Which paths a [`CallSelector`] matches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PathMatch {
    /// No path: the call allocates memory.
    Memory,
    /// Exactly this path.
    Exact(TreePath),
    /// Any path of this shape. Used for a name with a number that differs between runs.
    Shape(String),
    /// Any path that has none of these shapes. Used for a random temporary name.
    OtherShape(Arc<BTreeSet<String>>),
}

/// Selects one system call of a run, in terms that also hold when the program runs again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallSelector {
    /// See [`FaultSite::process`].
    pub process: String,
    /// See [`FaultSite::call`].
    pub call: String,
    /// The path that the call acts on.
    pub path: PathMatch,
    /// Which matching call is selected, from 1. Only calls that can have the fault are counted.
    pub occurrence: u32,
}

/// A fault to inject: its kind, and the call that gets it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fault {
    /// What goes wrong.
    pub kind: FaultKind,
    /// The call that gets the fault.
    pub selector: CallSelector,
    /// Whether every later matching call gets the fault too.
    pub persistent: bool,
}

impl Fault {
    /// Whether this is a full disk or quota, which, if persistent, fails writes to every file.
    pub fn affects_all_writes(&self) -> bool {
        matches!(self.kind, FaultKind::Enospc | FaultKind::Edquot)
    }

    /// Whether `site` matches the fault's selector, ignoring the occurrence number.
    pub fn matches(&self, site: &FaultSite) -> bool {
        let CallSelector { process, call, path, .. } = &self.selector;
        let same_path = || match (path, &site.path) {
            (PathMatch::Memory, None) => true,
            (PathMatch::Exact(wanted), Some((path, _))) => wanted == path,
            (PathMatch::Shape(wanted), Some((_, shape))) => **wanted == **shape,
            (PathMatch::OtherShape(shapes), Some((_, shape))) => !shapes.contains(&**shape),
            _ => false,
        };
        let is_same_call = site.call == call && *site.process == **process;
        site.kinds.contains(self.kind) && is_same_call && same_path()
    }
}

impl fmt::Display for PathMatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => out.write_str("memory"),
            Self::Exact(path) => path.fmt(out),
            Self::Shape(shape) => out.write_str(shape),
            Self::OtherShape(_) => out.write_str("a temporary file"),
        }
    }
}

/// Reports that the selected call was reached and its fault was injected.
#[derive(Clone, Copy, Debug)]
pub struct FaultHit {
    /// Whether another matching call followed, so that a persistent fault would behave differently.
    pub recurs: bool,
}

/// The recording of one run of the workload or of a recovery.
#[derive(Debug)]
pub struct RecordedRun {
    /// The run's file operations and acknowledgements.
    pub trace: Trace,
    /// The calls at which a fault could be injected, in order. Empty unless they were asked for.
    pub fault_sites: Vec<FaultSite>,
    /// Set if a fault was injected and the run reached the call that the fault targets.
    pub fault_hit: Option<FaultHit>,
}

/// A persistent fault is logged at most this many times. A retry loop could hit it forever.
const MAX_LOGGED_HITS: u32 = 20;

/// Counts the calls of one run that match a fault, and decides which of them get it.
#[derive(Debug, Default)]
pub struct FaultTrigger {
    matches: u32,
    /// Set once the selected call has been reached.
    pub hit: Option<FaultHit>,
}

impl FaultTrigger {
    /// Counts a call that matches `fault`, and returns whether the call gets the fault.
    pub fn fires(&mut self, fault: &Fault) -> bool {
        self.matches = self.matches.saturating_add(1);
        let Some(repeat) = self.matches.checked_sub(fault.selector.occurrence) else {
            return false;
        };
        self.hit = Some(FaultHit { recurs: repeat > 0 });
        repeat == 0 || fault.persistent
    }

    /// Whether the trace should record the call for which `fault` has just fired.
    pub fn should_log(&self, fault: &Fault) -> bool {
        self.matches.saturating_sub(fault.selector.occurrence) < MAX_LOGGED_HITS
    }
}

/// What the recorder does in addition to recording a trace.
#[derive(Clone, Debug)]
pub enum RecorderFaultMode {
    /// Only records.
    Plain,
    /// The first recording from a starting tree. It counts opens and reads, and compares every byte
    /// when it verifies the trace.
    Baseline,
    /// Lists every call into which a fault could be injected.
    ListFaultSites,
    /// Injects this fault.
    Inject(Fault),
}
