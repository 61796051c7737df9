//! Operations in lanes, one for each path, and then as a table.

use brownout_base::{Step, StepKind};
use maud::{Markup, html};

use super::text;

const MOST_LANES: usize = 12;
const WIDEST_NAME: usize = 24;
const OTHERS: &str = "(other paths)";
const WIDTH: f64 = 1000.0;
const MARGIN: f64 = 190.0;
const TOP: f64 = 24.0;
const LANE: f64 = 24.0;
const KINDS: [(StepKind, &str); 5] = [
    (StepKind::Data, "data"),
    (StepKind::Name, "name"),
    (StepKind::Sync, "sync"),
    (StepKind::Acknowledgement, "acknowledgement"),
    (StepKind::Fault, "fault"),
];

fn name(kind: StepKind) -> &'static str {
    KINDS.iter().find(|(known, _)| *known == kind).map_or("", |(_, name)| name)
}

/// Each kind has its own shape, so that none depends on colour.
fn mark(kind: StepKind, x: f64, y: f64) -> Markup {
    let shape = match kind {
        StepKind::Data => "m-4-4h8v8h-8z",
        StepKind::Name => "m0-6l6 6l-6 6l-6-6z",
        StepKind::Sync => "m-1.5-9h3v18h-3z",
        StepKind::Acknowledgement => "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
        StepKind::Fault => "m0-7l7 12h-14z",
    };
    html!(path.(name(kind)) d=(format!("M{x:.1} {y:.1}{shape}")) {})
}

fn cross(x: f64, y: f64) -> Markup {
    html!(path.cross d=(format!("M{x:.1} {y:.1}m-8-8l16 16m0-16l-16 16")) {})
}

/// The end of a long path says most.
fn shortened(lane: &str) -> String {
    let letters: Vec<char> = text(lane).chars().collect();
    match letters.len().checked_sub(WIDEST_NAME) {
        Some(extra @ 1..) => ['…'].iter().chain(&letters[extra + 1..]).collect(),
        _ => letters.into_iter().collect(),
    }
}

/// The paths that have lanes, in the order of their first operations. Those that lose something, and stdout, have one first.
fn lanes(steps: &[Step]) -> Vec<&str> {
    let is_vital = |step: &&Step| step.fate.is_some() || step.kind == StepKind::Acknowledgement;
    let mut lanes = Vec::new();
    for step in steps.iter().filter(is_vital).chain(steps) {
        if lanes.len() < MOST_LANES && !lanes.contains(&step.lane.as_str()) {
            lanes.push(&step.lane);
        }
    }
    lanes.sort_by_key(|lane| steps.iter().position(|step| step.lane == *lane));
    if steps.iter().any(|step| !lanes.contains(&step.lane.as_str())) {
        lanes.push(OTHERS);
    }
    lanes
}

pub(super) fn draw(title: &str, steps: &[Step], crash: Option<u32>) -> Markup {
    let lanes = lanes(steps);
    let pitch = ((WIDTH - MARGIN - 20.0) / steps.len().max(1) as f64).min(64.0);
    let x = |place: usize| MARGIN + 10.0 + pitch * (place as f64 + 0.5);
    let y = |lane: usize| TOP + LANE * (lane as f64 + 0.5);
    let bottom = TOP + LANE * lanes.len() as f64;
    // How many of the steps came before the power failed.
    let cut = crash.map(|crash| steps.partition_point(|step| step.number <= crash));
    let is_later = |place: usize| cut.is_some_and(|cut| place >= cut);
    let numbered = (36.0 / pitch).ceil() as usize;
    let power = html!(tr.power { td colspan="5" { "power fails here" } });
    html! {
        svg role="img" aria-label=(format!("{title}. The table below has the same")) viewBox=(format!("0 0 {WIDTH} {}", bottom + 20.0)) {
            @for (lane, path) in lanes.iter().enumerate() {
                line.grid x1=(MARGIN) x2=(WIDTH) y1=(y(lane)) y2=(y(lane)) {}
                text.end x=(MARGIN - 8.0) y=(y(lane) + 4.0) { (shortened(path)) }
            }
            @for (place, step) in steps.iter().enumerate() {
                @let y = y(lanes.iter().position(|lane| *lane == step.lane).unwrap_or(MOST_LANES));
                g.later[is_later(place)] {
                    title { (step.number) "  " (text(&step.call)) " " (text(&step.object)) }
                    (mark(step.kind, x(place), y))
                    @if step.fate.is_some() { (cross(x(place), y)) }
                }
                @if place % numbered == 0 { text.middle x=(format!("{:.1}", x(place))) y=(bottom + 14.0) { (step.number) } }
            }
            @if let Some(at) = cut.map(|cut| (x(cut) - pitch / 2.0).round()) {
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
                    @for (place, step) in steps.iter().enumerate() {
                        @if cut == Some(place) { (power) }
                        tr.lost[step.fate.is_some()].dim[is_later(place)] {
                            td.number { (step.number) } td { (text(&step.call)) } td { (text(&step.object)) }
                            td { (text(step.fate.as_deref().unwrap_or_default())) } td { (text(&step.who)) }
                        }
                    }
                    @if cut == Some(steps.len()) { (power) }
                }
            } }
        }
    }
}
