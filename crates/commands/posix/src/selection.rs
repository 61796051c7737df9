//! `--include` and `--exclude`.

use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

/// Globs of ids. A `*` also matches a slash, and letter case does not matter.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    /// If there are any, only what one matches is selected.
    pub include: Vec<String>,
    /// What one matches is not selected, whatever else matches it.
    pub exclude: Vec<String>,
}

/// Why something is not selected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Omission {
    NotIncluded,
    Excluded,
}

pub(crate) struct Filter([GlobSet; 2]);

pub(crate) fn glob(text: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(text).case_insensitive(true).build()
}

impl Selection {
    pub(crate) fn filter(&self) -> Result<Filter, globset::Error> {
        let set = |globs: &[String]| {
            let mut set = GlobSetBuilder::new();
            for text in globs {
                set.add(glob(text)?);
            }
            set.build()
        };
        Ok(Filter([set(&self.include)?, set(&self.exclude)?]))
    }

    /// The globs of `--include` that match none of `ids`. Each is likely to be a slip.
    pub(crate) fn idle<'a>(&'a self, ids: &[&str]) -> Vec<&'a String> {
        let is_idle = |text: &&String| {
            glob(text)
                .map(|glob| glob.compile_matcher())
                .is_ok_and(|glob| !ids.iter().any(|id| glob.is_match(id)))
        };
        self.include.iter().filter(is_idle).collect()
    }

    /// Warns of each such glob.
    pub(crate) fn warn_of_idle(&self, ids: &[&str], run: &brownout_report::Run) {
        for glob in self.idle(ids) {
            let message =
                format!("--include {glob:?} matches nothing. Correct it, or leave it out");
            run.check(brownout_base::Check::warning(
                format!("selection/idle/{glob}"),
                brownout_base::WarningKind::StaleEntry,
                message,
            ));
        }
    }
}

impl Filter {
    pub(crate) fn omits(&self, id: &str) -> Option<Omission> {
        let [include, exclude] = &self.0;
        if !include.is_empty() && !include.is_match(id) {
            return Some(Omission::NotIncluded);
        }
        exclude.is_match(id).then_some(Omission::Excluded)
    }
}
