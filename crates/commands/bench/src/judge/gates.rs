//! Each gate of a family, held against the figures.

use brownout_base::{Check, Status};

use super::{CLASS, FAILURE, INVALID, NO_GO, TOLERATED};
use crate::family::{Bound, Gate, Tolerance};
use crate::figures::{Change, Figure, Method, Samples};
use crate::records::{Campaign, Form};
use crate::units::{Unit, number, ratio};
use crate::{meter, stats};

/// A floor on a harness's bytes is one on work done, and any other bound on them is one on space.
fn is_on_a_resource(gate: &Gate) -> bool {
    let is_floor = matches!(gate.bound, Bound::AtLeast(_) | Bound::RatioAtLeast(_));
    meter::is_resource(&gate.metric) || (gate.unit == Unit::Bytes && !is_floor)
}

/// `subject` is a case, or a scenario.
fn check(gate: &Gate, subject: &str, status: Status, message: &str) -> Check {
    let (domain, miss) =
        if is_on_a_resource(gate) { ("resource", FAILURE) } else { ("performance", NO_GO) };
    let id = format!("{domain}/{subject}/{}/{}", gate.metric, gate.key);
    Check::new(id, status, format!("{subject}: {} {message}", gate.metric))
        .note(CLASS, if status == Status::Fail { miss } else { "" })
}

fn missing(gate: &Gate, subject: &str, reason: &str) -> Check {
    let mut check =
        check(gate, subject, Status::Fail, &format!("is null, and a gate needs it: {reason}"));
    check.detail.notes.clear();
    check.note(CLASS, INVALID)
}

fn held(holds: bool) -> Status {
    if holds { Status::Pass } else { Status::Fail }
}

/// What stands for the candidate against a bound. A time or a rate is noisy, and a ceiling on space or a count is for every sample.
fn standing(figure: &Figure, is_ceiling: bool) -> (f64, &'static str) {
    match figure.unit {
        _ if figure.candidate.len() == 1 => (figure.candidate.median(), "is"),
        Unit::Bytes | Unit::Count => {
            (figure.candidate.range()[usize::from(is_ceiling)], "is at worst")
        }
        _ => (figure.candidate.median(), "has a median of"),
    }
}

pub(super) fn of_case(samples: &Samples<'_>) -> Vec<Check> {
    let id = &samples.case.id;
    let judge = |gate: &Gate| {
        let figure = match samples.figure(&gate.metric) {
            _ if gate.bound.is_across_sizes() => return None,
            Ok(figure) => figure,
            Err(reason) => return Some(missing(gate, id, &reason)),
        };
        let is_ceiling = matches!(gate.bound, Bound::AtMost(_) | Bound::RatioAtMost(_));
        let against =
            |value: f64, bound: f64| held(if is_ceiling { value <= bound } else { value >= bound });
        let word = if is_ceiling { "most" } else { "least" };
        Some(match gate.bound {
            Bound::Regression(tolerance) => regression(samples, gate, &figure, tolerance)?,
            Bound::AtMost(bound) | Bound::AtLeast(bound) => {
                let (value, is) = standing(&figure, is_ceiling);
                let message = format!(
                    "{is} {}, and must be at {word} {}",
                    gate.unit.show(value),
                    gate.unit.show(bound)
                );
                check(gate, id, against(value, bound), &message)
            }
            Bound::RatioAtMost(bound) | Bound::RatioAtLeast(bound) => {
                let message = format!(
                    "has a paired ratio of {}, which must be at {word} {}",
                    figure.ratio_cell()?,
                    ratio(bound)
                );
                check(gate, id, against(figure.paired?.ratios.median(), bound), &message)
            }
            Bound::SlopeAtMost(_) | Bound::SpreadAtMost(_) => return None,
        })
    };
    samples.family.gates_of(samples.case.scenario).filter_map(judge).collect()
}

