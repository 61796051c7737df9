//! Implements `report --claims`: checks each published sentence against the benchmark evidence that
//! it cites.

mod sentence;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status};
use brownout_report::{Evidence, Run};
use serde::Deserialize;
use toml::Spanned;

use crate::comparison::{CaseSamples, ComparisonMethod, ComparisonResult};
use crate::evaluate::ADMISSION;
use crate::export::{markdown_table, write_csv};
use crate::family::{ConfigError, Identifier, NonEmptyText, parse_toml};
use crate::records::BenchCampaign;
use crate::units::MetricUnit;
use crate::{Error, ExportOptions, custody, metrics};

/// The minimum number of hex digits with which a claims file may abbreviate a hash.
const MIN_HASH_DIGITS: usize = 12;

/// A parsed claims file, in format version 1.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClaimsFile {
    #[serde(rename = "version")]
    _version: u32,
    /// The evidence directories, by the name that claims use for them.
    evidence: BTreeMap<Identifier, Spanned<EvidenceRef>>,
    #[serde(rename = "claim")]
    claims: Vec<Spanned<PublishedClaim>>,
}

/// An `[evidence.NAME]` table: a directory of evidence, pinned by the hash of its manifest.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EvidenceRef {
    dir: PathBuf,
    manifest: String,
    /// If set, the claims describe this commit, so later changes to the sources do not make the
    /// evidence stale.
    commit: Option<String>,
}

/// A `[[claim]]` table: one sentence about one metric of one benchmark case.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PublishedClaim {
    id: Identifier,
    text: NonEmptyText,
    evidence: Identifier,
    case: String,
    metric: String,
    #[serde(default)]
    says: ClaimStrength,
    #[serde(default)]
    kind: ClaimKind,
    /// The file that publishes the sentence.
    document: Option<PathBuf>,
}

/// What a claim's sentence is allowed to assert.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum ClaimStrength {
    /// The sentence may say that the candidate is better than the baseline.
    #[default]
    Better,
    /// The sentence may only quote measured values.
    Figures,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum ClaimKind {
    /// A claim about measured performance, which needs realistic data.
    #[default]
    Empirical,
    /// A claim about work counts, for which a synthetic fixture is good enough.
    Structural,
}

impl ClaimsFile {
    fn validate(&self) -> Result<(), ConfigError> {
        let mut ids = BTreeSet::new();
        for spanned in &self.claims {
            let (claim, error) =
                (spanned.get_ref(), |cause: String| Err(ConfigError(spanned.span().start, cause)));
            if !ids.insert(&claim.id) {
                return error(format!(
                    "two claims have the id {:?}. Rename one of them",
                    claim.id.0
                ));
            }
            if !self.evidence.contains_key(&claim.evidence) {
                return error(format!(
                    "this claim cites [evidence.{}], which is missing. Add that table",
                    claim.evidence.0
                ));
            }
        }
        Ok(())
    }
}

/// A benchmark's evidence directory, loaded so that claims can be checked against it.
struct LoadedEvidence {
    evidence: Evidence,
    campaign: BenchCampaign,
    /// Why every claim that cites this evidence is refused, if it is unusable.
    refusal: Option<String>,
}

/// Whether `given` is a long enough prefix of `hash`.
fn is_hash_prefix(hash: &str, given: &str) -> bool {
    given.len() >= MIN_HASH_DIGITS && hash.starts_with(&given.to_lowercase())
}

impl EvidenceRef {
    fn open(&self, base_dir: &Path) -> Result<LoadedEvidence, Error> {
        let evidence = Evidence::open(&base_dir.join(&self.dir))?;
        let campaign = BenchCampaign::read(&evidence)?;
        let refusal = self.refusal(&evidence, &campaign)?;
        Ok(LoadedEvidence { evidence, campaign, refusal })
    }

    fn refusal(
        &self,
        evidence: &Evidence,
        BenchCampaign { header, family, .. }: &BenchCampaign,
    ) -> Result<Option<String>, Error> {
        let Some(seal) = evidence.manifest_hash() else {
            return Ok(Some("the benchmark run did not finish".to_owned()));
        };
        let admission = evidence.checks().find(|check| check.id == ADMISSION);
        let source = header
            .source
            .as_ref()
            .filter(|source| !source.is_dirty)
            .map(|source| source.commit.as_str());
        Ok(Some(if !is_hash_prefix(seal, &self.manifest) {
            format!(
                "the evidence has the manifest {seal}, but the claims file expects {:?}",
                self.manifest
            )
        } else if !header.exploratory.is_empty() {
            format!("the benchmark run is exploratory: {}", header.exploratory.join("; "))
        } else if admission.is_none_or(|check| check.status != Status::Pass) {
            format!(
                "the benchmark run was {}",
                admission.map_or("not admitted", |check| &check.message)
            )
        } else if family.baseline.is_none() {
            "the benchmark run is unpaired: the family has no baseline".to_owned()
        } else if header.is_same_twice {
            "the benchmark compares A against A: both arms have the same commands, settings and binaries"
                .to_owned()
        } else if let Some(commit) = &self.commit {
            if source.is_some_and(|source| is_hash_prefix(source, commit)) {
                return Ok(None);
            }
            format!(
                "it is about the commit {commit}, but the benchmark measured {}",
                source.unwrap_or("uncommitted sources")
            )
        } else {
            let changes = custody::changed_inputs(header, &evidence.dir().join(&header.home))?;
            if changes.is_empty() {
                return Ok(None);
            }
            format!("the evidence is stale: {}", changes.join("; "))
        }))
    }
}

