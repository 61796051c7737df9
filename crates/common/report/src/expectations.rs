//! Known failures, each with its reason.

mod globs;

use std::path::Path;
use std::sync::Arc;

use brownout_base::{Check, Status, WarningKind};
use serde::Deserialize;
use toml::Spanned;

use self::globs::GlobCache;
use crate::event::Part;
use crate::input::{Flaw, parse_toml, read_text_within};
use crate::{Error, Stems};

pub(crate) const VERSION: u32 = 1;
const MOST_MIB: u64 = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    expect: Vec<StoredEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredEntry {
    id: Ids,
    reason: Spanned<String>,
    observed: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an id or a glob in quotes, or a list of them")]
enum Ids {
    One(String),
    Many(Vec<String>),
}

struct Entry {
    id: String,
    reason: Arc<str>,
    observed: Option<Arc<str>>,
    used: bool,
}

impl Entry {
    /// An id can contain a user's file name, so an entry also matches its own text literally.
    fn names(&self, id: &str, globs: &GlobCache) -> bool {
        self.id == id || globs.is_match(&self.id, id)
    }

    fn excuses(&self, check: &Check, globs: &GlobCache) -> bool {
        let mut texts =
            [&check.message].into_iter().chain(check.detail.notes.iter().map(|(_, text)| text));
        self.names(&check.id, globs)
            && self
                .observed
                .as_deref()
                .is_none_or(|observed| texts.any(|text| text.contains(observed)))
    }
}

#[derive(Default)]
pub(crate) struct Expectations {
    entries: Vec<Entry>,
    stems: Stems,
    globs: GlobCache,
    /// Their text, and what has been left out.
    part: Part,
}

impl Expectations {
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        Self::read(&read_text_within(path, MOST_MIB)?, path)
    }

    /// Those in `text`, which came from `path`.
    pub(crate) fn read(text: &str, path: &Path) -> Result<Self, Error> {
        let has_reasons = |stored: &Stored| {
            let blank = stored.expect.iter().find(|entry| entry.reason.get_ref().trim().is_empty());
            let cause = "this entry has an empty reason. Say why the failure is acceptable";
            blank.map_or(Ok(()), |entry| Err(Flaw(entry.reason.span().start, cause.to_owned())))
        };
        let (stored, mut entries) = (parse_toml(text, path, true, has_reasons)?, Vec::new());
        for StoredEntry { id, reason, observed } in stored.expect {
            let ids = match id {
                Ids::One(id) => vec![id],
                Ids::Many(ids) => ids,
            };
            let reason: Arc<str> = reason.into_inner().into();
            let observed: Option<Arc<str>> = observed.map(Arc::from);
            entries.extend(ids.into_iter().map(|id| Entry {
                id,
                reason: reason.clone(),
                observed: observed.clone(),
                used: false,
            }));
        }
        let stems = Stems::new(entries.iter().map(|entry| entry.id.as_str()));
        let part = Part { expectations: Some(text.to_owned()), ..Part::default() };
        Ok(Self { entries, stems, globs: GlobCache::default(), part })
    }

    pub(crate) fn were_given(&self) -> bool {
        self.part.expectations.is_some()
    }

    /// The entries that might excuse `check`. Could-not-run is never excused: nothing was observed.
    fn candidates(&self, check: &Check) -> Vec<usize> {
        match check.status {
            Status::Fail | Status::Warn => self.stems.candidates(&check.id),
            _ => Vec::new(),
        }
    }

    pub(crate) fn excuses(&self, check: &Check) -> bool {
        self.candidates(check).into_iter().any(|at| self.entries[at].excuses(check, &self.globs))
    }

    /// Marks `check` as expected if it is.
    pub(crate) fn apply(&mut self, mut check: Check) -> Check {
        let mut reason = None;
        for at in self.candidates(&check) {
            let entry = &mut self.entries[at];
            if entry.excuses(&check, &self.globs) {
                entry.used = true;
                reason.get_or_insert_with(|| entry.reason.clone());
            }
        }
        let Some(reason) = reason else { return check };
        check.excused = Some(std::mem::replace(&mut check.status, Status::Expected));
        check.note("because", reason)
    }

    pub(crate) fn leave_out(&mut self, prefix: &str) {
        self.part.prefixes_left_out.push(prefix.to_owned());
        self.entries.iter_mut().for_each(|entry| entry.used |= entry.id.starts_with(prefix));
    }

    pub(crate) fn leave_out_id(&mut self, id: &str) {
        self.part.ids_left_out.push(id.to_owned());
        for at in self.stems.candidates(id) {
            let entry = &mut self.entries[at];
            entry.used = entry.used || entry.names(id, &self.globs);
        }
    }

    /// What lets `merge` apply them, for a shard whose evidence is in `dir`.
    pub(crate) fn part(&mut self, dir: String) -> Part {
        Part { dir, ..std::mem::take(&mut self.part) }
    }

    /// A warning for each entry that has excused nothing.
    pub(crate) fn stale(&self) -> Vec<Check> {
        let warning = |Entry { id, reason, observed, .. }: &Entry| {
            let how =
                observed.as_ref().map_or(String::new(), |observed| format!(" with {observed:?}"));
            let message = format!(
                "stale expectation: nothing named {id:?} failed{how}. Remove the entry, or correct it"
            );
            Check::warning(format!("expectations/stale/{id}"), WarningKind::StaleEntry, message)
                .note("its reason", reason)
        };
        self.entries.iter().filter(|entry| !entry.used).map(warning).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "version = 1\n\n[[expect]]\nid = \"crash/lost-*\"\nreason = \"documented\"\nobserved = \"0 present\"\n";

    fn status(text: &str, id: &str, status: Status, said: &str) -> (Status, usize) {
        let mut expectations = Expectations::read(text, "f".as_ref()).unwrap();
        (
            expectations.apply(Check::new(id, status, "m").note("check said", said)).status,
            expectations.stale().len(),
        )
    }

    #[test]
    fn an_entry_excuses_only_the_failure_that_it_describes_and_is_stale_otherwise() {
        assert_eq!(
            status(FILE, "crash/lost-unlink/j", Status::Fail, "1 acked, 0 present"),
            (Status::Expected, 0)
        );
        assert_eq!(status(FILE, "crash/lost-unlink/j", Status::Fail, "corrupt"), (Status::Fail, 1));
        assert_eq!(
            status(FILE, "crash/torn-write/j", Status::Fail, "0 present"),
            (Status::Fail, 1)
        );
        assert_eq!(
            status(FILE, "crash/lost-unlink/j", Status::Pass, "0 present"),
            (Status::Pass, 1)
        );
        assert_eq!(
            status(FILE, "crash/lost-unlink/j", Status::CouldNotRun, "0 present"),
            (Status::CouldNotRun, 1)
        );
    }

    const THREE: &str = "version = 1\n[[expect]]\nid = ['a/b', 'c/*.t', 'd/e']\nreason = 'known'";

    #[test]
    fn an_id_excuses_only_itself_and_a_glob_only_what_it_matches() {
        let expectations = Expectations::read(THREE, "f".as_ref()).unwrap();
        let excuses = |id| expectations.excuses(&Check::new(id, Status::Fail, "m"));
        assert_eq!(
            ["a/b", "a/bc", "A/b", "c/1/2.t", "c/1.u"].map(excuses),
            [true, false, false, true, false]
        );
        assert!(expectations.were_given() && !Expectations::default().were_given());
    }

    #[test]
    fn what_was_left_out_is_not_stale_and_a_shard_passes_that_on() {
        let mut expectations = Expectations::read(THREE, "f".as_ref()).unwrap();
        expectations.leave_out("a/");
        expectations.leave_out_id("c/1.t");
        let stale: Vec<String> = expectations.stale().into_iter().map(|check| check.id).collect();
        assert_eq!(stale, ["expectations/stale/d/e"]);
        let expected = Part {
            dir: "dir".to_owned(),
            expectations: Some(THREE.to_owned()),
            prefixes_left_out: vec!["a/".to_owned()],
            ids_left_out: vec!["c/1.t".to_owned()],
        };
        assert_eq!(expectations.part("dir".to_owned()), expected);
    }

    #[test]
    fn a_file_saved_on_windows_means_the_same() {
        let text = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
        assert_eq!(
            status(&text, "crash/lost-unlink/j", Status::Fail, "0 present"),
            (Status::Expected, 0)
        );
    }

    #[test]
    fn a_reason_and_a_known_version_are_required() {
        let error = |text: &str| Expectations::read(text, "f".as_ref()).err().unwrap().to_string();
        assert!(error("version = 1\n[[expect]]\nid = \"a\"\n").contains("missing field `reason`"));
        assert!(error(&FILE.replace("documented", " ")).contains("empty reason"));
        assert!(error(&FILE.replace("observed", "Observed")).contains("unknown field `Observed`"));
        assert!(error("version = 2\nfuture = true").contains("newer"));
        assert!(error("").contains("version = 1"));
    }

    #[test]
    fn no_damaged_file_panics() {
        brownout_testkit::fuzz_file("expectations.toml", |path| {
            Expectations::load(path).is_ok_and(|mut read| {
                read.apply(Check::new("a/b", Status::Fail, "m"));
                !read.stale().is_empty()
            })
        });
    }
}
