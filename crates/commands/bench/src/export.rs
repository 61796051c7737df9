//! Markdown and CSV, made from a campaign's rows alone. Users' text stays text in both.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};

use brownout_base::Check;
use brownout_report::Evidence;

use crate::Error;
use crate::family::Side;
use crate::records::{Campaign, Reading, Scope};

/// The tables that the user asks for.
#[derive(Clone, Debug, Default)]
pub struct Exports {
    /// Figures to read.
    pub markdown: Option<PathBuf>,
    /// Raw values, one to a line.
    pub csv: Option<PathBuf>,
}

/// `text` on one line, with nothing in it that Markdown or HTML would obey.
pub(crate) fn plain(text: &str) -> String {
    let mut plain = String::new();
    for letter in text.trim().chars() {
        plain.extend(r"\`*_[]<>|~&#$@:!".contains(letter).then_some('\\'));
        plain.push(if letter.is_control() { ' ' } else { letter });
    }
    plain
}

/// Its first line is the heading.
pub(crate) fn markdown_table(table: &[Vec<String>]) -> String {
    let width = table.first().map_or(0, Vec::len);
    let mut text = String::new();
    for (index, cells) in table.iter().enumerate() {
        (0..width).for_each(|column| {
            text += &format!("| {} ", cells.get(column).map_or(String::new(), |cell| plain(cell)))
        });
        text +=
            &if index == 0 { format!("|\n{}|\n", "|---".repeat(width)) } else { "|\n".to_owned() };
    }
    text
}

/// A spreadsheet would take some cells for formulas.
fn cell(text: &str) -> String {
    let is_risky =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_risky { format!("'{text}") } else { text.to_owned() }
}

pub(crate) fn write_csv(
    path: &Path,
    lines: impl IntoIterator<Item = Vec<String>>,
) -> Result<(), Error> {
    let mut file = csv::Writer::from_path(path).map_err(Error::at(path))?;
    lines
        .into_iter()
        .try_for_each(|line| file.write_record(line.iter().map(|text| cell(text))))
        .map_err(Error::at(path))?;
    file.flush().map_err(Error::at(path))
}

fn markdown(campaign: &Campaign, admission: Option<&Check>) -> String {
    let (Campaign { header, family, .. }, mut text) = (campaign, String::new());
    let (contract, timing) = (&family.contract, family.timing.get_ref());
    let source = header.source.as_ref().map(|source| {
        format!("{}{}", source.commit, if source.is_dirty { ", with changes" } else { "" })
    });
    let said = [
        ("question", Some(family.claim.0.clone())),
        (
            "admission",
            Some(
                admission
                    .map_or("none: the run is of the quick form, or was killed", |check| {
                        &check.message
                    })
                    .to_owned(),
            ),
        ),
        (
            "treatment",
            Some(if header.is_same_twice {
                "none: A against A".to_owned()
            } else {
                family.treatment.0.clone()
            }),
        ),
        ("operation", Some(contract.operation.0.clone())),
        ("acknowledgement", Some(contract.acknowledgement.0.clone())),
        ("timer starts", Some(timing.start.0.clone())),
        ("timer ends", Some(timing.end.0.clone())),
        ("family sha256", Some(header.family_sha256.clone())),
        ("commit", source),
        ("kernel", Some(header.host.kernel_line())),
    ];
    let mut facts = vec![vec!["what".to_owned(), "is".to_owned()]];
    facts.extend(said.into_iter().filter_map(|(name, fact)| Some(vec![name.to_owned(), fact?])));
    facts
        .extend(contract.details.iter().map(|(name, detail)| vec![name.clone(), detail.0.clone()]));
    facts.extend(
        header
            .host
            .facts
            .iter()
            .chain(&header.identities)
            .map(|(name, fact)| vec![name.clone(), fact.clone()]),
    );
    // Writing to a string cannot fail.
    let _ = write!(text, "# {}\n\n{}", plain(&family.id.get_ref().0), markdown_table(&facts));
    for samples in campaign.samples() {
        let title = samples
            .case
            .scenario
            .title
            .as_ref()
            .map_or(String::new(), |title| format!(": {}", plain(&title.0)));
        let _ = write!(
            text,
            "\n## {}{title}\n\nSamples of each arm: {}",
            plain(&samples.case.id),
            samples.valid.len()
        );
        let _ = write!(
            text,
            ". Invalid and not counted: {}. Cache: {:?}.",
            samples.invalid.len(),
            samples.case.cache
        );
        if samples.figure(crate::meter::WALL).is_ok_and(|figure| figure.interval().is_some()) {
            let _ = write!(
                text,
                " A ratio is the median of candidate over baseline, with its {}% interval.",
                family.sampling().confidence
            );
        }
        let incomplete =
            if campaign.is_complete(&samples) { "" } else { " **The case is incomplete.**" };
        let _ =
            write!(text, "{incomplete}\n\n{}", markdown_table(&samples.table(&samples.metrics())));
    }
    text
}

