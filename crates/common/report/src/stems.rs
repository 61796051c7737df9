//! An index of globs by the text before their first wildcard, so that few of many need be tried.

use std::collections::{BTreeMap, HashMap};

/// What has a meaning in a glob.
pub(crate) const WILDCARDS: [char; 5] = ['*', '?', '[', '{', '\\'];

/// The positions of globs in a list, by the length of their stems and then by stem.
#[derive(Default)]
pub struct Stems(BTreeMap<usize, HashMap<Vec<u8>, Vec<usize>>>);

impl Stems {
    /// Indexes `globs`.
    pub fn new<'a>(globs: impl IntoIterator<Item = &'a str>) -> Self {
        let mut stems = Self::default();
        for (position, glob) in globs.into_iter().enumerate() {
            let stem = glob.split(WILDCARDS).next().unwrap_or(glob).to_ascii_lowercase();
            stems.0.entry(stem.len()).or_default().entry(stem.into()).or_default().push(position);
        }
        stems
    }

    /// In order, the positions of all globs that may match `text`, in any letter case.
    pub fn candidates(&self, text: &str) -> Vec<usize> {
        let text = text.as_bytes().to_ascii_lowercase();
        let lengths = self.0.range(..=text.len());
        let found = lengths.filter_map(|(&length, stems)| stems.get(&text[..length]));
        let mut positions: Vec<usize> = found.flatten().copied().collect();
        positions.sort_unstable();
        positions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_candidates_are_those_whose_stems_begin_the_text() {
        let stems = Stems::new(["a/é", "A/*", "b/*", "*", "a/é/more", "a/[eé]", "a\\/é", "a/é"]);
        assert_eq!(stems.candidates("a/é"), [0, 1, 3, 5, 6, 7]);
        assert_eq!(stems.candidates("B/"), [2, 3]);
    }
}
