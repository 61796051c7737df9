//! The fixture and the assertions that the conformance cases use.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::panic::Location;
use std::path::PathBuf;

use super::Suite;
use crate::{Call, Fs};

/// How many different crashes a case tries.
const CRASHES_PER_CASE: u64 = 64;

pub(super) type CaseResult<T = ()> = Result<T, CaseError>;

/// Why a conformance case did not pass.
pub(super) enum CaseError {
    Fail(String),
    Unsupported(String),
}

impl CaseError {
    pub(super) fn unsupported(why: &str) -> Self {
        Self::Unsupported(why.to_owned())
    }
}

impl From<io::Error> for CaseError {
    #[track_caller]
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::Unsupported => Self::Unsupported(error.to_string()),
            _ => Self::Fail(format!(
                "a call that should succeed failed, at {}: {error}",
                Location::caller()
            )),
        }
    }
}

pub(super) fn expect_eq<U: Debug>(
    what: &str,
    found: impl PartialEq<U> + Debug,
    wanted: U,
) -> CaseResult {
    if found == wanted {
        return Ok(());
    }
    Err(CaseError::Fail(format!("{what}: expected {wanted:?}, got {found:?}")))
}

/// Fails the case unless `result` is an error, of any kind.
pub(super) fn expect_failure(what: &str, result: io::Result<()>) -> CaseResult {
    expect_eq(what, result.is_err(), true)
}

/// Fails the case unless `result` is an error of this `kind`.
pub(super) fn expect_error<T>(what: &str, result: io::Result<T>, kind: ErrorKind) -> CaseResult {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Err(error.into()),
        result => expect_eq(what, result.map(drop).map_err(|error| error.kind()), Err(kind)),
    }
}

/// A fresh filesystem for one conformance case, and the directory that the case may use.
pub(super) struct Fixture<'a, F> {
    pub(super) fs: F,
    dir: PathBuf,
    suite: &'a Suite<'a, F>,
}

impl<'a, F: Fs> Fixture<'a, F> {
    pub(super) fn new(suite: &'a Suite<'a, F>) -> CaseResult<Self> {
        let fresh = (suite.fresh)()
            .map_err(|error| CaseError::Fail(format!("cannot create a fresh filesystem: {error}")));
        fresh.map(|(fs, dir)| Self { fs, dir, suite })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub(super) fn publish(&self, name: &str, text: &str) -> io::Result<()> {
        self.fs.publish(self.path(name), text)
    }

    pub(super) fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.fs.rename(self.path(from), self.path(to))
    }

    pub(super) fn require_dir_sync(&self) -> CaseResult {
        if self.fs.contract().syncs_directories {
            return Ok(());
        }
        Err(CaseError::unsupported("the backend's contract has no directory sync"))
    }

    /// The contents of the file `name`, or `None` if it does not exist.
    pub(super) fn text(&self, name: &str) -> io::Result<Option<String>> {
        match self.fs.read(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(String::from_utf8_lossy(&bytes?).into_owned())),
        }
    }

    pub(super) fn expect_contents(&self, name: &str, wanted: Option<&str>) -> CaseResult {
        expect_eq(&format!("the file {name}"), self.text(name)?.as_deref(), wanted)
    }

    /// The sorted names in the case's directory.
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let entries = self.fs.read_dir(self.path("."))?;
        let mut names: Vec<String> =
            entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// Makes the next `call` on `name` fail.
    pub(super) fn fail_next(&self, call: Call, name: &str, kind: ErrorKind) -> CaseResult {
        let Some(hook) = &self.suite.fail else {
            return Err(CaseError::unsupported("the suite has no `fail_with` hook"));
        };
        let path = if name.is_empty() { self.dir.clone() } else { self.path(name) };
        Ok(hook(&self.fs, call, &path, kind)?)
    }

    /// For each of many crashes: runs `act` on a fresh filesystem, crashes it, and returns what
    /// `inspect` finds afterwards.
    pub(super) fn after_crashes<T>(
        &self,
        act: impl Fn(&Self) -> io::Result<()>,
        inspect: impl Fn(&Self) -> CaseResult<T>,
    ) -> CaseResult<Vec<T>> {
        let Some(crash) = &self.suite.crash else {
            return Err(CaseError::unsupported("the suite has no `crash_with` hook"));
        };
        let once = |number: u64| {
            let before = Self::new(self.suite)?;
            act(&before)?;
            let fs = crash(&before.fs, number)?;
            match inspect(&Self { fs, dir: before.dir.clone(), suite: self.suite }) {
                Err(CaseError::Fail(why)) => {
                    Err(CaseError::Fail(format!("after crash {number}, {why}")))
                }
                seen => seen,
            }
        };
        (0..CRASHES_PER_CASE).map(once).collect()
    }
}
