//! Collects the data for the HTML report's charts of throughput and latency, and its sector map.

use std::ops::Range;
use std::time::Duration;

use brownout_base::{Axis, Chart, Figure, FigureData, MetricUnit};

use super::request_counts::{LATENCY_CLASSES, RequestCounts};
use crate::LbaRange;

const FIRST_INTERVAL: Duration = Duration::from_millis(200);
/// Above this many samples, every other sample is dropped and the sampling interval doubles.
const MAX_SAMPLES: usize = 240;
const MAX_MARKS: usize = 10_000;

/// Samples of the request counters, and the locations of findings, for the HTML report's figures.
#[derive(Default)]
pub(super) struct ChartData {
    /// The time since the soak phase began, and the cumulative counters at that time.
    samples: Vec<(Duration, RequestCounts)>,
    doublings: u32,
    /// The sector size, once the target has been opened.
    pub(super) sector_bytes: Option<u64>,
    /// Byte ranges of the target, each with the id of the finding there.
    marks: Vec<(Range<u64>, String)>,
    unmarked: u64,
}

/// The requests that completed between two samples.
struct SampleInterval {
    end_ns: f64,
    seconds: f64,
    counts: RequestCounts,
}

impl ChartData {
    pub(super) fn is_due(&self, at: Duration) -> bool {
        let interval = FIRST_INTERVAL * (1 << self.doublings);
        self.samples.last().is_some_and(|(last, _)| at >= *last + interval)
    }

    pub(super) fn add_sample(&mut self, at: Duration, counts: RequestCounts) {
        if self.samples.len() > MAX_SAMPLES {
            self.samples = std::mem::take(&mut self.samples).into_iter().step_by(2).collect();
            self.doublings += 1;
        }
        self.samples.push((at, counts));
    }

    /// Replaces the previous sample with the final one, so that the last interval is not too short.
    pub(super) fn add_last_sample(&mut self, at: Duration, counts: RequestCounts) {
        if self.samples.len() > 1 {
            self.samples.pop();
        }
        self.add_sample(at, counts);
    }

    pub(super) fn mark(&mut self, byte_range: Range<u64>, id: &str) {
        let is_full = self.marks.len() == MAX_MARKS;
        match self.marks.last_mut() {
            Some((last, known))
                if known == id && (last.start..=last.end).contains(&byte_range.start) =>
            {
                last.end = last.end.max(byte_range.end)
            }
            _ if is_full => self.unmarked += 1,
            _ => self.marks.push((byte_range, id.to_owned())),
        }
    }

    fn intervals(&self) -> Vec<SampleInterval> {
        let pairs = self.samples.iter().zip(&self.samples[1..]).filter(|(old, new)| old.0 < new.0);
        let interval = pairs.map(|((start, before), (end, after))| SampleInterval {
            end_ns: end.as_nanos() as f64,
            seconds: (*end - *start).as_secs_f64(),
            counts: after.since(before),
        });
        interval.collect()
    }

    fn charts(&self) -> Vec<Figure> {
        let chart = |title: &str, y_axis: Axis, series: Vec<(String, Vec<[f64; 2]>)>| {
            let axes = [Axis::linear("time since the soak began", MetricUnit::Nanoseconds), y_axis];
            Figure::new(title, FigureData::Chart(Chart { axes, series, is_joined: true }))
        };
        let intervals = self.intervals();
        let rate = |name: &str, amount: fn(&RequestCounts) -> u64| {
            let point = |it: &SampleInterval| [it.end_ns, amount(&it.counts) as f64 / it.seconds];
            (name.to_owned(), intervals.iter().map(point).collect())
        };
        let rates = vec![
            rate("transferred", |counts| counts.transferred_bytes),
            rate("verified", |counts| counts.verified_bytes),
        ];
        let mut latencies = Vec::new();
        for (class, name) in LATENCY_CLASSES.iter().enumerate() {
            for percent in [50, 99] {
                let point = |it: &SampleInterval| {
                    Some([it.end_ns, it.counts.percentile(class, percent)?.as_nanos() as f64])
                };
                let points: Vec<[f64; 2]> = intervals.iter().filter_map(point).collect();
                if !points.is_empty() {
                    latencies.push((format!("{name} p{percent}"), points));
                }
            }
        }
        let rate_axis = Axis::linear("bytes per second", MetricUnit::BytesPerSecond);
        let latency_axis = Axis::logarithmic("request latency", MetricUnit::Nanoseconds);
        vec![chart("Throughput", rate_axis, rates), chart("Latency", latency_axis, latencies)]
    }

    /// Builds the charts, and a map of `range` with the title `map_title`.
    pub(super) fn figures(&self, range: LbaRange, map_title: &str) -> Vec<Figure> {
        let mut figures = if self.samples.len() > 1 { self.charts() } else { Vec::new() };
        let Some(sector) = self.sector_bytes else { return figures };
        let in_sectors = |(byte_range, id): &(Range<u64>, String)| {
            ([byte_range.start / sector, byte_range.end.div_ceil(sector)], id.clone())
        };
        let mut marks: Vec<([u64; 2], String)> = self.marks.iter().map(in_sectors).collect();
        marks.sort();
        marks.dedup();
        let caption = match self.unmarked {
            0 => String::new(),
            more => {
                format!("Only the first {MAX_MARKS} locations are marked. There were {more} more.")
            }
        };
        let map = FigureData::Map { range: [range.first, range.end()], marks };
        figures.push(Figure::new(map_title, map).with_caption(caption));
        figures
    }
}
