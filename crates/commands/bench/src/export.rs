//! Writes a campaign as Markdown and CSV. Text from the user is escaped, so that it cannot act as
//! markup or as a spreadsheet formula.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use brownout_base::Check;
use brownout_report::Evidence;
use brownout_sys::AtPath;

use crate::Error;
use crate::comparison::CaseSamples;
use crate::evaluate::ADMISSION;
use crate::family::ArmSide;
use crate::metrics::WALL_TIME;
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
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.trim().chars() {
        if r"\`*_[]<>|~&#$@:!".contains(character) {
            escaped.push('\\');
        }
        escaped.push(if character.is_control() { ' ' } else { character });
    }
    escaped
}

/// Formats `table` as Markdown. The first row is the heading.
pub(crate) fn markdown_table(table: &[Vec<String>]) -> String {
    let width = table.first().map_or(0, Vec::len);
    let mut text = String::new();
    for (index, cells) in table.iter().enumerate() {
        for column in 0..width {
            text +=
                &format!("| {} ", escape_markdown(cells.get(column).map_or("", String::as_str)));
        }
        text += "|\n";
        if index == 0 {
            text += &format!("{}|\n", "|---".repeat(width));
        }
    }
    text
}

/// Prefixes a quote to a CSV cell that a spreadsheet would evaluate as a formula.
fn escape_csv_cell(text: &str) -> String {
    let is_risky =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_risky { format!("'{text}") } else { text.to_owned() }
}

fn write_csv(path: &Path, lines: Vec<Vec<String>>) -> csv::Result<()> {
    let mut file = csv::Writer::from_path(path)?;
    for line in lines {
        file.write_record(line.iter().map(|text| escape_csv_cell(text)))?;
    }
    Ok(file.flush()?)
}

fn markdown(campaign: &BenchCampaign, admission: Option<&Check>) -> String {
    let BenchCampaign { header, family, .. } = campaign;
    let mut facts = Vec::new();
    let mut add = |name: &str, value: &str| facts.push(vec![name.to_owned(), value.to_owned()]);
    add("property", "value");
    add("question", &family.claim.0);
    let no_admission = "none: the run used the quick form, or was killed";
    add("admission", admission.map_or(no_admission, |check| &check.message));
    let no_treatment = "none: both arms are identical (A against A)";
    add("treatment", if header.is_same_twice { no_treatment } else { &family.treatment.0 });
    add("operation", &family.contract.operation.0);
    add("acknowledgement", &family.contract.acknowledgement.0);
    add("timer starts", &family.timing.get_ref().start.0);
    add("timer ends", &family.timing.get_ref().end.0);
    add("family sha256", &header.family_sha256);
    if let Some(source) = &header.source {
        let changes = if source.is_dirty { ", with uncommitted changes" } else { "" };
        add("commit", &format!("{}{changes}", source.commit));
    }
    add("kernel", &header.host.describe_kernel());
    let details = family.contract.details.iter().map(|(name, detail)| (name, &detail.0));
    for (name, value) in details.chain(&header.host.facts).chain(&header.identities) {
        add(name, value);
    }
    let mut text = format!("# {}\n\n", escape_markdown(&family.id.get_ref().0));
    text += &markdown_table(&facts);
    for samples in campaign.samples() {
        let CaseSamples { case, valid, invalid, .. } = &samples;
        text += &format!("\n## {}", escape_markdown(&case.id));
        if let Some(title) = &case.scenario.title {
            text += &format!(": {}", escape_markdown(&title.0));
        }
        text += &format!("\n\nSamples of each arm: {}. ", valid.len());
        text += &format!("Invalid and not counted: {}. Cache: {:?}.", invalid.len(), case.cache);
        if samples.stats(WALL_TIME).is_ok_and(|stats| stats.interval().is_some()) {
            text += &format!(" Each ratio is {}.", family.ratio_definition());
        }
        if !campaign.is_complete(&samples) {
            text += " **The case is incomplete.**";
        }
        text += &format!("\n\n{}", markdown_table(&samples.table(&samples.metric_names())));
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
            let is_counted = row.scope == SampleStep::Work
                || row.scope == SampleStep::Measure && valid.contains(&row.attempt);
            let start = [
                row.case.clone(),
                format!("{:?}", row.scope).to_lowercase(),
                row.arm.map_or("", ArmSide::name).to_owned(),
                row.arm.map_or("", |side| campaign.family.arm_name(side)).to_owned(),
                (row.attempt + 1).to_string(),
                row.seed.to_string(),
                is_counted.to_string(),
            ];
            for (metric, value) in &row.metrics {
                let (value, reason) = match value {
                    MetricValue::Known(value) => (value.to_string(), String::new()),
                    MetricValue::Missing { reason, .. } => (String::new(), reason.clone()),
                };
                lines.push([&start[..], &[metric.clone(), value, reason]].concat());
            }
        }
    }
    lines
}

impl ExportOptions {
    /// Refuses an export path inside the `evidence` directory, where it would break the seal.
    pub(crate) fn require_outside(&self, evidence: Option<&Path>) -> Result<(), Error> {
        let canonical = |path: &Path| brownout_sys::if_present(path.canonicalize()).at(path);
        let Some(evidence) = evidence.map(canonical).transpose()?.flatten() else { return Ok(()) };
        for path in self.markdown.iter().chain(&self.csv) {
            let parent = std::path::absolute(path).at(path)?.with_file_name("");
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
        self.write_tables(|| markdown(campaign, admission), || csv_rows(campaign))
    }

    /// Builds and writes whichever of the two files the user asked for.
    pub(crate) fn write_tables(
        &self,
        markdown: impl FnOnce() -> String,
        csv: impl FnOnce() -> Vec<Vec<String>>,
    ) -> Result<(), Error> {
        if let Some(path) = &self.markdown {
            fs::write(path, markdown()).at(path)?;
        }
        if let Some(path) = &self.csv {
            write_csv(path, csv()).at(path)?;
        }
        Ok(())
    }
}

/// Writes `exports` from the benchmark evidence in `dir`.
pub fn export(dir: &Path, exports: &ExportOptions) -> Result<(), Error> {
    if exports.markdown.is_none() && exports.csv.is_none() {
        return Ok(());
    }
    exports.require_outside(Some(dir))?;
    let evidence = Evidence::open(dir)?;
    let admission = evidence.checks().find(|check| check.id == ADMISSION);
    exports.write(&BenchCampaign::read(&evidence)?, admission)
}
