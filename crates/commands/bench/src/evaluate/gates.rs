//! Evaluates each gate of a family against the measured values.

use brownout_base::{Check, MetricUnit, Status, format_number, format_ratio};

use super::BenchCheck;
use super::BenchFailureClass::{InvalidEvidence, Tolerated, ValidFailure, ValidNoGo};
use crate::comparison::{CaseSamples, ComparisonMethod, ComparisonResult, MetricStats};
use crate::family::{GateBound, MetricGate, RegressionTolerance};
use crate::records::BenchCampaign;
use crate::{metrics, stats};

const NO_DIFFERENCE: &str = "shows no significant difference";
const INCONCLUSIVE: &str =
    "shows no significant difference, but is too noisy to rule out a regression";
const TOO_NOISY: &str =
    "is too noisy to evaluate, because a planted threefold regression went undetected";

/// Whether `gate` belongs to the `resource` domain. A lower bound on a harness's byte metric
/// measures work done, so it is about performance. Any other bound on bytes limits space.
fn is_resource_gate(gate: &MetricGate) -> bool {
    let is_floor = matches!(gate.bound, GateBound::AtLeast(_) | GateBound::RatioAtLeast(_));
    metrics::is_resource(&gate.metric) || (gate.unit == MetricUnit::Bytes && !is_floor)
}

/// Builds the check for `gate`. `subject` is the id of a case or a scenario.
fn gate_check(gate: &MetricGate, subject: &str, status: Status, message: &str) -> Check {
    let domain = if is_resource_gate(gate) { "resource" } else { "performance" };
    let id = format!("{domain}/{subject}/{}/{}", gate.metric, gate.key);
    Check::new(id, status, format!("{subject}: {} {message}", gate.metric))
}

/// Builds the check for a gate whose bound either `holds` or was missed.
fn bound_check(gate: &MetricGate, subject: &str, holds: bool, message: &str) -> BenchCheck {
    if holds {
        return gate_check(gate, subject, Status::Pass, message).into();
    }
    let class = if is_resource_gate(gate) { ValidFailure } else { ValidNoGo };
    BenchCheck::classified(gate_check(gate, subject, Status::Fail, message), class)
}

