//! The three manifests of known failures. Each is a glob a line, under a comment that cites its reason.

use std::path::PathBuf;

use brownout_report::Stems;
use globset::GlobMatcher;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::selection::glob;

/// What each manifest is called in the summary, in the order in which they claim a file.
pub(super) const BUCKETS: [&str; 3] = [
    "expected fails (unsupported surface)",
    "blocked fails (depends on unsupported helper)",
    "caller-identity fails (uid/gid/sticky/lchmod semantics gap)",
];

/// Words that say that a file fails, and not why.
const UNINFORMATIVE: &str = "a all already also always an and are baseline before ci did do does fail \
    failed failing fails failure failures file files fixme has have here in is it on our pjdfstest \
    run still test tests that the these they this todo too was were";

pub(super) struct Entry {
    pub(super) bucket: usize,
    pub(super) text: String,
    pub(super) glob: GlobMatcher,
    pub(super) citation: String,
    /// Such as `expected_fail.txt:21`.
    pub(super) place: String,
}

/// The text of one manifest.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Source {
    pub(super) bucket: usize,
    pub(super) name: String,
    pub(super) text: String,
}

pub(super) struct Manifests {
    pub(super) sources: Vec<Source>,
    pub(super) entries: Vec<Entry>,
    stems: Stems,
}

impl Manifests {
    pub(super) fn load(paths: &[Option<PathBuf>; 3]) -> Result<Self, Error> {
        let given =
            paths.iter().enumerate().filter_map(|(bucket, path)| Some((bucket, path.as_ref()?)));
        let sources = given.map(|(bucket, path)| {
            let name = path.to_string_lossy().into_owned();
            Ok(Source { bucket, name, text: brownout_report::read_text(path)? })
        });
        Self::parse(sources.collect::<Result<_, Error>>()?)
    }

    pub(super) fn parse(sources: Vec<Source>) -> Result<Self, Error> {
        let mut entries = Vec::new();
        for Source { bucket, name, text } in &sources {
            let flawed = |(line, cause)| Error::Manifest { path: name.into(), line, cause };
            entries.extend(parse(text, bucket % BUCKETS.len(), name).map_err(flawed)?);
        }
        Ok(Self::new(sources, entries))
    }

    pub(super) fn new(sources: Vec<Source>, entries: Vec<Entry>) -> Self {
        let stems = Stems::new(entries.iter().map(|entry| entry.text.as_str()));
        Self { sources, entries, stems }
    }

    /// The positions of the entries that name `id`.
    pub(super) fn naming(&self, id: &str) -> impl Iterator<Item = usize> {
        self.stems.candidates(id).into_iter().filter(move |&at| self.entries[at].glob.is_match(id))
    }

    /// The entry that claims `id`.
    pub(super) fn claim(&self, id: &str) -> Option<&Entry> {
        self.naming(id).next().map(|at| &self.entries[at])
    }
}

/// Whether `comment` says more than which file fails.
fn gives_cause(comment: &str) -> bool {
    let is_file_name = |token: &&str| token.contains('/') && token.contains(".t");
    let prose = comment.split_whitespace().filter(|token| !is_file_name(token));
    let mut words = prose.flat_map(|token| token.split(|letter: char| !letter.is_alphanumeric()));
    words.any(|word| {
        !word.is_empty() && !UNINFORMATIVE.split(' ').any(|known| known.eq_ignore_ascii_case(word))
    })
}

/// An error has the number of its line.
pub(super) fn parse(text: &str, bucket: usize, name: &str) -> Result<Vec<Entry>, (usize, String)> {
    let (mut entries, mut citation, mut is_after_glob) = (Vec::new(), Vec::new(), false);
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if line.contains('\r') {
            let cause = "its lines end in CR alone. Save it with LF or CRLF";
            return Err((number, cause.to_owned()));
        }
        let (pattern, comment) = line
            .split_once('#')
            .map_or((line, ""), |(pattern, comment)| (pattern.trim(), comment.trim()));
        // A rule of dashes says nothing.
        let is_citation = pattern.is_empty() && comment.contains(char::is_alphanumeric);
        if line.is_empty() || (is_citation && is_after_glob) {
            (citation, is_after_glob) = (Vec::new(), false);
        }
        citation.extend(is_citation.then_some(comment));
        if pattern.is_empty() {
            continue;
        }
        if citation.is_empty() {
            return Err((
                number,
                format!(
                    "{pattern:?} has no citation. Put a # comment above it, with no blank line between, that names the pjdfstest file and the reason"
                ),
            ));
        }
        if !citation.iter().any(|comment| gives_cause(comment)) {
            let cause = format!(
                "the comment above {pattern:?} says only that it fails. Say what the pjdfstest \
                 file needs that the filesystem lacks"
            );
            return Err((number, cause));
        }
        let glob = glob(pattern)
            .map_err(|error| (number, format!("{error}. Correct the glob")))?
            .compile_matcher();
        entries.push(Entry {
            bucket,
            text: pattern.to_owned(),
            glob,
            citation: citation.join(" "),
            place: format!("{name}:{number}"),
        });
        is_after_glob = true;
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_cites_every_glob_up_to_the_next_blank_line() {
        let entries = parse("# ---\r\n# no links\r\n# at all\r\n# ---\r\nlink/*\r\n  Symlink/00.t # too\r\n# no pipes\r\nmkfifo/*\r\n", 0, "m").ok().unwrap();
        let cited: Vec<(&str, &str)> =
            entries.iter().map(|entry| (entry.citation.as_str(), entry.place.as_str())).collect();
        assert_eq!(
            cited,
            [("no links at all", "m:5"), ("no links at all", "m:6"), ("no pipes", "m:8")]
        );
        assert!(entries[1].glob.is_match("symlink/00.t"));
        for (text, line) in [
            ("link/*", 1),
            ("# why\n\nlink/*", 3),
            ("# why\na\n \nb", 4),
            ("# ----\nlink/*", 2),
            ("a # why", 1),
            ("# It failed in the baseline.\nlink/*", 2),
            ("# tests/link/00.t: fails too\nlink/00.t", 2),
            ("# why\rlink/*\r", 1),
            ("# why\n[", 2),
        ] {
            assert_eq!(parse(text, 0, "m").err().unwrap().0, line, "{text}");
        }
    }

    #[test]
    fn the_released_sample_means_the_same() {
        let entries = parse(&brownout_testkit::sample("expected-fail.txt"), 0, "m").ok().unwrap();
        let names = |file: &str| entries.iter().any(|entry| entry.glob.is_match(file));
        assert_eq!(["chflags/00.t", "link/02.t", "link/03.t"].map(names), [true, true, false]);
    }
}