fn regression(
    samples: &Samples<'_>,
    gate: &Gate,
    figure: &Figure,
    tolerance: Tolerance,
) -> Option<Check> {
    let (better, worse) = match gate.unit {
        Unit::Bytes | Unit::Count => ("lower", "higher"),
        _ => ("faster", "slower"),
    };
    let report = |status: Status, verdict: &str| {
        let figures = format!(
            "ratio {}, tolerance {}",
            figure.ratio_cell()?,
            gate.unit.show(figure.threshold(tolerance)?)
        );
        Some(check(gate, &samples.case.id, status, &format!("{verdict}: {figures}")))
    };
    let check = match figure.change(tolerance)? {
        Change::Regression => report(Status::Fail, &format!("is {worse}, a material regression"))?,
        Change::Better => report(Status::Pass, &format!("is {better}"))?,
        _ if figure.is_blind(tolerance) => report(
            Status::CouldNotRun,
            "is too noisy to judge, as a planted threefold regression went unseen",
        )?,
        Change::NoneShown => report(Status::Pass, "has no difference shown")?,
        Change::Tolerated => {
            report(Status::Warn, &format!("is {worse} within tolerance"))?.note(CLASS, TOLERATED)
        }
        Change::Unclear => report(
            Status::Warn,
            "has no difference shown, and is too noisy to rule a regression out",
        )?,
    };
    Some(match check.status {
        Status::Pass => check,
        _ if figure.direction().is_none() && figure.method != Method::ThreePair => {
            check.note("remedy", "take more pairs, or use a quieter machine")
        }
        _ => check.note("more work", more_work(samples)),
    })
}

/// What the candidate did more of.
fn more_work(samples: &Samples<'_>) -> String {
    let grown = |metric: String| {
        let figure = samples
            .figure(&metric)
            .ok()
            .filter(|figure| figure.direction() == Some(Change::Regression))?;
        let [old, new] = [figure.paired?.baseline, figure.candidate]
            .map(|values| figure.unit.show(values.median()));
        Some(format!("{metric} went from {old} to {new}"))
    };
    samples
        .metrics()
        .into_iter()
        .filter(|metric| meter::is_work(metric))
        .filter_map(grown)
        .collect::<Vec<_>>()
        .join("\n")
}

/// A gate across sizes is judged only if all the sizes of its scenario are there.
pub(super) fn across_sizes(campaign: &Campaign, cases: &[Samples<'_>]) -> Vec<Check> {
    let (all, mut checks) = (campaign.family.cases(), Vec::new());
    for group in cases
        .chunk_by(|one, other| one.case.scenario.id == other.case.scenario.id)
        .filter(|_| campaign.header.form != Form::Quick)
    {
        let scenario = group[0].case.scenario;
        let (id, sizes) =
            (&scenario.id.0, all.iter().filter(|case| case.scenario.id == scenario.id).count());
        for gate in campaign.family.gates_of(scenario).filter(|gate| gate.bound.is_across_sizes()) {
            if group.iter().filter(|samples| campaign.is_complete(samples)).count() < sizes {
                checks.push(check(
                    gate,
                    id,
                    Status::Skipped,
                    "is not compared across sizes, as some are not measured",
                ));
                continue;
            }
            let point = |samples: &Samples<'_>| {
                Ok([
                    samples.case.size.unwrap_or(0) as f64,
                    samples.figure(&gate.metric)?.candidate.median(),
                ])
            };
            checks.push(
                match (
                    group.iter().map(point).collect::<Result<Vec<[f64; 2]>, String>>(),
                    gate.bound,
                ) {
                    (Err(reason), _) => missing(gate, id, &reason),
                    (Ok(points), Bound::SlopeAtMost(bound)) => {
                        let slope = stats::slope(&points);
                        let message = format!(
                            "grows by {} for each byte of size, and may by {}",
                            number(slope),
                            number(bound)
                        );
                        check(gate, id, held(slope <= bound), &message)
                    }
                    (Ok(points), Bound::SpreadAtMost(bound)) => {
                        let values = || points.iter().map(|point| point[1]);
                        let spread =
                            values().fold(f64::MIN, f64::max) - values().fold(f64::MAX, f64::min);
                        let message = format!(
                            "differs by {} between sizes, and may by {}",
                            gate.unit.show(spread),
                            gate.unit.show(bound)
                        );
                        check(gate, id, held(spread <= bound), &message)
                    }
                    (Ok(_), _) => continue,
                },
            );
        }
    }
    checks
}
