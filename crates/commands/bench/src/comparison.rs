//! Groups a case's rows into valid pairs, and compares the two arms on each metric.

use std::collections::BTreeMap;

use brownout_base::{MetricUnit, format_ratio};

use self::ComparisonResult::{Better, Inconclusive, NoDifference, Regression, Tolerated};
use crate::family::{ArmSide, BenchCase, BenchFamily, RegressionRule, RegressionTolerance};
use crate::metrics;
use crate::protocol::call_count_mismatch;
use crate::records::{BenchCampaign, SampleFailure, SampleRow, SampleStep};
use crate::stats::SortedValues;

/// Two runs of the same program differ in instruction count by less than this fraction.
const INSTRUCTION_NOISE: f64 = 0.01;

/// The rows of one benchmark case, with its measured samples grouped into pairs.
pub(crate) struct CaseSamples<'a> {
    pub(crate) family: &'a BenchFamily,
    pub(crate) case: BenchCase<'a>,
    pub(crate) rows: Vec<&'a SampleRow>,
    /// The valid pairs. Each has one row for each arm, with the baseline's first.
    pub(crate) valid: Vec<Vec<&'a SampleRow>>,
    /// The attempt number and fault of each pair that is not counted.
    pub(crate) invalid: Vec<(u32, SampleFailure)>,
}

/// The fault that makes `pair` invalid, if any. A fault that ends the case takes priority.
pub(crate) fn pair_fault(family: &BenchFamily, pair: &[&SampleRow]) -> Option<SampleFailure> {
    let sample_faults = pair.iter().filter_map(|row| {
        let SampleFailure { class, reason } = row.fault.as_ref()?;
        Some(class.fault(format!("the {}: {reason}", row.arm.map_or("sample", ArmSide::name))))
    });
    sample_faults.min_by_key(|fault| fault.class.allows_rerun()).or_else(|| {
        let row_of = |side: ArmSide| pair.iter().find(|row| row.arm == Some(side));
        call_count_mismatch(family, row_of(ArmSide::Baseline)?, row_of(ArmSide::Candidate)?)
    })
}

impl BenchCampaign {
    /// The samples of each selected case.
    pub(crate) fn samples<'a>(&'a self) -> Vec<CaseSamples<'a>> {
        let mut rows: BTreeMap<&str, Vec<&SampleRow>> = BTreeMap::new();
        for row in &self.rows {
            rows.entry(&row.case).or_default().push(row);
        }
        let mut cases = self.family.cases();
        cases.retain(|case| self.header.cases.contains(&case.id));
        let samples = |case: BenchCase<'a>| {
            CaseSamples::new(&self.family, rows.remove(&*case.id).unwrap_or_default(), case)
        };
        cases.into_iter().map(samples).collect()
    }
}

impl<'a> CaseSamples<'a> {
    pub(crate) fn new(
        family: &'a BenchFamily,
        rows: Vec<&'a SampleRow>,
        case: BenchCase<'a>,
    ) -> Self {
        let mut attempts: BTreeMap<u32, Vec<&SampleRow>> = BTreeMap::new();
        for row in rows.iter().filter(|row| row.scope == SampleStep::Measure) {
            attempts.entry(row.attempt).or_default().push(row);
        }
        let (mut valid, mut invalid) = (Vec::new(), Vec::new());
        for (attempt, mut pair) in attempts {
            pair.sort_by_key(|row| row.arm == Some(ArmSide::Candidate));
            let arms = family.sides().iter().copied().map(Some);
            match pair_fault(family, &pair) {
                Some(fault) => invalid.push((attempt, fault)),
                None if pair.iter().map(|row| row.arm).eq(arms) => valid.push(pair),
                None => {}
            }
        }
        Self { family, case, rows, valid, invalid }
    }

    /// The value of `metric` in one row. A rate is computed from its amount and its time.
    pub(crate) fn value(&self, row: &SampleRow, metric: &str) -> Result<f64, String> {
        match self.family.harness.rates.get(metric) {
            None => row.metric(metric).map(|value| value as f64),
            Some([amount, time]) => match (row.metric(amount)?, row.metric(time)?) {
                (_, 0) => Err(format!("{time} is 0")),
                (amount, time) => Ok(amount as f64 * 1e9 / time as f64),
            },
        }
    }

