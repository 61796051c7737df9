//! Writes a campaign as Markdown and CSV. Text from the user is escaped, so that it cannot act as
//! markup or as a spreadsheet formula.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};

use brownout_base::Check;
use brownout_report::Evidence;

use crate::Error;
use crate::family::ArmSide;
use crate::records::{BenchCampaign, MetricValue, SampleStep};

/// The files to write for `--markdown` and `--csv`.
#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    /// Where to write the summary tables as Markdown.
    pub markdown: Option<PathBuf>,
    /// Where to write every raw value as CSV, one per line.
    pub csv: Option<PathBuf>,
}

/// Puts `text` on one line, and escapes all Markdown and HTML syntax in it.
pub(crate) fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.trim().chars() {
        escaped.extend(r"\`*_[]<>|~&#$@:!".contains(character).then_some('\\'));
        escaped.push(if character.is_control() { ' ' } else { character });
    }
    escaped
}

/// Formats `table` as Markdown. The first row is the heading.
pub(crate) fn markdown_table(table: &[Vec<String>]) -> String {
    let width = table.first().map_or(0, Vec::len);
    let mut text = String::new();
    for (index, cells) in table.iter().enumerate() {
        (0..width).for_each(|column| {
            text += &format!(
                "| {} ",
                cells.get(column).map_or(String::new(), |cell| escape_markdown(cell))
            )
        });
        text +=
            &if index == 0 { format!("|\n{}|\n", "|---".repeat(width)) } else { "|\n".to_owned() };
    }
    text
}

/// Prefixes a quote to a CSV cell that a spreadsheet would evaluate as a formula.
fn escape_csv_cell(text: &str) -> String {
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
        .try_for_each(|line| file.write_record(line.iter().map(|text| escape_csv_cell(text))))
        .map_err(Error::at(path))?;
    file.flush().map_err(Error::at(path))
}

fn markdown(campaign: &BenchCampaign, admission: Option<&Check>) -> String {
    let (BenchCampaign { header, family, .. }, mut text) = (campaign, String::new());
    let (contract, timing) = (&family.contract, family.timing.get_ref());
    let source = header.source.as_ref().map(|source| {
        format!(
            "{}{}",
            source.commit,
            if source.is_dirty { ", with uncommitted changes" } else { "" }
        )
    });
    let properties = [
        ("question", Some(family.claim.0.clone())),
        (
            "admission",
            Some(
                admission
                    .map_or("none: the run used the quick form, or was killed", |check| {
                        &check.message
                    })
                    .to_owned(),
            ),
        ),
        (
            "treatment",
            Some(if header.is_same_twice {
                "none: both arms are identical (A against A)".to_owned()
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
        ("kernel", Some(header.host.describe_kernel())),
    ];
    let mut facts = vec![vec!["property".to_owned(), "value".to_owned()]];
    facts.extend(
        properties.into_iter().filter_map(|(name, fact)| Some(vec![name.to_owned(), fact?])),
    );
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
    let _ =
        write!(text, "# {}\n\n{}", escape_markdown(&family.id.get_ref().0), markdown_table(&facts));
    for samples in campaign.samples() {
        let title = samples
            .case
            .scenario
            .title
            .as_ref()
            .map_or(String::new(), |title| format!(": {}", escape_markdown(&title.0)));
        let _ = write!(
            text,
            "\n## {}{title}\n\nSamples of each arm: {}",
            escape_markdown(&samples.case.id),
            samples.valid.len()
        );
        let _ = write!(
            text,
            ". Invalid and not counted: {}. Cache: {:?}.",
            samples.invalid.len(),
            samples.case.cache
        );
        if samples.stats(crate::metrics::WALL_TIME).is_ok_and(|figure| figure.interval().is_some())
        {
            let _ = write!(
                text,
                " Each ratio is the median of candidate / baseline over the pairs, with its {}% confidence interval.",
                family.sampling().confidence
            );
        }
        let incomplete =
            if campaign.is_complete(&samples) { "" } else { " **The case is incomplete.**" };
        let _ = write!(
            text,
            "{incomplete}\n\n{}",
            markdown_table(&samples.table(&samples.metric_names()))
        );
    }
    text
}

fn csv_rows(campaign: &BenchCampaign) -> Vec<Vec<String>> {
    let heading =
        ["case", "scope", "arm", "name", "attempt", "seed", "counted", "metric", "value", "reason"];
    let mut lines = vec![heading.map(str::to_owned).to_vec()];
    for samples in campaign.samples() {
        let valid: BTreeSet<u32> = samples.valid.iter().flatten().map(|row| row.attempt).collect();
        for row in &samples.rows {
            let start = [
                row.case.clone(),
                format!("{:?}", row.scope).to_lowercase(),
                row.arm.map_or("", ArmSide::name).to_owned(),
                row.arm.map_or("", |side| campaign.family.arm_name(side)).to_owned(),
                (row.attempt + 1).to_string(),
                row.seed.to_string(),
                (row.scope == SampleStep::Work
                    || row.scope == SampleStep::Measure && valid.contains(&row.attempt))
                .to_string(),
            ];
            lines.extend(row.metrics.iter().map(|(metric, metric_value)| {
                let end = match metric_value {
                    MetricValue::Known(value) => [metric.clone(), value.to_string(), String::new()],
                    MetricValue::Missing { reason, .. } => {
                        [metric.clone(), String::new(), reason.clone()]
                    }
                };
                [&start[..], &end].concat()
            }));
        }
    }
    lines
}

impl ExportOptions {
    /// Refuses an export path inside the `evidence` directory, where it would break the seal.
    pub(crate) fn require_outside(&self, evidence: Option<&Path>) -> Result<(), Error> {
        let canonical =
            |path: &Path| brownout_sys::if_present(path.canonicalize()).map_err(Error::at(path));
        let Some(evidence) = evidence.map(canonical).transpose()?.flatten() else { return Ok(()) };
        for path in self.markdown.iter().chain(&self.csv) {
            let parent = std::path::absolute(path).map_err(Error::at(path))?.with_file_name("");
            if canonical(&parent)?.is_some_and(|parent| parent.starts_with(&evidence)) {
                return Err(brownout_report::Error::ReportInEvidence(path.clone()).into());
            }
        }
        Ok(())
    }

    pub(crate) fn write(
        &self,
        campaign: &BenchCampaign,
        admission: Option<&Check>,
    ) -> Result<(), Error> {
        self.markdown.iter().try_for_each(|path| {
            fs::write(path, markdown(campaign, admission)).map_err(Error::at(path))
        })?;
        self.csv.iter().try_for_each(|path| write_csv(path, csv_rows(campaign)))
    }
}

/// Writes `exports` from the benchmark evidence in `dir`.
pub fn export(dir: &Path, exports: &ExportOptions) -> Result<(), Error> {
    if exports.markdown.is_none() && exports.csv.is_none() {
        return Ok(());
    }
    exports.require_outside(Some(dir))?;
    let evidence = Evidence::open(dir)?;
    exports.write(
        &BenchCampaign::read(&evidence)?,
        evidence.checks().find(|check| check.id == crate::evaluate::ADMISSION),
    )
}
