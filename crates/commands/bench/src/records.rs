//! What a campaign keeps in its evidence, format `brownout.bench/1`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use brownout_report::{Evidence, require_version};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::family::{Family, Side};

pub(crate) const SCHEMA: &str = "brownout.bench/1";
const HEADER: &str = "campaign.json";
const FAMILY: &str = "family.toml";
const ROWS: &str = "samples.jsonl";

/// What is known before anything is measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Header {
    pub(crate) schema: String,
    pub(crate) form: Form,
    /// Of the user's file, in which nothing was redacted.
    pub(crate) family_sha256: String,
    /// Where its paths start: from the evidence, if both are in one repository.
    pub(crate) home: PathBuf,
    /// The last that changed the family, if that is committed.
    pub(crate) contract_commit: Option<String>,
    pub(crate) source: Option<Source>,
    /// The digests of the files that the family names, and of its own.
    pub(crate) files: BTreeMap<String, String>,
    /// Those of the programs that its commands start.
    pub(crate) programs: BTreeMap<String, String>,
    pub(crate) identities: BTreeMap<String, String>,
    pub(crate) host: Host,
    /// Whether nothing that brownout can see tells the arms apart.
    pub(crate) is_same_twice: bool,
    /// Why the run could never be admitted.
    pub(crate) exploratory: Vec<String>,
    /// Those that were selected.
    pub(crate) cases: Vec<String>,
    pub(crate) pairs_count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Form {
    Quick,
    File,
    BuiltIn,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Source {
    pub(crate) commit: String,
    pub(crate) tree: String,
    pub(crate) is_dirty: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Host {
    pub(crate) kernel: String,
    /// Null if the kernel's configuration cannot be read.
    pub(crate) debug_options: Option<Vec<String>>,
    pub(crate) facts: BTreeMap<String, String>,
}

/// One command that was run, or one step of brownout's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Row {
    pub(crate) case: String,
    pub(crate) scope: Scope,
    pub(crate) arm: Option<Side>,
    /// Which of the case's pairs it belongs to, invalid ones included.
    pub(crate) attempt: u32,
    pub(crate) seed: u64,
    /// How the command ended, or what was done.
    pub(crate) ending: String,
    pub(crate) output: String,
    pub(crate) metrics: Metrics,
    pub(crate) fault: Option<Fault>,
    /// What a fixture is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fixture: Option<Provenance>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Scope {
    Fixture,
    Prepare,
    Warmup,
    Measure,
    Work,
    Verify,
    /// The verifier, where the command has not run.
    Control,
    Cleanup,
    Custody,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Provenance {
    pub(crate) sha256: String,
    /// That of the sources, when it was built.
    pub(crate) commit: Option<String>,
    pub(crate) logical_bytes: u64,
    /// Whether it is mostly holes or zeros.
    pub(crate) is_hollow: bool,
}

pub(crate) type Metrics = BTreeMap<String, Reading>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged)]
pub(crate) enum Reading {
    Known(u64),
    Missing { value: (), reason: String },
}

