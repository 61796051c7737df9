//! Evaluates each gate of a family against the measured values.

use brownout_base::{Check, Status};

use super::{CLASS_LABEL, INVALID_EVIDENCE, TOLERATED, VALID_FAILURE, VALID_NO_GO};
use crate::comparison::{CaseSamples, ComparisonMethod, ComparisonResult, MetricStats};
use crate::family::{GateBound, MetricGate, RegressionTolerance};
use crate::records::{BenchCampaign, FamilyOrigin};
use crate::units::{MetricUnit, format_number, format_ratio};
use crate::{metrics, stats};

/// Whether `gate` belongs to the `resource` domain. A lower bound on a harness's byte metric
/// measures work done, so it is about performance. Any other bound on bytes limits space.
fn is_resource_gate(gate: &MetricGate) -> bool {
    let is_floor = matches!(gate.bound, GateBound::AtLeast(_) | GateBound::RatioAtLeast(_));
    metrics::is_resource(&gate.metric) || (gate.unit == MetricUnit::Bytes && !is_floor)
}

/// Builds the check for `gate`. `subject` is the id of a case or a scenario.
fn gate_check(gate: &MetricGate, subject: &str, status: Status, message: &str) -> Check {
    let (domain, failure_class) = if is_resource_gate(gate) {
        ("resource", VALID_FAILURE)
    } else {
        ("performance", VALID_NO_GO)
    };
    let id = format!("{domain}/{subject}/{}/{}", gate.metric, gate.key);
    Check::new(id, status, format!("{subject}: {} {message}", gate.metric))
        .note(CLASS_LABEL, if status == Status::Fail { failure_class } else { "" })
}

fn null_metric_check(gate: &MetricGate, subject: &str, reason: &str) -> Check {
    let mut check = gate_check(
        gate,
        subject,
        Status::Fail,
        &format!("is null, but a gate needs its value: {reason}"),
    );
    check.detail.notes.clear();
    check.note(CLASS_LABEL, INVALID_EVIDENCE)
}

fn pass_if(condition: bool) -> Status {
    if condition { Status::Pass } else { Status::Fail }
}

/// The candidate's value to compare with a bound, and the verb for the message. Times and rates are
/// noisy, so they use the median. Bytes and counts use the worst sample.
fn compared_value(stats: &MetricStats, is_ceiling: bool) -> (f64, &'static str) {
    match stats.unit {
        _ if stats.candidate.len() == 1 => (stats.candidate.median(), "is"),
        MetricUnit::Bytes | MetricUnit::Count => {
            (stats.candidate.range()[usize::from(is_ceiling)], "is at worst")
        }
        _ => (stats.candidate.median(), "has a median of"),
    }
}

pub(super) fn case_checks(samples: &CaseSamples<'_>) -> Vec<Check> {
    let id = &samples.case.id;
    let evaluate = |gate: &MetricGate| {
        let stats = match samples.stats(&gate.metric) {
            _ if gate.bound.is_across_sizes() => return None,
            Ok(stats) => stats,
            Err(reason) => return Some(null_metric_check(gate, id, &reason)),
        };
        let is_ceiling = matches!(gate.bound, GateBound::AtMost(_) | GateBound::RatioAtMost(_));
        let compare = |value: f64, bound: f64| {
            pass_if(if is_ceiling { value <= bound } else { value >= bound })
        };
        let word = if is_ceiling { "most" } else { "least" };
        Some(match gate.bound {
            GateBound::Regression(tolerance) => regression_check(samples, gate, &stats, tolerance)?,
            GateBound::AtMost(bound) | GateBound::AtLeast(bound) => {
                let (value, verb) = compared_value(&stats, is_ceiling);
                let message = format!(
                    "{verb} {}, and must be at {word} {}",
                    gate.unit.format(value),
                    gate.unit.format(bound)
                );
                gate_check(gate, id, compare(value, bound), &message)
            }
            GateBound::RatioAtMost(bound) | GateBound::RatioAtLeast(bound) => {
                let message = format!(
                    "has a paired ratio of {}, which must be at {word} {}",
                    stats.format_ratio()?,
                    format_ratio(bound)
                );
                gate_check(gate, id, compare(stats.paired?.ratios.median(), bound), &message)
            }
            GateBound::SlopeAtMost(_) | GateBound::SpreadAtMost(_) => return None,
        })
    };
    samples.family.gates_of(samples.case.scenario).filter_map(evaluate).collect()
}

