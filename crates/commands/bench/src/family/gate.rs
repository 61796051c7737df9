//! A `[[gate]]` of a family: one bound on one metric.

use serde::Deserialize;

use super::{Name, Scenario};
use crate::units::Unit;

#[derive(Debug, Deserialize)]
#[serde(try_from = "Written")]
pub(crate) struct Gate {
    pub(crate) metric: String,
    pub(crate) unit: Unit,
    /// All, if there are none.
    pub(crate) scenarios: Vec<Name>,
    pub(crate) bound: Bound,
    /// The key that gave the bound.
    pub(crate) key: String,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Bound {
    Regression(Tolerance),
    AtMost(f64),
    AtLeast(f64),
    RatioAtMost(f64),
    RatioAtLeast(f64),
    /// For each byte of size.
    SlopeAtMost(f64),
    SpreadAtMost(f64),
}

/// A change for the worse is material when it is more than both.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tolerance {
    pub(crate) percent: f64,
    pub(crate) allowance: f64,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a number, or one with its unit in quotes")]
enum Amount {
    Raw(f64),
    Text(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Written {
    metric: String,
    #[serde(default)]
    scenarios: Vec<Name>,
    regression_percent: Option<f64>,
    allowance: Option<Amount>,
    at_most: Option<Amount>,
    at_least: Option<Amount>,
    ratio_at_most: Option<f64>,
    ratio_at_least: Option<f64>,
    slope_at_most: Option<f64>,
    spread_at_most: Option<Amount>,
}

impl TryFrom<Written> for Gate {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { metric, scenarios, .. } = written;
        let unit = Unit::of(&metric).ok_or_else(|| {
            format!("{metric:?} does not end in _ns, _bytes, _count or _per_second")
        })?;
        let amount = |amount: Option<Amount>| {
            let read = |amount: Amount| match amount {
                Amount::Raw(value) => Ok(value),
                Amount::Text(text) => unit.parse(&text),
            };
            amount.map(read).transpose()
        };
        if written.allowance.is_some() && written.regression_percent.is_none() {
            return Err("allowance goes with regression-percent. Add that, or remove it".to_owned());
        }
        let allowance = amount(written.allowance)?.unwrap_or(0.0);
        let regression = |percent: f64| Bound::Regression(Tolerance { percent, allowance });
        type Make<'a> = &'a dyn Fn(f64) -> Bound;
        let choices: [(&str, Option<f64>, Make<'_>); 7] = [
            ("regression-percent", written.regression_percent, &regression),
            ("at-most", amount(written.at_most)?, &Bound::AtMost),
            ("at-least", amount(written.at_least)?, &Bound::AtLeast),
            ("ratio-at-most", written.ratio_at_most, &Bound::RatioAtMost),
            ("ratio-at-least", written.ratio_at_least, &Bound::RatioAtLeast),
            ("slope-at-most", written.slope_at_most, &Bound::SlopeAtMost),
            ("spread-at-most", amount(written.spread_at_most)?, &Bound::SpreadAtMost),
        ];
        let mut given =
            choices.iter().filter_map(|&(key, value, bound)| Some((key, value?, bound)));
        let (Some((key, value, bound)), None) = (given.next(), given.next()) else {
            return Err(format!(
                "a gate has exactly one of {}",
                choices.map(|choice| choice.0).join(", ")
            ));
        };
        if [value, allowance].iter().any(|value| !value.is_finite() || *value < 0.0) {
            return Err("a gate's numbers are finite, and 0 or more".to_owned());
        }
        if key == "regression-percent" && unit.is_rate() && value >= 100.0 {
            return Err(
                "a rate cannot fall by 100%, so this gate could not fail. Lower it".to_owned()
            );
        }
        Ok(Self { metric, unit, scenarios, bound: bound(value), key: key.replace("-percent", "") })
    }
}

impl Gate {
    pub(crate) fn applies_to(&self, scenario: &Scenario) -> bool {
        self.scenarios.is_empty() || self.scenarios.contains(&scenario.id)
    }
}

impl Bound {
    pub(crate) fn needs_baseline(self) -> bool {
        matches!(self, Self::Regression(_) | Self::RatioAtMost(_) | Self::RatioAtLeast(_))
    }

    pub(crate) fn is_across_sizes(self) -> bool {
        matches!(self, Self::SlopeAtMost(_) | Self::SpreadAtMost(_))
    }
}
