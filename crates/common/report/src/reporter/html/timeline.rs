//! Draws traced operations as an SVG timeline with one lane for each path, followed by a table.

use brownout_base::{TimelineStep, TimelineStepKind};
use maud::{Markup, html};

use super::sanitize;

const MAX_LANES: usize = 12;
/// More than `crash` ever marks. It only bounds the work on damaged evidence.
const MAX_NEEDED_LANES: usize = 1000;
const MAX_LABEL_CHARS: usize = 24;
const OTHER_PATHS: &str = "(other paths)";
const WIDTH: f64 = 1000.0;
const MARGIN: f64 = 190.0;
const TOP: f64 = 24.0;
const LANE_HEIGHT: f64 = 24.0;
const KINDS: [(TimelineStepKind, &str); 5] = [
    (TimelineStepKind::Data, "data"),
    (TimelineStepKind::Name, "name"),
    (TimelineStepKind::Sync, "sync"),
    (TimelineStepKind::Acknowledgement, "acknowledgement"),
    (TimelineStepKind::Fault, "fault"),
];

fn kind_name(kind: TimelineStepKind) -> &'static str {
    KINDS.iter().find(|(known, _)| *known == kind).map_or("", |(_, name)| name)
}

/// Draws an operation's symbol. Each kind has its own shape, so that colour is not needed.
fn mark(kind: TimelineStepKind, x: f64, y: f64) -> Markup {
    let shape = match kind {
        TimelineStepKind::Data => "m-4-4h8v8h-8z",
        TimelineStepKind::Name => "m0-6l6 6l-6 6l-6-6z",
        TimelineStepKind::Sync => "m-1.5-9h3v18h-3z",
        TimelineStepKind::Acknowledgement => "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
        TimelineStepKind::Fault => "m0-7l7 12h-14z",
    };
    html!(path.(kind_name(kind)) d=(format!("M{x:.1} {y:.1}{shape}")) {})
}

fn cross(x: f64, y: f64) -> Markup {
    html!(path.cross d=(format!("M{x:.1} {y:.1}m-8-8l16 16m0-16l-16 16")) {})
}

/// Shortens a long path by dropping its start, because the end is the most informative part.
fn shortened(lane: &str) -> String {
    let chars: Vec<char> = sanitize(lane).chars().collect();
    match chars.len().checked_sub(MAX_LABEL_CHARS) {
        Some(extra @ 1..) => ['…'].iter().chain(&chars[extra + 1..]).collect(),
        _ => chars.into_iter().collect(),
    }
}

/// Chooses the paths that get a lane, ordered by first operation. Stdout, and each path with an
/// operation that is lost or that the finding names, always has one. Others fill what room is left.
fn lanes(steps: &[TimelineStep]) -> Vec<&str> {
    let is_needed = |step: &&TimelineStep| {
        step.is_key || step.fate.is_some() || step.kind == TimelineStepKind::Acknowledgement
    };
    let mut lanes = Vec::new();
    for step in steps.iter().filter(is_needed).chain(steps) {
        let limit = if is_needed(&step) { MAX_NEEDED_LANES } else { MAX_LANES };
        if lanes.len() < limit && !lanes.contains(&step.lane.as_str()) {
            lanes.push(&step.lane);
        }
    }
    lanes.sort_by_key(|lane| steps.iter().position(|step| step.lane == *lane));
    if steps.iter().any(|step| !lanes.contains(&step.lane.as_str())) {
        lanes.push(OTHER_PATHS);
    }
    lanes
}

