//! Reads the checks of an earlier run from its JSON report or its evidence directory.

use std::path::Path;

use brownout_base::Status;
use serde::Deserialize;

use crate::event_log::{RunReport, unfinished_check};
use crate::evidence::{Evidence, require_version};
use crate::reporter::json::{SCHEMA, render};
use crate::stored_run::load_event_log;
use crate::{Error, read_bytes};

const MAX_REPORT_MIB: u64 = 512;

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
        let json = if path.is_dir() {
            let evidence = Evidence::open(path)?;
            let log = &load_event_log(&evidence, |_| {});
            let mut json = Vec::new();
            render(&RunReport { header: evidence.header(), log, evidence: None }, &mut json)
                .map_err(Error::reading(path))?;
            json
        } else {
            read_bytes(path, MAX_REPORT_MIB)?
        };
        require_version(&json, SCHEMA, path)?;
        let report: Self =
            serde_json::from_slice(&json).map_err(|error| not_a_report(error.to_string()))?;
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
