//! Reads the three manifests of known pjdfstest failures. A manifest has one glob per line, below a
//! comment that gives the reason for the failure.

use std::path::PathBuf;

use brownout_report::{GlobIndex, name_glob};
use globset::GlobMatcher;
use serde::{Deserialize, Serialize};

use crate::Error;

/// The summary's heading for each manifest. A file that several manifests list belongs to the
/// first.
pub(super) const BUCKETS: [&str; 3] = [
    "expected fails (unsupported surface)",
    "blocked fails (depends on unsupported helper)",
    "caller-identity fails (uid/gid/sticky/lchmod semantics gap)",
];

/// A comment made only of these words says that a file fails, but not why.
const UNINFORMATIVE: &str = "a all already also always an and are baseline before ci did do does fail \
    failed failing fails failure failures file files fixme has have here in is it on our pjdfstest \
    run still test tests that the these they this todo too was were";

/// One glob in a manifest of known failures.
pub(super) struct KnownFailure {
    pub(super) bucket: usize,
    pub(super) text: String,
    pub(super) glob: GlobMatcher,
    /// The comment above the glob, which gives the reason.
    pub(super) reason: String,
    /// The entry's file and line, such as `expected_fail.txt:21`.
    pub(super) position: String,
}

/// The unparsed text of one manifest, as a shard stores it for `merge`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredManifest {
    pub(super) bucket: usize,
    pub(super) name: String,
    pub(super) text: String,
}

/// The entries of all the manifests of known failures.
pub(super) struct FailureManifests {
    pub(super) sources: Vec<StoredManifest>,
    pub(super) entries: Vec<KnownFailure>,
    index: GlobIndex,
}

impl FailureManifests {
    pub(super) fn load(paths: &[Option<PathBuf>; 3]) -> Result<Self, Error> {
        let mut sources = Vec::new();
        for (bucket, path) in paths.iter().enumerate() {
            let Some(path) = path else { continue };
            let name = path.to_string_lossy().into_owned();
            sources.push(StoredManifest { bucket, name, text: brownout_report::read_text(path)? });
        }
        Self::parse(sources)
    }

    pub(super) fn parse(sources: Vec<StoredManifest>) -> Result<Self, Error> {
        let mut entries = Vec::new();
        for StoredManifest { bucket, name, text } in &sources {
            let invalid = |(line, cause)| Error::Manifest { path: name.into(), line, cause };
            entries.extend(parse(text, bucket % BUCKETS.len(), name).map_err(invalid)?);
        }
        Ok(Self::new(sources, entries))
    }

    pub(super) fn new(sources: Vec<StoredManifest>, entries: Vec<KnownFailure>) -> Self {
        let index = GlobIndex::new(entries.iter().map(|entry| entry.text.as_str()));
        Self { sources, entries, index }
    }

    /// The indices of the entries that match the test file `id`.
    pub(super) fn matching(&self, id: &str) -> impl Iterator<Item = usize> {
        self.index.candidates(id).into_iter().filter(move |&at| self.entries[at].glob.is_match(id))
    }

    /// The first entry that matches the test file `id`.
    pub(super) fn first_match(&self, id: &str) -> Option<&KnownFailure> {
        self.matching(id).next().map(|at| &self.entries[at])
    }
}

/// Whether `comment` says more than which file fails.
fn gives_reason(comment: &str) -> bool {
    let is_file_name = |token: &&str| token.contains('/') && token.contains(".t");
    let prose = comment.split_whitespace().filter(|token| !is_file_name(token));
    let mut words = prose.flat_map(|token| token.split(|letter: char| !letter.is_alphanumeric()));
    words.any(|word| {
        !word.is_empty() && !UNINFORMATIVE.split(' ').any(|known| known.eq_ignore_ascii_case(word))
    })
}

/// Parses one manifest. An error comes with its line number.
pub(super) fn parse(
    text: &str,
    bucket: usize,
    name: &str,
) -> Result<Vec<KnownFailure>, (usize, String)> {
    let (mut entries, mut reason, mut is_after_glob) = (Vec::new(), Vec::new(), false);
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if line.contains('\r') {
            let cause = "the file uses CR line endings. Save it with LF or CRLF";
            return Err((number, cause.to_owned()));
        }
        let (pattern, comment) = line.split_once('#').unwrap_or((line, ""));
        let (pattern, comment) = (pattern.trim(), comment.trim());
        // A separator line of dashes is not a reason.
        let is_reason = pattern.is_empty() && comment.contains(char::is_alphanumeric);
        if line.is_empty() || (is_reason && is_after_glob) {
            (reason, is_after_glob) = (Vec::new(), false);
        }
        if is_reason {
            reason.push(comment);
        }
        if pattern.is_empty() {
            continue;
        }
        if reason.is_empty() {
            let advice = "Directly above it, add a # comment that says why the test file fails";
            return Err((number, format!("{pattern:?} has no reason. {advice}")));
        }
        if !reason.iter().any(|comment| gives_reason(comment)) {
            let cause = format!(
                "the comment above {pattern:?} says only that the test fails. Say what the test \
                 file needs that the filesystem lacks"
            );
            return Err((number, cause));
        }
        let glob =
            name_glob(pattern).map_err(|error| (number, format!("{error}. Correct the glob")))?;
        entries.push(KnownFailure {
            bucket,
            text: pattern.to_owned(),
            glob: glob.compile_matcher(),
            reason: reason.join(" "),
            position: format!("{name}:{number}"),
        });
        is_after_glob = true;
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_covers_every_glob_up_to_the_next_blank_line() {
        let entries = parse("# ---\r\n# no links\r\n# at all\r\n# ---\r\nlink/*\r\n  Symlink/00.t # too\r\n# no pipes\r\nmkfifo/*\r\n", 0, "m").ok().unwrap();
        let reasons: Vec<(&str, &str)> =
            entries.iter().map(|entry| (entry.reason.as_str(), entry.position.as_str())).collect();
        assert_eq!(
            reasons,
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
    fn the_sample_from_release_0_1_matches_the_same_files() {
        let entries = parse(&brownout_testkit::sample("expected-fail.txt"), 0, "m").ok().unwrap();
        let names = |file: &str| entries.iter().any(|entry| entry.glob.is_match(file));
        assert_eq!(["chflags/00.t", "link/02.t", "link/03.t"].map(names), [true, true, false]);
    }
}