pub(super) fn draw(title: &str, steps: &[TimelineStep], crash: Option<u32>) -> Markup {
    let lanes = lanes(steps);
    let pitch = ((WIDTH - MARGIN - 20.0) / steps.len().max(1) as f64).min(64.0);
    let x = |index: usize| MARGIN + 10.0 + pitch * (index as f64 + 0.5);
    let y = |lane: usize| TOP + LANE_HEIGHT * (lane as f64 + 0.5);
    let bottom = TOP + LANE_HEIGHT * lanes.len() as f64;
    // How many of the steps came before the power failed.
    let crash_index = crash.map(|crash| steps.partition_point(|step| step.number <= crash));
    let is_after_crash = |index: usize| crash_index.is_some_and(|crash_index| index >= crash_index);
    let label_stride = (36.0 / pitch).ceil() as usize;
    let crash_row = html!(tr.power { td colspan="5" { "power fails here" } });
    html! {
        svg role="img" aria-label=(format!("{title}. The table below has the same data")) viewBox=(format!("0 0 {WIDTH} {}", bottom + 20.0)) {
            @for (lane, path) in lanes.iter().enumerate() {
                line.grid x1=(MARGIN) x2=(WIDTH) y1=(y(lane)) y2=(y(lane)) {}
                text.end x=(MARGIN - 8.0) y=(y(lane) + 4.0) { title { (sanitize(path)) } (shortened(path)) }
            }
            @for (index, step) in steps.iter().enumerate() {
                @let y = y(lanes.iter().position(|lane| *lane == step.lane).unwrap_or(lanes.len() - 1));
                g.later[is_after_crash(index)] {
                    title { (step.number) "  " (sanitize(&step.call)) " " (sanitize(&step.object)) }
                    (mark(step.kind, x(index), y))
                    @if step.fate.is_some() { (cross(x(index), y)) }
                }
                @if index % label_stride == 0 { text.middle x=(format!("{:.1}", x(index))) y=(bottom + 14.0) { (step.number) } }
            }
            @if let Some(at) = crash_index.map(|crash_index| (x(crash_index) - pitch / 2.0).round()) {
                line.crash x1=(at) x2=(at) y1=(TOP - 6.0) y2=(bottom) {}
                text.end.crash x=(at) y=(TOP - 10.0) { "power fails" }
            }
        }
        p.legend {
            @for (kind, name) in KINDS.into_iter().filter(|(kind, _)| steps.iter().any(|step| step.kind == *kind)) {
                span { svg aria-hidden="true" viewBox="0 0 20 20" { (mark(kind, 10.0, 10.0)) } (name) }
            }
            @if steps.iter().any(|step| step.fate.is_some()) {
                span { svg aria-hidden="true" viewBox="0 0 20 20" { (cross(10.0, 10.0)) } "lost, in whole or in part" }
            }
        }
        details open[crash.is_none()] {
            summary { "The operations" }
            div.scroll tabindex="0" role="region" aria-label=(title) { table.fixed {
                thead { tr { th.number { "No." } th { "Call" } th { "Object" } th { @if crash.is_some() { "In the crash" } } th { "From" } } }
                tbody {
                    @for (index, step) in steps.iter().enumerate() {
                        @if crash_index == Some(index) { (crash_row) }
                        tr.lost[step.fate.is_some()].dim[is_after_crash(index)] {
                            td.number { (step.number) } td { (sanitize(&step.call)) } td { (sanitize(&step.object)) }
                            td { (sanitize(step.fate.as_deref().unwrap_or_default())) } td { (sanitize(&step.who)) }
                        }
                    }
                    @if crash_index == Some(steps.len()) { (crash_row) }
                }
            } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_that_the_finding_does_not_need_are_folded() {
        let step = |number: u32| TimelineStep {
            number,
            kind: TimelineStepKind::Data,
            lane: number.to_string(),
            call: String::new(),
            object: String::new(),
            who: String::new(),
            fate: (20..40).contains(&number).then(|| "lost".to_owned()),
            is_key: number == 40,
        };
        let steps: Vec<TimelineStep> = (1..=40).map(step).collect();
        let mut expected: Vec<String> = (20..=40).map(|number| number.to_string()).collect();
        expected.push(OTHER_PATHS.to_owned());
        assert_eq!(lanes(&steps), expected);
        assert_eq!(lanes(&steps[..19]).len(), MAX_LANES + 1);
    }
}
