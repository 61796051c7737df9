//! The user's patterns, for paths and for printed lines.

use brownout_model::TreePath;
use globset::{Candidate, GlobBuilder, GlobSet};

use crate::Error;

/// Any of some globs, in which `*` also matches `/`.
#[derive(Clone, Debug)]
pub struct Globs(GlobSet);

impl Globs {
    /// Globs for paths in the data directory.
    pub fn new<'a>(globs: impl IntoIterator<Item = &'a String>) -> Result<Self, Error> {
        Self::of(globs.into_iter().map(|glob| glob.trim_start_matches("./").trim_matches('/')))
    }

    pub(crate) fn for_lines(glob: &str) -> Result<Self, Error> {
        Self::of([glob.trim()].into_iter())
    }

    fn of<'a>(globs: impl Iterator<Item = &'a str>) -> Result<Self, Error> {
        let globs = globs.map(|glob| GlobBuilder::new(glob).backslash_escape(true).build());
        Ok(Self(GlobSet::new(globs.collect::<Result<Vec<_>, _>>()?)?))
    }

    /// Whether they match all of `text`.
    pub fn match_text(&self, text: &[u8]) -> bool {
        self.0.is_match_candidate(&Candidate::from_bytes(text))
    }

    /// Whether they match `path` or a directory above it.
    pub fn cover(&self, path: &TreePath) -> bool {
        let path = path.as_bytes();
        let ends = (1..=path.len()).filter(|&end| path.get(end).is_none_or(|&byte| byte == b'/'));
        !self.0.is_empty() && ends.map(|end| &path[..end]).any(|path| self.match_text(path))
    }
}
