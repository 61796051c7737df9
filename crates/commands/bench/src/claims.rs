//! A claims file, format 1: each published sentence, bound to the evidence that supports it.

mod sentence;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status};
use brownout_report::{Evidence, Run};
use serde::Deserialize;
use toml::Spanned;

use crate::export::{markdown_table, write_csv};
use crate::family::{Flaw, Name, Words, parse_toml};
use crate::figures::{Change, Method, Samples};
use crate::judge::ADMISSION;
use crate::records::Campaign;
use crate::units::Unit;
use crate::{Error, Exports, custody, meter};

/// The fewest digits of a hash that name it.
const SHORTEST_HASH: usize = 12;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Claims {
    #[serde(rename = "version")]
    _version: u32,
    /// Each evidence directory, by the name that claims know it by.
    evidence: BTreeMap<Name, Spanned<Binding>>,
    #[serde(rename = "claim")]
    claims: Vec<Spanned<Claim>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Binding {
    dir: PathBuf,
    manifest: String,
    /// With it the claims are about that commit, and not about the present sources.
    commit: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Claim {
    id: Name,
    text: Words,
    evidence: Name,
    case: String,
    metric: String,
    #[serde(default)]
    says: Says,
    #[serde(default)]
    kind: Kind,
    /// The file that publishes the sentence.
    document: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Says {
    /// That the candidate is better.
    #[default]
    Better,
    /// Only what was measured.
    Figures,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    #[default]
    Empirical,
    /// About counts of work, which a synthetic fixture can show.
    Structural,
}

impl Claims {
    fn check(&self) -> Result<(), Flaw> {
        let mut ids = BTreeSet::new();
        for at in &self.claims {
            let (claim, flaw) = (at.get_ref(), |cause: String| Err(Flaw(at.span().start, cause)));
            if !ids.insert(&claim.id) {
                return flaw(format!("two claims have the id {:?}. Rename one", claim.id.0));
            }
            if !self.evidence.contains_key(&claim.evidence) {
                return flaw(format!("there is no [evidence.{}]. Add it", claim.evidence.0));
            }
        }
        Ok(())
    }
}

/// Evidence that has been read, and why no claim may rest on it.
struct Opened {
    evidence: Evidence,
    campaign: Campaign,
    objection: Option<String>,
}

fn names(hash: &str, given: &str) -> bool {
    given.len() >= SHORTEST_HASH && hash.starts_with(&given.to_lowercase())
}

impl Binding {
    fn open(&self, home: &Path) -> Result<Opened, Error> {
        let evidence = Evidence::open(&home.join(&self.dir))?;
        let campaign = Campaign::read(&evidence)?;
        let objection = self.objection(&evidence, &campaign)?;
        Ok(Opened { evidence, campaign, objection })
    }

    fn objection(
        &self,
        evidence: &Evidence,
        Campaign { header, family, .. }: &Campaign,
    ) -> Result<Option<String>, Error> {
        let Some(seal) = evidence.seal() else {
            return Ok(Some("its run did not finish".to_owned()));
        };
        let admission = evidence.checks().find(|check| check.id == ADMISSION);
        let source = header
            .source
            .as_ref()
            .filter(|source| !source.is_dirty)
            .map(|source| source.commit.as_str());
        Ok(Some(if !names(seal, &self.manifest) {
            format!("its evidence has the manifest {seal}, and not {:?}", self.manifest)
        } else if !header.exploratory.is_empty() {
            format!("its run is exploratory: {}", header.exploratory.join("; "))
        } else if admission.is_none_or(|check| check.status != Status::Pass) {
            format!("its run was {}", admission.map_or("not admitted", |check| &check.message))
        } else if family.baseline.is_none() {
            "its run is unpaired: the family has no baseline".to_owned()
        } else if header.is_same_twice {
            "its run is of A against A: the arms have the same commands, settings and binaries"
                .to_owned()
        } else if let Some(commit) = &self.commit {
            if source.is_some_and(|source| names(source, commit)) {
                return Ok(None);
            }
            format!(
                "it is about the commit {commit}, and its run was of {}",
                source.unwrap_or("sources that no commit holds")
            )
        } else {
            let changes = custody::changes(header, &evidence.dir().join(&header.home))?;
            if changes.is_empty() {
                return Ok(None);
            }
            format!("its evidence is stale: {}", changes.join("; "))
        }))
    }
}

/// The most that a case is seen to have held or moved. A size is otherwise only a label.
fn most_bytes(samples: &Samples<'_>) -> u64 {
    let of_row = |row: &&crate::records::Row| {
        let names =
            row.metrics.keys().filter(|name| name.ends_with("_bytes") && !name.starts_with("rss_"));
        let fixture = row.fixture.as_ref().map(|fixture| fixture.logical_bytes);
        names.filter_map(|name| row.get(name).ok()).chain(fixture).max()
    };
    samples.rows.iter().filter_map(of_row).max().unwrap_or(0)
}

impl Claim {
    fn rests_on_synthetic(&self, samples: &Samples<'_>) -> bool {
        let is_declared = samples
            .case
            .scenario
            .fixture
            .as_ref()
            .is_some_and(|name| samples.family.fixtures[name].synthetic);
        let is_sparse = |row: &&crate::records::Row| {
            let space = row.get(meter::DISK_BEFORE).ok().zip(row.get(meter::LOGICAL_BEFORE).ok());
            space.is_some_and(|(allocated, logical)| logical / 2 > allocated + (64 << 10))
        };
        is_declared
            || samples.rows.iter().any(is_sparse)
            || samples
                .rows
                .iter()
                .any(|row| row.fixture.as_ref().is_some_and(|fixture| fixture.is_hollow))
    }

    /// The sentence with its figures, or why it is refused.
    fn judge(&self, opened: &Opened) -> Result<String, String> {
        opened.objection.clone().map_or(Ok(()), Err)?;
        let cases = opened.campaign.samples();
        let Some(samples) = cases.iter().find(|samples| samples.case.id == self.case) else {
            return Err(format!(
                "{:?} was not measured. The cases are {}",
                self.case,
                opened.campaign.header.cases.join(", ")
            ));
        };
        let figure = samples
            .figure(&self.metric)
            .map_err(|reason| format!("{} is null: {reason}", self.metric))?;
        if figure.method == Method::ThreePair && figure.leans_worse() {
            return Err("it rests on a loss that the three-pair rule tolerated".to_owned());
        }
        // The id of a gate is its domain, its case or its scenario, its metric and its bound.
        let is_of_case = |check: &&Check| {
            let subject =
                check.id.split_once('/').and_then(|(_, rest)| rest.rsplitn(3, '/').nth(2));
            subject.is_some_and(|subject| {
                subject == self.case || subject == samples.case.scenario.id.0
            })
        };
        for check in opened.evidence.checks().filter(is_of_case) {
            if crate::judge::is_tolerated(check) {
                return Err(format!("it rests on a tolerated result: {}", check.message));
            }
            if check.status == Status::Expected && self.says == Says::Better {
                return Err(format!(
                    "a gate of its case was waived, so it may only give figures: {}",
                    check.message
                ));
            }
        }
        let is_of_work = figure.unit == Unit::Count
            || figure.unit == Unit::Bytes
                && (meter::is_work(&self.metric) || !meter::is_resource(&self.metric));
        match self.kind {
            Kind::Structural if !is_of_work => {
                return Err(
                    "a structural claim is about counts of work, and not time or memory".to_owned()
                );
            }
            Kind::Empirical if self.rests_on_synthetic(samples) => {
                return Err(
                    "its size is synthetic: the fixture says so, or is mostly holes or zeros"
                        .to_owned(),
                );
            }
            _ => {}
        }
        if let Some(size) = samples.case.size.filter(|size| most_bytes(samples) < size / 2) {
            let size = Unit::Bytes.show(size as f64);
            return Err(format!(
                "its case is of {size}, and no file or count of bytes in it is half as large"
            ));
        }
        if figure.unit == Unit::Time
            && figure.candidate.median() == 0.0
            && self.says == Says::Better
        {
            return Err("its timer reads 0, so it has timed nothing".to_owned());
        }
        if self.says == Says::Better && figure.direction() != Some(Change::Better) {
            return Err(format!(
                "the candidate is not shown to be better: the ratio is {}",
                figure.ratio_cell().unwrap_or_default()
            ));
        }
        sentence::check_words(&self.text.0, &samples.case, self.says == Says::Better, &figure)?;
        sentence::fill(&self.text.0, &samples.case, &figure)
    }

    fn require_published(&self, sentence: &str, home: &Path) -> Result<Result<(), String>, Error> {
        let Some(document) = &self.document else { return Ok(Ok(())) };
        let words =
            |text: &str| format!(" {} ", text.split_whitespace().collect::<Vec<&str>>().join(" "));
        let text = brownout_report::read_bytes(&home.join(document), 16)?;
        let is_there = words(&String::from_utf8_lossy(&text)).contains(&words(sentence));
        Ok(if is_there {
            Ok(())
        } else {
            Err(format!("{} does not say {sentence:?}", document.display()))
        })
    }
}

/// Judges each claim in the file `path`. The `exports` are written only if all hold.
pub fn check_claims(path: &Path, exports: &Exports, run: &Run) -> Result<(), Error> {
    let file: Claims = parse_toml(&brownout_report::read_text(path)?, path, Claims::check)?;
    let (home, mut opened) = (path.parent().unwrap_or(path), BTreeMap::new());
    let heading = ["claim", "sentence", "case", "metric", "samples", "evidence", "manifest"];
    let mut table = vec![heading.map(str::to_owned).to_vec()];
    for claim in file.claims.iter().map(Spanned::get_ref) {
        let binding = file.evidence[&claim.evidence].get_ref();
        exports.require_outside(Some(&home.join(&binding.dir)))?;
        let opened: &Opened = match opened.entry(&claim.evidence) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(binding.open(home)?),
        };
        let judged = match claim.judge(opened) {
            Ok(sentence) => claim.require_published(&sentence, home)?.map(|()| sentence),
            refused => refused,
        };
        let id = format!("claim/{}", claim.id.0);
        match judged {
            Err(why) => run.check(
                Check::new(id, Status::Fail, format!("{} is refused: {why}", claim.id.0))
                    .note("class", "documentation failure"),
            ),
            Ok(sentence) => {
                run.check(Check::new(id, Status::Pass, &sentence));
                let cases = opened.campaign.samples();
                let figure = cases
                    .iter()
                    .find(|samples| samples.case.id == claim.case)
                    .and_then(|samples| samples.figure(&claim.metric).ok());
                let count = figure.map_or(0, |figure| figure.candidate.len()).to_string();
                let (dir, seal) = (
                    binding.dir.display().to_string(),
                    opened.evidence.seal().unwrap_or_default().to_owned(),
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
        let home = brownout_testkit::sample_path("");
        let binding = |text: &str| parse_toml(text, &home, Claims::check);
        let good = brownout_testkit::sample("claims.toml");
        let opened = binding(&good)
            .unwrap()
            .evidence
            .values()
            .next()
            .unwrap()
            .get_ref()
            .open(&home)
            .unwrap();
        brownout_testkit::fuzz(&good, |text| {
            binding(text).is_ok_and(|file| {
                file.claims.iter().all(|claim| claim.get_ref().judge(&opened).is_ok())
            })
        });
    }
}
