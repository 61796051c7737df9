//! A campaign's samples and their scaling, for the HTML page.

use std::collections::BTreeSet;

use brownout_base::{Axis, Cell, Chart, Drawing, Figure as Picture, Unit as Measure};
use brownout_report::Run;

use crate::figures::Samples;
use crate::meter;
use crate::records::Campaign;
use crate::stats::Sorted;
use crate::units::Unit;

/// Of each case. Its table has the others.
const MOST_METRICS: usize = 2;
const MOST_CASES: usize = 100;
const MOST_PAIRS: usize = 1000;

fn measure(metric: &str) -> Measure {
    match Unit::of(metric) {
        Some(Unit::Time) => Measure::Nanoseconds,
        Some(Unit::Bytes) => Measure::Bytes,
        Some(Unit::ByteRate) => Measure::BytesPerSecond,
        Some(Unit::Rate) => Measure::PerSecond,
        Some(Unit::Count) | None => Measure::Count,
    }
}

/// Those that are judged come first. One that is counted once, or never varies, has nothing to show.
fn chief_metrics(samples: &Samples<'_>) -> Vec<String> {
    let gated = samples.family.gates_of(samples.case.scenario).map(|gate| gate.metric.clone());
    let varies = |metric: &String| {
        samples
            .figure(metric)
            .is_ok_and(|figure| figure.raw.concat().windows(2).any(|pair| pair[0] != pair[1]))
    };
    let mut seen = BTreeSet::new();
    (gated.chain(samples.metrics()))
        .filter(|metric| !meter::is_work(metric) && varies(metric) && seen.insert(metric.clone()))
        .take(MOST_METRICS)
        .collect()
}

fn arms(samples: &Samples<'_>) -> impl Iterator<Item = String> {
    samples.family.sides().iter().map(|&side| samples.family.arm_name(side).to_owned())
}

fn pairs(samples: &Samples<'_>, metric: &str) -> Option<Picture> {
    let numbered = |values: Vec<f64>| {
        values
            .into_iter()
            .take(MOST_PAIRS)
            .zip(1..)
            .map(|(value, pair)| [f64::from(pair), value])
            .collect()
    };
    let chart = Chart {
        axes: [
            Axis::linear("pair, in the order of the run", Measure::Count),
            Axis::linear(metric, measure(metric)),
        ],
        series: arms(samples)
            .zip(samples.figure(metric).ok()?.raw.into_iter().map(numbered))
            .collect(),
        is_joined: false,
    };
    let (all, title) =
        (samples.valid.len(), format!("{}: each sample of {metric}", samples.case.id));
    let caption = format!(
        "{} of {all} valid pairs. {} were invalid.",
        all.min(MOST_PAIRS),
        samples.invalid.len()
    );
    Some(Picture::new(title, Drawing::Chart(chart)).captioned(caption))
}

/// `sizes` are the cases of one scenario and one state of the cache.
fn scaling(sizes: &[&Samples<'_>], metric: &str) -> Option<Picture> {
    let first = sizes.first().filter(|_| sizes.len() > 1)?;
    let medians = |arm: usize| {
        let point = |samples: &&Samples<'_>| {
            let values = samples.figure(metric).ok()?.raw.into_iter().nth(arm)?;
            Some([samples.case.size? as f64, Sorted::new(values)?.median()])
        };
        let mut points: Vec<[f64; 2]> = sizes.iter().filter_map(point).collect();
        points.sort_by(|a, b| a[0].total_cmp(&b[0]));
        points
    };
    let chart = Chart {
        axes: [
            Axis::logarithmic("size", Measure::Bytes),
            Axis::logarithmic(metric, measure(metric)),
        ],
        series: arms(first).zip((0..).map(medians)).collect(),
        is_joined: true,
    };
    let ids: Vec<&str> = sizes.iter().map(|samples| samples.case.id.as_str()).collect();
    let caption = format!("The medians of {}. Both axes are logarithmic.", ids.join(", "));
    Some(Picture::new(format!("How {metric} scales"), Drawing::Chart(chart)).captioned(caption))
}

pub(crate) fn draw(campaign: &Campaign, run: &Run) {
    let mut cases = campaign.samples();
    cases.retain(|samples| !samples.valid.is_empty());
    cases.truncate(MOST_CASES);
    for (place, samples) in cases.iter().enumerate() {
        let is_kin = |other: &&Samples<'_>| {
            std::ptr::eq(other.case.scenario, samples.case.scenario)
                && other.case.cache == samples.case.cache
        };
        if !cases[..place].iter().any(|other| is_kin(&other)) {
            let sizes: Vec<&Samples<'_>> = cases.iter().filter(is_kin).collect();
            chief_metrics(samples)
                .iter()
                .filter_map(|metric| scaling(&sizes, metric))
                .for_each(|picture| run.figure(picture));
        }
    }
    for samples in &cases {
        chief_metrics(samples)
            .iter()
            .filter_map(|metric| pairs(samples, metric))
            .for_each(|picture| run.figure(picture));
        let rows = samples
            .table(&samples.metrics())
            .into_iter()
            .map(|row| row.into_iter().map(Cell::from).collect());
        run.figure(Picture::new(
            format!("{}: all metrics", samples.case.id),
            Drawing::Table(rows.collect()),
        ));
    }
}
