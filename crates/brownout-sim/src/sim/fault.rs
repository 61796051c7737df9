//! The faults that a user can inject into a [`SimFs`](super::SimFs).

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use brownout_explore::GlobList;
use brownout_model::{DamageKind, FaultForm, FaultKind as Kind};

use super::errors::{EACCES, EDQUOT, EINTR, EIO, ENOMEM, ENOSPC, SimErrno};
use super::injector::possible_faults;
use crate::Call;

/// A way in which a real filesystem call can go wrong, or in which a stored file can be damaged.
/// These are the kinds of `brownout crash --inject`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// An I/O error, on any call except a lock. A sync that fails drops its dirty pages.
    Eio,
    /// A full disk, on a write, a sync or the creation of a name. A crash test also cuts a write
    /// short at a block boundary, and fails the next one.
    Enospc,
    /// An exceeded quota, on the same calls as [`Self::Enospc`].
    Edquot,
    /// Permission denied, on a call that looks up a path.
    Eacces,
    /// A signal that interrupts a read or a write. The standard library retries the other calls.
    Eintr,
    /// The kernel is out of memory, on a read, a stat or a call that looks up a path. Heap
    /// allocations never fail.
    Enomem,
    /// A read returns only half of the available bytes.
    ShortRead,
    /// A write accepts only half of its bytes.
    ShortWrite,
    /// One bit is flipped in the data that a read returns. The file itself is not changed. A fault
    /// that fires several times flips a different bit each time.
    CorruptRead,
    /// A sync of a file reports success but does nothing.
    LyingFileSync,
    /// A sync of a directory reports success but does nothing.
    LyingDirSync,
    /// Damage at rest: one bit of a stored file is flipped.
    BitFlip,
    /// Damage at rest: a sector of 512 or 4,096 bytes reads as zeros.
    ZeroedSector,
    /// Damage at rest: a sector holds the data of another sector.
    MisplacedSector,
    /// Damage at rest: a file has lost its end.
    TruncatedFile,
    /// Damage at rest: a file is gone.
    MissingFile,
}

impl FaultKind {
    /// The engine's name for this kind, unless it is damage at rest.
    pub(crate) fn as_call_fault(self) -> Option<Kind> {
        match self {
            Self::Eio => Some(Kind::Eio),
            Self::Enospc => Some(Kind::Enospc),
            Self::Edquot => Some(Kind::Edquot),
            Self::Eacces => Some(Kind::Eacces),
            Self::Eintr => Some(Kind::Eintr),
            Self::Enomem => Some(Kind::Enomem),
            Self::ShortRead => Some(Kind::ShortRead),
            Self::ShortWrite => Some(Kind::ShortWrite),
            Self::CorruptRead => Some(Kind::CorruptRead),
            Self::LyingFileSync => Some(Kind::LyingFileSync),
            Self::LyingDirSync => Some(Kind::LyingDirSync),
            Self::BitFlip
            | Self::ZeroedSector
            | Self::MisplacedSector
            | Self::TruncatedFile
            | Self::MissingFile => None,
        }
    }

    /// The engine's name for this kind, if it is damage at rest.
    pub(crate) fn as_damage(self) -> Option<DamageKind> {
        match self {
            Self::BitFlip => Some(DamageKind::BitFlip),
            Self::ZeroedSector => Some(DamageKind::ZeroedSector),
            Self::MisplacedSector => Some(DamageKind::MisplacedSector),
            Self::TruncatedFile => Some(DamageKind::TruncatedFile),
            Self::MissingFile => Some(DamageKind::MissingFile),
            _ => None,
        }
    }
}

/// What an injected fault does to the call that it hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InjectedEffect {
    Errno(SimErrno),
    Error(ErrorKind),
    Short,
    /// A write accepts only this many bytes, because the disk fills.
    Cut(u64),
    Torn,
    Corrupt(FaultForm),
    /// A read flips the bit at this position in the list of [`brownout_model::aimed_bits`].
    CorruptAimed(u64),
    Lie,
}

impl InjectedEffect {
    pub(super) fn of(kind: Kind, form: FaultForm) -> Self {
        match kind {
            Kind::Eio => Self::Errno(EIO),
            Kind::Enospc => Self::Errno(ENOSPC),
            Kind::Edquot => Self::Errno(EDQUOT),
            Kind::Eacces => Self::Errno(EACCES),
            Kind::Eintr => Self::Errno(EINTR),
            Kind::Enomem => Self::Errno(ENOMEM),
            Kind::ShortRead | Kind::ShortWrite => Self::Short,
            Kind::CorruptRead => Self::Corrupt(form),
            Kind::LyingFileSync | Kind::LyingDirSync => Self::Lie,
        }
    }
}

