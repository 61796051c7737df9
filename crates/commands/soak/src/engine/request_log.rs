//! Logs each I/O queue's requests, for the watchdog, the statistics and the list in a finding. The
//! memory used does not grow with the length of the run.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::locked;
use crate::target::{IoOp, IoReply, IoRequest};

const MAX_LOGGED: usize = 4096;
/// The latency histogram has four buckets per power of two, so a latency is known to within 25%.
const BUCKETS: usize = 256;
pub(super) const LATENCY_CLASSES: [&str; 3] = ["read", "write", "other"];

/// A request in the log, with its reply once it has completed.
#[derive(Clone, Copy, Debug)]
pub(super) struct LoggedRequest {
    pub(super) serial: u64,
    pub(super) queue: u16,
    pub(super) request: IoRequest,
    /// When the request was submitted, measured from the start of the run.
    pub(super) started: Duration,
    /// Whether the target was asked to abort the request.
    pub(super) is_aborted: bool,
    /// The reply and the latency, or `None` while the request is in flight.
    pub(super) reply: Option<(IoReply, Duration)>,
}

impl LoggedRequest {
    pub(super) fn overlaps(&self, bytes: &Range<u64>) -> bool {
        let IoRequest { offset, len, .. } = self.request;
        offset < bytes.end && bytes.start < offset.saturating_add(len.into())
    }
}

/// Counters and latency histograms for completed requests.
#[derive(Clone, Debug)]
pub(super) struct RequestCounts {
    pub(super) operations: u64,
    pub(super) transferred_bytes: u64,
    pub(super) verified_bytes: u64,
    pub(super) aborts_requested: u64,
    pub(super) aborted: u64,
    latencies: [[u64; BUCKETS]; LATENCY_CLASSES.len()],
}

impl RequestCounts {
    pub(super) const ZERO: Self = Self {
        operations: 0,
        transferred_bytes: 0,
        verified_bytes: 0,
        aborts_requested: 0,
        aborted: 0,
        latencies: [[0; BUCKETS]; LATENCY_CLASSES.len()],
    };

    fn combine(&self, other: &Self, op: fn(u64, u64) -> u64) -> Self {
        let bucket = |class: usize, index: usize| {
            op(self.latencies[class][index], other.latencies[class][index])
        };
        Self {
            operations: op(self.operations, other.operations),
            transferred_bytes: op(self.transferred_bytes, other.transferred_bytes),
            verified_bytes: op(self.verified_bytes, other.verified_bytes),
            aborts_requested: op(self.aborts_requested, other.aborts_requested),
            aborted: op(self.aborted, other.aborted),
            latencies: std::array::from_fn(|class| {
                std::array::from_fn(|index| bucket(class, index))
            }),
        }
    }

    pub(super) fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    /// An upper bound on a latency percentile of the requests in `class`, or `None` if there were
    /// none.
    pub(super) fn percentile(&self, class: usize, percent: u64) -> Option<Duration> {
        let buckets = &self.latencies[class];
        let (wanted, mut seen) = ((buckets.iter().sum::<u64>() * percent).div_ceil(100).max(1), 0);
        let index = buckets.iter().position(|count| {
            seen += count;
            seen >= wanted
        })?;
        Some(Duration::from_nanos((5 + index as u64 % 4) << (index / 4)))
    }
}

fn bucket(latency: Duration) -> usize {
    let nanos = (latency.as_nanos().min(1 << 60) as u64).max(4);
    let shift = nanos.ilog2() - 2;
    (shift * 4) as usize + (nanos >> shift) as usize % 4
}

/// One I/O queue's requests in flight, its most recent completed requests, and its counters.
pub(super) struct RequestLog {
    in_flight: Vec<Option<LoggedRequest>>,
    completed: VecDeque<LoggedRequest>,
    pub(super) counts: RequestCounts,
}

impl RequestLog {
    pub(super) fn begin(&mut self, tag: usize, record: LoggedRequest) {
        self.in_flight[tag] = Some(record);
    }

    pub(super) fn abort(&mut self, tag: usize) {
        self.in_flight[tag].iter_mut().for_each(|record| record.is_aborted = true);
        self.counts.aborts_requested += 1;
    }

    pub(super) fn end(&mut self, tag: usize, reply: IoReply, now: Duration) {
        let Some(record) = self.in_flight[tag].take() else { return };
        let latency = now.saturating_sub(record.started);
        let class =
            [IoOp::Read, IoOp::Write].iter().position(|&op| op == record.request.op).unwrap_or(2);
        self.counts.operations += 1;
        self.counts.latencies[class][bucket(latency)] += 1;
        match reply {
            IoReply::Done(bytes) if class < 2 => self.counts.transferred_bytes += bytes,
            IoReply::Aborted => self.counts.aborted += 1,
            _ => {}
        }
        if self.completed.len() == MAX_LOGGED {
            self.completed.pop_front();
        }
        self.completed.push_back(LoggedRequest { reply: Some((reply, latency)), ..record });
    }
}

