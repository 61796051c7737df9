//! Matches the user's glob patterns against paths and against lines of output.

use brownout_model::TreePath;
use globset::{Candidate, GlobBuilder, GlobSet};

use crate::Result;

/// A set of globs that matches if any of them does. A `*` also matches `/`.
#[derive(Clone, Debug)]
pub struct GlobList(GlobSet);

impl GlobList {
    /// Globs for paths in the data directory.
    pub fn new<'a>(globs: impl IntoIterator<Item = &'a String>) -> Result<Self> {
        Self::build(globs.into_iter().map(|glob| glob.trim_start_matches("./").trim_matches('/')))
    }

    pub(crate) fn for_lines(glob: &str) -> Result<Self> {
        Self::build([glob.trim()].into_iter())
    }

    fn build<'a>(globs: impl Iterator<Item = &'a str>) -> Result<Self> {
        let globs = globs.map(|glob| GlobBuilder::new(glob).backslash_escape(true).build());
        Ok(Self(GlobSet::new(globs.collect::<Result<Vec<_>, _>>()?)?))
    }

    /// Whether any glob matches the whole of `text`.
    pub fn matches_text(&self, text: &[u8]) -> bool {
        self.0.is_match_candidate(&Candidate::from_bytes(text))
    }

    /// Whether any glob matches `path` or one of its parent directories. The directories above an
    /// extra directory do not count.
    pub fn matches_path(&self, path: &TreePath) -> bool {
        if path.is_in_extra_dir() {
            let shown = path.as_user_path();
            return self.matches_text(shown.strip_prefix(b"/").unwrap_or(&shown))
                || self.matches_path(&path.parent());
        }
        let path = path.as_bytes();
        let ends = (1..=path.len()).filter(|&end| path.get(end).is_none_or(|&byte| byte == b'/'));
        !self.0.is_empty() && ends.map(|end| &path[..end]).any(|path| self.matches_text(path))
    }
}
