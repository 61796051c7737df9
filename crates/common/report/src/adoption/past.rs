//! An earlier run, from its JSON report or its evidence.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use brownout_base::Status;
use serde::Deserialize;

use crate::Error;
use crate::evidence::{Evidence, require_version};
use crate::report::{Report, unfinished};
use crate::reporter::json::{SCHEMA, render};
use crate::stored::log_of;

const MOST_BYTES: u64 = 512 << 20;

#[derive(Deserialize)]
pub(super) struct Past {
    schema: String,
    pub(super) command: String,
    pub(super) checks: Vec<Outcome>,
}

#[derive(Deserialize)]
pub(super) struct Outcome {
    pub(super) id: String,
    pub(super) status: Status,
    pub(super) message: String,
    #[serde(default)]
    notes: Vec<Note>,
}

#[derive(Deserialize)]
struct Note {
    label: String,
    text: String,
}

impl Past {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let refused = |cause: String| Error::NotAReport { path: path.to_owned(), cause };
        // brownout: allow(exists) opening it says why it cannot be looked at
        let text = if path.is_dir() {
            let evidence = Evidence::open(path)?;
            let (log, mut text) = (log_of(&evidence, |_| {}), Vec::new());
            render(&Report { start: evidence.start(), log: &log, evidence: None }, &mut text)
                .and_then(|()| std::io::read_to_string(&text[..]))
        } else {
            File::open(path).and_then(|file| std::io::read_to_string(file.take(MOST_BYTES + 1)))
        };
        let text = text.map_err(|cause| Error::Read { path: path.to_owned(), cause })?;
        if text.len() as u64 > MOST_BYTES {
            return Err(refused("it is larger than 512 MiB".to_owned()));
        }
        let text = text.trim_start_matches('\u{feff}');
        require_version(text.as_bytes(), SCHEMA, path)?;
        let past: Self = serde_json::from_str(text).map_err(|error| refused(error.to_string()))?;
        if past.schema != SCHEMA {
            return Err(refused(format!("its schema is {:?}", past.schema)));
        }
        let is_whole = past.checks.iter().any(Outcome::is_judged)
            && past.checks.iter().all(|check| check.id != unfinished().id);
        if is_whole { Ok(past) } else { Err(Error::Unfinished(path.to_owned())) }
    }
}

impl Outcome {
    pub(super) fn has_failed(&self) -> bool {
        matches!(self.status, Status::Fail | Status::Expected)
    }

    pub(super) fn is_judged(&self) -> bool {
        !matches!(self.status, Status::Skipped | Status::CouldNotRun)
    }

    pub(super) fn note(&self, label: &str) -> Option<&str> {
        self.notes.iter().find(|note| note.label == label).map(|note| note.text.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_report_panics() {
        brownout_testkit::fuzz_file("report.json", |path| Past::read(path).is_ok());
    }
}
