//! Rules that make calls go wrong.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use brownout_explore::Globs;
use brownout_model::FaultKind as Kind;

use super::errors::{EACCES, EDQUOT, EINTR, EIO, ENOMEM, ENOSPC, Errno};
use crate::Call;

/// A way in which a real call can go wrong. These are the kinds of `brownout crash --inject`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// An I/O error, on any call but a lock. A sync that fails drops its pages.
    Eio,
    /// A full disk, on a write, a sync or a new name.
    Enospc,
    /// A full quota, likewise.
    Edquot,
    /// A refusal of permission, on a call that looks up a path.
    Eacces,
    /// A signal that interrupts a read or a write. The standard library retries the other calls.
    Eintr,
    /// A lack of memory in the kernel, on a read, a stat or a call that looks up a path. Allocations never fail.
    Enomem,
    /// A read gives half the bytes that there are.
    ShortRead,
    /// A write takes half its bytes.
    ShortWrite,
    /// One bit of what a read returns is wrong. The file is not harmed.
    CorruptRead,
    /// A sync of a file is dropped: it succeeds and does nothing.
    LyingFileSync,
    /// A sync of a directory is.
    LyingDirSync,
}

impl FaultKind {
    pub(crate) fn inner(self) -> Kind {
        match self {
            Self::Eio => Kind::Eio,
            Self::Enospc => Kind::Enospc,
            Self::Edquot => Kind::Edquot,
            Self::Eacces => Kind::Eacces,
            Self::Eintr => Kind::Eintr,
            Self::Enomem => Kind::Enomem,
            Self::ShortRead => Kind::ShortRead,
            Self::ShortWrite => Kind::ShortWrite,
            Self::CorruptRead => Kind::CorruptRead,
            Self::LyingFileSync => Kind::LyingFileSync,
            Self::LyingDirSync => Kind::LyingDirSync,
        }
    }
}

/// What a fault does to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Errno(Errno),
    Error(ErrorKind),
    Short,
    Torn,
    Corrupt,
    Lie,
}

impl Effect {
    pub(super) fn of(kind: Kind) -> Self {
        match kind {
            Kind::Eio => Self::Errno(EIO),
            Kind::Enospc => Self::Errno(ENOSPC),
            Kind::Edquot => Self::Errno(EDQUOT),
            Kind::Eacces => Self::Errno(EACCES),
            Kind::Eintr => Self::Errno(EINTR),
            Kind::Enomem => Self::Errno(ENOMEM),
            Kind::ShortRead | Kind::ShortWrite => Self::Short,
            Kind::CorruptRead => Self::Corrupt,
            Kind::LyingFileSync | Kind::LyingDirSync => Self::Lie,
        }
    }

    /// What the call returns, if it does nothing and fails.
    pub(super) fn error(self) -> Option<io::Error> {
        match self {
            Self::Errno(errno) => Some(errno.into()),
            Self::Error(kind) => Some(io::Error::new(kind, format!("injected fault: {kind}"))),
            _ => None,
        }
    }
}

/// A rule for [`SimFs::inject`](crate::SimFs::inject): what goes wrong, and in which calls.
///
/// By default it strikes the next call that it can, once. The other methods narrow or prolong that,
/// in any combination and order.
///
/// ```
/// use brownout_sim::{Call, Fault, FaultKind};
///
/// // The disk is full from the third write to a log on.
/// let full = Fault::new(FaultKind::Enospc).on(Call::Write).path("*.log").nth(3).lasting();
/// // One read in a hundred is wrong.
/// let rot = Fault::new(FaultKind::CorruptRead).chance(0.01).lasting();
/// ```
#[derive(Clone, Debug)]
#[must_use = "a fault does nothing until it is given to `SimFs::inject`"]
pub struct Fault {
    pub(super) effect: Effect,
    /// It strikes only calls that this could. With none, any call.
    pub(super) like: Option<Kind>,
    pub(super) calls: Vec<Call>,
    pub(super) paths: Vec<Globs>,
    pub(super) first: u64,
    pub(super) chance: f64,
    pub(super) lasting: bool,
}