/// The largest byte count that any metric or fixture of a case shows. Without this check, a case's
/// size would be only a label.
fn max_observed_bytes(samples: &CaseSamples<'_>) -> u64 {
    let row_max = |row: &&crate::records::SampleRow| {
        let names =
            row.metrics.keys().filter(|name| name.ends_with("_bytes") && !name.starts_with("rss_"));
        let fixture = row.fixture.as_ref().map(|fixture| fixture.logical_bytes);
        names.filter_map(|name| row.metric(name).ok()).chain(fixture).max()
    };
    samples.rows.iter().filter_map(row_max).max().unwrap_or(0)
}

impl PublishedClaim {
    /// Whether the case's data is synthetic: declared so, mostly zeros, or mostly holes.
    fn uses_synthetic_data(&self, samples: &CaseSamples<'_>) -> bool {
        let is_declared = samples
            .case
            .scenario
            .fixture
            .as_ref()
            .is_some_and(|name| samples.family.fixtures[name].synthetic);
        let is_sparse = |row: &&crate::records::SampleRow| {
            let space =
                row.metric(metrics::DISK_BEFORE).ok().zip(row.metric(metrics::LOGICAL_BEFORE).ok());
            space.is_some_and(|(allocated, logical)| logical / 2 > allocated + (64 << 10))
        };
        is_declared
            || samples.rows.iter().any(is_sparse)
            || samples
                .rows
                .iter()
                .any(|row| row.fixture.as_ref().is_some_and(|fixture| fixture.is_hollow))
    }

    /// Returns the claim's sentence with its values filled in, or the reason why it is refused.
    fn evaluate(&self, loaded: &LoadedEvidence) -> Result<String, String> {
        loaded.refusal.clone().map_or(Ok(()), Err)?;
        let cases = loaded.campaign.samples();
        let Some(samples) = cases.iter().find(|samples| samples.case.id == self.case) else {
            return Err(format!(
                "the case {:?} was not measured. The measured cases are {}",
                self.case,
                loaded.campaign.header.cases.join(", ")
            ));
        };
        let stats = samples
            .stats(&self.metric)
            .map_err(|reason| format!("{} is null: {reason}", self.metric))?;
        if stats.method == ComparisonMethod::ThreePair && stats.has_median_loss() {
            return Err(
                "the candidate is worse, by a margin that the three-pair rule tolerated".to_owned()
            );
        }
        // A gate's check id has the form DOMAIN/CASE-OR-SCENARIO/METRIC/BOUND.
        let is_of_case = |check: &&Check| {
            let subject =
                check.id.split_once('/').and_then(|(_, rest)| rest.rsplitn(3, '/').nth(2));
            subject.is_some_and(|subject| {
                subject == self.case || subject == samples.case.scenario.id.0
            })
        };
        for check in loaded.evidence.checks().filter(is_of_case) {
            if crate::evaluate::is_tolerated(check) {
                return Err(format!(
                    "its case has a regression that was only tolerated: {}",
                    check.message
                ));
            }
            if check.status == Status::Expected && self.says == ClaimStrength::Better {
                return Err(format!(
                    "a gate of its case was waived, so the claim needs says = \"figures\": {}",
                    check.message
                ));
            }
        }
        let is_work_count = stats.unit == MetricUnit::Count
            || stats.unit == MetricUnit::Bytes
                && (metrics::is_work(&self.metric) || !metrics::is_resource(&self.metric));
        match self.kind {
            ClaimKind::Structural if !is_work_count => {
                return Err(
                    "a structural claim must be about work counts, not time or memory".to_owned()
                );
            }
            ClaimKind::Empirical if self.uses_synthetic_data(samples) => {
                return Err(
                    "the data is synthetic: the fixture is marked so, or is mostly holes or zeros"
                        .to_owned(),
                );
            }
            _ => {}
        }
        if let Some(size) = samples.case.size.filter(|size| max_observed_bytes(samples) < size / 2)
        {
            let size = MetricUnit::Bytes.format(size as f64);
            return Err(format!(
                "the case's size is {size}, but no fixture, file or byte metric reaches half of that"
            ));
        }
        if stats.unit == MetricUnit::Time
            && stats.candidate.median() == 0.0
            && self.says == ClaimStrength::Better
        {
            return Err(
                "the candidate's median time is 0, so the timer measured nothing".to_owned()
            );
        }
        if self.says == ClaimStrength::Better && stats.direction() != Some(ComparisonResult::Better)
        {
            return Err(format!(
                "the candidate is not shown to be better: the ratio is {}",
                stats.format_ratio().unwrap_or_default()
            ));
        }
        sentence::check_wording(
            &self.text.0,
            &samples.case,
            self.says == ClaimStrength::Better,
            &stats,
        )?;
        sentence::fill_placeholders(&self.text.0, &samples.case, &stats)
    }