impl From<Result<u64, String>> for Reading {
    fn from(read: Result<u64, String>) -> Self {
        read.map_or_else(|reason| Self::Missing { value: (), reason }, Self::Known)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Fault {
    pub(crate) class: Class,
    pub(crate) reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Class {
    /// The command did something other than the contract says.
    Inauthentic,
    /// The conditions of the measurement were not proved. A rerun mends that.
    Unproved,
    /// A timeout or an abnormal exit.
    Hard,
    /// Swap, or an OOM kill.
    Exhausted,
    /// Something could not be started or prepared.
    Unready,
    /// A verifier, a clean-up or custody failed.
    Failure,
}

impl Class {
    pub(crate) fn because(self, reason: impl Into<String>) -> Fault {
        Fault { class: self, reason: reason.into() }
    }

    pub(crate) fn is_rerun(self) -> bool {
        matches!(self, Self::Inauthentic | Self::Unproved)
    }
}

impl Row {
    pub(crate) fn new(case: &str, scope: Scope) -> Self {
        Self {
            case: case.to_owned(),
            scope,
            arm: None,
            attempt: 0,
            seed: 0,
            ending: String::new(),
            output: String::new(),
            metrics: Metrics::new(),
            fault: None,
            fixture: None,
        }
    }

    pub(crate) fn put(&mut self, metric: &str, value: u64) {
        self.metrics.insert(metric.to_owned(), Reading::Known(value));
    }

    /// The reason, if it is null.
    pub(crate) fn get(&self, metric: &str) -> Result<u64, String> {
        match self.metrics.get(metric) {
            Some(Reading::Known(value)) => Ok(*value),
            Some(Reading::Missing { reason, .. }) => Err(reason.clone()),
            None => Err("it was not measured".to_owned()),
        }
    }
}

/// The rows of a campaign, and the file that has each as soon as it is known.
#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) rows: Vec<Row>,
    file: Option<(File, PathBuf)>,
}

impl Journal {
    pub(crate) fn create(dir: &Path, header: &Header, family: &str) -> Result<Self, Error> {
        let json = serde_json::to_string_pretty(header).map_err(Error::at(dir))?;
        fs::write(dir.join(FAMILY), family)
            .and_then(|()| fs::write(dir.join(HEADER), json + "\n"))
            .map_err(Error::at(dir))?;
        let path = dir.join(ROWS);
        let file = File::create_new(&path).map_err(Error::at(&path))?;
        Ok(Self { rows: Vec::new(), file: Some((file, path)) })
    }

    pub(crate) fn add(&mut self, mut row: Row) -> Result<(), Error> {
        if let Some((file, path)) = &mut self.file {
            let line = serde_json::to_string(&row).map_err(Error::at(path))? + "\n";
            file.write_all(line.as_bytes()).map_err(Error::at(path))?;
        }
        if row.fault.is_none() {
            row.output = String::new();
        }
        self.rows.push(row);
        Ok(())
    }
}

/// All that reports are made from.
pub(crate) struct Campaign {
    pub(crate) header: Header,
    pub(crate) family: Family,
    pub(crate) rows: Vec<Row>,
}

impl Campaign {
    pub(crate) fn read(evidence: &Evidence) -> Result<Self, Error> {
        let (dir, command) = (evidence.dir(), &evidence.start().command);
        if command != "bench" {
            return Err(Error::OtherEvidence(dir.to_owned(), command.clone()));
        }
        let [header, family, rows] = [HEADER, FAMILY, ROWS].map(|name| dir.join(name));
        let damaged = |path: &Path, cause: serde_json::Error| Error::Malformed {
            path: path.to_owned(),
            cause: cause.to_string(),
        };
        let json = brownout_report::read_bytes(&header, 64)?;
        require_version(&json, SCHEMA, &header)?;
        let mut this = Self {
            header: serde_json::from_slice(&json).map_err(|cause| damaged(&header, cause))?,
            family: Family::parse(&brownout_report::read_text(&family)?, &family, None)?,
            rows: Vec::new(),
        };
        for line in BufReader::new(File::open(&rows).map_err(Error::at(&rows))?).split(b'\n') {
            match serde_json::from_slice(&line.map_err(Error::at(&rows))?) {
                // A killed run may have been writing it.
                Err(cause) if cause.is_eof() && evidence.seal().is_none() => break,
                row => this.rows.push(row.map_err(|cause| damaged(&rows, cause))?),
            }
        }
        Ok(this)
    }

    /// Whether the evidence in `dir` is of one that got far enough to keep anything.
    pub(crate) fn is_in(dir: &Path) -> Result<bool, Error> {
        dir.join(HEADER).try_exists().map_err(Error::at(dir))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_campaign_panics_when_its_figures_are_worked_out() {
        for name in [HEADER, FAMILY, ROWS] {
            brownout_testkit::fuzz_file(&format!("bench/{name}"), |path| {
                let Ok(campaign) =
                    Campaign::read(&Evidence::open(&path.with_file_name("")).unwrap())
                else {
                    return false;
                };
                let cases = campaign.samples();
                cases.iter().for_each(|samples| drop(samples.table(&samples.metrics())));
                !cases.is_empty()
            });
        }
    }

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::require_published::<Header>(
            "campaign",
            "brownout.bench/1: campaign.json",
        );
        brownout_testkit::require_published::<Row>(
            "sample",
            "brownout.bench/1: a line of samples.jsonl",
        );
    }
}
