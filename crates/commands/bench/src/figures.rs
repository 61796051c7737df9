//! A case's valid pairs, and the figures that follow from them.

use std::collections::BTreeMap;

use crate::family::{Case, Family, Rule, Side, Tolerance};
use crate::records::{Campaign, Fault, Row, Scope};
use crate::stats::Sorted;
use crate::units::{Unit, ratio};
use crate::{meter, protocol};

/// Two runs of one program differ by less than this part of their instructions.
const INSTRUCTION_NOISE: f64 = 0.01;

/// The rows of one case, sorted out. A pair has a row for each arm, the baseline's first.
pub(crate) struct Samples<'a> {
    pub(crate) family: &'a Family,
    pub(crate) case: Case<'a>,
    pub(crate) rows: Vec<&'a Row>,
    pub(crate) valid: Vec<Vec<&'a Row>>,
    /// The attempts that were whole and invalid, or that a fault ended.
    pub(crate) invalid: Vec<(u32, Fault)>,
}

/// Why the samples of one attempt are no valid pair.
pub(crate) fn pair_fault(family: &Family, pair: &[&Row]) -> Option<Fault> {
    let own = pair.iter().filter_map(|row| {
        let Fault { class, reason } = row.fault.as_ref()?;
        Some(class.because(format!("the {}: {reason}", row.arm.map_or("sample", Side::word))))
    });
    own.min_by_key(|fault| fault.class.is_rerun()).or_else(|| {
        let of = |side: Side| pair.iter().find(|row| row.arm == Some(side));
        protocol::mismatch(family, of(Side::Baseline)?, of(Side::Candidate)?)
    })
}

impl Campaign {
    /// Those of each case that was selected.
    pub(crate) fn samples(&self) -> Vec<Samples<'_>> {
        let mut rows: BTreeMap<&str, Vec<&Row>> = BTreeMap::new();
        self.rows.iter().for_each(|row| rows.entry(&row.case).or_default().push(row));
        let cases =
            self.family.cases().into_iter().filter(|case| self.header.cases.contains(&case.id));
        cases
            .map(|case| {
                Samples::new(&self.family, rows.remove(&*case.id).unwrap_or_default(), case)
            })
            .collect()
    }
}

impl<'a> Samples<'a> {
    pub(crate) fn new(family: &'a Family, rows: Vec<&'a Row>, case: Case<'a>) -> Self {
        let mut attempts: BTreeMap<u32, Vec<&Row>> = BTreeMap::new();
        rows.iter()
            .filter(|row| row.scope == Scope::Measure)
            .for_each(|row| attempts.entry(row.attempt).or_default().push(row));
        let (mut valid, mut invalid) = (Vec::new(), Vec::new());
        for (attempt, mut pair) in attempts {
            pair.sort_by_key(|row| row.arm == Some(Side::Candidate));
            match pair_fault(family, &pair) {
                Some(fault) => invalid.push((attempt, fault)),
                None if pair.iter().map(|row| row.arm).eq(family
                    .sides()
                    .iter()
                    .copied()
                    .map(Some)) =>
                {
                    valid.push(pair)
                }
                None => {}
            }
        }
        Self { family, case, rows, valid, invalid }
    }

    /// The value in one row. A rate is worked out from its two metrics.
    pub(crate) fn value(&self, row: &Row, metric: &str) -> Result<f64, String> {
        match self.family.harness.rates.get(metric) {
            None => row.get(metric).map(|value| value as f64),
            Some([amount, time]) => match (row.get(amount)?, row.get(time)?) {
                (_, 0) => Err(format!("{time} is 0")),
                (amount, time) => Ok(amount as f64 * 1e9 / time as f64),
            },
        }
    }

    /// The reason, if any sample lacks it. Leaving that one out could flatter the rest.
    pub(crate) fn figure(&self, metric: &str) -> Result<Figure, String> {
        let (unit, is_exact) =
            (Unit::of(metric).ok_or("its name has no unit")?, meter::is_work(metric));
        let column = |(index, &side): (usize, &Side)| {
            let rows: Vec<&Row> = if is_exact {
                self.rows
                    .iter()
                    .copied()
                    .filter(|row| row.scope == Scope::Work && row.arm == Some(side))
                    .collect()
            } else {
                self.valid.iter().map(|pair| pair[index]).collect()
            };
            rows.into_iter()
                .map(|row| self.value(row, metric))
                .collect::<Result<Vec<f64>, String>>()
        };
        let raw =
            self.family.sides().iter().enumerate().map(column).collect::<Result<Vec<_>, _>>()?;
        let sampling = self.family.sampling();
        let method = match sampling.rule {
            _ if metric == meter::INSTRUCTIONS => Method::Exact(INSTRUCTION_NOISE),
            _ if is_exact => Method::Exact(0.0),
            Rule::Interval => Method::Interval(sampling.confidence),
            Rule::ThreePair => Method::ThreePair,
        };
        Figure::new(unit, method, raw).ok_or_else(|| "there is no valid sample".to_owned())
    }