fn raw_values(campaign: &Campaign) -> Vec<Vec<String>> {
    let heading =
        ["case", "scope", "arm", "name", "attempt", "seed", "counted", "metric", "value", "reason"];
    let mut lines = vec![heading.map(str::to_owned).to_vec()];
    for samples in campaign.samples() {
        let valid: BTreeSet<u32> = samples.valid.iter().flatten().map(|row| row.attempt).collect();
        for row in &samples.rows {
            let start = [
                row.case.clone(),
                format!("{:?}", row.scope).to_lowercase(),
                row.arm.map_or("", Side::word).to_owned(),
                row.arm.map_or("", |side| campaign.family.arm_name(side)).to_owned(),
                (row.attempt + 1).to_string(),
                row.seed.to_string(),
                (row.scope == Scope::Work
                    || row.scope == Scope::Measure && valid.contains(&row.attempt))
                .to_string(),
            ];
            lines.extend(row.metrics.iter().map(|(metric, reading)| {
                let end = match reading {
                    Reading::Known(value) => [metric.clone(), value.to_string(), String::new()],
                    Reading::Missing { reason, .. } => {
                        [metric.clone(), String::new(), reason.clone()]
                    }
                };
                [&start[..], &end].concat()
            }));
        }
    }
    lines
}

impl Exports {
    pub(crate) fn require_outside(&self, evidence: Option<&Path>) -> Result<(), Error> {
        let real =
            |path: &Path| brownout_sys::if_present(path.canonicalize()).map_err(Error::at(path));
        let Some(evidence) = evidence.map(real).transpose()?.flatten() else { return Ok(()) };
        for path in self.markdown.iter().chain(&self.csv) {
            let parent = std::path::absolute(path).map_err(Error::at(path))?.with_file_name("");
            if real(&parent)?.is_some_and(|parent| parent.starts_with(&evidence)) {
                return Err(brownout_report::Error::ReportInEvidence(path.clone()).into());
            }
        }
        Ok(())
    }

    pub(crate) fn write(
        &self,
        campaign: &Campaign,
        admission: Option<&Check>,
    ) -> Result<(), Error> {
        self.markdown.iter().try_for_each(|path| {
            fs::write(path, markdown(campaign, admission)).map_err(Error::at(path))
        })?;
        self.csv.iter().try_for_each(|path| write_csv(path, raw_values(campaign)))
    }
}

/// Writes `exports` from the evidence of a benchmark in `dir`.
pub fn export(dir: &Path, exports: &Exports) -> Result<(), Error> {
    if exports.markdown.is_none() && exports.csv.is_none() {
        return Ok(());
    }
    exports.require_outside(Some(dir))?;
    let evidence = Evidence::open(dir)?;
    exports.write(
        &Campaign::read(&evidence)?,
        evidence.checks().find(|check| check.id == crate::judge::ADMISSION),
    )
}
