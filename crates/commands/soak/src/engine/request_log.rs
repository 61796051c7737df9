//! Logs each I/O queue's requests, for the watchdog, the statistics and the list in a finding. The
//! memory used does not grow with the length of the run.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::request_counts::RequestCounts;
use crate::target::{IoReply, IoRequest};

const MAX_LOGGED: usize = 4096;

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
        let own = self.request.byte_range();
        own.start < bytes.end && bytes.start < own.end
    }
}

/// One I/O queue's requests in flight, its most recent completed requests, and its counters.
pub(super) struct RequestLog {
    pub(super) in_flight: Vec<Option<LoggedRequest>>,
    completed: VecDeque<LoggedRequest>,
    pub(super) counts: RequestCounts,
}

impl RequestLog {
    pub(super) fn abort(&mut self, tag: usize) {
        if let Some(record) = &mut self.in_flight[tag] {
            record.is_aborted = true;
        }
        self.counts.aborts_requested += 1;
    }

    pub(super) fn end(&mut self, tag: usize, reply: IoReply, now: Duration) {
        let Some(record) = self.in_flight[tag].take() else { return };
        let latency = now.saturating_sub(record.started);
        self.counts.record(record.request.op, reply, latency);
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
            counts: RequestCounts::new(),
        };
        let log = Arc::new(Mutex::new(log));
        self.all.lock().push(Arc::clone(&log));
        log
    }

    /// Runs `work`, and lets the watchdog report it as `what` if it hangs.
    pub(super) fn watch<T>(&self, what: &'static str, work: impl FnOnce() -> T) -> T {
        let entry = (what, self.now());
        self.watched.lock().push(entry);
        let done = work();
        self.watched.lock().retain(|other| *other != entry);
        done
    }

    pub(super) fn total_counts(&self) -> RequestCounts {
        let mut total = RequestCounts::new();
        for log in self.all.lock().iter() {
            total.add(&log.lock().counts);
        }
        total
    }

    fn collect(&self, with_completed: bool) -> Vec<LoggedRequest> {
        let mut records: Vec<LoggedRequest> = Vec::new();
        for log in self.all.lock().iter() {
            let log = log.lock();
            records.extend(log.in_flight.iter().flatten());
            if with_completed {
                records.extend(&log.completed);
            }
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
        let mut records = self.collect(true);
        let oldest = records.len().checked_sub(MAX_LOGGED).map_or(0, |index| records[index].serial);
        records.retain(|record| record.serial >= oldest || record.reply.is_none());
        records
    }
}

/// Formats `records` as a table, newest first. Requests that overlap `bytes` come before the rest.
pub(super) fn format_requests(records: &[LoggedRequest], bytes: Option<Range<u64>>) -> Vec<String> {
    if records.is_empty() {
        return Vec::new();
    }
    let overlaps = |record: &LoggedRequest| bytes.as_ref().is_some_and(|it| record.overlaps(it));
    let mut sorted: Vec<&LoggedRequest> = records.iter().rev().collect();
    sorted.sort_by_key(|record| !overlaps(record));
    let heading = "     number       second queue  request (* overlaps the failure; newest first)";
    let mut lines = vec![heading.to_owned()];
    for record @ LoggedRequest { serial, queue, request, .. } in sorted {
        let result = match record.reply {
            Some((reply, latency)) => format!("{reply} in {latency:.1?}"),
            None => "in flight".to_owned(),
        };
        let mark = if overlaps(record) { '*' } else { ' ' };
        let at = record.started.as_secs_f64();
        let abort = if record.is_aborted { ", abort requested" } else { "" };
        lines.push(format!("{mark} {serial:>9} {at:>12.6} {queue:>5}  {request}{abort}: {result}"));
    }
    lines
}
