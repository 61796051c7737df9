//! Cases that any implementation of [`Fs`] can run, to show that it keeps the trait's promises.
//!
//! Some cases need a crash or a fault. Without a way to cause one they are unsupported, which is
//! never a pass. A backend whose [`Contract`](crate::Contract) is stronger than POSIX fails unless
//! it can crash and prove that. One that does not make the claim must be seen to lose what was not
//! synced, or code that is tested on it would pass where a real disk fails it.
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
//! | `rename/`, `replace/`, `unlink/` | Names move, are replaced and go; a publish that fails leaves the old file |
//! | `dir-sync/` | A synced create, rename or removal outlives a crash, and a failed sync is reported |
//! | `crash/` | Synced bytes outlive a crash, and a replaced file is old or new |
//! | `observe/` | What could not be seen is never said to be absent |
//! | `contract/` | Names and writes are as durable as is claimed, and no more |
//!
//! An id keeps its meaning. Later releases may add cases.

mod bench;
mod crashes;
mod failures;
mod files;
mod names;
mod results;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use self::bench::{Bench, Stop};
pub use self::results::{Case, Results, Status};
use crate::{Call, Fs};

type Fresh<'a, F> = Box<dyn Fn() -> io::Result<(F, PathBuf)> + 'a>;
type CrashHook<'a, F> = Box<dyn Fn(&F, u64) -> io::Result<F> + 'a>;
type FailHook<'a, F> = Box<dyn Fn(&F, Call, &Path, io::ErrorKind) -> io::Result<()> + 'a>;

/// A case's id, and the case.
type Entry<F> = (&'static str, fn(&Bench<'_, F>) -> Result<(), Stop>);

/// The cases, and the means to run them on one backend.
#[must_use = "nothing is tested until `run` is called"]
pub struct Suite<'a, F> {
    fresh: Fresh<'a, F>,
    crash: Option<CrashHook<'a, F>>,
    fail: Option<FailHook<'a, F>>,
    only: Vec<String>,
}

impl<'a, F: Fs> Suite<'a, F> {
    /// Each call of `fresh` gives a filesystem, and a directory in it that is empty and durable.
    /// The cases write nowhere else, and do not clean up.
    pub fn new(fresh: impl Fn() -> io::Result<(F, PathBuf)> + 'a) -> Self {
        Self { fresh: Box::new(fresh), crash: None, fail: None, only: Vec::new() }
    }

    /// Says how to cut the power: `crash` gives the filesystem as it is found afterwards.
    ///
    /// Its number runs from 0 to 63, and should vary what is lost. The old filesystem is not used again.
    pub fn crash_with(self, crash: impl Fn(&F, u64) -> io::Result<F> + 'a) -> Self {
        Self { crash: Some(Box::new(crash)), ..self }
    }

    /// Says how to inject a fault: `fail` makes the next such call on the path fail with that kind of
    /// error, beneath your implementation. The path of a rename is where it leads.
    ///
    /// It returns [`io::ErrorKind::Unsupported`] for what it cannot do.
    pub fn fail_with(
        self,
        fail: impl Fn(&F, Call, &Path, io::ErrorKind) -> io::Result<()> + 'a,
    ) -> Self {
        Self { fail: Some(Box::new(fail)), ..self }
    }

    /// Runs only the cases whose ids begin with `prefix`. It may be repeated.
    pub fn only(mut self, prefix: impl Into<String>) -> Self {
        self.only.push(prefix.into());
        self
    }

    /// Runs the cases.
    ///
    /// # Panics
    ///
    /// If a prefix that was given to [`only`](Self::only) begins no id.
    #[track_caller]
    pub fn run(&self) -> Results {
        let all: Vec<Entry<F>> =
            [files::cases(), names::cases(), crashes::cases(), failures::cases()].concat();
        for prefix in &self.only {
            let ids: Vec<&str> = all.iter().map(|(id, _)| *id).collect();
            assert!(
                ids.iter().any(|id| id.starts_with(prefix)),
                "no case begins with {prefix:?}. They are {}",
                ids.join(", ")
            );
        }
        let is_chosen = |id: &str| {
            self.only.is_empty() || self.only.iter().any(|prefix| id.starts_with(prefix))
        };
        Results(
            all.into_iter().filter(|(id, _)| is_chosen(id)).map(|case| self.judge(case)).collect(),
        )
    }

    fn judge(&self, (id, case): Entry<F>) -> Case {
        let (status, message) = match catch_unwind(AssertUnwindSafe(|| case(&Bench::new(self)?))) {
            Ok(Ok(())) => (Status::Pass, String::new()),
            Ok(Err(Stop::Unsupported(why))) => (Status::Unsupported, why),
            Ok(Err(Stop::Fail(why))) => (Status::Fail, why),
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
