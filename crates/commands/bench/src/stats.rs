//! Medians, percentiles, slopes, and confidence intervals that assume no particular distribution.

/// A non-empty list of numbers in ascending order.
#[derive(Clone, Debug)]
pub(crate) struct SortedValues(Vec<f64>);

impl SortedValues {
    pub(crate) fn new(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        (!values.is_empty()).then_some(Self(values))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn median(&self) -> f64 {
        f64::midpoint(self.0[(self.len() - 1) / 2], self.0[self.len() / 2])
    }

    pub(crate) fn range(&self) -> [f64; 2] {
        [self.0[0], self.0[self.len() - 1]]
    }

    /// The smallest value that at least `percent` percent of the values do not exceed.
    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.len() * percent).div_ceil(100).max(1) - 1]
    }

    /// The sign test's confidence interval for the median, at `percent` confidence. Returns `None`
    /// if there are too few values.
    pub(crate) fn interval(&self, percent: f64) -> Option<[f64; 2]> {
        let rank = interval_rank(self.len(), percent).checked_sub(1)?;
        Some([self.0[rank], self.0[self.len() - 1 - rank]])
    }
}

/// The rank `k` of the sign test's interval, which runs from the `k`th smallest of `count` values
/// to the `k`th largest. It is the largest `k` for which twice the chance of fewer than `k` heads
/// in `count` coin tosses is at most `1 - percent / 100`.
fn interval_rank(count: usize, percent: f64) -> usize {
    let (mut log_term, mut tail) = (-(count as f64) * std::f64::consts::LN_2, 0.0);
    (0..count.div_ceil(2))
        .take_while(|&heads| {
            tail += log_term.exp();
            log_term += ((count - heads) as f64 / (heads + 1) as f64).ln();
            2.0 * tail <= 1.0 - percent / 100.0
        })
        .count()
}

/// The minimum number of values that gives a confidence interval at `percent`.
pub(crate) fn min_sample_count(percent: f64) -> u32 {
    (1..64).find(|&count| interval_rank(count as usize, percent) > 0).unwrap_or(64)
}

/// The slope of the least-squares line through `points`. At least two points must differ in x.
pub(crate) fn slope(points: &[[f64; 2]]) -> f64 {
    let [x, y] = [0, 1]
        .map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64);
    let rise: f64 = points.iter().map(|point| (point[0] - x) * (point[1] - y)).sum();
    rise / points.iter().map(|point| (point[0] - x).powi(2)).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use brownout_base::{Rng, Seed};

    use super::*;

    #[test]
    fn ranks_match_the_binomial_tables() {
        assert_eq!(
            [5, 6, 9, 20, 100, 10_000].map(|count| interval_rank(count, 95.0)),
            [0, 1, 2, 6, 40, 4902]
        );
        assert_eq!([95.0, 99.0, 99.9].map(min_sample_count), [6, 8, 11]);
    }

    #[test]
    fn an_interval_has_its_stated_coverage_on_skewed_noise() {
        let mut random = Rng::new(Seed(1), "noise");
        let misses = (0..4000).filter(|_| {
            let sample =
                SortedValues::new((0..20).map(|_| (random.below(1_000_001) as f64 / 5e5).powi(9)));
            let [low, high] = sample.unwrap().interval(95.0).unwrap();
            low > 1.0 || high < 1.0
        });
        assert!((120..=200).contains(&misses.count()));
    }

    #[test]
    fn medians_percentiles_and_slopes() {
        let values = SortedValues::new([4.0, 1.0, 3.0, 2.0]).unwrap();
        assert_eq!(
            [values.median(), values.percentile(50), values.percentile(99)],
            [2.5, 2.0, 4.0]
        );
        assert_eq!(slope(&[[0.0, 1.0], [2.0, 2.0], [4.0, 3.0]]), 0.5);
    }
}
