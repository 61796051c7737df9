//! The faults that can be injected into a system call, and how to find that call again in a rerun.

mod full_disk;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

pub use self::full_disk::len_that_fits;
use crate::bits::{BitPosition, middle_bit};
use crate::damage::FileRead;
use crate::name::TreePath;
use crate::trace::Trace;
use crate::units::{ByteSpan, CrashPoint};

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

    /// Whether this is a full disk or quota, which, if persistent, fails writes to every file.
    pub fn is_full_disk(self) -> bool {
        matches!(self, Self::Enospc | Self::Edquot)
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

/// The data that a call moves, as far as the [`FaultForm`]s that it can have depend on that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transfer {
    /// The call neither reads a file nor needs space for its data.
    #[default]
    None,
    /// The call returns these bytes of its file.
    Read(ByteSpan),
    /// The call needs space for a file's data, and a full disk can only fail it as a whole.
    Write,
    /// The call is a write, of which a disk that fills would accept this many bytes.
    PartialWrite(u64),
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
    /// The data that the call moves.
    pub transfer: Transfer,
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

/// The variant of a kind of fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FaultForm {
    /// The fault as its [`FaultKind`] describes it.
    #[default]
    Plain,
    /// For a full disk or quota: the selected write is short, and the file's next write fails.
    MidWrite,
    /// For a corrupt read: this bit of the returned data is flipped.
    Bit(BitPosition),
}

impl FaultForm {
    /// The bit that a corrupt read of this form flips in `bytes`.
    pub fn flipped_bit(self, bytes: &[u8]) -> BitPosition {
        match self {
            Self::Bit(position) if position.offset < bytes.len() as u64 => position,
            _ => middle_bit(bytes),
        }
    }
}

/// A fault to inject: its kind, and the call that gets it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fault {
    /// What goes wrong.
    pub kind: FaultKind,
    /// The variant of that kind.
    pub form: FaultForm,
    /// The call that gets the fault.
    pub selector: CallSelector,
    /// Whether every later matching call gets the fault too.
    pub persistent: bool,
}

impl Fault {
    /// What the selected call does under the fault, as a verb phrase such as "fails with EIO".
    pub fn effect(&self) -> String {
        match self.form {
            FaultForm::Plain => self.kind.effect(),
            FaultForm::MidWrite => format!("is cut short and then {}", self.kind.effect()),
            FaultForm::Bit(position) => format!("returns data with {position} flipped"),
        }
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
        let has_form =
            self.form != FaultForm::MidWrite || matches!(site.transfer, Transfer::PartialWrite(_));
        site.kinds.contains(self.kind) && has_form && is_same_call && same_path()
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
    /// The run's uses of files, in order. Empty unless they were asked for.
    pub file_reads: Vec<FileRead>,
    /// Set if a fault was injected and the run reached the call that the fault targets.
    pub fault_hit: Option<FaultHit>,
}

/// A persistent fault is logged at most this many times. A retry loop could hit it forever.
const MAX_LOGGED_HITS: u32 = 20;

/// What to do to a call that gets a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultAction {
    /// The call has the effect of the fault's kind.
    Apply,
    /// The call writes only this many bytes, because the disk fills.
    CutWrite(u64),
}

impl FaultAction {
    /// What the program sees when a call gets `fault` in this way, as a verb phrase.
    pub fn effect(self, fault: &Fault) -> String {
        match (self, fault.form) {
            (Self::CutWrite(len), _) => format!("has space for only {len} bytes"),
            (Self::Apply, FaultForm::MidWrite) => fault.kind.effect(),
            (Self::Apply, _) => fault.effect(),
        }
    }
}

/// Counts the calls of one run that match a fault, and decides which of them get it.
#[derive(Debug, Default)]
pub struct FaultTrigger {
    matches: u32,
    /// The file whose write was cut short, until its next write has failed.
    cut_file: Option<TreePath>,
    /// Set once the selected call has been reached.
    pub hit: Option<FaultHit>,
}

impl FaultTrigger {
    /// Whether `fault` can now hit calls other than those that its selector matches.
    pub fn is_disk_full(&self, fault: &Fault) -> bool {
        fault.kind.is_full_disk() && self.hit.is_some()
    }

    /// Counts the call `site`, and returns what `fault` does to it, if anything.
    pub fn action(&mut self, fault: &Fault, site: &FaultSite) -> Option<FaultAction> {
        let finds_disk_full = self.is_disk_full(fault)
            && site.kinds.contains(fault.kind)
            && matches!(site.transfer, Transfer::Write | Transfer::PartialWrite(_));
        let path = site.path.as_ref().map(|(path, _)| path);
        if fault.form == FaultForm::MidWrite && finds_disk_full {
            // Unless the fault is persistent, the disk has space again for every other write.
            let is_next_write = self.cut_file.take_if(|cut| Some(&*cut) == path).is_some();
            if !is_next_write {
                self.hit = Some(FaultHit { recurs: true });
            }
            let fails = is_next_write || fault.persistent;
            self.matches = self.matches.saturating_add(u32::from(fails));
            return fails.then_some(FaultAction::Apply);
        }
        if !(finds_disk_full || fault.matches(site)) || !self.fires(fault) {
            return None;
        }
        match (fault.form, site.transfer) {
            (FaultForm::MidWrite, Transfer::PartialWrite(len)) => {
                self.cut_file = path.cloned();
                Some(FaultAction::CutWrite(len))
            }
            _ => Some(FaultAction::Apply),
        }
    }

    /// Counts a call that matches `fault`, and returns whether the call gets the fault.
    fn fires(&mut self, fault: &Fault) -> bool {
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
    /// Lists the files and the bytes that the program reads.
    ListReads,
    /// Shows the program the disk's contents wherever it evicts or bypasses these cached pages.
    FollowEvictions(Arc<[crate::DroppedPages]>),
    /// Injects this fault.
    Inject(Fault),
}

#[cfg(test)]
mod tests {
    use super::FaultAction::{Apply, CutWrite};
    use super::*;

    #[test]
    fn after_a_cut_write_the_disk_fails_that_file_once_or_stays_full_for_all() {
        let write = |(name, transfer): (&str, Transfer)| FaultSite {
            process: "app".into(),
            call: "write",
            path: Some((TreePath::new(name.as_bytes()), name.into())),
            kinds: [FaultKind::Enospc].into_iter().collect(),
            transfer,
            callers: 0,
            point: CrashPoint(0),
        };
        let (small, large) = (Transfer::Write, Transfer::PartialWrite(7));
        let calls = [("a", small), ("a", large), ("b", small), ("a", small), ("a", large)];
        let actions = |persistent: bool| {
            let (process, call) = ("app".into(), "write".into());
            let path = PathMatch::Exact(TreePath::new(b"a"));
            let selector = CallSelector { process, call, path, occurrence: 1 };
            let (kind, form) = (FaultKind::Enospc, FaultForm::MidWrite);
            let fault = Fault { kind, form, selector, persistent };
            let mut trigger = FaultTrigger::default();
            calls.map(|call| trigger.action(&fault, &write(call)))
        };
        assert_eq!(actions(false), [None, Some(CutWrite(7)), None, Some(Apply), None]);
        assert_eq!(actions(true), [None, Some(CutWrite(7)), Some(Apply), Some(Apply), Some(Apply)]);
    }
}
