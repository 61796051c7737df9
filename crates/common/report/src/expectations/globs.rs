//! Matches ids against many globs in bounded memory.
//!
//! A compiled glob takes about 10 KiB. So a glob is compiled only for an id that contains its
//! literal text, and only a limited number of compiled globs are kept.

use std::cell::RefCell;
use std::collections::HashMap;

use globset::{Glob, GlobMatcher};

use crate::glob_index::WILDCARDS;

const MAX_COMPILED: usize = 1024;

/// Recently used globs, compiled. The value is `None` for text that is not a valid glob.
#[derive(Default)]
pub(super) struct GlobCache(RefCell<HashMap<String, Option<GlobMatcher>>>);

impl GlobCache {
    /// Whether `glob` has a wildcard and matches `id`. An invalid glob matches nothing.
    pub(super) fn is_match(&self, glob: &str, id: &str) -> bool {
        if !glob.contains(WILDCARDS) || !literals(glob).all(|literal| id.contains(literal)) {
            return false;
        }
        let mut compiled = self.0.borrow_mut();
        if compiled.len() >= MAX_COMPILED && !compiled.contains_key(glob) {
            compiled.clear();
        }
        let compile = || Glob::new(glob).ok().map(|glob| glob.compile_matcher());
        let matcher = compiled.entry(glob.to_owned()).or_insert_with(compile);
        matcher.as_ref().is_some_and(|matcher| matcher.is_match(id))
    }
}

/// Pieces of text that every match of `glob` contains. It ignores the part of the glob from the
/// first class, alternative or escape to the last, and the slashes that `**` can absorb.
fn literals(glob: &str) -> impl Iterator<Item = &str> {
    let is_syntax = |character| matches!(character, '[' | ']' | '{' | '}' | '\\');
    let mut parts = glob.split(is_syntax);
    let ends = [parts.next(), parts.next_back()];
    let pieces = ends.into_iter().flatten().flat_map(|part| part.split(['*', '?']));
    pieces.map(|piece| piece.trim_matches('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_rejects_no_id_that_the_glob_matches() {
        let atoms = ["", "a", "b/", "*", "?", "**", "**/", "/**", "[!a]", "{a,b/}", r"\*", "/"];
        let ids = ["", "a", "b", "*", "aa", "a*", "b/", "b/a", "a/a", "b/b/a", "/", "a/"];
        let cache = GlobCache::default();
        for index in 0..atoms.len().pow(3) {
            let glob = [1, 12, 144].map(|place| atoms[index / place % 12]).concat();
            let reference = Glob::new(&glob).ok().filter(|_| glob.contains(WILDCARDS));
            let reference = reference.map(|glob| glob.compile_matcher());
            for id in ids {
                let expected = reference.as_ref().is_some_and(|glob| glob.is_match(id));
                assert_eq!(cache.is_match(&glob, id), expected, "{glob} on {id}");
            }
        }
    }

    #[test]
    fn only_plausible_globs_are_compiled_and_few_are_kept() {
        let cache = GlobCache::default();
        assert!(!cache.is_match("*/other/*", "crash/lost-write/f"));
        assert!(cache.0.borrow().is_empty());
        for number in 0..=MAX_COMPILED {
            assert!(cache.is_match(&format!("{number}/*"), &format!("{number}/f")));
        }
        assert!(cache.0.borrow().len() <= MAX_COMPILED);
    }
}