/// The request logs of all I/O queues, with the run's clock and its source of serial numbers.
pub(super) struct RequestLogs {
    started: Instant,
    next_serial: AtomicU64,
    all: Mutex<Vec<Arc<Mutex<RequestLog>>>>,
    /// Blocking operations other than requests, such as opening the target, with their start times.
    pub(super) watched: Mutex<Vec<(&'static str, Duration)>>,
    /// The time and the counters at the start of the soak phase, until its results are reported.
    pub(super) soak_start: Mutex<Option<(Duration, RequestCounts)>>,
}

impl RequestLogs {
    pub(super) fn new() -> Self {
        let (all, watched, soak_start) = Default::default();
        Self { started: Instant::now(), next_serial: AtomicU64::new(1), all, watched, soak_start }
    }

    pub(super) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.next_serial.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn add(&self, depth: usize) -> Arc<Mutex<RequestLog>> {
        let log = RequestLog {
            in_flight: vec![None; depth],
            completed: VecDeque::with_capacity(MAX_LOGGED),
            counts: RequestCounts::ZERO,
        };
        let log = Arc::new(Mutex::new(log));
        locked(&self.all).push(Arc::clone(&log));
        log
    }

    /// Runs `work`, and lets the watchdog report it as `what` if it hangs.
    pub(super) fn watch<T>(&self, what: &'static str, work: impl FnOnce() -> T) -> T {
        let entry = (what, self.now());
        locked(&self.watched).push(entry);
        let done = work();
        locked(&self.watched).retain(|other| *other != entry);
        done
    }

    pub(super) fn total_counts(&self) -> RequestCounts {
        locked(&self.all).iter().fold(RequestCounts::ZERO, |sum, log| {
            sum.combine(&locked(log).counts, u64::saturating_add)
        })
    }

    fn collect(&self, with_completed: bool) -> Vec<LoggedRequest> {
        let mut records: Vec<LoggedRequest> = Vec::new();
        for log in locked(&self.all).iter() {
            let log = locked(log);
            records.extend(
                log.in_flight
                    .iter()
                    .flatten()
                    .chain(log.completed.iter().take_while(|_| with_completed)),
            );
        }
        records.sort_unstable_by_key(|record| record.serial);
        records
    }

    /// The requests in flight on all queues, oldest first.
    pub(super) fn in_flight(&self) -> Vec<LoggedRequest> {
        self.collect(false)
    }

    /// The last 4,096 requests, and any older request that is still in flight, oldest first.
    pub(super) fn recent(&self) -> Vec<LoggedRequest> {
        let records = self.collect(true);
        let old = records.len().saturating_sub(MAX_LOGGED);
        let kept = records
            .into_iter()
            .enumerate()
            .filter(|(index, record)| *index >= old || record.reply.is_none());
        kept.map(|(_, record)| record).collect()
    }
}

/// Formats `records` as a table, newest first. Requests that overlap `bytes` come before the rest.
pub(super) fn format_requests(records: &[LoggedRequest], bytes: Option<Range<u64>>) -> Vec<String> {
    let overlaps =
        |record: &LoggedRequest| bytes.as_ref().is_some_and(|bytes| record.overlaps(bytes));
    let (overlapping, others): (Vec<&LoggedRequest>, Vec<&LoggedRequest>) =
        records.iter().rev().partition(|record| overlaps(record));
    let line = |record: &LoggedRequest| {
        let end = record
            .reply
            .map_or("in flight".to_owned(), |(reply, latency)| format!("{reply} in {latency:.1?}"));
        let (mark, at) = (if overlaps(record) { '*' } else { ' ' }, record.started.as_secs_f64());
        let abort = if record.is_aborted { ", abort requested" } else { "" };
        format!(
            "{mark} {:>9} {at:>12.6} {:>5}  {}{abort}: {end}",
            record.serial, record.queue, record.request
        )
    };
    let heading = format!(
        "  {:>9} {:>12} queue  request (* overlaps the failure; newest first)",
        "number", "second"
    );
    (!records.is_empty())
        .then_some(heading)
        .into_iter()
        .chain(overlapping.into_iter().chain(others).map(line))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_at_most_a_quarter_above_the_truth() {
        let mut counts = RequestCounts::ZERO;
        (1..=1000)
            .for_each(|micros| counts.latencies[0][bucket(Duration::from_micros(micros))] += 1);
        for (percent, truth) in [(50, 500), (99, 990)] {
            assert!(
                (truth..=truth * 5 / 4)
                    .contains(&counts.percentile(0, percent).unwrap().as_micros())
            );
        }
        assert_eq!(counts.percentile(1, 50), None);
    }
}
