//! Selects cases and test files by `--include` and `--exclude`.

use brownout_base::{Check, WarningKind};
use brownout_report::{Run, name_glob};
use globset::{GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

/// The `--include` and `--exclude` globs. A `*` also matches a slash, and case is ignored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IdSelection {
    /// An id is selected only if one of these globs matches it. An empty list selects every id.
    pub include: Vec<String>,
    /// An id that one of these globs matches is never selected.
    pub exclude: Vec<String>,
}

/// Why an id is not selected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SkipReason {
    NotIncluded,
    Excluded,
}

/// The compiled include and exclude globs of an [`IdSelection`].
pub(crate) struct IdFilter([GlobSet; 2]);

impl IdSelection {
    pub(crate) fn filter(&self) -> Result<IdFilter, globset::Error> {
        let set = |globs: &[String]| {
            let mut set = GlobSetBuilder::new();
            for text in globs {
                set.add(name_glob(text)?);
            }
            set.build()
        };
        Ok(IdFilter([set(&self.include)?, set(&self.exclude)?]))
    }

    /// Warns about each `--include` glob that matches none of `ids`.
    pub(crate) fn warn_unmatched(&self, ids: &[&str], run: &Run) {
        for text in &self.include {
            let glob = name_glob(text).map(|glob| glob.compile_matcher());
            if glob.is_ok_and(|glob| !ids.iter().any(|id| glob.is_match(id))) {
                let id = format!("selection/idle/{text}");
                let message = format!("--include {text:?} matches nothing. Correct or remove it");
                run.check(Check::warning(id, WarningKind::StaleEntry, message));
            }
        }
    }
}

impl IdFilter {
    pub(crate) fn skip_reason(&self, id: &str) -> Option<SkipReason> {
        let [include, exclude] = &self.0;
        if !include.is_empty() && !include.is_match(id) {
            return Some(SkipReason::NotIncluded);
        }
        exclude.is_match(id).then_some(SkipReason::Excluded)
    }
}