    /// The statistics of `metric`. Fails with the reason if any sample lacks the metric, because
    /// leaving that sample out could bias the result.
    pub(crate) fn stats(&self, metric: &str) -> Result<MetricStats, String> {
        let unit = MetricUnit::of_metric(metric).ok_or("its name has no unit")?;
        let is_exact = metrics::is_work(metric);
        let mut raw = Vec::new();
        for (index, &side) in self.family.sides().iter().enumerate() {
            let rows: Vec<&SampleRow> = if is_exact {
                let is_count =
                    |row: &&SampleRow| row.scope == SampleStep::Work && row.arm == Some(side);
                self.rows.iter().copied().filter(is_count).collect()
            } else {
                self.valid.iter().map(|pair| pair[index]).collect()
            };
            raw.push(rows.iter().map(|row| self.value(row, metric)).collect::<Result<_, _>>()?);
        }
        let sampling = self.family.sampling();
        let method = match sampling.rule {
            _ if metric == metrics::INSTRUCTIONS => ComparisonMethod::Exact(INSTRUCTION_NOISE),
            _ if is_exact => ComparisonMethod::Exact(0.0),
            RegressionRule::Interval => ComparisonMethod::Interval(sampling.confidence),
            RegressionRule::ThreePair => ComparisonMethod::ThreePair,
        };
        MetricStats::new(unit, method, raw).ok_or_else(|| "there is no valid sample".to_owned())
    }

    /// The names of all the measured metrics, with the harness's before brownout's own.
    pub(crate) fn metric_names(&self) -> Vec<String> {
        let harness = &self.family.harness;
        let builtin = metrics::metric_names(self.family).into_iter().filter(|name| {
            let scope = if metrics::is_work(name) { SampleStep::Work } else { SampleStep::Measure };
            self.rows.iter().any(|row| row.scope == scope && row.metrics.contains_key(name))
        });
        let declared = harness.rates.keys().chain(harness.metric_names());
        declared.map(|name| name.get_ref().clone()).chain(builtin).collect()
    }

    /// A table with a heading and one row for each of `metrics`. The row of a null metric has only
    /// its name and the reason.
    pub(crate) fn table(&self, metrics: &[String]) -> Vec<Vec<String>> {
        let suffix = if self.valid.len() > 1 { ", median (range)" } else { "" };
        let mut heading = vec!["metric".to_owned()];
        heading.extend(self.family.arm_names().map(|name| format!("{name}{suffix}")));
        if self.family.baseline.is_some() {
            heading.push("paired ratio (interval)".to_owned());
        }
        let line = |metric: &String| match self.stats(metric) {
            Ok(stats) => [vec![metric.clone()], stats.table_cells()].concat(),
            Err(reason) => vec![metric.clone(), format!("null: {reason}")],
        };
        [heading].into_iter().chain(metrics.iter().map(line)).collect()
    }
}

/// The statistical method that decides whether two arms differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ComparisonMethod {
    /// The sign test's interval, at this confidence in percent.
    Interval(f64),
    /// The median of exactly three pairs.
    ThreePair,
    /// One count for each arm and seed. Differences up to this fraction of the baseline are noise.
    Exact(f64),
}

/// The values of one metric in one benchmark case, with their comparison between the arms.
#[derive(Clone, Debug)]
pub(crate) struct MetricStats {
    pub(crate) unit: MetricUnit,
    pub(crate) method: ComparisonMethod,
    /// The values of each arm, in pair order.
    pub(crate) raw: Vec<Vec<f64>>,
    pub(crate) candidate: SortedValues,
    pub(crate) paired: Option<PairedStats>,
}

/// The baseline's values of a metric, and how the candidate compares with them in each pair.
#[derive(Clone, Debug)]
pub(crate) struct PairedStats {
    pub(crate) baseline: SortedValues,
    /// The candidate's value divided by the baseline's, for each pair.
    pub(crate) ratios: SortedValues,
    /// How much worse the candidate is than the baseline, for each pair. Negative means better.
    losses: SortedValues,
}

/// How the candidate compares with the baseline, given a regression tolerance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ComparisonResult {
    Better,
    /// No difference is shown, and a material regression is ruled out.
    NoDifference,
    /// No difference is shown, but the noise could hide a material regression.
    Inconclusive,
    /// The candidate is worse, but within the tolerance.
    Tolerated,
    Regression,
}

