//! Test cases that verify that an implementation of [`Fs`] behaves as the trait documents.
//!
//! Some cases need a crash or a fault. If you give the suite no way to cause one, they are reported
//! as unsupported, which is not a pass. A backend whose [`Contract`](crate::Contract) is stronger
//! than POSIX fails unless crashes prove its claim. A backend that makes no such claim must lose
//! unsynced changes in some crash. Otherwise code that is tested on it would pass, and then fail on
//! a real disk.
//!
//! ```
//! use brownout_sim::RealFs;
//! use brownout_sim::conformance::{Status, Suite};
//!
//! let scratch = tempfile::tempdir()?;
//! let results = Suite::new(|| Ok((RealFs, tempfile::tempdir_in(&scratch)?.keep()))).run();
//! results.assert_no_failure();
//! assert_eq!(results.status("rename/moves"), Some(Status::Pass));
//! assert_eq!(results.status("dir-sync/keeps-rename"), Some(Status::Unsupported));
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! | Ids | What they require |
//! |---|---|
//! | `file/`, `lock/`, `listing/`, `link/` | Reads, writes, sizes, locks, listings and links work as in `std::fs` |
//! | `rename/`, `replace/`, `unlink/` | Files can be renamed, replaced and removed, and a failed publish leaves the old file |
//! | `dir-sync/` | A synced create, rename or removal survives a crash, and a failed sync is reported |
//! | `crash/` | Synced data survives a crash, and a replaced file is either old or new |
//! | `observe/` | An error in looking up a file is never reported as "not found" |
//! | `contract/` | Names and writes are exactly as durable as the contract claims |
//!
//! A case's id never changes its meaning. Later releases may add cases.

mod crashes;
mod failures;
mod files;
mod fixture;
mod names;
mod results;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use self::fixture::{CaseError, CaseResult, Fixture};
pub use self::results::{Case, Results, Status};
use crate::{Call, Fs};

type FreshHook<'a, F> = Box<dyn Fn() -> io::Result<(F, PathBuf)> + 'a>;
type CrashHook<'a, F> = Box<dyn Fn(&F, u64) -> io::Result<F> + 'a>;
type InjectFaultHook<'a, F> = Box<dyn Fn(&F, Call, &Path, io::ErrorKind) -> io::Result<()> + 'a>;

/// A conformance case: its id, and the function that runs it.
type CaseFn<F> = (&'static str, fn(&Fixture<'_, F>) -> CaseResult);

/// The conformance cases, with the hooks that run them on one backend.
#[must_use = "nothing is tested until `run` is called"]
pub struct Suite<'a, F> {
    fresh: FreshHook<'a, F>,
    crash: Option<CrashHook<'a, F>>,
    fail: Option<InjectFaultHook<'a, F>>,
    only: Vec<String>,
}

impl<'a, F: Fs> Suite<'a, F> {
    /// Creates a suite. Each call of `fresh` must return a filesystem, and an empty, durable
    /// directory in it. The cases write only in that directory, and do not clean up.
    pub fn new(fresh: impl Fn() -> io::Result<(F, PathBuf)> + 'a) -> Self {
        Self { fresh: Box::new(fresh), crash: None, fail: None, only: Vec::new() }
    }

    /// Sets how to simulate a power loss: `crash` returns the filesystem as it is found afterwards.
    ///
    /// The second argument of `crash` runs from 0 to 63, and should vary what is lost. The old
    /// filesystem is not used again.
    pub fn crash_with(self, crash: impl Fn(&F, u64) -> io::Result<F> + 'a) -> Self {
        Self { crash: Some(Box::new(crash)), ..self }
    }

    /// Sets how to inject a fault: `fail` must make the next such call on the path fail with that
    /// kind of error, in the layer below your implementation. For a rename, the path is the
    /// destination.
    ///
    /// `fail` should return [`io::ErrorKind::Unsupported`] for a fault that it cannot inject.
    pub fn fail_with(
        self,
        fail: impl Fn(&F, Call, &Path, io::ErrorKind) -> io::Result<()> + 'a,
    ) -> Self {
        Self { fail: Some(Box::new(fail)), ..self }
    }

    /// Runs only the cases whose ids begin with `prefix`. Call this several times to add more
    /// prefixes.
    pub fn only(mut self, prefix: impl Into<String>) -> Self {
        self.only.push(prefix.into());
        self
    }

    /// Runs the cases.
    ///
    /// # Panics
    ///
    /// If a prefix given to [`only`](Self::only) matches no case.
    #[track_caller]
    pub fn run(&self) -> Results {
        let all: Vec<CaseFn<F>> =
            [files::cases(), names::cases(), crashes::cases(), failures::cases()].concat();
        let ids: Vec<&str> = all.iter().map(|(id, _)| *id).collect();
        for prefix in &self.only {
            let is_known = ids.iter().any(|id| id.starts_with(prefix));
            assert!(is_known, "no case begins with {prefix:?}. The ids are {}", ids.join(", "));
        }
        let is_chosen = |(id, _): &CaseFn<F>| {
            self.only.is_empty() || self.only.iter().any(|prefix| id.starts_with(prefix))
        };
        Results(all.into_iter().filter(is_chosen).map(|case| self.run_case(case)).collect())
    }

    fn run_case(&self, (id, case): CaseFn<F>) -> Case {
        let (status, message) = match catch_unwind(AssertUnwindSafe(|| case(&Fixture::new(self)?)))
        {
            Ok(Ok(())) => (Status::Pass, String::new()),
            Ok(Err(CaseError::Unsupported(why))) => (Status::Unsupported, why),
            Ok(Err(CaseError::Fail(why))) => (Status::Fail, why),
            Err(_) => (Status::Fail, "the backend panicked".to_owned()),
        };
        Case { id, status, message }
    }
}

impl<F> fmt::Debug for Suite<'_, F> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Suite").field("only", &self.only).finish_non_exhaustive()
    }
}
