//! Parses a `[[gate]]` table of a family, which sets one bound on one metric.

use brownout_base::{MetricUnit, ensure};
use brownout_report::{parse_size, parse_time};
use serde::Deserialize;

use super::{BenchScenario, FamilyItemId};
use crate::metrics::is_work;

/// A bound that one benchmark metric must meet.
#[derive(Debug, Deserialize)]
#[serde(try_from = "RawBenchThreshold")]
pub(crate) struct MetricGate {
    pub(crate) metric: String,
    pub(crate) unit: MetricUnit,
    /// The scenarios that the gate applies to. An empty list means all of them.
    pub(crate) scenarios: Vec<FamilyItemId>,
    pub(crate) bound: GateBound,
    /// The last part of the gate's check id: the bound's TOML key, without any `-percent`.
    pub(crate) key: String,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum GateBound {
    Regression(RegressionTolerance),
    AtMost(f64),
    AtLeast(f64),
    RatioAtMost(f64),
    RatioAtLeast(f64),
    /// The maximum growth of the metric per byte of case size.
    SlopeAtMost(f64),
    /// The maximum difference between the medians at any two sizes.
    SpreadAtMost(f64),
}

/// How much worse the candidate may be. A regression is *material* when it exceeds both `percent`
/// of the baseline's median and the absolute `allowance`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegressionTolerance {
    pub(crate) percent: f64,
    pub(crate) allowance: f64,
}

/// A bound as written in TOML: a bare number, or a string with a unit such as `"3ms"`.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a number, or a string with a number and its unit")]
enum UnparsedMetricBound {
    Raw(f64),
    Text(String),
}

/// A `[[gate]]` table as written, before checking that it has exactly one bound.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct RawBenchThreshold {
    metric: String,
    #[serde(default)]
    scenarios: Vec<FamilyItemId>,
    regression_percent: Option<f64>,
    allowance: Option<UnparsedMetricBound>,
    at_most: Option<UnparsedMetricBound>,
    at_least: Option<UnparsedMetricBound>,
    ratio_at_most: Option<f64>,
    ratio_at_least: Option<f64>,
    slope_at_most: Option<f64>,
    spread_at_most: Option<UnparsedMetricBound>,
}

/// Parses a bound such as "3ms", "64MiB" or "200MB/s" into the base unit of its metric.
fn parse_amount(amount: UnparsedMetricBound, unit: MetricUnit) -> Result<f64, String> {
    let text = match amount {
        UnparsedMetricBound::Raw(value) => return Ok(value),
        UnparsedMetricBound::Text(text) => text,
    };
    match unit {
        MetricUnit::Nanoseconds => {
            let is_bare = text.trim().parse::<u64>().is_ok_and(|number| number > 0);
            ensure!(
                !is_bare,
                "{text:?} could be seconds or nanoseconds. Give its unit, as in \"3ms\""
            );
            Ok(parse_time(&text)?.as_nanos() as f64)
        }
        MetricUnit::Bytes => Ok(parse_size(&text)? as f64),
        MetricUnit::BytesPerSecond => Ok(parse_size(text.trim_end_matches("/s"))? as f64),
        _ => {
            Err(format!("{text:?} is a string, but this metric needs a number. Remove the quotes"))
        }
    }
}

impl TryFrom<RawBenchThreshold> for MetricGate {
    type Error = String;

    fn try_from(raw: RawBenchThreshold) -> Result<Self, String> {
        let RawBenchThreshold { metric, scenarios, .. } = raw;
        let unit = MetricUnit::of_metric(&metric).ok_or_else(|| {
            format!("{metric:?} does not end in _ns, _bytes, _count or _per_second")
        })?;
        let amount = |amount: Option<_>| amount.map(|it| parse_amount(it, unit)).transpose();
        ensure!(
            raw.allowance.is_none() || raw.regression_percent.is_some(),
            "allowance needs regression-percent. Add that key, or remove allowance"
        );
        let allowance = amount(raw.allowance)?.unwrap_or(0.0);
        let regression =
            |percent: f64| GateBound::Regression(RegressionTolerance { percent, allowance });
        type Make<'a> = &'a dyn Fn(f64) -> GateBound;
        let choices: [(&str, Option<f64>, Make<'_>); 7] = [
            ("regression-percent", raw.regression_percent, &regression),
            ("at-most", amount(raw.at_most)?, &GateBound::AtMost),
            ("at-least", amount(raw.at_least)?, &GateBound::AtLeast),
            ("ratio-at-most", raw.ratio_at_most, &GateBound::RatioAtMost),
            ("ratio-at-least", raw.ratio_at_least, &GateBound::RatioAtLeast),
            ("slope-at-most", raw.slope_at_most, &GateBound::SlopeAtMost),
            ("spread-at-most", amount(raw.spread_at_most)?, &GateBound::SpreadAtMost),
        ];
        let mut given =
            choices.iter().filter_map(|&(key, value, bound)| Some((key, value?, bound)));
        let (Some((key, value, bound)), None) = (given.next(), given.next()) else {
            let keys = choices.map(|choice| choice.0).join(", ");
            return Err(format!("a gate needs exactly one of {keys}"));
        };
        let is_valid = [value, allowance].iter().all(|value| value.is_finite() && *value >= 0.0);
        ensure!(is_valid, "a gate's numbers must be finite and not negative");
        let bound = bound(value);
        ensure!(
            !matches!(bound, GateBound::Regression(_)) || !unit.is_rate() || value < 100.0,
            "a rate cannot fall by 100%, so this gate could never fail. Lower regression-percent"
        );
        Ok(Self { metric, unit, scenarios, bound, key: key.replace("-percent", "") })
    }
}

impl MetricGate {
    /// The tolerance of a regression gate on a noisy metric. Work counts are exact, and have none.
    pub(crate) fn statistical_tolerance(&self) -> Option<RegressionTolerance> {
        match self.bound {
            GateBound::Regression(tolerance) if !is_work(&self.metric) => Some(tolerance),
            _ => None,
        }
    }

    pub(crate) fn applies_to(&self, scenario: &BenchScenario) -> bool {
        self.scenarios.is_empty() || self.scenarios.contains(&scenario.id)
    }
}

impl GateBound {
    pub(crate) fn needs_baseline(self) -> bool {
        matches!(self, Self::Regression(_) | Self::RatioAtMost(_) | Self::RatioAtLeast(_))
    }

    pub(crate) fn is_across_sizes(self) -> bool {
        matches!(self, Self::SlopeAtMost(_) | Self::SpreadAtMost(_))
    }
}
