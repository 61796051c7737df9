//! Throughput and latency over time, and where in the range something was found, for the HTML page.

use std::ops::Range;
use std::time::Duration;

use brownout_base::{Axis, Chart, Drawing, Figure, Unit};

use super::journal::{CLASSES, Tally};
use crate::Sectors;

const FIRST_INTERVAL: Duration = Duration::from_millis(200);
/// At this many, every other reading is dropped and the interval doubles.
const MOST_READINGS: usize = 240;
const MOST_MARKS: usize = 10_000;

#[derive(Default)]
pub(super) struct Plots {
    /// The time since the soak began, and all that had been done by then.
    readings: Vec<(Duration, Tally)>,
    doublings: u32,
    /// Known once the target has said.
    pub(super) sector_bytes: Option<u64>,
    /// Bytes of the target, and the id of what was found there.
    marks: Vec<(Range<u64>, String)>,
    unmarked: u64,
}

impl Plots {
    pub(super) fn is_due(&self, at: Duration) -> bool {
        self.readings
            .last()
            .is_some_and(|(last, _)| at >= *last + FIRST_INTERVAL * (1 << self.doublings))
    }

    pub(super) fn read(&mut self, at: Duration, tally: Tally) {
        if self.readings.len() > MOST_READINGS {
            self.readings = std::mem::take(&mut self.readings).into_iter().step_by(2).collect();
            self.doublings += 1;
        }
        self.readings.push((at, tally));
    }

    /// Takes the last reading. It joins the interval before it, as it could be too short to say anything.
    pub(super) fn close(&mut self, at: Duration, tally: Tally) {
        if self.readings.len() > 1 {
            self.readings.pop();
        }
        self.read(at, tally);
    }

    pub(super) fn mark(&mut self, place: Range<u64>, id: &str) {
        let is_full = self.marks.len() == MOST_MARKS;
        match self.marks.last_mut() {
            Some((last, known))
                if known == id && (last.start..=last.end).contains(&place.start) =>
            {
                last.end = last.end.max(place.end)
            }
            _ if is_full => self.unmarked += 1,
            _ => self.marks.push((place, id.to_owned())),
        }
    }

    /// A point for each interval of which `value` makes something.
    fn series(&self, value: impl Fn(&Tally, f64) -> Option<f64>) -> Vec<[f64; 2]> {
        let point = |pair: &[(Duration, Tally)]| {
            let seconds =
                pair[1].0.checked_sub(pair[0].0).filter(|time| !time.is_zero())?.as_secs_f64();
            Some([pair[1].0.as_nanos() as f64, value(&pair[1].1.since(&pair[0].1), seconds)?])
        };
        self.readings.windows(2).filter_map(point).collect()
    }

    /// `map` is the title of that of `range`.
    pub(super) fn figures(&self, range: Sectors, map: &str) -> Vec<Figure> {
        let chart = |title: &str, up: Axis, series: Vec<(String, Vec<[f64; 2]>)>| {
            let axes = [Axis::linear("time since the soak began", Unit::Nanoseconds), up];
            Figure::new(title, Drawing::Chart(Chart { axes, series, is_joined: true }))
        };
        let rate = |name: &str, amount: fn(&Tally) -> u64| {
            (name.to_owned(), self.series(|tally, seconds| Some(amount(tally) as f64 / seconds)))
        };
        let latencies = CLASSES.iter().enumerate().flat_map(|(class, name)| {
            [50, 99].map(|percent| {
                let points = self
                    .series(|tally, _| Some(tally.percentile(class, percent)?.as_nanos() as f64));
                (format!("{name} p{percent}"), points)
            })
        });
        let mut figures = Vec::new();
        if self.readings.len() > 1 {
            let bytes = vec![
                rate("moved", |tally| tally.moved_bytes),
                rate("verified", |tally| tally.verified_bytes),
            ];
            figures.push(chart(
                "Throughput",
                Axis::linear("bytes a second", Unit::BytesPerSecond),
                bytes,
            ));
            let latencies = latencies.filter(|(_, points)| !points.is_empty()).collect();
            let latency = chart(
                "Latency",
                Axis::logarithmic("time of a request", Unit::Nanoseconds),
                latencies,
            );
            figures.push(latency.captioned(
                "Each is the upper end of a bucket, up to a quarter above the true value.",
            ));
        }
        let Some(sector) = self.sector_bytes else { return figures };
        let in_sectors = |(place, id): &(Range<u64>, String)| {
            ([place.start / sector, place.end.div_ceil(sector)], id.clone())
        };
        let mut marks: Vec<([u64; 2], String)> = self.marks.iter().map(in_sectors).collect();
        marks.sort();
        marks.dedup();
        let caption = match self.unmarked {
            0 => String::new(),
            more => {
                format!("Only the first {MOST_MARKS} places are marked. There were {more} more.")
            }
        };
        let range = [range.first, range.first.saturating_add(range.count)];
        figures.push(Figure::new(map, Drawing::Map { range, marks }).captioned(caption));
        figures
    }
}
