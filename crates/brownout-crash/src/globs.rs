//! The user's patterns, for paths and for printed lines.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use brownout_model::TreePath;
use globset::{Glob, GlobSet};

use crate::Error;

/// Any of some globs, in which `*` also matches `/`.
#[derive(Clone, Debug)]
pub(crate) struct Globs(GlobSet);

impl Globs {
    pub(crate) fn new<'a>(globs: impl IntoIterator<Item = &'a String>) -> Result<Self, Error> {
        let globs = globs
            .into_iter()
            .map(|glob| Glob::new(glob.trim_start_matches("./").trim_end_matches('/')));
        Ok(Self(GlobSet::new(globs.collect::<Result<Vec<Glob>, _>>()?)?))
    }

    pub(crate) fn for_lines(glob: &str) -> Result<Self, Error> {
        Ok(Self(GlobSet::new([Glob::new(glob.trim())?])?))
    }

    pub(crate) fn match_text(&self, text: &[u8]) -> bool {
        self.0.is_match(OsStr::from_bytes(text))
    }

    /// Whether they match `path` or a directory above it.
    pub(crate) fn cover(&self, path: &TreePath) -> bool {
        let lineage = Path::new(OsStr::from_bytes(path.as_bytes())).ancestors();
        !self.0.is_empty()
            && lineage.filter(|path| !path.as_os_str().is_empty()).any(|path| self.0.is_match(path))
    }
}
