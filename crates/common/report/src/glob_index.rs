//! Parses the globs that select tests and gates by name, and indexes many globs by their literal
//! prefix so that a lookup tries only a few.

use std::collections::{BTreeMap, HashMap};

use globset::{Glob, GlobBuilder};

/// The characters that start special syntax in a glob.
pub(crate) const WILDCARDS: [char; 5] = ['*', '?', '[', '{', '\\'];

/// Parses a glob for the names of tests or gates. It ignores case, and `*` also matches `/`.
pub fn name_glob(text: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(text).case_insensitive(true).build()
}

/// An index over a list of globs. It maps each literal prefix (the text before the first wildcard)
/// to positions in the list, grouped by prefix length.
#[derive(Default)]
pub struct GlobIndex(BTreeMap<usize, HashMap<Vec<u8>, Vec<usize>>>);

impl GlobIndex {
    /// Indexes `globs`.
    pub fn new<'a>(globs: impl IntoIterator<Item = &'a str>) -> Self {
        let mut index = Self::default();
        for (position, glob) in globs.into_iter().enumerate() {
            let prefix = glob.split(WILDCARDS).next().unwrap_or(glob).to_ascii_lowercase();
            let same_length = index.0.entry(prefix.len()).or_default();
            same_length.entry(prefix.into()).or_default().push(position);
        }
        index
    }

    /// Returns the sorted positions of the globs whose prefix matches `text`, ignoring ASCII case.
    pub fn candidates(&self, text: &str) -> Vec<usize> {
        let text = text.as_bytes().to_ascii_lowercase();
        let lengths = self.0.range(..=text.len());
        let found = lengths.filter_map(|(&length, index)| index.get(&text[..length]));
        let mut positions: Vec<usize> = found.flatten().copied().collect();
        positions.sort_unstable();
        positions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_are_the_globs_whose_prefix_starts_the_text() {
        let index =
            GlobIndex::new(["a/é", "A/*", "b/*", "*", "a/é/more", "a/[eé]", "a\\/é", "a/é"]);
        assert_eq!(index.candidates("a/é"), [0, 1, 3, 5, 6, 7]);
        assert_eq!(index.candidates("B/"), [2, 3]);
    }
}