impl Fault {
    fn with(effect: Effect, like: Option<Kind>) -> Self {
        Self {
            effect,
            like,
            calls: Vec::new(),
            paths: Vec::new(),
            first: 1,
            chance: 1.0,
            lasting: false,
        }
    }

    /// One that strikes the calls which can really go wrong in this way.
    pub fn new(kind: FaultKind) -> Self {
        Self::with(Effect::of(kind.inner()), Some(kind.inner()))
    }

    /// One that makes any call fail with this kind of error, as a remote or virtual store might.
    ///
    /// Under [`Model::Windows`](crate::Model::Windows) there is no directory sync for it to strike.
    pub fn error(kind: ErrorKind) -> Self {
        Self::with(Effect::Error(kind), None)
    }

    /// One that lets about half of a write land, and then fails it with an I/O error.
    ///
    /// A write that the power tears needs no rule: every crash can do that.
    pub fn torn_write() -> Self {
        Self::with(Effect::Torn, Some(Kind::ShortWrite))
    }

    /// Strikes only this call. Repeat it for any of several.
    ///
    /// # Panics
    ///
    /// If that call cannot go wrong in this way, so that the fault could never fire.
    #[track_caller]
    pub fn on(mut self, call: Call) -> Self {
        let can = self.like.is_none_or(|kind| super::injector::kinds(call, true, 2).has(kind));
        assert!(
            can,
            "{call:?} never has this fault. Choose another call, or use `Fault::error`, which strikes any"
        );
        self.calls.push(call);
        self
    }

    /// Strikes only paths that `glob` matches, from the root. Repeat it for any of several.
    ///
    /// A `*` also matches `/`, and a directory covers all that is in it, but `.` is the root alone. An
    /// open file goes by its present name, and a rename or a link by both of its names.
    ///
    /// # Panics
    ///
    /// If `glob` is malformed.
    #[track_caller]
    #[allow(clippy::panic, reason = "a fault that cannot fire would let a test pass")]
    pub fn path(mut self, glob: &str) -> Self {
        let glob = if glob == "." { "" } else { glob };
        match Globs::new([&glob.to_owned()]) {
            Ok(globs) => self.paths.push(globs),
            Err(error) => panic!("{error}"),
        }
        self
    }

    /// Spares the calls before the `n`th that it could strike, counting from 1.
    ///
    /// # Panics
    ///
    /// If `n` is 0.
    #[track_caller]
    pub fn nth(self, n: u64) -> Self {
        assert!(n > 0, "calls are counted from 1");
        Self { first: n, ..self }
    }

    /// Strikes each call only with this probability, drawn from the filesystem's [seed](crate::SimFs::with_seed).
    ///
    /// # Panics
    ///
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn chance(self, probability: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&probability),
            "a probability is from 0 to 1, and this is {probability}"
        );
        Self { chance: probability, ..self }
    }

    /// Goes on striking after the first time, until it is [lifted](Injection::lift).
    pub fn lasting(self) -> Self {
        Self { lasting: true, ..self }
    }
}

/// A fault that has been injected. Dropping this leaves it armed.
#[derive(Clone, Debug)]
pub struct Injection(pub(super) Arc<Progress>);

#[derive(Debug, Default)]
pub(super) struct Progress {
    pub(super) fired: AtomicU64,
    pub(super) is_over: AtomicBool,
}

impl Injection {
    /// How many calls it has struck. Assert on this: a fault that never fired has tested nothing.
    pub fn fired(&self) -> u64 {
        self.0.fired.load(Ordering::SeqCst)
    }

    /// Makes it strike no more.
    pub fn lift(&self) {
        self.0.is_over.store(true, Ordering::SeqCst);
    }
}
