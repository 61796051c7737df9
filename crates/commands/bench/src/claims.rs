//! Implements `report --claims`: checks each published sentence against the benchmark evidence that
//! it cites.

mod sentence;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use brownout_base::{Check, MetricUnit, Status, ensure, exact_size};
use brownout_report::{ConfigError, Evidence, Run, parse_toml};
use serde::Deserialize;
use toml::Spanned;

use self::sentence::{check_wording, fill_placeholders};
use crate::comparison::{CaseSamples, ComparisonMethod, ComparisonResult};
use crate::evaluate::{ADMISSION, BenchFailureClass};
use crate::export::markdown_table;
use crate::family::{FamilyItemId, NonEmptyText};
use crate::metrics::{DISK_BEFORE, LOGICAL_BEFORE, is_resource, is_work};
use crate::records::{BenchCampaign, SampleRow};
use crate::{Error, ExportOptions, custody};

/// The minimum number of hex digits with which a claims file may abbreviate a hash.
const MIN_HASH_DIGITS: usize = 12;

/// A parsed claims file, in format version 1.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClaimsFile {
    #[serde(rename = "version")]
    _version: u32,
    /// The evidence directories, by the name that claims use for them.
    evidence: BTreeMap<FamilyItemId, Spanned<EvidenceRef>>,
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
    id: FamilyItemId,
    text: NonEmptyText,
    evidence: FamilyItemId,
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
            let claim = spanned.get_ref();
            self.validate_claim(claim, ids.insert(&claim.id)).map_err(ConfigError::at(spanned))?;
        }
        Ok(())
    }

    fn validate_claim(&self, claim: &PublishedClaim, is_unique: bool) -> Result<(), String> {
        ensure!(is_unique, "two claims have the id {:?}. Rename one of them", claim.id.0);
        let (name, exists) = (&claim.evidence.0, self.evidence.contains_key(&claim.evidence));
        ensure!(exists, "this claim cites [evidence.{name}], which is missing. Add that table");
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
        campaign: &BenchCampaign,
    ) -> Result<Option<String>, Error> {
        if let Err(reason) = self.require_admitted(evidence, campaign) {
            return Ok(Some(reason));
        }
        let header = &campaign.header;
        if let Some(commit) = &self.commit {
            let source = header.source.as_ref().filter(|source| !source.is_dirty);
            let measured = source.map_or("uncommitted sources", |source| &source.commit);
            let reason =
                format!("it is about the commit {commit}, but the benchmark measured {measured}");
            return Ok((source.is_none() || !is_hash_prefix(measured, commit)).then_some(reason));
        }
        let changes = custody::changed_inputs(header, &evidence.dir().join(&header.home))?;
        Ok((!changes.is_empty()).then(|| format!("the evidence is stale: {}", changes.join("; "))))
    }

    /// Requires the cited run to be admitted, and to compare two different arms.
    fn require_admitted(
        &self,
        evidence: &Evidence,
        campaign: &BenchCampaign,
    ) -> Result<(), String> {
        let hash = evidence.manifest_hash().ok_or("the benchmark run did not finish")?;
        let expected = &self.manifest;
        ensure!(
            is_hash_prefix(hash, expected),
            "the evidence has the manifest {hash}, but the claims file expects {expected:?}"
        );
        let reasons = &campaign.header.exploratory;
        ensure!(reasons.is_empty(), "the benchmark run is exploratory: {}", reasons.join("; "));
        let admission = evidence.checks().find(|check| check.id == ADMISSION);
        let admission = admission.ok_or("the benchmark run was not admitted")?;
        ensure!(admission.status == Status::Pass, "the benchmark run was {}", admission.message);
        ensure!(
            campaign.family.baseline.is_some(),
            "the benchmark run is unpaired: the family has no baseline"
        );
        ensure!(
            !campaign.header.is_same_twice,
            "the benchmark compares A against A: both arms have the same commands, settings and binaries"
        );
        Ok(())
    }
}

/// The largest byte count that any metric or fixture of a case shows. Without this check, a case's
/// size would be only a label.
fn max_observed_bytes(samples: &CaseSamples<'_>) -> u64 {
    let row_max = |row: &&SampleRow| {
        let names =
            row.metrics.keys().filter(|name| name.ends_with("_bytes") && !name.starts_with("rss_"));
        let fixture = row.fixture.as_ref().map(|fixture| fixture.logical_bytes);
        names.filter_map(|name| row.metric(name).ok()).chain(fixture).max()
    };
    samples.rows.iter().filter_map(row_max).max().unwrap_or(0)
}

/// Whether a case's data is synthetic: declared so, mostly zeros, or mostly holes.
fn is_synthetic(samples: &CaseSamples<'_>) -> bool {
    let is_hollow =
        |row: &&SampleRow| match [DISK_BEFORE, LOGICAL_BEFORE].map(|name| row.metric(name)) {
            [Ok(allocated), Ok(logical)] if logical / 2 > allocated + (64 << 10) => true,
            _ => row.fixture.as_ref().is_some_and(|fixture| fixture.is_hollow),
        };
    let fixture = samples.case.scenario.fixture.as_ref();
    fixture.is_some_and(|name| samples.family.fixtures[name].synthetic)
        || samples.rows.iter().any(is_hollow)
}