fn null_metric_check(gate: &MetricGate, subject: &str, reason: &str) -> BenchCheck {
    let message = format!("is null, but a gate needs its value: {reason}");
    BenchCheck::classified(gate_check(gate, subject, Status::Fail, &message), InvalidEvidence)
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

pub(super) fn case_checks(samples: &CaseSamples<'_>) -> Vec<BenchCheck> {
    let id = &samples.case.id;
    let evaluate = |gate: &MetricGate| {
        let stats = match samples.stats(&gate.metric) {
            _ if gate.bound.is_across_sizes() => return None,
            Ok(stats) => stats,
            Err(reason) => return Some(null_metric_check(gate, id, &reason)),
        };
        let is_ceiling = matches!(gate.bound, GateBound::AtMost(_) | GateBound::RatioAtMost(_));
        let holds =
            |value: f64, bound: f64| if is_ceiling { value <= bound } else { value >= bound };
        let limit = if is_ceiling { "must be at most" } else { "must be at least" };
        Some(match gate.bound {
            GateBound::Regression(tolerance) => regression_check(samples, gate, &stats, tolerance)?,
            GateBound::AtMost(bound) | GateBound::AtLeast(bound) => {
                let (value, verb) = compared_value(&stats, is_ceiling);
                let [found, allowed] = [value, bound].map(|value| gate.unit.format(value));
                let message = format!("{verb} {found}, and {limit} {allowed}");
                bound_check(gate, id, holds(value, bound), &message)
            }
            GateBound::RatioAtMost(bound) | GateBound::RatioAtLeast(bound) => {
                let [found, allowed] = [stats.format_ratio()?, format_ratio(bound)];
                let message = format!("has a paired ratio of {found}, which {limit} {allowed}");
                bound_check(gate, id, holds(stats.paired?.ratios.median(), bound), &message)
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
) -> Option<BenchCheck> {
    let (better, worse) = match gate.unit {
        MetricUnit::Bytes | MetricUnit::Count => ("lower", "higher"),
        _ => ("faster", "slower"),
    };
    let threshold = gate.unit.format(stats.threshold(tolerance)?);
    let numbers = format!("ratio {}, tolerance {threshold}", stats.format_ratio()?);
    let id = &samples.case.id;
    let check =
        |status, summary: &str| gate_check(gate, id, status, &format!("{summary}: {numbers}"));
    let mut result = match stats.compare(tolerance)? {
        ComparisonResult::Regression => {
            bound_check(gate, id, false, &format!("is {worse}, a material regression: {numbers}"))
        }
        ComparisonResult::Better => check(Status::Pass, &format!("is {better}")).into(),
        _ if stats.is_too_noisy(tolerance) => check(Status::CouldNotRun, TOO_NOISY).into(),
        ComparisonResult::NoDifference => check(Status::Pass, NO_DIFFERENCE).into(),
        ComparisonResult::Tolerated => {
            let check = check(Status::Warn, &format!("is {worse} within tolerance"));
            BenchCheck::classified(check, Tolerated)
        }
        ComparisonResult::Inconclusive => check(Status::Warn, INCONCLUSIVE).into(),
    };
    result.check = match result.check.status {
        Status::Pass => result.check,
        _ if stats.direction().is_none() && stats.method != ComparisonMethod::ThreePair => {
            result.check.note("remedy", "take more pairs, or use a quieter machine")
        }
        _ => result.check.note("more work", increased_work(samples)),
    };
    Some(result)
}

/// One line for each work count that is higher in the candidate than in the baseline.
fn increased_work(samples: &CaseSamples<'_>) -> String {
    let mut lines = Vec::new();
    for metric in samples.metric_names().iter().filter(|metric| metrics::is_work(metric)) {
        if let Ok(stats) = samples.stats(metric)
            && stats.direction() == Some(ComparisonResult::Regression)
            && let Some(paired) = &stats.paired
        {
            let [old, new] =
                [&paired.baseline, &stats.candidate].map(|it| stats.unit.format(it.median()));
            lines.push(format!("{metric} went from {old} to {new}"));
        }
    }
    lines.join("\n")
}

/// Evaluates the slope and spread gates. Such a gate is skipped unless every size of its scenario
/// was measured.
pub(super) fn scaling_checks(
    campaign: &BenchCampaign,
    cases: &[CaseSamples<'_>],
) -> Vec<BenchCheck> {
    let mut checks = Vec::new();
    for group in cases.chunk_by(|one, other| one.case.scenario.id == other.case.scenario.id) {
        let scenario = group[0].case.scenario;
        let measured = group.iter().filter(|samples| campaign.is_complete(samples)).count();
        for gate in campaign.family.gates_of(scenario).filter(|gate| gate.bound.is_across_sizes()) {
            checks.push(if measured < scenario.sizes.len() {
                let message = "is not compared across sizes, because some sizes were not measured";
                gate_check(gate, &scenario.id.0, Status::Skipped, message).into()
            } else {
                scaling_check(gate, &scenario.id.0, group)
            });
        }
    }
    checks
}

fn scaling_check(gate: &MetricGate, id: &str, sizes: &[CaseSamples<'_>]) -> BenchCheck {
    let mut points = Vec::new();
    for samples in sizes {
        match samples.stats(&gate.metric) {
            Ok(stats) => {
                points.push([samples.case.size.unwrap_or(0) as f64, stats.candidate.median()])
            }
            Err(reason) => return null_metric_check(gate, id, &reason),
        }
    }
    let (holds, message) = match gate.bound {
        GateBound::SpreadAtMost(bound) => {
            let medians = || points.iter().map(|point| point[1]);
            let spread = medians().fold(f64::MIN, f64::max) - medians().fold(f64::MAX, f64::min);
            let [found, limit] = [spread, bound].map(|value| gate.unit.format(value));
            (spread <= bound, format!("differs by {found} between sizes, and the limit is {limit}"))
        }
        GateBound::SlopeAtMost(bound) => {
            let slope = stats::slope(&points);
            let [found, limit] = [slope, bound].map(format_number);
            (slope <= bound, format!("grows by {found} per byte of size, and the limit is {limit}"))
        }
        _ => (false, "has a bound that does not compare sizes".to_owned()),
    };
    bound_check(gate, id, holds, &message)
}