impl MetricStats {
    pub(crate) fn new(
        unit: MetricUnit,
        method: ComparisonMethod,
        raw: Vec<Vec<f64>>,
    ) -> Option<Self> {
        let sorted = |values: &Vec<f64>| SortedValues::new(values.iter().copied());
        let paired = match &raw[..] {
            [baseline, candidate] => {
                let pairs = || baseline.iter().zip(candidate);
                let ratios = pairs().map(|(old, new)| if old == new { 1.0 } else { new / old });
                let losses =
                    pairs().map(|(old, new)| if unit.is_rate() { old - new } else { new - old });
                Some(PairedStats {
                    baseline: sorted(baseline)?,
                    ratios: SortedValues::new(ratios)?,
                    losses: SortedValues::new(losses)?,
                })
            }
            _ => None,
        };
        Some(Self { unit, method, candidate: sorted(raw.last()?)?, raw, paired })
    }

    fn interval_of(&self, values: &SortedValues) -> Option<[f64; 2]> {
        match self.method {
            ComparisonMethod::Interval(percent) => values.interval(percent),
            ComparisonMethod::ThreePair | ComparisonMethod::Exact(_) => None,
        }
    }

    /// The confidence interval of the paired ratio, if there are enough pairs.
    pub(crate) fn interval(&self) -> Option<[f64; 2]> {
        self.interval_of(&self.paired.as_ref()?.ratios)
    }

    /// The lower and upper bounds of the candidate's loss, if the method can give them.
    fn loss_bounds(&self, paired: &PairedStats) -> Option<[f64; 2]> {
        let ComparisonMethod::Exact(fraction) = self.method else {
            return self.interval_of(&paired.losses);
        };
        // For exact counts, the seed with the worst loss decides.
        let ([_, worst], noise) = (paired.losses.range(), fraction * paired.baseline.median());
        Some([if worst.abs() > noise { worst } else { 0.0 }; 2])
    }

    /// `Better` or `Regression` if the arms are shown to differ, by any amount. Otherwise `None`.
    pub(crate) fn direction(&self) -> Option<ComparisonResult> {
        let [low, high] = self.loss_bounds(self.paired.as_ref()?)?;
        (high < 0.0).then_some(Better).or((low > 0.0).then_some(Regression))
    }

    /// The loss above which a regression is material, in the metric's unit.
    pub(crate) fn threshold(&self, tolerance: RegressionTolerance) -> Option<f64> {
        let baseline = self.paired.as_ref()?.baseline.median();
        Some((baseline * tolerance.percent / 100.0).max(tolerance.allowance))
    }

    pub(crate) fn compare(&self, tolerance: RegressionTolerance) -> Option<ComparisonResult> {
        let (paired, threshold) = (self.paired.as_ref()?, self.threshold(tolerance)?);
        let loss = if let ComparisonMethod::Exact(_) = self.method {
            paired.losses.range()[1]
        } else {
            paired.losses.median()
        };
        let is_material = loss > threshold;
        Some(match self.direction() {
            // The median of three losses exceeds the threshold only if two of the losses do.
            _ if self.method == ComparisonMethod::ThreePair && is_material => Regression,
            _ if self.method == ComparisonMethod::ThreePair => NoDifference,
            Some(Regression) if !is_material => Tolerated,
            Some(change) => change,
            None if self.is_decided(tolerance) => NoDifference,
            None => Inconclusive,
        })
    }

    /// Whether the bounds of the loss lie entirely above or entirely below the threshold.
    fn is_decided(&self, tolerance: RegressionTolerance) -> bool {
        let bounds = self.paired.as_ref().and_then(|paired| self.loss_bounds(paired));
        bounds
            .zip(self.threshold(tolerance))
            .is_some_and(|([low, high], threshold)| low > threshold || high <= threshold)
    }

    /// Whether the candidate is shown to be worse, even if within the tolerance.
    pub(crate) fn is_worse(&self, tolerance: RegressionTolerance) -> bool {
        matches!(self.compare(tolerance), Some(Regression | Tolerated))
    }

    pub(crate) fn needs_more_pairs(&self, tolerance: RegressionTolerance) -> bool {
        !self.is_decided(tolerance) || self.is_too_noisy(tolerance)
    }