impl PublishedClaim {
    /// Returns the claim's sentence with its values filled in, and the number of pairs behind it.
    /// The error says why the claim is refused.
    fn evaluate(&self, loaded: &LoadedEvidence) -> Result<(String, usize), String> {
        if let Some(refusal) = &loaded.refusal {
            return Err(refusal.clone());
        }
        let Self { case, metric, .. } = self;
        let cases = loaded.campaign.samples();
        let Some(samples) = cases.iter().find(|samples| samples.case.id == *case) else {
            let measured = loaded.campaign.header.cases.join(", ");
            return Err(format!(
                "the case {case:?} was not measured. The measured cases are {measured}"
            ));
        };
        let stats =
            samples.stats(metric).map_err(|reason| format!("{metric} is null: {reason}"))?;
        let says_better = self.says == ClaimStrength::Better;
        ensure!(
            stats.method != ComparisonMethod::ThreePair || !stats.has_median_loss(),
            "the candidate is worse, by a margin that the three-pair rule tolerated"
        );
        for check in loaded.evidence.checks() {
            // A gate's check id has the form DOMAIN/CASE-OR-SCENARIO/METRIC/BOUND.
            let subject =
                check.id.split_once('/').and_then(|(_, rest)| rest.rsplitn(3, '/').nth(2));
            if subject.is_some_and(|subject| samples.case.has_id(subject)) {
                let message = &check.message;
                ensure!(
                    !BenchFailureClass::Tolerated.is_stored_in(check),
                    "its case has a regression that was only tolerated: {message}"
                );
                ensure!(
                    check.status != Status::Expected || !says_better,
                    "a gate of its case was waived, so the claim needs says = \"figures\": {message}"
                );
            }
        }
        if self.kind == ClaimKind::Structural {
            let is_work_bytes =
                stats.unit == MetricUnit::Bytes && (is_work(metric) || !is_resource(metric));
            ensure!(
                stats.unit == MetricUnit::Count || is_work_bytes,
                "a structural claim must be about work counts, not time or memory"
            );
        } else {
            ensure!(
                !is_synthetic(samples),
                "the data is synthetic: the fixture is marked so, or is mostly holes or zeros"
            );
        }
        let size = samples.case.size.unwrap_or(0);
        ensure!(
            max_observed_bytes(samples) >= size / 2,
            "the case's size is {}, but no fixture, file or byte metric reaches half of that",
            exact_size(size)
        );
        if says_better {
            ensure!(
                stats.unit != MetricUnit::Nanoseconds || stats.candidate.median() > 0.0,
                "the candidate's median time is 0, so the timer measured nothing"
            );
            ensure!(
                stats.direction() == Some(ComparisonResult::Better),
                "the candidate is not shown to be better: the ratio is {}",
                stats.format_ratio().unwrap_or_default()
            );
        }
        check_wording(&self.text.0, &samples.case, says_better, &stats)?;
        Ok((fill_placeholders(&self.text.0, &samples.case, &stats)?, stats.candidate.len()))
    }
}

/// Whether the file `document` contains `sentence`, ignoring differences in whitespace.
fn is_published(sentence: &str, document: &Path) -> Result<bool, Error> {
    let normalize = |text: &str| format!(" {} ", Vec::from_iter(text.split_whitespace()).join(" "));
    let text = brownout_report::read_bytes(document, 16)?;
    Ok(normalize(&String::from_utf8_lossy(&text)).contains(&normalize(sentence)))
}

/// Checks every claim in the claims file at `path`. Writes the `exports` only if all claims hold.
pub fn check_claims(path: &Path, exports: &ExportOptions, run: &Run) -> Result<(), Error> {
    let file: ClaimsFile =
        parse_toml(&brownout_report::read_text(path)?, path, true, ClaimsFile::validate)?;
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
        let mut result = claim.evaluate(loaded);
        if let (Ok((sentence, _)), Some(document)) = (&result, &claim.document)
            && !is_published(sentence, &base_dir.join(document))?
        {
            result = Err(format!("{} does not say {sentence:?}", document.display()));
        }
        let name = &claim.id.0;
        let id = format!("claim/{name}");
        match result {
            Err(why) => {
                let check =
                    Check::new(id, Status::Fail, format!("the claim {name} is refused: {why}"));
                run.check(BenchFailureClass::DocumentationFailure.mark(check));
            }
            Ok((sentence, pairs)) => {
                run.check(Check::new(id, Status::Pass, &sentence));
                let dir = reference.dir.to_string_lossy();
                let hash = loaded.evidence.manifest_hash().unwrap_or_default();
                let row: [&str; 7] =
                    [name, &sentence, &claim.case, &claim.metric, &pairs.to_string(), &dir, hash];
                table.push(row.map(str::to_owned).to_vec());
            }
        }
    }
    if table.len() <= file.claims.len() {
        return Ok(());
    }
    exports.write_tables(|| markdown_table(&table), || table.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_claim_panics() {
        let base_dir = brownout_testkit::sample_path("");
        let parse = |text: &str| parse_toml(text, &base_dir, true, ClaimsFile::validate);
        let good = brownout_testkit::sample("claims.toml");
        let (_, reference) = parse(&good).unwrap().evidence.pop_first().unwrap();
        let loaded = reference.get_ref().open(&base_dir).unwrap();
        brownout_testkit::fuzz(&good, |text| {
            parse(text).is_ok_and(|file| {
                file.claims.iter().all(|claim| claim.get_ref().evaluate(&loaded).is_ok())
            })
        });
    }
}
