//! What a case works with.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::panic::Location;
use std::path::PathBuf;

use super::Suite;
use crate::{Call, Fs};

/// How many crashes a case tries.
const CRASHES: u64 = 64;

/// Why a case did not pass.
pub(super) enum Stop {
    Fail(String),
    Unsupported(String),
}

impl From<io::Error> for Stop {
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

pub(super) fn same<T: PartialEq<U> + Debug, U: Debug>(
    what: &str,
    found: T,
    wanted: U,
) -> Result<(), Stop> {
    if found == wanted {
        Ok(())
    } else {
        Err(Stop::Fail(format!("{what}: expected {wanted:?}, got {found:?}")))
    }
}

/// Requires `result` to be an error of this `kind`.
pub(super) fn fails<T>(what: &str, result: io::Result<T>, kind: ErrorKind) -> Result<(), Stop> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Err(error.into()),
        result => same(what, result.map(drop).map_err(|error| error.kind()), Err(kind)),
    }
}

/// One filesystem, and the directory that a case may use.
pub(super) struct Bench<'a, F> {
    pub(super) fs: F,
    dir: PathBuf,
    suite: &'a Suite<'a, F>,
}

impl<'a, F: Fs> Bench<'a, F> {
    pub(super) fn new(suite: &'a Suite<'a, F>) -> Result<Self, Stop> {
        let fresh = (suite.fresh)()
            .map_err(|error| Stop::Fail(format!("there is no fresh filesystem: {error}")));
        fresh.map(|(fs, dir)| Self { fs, dir, suite })
    }

    pub(super) fn at(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// What the file `name` holds, if it is present.
    pub(super) fn text(&self, name: &str) -> io::Result<Option<String>> {
        match self.fs.read(self.at(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(String::from_utf8_lossy(&bytes?).into_owned())),
        }
    }

    pub(super) fn holds(&self, name: &str, wanted: Option<&str>) -> Result<(), Stop> {
        same(&format!("the file {name}"), self.text(name)?.as_deref(), wanted)
    }

    /// The names in its directory, in order.
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let entries = self.fs.read_dir(self.at("."))?;
        let mut names: Vec<String> =
            entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// Makes the next `call` on `name` fail.
    pub(super) fn fail(&self, call: Call, name: &str, kind: ErrorKind) -> Result<(), Stop> {
        let hook = self
            .suite
            .fail
            .as_ref()
            .ok_or_else(|| Stop::Unsupported("there is no way to inject a fault".to_owned()))?;
        let path = if name.is_empty() { self.dir.clone() } else { self.at(name) };
        Ok(hook(&self.fs, call, &path, kind)?)
    }

    /// What `look` sees after each of many crashes. Every one is of a fresh filesystem, after `act`.
    pub(super) fn after_crashes<T>(
        &self,
        act: impl Fn(&Self) -> io::Result<()>,
        look: impl Fn(&Self) -> Result<T, Stop>,
    ) -> Result<Vec<T>, Stop> {
        let crash = self
            .suite
            .crash
            .as_ref()
            .ok_or_else(|| Stop::Unsupported("there is no way to crash".to_owned()))?;
        let once = |number: u64| {
            let before = Self::new(self.suite)?;
            act(&before)?;
            match look(&Self {
                fs: crash(&before.fs, number)?,
                dir: before.dir.clone(),
                suite: self.suite,
            }) {
                Err(Stop::Fail(why)) => Err(Stop::Fail(format!("after crash {number}, {why}"))),
                seen => seen,
            }
        };
        (0..CRASHES).map(once).collect()
    }
}
