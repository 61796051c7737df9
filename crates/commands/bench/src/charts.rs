//! Builds the HTML report's charts of a campaign: every sample, and how the medians scale with
//! size.

use std::collections::BTreeSet;

use brownout_base::{Axis, Chart, Figure, FigureData, MetricUnit, TableCell};
use brownout_report::Run;

use crate::comparison::CaseSamples;
use crate::metrics;
use crate::records::BenchCampaign;
use crate::stats::SortedValues;

/// The maximum number of metrics charted for each case. The case's table lists all of them.
const MAX_METRICS: usize = 2;
const MAX_CASES: usize = 100;
const MAX_PAIRS: usize = 1000;

/// The metrics to chart for a case, gated ones first. Work counts and metrics that never vary are
/// left out.
fn charted_metrics(samples: &CaseSamples<'_>) -> Vec<String> {
    let gated = samples.family.gates_of(samples.case.scenario).map(|gate| gate.metric.clone());
    let varies = |metric: &String| {
        let values = samples.stats(metric).map_or(Vec::new(), |stats| stats.raw.concat());
        values.windows(2).any(|pair| pair[0] != pair[1])
    };
    let mut seen = BTreeSet::new();
    (gated.chain(samples.metric_names()))
        .filter(|metric| !metrics::is_work(metric) && varies(metric) && seen.insert(metric.clone()))
        .take(MAX_METRICS)
        .collect()
}

/// A scatter chart of `metric` in each valid pair.
fn samples_chart(samples: &CaseSamples<'_>, metric: &str) -> Option<Figure> {
    let raw = samples.stats(metric).ok()?.raw;
    let numbered = |values: Vec<f64>| {
        (1..=MAX_PAIRS).zip(values).map(|(pair, value)| [pair as f64, value]).collect()
    };
    let chart = Chart {
        axes: [
            Axis::linear("pair, in run order", MetricUnit::Count),
            Axis::linear(metric, MetricUnit::of_metric(metric)?),
        ],
        series: samples.family.arm_names().zip(raw.into_iter().map(numbered)).collect(),
        is_joined: false,
    };
    let all = samples.valid.len();
    let title = format!("{}: each sample of {metric}", samples.case.id);
    let caption = format!(
        "Shows {} of {all} valid pairs. {} invalid pairs are left out.",
        all.min(MAX_PAIRS),
        samples.invalid.len()
    );
    Some(Figure::new(title, FigureData::Chart(chart)).with_caption(caption))
}

/// A log-log chart of the median of `metric` against size. `sizes` are the cases of one scenario.
fn scaling_chart(sizes: &[CaseSamples<'_>], metric: &str) -> Option<Figure> {
    let first = sizes.first().filter(|_| sizes.len() > 1)?;
    let medians = |arm: usize| {
        let point = |samples: &CaseSamples<'_>| {
            let values = samples.stats(metric).ok()?.raw.into_iter().nth(arm)?;
            Some([samples.case.size? as f64, SortedValues::new(values)?.median()])
        };
        let mut points: Vec<[f64; 2]> = sizes.iter().filter_map(point).collect();
        points.sort_by(|a, b| a[0].total_cmp(&b[0]));
        points
    };
    let chart = Chart {
        axes: [
            Axis::logarithmic("size", MetricUnit::Bytes),
            Axis::logarithmic(metric, MetricUnit::of_metric(metric)?),
        ],
        series: first.family.arm_names().zip((0..).map(medians)).collect(),
        is_joined: true,
    };
    let ids: Vec<&str> = sizes.iter().map(|samples| samples.case.id.as_str()).collect();
    let caption = format!("The medians of {}. Both axes are logarithmic.", ids.join(", "));
    let title = format!("How {metric} scales");
    Some(Figure::new(title, FigureData::Chart(chart)).with_caption(caption))
}

pub(crate) fn report_charts(campaign: &BenchCampaign, run: &Run) {
    let mut cases = campaign.samples();
    cases.retain(|samples| !samples.valid.is_empty());
    cases.truncate(MAX_CASES);
    for sizes in cases.chunk_by(|one, other| one.case.scenario.id == other.case.scenario.id) {
        for figure in charted_metrics(&sizes[0]).iter().filter_map(|it| scaling_chart(sizes, it)) {
            run.figure(figure);
        }
    }
    for samples in &cases {
        for figure in charted_metrics(samples).iter().filter_map(|it| samples_chart(samples, it)) {
            run.figure(figure);
        }
        let table = samples.table(&samples.metric_names());
        let rows = table.into_iter().map(|row| row.into_iter().map(TableCell::from).collect());
        let title = format!("{}: all metrics", samples.case.id);
        run.figure(Figure::new(title, FigureData::Table(rows.collect())));
    }
}
