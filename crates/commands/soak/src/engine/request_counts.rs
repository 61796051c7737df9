//! Counters and latency histograms for completed requests.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::target::{IoOp, IoReply};

/// The names of the kinds of request whose latencies are measured separately.
pub(super) const LATENCY_CLASSES: [&str; 3] = ["read", "write", "other"];

/// The totals of some completed requests, with their latencies in nanoseconds to within 1%.
#[derive(Clone, Debug)]
pub(super) struct RequestCounts {
    pub(super) operations: u64,
    pub(super) transferred_bytes: u64,
    pub(super) verified_bytes: u64,
    pub(super) aborts_requested: u64,
    pub(super) aborted: u64,
    /// These histograms grow as needed, so recording and adding cannot fail.
    latencies: [Histogram<u64>; LATENCY_CLASSES.len()],
}

impl RequestCounts {
    #[allow(clippy::expect_used, reason = "only a precision above 5 digits is an error")]
    pub(super) fn new() -> Self {
        Self {
            operations: 0,
            transferred_bytes: 0,
            verified_bytes: 0,
            aborts_requested: 0,
            aborted: 0,
            latencies: LATENCY_CLASSES.map(|_| Histogram::new(2).expect("the precision is valid")),
        }
    }

    pub(super) fn record(&mut self, op: IoOp, reply: IoReply, latency: Duration) {
        let class = [IoOp::Read, IoOp::Write].iter().position(|&known| known == op);
        self.operations += 1;
        self.latencies[class.unwrap_or(2)] += latency.as_nanos() as u64;
        match reply {
            IoReply::Done(bytes) if class.is_some() => self.transferred_bytes += bytes,
            IoReply::Aborted => self.aborted += 1,
            _ => {}
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.operations += other.operations;
        self.transferred_bytes += other.transferred_bytes;
        self.verified_bytes += other.verified_bytes;
        self.aborts_requested += other.aborts_requested;
        self.aborted += other.aborted;
        for (sum, histogram) in self.latencies.iter_mut().zip(&other.latencies) {
            *sum += histogram;
        }
    }

    /// The counts of the requests that completed after `earlier`, a past copy of these counts.
    pub(super) fn since(&self, earlier: &Self) -> Self {
        Self {
            operations: self.operations - earlier.operations,
            transferred_bytes: self.transferred_bytes - earlier.transferred_bytes,
            verified_bytes: self.verified_bytes - earlier.verified_bytes,
            aborts_requested: self.aborts_requested - earlier.aborts_requested,
            aborted: self.aborted - earlier.aborted,
            latencies: std::array::from_fn(|class| {
                self.latencies[class].clone() - &earlier.latencies[class]
            }),
        }
    }

    /// A latency percentile of the requests in `class`, or `None` if there were none.
    pub(super) fn percentile(&self, class: usize, percent: u8) -> Option<Duration> {
        let histogram = &self.latencies[class];
        let nanos = histogram.value_at_percentile(percent.into());
        (!histogram.is_empty()).then(|| Duration::from_nanos(nanos))
    }

    /// Formats the throughput of these requests, which took `time`.
    pub(super) fn format_rates(&self, time: Duration) -> String {
        let seconds = time.as_secs_f64().max(1e-9);
        let megabytes = self.transferred_bytes as f64 / 1e6;
        format!("{:.0} ops/s, {:.1} MB/s", self.operations as f64 / seconds, megabytes / seconds)
    }

    pub(super) fn format_latencies(&self) -> String {
        let mut parts = Vec::new();
        for (class, name) in LATENCY_CLASSES.iter().enumerate() {
            if let Some((p50, p99)) = self.percentile(class, 50).zip(self.percentile(class, 99)) {
                parts.push(format!("{name} p50 {p50:.1?} p99 {p99:.1?}"));
            }
        }
        if parts.is_empty() { "no replies".to_owned() } else { parts.join(", ") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentiles_of_an_interval_are_within_one_percent() {
        let mut queue = RequestCounts::new();
        let mut earlier = RequestCounts::new();
        queue.record(IoOp::Read, IoReply::Done(1), Duration::from_secs(3600));
        earlier.add(&queue);
        for micros in 1..=1000 {
            queue.record(IoOp::Read, IoReply::Done(1), Duration::from_micros(micros));
        }
        let recent = queue.since(&earlier);
        assert!((500..=505).contains(&recent.percentile(0, 50).unwrap().as_micros()));
        assert!((990..=999).contains(&recent.percentile(0, 99).unwrap().as_micros()));
        assert_eq!((recent.transferred_bytes, recent.percentile(1, 50)), (1000, None));
    }
}
