//! What the evidence stores with each finding, and the SARIF file that is derived from it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_report::{Evidence, SarifLog, SarifRegion, SarifResult};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::checks::{FIX_LABEL, RISK_LABEL};
use crate::findings::UnsafeSaveKind;

/// The suite to audit. Evidence stores this, so its fields may only be added to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SuiteSpec {
    /// The command that runs the suite, and its arguments.
    #[serde(with = "words")]
    pub command: Vec<OsString>,
    /// The project's directory, in which the command runs.
    pub dir: PathBuf,
    /// Globs for code that is the program, whatever the conventions say.
    pub program: Vec<String>,
    /// Globs for code that belongs to the tests.
    pub tests: Vec<String>,
    /// How long the suite may run.
    pub max_time: Duration,
}

/// Stores each word of a command as text, or as bytes if it is not UTF-8.
mod words {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum StoredWord {
        Text(String),
        Bytes(Vec<u8>),
    }

    pub(super) fn serialize<S: Serializer>(words: &[OsString], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(words.iter().map(|word| match word.clone().into_string() {
            Ok(text) => StoredWord::Text(text),
            Err(word) => StoredWord::Bytes(word.into_vec()),
        }))
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<OsString>, D::Error> {
        let words = Vec::deserialize(from)?.into_iter().map(|word| match word {
            StoredWord::Text(text) => text.into(),
            StoredWord::Bytes(bytes) => OsString::from_vec(bytes),
        });
        Ok(words.collect())
    }
}

/// The data that `replay` and the SARIF file need of a finding.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredFinding {
    pub(crate) pattern: UnsafeSaveKind,
    /// The source file, if it is in the project.
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
    pub(crate) suite: SuiteSpec,
}

impl StoredFinding {
    pub(crate) fn to_json(&self) -> Option<serde_json::Value> {
        // Only a directory that is not UTF-8 cannot be stored, and `audit` refuses such a one.
        serde_json::to_value(self).ok()
    }

    pub(crate) fn of(check: &Check) -> Result<Self, Error> {
        serde_json::from_value(check.replay.clone().unwrap_or_default())
            .map_err(|cause| Error::StoredFinding(check.id.clone(), cause))
    }
}

/// Writes the findings among `checks` to `path`. A check that could not run becomes an error of the
/// invocation.
pub(crate) fn write_sarif<'a>(
    path: &Path,
    checks: impl IntoIterator<Item = &'a Check>,
) -> Result<(), Error> {
    let rules =
        UnsafeSaveKind::ALL.iter().map(|pattern| (pattern.name(), pattern.description())).collect();
    let mut log = SarifLog { rules, ..SarifLog::default() };
    for check in checks {
        if check.status == Status::CouldNotRun {
            log.errors.push(check.message.clone());
        } else if check.replay.is_some() {
            let StoredFinding { pattern, file, line, .. } = StoredFinding::of(check)?;
            let [risk, fix] =
                [RISK_LABEL, FIX_LABEL].map(|label| check.note_text(label).unwrap_or_default());
            log.results.push(SarifResult {
                rule: pattern.name(),
                status: check.status,
                message: format!("{}, so {risk}. Fix: {fix}", check.message),
                path: file.map(PathBuf::from),
                region: line.map(|line| SarifRegion::Line(line as usize)),
                fingerprint: Some(check.id.clone()),
            });
        }
    }
    Ok(log.write(path)?)
}

/// Refuses a SARIF file at `path` inside the evidence directory `dir`.
pub(crate) fn require_outside(path: &Path, dir: &Path) -> Result<(), Error> {
    match (std::path::absolute(path), std::path::absolute(dir)) {
        (Ok(file), Ok(dir)) if file.starts_with(&dir) => {
            Err(Error::SarifInEvidence(path.to_owned()))
        }
        _ => Ok(()),
    }
}

/// Writes the findings of the audit whose evidence is in `dir` to the SARIF file `path`.
pub fn export_sarif(dir: &Path, path: &Path) -> Result<(), Error> {
    require_outside(path, dir)?;
    let evidence = Evidence::open(dir)?;
    if evidence.header().command != "audit" {
        return Err(Error::NotAnAudit(dir.to_owned()));
    }
    let unfinished = evidence.manifest_hash().is_none().then(unfinished_check);
    write_sarif(path, evidence.checks().chain(&unfinished))
}

pub(crate) fn unfinished_check() -> Check {
    Check::new("run/unfinished", Status::CouldNotRun, "the run did not finish")
}
