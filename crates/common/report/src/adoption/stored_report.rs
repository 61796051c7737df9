//! Reads the checks of an earlier run from its JSON report or its evidence directory.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use brownout_base::Status;
use serde::Deserialize;

use crate::Error;
use crate::event_log::{RunReport, unfinished_check};
use crate::evidence::{Evidence, require_version};
use crate::reporter::json::{SCHEMA, render};
use crate::stored_run::load_event_log;

const MAX_REPORT_BYTES: u64 = 512 << 20;

/// The parts of a JSON report that `brownout expectations` and `brownout compare` need.
#[derive(Deserialize)]
pub(super) struct StoredReport {
    schema: String,
    pub(super) command: String,
    pub(super) checks: Vec<StoredCheck>,
}

/// One check as read from a JSON report.
#[derive(Deserialize)]
pub(super) struct StoredCheck {
    pub(super) id: String,
    pub(super) status: Status,
    pub(super) message: String,
    #[serde(default)]
    notes: Vec<StoredNote>,
}

#[derive(Deserialize)]
struct StoredNote {
    label: String,
    text: String,
}

impl StoredReport {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let not_a_report = |cause: String| Error::NotAReport { path: path.to_owned(), cause };
        // brownout: allow(exists) if the path is inaccessible, opening it reports the error
        let text = if path.is_dir() {
            let evidence = Evidence::open(path)?;
            let (log, mut text) = (load_event_log(&evidence, |_| {}), Vec::new());
            render(&RunReport { header: evidence.header(), log: &log, evidence: None }, &mut text)
                .and_then(|()| std::io::read_to_string(&text[..]))
        } else {
            File::open(path)
                .and_then(|file| std::io::read_to_string(file.take(MAX_REPORT_BYTES + 1)))
        };
        let text = text.map_err(|cause| Error::Read { path: path.to_owned(), cause })?;
        if text.len() as u64 > MAX_REPORT_BYTES {
            return Err(not_a_report("it is larger than 512 MiB".to_owned()));
        }
        let text = text.trim_start_matches('\u{feff}');
        require_version(text.as_bytes(), SCHEMA, path)?;
        let report: Self =
            serde_json::from_str(text).map_err(|error| not_a_report(error.to_string()))?;
        if report.schema != SCHEMA {
            return Err(not_a_report(format!("its schema is {:?}", report.schema)));
        }
        let is_complete = report.checks.iter().any(StoredCheck::was_evaluated)
            && report.checks.iter().all(|check| check.id != unfinished_check().id);
        if is_complete { Ok(report) } else { Err(Error::IncompleteRun(path.to_owned())) }
    }
}

impl StoredCheck {
    pub(super) fn has_failed(&self) -> bool {
        matches!(self.status, Status::Fail | Status::Expected)
    }

    pub(super) fn was_evaluated(&self) -> bool {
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
    fn a_damaged_report_never_panics() {
        brownout_testkit::fuzz_file("report.json", |path| StoredReport::read(path).is_ok());
    }
}
