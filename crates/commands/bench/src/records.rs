//! The records that a campaign stores in its evidence directory, in the format `brownout.bench/1`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_report::{Evidence, require_version};
use brownout_sys::AtPath;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::family::{ArmSide, BenchFamily};

pub(crate) const SCHEMA: &str = "brownout.bench/1";
const HEADER_FILE: &str = "campaign.json";
const FAMILY_FILE: &str = "family.toml";
const SAMPLES_FILE: &str = "samples.jsonl";

/// The contents of `campaign.json`: everything that is known before the first sample is taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct CampaignHeader {
    pub(crate) schema: String,
    pub(crate) form: FamilyOrigin,
    /// The SHA-256 of the family's original text, before secrets were redacted.
    pub(crate) family_sha256: String,
    /// The family's directory. It is relative to the evidence if both are in one git repository.
    pub(crate) home: PathBuf,
    /// The last commit that changed the family file. Null if the file has uncommitted changes.
    pub(crate) contract_commit: Option<String>,
    pub(crate) source: Option<GitRevision>,
    /// The digests of the family file and of the files that it declares.
    pub(crate) files: BTreeMap<String, String>,
    /// The digests of the programs that the family's commands start.
    pub(crate) programs: BTreeMap<String, String>,
    pub(crate) identities: BTreeMap<String, String>,
    pub(crate) host: HostInfo,
    /// Whether the two arms are identical, as far as brownout can tell.
    pub(crate) is_same_twice: bool,
    /// The reasons why the run is exploratory and so cannot be admitted. Empty if there are none.
    pub(crate) exploratory: Vec<String>,
    /// The ids of the selected cases.
    pub(crate) cases: Vec<String>,
    pub(crate) pairs_count: u32,
}

/// Where a run's family came from: the quick form, a family file, or a built-in benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum FamilyOrigin {
    Quick,
    File,
    BuiltIn,
}

/// The git commit and tree that were checked out, and whether tracked files had been modified.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct GitRevision {
    pub(crate) commit: String,
    pub(crate) tree: String,
    pub(crate) is_dirty: bool,
}

/// The machine on which a benchmark ran.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct HostInfo {
    pub(crate) kernel: String,
    /// The kernel's slow debug options. Null if its configuration cannot be read.
    pub(crate) debug_options: Option<Vec<String>>,
    pub(crate) facts: BTreeMap<String, String>,
}

/// One line of `samples.jsonl`: the result of one command, or of one step that brownout performed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct SampleRow {
    pub(crate) case: String,
    pub(crate) scope: SampleStep,
    pub(crate) arm: Option<ArmSide>,
    /// The zero-based number of the row's pair within its case, counting invalid pairs too.
    pub(crate) attempt: u32,
    pub(crate) seed: u64,
    /// How the command exited or, for a fixture, whether it was built or found in the cache.
    pub(crate) ending: String,
    pub(crate) output: String,
    pub(crate) metrics: MetricMap,
    pub(crate) fault: Option<SampleFailure>,
    /// The fixture's digest and size. Only a row with the scope `fixture` has this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fixture: Option<FixtureInfo>,
}

/// The step of a benchmark that a row records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum SampleStep {
    #[default]
    Fixture,
    Prepare,
    Warmup,
    Measure,
    Work,
    Verify,
    /// The verifier's control: a run on a sample whose command has not run, which must fail.
    Control,
    Cleanup,
    Custody,
}

/// The digest and size of a built fixture.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct FixtureInfo {
    pub(crate) sha256: String,
    /// The commit that was checked out when the fixture was built.
    pub(crate) commit: Option<String>,
    pub(crate) logical_bytes: u64,
    /// Whether more than half of the fixture is holes or zeros.
    pub(crate) is_hollow: bool,
}

pub(crate) type MetricMap = BTreeMap<String, MetricValue>;

/// A metric's value, or null with the reason why it is missing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged)]
pub(crate) enum MetricValue {
    Known(u64),
    Missing { value: (), reason: String },
}

impl From<Result<u64, String>> for MetricValue {
    fn from(read: Result<u64, String>) -> Self {
        read.map_or_else(|reason| Self::Missing { value: (), reason }, Self::Known)
    }
}

/// What went wrong in one step of a sample.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct SampleFailure {
    pub(crate) class: SampleFailureKind,
    pub(crate) reason: String,
}

/// The kind of a sample's fault, which decides whether the pair is rerun and how the run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum SampleFailureKind {
    /// The reported metrics show that the command broke the family's contract.
    Inauthentic,
    /// A condition of the measurement, such as a cold cache, was not proved. A rerun may fix that.
    Unproved,
    /// The command timed out or exited with an error.
    Hard,
    /// Memory ran out: something was swapped or OOM-killed.
    Exhausted,
    /// A command could not be started, or the sample could not be prepared.
    Unready,
    /// The verifier or the clean-up failed, or a source changed during the run.
    Failure,
}

impl SampleFailureKind {
    pub(crate) fn fault(self, reason: impl Into<String>) -> SampleFailure {
        SampleFailure { class: self, reason: reason.into() }
    }

