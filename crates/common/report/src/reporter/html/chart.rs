//! Draws a chart as SVG, followed by a table of the same numbers.

use brownout_base::{Axis, Chart, MetricUnit};
use maud::{Markup, html};

use super::{figures, sanitize};

const SIZE: [f64; 2] = [1000.0, 300.0];
/// The SVG coordinates of the lowest and highest values, on the x axis and then on the y axis.
const FRAME: [[f64; 2]; 2] = [[100.0, 970.0], [255.0, 24.0]];
const MAX_TICKS: usize = 7;
const MAX_DOTS: usize = 150;
const MAX_TABLE_ROWS: usize = 2000;
/// How many different series styles the style sheet defines.
const SERIES_STYLES: usize = 6;

/// The suffix and size of each multiple of `unit`, such as KiB and MiB, smallest first.
fn multiples(unit: MetricUnit) -> Vec<(String, f64)> {
    let (names, base, suffix): (&[&str], f64, &str) = match unit {
        MetricUnit::Nanoseconds => (&[" ns", " µs", " ms", " s"], 1000.0, ""),
        MetricUnit::Bytes => (&[" B", " KiB", " MiB", " GiB", " TiB"], 1024.0, ""),
        MetricUnit::BytesPerSecond => (&[" B", " KiB", " MiB", " GiB", " TiB"], 1024.0, "/s"),
        MetricUnit::Count => (&["", "k", "M", "G"], 1000.0, ""),
        MetricUnit::PerSecond => (&["", "k", "M", "G"], 1000.0, "/s"),
    };
    let powers =
        names.iter().zip(0..).map(|(name, power)| (format!("{name}{suffix}"), base.powi(power)));
    let long_times = [(" min".to_owned(), 60e9), (" h".to_owned(), 3600e9)];
    powers.chain(long_times.into_iter().filter(|_| unit == MetricUnit::Nanoseconds)).collect()
}

fn multiple_for(unit: MetricUnit, value: f64) -> (String, f64) {
    let all = multiples(unit);
    all[all.iter().rposition(|(_, size)| value >= *size).unwrap_or(0)].clone()
}

fn format_value(unit: MetricUnit, value: f64) -> String {
    if value == 0.0 {
        return "0".to_owned();
    }
    let (name, size) = multiple_for(unit, value);
    let number = format!("{:.2}", value / size);
    format!("{}{name}", number.trim_end_matches('0').trim_end_matches('.'))
}

/// Chooses at least two round tick values that span `low` to `high`.
fn ticks(axis: &Axis, low: f64, high: f64) -> Vec<f64> {
    if axis.is_logarithmic {
        let is_binary = matches!(axis.unit, MetricUnit::Bytes | MetricUnit::BytesPerSecond);
        let base: f64 = if is_binary { 2.0 } else { 10.0 };
        let first = (low.log(base) + 1e-9).floor() as i32;
        let span = ((high.log(base) - 1e-9).ceil() as i32 - first).max(1) as usize;
        let stride = span.div_ceil(MAX_TICKS);
        return (0..=span.div_ceil(stride))
            .map(|step| base.powi(first + (step * stride) as i32))
            .collect();
    }
    let (high, size) = (high.max(1.0), multiple_for(axis.unit, high).1);
    let rough = high / size / MAX_TICKS as f64;
    let decade = 10_f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 5.0].map(|round| round * decade).into_iter().find(|step| *step >= rough);
    let step = (step.unwrap_or(10.0 * decade) * size).max(1.0);
    (0..=(high / step).ceil() as u32).map(|nth| f64::from(nth) * step).collect()
}