    /// Whether the samples are so noisy that even a planted threefold regression would go
    /// undetected.
    pub(crate) fn is_too_noisy(&self, tolerance: RegressionTolerance) -> bool {
        let planted = || self.with_planted_regression(tolerance)?.compare(tolerance);
        matches!(self.method, ComparisonMethod::Interval(_))
            && !matches!(self.compare(tolerance), Some(Better | Regression))
            && planted() != Some(Regression)
    }

    /// Whether the candidate's median loss is above zero, statistically significant or not.
    pub(crate) fn has_median_loss(&self) -> bool {
        self.paired.as_ref().is_some_and(|paired| paired.losses.median() > 0.0)
    }

    /// A copy of these statistics with the same noise, but with the candidate shifted far beyond
    /// `tolerance`.
    fn with_planted_regression(&self, tolerance: RegressionTolerance) -> Option<Self> {
        let baseline = self.paired.as_ref()?.baseline.median();
        let threshold = self.threshold(tolerance)?;
        let loss = 2.0 * (baseline + threshold);
        let shift =
            baseline - self.candidate.median() + if self.unit.is_rate() { -loss } else { loss };
        let planted = self.raw.last()?.iter().map(|value| value + shift + shift.signum()).collect();
        Self::new(self.unit, self.method, vec![self.raw.first()?.clone(), planted])
    }

    /// Formats the paired ratio, followed by its confidence interval if it has one.
    pub(crate) fn format_ratio(&self) -> Option<String> {
        let interval = self
            .interval()
            .map(|[low, high]| format!(" ({}–{})", format_ratio(low), format_ratio(high)));
        Some(format_ratio(self.paired.as_ref()?.ratios.median()) + &interval.unwrap_or_default())
    }

    fn table_cells(&self) -> Vec<String> {
        let cell = |values: &SortedValues| {
            let [low, high] = values.range();
            let [median, min, max] = [values.median(), low, high].map(|it| self.unit.format(it));
            if low == high { median } else { format!("{median} ({min}–{max})") }
        };
        let arms = self.paired.iter().map(|paired| &paired.baseline).chain([&self.candidate]);
        arms.map(cell).chain(self.format_ratio()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOLERANCE: RegressionTolerance = RegressionTolerance { percent: 15.0, allowance: 3e6 };

    fn change(
        method: ComparisonMethod,
        baseline_ms: f64,
        candidate_ms: &[f64],
    ) -> ComparisonResult {
        let candidate: Vec<f64> = candidate_ms.iter().map(|ms| ms * 1e6).collect();
        let raw = vec![vec![baseline_ms * 1e6; candidate.len()], candidate];
        MetricStats::new(MetricUnit::Nanoseconds, method, raw).unwrap().compare(TOLERANCE).unwrap()
    }

    #[test]
    fn a_regression_must_exceed_both_tolerances_and_the_noise() {
        let of = |baseline: f64, pattern: [f64; 2]| {
            change(ComparisonMethod::Interval(99.9), baseline, &pattern.repeat(10))
        };
        assert_eq!(of(100.0, [115.5, 116.0]), Regression);
        assert_eq!(of(100.0, [114.0, 115.0]), Tolerated);
        assert_eq!(of(1.0, [3.0, 3.9]), Tolerated);
        assert_eq!(of(100.0, [99.0, 150.0]), Inconclusive);
        assert_eq!(of(100.0, [99.0, 110.0]), NoDifference);
        assert_eq!(of(100.0, [99.0, 50.0]), Better);
    }

    #[test]
    fn the_three_pair_rule_fails_on_two_slow_pairs_and_never_shows_a_gain() {
        assert_eq!(change(ComparisonMethod::ThreePair, 100.0, &[90.0, 116.0, 120.0]), Regression);
        assert_eq!(change(ComparisonMethod::ThreePair, 100.0, &[90.0, 110.0, 500.0]), NoDifference);
        assert_eq!(change(ComparisonMethod::ThreePair, 100.0, &[10.0, 10.0, 10.0]), NoDifference);
    }

    #[test]
    fn a_rate_is_worse_when_it_falls() {
        let stats = MetricStats::new(
            MetricUnit::PerSecond,
            ComparisonMethod::Exact(0.0),
            vec![vec![100.0], vec![80.0]],
        )
        .unwrap();
        assert_eq!(
            stats.compare(RegressionTolerance { percent: 15.0, allowance: 0.0 }),
            Some(Regression)
        );
    }
}
