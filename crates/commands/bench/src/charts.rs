//! Builds the HTML report's charts of a campaign: every sample, and how the medians scale with
//! size.

use std::collections::BTreeSet;

use brownout_base::{Axis, Chart, Figure as Picture, FigureData, MetricUnit as Measure, TableCell};
use brownout_report::Run;

use crate::comparison::CaseSamples;
use crate::metrics;
use crate::records::BenchCampaign;
use crate::stats::SortedValues;
use crate::units::MetricUnit;

/// The maximum number of metrics charted for each case. The case's table lists all of them.
const MAX_METRICS: usize = 2;
const MAX_CASES: usize = 100;
const MAX_PAIRS: usize = 1000;

fn axis_unit(metric: &str) -> Measure {
    match MetricUnit::of(metric) {
        Some(MetricUnit::Time) => Measure::Nanoseconds,
        Some(MetricUnit::Bytes) => Measure::Bytes,
        Some(MetricUnit::ByteRate) => Measure::BytesPerSecond,
        Some(MetricUnit::Rate) => Measure::PerSecond,
        Some(MetricUnit::Count) | None => Measure::Count,
    }
}

/// The metrics to chart for a case, gated ones first. Work counts and metrics that never vary are
/// left out.
fn charted_metrics(samples: &CaseSamples<'_>) -> Vec<String> {
    let gated = samples.family.gates_of(samples.case.scenario).map(|gate| gate.metric.clone());
    let varies = |metric: &String| {
        samples
            .stats(metric)
            .is_ok_and(|figure| figure.raw.concat().windows(2).any(|pair| pair[0] != pair[1]))
    };
    let mut seen = BTreeSet::new();
    (gated.chain(samples.metric_names()))
        .filter(|metric| !metrics::is_work(metric) && varies(metric) && seen.insert(metric.clone()))
        .take(MAX_METRICS)
        .collect()
}

fn arm_names(samples: &CaseSamples<'_>) -> impl Iterator<Item = String> {
    samples.family.sides().iter().map(|&side| samples.family.arm_name(side).to_owned())
}

/// A scatter chart of `metric` in each valid pair.
fn samples_chart(samples: &CaseSamples<'_>, metric: &str) -> Option<Picture> {
    let numbered = |values: Vec<f64>| {
        values
            .into_iter()
            .take(MAX_PAIRS)
            .zip(1..)
            .map(|(value, pair)| [f64::from(pair), value])
            .collect()
    };
    let chart = Chart {
        axes: [
            Axis::linear("pair, in run order", Measure::Count),
            Axis::linear(metric, axis_unit(metric)),
        ],
        series: arm_names(samples)
            .zip(samples.stats(metric).ok()?.raw.into_iter().map(numbered))
            .collect(),
        is_joined: false,
    };
    let (all, title) =
        (samples.valid.len(), format!("{}: each sample of {metric}", samples.case.id));
    let caption = format!(
        "Shows {} of {all} valid pairs. {} invalid pairs are left out.",
        all.min(MAX_PAIRS),
        samples.invalid.len()
    );
    Some(Picture::new(title, FigureData::Chart(chart)).with_caption(caption))
}

/// A log-log chart of the median of `metric` against size. `sizes` are the cases of one scenario.
fn scaling_chart(sizes: &[&CaseSamples<'_>], metric: &str) -> Option<Picture> {
    let first = sizes.first().filter(|_| sizes.len() > 1)?;
    let medians = |arm: usize| {
        let point = |samples: &&CaseSamples<'_>| {
            let values = samples.stats(metric).ok()?.raw.into_iter().nth(arm)?;
            Some([samples.case.size? as f64, SortedValues::new(values)?.median()])
        };
        let mut points: Vec<[f64; 2]> = sizes.iter().filter_map(point).collect();
        points.sort_by(|a, b| a[0].total_cmp(&b[0]));
        points
    };
    let chart = Chart {
        axes: [
            Axis::logarithmic("size", Measure::Bytes),
            Axis::logarithmic(metric, axis_unit(metric)),
        ],
        series: arm_names(first).zip((0..).map(medians)).collect(),
        is_joined: true,
    };
    let ids: Vec<&str> = sizes.iter().map(|samples| samples.case.id.as_str()).collect();
    let caption = format!("The medians of {}. Both axes are logarithmic.", ids.join(", "));
    Some(
        Picture::new(format!("How {metric} scales"), FigureData::Chart(chart))
            .with_caption(caption),
    )
}

pub(crate) fn report_charts(campaign: &BenchCampaign, run: &Run) {
    let mut cases = campaign.samples();
    cases.retain(|samples| !samples.valid.is_empty());
    cases.truncate(MAX_CASES);
    for (index, samples) in cases.iter().enumerate() {
        let is_same_scenario = |other: &&CaseSamples<'_>| {
            std::ptr::eq(other.case.scenario, samples.case.scenario)
                && other.case.cache == samples.case.cache
        };
        if !cases[..index].iter().any(|other| is_same_scenario(&other)) {
            let sizes: Vec<&CaseSamples<'_>> = cases.iter().filter(is_same_scenario).collect();
            charted_metrics(samples)
                .iter()
                .filter_map(|metric| scaling_chart(&sizes, metric))
                .for_each(|figure| run.figure(figure));
        }
    }
    for samples in &cases {
        charted_metrics(samples)
            .iter()
            .filter_map(|metric| samples_chart(samples, metric))
            .for_each(|figure| run.figure(figure));
        let rows = samples
            .table(&samples.metric_names())
            .into_iter()
            .map(|row| row.into_iter().map(TableCell::from).collect());
        run.figure(Picture::new(
            format!("{}: all metrics", samples.case.id),
            FigureData::Table(rows.collect()),
        ));
    }
}