    /// Every metric that has been measured: the harness's first.
    pub(crate) fn metrics(&self) -> Vec<String> {
        let harness = &self.family.harness;
        let own = meter::metrics(self.family).filter(|name| {
            let scope = if meter::is_work(name) { Scope::Work } else { Scope::Measure };
            self.rows.iter().any(|row| row.scope == scope && row.metrics.contains_key(name))
        });
        harness
            .rates
            .keys()
            .chain(harness.names())
            .map(|name| name.get_ref().clone())
            .chain(own)
            .collect()
    }

    /// A heading and then a line for each of `metrics`. One that is null has its reason for its only cell.
    pub(crate) fn table(&self, metrics: &[String]) -> Vec<Vec<String>> {
        let what = if self.valid.len() > 1 { ", median (range)" } else { "" };
        let arms =
            self.family.sides().iter().map(|&side| format!("{}{what}", self.family.arm_name(side)));
        let mut heading: Vec<String> = ["metric".to_owned()].into_iter().chain(arms).collect();
        heading.extend(self.family.baseline.as_ref().map(|_| "paired ratio (interval)".to_owned()));
        let line = |metric: &String| {
            let cells = self
                .figure(metric)
                .map_or_else(|reason| vec![format!("null: {reason}")], |figure| figure.cells());
            [vec![metric.clone()], cells].concat()
        };
        [heading].into_iter().chain(metrics.iter().map(line)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Method {
    /// With its confidence, in percent.
    Interval(f64),
    ThreePair,
    /// One count for each arm and seed, whose noise is at most this part of it.
    Exact(f64),
}

/// One metric of one case.
#[derive(Clone, Debug)]
pub(crate) struct Figure {
    pub(crate) unit: Unit,
    pub(crate) method: Method,
    /// For each arm, in the order of the pairs.
    pub(crate) raw: Vec<Vec<f64>>,
    pub(crate) candidate: Sorted,
    pub(crate) paired: Option<Paired>,
}

#[derive(Clone, Debug)]
pub(crate) struct Paired {
    pub(crate) baseline: Sorted,
    /// The candidate's value over the baseline's, pair by pair.
    pub(crate) ratios: Sorted,
    /// By how much the candidate is worse, likewise.
    losses: Sorted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Better,
    NoneShown,
    /// None is shown, and a material regression is not ruled out either.
    Unclear,
    Tolerated,
    Regression,
}

impl Figure {
    pub(crate) fn new(unit: Unit, method: Method, raw: Vec<Vec<f64>>) -> Option<Self> {
        let sorted = |values: &Vec<f64>| Sorted::new(values.iter().copied());
        let paired = match &raw[..] {
            [baseline, candidate] => {
                let pairs = || baseline.iter().zip(candidate);
                Some(Paired {
                    baseline: sorted(baseline)?,
                    ratios: Sorted::new(
                        pairs().map(|(old, new)| if old == new { 1.0 } else { new / old }),
                    )?,
                    losses: Sorted::new(
                        pairs()
                            .map(|(old, new)| if unit.is_rate() { old - new } else { new - old }),
                    )?,
                })
            }
            _ => None,
        };
        Some(Self { unit, method, candidate: sorted(raw.last()?)?, raw, paired })
    }

    fn interval_of(&self, values: &Sorted) -> Option<[f64; 2]> {
        match self.method {
            Method::Interval(percent) => values.interval(percent),
            Method::ThreePair | Method::Exact(_) => None,
        }
    }

    /// That of the paired ratio, if there are enough pairs.
    pub(crate) fn interval(&self) -> Option<[f64; 2]> {
        self.interval_of(&self.paired.as_ref()?.ratios)
    }

    /// Where the loss is, if that can be said.
    fn loss_bounds(&self, paired: &Paired) -> Option<[f64; 2]> {
        let Method::Exact(part) = self.method else { return self.interval_of(&paired.losses) };
        // The worst seed speaks for all.
        let ([_, worst], noise) = (paired.losses.range(), part * paired.baseline.median());
        Some([if worst.abs() > noise { worst } else { 0.0 }; 2])
    }

    /// Whether the candidate is shown to be better, or to be worse.
    pub(crate) fn direction(&self) -> Option<Change> {
        let [low, high] = self.loss_bounds(self.paired.as_ref()?)?;
        (high < 0.0).then_some(Change::Better).or((low > 0.0).then_some(Change::Regression))
    }

    pub(crate) fn threshold(&self, tolerance: Tolerance) -> Option<f64> {
        Some(
            (self.paired.as_ref()?.baseline.median() * tolerance.percent / 100.0)
                .max(tolerance.allowance),
        )
    }

    pub(crate) fn change(&self, tolerance: Tolerance) -> Option<Change> {
        let (paired, threshold) = (self.paired.as_ref()?, self.threshold(tolerance)?);
        let loss = if let Method::Exact(_) = self.method {
            paired.losses.range()[1]
        } else {
            paired.losses.median()
        };
        let is_material = loss > threshold;
        Some(match self.direction() {
            // The median of three is above the threshold only if two of them are slower.
            _ if self.method == Method::ThreePair && is_material => Change::Regression,
            _ if self.method == Method::ThreePair => Change::NoneShown,
            Some(Change::Regression) if !is_material => Change::Tolerated,
            Some(change) => change,
            None if self.is_decided(tolerance) => Change::NoneShown,
            None => Change::Unclear,
        })
    }

    /// Whether the loss is shown to be on one side of the threshold.
    pub(crate) fn is_decided(&self, tolerance: Tolerance) -> bool {
        let bounds = self.paired.as_ref().and_then(|paired| self.loss_bounds(paired));
        bounds
            .zip(self.threshold(tolerance))
            .is_some_and(|([low, high], threshold)| low > threshold || high <= threshold)
    }

    /// Whether it shows no change, and would show none if there were a far worse one.
    pub(crate) fn is_blind(&self, tolerance: Tolerance) -> bool {
        let shows = |figure: &Self, change: Change| figure.change(tolerance) == Some(change);
        matches!(self.method, Method::Interval(_))
            && !shows(self, Change::Better)
            && !shows(self, Change::Regression)
            && !self
                .with_planted_regression(tolerance)
                .is_some_and(|planted| shows(&planted, Change::Regression))
    }

    /// Whether the candidate's median pair is a loss, shown or not.
    pub(crate) fn leans_worse(&self) -> bool {
        self.paired.as_ref().is_some_and(|paired| paired.losses.median() > 0.0)
    }

    /// The same noise, with a candidate that is far past `tolerance`.
    fn with_planted_regression(&self, tolerance: Tolerance) -> Option<Self> {
        let (baseline, threshold) =
            (self.paired.as_ref()?.baseline.median(), self.threshold(tolerance)?);
        let loss = 2.0 * (baseline + threshold);
        let shift =
            baseline - self.candidate.median() + if self.unit.is_rate() { -loss } else { loss };
        let planted = self.raw.last()?.iter().map(|value| value + shift + shift.signum()).collect();
        Self::new(self.unit, self.method, vec![self.raw.first()?.clone(), planted])
    }

    /// The paired ratio, with its interval if it has one.
    pub(crate) fn ratio_cell(&self) -> Option<String> {
        let interval =
            self.interval().map(|[low, high]| format!(" ({}–{})", ratio(low), ratio(high)));
        Some(ratio(self.paired.as_ref()?.ratios.median()) + &interval.unwrap_or_default())
    }

    fn cells(&self) -> Vec<String> {
        let cell = |values: &Sorted| match values.range() {
            [low, high] if low == high => self.unit.show(low),
            [low, high] => format!(
                "{} ({}–{})",
                self.unit.show(values.median()),
                self.unit.show(low),
                self.unit.show(high)
            ),
        };
        let arms = self.paired.iter().map(|paired| &paired.baseline).chain([&self.candidate]);
        arms.map(cell).chain(self.ratio_cell()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Tolerance = Tolerance { percent: 15.0, allowance: 3e6 };

    fn change(method: Method, baseline_ms: f64, candidate_ms: &[f64]) -> Change {
        let candidate: Vec<f64> = candidate_ms.iter().map(|ms| ms * 1e6).collect();
        let raw = vec![vec![baseline_ms * 1e6; candidate.len()], candidate];
        Figure::new(Unit::Time, method, raw).unwrap().change(USUAL).unwrap()
    }

    #[test]
    fn a_regression_is_past_both_tolerances_and_outside_the_noise() {
        let of = |baseline: f64, pattern: [f64; 2]| {
            change(Method::Interval(99.9), baseline, &pattern.repeat(10))
        };
        assert_eq!(of(100.0, [115.5, 116.0]), Change::Regression);
        assert_eq!(of(100.0, [114.0, 115.0]), Change::Tolerated);
        assert_eq!(of(1.0, [3.0, 3.9]), Change::Tolerated);
        assert_eq!(of(100.0, [99.0, 150.0]), Change::Unclear);
        assert_eq!(of(100.0, [99.0, 110.0]), Change::NoneShown);
        assert_eq!(of(100.0, [99.0, 50.0]), Change::Better);
    }

    #[test]
    fn three_pairs_fail_on_two_and_never_show_a_gain() {
        assert_eq!(change(Method::ThreePair, 100.0, &[90.0, 116.0, 120.0]), Change::Regression);
        assert_eq!(change(Method::ThreePair, 100.0, &[90.0, 110.0, 500.0]), Change::NoneShown);
        assert_eq!(change(Method::ThreePair, 100.0, &[10.0, 10.0, 10.0]), Change::NoneShown);
    }

    #[test]
    fn a_rate_is_worse_when_it_falls() {
        let figure =
            Figure::new(Unit::Rate, Method::Exact(0.0), vec![vec![100.0], vec![80.0]]).unwrap();
        assert_eq!(
            figure.change(Tolerance { percent: 15.0, allowance: 0.0 }),
            Some(Change::Regression)
        );
    }
}