    /// Checks that the claim's `document` contains `sentence`, ignoring differences in whitespace.
    fn require_published(
        &self,
        sentence: &str,
        base_dir: &Path,
    ) -> Result<Result<(), String>, Error> {
        let Some(document) = &self.document else { return Ok(Ok(())) };
        let normalize =
            |text: &str| format!(" {} ", text.split_whitespace().collect::<Vec<&str>>().join(" "));
        let text = brownout_report::read_bytes(&base_dir.join(document), 16)?;
        let is_there = normalize(&String::from_utf8_lossy(&text)).contains(&normalize(sentence));
        Ok(if is_there {
            Ok(())
        } else {
            Err(format!("{} does not say {sentence:?}", document.display()))
        })
    }
}

/// Checks every claim in the claims file at `path`. Writes the `exports` only if all claims hold.
pub fn check_claims(path: &Path, exports: &ExportOptions, run: &Run) -> Result<(), Error> {
    let file: ClaimsFile =
        parse_toml(&brownout_report::read_text(path)?, path, ClaimsFile::validate)?;
    let (base_dir, mut loaded) = (path.parent().unwrap_or(path), BTreeMap::new());
    let heading = ["claim", "sentence", "case", "metric", "samples", "evidence", "manifest"];
    let mut table = vec![heading.map(str::to_owned).to_vec()];
    for claim in file.claims.iter().map(Spanned::get_ref) {
        let reference = file.evidence[&claim.evidence].get_ref();
        exports.require_outside(Some(&base_dir.join(&reference.dir)))?;
        let loaded: &LoadedEvidence = match loaded.entry(&claim.evidence) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(reference.open(base_dir)?),
        };
        let result = match claim.evaluate(loaded) {
            Ok(sentence) => claim.require_published(&sentence, base_dir)?.map(|()| sentence),
            refused => refused,
        };
        let id = format!("claim/{}", claim.id.0);
        match result {
            Err(why) => run.check(
                Check::new(id, Status::Fail, format!("the claim {} is refused: {why}", claim.id.0))
                    .note("class", "documentation failure"),
            ),
            Ok(sentence) => {
                run.check(Check::new(id, Status::Pass, &sentence));
                let cases = loaded.campaign.samples();
                let stats = cases
                    .iter()
                    .find(|samples| samples.case.id == claim.case)
                    .and_then(|samples| samples.stats(&claim.metric).ok());
                let count = stats.map_or(0, |stats| stats.candidate.len()).to_string();
                let (dir, seal) = (
                    reference.dir.display().to_string(),
                    loaded.evidence.manifest_hash().unwrap_or_default().to_owned(),
                );
                table.push(vec![
                    claim.id.0.clone(),
                    sentence,
                    claim.case.clone(),
                    claim.metric.clone(),
                    count,
                    dir,
                    seal,
                ]);
            }
        }
    }
    if table.len() <= file.claims.len() {
        return Ok(());
    }
    exports.markdown.iter().try_for_each(|path| {
        std::fs::write(path, markdown_table(&table)).map_err(Error::at(path))
    })?;
    exports.csv.iter().try_for_each(|path| write_csv(path, table.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_claim_panics() {
        let base_dir = brownout_testkit::sample_path("");
        let parse = |text: &str| parse_toml(text, &base_dir, ClaimsFile::validate);
        let good = brownout_testkit::sample("claims.toml");
        let loaded = parse(&good)
            .unwrap()
            .evidence
            .values()
            .next()
            .unwrap()
            .get_ref()
            .open(&base_dir)
            .unwrap();
        brownout_testkit::fuzz(&good, |text| {
            parse(text).is_ok_and(|file| {
                file.claims.iter().all(|claim| claim.get_ref().evaluate(&loaded).is_ok())
            })
        });
    }
}
