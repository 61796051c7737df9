//! Known failures, each with its reason.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use globset::{Glob, GlobMatcher};
use serde::Deserialize;

use crate::event::Check;
use crate::{Error, Status};

const VERSION: u32 = 1;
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
    id: String,
    reason: String,
    observed: Option<String>,
}

struct Entry {
    stored: StoredEntry,
    glob: Option<GlobMatcher>,
    used: bool,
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
        let entry = |stored: StoredEntry| {
            if stored.reason.trim().is_empty() {
                return Err(format!(
                    "the entry for {:?} has an empty reason. Say why the failure is acceptable",
                    stored.id
                ));
            }
            // An id holds the user's file names, so one that is no glob may still be an id.
            Ok(Entry {
                glob: Glob::new(&stored.id).ok().map(|glob| glob.compile_matcher()),
                stored,
                used: false,
            })
        };
        let stored: Stored = toml::from_str(text).map_err(|error| error.to_string())?;
        stored.expect.into_iter().map(entry).collect::<Result<_, _>>().map(Self)
    }

    /// Marks `check` as expected if it is. Could-not-run is never excused: nothing was observed.
    pub(crate) fn apply(&mut self, mut check: Check) -> Check {
        let mut reason = None;
        for entry in
            self.0.iter_mut().filter(|_| matches!(check.status, Status::Fail | Status::Warn))
        {
            let named = entry.stored.id == check.id
                || entry.glob.as_ref().is_some_and(|glob| glob.is_match(&check.id));
            let mut texts =
                [&check.message].into_iter().chain(check.detail.notes.iter().map(|(_, text)| text));
            if named
                && entry
                    .stored
                    .observed
                    .as_ref()
                    .is_none_or(|observed| texts.any(|text| text.contains(observed)))
            {
                entry.used = true;
                reason.get_or_insert(entry.stored.reason.clone());
            }
        }
        let Some(reason) = reason else { return check };
        check.status = Status::Expected;
        check.note("because", reason)
    }

    pub(crate) fn leave_out(&mut self, prefix: &str) {
        self.0.iter_mut().for_each(|entry| entry.used |= entry.stored.id.starts_with(prefix));
    }

    /// A warning for each entry that has excused nothing.
    pub(crate) fn stale(&self) -> Vec<Check> {
        let warning = |Entry { stored, .. }: &Entry| {
            let how = stored
                .observed
                .as_ref()
                .map_or(String::new(), |observed| format!(" with {observed:?}"));
            let message = format!(
                "stale expectation: nothing named {:?} failed{how}. Remove the entry, or correct it",
                stored.id
            );
            Check::new(format!("expectations/stale/{}", stored.id), Status::Warn, message)
                .note("its reason", &stored.reason)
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