    /// Whether a pair with this fault is run again. Any other fault in a pair ends the case.
    pub(crate) fn allows_rerun(self) -> bool {
        matches!(self, Self::Inauthentic | Self::Unproved)
    }
}

impl SampleRow {
    pub(crate) fn new(case: &str, scope: SampleStep) -> Self {
        Self { case: case.to_owned(), scope, ..Self::default() }
    }

    pub(crate) fn set_metric(&mut self, metric: &str, value: u64) {
        self.metrics.insert(metric.to_owned(), MetricValue::Known(value));
    }

    pub(crate) fn set_time(&mut self, metric: &str, time: Duration) {
        self.set_metric(metric, time.as_nanos() as u64);
    }

    /// The value of `metric`, or the reason why it is null.
    pub(crate) fn metric(&self, metric: &str) -> Result<u64, String> {
        match self.metrics.get(metric) {
            Some(MetricValue::Known(value)) => Ok(*value),
            Some(MetricValue::Missing { reason, .. }) => Err(reason.clone()),
            None => Err("the metric was not measured".to_owned()),
        }
    }
}

/// Collects a campaign's rows in memory. With evidence, it also appends each row to `samples.jsonl`
/// at once, so an interrupted run keeps its samples.
#[derive(Default)]
pub(crate) struct SampleLog {
    pub(crate) rows: Vec<SampleRow>,
    file: Option<(File, PathBuf)>,
}

impl SampleLog {
    pub(crate) fn create(dir: &Path, header: &CampaignHeader, family: &str) -> Result<Self, Error> {
        let json = serde_json::to_string_pretty(header).at(dir)?;
        fs::write(dir.join(FAMILY_FILE), family)
            .and_then(|()| fs::write(dir.join(HEADER_FILE), json + "\n"))
            .at(dir)?;
        let path = dir.join(SAMPLES_FILE);
        let file = File::create_new(&path).at(&path)?;
        Ok(Self { rows: Vec::new(), file: Some((file, path)) })
    }

    pub(crate) fn add(&mut self, mut row: SampleRow) -> Result<(), Error> {
        if let Some((file, path)) = &mut self.file {
            let line = serde_json::to_string(&row).at(path)? + "\n";
            file.write_all(line.as_bytes()).at(path)?;
        }
        if row.fault.is_none() {
            row.output = String::new();
        }
        self.rows.push(row);
        Ok(())
    }
}

/// One run of a benchmark family. All checks, tables and claims are computed from this data.
pub(crate) struct BenchCampaign {
    pub(crate) header: CampaignHeader,
    pub(crate) family: BenchFamily,
    pub(crate) rows: Vec<SampleRow>,
}

impl BenchCampaign {
    pub(crate) fn read(evidence: &Evidence) -> Result<Self, Error> {
        let (dir, command) = (evidence.dir(), &evidence.header().command);
        if command != "bench" {
            return Err(Error::NotBenchEvidence(dir.to_owned(), command.clone()));
        }
        let [header, family, rows] =
            [HEADER_FILE, FAMILY_FILE, SAMPLES_FILE].map(|name| dir.join(name));
        let damaged = |path: &Path, cause: serde_json::Error| Error::Malformed {
            path: path.to_owned(),
            cause: cause.to_string(),
        };
        let json = brownout_report::read_bytes(&header, 64)?;
        require_version(&json, SCHEMA, &header)?;
        let mut this = Self {
            header: serde_json::from_slice(&json).map_err(|cause| damaged(&header, cause))?,
            family: BenchFamily::parse(&brownout_report::read_text(&family)?, &family, None)?,
            rows: Vec::new(),
        };
        for line in BufReader::new(File::open(&rows).at(&rows)?).split(b'\n') {
            match serde_json::from_slice(&line.at(&rows)?) {
                // A killed run may have left its last line incomplete.
                Err(cause) if cause.is_eof() && evidence.manifest_hash().is_none() => break,
                row => this.rows.push(row.map_err(|cause| damaged(&rows, cause))?),
            }
        }
        Ok(this)
    }

    /// Whether `dir` holds evidence from a benchmark that got as far as writing its header.
    pub(crate) fn exists_in(dir: &Path) -> Result<bool, Error> {
        Ok(dir.join(HEADER_FILE).try_exists().at(dir)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn computing_tables_from_damaged_evidence_never_panics() {
        for name in [HEADER_FILE, FAMILY_FILE, SAMPLES_FILE] {
            brownout_testkit::fuzz_file(&format!("bench/{name}"), |path| {
                let Ok(campaign) =
                    BenchCampaign::read(&Evidence::open(&path.with_file_name("")).unwrap())
                else {
                    return false;
                };
                let cases = campaign.samples();
                for samples in &cases {
                    samples.table(&samples.metric_names());
                }
                !cases.is_empty()
            });
        }
    }

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::assert_schema_published::<CampaignHeader>(
            "campaign",
            "brownout.bench/1: campaign.json",
        );
        brownout_testkit::assert_schema_published::<SampleRow>(
            "sample",
            "brownout.bench/1: a line of samples.jsonl",
        );
    }
}
