//! Formats a case's results for the terminal: a table of its metrics, and its raw times.

use brownout_base::{Check, MetricUnit};

use crate::comparison::CaseSamples;
use crate::metrics::{WALL_TIME, is_resource};
use crate::records::{BenchCampaign, FamilyOrigin};

const MAX_TIMES_SHOWN: usize = 40;
const TIMES_PER_LINE: usize = 10;
/// The prefixes of metrics that the table leaves out unless they have a gate.
const DETAILS: [&str; 5] =
    ["external_user", "external_system", "sampling_first", "sampling_last", "sampling_interval"];

fn align_columns(table: &[Vec<String>]) -> Vec<String> {
    let mut lines = vec![String::new(); table.len()];
    for column in 0..table.iter().map(Vec::len).max().unwrap_or(0) {
        // The last cell of a row does not set a width: the reason for a null spans several columns.
        let inner = table.iter().filter(|cells| column + 1 < cells.len());
        let width = inner.map(|cells| cells[column].chars().count()).max().unwrap_or(0);
        for (line, cells) in lines.iter_mut().zip(table) {
            *line += &format!("{:width$}  ", cells.get(column).map_or("", String::as_str));
        }
    }
    lines.iter().map(|line| line.trim_end().to_owned()).collect()
}

/// Adds the results of a case to `check`, if the case has any valid sample.
pub(super) fn add_to(
    mut check: Check,
    campaign: &BenchCampaign,
    samples: &CaseSamples<'_>,
) -> Check {
    let BenchCampaign { header, family, .. } = campaign;
    let Ok(wall) = samples.stats(WALL_TIME) else { return check };
    let is_gated =
        |metric: &str| family.gates_of(samples.case.scenario).any(|gate| gate.metric == metric);
    let mut shown = samples.metric_names();
    shown.retain(|metric| {
        let is_zero = samples
            .stats(metric)
            .is_ok_and(|stats| stats.raw.iter().flatten().all(|&it| it == 0.0));
        let is_detail = DETAILS.iter().any(|prefix| metric.starts_with(prefix));
        is_gated(metric) || !(is_detail || is_resource(metric) && is_zero)
    });
    check.detail.excerpt = align_columns(&samples.table(&shown));
    let timed = shown.iter().find(|metric| is_gated(metric) && metric.ends_with("_ns"));
    let timed = timed.map_or(WALL_TIME, String::as_str);
    let raw_times = samples.stats(timed).map_or(Vec::new(), |stats| stats.raw);
    for (raw, side) in raw_times.iter().zip(family.sides()) {
        let format = |&time: &f64| MetricUnit::Nanoseconds.format(time);
        let times: Vec<String> = raw.iter().take(MAX_TIMES_SHOWN).map(format).collect();
        let lines: Vec<String> = times.chunks(TIMES_PER_LINE).map(|line| line.join(", ")).collect();
        let more =
            if raw.len() > times.len() { "\nand more: --csv writes all of them" } else { "" };
        check = check.note(side.name(), format!("{timed}:\n{}{more}", lines.join("\n")));
    }
    if wall.interval().is_some() {
        check = check.note("ratio", family.ratio_definition());
    }
    if let Some(row) = samples.rows.iter().find(|row| row.fixture.is_some()) {
        check = check.note("fixture", &row.ending);
    }
    if header.form == FamilyOrigin::BuiltIn || header.host.is_debug() {
        check = check.note("kernel", header.host.describe_kernel());
    }
    check
}