pub(super) fn draw(title: &str, Chart { axes, series, is_joined }: &Chart) -> Markup {
    let can_draw = |point: &&[f64; 2]| {
        point.iter().zip(axes).all(|(value, axis)| {
            (if axis.is_logarithmic { 1e-9 } else { 0.0 }..1e30).contains(value)
        })
    };
    let points = || series.iter().flat_map(|(_, points)| points).filter(can_draw);
    if points().next().is_none() {
        return html!(p.dim { "There is no data to draw." });
    }
    let ticks = [0, 1].map(|axis_index| {
        let values = || points().map(|point| point[axis_index]);
        ticks(&axes[axis_index], values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max))
    });
    let position = |axis_index: usize, value: f64| {
        let scaled = |value: f64| if axes[axis_index].is_logarithmic { value.ln() } else { value };
        let [low, high] =
            [ticks[axis_index][0], ticks[axis_index][ticks[axis_index].len() - 1]].map(scaled);
        let [from, to] = FRAME[axis_index];
        ((from + (to - from) * (scaled(value) - low) / (high - low)) * 10.0).round() / 10.0
    };
    let mut rows = vec![figures::row(["Series", &axes[0].label, &axes[1].label])];
    let all_points =
        series.iter().flat_map(|(name, points)| points.iter().map(move |point| (name, point)));
    for (name, &[x, y]) in all_points.take(MAX_TABLE_ROWS) {
        rows.push(figures::row([
            name,
            &format_value(axes[0].unit, x),
            &format_value(axes[1].unit, y),
        ]));
    }
    let series_class = |nth: usize| format!("series series-{}", nth % SERIES_STYLES);
    let dot = |nth: usize, x: f64, y: f64| match nth % 2 {
        0 => html!(circle cx=(x) cy=(y) r="3.5" {}),
        _ => html!(path d=(format!("M{x} {y}m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z")) {}),
    };
    html! {
        svg role="img" aria-label=(format!("{title}. The table below has the same data")) viewBox=(format!("0 0 {} {}", SIZE[0], SIZE[1])) {
            @for &tick in &ticks[1] {
                line.grid x1=(FRAME[0][0]) x2=(FRAME[0][1]) y1=(position(1, tick)) y2=(position(1, tick)) {}
                text.end x=(FRAME[0][0] - 8.0) y=(position(1, tick) + 4.0) { (format_value(axes[1].unit, tick)) }
            }
            @for &tick in &ticks[0] { text.middle x=(position(0, tick)) y=(FRAME[1][0] + 18.0) { (format_value(axes[0].unit, tick)) } }
            text.middle x=(SIZE[0] / 2.0) y=(SIZE[1] - 6.0) { (sanitize(&axes[0].label)) }
            text x=(FRAME[0][0]) y="12" { (sanitize(&axes[1].label)) }
            @for (nth, (_, points)) in series.iter().enumerate() {
                @let drawn: Vec<[f64; 2]> = points.iter().filter(can_draw).map(|point| [0, 1].map(|axis_index| position(axis_index, point[axis_index]))).collect();
                g class=(series_class(nth)) {
                    @if *is_joined { polyline points=(drawn.iter().map(|[x, y]| format!("{x},{y} ")).collect::<String>()) {} }
                    @if !is_joined || drawn.len() * series.len() < MAX_DOTS { @for &[x, y] in &drawn { (dot(nth, x, y)) } }
                }
            }
        }
        p.legend { @for (nth, (name, _)) in series.iter().enumerate() { span {
            svg aria-hidden="true" viewBox="0 0 20 20" class=(series_class(nth)) {
                @if *is_joined { polyline points="0,10 20,10" {} }
                (dot(nth, 10.0, 10.0))
            }
            (sanitize(name))
        } } }
        details { summary { "The numbers" } (figures::table(title, &rows)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_few_and_span_every_value() {
        let labels = |axis: Axis, low, high| {
            Vec::from_iter(
                ticks(&axis, low, high).into_iter().map(|tick| format_value(axis.unit, tick)),
            )
            .join(", ")
        };
        assert_eq!(
            labels(Axis::linear("", MetricUnit::Nanoseconds), 1e6, 7.2e6),
            "0, 2 ms, 4 ms, 6 ms, 8 ms"
        );
        assert_eq!(
            labels(Axis::logarithmic("", MetricUnit::Bytes), 4096.0, 16384.0),
            "4 KiB, 8 KiB, 16 KiB"
        );
        assert_eq!(labels(Axis::linear("", MetricUnit::Count), 0.0, 0.0), "0, 1");
        for (low, high) in [(1e-9, 9e29), (1.0, 1.0), (0.3, 0.4), (999.0, 1001.0)] {
            for axis in
                [Axis::linear("", MetricUnit::Bytes), Axis::logarithmic("", MetricUnit::Count)]
            {
                let ticks = ticks(&axis, low, high);
                assert!((2..=MAX_TICKS + 1).contains(&ticks.len()), "{ticks:?}");
                assert!(
                    ticks[0] <= low * 1.001 && high <= ticks[ticks.len() - 1] * 1.001,
                    "{ticks:?}"
                );
            }
        }
    }
}
