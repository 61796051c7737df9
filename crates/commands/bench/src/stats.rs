//! Medians, and intervals for them that assume nothing about the shape of the noise.

/// At least one number, in order.
#[derive(Clone, Debug)]
pub(crate) struct Sorted(Vec<f64>);

impl Sorted {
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

    /// The least value that `percent` of all are no more than.
    pub(crate) fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.len() * percent).div_ceil(100).max(1) - 1]
    }

    /// Where the true median is, `percent` times in a hundred or more. It is the sign test's interval.
    pub(crate) fn interval(&self, percent: f64) -> Option<[f64; 2]> {
        let rank = rank(self.len(), percent).checked_sub(1)?;
        Some([self.0[rank], self.0[self.len() - 1 - rank]])
    }
}

/// The most `k` for which fewer than `k` of `count` fair coins come up alike less often than `percent` leaves room for.
fn rank(count: usize, percent: f64) -> usize {
    let (mut log_term, mut tail) = (-(count as f64) * std::f64::consts::LN_2, 0.0);
    (0..count.div_ceil(2))
        .take_while(|&heads| {
            tail += log_term.exp();
            log_term += ((count - heads) as f64 / (heads + 1) as f64).ln();
            2.0 * tail <= 1.0 - percent / 100.0
        })
        .count()
}

/// The fewest values that have an interval.
pub(crate) fn fewest(percent: f64) -> u32 {
    (1..64).find(|&count| rank(count as usize, percent) > 0).unwrap_or(64)
}

/// That of the least-squares line through `points`, of which two or more differ in x.
pub(crate) fn slope(points: &[[f64; 2]]) -> f64 {
    let [x, y] = [0, 1]
        .map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64);
    let rise: f64 = points.iter().map(|point| (point[0] - x) * (point[1] - y)).sum();
    rise / points.iter().map(|point| (point[0] - x).powi(2)).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use brownout_base::{Random, Seed};

    use super::*;

    #[test]
    fn the_ranks_are_those_of_the_binomial_tables() {
        assert_eq!(
            [5, 6, 9, 20, 100, 10_000].map(|count| rank(count, 95.0)),
            [0, 1, 2, 6, 40, 4902]
        );
        assert_eq!([95.0, 99.0, 99.9].map(fewest), [6, 8, 11]);
    }

    #[test]
    fn an_interval_holds_the_median_of_lopsided_noise_as_often_as_it_says() {
        let mut random = Random::new(Seed(1), "noise");
        let misses = (0..4000).filter(|_| {
            let sample =
                Sorted::new((0..20).map(|_| (random.below(1_000_001) as f64 / 5e5).powi(9)));
            let [low, high] = sample.unwrap().interval(95.0).unwrap();
            low > 1.0 || high < 1.0
        });
        assert!((120..=200).contains(&misses.count()));
    }

    #[test]
    fn medians_percentiles_and_slopes() {
        let values = Sorted::new([4.0, 1.0, 3.0, 2.0]).unwrap();
        assert_eq!(
            [values.median(), values.percentile(50), values.percentile(99)],
            [2.5, 2.0, 4.0]
        );
        assert_eq!(slope(&[[0.0, 1.0], [2.0, 2.0], [4.0, 3.0]]), 0.5);
    }
}