fn regression_check(
    samples: &CaseSamples<'_>,
    gate: &MetricGate,
    stats: &MetricStats,
    tolerance: RegressionTolerance,
) -> Option<Check> {
    let (better, worse) = match gate.unit {
        MetricUnit::Bytes | MetricUnit::Count => ("lower", "higher"),
        _ => ("faster", "slower"),
    };
    let report = |status: Status, summary: &str| {
        let numbers = format!(
            "ratio {}, tolerance {}",
            stats.format_ratio()?,
            gate.unit.format(stats.threshold(tolerance)?)
        );
        Some(gate_check(gate, &samples.case.id, status, &format!("{summary}: {numbers}")))
    };
    let check = match stats.compare(tolerance)? {
        ComparisonResult::Regression => {
            report(Status::Fail, &format!("is {worse}, a material regression"))?
        }
        ComparisonResult::Better => report(Status::Pass, &format!("is {better}"))?,
        _ if stats.is_too_noisy(tolerance) => report(
            Status::CouldNotRun,
            "is too noisy to evaluate, because a planted threefold regression went undetected",
        )?,
        ComparisonResult::NoDifference => report(Status::Pass, "shows no significant difference")?,
        ComparisonResult::Tolerated => {
            report(Status::Warn, &format!("is {worse} within tolerance"))?
                .note(CLASS_LABEL, TOLERATED)
        }
        ComparisonResult::Inconclusive => report(
            Status::Warn,
            "shows no significant difference, but is too noisy to rule out a regression",
        )?,
    };
    Some(match check.status {
        Status::Pass => check,
        _ if stats.direction().is_none() && stats.method != ComparisonMethod::ThreePair => {
            check.note("remedy", "take more pairs, or use a quieter machine")
        }
        _ => check.note("more work", increased_work(samples)),
    })
}

/// One line for each work count that is higher in the candidate than in the baseline.
fn increased_work(samples: &CaseSamples<'_>) -> String {
    let increase = |metric: String| {
        let stats = samples
            .stats(&metric)
            .ok()
            .filter(|stats| stats.direction() == Some(ComparisonResult::Regression))?;
        let [old, new] = [stats.paired?.baseline, stats.candidate]
            .map(|values| stats.unit.format(values.median()));
        Some(format!("{metric} went from {old} to {new}"))
    };
    samples
        .metric_names()
        .into_iter()
        .filter(|metric| metrics::is_work(metric))
        .filter_map(increase)
        .collect::<Vec<_>>()
        .join("\n")
}

/// Evaluates the slope and spread gates. Such a gate is skipped unless every size of its scenario
/// was measured.
pub(super) fn scaling_checks(campaign: &BenchCampaign, cases: &[CaseSamples<'_>]) -> Vec<Check> {
    let (all, mut checks) = (campaign.family.cases(), Vec::new());
    for group in cases
        .chunk_by(|one, other| one.case.scenario.id == other.case.scenario.id)
        .filter(|_| campaign.header.form != FamilyOrigin::Quick)
    {
        let scenario = group[0].case.scenario;
        let (id, sizes) =
            (&scenario.id.0, all.iter().filter(|case| case.scenario.id == scenario.id).count());
        for gate in campaign.family.gates_of(scenario).filter(|gate| gate.bound.is_across_sizes()) {
            if group.iter().filter(|samples| campaign.is_complete(samples)).count() < sizes {
                checks.push(gate_check(
                    gate,
                    id,
                    Status::Skipped,
                    "is not compared across sizes, because some sizes were not measured",
                ));
                continue;
            }
            let point = |samples: &CaseSamples<'_>| {
                Ok([
                    samples.case.size.unwrap_or(0) as f64,
                    samples.stats(&gate.metric)?.candidate.median(),
                ])
            };
            checks.push(
                match (
                    group.iter().map(point).collect::<Result<Vec<[f64; 2]>, String>>(),
                    gate.bound,
                ) {
                    (Err(reason), _) => null_metric_check(gate, id, &reason),
                    (Ok(points), GateBound::SlopeAtMost(bound)) => {
                        let slope = stats::slope(&points);
                        let message = format!(
                            "grows by {} per byte of size, and the limit is {}",
                            format_number(slope),
                            format_number(bound)
                        );
                        gate_check(gate, id, pass_if(slope <= bound), &message)
                    }
                    (Ok(points), GateBound::SpreadAtMost(bound)) => {
                        let values = || points.iter().map(|point| point[1]);
                        let spread =
                            values().fold(f64::MIN, f64::max) - values().fold(f64::MAX, f64::min);
                        let message = format!(
                            "differs by {} between sizes, and the limit is {}",
                            gate.unit.format(spread),
                            gate.unit.format(bound)
                        );
                        gate_check(gate, id, pass_if(spread <= bound), &message)
                    }
                    (Ok(_), _) => continue,
                },
            );
        }
    }
    checks
}