/// A fault for [`SimFs::inject`](crate::SimFs::inject): what goes wrong, and in which calls.
///
/// By default a fault fires once, on the next call to which it applies. The other methods select
/// calls or make the fault persistent, and can be combined in any order.
///
/// ```
/// use brownout_sim::{Call, Fault, FaultKind};
///
/// // The disk is full from the third write to a log onwards.
/// let full = Fault::new(FaultKind::Enospc).on(Call::Write).path("*.log").nth(3).lasting();
/// // One read in a hundred returns corrupt data.
/// let rot = Fault::new(FaultKind::CorruptRead).chance(0.01).lasting();
/// ```
#[derive(Clone, Debug)]
#[must_use = "a fault does nothing until it is given to `SimFs::inject`"]
pub struct Fault {
    pub(super) effect: InjectedEffect,
    /// The fault applies only to calls that can have this kind of fault. `None` means every call.
    pub(super) kind: Option<Kind>,
    pub(super) calls: Vec<Call>,
    pub(super) paths: Vec<GlobList>,
    pub(super) first: u64,
    pub(super) chance: f64,
    pub(super) lasting: bool,
}

impl Fault {
    fn with(effect: InjectedEffect, kind: Option<Kind>) -> Self {
        let (calls, paths) = (Vec::new(), Vec::new());
        Self { effect, kind, calls, paths, first: 1, chance: 1.0, lasting: false }
    }

    /// Creates a fault of `kind`, which applies to the calls that can really go wrong in that way.
    ///
    /// # Panics
    ///
    /// If `kind` is damage at rest, which hits no call.
    #[track_caller]
    #[allow(clippy::panic, reason = "a fault that cannot fire would let a test pass")]
    pub fn new(kind: FaultKind) -> Self {
        match kind.as_call_fault() {
            Some(kind) => Self::with(InjectedEffect::of(kind, FaultForm::Plain), Some(kind)),
            None => panic!(
                "{kind:?} is damage at rest, which hits no call. Give it to `CrashTest::inject`, \
                 or change the file yourself"
            ),
        }
    }

    /// Creates a fault that makes any call fail with this kind of error, as a remote or virtual
    /// store might.
    ///
    /// Under [`Model::Windows`](crate::Model::Windows) a directory sync does nothing, so it cannot
    /// fail.
    pub fn error(kind: ErrorKind) -> Self {
        Self::with(InjectedEffect::Error(kind), None)
    }

    /// Creates a fault that applies about half of a write, and then fails the write with an I/O
    /// error.
    ///
    /// Writes torn by a power loss need no fault: any crash can tear a write.
    pub fn torn_write() -> Self {
        Self::with(InjectedEffect::Torn, Some(Kind::ShortWrite))
    }

    /// Restricts the fault to `call`. Use this method several times to allow several calls.
    ///
    /// # Panics
    ///
    /// If `call` cannot go wrong in this way, so that the fault could never fire.
    #[track_caller]
    pub fn on(mut self, call: Call) -> Self {
        let is_possible =
            self.kind.is_none_or(|kind| possible_faults(call, true, 2).contains(kind));
        assert!(
            is_possible,
            "{call:?} never has this fault. Choose another call, or use `Fault::error`, which \
             applies to any call"
        );
        self.calls.push(call);
        self
    }

    /// Restricts the fault to paths that `glob` matches, relative to the root. Use this method
    /// several times to allow several globs.
    ///
    /// A `*` also matches `/`, and a directory matches everything in it, but `.` matches only the
    /// root. An open file is matched by its current name, and a rename or a link by either of its
    /// names.
    ///
    /// # Panics
    ///
    /// If `glob` is malformed.
    #[track_caller]
    #[allow(clippy::panic, reason = "a fault that cannot fire would let a test pass")]
    pub fn path(mut self, glob: &str) -> Self {
        let glob = if glob == "." { "" } else { glob };
        match GlobList::new([&glob.to_owned()]) {
            Ok(globs) => self.paths.push(globs),
            Err(error) => panic!("{error}"),
        }
        self
    }

    /// Skips matching calls until the `n`th, counting from 1.
    ///
    /// # Panics
    ///
    /// If `n` is 0.
    #[track_caller]
    pub fn nth(self, n: u64) -> Self {
        assert!(n > 0, "calls are counted from 1");
        Self { first: n, ..self }
    }

    /// Makes the fault fire on each matching call with this probability, using the filesystem's
    /// [seed](crate::SimFs::with_seed).
    ///
    /// # Panics
    ///
    /// If `probability` is not between 0 and 1.
    #[track_caller]
    pub fn chance(self, probability: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&probability),
            "a probability is from 0 to 1, and this is {probability}"
        );
        Self { chance: probability, ..self }
    }

    /// Makes the fault keep firing after the first time, until it is [lifted](Injection::lift).
    pub fn lasting(self) -> Self {
        Self { lasting: true, ..self }
    }
}

/// A handle to a fault that has been injected. Dropping the handle leaves the fault armed.
#[derive(Clone, Debug)]
pub struct Injection(pub(super) Arc<InjectionState>);

/// How often an armed fault has fired, and whether it has been disarmed.
#[derive(Debug, Default)]
pub(super) struct InjectionState {
    pub(super) fired: AtomicU64,
    pub(super) is_disarmed: AtomicBool,
}

impl Injection {
    /// How many times the fault has fired. Assert on this: a fault that never fired tested nothing.
    pub fn fired(&self) -> u64 {
        self.0.fired.load(Ordering::SeqCst)
    }

    /// Disarms the fault, so that it never fires again.
    pub fn lift(&self) {
        self.0.is_disarmed.store(true, Ordering::SeqCst);
    }
}
