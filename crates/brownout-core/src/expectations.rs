//! Known failures, each with its reason.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use globset::{Glob, GlobMatcher};
use serde::Deserialize;

use crate::event::Check;
use crate::{Error, Status};

pub(crate) const VERSION: u32 = 1;
const MOST_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Versioned {
    version: Option<u32>,
}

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
    reason: String,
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
    glob: Option<GlobMatcher>,
    reason: String,
    observed: Option<String>,
    used: bool,
}

impl Entry {
    fn names(&self, id: &str) -> bool {
        self.id == id || self.glob.as_ref().is_some_and(|glob| glob.is_match(id))
    }

    /// Could-not-run is never excused: nothing was observed.
    fn excuses(&self, check: &Check) -> bool {
        let mut texts =
            [&check.message].into_iter().chain(check.detail.notes.iter().map(|(_, text)| text));
        matches!(check.status, Status::Fail | Status::Warn)
            && self.names(&check.id)
            && self
                .observed
                .as_ref()
                .is_none_or(|observed| texts.any(|text| text.contains(observed)))
    }
}

#[derive(Default)]
pub(crate) struct Expectations(Vec<Entry>);

impl Expectations {
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let mut text = String::new();
        let read =
            File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text));
        read.map_err(|cause| Error::Read { path: path.to_owned(), cause })?;
        Self::parse(&text).map_err(|cause| Error::Expectations { path: path.to_owned(), cause })
    }

    fn parse(text: &str) -> Result<Self, String> {
        if text.len() as u64 > MOST_BYTES {
            return Err("the file is larger than 16 MiB. Cover many ids with one glob".to_owned());
        }
        match toml::from_str::<Versioned>(text).map_err(|error| error.to_string())?.version {
            Some(VERSION) => {}
            Some(other) => {
                return Err(format!(
                    "this brownout reads version {VERSION}, not {other}. Use a newer one"
                ));
            }
            None => {
                return Err(format!(
                    "there is no version. Start the file with `version = {VERSION}`, in lower case"
                ));
            }
        }
        let (stored, mut entries) =
            (toml::from_str::<Stored>(text).map_err(|error| error.to_string())?, Vec::new());
        for StoredEntry { id, reason, observed } in stored.expect {
            let ids = match id {
                Ids::One(id) => vec![id],
                Ids::Many(ids) => ids,
            };
            for id in ids {
                if reason.trim().is_empty() {
                    return Err(format!(
                        "the entry for {id:?} has an empty reason. Say why the failure is acceptable"
                    ));
                }
                // An id holds the user's file names, so one that is no glob may still be an id.
                let glob = Some(&id)
                    .filter(|id| id.contains(['*', '?', '[', '{', '\\']))
                    .and_then(|id| Glob::new(id).ok());
                let glob = glob.map(|glob| glob.compile_matcher());
                entries.push(Entry {
                    id,
                    glob,
                    reason: reason.clone(),
                    observed: observed.clone(),
                    used: false,
                });
            }
        }
        Ok(Self(entries))
    }

    pub(crate) fn excuses(&self, check: &Check) -> bool {
        self.0.iter().any(|entry| entry.excuses(check))
    }

    /// Marks `check` as expected if it is.
    pub(crate) fn apply(&mut self, mut check: Check) -> Check {
        let mut reason = None;
        for entry in self.0.iter_mut().filter(|entry| entry.excuses(&check)) {
            entry.used = true;
            reason.get_or_insert(entry.reason.clone());
        }
        let Some(reason) = reason else { return check };
        check.status = Status::Expected;
        check.note("because", reason)
    }

    pub(crate) fn leave_out(&mut self, prefix: &str) {
        self.0.iter_mut().for_each(|entry| entry.used |= entry.id.starts_with(prefix));
    }

    pub(crate) fn leave_out_id(&mut self, id: &str) {
        self.0.iter_mut().for_each(|entry| entry.used = entry.used || entry.names(id));
    }

    /// A warning for each entry that has excused nothing.
    pub(crate) fn stale(&self) -> Vec<Check> {
        let warning = |Entry { id, reason, observed, .. }: &Entry| {
            let how =
                observed.as_ref().map_or(String::new(), |observed| format!(" with {observed:?}"));
            let message = format!(
                "stale expectation: nothing named {id:?} failed{how}. Remove the entry, or correct it"
            );
            Check::new(format!("expectations/stale/{id}"), Status::Warn, message)
                .note("its reason", reason)
        };
        self.0.iter().filter(|entry| !entry.used).map(warning).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "version = 1\n\n[[expect]]\nid = \"crash/lost-*\"\nreason = \"documented\"\nobserved = \"0 present\"\n";

    fn status(text: &str, id: &str, status: Status, said: &str) -> (Status, usize) {
        let mut expectations = Expectations::parse(text).unwrap();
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
        let error = |text: &str| Expectations::parse(text).err().unwrap();
        assert!(error("version = 1\n[[expect]]\nid = \"a\"\n").contains("missing field `reason`"));
        assert!(error(&FILE.replace("documented", " ")).contains("empty reason"));
        assert!(error(&FILE.replace("observed", "Observed")).contains("unknown field `Observed`"));
        assert!(error("version = 2\nfuture = true").contains("newer"));
        assert!(error("").contains("version = 1"));
    }
}
